"""A cell list that finds the particles within distance 1 of a point, for any distribution.

Space is divided into columns along x, one unit wide in y and z, and each column into short bins.
With particles sorted by bin, the candidate neighbours of a point are a few index ranges. Column
and bin indices wrap around tables sized by the particle count, so empty space costs no memory:
distant particles that share a bin are candidates that the distance test rejects.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lvdask.core.buffers import BufferPool
from lvdask.core.devices import Array, get_array_module, is_on_gpu
from lvdask.core.errors import InputError
from lvdask.kernels.launch import device_function, kernel
from lvdask.kernels.primitives import (
    argsort_by_key,
    compute_key_starts,
    get_thread_count,
    get_thread_index,
)
from lvdask.kernels.simd import PADDING

MAX_NEIGHBOURS = 100_000
"""The maximum mean number of particles in a neighbourhood."""

_BINS_PER_UNIT = 8
_MIN_BINS = 32  # more than a search covers, so that no bin is visited twice
_MAX_RANGES = 18  # nine columns, each of which may wrap
_MAX_COORDINATE = 1e14  # float64 resolves a hundredth of the radius up to here


class CellList(NamedTuple):
    """Particles sorted by bin."""

    order: Array
    """The input row of each sorted particle."""
    xyz: Array
    """Sorted positions, shaped (3, particles + padding)."""
    ny: int
    nz: int
    first_bin: Array
    """The bins of column c are ``first_bin[c]:first_bin[c + 1]``, a power of two or none."""
    starts: Array
    """The particles of bin b are ``starts[b]:starts[b + 1]``."""


class CandidateRanges(NamedTuple):
    """The candidate neighbours of a batch of centres, as index ranges of a `CellList`."""

    centres: Array
    """Positions, shaped (centres, 3)."""
    range_counts: Array
    """The number of ranges of each centre."""
    ranges: Array
    """Start and stop of each range, shaped (centres, maximum range count, 2)."""
    candidate_counts: Array
    """The summed length of each centre's ranges."""


@device_function
def _floor_to_int(value: float) -> Any:
    return np.int64(np.floor(value))


@kernel
def _compute_column_keys(
    n: int, position: Array, unit: float, ny: int, nz: int, out: Array
) -> None:
    for i in range(get_thread_index(), n, get_thread_count()):
        y, z = _floor_to_int(position[i, 1] / unit), _floor_to_int(position[i, 2] / unit)
        out[i] = (z & (nz - 1)) * ny + (y & (ny - 1))


@kernel
def _compute_bin_keys(n: int, position: Array, unit: float, first_bin: Array, keys: Array) -> None:
    for i in range(get_thread_index(), n, get_thread_count()):
        low, high = first_bin[keys[i]], first_bin[keys[i] + 1]
        keys[i] = low + (_floor_to_int(position[i, 0] / unit * _BINS_PER_UNIT) & (high - low - 1))


@kernel
def _gather_transposed(n: int, order: Array, rows: Array, unit: float, out: Array) -> None:
    for i in range(get_thread_index(), n, get_thread_count()):
        for k in range(rows.shape[1]):
            out[k, i] = rows[order[i], k] / unit


@kernel
def _write_candidate_ranges(
    n: int,
    centres: Array,
    ny: int,
    nz: int,
    first_bin: Array,
    starts: Array,
    count: Array,
    ranges: Array,
    candidates: Array,
) -> None:
    for i in range(get_thread_index(), n, get_thread_count()):
        x, y, z = centres[i, 0], centres[i, 1], centres[i, 2]
        cy, cz = _floor_to_int(y), _floor_to_int(z)
        range_count, size = np.int32(0), np.int32(0)
        for kz in range(cz - 1, cz + 2):
            gap_z = max(max(kz - z, z - (kz + 1)), np.float64(0))
            for ky in range(cy - 1, cy + 2):
                gap_y = max(max(ky - y, y - (ky + 1)), np.float64(0))
                # The chord of the ball in this column, slightly enlarged to allow for rounding.
                chord = np.float32(1.00001) - np.float32(gap_y * gap_y + gap_z * gap_z)
                column = (kz & (nz - 1)) * ny + (ky & (ny - 1))
                base = first_bin[column]
                bins = first_bin[column + 1] - base
                if chord > 0 and bins > 0:
                    half = np.sqrt(chord)
                    low = _floor_to_int((x - half) * _BINS_PER_UNIT) & (bins - 1)
                    high = _floor_to_int((x + half) * _BINS_PER_UNIT) & (bins - 1)
                    start, stop = starts[base + low], starts[base + high + 1]
                    if high < low:
                        ranges[i, range_count, 0], ranges[i, range_count, 1] = (
                            start,
                            starts[base + bins],
                        )
                        size += starts[base + bins] - start
                        range_count += 1
                        start = starts[base]
                    ranges[i, range_count, 0], ranges[i, range_count, 1] = start, stop
                    size += stop - start
                    range_count += np.int32(stop > start)
        count[i], candidates[i] = range_count, size


