import dask.array as da
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lvdask.parallel.graph import GraphBuilder
from lvdask.parallel.halos import HaloSlicer, map_with_halo, to_slices


@st.composite
def generate_layouts(draw):
    sizes = st.lists(st.integers(0, 4), min_size=1, max_size=3).filter(sum).map(tuple)
    chunks = tuple(draw(sizes) for _ in range(3))
    depth = [(draw(st.integers(0, 3)), draw(st.integers(0, 3))) for _ in range(3)]
    shape = tuple(map(sum, chunks))
    values = np.arange(np.prod(shape)).reshape(shape)
    return values, chunks, depth, [draw(st.booleans()) for _ in range(3)]


@given(generate_layouts(), st.booleans())
def test_read_box_returns_the_expanded_box(layout, lazy):
    values, chunks, depth, periodic = layout
    data = da.from_array(values, chunks) if lazy else values
    graph = GraphBuilder()
    slicer = HaloSlicer(graph, data, [max(pair) for pair in depth], periodic, chunks)
    cores = dict(slicer.iter_chunks())
    reads = [slicer.read_box(slicer.expand_box(core, depth), k) for k, core in cores.items()]
    blocks = graph.compute("reading", [graph.add(np.asarray, read) for read in reads])
    coverage = np.zeros_like(values)
    for core, block in zip(cores.values(), blocks, strict=True):
        index = []
        for (a, b), (before, after), wraps, n in zip(
            core, depth, periodic, values.shape, strict=True
        ):
            index.append([i % n for i in range(a - before, b + after) if wraps or 0 <= i < n])
        np.testing.assert_array_equal(block, values[np.ix_(*index)])
        coverage[to_slices(core)] += 1
    assert (coverage == 1).all()


def add_to_core(values, core, amount):
    return values[to_slices(core)] + amount


@given(generate_layouts())
def test_core_indexes_the_chunk_within_its_halo(layout):
    values, chunks, depth, periodic = layout
    lazy = map_with_halo(add_to_core, da.from_array(values, chunks), depth, periodic, 5, dtype=int)
    np.testing.assert_array_equal(lazy.compute(), values + 5)


def test_halo_exchange_adds_two_tasks_per_chunk(client, no_compute):
    data = da.ones((12, 12, 12), chunks=3)
    with no_compute():
        lazy = map_with_halo(add_to_core, data, [(1, 1)] * 3, [True] * 3, 1, dtype=float)
    assert len(lazy.dask) <= 3 * data.npartitions + 1
    assert lazy.sum().compute() == 2 * data.size
