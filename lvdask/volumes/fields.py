"""The variables of a volume as aligned arrays, with the grid that they share."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from lvdask.core.devices import Array, get_array_module, is_lazy, is_on_gpu
from lvdask.core.errors import InputError, check_count
from lvdask.datamodel.derived_coordinates import assign_derived_coordinates
from lvdask.datamodel.grid import (
    Dims,
    Grid,
    Periodic,
    decode_values,
    expand_data,
    find_grid,
    get_field_variables,
)

MAX_CONTEXT_SIZE = 10_000


@dataclasses.dataclass(frozen=True)
class Fields:
    """Variables of one shape: all in memory, or all lazy with equal chunks.

    Attributes
    ----------
    names : list of str
    attrs : list of dict
    arrays : list of arrays
    like : xarray.DataArray
        The variable whose dimensions and coordinates the arrays have.
    grid : Grid
    """

    names: list[str]
    attrs: list[dict[Hashable, Any]]
    arrays: list[Array]
    like: xr.DataArray
    grid: Grid

    @property
    def periodic(self) -> tuple[bool, ...]:
        """Whether each axis of the arrays is periodic."""
        return self.expand_to_axes(self.grid.periodic, False)

    def expand_to_axes(self, values: Sequence[Any], pooled: Any) -> tuple[Any, ...]:
        """Expand one value per spatial dimension to one per axis, with `pooled` for other axes."""
        by_dim = dict(zip(self.grid.dims, values, strict=True))
        return tuple(by_dim.get(dim, pooled) for dim in self.like.dims)

    def trim(self) -> "Fields":
        """Apply `Grid.trim`: drop a repeated 360-degree column, and make a region contiguous."""
        if not any(self.grid.repeated) and not self.grid.starts:
            return self
        index = tuple(slice(-n if n else None) for n in self.expand_to_axes(self.grid.repeated, 0))
        grid = dataclasses.replace(self.grid, repeated=(0,) * len(self.grid.dims), starts=())
        arrays = [array[index] for array in self.arrays]
        for dim, start in self.grid.starts:
            arrays = [np.roll(array, -start, self.like.dims.index(dim)) for array in arrays]
        return Fields(self.names, self.attrs, arrays, self.grid.trim(self.like), grid)

    def undo_trim(self, data: Array) -> Array:
        """Return `data`, shaped like the result of `trim`, in the layout of these fields."""
        for dim, start in self.grid.starts:
            data = np.roll(data, start, self.like.dims.index(dim))
        for axis, repeats in enumerate(self.expand_to_axes(self.grid.repeated, 0)):
            if repeats:
                data = np.concatenate([data, data[(*[slice(None)] * axis, slice(repeats))]], axis)
        return data

    def resolve_window(self, window: Any) -> tuple[int, ...]:
        """Validate `window`, and return the context radius along each axis of the arrays."""
        dims = self.grid.dims
        if isinstance(window, Mapping):
            if unknown := set(window) - set(dims):
                raise InputError(f"window has the key {unknown.pop()!r}, which is not in {dims}")
            window = [window.get(dim, 1) for dim in dims]
        elif np.ndim(window) == 0:
            window = [window] * len(dims)
        if len(window) != len(dims):
            raise InputError(f"window needs one number, or one for each of {dims}, not {window!r}")
        radius = [check_count("window", n, minimum=0) for n in window]
        for k, (dim, is_periodic) in enumerate(zip(dims, self.grid.periodic, strict=True)):
            size = self.like.sizes[dim] - self.grid.repeated[k]
            if is_periodic and 1 < size <= 2 * radius[k] - 1:
                raise InputError(
                    f"{dim!r} is periodic with {size} points, so a window of {radius[k]} would "
                    f"overlap itself: reduce it, as in window={{{dim!r}: {size // 2}}}"
                )
            radius[k] = min(radius[k], size - 1)
        if not any(radius):
            raise InputError(
                f"with window={window!r}, no voxel of {self.like.shape} has a neighbour"
            )
        if np.prod(2.0 * np.array(radius) + 1) > MAX_CONTEXT_SIZE:
            raise InputError(f"window={window!r} exceeds the limit of {MAX_CONTEXT_SIZE:,} voxels")
        return self.expand_to_axes(radius, 0)

    def to_dataarray(self, data: Array, name: str, attrs: Mapping[Any, Any]) -> xr.DataArray:
        """Wrap `data` with the fields' coordinates; an extra last axis is named ``latent``."""
        spatial_attrs = {k: v for k, v in self.like.attrs.items() if str(k).startswith("affine")}
        spatial_attrs["spatial_dims"] = list(self.grid.dims)
        dims = (*self.like.dims, "latent")[: data.ndim]
        return xr.DataArray(data, self.like.coords, dims, name, {**spatial_attrs, **attrs})


