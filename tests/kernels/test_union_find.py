import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import lvdask as lv
from lvdask.core.devices import to_numpy
from lvdask.kernels.union_find import create_parent_array, find_components, roots_to_labels

pair_lists = st.lists(st.tuples(st.integers(0, 29), st.integers(0, 29)), max_size=40)


def lowest_of_group(n, pairs):
    graph = sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(n, n))
    groups = sparse.csgraph.connected_components(graph, directed=False)[1]
    return np.unique(groups, return_index=True)[1][groups]


@given(pair_lists)
def test_the_root_is_the_lowest_index_of_its_group(put, pairs):
    pairs = np.array(pairs, int).reshape(-1, 2)
    roots = find_components(30, put(pairs))
    expected = lowest_of_group(30, pairs)
    np.testing.assert_array_equal(to_numpy(roots), expected)
    labels, firsts = map(to_numpy, roots_to_labels(roots))
    np.testing.assert_array_equal(firsts, np.unique(expected))
    np.testing.assert_array_equal(firsts[labels], expected)


def test_many_threads_on_one_long_chain(put):
    order = np.random.default_rng(0).permutation(200_000)
    pairs = np.delete(np.c_[order[:-1], order[1:]], [5, 90_000], axis=0)
    roots = to_numpy(find_components(len(order), put(pairs)))
    np.testing.assert_array_equal(roots, lowest_of_group(len(order), pairs))


def test_too_many_items_are_refused():
    with pytest.raises(lv.InputError, match="reduce `chunks`"):
        create_parent_array(2**31)
