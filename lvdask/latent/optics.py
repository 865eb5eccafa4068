"""OPTICS and DBSCAN for any eps and several min_samples, from one nearest-neighbour search."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lvdask.latent.distances import compute_optics_order, find_neighbours, to_column_major
from lvdask.parallel.graph import GraphBuilder
from lvdask.parallel.scheduling import use_local_scheduler

METHODS = ("optics", "dbscan")
_ROWS_PER_TASK = 1024


class NeighbourGraph(NamedTuple):
    """The k-nearest-neighbour graph of a sample."""

    vectors: np.ndarray
    """float64, shaped (rows, latent)."""
    columns: np.ndarray
    """The vectors, as from `to_column_major`."""
    indices: np.ndarray
    """Each row's neighbours by increasing distance, starting with itself; shaped (rows, k)."""
    distances: np.ndarray


class Ordering(NamedTuple):
    """The result of OPTICS for one min_samples. Each field has one entry per row."""

    order: np.ndarray
    """Row indices, in the order in which OPTICS visits them."""
    reachability: np.ndarray
    """Indexed like `order`; the remaining fields are indexed by row."""
    core_distance: np.ndarray
    """The minimum eps at which the row is a core point."""
    border_distance: np.ndarray
    """The minimum eps at which the row is in a DBSCAN cluster."""
    core_neighbour: np.ndarray
    """The core point whose cluster the row joins at `border_distance`."""

    def scale_distances(self, scale: float) -> "Ordering":
        """Return the ordering with all distances multiplied by `scale`."""
        return Ordering(*(field * scale if field.dtype.kind == "f" else field for field in self))


ORDERING_KEYS = {
    "order": "order",
    "reachability": "reachability",
    "core_distance": "core",
    "border_distance": "border",
    "core_neighbour": "owner",
}
"""The variable of a saved study in which each field of `Ordering` is stored."""


def map_on_threads[T](
    label: str, function: Callable[..., T], calls: Iterable[Sequence[Any]]
) -> list[T]:
    """Return ``function(*arguments)`` for each call, locally: sending a sample would cost more."""
    graph = GraphBuilder()
    tasks = [graph.add(function, *map(graph.share, arguments)) for arguments in calls]
    with use_local_scheduler():
        return graph.compute(label, tasks)


def build_neighbour_graph(vectors: np.ndarray, k: int) -> NeighbourGraph:
    """Find the `k` nearest neighbours of each row, itself included."""
    columns, k = to_column_major(vectors), min(k, len(vectors))
    starts = range(0, len(vectors), _ROWS_PER_TASK)
    calls = [(vectors[start : start + _ROWS_PER_TASK], columns, k) for start in starts]
    parts = map_on_threads("finding neighbours", find_neighbours, calls)
    return NeighbourGraph(vectors, columns, *map(np.concatenate, zip(*parts, strict=True)))


def compute_ordering(graph: NeighbourGraph, min_samples: int) -> Ordering:
    """Run OPTICS with no upper limit on eps."""
    core_distance = graph.distances[:, min_samples - 1].copy()
    # A non-core row has fewer than min_samples rows within eps, so `indices` lists all of them.
    indices = graph.indices[:, :min_samples]
    reachability = np.maximum(graph.distances[:, :min_samples], core_distance[indices])
    best = np.arange(len(indices)), reachability.argmin(axis=1)
    order = compute_optics_order(graph.vectors, core_distance)
    return Ordering(*order, core_distance, reachability[best], indices[best])


def compute_orderings(graph: NeighbourGraph, min_samples: Iterable[int]) -> list[Ordering]:
    """Run `compute_ordering` for each of `min_samples`, in parallel."""
    return map_on_threads("ordering", compute_ordering, [(graph, int(m)) for m in min_samples])


def extract_clusters(ordering: Ordering, eps: float, method: str, min_size: int = 1) -> np.ndarray:
    """Return the labels of OPTICS or DBSCAN at `eps`; the two differ only in border points."""
    is_core, is_unreachable = ordering.core_distance <= eps, ordering.reachability > eps
    ordered_labels = np.cumsum(is_unreachable & is_core[ordering.order], dtype=np.int32) - 1
    labels = np.empty(len(is_core), np.int32)
    labels[ordering.order] = np.where(is_unreachable & ~is_core[ordering.order], -1, ordered_labels)
    if method == "dbscan":
        border = np.where(ordering.border_distance <= eps, labels[ordering.core_neighbour], -1)
        labels = np.where(is_core, labels, border)
    return relabel_by_size(labels, min_size)


def relabel_by_size(labels: np.ndarray, min_size: int = 1) -> np.ndarray:
    """Number clusters by descending size; those with under `min_size` rows become noise (-1)."""
    sizes = np.bincount(labels + 1)[1:]
    new_labels = np.full(len(sizes) + 1, -1, np.int32)
    order = np.argsort(-sizes, kind="stable")[: (sizes >= min_size).sum()]
    new_labels[order] = np.arange(len(order))
    return new_labels[labels]


def create_eps_grid(orderings: Sequence[Ordering], size: int) -> np.ndarray:
    """Return `size` values of eps, from nearly all noise to a single cluster.

    The spacing is half logarithmic and half by quantiles of the reachability, since in high
    dimensions the relevant distances differ by only a few per cent.
    """
    reachability = np.concatenate([ordering.reachability[1:] for ordering in orderings])
    logs = np.log(reachability[reachability > 0])
    low, high = np.quantile(logs, 0.002), logs.max() + 0.01
    log_eps = np.linspace(low - 0.01, high, 4096)
    cdf = np.searchsorted(np.sort(logs), log_eps) / len(logs) + np.linspace(0, 1, len(log_eps))
    return np.exp(np.interp(np.linspace(cdf[0], cdf[-1], size), cdf, log_eps))


def sweep_eps(
    orderings: Sequence[Ordering], eps: np.ndarray, min_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return cluster counts and noise fractions, shaped (algorithm, min_samples, eps)."""
    counts = np.empty((len(METHODS), len(orderings), len(eps)), np.int32)
    noise = np.empty(counts.shape)
    for index in np.ndindex(counts.shape):
        labels = extract_clusters(orderings[index[1]], eps[index[2]], METHODS[index[0]], min_size)
        counts[index], noise[index] = labels.max() + 1, np.count_nonzero(labels < 0) / len(labels)
    return counts, noise
