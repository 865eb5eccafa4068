"""Conversion of a simulation cell to the box attributes of a particle Dataset."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from lvdask.core.errors import InputError
from lvdask.datamodel.box import Box
from lvdask.datamodel.particles import compute_bounds, get_axis_names

BOX_CHECK = "box_check"
"""An attribute with which a reader requests that the positions be read to check its box."""
ADJUST_BOX = "adjust"
"""Positions outside are wrapped along periodic axes, and extend the box along open axes."""
DISCARD_BOX = "discard"
"""The box is a default that the run may not have used; it is discarded if positions are outside."""

_SHEARED_CELL = "sheared_cell"
_SHEAR_TOLERANCE = 1e-7
_ROUNDING_MARGIN = 0.01


def create_box_attrs(origin: Any, vectors: Any, periodic: Sequence[bool]) -> dict[str, Any]:
    """Return the attributes of a box whose edges are the rows of `vectors`."""
    vectors, is_periodic = np.asarray(vectors, float), np.asarray(periodic, bool)
    sides = np.diag(vectors)
    is_sheared = np.abs(vectors - np.diag(sides)).max(axis=1) > _SHEAR_TOLERANCE * np.abs(sides)
    if (is_sheared & is_periodic).any():
        return {_SHEARED_CELL: vectors.ravel()}
    corners = np.sort([origin, origin + sides], axis=0)
    return {
        "box_min": corners[0],
        "box_max": corners[1],
        "periodic": (is_periodic & (sides != 0)).astype("i4"),
    }


def compute_cell_vectors(lengths: Any, degrees: Any) -> np.ndarray:
    """Return a crystal cell's edges as rows: the first along x, the second in the xy plane."""
    angles = np.asarray(degrees, float)
    alpha, beta, gamma = np.where(angles == 90, 0, np.cos(np.radians(angles)))
    cosines = [[1, gamma, beta], [gamma, 1, alpha], [beta, alpha, 1]]
    return np.linalg.cholesky(cosines) * np.asarray(lengths, float)[:, None]


def reconcile_box(ds: xr.Dataset, box: Any, periodic: Any, ranges: Sequence[Any]) -> xr.Dataset:
    """Make the file's box and the positions consistent; `ranges` has (min, max) or None per axis.

    Simulations write unwrapped positions, and let particles cross open boundaries.
    """
    axes = get_axis_names(ds)
    keys = ("box_min", "box_max", "periodic")
    ds = ds.assign_attrs(
        {key: ds.attrs[key][: len(axes)] for key in keys if np.shape(ds.attrs.get(key, ())) == (3,)}
    )
    check = ds.attrs.pop(BOX_CHECK, None)
    if box is not None:
        return ds
    if check and any(extent is None for extent in ranges):
        ranges = compute_bounds([ds[axis].data for axis in axes]).tolist()
    if check == DISCARD_BOX and not np.any(np.asarray(periodic, object)):
        low, high = ds.attrs["box_min"], ds.attrs["box_max"]
        margin = _ROUNDING_MARGIN * (high - low)
        minimum, maximum = np.transpose(ranges)
        if np.any(minimum < low - margin) or np.any(maximum > high + margin):
            ds.attrs = {key: value for key, value in ds.attrs.items() if key not in keys}
    if _SHEARED_CELL in ds.attrs and (periodic is None or np.any(np.asarray(periodic, object))):
        raise InputError(
            "the periodic box is sheared (triclinic) or rotated, but must be axis-aligned: "
            "pass periodic=False, or --periodic none, to use open boundaries"
        )
    file_box = Box.from_attrs(ds.attrs, len(axes), None, periodic)
    if any(extent is None or not np.isfinite(extent).all() for extent in ranges):
        return ds
    low, high = np.array(file_box.low), np.array(file_box.high)
    for k, (axis, (minimum, maximum)) in enumerate(zip(axes, ranges, strict=True)):
        if not file_box.known or low[k] == high[k]:
            low[k], high[k] = minimum, maximum
        elif file_box.limits[k, 0] <= minimum and maximum <= file_box.limits[k, 1]:
            continue
        elif file_box.periodic[k]:
            unwrapped, side = ds[axis].variable, high[k] - low[k]
            wrapped = unwrapped.copy(
                data=unwrapped.data - side * np.floor((unwrapped.data - low[k]) / side)
            )
            ds = ds.assign_coords({axis: wrapped, f"{axis}_unwrapped": unwrapped})
        else:
            low[k], high[k] = min(low[k], minimum), max(high[k], maximum)
    ds = ds.assign_attrs(box_min=low, box_max=high)
    return ds if file_box.known else ds.assign_attrs(box_is_extent=1)
