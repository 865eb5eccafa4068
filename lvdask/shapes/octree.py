"""Octrees of a batch of point clouds, on NumPy or CuPy arrays."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from lvdask.core.devices import Array, get_array_module
from lvdask.kernels.launch import device_function, kernel
from lvdask.kernels.primitives import atomic_add, get_thread_count, get_thread_index

FULL_DEPTH = 2
"""Down to this depth, empty cells are nodes too."""


class Level[T](NamedTuple):
    """The nodes at one depth, grouped by shape. An index equal to the node count means absent."""

    children: T
    """int32 (parents, 8): the node in each octant, ``4x + 2y + z``."""
    slots: T
    """int32 (nodes,): each node's index in the flattened `children`."""
    neighbours: T
    """int32 (nodes, 27): the node at each offset, ``9x + 3y + z + 13``."""
    cells: T
    """int32 (nodes, 4): the shape index, and the x, y and z cell coordinates."""


def create_roots(n: int, xp: ModuleType) -> Level[Array]:
    """Return depth 0 of `n` shapes."""
    indices = xp.arange(n, dtype=np.int32)
    neighbours, cells = xp.full((n, 27), n, np.int32), xp.zeros((n, 4), np.int32)
    neighbours[:, 13] = cells[:, 0] = indices
    return Level(indices, indices, neighbours, cells)


def subdivide_level(parent: Level[Array], occupied: Array) -> Level[Array]:
    """Return the level below `parent`, given which of its (node, octant) are occupied."""
    xp = get_array_module(occupied)
    slots = xp.flatnonzero(occupied).astype(np.int32)
    n = len(slots)
    # An extra row holds the children of the absent parent.
    children = xp.full(occupied.size + 8, n, np.int32)
    children[slots] = xp.arange(n, dtype=np.int32)
    neighbours, cells = xp.empty((n, 27), np.int32), xp.empty((n, 4), np.int32)
    _link_neighbours(n, slots, children, parent.neighbours, parent.cells, neighbours, cells)
    return Level(children[:-8].reshape(-1, 8), slots, neighbours, cells)


def create_full_levels(n: int, xp: ModuleType) -> list[Level[Array]]:
    """Return the levels that all octrees of `n` shapes have, down to `FULL_DEPTH`."""
    levels = [create_roots(n, xp)]
    for _ in range(FULL_DEPTH):
        levels.append(subdivide_level(levels[-1], xp.ones((len(levels[-1].slots), 8), bool)))
    return levels


def build_octrees(
    clouds: Sequence[Array], rotations: Array, depth: int
) -> tuple[list[Level[Array]], list[Array]]:
    """Return the octree levels of rotated `clouds`, in the cube from -1 to 1.

    The second result has a float32 array (nodes, 4) for each level: normal sums and point counts.
    """
    xp = get_array_module(clouds[0])
    shape_ids = xp.asarray(np.arange(len(clouds), dtype=np.uint32).repeat([len(c) for c in clouds]))
    points, n = xp.concatenate(clouds), len(shape_ids)
    keys, nodes = xp.empty(n, np.uint32), shape_ids.copy()
    _compute_morton_keys(n, points, shape_ids, rotations, depth, keys)
    levels = [create_roots(len(clouds), xp)]
    children = xp.arange(len(clouds), dtype=np.int32)
    for child_depth in range(1, depth + 1):
        occupied = xp.full(8 * len(levels[-1].slots), child_depth <= FULL_DEPTH, np.uint8)
        _descend_level(n, keys, 3 * (depth - child_depth), children, nodes, occupied)
        levels.append(subdivide_level(levels[-1], occupied.view(bool)))
        children = levels[-1].children.ravel()
    sums = [xp.zeros((len(level.slots), 4), np.float32) for level in levels]
    _add_normals(n, points, shape_ids, rotations, children, nodes, sums[-1].ravel())
    for child_depth in range(depth, 0, -1):
        slots = levels[child_depth].slots
        _add_to_parents(len(slots), slots, sums[child_depth], sums[child_depth - 1].ravel())
    return levels, sums


