import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage

from lvdask.core.devices import to_numpy
from lvdask.objects.label.merge import (
    ChunkAdjacency,
    find_periodic_components,
    find_unique_pairs,
    match_shared_items,
    merge_chunk_labels,
)


def label_grid(mask, start=0):
    """Return labels from 0, with -1 as background, and each label's size and lowest flat index."""
    labels = ndimage.label(mask)[0] - 1
    values, first_indices, sizes = np.unique(labels, return_index=True, return_counts=True)
    return labels, sizes[values >= 0], first_indices[values >= 0] + start


@given(arrays(bool, (9, 6), fill=st.nothing()), st.sampled_from([1, 3, 9]), st.integers(0, 4))
def test_merged_grid_chunks_equal_the_labels_of_the_whole_grid(mask, chunk_count, min_size):
    chunks = np.split(mask, chunk_count)
    labels, sizes, keys = zip(
        *(label_grid(chunk, k * chunk.size) for k, chunk in enumerate(chunks)), strict=True
    )
    adjacencies = []
    for k in range(chunk_count - 1):
        connected = chunks[k][-1] & chunks[k + 1][0]
        pairs = find_unique_pairs(labels[k][-1, connected], labels[k + 1][0, connected])
        adjacencies.append(ChunkAdjacency(np.array([k, k + 1]), pairs))
    merged = merge_chunk_labels(sizes, keys, adjacencies, min_size)
    tables = zip(merged.split_by_chunk(), labels, strict=True)
    actual = np.concatenate([np.append(table, -1)[local] for table, local in tables])

    whole_labels, whole_sizes, whole_keys = label_grid(mask)
    order = [k for k in np.argsort(-whole_sizes, kind="stable") if whole_sizes[k] >= min_size]
    expected = np.full(mask.shape, -1)
    for rank, label in enumerate(order):
        expected[whole_labels == label] = rank
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(merged.keys, whole_keys[order])


def test_an_item_shared_by_three_chunks_connects_their_labels():
    item_ids = [np.array([7, 3]), np.array([7]), np.array([5, 7])]
    labels = [np.array([1, 0]), np.array([0]), np.array([0, 1])]
    sizes = [np.array([1, 1]), np.array([1]), np.array([1, 1])]
    keys = [np.array([9, 1]), np.array([2]), np.array([5, 4])]
    merged = merge_chunk_labels(sizes, keys, [match_shared_items(item_ids, labels)])
    assert [table.tolist() for table in merged.split_by_chunk()] == [[2, 0], [0], [1, 0]]


@given(st.lists(st.tuples(st.integers(0, 29), st.integers(0, 29)), max_size=40))
def test_unique_pairs(put, pairs):
    a, b = np.array(pairs, np.int32).reshape(-1, 2).T
    actual = to_numpy(find_unique_pairs(put(a), put(b)))
    assert list(map(tuple, actual.tolist())) == sorted(set(pairs))


def test_periodic_components_are_unwrapped_unless_they_touch_their_own_image():
    pairs = np.array([[1, 0], [1, 2], [3, 4], [4, 3], [5, 5]])
    period_offsets = np.array([[1, 0], [0, 1], [1, 0], [1, 0], [0, 1]])
    roots, shifts, wraps = find_periodic_components(7, pairs, period_offsets)
    assert roots.tolist() == [0, 0, 0, 3, 3, 5, 6]
    assert shifts.tolist() == [[0, 0], [-1, 0], [-1, 1], *[[0, 0]] * 4]
    assert wraps.tolist() == [False, False, False, True, True, True, False]
