"""Tables in long format, with one row for each particle and time step."""

import functools
import itertools
import re
from collections.abc import Callable

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from lvdask.core.errors import InputError
from lvdask.datamodel.particles import DIM
from lvdask.datamodel.positions import split_unit
from lvdask.io.arrays.lazy import chunk_dataset
from lvdask.parallel.chunking import CHUNK_ROWS
from lvdask.parallel.scheduling import compute_with_progress

# Patterns for names in lower case, without unit and separators, in order of preference.
_STEP_PATTERNS = ("time|t", "frame|(time)?step|iteration|snapshot", "timestamp|date(time)?")
_ID_PATTERNS = ("ids?|particle(ids?|identifier)?", "(track|trajectory)(id)?")
_SAMPLE_ROWS = 256

type ReadParts = Callable[[], list[xr.Dataset]]


def split_table_steps(parts: list[xr.Dataset], token: str) -> list[ReadParts]:
    """Return a reader for each step. A table has several if its particles recur in time."""
    step_names, id_names = (_match_columns(parts[0], p) for p in (_STEP_PATTERNS, _ID_PATTERNS))
    for step_name, id_name in itertools.product(step_names, id_names):
        if not all(name in part.variables for part in parts for name in (step_name, id_name)):
            continue
        steps, ids = (_join_column(parts, name, token) for name in (step_name, id_name))
        if not _has_recurring_ids(steps, ids):
            continue
        values = pd.Series(compute_with_progress("reading times", steps)[0])
        rows_by_step = values.groupby(values).indices
        if 2 * len(rows_by_step) > len(values):
            continue  # each particle has its own times, so that no step holds several
        if missing_count := int(values.isna().sum()):
            raise InputError(
                f"{missing_count:,} rows have no {step_name!r}, so they are in no step"
            )
        # Text need not sort in order of time, so it keeps the order of the file.
        groups = sorted(
            rows_by_step.values(),
            key=lambda rows: rows[0] if steps.dtype.kind in "OU" else values.iloc[rows[0]],
        )
        return [
            functools.partial(_select_step, parts, rows, step_name, id_name, values.array[rows[0]])
            for rows in groups
        ]
    return [lambda: [part.copy() for part in parts]]


def read_single_step(read: ReadParts, token: str) -> list[xr.Dataset]:
    """Read a table that is one step of a series of files."""
    steps = split_table_steps(read(), token)
    if len(steps) > 1:
        raise InputError(f"the table holds {len(steps)} steps: open it without other files")
    return steps[0]()


def _match_columns(table: xr.Dataset, patterns: tuple[str, ...]) -> list[str]:
    keys = {
        str(name): re.sub(r"[\W_]", "", split_unit(str(name))[0].lower())
        for name, column in table.variables.items()
        if column.dims == (DIM,)
    }
    return [name for p in patterns for name, key in keys.items() if re.fullmatch(p, key)]


def _join_column(parts: list[xr.Dataset], name: str, token: str) -> da.Array:
    tables = [xr.Dataset({"column": part[name].variable.to_base_variable()}) for part in parts]
    return da.concatenate(
        [
            chunk_dataset(table, {DIM: CHUNK_ROWS}, f"{token}-{name}-{index}")["column"].data
            for index, table in enumerate(tables)
            if table.sizes[DIM]
        ]
        or [da.zeros(0)]
    )


def _has_recurring_ids(steps: da.Array, ids: da.Array) -> bool:
    """Return whether most of the first identifiers recur, and never within one step."""
    (first_ids,) = compute_with_progress("reading identifiers", ids[:_SAMPLE_ROWS])
    is_sampled = ids.map_blocks(functools.partial(np.isin, test_elements=first_ids), dtype=bool)
    columns = compute_with_progress("reading identifiers", ids[is_sampled], steps[is_sampled])
    sample = pd.DataFrame(dict(zip(("id", "step"), columns, strict=True))).dropna()
    return bool(2 * sample["id"].duplicated(keep=False).sum() > len(sample) > 0) and not any(
        sample.duplicated()
    )


def _select_step(
    parts: list[xr.Dataset], rows: np.ndarray, step_name: str, id_name: str, value: object
) -> list[xr.Dataset]:
    offsets = np.cumsum([0, *(part.sizes[DIM] for part in parts)])
    selected = []
    for part, (start, stop) in zip(parts, itertools.pairwise(offsets), strict=True):
        if not len(indices := rows[slice(*np.searchsorted(rows, [start, stop]))] - start):
            continue
        time = xr.Variable((), value, part[step_name].attrs)
        part = part.drop_vars(step_name).isel({DIM: indices}).copy()
        if "id" not in part.variables:
            ids = part[id_name].variable.to_base_variable()
            part = part.drop_vars(id_name).assign_coords(id=ids)
        for column in part.variables.values():
            column.encoding.pop("blocks", None)  # the row groups of the whole file
        selected.append(part.assign_coords({step_name if "time" in part else "time": time}))
    return selected
