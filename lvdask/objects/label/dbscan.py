"""DBSCAN inside one tile. Lengths are in units of eps."""

from typing import Any

import numpy as np

from lvdask.core.buffers import BufferPool
from lvdask.core.devices import Array, get_array_module
from lvdask.kernels.launch import device_function, kernel
from lvdask.kernels.primitives import get_thread_count, get_thread_index
from lvdask.kernels.union_find import create_parent_array, find_root, find_roots, union_sets
from lvdask.neighbors.cell_list import (
    CandidateRanges,
    CellList,
    find_candidate_ranges,
    split_into_batches,
)


@device_function
def _compute_squared_distance(xyz: Array, j: Any, x: float, y: float, z: float) -> Any:
    dx, dy, dz = xyz[0, j] - x, xyz[1, j] - y, xyz[2, j] - z
    return dx * dx + dy * dy + dz * dz


@kernel
def _find_cores(
    n: int,
    centres: Array,
    range_counts: Array,
    ranges: Array,
    xyz: Array,
    min_samples: int,
    core: Array,
) -> None:
    for i in range(get_thread_index(), n, get_thread_count()):
        x, y, z = centres[i, 0], centres[i, 1], centres[i, 2]
        neighbour_count = np.int64(0)
        for range_index in range(range_counts[i]):
            if neighbour_count < min_samples:
                for j in range(
                    np.uint32(ranges[i, range_index, 0]), np.uint32(ranges[i, range_index, 1])
                ):
                    neighbour_count += np.int64(_compute_squared_distance(xyz, j, x, y, z) <= 1)
        core[i] = neighbour_count >= min_samples


@kernel
def _union_neighbours(
    n: int, start: int, range_counts: Array, ranges: Array, xyz: Array, core: Array, parent: Array
) -> None:
    for k in range(get_thread_index(), n, get_thread_count()):
        i = start + k
        if core[i]:
            x, y, z = xyz[0, i], xyz[1, i], xyz[2, i]
            root = find_root(parent, i)
            for range_index in range(range_counts[k]):
                # Each pair is visited once, from its particle with the higher index.
                for j in range(
                    np.uint32(ranges[k, range_index, 0]),
                    np.uint32(min(ranges[k, range_index, 1], i)),
                ):
                    # In a dense region nearly all candidates are in the group already.
                    if (
                        parent[j] != root
                        and (_compute_squared_distance(xyz, j, x, y, z) <= 1) & core[j]
                    ):
                        root = union_sets(parent, root, j)


@kernel
def _find_nearest_core(
    n: int,
    centres: Array,
    range_counts: Array,
    ranges: Array,
    xyz: Array,
    core: Array,
    rows: Array,
    out: Array,
) -> None:
    for i in range(get_thread_index(), n, get_thread_count()):
        x, y, z = centres[i, 0], centres[i, 1], centres[i, 2]
        nearest_index, nearest_squared = np.int32(-1), np.float64(1)
        for range_index in range(range_counts[i]):
            for j in range(ranges[i, range_index, 0], ranges[i, range_index, 1]):
                # Rounded, so that a tie stays a tie whatever the origin and the unit.
                squared_distance = _compute_squared_distance(xyz, j, x, y, z)
                if squared_distance <= 1 and core[j]:
                    squared_distance = np.floor(squared_distance * 65536 + 0.37) / 65536
                    if (
                        nearest_index < 0
                        or squared_distance < nearest_squared
                        or (
                            squared_distance == nearest_squared
                            and rows[j] < rows[max(nearest_index, 0)]  # type: ignore[call-overload]
                        )
                    ):
                        nearest_index, nearest_squared = np.int32(j), squared_distance
        out[i] = nearest_index


def _find_batch_candidates(cell_list: CellList, index: Any, pool: BufferPool) -> CandidateRanges:
    pool.release_all()
    return find_candidate_ranges(
        cell_list,
        get_array_module(cell_list.xyz).ascontiguousarray(cell_list.xyz[:, index].T),
        pool,
    )


def label_tile(cell_list: CellList, rows: Array, min_samples: int) -> tuple[Array, Array]:
    """Return a root for each sorted particle, or -1 for noise, and which are core particles.

    Any other particle joins the nearest core within eps; ties go to the lowest of `rows`.
    """
    xp, particle_count = get_array_module(rows), len(rows)
    batch_slices = [slice(*batch.indices(particle_count)) for batch in split_into_batches(rows)]
    core, parent = xp.ones(particle_count, bool), create_parent_array(particle_count, rows)
    pool = BufferPool(xp)
    if min_samples > 2:
        for batch in batch_slices:
            candidates = _find_batch_candidates(cell_list, batch, pool)
            _find_cores(
                len(candidates.range_counts),
                *candidates[:3],
                cell_list.xyz,
                min_samples,
                core[batch],
            )
    for batch in batch_slices:
        candidates = _find_batch_candidates(cell_list, batch, pool)
        _union_neighbours(
            len(candidates.range_counts),
            batch.start,
            candidates.range_counts,
            candidates.ranges,
            cell_list.xyz,
            core,
            parent,
        )
    roots = find_roots(parent)
    if min_samples == 2:  # every particle with a neighbour is core, so none needed counting
        has_other_root = roots != xp.arange(particle_count, dtype=roots.dtype)
        core = has_other_root.copy()
        core[roots[has_other_root]] = True
        return xp.where(core, roots, -1), core
    non_core = xp.flatnonzero(~core)
    for batch in split_into_batches(non_core):
        candidates = _find_batch_candidates(cell_list, non_core[batch], pool)
        nearest = xp.empty(len(candidates.range_counts), np.int32)
        _find_nearest_core(len(nearest), *candidates[:3], cell_list.xyz, core, rows, nearest)
        roots[non_core[batch]] = xp.where(nearest < 0, -1, roots[nearest])
    return roots, core
