"""Assigning particles to spatial tiles, and finding their ghost copies.

Tiles are the leaves of a k-d tree. The node over tiles ``low:high`` divides them at
``middle = (low + high) // 2``, by the plane ``cuts[middle - 1]`` along ``axes[middle - 1]``.
The outer tiles are unbounded, so the cuts affect load balance, and never the result.
"""

from typing import Any, NamedTuple

import numpy as np

from lvdask.core.devices import Array, get_array_module
from lvdask.kernels.launch import device_function, kernel
from lvdask.kernels.primitives import get_thread_count, get_thread_index

_CUTOFF_MARGIN = 1 + 1e-6  # an extra ghost is harmless; one lost to rounding changes results


class TileLayout(NamedTuple):
    """The planes between tiles."""

    axes: np.ndarray
    cuts: np.ndarray


def create_balanced_layout(sample: np.ndarray, tile_count: int) -> TileLayout:
    """Return tiles that hold equal shares of a sample of positions."""
    layout = TileLayout(np.zeros(tile_count - 1, np.int64), np.zeros(tile_count - 1))
    pending = [(sample, 0, tile_count)]
    while pending:
        points, low, high = pending.pop()
        if high - low < 2 or len(points) == 0:
            continue
        middle = (low + high) // 2
        ordered = np.sort(points, axis=0)
        margin = len(points) // 10  # so that outliers do not determine the axis
        axis = np.argmax(ordered[-1 - margin] - ordered[margin])
        cut = ordered[len(points) * (middle - low) // (high - low), axis]
        layout.axes[middle - 1], layout.cuts[middle - 1] = axis, cut
        below = points[:, axis] < cut
        pending += [(points[below], low, middle), (points[~below], middle, high)]
    return layout


@kernel
def wrap_axis(
    n: int,
    column: Array,
    axis: int,
    origin: float,
    period: float,
    limits: Array,
    out: Array,
    error_flags: Array,
) -> None:
    """Store wrapped, box-relative coordinates; flag non-finite and out-of-limit ones."""
    for i in range(get_thread_index(), n, get_thread_count()):
        value = np.float64(column[i])
        if not np.isfinite(value):
            error_flags[0] = 1
        elif value < limits[axis, 0] or value > limits[axis, 1]:
            error_flags[1] = 1
        value -= origin
        if period > 0 and (value < 0 or value >= period):
            value -= period * np.floor(value / period)
        out[i, axis] = value


@device_function
def _select_coordinate(axis: int, x: float, y: float, z: float) -> float:
    return x if axis == 0 else (y if axis == 1 else z)


@kernel
def _write_owner_tiles(n: int, position: Array, axes: Array, cuts: Array, out: Array) -> None:
    for i in range(get_thread_index(), n, get_thread_count()):
        low, high = np.int64(0), np.int64(len(cuts) + 1)
        while high - low > 1:
            middle = (low + high) >> 1
            above = position[i, axes[middle - 1]] >= cuts[middle - 1]
            low, high = (middle if above else low), (high if above else middle)
        out[i] = low


@kernel
def _mark_near_boundary(
    n: int, position: Array, axes: Array, cuts: Array, periods: Array, cutoff: float, out: Array
) -> None:
    for i in range(get_thread_index(), n, get_thread_count()):
        near = False
        for axis in range(3):
            value = position[i, axis]
            near = near | ((periods[axis] > 0) & (min(value, periods[axis] - value) <= cutoff))
        low, high = np.int64(0), np.int64(len(cuts) + 1)
        while high - low > 1:
            middle = (low + high) >> 1
            gap = position[i, axes[middle - 1]] - cuts[middle - 1]
            near = near | (np.abs(gap) <= cutoff)
            low, high = (middle if gap >= 0 else low), (high if gap >= 0 else middle)
        out[i] = near


@device_function
def _find_image_shifts(value: float, period: float, cutoff: float) -> tuple[int, int]:
    """Return the range of shifts, in periods, that leave `value` within `cutoff` of the box."""
    low = -1 if period > 0 and period - value <= cutoff else 0
    high = 2 if period > 0 and value <= cutoff else 1
    return low, high


@device_function
def _find_next_tile(
    x: float, y: float, z: float, start: Any, axes: Array, cuts: Array, cutoff: float
) -> tuple[Any, Any]:
    """Return the first tile from `start` on within `cutoff`, and the next value of `start`.

    `start` is 0 or an earlier result, so this traverses the tree without a stack.
    """
    low, high = np.int64(0), np.int64(len(cuts) + 1)
    next_start = high
    while high - low > 1:
        middle = (low + high) >> 1
        gap = _select_coordinate(axes[middle - 1], x, y, z) - cuts[middle - 1]
        if start < middle and gap <= cutoff:
            high = middle
            if gap >= -cutoff:
                next_start = middle
        else:
            low = middle
    return low, next_start


@kernel
def _write_ghosts(
    n: int,
    rows: Array,
    position: Array,
    owner: Array,
    axes: Array,
    cuts: Array,
    periods: Array,
    cutoff: float,
    ends: Array,
    source: Array,
    ghost_positions: Array,
    target: Array,
) -> None:
    """Count the ghosts of each row into `ends`; if `source` is not empty, write them instead."""
    writing = len(source) > 0
    for k in range(get_thread_index(), n, get_thread_count()):
        i = rows[k]
        cursor = ends[k] if writing else np.int64(0)
        x_low, x_high = _find_image_shifts(position[i, 0], periods[0], cutoff)
        y_low, y_high = _find_image_shifts(position[i, 1], periods[1], cutoff)
        z_low, z_high = _find_image_shifts(position[i, 2], periods[2], cutoff)
        for a in range(x_low, x_high):
            for b in range(y_low, y_high):
                for c in range(z_low, z_high):
                    x = position[i, 0] + a * periods[0]
                    y = position[i, 1] + b * periods[1]
                    z = position[i, 2] + c * periods[2]
                    start = np.int64(0)
                    while start <= len(cuts):
                        tile, start = _find_next_tile(x, y, z, start, axes, cuts, cutoff)
                        if tile != owner[i] or a != 0 or b != 0 or c != 0:
                            if writing:
                                source[cursor], target[cursor] = i, tile
                                (
                                    ghost_positions[cursor, 0],
                                    ghost_positions[cursor, 1],
                                    ghost_positions[cursor, 2],
                                ) = x, y, z
                            cursor += 1
        if not writing:
            ends[k + 1] = cursor


def find_owner_tiles(position: Array, layout: TileLayout) -> Array:
    """Return the tile of each position."""
    xp = get_array_module(position)
    out = xp.empty(len(position), np.int32)
    _write_owner_tiles(
        len(position), position, xp.asarray(layout.axes), xp.asarray(layout.cuts), out
    )
    return out


def find_near_boundary(
    position: Array, layout: TileLayout, periods: np.ndarray, cutoff: float
) -> Array:
    """Mark the positions that may be within `cutoff` of another tile or of a periodic face."""
    xp = get_array_module(position)
    near = xp.empty(len(position), bool)
    _mark_near_boundary(
        len(position), position, *map(xp.asarray, (*layout, periods)), cutoff * _CUTOFF_MARGIN, near
    )
    return near


def find_ghosts(
    position: Array, owner: Array, layout: TileLayout, periods: np.ndarray, cutoff: float
) -> tuple[Array, Array, Array]:
    """Return the source row, position and tile of every copy that a tile needs of a particle.

    Those are the particles of other tiles, and the periodic images, within `cutoff` of it.
    """
    xp = get_array_module(position)
    geometry = (*map(xp.asarray, (*layout, periods)), cutoff * _CUTOFF_MARGIN)
    rows = xp.flatnonzero(find_near_boundary(position, layout, periods, cutoff))
    ends = xp.zeros(len(rows) + 1, np.int64)

    def run_kernel(size: int) -> tuple[Array, Array, Array]:
        out = xp.empty(size, np.int64), xp.empty((size, 3)), xp.empty(size, np.int32)
        _write_ghosts(len(rows), rows, position, owner, *geometry, ends, *out)
        return out

    run_kernel(0)
    xp.cumsum(ends, out=ends)
    return run_kernel(int(ends[-1]))
