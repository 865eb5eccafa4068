"""The positions of a volume's points, and the sizes of its cells.

*Real* coordinates are the data's own: degrees, metres of depth, hectopascals. *Physical* ones are
Cartesian, in one unit of length, with longitude and latitude placed on a sphere::

    geometry = find_geometry(grid.trim(volume), grid)
    points = geometry.positions(fractional_indices)  # (n, 3): real x, y, z
    physical_points = geometry.to_physical(points)   # (n, 3), in geometry.unit
    sizes = geometry.compute_cell_volumes()
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from lvdask.core.devices import Array, get_array_module, is_lazy
from lvdask.core.errors import InputError
from lvdask.datamodel.axes import is_latitude, is_longitude, is_parametric
from lvdask.datamodel.coordinates import (
    assign_cell_edges,
    compute_signed_period,
    expand_to_grid,
    find_axis_coordinate,
    get_cell_edges,
    read_affine,
    wrap_degrees,
)
from lvdask.datamodel.derived_coordinates import assign_derived_coordinates
from lvdask.datamodel.gaps import GAP_RATIO, find_gaps, mask_placeholders, unwrap_line
from lvdask.datamodel.grid import Grid
from lvdask.datamodel.units import get_metres

EARTH_RADIUS = 6_371_000.0


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The coordinates of a trimmed volume. Create one with `find_geometry`.

    Attributes
    ----------
    grid : Grid
    shape : tuple of int
        Lengths of ``grid.dims``.
    coords : tuple of three arrays
        Real x, y and z as float64, before `affine`. Each has one axis for each of ``grid.dims``,
        of length 1 where it does not vary. An axis with no coordinate has its indices, and one
        that a 2-D field lacks is 0. They are NumPy arrays, or Dask arrays where the volume's are.
    names, units : tuple of three str
        Of real x, y and z; a unit may be empty.
    affine : (3, 4) array or None
        Takes ``(*coords, 1)`` to real x, y, z.
    periods : tuple of three floats
        The signed change of x, y and z over one period of their axis; else 0.
    spherical : bool
        Whether x and y are longitude and latitude in degrees.
    down : bool
        Whether z grows downwards, as depth and pressure do.
    bounds : dict
        Lower and upper cell edges of those of ``"x"``, ``"y"``, ``"z"`` that state them.
    scale : dict
        As given to `find_geometry`.
    parametric : bool
        Whether z holds model levels whose heights are unknown.
    """

    grid: Grid
    shape: tuple[int, ...]
    coords: tuple[Array, ...]
    names: tuple[str, ...]
    units: tuple[str, ...]
    affine: np.ndarray | None
    periods: tuple[float, ...]
    spherical: bool
    down: bool
    bounds: dict[str, tuple[Array, Array]]
    scale: dict[str, float]
    parametric: bool = False

    @property
    def unit(self) -> str:
        """The unit of physical lengths: the one that all axes share, else ``"m"``."""
        return self._find_unit_conversion()[0]

    @property
    def factors(self) -> tuple[float, ...]:
        """The factors that convert real x, y and z to `unit`; 1 for degrees on a sphere.

        Like all physical quantities, it raises `InputError` if an axis needs a scale.
        """
        return self._find_unit_conversion()[1]

    def positions(self, index: Array) -> Array:
        """Return real x, y, z, (n, 3) float64, at (n, len(grid.dims)) fractional indices.

        Coordinates are interpolated linearly, longitudes by the shorter arc. Along a periodic
        axis an index may pass the last point, and its coordinate keeps increasing. The coordinates
        must be in memory.
        """
        xp = get_array_module(index)
        points = xp.stack([self._interpolate(k, index, xp) for k in range(3)], axis=1)
        if self.affine is None:
            return points
        return points @ xp.asarray(self.affine[:, :3].T) + xp.asarray(self.affine[:, 3])

    def to_physical(self, points: Array) -> Array:
        """Convert (..., 3) real coordinates into Cartesian ones in `unit`.

        A sphere has its centre at the origin, and z as height above (or depth below) its surface.
        """
        xp = get_array_module(points)
        points = points * xp.asarray(self.factors)
        if not self.spherical:
            return points
        radius = EARTH_RADIUS + (-points[..., 2] if self.down else points[..., 2])
        return xp.stack(to_unit_vector(points[..., 0], points[..., 1]), axis=-1) * radius[..., None]

    def from_physical(self, physical_points: Array) -> Array:
        """Undo `to_physical`. Longitudes come back between -180 and 180."""
        xp = get_array_module(physical_points)
        if self.spherical:
            x, y, z = (physical_points[..., k] for k in range(3))
            height = xp.sqrt(x * x + y * y + z * z) - EARTH_RADIUS
            angles = xp.degrees(xp.arctan2(y, x)), xp.degrees(xp.arctan2(z, xp.hypot(x, y)))
            physical_points = xp.stack([*angles, -height if self.down else height], axis=-1)
        return physical_points / xp.asarray(self.factors)

    def compute_cell_volumes(self) -> Array:
        """Return the product of `compute_cell_factors`, which has the shape of the volume."""
        return np.broadcast_to(
            functools.reduce(operator.mul, self.compute_cell_factors()), self.shape
        )

    def compute_cell_factors(self) -> list[Array]:
        """Return small arrays, shaped like `coords`, whose product is the size of each cell.

        Sizes are volumes in `unit` cubed, or areas for a 2-D field. Without stated bounds a cell
        reaches halfway to its neighbours, and as far outwards at an edge, but not past a pole or
        above the sea's surface. Beside a gap or a point without coordinates, it is symmetric.
        """
        axis_indices = ["xyz".index(axis) for axis in sorted(self.grid.axes) if axis]
        unit_volume = float(np.prod([self.factors[k] for k in axis_indices]))
        if self.affine is not None:
            edges = np.diag(self.factors) @ self.affine[:, axis_indices]
            unit_volume = float(np.sqrt(np.linalg.det(edges.T @ edges)))
        sizes = [np.full((1,) * len(self.shape), unit_volume)]
        # Sloping levels need only their thickness; curvilinear x and y need their Jacobian.
        curvilinear_axes = [k for k in axis_indices if k < 2 and self._count_varying_axes(k) > 1]
        if curvilinear_axes and axis_indices[:2] == [0, 1]:
            layered = all(
                self.coords[k].shape[self._get_array_axis(2)] == 1
                for k in curvilinear_axes
                if 2 in axis_indices
            )
            coupled_axes = axis_indices[:2] if layered or self.spherical else axis_indices
            sizes.append(self._compute_jacobian(coupled_axes))
            axis_indices = axis_indices[len(coupled_axes) :]
        return sizes + [self._compute_widths(k) for k in axis_indices]

    def compute_relative_factors(self) -> list[Array]:
        """Return `compute_cell_factors` up to a constant, which needs no scale for any axis."""
        scale = dict.fromkeys("xyz", 1.0)
        if self.spherical:  # an axis that is not a length says nothing about the radius
            metres = None if self.parametric else get_metres(self.units[2])
            scale = {"z": self.scale.get("z", metres or 1e-9)}
        return dataclasses.replace(self, scale=scale).compute_cell_factors()

    def _count_varying_axes(self, k: int) -> int:
        sizes = zip(self.grid.axes, self.coords[k].shape, strict=True)
        return sum(size > 1 for axis, size in sizes if axis)

    def _get_array_axis(self, k: int) -> int:
        return self.grid.axes.index("xyz"[k])

    def _find_unit_conversion(self) -> tuple[str, tuple[float, ...]]:
        axes = [
            k
            for k, axis in enumerate("xyz")
            if (axis in self.grid.axes or self.affine is not None)
            and (k == 2 or not self.spherical)
        ]
        unscaled_axes = [k for k in axes if "xyz"[k] not in self.scale]
        units = {self.units[k] for k in unscaled_axes}
        factors = [self.scale.get(axis, 1.0) for axis in "xyz"]
        if self.parametric and 2 in unscaled_axes:
            raise InputError(
                f"{self.names[2]!r} holds model levels, and no formula_terms beside them give "
                f"heights: give its length per unit, as in scale={{{self.names[2]!r}: 10.0}}"
            )
        has_angles = any(unit.lower().startswith(("deg", "rad")) for unit in units)
        if len(units) <= 1 and not self.spherical and not has_angles:
            return next(iter(units), ""), tuple(factors)
        for k in unscaled_axes:
            if (metres := get_metres(self.units[k])) is None:
                description = f"is in {self.units[k]!r}" if self.units[k] else "has no units"
                raise InputError(
                    f"{self.names[k]!r} {description}, so it shares no unit of length with the "
                    f"other axes: give its length per unit, as in scale={{{self.names[k]!r}: 10.0}}"
                )
            factors[k] = metres
        return "m", tuple(factors)

    def _interpolate(self, k: int, index: Array, xp: Any) -> Array:
        values = xp.asarray(self.coords[k])
        corners = []
        for axis, size in enumerate(values.shape):
            if size == 1:
                corners.append([(0, 1.0, 0)])
                continue
            low = xp.floor(index[:, axis]).astype(np.int64)
            low = low if self.grid.periodic[axis] else xp.clip(low, 0, size - 2)
            fraction = index[:, axis] - low
            is_own_axis = self.grid.axes[axis] == "xyz"[k]
            ends = ((low, 1 - fraction), (low + 1, fraction))
            corners.append(
                [(i % size, weight, i // size if is_own_axis else 0) for i, weight in ends]
            )
        total, base = xp.zeros(len(index)), None
        for corner in itertools.product(*corners):
            value = values[tuple(i for i, _, _ in corner)]
            value = value + self.periods[k] * sum(period_count for _, _, period_count in corner)
            base = value if base is None else base
            change = wrap_degrees(value - base) if self.spherical and k == 0 else value - base
            weight = functools.reduce(operator.mul, (weight for _, weight, _ in corner))
            total += xp.where(xp.asarray(weight) != 0, weight * change, 0)
        return total + base

    def _compute_widths(self, k: int) -> Array:
        axis, values = self._get_array_axis(k), self.coords[k]
        if "xyz"[k] in self.bounds:
            low, high = self.bounds["xyz"[k]]
        elif values.shape[axis] == 1:
            low, high = values - 0.5, values + 0.5
        else:
            steps = np.diff(values, axis=axis)
            if self.spherical and k == 0 and is_lazy(steps):
                steps = wrap_degrees(steps)
            end = np.take(steps, [0], axis) * np.nan
            if self.grid.periodic[axis]:
                end = self.periods[k] - steps.sum(axis, keepdims=True)
            elif self.spherical and k < 2 and not is_lazy(steps):
                steps = np.where(np.apply_along_axis(find_gaps, axis, steps), np.nan, steps)
            before, after = np.concatenate([end, steps], axis), np.concatenate([steps, end], axis)
            low = values - np.where(np.isnan(before), after, before) / 2
            high = values + np.where(np.isnan(after), before, after) / 2
            if k == 2 and self.down:
                # A column with a single level starts at the surface.
                low = np.where(np.isnan(low), 0 * values, low)
                high = np.where(np.isnan(high), 2 * values, high)
                low, high = (np.where(values >= 0, np.maximum(e, 0), e) for e in (low, high))
            elif k == 2 and self.spherical and not is_lazy(values) and not (values > 0).any():
                low, high = np.minimum(low, 0), np.minimum(high, 0)
        if self.spherical and k == 0:
            span = np.abs(high - low)
            return (
                np.radians(np.where((span > 180) & (span < 360), 360 - span, span)) * EARTH_RADIUS
            )
        if self.spherical and k == 1:
            low, high = (np.sin(np.radians(np.clip(e, -90, 90))) for e in (low, high))
            return np.abs(high - low) * EARTH_RADIUS
        if self.spherical:  # a shell is wider at its top
            relative_height = self.factors[2] / EARTH_RADIUS * (-1 if self.down else 1)
            a, b = 1 + low * relative_height, 1 + high * relative_height
            return np.abs(high - low) * (a * a + a * b + b * b) / 3
        return np.abs(high - low)

    def _compute_jacobian(self, coupled_axes: list[int]) -> Array:
        parts: list[Any] = [self.coords[k] for k in coupled_axes]
        if self.spherical:
            parts = [fraction * EARTH_RADIUS for fraction in to_unit_vector(*parts)]
        parts = [*np.broadcast_arrays(*parts), 0.0][:3]
        compute_derivatives = (
            _compute_chords if self.spherical and not is_lazy(parts[0]) else _compute_slopes
        )
        u, v, *w = [compute_derivatives(parts, self._get_array_axis(k)) for k in coupled_axes]
        normal = [u[k - 2] * v[k - 1] - u[k - 1] * v[k - 2] for k in range(3)]
        if w:
            sizes = np.abs(sum(a * b for a, b in zip(normal, w[0], strict=True)))
        else:
            sizes = np.sqrt(sum(a * a for a in normal))
        return sizes if is_lazy(sizes) else _fill_from_nearest(sizes)


def find_geometry(
    volume: xr.DataArray | xr.Dataset,
    grid: Grid,
    scale: Mapping[Hashable, float] | None = None,
    curvilinear: bool = True,
) -> Geometry:
    """Find the coordinates of a trimmed volume. Lazy ones stay so, unless flat and periodic.

    Parameters
    ----------
    volume : xarray.DataArray or xarray.Dataset
        An affine is the attribute ``affine``: a 3 x 4 or 4 x 4 matrix, flat or not, that takes the
        coordinates (or indices) of the dimensions ``affine_dims``, by default ``grid.dims``, to x,
        y and z in ``affine_units``. Coordinates that vary along a pooled dimension are not used.
    grid : Grid
    scale : dict, optional
        Length per unit of an axis that cannot be converted, such as ``{"level": 8.0}`` for
        hectopascals; in metres, or in the unit that the other axes share.
    curvilinear : bool
        Whether coordinates with several dimensions (2-D longitude and latitude, 3-D depth) come
        before 1-D ones that have units, where a volume has both.
    """
    volume = assign_cell_edges(volume) if isinstance(volume, xr.Dataset) else volume
    volume = assign_derived_coordinates(volume)  # type: ignore[type-var]
    shape = tuple(volume.sizes[dim] for dim in grid.dims)
    axis_coords = [
        find_axis_coordinate(volume, grid, axis, curvilinear, scale or ()) for axis in "xyz"
    ]
    coords: list[Any] = [expand_to_grid(coord, grid) for coord in axis_coords]
    # The indices of dimensions that are only named lon and lat are not degrees.
    spherical = is_longitude(axis_coords[0]) and is_latitude(axis_coords[1])
    spherical = spherical and all(coord.name in volume.coords for coord in axis_coords[:2])
    periods = [0.0] * 3
    for axis, (name, is_periodic) in enumerate(zip(grid.axes, grid.periodic, strict=True)):
        if not name:
            continue
        k = "xyz".index(name)
        if (
            is_periodic and axis_coords[k].ndim <= 2 and is_lazy(coords[k])
        ):  # the period needs values
            coords[k] = coords[k].compute()
        if is_longitude(axis_coords[k]) and axis_coords[k].ndim == 1 and not is_lazy(coords[k]):
            coords[k] = unwrap_line(coords[k].ravel()).reshape(coords[k].shape)
        if is_periodic:
            periods[k] = compute_signed_period(axis_coords[k], coords[k], axis)
    is_curvilinear = axis_coords[0].ndim == 2 and coords[0].shape == coords[1].shape
    if spherical and is_curvilinear and not any(map(is_lazy, coords[:2])):
        coords[:2] = mask_placeholders(*coords[:2])
    names = [str(coord.name) for coord in axis_coords]
    units = [str(coord.attrs.get("units", "")).strip() for coord in axis_coords]
    attrs = dict(volume.attrs)
    for array in volume.data_vars.values() if isinstance(volume, xr.Dataset) else ():
        attrs.update(array.attrs)
    affine = read_affine(volume, attrs, grid)
    if affine is not None:
        names, units = list("xyz"), [str(attrs.get("affine_units", ""))] * 3
    edges = {
        axis: get_cell_edges(volume, c, grid) for axis, c in zip("xyz", axis_coords, strict=True)
    }
    positive = str(axis_coords[2].attrs.get("positive", "")).lower()
    is_downward = "depth" in f"{names[2]} {axis_coords[2].attrs.get('standard_name')}".lower()
    is_downward = is_downward or units[2].lower().endswith(("pa", "bar", "bars", "mb"))
    scales = _map_scale_to_axes(scale or {}, grid, names)
    if spherical and affine is None and {"x", "y"} & set(scales):
        raise InputError("longitude and latitude take no scale: they are measured on the sphere")
    return Geometry(
        grid=grid,
        shape=shape,
        coords=tuple(coords),
        names=tuple(names),
        units=tuple(units),
        affine=affine,
        periods=tuple(periods),
        spherical=spherical and affine is None,
        down=positive == "down" if positive else is_downward,
        bounds={axis: pair for axis, pair in edges.items() if pair is not None},
        scale=scales,
        parametric=affine is None and is_parametric(axis_coords[2]),
    )


def _map_scale_to_axes(
    scale: Mapping[Hashable, float], grid: Grid, names: list[str]
) -> dict[str, float]:
    known: dict[Any, str] = {
        **dict(zip(names, "xyz", strict=True)),
        **{dim: axis for dim, axis in zip(grid.dims, grid.axes, strict=True) if axis},
    }
    for name, factor in scale.items():
        if name not in known or not 0 < abs(factor) < np.inf:
            raise InputError(
                f"scale takes a length other than 0 for any of {tuple(known)}, "
                f"not {name!r}: {factor}"
            )
    return {known[name]: abs(float(factor)) for name, factor in scale.items()}


def to_unit_vector(longitude: Any, latitude: Any) -> list[Any]:
    """Return the unit vector from the centre of the globe to a point, given in degrees."""
    longitude, latitude = np.radians(longitude), np.radians(latitude)
    cos_latitude = np.cos(latitude)
    return [
        cos_latitude * np.cos(longitude),
        cos_latitude * np.sin(longitude),
        np.sin(latitude) + 0 * longitude,
    ]


def _compute_slopes(parts: list[Any], axis: int) -> list[Any]:
    """Return the derivative of each of x, y and z along `axis`; one-sided beside a NaN."""
    slopes: list[Any] = []
    for values in parts:
        if np.ndim(values) == 0 or values.shape[axis] == 1:
            slopes.append(0.0)
            continue
        before, after = _compute_differences(values, axis)
        one_sided = np.where(np.isnan(before), after, before)
        slopes.append(np.where(np.isnan(before + after), one_sided, (before + after) / 2))
    return slopes


def _compute_chords(parts: list[Any], axis: int) -> list[Any]:
    """Return `_compute_slopes` for points on a sphere, leaving out steps that cross a gap."""
    if parts[0].shape[axis] == 1:
        return [0.0] * 3
    before, after = np.stack([_compute_differences(values, axis) for values in parts], axis=1)
    lengths = [np.sqrt((step * step).sum(axis=0)) for step in (before, after)]
    shortest = np.fmin(*lengths)
    use_before, use_after = (length <= GAP_RATIO * shortest for length in lengths)
    one_sided = np.where(use_before, before, after)
    return list(np.where(use_before & use_after, (before + after) / 2, one_sided))


def _compute_differences(values: Array, axis: int) -> tuple[Array, Array]:
    """Return the backward and forward differences along `axis`, with NaN at the ends."""
    steps = np.diff(values, axis=axis)
    end = np.take(steps, [0], axis) * np.nan
    return np.concatenate([end, steps], axis), np.concatenate([steps, end], axis)


def _fill_from_nearest(sizes: np.ndarray) -> np.ndarray:
    """Give cells without a size, as in a strait one cell wide, that of the nearest cell."""
    is_missing = np.isnan(sizes)
    if is_missing.all() or not is_missing.any():
        return sizes
    from scipy.ndimage import distance_transform_edt

    return sizes[tuple(distance_transform_edt(is_missing, None, False, True))]
