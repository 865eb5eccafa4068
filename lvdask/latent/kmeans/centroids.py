"""Fitting k-means centroids: initialisation on a subsample, then Lloyd's algorithm."""

from typing import NamedTuple

import dask.array as da
import numpy as np

from lvdask.core.devices import Array, get_array_module, to_numpy
from lvdask.core.errors import InputError, check_count
from lvdask.core.sampling import draw_uniform_by_row
from lvdask.latent.distances import standardise_vectors
from lvdask.latent.kmeans import lloyd
from lvdask.latent.nearest import find_nearest_centroids
from lvdask.latent.rows import ChunkedVectors, RowSample, VectorChunk
from lvdask.parallel.graph import GraphBuilder
from lvdask.parallel.scheduling import one_blas_thread, use_local_scheduler

DEFAULT_SAMPLE_SIZE = 2**16
MAX_CLUSTERS = 4096
_INITIALISATION_ROWS = 2**12
_DASK_ML_CHUNK_ROWS = 2**16
_MAX_ITERATIONS = 300  # as dask-ml's default
_TOLERANCE = 10 * lloyd.TOLERANCE
"""Tolerance on the summed squared centroid shift: 1e-3 (scikit-learn: 1e-4), as the initial
centroids are near convergence."""


class ClusterStatistics(NamedTuple):
    """Centroids shaped (k, latent), the summed weight of each cluster, and the inertia."""

    centroids: np.ndarray
    sizes: np.ndarray
    inertia: float


def fit_centroids(
    rows: ChunkedVectors, k: int, sample_size: int | None, seed: int, valid_fraction: float = 1.0
) -> ClusterStatistics:
    """Fit `k` centroids to about `sample_size` rows (None: all), sorted by descending size.

    This function selects the engine for Lloyd's algorithm: the kernel in `lloyd` if the sample
    holds every row, where it finishes before dask-ml has built its graphs, and dask-ml otherwise.
    `valid_fraction` is as in `ChunkedVectors.draw_sample`.
    """
    if k > MAX_CLUSTERS:
        raise InputError(f"k must be at most {MAX_CLUSTERS}, not {k}")
    draw_count = max(sample_size or DEFAULT_SAMPLE_SIZE, 4 * k)
    sample = rows.draw_sample(draw_count, check_count("seed", seed, 0), valid_fraction)
    if len(sample.vectors) < k:
        raise InputError(
            f"{k} clusters need at least as many finite rows of positive weight, "
            f"and there are {len(sample.vectors)}"
        )
    vectors, origin, scale = standardise_vectors(sample.vectors)
    weights = sample.weights / sample.weights.mean()
    initial = _initialise_centroids(RowSample(sample.indices, vectors, weights), k, seed)

    if rows.row_count <= draw_count:
        points = lloyd.WeightedPoints.from_vectors(vectors, weights)
        run = lloyd.run_lloyd(points, initial[None], _MAX_ITERATIONS, _TOLERANCE)
        centroids = run.centroids[0, :, : rows.vector_length] * scale + origin
        _, sizes, inertia = _sum_by_cluster(sample.vectors, sample.weights, centroids, False)
        return _sort_by_size(ClusterStatistics(centroids, sizes, inertia))

    if sample_size is None:
        centroids = _run_dask_ml(_persist_training_rows(rows, origin, scale, seed), initial)
    else:
        if rows.weights is not None:
            # At least two copies of the mean row, which keeps the rounding error of weights small.
            gain = max(2, DEFAULT_SAMPLE_SIZE / 4 / len(weights))
            vectors = vectors.repeat(_round_weights(sample.indices, weights * gain, seed), axis=0)
        training = da.from_array(vectors, (_DASK_ML_CHUNK_ROWS, -1), name=False)
        with use_local_scheduler():  # the sample is small, and already in this process
            centroids = _run_dask_ml(training, initial)
    centroids = centroids * scale + origin

    if rows.weights is not None:  # one exact iteration removes the rounding error of the weights
        centroids = compute_cluster_statistics(rows, centroids, update=True).centroids
    return _sort_by_size(compute_cluster_statistics(rows, centroids))


def compute_cluster_statistics(
    rows: ChunkedVectors, centroids: np.ndarray, update: bool = False
) -> ClusterStatistics:
    """Assign all rows to `centroids` in one pass; `update` moves each to its cluster's mean."""
    parts = rows.compute_per_chunk("clustering", _sum_chunk_by_cluster, centroids, update)
    offsets, sizes, inertia = (np.sum(column, axis=0) for column in zip(*parts, strict=True))
    if update:
        centroids = centroids + offsets / np.where(sizes > 0, sizes, 1)[:, None]
    return ClusterStatistics(centroids, sizes, float(inertia))


