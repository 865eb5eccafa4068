"""Kernels that sample points on a mesh, and compute geometric descriptors from them.

`rows` is a float32 array of shape (6, points): positions, then unit normals.
"""

from typing import Any

import numpy as np

from lvdask.core.devices import Array
from lvdask.kernels.launch import device_function, kernel
from lvdask.kernels.primitives import atomic_add, get_thread_count, get_thread_index

BLOCK_SIZE = 128
"""The number of points, or of path sources, that one work item vectorises over."""

GAP_COST_FACTOR = 8.0
"""The cost factor of an edge that crosses empty space instead of following the surface."""


@device_function
def _compute_cross_product(vertices: Array, a: int, b: int, c: int) -> Any:
    ux, uy = vertices[b, 0] - vertices[a, 0], vertices[b, 1] - vertices[a, 1]
    vx, vy = vertices[c, 0] - vertices[a, 0], vertices[c, 1] - vertices[a, 1]
    uz, vz = vertices[b, 2] - vertices[a, 2], vertices[c, 2] - vertices[a, 2]
    return uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx


@kernel
def compute_face_areas(
    n: int, faces: Array, vertices: Array, areas: Array, vertex_weights: Array, flux: Array
) -> None:
    """Compute each triangle's area, and add it to the weight of each of its vertices.

    `flux` (4,) accumulates the triangles' cross products, and their dot products with a vertex.
    """
    for i in range(get_thread_index(), n, get_thread_count()):
        x, y, z = _compute_cross_product(vertices, faces[i, 0], faces[i, 1], faces[i, 2])
        areas[i] = np.sqrt(x * x + y * y + z * z) / 2
        a = faces[i, 0]
        atomic_add(flux, 0, x)
        atomic_add(flux, 1, y)
        atomic_add(flux, 2, z)
        atomic_add(flux, 3, x * vertices[a, 0] + y * vertices[a, 1] + z * vertices[a, 2])
        for corner in range(3):
            atomic_add(vertex_weights, faces[i, corner], areas[i])


@kernel
def sample_faces(
    n: int, faces: Array, vertices: Array, face_indices: Array, area_fractions: Array, out: Array
) -> None:
    """Sample a point and normal in each of `face_indices`, at the given fraction of its area."""
    for i in range(get_thread_index(), n, get_thread_count()):
        a, b, c = faces[face_indices[i], 0], faces[face_indices[i], 1], faces[face_indices[i], 2]
        x, y, z = _compute_cross_product(vertices, a, b, c)
        length = np.sqrt(x * x + y * y + z * z)
        out[i, 3], out[i, 4], out[i, 5] = x / length, y / length, z / length
        # Sort the vertex indices, so that the points do not depend on the winding.
        low, high = min(min(a, b), c), max(max(a, b), c)
        middle = a - low + b - high + c
        # A golden-ratio lattice has lower discrepancy than random sampling.
        along, across = np.sqrt(area_fractions[i]), i * 0.6180339887498949
        across = across - np.floor(across)
        for k in range(3):
            edge_point = vertices[middle, k] * across + vertices[high, k] * (1 - across)
            out[i, k] = vertices[low, k] * (1 - along) + edge_point * along


@device_function
def _compute_pair_features(rows: Array, i: Any, j: Any) -> Any:
    """Return the squared distance, each point's depth below the other's plane, and n_i · n_j."""
    x, y, z = rows[0, i] - rows[0, j], rows[1, i] - rows[1, j], rows[2, i] - rows[2, j]
    return (
        x * x + y * y + z * z,
        x * rows[3, i] + y * rows[4, i] + z * rows[5, i],
        -(x * rows[3, j] + y * rows[4, j] + z * rows[5, j]),
        rows[3, i] * rows[3, j] + rows[4, i] * rows[4, j] + rows[5, i] * rows[5, j],
    )


