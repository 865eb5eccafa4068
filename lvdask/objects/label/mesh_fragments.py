"""Labelling and meshing within one block. A *fragment* is a component of a block's surface."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lvdask.core.devices import Array, get_array_module, to_numpy
from lvdask.datamodel.missing import compute_finite_range
from lvdask.kernels.primitives import argsort_by_key
from lvdask.kernels.union_find import find_components, roots_to_labels
from lvdask.objects.measure import mesh_kernels
from lvdask.objects.measure.meshes import (
    MOMENTS_DTYPE,
    CoordinateSystem,
    compute_moments,
    to_records,
)
from lvdask.surfaces.marching_cubes import Block, BlockMesh

FRAGMENT_ID_DTYPE = np.dtype([("level", np.int32), ("label", np.int32), ("key", np.int64)])
"""Identifies a fragment in its block: level index, label in that level, and lowest edge key."""

SHAPE_FRAGMENT_DTYPE = np.dtype(
    [("shape", int), ("level", float), ("label", np.int32), ("wraps", bool), ("shift", float, 3)]
)
"""A fragment to mesh: its shape, whether that touches its periodic image, and its translation."""

# Vertex flags, as `mesh_kernels.mark_edges` writes them.
_BOUNDARY_FLAGS = 63  # bit 2 * axis + side: the vertex lies on that boundary of the block
_GHOST_FLAG = 64  # another block owns the vertex
_OPEN_GHOST_FLAG = 128  # the same, if the mesh is not joined across periodic boundaries


@dataclasses.dataclass
class Fragments:
    """The fragments of all levels that have `min_points` vertices, or touch a block boundary.

    Attributes
    ----------
    ids, moments : (fragment_count,) arrays of `FRAGMENT_ID_DTYPE` and `MOMENTS_DTYPE`
    max_dropped_size : int
        The maximum vertex count of the other fragments.
    handedness : int
        The sum of `BlockMesh.handedness`.
    fingerprint : int
        The block's term of `IsosurfaceLabels.fingerprint`.
    """

    ids: np.ndarray
    moments: np.ndarray
    max_dropped_size: int
    handedness: int
    fingerprint: int = 0


class MeshPart(NamedTuple):
    """The vertices and faces of one shape in one block. `faces` index this part's vertices."""

    vertices: Array
    normals: Array
    faces: Array
    keys: Array
    owned: Array
    rows: Array


def find_fragments(
    block: Block, levels: np.ndarray, min_points: int, system: CoordinateSystem
) -> tuple[Fragments, list[np.ndarray]]:
    """Return a block's fragments, and the fragment of each vertex on each of its six boundaries.

    Boundaries are indexed by ``2 * axis + side``. Adjacent blocks list the vertices of their common
    boundary in the same order.
    """
    xp, fragment_count, max_dropped_size, handedness = block.xp, 0, 0, 0
    ids, moments = [np.empty(0, FRAGMENT_ID_DTYPE)], [np.empty(0, MOMENTS_DTYPE)]
    boundaries = [[np.empty(0, np.int32)] for _ in range(6)]
    low, high = compute_finite_range(block.values)
    for level_index in np.flatnonzero((levels > low) & (levels <= high)):
        mesh = block.contour(float(levels[level_index]), normals=False, edges=True)
        if not len(mesh.edges):
            continue
        handedness += mesh.handedness
        labels, roots, vertex_keys, flags = _label_vertices(block, mesh)
        columns = compute_moments(
            mesh.columns["vertices"], mesh.faces, labels, len(roots), vertex_keys, flags, system
        )
        on_boundary = xp.flatnonzero((flags & _BOUNDARY_FLAGS) != 0)
        is_selected = columns["points"] >= min_points
        is_selected[labels[on_boundary]] = True
        max_dropped_size = max(max_dropped_size, int((columns["points"] * ~is_selected).max()))
        selected = xp.flatnonzero(is_selected)
        boundary_labels = to_numpy(
            (xp.cumsum(is_selected, dtype=np.int32) + (fragment_count - 1))[labels[on_boundary]]
        )
        boundary_flags = to_numpy(flags[on_boundary])
        for side, boundary in enumerate(boundaries):
            boundary.append(boundary_labels[(boundary_flags & 1 << side) != 0])
        level_ids = np.empty(len(selected), FRAGMENT_ID_DTYPE)
        level_ids["level"], level_ids["label"] = level_index, to_numpy(selected)
        level_ids["key"] = to_numpy(mesh.edges[roots[selected]]) + block.span.key_offset
        ids.append(level_ids)
        moments.append(to_records(columns, selected))
        fragment_count += len(selected)
    fragments = Fragments(
        np.concatenate(ids), np.concatenate(moments), max_dropped_size, handedness
    )
    return fragments, [np.concatenate(boundary) for boundary in boundaries]