def sort_columns(rows: Array, order: Array, unit: float = 1.0) -> Array:
    """Return ``(rows[order] / unit).T``, padded with zeros for vector loads."""
    out = get_array_module(rows).empty((rows.shape[1], len(order) + PADDING), rows.dtype)
    out[:, len(order) :] = 0
    _gather_transposed(len(order), order, rows, unit, out)
    return out


def build_cell_list(position: Array, unit: float) -> CellList:
    """Sort float64 positions, shaped (particles, 3), into cells; lengths are divided by `unit`."""
    xp, n = get_array_module(position), len(position)
    extent = np.ones(3)
    if n:
        if max(-float(position.min()), float(position.max())) > _MAX_COORDINATE * unit:
            raise InputError(
                f"positions lie more than {_MAX_COORDINATE:g} times the distance {unit:g} from the "
                "origin: remove fill values, or use a larger distance"
            )
        sample = position[:: max(n // 1024, 1)]  # only speed depends on the extent
        extent = np.array((sample.max(axis=0) - sample.min(axis=0)).tolist()) / unit
    ny, nz = (_round_up_to_power_of_two(max(length + 1, 4)) for length in extent[1:])
    while ny * nz > max(n // 8, 16):
        ny, nz = (ny // 2, nz) if ny > nz else (ny, nz // 2)
    keys = xp.empty(n, np.int32)
    _compute_column_keys(n, position, unit, ny, nz, keys)
    column_sizes = xp.diff(compute_key_starts(keys, ny * nz))
    max_bins = max(
        _round_up_to_power_of_two(min((extent[0] + 1) * _BINS_PER_UNIT, 2**28)), _MIN_BINS
    )
    bins = xp.left_shift(
        1, xp.ceil(xp.log2(column_sizes.clip(_MIN_BINS, max_bins))).astype(np.int32)
    )
    first_bin = xp.zeros(ny * nz + 1, np.int32)
    xp.cumsum(bins * (column_sizes > 0), dtype=np.int32, out=first_bin[1:])
    _compute_bin_keys(n, position, unit, first_bin, keys)
    order, starts = argsort_by_key(keys, int(first_bin[-1]))
    return CellList(order, sort_columns(position, order, unit), ny, nz, first_bin, starts)


def find_candidate_ranges(
    cell_list: CellList, centres: Array, pool: BufferPool | None = None
) -> CandidateRanges:
    """Return the candidate neighbours of `centres`, which are in the cell list's unit."""
    xp, n = pool or get_array_module(centres), len(centres)
    out = xp.empty(n, np.int32), xp.empty((n, _MAX_RANGES, 2), np.int32), xp.empty(n, np.int32)
    _write_candidate_ranges(
        n, centres, cell_list.ny, cell_list.nz, cell_list.first_bin, cell_list.starts, *out
    )
    candidates = CandidateRanges(centres, *out)
    # Candidates are an upper bound. Under 1,024 centres, such as a sample, cost little anyway.
    candidate_count, limit = int(candidates.candidate_counts.sum()), MAX_NEIGHBOURS * max(n, 1024)
    if candidate_count > limit and (
        candidate_count > 4 * limit or _estimate_neighbour_count(cell_list, candidates) > limit
    ):
        raise InputError(
            f"neighbourhoods hold more than {MAX_NEIGHBOURS:,} particles each: the distance is "
            "too large for this data, or its positions are in another unit"
        )
    return candidates


def _estimate_neighbour_count(cell_list: CellList, candidates: CandidateRanges) -> float:
    """Return the summed neighbours of all centres, from exact counts for 16 of them."""
    centre_count = len(candidates.centres)
    indices, total = range(0, centre_count, -(-centre_count // 16)), 0
    for index in indices:
        for start, stop in candidates.ranges[index, : int(candidates.range_counts[index])].tolist():
            offsets = cell_list.xyz[:, start:stop] - candidates.centres[index, :, None]
            total += int(((offsets * offsets).sum(axis=0) <= 1).sum())
    return total * centre_count / len(indices)


def split_into_batches(centres: Array) -> Iterator[slice]:
    """Split centres into batches that fit in the CPU's cache, or that fill a GPU."""
    size = 2**21 if is_on_gpu(centres) else 2048
    return (slice(start, start + size) for start in range(0, len(centres), size))


def _round_up_to_power_of_two(value: float) -> int:
    return 1 << (int(np.ceil(value)) - 1).bit_length()
