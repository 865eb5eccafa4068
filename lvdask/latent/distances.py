"""Exact distances within a sample: k nearest neighbours, and the OPTICS ordering."""

import numpy as np
from numpy.typing import DTypeLike

from lvdask.core.devices import Array
from lvdask.kernels.launch import device_function, kernel
from lvdask.kernels.primitives import get_thread_count, get_thread_index

_DISTANCES_PER_BATCH = 2**18
_UNDEFINED_REACHABILITY = 1e300


def standardise_vectors(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Return float64 vectors, centred and with a mean square of 1; the origin; and the scale."""
    vectors = vectors.astype(np.float64)
    origin = np.median(vectors[:: len(vectors) // 256 + 1], axis=0)  # robust to outliers
    vectors -= origin
    scale = float(np.sqrt(np.einsum("ij,ij->", vectors, vectors) / vectors.size)) or 1.0
    vectors *= 1 / scale
    return vectors, origin, scale


def pad_vectors(vectors: np.ndarray) -> np.ndarray:
    """Zero-pad the last axis to a multiple of 4, as `write_squared_distances` requires."""
    pad_width = -vectors.shape[-1] % 4
    zeros = np.zeros((*vectors.shape[:-1], pad_width), vectors.dtype)
    return np.concatenate([vectors, zeros], axis=-1) if pad_width else np.ascontiguousarray(vectors)


def to_column_major(vectors: np.ndarray, dtype: DTypeLike = np.float64) -> np.ndarray:
    """Return a padded, transposed copy of `vectors`, shaped (1, latent, rows)."""
    return np.array(pad_vectors(vectors).T[None], dtype, order="C")


@device_function
def write_squared_distances(
    columns: Array,
    layer: int,
    points: Array,
    point: int | np.int64,
    low: int | np.int64,
    high: int | np.int64,
    out: Array,
    row: int,
) -> None:
    """Write the squared distances from ``points[point]`` to ``out[row, low:high]``.

    The targets are the vectors ``low:high`` of ``columns[layer]``, as from `to_column_major`.
    """
    for j in range(low, high):
        out[row, np.uint64(j)] = 0
    for k in range(0, columns.shape[1], 4):
        a, b = points[point, k], points[point, k + 1]
        c, d = points[point, k + 2], points[point, k + 3]
        for j in range(low, high):
            u = np.uint64(j)
            p, q = columns[layer, k, u] - a, columns[layer, k + 1, u] - b
            r, s = columns[layer, k + 2, u] - c, columns[layer, k + 3, u] - d
            out[row, u] += (p * p + q * q) + (r * r + s * s)


@kernel
def _write_distance_matrix(n: int, points: Array, columns: Array, out: Array) -> None:
    count = np.int64(columns.shape[2])
    for low in range(0, count, 512):  # each tile of `columns` stays in cache for all points
        for i in range(get_thread_index(), n, get_thread_count()):
            high = low + 512 if low + 512 < count else count  # CUDA's min is ambiguous here
            write_squared_distances(columns, 0, points, i, np.int64(low), high, out, i)


def compute_squared_distances(points: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the (points, rows) squared distances to `columns`, from `to_column_major`."""
    out = np.empty((len(points), columns.shape[2]), columns.dtype)
    _write_distance_matrix(
        len(points), pad_vectors(points.astype(columns.dtype, copy=False)), columns, out
    )
    return out


def find_neighbours(
    points: np.ndarray, columns: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and distances of each point's `k` nearest rows, nearest first."""
    indices, squares = np.empty((len(points), k), np.int32), np.empty((len(points), k))
    batch_size = max(_DISTANCES_PER_BATCH // columns.shape[2], 16)
    for start in range(0, len(points), batch_size):
        batch = compute_squared_distances(points[start : start + batch_size], columns)
        nearest = batch.argpartition(k - 1, axis=1)[:, :k]
        indices[start : start + batch_size] = nearest
        squares[start : start + batch_size] = np.take_along_axis(batch, nearest, axis=1)
    order = squares.argsort(axis=1)
    return np.take_along_axis(indices, order, 1), np.sqrt(np.take_along_axis(squares, order, 1))


@kernel
def _run_optics(
    n: int,
    points: Array,
    core_distance: Array,
    columns: Array,
    squares: Array,
    rows: Array,
    reachability: Array,
) -> None:
    # Unvisited rows are compacted at the front, so the ordering is stored in reverse.
    for run in range(get_thread_index(), n, get_thread_count()):
        best = np.int64(0)
        for visited_count in range(len(points)):
            last = np.int64(len(points) - 1 - visited_count)
            row, lowest = rows[run, best], reachability[run, best]
            rows[run, best], reachability[run, best] = rows[run, last], reachability[run, last]
            rows[run, last], reachability[run, last] = row, lowest
            for k in range(columns.shape[1]):
                columns[run, k, best] = columns[run, k, last]
            write_squared_distances(columns, run, points, row, np.int64(0), last, squares, run)
            row_core_distance = core_distance[run, row]
            for j in range(last):
                u = np.uint64(j)
                reachability[run, u] = min(
                    reachability[run, u], max(np.sqrt(squares[run, u]), row_core_distance)
                )
            best, lowest = np.int64(0), reachability[run, 0]
            for j in range(last):
                value = reachability[run, np.uint64(j)]
                if value <= lowest and (value < lowest or rows[run, j] < rows[run, best]):
                    best, lowest = np.int64(j), value


def compute_optics_order(
    vectors: np.ndarray, core_distance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices in OPTICS order, and their reachability distances in that order."""
    n = len(vectors)
    rows, reachability = np.arange(n)[None].copy(), np.full((1, n), _UNDEFINED_REACHABILITY)
    inputs = pad_vectors(vectors), np.ascontiguousarray(core_distance[None])
    _run_optics(1, *inputs, to_column_major(vectors), np.empty((1, n)), rows, reachability)
    reachability[0, -1] = np.inf
    return rows[0, ::-1].astype(np.int32), reachability[0, ::-1].copy()
