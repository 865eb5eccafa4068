"""Coordinates that a file defines by a formula: heights of model levels, and rotated poles."""

import re
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import xarray as xr

from lvdask.core.devices import is_lazy, to_cpu
from lvdask.datamodel.axes import is_latitude, is_longitude, is_rotated
from lvdask.datamodel.grid import Volume, decode_values
from lvdask.datamodel.units import get_metres
from lvdask.parallel.chunking import choose_file_chunk_shape

_WRF_GRAVITY = 9.81


def _compute_ocean_s(s: Any, eta: Any, depth: Any, a: Any, b: Any, depth_c: Any) -> Any:
    stretching = (1 - b) * np.sinh(a * s) / np.sinh(a)
    stretching = stretching + b * (np.tanh(a * (s + 0.5)) / (2 * np.tanh(0.5 * a)) - 0.5)
    return eta * (1 + s) + depth_c * s + (depth - depth_c) * stretching


def _compute_ocean_s_g1(s: Any, c: Any, eta: Any, depth: Any, depth_c: Any) -> Any:
    height_at_rest = depth_c * s + (depth - depth_c) * c
    return height_at_rest + eta * (1 + height_at_rest / depth)


def _compute_ocean_s_g2(s: Any, c: Any, eta: Any, depth: Any, depth_c: Any) -> Any:
    return eta + (eta + depth) * (depth_c * s + depth * c) / (depth_c + depth)


# CF conventions, appendix D: the terms and the height of each standard name.
_FORMULAS: dict[str, tuple[str, Callable[..., Any]]] = {
    "atmosphere_hybrid_height_coordinate": ("a b orog", lambda a, b, orog: a + b * orog),
    "atmosphere_sleve_coordinate": (
        "a b1 b2 ztop zsurf1 zsurf2",
        lambda a, b1, b2, top, surface1, surface2: a * top + b1 * surface1 + b2 * surface2,
    ),
    "ocean_sigma_coordinate": (
        "sigma eta depth",
        lambda sigma, eta, depth: eta + sigma * (depth + eta),
    ),
    "ocean_s_coordinate": ("s eta depth a b depth_c", _compute_ocean_s),
    "ocean_s_coordinate_g1": ("s c eta depth depth_c", _compute_ocean_s_g1),
    "ocean_s_coordinate_g2": ("s c eta depth depth_c", _compute_ocean_s_g2),
}


def assign_derived_coordinates(volume: Volume) -> Volume:
    """Add the heights and the true longitudes and latitudes that `volume` defines by formulas.

    The height in metres of the levels along ``dim`` is the lazy coordinate ``z_<dim>``.
    """
    variables = volume.variables if isinstance(volume, xr.Dataset) else volume.coords
    derived_dims = {variable.attrs.get("level_dim") for variable in variables.values()}
    heights = [
        _compute_height(volume, volume[name])
        for name, variable in variables.items()
        if str(variable.attrs.get("standard_name")) in _FORMULAS
        and variable.ndim == 1
        and variable.dims[0] not in derived_dims
    ]
    is_wrf = {"PH", "PHB"} <= set(variables) and "bottom_top_stag" in volume["PH"].dims
    if is_wrf and "bottom_top_stag" not in derived_dims:
        interfaces = (_read_term(volume["PH"]) + _read_term(volume["PHB"])) / _WRF_GRAVITY
        lower, upper = (interfaces.isel(bottom_top_stag=s) for s in (slice(-1), slice(1, None)))
        dims = ["bottom_top" if dim == "bottom_top_stag" else dim for dim in interfaces.dims]
        if volume.sizes.get("bottom_top") == lower.sizes["bottom_top_stag"]:
            heights.append(("bottom_top", xr.Variable(dims, (lower + upper).data / 2)))
        heights.append(("bottom_top_stag", interfaces))
    coords = _unrotate(volume)
    for dim, height in filter(None, heights):
        attrs = {"long_name": "height", "units": "m", "positive": "up", "level_dim": str(dim)}
        coords[f"z_{dim}"] = xr.Variable(height.dims, height.data.astype(np.float32), attrs)
    coords = {name: coord for name, coord in coords.items() if name not in variables}
    return volume.assign_coords(coords) if coords else volume


