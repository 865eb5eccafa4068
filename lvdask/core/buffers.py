"""Buffers that the batches of a loop reuse."""

import math
from typing import Any

import numpy as np

from lvdask.core.devices import Array


class BufferPool:
    """An allocator whose arrays are valid until `release_all`, after which their memory is reused.

    Dask's workers return freed memory to the operating system immediately, so the page faults of a
    new array for each batch cost as much as the computation.
    """

    def __init__(self, xp: Any) -> None:
        self._xp = xp
        self._buffers: dict[int, Array] = {}
        self._used = 0

    def empty(self, shape: int | tuple[int, ...], dtype: Any) -> Array:
        """Return an array, as `numpy.empty` does."""
        size = (shape if isinstance(shape, int) else math.prod(shape)) * np.dtype(dtype).itemsize
        self._used += 1
        buffer = self._buffers.get(self._used)
        if buffer is None or len(buffer) < size:
            buffer = self._buffers[self._used] = self._xp.empty(size, np.uint8)
        return buffer[:size].view(dtype).reshape(shape)

    def matmul(self, a: Array, b: Array) -> Array:
        """Return the product of two matrices of the same dtype, in a buffer of the pool."""
        return self._xp.matmul(a, b, out=self.empty((len(a), b.shape[1]), a.dtype))

    def release_all(self) -> None:
        """Mark all buffers as reusable. Arrays returned by `empty` become invalid."""
        self._used = 0
