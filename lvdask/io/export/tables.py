"""Exports with a row for each particle, voxel or item: Parquet and CSV."""

import json
import math
import tempfile
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lvdask.core.errors import InputError
from lvdask.datamodel.particles import DIM, as_dataset, split_variables
from lvdask.parallel.scheduling import compute_with_progress
from lvdask.storage import format
from lvdask.storage.atomic import SIGNATURE

_GROUP_BYTES = 64 * 2**20
_FORMULA = r"^([-=+@\t\r])"  # a spreadsheet would evaluate such text as a formula


def dataframe_to_dataset(table: Any, keep_pandas_dtypes: bool = False) -> xr.Dataset:
    """Return a pandas or Dask DataFrame as a Dataset, with its index unless that is a row counter.

    With `keep_pandas_dtypes`, columns in memory stay nullable, categorical or time-zone aware.
    """
    if (labels := pd.Index([str(name) for name in table.columns])).has_duplicates:
        raise InputError(f"two columns are named {labels[labels.duplicated()][0]!r}: rename one")
    if isinstance(table, pd.DataFrame) and not isinstance(table.index, pd.RangeIndex):
        named = set(table.index.names) - {None, *table.columns}
        table = table.reset_index() if named or table.index.dtype.kind not in "iu" else table
    ds = as_dataset(table)
    if keep_pandas_dtypes and isinstance(table, pd.DataFrame):
        for name, column in table.items():
            if isinstance(column.dtype, pd.DatetimeTZDtype):  # xarray would make objects of it.
                column = column.convert_dtypes(dtype_backend="pyarrow")
            if _has_arrow_equivalent(column.dtype):
                ds[str(name)] = DIM, column.array
    return ds if {"x", "y"} <= set(ds.variables) else ds.rename({DIM: "row"})


def _has_arrow_equivalent(dtype: Any) -> bool:
    if isinstance(dtype, pd.CategoricalDtype):
        return dtype.categories.inferred_type in ("string", "integer", "floating", "boolean")
    is_nullable_number = dtype.kind in "biuf" and hasattr(dtype, "numpy_dtype")
    return is_nullable_number or (isinstance(dtype, pd.ArrowDtype) and dtype.kind == "M")


def write_parquet(ds: xr.Dataset, path: Path) -> None:
    """Write Parquet, where a vector is a column of lists."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    dims = _find_row_dims(ds)
    tables = _iterate_row_groups(ds.drop_vars(_find_non_row_coords(ds, dims)), dims, path)
    first = next(tables)
    attrs = json.dumps(ds.attrs, default=lambda value: value.tolist())
    schema = first.schema.with_metadata({"PANDAS_ATTRS": attrs})
    with pa.OSFile(str(path), "wb") as sink, pq.ParquetWriter(sink, schema) as writer:
        sink.write(SIGNATURE.encode())  # readers seek by offset, and skip these bytes
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def write_csv(ds: xr.Dataset, path: Path) -> None:
    """Write the same rows as text, where a vector is a column for each component."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv

    def escape_formulas(values: Any) -> Any:
        if pa.types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        if values.type not in (pa.string(), pa.large_string(), pa.binary()):
            return values
        return pc.replace_substring_regex(values.cast(pa.string()), _FORMULA, r"'\1")

    dims = _find_row_dims(ds)
    non_row_coords = _find_non_row_coords(ds, dims)
    flat = xr.Dataset(
        split_variables(ds, [n for n in ds.variables if n not in non_row_coords], dims)
    )
    flat = flat.set_coords([name for name in ds.coords if name in flat.variables])
    with path.open("wb") as file:
        for k, table in enumerate(_iterate_row_groups(flat, dims, path)):
            names = escape_formulas(pa.array(table.column_names)).to_pylist()
            options = pyarrow.csv.WriteOptions(include_header=k == 0)
            pyarrow.csv.write_csv(
                pa.table([*map(escape_formulas, table.columns)], names), file, options
            )


def _find_non_row_coords(ds: xr.Dataset, dims: list[Hashable]) -> list[Hashable]:
    """Return the coordinates that have no value for each row, such as cell bounds."""
    return [n for n, c in ds.coords.items() if not ({*c.dims} <= {*dims} or {*dims} < {*c.dims})]


