"""Validation of a volume and its geometry for contouring."""

import math
import numbers
from collections.abc import Hashable, Mapping
from typing import Any

import dask
import numpy as np
import xarray as xr

from lvdask.core.devices import Array, is_lazy, is_on_gpu, to_cpu
from lvdask.core.errors import InputError
from lvdask.datamodel.axes import infer_axis
from lvdask.datamodel.derived_coordinates import assign_derived_coordinates
from lvdask.datamodel.gaps import find_gaps
from lvdask.datamodel.geometry import find_geometry, to_unit_vector
from lvdask.datamodel.grid import Dims, Periodic, decode_values, expand_data, find_grid, get_data
from lvdask.parallel.chunking import CHUNK_BYTES
from lvdask.surfaces.mesh import RESERVED_NAMES
from lvdask.surfaces.topology import MAX_POINTS


class Field:
    """One 3-D variable with its geometry, and the variables to sample.

    No values are read; call `load_coordinates` before contouring.

    Attributes
    ----------
    data : NumPy, CuPy or Dask array
    grid : lvdask.datamodel.grid.Grid
    geometry : lvdask.datamodel.geometry.Geometry
    order : tuple of int
        Which of x, y and z each axis of the array is.
    curvilinear_coords : list of arrays
        x, y and z of a curvilinear grid; empty for a rectilinear one.
    periods : list of float
        The increment of x, y and z over one period of their axis, before any affine.
    samples : dict of arrays
        With the axes of `data`, of length 1 where they do not vary.
    """

    def __init__(
        self,
        volume: Any,
        spatial_dims: Dims = None,
        periodic: Periodic = None,
        curvilinear: bool = True,
        scale: Mapping[Hashable, float] | None = None,
        sample: Any = None,
    ) -> None:
        volume = _select_variable(volume)
        self.grid = grid = find_grid(volume, spatial_dims, periodic)
        self.name = "" if volume.name is None else str(volume.name)
        volume = _squeeze_nonspatial_dims(volume, grid.dims, self.name or "the volume")
        samples = {
            name: _align_sample(name, array, volume)
            for name, array in _parse_samples(sample).items()
        }
        self._arguments = volume, (grid.dims, periodic, curvilinear, scale, samples)
        self._lazy_coords = {
            name: coord.variable
            for name, coord in volume.coords.items()
            if is_lazy(coord) and coord.ndim <= 2 and infer_axis(coord)
        }
        volume = grid.trim(decode_values(volume))
        self.coords = volume.coords
        _check_shape(volume)
        self.data = _merge_thin_chunks(get_data(volume))
        self.geometry = geometry = find_geometry(volume, grid, scale, curvilinear)
        self.sample_attrs = {name: _select_attrs(array) for name, array in samples.items()}
        self.samples = {
            name: expand_data(grid.trim(decode_values(array)), grid.dims)
            for name, array in samples.items()
        }
        if not is_on_gpu(self.data):  # the mesh is on the device of the volume
            self.samples = {name: to_cpu(array) for name, array in self.samples.items()}
        self.order = tuple("xyz".index(axis) for axis in grid.axes)
        affine = geometry.affine
        if affine is not None and not (
            np.isfinite(affine).all() and np.linalg.slogdet(affine[:, :3])[0]
        ):
            raise InputError(
                "the attribute 'affine' is singular or not finite: correct or delete it"
            )
        self.curvilinear_coords: list[Array] = []
        self.periods = list(geometry.periods)
        for axis, k in enumerate(self.order):
            self._check_axis(axis, k)
            if geometry.spherical and k < 2 and not any(map(is_lazy, geometry.coords[:2])):
                _check_contiguous(*geometry.coords[:2], axis=axis, dim=grid.dims[axis])
        if self.curvilinear_coords and geometry.spherical:
            self.curvilinear_coords[0] = _unwrap_longitudes(self.curvilinear_coords[0])

    def load_coordinates(self) -> "Field":
        """Return the field with its 1-D and 2-D coordinates read.

        Chunking a volume makes these lazy too, but periods and rectilinear axes need their values.
        """
        if not self._lazy_coords:
            return self
        volume, options = self._arguments
        (coords,) = dask.compute(self._lazy_coords)
        return Field(volume.assign_coords(coords), *options)

    @property
    def lazy(self) -> bool:
        """Whether any input is a Dask array."""
        return any(map(is_lazy, [self.data, *self.curvilinear_coords, *self.samples.values()]))

    @property
    def translations(self) -> np.ndarray:
        """The real (x, y, z) translation per period of each array axis; 0 if not periodic."""
        periods, affine = np.diag(self.periods)[list(self.order)], self.geometry.affine
        return periods if affine is None else periods @ affine[:, :3].T

    def _check_axis(self, axis: int, k: int) -> None:
        coord, name = self.geometry.coords[k], self.geometry.names[k]
        if not is_lazy(coord) and coord.size == self.data.shape[axis]:
            _check_monotonic(coord.ravel(), name)
            return
        self.curvilinear_coords = list(self.geometry.coords)
        if not self.grid.periodic[axis] or name in self._lazy_coords:
            return
        if is_lazy(coord) or not self.periods[k]:
            raise InputError(
                f"{name!r} is periodic and varies along several dimensions, so it must be in "
                f"memory and have a period: call volume[{name!r}].load(), and set its attribute "
                "'modulo' unless it is a longitude"
            )
        is_descending = np.nanmedian(np.diff(coord, axis=axis)) < 0
        self.periods[k] = abs(self.periods[k]) * (-1 if is_descending else 1)


