"""Significance tests for clusters: reachability valleys, boundary strength and density gaps.

An *edge* joins a row to one of its nearest neighbours. The *bisection width* of a cluster is the
number of edges that cross the median of its principal axis; a boundary is compared with it.

The thresholds were tuned on the synthetic families of ``python -m benchmarks study``.
"""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter1d

from lvdask.latent.distances import compute_squared_distances
from lvdask.latent.optics import NeighbourGraph, Ordering, relabel_by_size

NEIGHBOUR_COUNT = 20
"""The neighbours of a row that the tests use, the row itself included."""

_VALLEY_DEPTHS = (6.0, 4.5)
"""The minimum depth of a clear and of a faint valley, in standard deviations of a count."""
_PROBE_COUNT = 24
"""The number of rows at which the depth of a valley is measured."""

# On a curve, one random gap disconnects the rows, so a valley must be deeper or narrower.
_CURVE_MAX_DIMENSION = 1.5
_CURVE_DEPTH_PENALTY = 1.5
_CURVE_MAX_DIAMETER = 0.5  # in units of eps

_BOUNDARY_THRESHOLDS = ((0.35, 0.45), (0.03, 0.6))
"""For a clear and a faint boundary: the minimum drop in log density, or else the maximum ratio of
its edges to the bisection width."""
# Both tests subtract this many standard errors, which are larger for a short boundary.
_DENSITY_DROP_ERRORS = 1.5
_EDGE_RATIO_ERRORS = 1.2
_MIN_EDGE_RATIO = 0.1

_GAP_MAX_DENSITY_RATIO = 0.5
_GAP_MIN_DEVIATIONS = 3.0
_GAP_MAX_EDGE_RATIO = 0.5
_GAP_HALF_WIDTHS = (0.1, 0.2)  # as fractions of the distance between two centroids

_MERGE_EDGE_RATIO_LIMITS = (0.3, 2)
_MERGE_REFERENCE_WIDTH = 35 * NEIGHBOUR_COUNT
"""The bisection width at which `merge_split_clusters` requires an edge ratio of 1."""

_OUTLIER_SPACING_FACTOR = 2.5
"""A row is an outlier if its spacing exceeds this multiple of the median in its cluster."""


class _Peak(NamedTuple):
    """A peak of the reachability plot, and the extent and depth of the valley on each side."""

    start: int
    peak_index: int
    stop: int
    depths: list[float]


def find_valleys(
    graph: NeighbourGraph,
    ordering: Ordering,
    min_samples: int,
    min_size: int,
    min_depths: Iterable[float] = _VALLEY_DEPTHS,
) -> np.ndarray:
    """Label the valleys of the reachability plot, shaped (min_depths, rows); other rows get -1."""
    peaks = _find_peaks(graph, ordering, min_samples, min_size)
    return np.stack([_label_valleys(ordering, peaks, min_depth) for min_depth in min_depths])


def _find_peaks(
    graph: NeighbourGraph, ordering: Ordering, min_samples: int, min_size: int
) -> list[_Peak]:
    """Return the peaks with at least `min_size` rows on both sides, by increasing height."""
    heights, peaks, is_curve = ordering.reachability, [], _is_curve(graph)
    maxima = np.flatnonzero(heights == maximum_filter1d(heights, 2 * min_size - 1, mode="nearest"))
    for index in sorted(maxima[1:].tolist(), key=heights.__getitem__):
        eps = heights[index]
        start = int(np.flatnonzero(heights[:index] >= eps)[-1])
        stop = index + 1 + int(np.append(heights[index + 1 :] > eps, True).argmax())
        if min(index - start, stop - index) >= min_size:
            sides = ordering.order[start:index], ordering.order[index:stop]
            depths = [_measure_depth(graph, side, eps, min_samples, is_curve) for side in sides]
            peaks.append(_Peak(start, index, stop, depths))
    return peaks


