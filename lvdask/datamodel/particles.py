"""The particle Dataset: conversion from other containers, and to a DataFrame."""

import os
from collections.abc import Hashable, Sequence
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from lvdask.core.devices import Array, is_lazy, to_cpu
from lvdask.core.errors import InputError
from lvdask.datamodel.alignment import align_rows
from lvdask.datamodel.axes import is_longitude
from lvdask.datamodel.box import AXES, Box
from lvdask.datamodel.frames import convert_extension_array, frame_to_dataset
from lvdask.datamodel.globe import (
    compute_geographic_centre,
    find_geographic_positions,
    is_in_degrees,
    project_to_metres,
)
from lvdask.datamodel.missing import RANGE_ATTRS, compute_finite_range, mask_invalid
from lvdask.datamodel.positions import find_position_columns, split_unit
from lvdask.parallel.scheduling import compute_with_progress

DIM = "particle"


_ID_NAMES = ("id", "ids", "particle_id", "particleids")


def as_particles(
    data: Any,
    box: Any = None,
    periodic: Any = None,
    *,
    positions: str | Sequence[str] | None = None,
) -> xr.Dataset:
    """Make a particle Dataset from an xarray Dataset, or from a pandas or Dask DataFrame.

    Lazy data stays lazy. Its positions are read once if there is no box, and a Dask DataFrame is
    read once to learn the lengths of its partitions.

    Parameters
    ----------
    data : xarray.Dataset, pandas.DataFrame or dask.dataframe.DataFrame
    box : (low, high), optional
        Each corner is one number, or one an axis. By default it comes from the attributes
        ``box_min`` and ``box_max``, or else is the extent of the positions.
    periodic : bool, sequence of bool or str, optional
        For all axes, for each, or their names, as in ``"xy"``. By default it comes from the
        attribute ``periodic``, or else is False.
    positions : str or sequence of str, optional
        One vector variable, or two or three scalar ones. By default ``x``, ``y`` and ``z`` in
        either case, or a usual name such as ``position``, ``pos_x``, ``Points:0`` or ``x (mm)``.
        Without a box, longitude and latitude become metres as in `open_particles`, from the
        attributes ``origin_longitude`` and ``origin_latitude`` or else from their middle.

    Returns
    -------
    xarray.Dataset
        With the dimension ``particle``, the coordinates ``x``, ``y``, ``z`` (in 3-D) and ``id``
        (where known), and the attributes ``box_min``, ``box_max`` and ``periodic``.

    Examples
    --------
    >>> import pandas as pd
    >>> table = pd.DataFrame({"X": [0.1, 0.7], "Y": [0.2, 0.4], "heat": [3.0, 4.0]})
    >>> ds = lv.as_particles(table, box=(0, 1), periodic="x")
    >>> list(ds.coords), ds.attrs["periodic"].tolist()
    (['x', 'y'], [1, 0])
    """
    ds = as_dataset(data)
    if box is None and "box_min" not in ds.attrs:
        ds, positions = _convert_degrees(ds, positions)
    ds = normalise_particles(ds, positions)
    axes = get_axis_names(ds)
    domain = Box.from_attrs(ds.attrs, len(axes), box, periodic)
    is_extent = not domain.known or (box is None and "box_is_extent" in ds.attrs)
    # A known box is checked against lazy positions later, when they are read.
    if not domain.known or all(ds[axis].variable._in_memory for axis in axes):
        bounds = compute_bounds([ds[axis].data for axis in axes])
        if not domain.known:
            domain = Box.from_attrs({}, len(axes), bounds.T, False)
        for axis, (lowest, highest) in enumerate(bounds):
            domain.check_fits(axis, lowest, highest)
    ds = ds.assign_attrs(domain.attrs(), box_is_extent=1)
    if not is_extent:
        del ds.attrs["box_is_extent"]
    return ds


def to_dataframe(ds: xr.Dataset) -> Any:
    """Return particles as a lazy Dask DataFrame, on the host, with a column for each component.

    Parameters
    ----------
    ds : xarray.Dataset

    Returns
    -------
    dask.dataframe.DataFrame

    Examples
    --------
    >>> list(lv.to_dataframe(lv.datasets.halos(1000)).columns)
    ['x', 'y', 'z', 'id', 'velocity_x', 'velocity_y', 'velocity_z', 'in_halo']
    """
    ds = to_cpu(normalise_particles(ds))
    names = dict.fromkeys([*get_axis_names(ds), *ds.coords, *ds.data_vars])
    columns = split_variables(ds, [name for name in names if DIM in ds[name].dims and name != DIM])
    return xr.Dataset(columns).unify_chunks().to_dask_dataframe().drop(columns=DIM)


