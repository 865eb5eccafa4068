"""Sliding windows of a time series, as rows."""

from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from lvdask.core.devices import AnyArray, Array, is_lazy
from lvdask.core.errors import InputError
from lvdask.datamodel.alignment import as_array
from lvdask.latent.rows import get_table_values
from lvdask.parallel.graph import chunk_without_copy

_VALUES_PER_CHUNK = 2**22


def create_sliding_windows(data: Any, window: int, dim: str | None) -> Any:
    """Return a lazy array with, for each step, all channels of the `window` steps ending at it."""
    if isinstance(data, xr.DataArray | xr.Dataset):
        series = data.to_dataarray("latent") if isinstance(data, xr.Dataset) else data
        dims = [name for name in series.dims if name != "latent"]
        time_dim = dim or ("time" if "time" in dims else next(iter(dims), None))
        if time_dim not in dims:
            raise InputError(f"dim must be one of the dimensions {dims}, not {time_dim!r}")
        series = series.drop_vars([n for n, c in series.coords.items() if "latent" in c.dims])
        series = series if "latent" in series.dims else series.expand_dims("latent")
        series = series.transpose(..., "latent")
        windows = _create_window_array(series.data, dims.index(time_dim), window)
        return xr.DataArray(windows, series.coords, series.dims)
    if dim is not None:
        raise InputError(f"dim={dim!r} requires an xarray object; other inputs use axis 0 as time")
    data = data.to_frame() if hasattr(type(data), "to_frame") else data
    values = get_table_values(data) if hasattr(type(data), "columns") else as_array(data)
    if values.ndim not in (1, 2):
        raise InputError(f"a series is shaped (time,) or (time, channel), not {values.shape}")
    return _create_window_array(values[:, None] if values.ndim == 1 else values, 0, window)


def _create_window_array(values: AnyArray, axis: int, window: int) -> da.Array:
    if values.dtype.kind not in "biuf" or values.size == 0:
        raise InputError(
            f"a series must be numeric and not empty; got {values.dtype}, shape {values.shape}"
        )
    # A chunk of windows is `window` times as large as the chunk that it comes from.
    byte_limit = max(_VALUES_PER_CHUNK // window, 1) * values.dtype.itemsize
    chunk_spec = ("auto",) * (values.ndim - 1) + (-1,)
    previous_chunks = values.chunks if is_lazy(values) else None
    chunks = da.core.normalize_chunks(
        chunk_spec, values.shape, byte_limit, values.dtype, previous_chunks
    )
    values = values.rechunk(chunks) if is_lazy(values) else chunk_without_copy(values, chunks)
    values = values.astype(np.result_type(values.dtype, np.float32))
    if window > 1:
        shape, padding_chunks = list(values.shape), list(values.chunks)
        shape[axis], padding_chunks[axis] = window - 1, -1
        padding = da.full_like(values, np.nan, shape=shape, chunks=tuple(padding_chunks))
        values = da.concatenate([padding, values], axis)
    windows = da.lib.stride_tricks.sliding_window_view(
        values, window, axis, automatic_rechunk=False
    )
    output_chunks = (*windows.chunks[:-2], (values.shape[-1] * window,))
    return windows.map_blocks(
        _flatten_windows, drop_axis=values.ndim, chunks=output_chunks, meta=values._meta
    )


def _flatten_windows(block: Array) -> Array:
    return block.reshape(*block.shape[:-2], block.shape[-2] * block.shape[-1])
