"""Thread indices, atomic addition and counting sort: operations that differ between devices."""

from typing import Any

import numpy as np

from lvdask.core.devices import Array, get_array_module, is_on_gpu
from lvdask.kernels.launch import device_primitive, kernel

jit: Any = None  # the launcher binds this name to cupyx.jit


def _get_thread_index_on_gpu() -> Any:
    return np.int64(jit.blockIdx.x) * np.int64(jit.blockDim.x) + np.int64(jit.threadIdx.x)


def _get_thread_count_on_gpu() -> Any:
    return np.int64(jit.gridDim.x) * np.int64(jit.blockDim.x)


def _atomic_add_on_gpu(table: Array, i: int, value: Any) -> Any:
    return jit.atomic_add(table, i, value)


@device_primitive(gpu=_get_thread_index_on_gpu)
def get_thread_index() -> int:
    """Return the index of this thread in the launch, which is its first item; 0 on the CPU."""
    return 0


@device_primitive(gpu=_get_thread_count_on_gpu)
def get_thread_count() -> int:
    """Return the number of threads in the launch, which is the loop stride; 1 on the CPU."""
    return 1


@device_primitive(gpu=_atomic_add_on_gpu)
def atomic_add(table: Array, i: int, value: Any) -> Any:
    """Atomically add `value` to ``table[i]``, and return the previous value.

    The table is int32, uint32, uint64, float32 or float64.
    """
    previous = table[i]
    table[i] = previous + value
    return previous


@kernel
def _count_keys(n: int, keys: Array, counts: Array) -> None:
    for i in range(get_thread_index(), n, get_thread_count()):
        atomic_add(counts, keys[i] + 1, 1)


@kernel
def _scatter_by_key(n: int, keys: Array, cursor: Array, order: Array) -> None:
    for i in range(get_thread_index(), n, get_thread_count()):
        order[atomic_add(cursor, keys[i], 1)] = i


def compute_key_starts(keys: Array, key_count: int) -> Array:
    """Return ``starts``: sorted by key, the items of key k lie at ``starts[k]:starts[k + 1]``."""
    xp = get_array_module(keys)
    counts = xp.zeros(key_count + 1, np.int32)
    _count_keys(len(keys), keys, counts)
    return xp.cumsum(counts, dtype=np.int32)


def argsort_by_key(keys: Array, key_count: int) -> tuple[Array, Array]:
    """Sort fewer than 2**31 int32 keys in ``range(n_keys)``, stably.

    Returns the sorting order, and the ``starts`` of `compute_key_starts`.
    """
    starts = compute_key_starts(keys, key_count)
    if is_on_gpu(keys):  # racing threads would order equal keys differently in each run
        return keys.argsort().astype(np.int32), starts
    order = np.empty(len(keys), np.int32)
    _scatter_by_key(len(keys), keys, starts.copy(), order)
    return order, starts