def split_components(
    ds: xr.Dataset, name: Hashable, rows: Sequence[Hashable] = (DIM,)
) -> dict[str, xr.Variable]:
    """Return a variable as named columns, which have the dimensions `rows` alone."""
    variable = ds.variables[name].to_base_variable()
    others = [dim for dim in variable.dims if dim not in rows]
    columns = {}
    for index in np.ndindex(*(ds.sizes[dim] for dim in others)):
        selection = dict(zip(others, index, strict=True))
        labels = [
            str(ds.indexes[dim][k] if dim in ds.xindexes else k) for dim, k in selection.items()
        ]
        columns["_".join([str(name), *labels])] = variable.isel(selection)
    return columns


def split_variables(
    ds: xr.Dataset, names: Sequence[Hashable], rows: Sequence[Hashable] = (DIM,)
) -> dict[str, xr.Variable]:
    """Return the `split_components` of several variables."""
    columns = {}
    for name in names:
        for label, column in split_components(ds, name, rows).items():
            if label in columns:
                raise InputError(f"two columns would be named {label!r}: rename one variable")
            columns[label] = column
    return columns


def as_steps(series: Any) -> Sequence[xr.Dataset]:
    """Return a sequence of time steps as it is, and one snapshot as a sequence of one."""
    steps = series if isinstance(series, Sequence) and not isinstance(series, str) else [series]
    if isinstance(steps, list | tuple) and any(isinstance(s, str | os.PathLike) for s in steps):
        raise InputError(
            "the steps are file names: open them with lv.open_particle_series or lv.open_particles"
        )
    if isinstance(steps, list | tuple) and len(set(map(_get_origin, steps)) - {None}) > 1:
        raise InputError(
            "the steps have different origins on the globe: open them as one series, "
            "or give each the same attributes origin_longitude and origin_latitude before "
            "lv.as_particles"
        )
    if len(steps) == 0:
        raise InputError("there are no particles: the sequence of steps is empty")
    return steps


def create_step_coords(
    steps: Sequence[xr.Dataset], indices: Sequence[int] | None = None
) -> dict[str, Any]:
    """Return the coordinate ``step``, and ``time`` if each of the steps states one."""
    indices = range(len(steps)) if indices is None else indices
    times = []
    for ds in (steps[k] for k in indices):
        variable = getattr(ds, "variables", {}).get("time")
        attr_time = ds.attrs.get("time", ds.attrs.get("Time")) if hasattr(ds, "attrs") else None
        if variable is not None and variable.ndim == 0:
            times.append(to_cpu(xr.DataArray(variable)).variable.compute())
        elif attr_time is not None and np.size(attr_time) == 1:
            times.append(xr.Variable((), np.ravel(attr_time)[0]))
    if len(times) < len(indices):
        return {"step": list(indices)}
    time = xr.Variable.concat(times, "step")
    order = pd.Index(time.values)
    if order.dtype != "str" and not (
        order.is_monotonic_increasing or order.is_monotonic_decreasing
    ):
        raise InputError(f"the steps are out of order: their times are {order.tolist()}")
    return {"step": list(indices), "time": time}


def label_particle_array(
    ds: xr.Dataset, values: Array, name: str, *other_dims: str
) -> xr.DataArray:
    """Label a result with the coordinates of the particles."""
    coords = ds.drop_dims([dim for dim in ds.dims if dim != DIM]).coords
    return xr.DataArray(values, coords, (DIM, *other_dims), name)


