"""netCDF, and Zarr with named dimensions, through xarray."""

import mmap
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import xarray as xr

from lvdask.core.errors import InputError
from lvdask.datamodel.axes import is_latitude, is_longitude
from lvdask.datamodel.integers import decode_keeping_identifiers
from lvdask.datamodel.missing import RANGE_ATTRS, mask_invalid
from lvdask.io.arrays.lazy import LazyArray
from lvdask.io.sources import Source
from lvdask.storage import format

_MAX_PADDED_FILE_BYTES = 2**22
_PADDING_BYTES = 2**16


def open_labelled_dataset(
    path: str,
    format_name: str,
    group: str | None = None,
    contiguous_arrays: Mapping[Any, LazyArray] | None = None,
) -> xr.Dataset:
    """Open netCDF or Zarr with xarray, reading no values yet.

    `contiguous_arrays` replaces the backend arrays of undecoded variables with faster direct reads.
    """
    with warnings.catch_warnings():
        # The warnings concern calendars and multiple fill values, which decode correctly.
        warnings.simplefilter("ignore", xr.SerializationWarning)
        raw = _open_undecoded(path, format_name, group)
        for name, variable in list(raw.variables.items()):
            array = (contiguous_arrays or {}).get(name)
            if array and array.shape == variable.shape and name not in raw.xindexes:
                variable._data = array.to_variable(variable.dims)._data
            if format_name != "zarr":  # marks netCDF for `mask_invalid`; not every backend sets it
                variable.encoding["source"] = path
                if _is_unfilled_time(variable) and name not in raw.xindexes:
                    raw[name] = mask_invalid(variable)
        try:
            ds = decode_keeping_identifiers(raw, decode_timedelta=False)
        except (ValueError, OverflowError):
            # Units such as "months since" do not decode; numeric times still order the steps.
            ds = decode_keeping_identifiers(raw, decode_times=False, decode_timedelta=False)
    for name in set(ds.variables) - set(ds.xindexes):
        variable = ds.variables[name]
        if is_longitude(ds[name]) or is_latitude(ds[name]):
            # Files often state -180 to 180 for longitudes that run from 0 to 360.
            variable.attrs = {k: v for k, v in variable.attrs.items() if k not in RANGE_ATTRS}
        masked = mask_invalid(variable)
        variable._data, variable.attrs = masked._data, masked.attrs
        # Without "source", the variable is not probed for unwritten values a second time.
        variable.encoding = {k: v for k, v in masked.encoding.items() if k != "source"}
    ds.attrs.pop("lvdask", None)
    return ds


def _is_unfilled_time(variable: xr.Variable) -> bool:
    """Return whether `variable` holds times whose unwritten values would overflow in decoding."""
    is_time = " since " in str(variable.attrs.get("units")) and variable.dtype.kind == "f"
    return is_time and not {"_FillValue", "scale_factor", "add_offset"} & set(variable.attrs)


def _open_undecoded(path: str, format_name: str, group: str | None) -> xr.Dataset:
    source: Any = path
    options: dict[str, Any] = {"engine": "netcdf4"}
    if format_name == "zarr":
        import zarr

        if "://" not in path and format.read_header(Path(path)) is not None:
            source = format.open_checked_store(path)[1]
        root = zarr.open_group(path, mode="r", path=group)
        options = {
            "engine": "zarr",
            "consolidated": root.metadata.consolidated_metadata is not None,
        }
    elif format_name == "netcdf3":
        file_source = Source.from_path(path)
        with file_source.open_local_path() as local:
            _check_not_truncated(local)
        if local != path:
            options = {"engine": "store"}
            manager = xr.backends.CachingFileManager(_open_copy, file_source, mode="r")
            source = xr.backends.NetCDF4DataStore(manager)
    elif "://" in path:
        source, options = fsspec.open(path).open(), {"engine": "h5netcdf"}
    if group is not None:
        options["group"] = group
    return xr.open_dataset(source, decode_cf=False, cache=False, **options)


def _open_copy(source: Source, mode: Any) -> Any:
    import netCDF4

    with source.open_local_path() as path:
        return netCDF4.Dataset(path, mode)


def _check_not_truncated(path: str) -> None:
    """Reject a truncated classic file, which the netCDF library would pad with zeros.

    For an in-memory file the library fails on a read past the end. But it reads the header in large
    blocks, so a small file is padded, and is complete if its last values do not depend on the
    padding.
    """
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:  # noqa: PTH123
        if len(data) > _MAX_PADDED_FILE_BYTES:
            last_values = [_read_last_values(data)]
        else:
            last_values = [
                _read_last_values(data[:] + fill * _PADDING_BYTES) for fill in (b"\0", b"\1")
            ]
    if last_values[0] is None or last_values[0] != last_values[-1]:
        raise InputError("the file is truncated or corrupt: its header requires more bytes")


def _read_last_values(memory: bytes | mmap.mmap) -> list[bytes] | None:
    import netCDF4

    try:
        with netCDF4.Dataset("in memory", memory=memory) as file:
            file.set_auto_maskandscale(False)
            file.set_auto_chartostring(False)
            nonempty = [array for array in file.variables.values() if all(array.shape)]
            return [np.asarray(array[(-1,) * array.ndim]).tobytes() for array in nonempty]
    except (OSError, RuntimeError, ValueError, IndexError):
        return None
