"""pandas and Dask DataFrames as Datasets."""

from collections.abc import Hashable
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from lvdask.core.devices import is_lazy
from lvdask.core.errors import InputError
from lvdask.datamodel.integers import choose_nullable_dtype, get_fill_attrs, get_fill_value
from lvdask.parallel.scheduling import compute_with_progress, persist_with_progress


def frame_to_dataset(frame: Any, dim: str) -> xr.Dataset:
    """Return the columns and named index of a frame; a lazy one is read once, for its lengths."""
    frame = fix_row_order(frame)
    index = getattr(frame, "_meta", frame).index
    if any(name is not None and name not in frame.columns for name in index.names):
        frame = frame.reset_index()
    if frame.columns.has_duplicates:
        raise InputError(f"two columns are named {frame.columns[frame.columns.duplicated()][0]!r}")
    parts = frame.to_delayed() if is_lazy(frame) else [frame]
    partition_summaries = (
        compute_with_progress("counting rows", *map(dask.delayed(_summarize_partition), parts))
        if is_lazy(frame)
        else [_summarize_partition(frame)]
    )
    columns = {}
    for name, dtype in frame.dtypes.items():
        summaries = [nullable[name] for _, nullable in partition_summaries if name in nullable]
        has_missing = any(has_missing for has_missing, _ in summaries)
        magnitude = max((magnitude for _, magnitude in summaries), default=0)
        dtype = _choose_dtype(dtype, has_missing, magnitude)
        if is_lazy(frame):
            blocks = [
                da.from_delayed(
                    dask.delayed(_get_column, pure=True)(part, name, dtype), (length,), dtype
                )
                for part, (length, _) in zip(parts, partition_summaries, strict=True)
            ]
            values = da.concatenate(blocks)
        else:
            values = _get_column(frame, name, dtype)
        columns[str(name)] = (dim, values, get_fill_attrs(dtype, has_missing))
    return xr.Dataset(columns, attrs=None if is_lazy(frame) else frame.attrs)


def convert_extension_array(variable: xr.Variable) -> xr.Variable:
    """Return a variable that holds a pandas extension array as one that holds a NumPy array."""
    if variable.ndim != 1 or variable.dtype.kind not in "biuf":
        return xr.Variable(variable.dims, np.asarray(variable.data), variable.attrs)
    column = frame_to_dataset(pd.DataFrame({"values": variable.data}), "row")["values"]
    return xr.Variable(variable.dims, column.data, variable.attrs | column.attrs)


def fix_row_order(frame: Any) -> Any:
    """Return a frame whose rows come in the same order at every pass.

    A shuffle, as in a merge or `set_index`, has no fixed order, so its result is persisted.
    """
    if not is_lazy(frame):
        return frame
    steps = {type(step).__name__ for step in frame.optimize(fuse=False).expr.walk()}
    shuffled = any("Shuffle" in name or "P2P" in name for name in steps)
    return persist_with_progress("persisting shuffled rows", frame) if shuffled else frame


def _summarize_partition(frame: pd.DataFrame) -> tuple[int, dict[Hashable, tuple[bool, int]]]:
    """Return the length, and of each nullable column whether it has NA and its largest integer."""
    summaries = {}
    for name, dtype in frame.dtypes.items():
        if not isinstance(dtype, np.dtype):
            column = frame[name]
            extremes = (column.min(), column.max()) if dtype.kind in "iu" and column.count() else ()
            summaries[name] = column.hasnans, max((abs(int(x)) for x in extremes), default=0)
    return len(frame), summaries


def _choose_dtype(dtype: Any, has_missing: bool, magnitude: int) -> np.dtype:
    if isinstance(dtype, np.dtype):
        return dtype
    numpy_dtype = np.dtype(getattr(dtype, "numpy_dtype", object))
    if numpy_dtype.kind in "biu" and has_missing:
        return choose_nullable_dtype(numpy_dtype, magnitude)
    return numpy_dtype if numpy_dtype.kind in "biuf" else np.dtype(object)


def _get_column(frame: pd.DataFrame, name: Hashable, dtype: np.dtype) -> np.ndarray:
    column = frame[name]
    if dtype.kind in "iuf" and not isinstance(column.dtype, np.dtype):
        return column.to_numpy(dtype, na_value=get_fill_value(dtype))
    return column.to_numpy(dtype)
