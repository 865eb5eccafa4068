"""Merging the connected components of chunks into those of the whole data set.

1. Each chunk labels its own items with *local labels* 0, 1, ..., and gives each a size and a key.
2. A `ChunkAdjacency` lists local labels that are connected across chunks. Create it with
   `find_unique_pairs` where two chunks list their boundary in the same order, as grids and meshes
   do, or with `match_shared_items` where chunks hold copies of an item, as particle tiles do.
3. `merge_chunk_labels` maps each local label to its component, on the host.
4. `find_periodic_components` unwraps components that cross a periodic boundary. If positions do
   not matter, include the periodic adjacencies in stage 2 instead.

A *global label* is a local label plus the label count of all earlier chunks.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lvdask.core.devices import Array, get_array_module
from lvdask.kernels.union_find import find_components


class ChunkAdjacency(NamedTuple):
    """Pairs of connected local labels."""

    chunks: np.ndarray
    """(2,) or (pair_count, 2) integers: the chunk index of each element of `labels`."""
    labels: np.ndarray
    """(pair_count, 2) integers."""


class MergedLabels(NamedTuple):
    """The result of `merge_chunk_labels`."""

    components: np.ndarray
    """(label_count,) int64: the component of each global label, or -1 if that is too small."""
    offsets: np.ndarray
    """(chunk_count + 1,) int64: the first global label of each chunk, then `label_count`."""
    keys: np.ndarray
    """(component_count,): the minimum key of each component."""

    def split_by_chunk(self) -> list[np.ndarray]:
        """Return, for each chunk, the component of each local label."""
        return np.split(self.components, self.offsets[1:-1])


def merge_chunk_labels(
    sizes: Sequence[np.ndarray],
    keys: Sequence[np.ndarray],
    adjacencies: Iterable[ChunkAdjacency],
    min_size: int = 0,
) -> MergedLabels:
    """Merge connected local labels, and number the components by descending size.

    Parameters
    ----------
    sizes : (local_label_count,) integers for each chunk
        The item count of each label. An item that several chunks hold is counted in one of them.
    keys : (local_label_count,) integers for each chunk
        Components of equal size are ordered by their minimum key. Keys that do not depend on the
        chunks, such as the lowest item index, make the result independent of the chunks too.
    adjacencies : iterable of ChunkAdjacency
    min_size : int
        Smaller components get the number -1.
    """
    offsets = np.cumsum([0, *map(len, sizes)])
    label_count = int(offsets[-1])
    roots = find_components(label_count, to_global_pairs(adjacencies, offsets))
    total_sizes = np.bincount(roots, np.concatenate(sizes), label_count)
    min_keys = np.concatenate(keys)
    np.minimum.at(min_keys, roots, min_keys.copy())
    selected = np.flatnonzero((roots == np.arange(label_count)) & (total_sizes >= min_size))
    selected = selected[np.lexsort((min_keys[selected], -total_sizes[selected]))]
    ranks = np.full(label_count, -1)
    ranks[selected] = np.arange(len(selected))
    return MergedLabels(ranks[roots], offsets, min_keys[selected])


def to_global_pairs(adjacencies: Iterable[ChunkAdjacency], offsets: np.ndarray) -> np.ndarray:
    """Return the pairs of all `adjacencies` as (pair_count, 2) global labels."""
    pairs = [adjacency.labels + offsets[adjacency.chunks] for adjacency in adjacencies]
    return np.concatenate([np.empty((0, 2), np.int64), *pairs])


def match_shared_items(
    item_ids: Sequence[np.ndarray], labels: Sequence[np.ndarray]
) -> ChunkAdjacency:
    """Connect the labels of items with equal ids, given (item_count,) of both for each chunk."""
    chunks = np.repeat(np.arange(len(item_ids)), [len(ids) for ids in item_ids])
    all_ids = np.concatenate(item_ids)
    order = all_ids.argsort()
    repeated = np.flatnonzero(np.diff(all_ids[order]) == 0)
    pairs = np.column_stack([order[repeated], order[repeated + 1]])
    return ChunkAdjacency(chunks[pairs], np.concatenate(labels)[pairs])


def find_unique_pairs(a: Array, b: Array) -> Array:
    """Return the distinct rows ``(a[i], b[i])`` of labels in ``range(2**31)``, as int64."""
    xp = get_array_module(a)
    keys = a.astype(np.int64) << 32 | b.astype(np.int64)
    # Along a chunk boundary most pairs equal their predecessor: drop those before sorting.
    keys = xp.unique(xp.concatenate([keys[:1], keys[1:][keys[1:] != keys[:-1]]]))
    return xp.stack([keys >> 32, keys & (2**32 - 1)], axis=1)


def find_periodic_components(
    item_count: int, pairs: np.ndarray, period_offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Connect items across periodic boundaries, on the host, and unwrap each component.

    Parameters
    ----------
    item_count : int
    pairs : (m, 2) integers
        The time grows with the longest chain, so merge across interior chunk boundaries first.
    period_offsets : (m, axes) integers
        By how many periods the second of a pair must move to be adjacent to the first.

    Returns
    -------
    roots : (item_count,) integers
    shifts : (item_count, axes) integers
        By how many periods to move each item; 0 for a root.
    wraps : (item_count,) bool
        Whether the item's component touches its own periodic image. Its shifts are then 0.
    """
    roots = find_components(item_count, pairs)
    source, target = np.concatenate([pairs, pairs[:, ::-1]]).T
    steps = np.concatenate([period_offsets, -period_offsets])
    shifts = np.zeros((item_count, period_offsets.shape[1]), np.int64)
    visited = roots == np.arange(item_count)
    while len(frontier := np.flatnonzero(visited[source] & ~visited[target])):
        shifts[target[frontier]] = shifts[source[frontier]] + steps[frontier]
        visited[target[frontier]] = True
    inconsistent = (shifts[target] != shifts[source] + steps).any(axis=1)
    wraps = np.isin(roots, roots[source[inconsistent]])
    shifts[wraps] = 0
    return roots, shifts, wraps
