"""The volume data model: which dimensions are spatial, and which of those are periodic.

A volume is any DataArray or Dataset with two or three spatial dimensions. A method starts with::

    grid = find_grid(volume, spatial_dims, periodic)
    volume = grid.trim(volume)            # a repeated 360-degree column counts once
    data = get_data(decode_values(volume))  # NumPy, CuPy or Dask; nothing is read

and then uses `lvdask.parallel.halos` for chunks and `lvdask.datamodel.geometry` for sizes.
"""

import dataclasses
import functools
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from lvdask.core.devices import Array, is_lazy, is_on_gpu, to_cpu, to_gpu, to_numpy
from lvdask.core.errors import InputError
from lvdask.datamodel.axes import get_period, infer_axis, is_latitude, is_longitude, is_pooled
from lvdask.datamodel.gaps import find_gaps, find_region_start
from lvdask.datamodel.missing import RANGE_ATTRS, mask_invalid
from lvdask.parallel.chunking import choose_file_chunk_shape

Volume = TypeVar("Volume", xr.DataArray, xr.Dataset)
type Dims = Sequence[Hashable] | None
type Periodic = bool | str | Sequence[Hashable] | None


_SAMPLED_ROW_COUNT = 17
_UNDECODED_ATTRS = {"_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned"}
_UNSTRUCTURED_NAMES = (
    r"(n_?|n?mesh\w*_n?)?(cell|node|nod2|face|vert(ex|ices)|ele|elem(ent)?)s?|ncol"
)


@dataclasses.dataclass(frozen=True)
class Grid:
    """How the dimensions of a volume relate to space. The first four fields are parallel tuples.

    Attributes
    ----------
    dims : tuple
        The two or three spatial dimensions, in the array's own order.
    axes : tuple of str
        ``"x"``, ``"y"`` or ``"z"`` for each of them.
    periodic : tuple of bool
        Whether the last point, after `trim`, is followed by the first.
    repeated : tuple of int
        How many points at the end repeat those at the start, as 360 degrees repeats 0.
    pooled : tuple
        The other dimensions, such as time or member, in the array's own order.
    starts : tuple of (dimension, index)
        The start of a region that wraps around the ends of its longitude axis.
    """

    dims: tuple[Hashable, ...]
    axes: tuple[str, ...]
    periodic: tuple[bool, ...]
    repeated: tuple[int, ...]
    pooled: tuple[Hashable, ...]
    starts: tuple[tuple[Hashable, int], ...] = ()

    def trim(self, volume: Volume) -> Volume:
        """Drop the repeated points, and roll a wrapped region into one contiguous piece."""
        slices = {dim: slice(-n) for dim, n in zip(self.dims, self.repeated, strict=True) if n}
        slices = {dim: cut for dim, cut in slices.items() if dim in volume.dims}
        shifts = {dim: -start for dim, start in self.starts if dim in volume.dims}
        volume = volume.isel(slices) if slices else volume
        return volume.roll(shifts, roll_coords=True) if shifts else volume

    def include_pooled(self, dims: Sequence[Hashable]) -> "Grid":
        """Return a grid on all of `dims`, in which pooled dimensions have the axis ``""``.

        Its geometry may vary along them, as levels do that follow the sea surface.
        """
        rows = zip(self.axes, self.periodic, self.repeated, strict=True)
        spatial = dict(zip(self.dims, rows, strict=True))
        axes, periodic, repeated = zip(*(spatial.get(d, ("", False, 0)) for d in dims), strict=True)
        return Grid(tuple(dims), axes, periodic, repeated, (), self.starts)


