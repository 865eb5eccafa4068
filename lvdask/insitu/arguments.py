"""Argument validation shared by the probe and the functions on stored output."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lvdask.core.devices import is_on_gpu, to_numpy
from lvdask.core.errors import InputError, check_count
from lvdask.insitu.forecast.analysis import MODELS

_MAX_ORDER = 64
_MAX_SAMPLE_SPAN = 2**16  # order times lag


def _check_finite_numbers(name: str, values: Any) -> np.ndarray:
    array = np.atleast_1d(to_numpy(values))
    if array.ndim != 1 or array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise InputError(f"{name} must be a sequence of finite numbers, not {values!r:.80}")
    return array


def check_locations(locations: Any) -> np.ndarray:
    """Return `locations` as an array of distinct numbers."""
    if isinstance(locations, int | np.integer):
        raise InputError(f"locations must be a sequence, as in range({locations}) or [{locations}]")
    array = _check_finite_numbers("locations", locations)
    if len(np.unique(array)) < len(array):
        raise InputError(
            f"locations must be distinct, but a value occurs twice in {locations!r:.80}"
        )
    return array.astype(int) if len(array) == 0 else array.copy()


def order_locations(parts: list[np.ndarray]) -> tuple[np.ndarray, int]:
    """Return all locations in propagation order, and -1 if they are descending, else 1."""
    descending = [bool((part[1:] < part[:-1]).all()) for part in parts if len(part) > 1]
    sign = -1 if descending and all(descending) else 1
    locations = np.unique(np.concatenate(parts))[::sign]
    if len(locations) == 0:
        raise InputError("locations is empty: pass the locations to sample, or None for one series")
    return locations, sign


def sort_locations(locations: Any, sign: int) -> np.ndarray:
    """Return validated `locations`, ascending if `sign` is 1 and descending if it is -1."""
    return np.sort(order_locations([check_locations(locations)])[0])[::sign]


def check_thresholds(thresholds: Any) -> np.ndarray:
    """Return `thresholds` as an array of fractions."""
    array = _check_finite_numbers("thresholds", thresholds).astype(float)
    if len(array) == 0 or not ((array > 0) & (array <= 1)).all():
        raise InputError(
            "thresholds must be fractions of the maximum, above 0 and at most 1, not "
            f"{array.tolist()}: for 5% pass 0.05"
        )
    return array


def check_time(name: str, value: Any) -> float | None:
    """Return a time as a float, or None (unbounded) for None and infinity."""
    try:
        time = math.inf if value is None else float(value)
    except (TypeError, ValueError):
        time = math.nan
    if math.isnan(time):
        raise InputError(f"{name} must be a number, in the units of the time, not {value!r}")
    return None if time == math.inf else time


def check_model(model: str) -> str:
    """Return `model` if it names a decay model."""
    if model not in MODELS:
        raise InputError(f"model must be one of {', '.join(MODELS)}, not {model!r}")
    return model


def check_order_and_lag(order: int | None, lag: int | None) -> tuple[int | None, int | None]:
    """Return the order and the lag of the auto-regression, where given."""
    order = None if order is None else check_count("order", order)
    lag = None if lag is None else check_count("lag", lag)
    if (order or 0) > _MAX_ORDER or (order or 4) * (lag or 16) > _MAX_SAMPLE_SPAN:
        raise InputError(
            f"order={order} and lag={lag} exceed the limits of {_MAX_ORDER} for order and "
            f"{_MAX_SAMPLE_SPAN:,} for order * lag: sample fewer iterations instead"
        )
    return order, lag


def check_iterations(iterations: Any) -> range | frozenset[int]:
    """Return `iterations` as a container with constant-time membership tests."""
    if iterations is None:
        return range(2**62)
    if not isinstance(iterations, range) and np.ndim(iterations) == 0:
        if not isinstance(iterations, set | frozenset):
            raise InputError(f"iterations must be a range or a list, as in range({iterations!r})")
        iterations = list(iterations)
    if len(iterations) == 0:
        raise InputError("iterations is empty: omit it to sample every iteration")
    if isinstance(iterations, range):
        return iterations if iterations.step > 0 else iterations[::-1]
    return frozenset(check_count("each of iterations", k, 0) for k in iterations)


def to_row(values: Any, count: int, name: str) -> np.ndarray:
    """Convert a provider's result to a NumPy array of shape (`count`,)."""
    if values is None:
        return np.full(count, np.nan)
    if np.ma.isMaskedArray(values):
        values = np.ma.filled(values.astype(float), np.nan)
    if isinstance(values, list | tuple) and any(map(is_on_gpu, values)):
        values = [to_numpy(value) for value in values]
    row = to_numpy(
        values.data
        if is_on_gpu(getattr(values, "data", None)) and not is_on_gpu(values)
        else values
    )
    if row.dtype.kind not in "biuf":
        raise InputError(
            f"the provider of {name!r} must return real numbers, not {values!r:.60}; for several "
            "variables pass a dict of providers"
        )
    if row.size != count or np.squeeze(row).ndim > 1:
        raise InputError(
            f"the provider of {name!r} returned the shape {row.shape}, but must return one value "
            f"for each of its {count} locations"
        )
    return row.reshape(count)


def check_providers(provider: Any) -> dict[str, Callable[..., Any]]:
    """Return the providers by variable."""
    providers = dict(provider) if isinstance(provider, Mapping) else {"value": provider}
    if not providers or not all(map(callable, providers.values())):
        raise InputError(
            "provider must be a function of the locations, such as lambda at: u[at], or a dict of "
            "such functions; stored output goes to lv.insitu.replay"
        )
    for name in providers:
        if not isinstance(name, str) or name in ("time", "iteration", "location"):
            raise InputError(
                f"a variable cannot be named {name!r}: use a string that is not reserved"
            )
    return providers


def to_time(time: Any) -> float:
    """Return the time of a sample, given as a number or a callable."""
    try:
        return float(time() if callable(time) else time)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"time must be a number, such as seconds from the start: {error}"
        ) from error
