"""A Dataset as one that Zarr stores, and a schema that restores it exactly.

xarray's CF decoding cannot distinguish the attributes that it wrote from the user's, so results are
read without it.
"""

import json
import re
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from lvdask.core.errors import InputError
from lvdask.storage.array_encoding import compute_locally, decode_array, encode_array
from lvdask.storage.serialization import decode_value, encode_value

_PACKING_ATTRIBUTES = ("scale_factor", "add_offset", "_Unsigned")
# xarray writes, consumes or hides these, so the user's values are stored in the schema alone.
_RESERVED_ATTRIBUTE = re.compile(
    r"|lvdask|coordinates|dtype|_FillValue|_Encoding|_ARRAY_DIMENSIONS|_[nN][cC].*", re.DOTALL
)
_FORMAT_1_TIME_UNITS = re.compile(r"(days|hours|minutes|(milli|micro|nano)?seconds) since \S.*")


def encode_dataset(data: xr.Dataset) -> tuple[xr.Dataset, dict[str, Any]]:
    """Return the Dataset to write, and the schema for `decode_dataset`, in JSON's types."""
    if stacked := [name for name, index in data.xindexes.items() if _is_stacked(index)]:
        raise InputError(f"cannot save a stacked index: call .reset_index({stacked[0]!r}) first")
    if invalid := [dim for dim in data.dims if not isinstance(dim, str)]:
        raise InputError(f"cannot save the dimension {invalid[0]!r}: rename it to a string")
    variables, descriptions = {}, {}
    for name, variable in data.variables.items():
        variables[name], descriptions[name] = _encode_variable(name, variable)
    attrs, exact_attrs = _encode_attrs(data.attrs, "the Dataset", set())
    schema = {
        "variables": descriptions,
        "coords": list(data.coords),
        "indexes": list(data.xindexes),
        "attrs": exact_attrs,
    }
    # CF lists auxiliary coordinates separated by spaces, so other readers cannot get all names.
    coord_names = [name for name in data.coords if name in data.dims or " " not in str(name)]
    coords = xr.Coordinates({name: variables.pop(name) for name in coord_names}, indexes={})
    return xr.Dataset(variables, coords, attrs), schema


def decode_dataset(stored: xr.Dataset, schema: Mapping[str, Any]) -> xr.Dataset:
    """Undo `encode_dataset` for a Dataset that was opened without decoding or indexes.

    Variables that another program has added or re-encoded are decoded by their CF attributes.
    """
    descriptions = schema["variables"]
    coord_names = {*schema["coords"], *stored.dims}
    variables = {}
    for name in dict.fromkeys([*descriptions, *stored.variables]):
        if (variable := stored.variables.get(name)) is None:
            continue
        if name in descriptions and _is_described(variable, descriptions[name]):
            variables[name] = _decode_variable(variable, descriptions[name])
        else:
            coord_names.update(variable.attrs.pop("coordinates", "").split())
            variables[name] = xr.conventions.decode_cf_variable(name, variable)
    coord_names -= set(descriptions) - set(schema["coords"])
    index_names = [*schema["indexes"], *(dim for dim in stored.dims if dim not in descriptions)]
    index_names = [n for n in index_names if n in variables and variables[n].ndim == 1]
    for name in index_names:
        variables[name] = variables[name].compute(scheduler="synchronous")
    coords = {name: variables.pop(name) for name in list(variables) if name in coord_names}
    attrs = _decode_attrs(stored.attrs, schema["attrs"], ["coordinates"])
    data = xr.Dataset(variables, xr.Coordinates(coords, indexes={}), attrs)
    for name in index_names:
        # For a dimension, `assign_coords` keeps the type of a pandas index; `set_xindex` does not.
        is_dimension = coords[name].dims == (name,)
        data = data.assign_coords({name: coords[name]}) if is_dimension else data.set_xindex([name])
    return data[[*data.data_vars, *coords]] if index_names else data


def decode_format_1(stored: xr.Dataset) -> xr.Dataset:
    """Decode a result of format 1, which xarray encoded without a schema.

    Attributes that xarray cannot have written are the user's, and are hidden from its decoding.
    """
    hidden_attrs = {}
    for name, variable in stored.variables.items():
        attrs = variable.attrs
        keys = [*_PACKING_ATTRIBUTES, "missing_value"]
        fill_value = attrs.get("_FillValue")
        if not (isinstance(fill_value, float | np.floating) and np.isnan(fill_value)):
            keys.append("_FillValue")
        units = str(attrs.get("units"))
        if "since" in units and not ("calendar" in attrs and _FORMAT_1_TIME_UNITS.fullmatch(units)):
            keys += ["units", "calendar"]
        hidden_attrs[name] = {key: attrs.pop(key) for key in keys if key in attrs}
    data = xr.decode_cf(stored)
    for name, attrs in hidden_attrs.items():
        data.variables[name].attrs.update(attrs)
    for name in data.dims:
        if name in data.coords and name not in data.xindexes and data[name].ndim == 1:
            data = data.set_xindex([name])
    return data