def _compute_height(volume: Any, level: xr.DataArray) -> tuple[Hashable, xr.Variable] | None:
    """Return the dimension of `level` and its heights, if `volume` has its terms."""
    formula = _FORMULAS[level.attrs["standard_name"]]
    text = str(level.attrs.get("formula_terms", level.encoding.get("formula_terms", "")))
    names = {term.lower(): name for term, name in re.findall(r"(\w+)\s*:\s*(\S+)", text)}
    variables = volume.variables if isinstance(volume, xr.Dataset) else volume.coords
    terms: list[Any] = []
    for term in formula[0].split():
        if names.get(term) in variables:
            array = volume[names[term]]
            terms.append(_read_term(array) * (get_metres(str(array.attrs.get("units"))) or 1))
        elif term == "eta":  # subsets often omit the free surface, which is small
            terms.append(0.0)
        else:
            return None
    height, dim = formula[1](*terms), level.dims[0]
    arrays = volume.data_vars.values() if isinstance(volume, xr.Dataset) else [volume]
    template = next((array for array in arrays if set(height.dims) <= set(array.dims)), None)
    if template is None or dim not in height.dims:
        return None
    return dim, height.transpose(*(name for name in template.dims if name in height.dims))


def _read_term(array: xr.DataArray) -> xr.Variable:
    """Return a term as a lazy variable on the host, since a height is as large as a field."""
    variable = to_cpu(decode_values(array.reset_coords(drop=True))).variable.to_base_variable()
    if not is_lazy(variable._data):
        variable = variable.chunk(
            dict(zip(array.dims, choose_file_chunk_shape(array), strict=True))
        )
    # Small chunks of levels bound the chunks of the product with a horizontal field.
    return variable.chunk(dict.fromkeys(variable.dims, 16)) if variable.ndim == 1 else variable


def _unrotate(volume: Any) -> dict[str, xr.Variable]:
    """Return ``lon`` and ``lat`` of a rotated-pole grid that lacks them."""
    variables = volume.variables if isinstance(volume, xr.Dataset) else volume.coords
    mappings = [
        variable.attrs
        for variable in variables.values()
        if variable.attrs.get("grid_mapping_name") == "rotated_latitude_longitude"
        and {"grid_north_pole_latitude", "grid_north_pole_longitude"} <= set(variable.attrs)
    ]
    if len(mappings) != 1:
        return {}
    longitudes, latitudes = (
        [coord for coord in volume.coords.values() if test(coord)]
        for test in (is_longitude, is_latitude)
    )
    angles = [*longitudes, *latitudes]
    if (len(longitudes), len(latitudes)) != (1, 1) or not all(
        is_rotated(coord) and coord.dims == (coord.name,) for coord in angles
    ):
        return {}
    (mapping,) = mappings
    offset = float(mapping.get("north_pole_grid_longitude", 0))
    rotated_x, rotated_y = (coord.to_numpy().astype(np.float64) for coord in angles)
    rotated_x, rotated_y = np.radians(np.meshgrid(rotated_x - offset, rotated_y))
    pole = np.radians(float(mapping["grid_north_pole_latitude"]))
    x, y = np.cos(rotated_y) * np.cos(rotated_x), np.cos(rotated_y) * np.sin(rotated_x)
    z = np.sin(rotated_y)
    x, z = np.sin(pole) * x - np.cos(pole) * z, np.cos(pole) * x + np.sin(pole) * z
    longitude = (np.degrees(np.arctan2(y, x)) + float(mapping["grid_north_pole_longitude"])) % 360
    latitude = np.degrees(np.arctan2(z, np.hypot(x, y)))
    dims = latitudes[0].name, longitudes[0].name
    return {
        "lon": xr.Variable(dims, longitude - 180, {"units": "degrees_east"}),
        "lat": xr.Variable(dims, latitude, {"units": "degrees_north"}),
    }
