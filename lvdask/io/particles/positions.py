"""Splitting a lazy vector of positions into columns."""

import dask.array as da
import numpy as np
import xarray as xr

from lvdask.datamodel.missing import compute_finite_range
from lvdask.datamodel.particles import get_position_columns
from lvdask.parallel.scheduling import compute_with_progress

_ROWS_PER_FOLD = 256


def split_vector(ds: xr.Dataset, name: str, compute_ranges: bool) -> tuple[xr.Dataset, list[str]]:
    """Replace a lazy vector of positions by views of its columns, and return their names.

    With `compute_ranges`, the vector is read once, and the encoding ``range`` of each column holds
    its finite minimum and maximum.
    """
    vector, columns = ds[name].variable, get_position_columns(ds, name)[0]
    if vector.dtype.kind not in "iuf":
        return ds, [name]
    rows = vector.transpose(columns[0].dims[0], ...).data.rechunk({1: -1})
    column_ranges = [None] * len(columns)
    if compute_ranges:
        block_ranges = rows.map_blocks(
            _compute_column_ranges, chunks=(2, len(columns)), meta=np.empty((0, 0))
        )
        (block_ranges,) = compute_with_progress("finding the box", block_ranges)
        column_ranges = np.stack(
            [block_ranges[::2].min(axis=0), block_ranges[1::2].max(axis=0)], axis=1
        ).tolist()
    split = {}
    for k, column in enumerate(columns):
        data = da.blockwise(
            _get_column_view, "i", rows, "ij", k, None, meta=np.empty(0, rows.dtype)
        )
        split[f"{name}[{k}]"] = xr.Variable(
            column.dims, data, column.attrs, {"range": column_ranges[k]}
        )
    return ds.drop_vars(name).assign(split), list(split)


def _get_column_view(blocks: list[np.ndarray], k: int) -> np.ndarray:
    return blocks[0][:, k]  # Dask's own indexing would copy


def _compute_column_ranges(rows: np.ndarray) -> np.ndarray:
    """Return the finite minimum and maximum of each column, shaped (2, columns)."""
    if rows.flags.c_contiguous and (folded_count := len(rows) // _ROWS_PER_FOLD * _ROWS_PER_FOLD):
        # NumPy reduces narrow arrays slowly along axis 0, so rows are first folded into wide ones.
        folded = rows[:folded_count].reshape(-1, _ROWS_PER_FOLD * rows.shape[1])
        candidates = np.concatenate(
            [folded.min(axis=0), folded.max(axis=0), rows[folded_count:].ravel()]
        )
        rows = candidates.reshape(-1, rows.shape[1]) if np.isfinite(candidates).all() else rows
    return np.stack([compute_finite_range(column) for column in rows.T], axis=1)
