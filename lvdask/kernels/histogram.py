"""Primitives for kernels that reduce a long array to a small histogram.

Such a kernel is launched over `get_launch_size` items, and each thread strides through the array.
On a GPU, atomic additions to a few entries would serialise, so each block counts the band around
the diagonal of a square table in shared memory, and adds it to the table at the end::

    band = open_band(table)
    for i in range(get_thread_index(), size, get_thread_count()):
        add_pair(band, table, side, a[i], b[i])
    close_band(band, table, side)
"""

from typing import Any

import numpy as np

from lvdask.core.devices import Array, is_on_gpu
from lvdask.kernels.launch import device_primitive

jit: Any = None  # the launcher binds this name to cupyx.jit

# 256 rows of 32 counters take 32 KB, so several blocks fit on each multiprocessor.
_BAND_ROWS = 256
_BAND_WIDTH = 32
_COUNTER_COUNT = _BAND_ROWS * _BAND_WIDTH
_GPU_THREADS = 2**19  # several waves of blocks, so that a partial last wave costs little


def get_launch_size(like: Array) -> int:
    """Return the item count with which to launch a histogram kernel on the device of `like`."""
    return _GPU_THREADS if is_on_gpu(like) else 1


def _get_warp_size_on_gpu() -> int:
    return 32


def _open_band_on_gpu(table: Array) -> Any:
    band = jit.shared_memory(np.uint32, _COUNTER_COUNT)
    for k in range(np.int32(jit.threadIdx.x), _COUNTER_COUNT, np.int32(jit.blockDim.x)):
        band[k] = np.uint32(0)
    jit.syncthreads()
    return band


def _add_pair_on_gpu(band: Any, table: Array, side: int, a: int, b: int) -> None:
    row = np.int32(a)
    column = np.int32(b) - row + _BAND_WIDTH // 2
    if row < _BAND_ROWS and column >= 0 and column < _BAND_WIDTH:
        # Rotating each row by its index avoids shared-memory bank conflicts on the diagonal.
        jit.atomic_add(band, row * _BAND_WIDTH + ((column + row) & (_BAND_WIDTH - 1)), np.uint32(1))
    else:
        jit.atomic_add(table, row * side + np.int64(b), np.uint32(1))


def _close_band_on_gpu(band: Any, table: Array, side: int) -> None:
    jit.syncthreads()
    for k in range(np.int32(jit.threadIdx.x), _COUNTER_COUNT, np.int32(jit.blockDim.x)):
        if band[k] > np.uint32(0):
            row = k // _BAND_WIDTH
            column = (k - row) & (_BAND_WIDTH - 1)
            jit.atomic_add(table, row * side + row + column - _BAND_WIDTH // 2, band[k])


@device_primitive(gpu=_get_warp_size_on_gpu)
def get_warp_size() -> int:
    """Return how many consecutive threads share one array row, so that reads coalesce."""
    return 1


@device_primitive(gpu=_open_band_on_gpu)
def open_band(table: Array) -> Any:
    """Return the counters for pairs near the diagonal of the flat uint32 `table`."""
    return table


@device_primitive(gpu=_add_pair_on_gpu)
def add_pair(band: Any, table: Array, side: int, a: int, b: int) -> None:
    """Count one at row `a` and column `b` of a table with `side` columns."""
    table[np.uint64(a) * np.uint64(side) + np.uint64(b)] += np.uint32(1)


@device_primitive(gpu=_close_band_on_gpu)
def close_band(band: Any, table: Array, side: int) -> None:
    """Add `band` to `table`. This is a barrier: every thread of the launch must call it."""