def _sort_by_size(clusters: ClusterStatistics) -> ClusterStatistics:
    order = np.argsort(-clusters.sizes, kind="stable")
    return ClusterStatistics(clusters.centroids[order], clusters.sizes[order], clusters.inertia)


def _initialise_centroids(sample: RowSample, k: int, seed: int) -> np.ndarray:
    """Return the centroids of the best of several k-means runs on a subsample."""
    _, vectors, weights = sample
    if len(vectors) > (size := max(_INITIALISATION_ROWS, 16 * k)):
        # Half of the probability is proportional to the squared norm, which retains distant rows.
        cost = weights * np.einsum("ij,ij->i", vectors, vectors)
        probability = (weights / weights.sum() + cost / (cost.sum() or 1.0)) * size / 2
        drawn = draw_uniform_by_row(sample.indices, seed + 2) < probability
        drawn[:k] = True
        vectors, weights = vectors[drawn], weights[drawn] / probability[drawn].clip(max=1)
    points, rng = lloyd.WeightedPoints.from_vectors(vectors, weights), np.random.default_rng(seed)
    # With one trial, the coreset occasionally misses a cluster of 0.1% of the rows.
    coreset = lloyd.build_coreset(points, k, rng, trial_count=2)
    return lloyd.find_best_run(points, coreset, k, rng).centroids[0, :, : vectors.shape[1]]


def _run_dask_ml(training: da.Array, initial: np.ndarray) -> np.ndarray:
    from dask_ml.cluster import KMeans

    with one_blas_thread:
        engine = KMeans(len(initial), init=initial.astype(training.dtype), tol=_TOLERANCE)
        centroids = engine.fit(training).cluster_centers_.astype(np.float64)
    # dask-ml moves the centroid of an empty cluster to zero.
    return np.where(centroids.any(axis=1, keepdims=True), centroids, initial)


def _round_weights(indices: np.ndarray, weights: np.ndarray, seed: int) -> np.ndarray:
    """Round weights stochastically to repeat counts, since dask-ml takes no weights."""
    return (weights + draw_uniform_by_row(indices, seed + 1)).astype(np.int64)


def _persist_training_rows(
    rows: ChunkedVectors, origin: np.ndarray, scale: float, seed: int
) -> da.Array:
    """Return all finite rows, standardised, repeated by weight and persisted in host memory."""
    graph = GraphBuilder()
    gain = 2 * rows.row_count / rows.compute_total_weight()
    blocks = [
        graph.add(_prepare_training_chunk, chunk, origin, scale, gain, seed)
        for chunk in rows.add_chunk_tasks(graph)
    ]
    meta = np.empty((0, 0), np.result_type(rows.data.dtype, np.float32))
    training = graph.array(blocks, ((np.nan,) * len(blocks), (rows.vector_length,)), meta)
    return training.persist().compute_chunk_sizes()


def _prepare_training_chunk(
    chunk: VectorChunk, origin: np.ndarray, scale: float, gain: float, seed: int
) -> np.ndarray:
    vectors, weights = chunk.flatten_rows()
    vectors = to_numpy(vectors)
    repeats = np.isfinite(vectors).all(axis=1).astype(np.int64)
    if weights is not None:
        repeats *= _round_weights(chunk.get_row_indices(), to_numpy(weights) * gain, seed)
    scaled = (vectors.repeat(repeats, axis=0) - origin) / scale
    return scaled.astype(np.result_type(vectors.dtype, np.float32))


def _sum_chunk_by_cluster(
    chunk: VectorChunk, centroids: np.ndarray, with_offsets: bool
) -> tuple[np.ndarray, np.ndarray, float]:
    return _sum_by_cluster(*chunk.select_rows(), centroids, with_offsets)


def _sum_by_cluster(
    vectors: Array, weights: Array | None, centroids: np.ndarray, with_offsets: bool
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return each cluster's weighted sum of offsets from its centroid, its size, and the inertia.

    The offsets are zero unless `with_offsets`, which requires `weights`.
    """
    xp, offset_sums = get_array_module(vectors), np.zeros_like(centroids)
    if len(vectors) == 0:
        return offset_sums, np.zeros(len(centroids)), 0.0
    labels, squares = find_nearest_centroids(vectors, centroids)

    def sum_by_label(values: Array | None) -> np.ndarray:
        return to_numpy(xp.bincount(labels + 1, values, len(centroids) + 1))[1:].astype(np.float64)

    if with_offsets:
        for k in range(centroids.shape[1]):
            offsets = xp.where(labels < 0, 0, vectors[:, k] - xp.asarray(centroids[:, k])[labels])
            offset_sums[:, k] = sum_by_label(offsets * weights)
    inertia = float((squares if weights is None else squares * weights).sum())
    return offset_sums, sum_by_label(weights), inertia
