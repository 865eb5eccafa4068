"""The coordinates, cell edges, periods and affine of a volume's axes."""

from collections.abc import Collection, Hashable
from typing import Any

import dask
import numpy as np
import xarray as xr

from lvdask.core.devices import Array, is_lazy, is_on_gpu, to_cpu
from lvdask.core.errors import InputError
from lvdask.datamodel.axes import get_period, infer_axis, is_latitude, is_longitude
from lvdask.datamodel.grid import Grid, Volume, get_dim_coordinate


def assign_cell_edges(dataset: xr.Dataset) -> xr.Dataset:
    """Copy the CF bounds of each 1-D coordinate ``c`` to coordinates ``c_lower`` and ``c_upper``.

    Unlike the bounds, these stay with a variable that is taken out of the Dataset.
    """
    edges = {}
    for name, coord in dataset.coords.items():
        bounds = dataset.variables.get(coord.attrs.get("bounds", coord.encoding.get("bounds")))
        if bounds is not None and bounds.shape == (*coord.shape, 2) and infer_axis(coord):
            for k, side in enumerate(("lower", "upper")):
                edges[f"{name}_{side}"] = (coord.dims, bounds[..., k].data)
    return dataset.assign_coords(edges)


def load_horizontal_coordinates(volume: Volume, grid: Grid) -> Volume:
    """Read the lazy coordinates that span one or two spatial dimensions.

    WRF repeats its longitudes and latitudes in every step. Those lose their pooled dimensions if
    the first and the last step are equal.
    """
    coords = {}
    for name, coord in volume.coords.items():
        pooled = [dim for dim in coord.dims if dim in grid.pooled]
        if pooled and coord.ndim > len(pooled) and infer_axis(coord) in ("x", "y"):
            ends = [to_cpu(coord.isel(dict.fromkeys(pooled, end))).variable for end in (0, -1)]
            first, last = dask.compute(*ends)
            coords[name] = first if first.equals(last) else coord.variable
        elif not pooled and 0 < coord.ndim <= 2 and is_lazy(coord.variable._data):
            coords[name] = coord.variable
    return volume.assign_coords(*dask.compute(coords)) if coords else volume


def get_cell_edges(volume: Any, coord: xr.DataArray, grid: Grid) -> tuple[Array, Array] | None:
    """Return the cell edges that `assign_cell_edges` stored, if they still match `coord`.

    xarray keeps them when it changes: after a change of units they no longer enclose it, and after
    thinning, coarsening or interpolation, no cell ends where the next begins.
    """
    edges = [volume.coords.get(f"{coord.name}_{side}") for side in ("lower", "upper")]
    if edges[0] is None or edges[1] is None:
        return None
    low, high = (expand_to_grid(edge, grid) for edge in edges)
    if coord.ndim > 1 or any(is_lazy(c.variable._data) for c in (coord, *edges)):
        return low, high
    values, widths = expand_to_grid(coord, grid).ravel(), (high - low).ravel()
    if is_angular := is_longitude(coord):  # cells and their edges may differ by 360 degrees
        widths = np.where(np.abs(widths) < 360, wrap_degrees(widths), widths)
    steps, centre_offsets = np.diff(low.ravel() + widths / 2), values - low.ravel() - widths / 2
    if is_angular:
        steps, centre_offsets = wrap_degrees(steps), wrap_degrees(centre_offsets)
    half = np.abs(widths) / 2
    is_disjoint = ~np.isclose(np.abs(steps), half[1:] + half[:-1], rtol=0.01, atol=0)
    is_stale = (np.abs(centre_offsets) > 1.01 * half).any() or (
        len(values) > 2 and is_disjoint.all()
    )
    return None if is_stale else (low, high)


def wrap_degrees(degrees: Array) -> Array:
    """Return differences of longitude between -180 and 180."""
    return degrees - 360 * np.rint(degrees / 360)


def find_axis_coordinate(
    volume: Any, grid: Grid, axis: str, curvilinear: bool, scaled_names: Collection[Hashable] = ()
) -> xr.DataArray:
    """Return the coordinate that best locates the points along ``"x"``, ``"y"`` or ``"z"``.

    A scale for a dimension of model levels, among `scaled_names`, replaces their derived heights.
    """
    if axis not in grid.axes:
        return xr.DataArray(0.0, name=axis)
    dim = grid.dims[grid.axes.index(axis)]
    dim_coord = get_dim_coordinate(volume, dim)
    candidates = [
        coord
        for coord in volume.coords.values()
        if dim in coord.dims
        and coord.name != dim
        and set(coord.dims) <= set(grid.dims)
        and coord.dtype.kind in "iuf"
        and infer_axis(coord) == axis
        and coord.attrs.get("level_dim") not in scaled_names
    ]
    # A Dataset attaches the coordinates of staggered grids too; the variable names its own.
    declared_names = str(volume.encoding.get("coordinates", "")).split()
    best = max(
        candidates,
        key=lambda c: (c.ndim, is_longitude(c) or is_latitude(c), c.name in declared_names),
        default=None,
    )
    has_units = dim in volume.coords and (
        dim_coord.attrs.get("units") not in (None, "", "1")
        or is_longitude(dim_coord)
        or is_latitude(dim_coord)
    )
    if best is not None and (not has_units or (curvilinear and best.ndim > 1)):
        return best
    return (
        dim_coord
        if dim_coord.dtype.kind in "iuf"
        else xr.DataArray(np.arange(dim_coord.size), dims=[dim], name=dim)
    )


def expand_to_grid(coord: xr.DataArray, grid: Grid) -> Array:
    """Return a coordinate as float64 on the host, with an axis for each of ``grid.dims``."""
    data = coord.variable.set_dims(grid.dims).data
    return (to_cpu(data) if is_on_gpu(data) else data).astype(np.float64)


def compute_signed_period(coord: xr.DataArray, values: Array, axis: int) -> float:
    """Return the signed change of a coordinate over one period of `axis`."""
    declared_period = get_period(coord)
    if is_lazy(values) or coord.ndim > 1:
        return declared_period or 0.0
    line = values.ravel()
    span = line[-1] - line[0]
    if len(line) < 2:
        return declared_period or 1.0
    step = (line[1] - line[0] + line[-1] - line[-2]) / 2
    # A region that is declared periodic repeats after its own length, not after 360.
    if declared_period is not None and declared_period - abs(span) < 2 * abs(step):
        return float(np.copysign(declared_period, span))
    return float(span + step)


def read_affine(volume: Any, attrs: dict[Hashable, Any], grid: Grid) -> np.ndarray | None:
    """Return the (3, 4) matrix that `attrs` state, with its columns in the order x, y, z."""
    if "affine" not in attrs:
        return None
    matrix = np.asarray(attrs["affine"], np.float64).ravel()
    dims = np.atleast_1d(attrs.get("affine_dims", list(grid.dims))).tolist()
    if matrix.size not in (12, 16) or not set(grid.dims) <= set(dims):
        raise InputError(
            f"the attribute 'affine' must be a 3 x 4 or 4 x 4 matrix, and 'affine_dims' must name "
            f"the dimensions of its columns, among them {grid.dims}"
        )
    rows = matrix[:12].reshape(3, 4)
    affine = np.zeros((3, 4))
    affine[:, 3] = rows[:, 3]
    for dim, axis in zip(grid.dims, grid.axes, strict=True):
        affine[:, "xyz".index(axis)] = rows[:, dims.index(dim)]
    for dim in dims:
        if dim in volume.coords and volume[dim].ndim == 0:  # a dimension reduced by indexing
            affine[:, 3] += rows[:, dims.index(dim)] * float(volume[dim])
    return affine
