"""Missing values that xarray does not decode: valid ranges, unwritten values, undeclared fills."""

import functools
import logging
import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from xarray.coding.common import lazy_elemwise_func
from xarray.core.indexing import LazilyIndexedArray

from lvdask.core.devices import Array, get_array_module, is_lazy, is_on_gpu

_logger = logging.getLogger(__name__)

RANGE_ATTRS = ("valid_range", "valid_min", "valid_max")

# What the netCDF library stores where nothing was written. It defines none for bytes.
_DEFAULT_FILL_VALUES = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}
_MAX_PROBE_SIZE = 2**22
_SAMPLE_SIZE = 2**15
_MAX_CODE_PASSES = 4
_MIN_ROUND_CODE = 1e9
_MIN_ROUND_CODE_RATIO = 1e4
# Matches a number formatted with ".5e", without trailing zeros in the mantissa.
_FILL_CODE = re.compile(
    r"""
      -9\.9+e\+\d+ | 9\.99+e\+\d+ | -([78])\.\1\1+e\+\d+    # -99, 999, -999.9, -8888
    | -1\.e\+0[4-8] | -?\d\.\d{0,3}e\+(09|[1-9]\d+)         # -1e4, 1e20, -9e33
    | -?3\.2767e\+04 | -3\.2768e\+04 | -2\.14748e\+09       # limits of int16, minimum of int32
    | -?1\.26765e\+30                                       # 2**100, in HDF-EOS
    | -?(9\.96921e\+36 | 3\.40282e\+38 | 1\.79769e\+308)    # netCDF's default, float maxima
    """,
    re.VERBOSE,
)


def mask_invalid(variable: xr.Variable) -> xr.Variable:
    """Set values outside the CF valid range, and unwritten netCDF values, to NaN.

    `variable` is already decoded by xarray, and stays lazy. The range attributes are removed,
    because they would not apply to values computed from the result.
    """
    if variable.dtype.kind not in "iuf":
        return variable
    low, high = _get_valid_range(variable)
    fill_values = _get_default_fill_values(variable) + _get_text_fill_values(variable)
    attrs = {key: value for key, value in variable.attrs.items() if key not in RANGE_ATTRS}
    data: Any = variable._data
    encoding = dict(variable.encoding)
    if fill_values or low > -math.inf or high < math.inf:
        dtype = np.result_type(variable.dtype, np.float32)
        mask = functools.partial(_mask_block, fill_values=fill_values, low=low, high=high)
        if is_lazy(data):
            data = data.map_blocks(mask, meta=data._meta.astype(dtype))
        elif variable._in_memory or is_on_gpu(data):
            data = mask(variable.data)
        else:
            data = LazilyIndexedArray(lazy_elemwise_func(data, mask, dtype))
        # The encoding must no longer describe raw netCDF values, or an integer type without NaN.
        encoding.pop("source", None)
        if isinstance(encoding.get("missing_value"), str):
            del encoding["missing_value"]
        if not {"_FillValue", "missing_value"} & set(encoding):
            for key in ("dtype", "scale_factor", "add_offset", "_Unsigned"):
                encoding.pop(key, None)
    elif len(attrs) == len(variable.attrs):
        return variable
    return xr.Variable(variable.dims, data, attrs, encoding)


def mask_values(data: Array, fill_values: Sequence[float]) -> Array:
    """Return `data` with NaN in place of `fill_values`; lazy if `data` is."""
    if not fill_values:
        return data
    mask = functools.partial(_mask_block, fill_values=tuple(fill_values))
    if is_lazy(data):
        return data.map_blocks(mask, meta=data._meta.astype(np.result_type(data.dtype, np.float32)))
    return mask(data)


def find_fill_values(
    low: float, high: float, compute_range: Callable[[list[float]], tuple[float, float]]
) -> tuple[list[float], float, float]:
    """Return the undeclared fill values of an array, and its range without them.

    A fill value is a conventional code, such as -999 or 1e37, that a gap separates from all other
    values. `low` and `high` are the array's finite range. ``compute_range(excluded_values)`` is
    called only if one of them is such a code.
    """
    codes, inner_low, inner_high = _strip_codes(low, high, compute_range, _is_fill_code)
    if not inner_low < inner_high:  # a mask may use any two values
        return [], low, high
    fill_values = [code for code in codes if _is_separated(code, inner_low, inner_high)]
    if fill_values:
        _logger.warning("Treating the undeclared fill values %s as missing", fill_values)
    valid_values = [inner_low, inner_high, *(v for v in codes if v not in fill_values)]
    return fill_values, min(valid_values), max(valid_values)


