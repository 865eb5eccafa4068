"""Welding of the per-block meshes of one level into the mesh of the whole volume.

Each block lists its vertices by row, and a row's ghosts are the first vertices of the same row in
the next block. Prefix sums over rows therefore give global vertex indices without a search or sort.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from lvdask.core.devices import Array, get_array_module, is_on_gpu, to_numpy
from lvdask.kernels.launch import kernel, to_contiguous
from lvdask.kernels.primitives import get_thread_count, get_thread_index
from lvdask.parallel.scheduling import open_thread_pool
from lvdask.surfaces.marching_cubes import BlockMesh, get_index_dtype


@kernel
def _copy_rows(
    n: int, starts: Array, counts: Array, targets: Array, width: int, source: Array, out: Array
) -> None:
    for row in range(get_thread_index(), n, get_thread_count()):
        a = np.uint64(starts[row] * width)
        b = np.uint64(targets[row] * width)
        for k in range(counts[row] * width):
            out[b + np.uint64(k)] = source[a + np.uint64(k)]


@kernel
def _renumber_vertices(n: int, starts: Array, targets: Array, base: int, indices: Array) -> None:
    for row in range(get_thread_index(), n, get_thread_count()):
        for v in range(starts[row], starts[row + 1]):
            indices[np.uint64(v)] = base + targets[row] + v - starts[row]


@kernel
def _copy_faces(
    n: int, starts: Array, targets: Array, indices: Array, source: Array, out: Array
) -> None:
    for row in range(get_thread_index(), n, get_thread_count()):
        a = np.uint64(3 * starts[row])
        b = np.uint64(3 * targets[row])
        for k in range(3 * (starts[row + 1] - starts[row])):
            out[b + np.uint64(k)] = indices[np.uint64(source[a + np.uint64(k)])]


def weld_meshes(
    pieces: Sequence[BlockMesh], threads: int = 1, base: int = 0, total: int | None = None
) -> dict[str, Array]:
    """Return the vertex columns and ``faces`` of `pieces`, which cover consecutive whole planes.

    If the planes are part of a mesh of `total` vertices, `base` is the index of their first vertex.
    """
    first_piece = pieces[0]
    if len(pieces) == 1 and total is None:
        return {**first_piece.columns, "faces": first_piece.faces}
    xp = get_array_module(first_piece.faces)
    first_plane = min(piece.span.start[0] for piece in pieces)
    ends = np.max([np.add(piece.span.start, piece.span.points) for piece in pieces], axis=0)
    shape = (ends[0] - first_plane, ends[1], max(piece.span.index[2] for piece in pieces) + 1)
    vertex_counts, face_counts = xp.zeros((2, *shape), np.int64)

    def get_row_index(piece: BlockMesh) -> tuple[slice, slice, int]:
        (i, j, _), (i_count, j_count, _) = piece.span.start, piece.span.points
        return (
            slice(i - first_plane, i - first_plane + i_count),
            slice(j, j + j_count),
            piece.span.index[2],
        )

    for piece in pieces:  # neighbours agree on the vertices of the rows that they share
        vertex_counts[get_row_index(piece)] = _count_row_vertices(piece)
        face_counts[get_row_index(piece)] += xp.diff(piece.face_starts).reshape(
            piece.span.points[:2]
        )
    vertex_targets, face_targets = (
        xp.cumsum(n).reshape(shape) - n for n in (vertex_counts, face_counts)
    )
    vertex_count = sum(int(_count_owned_vertices(piece).sum()) for piece in pieces)
    mesh = {
        name: xp.empty((vertex_count, *column.shape[1:]), column.dtype)
        for name, column in first_piece.columns.items()
    }
    mesh["faces"] = xp.empty((int(face_counts.sum()), 3), get_index_dtype(total or vertex_count))

    def copy_piece(piece: BlockMesh) -> None:
        starts, counts = piece.vertex_starts, _count_owned_vertices(piece).ravel()
        targets = to_contiguous(vertex_targets[get_row_index(piece)]).ravel()
        for name, column in piece.columns.items():
            words = [array.ravel().view(np.int32) for array in (column, mesh[name])]
            width = column.itemsize // 4 * (3 if column.ndim == 2 else 1)
            _copy_rows(len(counts), starts, counts, targets, width, *words)
        indices = xp.empty(len(piece.columns["vertices"]), mesh["faces"].dtype)
        _renumber_vertices(len(counts), starts, targets, base, indices)
        _copy_faces(
            *(
                len(counts),
                piece.face_starts,
                to_contiguous(face_targets[get_row_index(piece)]).ravel(),
            ),
            *(indices, piece.faces.ravel(), mesh["faces"].ravel()),
        )

    with open_thread_pool(1 if is_on_gpu(first_piece.faces) else threads) as parallel_map:
        parallel_map(copy_piece, [piece for piece in pieces if len(piece.columns["vertices"])])
    return mesh


def _count_owned_vertices(piece: BlockMesh) -> Array:
    """Return the number of non-ghost vertices of each row, indexed by (i, j)."""
    counts = _count_row_vertices(piece).copy()
    if piece.span.shared[0]:
        counts[-1] = 0
    if piece.span.shared[1]:
        counts[:, -1] = 0
    return counts


def compute_plane_sizes(piece: BlockMesh) -> np.ndarray:
    """Return the (2, plane) counts of the vertices and faces that each plane of `piece` owns."""
    i_count, j_count, _ = piece.span.points
    sizes = [
        _count_owned_vertices(piece).sum(axis=1),
        get_array_module(piece.faces).diff(piece.face_starts[::j_count]),
    ]
    return np.stack([to_numpy(size)[: i_count - piece.span.shared[0]] for size in sizes])


def slice_planes(piece: BlockMesh, start: int, stop: int) -> BlockMesh:
    """Return the planes ``start:stop`` of the volume as a piece, reading only those planes."""
    span = piece.span
    a, j_count = start - span.start[0], span.points[1]
    i_count = min(stop + 1 - start, span.points[0] - a)
    vertex_starts, face_starts = (
        starts[a * j_count : (a + i_count) * j_count + 1]
        for starts in (piece.vertex_starts, piece.face_starts)
    )
    face_starts = np.minimum(face_starts, face_starts[(stop - start) * j_count])
    low, high = int(vertex_starts[0]), int(vertex_starts[-1])
    return BlockMesh(
        span=dataclasses.replace(
            span,
            start=(start, *span.start[1:]),
            points=(i_count, *span.points[1:]),
            shared=(i_count > stop - start, *span.shared[1:]),
        ),
        columns={name: column[low:high] for name, column in piece.columns.items()},
        faces=piece.faces[int(face_starts[0]) : int(face_starts[-1])] - low,
        vertex_starts=vertex_starts - low,
        face_starts=face_starts - face_starts[0],
        owned_counts=None
        if piece.owned_counts is None
        else piece.owned_counts[a * j_count : (a + i_count) * j_count],
    )


def _count_row_vertices(piece: BlockMesh) -> Array:
    xp = get_array_module(piece.faces)
    counts = xp.diff(piece.vertex_starts) if piece.owned_counts is None else piece.owned_counts
    return counts.reshape(piece.span.points[:2])