def extract_mesh_parts(block: Block, fragments: np.ndarray) -> Iterator[tuple[int, MeshPart]]:
    """Contour a block again, and yield its part of each shape in `fragments`, level by level."""
    xp, span = block.xp, block.span
    i, j = (xp.arange(span.points[axis]) + span.start[axis] for axis in range(2))
    row_keys = (i[:, None] << 20 | j).ravel()
    for level in np.unique(fragments["level"]):
        selected = fragments[fragments["level"] == level]
        mesh = block.contour(float(level), edges=True)
        labels, roots, vertex_keys, flags = _label_vertices(block, mesh)
        selected = selected[selected["label"] < len(roots)]  # the caller detects a changed volume
        shapes, first_indices, slots = np.unique(
            selected["shape"], return_index=True, return_inverse=True
        )
        slot_of = np.full(len(roots), len(shapes), np.int32)
        slot_of[selected["label"]] = slots
        vertices = mesh.columns["vertices"]
        if selected["shift"].any():
            shifts = np.zeros((len(roots), 3))
            shifts[selected["label"]] = selected["shift"]
            vertices += xp.asarray(shifts).take(labels, axis=0)
        groups = xp.asarray(slot_of).take(labels)
        order, starts = argsort_by_key(groups, len(shapes) + 1)
        face_order, face_starts = argsort_by_key(groups.take(mesh.faces[:, 0]), len(shapes) + 1)
        ranks = xp.empty(len(order), np.int32)
        mesh_kernels.rank_within_groups(len(order), order, groups, starts, ranks)
        rows = xp.empty(len(face_order), np.int64)
        mesh_kernels.repeat_values(len(row_keys), mesh.face_starts, row_keys, rows)
        starts, face_starts = starts.tolist(), face_starts.tolist()
        for slot, (shape, wraps) in enumerate(
            zip(shapes, selected["wraps"][first_indices], strict=True)
        ):
            vertex_indices = order[starts[slot] : starts[slot + 1]]
            face_indices = face_order[face_starts[slot] : face_starts[slot + 1]]
            faces = xp.empty((len(face_indices), 3), np.int32)
            mesh_kernels.gather_faces(len(faces), face_indices, mesh.faces, ranks, faces)
            keys = (
                mesh.edges.take(vertex_indices) + span.key_offset
                if wraps
                else vertex_keys.take(vertex_indices)
            )
            owned = (flags.take(vertex_indices) & (_OPEN_GHOST_FLAG if wraps else _GHOST_FLAG)) == 0
            normals = _take_rows(mesh.columns["normals"], vertex_indices)
            part = MeshPart(
                _take_rows(vertices, vertex_indices),
                normals,
                faces,
                keys,
                owned,
                rows.take(face_indices),
            )
            yield int(shape), part


def weld_mesh_parts(parts: Sequence[MeshPart]) -> dict[str, Array]:
    """Weld the parts of one shape, given in the order of their blocks, into a mesh."""
    if len(parts) == 1 and parts[0].owned.all():
        return {"vertices": parts[0].vertices, "normals": parts[0].normals, "faces": parts[0].faces}
    xp = get_array_module(parts[0].keys)
    keys, owned = (xp.concatenate([getattr(p, name) for p in parts]) for name in ("keys", "owned"))
    order, ghosts = xp.flatnonzero(owned), xp.flatnonzero(~owned)
    owned_keys = keys.take(order)
    if (permutation := _argsort_if_unsorted(owned_keys)) is not None:
        order, owned_keys = order.take(permutation), owned_keys.take(permutation)
    vertex_indices = xp.empty(len(keys), np.int32)
    vertex_indices[order] = xp.arange(len(order), dtype=np.int32)
    vertex_indices[ghosts] = xp.searchsorted(owned_keys, keys.take(ghosts))
    faces = xp.empty((sum(len(part.faces) for part in parts), 3), np.int32)
    vertex, face = 0, 0
    for part in parts:
        face_indices = xp.arange(len(part.faces), dtype=np.int32)
        mesh_kernels.gather_faces(
            len(face_indices), face_indices, part.faces, vertex_indices[vertex:], faces[face:]
        )
        vertex, face = vertex + len(part.keys), face + len(face_indices)
    permutation = _argsort_if_unsorted(xp.concatenate([part.rows for part in parts]))
    return {
        "vertices": _take_rows(xp.concatenate([part.vertices for part in parts]), order),
        "normals": _take_rows(xp.concatenate([part.normals for part in parts]), order),
        "faces": faces if permutation is None else _take_rows(faces, permutation),
    }


def _argsort_if_unsorted(keys: Array) -> Array | None:
    """Return the stable argsort of `keys`, or None if they are sorted, as with slabs."""
    return (
        None
        if (keys[1:] >= keys[:-1]).all()
        else get_array_module(keys).argsort(keys, kind="stable")
    )


def _take_rows(array: Array, order: Array) -> Array:
    rows = get_array_module(array).empty((len(order), 3), array.dtype)
    mesh_kernels.gather_rows(len(order), order, array, rows)
    return rows


def _label_vertices(block: Block, mesh: BlockMesh) -> tuple[Array, Array, Array, Array]:
    """Return each vertex's fragment, each fragment's first vertex, and vertex keys and flags."""
    xp, span, vertex_count = block.xp, block.span, len(mesh.edges)
    planes = np.full((3, 4), -1)
    for axis, row in enumerate(planes):
        start, (first_cell, end_cell) = span.start[axis], span.cells[axis]
        last = start + span.points[axis] - 1
        is_periodic_image = first_cell < 0 and last == end_cell - 1
        if span.shared[axis]:
            row[mesh_kernels.GHOST] = last - span.origin[axis]
            row[mesh_kernels.CUT_GHOST] = -1 if is_periodic_image else row[mesh_kernels.GHOST]
        if start > first_cell:
            row[mesh_kernels.LOWER_BOUNDARY] = start - span.origin[axis]
        if is_periodic_image:
            row[mesh_kernels.PERIOD] = last
    vertex_keys, flags = xp.empty(vertex_count, np.int64), xp.empty(vertex_count, np.uint8)
    mesh_kernels.mark_edges(
        vertex_count, mesh.edges, span.key_offset, xp.asarray(planes), vertex_keys, flags
    )
    return *roots_to_labels(find_components(vertex_count, mesh.faces)), vertex_keys, flags
