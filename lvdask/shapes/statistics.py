"""Four rotation-invariant histograms of a shape, and their reduction to a short code."""

from typing import NamedTuple

import numpy as np

from lvdask.shapes import point_cloud_kernels as kernels
from lvdask.shapes.point_clouds import PointCloud

HISTOGRAM_BINS = {
    "pairs": (10, 5, 5, 5),  # per pair: distance, and three angles of the normals
    "parts": (
        8,
        6,
        5,
    ),  # per point: thickness, eccentricity (mean geodesic distance), outer clearance
    "bends": (7, 7, 7),  # per point: curvature at three scales
    "paths": (8, 8, 8),  # per pair: geodesic distance, and each point's eccentricity
}
HISTOGRAM_SIZES = [int(np.prod(bins)) for bins in HISTOGRAM_BINS.values()]

_POINT_COUNT = 1024
_NEIGHBOUR_COUNT = 12
_PATH_SOURCES = slice(4, None, _POINT_COUNT // kernels.BLOCK_SIZE)
_PATH_TARGETS = slice(1, None, 4)
# Each point is paired with one of every 32 consecutive points, and all occur equally often.
_PARTNERS = 32 * np.arange(_POINT_COUNT // 32)[:, None] + (13 * np.arange(_POINT_COUNT) + 5) % 32
_CURVATURE_RADII = (0.11, 0.22, 0.44)
_MORTON_TABLE = (np.arange(256)[:, None] >> np.arange(8) & 1) @ 8 ** np.arange(8)


def compute_histograms(cloud: PointCloud) -> np.ndarray:
    """Return the square roots of the normalised `HISTOGRAM_BINS` histograms, concatenated."""
    result = _compute_oriented_histograms(cloud)
    if not cloud.orientation_uncertainty:
        return result
    return cloud.blend_orientations(result, _compute_oriented_histograms(cloud.flip_normals()))


def _compute_oriented_histograms(cloud: PointCloud) -> np.ndarray:
    points = subsample_points(cloud.points, _POINT_COUNT)
    # The square root of the area is invariant to articulation.
    points[:, :3] /= np.float32(np.sqrt(cloud.area))
    rows = np.ascontiguousarray(points.T)
    nearest, lengths = find_neighbours(rows, _NEIGHBOUR_COUNT)
    steps = rows[:3, :, None] - rows[:3, None, _PATH_SOURCES]
    distances = np.sqrt(np.einsum("kij,kij->ij", steps, steps))
    paths = compute_shortest_paths(nearest, lengths, kernels.GAP_COST_FACTOR * distances)
    paths /= paths.mean() + 1e-12
    eccentricity = paths.mean(axis=1) - 0.65

    radius = np.sqrt(np.square(rows[:3]).sum(axis=0).mean()) + 1e-12
    partners = rows.take(_PARTNERS, axis=1)
    steps = partners[:3] - rows[:3, None]
    pair_distances = np.sqrt(np.einsum("kij,kij->ij", steps, steps)) + 1e-12
    cosines = (
        np.einsum("kij,kj->ij", steps, rows[3:]) / pair_distances,
        -np.einsum("kij,kij->ij", steps, partners[3:]) / pair_distances,
        np.einsum("kij,kj->ij", partners[3:], rows[3:]),
    )
    inside, outside = (compute_ball_curvatures(rows, side) for side in (1, -1))
    thickness = -np.log(np.maximum(inside, 2))[nearest].mean(axis=1)
    outer_curvature = outside[nearest].mean(axis=1)
    values = (
        [pair_distances / (3.2 * radius), *(cosine / 2 + 0.5 for cosine in cosines)],
        [(thickness + 5) / 4, eccentricity, outer_curvature / (outer_curvature + 8)],
        [2 * compute_plane_depths(rows, scale) + 0.3 for scale in _CURVATURE_RADII],
        [
            paths[_PATH_TARGETS] / 2.5,
            eccentricity[_PATH_TARGETS, None],
            eccentricity[_PATH_SOURCES],
        ],
    )
    return np.sqrt(
        np.concatenate(list(map(compute_soft_histogram, values, HISTOGRAM_BINS.values())))
    )


def subsample_points(points: np.ndarray, n: int) -> np.ndarray:
    """Return `n` rows of `points`, evenly spaced along a Morton curve."""
    cells = _MORTON_TABLE[(points[:, :3] * 127.9 + 128).astype(np.uint8)]
    keys = (cells[:, 0] | cells[:, 1] << 1 | cells[:, 2] << 2) << 32 | np.arange(len(points))
    return points[np.sort(keys)[(2 * np.arange(n) + 1) * len(points) // (2 * n)] & 0xFFFFFFFF]


def find_neighbours(rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and distances (points, `k`) of the nearest neighbours in `rows`."""
    n = rows.shape[1]
    nearest, squares = np.zeros((n, k), np.uint32), np.full((n, k), np.inf, np.float32)
    kernels.write_nearest_neighbours(n, rows, k, nearest, squares)
    return nearest, np.sqrt(squares)


def compute_shortest_paths(
    nearest: np.ndarray, lengths: np.ndarray, paths: np.ndarray
) -> np.ndarray:
    """Relax `paths` (points, sources) in place along the neighbour graph, until convergence."""
    n, k = nearest.shape
    edges = np.stack([np.arange(n, dtype=np.uint32).repeat(k), nearest.ravel()], axis=1)
    # Most edges are listed in both directions; keep one.
    is_unique = (edges[:, 0] < edges[:, 1]) | (lengths.ravel() >= lengths[edges[:, 1], -1])
    order, previous = np.flatnonzero(is_unique), np.empty(0)
    while not np.array_equal(previous, paths):
        previous, order = paths.copy(), order[::-1].copy()
        blocks = paths.shape[1] // kernels.BLOCK_SIZE
        kernels.relax_paths(
            blocks, kernels.BLOCK_SIZE, order, len(order), edges, lengths.ravel(), paths
        )
    return paths


def compute_ball_curvatures(rows: np.ndarray, side: int) -> np.ndarray:
    """Return one over the radius of the largest ball at each point, inside (1) or outside (-1)."""
    curvatures = np.zeros(rows.shape[1], np.float32)
    kernels.write_ball_curvatures(
        len(curvatures) // kernels.BLOCK_SIZE, rows, len(curvatures), np.float32(side), curvatures
    )
    return curvatures


def compute_plane_depths(rows: np.ndarray, radius: float) -> np.ndarray:
    """Return the mean depth of each point's neighbours below its tangent plane, over `radius`."""
    n = rows.shape[1]
    weights, sums = np.zeros((2, n), np.float32)
    kernels.accumulate_plane_depths(
        n // kernels.BLOCK_SIZE, rows, n, np.float32(radius), weights, sums
    )
    return sums / (weights * radius)


def compute_soft_histogram(values: list[np.ndarray], bins: tuple[int, ...]) -> np.ndarray:
    """Return the flattened, normalised, linearly interpolated histogram of 3 or 4 variables."""
    columns = np.zeros((4, *np.broadcast_shapes(*(value.shape for value in values))), np.float32)
    for column, value in zip(columns, values, strict=False):
        column[...] = value
    padded = np.array([*bins, 2][:4])
    table = np.zeros(padded.prod(), np.float32)
    kernels.accumulate_soft_histogram(columns[0].size, columns.reshape(4, -1), padded, table)
    return table[:: 1 if len(bins) == 4 else 2] / np.float32(columns[0].size)


class Reduction(NamedTuple):
    """A linear dimensionality reduction of the histograms that preserves cosines."""

    centre: np.ndarray
    matrix: np.ndarray

    @classmethod
    def fit(cls, rows: np.ndarray, size: int, seed: int) -> "Reduction":
        """Standardise each histogram by its variance in `rows`, and find the principal axes."""
        n, mean = len(rows), rows.mean(axis=0)
        variances = np.add.reduceat(rows.var(axis=0), np.cumsum([0, *HISTOGRAM_SIZES[:-1]]))
        weights = np.repeat((variances + 0.05) ** -0.5, HISTOGRAM_SIZES)
        # Shrink the mean: exact centring of few or similar shapes would leave only noise.
        centre = mean * (0.9 * n / (n + 2))
        axes = np.linalg.svd((rows - centre) * weights, full_matrices=False)[2][: 2 * size // 3].T
        # A random projection preserves the residual, which dominates for out-of-distribution
        # shapes.
        random_axes = np.random.default_rng(seed).normal(size=(len(mean), size - axes.shape[1]))
        random_axes = (random_axes - axes @ (axes.T @ random_axes)) / np.sqrt(random_axes.shape[1])
        return cls(centre, (weights[:, None] * np.hstack([axes, random_axes])).astype(np.float32))

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Return the reduced rows as unit vectors."""
        return normalise_rows((rows - self.centre) @ self.matrix)


def normalise_rows(rows: np.ndarray) -> np.ndarray:
    """Scale `rows` to unit length; zero rows are unchanged."""
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(np.finfo(rows.dtype).tiny)
