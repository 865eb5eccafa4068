"""Kernels that measure the labelled components of a mesh.

All sums are additive across chunks. A thread accumulates consecutive items in registers, and adds
to the table only when the label changes.
"""

# Kernels mix NumPy's integers with Python's, as both compilers allow.
# mypy: disable-error-code="arg-type, assignment, call-overload"

from typing import Any

import numpy as np

from lvdask.core.devices import Array
from lvdask.kernels.bits import atomic_min
from lvdask.kernels.launch import device_function, kernel
from lvdask.kernels.primitives import atomic_add, get_thread_count, get_thread_index
from lvdask.surfaces.topology import get_edge_index

ITEMS_PER_THREAD = 64

AREA, MOMENT, VOLUME, AUXILIARY, ANGLES, SUM_COUNT = 0, 1, 4, 5, 6, 8
"""Columns of the sums. MOMENT has three: area times x, y and z. AUXILIARY is the signed area
projected along z; on a sphere, area times height. ANGLES has two, on a sphere only: area times
longitude and latitude."""

GHOST, CUT_GHOST, LOWER_BOUNDARY, PERIOD = range(4)
"""Columns of `planes`: the index of the shared plane, the same unless that is a periodic image, the
index of the plane shared with the block before, and the length of a periodic axis; -1 for none."""


@device_function
def _hash_uint64(key: Any) -> Any:
    """Return the SplitMix64 hash of a uint64."""
    mixed = key + np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


@kernel
def mark_edges(
    n: int, edges: Array, offset: int, planes: Array, vertex_keys: Array, boundary_flags: Array
) -> None:
    """Write each vertex's global edge key, equal for periodic images, and its boundary flags.

    Bit ``2 * axis`` of `boundary_flags` is set for an edge within the lower boundary plane, and the
    next bit for the upper plane. Bit 6 marks a ghost vertex, and bit 7 one that remains a ghost
    when the mesh is cut at periodic boundaries.
    """
    for v in range(get_thread_index(), n, get_thread_count()):
        edge = edges[v]
        key = edge + offset
        flags = np.int64(0)
        for axis in range(3):
            index = get_edge_index(edge, axis)
            within = np.int64(edge & 3 != axis)
            if index == planes[axis, LOWER_BOUNDARY]:
                flags |= within << 2 * axis
            if index == planes[axis, GHOST]:
                flags |= within << 2 * axis + 1 | 64
                if index == planes[axis, CUT_GHOST]:
                    flags |= 128
                else:
                    key -= planes[axis, PERIOD] << 42 - 20 * axis
        vertex_keys[v] = key
        boundary_flags[v] = np.uint8(flags)


@kernel
def hash_positions(n: int, bits: Array, vertex_keys: Array) -> None:
    """Hash the position of each vertex; `bits` is the vertex array viewed as uint64."""
    for v in range(get_thread_index(), n, get_thread_count()):
        vertex_keys[v] = np.int64(
            _hash_uint64(_hash_uint64(_hash_uint64(bits[v, 0]) ^ bits[v, 1]) ^ bits[v, 2])
        )


@device_function
def _to_sortable(bits: int) -> Any:
    """Map the bits of a float64 to a uint64 with the same sort order."""
    return np.uint64(bits) ^ (np.uint64(bits >> 63) | np.uint64(0x8000000000000000))


