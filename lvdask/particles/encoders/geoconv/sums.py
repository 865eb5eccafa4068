"""GeoConv, fused: each patch reduces to a few weighted sums, and no neighbour list is stored.

A neighbour at distance d, in radii, has the weight w = (1 - d)². Its share of each direction
(+x, -x, +y, -y, +z, -z) is the squared cosine, on that direction's own side only. A particle at
the centre has weight 1 and no direction. Every sum is divided by the summed weight.

==========  ===================================================================
column      holds
==========  ===================================================================
0           the log of the summed weight, or 0 if that is less than 1
1:7         the directional sums of 1
7:25        those of the offsets in x, in y and in z
25 + 8 k    for attribute k: its mean, its standard deviation, and the six
            directional sums of its difference from the mean
==========  ===================================================================
"""

from typing import Any

import numpy as np

from lvdask.core.buffers import BufferPool
from lvdask.core.devices import Array, get_array_module
from lvdask.kernels.launch import device_function, kernel
from lvdask.kernels.primitives import get_thread_count, get_thread_index
from lvdask.kernels.simd import (
    broadcast_scalar,
    compute_sqrt,
    create_tail_mask,
    get_lane_count,
    load_vector,
    reduce_sum,
    to_float32,
)
from lvdask.neighbors.cell_list import CandidateRanges

GEOMETRY_COLUMN_COUNT = 25
COLUMNS_PER_ATTRIBUTE = 8
STD_FLOOR = 0.01
"""Added in quadrature to a standard deviation, whose rounding error would be large near 0."""


@device_function
def _load_offsets(xyz: Array, j: int, x: float, y: float, z: float) -> tuple[Any, Any, Any]:
    # Subtracting in float64 makes the offsets the same wherever the tile or the origin lies.
    return (
        to_float32(load_vector(xyz[0], j) - x),
        to_float32(load_vector(xyz[1], j) - y),
        to_float32(load_vector(xyz[2], j) - z),
    )


@device_function
def _compute_weights(dx: Any, dy: Any, dz: Any, mask: Any) -> tuple[Any, ...]:
    """Return the weight, and its share for each of the six directions."""
    zero = np.float32(0)
    square = dx * dx + dy * dy + dz * dz
    w = max(np.float32(1) - compute_sqrt(square), zero)
    w = w * w * mask
    v = w / (square + np.float32(1e-20))
    vx, vy, vz = v * dx, v * dy, v * dz
    return (
        w,
        vx * max(dx, zero),
        vx * min(dx, zero),
        vy * max(dy, zero),
        vy * min(dy, zero),
        vz * max(dz, zero),
        vz * min(dz, zero),
    )


@device_function
def _create_accumulators() -> tuple[Any, ...]:
    zero = broadcast_scalar(np.float32(0))
    return zero, zero, zero, zero, zero, zero


@device_function
def _store_sums(
    row: Array, column: int, scale: float, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any
) -> None:
    row[column], row[column + 1], row[column + 2] = (
        reduce_sum(a) * scale,
        reduce_sum(b) * scale,
        reduce_sum(c) * scale,
    )
    row[column + 3], row[column + 4], row[column + 5] = (
        reduce_sum(d) * scale,
        reduce_sum(e) * scale,
        reduce_sum(f) * scale,
    )


@device_function
def _subtract_mean(row: Array, column: int, pivot: Any, mean: Any, square: Any) -> None:
    """Store an attribute's mean and deviation, and subtract the mean from its directional sums."""
    row[column] = pivot + mean
    row[column + 1] = np.sqrt(max(square - mean * mean, np.float32(0)) + np.float32(STD_FLOOR**2))
    for direction in range(6):
        row[column + 2 + direction] -= mean * row[1 + direction]


# The accumulators are separate names because that keeps them in registers on both devices.


@kernel
def _sum_geometry(
    n: int,
    centres: Array,
    range_counts: Array,
    ranges: Array,
    xyz: Array,
    out: Array,
    scales: Array,
) -> None:
    """Write the geometry columns of `out`, and the reciprocal summed weight to `scales`."""
    for i in range(get_thread_index(), n, get_thread_count()):
        x, y, z = centres[i, 0], centres[i, 1], centres[i, 2]
        weight = broadcast_scalar(np.float32(0))
        s0, s1, s2, s3, s4, s5 = _create_accumulators()
        a0, a1, a2, a3, a4, a5 = _create_accumulators()
        b0, b1, b2, b3, b4, b5 = _create_accumulators()
        c0, c1, c2, c3, c4, c5 = _create_accumulators()
        for range_index in range(range_counts[i]):
            stop = ranges[i, range_index, 1]
            for j in range(ranges[i, range_index, 0], stop, get_lane_count()):
                a, b, c = _load_offsets(xyz, j, x, y, z)
                w, w0, w1, w2, w3, w4, w5 = _compute_weights(a, b, c, create_tail_mask(j, stop))
                weight += w
                s0, s1, s2, s3, s4, s5 = s0 + w0, s1 + w1, s2 + w2, s3 + w3, s4 + w4, s5 + w5
                a0, a1, a2 = a0 + a * w0, a1 + a * w1, a2 + a * w2
                a3, a4, a5 = a3 + a * w3, a4 + a * w4, a5 + a * w5
                b0, b1, b2 = b0 + b * w0, b1 + b * w1, b2 + b * w2
                b3, b4, b5 = b3 + b * w3, b4 + b * w4, b5 + b * w5
                c0, c1, c2 = c0 + c * w0, c1 + c * w1, c2 + c * w2
                c3, c4, c5 = c3 + c * w3, c4 + c * w4, c5 + c * w5
        summed = reduce_sum(weight)
        scale = np.float32(1) / summed  # infinite for an empty patch, whose sums become NaN
        scales[i] = scale
        out[i, 0] = np.log(max(summed, np.float32(1)))
        _store_sums(out[i], 1, scale, s0, s1, s2, s3, s4, s5)
        _store_sums(out[i], 7, scale, a0, a1, a2, a3, a4, a5)
        _store_sums(out[i], 13, scale, b0, b1, b2, b3, b4, b5)
        _store_sums(out[i], 19, scale, c0, c1, c2, c3, c4, c5)