def get_particle_values(
    ds: xr.Dataset, source: Any, values: Any, name: str, kinds: str
) -> xr.Variable:
    """Return the argument `name`, an array or the name of a variable, as one value a particle.

    `ds` is `source` normalised, and `kinds` are the NumPy kinds of dtype that are allowed.
    """
    if isinstance(values, str):
        if values not in ds.variables:
            raise InputError(f"{name}: there is no {values!r} among {_format_variable_names(ds)}")
        values = ds[values].variable
    values = align_rows(source if isinstance(values, pd.Series) else ds, values, name)
    if values.shape != (ds.sizes[DIM],) or values.dtype.kind not in kinds:
        expected = {"b": "True or False", "biu": "a whole number"}.get(kinds, "a number")
        are_labels = kinds == "b" and values.ndim == 1 and values.dtype.kind in "iu"
        raise InputError(
            f"{name} must be {expected} for each of the {ds.sizes[DIM]:,} particles, "
            f"not {values.dtype} shaped {values.shape}"
            + "; of labels, choose one, as in labels == 1"
            * are_labels
        )
    return xr.Variable(DIM, values)


def get_axis_names(ds: xr.Dataset) -> list[str]:
    """Return the names of the position coordinates of a particle Dataset."""
    return [axis for axis in AXES if axis in ds.coords and ds.variables[axis].dims == (DIM,)]


def normalise_particles(data: Any, positions: str | Sequence[str] | None = None) -> xr.Dataset:
    """Give `data` the names of a particle Dataset, and check it, without reading its values."""
    ds = _mask_invalid_values(as_dataset(data))
    columns, sources = get_position_columns(ds, positions)
    dims = {column.dims for column in columns}
    if len(dims) > 1:
        raise InputError(
            f"the positions {', '.join(sources)} lie along different dimensions; "
            "data on a grid is opened with lv.open_volume"
        )
    (position_dims,) = dims
    if len(position_dims) != 1:
        raise InputError(
            f"positions must be one-dimensional, but have the dimensions {position_dims}: "
            "choose one step with .isel, or with step= when opening a file"
        )
    _check_positions(columns, sources)
    ds = ds.drop_vars(sources)
    # Such as a depth z beside the positions lon and lat, which must not be mistaken for a position.
    ds = ds.rename_vars({axis: f"{axis}_value" for axis in AXES if axis in ds.variables})
    if position_dims[0] != DIM:
        ds = (
            ds.assign_coords({"__length": columns[0]})
            .rename({position_dims[0]: DIM})
            .drop_vars("__length")
        )
    ds = ds.assign_coords(
        {axis: _set_particle_dim(column) for axis, column in zip(AXES, columns, strict=False)}
    )
    names = {str(name).lower(): name for name, v in ds.variables.items() if v.dims == (DIM,)}
    ids = "id" if "id" in ds.variables else next((names[n] for n in _ID_NAMES if n in names), None)
    if ids is not None:
        ds = ds.rename_vars({ids: "id"}).set_coords("id")
    return ds.transpose(DIM, ...)


def find_positions(ds: xr.Dataset, requested: str | Sequence[str] | None) -> list[str]:
    """Return the names of the positions: those given, usual ones, or longitude and latitude."""
    if not requested and get_axis_names(ds)[:2] != ["x", "y"]:
        requested = find_position_columns(map(str, ds.variables)) or find_geographic_positions(ds)
    return get_position_columns(ds, requested)[1]


def get_position_columns(
    ds: xr.Dataset, positions: str | Sequence[str] | None
) -> tuple[list[xr.Variable], list[str]]:
    """Return the position along each axis, and the names of the variables that they come from."""
    sources = [positions] if isinstance(positions, str) else list(positions or _find_positions(ds))
    if missing := [name for name in sources if name not in ds.variables]:
        raise InputError(f"there is no {missing[0]!r} among {_format_variable_names(ds)}")
    if len(sources) in (2, 3):
        columns = [ds.variables[name].to_base_variable().copy(deep=False) for name in sources]
        for name, column in zip(sources, columns, strict=True):
            if unit := split_unit(name)[1]:
                column.attrs.setdefault("units", unit)
        return columns, sources
    vector = ds[sources[0]].variable
    vector_dims = [dim for dim in vector.dims if dim != DIM and vector.sizes[dim] in (2, 3)]
    if len(sources) > 1 or vector.ndim < 2 or not vector_dims:
        raise InputError(f"positions must have 2 or 3 components, and {sources} does not")
    return [
        vector.isel({vector_dims[-1]: k}) for k in range(vector.sizes[vector_dims[-1]])
    ], sources