@kernel
def accumulate_vertices(
    n: int,
    size: int,
    labels: Array,
    boundary_flags: Array,
    bits: Array,
    counts: Array,
    bounds: Array,
) -> None:
    """Count each component's vertices without either kind of ghost, and compute its bounds.

    `bits` is the vertex array viewed as int64. `bounds` receives the minima of x, y and z as
    sortable integers, then the minima of their complements: only integers have an atomic minimum.
    """
    for item in range(get_thread_index(), n, get_thread_count()):
        v = item * ITEMS_PER_THREAD
        end = min(v + ITEMS_PER_THREAD, size)
        while v < end:
            label = np.int64(labels[v])
            owned_count = np.int64(0)
            cut_count = np.int64(0)
            x0 = _to_sortable(bits[v, 0])
            y0 = _to_sortable(bits[v, 1])
            z0 = _to_sortable(bits[v, 2])
            x1 = x0
            y1 = y0
            z1 = z0
            while v < end:
                index = np.uint64(v)
                if labels[index] != label:
                    break
                owned_count += 1 - (np.int64(boundary_flags[index]) >> 6 & 1)
                cut_count += 1 - (np.int64(boundary_flags[index]) >> 7)
                x = _to_sortable(bits[index, 0])
                y = _to_sortable(bits[index, 1])
                z = _to_sortable(bits[index, 2])
                x0 = min(x0, x)
                y0 = min(y0, y)
                z0 = min(z0, z)
                x1 = max(x1, x)
                y1 = max(y1, y)
                z1 = max(z1, z)
                v += 1
            atomic_add(counts, 2 * label, np.uint64(owned_count))
            atomic_add(counts, 2 * label + 1, np.uint64(cut_count))
            atomic_min(bounds, 6 * label, x0)
            atomic_min(bounds, 6 * label + 1, y0)
            atomic_min(bounds, 6 * label + 2, z0)
            atomic_min(bounds, 6 * label + 3, ~x1)
            atomic_min(bounds, 6 * label + 4, ~y1)
            atomic_min(bounds, 6 * label + 5, ~z1)


@device_function
def _hash_directed_edges(vertex_keys: Array, a: int, b: int, c: int) -> Any:
    """Return a hash of a triangle's directed edges, in which opposite edges cancel."""
    p = _hash_uint64(np.uint64(vertex_keys[a]))
    q = _hash_uint64(np.uint64(vertex_keys[b]))
    r = _hash_uint64(np.uint64(vertex_keys[c]))
    u = p >> np.uint64(29)
    v = q >> np.uint64(29)
    w = r >> np.uint64(29)
    return p * (v - w) + q * (w - u) + r * (u - v)


@device_function
def _compute_dot(points: Array, a: int, b: int) -> Any:
    return points[a, 0] * points[b, 0] + points[a, 1] * points[b, 1] + points[a, 2] * points[b, 2]


@device_function
def _compute_column_volume(
    points: Array, a: int, b: int, c: int, triple_product: float, radius: float
) -> Any:
    """Return the volume between a triangle and the sphere below it, and its mean height.

    The volume is computed from heights because a chord of one degree has a sagitta of 240 m.
    """
    p = np.sqrt(_compute_dot(points, a, a))
    q = np.sqrt(_compute_dot(points, b, b))
    r = np.sqrt(_compute_dot(points, c, c))
    denominator = (
        p * q * r
        + _compute_dot(points, a, b) * r
        + _compute_dot(points, b, c) * p
        + _compute_dot(points, c, a) * q
    )
    shells = (p - radius) * (p * p + p * radius + radius * radius)
    shells += (q - radius) * (q * q + q * radius + radius * radius)
    shells += (r - radius) * (r * r + r * radius + radius * radius)
    # Van Oosterom and Strackee's solid angle, times the mean of (r^3 - radius^3) / 3.
    return 2 * np.arctan2(triple_product, denominator) * shells / 9, (p + q + r) / 3 - radius


