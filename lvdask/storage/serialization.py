"""Python, NumPy and pandas values as JSON that preserves their types.

Values of JSON's own types are stored unchanged, and any other as ``{tag: arguments}``. The tags are
part of the saved format.
"""

import base64
import datetime
import decimal
import zoneinfo
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pandas as pd

from lvdask.core.errors import InputError


def encode_value(value: Any, description: str) -> Any:
    """Return `value` in JSON's types; `description` names it in the error if that is impossible."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list):
        return [encode_value(item, description) for item in value]
    if (tagged := _decompose_value(value)) is None:
        raise InputError(
            f"cannot save {description}: it holds {value!r:.60}, of the unsupported type "
            f"{type(value).__name__}; convert that to numbers or text"
        )
    tag, arguments = tagged
    return {tag: encode_value(list(arguments), description)}


def decode_value(encoded: Any) -> Any:
    """Return the value from which `encode_value` made `encoded`."""
    if isinstance(encoded, list):
        return [decode_value(item) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((tag, arguments),) = encoded.items()
    return _CONSTRUCTORS[tag](*decode_value(arguments))


def create_object_array(items: Any, shape: Any) -> np.ndarray:
    """Return an object array of `items`, without unpacking those that are sequences."""
    return np.fromiter(items, object, int(np.prod(shape))).reshape(shape)


def _decompose_value(value: Any) -> tuple[str, Any] | None:
    """Return a key of `_CONSTRUCTORS`, and the arguments that rebuild `value`."""
    match value:
        case np.ndarray() | np.generic():
            return _decompose_array(value)
        case np.dtype():
            return "dtype", [np.lib.format.dtype_to_descr(value) if value.kind != "T" else "T"]
        case str() | int() | float():  # Subclasses, such as enumerations, become the base type.
            base = next(cls for cls in (str, int, float) if isinstance(value, cls))
            return "scalar", [str.__str__(value) if isinstance(value, str) else base(value)]
        case tuple():
            return "tuple", value
        case set() | frozenset():
            return "set" if isinstance(value, set) else "frozenset", sorted(value, key=repr)
        case Mapping():
            return "dict", map(list, value.items())
        case bytes():
            return "bytes", [base64.b64encode(value).decode()]
        case complex():
            return "complex", [value.real, value.imag]
        case range():
            return "range", [value.start, value.stop, value.step]
        case slice():
            return "slice", [value.start, value.stop, value.step]
        case PurePath():
            return "path", [str(value)]
        case decimal.Decimal():
            return "decimal", [str(value)]
    return _decompose_pandas_value(value) or _decompose_time(value)


def _decompose_array(value: np.ndarray | np.generic) -> tuple[str, Any] | None:
    array = np.asarray(value)
    if np.ma.isMaskedArray(value) or (array.dtype.names and array.dtype.hasobject):
        return None
    if array.dtype.kind in "OT":
        return "object_array", [array.dtype, list(array.shape), array.ravel().tolist()]
    if isinstance(value, np.generic):
        return "numpy_scalar", [array.dtype, array.tobytes()]
    return "array", [array.dtype, list(array.shape), array.tobytes()]


def _decompose_pandas_value(value: Any) -> tuple[str, Any] | None:
    if value is pd.NA or value is pd.NaT:
        return "NA" if value is pd.NA else "NaT", []
    match value:
        case pd.Timestamp():
            return "Timestamp", [value.asm8, value.tz]
        case pd.Timedelta():
            return "Timedelta", [value.asm8]
        case pd.Period():
            return "Period", [value.ordinal, value.freqstr]
        case pd.Interval():
            return "Interval", [value.left, value.right, value.closed]
        case pd.RangeIndex():
            return "RangeIndex", [value.start, value.stop, value.step, value.name]
        case pd.MultiIndex():
            return "MultiIndex", [value.get_level_values(k) for k in range(value.nlevels)]
        case pd.DatetimeIndex() | pd.TimedeltaIndex() if value.freq is not None:
            return "regular_index", [type(value)(value, freq=None), value.freqstr]
        case pd.Index():
            return "Index", [value.tolist(), value.dtype, value.name]
        case pd.CategoricalDtype():
            return "CategoricalDtype", [value.categories, value.ordered]
        case pd.StringDtype():
            return "StringDtype", [value.storage, value.na_value]
        case pd.DatetimeTZDtype():
            return "DatetimeTZDtype", [value.unit, value.tz]
        case pd.SparseDtype():
            return "SparseDtype", [value.subtype, value.fill_value]
        case pd.ArrowDtype():
            import pyarrow as pa

            return "ArrowDtype", [pa.schema([("", value.pyarrow_dtype)]).serialize().to_pybytes()]
        case pd.api.extensions.ExtensionDtype() if type(value).__module__.startswith("pandas"):
            return "pandas_dtype", [str(value)]
    return None


def _decompose_time(value: Any) -> tuple[str, Any] | None:
    match value:
        case datetime.datetime():
            return "datetime", [value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold]
        case datetime.date():
            return "date", [value.isoformat()]
        case datetime.time():
            return "time", [value.isoformat()]
        case datetime.timedelta():
            return "timedelta", [value.days, value.seconds, value.microseconds]
        case datetime.timezone():
            return "timezone", [value.utcoffset(None)]
        case datetime.tzinfo() if key := getattr(value, "key", getattr(value, "zone", None)):
            return "ZoneInfo", [key]
    if type(value).__module__.startswith("cftime") and hasattr(value, "calendar"):
        return "cftime", [
            value.calendar,
            value.has_year_zero,
            *value.timetuple()[:6],
            value.microsecond,
        ]
    return None


def _create_cftime(calendar: str, has_year_zero: bool, *fields: int) -> Any:
    import cftime

    # num2date selects the subclass of each calendar.
    cls: Any = type(cftime.num2date(0, "days since 2000-01-01", calendar))
    return cls(*fields, has_year_zero=has_year_zero)


def set_frequency(index: Any, frequency: str) -> Any:
    """Return a DatetimeIndex or TimedeltaIndex with the frequency of that name."""
    try:
        return type(index)(index, freq=frequency)
    except ValueError:  # A custom frequency, such as business days with holidays, has no name.
        return index


def _create_arrow_dtype(schema: bytes) -> pd.ArrowDtype:
    import pyarrow as pa

    return pd.ArrowDtype(pa.ipc.read_schema(pa.py_buffer(schema)).types[0])


_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "scalar": lambda value: value,
    "tuple": lambda *items: items,
    "set": lambda *items: set(items),
    "frozenset": lambda *items: frozenset(items),
    "dict": lambda *items: dict(items),
    "bytes": base64.b64decode,
    "complex": complex,
    "range": range,
    "slice": slice,
    "path": Path,
    "decimal": decimal.Decimal,
    "dtype": np.lib.format.descr_to_dtype,
    "array": lambda dtype, shape, data: np.frombuffer(data, dtype).reshape(shape).copy(),
    "numpy_scalar": lambda dtype, data: np.frombuffer(data, dtype)[0],
    "object_array": lambda dtype, shape, items: create_object_array(items, shape).astype(dtype),
    "datetime": lambda text, zone, fold: datetime.datetime.fromisoformat(text).replace(
        tzinfo=zone, fold=fold
    ),
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": datetime.timedelta,
    "timezone": datetime.timezone,
    "ZoneInfo": zoneinfo.ZoneInfo,
    "cftime": _create_cftime,
    "NA": lambda: pd.NA,
    "NaT": lambda: pd.NaT,
    "Timestamp": lambda utc, zone: pd.Timestamp(utc, tz="UTC").tz_convert(zone),
    "Timedelta": pd.Timedelta,
    "Period": lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
    "Interval": pd.Interval,
    "RangeIndex": lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    "MultiIndex": lambda *levels: pd.MultiIndex.from_arrays(levels),
    "Index": lambda items, dtype, name: pd.Index(items, dtype, name=name, tupleize_cols=False),
    "regular_index": set_frequency,
    "CategoricalDtype": pd.CategoricalDtype,
    "StringDtype": pd.StringDtype,
    "DatetimeTZDtype": pd.DatetimeTZDtype,
    "SparseDtype": pd.SparseDtype,
    "ArrowDtype": _create_arrow_dtype,
    "pandas_dtype": pd.api.types.pandas_dtype,
}
