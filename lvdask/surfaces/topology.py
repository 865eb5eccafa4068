"""Kernels that find the grid edges crossed by a level, and connect them into triangles.

The values are read once, into one bit per voxel. Later stages process words of `POINTS_PER_WORD`
points of a row (the last axis), so empty regions cost a few instructions per word.

A vertex is identified by its edge key, ``i << 42 | j << 22 | k << 2 | axis``. Vertices are ordered
by key and triangles by cell, independently of the chunking.

`layout` has one row per axis, with the columns below.
"""

# Kernels mix NumPy's integers with Python's, as both compilers allow.
# mypy: disable-error-code="arg-type, assignment, call-overload"

from typing import Any

import numpy as np

from lvdask.core.devices import Array
from lvdask.kernels.bits import (
    compare_run,
    count_bits,
    create_low_mask,
    find_lowest_bit,
    get_run_length,
    read_word,
)
from lvdask.kernels.launch import device_function, kernel
from lvdask.kernels.memory import MAX_SELECTION_SIZE, write_selection
from lvdask.kernels.primitives import get_thread_count, get_thread_index

SIZE, STRIDE, FIRST, POINTS, FIRST_CELL, END_CELL = range(6)
"""Length and stride of the array; the points to mesh; the cells that exist, halo included."""

POINTS_PER_WORD = 63
"""Grid points per 64-bit word; the last bit holds the next word's first point."""

MAX_POINTS = 2**20 - 4
PADDING_BITS = 64
"""Padding bits before the first voxel's, for a window that starts one point early."""


@device_function
def get_edge_index(edge: int, axis: int) -> Any:
    """Return i, j or k of an edge's lower point."""
    return (edge >> (42 - 20 * axis)) & 0xFFFFF


