"""Assigning rows to their nearest centroids, on the CPU or a GPU."""

from typing import NamedTuple

import numpy as np

from lvdask.core.devices import Array, get_array_module, is_on_gpu
from lvdask.kernels.launch import kernel, to_contiguous
from lvdask.kernels.primitives import get_thread_count, get_thread_index
from lvdask.parallel.scheduling import limit_blas_threads


@kernel
def _standardise_rows(n: int, rows: Array, origin: Array, gain: float, out: Array) -> None:
    for i in range(get_thread_index(), n, get_thread_count()):
        for k in range(len(origin)):
            out[i, k] = (rows[i, k] - origin[k]) * gain


@kernel
def _select_nearest(
    n: int,
    rows: Array,
    products: Array,
    half_squares: Array,
    squared_scale: float,
    labels: Array,
    squares: Array,
) -> None:
    for i in range(get_thread_index(), n, get_thread_count()):
        best, label = half_squares[0] - products[i, 0], np.int32(0)
        for k in range(1, len(half_squares)):
            score = half_squares[k] - products[i, k]
            label = np.int32(k) if score < best else label
            best = min(score, best)
        square = best + best
        for k in range(rows.shape[1]):
            square += rows[i, k] * rows[i, k]
        is_finite = np.isfinite(square)
        labels[i] = label if is_finite else np.int32(-1)
        squares[i] = squared_scale * max(square, np.float64(0)) if is_finite else np.float64(0)


class Assignment(NamedTuple):
    """Each row's centroid index and squared distance to it; -1 and 0 for a non-finite row."""

    labels: Array
    squared_distances: Array


def find_nearest_centroids(rows: Array, centroids: np.ndarray) -> Assignment:
    """Assign rows to centroids, in float64 and after centring, which avoids cancellation."""
    xp, n = get_array_module(rows), len(rows)
    out = Assignment(xp.empty(n, np.int32), xp.empty(n))
    if n == 0:
        return out
    origin = np.median(centroids, axis=0)
    scale = float(np.abs(centroids - origin).max()) or 1.0
    scaled = np.ascontiguousarray((centroids - origin).T / scale)
    origin, scaled, half_squares = map(xp.asarray, (origin, scaled, (scaled**2).sum(axis=0) / 2))
    batch_size = max((2**25 if is_on_gpu(rows) else 2**17) // sum(centroids.shape), 64)
    buffer = xp.empty((min(batch_size, n), len(origin)))
    with limit_blas_threads(rows), np.errstate(invalid="ignore", over="ignore"):
        for start in range(0, n, batch_size):
            batch = to_contiguous(
                rows[start : start + batch_size],
                np.float32 if np.can_cast(rows.dtype, "f4") else np.float64,
            )
            standardised = buffer[: len(batch)]
            parts = (array[start : start + batch_size] for array in out)
            _standardise_rows(len(batch), batch, origin, 1 / scale, standardised)
            _select_nearest(
                len(batch), standardised, standardised @ scaled, half_squares, scale**2, *parts
            )
    return out


def assign_labels(rows: Array, centroids: np.ndarray) -> Array:
    """Return the int32 index of each row's nearest centroid, or -1 for a non-finite row."""
    return find_nearest_centroids(rows, centroids).labels


type DecisionPath = list[tuple[np.ndarray, int]]
"""A path through nested k-means splits: at each, the centroids and the index of the chosen one."""


def compute_path_mask(rows: Array, path: DecisionPath) -> Array:
    """Return which rows are finite, and nearest to the chosen centroid at each split of `path`."""
    xp, index = get_array_module(rows), None
    for centroids, choice in path or [(np.zeros((1, rows.shape[1])), 0)]:
        matching = xp.flatnonzero(
            assign_labels(rows if index is None else rows[index], centroids) == choice
        )
        index = matching if index is None else index[matching]
    mask = xp.zeros(len(rows), bool)
    mask[index] = True
    return mask


def compute_margins(rows: Array, path: DecisionPath) -> Array:
    """Return the minimum signed distance to a bisector between a chosen centroid and another."""
    xp = get_array_module(rows)
    out = xp.where(xp.isfinite(rows).all(axis=1), np.inf, np.nan)
    with limit_blas_threads(rows), np.errstate(invalid="ignore"):
        for centroids, choice in path:
            differences = centroids[choice] - centroids
            lengths = np.linalg.norm(differences, axis=1)
            normals = xp.asarray(differences[lengths > 0].T / lengths[lengths > 0])
            if normals.size:
                projections = (rows - xp.asarray(centroids[choice])) @ normals
                out = xp.minimum(
                    out, (projections + xp.asarray(lengths[lengths > 0] / 2)).min(axis=1)
                )
    return out
