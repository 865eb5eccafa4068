"""The table reader, for text and Parquet, that all functions and commands share."""

from collections.abc import Sequence

import xarray as xr

from lvdask.core.errors import InputError
from lvdask.datamodel.integers import mask_sentinel
from lvdask.datamodel.particles import DIM
from lvdask.io.formats import detect_format
from lvdask.io.tables.delimited import open_text_table
from lvdask.io.tables.parquet import list_parquet_files, open_parquet
from lvdask.io.tables.text_headers import KeyFinder

TABLE_FORMATS = ("text", "parquet", "directory")


def open_table_parts(
    path: str, decimal: str | None, find_keys: KeyFinder, key_kind: str
) -> list[xr.Dataset]:
    """Open a table lazily, as a Dataset for each file. See `open_text_table` for the arguments."""
    format_name = detect_format(path)
    if format_name == "text":
        return [open_text_table(path, decimal, find_keys, key_kind)]
    if not (paths := [path] if format_name == "parquet" else list_parquet_files(path)):
        raise InputError(f"{path} is a directory with no Zarr store or Parquet files")
    return open_parquet(paths, path)


def open_table(
    path: str,
    decimal: str | None = None,
    find_keys: KeyFinder = lambda names: None,
    key_kind: str = "?",
) -> xr.Dataset:
    """Open a table of measurements, in which every missing number is NaN."""
    table = xr.concat(open_table_parts(path, decimal, find_keys, key_kind), DIM)
    return table.assign({name: mask_sentinel(column.variable) for name, column in table.items()})


def require_columns(required: Sequence[str] | None) -> KeyFinder:
    """Return a key finder for the columns that a user has named."""
    return lambda names: required if required and set(required) <= set(names) else None
