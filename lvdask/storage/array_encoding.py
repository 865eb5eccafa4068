"""Arrays of any dtype as arrays that Zarr stores exactly, with CF attributes for other readers."""

import json
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lvdask.core.devices import is_lazy
from lvdask.core.errors import InputError
from lvdask.storage.serialization import create_object_array, decode_value, encode_value

_TIME_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_CFTIME_UNITS = "microseconds since 1970-01-01"
_ESCAPE = "\ufffc"
"""Precedes the JSON of each element of an object array that is not plain text."""


class EncodedArray(NamedTuple):
    """An array as it is stored."""

    values: Any
    attrs: dict[str, Any]
    """The CF attributes with which xarray decodes `values`."""
    steps: list[list[Any]]
    """The ``[operation, *arguments]`` with which `decode_array` restores the array, in order."""


def encode_array(values: Any, description: str) -> EncodedArray:
    """Encode a NumPy, Dask or pandas array; `description` names it in errors."""
    dtype = values.dtype
    if not isinstance(dtype, np.dtype):
        return _encode_extension_array(values, description)
    if dtype.kind in "mM":
        unit = _TIME_UNITS[np.datetime_data(dtype)[0]]
        attrs = {"units": unit, "dtype": dtype.name}
        if dtype.kind == "M":
            attrs = {"units": f"{unit} since 1970-01-01", "calendar": "proleptic_gregorian"}
        return EncodedArray(values.astype(np.int64), attrs, [["astype", dtype]])
    if dtype.kind in "OT":
        return _encode_objects(np.asarray(values), description)
    if dtype.char in "gG" or dtype.hasobject:
        raise InputError(f"cannot save {description}: Zarr has no dtype {dtype}; use astype")
    if not dtype.isnative:
        return EncodedArray(values.astype(dtype.newbyteorder("=")), {}, [["astype", dtype]])
    return EncodedArray(values, {}, [])


def decode_array(values: Any, steps: list[list[Any]]) -> Any:
    """Undo `encode_array`. A Dask array stays lazy, unless it becomes a pandas array."""
    for operation, *arguments in steps:
        if operation == "astype":
            values = values.astype(*arguments)
        elif operation == "pandas":
            values = _create_extension_array(compute_locally(values), *arguments)
        else:
            function: Any = {"cftime": _decode_cftime, "unescape": _unescape_objects}[operation]
            if is_lazy(values):
                meta = np.empty((0,) * values.ndim, object)
                values = values.map_blocks(function, *arguments, dtype=object, meta=meta)
            else:
                values = function(values, *arguments)
    return values


def compute_locally(values: Any) -> Any:
    """Return a small stored array in memory, without involving a cluster."""
    return values.compute(scheduler="synchronous") if is_lazy(values) else values


def fill_missing_integers(values: Any) -> tuple[np.ndarray, int]:
    """Return nullable integers or booleans with an unused value for NA, and that value."""
    dtype = np.dtype(np.int8 if values.dtype.kind == "b" else values.dtype.numpy_dtype)
    is_missing = np.asarray(values.isna())
    filled = values.to_numpy(dtype, na_value=values.dtype.numpy_dtype.type(0)).copy()
    used_values = set(np.unique(filled[~is_missing]).tolist())
    if len(used_values) > np.iinfo(dtype).max - np.iinfo(dtype).min:
        filled = filled.astype(np.int64)
    fill_value = int(np.iinfo(filled.dtype).max)
    while fill_value in used_values:
        fill_value -= 1
    filled[is_missing] = fill_value
    return filled, fill_value


def _encode_extension_array(values: Any, description: str) -> EncodedArray:
    dtype, fill_value = values.dtype, None
    has_missing = bool(np.asarray(values.isna()).any())
    is_numeric = dtype.kind in "biuf" and hasattr(dtype, "numpy_dtype")
    if isinstance(dtype, pd.DatetimeTZDtype):
        plain = values.tz_convert(None).to_numpy()
    elif is_numeric and dtype.kind == "f":
        plain = values.to_numpy(dtype.numpy_dtype, na_value=np.nan)
    elif is_numeric and has_missing:
        plain, fill_value = fill_missing_integers(values)
    elif is_numeric:
        plain = values.to_numpy(dtype.numpy_dtype)
    elif isinstance(dtype, pd.CategoricalDtype) and not has_missing:
        plain = np.asarray(values)
    else:
        plain = create_object_array(values, len(values))
    stored, attrs, steps = encode_array(plain, description)
    if fill_value is not None:
        attrs = {"_FillValue": fill_value}
    return EncodedArray(stored, attrs, [*steps, ["pandas", dtype, fill_value]])


def _create_extension_array(values: np.ndarray, dtype: Any, fill_value: int | None) -> Any:
    if isinstance(dtype, pd.DatetimeTZDtype):
        return pd.DatetimeIndex(values, tz="UTC").tz_convert(dtype.tz).array
    if fill_value is None:
        return pd.array(values, dtype)
    array = pd.array(values.astype(dtype.numpy_dtype), dtype)
    array[values == fill_value] = pd.NA
    return array


def _encode_objects(values: np.ndarray, description: str) -> EncodedArray:
    items = values.ravel().tolist()
    if (encoded := _encode_cftime(items, values.shape)) is not None:
        return encoded
    texts = [
        item if _is_plain_text(item) else _ESCAPE + json.dumps(encode_value(item, description))
        for item in items
    ]
    steps: list[list[Any]] = [["unescape"]]
    if values.dtype.kind == "T":
        steps.append(["astype", values.dtype])
    stored = create_object_array(texts, values.shape)
    # xarray infers float for an empty object array.
    return EncodedArray(stored if texts else stored.astype("U1"), {}, steps)


def _is_plain_text(item: Any) -> bool:
    # Surrogates, which UTF-8 cannot encode, and NUL are not printable.
    return type(item) is str and item.isprintable() and not item.startswith(_ESCAPE)


def _unescape_objects(texts: np.ndarray) -> np.ndarray:
    items = (
        decode_value(json.loads(text[1:])) if text.startswith(_ESCAPE) else text
        for text in np.asarray(texts).ravel().tolist()
    )
    return create_object_array(items, np.shape(texts))


def _encode_cftime(items: list[Any], shape: tuple[int, ...]) -> EncodedArray | None:
    """Return dates as CF numbers, or None unless all `items` are dates of one cftime calendar."""
    if not items or not all(type(item).__module__.startswith("cftime") for item in items):
        return None
    import cftime

    calendars = {(item.calendar, item.has_year_zero) for item in items}
    # int64 microseconds span 292,000 years.
    if len(calendars) > 1 or any(abs(item.year) > 250_000 for item in items):
        return None
    calendar, has_year_zero = calendars.pop()
    numbers = cftime.date2num(items, _CFTIME_UNITS, calendar, has_year_zero)
    return EncodedArray(
        np.asarray(numbers, np.int64).reshape(shape),
        {"units": _CFTIME_UNITS, "calendar": calendar},
        [["cftime", calendar, has_year_zero]],
    )


def _decode_cftime(numbers: np.ndarray, calendar: str, has_year_zero: bool) -> np.ndarray:
    import cftime

    dates = cftime.num2date(np.ravel(numbers), _CFTIME_UNITS, calendar, has_year_zero=has_year_zero)
    return create_object_array(dates, np.shape(numbers))
