"""Interpreting the name and the CF attributes of a coordinate."""

import re
from typing import Any

import numpy as np
import xarray as xr

# Whole names in lower case, with the suffixes that models give to staggered grids.
_SUFFIX = r"(_?(\d+|[tuvwcghqflm]|rho|psi|stag|ocean|[tuw]_ocean|edges?|index|dim))?"
_USUAL_NAMES = {
    "x": "x|nx|xi|[nr]?lon|long|longitude|west_east|easting|col|column",
    "y": "y|ny|eta|[nr]?lat|latitude|south_north|northing|row",
    "z": "z|nz|[ipo]?lev|level|depth|height|alt|altitude|elevation|pressure|pressure_level|pfull|"
    "isobaric|isobaricinhpa|sigma|s|st|bottom_top|layer|slice",
}
_POOLED_NAMES = (
    r".*time.*|t|date|day|month|year|season|step(_\d)?|file|frame|snapshot|iteration|cycle|lead|"
    r".*member.*|ens|ensemble|realization|realisation|number|run|sample|channel|component.*|band"
)
_STANDARD_NAMES = {
    "x": "(grid_)?longitude|projection_x_coordinate",
    "y": "(grid_)?latitude|projection_y_coordinate",
    "z": "depth|height|altitude|air_pressure|model_level_number|(ocean|atmosphere)_.*coordinate.*",
}


def is_longitude(coord: xr.DataArray) -> bool:
    """Return whether a coordinate holds longitudes in degrees."""
    return _is_angle(coord, "e(ast)?", "longitude", "(nav_|geo|[xtur])?lon(g|gitude)?")


def is_latitude(coord: xr.DataArray) -> bool:
    """Return whether a coordinate holds latitudes in degrees."""
    return _is_angle(coord, "n(orth)?", "latitude", "(nav_|geo|[xtur])?lat(itude)?")


def is_rotated(coord: xr.DataArray) -> bool:
    """Return whether a longitude or latitude is measured from a rotated pole."""
    if "standard_name" in coord.attrs:
        return _matches_pattern("grid_l(ong|at)itude", coord.attrs["standard_name"])
    return _matches_pattern(f"rl(on|at){_SUFFIX}", coord.name)


def is_parametric(coord: xr.DataArray) -> bool:
    """Return whether a coordinate holds model levels, which are never lengths."""
    return (
        "formula_terms" in coord.attrs
        or "formula_terms" in coord.encoding
        or _matches_pattern("(ocean|atmosphere)_.*coordinate.*", coord.attrs.get("standard_name"))
        or _matches_pattern("level|layer|sigma_level", coord.attrs.get("units"))
    )


def get_period(coord: xr.DataArray) -> float | None:
    """Return the length after which a coordinate repeats, if its labels state one."""
    modulo = coord.attrs.get("modulo")
    if isinstance(modulo, int | float | np.number):
        return float(modulo) if modulo > 0 else None
    return 360.0 if is_longitude(coord) else None


def infer_axis(coord: xr.DataArray) -> str | None:
    """Return ``"x"``, ``"y"`` or ``"z"`` if the attributes or the name of a coordinate say so."""
    if (axis := str(coord.attrs.get("axis", "")).lower()) in _USUAL_NAMES:
        return axis
    if is_longitude(coord) or is_latitude(coord):
        return "x" if is_longitude(coord) else "y"
    if "positive" in coord.attrs or _matches_pattern(
        "h?pa|mb|m?bar|millibars?", coord.attrs.get("units")
    ):
        return "z"
    for axis, pattern in _STANDARD_NAMES.items():
        if _matches_pattern(pattern, coord.attrs.get("standard_name")):
            return axis
    for axis, pattern in _USUAL_NAMES.items():
        if _matches_pattern(f"({pattern}){_SUFFIX}", coord.name):
            return axis
    return None


def is_pooled(coord: xr.DataArray) -> bool:
    """Return whether a coordinate is time, member or another non-spatial dimension."""
    if str(coord.attrs.get("axis", "")).upper() in ("X", "Y", "Z"):
        return False
    return (
        coord.dtype.kind not in "iuf"  # dates of any calendar, durations, names of members
        or _matches_pattern("t|e", coord.attrs.get("axis"))
        or _matches_pattern(".* since .*", coord.attrs.get("units"))
        or _matches_pattern(_POOLED_NAMES, coord.attrs.get("standard_name"))
        or _matches_pattern(_POOLED_NAMES, coord.name)
    )


def _matches_pattern(pattern: str, text: Any) -> bool:
    return text is not None and re.fullmatch(pattern, str(text).strip().lower()) is not None


def _is_angle(coord: xr.DataArray, direction: str, standard: str, name: str) -> bool:
    units = coord.attrs.get("units")
    if _matches_pattern(f"degrees?[_ ]?({direction}|{standard})", units):
        return True
    is_named = _matches_pattern(f"(grid_)?{standard}", coord.attrs.get("standard_name"))
    is_named = is_named or _matches_pattern(name + _SUFFIX, coord.name)
    return is_named and (not units or _matches_pattern("deg(rees?)?", units))