def extract_fields(
    volume: Any,
    spatial_dims: Dims = None,
    periodic: Periodic = None,
    names: Sequence[str] | None = None,
) -> Fields:
    """Return the variables `names` of a volume; by default, all with 2 or more spatial dimensions.

    A variable that lacks some dimensions, as bathymetry lacks time, is broadcast along them.
    """
    if isinstance(volume, xr.Dataset):  # before selection drops the formula terms
        volume = assign_derived_coordinates(volume)
    if isinstance(volume, xr.Dataset) and names is not None:
        by_string = {str(name): name for name in volume.data_vars}
        if absent := [name for name in names if name not in by_string]:
            raise InputError(f"the volume lacks {absent[0]!r}, which the model was fitted to")
        volume = volume[[by_string[name] for name in names]]
    grid = find_grid(volume, spatial_dims, periodic)
    if isinstance(volume, xr.DataArray):
        if names is not None and len(names) > 1:
            raise InputError(f"the model was fitted to {list(names)}: pass a Dataset of them all")
        variables = [volume]
    elif names is not None:
        variables = list(volume.values())
    else:
        variables = [
            v for v in get_field_variables(volume) if len(set(v.dims) & set(grid.dims)) >= 2
        ]
    like = max(variables, key=lambda array: (array.ndim, array.size))
    for array in variables:
        _check_variable(array, like)
    variables = [decode_values(array) for array in variables]
    return Fields(
        names=["values" if array.name is None else str(array.name) for array in variables],
        attrs=[array.attrs for array in variables],
        arrays=_align_arrays([expand_data(array, like.dims) for array in variables], like.shape),
        like=like,
        grid=grid,
    )


def _check_variable(array: xr.DataArray, like: xr.DataArray) -> None:
    name = repr(array.name) if array.name is not None else "the volume"
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} has dtype {array.dtype}; expected real numbers")
    if array.size == 0:
        raise InputError(f"{name} is empty: its sizes are {dict(array.sizes)}")
    if not set(array.dims) <= set(like.dims):
        raise InputError(
            f"{name} has the dimensions {array.dims} and {like.name!r} has {like.dims}: "
            "choose variables on one grid, as in volume[['a', 'b']]"
        )
    for dim in array.dims:
        if str(dim).startswith(("component", "channel")) and array.sizes[dim] > 1:
            raise InputError(
                f"{name} is a vector along {dim!r}: use its norm, or create one variable per "
                f"component with .to_dataset({dim!r})"
            )


def _align_arrays(arrays: list[Array], shape: tuple[int, ...]) -> list[Array]:
    if len({is_on_gpu(array) for array in arrays}) > 1:
        raise InputError("some variables are on the GPU and some are not: use lv.to_gpu on all")
    lazy = [array for array in arrays if is_lazy(array)]
    if not lazy:
        return [
            a if a.shape == shape else get_array_module(a).broadcast_to(a, shape) for a in arrays
        ]
    import dask.array as da

    largest = max(lazy, key=lambda array: array.size)
    chunks = da.broadcast_to(largest, shape).chunks
    aligned = []
    for array in arrays:
        array_chunks = tuple(
            c if n == size else (1,) for c, n, size in zip(chunks, array.shape, shape, strict=True)
        )
        array = (
            array.rechunk(array_chunks)
            if is_lazy(array)
            else da.from_array(array, array_chunks, name=False)
        )
        aligned.append(da.broadcast_to(array, shape, chunks))
    return aligned