@kernel
def accumulate_faces(
    n: int,
    size: int,
    faces: Array,
    labels: Array,
    vertex_keys: Array,
    vertices: Array,
    points: Array,
    radius: float,
    sums: Array,
    counts: Array,
) -> None:
    """Accumulate each component's `sums`, and in `counts` its triangle count and boundary hash.

    The boundary hash covers the directed edges without an opposite, so it is 0 for a closed mesh.
    `points` are the Cartesian `vertices`, relative to the sphere's centre if `radius` is not 0.
    """
    for item in range(get_thread_index(), n, get_thread_count()):
        f = item * ITEMS_PER_THREAD
        end = min(f + ITEMS_PER_THREAD, size)
        while f < end:
            label = np.int64(labels[faces[f, 0]])
            start = f
            boundary_hash = np.uint64(0)
            area = np.float64(0)
            x = np.float64(0)
            y = np.float64(0)
            z = np.float64(0)
            volume = np.float64(0)
            auxiliary = np.float64(0)
            east = np.float64(0)
            north = np.float64(0)
            while f < end:
                a = np.uint64(faces[np.uint64(f), 0])
                b = np.uint64(faces[np.uint64(f), 1])
                c = np.uint64(faces[np.uint64(f), 2])
                if labels[a] != label:
                    break
                ux = points[b, 0] - points[a, 0]
                uy = points[b, 1] - points[a, 1]
                uz = points[b, 2] - points[a, 2]
                vx = points[c, 0] - points[a, 0]
                vy = points[c, 1] - points[a, 1]
                vz = points[c, 2] - points[a, 2]
                nx = uy * vz - uz * vy
                ny = uz * vx - ux * vz
                nz = ux * vy - uy * vx
                double_area = np.sqrt(nx * nx + ny * ny + nz * nz)
                heights = points[a, 2] + points[b, 2] + points[c, 2]
                area += double_area
                x += double_area * (points[a, 0] + points[b, 0] + points[c, 0])
                y += double_area * (points[a, 1] + points[b, 1] + points[c, 1])
                z += double_area * heights
                if radius == 0:
                    volume += nz * heights
                    auxiliary += nz
                else:
                    triple_product = nx * points[a, 0] + ny * points[a, 1] + nz * points[a, 2]
                    column, height = _compute_column_volume(points, a, b, c, triple_product, radius)
                    volume += 6 * column
                    auxiliary += double_area * height
                    east += double_area * (vertices[a, 0] + vertices[b, 0] + vertices[c, 0])
                    north += double_area * (vertices[a, 1] + vertices[b, 1] + vertices[c, 1])
                boundary_hash += _hash_directed_edges(vertex_keys, a, b, c)
                f += 1
            atomic_add(sums, SUM_COUNT * label + AREA, area / 2)
            atomic_add(sums, SUM_COUNT * label + MOMENT, x / 6)
            atomic_add(sums, SUM_COUNT * label + MOMENT + 1, y / 6)
            atomic_add(sums, SUM_COUNT * label + MOMENT + 2, z / 6)
            atomic_add(sums, SUM_COUNT * label + VOLUME, volume / 6)
            atomic_add(sums, SUM_COUNT * label + AUXILIARY, auxiliary / 2)
            if radius != 0:
                atomic_add(sums, SUM_COUNT * label + ANGLES, east / 6)
                atomic_add(sums, SUM_COUNT * label + ANGLES + 1, north / 6)
            atomic_add(counts, 2 * label, np.uint64(f - start))
            atomic_add(counts, 2 * label + 1, boundary_hash)


@kernel
def rank_within_groups(n: int, order: Array, groups: Array, starts: Array, ranks: Array) -> None:
    """Write each item's index within its group, from the results of `argsort_by_key`."""
    for k in range(get_thread_index(), n, get_thread_count()):
        item = np.uint64(order[k])
        ranks[item] = k - starts[np.uint64(groups[item])]


@kernel
def gather_rows(n: int, order: Array, source: Array, out: Array) -> None:
    """Copy rows of three, ``source[order]``; NumPy's ``take`` calls memmove for each."""
    for k in range(get_thread_index(), n, get_thread_count()):
        for c in range(3):
            out[np.uint64(k), c] = source[np.uint64(order[np.uint64(k)]), c]


@kernel
def gather_faces(n: int, order: Array, faces: Array, indices: Array, out: Array) -> None:
    """Write ``indices[faces[order]]``."""
    for k in range(get_thread_index(), n, get_thread_count()):
        for c in range(3):
            out[np.uint64(k), c] = indices[np.uint64(faces[np.uint64(order[np.uint64(k)]), c])]


@kernel
def repeat_values(n: int, starts: Array, values: Array, out: Array) -> None:
    """Fill ``out[starts[k]:starts[k + 1]]`` with ``values[k]``."""
    for k in range(get_thread_index(), n, get_thread_count()):
        for index in range(starts[k], starts[k + 1]):
            out[np.uint64(index)] = values[k]