def _measure_depth(
    graph: NeighbourGraph, rows: np.ndarray, eps: float, min_samples: int, is_curve: bool
) -> float:
    """Return by how many standard deviations a valley's neighbour count exceeds its peak's.

    Rows at a peak of height `eps` have `min_samples` neighbours within `eps`. The comparison of
    counts is independent of the unit and the dimension.
    """
    probes = rows[np.arange(_PROBE_COUNT) * len(rows) // _PROBE_COUNT]
    squares = compute_squared_distances(graph.vectors[probes], graph.columns)
    diameter = np.quantile(squares[:, rows].max(axis=1), 0.9, method="higher") ** 0.5
    if len(rows) > min_samples and diameter < eps * (_CURVE_MAX_DIAMETER if is_curve else 1):
        return np.inf  # smaller than its distance to other rows: a cluster at any row count
    count = np.sort((squares < eps**2).sum(axis=1))[3 * _PROBE_COUNT // 4]
    return 2 * float(np.sqrt(count) - np.sqrt(min_samples)) - _CURVE_DEPTH_PENALTY * is_curve


def _label_valleys(ordering: Ordering, peaks: list[_Peak], min_depth: float) -> np.ndarray:
    """Label the rows of each valley of at least `min_depth`, up to its own peak."""
    labels, count = np.full(len(ordering.order), -1, np.int32), 0
    for start, index, stop, depths in peaks:
        sides = ordering.order[start:index], ordering.order[index:stop]
        labelled = [labels[side].max() >= 0 for side in sides]
        if all(done or depth >= min_depth for done, depth in zip(labelled, depths, strict=True)):
            for side in itertools.compress(sides, np.logical_not(labelled)):
                labels[side], count = count, count + 1
    return relabel_by_size(labels)


def _is_curve(graph: NeighbourGraph) -> bool:
    """Return whether the rows lie on a curve; six neighbours fit within any cluster."""
    return _estimate_intrinsic_dimension(graph.distances[:, :6]) < _CURVE_MAX_DIMENSION


def _estimate_intrinsic_dimension(distances: np.ndarray) -> float:
    """Return the median maximum-likelihood dimension, from sorted neighbour distances."""
    logs = np.log(distances[:, 1:NEIGHBOUR_COUNT].clip(1e-300))
    return 1 / max(np.median((logs[:, -1:] - logs[:, :-1]).mean(axis=1)), 0.01)


def propagate_labels(graph: NeighbourGraph, labels: np.ndarray) -> np.ndarray:
    """Repeatedly give each unlabelled row the label of its nearest labelled neighbour."""
    labels = labels.copy()
    for neighbour_count in (3, 6, NEIGHBOUR_COUNT):
        while len(rows := np.flatnonzero(labels < 0)):
            candidates = labels[graph.indices[rows, :neighbour_count]]
            labels[rows] = candidates[np.arange(len(rows)), (candidates >= 0).argmax(axis=1)]
            if labels[rows].max() < 0:
                break
    return labels


def get_spacing(graph: NeighbourGraph) -> np.ndarray:
    """Return each row's distance to its middle neighbour, which decreases with density."""
    return graph.distances[:, NEIGHBOUR_COUNT // 2]


def compute_spacing_limits(spacing: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the maximum spacing of an inlier of each cluster, followed by 0 for noise."""
    medians = [np.median(spacing[labels == k]) for k in range(labels.max() + 1)]
    return _OUTLIER_SPACING_FACTOR * np.array([*medians, 0])


def remove_outliers(graph: NeighbourGraph, labels: np.ndarray) -> np.ndarray:
    """Return `labels` with -1 for rows whose spacing exceeds the limit of their cluster."""
    spacing = get_spacing(graph)
    return np.where(spacing > compute_spacing_limits(spacing, labels)[labels], -1, labels)


def merge_split_clusters(graph: NeighbourGraph, labels: np.ndarray) -> np.ndarray:
    """Merge clusters of an embedding that are connected in the original space, `graph`.

    Embeddings split thin shapes, which have few edges across them. The edge ratio at which two
    clusters merge therefore grows with their bisection width.
    """
    labels = relabel_by_size(remove_outliers(graph, relabel_by_size(labels)))
    edges, widths = _count_edges(graph, labels), _compute_bisection_widths(graph, labels)
    while len(edges) > 1:
        np.fill_diagonal(edges, 0)
        width = np.sqrt(np.outer(widths, widths))
        scores = edges / width / (width / _MERGE_REFERENCE_WIDTH).clip(*_MERGE_EDGE_RATIO_LIMITS)
        a, b = np.unravel_index(scores.argmax(), scores.shape)
        if scores[a, b] < 1:
            break
        labels[labels == b] = a
        _merge_table_entries(edges, a, b)
        widths[a] = _compute_bisection_width(graph, np.flatnonzero(labels == a))
    return relabel_by_size(labels)


def count_merged_cells(
    graph: NeighbourGraph, cells: np.ndarray, known_labels: np.ndarray, min_size: int
) -> np.ndarray:
    """Merge the `cells` of a k-means over-segmentation; return the clear and faint cluster counts.

    Two cells stay separate if the density drops between them, if they share few edges relative to
    their bisection widths, or if they lie in different clusters of `known_labels`.
    """
    if _is_curve(graph):  # boundaries have too few edges to test
        return np.full(len(_BOUNDARY_THRESHOLDS), known_labels.max() + 1)
    labels = _apply_majority_filter(graph, cells, 3 * min_size // 2)
    labels = remove_outliers(graph, relabel_by_size(labels, 4))
    # Averaging this rather than its log lets the dense part of a boundary dominate the mean.
    inverse_squares = graph.distances[:, NEIGHBOUR_COUNT - 1].clip(1e-70) ** -2
    edge_values = inverse_squares[graph.indices[:, 1:NEIGHBOUR_COUNT]]
    value_sums = _count_edges(graph, labels, edge_values.clip(max=inverse_squares[:, None]))
    cell_count, exponent = labels.max() + 1, _estimate_intrinsic_dimension(graph.distances) / 2
    edges, widths = _count_edges(graph, labels), _compute_bisection_widths(graph, labels)
    # A cell belongs to the known cluster that covers most of it, if that is a quarter or more.
    overlaps = _cross_tabulate(labels, known_labels, cell_count, max(known_labels.max() + 1, 1))
    is_covered = 4 * overlaps.max(axis=1) >= np.bincount(labels + 1)[1:]
    known = np.where(is_covered, overlaps.argmax(axis=1), -1)
    counts = []
    for min_drop, max_edge_ratio in _BOUNDARY_THRESHOLDS[::-1]:
        while cell_count:
            # The negative log density: within cells on the diagonal, and at boundaries elsewhere.
            sparsity = -exponent * np.log((value_sums / edges.clip(1)).clip(1e-300))
            drops = sparsity - np.maximum.outer(sparsity.diagonal(), sparsity.diagonal())
            drops -= _DENSITY_DROP_ERRORS * np.sqrt(NEIGHBOUR_COUNT / edges.clip(1))
            width = np.minimum.outer(widths, widths)
            ratio = max_edge_ratio - _EDGE_RATIO_ERRORS * np.sqrt(NEIGHBOUR_COUNT / width)
            has_few_edges = edges < width * ratio.clip(_MIN_EDGE_RATIO)
            is_distinct = (known[:, None] != known) & (np.minimum.outer(known, known) >= 0)
            drops[is_distinct | has_few_edges | np.eye(cell_count, dtype=bool)] = np.inf
            a, b = np.unravel_index(drops.argmin(), drops.shape)
            if drops[a, b] >= min_drop:
                break
            labels[labels == b], known[a] = a, max(known[a], known[b])
            _merge_table_entries(edges, a, b)
            _merge_table_entries(value_sums, a, b)
            widths[a] = _compute_bisection_width(graph, np.flatnonzero(labels == a))
        counts.append(_count_density_modes(graph, relabel_by_size(labels, min_size)))
    return np.array(counts[::-1])


def _count_density_modes(graph: NeighbourGraph, labels: np.ndarray) -> int:
    """Count the clusters that contain a local density maximum, unlike the end of a heavy tail."""
    spacing, count = get_spacing(graph), 0
    for k in range(labels.max() + 1):
        rows = np.flatnonzero(labels == k)
        neighbours = graph.indices[rows, : min(len(rows), NEIGHBOUR_COUNT)]
        # Adjacent noise rows are compared too, since they may be the denser part of the same tail.
        others = np.append(neighbours[spacing[rows].argmin()], neighbours[labels[neighbours] < 0])
        count += bool(spacing[others].min() >= spacing[rows].min())
    return count


def _apply_majority_filter(
    graph: NeighbourGraph, labels: np.ndarray, neighbour_count: int
) -> np.ndarray:
    """Give each row its neighbours' most frequent label, which moves boundaries to low density."""
    neighbours = graph.indices[:, : min(neighbour_count, NEIGHBOUR_COUNT)]
    rows = np.arange(len(neighbours))[:, None]
    for _ in range(5):
        votes = _cross_tabulate(rows, labels[neighbours], len(rows), max(labels.max() + 1, 1))
        labels = np.where(votes.any(axis=1), votes.argmax(axis=1), -1)
    return labels


def _count_edges(
    graph: NeighbourGraph, labels: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the symmetric table of edge counts, or summed edge `weights`, between clusters."""
    count, neighbour_labels = labels.max() + 1, labels[graph.indices[:, 1:NEIGHBOUR_COUNT]]
    table = _cross_tabulate(labels[:, None], neighbour_labels, count, count, weights)
    return table + table.T


def _merge_table_entries(table: np.ndarray, target: np.intp, source: np.intp) -> None:
    """Add the row and column `source` to the row and column `target`, and zero them."""
    for view in (table, table.T):
        view[target] += view[source]
        view[source] = 0


def _compute_bisection_widths(graph: NeighbourGraph, labels: np.ndarray) -> np.ndarray:
    clusters = (np.flatnonzero(labels == k) for k in range(labels.max() + 1))
    return np.array([_compute_bisection_width(graph, rows) for rows in clusters])


def _compute_bisection_width(graph: NeighbourGraph, rows: np.ndarray) -> int:
    """Count the edges across the median of the principal axis of `rows`; at least 1."""
    centred = graph.vectors[rows] - graph.vectors[rows].mean(axis=0)
    projections = centred @ centred[np.einsum("ij,ij->i", centred, centred).argmax()]
    for _ in range(4):  # power iteration
        axis = projections @ centred
        projections = centred @ (axis / (np.abs(axis).max() or 1.0))
    side = np.zeros(len(graph.vectors), np.int8)
    side[rows] = np.where(projections > np.median(projections), 1, -1)
    return max(int((side[graph.indices[rows, 1:NEIGHBOUR_COUNT]] == -side[rows, None]).sum()), 1)


def _cross_tabulate(
    a: np.ndarray, b: np.ndarray, a_count: int, b_count: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the (a_count, b_count) contingency table of two label arrays, without noise."""
    pairs, size = ((a + 1) * (b_count + 1) + b + 1).ravel(), (a_count + 1) * (b_count + 1)
    table = np.bincount(pairs, None if weights is None else weights.ravel(), size)
    return table.reshape(a_count + 1, b_count + 1)[1:, 1:]


def are_clusters_separated(graph: NeighbourGraph, labels: np.ndarray) -> bool:
    """Return whether a density gap separates each cluster from the three nearest to it."""
    members = [graph.vectors[labels == k] for k in range(labels.max() + 1)]
    if len(members) < 2:
        return False
    centroids = np.array([rows.mean(axis=0) for rows in members])
    squares = np.square(centroids[:, None] - centroids).sum(axis=2)
    nearest = squares.argsort(axis=1)[:, 1:4].tolist()
    pairs = {(min(a, b), max(a, b)) for a, others in enumerate(nearest) for b in others}
    if not all(_has_gap(members[a], members[b]) for a, b in sorted(pairs, key=squares.__getitem__)):
        return False
    # The two halves of an arc also project to a bimodal distribution, but share many edges.
    labels = remove_outliers(graph, labels)
    edges = np.triu(_count_edges(graph, labels), 1)
    widths = _compute_bisection_widths(graph, labels)
    return bool((edges < _GAP_MAX_EDGE_RATIO * np.sqrt(np.outer(widths, widths))).all())


def _has_gap(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether the density has a significant minimum between the centroids of `a` and `b`.

    Each half of the rows is projected onto the line that was fitted to the other half, since in
    high dimensions any two groups are separated along their own line.
    """
    parts = []
    for half in (0, 1):
        start, end = a[half::2].mean(axis=0), b[half::2].mean(axis=0)
        rows = np.concatenate([a[1 - half :: 2], b[1 - half :: 2]])
        parts.append((rows - start) @ (end - start) / max(np.square(end - start).sum(), 1e-300))
    projections, bin_centres = np.sort(np.concatenate(parts)), np.linspace(0, 1, 21)
    for half_width in _GAP_HALF_WIDTHS:
        low, high = projections.searchsorted([bin_centres - half_width, bin_centres + half_width])
        counts = high - low
        peaks = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
        is_significant = peaks - counts > _GAP_MIN_DEVIATIONS * np.sqrt(peaks + counts)
        if (is_significant & (counts < _GAP_MAX_DENSITY_RATIO * peaks)).any():
            return True
    return False
