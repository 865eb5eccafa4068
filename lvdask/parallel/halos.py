"""Halo exchange for `GraphBuilder`, with two tasks per chunk.

One task copies the boundary planes of each chunk, and one assembles a chunk with the boundary
planes of its neighbours, so only those planes are sent between workers. A halo may span empty and
thin chunks, and may wrap around a periodic axis several times.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.task_spec import TaskRef
from numpy.typing import DTypeLike

from lvdask.core.devices import AnyArray, Array, get_array_module
from lvdask.parallel.chunking import Chunks, choose_array_chunks
from lvdask.parallel.graph import Call, GraphBuilder

type Box = tuple[tuple[int, int], ...]
"""Start and stop along each axis, in the indices of the whole array."""

type _Boundary = dict[tuple[int, int], Array]
"""The boundary planes of a chunk, by axis and side (0 is low, 1 is high)."""


class _Segment(NamedTuple):
    """The intersection of a box with one chunk, along one axis."""

    chunk_index: int
    in_chunk: slice
    in_box: slice
    side: int | None
    """The side whose boundary planes contain the segment, if any."""
    in_boundary: slice


class HaloSlicer:
    """An input array of `graph`, from which tasks read boxes that may cross chunk boundaries.

    Parameters
    ----------
    graph : GraphBuilder
    data : array
    depth : sequence of int
        The number of boundary planes along each axis.
    periodic : sequence of bool
    chunks : tuple of tuples, optional
        The chunks of in-memory `data`.
    """

    def __init__(
        self,
        graph: GraphBuilder,
        data: AnyArray,
        depth: Sequence[int],
        periodic: Sequence[bool],
        chunks: Chunks | None = None,
    ) -> None:
        self.shape = data.shape
        self._graph, self._depth, self._periodic = graph, tuple(depth), tuple(periodic)
        if isinstance(data, da.Array):
            self._is_lazy, chunks, stored_chunks = True, data.chunks, data.chunks
            blocks = graph.blocks(data)
        else:
            self._is_lazy, stored_chunks = False, tuple((size,) for size in data.shape)
            blocks = [graph.share_array(data)]
        self.chunks = chunks or choose_array_chunks(data)
        self._edges = [list(itertools.accumulate(sizes, initial=0)) for sizes in stored_chunks]
        self._blocks = dict(zip(np.ndindex(*map(len, stored_chunks)), blocks, strict=True))
        self._boundaries: dict[tuple[int, ...], TaskRef] = {}
        self._segments: dict[tuple[int, tuple[int, int]], tuple[_Segment, ...]] = {}

    def iter_chunks(self) -> Iterator[tuple[tuple[int, ...], Box]]:
        """Yield the index and the box of each non-empty chunk, in C order."""
        for ranges in itertools.product(*map(get_chunk_ranges, self.chunks)):
            yield tuple(k for k, _ in ranges), tuple(bounds for _, bounds in ranges)

    def expand_box(self, box: Box, depth: Sequence[tuple[int, int]]) -> Box:
        """Expand `box` by (before, after) along each axis, clipped to non-periodic axes."""
        return tuple(
            (a - before, b + after) if wraps else (max(a - before, 0), min(b + after, size))
            for (a, b), (before, after), wraps, size in zip(
                box, depth, self._periodic, self.shape, strict=True
            )
        )

    def read_box(self, box: Box, chunk_index: tuple[int | None, ...] | None = None) -> Call:
        """Return a task argument that evaluates to the values in `box`.

        The task depends on the whole chunk `chunk_index`, and on the boundary planes of any other
        chunk: the rest of `box` must lie within those planes.
        """
        segments = [self._split_range(axis, bounds) for axis, bounds in enumerate(box)]
        sources = [
            self._get_boundary(index)
            if self._is_lazy and index != chunk_index
            else self._blocks[index]
            for index in itertools.product(*([s.chunk_index for s in row] for row in segments))
        ]
        return Call(_assemble_box, (sources, *segments))

    def _get_boundary(self, index: tuple[int, ...]) -> TaskRef:
        if index not in self._boundaries:
            block = self._blocks[index]
            self._boundaries[index] = self._graph.add(_copy_boundary, block, self._depth)
        return self._boundaries[index]

    def _split_range(self, axis: int, bounds: tuple[int, int]) -> tuple[_Segment, ...]:
        """Split the range `bounds` at chunk boundaries; cached, as many boxes share a range."""
        if (axis, bounds) not in self._segments:
            edges, depth, segments = self._edges[axis], self._depth[axis], []
            offset, length = 0, bounds[1] - bounds[0]
            while offset < length:
                position = (bounds[0] + offset) % edges[-1]
                k = bisect.bisect_right(edges, position) - 1
                start, size = position - edges[k], edges[k + 1] - edges[k]
                stop, high_start = min(start + length - offset, size), max(size - depth, 0)
                side = 0 if stop <= depth else 1 if start >= high_start else None
                shift = high_start if side == 1 else 0
                in_box = slice(offset, offset + stop - start)
                in_boundary = slice(start - shift, stop - shift)
                segments.append(_Segment(k, slice(start, stop), in_box, side, in_boundary))
                offset = in_box.stop
            self._segments[axis, bounds] = tuple(segments)
        return self._segments[axis, bounds]


def map_with_halo(
    function: Callable[..., Array],
    data: AnyArray | list[Any],
    depth: Sequence[tuple[int, int]],
    periodic: Sequence[bool],
    *args: Any,
    dtype: DTypeLike,
) -> da.Array:
    """Return a Dask array of ``function(values, core, *args)`` for each non-empty chunk.

    `values` is a chunk with its halo, which is clipped to non-periodic axes. It may be a strided
    view: read it through `to_contiguous`. `core` is the box of the chunk within it.
    For a list of arrays, all in memory or all with equal chunks, `values` is a list. `function`
    returns an array of the chunk's shape. `args` are stored once in the graph.
    """
    arrays = data if isinstance(data, list) else [data]
    graph, chunks = GraphBuilder(), choose_array_chunks(arrays[0])
    slicers = [
        HaloSlicer(graph, array, list(map(max, depth)), periodic, chunks) for array in arrays
    ]
    shared_args, blocks = list(map(graph.share, args)), []
    for index, chunk_box in slicers[0].iter_chunks():
        box = slicers[0].expand_box(chunk_box, depth)
        core = tuple((a - low, b - low) for (a, b), (low, _) in zip(chunk_box, box, strict=True))
        reads = [slicer.read_box(box, index) for slicer in slicers]
        values = reads if isinstance(data, list) else reads[0]
        blocks.append(graph.add(function, values, core, *shared_args))
    chunks = tuple(tuple(size for size in sizes if size) for sizes in chunks)
    return graph.array(blocks, chunks, get_array_module(arrays[0]).empty((0,) * len(chunks), dtype))


def get_chunk_ranges(sizes: Sequence[int]) -> list[tuple[int, tuple[int, int]]]:
    """Return the index and the (start, stop) of each non-empty chunk along one axis."""
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [(k, (start, stop)) for k, (start, stop) in enumerate(bounds) if stop > start]


def to_slices(box: Box) -> tuple[slice, ...]:
    """Return `box` as an array index."""
    return tuple(slice(start, stop) for start, stop in box)


def _copy_boundary(chunk: Array, depth: tuple[int, ...]) -> _Boundary:
    # Copies, since a view would keep the whole chunk in memory.
    return {
        (axis, side): chunk[(*[slice(None)] * axis, planes)].copy()
        for axis, plane_count in enumerate(depth)
        if plane_count
        for side, planes in enumerate([slice(plane_count), slice(-plane_count, None)])
    }


def _assemble_box(sources: list[Array | _Boundary], *segments: tuple[_Segment, ...]) -> Array:
    """Return a box, given a source for each element of the product of the axes' `segments`."""
    regions = list(itertools.product(*segments))
    parts = list(map(_read_region, sources, regions))
    if len(parts) == 1:
        return parts[0]
    shape = tuple(row[-1].in_box.stop for row in segments)
    values = get_array_module(parts[0]).empty(shape, parts[0].dtype)
    for part, region in zip(parts, regions, strict=True):
        values[tuple([segment.in_box for segment in region])] = part
    return values


def _read_region(source: Array | _Boundary, region: tuple[_Segment, ...]) -> Array:
    index = [segment.in_chunk for segment in region]
    if not isinstance(source, dict):
        return source[tuple(index)]
    for axis, segment in enumerate(region):
        if segment.side is not None:
            index[axis] = segment.in_boundary
            return source[axis, segment.side][tuple(index)]
    raise ValueError(f"index={index} is outside the boundary planes of its chunk")