def _convert_degrees(
    ds: xr.Dataset, positions: str | Sequence[str] | None
) -> tuple[xr.Dataset, list[str]]:
    """Return the Dataset and the names of its positions, in metres if they were in degrees."""
    names = find_positions(ds, positions)
    is_list = len({ds[name].dims for name in names}) == 1 == ds[names[0]].ndim
    if not (is_list and ds[names[0]].size and is_in_degrees(ds, names)):
        return ds, names
    ds = _mask_invalid_values(ds)
    return project_to_metres(
        ds, names, _get_origin(ds) or compute_geographic_centre(ds, names)
    ), list(AXES)


def _get_origin(ds: xr.Dataset) -> tuple[float, float] | None:
    attrs = getattr(ds, "attrs", {})
    if "origin_longitude" in attrs and "origin_latitude" in attrs:
        return float(attrs["origin_longitude"]), float(attrs["origin_latitude"])
    return None


def _mask_invalid_values(ds: xr.Dataset) -> xr.Dataset:
    """Mask what xarray leaves when it opens a file: valid ranges and unwritten values."""
    masked = {
        name: mask_invalid(variable)
        for name, variable in ds.variables.items()
        if ("source" in variable.encoding or not variable.attrs.keys().isdisjoint(RANGE_ATTRS))
        and name not in ds.xindexes
        # Files often state -180 to 180 for longitudes that run from 0 to 360.
        and not is_longitude(ds[name])
    }
    return ds.assign(masked) if masked else ds


def _set_particle_dim(column: xr.Variable) -> xr.Variable:
    column = column.copy(deep=False)
    column.dims = (DIM,)
    return column


def _find_positions(ds: xr.Dataset) -> list[str]:
    if get_axis_names(ds)[:2] == ["x", "y"]:  # already normalised, so Z is not a position
        return [axis for axis in AXES if axis in ds.variables]
    vector_names = [str(name) for name, variable in ds.variables.items() if variable.ndim > 1]
    if names := find_position_columns(map(str, ds.variables), vector_names):
        return names
    raise InputError(
        f"found no coordinates x and y among {_format_variable_names(ds)}: "
        "name them with positions="
    )


def _check_positions(columns: list[xr.Variable], sources: list[str]) -> None:
    if columns[0].size == 0:
        raise InputError("there are no particles")
    if any(column.dtype.kind not in "iuf" for column in columns):
        raise InputError(f"the positions {', '.join(sources)} must be numbers")
    units = {str(column.attrs["units"]) for column in columns if "units" in column.attrs}
    if len({unit.removesuffix("_east").removesuffix("_north") for unit in units}) > 1:
        raise InputError(
            f"the positions have different units ({', '.join(sorted(units))}), which no distance "
            "can mix: convert them to one"
        )


def _format_variable_names(ds: xr.Dataset) -> str:
    return ", ".join(map(str, ds.variables)) or "no variables"


def as_dataset(data: Any) -> xr.Dataset:
    """Return a Dataset or a DataFrame as a Dataset of plain arrays."""
    if isinstance(data, xr.Dataset):
        # Dask cannot chunk pandas' own arrays, which `to_xarray` leaves in a Dataset.
        extended = {
            name: convert_extension_array(variable)
            for name, variable in data.variables.items()
            if not isinstance(variable.dtype, np.dtype) and name not in data.xindexes
        }
        return data.assign(extended) if extended else data
    if not hasattr(data, "columns"):
        remedy = "a file is opened with lv.open_particles"
        if isinstance(data, Sequence) and not isinstance(data, str):
            remedy = "of a series, pass one step, such as series[0]"
        raise InputError(
            f"particles must be an xarray Dataset or a DataFrame, not {type(data).__name__}; "
            + remedy
        )
    return frame_to_dataset(data, DIM)


def _compute_range_array(values: Array) -> np.ndarray:
    return np.array(compute_finite_range(values))


def compute_bounds(columns: list[Array]) -> np.ndarray:
    """Return the lowest and highest finite value of each column."""
    ends = [
        da.map_blocks(_compute_range_array, column, chunks=(2,), meta=np.empty(0))
        if is_lazy(column)
        else _compute_range_array(column)
        for column in columns
    ]
    ranges = compute_with_progress("finding the box", *ends)
    bounds = np.array([(pairs[::2].min(), pairs[1::2].max()) for pairs in ranges])
    if not np.isfinite(bounds).all():
        raise InputError("there are no particles with a position: all are NaN or infinite")
    return bounds