@kernel
def _sum_attributes(
    n: int,
    centres: Array,
    range_counts: Array,
    ranges: Array,
    xyz: Array,
    out: Array,
    scales: Array,
    values: Array,
    centre_indices: Array,
    ka: int,
    kb: int,
) -> None:
    """Sum two attributes, which may be the same one, in one pass."""
    for i in range(get_thread_index(), n, get_thread_count()):
        x, y, z = centres[i, 0], centres[i, 1], centres[i, 2]
        # Values are taken relative to the centre's, so that their variance suffers no cancellation.
        pivot_a, pivot_b = values[ka, centre_indices[i]], values[kb, centre_indices[i]]
        zero = broadcast_scalar(np.float32(0))
        sum_a, square_a, sum_b, square_b = zero, zero, zero, zero
        a0, a1, a2, a3, a4, a5 = _create_accumulators()
        b0, b1, b2, b3, b4, b5 = _create_accumulators()
        for range_index in range(range_counts[i]):
            stop = ranges[i, range_index, 1]
            for j in range(ranges[i, range_index, 0], stop, get_lane_count()):
                dx, dy, dz = _load_offsets(xyz, j, x, y, z)
                w, w0, w1, w2, w3, w4, w5 = _compute_weights(dx, dy, dz, create_tail_mask(j, stop))
                a, b = load_vector(values[ka], j) - pivot_a, load_vector(values[kb], j) - pivot_b
                sum_a, square_a = sum_a + w * a, square_a + w * a * a
                sum_b, square_b = sum_b + w * b, square_b + w * b * b
                a0, a1, a2 = a0 + a * w0, a1 + a * w1, a2 + a * w2
                a3, a4, a5 = a3 + a * w3, a4 + a * w4, a5 + a * w5
                b0, b1, b2 = b0 + b * w0, b1 + b * w1, b2 + b * w2
                b3, b4, b5 = b3 + b * w3, b4 + b * w4, b5 + b * w5
        scale = scales[i]
        column = GEOMETRY_COLUMN_COUNT + COLUMNS_PER_ATTRIBUTE * ka
        _store_sums(out[i], column + 2, scale, a0, a1, a2, a3, a4, a5)
        _subtract_mean(
            out[i], column, pivot_a, reduce_sum(sum_a) * scale, reduce_sum(square_a) * scale
        )
        if kb != ka:
            column = GEOMETRY_COLUMN_COUNT + COLUMNS_PER_ATTRIBUTE * kb
            _store_sums(out[i], column + 2, scale, b0, b1, b2, b3, b4, b5)
            _subtract_mean(
                out[i], column, pivot_b, reduce_sum(sum_b) * scale, reduce_sum(square_b) * scale
            )


def compute_patch_sums(
    candidates: CandidateRanges,
    xyz: Array,
    values: Array,
    centre_indices: Array | None = None,
    pool: BufferPool | None = None,
) -> Array:
    """Return one row of sums for each centre.

    `xyz` and `values` are columns padded with zeros. If the centres are among those particles,
    `centre_indices` gives their indices.
    """
    xp, n = get_array_module(xyz), len(candidates.centres)
    centre_indices = (
        xp.full(n, xyz.shape[1] - 1, np.int64) if centre_indices is None else centre_indices
    )
    out = (pool or xp).empty(
        (n, GEOMETRY_COLUMN_COUNT + COLUMNS_PER_ATTRIBUTE * len(values)), np.float32
    )
    arguments = (
        candidates.centres,
        candidates.range_counts,
        candidates.ranges,
        xyz,
        out,
        xp.empty(n, np.float32),
    )
    _sum_geometry(n, *arguments)
    for k in range(0, len(values), 2):
        _sum_attributes(n, *arguments, values, centre_indices, k, min(k + 1, len(values) - 1))
    return out
