"""Integer columns with missing values, for which NumPy has no dtype.

Such a column becomes float64 with NaN if that is exact. Otherwise it keeps its dtype, and a
sentinel that is stated in the attribute ``missing_value`` marks the missing values.
"""

from typing import Any

import numpy as np
import xarray as xr

from lvdask.datamodel.positions import IDENTIFIER_NAME

EXACT_FLOAT_LIMIT = 2**53
"""float64 represents all integers of smaller magnitude."""


def choose_nullable_dtype(dtype: np.dtype, magnitude: float) -> np.dtype:
    """Return the dtype for integers of `dtype`, up to `magnitude`, of which some are missing."""
    return dtype if magnitude >= EXACT_FLOAT_LIMIT else np.dtype(np.float64)


def get_fill_value(dtype: np.dtype) -> Any:
    """Return the value that marks a missing element in an array of `dtype`."""
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return dtype.type(limits.min if dtype.kind == "i" else limits.max)
    return dtype.type("NaT") if dtype.kind == "M" else np.nan


def get_fill_attrs(dtype: np.dtype, has_missing: bool) -> dict[str, Any]:
    """Return the attributes that state the sentinel of a column, if it uses one."""
    return {"missing_value": get_fill_value(dtype)} if has_missing and dtype.kind in "iu" else {}


def mask_sentinel(variable: xr.Variable) -> xr.Variable:
    """Convert an integer variable that has a sentinel to floats with NaN, for arithmetic."""
    if variable.dtype.kind not in "iu" or "missing_value" not in variable.attrs:
        return variable
    masked = variable.astype(np.float64).where(variable != variable.attrs["missing_value"])
    masked.attrs = {key: value for key, value in variable.attrs.items() if key != "missing_value"}
    return masked


def decode_keeping_identifiers(raw: xr.Dataset, **options: Any) -> xr.Dataset:
    """Call `xarray.decode_cf`, which would round 64-bit identifiers that have a fill value."""
    raw, sentinels = raw.copy(), {}
    for name, variable in raw.variables.items():
        is_identifier = "cf_role" in variable.attrs or IDENTIFIER_NAME.fullmatch(str(name))
        if is_identifier and variable.ndim == 1 and variable.dtype.str[1:] in ("i8", "u8"):
            for key in ("missing_value", "_FillValue"):
                if key in variable.attrs:
                    sentinels[name] = variable.attrs.pop(key)
    decoded = xr.decode_cf(raw, **options)
    for name, sentinel in sentinels.items():
        decoded.variables[name].attrs["missing_value"] = sentinel
    return decoded
