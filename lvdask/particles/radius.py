"""Choosing the radius of a patch."""

import math
from collections.abc import Callable

import numpy as np
from pykdtree.kdtree import KDTree

from lvdask.core.errors import InputError
from lvdask.datamodel.box import Box
from lvdask.neighbors.cell_list import MAX_NEIGHBOURS

MIN_PATCH_SIZE, MAX_PATCH_SIZE = 16, 100
"""A patch needs a few particles in each direction, and gains little from more than 100."""

_QUERY_COUNT = 2048
_MAX_UNCHECKED_COUNT = 1000  # up to this particle count, any radius is fast


def find_nearest_neighbours(
    sample: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return some rows of `sample`, and the distances and rows of their k nearest others."""
    rows = np.arange(0, len(sample), max(len(sample) // _QUERY_COUNT, 1))
    size = np.ptp(sample, axis=0).max() or 1.0  # pykdtree fails on extreme magnitudes
    points = (sample - sample.min(axis=0)) / size
    distances, others = KDTree(points).query(points[rows], k=k + 1)
    return rows, distances[:, 1:] * size, others[:, 1:]


def find_radius_bounds(sample: np.ndarray, particle_count: int, ndim: int) -> np.ndarray:
    """Return the radii at which the median patch has `MIN_PATCH_SIZE` and `MAX_PATCH_SIZE`.

    `sample` holds the positions of an even sample of the `particle_count` particles.
    """
    if len(sample) < 2:
        raise InputError("radius='auto' needs at least two particles: give a radius")
    sample_neighbours = (
        np.minimum([MIN_PATCH_SIZE, MAX_PATCH_SIZE], particle_count / 4)
        * len(sample)
        / particle_count
    )
    ranks = np.minimum(np.maximum(np.rint(sample_neighbours), 4), len(sample) - 1).astype(int)
    distances = find_nearest_neighbours(sample, int(ranks[1]))[1][:, ranks - 1]
    if not distances.any(axis=0).all():
        raise InputError("radius='auto' failed, as the particles coincide: give a radius")
    medians = np.array([np.median(column[column > 0]) for column in distances.T])
    return medians * (sample_neighbours / ranks) ** (1 / ndim)


def check_radius(radius: float, sample: np.ndarray, particle_count: int, box: Box) -> None:
    """Raise `InputError` if `radius` makes patches too large to be local, or to compute."""
    if particle_count <= _MAX_UNCHECKED_COUNT:
        return
    offsets = (
        box.to_minimum_image(_subsample(sample, 128)[:, None] - _subsample(sample, 4096)) / radius
    )
    distances = np.linalg.norm(offsets, axis=2)
    fractions = ((distances <= 1) & (distances > 0)).mean(axis=1)
    if np.median(fractions) > 0.75 or fractions.mean() * particle_count > MAX_NEIGHBOURS:
        raise InputError(
            f"radius {radius:g} puts about {fractions.mean() * particle_count:,.0f} of the "
            f"{particle_count:,} particles in every patch; it is in the units of the positions: "
            "use a smaller one, or 'auto'"
        )


def cross_validate(shells: np.ndarray, values: np.ndarray, low: float, high: float) -> float:
    """Return the radius at which the kernel mean of the neighbours best predicts `values`.

    `shells` holds each centre's count and summed values in even shells out to `high`.
    """
    shell_centres = (np.arange(shells.shape[2]) + 0.5) / shells.shape[2] * high

    def compute_error(log_radius: float) -> float:
        sums = shells @ (1 - shell_centres / math.exp(log_radius)).clip(min=0) ** 2
        # With no neighbour, the prediction is the overall mean, which is 0.
        return float(np.square(sums[:, 1:] / sums[:, :1].clip(min=1e-300) - values).sum())

    return math.exp(_minimize_golden_section(compute_error, math.log(low), math.log(high)))


def _minimize_golden_section(function: Callable[[float], float], low: float, high: float) -> float:
    # SciPy's leaves its bracket, and needs a middle point that is known to be lower.
    ratio = (math.sqrt(5) - 1) / 2
    for _ in range(10):
        left, right = high - ratio * (high - low), low + ratio * (high - low)
        low, high = (low, right) if function(left) <= function(right) else (left, high)
    return (low + high) / 2


def _subsample(sample: np.ndarray, count: int) -> np.ndarray:
    return sample[:: max(len(sample) // count, 1)]