def _is_stacked(index: xr.Index) -> bool:
    return isinstance(index, xr.indexes.PandasMultiIndex)


def _encode_variable(name: Hashable, variable: xr.Variable) -> tuple[xr.Variable, dict[str, Any]]:
    description = repr(name)
    if not np.isfinite(variable.shape).all():
        raise InputError(f"cannot save {description}: call compute_chunk_sizes on its Dask array")
    values, cf_attrs, steps = encode_array(variable.data, description)
    if hasattr(values, "rechunk"):  # Zarr needs equal chunks.
        values = values.rechunk(tuple(max(*sizes, 1) for sizes in values.chunks))
    hidden_keys = set(cf_attrs)
    if variable.dtype.kind not in "iu":  # Only integers are packed: other readers must not scale.
        hidden_keys.update(_PACKING_ATTRIBUTES)
    if variable.dtype.kind not in "iuf":
        hidden_keys.add("missing_value")
    attrs, exact_attrs = _encode_attrs(variable.attrs, description, hidden_keys)
    fill_value = variable.attrs.get("_FillValue")
    if variable.dtype.kind in "iuf" and _is_representable(fill_value, values.dtype):
        attrs["_FillValue"] = fill_value
    return xr.Variable(variable.dims, values, attrs | cf_attrs), {
        "kind": _get_dtype_kind(values.dtype),
        "cf_attrs": cf_attrs,
        "steps": encode_value(steps, description),
        "attrs": exact_attrs,
    }


def _is_representable(value: Any, dtype: np.dtype) -> bool:
    if not isinstance(value, int | float | np.integer | np.floating):
        return False
    with np.errstate(all="ignore"):
        return bool(np.asarray(value).dtype != object and np.asarray(value).astype(dtype) == value)


def _get_dtype_kind(dtype: np.dtype) -> str:
    return "O" if dtype.kind in "OTU" else dtype.kind


def _is_described(variable: xr.Variable, description: Mapping[str, Any]) -> bool:
    """Return whether a stored variable still has the encoding that `description` records."""
    cf_attrs = description["cf_attrs"].items()
    return _get_dtype_kind(variable.dtype) == description["kind"] and all(
        variable.attrs.get(key) == value for key, value in cf_attrs
    )


def _decode_variable(variable: xr.Variable, description: Mapping[str, Any]) -> xr.Variable:
    values = decode_array(variable.data, decode_value(description["steps"]))
    if variable.ndim == 0 and values.dtype == object:
        values = np.asarray(compute_locally(values))
    written_keys = ["coordinates", "dtype", "_FillValue", *description["cf_attrs"]]
    attrs = _decode_attrs(variable.attrs, description["attrs"], written_keys)
    # fastpath, or xarray would convert an object array of dates or strings.
    return xr.Variable(variable.dims, values, attrs, fastpath=values.dtype == object)


def _encode_attrs(
    attrs: Mapping[Any, Any], owner: str, hidden_keys: set[str]
) -> tuple[dict[str, Any], list[Any]]:
    """Return the attributes for Zarr, and ``[key, value, is_visible]`` where those are inexact."""
    visible, exact = {}, []
    for key, value in attrs.items():
        description = f"the attribute {key!r} of {owner}"
        encoded = encode_value(value, description)
        is_visible = (
            isinstance(key, str)
            and key not in hidden_keys
            and not _RESERVED_ATTRIBUTE.fullmatch(key)
        )
        if is_visible:
            visible[key] = _convert_to_json(value)
        if not is_visible or json.dumps(visible[key]) != json.dumps(encoded):
            exact.append([encode_value(key, description), encoded, is_visible])
    return visible, exact


def _decode_attrs(
    stored: Mapping[str, Any], exact: list[Any], written_keys: list[str]
) -> dict[Any, Any]:
    attrs = {key: value for key, value in stored.items() if key not in written_keys}
    for key, value, is_visible in decode_value(exact):
        # A visible attribute that another program has changed or deleted stays so.
        if not is_visible or (
            key in attrs
            and json.dumps(_convert_to_json(attrs[key])) == json.dumps(_convert_to_json(value))
        ):
            attrs[key] = value
    return attrs


def _convert_to_json(value: Any) -> Any:
    """Return the closest plain JSON value, for other readers."""
    if isinstance(value, np.ndarray | np.generic):
        is_plain = value.dtype.kind in "biuOSUT" or value.dtype.char in "efd"
        value = value.tolist() if is_plain else str(value)
    if isinstance(value, list | tuple | range):
        return [_convert_to_json(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, Mapping):
        return {str(key): _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if value is None or isinstance(value, bool | int | float | str) else str(value)
