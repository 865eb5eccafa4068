"""A coarse occupancy grid that rejects most particles outside a set of cubes."""

import itertools
from typing import NamedTuple, Self

import numpy as np

from lvdask.core.devices import Array, get_array_module
from lvdask.kernels.launch import kernel
from lvdask.kernels.primitives import get_thread_count, get_thread_index


@kernel
def _look_up_cells(
    n: int, position: Array, cells_per_unit: Array, marked: Array, out: Array
) -> None:
    last = len(marked) - 1
    for i in range(get_thread_index(), n, get_thread_count()):
        x = np.int64(np.floor(position[i, 0] * cells_per_unit[0])) & last
        y = np.int64(np.floor(position[i, 1] * cells_per_unit[1])) & last
        z = np.int64(np.floor(position[i, 2] * cells_per_unit[2])) & last
        out[i] = marked[x, y, z]


class OccupancyGrid(NamedTuple):
    """The cells that some cubes cover, in a grid that repeats in space and with the box."""

    cells_per_unit: np.ndarray
    marked: np.ndarray

    @classmethod
    def from_cubes(cls, centres: np.ndarray, half_widths: np.ndarray, periods: np.ndarray) -> Self:
        """Mark cubes of the given `half_widths`; centres are relative to the box."""
        side = 256 if len(centres) > 2000 else 64
        size = float(np.median(half_widths))
        cells = np.ceil(periods / (size * side)) * side
        cells_per_unit = np.where(periods > 0, cells / np.where(periods > 0, periods, 1), 1 / size)
        half_width = np.reshape(half_widths, (-1, 1)) * (1 + 1e-6)
        low, high = (
            np.floor((centres + r) * cells_per_unit).astype(int) for r in (-half_width, half_width)
        )
        low, high = low % side, low % side + np.minimum(high - low + 1, side)
        marked = np.zeros((side,) * 3, bool)
        for start, stop in zip(low.tolist(), high.tolist(), strict=True):
            axis_slices = [
                [slice(a, b), *[slice(b - side)] * (b > side)]
                for a, b in zip(start, stop, strict=True)
            ]
            for corner in itertools.product(*axis_slices):
                marked[corner] = True
        return cls(cells_per_unit, marked)

    def __call__(self, position: Array) -> Array:
        """Return a mask of the positions that may lie in a cube."""
        xp = get_array_module(position)
        near = xp.empty(len(position), bool)
        _look_up_cells(len(position), position, *map(xp.asarray, self), near)
        return near
