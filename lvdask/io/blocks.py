"""Lazy arrays for formats that are parsed one block of all variables at a time: text, VTK, GSD.

A block must be parsed to find its variables. Each process keeps an LRU cache of blocks, so that a
small file is parsed once, although the graph holds only the functions that read it.
"""

import collections
import functools
import threading
from collections.abc import Callable, Mapping, Sequence

import dask.array as da
import numpy as np
import xarray as xr
from dask.tokenize import tokenize

from lvdask.datamodel.integers import get_fill_value
from lvdask.datamodel.particles import DIM
from lvdask.io.arrays.lazy import LazyArray
from lvdask.parallel.graph import GraphBuilder

type Arrays = dict[str, np.ndarray]
type BlockReader = Callable[[], Arrays]

_MAX_CACHE_BYTES = 256 * 2**20
_CACHE_ENTRY_OVERHEAD_BYTES = 2**16

_block_cache: collections.OrderedDict[str, tuple[Arrays, int]] = collections.OrderedDict()
_cache_lock = threading.Lock()


def read_cached_block(read: BlockReader) -> Arrays:
    """Return ``read()``, cached and read-only. `read` is a partial with a `Source` argument."""
    key = tokenize(read)
    with _cache_lock:
        if key in _block_cache:
            _block_cache.move_to_end(key)
            return _block_cache[key][0]
    # Libraries return C's `long long`, a dtype that Zarr does not accept as int64.
    arrays = {n: a if a.dtype == object else a.view(a.dtype.str) for n, a in read().items()}
    for array in arrays.values():
        array.flags.writeable = False
    if (
        size := sum(array.nbytes for array in arrays.values()) + _CACHE_ENTRY_OVERHEAD_BYTES
    ) <= _MAX_CACHE_BYTES:
        with _cache_lock:
            _block_cache[key] = arrays, size
            total = sum(size for _, size in _block_cache.values())
            while total > _MAX_CACHE_BYTES:
                total -= _block_cache.popitem(last=False)[1][1]
    return arrays


def from_blocks(
    reads: Sequence[BlockReader], lengths: Mapping[str, Sequence[int]], templates: Arrays
) -> dict[str, da.Array]:
    """Concatenate blocks lazily; `templates` gives each array's dtype and trailing dimensions."""
    graph, arrays = GraphBuilder(), {}
    blocks = [graph.add(read_cached_block, read) for read in reads]
    for name, template in templates.items():
        dtype = template.dtype
        columns = [graph.add(_get_column, block, name, dtype) for block in blocks]
        chunks = (tuple(lengths[name]), *((size,) for size in template.shape[1:]))
        arrays[name] = graph.array(columns, chunks, template[:0].copy())
    return arrays


def read_single_block(read: BlockReader) -> tuple[dict[str, da.Array], Arrays]:
    """Read a file that cannot be read in parts; return lazy arrays and their in-memory values."""
    arrays = read_cached_block(read)
    lengths = {name: [len(array)] for name, array in arrays.items()}
    return from_blocks([read], lengths, arrays), arrays


def get_particle_dims(name: str, shape: Sequence[int]) -> list[str]:
    """Return the dimension names of an array with one row per particle."""
    if tuple(shape[1:]) == (3,):
        return [DIM, "axis"]
    return [DIM, *(f"{name}_{k}" for k in range(len(shape) - 1))]


def create_particle_dataset(
    variables: Mapping[str, xr.Variable | da.Array], attrs: dict
) -> xr.Dataset:
    """Return a dataset of arrays with one row per particle."""
    ds = xr.Dataset(
        {
            name: array
            if isinstance(array, xr.Variable)
            else (get_particle_dims(name, array.shape), array)
            for name, array in variables.items()
        },
        attrs=attrs,
    )
    return ds.assign_coords(axis=list("xyz")) if "axis" in ds.dims else ds


def create_constant_array(value: np.generic, row_count: int) -> LazyArray:
    """Return a lazy array that has the same value for all particles."""
    return LazyArray(functools.partial(_create_filled_slice, value), (row_count,), value.dtype)


def _create_filled_slice(value: np.generic, slices: tuple[slice, ...]) -> np.ndarray:
    return np.full(slices[0].stop - slices[0].start, value)


def _get_column(arrays: Arrays, name: str, dtype: np.dtype) -> np.ndarray:
    values = arrays[name].astype(dtype, copy=False)
    return values.filled(get_fill_value(dtype)) if np.ma.isMaskedArray(values) else values