@device_function
def _rotate_component(
    points: Array, i: int, column: int, rotations: Array, shape_id: Any, axis: int
) -> Any:
    return (
        points[i, column] * rotations[shape_id, axis, 0]
        + points[i, column + 1] * rotations[shape_id, axis, 1]
        + points[i, column + 2] * rotations[shape_id, axis, 2]
    )


@kernel
def _compute_morton_keys(
    n: int, points: Array, shape_ids: Array, rotations: Array, depth: int, keys: Array
) -> None:
    """Compute the Morton key of each point's finest cell, with three bits for each level."""
    half = np.float32(1 << (depth - 1))
    for i in range(get_thread_index(), n, get_thread_count()):
        key = np.int64(0)
        for axis in range(3):
            scaled = (
                _rotate_component(points, i, 0, rotations, shape_ids[i], axis) + np.float32(1)
            ) * half
            bits = min(max(np.int64(scaled), np.int64(0)), np.int64((1 << depth) - 1))
            bits = (bits | bits << 16) & 0x030000FF
            bits = (bits | bits << 8) & 0x0300F00F
            bits = (bits | bits << 4) & 0x030C30C3
            key = key << 1 | (bits | bits << 2) & 0x09249249
        keys[i] = np.uint32(key)


@kernel
def _descend_level(
    n: int, keys: Array, shift: int, children: Array, slots: Array, occupied: Array
) -> None:
    """Move each point's slot one level down, and mark it."""
    for i in range(get_thread_index(), n, get_thread_count()):
        slot = np.uint32(8 * children[slots[i]] + (np.int64(keys[i]) >> shift & 7))
        slots[i], occupied[slot] = slot, np.uint8(1)


@kernel
def _link_neighbours(
    n: int,
    slots: Array,
    children: Array,
    parent_neighbours: Array,
    parent_cells: Array,
    out: Array,
    cells: Array,
) -> None:
    """Find each node's neighbours among the children of its parent's neighbours."""
    for i in range(get_thread_index(), n, get_thread_count()):
        parent = np.uint32(slots[i] >> 3)
        x, y, z = slots[i] >> 2 & 1, slots[i] >> 1 & 1, slots[i] & 1
        cells[i, 0], cells[i, 1] = parent_cells[parent, 0], 2 * parent_cells[parent, 1] + x
        cells[i, 2], cells[i, 3] = 2 * parent_cells[parent, 2] + y, 2 * parent_cells[parent, 3] + z
        for dx in range(3):
            for dy in range(3):
                for dz in range(3):
                    a, b, c = x + dx + 1, y + dy + 1, z + dz + 1
                    adjacent_parent = parent_neighbours[
                        parent, np.uint32(9 * (a >> 1) + 3 * (b >> 1) + (c >> 1))
                    ]
                    slot = np.uint32(8 * adjacent_parent + 4 * (a & 1) + 2 * (b & 1) + (c & 1))
                    out[i, 9 * dx + 3 * dy + dz] = children[slot]


@kernel
def _add_normals(
    n: int,
    points: Array,
    shape_ids: Array,
    rotations: Array,
    children: Array,
    slots: Array,
    sums: Array,
) -> None:
    for i in range(get_thread_index(), n, get_thread_count()):
        offset = 4 * children[slots[i]]
        for axis in range(3):
            atomic_add(
                sums, offset + axis, _rotate_component(points, i, 3, rotations, shape_ids[i], axis)
            )
        atomic_add(sums, offset + 3, np.float32(1))


@kernel
def _add_to_parents(n: int, slots: Array, child_sums: Array, sums: Array) -> None:
    for i in range(get_thread_index(), n, get_thread_count()):
        for column in range(4):
            atomic_add(sums, 4 * (slots[i] >> 3) + column, child_sums[i, column])
