"""Kernels that compute the position, normal and sampled variables of each vertex."""

# Kernels mix NumPy's integers with Python's, as both compilers allow.
# mypy: disable-error-code="arg-type, assignment, call-overload"

from typing import Any

import numpy as np

from lvdask.core.devices import Array
from lvdask.kernels.launch import device_function, kernel
from lvdask.kernels.memory import prefetch_item
from lvdask.kernels.primitives import get_thread_count, get_thread_index
from lvdask.surfaces.topology import SIZE, STRIDE, get_edge_index

# The minimum distance from a vertex to the ends of its edge, as a fraction of the edge. It prevents
# coincident vertices and degenerate triangles when the level equals a voxel's value.
_EDGE_MARGIN = np.float64(2.0**-20)
_PREFETCH_DISTANCE = 12  # vertices


@device_function
def _load_value(values: Array, offset: int) -> Any:
    return np.float64(values[np.uint64(offset)])


@device_function
def _get_flat_index(edge: int, layout: Array) -> Any:
    return (
        get_edge_index(edge, 0) * layout[0, STRIDE]
        + get_edge_index(edge, 1) * layout[1, STRIDE]
        + get_edge_index(edge, 2) * layout[2, STRIDE]
    )


@device_function
def _interpolate_linear(values: Array, offset: int, step: int, t: float) -> Any:
    return _load_value(values, offset) + t * (
        _load_value(values, offset + step) - _load_value(values, offset)
    )


@device_function
def _differentiate_across(
    values: Array,
    offset: int,
    step: int,
    t: float,
    level: float,
    across: int,
    lines: Array,
    line: int,
) -> Any:
    """Return the central difference across the edge; one-sided if a neighbour is missing."""
    before = _interpolate_linear(
        values, offset - (across if _load_value(lines, line + 2) != 0 else 0), step, t
    )
    after = _interpolate_linear(
        values, offset + (across if _load_value(lines, line + 3) != 0 else 0), step, t
    )
    slope = (after - before) * _load_value(lines, line + 1)
    if slope - slope == 0:
        return slope
    if before - before == 0 and _load_value(lines, line + 2) != 0:
        return (level - before) * _load_value(lines, line + 2)
    if after - after == 0:
        return (after - level) * _load_value(lines, line + 3)
    return np.float64(0)


@device_function
def _differentiate_along(
    values: Array, offset: int, step: int, t: float, lines: Array, line: int
) -> Any:
    """Return the derivative along the edge, which is never 0."""
    a = _load_value(values, offset)
    b = _load_value(values, offset + step)
    before = _load_value(values, offset - (step if _load_value(lines, line + 2) != 0 else 0))
    after = _load_value(values, offset + step + (step if _load_value(lines, line + 7) != 0 else 0))
    start = (b - before) * _load_value(lines, line + 1)
    central = start + t * ((after - a) * _load_value(lines, line + 5) - start)
    edge_difference = (b - a) * _load_value(lines, line + 3)
    # Near missing values or in noise, the central difference may be NaN or have the wrong sign.
    return central if (central + (central - central)) * edge_difference > 0 else edge_difference


def create_coordinate_table(lines: tuple[np.ndarray, ...]) -> np.ndarray:
    """Return the flat (axis, index, 4) coordinate table for `compute_vertices`.

    The columns are the coordinate and the reciprocals of the central, backward and forward spacing.
    The last two are 0 where the neighbour does not exist.
    """
    table = np.zeros((3, max(map(len, lines)), 4))
    for rows, line in zip(table, lines, strict=True):
        rows, inverse = rows[: len(line)], 1 / (line[1:] - line[:-1])
        rows[:, 0], rows[1:, 2], rows[:-1, 3] = line, inverse, inverse
        rows[0, 1], rows[1:-1, 1], rows[-1, 1] = inverse[0], 1 / (line[2:] - line[:-2]), inverse[-1]
    return table.ravel()


