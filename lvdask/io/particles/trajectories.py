"""Time steps inside one labelled file, and CF trajectories with varying sets of particles."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from lvdask.core.errors import InputError
from lvdask.datamodel.globe import is_in_degrees
from lvdask.datamodel.particles import DIM, find_positions, get_position_columns
from lvdask.io.arrays.lazy import chunk_dataset
from lvdask.io.particles.amber import apply_amber_cell
from lvdask.parallel.scheduling import compute_with_progress

_STEP_NAMES = ("time", "step", "frame", "t", "obs", "snapshot", "iteration")
_BLOCK_VALUES = 2**22
_MAX_CHUNK_ROWS = 2**19


def split_dataset_steps(
    ds: xr.Dataset, positions: Sequence[str] | None, token: str
) -> list[Callable[[], xr.Dataset]]:
    """Return a function for each step in `ds`, which selects it. `token` is a hash of `ds`."""
    if ds.attrs.get("parcels_mesh") == "flat":
        ds = _relabel_flat_parcels_mesh(ds)
    names = find_positions(ds, positions)
    dims = get_position_columns(ds, names)[0][0].dims
    if any(ds[name].dims != ds[names[0]].dims for name in names):
        return [lambda: ds]  # a grid, which `normalise_particles` rejects
    if len(dims) == 1 and (count_name := _find_particle_count(ds, dims[0])):
        return _split_by_particle_count(ds, count_name, dims[0])
    feature_type = ds.attrs.get("featureType", ds.attrs.get("feature_type"))
    is_trajectory = str(feature_type).strip().lower() == "trajectory"
    step_dims = _find_step_dims(ds, dims, is_trajectory)
    has_steps = len(dims) == 2 and len(step_dims) == 1
    is_lagrangian = is_trajectory or (has_steps and is_in_degrees(ds, names))
    if is_lagrangian and len(names) > 1 and (has_steps or len(dims) == 1):
        return _split_trajectories(
            _assign_trajectory_ids(ds, dims), names, (step_dims or dims)[0], token
        )
    if has_steps:
        return [
            functools.partial(_select_step, ds, step_dims[0], k)
            for k in range(ds.sizes[step_dims[0]])
        ]
    return [functools.partial(apply_amber_cell, ds)]


def _select_step(ds: xr.Dataset, dim: Hashable, step: int) -> xr.Dataset:
    ds = ds.isel({dim: step})
    if dim in ds.variables and "time" not in ds.variables and _is_time(ds[dim].variable):
        ds = ds.assign_coords(time=ds[dim].variable)
    return apply_amber_cell(ds)


def _is_time(variable: xr.Variable) -> bool:
    """Return whether `variable` is a CF time coordinate, by its dtype, units or attributes."""
    units = variable.attrs.get("units", variable.encoding.get("units", ""))
    return variable.dtype.kind == "M" or " since " in str(units) or _is_time_axis(variable)


def _is_time_axis(variable: xr.Variable) -> bool:
    return variable.attrs.get("axis") == "T" or variable.attrs.get("standard_name") == "time"


def _find_time(ds: xr.Dataset, dims: Sequence[Hashable]) -> Hashable | None:
    """Return the name of the time coordinate that has exactly the dimensions `dims`."""
    candidates = [
        name
        for name, variable in ds.variables.items()
        if set(variable.dims) == set(dims) and (name == "time" or _is_time(variable))
    ]
    return max(
        candidates,
        key=lambda name: (name == "time", _is_time_axis(ds[name].variable), name in ds.coords),
        default=None,
    )


def _find_step_dims(
    ds: xr.Dataset, dims: tuple[Hashable, ...], is_trajectory: bool
) -> list[Hashable]:
    """Return those of the dimensions of the positions along which time advances."""
    step_dims = [
        dim for dim in dims if str(dim).lower() in _STEP_NAMES or _is_time(ds[dim].variable)
    ]
    if step_dims or len(dims) != 2:
        return step_dims
    # A time along the instance dimension, such as that of release, does not make it a step.
    instance_dims = {
        variable.dims[0]
        for variable in ds.variables.values()
        if variable.attrs.get("cf_role") == "trajectory_id" and variable.dims
    }
    if is_trajectory and instance_dims:
        return [dim for dim in dims if dim not in instance_dims]
    step_dims = [dim for dim in dims if _find_time(ds, [dim]) is not None]
    # CF puts the instance dimension first.
    return [dims[1]] if is_trajectory and len(step_dims) != 1 else step_dims


def _find_particle_count(ds: xr.Dataset, row_dim: Hashable) -> Hashable | None:
    """Return the variable with the row count of each step, as GNOME and LADiM write it."""
    for name, variable in ds.variables.items():
        is_count = name == "particle_count" or "ragged_row_count" in variable.attrs
        if is_count and variable.ndim == 1 and row_dim not in variable.dims:
            return name
    return None


def _read_row_offsets(ds: xr.Dataset, count_name: Hashable, row_dim: Hashable) -> np.ndarray:
    """Return the offsets of the rows of a ragged array. A NaN or negative count is unwritten."""
    counts = np.nan_to_num(ds[count_name].to_numpy()).astype(np.int64).clip(0)
    if counts.sum() > ds.sizes[row_dim]:
        raise InputError(
            f"the counts in {count_name!r} add up to {counts.sum():,}, but the dimension "
            f"{row_dim!r} has {ds.sizes[row_dim]:,} rows"
        )
    return np.concatenate([[0], np.cumsum(counts)])


def _split_by_particle_count(
    ds: xr.Dataset, count_name: Hashable, row_dim: Hashable
) -> list[Callable[[], xr.Dataset]]:
    (step_dim,) = ds[count_name].dims
    offsets = _read_row_offsets(ds, count_name, row_dim)
    ds = ds.drop_vars([count_name])
    if row_dim != DIM:  # LADiM's table of all particles that were ever released
        ds = ds.drop_dims(DIM, errors="ignore")
    if "pid" in ds.variables and "id" not in ds.variables:
        ds = ds.rename_vars(pid="id")

    def select_step(step: int) -> xr.Dataset:
        rows = ds.isel({row_dim: slice(*offsets[step : step + 2].tolist())})
        return _select_step(rows, step_dim, step) if step_dim in rows.dims else rows

    return [
        functools.partial(select_step, step) for step in np.flatnonzero(np.diff(offsets)).tolist()
    ]


def _relabel_flat_parcels_mesh(ds: xr.Dataset) -> xr.Dataset:
    """On a flat mesh Parcels writes lengths, and still labels them as degrees."""
    ds = ds.rename_vars(
        {old: new for old, new in (("lon", "x"), ("lat", "y")) if old in ds.variables}
    )
    for axis in set("xyz") & set(ds.variables):
        ds[axis].attrs = {}
    return ds


def _assign_trajectory_ids(ds: xr.Dataset, dims: tuple[Hashable, ...]) -> xr.Dataset:
    """Give each trajectory an ``id``, and broadcast it to the rows of a ragged file."""
    roles = [name for name, v in ds.variables.items() if v.attrs.get("cf_role") == "trajectory_id"]
    id_name = next(iter(roles), "trajectory" if "trajectory" in ds.variables else None)
    if id_name is not None and "id" not in ds.variables:
        ids = ds[id_name].variable.to_base_variable()
        ds = ds.drop_vars([id_name]).assign_coords(id=ids)
    for name, variable in ds.variables.items():
        # Rows that were reserved and never written belong to no trajectory.
        if variable.attrs.get("sample_dimension") in dims:
            offsets = _read_row_offsets(ds, name, dims[0])
            instance_dim, rows = (
                variable.dims[0],
                np.repeat(np.arange(variable.size), np.diff(offsets)),
            )
            ds = ds.isel({dims[0]: slice(len(rows))})
        elif "instance_dimension" in variable.attrs:
            instance_dim, rows = variable.attrs["instance_dimension"], variable.to_numpy()
            if not (is_used := (rows >= 0) & (rows < ds.sizes.get(instance_dim, np.inf))).all():
                ds = ds.isel({dims[0]: np.flatnonzero(is_used)})
            rows = rows[is_used].astype(np.int64)
        else:
            continue
        rows = ds["id"].to_numpy()[rows] if "id" in ds.variables else rows
        ds = ds.drop_vars([name]).drop_dims([instance_dim], errors="ignore")
        return ds.assign_coords(id=(dims[0], rows))
    return ds


def _split_trajectories(
    ds: xr.Dataset, names: list[str], dim: Hashable, token: str
) -> list[Callable[[], xr.Dataset]]:
    dims = ds[names[0]].dims
    ds = ds.drop_indexes([name for name in dims if name in ds.xindexes])
    time_name = _find_time(ds, dims) or _find_time(ds, [dim])
    if time_name not in (None, "time"):
        ds = ds.rename_vars({"time": "time_value"} if "time" in ds.variables else {})
        ds = ds.rename_dims({"time": "time_index"} if "time" in ds.dims else {})
        dims = ds[names[0]].dims
        dim = "time_index" if dim == "time" else dim
        ds = ds.rename_vars({time_name: "time"})
    select = functools.partial(_select_active_particles, ds, names, dim, token)
    if time_name is None or set(ds["time"].dims) != set(dims):
        if len(dims) == 1:
            return [lambda: ds]
        return [functools.partial(select, k, k, None) for k in range(ds.sizes[dim])]
    # Each particle counts observations from its own release, so a step is a time, not a column.
    sizes = {
        d: -1 if d == dim and len(dims) > 1 else _choose_chunk_rows(ds.sizes[dim], dims)
        for d in dims
    }
    time = chunk_dataset(ds[["time"]], sizes, token)["time"].transpose(..., dim).data
    starts = np.cumsum([0, *time.chunks[-1]])
    blocks = np.ndenumerate(time.to_delayed())
    calls = [dask.delayed(_find_time_spans)(block, starts[index[-1]]) for index, block in blocks]
    spans = pd.concat(compute_with_progress("reading times", *calls)).groupby(level=0)
    first, last = spans["min"].min(), spans["max"].max()
    times = first.index.to_numpy()
    return [functools.partial(select, *span) for span in zip(first, last, times, strict=True)]


def _choose_chunk_rows(column_count: int, dims: tuple[Hashable, ...]) -> int:
    return max(_BLOCK_VALUES // (column_count if len(dims) > 1 else 1), 1)


def _find_time_spans(time: np.ndarray, start: int) -> pd.DataFrame:
    """Return the first and last column in which each time occurs."""
    columns = np.broadcast_to(start + np.arange(time.shape[-1]), time.shape)
    return pd.Series(columns.ravel()).groupby(time.ravel()).agg(["min", "max"])


def _select_active_particles(
    ds: xr.Dataset, names: list[str], dim: Hashable, token: str, first: int, last: int, time: Any
) -> xr.Dataset:
    """Return the particles that have a position in the given columns, at `time` if it is given."""
    dims = (*(d for d in ds[names[0]].dims if d != dim), dim)
    ds = ds.isel({dim: slice(first, last + 1)})
    sizes = {dims[0]: min(_choose_chunk_rows(ds.sizes[dim], dims), _MAX_CHUNK_ROWS)}
    ds = chunk_dataset(ds, sizes, f"{token}-{first}-{last}")
    is_active: Any = functools.reduce(
        np.logical_and, (np.isfinite(ds[name].variable) for name in names)
    )
    if time is not None:
        is_active = is_active & (ds["time"].variable == time)
    mask = is_active.transpose(*dims).data
    counts = mask.map_blocks(
        _count_selected, chunks=(1,), drop_axis=list(range(1, len(dims))), dtype=int
    )
    counts = tuple(compute_with_progress("finding particles", counts)[0].tolist())
    variables: dict[Hashable, xr.Variable] = {}
    for name, variable in ds.variables.items():
        if name == "time" and time is not None:
            variables[name] = xr.Variable((), time, variable.attrs)
        elif dims[0] not in variable.dims:
            variables[name] = variable.isel({dim: 0}, missing_dims="ignore")
        elif set(variable.dims) <= set(dims):
            data = variable.set_dims({d: ds.sizes[d] for d in dims}).data.rechunk(mask.chunks)
            selected = da.map_blocks(
                _apply_mask,
                data,
                mask,
                chunks=(counts,),
                drop_axis=list(range(1, len(dims))),
                meta=np.empty(0, data.dtype),
            )
            variables[name] = xr.Variable(DIM, selected, variable.attrs)
    # Masking made flags floats; as coordinates, they are not used as input to models.
    labels = [n for n, v in variables.items() if n in ds.coords or "flag_meanings" in v.attrs]
    return xr.Dataset(variables, attrs=ds.attrs).set_coords([*labels, *{"time"} & set(variables)])


def _count_selected(mask: np.ndarray) -> np.ndarray:
    return np.array([mask.sum()])


def _apply_mask(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return values[mask]
