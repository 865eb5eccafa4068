"""The graph that splits a field into blocks with halos, and runs a function on each."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import dask.array as da
import numpy as np

from lvdask.core.devices import AnyArray, Array, get_array_module, is_lazy, is_on_gpu
from lvdask.parallel.chunking import Chunks, choose_array_chunks, choose_chunks
from lvdask.parallel.graph import Call, GraphBuilder
from lvdask.parallel.halos import Box, HaloSlicer, get_chunk_ranges
from lvdask.parallel.scheduling import get_task_slot_count
from lvdask.surfaces.field import Field
from lvdask.surfaces.marching_cubes import Block, BlockExtent, CoordinateMapping

type _BlockRange = tuple[int | None, tuple[int, int]]
"""Along one axis: the chunk that contains a block (None between chunks), and its (start, stop)."""

_HALO = [(1, 2)] * 3
_BOUNDARY_PLANE_COUNT = 3  # the planes whose halo crosses a chunk boundary
_MIN_SLAB_THICKNESS = 16
_MAX_NARROW_LAYER_CHUNKS = 4  # a layer of more chunks is too large to stay in memory


class BlockGraph:
    """The blocks of a field, in C order.

    A periodic axis gains a plane, the periodic image of its first. If `closed`, that plane is
    shared with the first block; otherwise the mesh ends there.

    Attributes
    ----------
    chunks : tuple of tuples
        By default those of the data, split into slabs if there are fewer chunks than threads.
    spans : list of BlockExtent
    graph : GraphBuilder
        The graph in which the results of `read_block` are valid.
    """

    def __init__(self, field: Field, closed: bool = False, chunks: Chunks | None = None) -> None:
        self.field, self.chunks = field, chunks or _choose_block_chunks(field.data)
        self.graph = GraphBuilder(local=not field.lazy)
        layers = _split_first_axis(field, self.chunks)
        depth = [_BOUNDARY_PLANE_COUNT if None in dict(layers) else 2, 2, 2]
        arrays = (field.data, *field.curvilinear_coords, *field.samples.values())
        self._slicers = [self._create_slicer(array, depth) for array in arrays]
        ranges: list[Any] = [layers, *map(get_chunk_ranges, self.chunks[1:])]
        self.spans, self._boxes = [], []
        for index in np.ndindex(*map(len, ranges)):
            block_ranges = [row[k] for row, k in zip(ranges, index, strict=True)]
            chunk_index, core = zip(*block_ranges, strict=True)
            box = self._slicers[0].expand_box(core, _HALO)
            self.spans.append(_create_span(field, index, core, box, closed))
            self._boxes.append((chunk_index, box))

    def read_block(self, block_index: int) -> Call:
        """Return an argument for `graph` that evaluates to a `Block` inside the task using it."""
        field, (chunk_index, box) = self.field, self._boxes[block_index]
        metadata = (
            self.spans[block_index],
            _create_placement(field, box),
            _compute_periodic_offsets(field, box),
            [*field.samples],
        )
        reads = [_read_broadcast_box(slicer, box, chunk_index) for slicer in self._slicers]
        return Call(_create_block, (metadata, reads))

    def map(self, label: str, function: Callable[..., Any], args: Mapping[int, tuple]) -> list[Any]:
        """Compute ``function(block, *args[k])`` for each block index k in `args`."""
        tasks = [self.graph.add(function, self.read_block(k), *args[k]) for k in args]
        return self.graph.compute(label, tasks)

    def _create_slicer(self, array: AnyArray, depth: list[int]) -> HaloSlicer:
        chunks = tuple(c if n > 1 else (1,) for c, n in zip(self.chunks, array.shape, strict=True))
        if isinstance(array, da.Array):
            array = array.rechunk(chunks, method="tasks")
        return HaloSlicer(self.graph, array, depth, self.field.grid.periodic, chunks)


def create_single_block(field: Field) -> Block:
    """Return an in-memory field as one block."""
    if any(field.grid.periodic):
        blocks = BlockGraph(field, chunks=tuple((size,) for size in field.data.shape))
        call = blocks.read_block(0)
        return blocks.graph.compute("wrapping", [blocks.graph.add(call.function, *call.args)])[0]
    box = tuple((0, size) for size in field.data.shape)
    span = _create_span(field, (0, 0, 0), box, box, False)
    return Block(
        span, _create_placement(field, box), field.data, field.curvilinear_coords, field.samples
    )


def _choose_block_chunks(data: AnyArray) -> Chunks:
    """Return the chunks of `data`, split along the first axis until each thread has one."""
    chunks = choose_array_chunks(data)
    if is_on_gpu(data) or not is_lazy(data):
        return chunks
    max_slab_count = -(-get_task_slot_count() // math.prod(map(len, chunks)))
    slabs: list[int] = []
    for size in chunks[0]:
        slab_count = max(min(max_slab_count, size // _MIN_SLAB_THICKNESS), 1)
        slabs += choose_chunks((size,), max(-(-size // slab_count), 1), tasks_per_thread=0)[0]
    return tuple(slabs), *chunks[1:]


def _split_first_axis(field: Field, chunks: Chunks) -> list[_BlockRange]:
    """Return the layers of blocks. Between wide layers, the boundary planes form a layer too.

    Its blocks need no whole chunk, so no layer of chunks stays in memory until the next is read.
    """
    ranges, size = get_chunk_ranges(chunks[0]), len(field.data)
    is_wide = len(chunks[1]) * len(chunks[2]) > _MAX_NARROW_LAYER_CHUNKS
    if (
        not (field.lazy and is_wide)
        or min(b - a for _, (a, b) in ranges) < 4 * _BOUNDARY_PLANE_COUNT
    ):
        return list(ranges)
    wraps, previous_stop = field.grid.periodic[0], 0
    layers: list[_BlockRange] = []
    for k, (a, b) in ranges:
        interior = a + (a > 0 or wraps), b - 2 * (b < size or wraps)
        layers += [(None, (previous_stop, interior[0])), (k, interior)]
        previous_stop = interior[1]
    return [(k, (a, b)) for k, (a, b) in [*layers, (None, (previous_stop, size))] if b > a]


def _create_span(
    field: Field, index: tuple[int, ...], core: Box, box: Box, closed: bool
) -> BlockExtent:
    points, shared, cells = [], [], []
    for (a, b), size, wraps in zip(core, field.data.shape, field.grid.periodic, strict=True):
        points.append(b - a + (b < size or wraps))
        shared.append(b < size or (wraps and closed))
        cells.append((-1, size + 1) if wraps and closed else (0, size - (not wraps)))
    origin, start = (tuple(a for a, _ in corners) for corners in (box, core))
    return BlockExtent(index, origin, start, tuple(points), tuple(shared), tuple(cells))


def _create_placement(field: Field, box: Box) -> CoordinateMapping:
    geometry = field.geometry
    if field.curvilinear_coords:
        coords = [np.arange(a, b, dtype=np.float64) for a, b in box]
        return CoordinateMapping(
            tuple(coords), (0, 1, 2), geometry.affine, 360.0 * geometry.spherical
        )
    coords = []
    for k, bounds, size in zip(field.order, box, field.data.shape, strict=True):
        period_counts, indices = np.divmod(np.arange(*bounds), size)
        coords.append(geometry.coords[k].ravel()[indices] + period_counts * field.periods[k])
    return CoordinateMapping(tuple(coords), field.order, geometry.affine, 0.0)


def _compute_periodic_offsets(field: Field, box: Box) -> list[Any]:
    """Return the offsets of curvilinear x, y and z where `box` crosses a periodic boundary."""
    offsets: list[Any] = [0.0] * len(field.curvilinear_coords)
    for axis, k in enumerate(field.order):
        if field.curvilinear_coords and field.grid.periodic[axis]:
            period_counts = np.arange(*box[axis]) // field.data.shape[axis]
            offsets[k] = period_counts.reshape(-1, *[1] * (2 - axis)) * field.periods[k]
    return offsets


def _read_broadcast_box(slicer: HaloSlicer, box: Box, chunk_index: tuple[int, ...]) -> Call:
    """Read `box` from an array whose axes of length 1 broadcast against the field."""
    varies = [size > 1 for size in slicer.shape]
    return slicer.read_box(
        tuple(bounds if v else (0, 1) for bounds, v in zip(box, varies, strict=True)),
        tuple(k if v else 0 for k, v in zip(chunk_index, varies, strict=True)),
    )


def _create_block(metadata: tuple, arrays: list[Array]) -> Block:
    """Return a block, given its values, curvilinear coordinates and sampled variables in order."""
    span, placement, offsets, names = metadata
    coords = [
        coord + get_array_module(coord).asarray(offset)
        for coord, offset in zip(arrays[1:], offsets, strict=False)
    ]
    samples = dict(zip(names, arrays[1 + len(coords) :], strict=True))
    return Block(span, placement, arrays[0], coords, samples)
