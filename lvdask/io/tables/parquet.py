"""Parquet tables, as lazy columns of known length."""

import contextlib
import functools
import json
import re
import urllib.parse
from collections.abc import Mapping, Sequence

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xarray as xr

from lvdask.core.errors import InputError
from lvdask.datamodel.integers import choose_nullable_dtype, get_fill_attrs, get_fill_value
from lvdask.datamodel.particles import DIM
from lvdask.io.arrays.lazy import LazyArray
from lvdask.io.blocks import create_constant_array, create_particle_dataset, get_particle_dims
from lvdask.io.formats import wrap_read_errors
from lvdask.io.paths import get_natural_sort_key
from lvdask.parallel.chunking import CHUNK_ROWS


def list_parquet_files(directory: str) -> list[str]:
    """Return the Parquet files below `directory`, in natural order."""
    filesystem, inner_path = fsspec.core.url_to_fs(directory)
    paths = [
        filesystem.unstrip_protocol(path) if "://" in directory else path
        for path in filesystem.find(inner_path)
        if path.endswith((".parquet", ".parq", ".pq"))
        and not any(part[:1] in (".", "_") for part in path.removeprefix(inner_path).split("/"))
    ]
    return sorted(paths, key=get_natural_sort_key)


def open_parquet(paths: Sequence[str], root: str) -> list[xr.Dataset]:
    """Open the files of one table, with the same dtypes in all.

    A column of lists becomes a vector, a directory such as ``type=1`` below `root` becomes a
    column, and pandas' ``attrs`` are preserved.
    """
    metadata = []
    for path in paths:
        with wrap_read_errors(path), fsspec.open(path) as raw:
            metadata.append(pq.read_metadata(raw))
    nullable = _find_nullable_integers(paths, metadata)
    parts = [_open_part(*pair, nullable) for pair in zip(paths, metadata, strict=True)]
    keys = pd.DataFrame(
        [dict(re.findall("([^/=]+)=([^/]*)/", path.removeprefix(root))) for path in paths]
    )
    for name, texts in keys.items():
        values = np.array([urllib.parse.unquote(str(text)) for text in texts])
        with contextlib.suppress(ValueError):
            values = pd.to_numeric(values)
        for part, value in zip(parts, values, strict=True):
            if name not in part:
                part[name] = create_constant_array(value, part.sizes[DIM]).to_variable([DIM])
    return parts


def _open_part(path: str, metadata: pq.FileMetaData, nullable: Mapping[str, float]) -> xr.Dataset:
    schema = metadata.schema.to_arrow_schema()
    sizes = [metadata.row_group(k).num_rows for k in range(metadata.num_row_groups)]
    starts, variables, blocks = np.cumsum([0, *sizes]), {}, _merge_row_groups(sizes)
    for field in schema:
        if field.name.startswith("__index_level_") or pa.types.is_struct(field.type):
            continue
        arrow_type, shape = field.type, [int(starts[-1])]
        if hasattr(arrow_type, "value_field") and shape[0]:
            with fsspec.open(path) as raw:
                batches = pq.ParquetFile(raw, metadata=metadata).iter_batches(
                    1, columns=[field.name]
                )
                row = next(batches).column(0)[0]
            arrow_type, shape = arrow_type.value_type, [*shape, len(row.as_py() or ())]
        dtype = _get_dtype(arrow_type)
        if field.name in nullable and dtype.kind in "biu":
            dtype = choose_nullable_dtype(dtype, nullable[field.name])
        read = functools.partial(_read_column, path, field.name, starts, tuple(shape[1:]), dtype)
        labels = {key.decode(): text.decode() for key, text in (field.metadata or {}).items()}
        # Keys with a colon are Arrow's own.
        attrs = {key: text for key, text in labels.items() if ":" not in key}
        attrs |= get_fill_attrs(dtype, field.name in nullable)
        array = LazyArray(read, tuple(shape), dtype, attrs=attrs)
        variables[field.name] = array.to_variable(get_particle_dims(field.name, shape))
        variables[field.name].encoding["blocks"] = blocks
    return create_particle_dataset(
        variables, json.loads((schema.metadata or {}).get(b"PANDAS_ATTRS", "{}"))
    )


def _merge_row_groups(sizes: list[int]) -> tuple[int, ...]:
    """Return chunk sizes that align with the row groups, or () if a group is too large."""
    blocks: list[int] = []
    for size in filter(None, sizes):
        if blocks and blocks[-1] + size <= CHUNK_ROWS:
            blocks[-1] += size
        else:
            blocks.append(size)
    return tuple(blocks) if max(blocks, default=0) <= 4 * CHUNK_ROWS else ()


def _get_dtype(arrow_type: pa.DataType) -> np.dtype:
    if (
        pa.types.is_floating(arrow_type)
        or pa.types.is_integer(arrow_type)
        or pa.types.is_boolean(arrow_type)
    ):
        return np.dtype(arrow_type.to_pandas_dtype())
    if pa.types.is_timestamp(arrow_type):
        return np.dtype(f"datetime64[{arrow_type.unit}]")
    return np.dtype(object)


def _find_nullable_integers(
    paths: Sequence[str], metadata: Sequence[pq.FileMetaData]
) -> dict[str, float]:
    """Return the largest magnitude in each integer or Boolean column that has missing values."""
    magnitudes: dict[str, float] = {}
    nullable = set()
    for path, file in zip(paths, metadata, strict=True):
        schema = file.schema.to_arrow_schema()
        names = {field.name for field in schema if _get_dtype(field.type).kind in "biu"}
        for index, group in enumerate(map(file.row_group, range(file.num_row_groups))):
            for column in map(group.column, range(group.num_columns)):
                if (name := column.path_in_schema) not in names:
                    continue
                statistics = column.statistics
                if statistics is not None and statistics.has_null_count and statistics.has_min_max:
                    null_count, extremes = statistics.null_count, [statistics.min, statistics.max]
                else:  # statistics are optional
                    with fsspec.open(path) as raw:
                        values = pq.ParquetFile(raw).read_row_group(index, [name]).column(0)
                    null_count, extremes = values.null_count, pc.min_max(values).as_py().values()
                magnitudes[name] = max([magnitudes.get(name, 0), *(abs(x or 0) for x in extremes)])
                if null_count:
                    nullable.add(name)
    return {name: magnitudes[name] for name in nullable}


def _read_column(
    path: str,
    name: str,
    starts: np.ndarray,
    row_shape: tuple[int, ...],
    dtype: np.dtype,
    slices: tuple[slice, ...],
) -> np.ndarray:
    rows = slices[0]
    groups = range(starts.searchsorted(rows.start, "right") - 1, starts.searchsorted(rows.stop))
    with wrap_read_errors(path), fsspec.open(path) as raw:
        table = pq.ParquetFile(raw).read_row_groups(groups, [name], use_threads=False)
    column = table.column(0).slice(rows.start - starts[groups[0]], rows.stop - rows.start)
    if not row_shape:
        if column.null_count and dtype.kind in "iu":
            column = column.fill_null(pa.scalar(get_fill_value(dtype)))
        return column.to_numpy()
    lists = column.combine_chunks()
    if (lists.value_lengths().to_numpy(zero_copy_only=False) != row_shape[0]).any():
        raise InputError(f"{path}: the lists in the column {name!r} differ in length")
    return lists.flatten().to_numpy(zero_copy_only=False).reshape(-1, *row_shape)[:, slices[1]]