@kernel
def compute_vertices(
    n: int,
    edges: Array,
    values: Array,
    level: float,
    axis_table: Array,
    lines: Array,
    with_normals: bool,
    with_fractions: bool,
    vertices: Array,
    normals: Array,
    fractions: Array,
) -> None:
    """Write flat `vertices` and `normals` on a rectilinear grid; see `create_coordinate_table`.

    `axis_table` holds three numbers for each of the axes 0, 1, 2, 0, 1: its stride, its offset in
    `lines`, and its Cartesian axis.
    """
    stride_i = axis_table[0]
    stride_j = axis_table[3]
    for v in range(get_thread_index(), n, get_thread_count()):
        edge = edges[np.uint64(v)]
        p = np.uint64(3 * (edge & 3))
        q = p + np.uint64(3)
        r = p + np.uint64(6)
        one = np.uint64(1)
        two = np.uint64(2)
        # Prefetch: the values have been evicted from the cache since classification.
        next_edge = edges[np.uint64(min(v + _PREFETCH_DISTANCE, n - 1))]
        offset = (
            get_edge_index(next_edge, 0) * stride_i
            + get_edge_index(next_edge, 1) * stride_j
            + get_edge_index(next_edge, 2)
        )
        prefetch_item(values, offset + stride_i)
        prefetch_item(values, offset + stride_j)
        if with_normals:
            prefetch_item(values, offset + 2 * stride_i)
            prefetch_item(values, offset + 2 * stride_j)
            prefetch_item(values, offset + stride_i + stride_j)
            prefetch_item(values, offset - stride_i + stride_j)

        offset = (
            get_edge_index(edge, 0) * stride_i
            + get_edge_index(edge, 1) * stride_j
            + get_edge_index(edge, 2)
        )
        step = axis_table[p]
        a = _load_value(values, offset)
        t = (level - a) / (_load_value(values, offset + step) - a)
        t = t if t > _EDGE_MARGIN else _EDGE_MARGIN
        t = t if t < 1 - _EDGE_MARGIN else 1 - _EDGE_MARGIN
        line_p = axis_table[p + one] + 4 * get_edge_index(edge, edge & 3)
        line_q = axis_table[q + one] + 4 * get_edge_index(edge, 9 >> 2 * (edge & 3) & 3)  # 1, 2, 0
        line_r = axis_table[r + one] + 4 * get_edge_index(edge, 18 >> 2 * (edge & 3) & 3)  # 2, 0, 1
        out_p = np.uint64(3 * v + axis_table[p + two])
        out_q = np.uint64(3 * v + axis_table[q + two])
        out_r = np.uint64(3 * v + axis_table[r + two])
        vertices[out_p] = _interpolate_linear(lines, line_p, 4, t)
        vertices[out_q] = _load_value(lines, line_q)
        vertices[out_r] = _load_value(lines, line_r)
        if with_fractions:
            fractions[np.uint64(v)] = t
        if with_normals:
            x = _differentiate_along(values, offset, step, t, lines, line_p)
            y = _differentiate_across(values, offset, step, t, level, axis_table[q], lines, line_q)
            z = _differentiate_across(values, offset, step, t, level, axis_table[r], lines, line_r)
            x, y, z = _normalise_vector(x, y, z)
            normals[out_p] = -x
            normals[out_q] = -y
            normals[out_r] = -z


@device_function
def _normalise_vector(x: float, y: float, z: float) -> Any:
    """Return (x, y, z) normalised, or (1, 0, 0) if it is zero or not finite."""
    scale = 1 / np.sqrt(x * x + y * y + z * z)
    if scale > 0 and scale - scale == 0:
        return x * scale, y * scale, z * scale
    return np.float64(1), np.float64(0), np.float64(0)


@device_function
def _multiply_row(x: float, y: float, z: float, matrix: Array, row: int, c: int) -> Any:
    return x * matrix[row, c] + y * matrix[row + 1, c] + z * matrix[row + 2, c]