def find_grid(
    volume: xr.DataArray | xr.Dataset, spatial_dims: Dims = None, periodic: Periodic = None
) -> Grid:
    """Infer the `Grid` of a volume from its labels.

    Its values are not read. To see whether it wraps, a few rows of a lazy longitude are, unless
    `periodic` is False.

    Parameters
    ----------
    volume : xarray.DataArray or xarray.Dataset
        A Dataset is represented by its variable with the most dimensions.
    spatial_dims : sequence of names, optional
        By default the attribute ``spatial_dims``, which `lvdask.open_volume` sets on request; else
        the dimensions that CF attributes or usual names mark; else all two or three that are not
        time or member. Without such labels, the last is x.
    periodic : bool or names, optional
        The dimensions that wrap: True for all, False for none. By default those whose coordinate
        spans a whole period, which is its attribute ``modulo``, or else 360 for a longitude.

    Raises
    ------
    InputError
        For an unstructured grid, or if it is not clear which dimensions are space.
    """
    array = _get_largest_variable(volume)
    dims = _find_spatial_dims(array, spatial_dims)
    if periodic is None or isinstance(periodic, bool | np.bool_):
        may_wrap = list(dims) if periodic is None or periodic else []
    else:
        may_wrap = _check_dim_names("periodic", periodic, dims)
    repeats = [_count_repeated_points(array, dim) if dim in may_wrap else None for dim in dims]
    declared_periodic = [] if periodic is None else may_wrap
    regional = [d for d, n in zip(dims, repeats, strict=True) if periodic is None and n is None]
    return Grid(
        dims=dims,
        axes=_assign_axes(array, dims),
        periodic=tuple(
            n is not None or dim in declared_periodic for dim, n in zip(dims, repeats, strict=True)
        ),
        repeated=tuple(n or 0 for n in repeats),
        pooled=tuple(dim for dim in array.dims if dim not in dims),
        starts=tuple((dim, start) for dim in regional if (start := _find_region_start(array, dim))),
    )


def get_dim_coordinate(volume: xr.DataArray | xr.Dataset, dim: Hashable) -> xr.DataArray:
    """Return ``volume[dim]``. Without a coordinate that is slow, so the indices are cached."""
    return volume[dim] if dim in volume.coords else _create_index_coordinate(dim, volume.sizes[dim])


@functools.lru_cache(32)
def _create_index_coordinate(dim: Hashable, size: int) -> xr.DataArray:
    return xr.DataArray(np.arange(size), dims=[dim], name=dim)


def get_field_variables(dataset: xr.Dataset) -> list[xr.DataArray]:
    """Return the variables of a Dataset, other than the cell bounds of its coordinates."""
    bounds = {variable.attrs.get("bounds") for variable in dataset.variables.values()}
    return [array for name, array in dataset.items() if name not in bounds]


def decode_values(array: xr.DataArray) -> xr.DataArray:
    """Apply the fill values, valid range, scale and offset that xarray has not applied."""
    variable = array.variable
    if not array.encoding and any("dtype" in coord.encoding for coord in array.coords.values()):
        # Arithmetic on a file's variable drops its encoding, but keeps its obsolete valid range.
        variable = variable.copy(deep=False)
        variable.attrs = {k: v for k, v in variable.attrs.items() if k not in RANGE_ATTRS}
    if _UNDECODED_ATTRS & set(array.attrs):
        if is_on_gpu(variable._data):  # xarray decodes with NumPy alone
            return to_gpu(decode_values(to_cpu(array)))
        undecoded = xr.Dataset({"_": variable})
        variable = xr.decode_cf(undecoded, decode_times=False, decode_timedelta=False)["_"].variable
    if (variable := mask_invalid(variable)) is array.variable:
        return array
    return array._replace(variable)


def get_data(array: xr.DataArray) -> Array:
    """Return the NumPy, CuPy or Dask array behind `array`, without reading anything.

    A variable that xarray has left in its file, unchunked, becomes a Dask array.
    """
    if (
        is_lazy(array.variable._data)
        or array.variable._in_memory
        or is_on_gpu(array.variable._data)
    ):
        return array.data
    return array.variable.chunk(
        dict(zip(array.dims, choose_file_chunk_shape(array), strict=True))
    ).data


