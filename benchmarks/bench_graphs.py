"""`GraphBuilder` against stock Dask, on equal work.

Chunks are tiny, so the times are those of the graph and the scheduler. They are CPU times.
"""

import gc
import operator
import time

import dask
import dask.array as da
import numpy as np
from dask.callbacks import Callback

from benchmarks.harness import report_result
from lvdask.parallel.graph import GraphBuilder
from lvdask.parallel.halos import map_with_halo, to_slices

CHUNK_LENGTH = 8


def add_neighbours(values):
    return np.roll(values, 1, 0) + np.roll(values, -1, 2)


def add_neighbours_in_core(values, core):
    return add_neighbours(values)[to_slices(core)]


def build_halo_graph(data):
    depth, periodic = [(1, 1)] * 3, [False] * 3
    return map_with_halo(add_neighbours_in_core, data, depth, periodic, dtype=data.dtype).compute


def build_map_overlap(data):
    return data.map_overlap(add_neighbours, 1, boundary="none", meta=data._meta).compute


def build_block_graph(data):
    graph = GraphBuilder()
    blocks = [graph.add(add_neighbours, block) for block in graph.blocks(data)]
    return graph.array(blocks, data.chunks, data._meta).compute


def build_map_blocks(data):
    return data.map_blocks(add_neighbours, meta=data._meta).compute


def build_task_graph(data):
    graph = GraphBuilder()
    sums = [graph.add(np.sum, block) for block in graph.blocks(data)]
    results = [graph.add(operator.add, a, b) for a, b in zip(sums, sums[::-1], strict=True)]
    return lambda: graph.compute("adding", results)


def build_delayed(data):
    delayed_sum, delayed_add = dask.delayed(np.sum), dask.delayed(operator.add)
    sums = [delayed_sum(block) for block in data.to_delayed().ravel()]
    results = [delayed_add(a, b) for a, b in zip(sums, sums[::-1], strict=True)]
    # One collection: `dask.compute(*results)` would optimise the graph once for each.
    return dask.delayed(results).compute


def measure_builder(build, data):
    """Return the result, and a description of the build time, compute time and executed tasks."""
    executed_keys = []
    gc.collect()
    start = time.process_time()
    compute = build(data)
    built = time.process_time()
    with Callback(pretask=lambda key, *_: executed_keys.append(key)):
        result = compute()
    build_ms, compute_ms = 1e3 * (built - start), 1e3 * (time.process_time() - built)
    return result, (
        f"build {build_ms:,.1f} ms, compute {compute_ms:,.0f} ms, {len(executed_keys):,} tasks"
    )


def bench_builders(chunks_per_axis=(2, 10)):
    """Report both builders for halos, block maps and per-chunk tasks, and check their results."""
    cases = {
        "halos": {"GraphBuilder": build_halo_graph, "map_overlap": build_map_overlap},
        "block map": {"GraphBuilder": build_block_graph, "map_blocks": build_map_blocks},
        "per-chunk tasks": {"GraphBuilder": build_task_graph, "delayed": build_delayed},
    }
    for case, builders in cases.items():
        for build in builders.values():
            build(da.ones((4, 4, 4), chunks=2))()  # warm-up
        for count in chunks_per_axis:
            shape = (count * CHUNK_LENGTH,) * 3
            data = da.random.default_rng(0).random(shape, chunks=CHUNK_LENGTH).persist()
            results = []
            for name, build in builders.items():
                result, text = measure_builder(build, data)
                report_result(f"{case}, {data.npartitions:,} chunks, {name}", text)
                results.append(result)
            np.testing.assert_array_equal(*results)
