"""The probe's analysis on stored output, lazily over further dimensions."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from lvdask.core.devices import is_lazy, is_on_gpu, to_cpu, to_gpu
from lvdask.core.errors import InputError, check_count
from lvdask.insitu import arguments, tables
from lvdask.insitu.change_points import find_change_point
from lvdask.insitu.extrema import find_turning_points
from lvdask.insitu.forecast.analysis import VariableAnalysis
from lvdask.insitu.probe import Probe, raise_missing_provider
from lvdask.insitu.record import BlockRecord, choose_block_count
from lvdask.insitu.series import TimeAxis, argsort_unique_times, find_locations, find_time_axis

_DEFAULT_MAX_EVENTS = 64
_REPLAY_READ_SIZE = 2**22  # values that `replay` reads at once


def replay(
    data: xr.DataArray | xr.Dataset,
    *,
    dim: Hashable | None = None,
    location_dim: Hashable | None = None,
    **options: Any,
) -> Probe:
    """Create a probe from one stored run, as if it had sampled the simulation.

    Parameters
    ----------
    data : xarray.DataArray or xarray.Dataset
        With a time dimension and an optional location dimension. Dates become seconds.
    dim, location_dim : names, optional
        Those dimensions, if they cannot be detected by name.
    **options
        The keyword arguments of `Probe`, such as ``thresholds`` or ``order``.

    Returns
    -------
    Probe

    Examples
    --------
    >>> t = np.linspace(0, 20, 400)
    >>> probe = lv.insitu.replay(xr.DataArray(np.sin(t), {"time": t}, name="u"))
    >>> ahead = probe.forecast(50)
    >>> bool(abs(ahead["u"] - np.sin(ahead["time"])).max() < 1e-3)
    True
    """
    if not isinstance(data, xr.Dataset | xr.DataArray):
        raise InputError(f"data must be a DataArray or a Dataset, not a {type(data).__name__}")
    clock = find_time_axis(data, dim)
    if isinstance(data, xr.Dataset):
        fields = {
            str(k): a for k, a in data.items() if clock.dim in a.dims and a.dtype.kind in "biuf"
        }
    else:
        fields = {"value" if data.name is None else str(data.name): data}
    fields = {name: _check_data(array) for name, array in fields.items()}
    shapes = {frozenset(array.dims) for array in fields.values()}
    if len(shapes) != 1 or len(dims := shapes.pop()) > 2 or clock.time.ndim > 1:
        raise InputError(
            "replay takes variables that share a dimension of time and at most one of locations: "
            "select those, or use lv.insitu.break_point, events or delay_time over the others"
        )
    first, output_locations, order = next(iter(fields.values())), None, [clock.dim]
    if len(dims) == 2:
        location_dim, output_locations = find_locations(first, clock, location_dim)
        order.append(location_dim)
    options["end_time"] = clock.to_number("end_time", options.get("end_time"))
    probe = Probe(
        dict.fromkeys(fields, raise_missing_provider), output_locations, None, comm=None, **options
    )
    probe._has_variable_dim = isinstance(data, xr.Dataset)
    labelled = fields | {"time": clock.time} | ({"location": first[order[1]]} if order[1:] else {})
    probe._attrs = {
        name: {
            k: str(array.attrs[k]) for k in ("units", "long_name", "calendar") if k in array.attrs
        }
        for name, array in labelled.items()
    }
    time = clock.time.values
    rows, width = argsort_unique_times(time), len(probe.locations)
    variables = xr.Dataset(
        {name: array.variable.transpose(*order) for name, array in fields.items()}
    )
    size = max(_REPLAY_READ_SIZE // (width * len(fields)), 1)
    for start in range(0, len(rows), size):
        batch_rows = rows[start : start + size]
        part = to_cpu(variables.isel({clock.dim: batch_rows})).compute()
        values = np.empty((len(batch_rows), len(fields), width))
        for k, name in enumerate(fields):
            values[:, k, probe._columns] = part[name].values.reshape(len(batch_rows), width)
        probe._replay_samples(
            np.column_stack([time[batch_rows], start + np.arange(len(batch_rows))]), values
        )
    return probe


def break_point(
    data: xr.DataArray,
    thresholds: Any,
    *,
    end_time: Any = None,
    model: str = "auto",
    locations: Any = None,
    order: int | None = None,
    lag: int | None = None,
    dim: Hashable | None = None,
    location_dim: Hashable | None = None,
) -> xr.Dataset:
    """Return the extent of a stored wave, as `Probe.break_point` does, for each run in `data`.

    Parameters
    ----------
    data : xarray.DataArray
        With time, locations and any further dimensions. The result is lazy if it is.
    thresholds, end_time, model, locations
        As for `Probe.break_point`.
    order, lag : int, optional
        As for `Probe`.
    dim, location_dim : names, optional
        The dimensions of time and of the locations, if they cannot be detected by name.

    Returns
    -------
    xarray.Dataset

    Examples
    --------
    >>> t = xr.DataArray(np.linspace(0, 0.4, 200), dims="time")
    >>> x = xr.DataArray(np.arange(60), dims="location")
    >>> length = xr.DataArray([6, 8], dims="member")
    >>> u = np.exp(-x / length - (x - 50 * t) ** 2 / 4).assign_coords(time=t)
    >>> lv.insitu.break_point(u, 0.01, end_time=1.0)["radius"].values
    array([[27.],
           [36.]])
    """
    data = _check_data(data)
    clock, levels = find_time_axis(data, dim), arguments.check_thresholds(thresholds)
    location_dim, data_locations = find_locations(data, clock, location_dim)
    output_locations, sign = arguments.order_locations([data_locations])
    if locations is not None:
        output_locations = arguments.sort_locations(locations, sign)
    query = (
        levels,
        clock.to_number("end_time", end_time),
        output_locations,
        sign,
        arguments.check_model(model),
    )
    options = {
        "x": sign * data_locations.astype(float),
        "terms": arguments.check_order_and_lag(order, lag),
    }
    result = _map_runs(
        _compute_break_point,
        data,
        clock,
        [location_dim],
        tables.BREAK_POINT_COLUMNS,
        {"threshold": len(levels)},
        options | {"query": query},
    )
    return _to_input_device(result.assign_coords(threshold=levels), data)


def events(
    data: xr.DataArray, *, max_events: int | None = None, dim: Hashable | None = None
) -> xr.Dataset:
    """Return the maxima, minima and inflection points of each stored curve.

    Parameters
    ----------
    data : xarray.DataArray
        With time and any further dimensions. The result is lazy if it is.
    max_events : int, optional
        The length of ``event``; more events raise an error. By default as needed, or 64 if lazy.
    dim : name, optional
        The dimension of time, if it cannot be detected by name.

    Returns
    -------
    xarray.Dataset
        The columns of `Probe.events` along ``event``, padded with "" and NaN.

    Examples
    --------
    >>> t = np.linspace(0, 6, 601)
    >>> events = lv.insitu.events(xr.DataArray(np.sin(t), {"time": t}))
    >>> events["kind"].values.tolist(), events["time"].values.round(2).tolist()
    (['maximum', 'inflection', 'minimum'], [1.57, 3.14, 4.71])
    """
    data = _check_data(data)
    clock = find_time_axis(data, dim)
    types = dict.fromkeys(tables.EVENT_COLUMNS, float) | {"kind": "U10"}
    if max_events is None and not is_lazy(data.variable._data):
        lists = _map_runs(_list_events, data, clock, [], {"events": object}, {}, {})["events"]
        event_count = max((len(detected.rows) for detected in lists.values.flat), default=0)
        padded = [_pad_events(detected.rows, event_count) for detected in lists.values.flat]
        result = xr.Dataset(coords=lists.coords)
        for k, (name, dtype) in enumerate(types.items()):
            column = np.array([row[k] for row in padded], dtype).reshape(*lists.shape, event_count)
            result[name] = (*lists.dims, "event"), column
    else:
        event_count = (
            _DEFAULT_MAX_EVENTS if max_events is None else check_count("max_events", max_events)
        )
        sizes, options = {"event": event_count}, {"event_count": event_count}
        result = _map_runs(_compute_event_columns, data, clock, [], types, sizes, options)
    times = {name: clock.decode_times(result[name]) for name in ("time", "earliest", "latest")}
    return _to_input_device(result.assign(times), data)


def delay_time(data: xr.DataArray, *, dim: Hashable | None = None) -> xr.Dataset:
    """Return the change point of each stored curve, as `Probe.delay_time` does.

    Parameters
    ----------
    data : xarray.DataArray
        With time and any further dimensions. The result is lazy if it is.
    dim : name, optional
        The dimension of time, if it cannot be detected by name.

    Returns
    -------
    xarray.Dataset

    Examples
    --------
    >>> t = np.linspace(0, 50, 300)
    >>> mass = xr.DataArray(2 - 0.03 * np.maximum(t - 31, 0), {"time": t})
    >>> round(lv.insitu.delay_time(mass)["delay"].item(), 1)
    31.0
    """
    data = _check_data(data)
    clock = find_time_axis(data, dim)
    result = _map_runs(
        _compute_delay, data, clock, [], dict.fromkeys(tables.DELAY_COLUMNS, float), {}, {}
    )
    return _to_input_device(
        result.assign({k: clock.decode_times(result[k]) for k in tables.DELAY_COLUMNS[:3]}), data
    )


def _check_data(data: Any) -> xr.DataArray:
    if not isinstance(data, xr.DataArray) or data.dtype.kind not in "biuf":
        raise InputError("data must be a DataArray of real numbers, such as ds['velocity']")
    from lvdask.datamodel.grid import decode_values

    return decode_values(data)


def _to_input_device(result: xr.Dataset, data: xr.DataArray) -> xr.Dataset:
    return to_gpu(result) if is_on_gpu(data.variable._data) else result


def _map_runs(
    function: Callable[..., Any],
    data: xr.DataArray,
    clock: TimeAxis,
    extra_core_dims: list[Hashable],
    types: Mapping[str, Any],
    sizes: dict[str, int],
    options: dict[str, Any],
) -> xr.Dataset:
    """Call `function` with the values and the times of each run."""
    core, data, time = [clock.dim, *extra_core_dims], to_cpu(data), clock.time
    if conflicts := (set(types) | set(sizes)) & (set(data.dims) - set(core)):
        raise InputError(
            f"the dimension {conflicts.pop()!r} conflicts with a result name: rename it"
        )
    data = data.drop_vars([name for name in (*types, *sizes) if name in data.coords])
    if data.chunks is not None and any(len(data.chunksizes[dim]) > 1 for dim in core):
        # Shrink the other dimensions' chunks, so that the merged chunks fit in memory.
        data = data.chunk({d: -1 if d in core else "auto" for d in data.dims})
    if time.chunks is not None:
        time = time.chunk({clock.dim: -1})
    columns = xr.apply_ufunc(
        _apply_to_sorted_run,
        data,
        time,
        kwargs={"function": function, **options},
        input_core_dims=[core, [clock.dim]],
        output_core_dims=[list(sizes)] * len(types),
        vectorize=True,
        keep_attrs=False,
        dask="parallelized",
        output_dtypes=[object if np.dtype(t).kind == "U" else t for t in types.values()],
        dask_gufunc_kwargs={"output_sizes": sizes},
    )
    columns = columns if len(types) > 1 else [columns]
    return xr.Dataset({k: c.astype(types[k]) for k, c in zip(types, columns, strict=True)})


def _apply_to_sorted_run(
    values: np.ndarray, time: np.ndarray, function: Callable[..., Any], **options: Any
) -> Any:
    rows = argsort_unique_times(time)
    with np.errstate(all="ignore"):
        return function(time[rows], values[rows].astype(float), **options)


def _compute_break_point(
    time: np.ndarray,
    values: np.ndarray,
    x: np.ndarray,
    terms: tuple[int | None, int | None],
    query: tuple[Any, ...],
) -> tuple[Any, ...]:
    columns = x.argsort()
    analysis = VariableAnalysis(x[columns], choose_block_count(len(x)), *terms)
    clock, size = np.column_stack([time, np.arange(len(time))]), max(2**15 // len(x), 32)
    for start in range(0, len(time), size):
        analysis.add_rows(clock[start : start + size], values[start : start + size, columns])
    return tables.compute_break_point_columns(analysis, *query)


class _EventList:
    """Wraps a list, so that NumPy treats it as a scalar object."""

    def __init__(self, rows: list[Any]) -> None:
        self.rows = rows


def _list_events(time: np.ndarray, values: np.ndarray) -> _EventList:
    is_finite = np.isfinite(values)
    detected = find_turning_points(
        time[is_finite], values[is_finite], np.zeros(np.count_nonzero(is_finite))
    )
    return _EventList(sorted(detected, key=lambda event: event[1]))


def _pad_events(rows: list[Any], event_count: int) -> tuple[np.ndarray, ...]:
    if len(rows) > event_count:
        raise InputError(f"a curve has {len(rows)} events: pass a max_events above {event_count}")
    rows = rows + [("", *[np.nan] * 4)] * (event_count - len(rows))
    return tuple(np.array([row[k] for row in rows]) for k in range(len(tables.EVENT_COLUMNS)))


def _compute_event_columns(
    time: np.ndarray, values: np.ndarray, event_count: int
) -> tuple[np.ndarray, ...]:
    return _pad_events(_list_events(time, values).rows, event_count)


def _compute_delay(time: np.ndarray, values: np.ndarray) -> tuple[float, ...]:
    record, is_finite = BlockRecord(choose_block_count(1), 1), np.isfinite(values)
    if not is_finite.any():
        return tables.compute_delay_columns(None)
    record.add_rows(
        np.column_stack([time[is_finite], time[is_finite]]), values[is_finite, None], True
    )
    return tables.compute_delay_columns(
        find_change_point(record.get_block_times()[0], record.get_means()[:, 0])
    )
