"""Running OPTICS, DBSCAN, k-means and the embeddings on a sample, over their parameter grids."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from lvdask.latent import cluster_validation, optics
from lvdask.latent.cluster_validation import NEIGHBOUR_COUNT, find_valleys, propagate_labels
from lvdask.latent.distances import standardise_vectors
from lvdask.latent.kmeans import cluster_count
from lvdask.latent.optics import NeighbourGraph
from lvdask.latent.projection import compute_embedding
from lvdask.parallel.scheduling import create_progress_bar, one_blas_thread

_EPS_GRID_SIZE = 50
_MIN_SAMPLES_GRID_SIZE = 8
_EMBEDDING_VALLEY_DEPTHS = np.arange(1.5, 4.6, 0.25)
"""Depth thresholds for valleys in an embedding, tuned with those of `cluster_validation`."""


def create_min_samples_grid(row_count: int) -> np.ndarray:
    """Return the default values of min_samples: a geometric series from 4."""
    maximum = np.clip(row_count // 40, 12, 128)
    return np.unique(np.geomspace(4, maximum, _MIN_SAMPLES_GRID_SIZE).round().astype(int))


def run_parameter_sweep(
    vectors: np.ndarray,
    min_samples: np.ndarray,
    min_size: int,
    embedding_methods: Sequence[str],
    seed: int,
) -> xr.Dataset:
    """Return the Dataset that a study stores, for unique `vectors`; distances are in their unit."""
    scaled, _, scale = standardise_vectors(vectors)
    graph = optics.build_neighbour_graph(scaled, max(int(min_samples[-1]), NEIGHBOUR_COUNT))
    orderings = optics.compute_orderings(graph, min_samples)
    with one_blas_thread:
        pairs = zip(orderings, min_samples, strict=True)
        # Labels, shaped (clear or faint, min_samples, rows).
        valleys = np.stack([find_valleys(graph, *pair, min_size) for pair in pairs], 1)
        clear = max(valleys[0, ::-1], key=np.max)
        k_values = cluster_count.create_k_grid(len(scaled), valleys.max() + 1, min_size)
        cell_count = cluster_count.choose_cell_count(len(scaled), clear)
        *runs, cells = cluster_count.sweep_k(scaled, [*k_values, cell_count], seed)
        silhouettes = cluster_count.compute_silhouettes(scaled, runs)
        separated = cluster_count.find_separated_partition(graph, runs, min_size)
        kmeans_counts = cluster_validation.count_merged_cells(
            graph, cells.labels[0], max(clear, separated, key=np.max), min_size
        ).clip(separated.max() + 1)
        if clear.max() < 0 and kmeans_counts[0] > 1:
            best_k = cluster_count.choose_k_by_silhouette(kmeans_counts[0], silhouettes)
            kmeans_counts[1] = max(kmeans_counts[1], best_k)

    eps = optics.create_eps_grid(orderings, _EPS_GRID_SIZE)
    cluster_counts, noise_fractions = optics.sweep_eps(orderings, eps, min_size)
    orderings = [ordering.scale_distances(scale) for ordering in orderings]
    sweep_dims, row_dims = ("algorithm", "min_samples", "eps"), ("min_samples", "sample")
    variables = {
        "vector": (("sample", "latent"), vectors),
        "spacing": ("sample", cluster_validation.get_spacing(graph) * scale),
        **{
            key: (row_dims, np.stack([getattr(ordering, field) for ordering in orderings]))
            for field, key in optics.ORDERING_KEYS.items()
        },
        "n_clusters": (sweep_dims, cluster_counts),
        "noise": (sweep_dims, noise_fractions),
        "valley": (
            ("level", *row_dims),
            [[_expand_clusters(graph, labels) for labels in level] for level in valleys],
        ),
        "inertia": ("k", [run.inertia[0] * scale**2 for run in runs]),
        "silhouette": ("k", silhouettes),
        "kmeans_count": ("level", kmeans_counts),
    }
    with create_progress_bar("embedding", len(embedding_methods)) as bar:
        for method in embedding_methods:
            embedding = compute_embedding(scaled, method, seed)
            labels, dim = _cluster_embedding(graph, embedding, min_size), f"{method}_k"
            variables[method] = (("sample", "component"), embedding)
            variables[dim] = (dim, list(labels))
            variables[f"{method}_label"] = ((dim, "sample"), np.stack([*labels.values()]))
            bar.update()
    variables["pca"] = (("sample", "component"), compute_embedding(vectors, "pca", seed))
    coords = {"algorithm": list(optics.METHODS), "min_samples": min_samples, "eps": eps * scale}
    return xr.Dataset(variables, coords | {"k": k_values, "level": ["clear", "faint"]})


def _expand_clusters(graph: NeighbourGraph, labels: np.ndarray) -> np.ndarray:
    """Extend clusters to the unlabelled rows around them, except outliers."""
    expanded = cluster_validation.remove_outliers(graph, propagate_labels(graph, labels))
    return optics.relabel_by_size(expanded)


def _cluster_embedding(
    graph: NeighbourGraph, embedding: np.ndarray, min_size: int
) -> dict[int, np.ndarray]:
    """Return ``{cluster count: labels}`` of an embedding, over a range of valley depths."""
    min_samples = int(np.clip(len(embedding) // 100, min(10, min_size), 128))
    embedded = optics.build_neighbour_graph(
        standardise_vectors(embedding)[0], max(min_samples, NEIGHBOUR_COUNT)
    )
    ordering = optics.compute_ordering(embedded, min_samples)
    valleys = find_valleys(embedded, ordering, min_samples, min_size, _EMBEDDING_VALLEY_DEPTHS)
    with one_blas_thread:
        partitions = [
            cluster_validation.merge_split_clusters(graph, propagate_labels(embedded, labels))
            for labels in valleys
        ]
    return {int(labels.max()) + 1: labels for labels in sorted(partitions, key=np.max)}