@kernel
def apply_affine(
    n: int, matrices: Array, with_normals: bool, vertices: Array, normals: Array
) -> None:
    """Apply an affine: rows 0 to 3 of `matrices`; rows 4 to 6 are the matrix for normals."""
    for v in range(get_thread_index(), n, get_thread_count()):
        x = vertices[v, 0]
        y = vertices[v, 1]
        z = vertices[v, 2]
        for c in range(3):
            vertices[v, c] = _multiply_row(x, y, z, matrices, 0, c) + matrices[3, c]
        if with_normals:
            x = np.float64(normals[v, 0])
            y = np.float64(normals[v, 1])
            z = np.float64(normals[v, 2])
            u = _multiply_row(x, y, z, matrices, 4, 0)
            w = _multiply_row(x, y, z, matrices, 4, 1)
            x, y, z = _normalise_vector(u, w, _multiply_row(x, y, z, matrices, 4, 2))
            normals[v, 0] = x
            normals[v, 1] = y
            normals[v, 2] = z


@device_function
def _compute_difference(values: Array, offset: int, step: int, period: float) -> Any:
    difference = _load_value(values, offset + step) - _load_value(values, offset)
    if period > 0 and np.abs(difference) > period / 2:
        difference -= period * np.rint(difference / period)
    return difference


@kernel
def interpolate_edges(
    n: int,
    edges: Array,
    fractions: Array,
    values: Array,
    layout: Array,
    period: float,
    with_gradients: bool,
    out: Array,
    gradients: Array,
) -> None:
    """Interpolate `values` along each edge, using the minimum image if `period` is not 0.

    The strides in `layout` are those of `values`, with 0 for broadcast axes. `gradients` receives
    the derivative with respect to each of the three indices.
    """
    for v in range(get_thread_index(), n, get_thread_count()):
        edge = edges[v]
        offset = _get_flat_index(edge, layout)
        step = layout[edge & 3, STRIDE]
        t = fractions[v]
        edge_difference = _compute_difference(values, offset, step, period)
        out[v] = _load_value(values, offset) + t * edge_difference
        if with_gradients:
            for axis in range(3):
                total = np.float64(0)
                weight = np.float64(0)
                for side in range(-1, 2, 2):
                    neighbour = get_edge_index(edge, axis) + side
                    if axis != edge & 3 and neighbour >= 0 and neighbour < layout[axis, SIZE]:
                        across = side * layout[axis, STRIDE]
                        difference = (1 - t) * _compute_difference(values, offset, across, period)
                        difference += t * _compute_difference(values, offset + step, across, period)
                        if difference - difference == 0:
                            total += side * difference
                            weight += 1
                gradients[v, axis] = edge_difference if weight == 0 else total / weight


@kernel
def transform_normals(n: int, gradients: Array, normals: Array, handedness: Array) -> None:
    """Transform normals from index to real space; ``gradients[c, v]`` is that of coordinate c.

    `handedness` receives the sign of the Jacobian. Where it is -1, the normals are reversed,
    consistently with the winding of the triangles.
    """
    for v in range(get_thread_index(), n, get_thread_count()):
        x = np.float64(0)
        y = np.float64(0)
        z = np.float64(0)
        determinant = np.float64(0)
        for axis in range(3):
            p = (axis + 1) % 3
            q = (axis + 2) % 3
            cross = (
                gradients[1, v, p] * gradients[2, v, q] - gradients[2, v, p] * gradients[1, v, q]
            )
            determinant += gradients[0, v, axis] * cross
            part = np.float64(normals[v, axis])
            x += part * cross
            y += part * (
                gradients[2, v, p] * gradients[0, v, q] - gradients[0, v, p] * gradients[2, v, q]
            )
            z += part * (
                gradients[0, v, p] * gradients[1, v, q] - gradients[1, v, p] * gradients[0, v, q]
            )
        x, y, z = _normalise_vector(x, y, z)
        normals[v, 0] = x
        normals[v, 1] = y
        normals[v, 2] = z
        handedness[v] = np.int32(determinant > 0) - np.int32(determinant < 0)
