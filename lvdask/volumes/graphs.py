"""The passes over a volume, as Dask graphs. Each reads every chunk once.

Counting uses no halo. Each chunk is counted alone and released; the pairs across chunk boundaries
are counted later from boundary planes, so no chunk stays in memory until its neighbours are read.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.task_spec import TaskRef

from lvdask.core.devices import AnyArray, Array, get_array_module, is_lazy, is_on_gpu
from lvdask.parallel.chunking import choose_array_chunks
from lvdask.parallel.graph import Call, GraphBuilder, chunk_without_copy, delay_function
from lvdask.parallel.halos import Box, HaloSlicer, map_with_halo
from lvdask.parallel.scheduling import progress
from lvdask.storage.checkpoints import checkpoint_tasks
from lvdask.volumes import blocks, tables
from lvdask.volumes.bins import ValueSample
from lvdask.volumes.fields import Fields
from lvdask.volumes.symbols import get_code_dtype
from lvdask.volumes.training import Trainer

_SAMPLE_VOXEL_COUNT = 2**15
_VECTOR_CHUNK_BYTES = 64 * 2**20


class VolumeGraphBuilder(GraphBuilder):
    """A graph over the chunks of `fields`, which counts contexts within `radii` of each voxel.

    With `step_axis`, the chunks have length 1 along that axis.

    Attributes
    ----------
    chunk_boxes : list
        The index and the box of each non-empty chunk.
    """

    def __init__(
        self, fields: Fields, radii: Sequence[int] | None = None, step_axis: int | None = None
    ) -> None:
        arrays: list[Any] = fields.arrays
        first, lazy = arrays[0], is_lazy(arrays[0])
        super().__init__(local=not lazy)
        self.shape = first.shape
        self._radii = tuple(radii or [0] * first.ndim)
        chunks = choose_array_chunks(first)
        if step_axis is not None:
            if not lazy:
                chunks = choose_array_chunks(first[(*[slice(None)] * step_axis, slice(1))], 1)
            chunks = (*chunks[:step_axis], (1,) * self.shape[step_axis], *chunks[step_axis + 1 :])
        elif lazy and first.npartitions == 1 and not is_on_gpu(first):
            # A small file is one chunk, which would use one thread: split it as if in memory.
            chunks = choose_array_chunks(np.broadcast_to(first.dtype.type(0), self.shape))
        if lazy and chunks != first.chunks:
            arrays = [array.rechunk(chunks, method="tasks") for array in arrays]
        self._slicers = [HaloSlicer(self, a, self._radii, fields.periodic, chunks) for a in arrays]
        self.chunk_boxes = list(self._slicers[0].iter_chunks())

    def read_fields(self, box: Box, chunk_index: tuple[int, ...] | None = None) -> list[Call]:
        """Return a task argument that evaluates to the values of each field in `box`."""
        return [slicer.read_box(box, chunk_index) for slicer in self._slicers]

    def add_count_tasks(self, index: tuple[int, ...], core: Box, edges: TaskRef) -> list[TaskRef]:
        """Return the count table of a chunk, then that of its upper boundaries, if it has any."""
        parts = [self.add(tables.count_block, self.read_fields(core, index), edges, self._radii)]
        expanded = self._slicers[0].expand_box(core, [(n, n) for n in self._radii])
        boundaries = []
        for axis, (start, stop) in enumerate(core):
            if expanded[axis][1] > stop:
                bounds = (max(start, stop - self._radii[axis]), expanded[axis][1])
                box = (*core[:axis], bounds, *expanded[axis + 1 :])
                core_in_box = tuple(
                    (max(a - low, 0), b - low) for (a, b), (low, _) in zip(core, box, strict=True)
                )
                boundaries.append([self.read_fields(box), (axis, core_in_box)])
        if boundaries:
            parts.append(self.add(tables.count_boundary_pairs, boundaries, edges, self._radii))
        return parts


def sample_values(fields: Fields, seed: int) -> ValueSample:
    """Find the range of each field, and its values in a uniform sample of voxels."""
    graph = VolumeGraphBuilder(fields)
    parts = [
        graph.add(
            blocks.sample_values,
            graph.read_fields(core, index),
            core,
            graph.shape,
            _SAMPLE_VOXEL_COUNT,
            seed,
        )
        for index, core in graph.chunk_boxes
    ]
    parts = checkpoint_tasks(graph, parts, graph.chunk_boxes)
    return graph.compute("reading the range", [graph.reduce(blocks.merge_samples, parts)])[0]


def count_cooccurrences(
    fields: Fields, edges: list[np.ndarray], radii: tuple[int, ...]
) -> tables.CooccurrenceTable:
    """Count the voxels of each symbol, and the pairs of symbols within `radii`."""
    graph = VolumeGraphBuilder(fields, radii)
    shared_edges = graph.share(edges)
    count_tasks = [
        graph.add_count_tasks(index, core, shared_edges) for index, core in graph.chunk_boxes
    ]
    # Two reductions, so that the tables of chunks are merged before boundary tasks can run.
    task_groups = (
        [table for table, *_ in count_tasks],
        [task for _, *boundary_tasks in count_tasks for task in boundary_tasks],
    )
    parts = [
        graph.reduce(tables.merge_tables, checkpoint_tasks(graph, k, graph.chunk_boxes))
        for k in task_groups
        if k
    ]
    return tables.drop_unused_codes(
        graph.compute("counting contexts", [graph.reduce(tables.merge_tables, parts)])[0]
    )


def compute_transfer_accuracies(
    fields: Fields,
    axis: int,
    edges: list[np.ndarray],
    radii: tuple[int, ...],
    trainer: Trainer,
    sample_size: int,
) -> tuple[np.ndarray, list[tables.CooccurrenceTable]]:
    """Train a model for each step along `axis`; test it on `sample_size` voxels of every step.

    Returns the accuracy of the model of step j on step i at ``[i, j]``, and each step's table.
    """
    graph = VolumeGraphBuilder(fields, radii, step_axis=axis)
    shared_edges = graph.share(edges)
    step_shape = tuple(1 if k == axis else n for k, n in enumerate(graph.shape))
    count_tasks: dict[int, list[TaskRef]] = defaultdict(list)
    sample_tasks = defaultdict(list)
    for index, core in graph.chunk_boxes:
        count_tasks[index[axis]] += graph.add_count_tasks(index, core, shared_edges)
        box = (*core[:axis], (0, 1), *core[axis + 1 :])
        options = (box, step_shape, radii, fields.periodic, sample_size, trainer.seed)
        sample_tasks[index[axis]].append(
            graph.add(blocks.sample_contexts, graph.read_fields(core, index), shared_edges, options)
        )
    steps = [
        graph.add(tables.drop_unused_codes, graph.reduce(tables.merge_tables, t))
        for t in count_tasks.values()
    ]
    models = graph.add(list, [graph.add(_train_predictor, trainer, table) for table in steps])
    rows = [
        graph.add(blocks.compute_accuracies, parts, shared_edges, models)
        for parts in sample_tasks.values()
    ]
    results = graph.compute("comparing steps", rows + steps)
    return np.array(results[: len(rows)]), results[len(rows) :]


def compute_joint_histograms(fields: Fields, edges: list[np.ndarray]) -> np.ndarray:
    """Return the joint histogram of each pair of fields; upper triangle only."""
    graph = VolumeGraphBuilder(fields)
    shared_edges = graph.share(edges)
    parts = [
        graph.add(blocks.compute_joint_histograms, graph.read_fields(core, i), shared_edges)
        for i, core in graph.chunk_boxes
    ]
    return graph.compute("counting values", [graph.reduce(sum, parts)])[0]


def map_symbols(
    fields: Fields, edges: list[np.ndarray], codes: np.ndarray, lookup_table: np.ndarray
) -> da.Array:
    """Return lazily ``lookup_table[k]`` for voxels of symbol k, and the last entry for others."""
    layout = choose_array_chunks(fields.arrays[0])
    chunks = tuple(tuple(size for size in sizes if size) for sizes in layout)
    arrays = [
        a.rechunk(chunks, method="tasks")
        if isinstance(a, da.Array)
        else chunk_without_copy(a, chunks)
        for a in fields.arrays
    ]
    function = delay_function(functools.partial(_map_block_symbols, edges, codes, lookup_table))
    meta = get_array_module(fields.arrays[0]).empty((0,) * len(chunks), lookup_table.dtype)
    return da.map_blocks(_call_shared_function, function, *arrays, meta=meta)


def compute_symbols(fields: Fields, edges: list[np.ndarray], codes: np.ndarray) -> da.Array:
    """Return lazily the symbol of each voxel; ``len(codes)`` if it is missing or unseen."""
    return map_symbols(
        fields, edges, codes, np.arange(len(codes) + 1, dtype=get_code_dtype(len(codes)))
    )


def take_rows(symbols: da.Array, rows: np.ndarray) -> da.Array:
    """Return ``rows[symbols]`` lazily, in chunks of at most `_VECTOR_CHUNK_BYTES`."""
    max_length = max(_VECTOR_CHUNK_BYTES // rows[0].nbytes, 1)
    chunks: list[tuple[int, ...]] = []
    for sizes in symbols.chunks[::-1]:
        pieces = [np.diff([*range(0, size, max_length), size]).tolist() for size in sizes]
        chunks.insert(0, tuple(piece for split in pieces for piece in split))
        max_length = max(max_length // max(chunks[0]), 1)
    index = tuple(range(symbols.ndim))
    new_axes = dict(enumerate(rows.shape[1:], symbols.ndim))
    meta = np.empty_like(symbols._meta, rows.dtype, shape=(0,) * (symbols.ndim + len(new_axes)))
    return da.blockwise(
        blocks.take_rows,
        (*index, *new_axes),
        symbols.rechunk(tuple(chunks), method="tasks"),
        index,
        dask.delayed(rows, pure=True),
        None,
        new_axes=new_axes,
        meta=meta,
    )


def predict_symbols(
    symbols: da.Array, radii: tuple[int, ...], periodic: Sequence[bool], predictor: blocks.Predictor
) -> da.Array:
    """Return lazily the symbol that the context of each voxel predicts."""
    depth = [(n, n) for n in radii]
    return map_with_halo(
        blocks.predict_symbols, symbols, depth, periodic, radii, predictor, dtype=symbols.dtype
    )


def measure_symbols(
    fields: Fields, edges: list[np.ndarray], codes: np.ndarray, factors: list[AnyArray]
) -> np.ndarray:
    """Return the voxel count and the summed cell size of each symbol, as (2, len(codes) + 1).

    The last column is for missing and unseen symbols. A cell's size is the product of `factors`,
    which broadcast against the fields.
    """
    symbols = compute_symbols(fields, edges, codes)
    varying = [f for f in factors if is_lazy(f) or np.ptp(f) > 1e-12 * np.abs(f).max()]
    constant_factor = np.prod(
        [f.mean() for f in factors if not any(f is other for other in varying)]
    )
    weights = [
        da.asarray(f).rechunk(
            [c if n > 1 else 1 for c, n in zip(symbols.chunks, f.shape, strict=True)]
        )
        for f in varying
    ]
    ndim = symbols.ndim
    parts = da.map_blocks(
        functools.partial(blocks.measure_symbols, n_keys=len(codes) + 1),
        symbols,
        *weights,
        new_axis=[ndim, ndim + 1],
        chunks=(*[1] * ndim, 2, len(codes) + 1),
        meta=np.empty((0,) * (ndim + 2)),
    )
    (total,) = dask.optimize(parts.sum(tuple(range(ndim))))
    graph = GraphBuilder(local=not is_lazy(fields.arrays[0]))
    (sums,) = graph.compute("measuring features", graph.blocks(total))
    return sums * [[1], [constant_factor]]


def _train_predictor(trainer: Trainer, table: tables.CooccurrenceTable) -> blocks.Predictor:
    with progress(False):
        return blocks.make_predictor(table, *trainer(table), trainer.context_size)


def _map_block_symbols(
    edges: list[np.ndarray], codes: np.ndarray, lookup_table: np.ndarray, *values: Array
) -> Array:
    return blocks.map_symbols(list(values), edges, codes, lookup_table)


def _call_shared_function(shared: list[Callable[..., Array]], *values: Array) -> Array:
    return shared[0](*values)