def expand_data(array: xr.DataArray, dims: Sequence[Hashable]) -> Array:
    """Return the data with one axis for each of `dims`, of length 1 where it does not vary."""
    order = [array.dims.index(dim) for dim in dims if dim in array.dims]
    data = get_data(array).transpose(order)
    return data[tuple(slice(None) if dim in array.dims else None for dim in dims)]


def _get_largest_variable(volume: Any) -> xr.DataArray:
    if isinstance(volume, xr.DataArray):
        return volume
    if not isinstance(volume, xr.Dataset):
        raise InputError(
            f"a volume is an xarray DataArray or Dataset, not {type(volume).__name__}: wrap an "
            "array in xr.DataArray, or open a file with lv.open_volume"
        )
    if not (arrays := get_field_variables(volume)):
        raise InputError("the Dataset has no variables")
    return max(arrays, key=lambda array: (array.ndim, array.size))


def _check_dim_names(argument: str, requested: Any, known: Sequence[Hashable]) -> list[Hashable]:
    names = (
        list(requested)
        if isinstance(requested, Iterable) and not isinstance(requested, str)
        else [requested]
    )
    for name in names:
        if name not in known:
            raise InputError(f"{argument} names {name!r}, which is not among {tuple(known)}")
    return names


def _find_spatial_dims(array: xr.DataArray, requested: Dims) -> tuple[Hashable, ...]:
    if requested is not None:
        selected = _check_dim_names("spatial_dims", requested, array.dims)
    else:
        declared = np.atleast_1d(array.attrs.get("spatial_dims", [])).tolist()
        selected = [dim for dim in array.dims if dim in declared]
        if len(selected) < 2:
            selected = _infer_spatial_dims(array)
    dims = tuple(dim for dim in array.dims if dim in selected)
    if len(dims) not in (2, 3):
        raise InputError(
            f"a volume has two or three spatial dimensions, but of {array.dims} these are taken "
            f"as spatial: {dims}; name the spatial ones with spatial_dims="
        )
    return dims


def _infer_spatial_dims(array: xr.DataArray) -> list[Hashable]:
    _check_structured(array)
    rest = [dim for dim in array.dims if not _is_pooled_dim(array, dim)]
    known = [dim for dim in rest if _find_dim_axis(array, dim)]
    unknown = [dim for dim in rest if dim not in known and array.sizes[dim] > 1]
    if len(known) >= 3 or (len(known) == 2 and not unknown):
        return known
    if len(known) == 2:
        raise InputError(
            f"it is not clear whether {unknown[0]!r} is a direction in space, like "
            f"{known[0]!r} and {known[1]!r}: name the spatial dimensions with spatial_dims="
        )
    return rest if len(rest) <= 3 else known + unknown


def _is_pooled_dim(array: xr.DataArray, dim: Hashable) -> bool:
    """Return whether `dim` is time or member, by its own labels or by an auxiliary time."""
    dim_coords = [coord for coord in array.coords.values() if coord.dims == (dim,)]
    has_dates = any(
        c.dtype.kind in "MO" or " since " in str(c.attrs.get("units")) for c in dim_coords
    )
    return is_pooled(get_dim_coordinate(array, dim)) or (
        has_dates and not _find_dim_axis(array, dim)
    )


def _find_dim_axis(array: xr.DataArray, dim: Hashable) -> str | None:
    if axis := infer_axis(get_dim_coordinate(array, dim)):
        return axis
    for coord in array.coords.values():
        if coord.dims == (dim,) and (axis := infer_axis(coord)):
            return axis
        spatial_dims = [
            name for name in coord.dims if not is_pooled(get_dim_coordinate(array, name))
        ]
        if len(spatial_dims) == 2 and dim in spatial_dims and is_longitude(coord):
            return "yx"[spatial_dims.index(dim)]
    return None