@kernel
def classify_voxels(
    n: int, start: int, values: Array, size: int, bounds: Array, above: Array, missing: Array
) -> None:
    """Set the bits of values at or above ``bounds[0]``, and of those that are not finite.

    The other bounds are the lowest finite value and infinity, or equal if no value can be missing.
    ``missing[0]``, a padding word, becomes 1 if any is.
    """
    level = bounds[0]
    lowest = bounds[1]
    infinite = bounds[2]
    for item in range(get_thread_index(), n, get_thread_count()):
        offset = (start + item) * get_run_length()
        bits = np.int64(0)
        invalid = np.int64(0)
        if offset + get_run_length() <= size:
            bits = compare_run(values, offset, level)
            if lowest != infinite:
                invalid = ~compare_run(values, offset, lowest) | compare_run(
                    values, offset, infinite
                )
                invalid &= create_low_mask(get_run_length()) | (
                    np.int64(get_run_length() // 64) << 63
                )
        else:
            for k in range(size - offset):
                value = values[offset + k]
                bits |= np.int64(value >= level) << k
                if lowest != infinite:
                    invalid |= np.int64(not (value >= lowest and value < infinite)) << k
        above[PADDING_BITS // get_run_length() + start + item] = bits
        if invalid != 0:
            missing[PADDING_BITS // get_run_length() + start + item] = invalid
            missing[0] = 1


@device_function
def _find_valid_cells(missing: Array, layout: Array, i: int, j: int, k: int) -> Any:
    """Return a bit for each cell from (i, j, k) on that exists and has no missing corner."""
    if i < layout[0, FIRST_CELL] or i >= layout[0, END_CELL]:
        return np.int64(0)
    if j < layout[1, FIRST_CELL] or j >= layout[1, END_CELL]:
        return np.int64(0)
    invalid = np.int64(0)
    for corner in range(8):
        row = (i + (corner >> 2)) * layout[0, STRIDE] + (j + (corner >> 1 & 1)) * layout[1, STRIDE]
        invalid |= read_word(missing, PADDING_BITS + row + k + (corner & 1))
    return (
        ~invalid
        & create_low_mask(layout[2, END_CELL] - k)
        & ~create_low_mask(layout[2, FIRST_CELL] - k)
    )


@device_function
def _get_case(a: int, b: int, c: int, d: int, k: int) -> Any:
    return np.uint64((a >> k & 3) | (b >> k & 3) << 2 | (c >> k & 3) << 4 | (d >> k & 3) << 6)


@kernel
def count_crossings(
    n: int,
    start: int,
    above: Array,
    missing: Array,
    layout: Array,
    triangle_counts: Array,
    masks: Array,
    vertex_counts: Array,
    face_counts: Array,
) -> None:
    """Count the vertices and triangles of each row, stored at ``row + 1`` for a prefix sum.

    ``masks[row, word]`` gets the crossed edges along each axis, and then the crossed cells. Words
    without crossings are not written.
    """
    j_count = layout[1, POINTS]
    k_count = layout[2, POINTS]
    first_k = layout[2, FIRST]
    edge_count = min(k_count, layout[2, END_CELL] - first_k)
    for item in range(get_thread_index(), n, get_thread_count()):
        row = start + item
        i = row // j_count
        j = row - i * j_count
        cell_count = k_count - 1 if i + 1 < layout[0, POINTS] and j + 1 < j_count else np.int64(0)
        i += layout[0, FIRST]
        j += layout[1, FIRST]
        offset = PADDING_BITS + i * layout[0, STRIDE] + j * layout[1, STRIDE] + first_k
        # Where there is no next row, a row is compared with itself.
        stride_i = layout[0, STRIDE] * np.int64(i < layout[0, END_CELL])
        stride_j = layout[1, STRIDE] * np.int64(j < layout[1, END_CELL])
        vertices = np.int64(0)
        faces = np.int64(0)
        for word in range((k_count + POINTS_PER_WORD - 1) // POINTS_PER_WORD):
            k = word * POINTS_PER_WORD
            a = read_word(above, offset + k)
            b = read_word(above, offset + k + stride_j)
            c = read_word(above, offset + k + stride_i)
            d = read_word(above, offset + k + stride_i + stride_j)
            across = (a ^ b) | (a ^ c) | (a ^ d)
            along = a ^ (a >> 1)
            if (across | along) == 0:
                continue
            on_i = (a ^ c) & create_low_mask(k_count - k)
            on_j = (a ^ b) & create_low_mask(k_count - k)
            on_k = along & create_low_mask(edge_count - k)
            cells = (across | across >> 1 | along) & create_low_mask(cell_count - k)
            if missing[0] != 0:
                # An edge keeps its vertex only if one of the four adjacent cells is valid.
                valid = _find_valid_cells(missing, layout, i, j, first_k + k)
                back_i = _find_valid_cells(missing, layout, i - 1, j, first_k + k)
                back_j = _find_valid_cells(missing, layout, i, j - 1, first_k + k)
                back_k = _find_valid_cells(missing, layout, i, j, first_k + k - 1)
                on_i &= (
                    valid
                    | back_j
                    | back_k
                    | _find_valid_cells(missing, layout, i, j - 1, first_k + k - 1)
                )
                on_j &= (
                    valid
                    | back_i
                    | back_k
                    | _find_valid_cells(missing, layout, i - 1, j, first_k + k - 1)
                )
                on_k &= (
                    valid
                    | back_i
                    | back_j
                    | _find_valid_cells(missing, layout, i - 1, j - 1, first_k + k)
                )
                cells &= valid
            if (on_i | on_j | on_k | cells) == 0:
                continue
            masks[row, word, 0] = on_i
            masks[row, word, 1] = on_j
            masks[row, word, 2] = on_k
            masks[row, word, 3] = cells
            vertices += count_bits(on_i) + count_bits(on_j) + count_bits(on_k)
            while cells != 0:
                faces += triangle_counts[_get_case(a, b, c, d, find_lowest_bit(cells))]
                cells &= cells - 1
        vertex_counts[row + 1] = vertices
        face_counts[row + 1] = faces


@kernel
def list_edges(
    n: int, start: int, layout: Array, masks: Array, vertex_starts: Array, edges: Array
) -> None:
    """Write the key of each vertex of `n` rows; `edges` begins with the first of these."""
    j_count = layout[1, POINTS]
    for item in range(get_thread_index(), n, get_thread_count()):
        row = start + item
        vertex = vertex_starts[row] - vertex_starts[start]
        if vertex_starts[row + 1] == vertex_starts[row]:
            continue
        i = row // j_count
        key = (i + layout[0, FIRST]) << 42 | (row - i * j_count + layout[1, FIRST]) << 22
        for word in range((layout[2, POINTS] + POINTS_PER_WORD - 1) // POINTS_PER_WORD):
            on_i = masks[row, word, 0]
            on_j = masks[row, word, 1]
            on_k = masks[row, word, 2]
            while (on_i | on_j | on_k) != 0:
                k = find_lowest_bit(on_i | on_j | on_k)
                is_i = on_i >> k & 1
                is_j = on_j >> k & 1 & ~is_i
                is_k = 1 - is_i - is_j
                on_i ^= is_i << k
                on_j ^= is_j << k
                on_k ^= is_k << k
                point = layout[2, FIRST] + word * POINTS_PER_WORD + k
                edges[np.uint64(vertex)] = key | point << 2 | is_j + 2 * is_k
                vertex += 1


@device_function
def _load_edge_masks(masks: Array, row: int, word: int) -> Any:
    r = np.uint64(row)
    w = np.uint64(word)
    return masks[r, w, 0], masks[r, w, 1], masks[r, w, 2]


@device_function
def _count_edges(on_i: int, on_j: int, on_k: int, bits: int) -> Any:
    return count_bits(on_i & bits) + count_bits(on_j & bits) + count_bits(on_k & bits)


@kernel
def write_triangles(
    n: int,
    start: int,
    above: Array,
    layout: Array,
    triangle_counts: Array,
    selectors: Array,
    masks: Array,
    vertex_starts: Array,
    face_starts: Array,
    faces: Array,
) -> None:
    """Write the triangles of `n` rows into flat `faces`; see `lvdask.surfaces.cases`."""
    j_count = layout[1, POINTS]
    stride_i = layout[0, STRIDE]
    stride_j = layout[1, STRIDE]
    end = 3 * face_starts[start + n]
    for item in range(get_thread_index(), n, get_thread_count()):
        row = start + item
        corner = 3 * face_starts[row]
        row_end = 3 * face_starts[row + 1]
        if corner == row_end:
            continue
        i = row // j_count
        j = row - i * j_count
        offset = (
            PADDING_BITS
            + (i + layout[0, FIRST]) * stride_i
            + (j + layout[1, FIRST]) * stride_j
            + layout[2, FIRST]
        )
        base_a = vertex_starts[row]
        base_b = vertex_starts[row + 1]
        base_c = vertex_starts[row + j_count]
        base_d = vertex_starts[row + j_count + 1]
        word = np.int64(0)
        while corner < row_end:
            ai, aj, ak = _load_edge_masks(masks, row, word)
            bi, bj, bk = _load_edge_masks(masks, row + 1, word)
            ci, cj, ck = _load_edge_masks(masks, row + j_count, word)
            di, dj, dk = _load_edge_masks(masks, row + j_count + 1, word)
            cells = masks[row, word, 3]
            if cells != 0:
                a = read_word(above, offset + word * POINTS_PER_WORD)
                b = read_word(above, offset + word * POINTS_PER_WORD + stride_j)
                c = read_word(above, offset + word * POINTS_PER_WORD + stride_i)
                d = read_word(above, offset + word * POINTS_PER_WORD + stride_i + stride_j)
                next_edges = ci >> 1
                if cells >> (POINTS_PER_WORD - 1) != 0:
                    next_edges |= (masks[row + j_count, word + 1, 0] & 1) << (POINTS_PER_WORD - 1)
                while cells != 0:
                    k = find_lowest_bit(cells)
                    prefix_mask = cells ^ (cells - 1)
                    cells &= cells - 1
                    r0 = base_a + _count_edges(ai, aj, ak, prefix_mask)
                    r1 = base_b + _count_edges(bi, bj, bk, prefix_mask)
                    r2 = base_c + _count_edges(ci, cj, ck, prefix_mask)
                    r3 = base_d + _count_edges(di, dj, dk, prefix_mask)
                    r4 = r2 + (next_edges >> k & 1)
                    r5 = r1 - (bj >> k & 1)
                    code = _get_case(a, b, c, d, k)
                    count = 3 * np.int64(triangle_counts[code])
                    selector = 2 * MAX_SELECTION_SIZE * np.int64(code)
                    write_selection(
                        faces, corner, count, end, selectors, selector, r0, r1, r2, r3, r4, r5
                    )
                    corner += count
            base_a += _count_edges(ai, aj, ak, -1)
            base_b += _count_edges(bi, bj, bk, -1)
            base_c += _count_edges(ci, cj, ck, -1)
            base_d += _count_edges(di, dj, dk, -1)
            word += 1
