"""DBSCAN of symbols weighted by voxel count, with automatic parameter selection.

One single-linkage tree on the mutual reachability distance holds the result for every eps. The
result with the highest *modularity* is selected: the fraction of adjacent voxel pairs within one
feature, minus the expected fraction for shuffled voxels. Where values vary smoothly, DBSCAN's
boundaries depend on the seed, so clusters are first merged while that increases the modularity. No
single eps suits both a dense background and a rare material, so each feature is then split
recursively. Modularity is insensitive to very small bodies, so these are extracted last.
"""

import dataclasses

import numpy as np
import scipy.sparse as sp
from scipy.cluster import hierarchy
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.distance import squareform

from lvdask.core.errors import InputError
from lvdask.volumes.bodies import find_bodies

MAX_CLUSTERED = 2048
"""The most frequent symbols are clustered, up to this many; others take the nearest label."""

_CORE_FRACTIONS = (0.0003, 0.003, 0.01, 0.03, 0.1)
_MAX_EPS_CANDIDATES = 24
_NEIGHBOUR_COUNT = 12
_NOISE_GAIN_FACTOR = 0.6
_MIN_GAIN = 0.02
_MAX_RESOLUTION = 3.0
_MIN_BODY_VOXELS = 27  # a voxel and its context


@dataclasses.dataclass(frozen=True)
class Clustering:
    """Features of symbols.

    Attributes
    ----------
    labels : (symbol,) int32
        0 is the feature with the largest size, and -1 is noise.
    eps, min_voxels : (feature,)
        The settings of DBSCAN that found each feature.
    modularity : float
    """

    labels: np.ndarray
    eps: np.ndarray
    min_voxels: np.ndarray
    modularity: float


