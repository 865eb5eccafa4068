"""A pandas DataFrame as a Dataset, with a variable for each index level and each column."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lvdask.storage.array_encoding import compute_locally, decode_array, encode_array
from lvdask.storage.serialization import set_frequency


def encode_table(table: pd.DataFrame) -> tuple[dict[str, Any], xr.Dataset]:
    """Return the parameters and the Dataset from which `decode_table` restores `table`."""
    index = table.index
    columns = [index.get_level_values(level) for level in range(index.nlevels)]
    columns += [column for _, column in table.items()]
    variables, steps = {}, []
    for position, column in enumerate(columns):
        values = column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array
        cf_attrs: dict[str, Any] = {}
        column_steps: list[Any] = []
        # xarray would convert some pandas arrays, and object arrays of dates.
        if not isinstance(column.dtype, np.dtype) or column.dtype == object:
            values, cf_attrs, column_steps = encode_array(values, f"the column {column.name!r}")
        variables[f"column_{position}"] = "row", values, cf_attrs
        steps.append(column_steps)
    params = {
        "index": list(index.names),
        "multi_index": isinstance(index, pd.MultiIndex),
        "cftime_index": isinstance(index, xr.CFTimeIndex),
        "range": index if isinstance(index, pd.RangeIndex) else None,
        "frequency": index.freqstr
        if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex)
        else None,
        "columns": table.columns,
        "steps": steps,
    }
    return params, xr.Dataset(variables, attrs=table.attrs)


def decode_table(params: dict[str, Any], data: xr.Dataset) -> pd.DataFrame:
    """Return the DataFrame that was saved as `params` and `data`."""
    if "stored" in params:
        return _decode_format_1(params, data)
    columns = [
        decode_array(compute_locally(data[f"column_{position}"].data), steps)
        for position, steps in enumerate(params["steps"])
    ]
    levels = [
        pd.Index(values, values.dtype, name=name, tupleize_cols=False)
        for name, values in zip(params["index"], columns, strict=False)
    ]
    index = pd.MultiIndex.from_arrays(levels) if params["multi_index"] else levels[0]
    if params.get("cftime_index"):
        index = xr.CFTimeIndex(index, name=index.name)
    if params["range"] is not None:
        index = params["range"]
    if params["frequency"] is not None:
        index = set_frequency(index, params["frequency"])
    series = [pd.Series(values, dtype=values.dtype) for values in columns[len(levels) :]]
    table = pd.DataFrame(dict(enumerate(series)), pd.RangeIndex(len(index)))
    table.index, table.columns, table.attrs = index, params["columns"], data.attrs
    return table


def _decode_format_1(params: dict[str, Any], data: xr.Dataset) -> pd.DataFrame:
    table = data.to_dataframe()[list(params["stored"])].astype(params["stored"])
    level_count = len(params["index"])
    table = table.set_index(list(table)[:level_count]).rename_axis(params["index"])
    labels = [tuple(label) if isinstance(label, list) else label for label in params["columns"]]
    return table.set_axis(pd.Index(labels), axis=1)