def _find_row_dims(ds: xr.Dataset) -> list[Hashable]:
    # xarray makes a coordinate of an array that is named like a dimension, as `latent` is.
    arrays = {n: v for n, v in ds.variables.items() if n in ds.data_vars or n in v.dims[1:]}
    shapes = {name: array.dims for name, array in arrays.items() if array.ndim}
    if DIM in ds.dims:
        dims: list[Hashable] = [DIM]
    else:
        dims = max([[], *map(list, shapes.values())], key=len)
        if len(dims) > 1 and dims[-1] in ("axis", "latent"):
            dims.pop()
    if not dims:
        raise InputError("the data has no rows: no variable has a dimension")
    incompatible = [
        str(name)
        for name, variable_dims in shapes.items()
        if not set(variable_dims) & set(dims) or len(set(variable_dims) - set(dims)) > 1
    ]
    if incompatible:
        raise InputError(
            f"the rows are along {tuple(dims)}, which {', '.join(incompatible)} cannot share: "
            "choose variables, as in ds[['name']] or with --variables, or write .nc"
        )
    return dims


def _iterate_row_groups(ds: xr.Dataset, dims: list[Hashable], path: Path) -> Iterator[Any]:
    """Yield Arrow tables of about `_GROUP_BYTES`; temporary files go beside the output `path`."""
    ds = ds.assign_coords({dim: ds[dim] for dim in dims if len(dims) > 1 and dim not in ds.coords})
    names = sorted(
        ds.variables,
        key=lambda n: (n not in tuple("xyz"), n not in ds.coords or n in ds[n].dims[1:]),
    )
    row_count = ds.sizes[dims[0]]
    group_rows = max(_GROUP_BYTES * row_count // max(ds.nbytes, 1), 1)
    with tempfile.TemporaryDirectory(prefix=f"{path.name}.", dir=path.parent) as scratch_directory:
        if group_rows >= row_count:
            (ds,) = compute_with_progress("computing", ds)
        elif any(variable.chunks for variable in ds.variables.values()):
            # Chunks of a result share most of their tasks, so all are computed in one graph.
            safe_names = {name: f"v{k}" for k, name in enumerate(names) if name not in ds.xindexes}
            format.save(ds.rename_vars(safe_names), Path(scratch_directory, "rows"))
            ds = format.read_result(Path(scratch_directory, "rows"))[2]
            ds = ds.rename_vars({new: old for old, new in safe_names.items()})
        for start in range(0, max(row_count, 1), group_rows):
            yield _to_arrow_table(
                ds.isel({dims[0]: slice(start, start + group_rows)}).compute(), names, dims
            )


def _to_arrow_table(ds: xr.Dataset, names: list[Hashable], dims: list[Hashable]) -> Any:
    import pyarrow as pa

    sizes = {dim: ds.sizes[dim] for dim in dims}
    columns, fields = [], []
    for name in names:
        variable = ds.variables[name].to_base_variable()
        component_sizes = {dim: size for dim, size in variable.sizes.items() if dim not in dims}
        if variable.dtype.kind == "c":
            raise InputError(f"{name!r} is complex: export its real and imaginary parts")
        if variable.dims == tuple(dims) and _has_arrow_equivalent(variable.dtype):
            column = pa.array(variable.data)
        elif (
            values := variable.set_dims(sizes | component_sizes).values.ravel()
        ).dtype.kind in "OT":
            # Text, or dates of another calendar.
            column = pa.array(pd.Series(values, dtype="string"), pa.string())
        else:
            values = values.astype(values.dtype.newbyteorder("="), copy=False)
            is_missing = None
            if (
                values.dtype.kind in "iu"
                and not component_sizes
                and "missing_value" in variable.attrs
            ):
                is_missing = np.isin(values, variable.attrs["missing_value"])
            column = pa.array(values, mask=is_missing, from_pandas=not component_sizes)
        if component_sizes:
            column = pa.FixedSizeListArray.from_arrays(column, math.prod(component_sizes.values()))
        labels = {key: value for key, value in variable.attrs.items() if isinstance(value, str)}
        columns.append(column)
        fields.append(pa.field(str(name), column.type, metadata=labels))
    return pa.Table.from_arrays(columns, schema=pa.schema(fields))
