"""Choosing k: k-means over a range of k, and the estimate behind ``k="auto"``.

The constants were tuned with those of `cluster_validation`.
"""

import logging
from collections.abc import Sequence

import numpy as np

from lvdask.core.errors import InputError, check_count
from lvdask.latent import cluster_validation, optics
from lvdask.latent.cluster_validation import NEIGHBOUR_COUNT, count_merged_cells
from lvdask.latent.distances import compute_squared_distances, standardise_vectors, to_column_major
from lvdask.latent.kmeans import lloyd
from lvdask.latent.optics import NeighbourGraph, relabel_by_size
from lvdask.latent.preprocessing import (
    dither_quantised_columns,
    draw_shuffled_sample,
    find_unique_rows,
)
from lvdask.latent.rows import ChunkedVectors
from lvdask.parallel.scheduling import one_blas_thread

logger = logging.getLogger(__name__)

MIN_ROW_COUNT = 24
"""The minimum number of unique rows for the significance tests."""

_SAMPLE_SIZE = 2500
_MIN_SAMPLES = (6, 16)
_SMALL_SAMPLE_MIN_SAMPLES = (4, 8)
_SMALL_SAMPLE_MIN_SILHOUETTE = 0.7
_DEFAULT_MAX_K = 20
_MAX_K = 64
_SILHOUETTE_ROWS = 1200


def resolve_cluster_count(
    rows: ChunkedVectors, k: int | str, minimum: int, seed: int, valid_fraction: float = 1.0
) -> int:
    """Return `k`, checked against `minimum`, or for ``"auto"`` an estimate, which may be 1."""
    if not isinstance(k, str):
        return check_count("k", k, minimum)
    if k != "auto":
        raise InputError(f"k must be an integer or 'auto', not {k!r}")
    seed = check_count("seed", seed, 0)
    vectors = draw_shuffled_sample(rows, _SAMPLE_SIZE, seed, valid_fraction).vectors
    count = _estimate_cluster_count(dither_quantised_columns(vectors, seed), seed)
    logger.info("k='auto': chose k=%d from %d rows", count, len(vectors))
    return count


def _estimate_cluster_count(vectors: np.ndarray, seed: int) -> int:
    """Return the number of clusters by a reduced parameter study; 1 means no structure."""
    if (row_count := len(unique := find_unique_rows(vectors))) < 2:
        return 1
    if row_count < MIN_ROW_COUNT:
        scaled = standardise_vectors(vectors)[0]
        runs = sweep_k(scaled, range(2, min(row_count, max(len(scaled) // 2, 2)) + 1), seed)
        scores = compute_silhouettes(scaled, runs)
        return 2 + int(np.argmax(scores)) if max(scores) > _SMALL_SAMPLE_MIN_SILHOUETTE else 1
    scaled, min_size = standardise_vectors(vectors[unique])[0], get_default_min_size(row_count)
    graph = optics.build_neighbour_graph(scaled, NEIGHBOUR_COUNT)
    min_samples = _MIN_SAMPLES if min_size >= 10 else _SMALL_SAMPLE_MIN_SAMPLES
    orderings = zip(optics.compute_orderings(graph, min_samples), min_samples, strict=True)
    with one_blas_thread:
        valleys = max(
            (cluster_validation.find_valleys(graph, *pair, min_size)[0] for pair in orderings),
            key=np.max,
        )
        k_values = [*create_k_grid(row_count, 0, min_size), choose_cell_count(row_count, valleys)]
        *runs, cells = sweep_k(scaled, k_values, seed)
        min_k = find_separated_partition(graph, runs, min_size).max() + 1
        if valleys.max() >= 0:
            return int(max(valleys.max() + 1, min_k))
        min_k = min_k or count_merged_cells(graph, cells.labels[0], valleys, min_size)[0]
        return choose_k_by_silhouette(min_k, compute_silhouettes(scaled, runs)) if min_k > 1 else 1


def get_default_min_size(row_count: int) -> int:
    """Return the default minimum cluster size: 0.5% of the rows, and at least 6 to 10."""
    return max(6, min(10, row_count // 30), row_count // 200)


def create_k_grid(row_count: int, expected_k: int, min_size: int) -> list[int]:
    """Return the consecutive values of k to sweep, starting at 2."""
    max_k = min(max(_DEFAULT_MAX_K, expected_k + 4), _MAX_K, row_count // min_size)
    return list(range(2, max(max_k, 2) + 1))


def choose_cell_count(row_count: int, labels: np.ndarray) -> int:
    """Return the k of the over-segmentation for `count_merged_cells`, given known `labels`."""
    return min(max(min(32, row_count // 15), 2 * labels.max() + 2, 2), row_count // 4)


def choose_k_by_silhouette(min_k: int, silhouettes: list[float]) -> int:
    """Return the k >= `min_k` with the highest silhouette; `silhouettes` starts at k = 2.

    This resolves overlapping clusters, which have no density gap between them.
    """
    return int(min_k + np.argmax(silhouettes[min_k - 2 :] or [0]))


def sweep_k(vectors: np.ndarray, k_values: Sequence[int], seed: int) -> list[lloyd.KMeansRuns]:
    """Return the best k-means run for each of `k_values`."""
    points = lloyd.WeightedPoints.from_vectors(vectors, np.ones(len(vectors)))
    coreset = lloyd.build_coreset(points, max(k_values), np.random.default_rng(seed))
    calls = [(points, coreset, k, np.random.default_rng([seed, k])) for k in k_values]
    return optics.map_on_threads("sweeping k", lloyd.find_best_run, calls)


def find_separated_partition(
    graph: NeighbourGraph, runs: list[lloyd.KMeansRuns], min_size: int
) -> np.ndarray:
    """Return the labels of the last run whose clusters are all separated, or else all -1."""
    for run in reversed(runs):
        labels = relabel_by_size(run.labels[0], max(min_size, 2))
        if cluster_validation.are_clusters_separated(graph, labels):
            return labels
    return np.full(len(graph.vectors), -1, np.int32)


def compute_silhouettes(vectors: np.ndarray, runs: list[lloyd.KMeansRuns]) -> list[float]:
    """Return the mean silhouette of each run, from one distance matrix of the leading rows."""
    subset = vectors[:_SILHOUETTE_ROWS]
    distances, scores = np.sqrt(compute_squared_distances(subset, to_column_major(subset))), []
    for run in runs:
        labels = relabel_by_size(run.labels[0, : len(subset)])
        members, sizes = labels[:, None] == np.arange(labels.max() + 1), np.bincount(labels)
        sums = distances @ members.astype(float)
        intra = sums[members] / (sizes[labels] - 1).clip(1)
        inter = np.where(members, np.inf, sums / sizes).min(axis=1)
        with np.errstate(invalid="ignore"):  # `inter` is infinite for a single cluster
            row_scores = np.nan_to_num((inter - intra) / np.maximum(intra, inter))
        scores.append(float((row_scores * (sizes[labels] > 1)).mean()))
    return scores
