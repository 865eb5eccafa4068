"""Graphs that shuffle particles into spatial tiles, and results back to their input rows.

A tile is a `RecordBatch` with ``position``, ``row`` and any further columns. It holds its own
particles and ghosts: copies of all others within a cutoff, whose ``row`` is ``~row``, so negative.

A shuffle holds all particles at once. If they exceed the GPU's memory, it runs on the host, and
each tile is on the GPU only while it is processed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import TaskRef

from lvdask.core.devices import Array, get_array_module, is_on_gpu, to_cupy, to_numpy
from lvdask.core.sampling import sample_rows
from lvdask.kernels.launch import kernel
from lvdask.kernels.primitives import get_thread_count, get_thread_index
from lvdask.neighbors.chunked_particles import ChunkedParticles, ParticleChunk
from lvdask.neighbors.occupancy import OccupancyGrid
from lvdask.neighbors.tile_layout import (
    TileLayout,
    create_balanced_layout,
    find_ghosts,
    find_owner_tiles,
)
from lvdask.parallel.chunking import choose_particle_chunks
from lvdask.parallel.graph import GraphBuilder
from lvdask.parallel.shuffle import RecordBatch, concatenate_batches, shuffle_rows, take_rows
from lvdask.storage.checkpoints import checkpoint_tasks
from lvdask.storage.scratch import create_step_directory, has_scratch
from lvdask.storage.spill import shuffle_rows_on_disk

_SAMPLE_PER_TILE = 1024

Payload = Callable[[ParticleChunk], tuple[RecordBatch, Array | None]]
"""Returns the columns to shuffle with a block's particles, and a mask of the rows to include."""


@dataclass(frozen=True)
class Tiling:
    """A layout of tiles inside one graph."""

    graph: GraphBuilder
    layout: TaskRef
    count: int

    @classmethod
    def from_particles(cls, graph: GraphBuilder, particles: ChunkedParticles) -> "Tiling":
        """Add the tasks that balance tiles over a sample of `particles`."""
        if particles.layout is not None:
            return cls(graph, graph.share(particles.layout), len(particles.chunks))
        count = max(
            len(particles.chunks),
            len(choose_particle_chunks(len(particles), is_on_gpu(particles.axes[0]))),
        )
        size = _SAMPLE_PER_TILE * count
        source = particles.to_shuffle_device()
        samples = source.map(graph, _sample_positions, len(particles), size) if count > 1 else []
        layout = graph.add(_create_layout, samples, count)
        if has_scratch():  # computed first, so that no chunk waits for it in memory
            checkpoints = checkpoint_tasks(graph, [layout], (particles.chunks, count))
            layout = graph.share(graph.compute("balancing tiles", checkpoints)[0])
        return cls(graph, layout, count)

    def gather(
        self,
        particles: ChunkedParticles,
        cutoff: float | None = None,
        payload: Payload | None = None,
        occupancy: TaskRef | None = None,
    ) -> list[TaskRef]:
        """Add the tasks that shuffle particles into tiles, with ghosts if `cutoff` is given.

        Particles with no position, masked by `payload`, or outside `occupancy` are excluded.
        """
        source = particles.to_shuffle_device()
        batches = source.map(
            self.graph, _assign_tiles, self.layout, cutoff, self.graph.share(payload), occupancy
        )
        received = _shuffle_batches("sorting into tiles", self.graph, batches, self.count, source)
        join_pieces = concatenate_batches if source is particles else _join_on_gpu
        return [self.graph.add(join_pieces, pieces) for pieces in received]


def scatter_to_rows(
    graph: GraphBuilder,
    results: Sequence[TaskRef],
    particles: ChunkedParticles,
    shape: tuple[int, ...],
    fill: Any,
) -> da.Array:
    """Return each ``value`` at its ``row``, chunked as `particles`, with `fill` elsewhere."""
    starts, ends = particles.starts, graph.share(particles.starts[1:])
    source = particles.to_shuffle_device()
    batches = [
        graph.add(_assign_chunks, result, ends)
        for result in offload_to_host(graph, results, particles)
    ]
    blocks = [
        graph.add(_assemble_chunk, pieces, int(starts[k]), particles.chunks[k], fill)
        for k, pieces in enumerate(
            _shuffle_batches("working on tiles", graph, batches, len(particles.chunks), source)
        )
    ]
    if source is not particles:
        blocks = [graph.add(to_cupy, block) for block in blocks]
    chunks = (particles.chunks, *((size,) for size in shape))
    return graph.array(blocks, chunks, particles.create_meta(fill.dtype, len(chunks)))


