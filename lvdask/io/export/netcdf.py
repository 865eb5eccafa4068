"""Exports to netCDF, and the CF attributes that all exports carry."""

import json
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from lvdask.core.errors import InputError
from lvdask.core.version import VERSION
from lvdask.datamodel.axes import infer_axis, is_latitude, is_longitude, is_rotated
from lvdask.datamodel.particles import DIM, get_axis_names
from lvdask.io.export.meshes import sanitise_names
from lvdask.io.formats import to_storable_attrs
from lvdask.parallel.scheduling import compute_with_progress
from lvdask.storage.atomic import SIGNATURE

_ILLEGAL_NAME_CHARACTERS = r"^\W|[/\x00-\x1f\x7f]| $"


def assign_cf_attrs(ds: xr.Dataset) -> xr.Dataset:
    """Return a copy with attributes that any format can store, and those that CF requires."""
    ds = ds.reset_index(
        [name for name, index in ds.indexes.items() if index.nlevels > 1 and name in ds.dims]
    )
    if {"x", "y"} <= set(ds.variables) and ds["x"].dims == ds["y"].dims == (DIM,):
        ds = ds.set_coords([axis for axis in "xyz" if axis in ds.variables])
    ds = ds.copy().drop_encoding()
    bounds = {variable.attrs.get("bounds") for variable in ds.variables.values()}
    for name, variable in ds.variables.items():
        attrs = _encode_attrs(variable.attrs)
        if attrs.get("bounds") not in ds.variables:
            attrs.pop("bounds", None)
        if "standard_name" not in attrs and name not in bounds:
            attrs.setdefault("long_name", str(name).replace("_", " "))
        if name in ds.coords and variable.dtype.kind in "iuf":
            is_angle = is_longitude(ds[name]) or is_latitude(ds[name])
            if is_angle and is_rotated(ds[name]):
                attrs.setdefault("units", "degrees")
            elif is_angle:
                attrs["units"] = "degrees_east" if is_longitude(ds[name]) else "degrees_north"
            if (name in ds.dims or name in get_axis_names(ds)) and (axis := infer_axis(ds[name])):
                attrs.setdefault("axis", axis.upper())
        variable.attrs = attrs
    history = [str(ds.attrs.get("history", "")), f"exported by lvdask {VERSION}"]
    ds.attrs = _encode_attrs(ds.attrs) | {
        "Conventions": "CF-1.11",
        "history": "\n".join(history).strip(),
    }
    return ds


def write_netcdf(ds: xr.Dataset, path: Path) -> None:
    """Write netCDF-4, chunk by chunk."""
    legal_names = sanitise_names(
        {str(name): name for name in [*ds.dims, *ds.variables]}, _ILLEGAL_NAME_CHARACTERS, []
    )
    ds = ds.rename({old: new for new, old in legal_names.items() if old != new})
    for name, variable in ds.variables.items():
        if variable.dtype.kind not in "iu":
            # Only integers are packed. On other values a reader would apply these a second time.
            for key in {"scale_factor", "add_offset"} & set(variable.attrs):
                variable.attrs[f"original_{key}"] = variable.attrs.pop(key)
        if variable.dtype == np.float16:
            ds[name] = variable.astype(np.float32)
    # CF allows no missing values in a coordinate along its own dimension.
    encoding: dict[Hashable, Any] = {name: {"_FillValue": None} for name in ds.indexes}
    try:
        writes = ds.to_netcdf(path, engine="netcdf4", encoding=encoding, compute=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"the data cannot be written as netCDF: {error}") from error
    compute_with_progress("computing, writing", writes)
    with path.open("ab") as file:
        file.write(SIGNATURE.encode())


def _encode_attrs(attrs: dict[Any, Any]) -> dict[str, Any]:
    # The lvdask_* attributes contain local paths, which must not be exported.
    attrs = {
        str(k): v for k, v in attrs.items() if v is not None and not str(k).startswith("lvdask")
    }
    storable = to_storable_attrs(attrs)
    for key, value in attrs.items():
        if key not in storable:
            is_string_list = isinstance(value, list | tuple) and all(
                isinstance(item, str) for item in value
            )
            storable[key] = (
                list(value) if is_string_list and value else json.dumps(value, default=str)
            )
    return sanitise_names(storable, _ILLEGAL_NAME_CHARACTERS, [])
