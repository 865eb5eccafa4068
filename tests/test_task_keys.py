"""Equal lazy calls give equal task keys, and different calls different ones."""

import operator

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import lvdask as lv
from lvdask.parallel import tokens
from lvdask.parallel.graph import GraphBuilder, chunk_without_copy

VECTORS = np.random.default_rng(0).random((50, 2))


def get_keys(collection):
    return set(getattr(collection, "data", collection).__dask_graph__())


def predict_array(seed):
    return lv.KMeans(3).fit(VECTORS + seed).predict(da.from_array(VECTORS, 20))


def predict_table(seed):
    table = dd.from_pandas(pd.DataFrame(VECTORS), 2)
    return lv.KMeans(3).fit(VECTORS + seed).predict(table)


def separate_in_memory(seed):
    return lv.separate(lv.datasets.halos(500, seed).compute(), eps=2)


def separate_with_mask(seed):
    particles = lv.datasets.halos(500).chunk(particle=200)
    return lv.separate(particles, np.arange(500) != seed, eps=2)


def separate_table(seed):
    table = dd.from_pandas(pd.DataFrame(VECTORS + seed, columns=["x", "y"]), 2)
    return lv.separate(lv.as_particles(table), eps=0.1)


def transform_volume(seed):
    volume = lv.datasets.materials(12).compute()
    return lv.Voxel2Vec(steps=1, seed=seed).fit(volume).transform(volume)


@pytest.mark.parametrize(
    "call",
    [
        predict_array,
        predict_table,
        separate_in_memory,
        separate_with_mask,
        separate_table,
        transform_volume,
    ],
)
def test_keys_depend_on_the_arguments_alone(call):
    assert get_keys(call(0)) == get_keys(call(0)) != get_keys(call(1))


def test_argument_order_changes_the_keys():
    def concatenate_blocks(order):
        graph = GraphBuilder()
        blocks = graph.blocks(da.arange(2, chunks=1))[::order]
        return graph.array([graph.add(np.concatenate, blocks)], ((2,),), np.empty(0, int))

    forward, backward = dask.compute(concatenate_blocks(1), concatenate_blocks(-1))
    assert (forward.tolist(), backward.tolist()) == ([0, 1], [1, 0])


def test_arrays_of_one_graph_share_their_tasks():
    graph = GraphBuilder()
    common = graph.add(np.arange, 2)
    first, second = (
        graph.array([graph.add(operator.add, common, offset)], ((2,),), np.empty(0, int))
        for offset in (10, 20)
    )
    total = first + second
    assert sum(key[0].startswith("arange") for key in get_keys(total)) == 1
    assert total.compute().tolist() == [30, 32]


def test_writing_to_a_hashed_array_does_not_change_its_graph():
    values = np.zeros(3)
    lazy = chunk_without_copy(values, 2)
    values[:] = 1
    assert lazy.compute().tolist() == [0, 0, 0]


def test_large_arrays_are_neither_hashed_nor_copied():
    values = np.zeros(tokens.MAX_HASHED_BYTES + 1, np.uint8)
    assert chunk_without_copy(values, -1).name != chunk_without_copy(values, -1).name
    assert np.shares_memory(next(iter(chunk_without_copy(values, -1).dask.values())), values)
    nested = {"weights": [np.broadcast_to(0.0, 2**40)]}
    assert tokens.compute_token(nested) != tokens.compute_token(nested)