def cluster_symbols(
    points: np.ndarray,
    voxels: np.ndarray,
    pairs: sp.csr_array,
    eps: float | None = None,
    min_voxels: int | None = None,
    keep_noise: bool = False,
    sizes: np.ndarray | None = None,
) -> Clustering:
    """Cluster one point for each symbol; see `lvdask.Voxel2Vec.classify` for the arguments.

    `pairs` counts the neighbouring voxels of each two symbols. Features are numbered by the sum
    of their symbols' `sizes`, by default `voxels`.
    """
    if min_voxels is not None and min_voxels > voxels.sum():
        raise InputError(f"min_voxels is {min_voxels}, but fit had {voxels.sum()} voxels")
    common = np.sort(np.argsort(-voxels, kind="stable")[:MAX_CLUSTERED])
    proxy = np.arange(len(points))
    if len(common) < len(points):
        parts = np.array_split(points, -(-len(points) // 4096))
        proxy = np.concatenate(
            [compute_distances(part, points[common]).argmin(axis=1) for part in parts]
        )
        proxy[common] = np.arange(len(common))
        onto = sp.csr_array((np.ones(len(proxy)), (np.arange(len(proxy)), proxy)))
        pairs = onto.T @ pairs @ onto
    search = _Search(points[common], np.bincount(proxy, voxels), pairs, eps, min_voxels)
    pending, features = search.split(np.arange(len(common)), -np.inf), []
    if not pending:
        raise InputError(f"with eps={eps} every symbol is noise: raise eps, or lower min_voxels")
    while pending:
        feature = pending.pop()
        finer = search.split(feature.members, _MIN_GAIN) if eps is None else []
        pending += finer
        features += [] if finer else [feature]
    if eps is None:
        features = [part for feature in features for part in search.extract_bodies(feature)]
    totals = np.bincount(proxy, voxels if sizes is None else sizes)
    features.sort(key=lambda f: (-totals[f.core if keep_noise else f.members].sum(), f.members[0]))
    labels = np.full(len(common), -1, np.int32)
    for label, feature in enumerate(features):
        labels[feature.core if keep_noise else feature.members] = label
    return Clustering(
        labels[proxy],
        np.array([feature.eps for feature in features]),
        np.array([feature.min_voxels for feature in features]),
        float(_compute_merge_gains(search.pairs.tocoo(), labels + 1, 1).trace()) / 2,
    )


def compute_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the Euclidean distance from each row of `a` to each row of `b`."""
    squares = a @ (-2 * b.T)
    squares += (a * a).sum(axis=1)[:, None]
    squares += (b * b).sum(axis=1)
    return np.sqrt(squares.clip(0, None, out=squares), out=squares)


def normalise_rows(vectors: np.ndarray) -> np.ndarray:
    """Return the rows scaled to unit length; zero rows are unchanged."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)


@dataclasses.dataclass(frozen=True)
class _Feature:
    core: np.ndarray  # DBSCAN's cluster
    members: np.ndarray  # with the noise that lies nearest to it
    eps: float
    min_voxels: int


class _Search:
    def __init__(
        self,
        points: np.ndarray,
        voxels: np.ndarray,
        pairs: sp.csr_array,
        eps: float | None,
        min_voxels: int | None,
    ) -> None:
        self.distance_matrix = compute_distances(points, points)
        np.fill_diagonal(self.distance_matrix, 0)
        self.voxels, self.eps, self.min_voxels = voxels, eps, min_voxels
        self.pairs, self.pair_count = pairs.tocsr() / pairs.sum(), pairs.sum()

    def split(self, members: np.ndarray, min_gain: float) -> list[_Feature]:
        """Return the best clustering of `members`, or [] if its gain is below `min_gain`."""
        # The null model shuffles within the feature, so a homogeneous material is never split. The
        # cap on the resolution bounds the recursion in a smooth field.
        pairs = self.pairs[members][:, members]
        share = pairs.sum()
        resolution = 1 / max(share, 1 / _MAX_RESOLUTION)
        if len(members) < 2 or resolution * share**2 < min_gain:
            return []
        distance_matrix, rows = (
            self.distance_matrix[np.ix_(members, members)],
            np.arange(len(members)),
        )
        order = distance_matrix.argsort(axis=1).astype(np.int16)
        within = self.voxels[members][order].cumsum(axis=1)
        sizes = [max(round(part * within[0, -1]), 1) for part in _CORE_FRACTIONS]
        starts, ends = np.broadcast_arrays(rows[:, None], order[:, :_NEIGHBOUR_COUNT])
        lengths = distance_matrix[starts, ends].astype(np.float64).ravel() ** 4 + 1e-30
        links = sp.csr_array((lengths, (starts.ravel(), ends.ravel())), distance_matrix.shape)
        candidates, scores, shares = [], [], pairs.tocoo()
        for size in sizes if self.min_voxels is None else [self.min_voxels]:
            if size > within[0, -1]:
                continue
            radius = distance_matrix[rows, order[rows, (within >= size).argmax(axis=1)]]
            reachability = np.maximum(np.maximum(distance_matrix, radius), radius[:, None])
            tree = hierarchy.linkage(squareform(reachability, checks=False), "single")
            for eps in _list_eps_candidates(tree, radius) if self.eps is None else [self.eps]:
                if (core := radius <= eps).any():
                    nearest, near = _assign_to_cores(core, eps, distance_matrix, links)
                    labels = hierarchy.fcluster(tree, eps, "distance")[nearest]
                    labels = np.unique(labels, return_inverse=True)[1]
                    gains = _compute_merge_gains(shares, labels, resolution)
                    scores.append(gains.trace() / 2)
                    if self.eps is None:
                        scores[-1] += _merge_clusters(labels, gains)
                    candidates.append((labels, near, float(eps), size))
        whole = share - resolution * share**2
        # Subtract the gain expected from white noise, which grows with the symbol count.
        for k, (labels, *_) in enumerate(candidates):
            mixed = 1 - ((np.bincount(labels, self.voxels[members]) / within[0, -1]) ** 2).sum()
            scores[k] -= _NOISE_GAIN_FACTOR * np.sqrt(
                max(mixed, 0) * len(members) * share / self.pair_count
            )
        if not candidates or max(scores) - whole < min_gain:
            return []
        # Among the near-optimal results, select the one with the fewest clusters.
        min_score = max(scores) - 0.01 * abs(max(scores) - whole)
        near_optimal = [k for k, score in enumerate(scores) if score >= min_score]
        labels, near, eps, size = candidates[
            min(near_optimal, key=lambda k: (len(set(candidates[k][0])), -scores[k]))
        ]
        return [
            _Feature(members[(labels == k) & near], members[labels == k], eps, size)
            for k in np.unique(labels)
        ]

    def extract_bodies(self, feature: _Feature) -> list[_Feature]:
        """Return the small bodies of a feature, followed by the remainder."""
        least = self.min_voxels or _MIN_BODY_VOXELS
        sizes = least, _MIN_GAIN * self.voxels.sum()
        parts, rest = [], feature.members
        for body, eps in find_bodies(
            self.distance_matrix, self.pairs, self.voxels, feature.members, sizes
        ):
            parts.append(_Feature(body, body, eps, least))
            rest = np.setdiff1d(rest, body)
        core = np.intersect1d(feature.core, rest)
        return [
            *parts,
            dataclasses.replace(feature, core=core if len(core) else rest, members=rest),
        ]


def _assign_to_cores(
    core: np.ndarray, eps: float, distance_matrix: np.ndarray, links: sp.csr_array
) -> tuple[np.ndarray, np.ndarray]:
    """Return the core symbol assigned to each symbol, and whether it lies within `eps`.

    Distances to remote cores are nearly equal, so noise is assigned by shortest path in `links`.
    """
    cores, nearest = np.flatnonzero(core), np.arange(len(core))
    nearest[~core] = cores[distance_matrix[~core].take(cores, axis=1).argmin(axis=1)]
    near = distance_matrix[np.arange(len(core)), nearest] <= eps
    if near.all():
        return nearest, near
    along = dijkstra(links, False, cores, return_predecessors=True, min_only=True)[2]
    return np.where(near | (along < 0), nearest, along), near


def _compute_merge_gains(shares: sp.coo_array, labels: np.ndarray, resolution: float) -> np.ndarray:
    """Return the modularity gain of merging each cluster pair; half the trace is the modularity.

    `shares` holds each symbol pair's fraction of all adjacent voxel pairs.
    """
    n = labels.max() + 1
    keys = (labels * n)[shares.row] + labels[shares.col]
    between = np.bincount(keys, shares.data, n * n).reshape(n, n)
    between = between + between.T
    degrees = between.sum(axis=1) / 2
    return between - 2 * resolution * np.outer(degrees, degrees)


def _merge_clusters(labels: np.ndarray, gains: np.ndarray) -> float:
    """Merge clusters greedily in place while the modularity increases; return the total gain."""
    np.fill_diagonal(gains, -np.inf)
    total = 0.0
    while True:
        a, b = divmod(gains.argmax(), len(gains))
        if gains[a, b] <= 0:
            return total
        total += gains[a, b]
        labels[labels == b] = a
        gains[a] = gains[:, a] = gains[a] + gains[b]
        gains[b] = gains[:, b] = -np.inf


def _list_eps_candidates(tree: np.ndarray, radius: np.ndarray) -> np.ndarray:
    """Return an eps just before each of the last joins of two clusters, and one past them all."""
    node_heights = np.append(radius, tree[:, 2])
    joins = tree[(node_heights[tree[:, :2].astype(int)] < tree[:, 2:3]).all(axis=1), 2]
    # A symbol that becomes a core can join two clusters at once, in two merges of equal height.
    heights = np.unique(node_heights)
    clusters = np.searchsorted(np.sort(radius), heights, "right")
    clusters = clusters - np.searchsorted(tree[:, 2], heights, "right")
    ends = np.union1d(joins, heights[1:][np.diff(clusters) < 0])
    before = heights[np.searchsorted(heights, ends) - 1]
    levels = (before + ends) / 2
    if len(levels) > _MAX_EPS_CANDIDATES:
        levels = levels[-np.unique(np.geomspace(1, len(levels), _MAX_EPS_CANDIDATES).astype(int))][
            ::-1
        ]
    return np.append(heights[-1] * 1.01 + 1e-6, levels[::-1])