def _assign_axes(array: xr.DataArray, dims: tuple[Hashable, ...]) -> tuple[str, ...]:
    axis_by_dim: dict[Hashable, str] = {}
    for dim in reversed(dims):
        if (axis := _find_dim_axis(array, dim)) and axis not in axis_by_dim.values():
            axis_by_dim[dim] = axis
    free = (axis for axis in "xyz" if axis not in axis_by_dim.values())
    return tuple(reversed([axis_by_dim.get(dim) or next(free) for dim in reversed(dims)]))


def _check_structured(array: xr.DataArray) -> None:
    for dim in array.dims:
        dim_coords = [coord for coord in array.coords.values() if coord.dims == (dim,)]
        is_point_cloud = any(map(is_longitude, dim_coords)) and any(map(is_latitude, dim_coords))
        is_point_cloud = is_point_cloud or {"x", "y"} <= {coord.name for coord in dim_coords}
        has_mesh_name = re.fullmatch(_UNSTRUCTURED_NAMES, str(dim).strip().lower())
        has_mesh_attrs = (
            "mesh" in array.attrs and "location" in array.attrs
        )  # the UGRID conventions
        has_mesh_attrs = has_mesh_attrs or array.attrs.get("CDI_grid_type") == "unstructured"
        if is_point_cloud or has_mesh_name or (has_mesh_attrs and dim == array.dims[-1]):
            raise InputError(
                f"{array.name or 'the data'} lies on an unstructured grid (dimension {dim!r}), "
                "where neighbours in the array are not neighbours in space: regrid it first"
            )


def _count_repeated_points(array: xr.DataArray, dim: Hashable) -> int | None:
    """Return how many points at the end of `dim` are repeats; None unless it spans a period."""
    has_modulo = "modulo" in get_dim_coordinate(array, dim).attrs
    for coord in [get_dim_coordinate(array, dim)] if has_modulo else array.coords.values():
        period = get_period(coord)
        if period is None or dim not in coord.dims or array.sizes[dim] < 3:
            continue
        for row in _sample_coordinate_rows(coord.variable, dim):
            values = np.unwrap(row, period=period)
            steps = np.diff(values) * np.sign(values[-1] - values[0])
            if not (steps > 0).all():
                continue
            distances = np.abs(values - values[0])
            repeats = int((distances > period - 0.01 * steps.min()).sum())
            gap = period - distances[len(values) - 1 - repeats]
            typical = max(steps[0], steps[-1])
            if gap < 1.5 * typical and steps.max() < 10 * typical:
                if coord.ndim == 1 and not has_modulo and find_gaps(steps).any():
                    continue
                return repeats
    return None


def _find_region_start(array: xr.DataArray, dim: Hashable) -> int:
    """Return the index along `dim` at which a regional longitude starts."""
    for coord in array.coords.values():
        if (
            coord.dims == (dim,)
            and is_longitude(coord)
            and "modulo" not in get_dim_coordinate(array, dim).attrs
        ):
            return find_region_start(_sample_coordinate_rows(coord.variable, dim)[0])
    return 0


def _sample_coordinate_rows(coord: xr.Variable, dim: Hashable) -> np.ndarray:
    """Return rows of a coordinate along `dim`, the middle one first.

    A curvilinear grid is irregular near its poles, and ocean models leave out positions on land.
    """
    *leading, across = [None, *(other for other in coord.dims if other != dim)]
    if across is not None:
        rows = np.linspace(0, coord.sizes[across] - 1, _SAMPLED_ROW_COUNT).round().astype(int)
        rows = rows[np.abs(rows - rows[_SAMPLED_ROW_COUNT // 2]).argsort(kind="stable")]
        coord = coord.isel({**dict.fromkeys(leading[1:], 0), across: rows})
    values = to_numpy(coord.transpose(..., dim).compute().data)
    return np.atleast_2d(values).astype(np.float64)