def offload_to_host(
    graph: GraphBuilder, batches: Sequence[TaskRef], particles: ChunkedParticles
) -> Sequence[TaskRef]:
    """Add tasks that move `batches` to the host, if `particles` exceed the GPU's memory."""
    if not particles.exceeds_gpu_memory:
        return batches
    return [graph.add(_move_to_host, batch) for batch in batches]


def _move_to_host(batch: RecordBatch) -> RecordBatch:
    return {name: to_numpy(column) for name, column in batch.items()}


def _join_on_gpu(batches: Sequence[RecordBatch]) -> RecordBatch:
    return {name: to_cupy(column) for name, column in concatenate_batches(batches).items()}


def _shuffle_batches(
    label: str,
    graph: GraphBuilder,
    batches: list[TaskRef],
    target_count: int,
    particles: ChunkedParticles,
) -> list[list[TaskRef]]:
    if (directory := create_step_directory(particles.chunks, len(batches), target_count)) is None:
        return shuffle_rows(graph, batches, target_count)
    return shuffle_rows_on_disk(
        label, graph, batches, target_count, directory, is_on_gpu(particles.axes[0])
    )


def _sample_positions(block: ParticleChunk, n: int, size: int) -> np.ndarray:
    rows = sample_rows(n, size, 0, block.start, block.start + len(block))
    position, mask = block.subset(rows - block.start).positions()
    return to_numpy(position if mask is None else position[mask])


def _create_layout(samples: list[np.ndarray], count: int) -> TileLayout:
    return create_balanced_layout(np.concatenate([np.empty((0, 3)), *samples]), count)


def select_particles(
    block: ParticleChunk, payload: Payload | None, occupancy: OccupancyGrid | None
) -> RecordBatch:
    """Return the particles of a block that have a position and pass both filters."""
    position, mask = block.positions()
    xp = get_array_module(position)
    rows = xp.arange(block.start, block.start + len(block))
    if occupancy is not None:
        mask = occupancy(position) if mask is None else mask & occupancy(position)
    if mask is not None:
        index = xp.flatnonzero(mask)
        block, position, rows = block.subset(index), position.take(index, axis=0), rows[index]
    columns, selected = payload(block) if payload else ({}, None)
    batch = {"position": position, "row": rows, **columns}
    return batch if selected is None else take_rows(batch, xp.flatnonzero(selected))


def _assign_tiles(
    block: ParticleChunk,
    layout: TileLayout,
    cutoff: float | None,
    payload: Payload | None,
    occupancy: OccupancyGrid | None,
) -> RecordBatch:
    batch = select_particles(block, payload, occupancy)
    column_names = [name for name in batch if name != "position"]
    batch["to"] = find_owner_tiles(batch["position"], layout)
    if cutoff is None:
        return batch
    source, ghost_positions, target = find_ghosts(
        batch["position"], batch["to"], layout, block.box.periods, cutoff
    )
    ghost_columns = take_rows({name: batch[name] for name in column_names}, source)
    return concatenate_batches(
        [
            batch,
            {
                **ghost_columns,
                "row": ~ghost_columns["row"],
                "position": ghost_positions,
                "to": target,
            },
        ]
    )


@kernel
def _find_chunk_indices(n: int, rows: Array, ends: Array, out: Array) -> None:
    for i in range(get_thread_index(), n, get_thread_count()):
        low, size = np.int64(0), np.int64(len(ends))
        while size > 1:  # a binary search with no branch to mispredict
            half = size >> 1
            low += half * np.int64(ends[low + half - 1] <= rows[i])
            size -= half
        out[i] = low


def _assign_chunks(batch: RecordBatch, ends: np.ndarray) -> RecordBatch:
    xp, rows = get_array_module(batch["row"]), batch["row"]
    targets = xp.empty(len(rows), np.int32)
    _find_chunk_indices(len(rows), rows, xp.asarray(ends), targets)
    return {**batch, "to": targets}


@kernel
def _scatter_rows(n: int, rows: Array, start: int, values: Array, out: Array) -> None:
    for i in range(get_thread_index(), n, get_thread_count()):
        row = rows[i] - start
        for k in range(values.shape[1]):
            out[row, k] = values[i, k]


def _assemble_chunk(pieces: list[RecordBatch], start: int, size: int, fill: Any) -> Array:
    xp, shape = get_array_module(pieces[0]["row"]), pieces[0]["value"].shape[1:]
    width = int(np.prod(shape))
    out = xp.empty((size, width), fill.dtype)
    if sum(len(piece["row"]) for piece in pieces) < size:
        out.fill(fill)
    for piece in pieces:
        _scatter_rows(
            len(piece["row"]), piece["row"], start, piece["value"].reshape(-1, width), out
        )
    return out.reshape(size, *shape)
