"""k-means in memory. Each work item of a kernel is a whole run, so no iteration calls Python."""

from typing import NamedTuple, Self

import numpy as np

from lvdask.core.devices import Array
from lvdask.kernels.launch import kernel
from lvdask.kernels.primitives import get_thread_count, get_thread_index
from lvdask.latent.distances import pad_vectors, to_column_major, write_squared_distances

TOLERANCE = 1e-4  # on the summed squared centroid shift at unit variance, as in scikit-learn
_RESTART_COUNT = 3
_INITIAL_SQUARED_DISTANCE = np.float32(1e30)


class WeightedPoints(NamedTuple):
    """Standardised rows, padded (float64) and column-major (float32), with their weights."""

    rows: np.ndarray
    columns: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_vectors(cls, vectors: np.ndarray, weights: np.ndarray) -> Self:
        """Build both layouts from float64 `vectors`, shaped (rows, latent)."""
        return cls(pad_vectors(vectors), to_column_major(vectors, np.float32), weights)


class KMeansRuns(NamedTuple):
    """Centroids (runs, k, padded latent), labels (runs, rows) and inertia (runs,)."""

    centroids: np.ndarray
    labels: np.ndarray
    inertia: np.ndarray


@kernel
def _run_kmeans_plus_plus(
    n: int,
    columns: Array,
    weights: Array,
    uniforms: Array,
    point: Array,
    squares: Array,
    min_squares: Array,
    cumulative_cost: Array,
    chosen: Array,
) -> None:
    row_count = np.int64(len(weights))
    for run in range(get_thread_index(), n, get_thread_count()):
        for c in range(uniforms.shape[1]):
            total = np.float64(0)
            for j in range(row_count):
                total += weights[np.uint64(j)] * min_squares[run, np.uint64(j)]
                cumulative_cost[run, np.uint64(j)] = total
            best_cost, trial_count = np.float64(0), uniforms.shape[2]
            for trial in range(trial_count + 1):  # the extra trial applies the best candidate
                row = chosen[run, c]
                if trial < trial_count:
                    row, high = np.int64(0), row_count - 1
                    while row < high:
                        middle = (row + high) >> 1
                        if cumulative_cost[run, middle] > uniforms[run, c, trial] * total:
                            high = middle
                        else:
                            row = middle + 1
                if trial < trial_count or trial_count > 1:
                    for k in range(columns.shape[1]):
                        point[run, k] = columns[0, k, row]
                    write_squared_distances(
                        columns, 0, point, run, np.int64(0), row_count, squares, run
                    )
                cost = np.float64(0)
                if trial < trial_count and trial_count > 1:
                    for j in range(row_count):
                        u = np.uint64(j)
                        cost += weights[u] * min(min_squares[run, u], squares[run, u])
                if trial == 0 or (trial < trial_count and cost < best_cost):
                    chosen[run, c], best_cost = row, cost
            for j in range(row_count):
                u = np.uint64(j)
                min_squares[run, u] = min(min_squares[run, u], squares[run, u])


@kernel
def _run_iterations(
    n: int,
    rows: Array,
    columns: Array,
    weights: Array,
    max_iterations: int,
    tolerance: float,
    centroids: Array,
    centroids_f32: Array,
    sums: Array,
    cluster_weights: Array,
    cluster_sizes: Array,
    squares: Array,
    min_squares: Array,
    new_labels: Array,
    labels: Array,
) -> None:
    row_count, k = np.int64(len(weights)), np.int64(len(centroids)) // n
    for run in range(get_thread_index(), n, get_thread_count()):
        iteration, base = np.int64(0), run * k
        while iteration < max_iterations:
            for block in range(0, row_count, 512):
                low = np.int64(block)
                high = np.int64(block + 512 if block + 512 < row_count else row_count)
                for c in range(k):
                    write_squared_distances(
                        columns, 0, centroids_f32, base + c, low, high, squares, run
                    )
                    for j in range(low, high):
                        u = np.uint64(j)
                        square, best = squares[run, u], min_squares[run, u]
                        label = new_labels[run, u]
                        is_closer = (square < best) | (c == 0)
                        new_labels[run, u] = np.int32(c) if is_closer else label
                        min_squares[run, u] = square if is_closer else best
            # Few labels change after the first iteration, so the sums are updated incrementally.
            for j in range(row_count):
                old_label, new_label = labels[run, np.uint64(j)], new_labels[run, np.uint64(j)]
                if old_label != new_label:
                    labels[run, j], weight = new_label, weights[j]
                    cluster_weights[base + new_label] += weight
                    cluster_sizes[base + new_label] += 1
                    for d in range(rows.shape[1]):
                        sums[base + new_label, np.uint64(d)] += weight * rows[j, np.uint64(d)]
                    if old_label >= 0:
                        cluster_weights[base + old_label] -= weight
                        cluster_sizes[base + old_label] -= 1
                        for d in range(rows.shape[1]):
                            sums[base + old_label, np.uint64(d)] -= weight * rows[j, np.uint64(d)]
            squared_shift = np.float64(0)
            for c in range(k):
                if cluster_sizes[base + c] > 0 and cluster_weights[base + c] > 0:
                    for d in range(rows.shape[1]):
                        mean = sums[base + c, d] / cluster_weights[base + c]
                        shift = mean - centroids[base + c, d]
                        squared_shift += shift * shift
                        centroids[base + c, d], centroids_f32[base + c, d] = mean, np.float32(mean)
            iteration = iteration + 1 if squared_shift > tolerance else np.int64(max_iterations)