@kernel
def write_ball_curvatures(n: int, rows: Array, size: int, side: Any, curvatures: Array) -> None:
    """Compute the curvature of the largest tangent ball that contains no opposing surface.

    `side` is 1 for a ball inside the shape, and -1 for one outside.
    """
    zero = np.float32(0)
    for block in range(get_thread_index(), n, get_thread_count()):
        for j in range(size):
            for lane in range(size // n):
                i = np.uint64(block * (size // n) + lane)
                square, depth_ij, depth_ji, cosine = _compute_pair_features(rows, i, np.uint64(j))
                curvature = np.float32(2) * side * depth_ij / (square + np.float32(1e-12))
                opposite = (cosine < zero) & (side * depth_ji > zero)
                curvatures[i] = max(curvatures[i], curvature if opposite else zero)


@kernel
def accumulate_plane_depths(
    n: int, rows: Array, size: int, radius: Any, weights: Array, sums: Array
) -> None:
    """Accumulate the weighted depth of points within `radius` below each point's tangent plane."""
    scale = np.float32(1) / (radius * radius)
    for block in range(get_thread_index(), n, get_thread_count()):
        for j in range(size):
            for lane in range(size // n):
                i = np.uint64(block * (size // n) + lane)
                square, depth_ij, _depth_ji, _cosine = _compute_pair_features(rows, i, np.uint64(j))
                falloff = max(np.float32(1) - square * scale, np.float32(0))
                weights[i] += falloff * falloff
                sums[i] += falloff * falloff * depth_ij


@kernel
def write_nearest_neighbours(n: int, rows: Array, k: int, nearest: Array, squares: Array) -> None:
    """Find each point's `k` nearest neighbours, penalising pairs whose normals face each other."""
    for i in range(get_thread_index(), n, get_thread_count()):
        for step in range(1, n):
            # Scan outwards in index order, which usually visits the nearest points first.
            j = np.int64(i) + (step + 1) // 2 * (1 - 2 * (step & 1))
            j += n * (j < 0) - n * (j >= n)
            square, depth_ij, depth_ji, cosine = _compute_pair_features(
                rows, np.uint64(i), np.uint64(j)
            )
            if square >= squares[i, k - 1]:
                continue
            if max(cosine, max(depth_ij, depth_ji)) < 0:
                square *= np.float32(GAP_COST_FACTOR * GAP_COST_FACTOR)
            slot = np.int64(k)
            while slot > 0 and squares[i, slot - 1] > square:
                if slot < k:
                    squares[i, slot], nearest[i, slot] = squares[i, slot - 1], nearest[i, slot - 1]
                slot -= 1
            if slot < k:
                squares[i, slot], nearest[i, slot] = square, np.uint32(j)


@kernel
def relax_paths(
    n: int, lanes: int, order: Array, size: int, edges: Array, lengths: Array, paths: Array
) -> None:
    """Relax `paths` (points, sources) along each edge, in the sequence `order` (Bellman-Ford)."""
    for block in range(get_thread_index(), n, get_thread_count()):
        for slot in range(size):
            a, b, length = edges[order[slot], 0], edges[order[slot], 1], lengths[order[slot]]
            for lane in range(lanes):
                start = np.uint64(block * lanes + lane)
                path_a, path_b = paths[a, start], paths[b, start]
                paths[a, start] = min(path_a, path_b + length)
                paths[b, start] = min(path_b, path_a + length)


@device_function
def _locate_bin(value: Any, bins: Any) -> Any:
    scaled = min(max(value, np.float32(0)), np.float32(0.9999)) * np.float32(bins - 1)
    return np.int64(scaled), scaled - np.float32(np.int64(scaled))


@kernel
def accumulate_soft_histogram(n: int, values: Array, bins: Array, table: Array) -> None:
    """Add `values` (4, n), from 0 to 1, to a 4-D histogram by multilinear interpolation."""
    one = np.float32(1)
    for i in range(get_thread_index(), n, get_thread_count()):
        a, fa = _locate_bin(values[0, i], bins[0])
        b, fb = _locate_bin(values[1, i], bins[1])
        c, fc = _locate_bin(values[2, i], bins[2])
        d, fd = _locate_bin(values[3, i], bins[3])
        for corner in range(8):
            da, db, dc = corner >> 2, (corner >> 1) & 1, corner & 1
            weight = (fa if da else one - fa) * (fb if db else one - fb) * (fc if dc else one - fc)
            slot = (((a + da) * bins[1] + b + db) * bins[2] + c + dc) * bins[3] + d
            atomic_add(table, slot, weight * (one - fd))
            atomic_add(table, slot + 1, weight * fd)