def mask_distant_fill_values(data: Array, levels: Sequence[float]) -> Array:
    """Mask undeclared fill values far from `levels` in float `data`, without an extra pass.

    Each block decides from its own values, so the rule is stricter than `find_fill_values`.
    """
    if data.dtype.kind != "f" or data.dtype.itemsize < 4:
        return data
    mask = functools.partial(_mask_distant_block, level_range=(min(levels), max(levels)))
    return data.map_blocks(mask, meta=data._meta) if is_lazy(data) else mask(data)


def compute_finite_range(
    values: Array, excluded_values: Sequence[float] = ()
) -> tuple[float, float]:
    """Return the finite range of `values` without `excluded_values`; (inf, -inf) if it is empty."""
    values = mask_values(values, excluded_values)
    if values.size == 0:
        return math.inf, -math.inf
    low, high = float(values.min()), float(values.max())
    if math.isfinite(low) and math.isfinite(high):
        return low, high
    return compute_finite_range(values[get_array_module(values).isfinite(values)])


def _mask_distant_block(values: Array, level_range: tuple[float, float]) -> Array:
    stride = max(round((values.size / _SAMPLE_SIZE) ** (1 / values.ndim)), 1)
    sample = values[(slice(None, None, stride),) * values.ndim]
    # The sample keeps blocks without a code, which are the usual case, from being scanned.
    if not _find_distant_codes(sample, level_range):
        return values
    if fill_values := _find_distant_codes(values, level_range):
        _logger.info("Treating the undeclared fill values %s in a chunk as missing", fill_values)
    return mask_values(values, fill_values)


def _find_distant_codes(values: Array, level_range: tuple[float, float]) -> list[float]:
    """Return the codes that are far from both `level_range` and the rest of `values`."""

    def is_distant(code: float, low: float, high: float) -> bool:
        if abs(code) >= _MIN_ROUND_CODE:
            return _is_separated(code, low, high)
        return code < min(4 * low, 0)  # a small positive code may be the value of a mask

    codes, low, high = _strip_codes(
        *compute_finite_range(values),
        functools.partial(compute_finite_range, values),
        lambda value: _is_fill_code(value) and is_distant(value, *level_range),
    )
    return [code for code in codes if low > high or is_distant(code, low, high)]


def _strip_codes(
    low: float,
    high: float,
    compute_range: Callable[[list[float]], tuple[float, float]],
    is_code: Callable[[float], bool],
) -> tuple[list[float], float, float]:
    """Return the codes at both ends of a range, and the range of the other values."""
    codes: list[float] = []
    for _ in range(_MAX_CODE_PASSES):  # quantized data may consist of round numbers only
        extremes = [float(value) for value in sorted({low, high} - {*codes}) if is_code(value)]
        if not extremes:
            break
        codes += extremes
        low, high = compute_range(codes)
    return codes, low, high


def _is_separated(code: float, low: float, high: float) -> bool:
    """Return whether `code` is too far from the values between `low` and `high` to be data."""
    if abs(code) >= _MIN_ROUND_CODE:  # a modulus or a number density may be a round number too
        return abs(code) > _MIN_ROUND_CODE_RATIO * max(-low, high) or code < 0 <= low
    # A positive code could be the peak of a heavy tail, so it needs the wider gap; below the
    # other values it is data, as a density of 999 is.
    if code > 0:
        return code > high + (high - low)
    return low >= 0 or code < low - (high - low) / 10


def _is_fill_code(value: float) -> bool:
    text = re.sub("0*e", "e", f"{value:.5e}")
    return abs(value) >= 99 and _FILL_CODE.fullmatch(text) is not None


def _mask_block(
    values: Array, fill_values: Sequence[float], low: float = -math.inf, high: float = math.inf
) -> Array:
    xp, dtype = get_array_module(values), np.result_type(values.dtype, np.float32)
    values = values.astype(dtype, copy=False)
    tests = [values == dtype.type(fill_value) for fill_value in fill_values]
    with np.errstate(over="ignore"):  # a float64 limit may exceed the range of float32
        if low > -math.inf:
            tests.append(values < dtype.type(low))
        if high < math.inf:
            tests.append(values > dtype.type(high))
    is_invalid = functools.reduce(xp.logical_or, tests)
    if is_on_gpu(values) or is_invalid.any():
        return xp.where(is_invalid, dtype.type(np.nan), values)
    return values


