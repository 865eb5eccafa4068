"""Weighted moments of particle groups, computed per chunk and then merged."""

import functools
from typing import NamedTuple

import numpy as np

from lvdask.core.devices import Array, get_array_module, to_numpy
from lvdask.core.errors import InputError
from lvdask.kernels.launch import device_function, kernel
from lvdask.kernels.primitives import get_thread_count, get_thread_index
from lvdask.neighbors.chunked_particles import ParticleChunk

SLABS = 16
"""The slabs of a periodic axis. A group has one record for each slab that it occupies."""
_CELL_COUNT = SLABS**3
_MAX_GROUP = 2**50
_MAX_RECORD_SIZE = 1024  # one GPU thread sums a record, so a large group is cut into several


class Moments(NamedTuple):
    """Partial moments: each record covers a subset of the particles of one group."""

    key: np.ndarray
    size: np.ndarray
    sums: np.ndarray
    """Shaped (records, columns, 5), with x, y and z as the first columns. For each: the weight,
    the mean, the weighted sum of squared differences from that, the minimum and the maximum."""


@device_function
def _store_moments(
    out: Array, weight: float, mean: float, squared_deviation: float, low: float, high: float
) -> None:
    out[0], out[1], out[2], out[3], out[4] = weight, mean, squared_deviation, low, high


@kernel
def _accumulate_moments(
    n: int,
    order: Array,
    starts: Array,
    weights: Array,
    values: Array,
    column: int,
    infinity: float,
    out: Array,
) -> None:
    for record in range(get_thread_index(), n, get_thread_count()):
        weight, mean, squared_deviation = np.float64(0), np.float64(0), np.float64(0)
        low, high = infinity, -infinity
        for k in range(starts[record], starts[record + 1]):
            value, w = values[order[k]], weights[order[k]]
            if np.isfinite(value):
                low, high = min(low, value), max(high, value)
                if w > 0:
                    weight += w
                    delta = value - mean
                    mean += delta * (w / weight)
                    squared_deviation += w * delta * (value - mean)
        _store_moments(out[record, column], weight, mean, squared_deviation, low, high)


@kernel
def _combine_moments(
    n: int, order: Array, starts: Array, shifts: Array, infinity: float, sums: Array, out: Array
) -> None:
    for record in range(get_thread_index(), n, get_thread_count()):
        for column in range(sums.shape[1]):
            weight, mean, squared_deviation = np.float64(0), np.float64(0), np.float64(0)
            low, high = infinity, -infinity
            for k in range(starts[record], starts[record + 1]):
                part = sums[order[k], column]
                shift = shifts[column, k] if column < len(shifts) else np.float64(0)
                low, high = min(low, part[3] + shift), max(high, part[4] + shift)
                if part[0] > 0:
                    delta = part[1] + shift - mean
                    fraction = part[0] / (weight + part[0])
                    mean += delta * fraction
                    squared_deviation += part[2] + delta * delta * weight * fraction
                    weight += part[0]
            _store_moments(out[record, column], weight, mean, squared_deviation, low, high)


def compute_chunk_moments(block: ParticleChunk, weighted: bool) -> Moments:
    """Reduce a block whose columns are the groups, then the weights if any, then attributes."""
    xp = get_array_module(block.axes[0])
    block = block.subset(xp.flatnonzero(block.columns[0] >= 0))
    position, is_finite = block.positions()
    if is_finite is not None:
        block, position = block.subset(xp.flatnonzero(is_finite)), position[is_finite]
    groups, *columns = block.columns
    weights = columns.pop(0).astype(np.float64) if weighted else xp.ones(len(block))
    if (weights < 0).any() or xp.isinf(weights).any():
        raise InputError("weights must be finite, and not negative")
    if (groups >= _MAX_GROUP).any():
        raise InputError(f"groups must be less than {_MAX_GROUP:,}")

    keys = groups.astype(np.int64)
    for axis, period in enumerate(block.box.periods):
        keys *= SLABS
        if period:
            keys += (position[:, axis] / period * SLABS).astype(np.int64).clip(0, SLABS - 1)
    order = keys.argsort()
    keys = keys[order]
    starts = _find_run_starts(keys, _MAX_RECORD_SIZE)
    out = xp.empty((len(starts) - 1, 3 + len(columns), 5))
    for k, values in enumerate([*position.T, *columns]):
        _accumulate_moments(
            len(out), order, starts, weights, values.astype(np.float64), k, np.inf, out
        )
    return Moments(to_numpy(keys[starts[:-1]]), to_numpy(xp.diff(starts)), to_numpy(out))


def merge_moments(parts: list[Moments]) -> Moments:
    """Combine the records that have the same key."""
    records, order = _concatenate_records(parts)
    keys = records.key[order]
    return _combine_records(records, order, keys, _find_run_starts(keys), np.empty((0, 0)))


def merge_unwrapped_groups(parts: list[Moments], periods: np.ndarray) -> tuple[Moments, np.ndarray]:
    """Merge each group's records, unwrapped across periodic boundaries.

    Also returns, for each group and axis, whether it occupies every slab and cannot be unwrapped.
    """
    records, order = _concatenate_records(parts)
    keys = records.key[order]
    groups = keys // _CELL_COUNT
    starts = _find_run_starts(groups)
    shifts, spans_box = np.zeros((3, len(keys))), np.zeros((len(starts) - 1, 3), bool)
    for axis in np.flatnonzero(periods) if len(keys) else ():
        slab = keys // SLABS ** (2 - axis) & SLABS - 1
        occupied = np.bitwise_or.reduceat(1 << slab, starts[:-1])
        shifts[axis] = periods[axis] * (
            slab < np.repeat(_compute_first_slab_table()[occupied], np.diff(starts))
        )
        spans_box[:, axis] = occupied == 2**SLABS - 1
    return _combine_records(records, order, groups, starts, shifts), spans_box


@functools.cache
def _compute_first_slab_table() -> np.ndarray:
    """Return the slab after the longest run of empty ones, for each set of slabs given as bits."""
    occupied = (
        np.arange(2**SLABS, dtype=np.uint16) >> np.arange(SLABS, dtype=np.uint8)[:, None]
    ) & 1
    empty_before, run = np.zeros_like(occupied), np.zeros_like(occupied[0])
    for k in range(2 * SLABS):
        empty_before[k % SLABS] = run * occupied[k % SLABS]
        run = (run + 1) * (1 - occupied[k % SLABS])
    return empty_before.argmax(axis=0)


def _concatenate_records(parts: list[Moments]) -> tuple[Moments, np.ndarray]:
    records = Moments(*map(np.concatenate, zip(*parts, strict=True)))
    return records, records.key.argsort(kind="stable")


def _combine_records(
    records: Moments, order: np.ndarray, keys: np.ndarray, starts: np.ndarray, shifts: np.ndarray
) -> Moments:
    out = np.empty((len(starts) - 1, *records.sums.shape[1:]))
    _combine_moments(len(out), order, starts, shifts, np.inf, records.sums, out)
    sizes = np.diff(np.r_[0, records.size[order].cumsum()][starts])
    return Moments(keys[starts[:-1]], sizes, out)


def _find_run_starts(keys: Array, max_length: int | None = None) -> Array:
    """Return where each run of equal keys begins, and where the last one ends.

    With `max_length`, a run also begins at each multiple of it.
    """
    xp = get_array_module(keys)
    is_start = xp.ones(len(keys) + 1, bool)
    is_start[1:-1] = keys[1:] != keys[:-1]
    if max_length is not None:
        is_start[::max_length] = True
    return xp.flatnonzero(is_start)
