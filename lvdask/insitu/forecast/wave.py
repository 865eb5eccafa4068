"""Extrapolating a wave's amplitude and arrival time from its completed peaks."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lvdask.insitu.forecast import models
from lvdask.insitu.peaks import NOISE_BIAS, PeakTracker

MIN_PEAK_COUNT = 5  # completed peaks needed for a fit and a backtest
INTERVAL_Z_SCORE = 2.0  # half-width of an interval, in standard errors
_SOURCE_FRACTION = 0.8  # of the largest amplitude
_MAX_PEAK_GAP = 3  # locations between consecutive peaks of one wave
_MAX_FITTED_PEAKS = 40
_GRID = np.linspace(0, 1, 32)

type BacktestFunction = Callable[[np.ndarray, np.ndarray], models.Backtests | None]
"""Backtests an additional model, given the peak indices and the grid of distances."""


class WaveForecast(NamedTuple):
    """The forecast beyond the last completed peak, at the distances `x`."""

    x: np.ndarray
    amplitude: np.ndarray  # (2, distances): log amplitude and its standard error
    arrival: np.ndarray  # the same for the time since `epoch`
    epoch: float
    source: float
    width: float  # length of the rising edge
    width_exponent: float  # of the distance from the source
    model: str

    def locate_front(self, elapsed: float, side: float = 0) -> float:
        """Return the front's position at time `elapsed`, offset by `side` standard errors."""
        times = np.maximum.accumulate(self.arrival[0] - side * self.arrival[1])
        return float(np.interp(math.log(max(elapsed - self.epoch, 1e-300)), times, self.x))


def find_source_index(peaks: PeakTracker) -> int:
    """Return the index of the first location whose amplitude is close to the largest."""
    return int((peaks.amplitude >= _SOURCE_FRACTION * peaks.amplitude.max()).argmax())


def find_completed_peaks(peaks: PeakTracker, is_unknown: np.ndarray) -> np.ndarray:
    """Return the indices of the peaks that the wave has passed, from the source onward."""
    amplitude = peaks.amplitude
    # A large initial value means that the wave arrived before sampling began.
    noise_floor, initial_amplitude = (
        peaks.noise_floor,
        np.abs(peaks.initial_rows[0] - peaks.baseline - peaks.background_offset),
    )
    usable = ~(is_unknown | (initial_amplitude > 0.5 * amplitude + noise_floor))
    usable[: find_source_index(peaks)] = False
    index = usable.nonzero()[0]
    is_complete = peaks.compute_timing()[2]
    completed = (is_complete & (amplitude > 1.5 * noise_floor))[index].nonzero()[0]
    first = index[completed[0]] if len(completed) else 0
    if first and (amplitude[:first] * ~is_complete[:first]).max() > 1.5 * amplitude[first]:
        # A stronger wave follows, and will raise these peaks.
        return index[:0]
    # Exclude transient ripples far ahead of the front.
    gaps = (completed[1:] - completed[:-1] > _MAX_PEAK_GAP).nonzero()[0]
    return index[completed[: gaps[0] + 1] if len(gaps) else completed]