def check_level(level: Any) -> float:
    """Return `level` as a float, if it is one finite number."""
    if getattr(level, "shape", None) == () and level.dtype.kind in "iuf":
        if is_lazy(level):
            raise InputError("the level is a lazy value: pass float(level)")
        level = float(level.data if isinstance(level, xr.DataArray) else level)
    if isinstance(level, bool) or not isinstance(level, numbers.Real) or not math.isfinite(level):
        raise InputError(f"a level must be one finite number, not {level!r}")
    return float(level)


def _merge_thin_chunks(data: Array) -> Array:
    """Merge thin chunks, such as single planes, whose halos would exceed their interiors."""
    if not is_lazy(data):
        return data
    chunks = list(data.chunks)
    while 4 * data.dtype.itemsize * math.prod(map(max, chunks)) <= CHUNK_BYTES:
        thin = [k for k, sizes in enumerate(chunks) if len(sizes) > 8 and max(sizes) < 64]
        if not thin:
            break
        axis = min(thin, key=lambda k: max(chunks[k]))
        sizes = chunks[axis]
        chunks[axis] = tuple(sum(sizes[k : k + 2]) for k in range(0, len(sizes), 2))
    return data.rechunk(tuple(chunks), method="tasks")


def _select_variable(volume: Any) -> Any:
    if not isinstance(volume, xr.Dataset):
        return volume
    names = [name for name, array in volume.data_vars.items() if array.ndim >= 3]
    if len(names) != 1:
        raise InputError(
            f"a surface needs one 3-D variable, and the Dataset has {len(names)}: choose it, as "
            f"in volume[{max(names, key=lambda name: volume[name].ndim, default='name')!r}]"
        )
    array = assign_derived_coordinates(volume)[names[0]]
    return array.assign_attrs({**volume.attrs, **array.attrs})


def _squeeze_nonspatial_dims(
    array: xr.DataArray, dims: tuple[Hashable, ...], name: str
) -> xr.DataArray:
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} has dtype {array.dtype}; expected real numbers")
    others = [dim for dim in array.dims if dim not in dims]
    for dim in others:
        if array.sizes[dim] != 1:
            raise InputError(
                f"{name} still has the dimension {dim!r}, and a surface lies in one 3-D volume: "
                f"choose one with .sel({dim}=...) or .isel({dim}=0)"
            )
    return array.squeeze(others) if others else array


def _check_shape(volume: xr.DataArray) -> None:
    if volume.ndim != 3 or min(volume.shape) < 2:
        raise InputError(
            f"a surface needs three spatial dimensions of 2 points or more, not "
            f"{dict(volume.sizes)}; if another one is spatial, name all three with spatial_dims="
        )
    if max(volume.shape) > MAX_POINTS:
        raise InputError(
            f"an axis may have at most {MAX_POINTS:,} points, not {max(volume.shape):,}"
        )


