"""Chunk sizes. `choose_chunks` balances them; the other functions supply tuned limits."""

import math

import numpy as np
import xarray as xr

from lvdask.core.devices import AnyArray, get_gpu_memory, is_lazy, is_on_gpu
from lvdask.parallel.scheduling import get_local_thread_count, get_task_memory, get_task_slot_count

type Chunks = tuple[tuple[int, ...], ...]

CHUNK_BYTES = 64 * 2**20
CHUNK_ROWS = 2**19
"""Particles in a chunk on threads. A task on this many needs about 100 MB."""

_MIN_CHUNK_VOXELS = 2**17
_MIN_CHUNK_ROWS = 2**12
_MAX_GPU_CHUNK_ROWS = 2**24
_WORKER_BYTES_PER_ROW = 4000  # a worker also holds results, transfers and the libraries
_GPU_TASK_BYTES_PER_ROW = 2048  # a tile, its cell list, and the activations of the network
_SHUFFLE_BYTES_PER_ROW = 512  # two copies of a particle's input and of its result
_SHUFFLE_BYTES_PER_COLUMN = 16


def choose_chunks(
    shape: tuple[int, ...], max_size: int, min_size: int = 1, tasks_per_thread: int = 1
) -> Chunks:
    """Return even chunks of about `max_size` items at most, splitting leading axes first.

    The chunk count is a multiple of the scheduler's thread count, and gives each thread at least
    `tasks_per_thread` chunks, unless they would then have fewer than `min_size` items. With
    ``tasks_per_thread=0``, the count depends on `max_size` alone.
    """
    size = math.prod(shape)
    count = max(-(-size // max_size), 1)
    if tasks_per_thread:
        thread_count = get_task_slot_count()
        balanced_count = max(-(-count // thread_count), tasks_per_thread) * thread_count
        count = max(min(balanced_count, size // min_size), count)
    chunks = []
    for length in shape:
        part_count = max(min(count, length), 1)
        chunks.append(tuple(np.diff(np.arange(part_count + 1) * length // part_count).tolist()))
        count = -(-count // part_count)
    return tuple(chunks)


def choose_array_chunks(data: AnyArray, tasks_per_thread: int = 2) -> Chunks:
    """Return the chunks of a Dask array, slabs of a NumPy array, or one chunk for a CuPy array."""
    if is_lazy(data):
        return data.chunks
    if is_on_gpu(data):
        return tuple((length,) for length in data.shape)
    max_size = CHUNK_BYTES // data.dtype.itemsize
    return choose_chunks(data.shape, max_size, _MIN_CHUNK_VOXELS, tasks_per_thread)


def choose_particle_chunks(
    row_count: int, gpu: bool = False, tasks_per_thread: int = 1
) -> tuple[int, ...]:
    """Return chunks of `row_count` particles that fit in the memory of each thread."""
    if gpu:
        max_rows = _MAX_GPU_CHUNK_ROWS
        if not fits_gpu_shuffle(row_count):
            thread_rows = get_gpu_memory() // get_local_thread_count() // _GPU_TASK_BYTES_PER_ROW
            max_rows = int(np.clip(thread_rows, 2**15, max_rows))
        return choose_chunks((row_count,), max_rows, tasks_per_thread=0)[0]
    max_rows = CHUNK_ROWS
    if (memory := get_task_memory()) is not None:
        max_rows = int(np.clip(memory // _WORKER_BYTES_PER_ROW, 2**15, 2**22))
    return choose_chunks((row_count,), max_rows, _MIN_CHUNK_ROWS, tasks_per_thread)[0]


def fits_gpu_shuffle(row_count: int, column_count: int = 0) -> bool:
    """Return whether the GPU can hold all particles, with their attributes, during a shuffle."""
    row_bytes = _SHUFFLE_BYTES_PER_ROW + _SHUFFLE_BYTES_PER_COLUMN * column_count
    return row_count <= CHUNK_ROWS or row_count * row_bytes <= get_gpu_memory()


def choose_file_chunk_shape(array: xr.DataArray) -> tuple[int, ...]:
    """Return a chunk shape that fits the workers, made of whole chunks of the array's file.

    Leading dimensions are split first, so that a chunk is one contiguous range of the file.
    """
    stored = array.encoding.get("preferred_chunks", {})
    chunk = [
        max(min(int(np.max(stored.get(dim, 1))), size), 1) for dim, size in array.sizes.items()
    ]
    # A task holds a few copies of its chunk, beside what the worker keeps for other tasks.
    memory = get_task_memory() or 32 * CHUNK_BYTES
    budget = min(max(memory // 32, CHUNK_BYTES // 8), 4 * CHUNK_BYTES) // array.dtype.itemsize
    for axis in reversed(range(array.ndim)):
        size, unit = max(array.shape[axis], 1), chunk[axis]
        # Reserve a thickness of 32 in the last three axes; thinner chunks are mostly halo.
        reserved = math.prod(
            max(min(32, array.shape[k]) // chunk[k], 1) for k in range(max(array.ndim - 3, 0), axis)
        )
        max_units = max(budget // (math.prod(chunk) * reserved), 1)
        units = -(-size // unit)
        chunk[axis] = min(-(-units // -(-units // max_units)) * unit, size)
    return tuple(chunk)