def draw_initial_centroids(
    points: WeightedPoints, k: int, run_count: int, trial_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return (run_count, k, latent) centroids by greedy k-means++ with `trial_count` candidates."""
    (n, width), chosen = points.rows.shape, np.zeros((run_count, k), np.int64)
    _run_kmeans_plus_plus(
        run_count,
        points.columns,
        points.weights,
        rng.random((run_count, k, trial_count)),
        np.empty((run_count, width), np.float32),
        np.empty((run_count, n), np.float32),
        np.full((run_count, n), _INITIAL_SQUARED_DISTANCE),
        np.empty((run_count, n)),
        chosen,
    )
    return points.rows[chosen]


def run_lloyd(
    points: WeightedPoints, initial: np.ndarray, max_iterations: int, tolerance: float = TOLERANCE
) -> KMeansRuns:
    """Run Lloyd's algorithm from each set of `initial` centroids, shaped (runs, k, latent).

    The returned centroids are the weighted means of the returned labels.
    """
    run_count, k, _ = initial.shape
    centroids = pad_vectors(initial).reshape(run_count * k, -1).copy()
    shape = run_count, len(points.rows)
    min_squares, labels = np.zeros(shape, np.float32), np.full(shape, -1, np.int32)
    _run_iterations(
        run_count,
        *points,
        max_iterations,
        tolerance,
        centroids,
        centroids.astype(np.float32),
        np.zeros_like(centroids),
        np.zeros(run_count * k),
        np.zeros(run_count * k, np.int64),
        np.empty(shape, np.float32),
        min_squares,
        np.zeros(shape, np.int32),
        labels,
    )
    inertia = (min_squares * points.weights).sum(axis=1)
    return KMeansRuns(centroids.reshape(run_count, k, -1), labels, inertia)


def build_coreset(
    points: WeightedPoints, k: int, rng: np.random.Generator, trial_count: int = 1
) -> WeightedPoints:
    """Return a small weighted point set that approximates `points` for k-means with `k` clusters.

    It has no within-cell variance, so k-means++ on it selects a small, distant cluster that
    k-means++ on the rows usually misses.
    """
    size = min(max(64, 2 * k), len(points.rows))
    run = run_lloyd(points, draw_initial_centroids(points, size, 1, trial_count, rng), 2)
    weights = np.bincount(run.labels[0], points.weights, size)
    return WeightedPoints.from_vectors(run.centroids[0], weights)


def find_best_run(
    points: WeightedPoints, coreset: WeightedPoints, k: int, rng: np.random.Generator
) -> KMeansRuns:
    """Return the run of lowest inertia among restarts initialised on `points` and on `coreset`."""
    coreset_initial = draw_initial_centroids(coreset, k, 3 * _RESTART_COUNT, 3, rng)
    coreset_runs = run_lloyd(coreset, coreset_initial, 30)
    # Restarts on the rows split a large cluster better than those on the coreset.
    initial = [
        _select_best_runs(coreset_runs, _RESTART_COUNT).centroids,
        draw_initial_centroids(points, k, _RESTART_COUNT, 2, rng),
    ]
    finalists = _select_best_runs(run_lloyd(points, np.concatenate(initial), 5), 2)
    return _select_best_runs(run_lloyd(points, finalists.centroids, 25), 1)


def _select_best_runs(runs: KMeansRuns, count: int) -> KMeansRuns:
    # Inertias that differ by rounding alone are a tie, which the first run wins.
    excess = np.round(runs.inertia / max(runs.inertia.min(), runs.inertia.max() * 1e-9, 1e-300), 5)
    return KMeansRuns(*(array[excess.argsort(kind="stable")[:count]] for array in runs))
