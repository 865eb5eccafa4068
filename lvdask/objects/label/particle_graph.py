"""The graph of `separate`: groups labelled in each tile, merged, and numbered by size."""

import operator
from typing import NamedTuple

import dask.array as da
import numpy as np

from lvdask.core.devices import Array, get_array_module, to_numpy
from lvdask.kernels.bits import atomic_min
from lvdask.kernels.launch import kernel
from lvdask.kernels.primitives import atomic_add, get_thread_count, get_thread_index
from lvdask.neighbors.cell_list import build_cell_list
from lvdask.neighbors.chunked_particles import ChunkedParticles, ParticleChunk
from lvdask.neighbors.tile_graph import Tiling, offload_to_host, scatter_to_rows
from lvdask.neighbors.tile_layout import TileLayout, find_near_boundary
from lvdask.objects.label.dbscan import label_tile
from lvdask.objects.label.merge import match_shared_items, merge_chunk_labels
from lvdask.parallel.graph import GraphBuilder
from lvdask.parallel.shuffle import RecordBatch

# Particles exactly eps apart, as on a lattice, are neighbours however the division rounds.
_EPS_TOLERANCE_FACTOR = 1 + 1e-11


class _TileGroups(NamedTuple):
    """The host arrays of one tile that `merge_chunk_labels` needs."""

    sizes: np.ndarray
    """(group_count,) int32: the number of particles in each group, excluding ghosts."""
    lowest_rows: np.ndarray
    """(group_count,) uint64: the lowest row of those particles."""
    shared_rows: np.ndarray
    """(shared_count,) integers: the rows of core particles that another tile may hold too."""
    shared_groups: np.ndarray
    """(shared_count,) integers: their groups."""


def build_label_array(
    particles: ChunkedParticles, eps: float, min_samples: int, min_size: int
) -> da.Array:
    """Return the lazy group of each particle; a column of `particles`, if any, masks them."""
    graph = GraphBuilder()
    tiling = Tiling.from_particles(graph, particles)
    # Whether a ghost is core depends on its own neighbours, up to 2 * eps from the tile.
    cutoff = eps * (2 if min_samples > 2 else 1)
    options = (tiling.layout, particles.box.periods, eps, cutoff, min_samples, min_size)
    tiles = [
        graph.add(_find_tile_groups, tile, *options)
        for tile in tiling.gather(particles, cutoff, _get_mask_payload)
    ]
    final_labels = graph.add(
        _merge_tile_groups, [graph.add(operator.getitem, tile, 1) for tile in tiles], min_size
    )
    members = offload_to_host(
        graph, [graph.add(operator.getitem, tile, 0) for tile in tiles], particles
    )
    labelled = [
        graph.add(_relabel_batch, batch, graph.add(operator.getitem, final_labels, k))
        for k, batch in enumerate(members)
    ]
    return scatter_to_rows(graph, labelled, particles, (), np.int64(-1))


def _get_mask_payload(block: ParticleChunk) -> tuple[RecordBatch, Array | None]:
    return {}, block.columns[0] if block.columns else None


@kernel
def _count_members(n: int, roots: Array, rows: Array, sizes: Array) -> None:
    for i in range(get_thread_index(), n, get_thread_count()):
        if roots[i] >= 0 and rows[i] >= 0:
            atomic_add(sizes, roots[i], 1)


@kernel
def _find_lowest_rows(n: int, groups: Array, rows: Array, lowest_rows: Array) -> None:
    for i in range(get_thread_index(), n, get_thread_count()):
        if np.uint64(rows[i]) < lowest_rows[groups[i]]:  # most rows need no atomic operation
            atomic_min(lowest_rows, groups[i], np.uint64(rows[i]))


def _find_tile_groups(
    tile: RecordBatch,
    layout: TileLayout,
    periods: np.ndarray,
    eps: float,
    cutoff: float,
    min_samples: int,
    min_size: int,
) -> tuple[RecordBatch, _TileGroups]:
    cell_list = build_cell_list(tile["position"], eps * _EPS_TOLERANCE_FACTOR)
    xp = get_array_module(cell_list.order)
    rows = tile["row"].take(cell_list.order)
    source_rows = xp.maximum(rows, ~rows)
    roots, core = label_tile(cell_list, source_rows, min_samples)

    near_boundary = find_near_boundary(tile["position"], layout, periods, cutoff).take(
        cell_list.order
    )
    shared = xp.flatnonzero(core & (near_boundary | (rows < 0)))
    sizes = xp.zeros(len(rows) + 1, np.int32)  # the last entry is for noise (root -1)
    _count_members(len(rows), roots, rows, sizes)
    # A group below min_size that touches no tile boundary is noise: omit it from the merge.
    is_selected = sizes >= min_size
    is_selected[roots[shared]] = True
    groups = (xp.cumsum(is_selected) - 1)[roots]
    members = xp.flatnonzero(is_selected[roots] & (rows >= 0))
    batch = {"row": rows.take(members), "value": groups.take(members)}
    sizes = to_numpy(sizes[is_selected])
    lowest_rows = xp.full(len(sizes), np.iinfo(np.int64).max, np.uint64)
    _find_lowest_rows(len(members), batch["value"], batch["row"], lowest_rows)
    return batch, _TileGroups(
        sizes, *map(to_numpy, (lowest_rows, source_rows[shared], groups[shared]))
    )


def _merge_tile_groups(tiles: list[_TileGroups], min_size: int) -> list[np.ndarray]:
    """Return, for each tile, the final label of each of its groups."""
    sizes, lowest_rows, shared_rows, shared_groups = zip(*tiles, strict=True)
    adjacency = match_shared_items(shared_rows, shared_groups)
    return merge_chunk_labels(sizes, lowest_rows, [adjacency], min_size).split_by_chunk()


def _relabel_batch(batch: RecordBatch, final_labels: np.ndarray) -> RecordBatch:
    labels = get_array_module(batch["row"]).asarray(final_labels)[batch["value"]]
    return {"row": batch["row"], "value": labels}
