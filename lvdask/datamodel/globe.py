"""Particles with longitude and latitude: finding these, and converting degrees to metres."""

import re
from collections.abc import Sequence

import numpy as np
import xarray as xr

from lvdask.core.errors import InputError
from lvdask.datamodel.axes import infer_axis, is_latitude, is_longitude
from lvdask.datamodel.geometry import EARTH_RADIUS, to_unit_vector
from lvdask.datamodel.units import get_metres
from lvdask.parallel.scheduling import compute_with_progress


def is_in_degrees(ds: xr.Dataset, names: Sequence[str]) -> bool:
    """Return whether the positions are longitude and latitude."""
    if len(names) > 1 and is_latitude(ds[names[0]]) and is_longitude(ds[names[1]]):
        raise InputError(f"positions go east, then north: name {names[1]} before {names[0]}")
    return len(names) > 1 and is_longitude(ds[names[0]]) and is_latitude(ds[names[1]])


def compute_geographic_centre(ds: xr.Dataset, names: Sequence[str]) -> tuple[float, float]:
    """Return the longitude and latitude of the particles' mean direction, to 0.01 degrees."""
    longitude, latitude = (ds[name].variable.astype(np.float64) for name in names[:2])
    parts = [part.mean() for part in to_unit_vector(longitude, latitude)]
    x, y, z, farthest = map(
        float, compute_with_progress("finding the origin", *parts, abs(latitude).max())
    )
    if not farthest <= 90:
        raise InputError(f"{names[1]} reaches {farthest:g}, which is no latitude in degrees")
    angles = np.degrees([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))]).round(2)
    return float(angles[0]), float(angles[1])


def project_to_metres(
    ds: xr.Dataset, names: Sequence[str], origin: tuple[float, float]
) -> xr.Dataset:
    """Give particles on the globe x, y and z in metres east, north and up from `origin`.

    The transformation is rigid, so distances are exact, also across the poles and the date line.
    """
    longitude, latitude = (ds[name].variable.astype(np.float64) for name in names[:2])
    renamed = dict(zip(names, ("longitude", "latitude", "height"), strict=False))
    radius: xr.Variable | float = EARTH_RADIUS
    if len(names) == 3:
        vertical = ds[names[2]]
        units = str(vertical.attrs.get("units", ""))
        if (metres := get_metres(units)) is None:
            raise InputError(
                f"{names[2]} has {f'the unit {units!r}' if units else 'no unit'}, so it cannot "
                f"join degrees in one distance: state a length, as in '{names[2]} (m)' in a "
                f"table, or leave it out with positions={list(names[:2])}"
            )
        deep = "depth" in f"{names[2]} {vertical.attrs.get('standard_name')}".lower()
        if str(vertical.attrs.get("positive", "down" if deep else "up")).lower() == "down":
            renamed[names[2]], metres = "depth", -metres
        radius = EARTH_RADIUS + metres * vertical.variable.astype(np.float64)
    out, east, pole = to_unit_vector(longitude - origin[0], latitude)
    sine, cosine = np.sin(np.radians(origin[1])), np.cos(np.radians(origin[1]))
    axes = {
        "x": ("east", radius * east),
        "y": ("north", radius * (cosine * pole - sine * out)),
        "z": ("up", radius * (cosine * out + sine * pole) - EARTH_RADIUS),
    }
    # The file's own positions stay, as coordinates, which no model takes as attributes.
    taken = {name: renamed.get(name, f"{name}_given") for name in axes if name in ds.variables}
    ds = ds.set_coords([*names, *taken]).rename_vars(taken)
    for axis, (way, values) in axes.items():
        attrs = {"units": "m", "long_name": f"distance {way} from the origin"}
        ds = ds.assign_coords({axis: (values.dims, values.data, attrs)})
    return ds.assign_attrs(origin_longitude=origin[0], origin_latitude=origin[1])


def find_geographic_positions(ds: xr.Dataset) -> list[str] | None:
    """Return the names of longitude, latitude and, if there is one, the vertical coordinate."""
    arrays = sorted((ds[name] for name in ds.variables), key=lambda array: -array.ndim)
    found = [next(filter(test, arrays), None) for test in (is_longitude, is_latitude)]
    if found[0] is None or found[1] is None:
        return None
    # Not every vertical variable qualifies: the depth of the sea floor is not a position.
    heights = [
        array
        for array in arrays
        if array.dims == found[0].dims
        and infer_axis(array) == "z"
        and (
            re.fullmatch("(?i)z|depth|height|alt(itude)?|elevation", str(array.name))
            or "axis" in array.attrs
        )
    ]
    return [str(array.name) for array in (found[0], found[1], *heights[:1])]