def _check_monotonic(line: np.ndarray, name: str) -> None:
    steps = np.diff(line)
    if not np.isfinite(line).all() or not ((steps > 0).all() or (steps < 0).all()):
        raise InputError(
            f"the coordinate {name!r} must be finite, and strictly monotonic: sort the "
            f"volume with .sortby({name!r}), and drop repeated points"
        )


def _check_contiguous(*angles: np.ndarray, axis: int, dim: Hashable) -> None:
    """Raise `InputError` if several rows of longitudes and latitudes have a gap along `axis`."""
    grids = [np.moveaxis(values, axis, -1) for values in np.broadcast_arrays(*angles)]
    is_gap: Any = True
    for fraction in (0.25, 0.5, 0.75):
        row = tuple(int(fraction * size) for size in grids[0].shape[:-1])
        steps = np.diff(to_unit_vector(*(values[row] for values in grids)))
        is_gap &= find_gaps(np.linalg.norm(steps, axis=0))
    for index in np.flatnonzero(is_gap)[:1]:
        raise InputError(
            f"{dim!r} has a gap in its coordinates, which a surface would span, after its first "
            f"{index + 1} points: select one region, or mask with .where() without drop=True"
        )


def _parse_samples(sample: Any) -> dict[str, xr.DataArray]:
    if sample is None:
        return {}
    if isinstance(sample, Mapping):
        pairs = list(sample.items())
    else:
        arrays = sample if isinstance(sample, list | tuple) else [sample]
        pairs = [(getattr(array, "name", None), array) for array in arrays]
    names = [name for name, _ in pairs]
    for name, array in pairs:
        if not isinstance(array, xr.DataArray):
            raise InputError(
                f"sample takes DataArrays (one, a list, a dict or a Dataset), not a "
                f"{type(array).__name__}"
            )
        if not isinstance(name, str) or name in RESERVED_NAMES or names.count(name) > 1:
            raise InputError(
                f"a sampled variable needs a unique, unreserved name, not {name!r}: pass a dict, "
                "as in sample={'heat': array}"
            )
    return dict(pairs)


def _align_sample(name: str, array: xr.DataArray, volume: xr.DataArray) -> xr.DataArray:
    array = _squeeze_nonspatial_dims(array, volume.dims, repr(name))
    try:
        xr.align(volume, array, join="exact", copy=False)
    except ValueError as error:
        raise InputError(
            f"{name!r} lies on another grid than the volume: use .interp_like(volume) first"
        ) from error
    return array


def _select_attrs(array: xr.DataArray) -> dict[str, str]:
    keys = ("units", "long_name", "standard_name")
    return {key: str(array.attrs[key]) for key in keys if key in array.attrs}


def _unwrap_longitudes(longitude: Array) -> Array:
    """Remove 360-degree jumps from a grid of longitudes; its central value is unchanged."""
    if is_lazy(longitude):
        return longitude.rechunk(-1).map_blocks(_unwrap_longitudes, meta=longitude._meta)
    is_missing = np.isnan(longitude)
    if is_missing.any() and not is_missing.all():  # a jump may lie inside a region without values
        from scipy.ndimage import distance_transform_edt

        nearest = tuple(distance_transform_edt(is_missing, None, False, True))
        return np.where(is_missing, np.nan, _unwrap_longitudes(longitude[nearest]))
    for axis, size in enumerate(longitude.shape):
        # Use the central line of the remaining axes, so that all rows get the same offset.
        middle = tuple(
            slice(n // 2, n // 2 + 1) if k > axis else slice(None)
            for k, n in enumerate(longitude.shape)
        )
        line = longitude[middle]
        steps = np.nan_to_num(np.diff(line, axis=axis, prepend=line.take([0], axis)))
        period_counts = np.cumsum(np.rint(steps / 360), axis=axis)
        longitude = longitude - 360 * (period_counts - period_counts.take([size // 2], axis))
    return longitude