def _get_valid_range(variable: xr.Variable) -> tuple[float, float]:
    """Return the valid range in decoded units; infinite where there is no limit."""
    attrs, encoding = variable.attrs, variable.encoding
    stored_dtype = np.dtype(encoding.get("dtype", variable.dtype))
    limits = [_parse_numbers(attrs.get(key)) for key in RANGE_ATTRS[1:]]
    if (pair := _parse_numbers(attrs.get("valid_range"))).size == 2:
        limits = [pair[:1], pair[1:]]
    result, is_reversed = [-math.inf, math.inf], False
    for side, limit in enumerate(limits):
        if limit.size != 1:
            continue
        if limit.dtype.kind in "iu" and stored_dtype.kind == "f" and limit.dtype.itemsize <= 2:
            continue  # left over from packed integers, whose scale is no longer known
        if limit.dtype.kind == "i" and str(encoding.get("_Unsigned")).lower() == "true":
            limit = limit.astype(f"u{stored_dtype.itemsize}")
        # CF states the range in packed units, but float limits on packed integers are unpacked.
        if _is_packed(encoding) and (limit.dtype.kind != "f" or stored_dtype.kind == "f"):
            limit = _unpack(limit, variable)
            is_reversed = bool(np.all(np.less(encoding.get("scale_factor", 1), 0)))
        result[side] = float(limit[0])
    if is_reversed:
        result = [-limit if math.isinf(limit) else limit for limit in result[::-1]]
    low, high = result
    if variable.dtype.kind in "iu":  # a limit that excludes nothing must not force a float dtype
        info = np.iinfo(variable.dtype)
        low, high = low if low > info.min else -math.inf, high if high < info.max else math.inf
    return (low, high) if low < high else (-math.inf, math.inf)


def _parse_numbers(value: Any) -> np.ndarray:
    if isinstance(value, str):
        return np.array(re.findall(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", value), np.float64)
    numbers = np.ravel(value)
    return numbers if numbers.dtype.kind in "iuf" else np.empty(0)


def _get_default_fill_values(variable: xr.Variable) -> tuple[float, ...]:
    """Return netCDF's default fill value in decoded units, if it applies to `variable`."""
    encoding = variable.encoding
    if "source" not in encoding or encoding.get("_FillValue") is not None or not variable.size:
        return ()
    stored_dtype = np.dtype(encoding.get("dtype", variable.dtype))
    if (fill_value := _DEFAULT_FILL_VALUES.get(stored_dtype.str[1:])) is None:
        return ()
    if variable.dtype.kind == "f":
        return (float(_unpack(np.array([fill_value], stored_dtype), variable)[0]),)
    return (fill_value,) if _has_unwritten_integers(variable, fill_value) else ()


def _get_text_fill_values(variable: xr.Variable) -> tuple[float, ...]:
    """Return in decoded units a ``missing_value`` written as a string, which xarray ignores."""
    text = variable.encoding.get("missing_value")
    return tuple(_unpack(_parse_numbers(text), variable).tolist()) if isinstance(text, str) else ()


def _has_unwritten_integers(variable: xr.Variable, fill_value: float) -> bool:
    """Probe the first and last planes: masking every integer array would convert it to float."""
    if variable.ndim < 2:
        return False
    if variable._in_memory:
        return bool((variable.data == fill_value).any())
    index_count = variable.ndim - (2 if math.prod(variable.shape[-2:]) <= _MAX_PROBE_SIZE else 1)
    return any(bool((variable[(end,) * index_count] == fill_value).any()) for end in (0, -1))


def _is_packed(encoding: Mapping[Hashable, Any]) -> bool:
    return "scale_factor" in encoding or "add_offset" in encoding


def _unpack(stored_values: np.ndarray, variable: xr.Variable) -> np.ndarray:
    """Repeat xarray's arithmetic, so that the result equals decoded values bit for bit."""
    values = stored_values.astype(np.result_type(variable.dtype, np.float32))
    with np.errstate(over="ignore"):
        values *= variable.encoding.get("scale_factor", 1)
        values += variable.encoding.get("add_offset", 0)
    return values
