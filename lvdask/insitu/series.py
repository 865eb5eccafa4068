"""Detecting the time and location dimensions of stored output."""

import datetime
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from lvdask.core.errors import InputError
from lvdask.insitu.arguments import check_locations, check_time

TIME_NAMES = ("time", "t", "iteration", "step", "cycle", "timestep")
LOCATION_NAMES = ("location", "radius", "r", "distance", "x")


class TimeAxis(NamedTuple):
    """The time dimension and its numeric values; dates are seconds since `epoch`."""

    dim: Hashable
    time: xr.DataArray
    epoch: Any = None

    def to_number(self, name: str, value: Any) -> float | None:
        """Convert the argument `name` to the units of `time`."""
        if self.epoch is None or value is None:
            return check_time(name, value)
        try:
            if isinstance(self.epoch, np.generic):
                if isinstance(value, int | float):
                    raise TypeError
                kind: Any = type(self.epoch)
                return float((kind(value) - self.epoch) / np.timedelta64(1, "s"))
            return (value - self.epoch).total_seconds()
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} must be a time like {self.epoch!r}, not {value!r}") from error

    def format_time(self, number: float) -> str:
        """Format a numeric time for display."""
        if self.epoch is None or isinstance(self.epoch, np.timedelta64):
            return f"{number:.6g}"
        if isinstance(self.epoch, np.datetime64):
            return str(self.epoch.astype("M8[s]") + np.timedelta64(round(number), "s"))
        return str(self.epoch + datetime.timedelta(seconds=round(number)))

    def decode_times(self, numbers: xr.DataArray) -> xr.DataArray:
        """Convert numeric times to the input's type; non-standard calendars stay CF numbers."""
        if isinstance(self.epoch, np.generic):
            return self.epoch + (numbers * 1e6).astype("timedelta64[us]")
        return numbers.assign_attrs(self.time.attrs)


def _match_names(candidates: Any, names: tuple[str, ...]) -> list[Hashable]:
    return [
        candidate for name in names for candidate in candidates if str(candidate).lower() == name
    ]


def find_time_axis(data: xr.DataArray | xr.Dataset, dim: Hashable | None) -> TimeAxis:
    """Return the time of `data`. `dim` names its dimension, or a coordinate along that."""
    dims = list(data.sizes)
    coords = {name: coord for name, coord in data.coords.items() if coord.ndim}
    if dim is None:
        marked = [k for k, c in coords.items() if c.attrs.get("axis") == "T" or c.dtype.kind == "M"]
        flat = [name for name in coords if coords[name].ndim == 1]
        matches = _match_names([*flat, *dims], TIME_NAMES) + marked + dims * (len(dims) == 1)
        if not matches:
            raise InputError(f"cannot detect time among the dimensions {dims}. Pass dim")
        dim = matches[0]
    name = dim
    if dim in coords and coords[dim].ndim == 1:
        (dim,) = coords[dim].dims
    if dim not in dims:
        raise InputError(f"dim must be one of the dimensions {dims}, not {dim!r}")
    if name == dim:
        name = next(
            iter(_match_names([k for k in coords if dim in coords[k].dims], TIME_NAMES[:2])), dim
        )
    time = xr.DataArray(data[name].variable.to_base_variable(), name="time")
    if time.dtype.kind in "iuf":
        cf_attrs = {key: str(time.attrs[key]) for key in ("units", "calendar") if key in time.attrs}
        return TimeAxis(dim, time.astype(float).drop_attrs().assign_attrs(cf_attrs))
    values = time.values
    if time.dtype.kind in "Mm":
        valid = values[~np.isnat(values)]
        epoch = valid.min() if time.dtype.kind == "M" and valid.size else values.dtype.type(0, "s")
        seconds, attrs = (values - epoch) / np.timedelta64(1, "s"), {}
    elif values.size and hasattr(epoch := values.flat[0], "calendar"):
        seconds = np.reshape([(v - epoch).total_seconds() for v in values.flat], values.shape)
        attrs = {"calendar": epoch.calendar}
    else:
        raise InputError(f"the times in {name!r} must be numbers or dates, not {time.dtype}")
    units = "s" if time.dtype.kind == "m" else f"seconds since {epoch}"
    return TimeAxis(
        dim, xr.DataArray(seconds, dims=time.dims, attrs=attrs | {"units": units}), epoch
    )


def find_locations(
    data: xr.DataArray | xr.Dataset, clock: TimeAxis, location_dim: Hashable | None
) -> tuple[Hashable, np.ndarray]:
    """Return the dimension along which the wave travels, and its values."""
    others = [dim for dim in data.sizes if dim != clock.dim]
    if location_dim is None:
        matches = others if len(others) == 1 else _match_names(others, LOCATION_NAMES)
        # Beside y or z, x is one axis of a field and need not be the wave's path.
        if not matches or (len(others) > 1 and matches[0] == "x" and {"y", "z"} & set(others)):
            raise InputError(
                f"cannot detect the propagation axis among {others}. Pass location_dim"
            )
        location_dim = matches[0]
    if location_dim not in others:
        raise InputError(f"location_dim must be one of {others}, not {location_dim!r}")
    return location_dim, check_locations(data[location_dim].values)


def argsort_unique_times(time: np.ndarray) -> np.ndarray:
    """Return row indices by increasing time. Of duplicates, as after a restart, keep the last."""
    rows = np.flatnonzero(np.isfinite(time))[::-1]
    unique_rows = rows[np.unique(time[rows], return_index=True)[1]]
    if 2 * len(unique_rows) <= len(rows) and len(rows) > 2:
        raise InputError(
            "half or more of the times repeat: give each location its own column or "
            "dimension, or pass a dim with distinct values"
        )
    return unique_rows
