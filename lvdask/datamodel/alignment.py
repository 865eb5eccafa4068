"""Checking that masks, labels and weights have the same row order as their data."""

from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from lvdask.core.devices import Array, is_lazy, is_on_gpu, to_cpu, to_numpy
from lvdask.core.errors import InputError
from lvdask.datamodel.frames import fix_row_order


def as_array(values: Any) -> Array:
    """Return a NumPy, CuPy or Dask array of known shape; masked entries become NaN."""
    if isinstance(values, xr.DataArray | xr.Variable):
        values = values.data
    if hasattr(values, "to_dask_array"):
        return fix_row_order(values).to_dask_array(lengths=True)
    if is_lazy(values):
        return values.copy().compute_chunk_sizes() if np.isnan(values.shape).any() else values
    if np.ma.is_masked(values):
        return np.where(values.mask, np.nan, values.data)
    if isinstance(values, pd.Series) and hasattr(values.dtype, "numpy_dtype"):
        return (
            values.to_numpy(float, na_value=np.nan)
            if values.hasnans
            else values.to_numpy(values.dtype.numpy_dtype)
        )
    return values if is_on_gpu(values) else np.asarray(values)


def align_rows(data: Any, values: Any, name: str) -> Array:
    """Return the argument `name` as an array whose rows are those of `data`.

    A pandas Series is matched by its index. A DataArray must agree with `data` in its indexes, and
    in ``id`` and ``row``; where those are lazy, they are compared when they are read.
    """
    if isinstance(values, pd.Series) and isinstance(data, pd.DataFrame):
        if not values.index.equals(data.index):
            if values.index.has_duplicates or not data.index.isin(values.index).all():
                raise _create_mismatch_error(name, "index")
            values = values.loc[data.index]
        return as_array(values)
    if not isinstance(values, xr.DataArray) or not isinstance(data, xr.Dataset | xr.DataArray):
        return as_array(values)
    if ("row" in values.coords) != ("row" in data.coords) and "particle" in values.dims:
        raise InputError(
            f"only one of {name} and the particles was reordered by lv.tile: tile both"
        )
    array = as_array(values)
    for key in dict.fromkeys([*values.xindexes, "id", "row"]):
        if key in values.coords and key in data.coords and values[key].shape == data[key].shape:
            data_labels, value_labels = data[key].data, values[key].data
            if getattr(data_labels, "name", id(data_labels)) == getattr(
                value_labels, "name", id(value_labels)
            ):
                continue
            if not (is_lazy(data_labels) or is_lazy(value_labels)):
                _check_same_labels(array, data_labels, value_labels, name, key)
            elif array.shape == data_labels.shape:
                chunks = (data_labels if is_lazy(data_labels) else value_labels).chunks
                parts = (
                    da.asarray(a).rechunk(chunks)
                    for a in (array, to_cpu(data_labels), to_cpu(value_labels))
                )
                array = da.map_blocks(
                    _check_same_labels, *parts, name, key, meta=da.asarray(array)._meta
                )
    return array


def _check_same_labels(
    values: Array, data_labels: Array, value_labels: Array, name: str, key: str
) -> Array:
    if not pd.Index(to_numpy(data_labels).ravel()).equals(pd.Index(to_numpy(value_labels).ravel())):
        raise _create_mismatch_error(name, key)
    return values


def _create_mismatch_error(name: str, key: str) -> InputError:
    return InputError(
        f"{name} and the data differ in their {key!r}, so their rows do not match: "
        "put both in one order"
    )