def forecast_peaks(
    peaks: PeakTracker,
    x: np.ndarray,
    peak_indices: np.ndarray,
    is_unknown: np.ndarray,
    max_distance: float,
    model: str = "auto",
    backtest_extra: BacktestFunction | None = None,
) -> WaveForecast | None:
    """Fit the peaks at `peak_indices` and extrapolate past `max_distance`, or return None."""
    if len(peak_indices) < MIN_PEAK_COUNT:
        return None
    if len(peak_indices) > _MAX_FITTED_PEAKS:
        peak_indices = peak_indices[
            np.linspace(0, len(peak_indices) - 1, _MAX_FITTED_PEAKS).round().astype(int)
        ]
    arrival, rise_std, _ = peaks.compute_timing()
    times, positions = arrival[peak_indices], x[peak_indices]
    span, duration = positions[-1] - positions[0], times[-1] - times[0]
    half = len(peak_indices) // 2
    if not times[0] < times[half] < times[-1]:
        return None  # arrival times do not increase with distance
    u, step = (positions - positions[0]) / span, (x[peak_indices[0] + 1] - positions[0]) / span
    offset = max((positions[0] - x[0]) / span, step / 2)
    # Candidate source offsets: the first location, near the first peak, or before either.
    sources = np.array([offset, step, offset + step, offset + 2 * step, offset + 0.4, offset + 1.2])
    query_x = (1.5 * max(max_distance - positions[0], span) / span) ** _GRID
    grid = positions[0] + span * query_x

    y = np.log(debias_amplitudes(peaks)[peak_indices] / peaks.amplitude.max())
    backtests = models.backtest_models(
        models.select_decay_models(model, len(peak_indices)), u, y, sources, query_x
    )
    is_included = model not in models.DECAY_FAMILIES
    extra = backtest_extra(peak_indices, grid) if backtest_extra and is_included else None
    if model == "autoregressive":
        if extra is None:
            return None
        backtests = extra
    elif extra is not None:
        backtests = models.Backtests(*map(np.concatenate, zip(backtests, extra, strict=True)))
    weight, scatter, drift = models.compute_model_weights(backtests, y)
    amplitude = models.average_curves(weight, backtests.curve, scatter, drift)
    amplitude[0] += math.log(peaks.amplitude.max())
    model = str(backtests.name[weight.argmax()])

    y = (times - times[0]) / duration
    backtests = models.backtest_models(models.ARRIVAL_MODELS, u, y, sources, query_x)
    weight, scatter, drift = models.compute_model_weights(backtests, y)
    log_arrival = models.average_curves(
        weight, np.log(np.maximum(backtests.curve, 1e-3)), scatter, drift
    )
    log_arrival[0] += math.log(duration)

    # The length of the rising edge, in the earlier and in the later peaks.
    edges = (half // 2, half, len(peak_indices) - 1)
    widths, distances = [], []
    for a, b in ((edges[0], edges[1]), (edges[1], edges[2])):
        speed = (positions[b] - positions[a]) / max(times[b] - times[a], 1e-9 * duration)
        widths.append(rise_std[peak_indices[a : b + 1]].mean() * speed + 0.1 * step * span)
        distances.append((u[a] + u[b]) / 2 + offset)
    width_exponent = math.log(widths[1] / widths[0]) / math.log(distances[1] / distances[0])
    source = positions[0] - offset * span
    exponent = min(max(width_exponent, 0), 1)
    forecast = WaveForecast(
        grid, amplitude, log_arrival, times[0], source, widths[1], exponent, model
    )
    is_finite = np.isfinite(amplitude + log_arrival).all()
    return forecast if is_finite and not _is_overdue(forecast, peaks, x, is_unknown) else None


def debias_amplitudes(peaks: PeakTracker) -> np.ndarray:
    """Return the amplitudes corrected for the upward bias of a maximum under noise."""
    return peaks.amplitude - NOISE_BIAS * peaks.noise


def _is_overdue(
    forecast: WaveForecast, peaks: PeakTracker, x: np.ndarray, is_unknown: np.ndarray
) -> bool:
    """Return whether the wave is absent where it should have arrived, as behind a barrier."""
    passed = forecast.locate_front(peaks.current_time - peaks.start_time, -3) - 6 * forecast.width
    due = (x > forecast.x[0]) & (x < passed) & ~is_unknown
    lower_bound = np.interp(x[due], forecast.x, forecast.amplitude[0] - 3 * forecast.amplitude[1])
    observed = np.maximum(peaks.amplitude[due], peaks.noise_floor)
    return bool(np.sum(observed < 0.3 * np.exp(lower_bound)) >= 2)


def predict_amplitudes(
    forecast: WaveForecast,
    peaks: PeakTracker,
    x: np.ndarray,
    is_unknown: np.ndarray,
    distances: np.ndarray,
    end_time: float | None,
) -> np.ndarray:
    """Return the low, central and high amplitudes at `distances`, as of `end_time`."""
    sides = (-INTERVAL_Z_SCORE, 0, INTERVAL_Z_SCORE)
    mean, error = (np.interp(distances, forecast.x, row) for row in forecast.amplitude)
    logs = mean + np.array(sides)[:, None] * error
    if end_time is not None:
        front = forecast.locate_front(peaks.current_time - peaks.start_time)
        offsets, profile = _estimate_leading_edge(forecast, peaks, x, is_unknown, front)
        for row, side in zip(logs, sides, strict=True):
            final_front = max(forecast.locate_front(end_time - peaks.start_time, side), front)
            growth = (final_front - forecast.source) / (front - forecast.source)
            stretch = growth ** (forecast.width_exponent + 0.1 * side)
            row += np.interp(
                (distances - final_front) / stretch, offsets, profile, left=0, right=-np.inf
            )
    return np.exp(logs)


def _estimate_leading_edge(
    forecast: WaveForecast, peaks: PeakTracker, x: np.ndarray, is_unknown: np.ndarray, front: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return offsets ahead of the front, and the log amplitude at each, relative to the peak."""
    index = ((x > forecast.x[0]) & ~is_unknown).nonzero()[0]
    expected = np.interp(x[index], forecast.x, forecast.amplitude[0])
    count = np.append(peaks.amplitude[index] > peaks.noise_floor, False).argmin()
    if (count == 0 and peaks.noise > 0) or len(index) == 0 or x[index[: count + 1]][-1] < front:
        # The edge is below the noise or beyond the locations: assume a Gaussian of its width.
        offsets = np.linspace(-2, 16, 19)
        return offsets * forecast.width, -(((offsets + 2) / 3.3) ** 2)
    observed = (
        np.log(np.maximum(debias_amplitudes(peaks)[index[:count]], 1e-300)) - expected[:count]
    )
    offsets = np.append(forecast.x[0], x[index[:count]]) - front
    profile = np.minimum.accumulate(np.append(0, observed))
    # Below the noise floor, extrapolate at least as steeply as the descent to that floor.
    slope = (profile[-1] - profile[-2]) / (offsets[-1] - offsets[-2]) if count else 0.0
    if count < len(index):
        drop = math.log(peaks.noise_floor) - expected[count] - profile[-1]
        slope = min(slope, drop / (x[index[count]] - front - offsets[-1]))
    slope = min(slope, -0.3 / forecast.width)
    return np.append(offsets, offsets[-1] - 40 / slope), np.append(profile, profile[-1] - 40)
