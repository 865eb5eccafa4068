"""The accumulated state and the forecasts of one variable, on NumPy arrays."""

import math
from typing import NamedTuple

import numpy as np

from lvdask.insitu.change_points import ChangePoint, find_change_point
from lvdask.insitu.extrema import find_turning_points
from lvdask.insitu.forecast import models, wave
from lvdask.insitu.peaks import NOISE_BIAS, PeakTracker
from lvdask.insitu.record import BlockRecord
from lvdask.insitu.regression import (
    Model,
    Regression,
    extrapolate_traces,
    interpolate_gaps,
    refit_model,
)

MODELS = ("auto", "autoregressive", *models.DECAY_FAMILIES)
# Rows are buffered up to these limits before the record and the regression are updated.
_MAX_PENDING_VALUES = 2**13
_MAX_PENDING_BATCHES = 64
_MAX_EXTRAPOLATION_STEPS = 4096
_AUTOREGRESSION_PRIOR = 0.1


class WaveExtent(NamedTuple):
    """The extent of a wave. The three rows of each array are the low, central and high estimate."""

    furthest_index: np.ndarray  # (3, thresholds): index into the distances, or -1
    peaks: np.ndarray  # (3, distances): fraction of the global maximum
    model: str


class VariableAnalysis:
    """The record, the peaks and the auto-regression of a variable at the distances `x`."""

    def __init__(self, x: np.ndarray, history: int, order: int | None, lag: int | None) -> None:
        self.x = x
        self.peaks = PeakTracker(len(x))
        self.has_gaps = False
        self._record = BlockRecord(history, len(x))
        self._regression = Regression(len(x), order, lag)
        self._pending: list[tuple[np.ndarray, np.ndarray]] = []
        self._pending_size = 0

    def add_rows(self, clock: np.ndarray, rows: np.ndarray) -> None:
        """Add `rows` (samples, locations), with the times and iterations `clock` (samples, 2)."""
        all_finite = math.isfinite(rows.sum())
        if not all_finite:
            rows, self.has_gaps = np.where(np.isfinite(rows), rows, np.nan), True
        self.peaks.add_rows(clock[:, 0], rows, all_finite)
        # Buffer small batches: NumPy's call overhead exceeds their arithmetic.
        self._pending.append((clock, rows))
        self._pending_size += rows.size + clock.size
        if self._pending_size >= _MAX_PENDING_VALUES or len(self._pending) >= _MAX_PENDING_BATCHES:
            self.flush_pending()

    def flush_pending(self) -> None:
        """Add the pending rows to the record and the regression."""
        if self._pending:
            clock, rows = map(np.concatenate, zip(*self._pending, strict=True))
            self._pending, self._pending_size = [], 0
            with np.errstate(all="ignore"):
                self._record.add_rows(clock, rows, not self.has_gaps)
                self._regression.add_rows(rows, self.peaks.baseline)

    @property
    def record(self) -> BlockRecord:
        """The record of all samples so far."""
        self.flush_pending()
        return self._record

    @property
    def regression(self) -> Regression:
        """The auto-regression on all samples so far."""
        self.flush_pending()
        return self._regression

    def find_unknown_peaks(self) -> np.ndarray:
        """Return a mask of peaks that are unobserved, or next to a gap that may hide a maximum."""
        peaks = self.peaks
        is_unknown = np.isnan(peaks.max_magnitude)
        if self.has_gaps and len(self.record):
            time = self.record.get_block_times()[0]
            empty = np.pad(self.record.count[: len(time)] == 0, ((3, 4), (0, 0)))
            block = np.interp(np.nan_to_num(peaks.max_time), time, np.arange(len(time)))
            rows = block.round().astype(int) + np.arange(7)[:, None]
            window = empty[rows, np.arange(len(is_unknown))]
            is_unknown |= window[:3].all(axis=0) | window[4:].all(axis=0)
            # No signal above the noise floor, and the most recent blocks are missing.
            is_unknown |= empty[-7:-4].all(axis=0) & (peaks.amplitude <= peaks.noise_floor)
            source = wave.find_source_index(peaks)
            if source > 1 and is_unknown[source - 1] and peaks.max_magnitude[source - 1] >= 0:
                is_unknown[:] = True  # the source was not observed, nor was the global maximum
        return is_unknown

    def find_front_index(self) -> int:
        """Return the index of the furthest location that the wave has reached, or -1."""
        amplitude = self.peaks.amplitude
        peak_indices = wave.find_completed_peaks(self.peaks, self.find_unknown_peaks())
        last = peak_indices[-1] if len(peak_indices) else amplitude.argmax()
        above_floor = (amplitude > max(0.5 * amplitude[last], self.peaks.noise_floor)).nonzero()[0]
        return int(above_floor[-1]) if len(above_floor) else -1

    def estimate_extent(
        self, thresholds: np.ndarray, end_time: float | None, distances: np.ndarray, model: str
    ) -> WaveExtent:
        """Return the furthest of `distances` whose peak reaches each threshold by `end_time`."""
        is_unknown = self.find_unknown_peaks()
        peak_indices = wave.find_completed_peaks(self.peaks, is_unknown)
        forecast = None
        if end_time is None or end_time > self.peaks.current_time:
            forecast = wave.forecast_peaks(
                self.peaks,
                self.x,
                peak_indices,
                is_unknown,
                distances[-1],
                model,
                self._backtest_autoregression,
            )
        return self.compute_extent(
            forecast, peak_indices, is_unknown, thresholds, end_time, distances
        )

    def compute_extent(
        self,
        forecast: wave.WaveForecast | None,
        peak_indices: np.ndarray,
        is_unknown: np.ndarray,
        thresholds: np.ndarray,
        end_time: float | None,
        distances: np.ndarray,
    ) -> WaveExtent:
        """Return the extent given a `forecast`, or from observations alone if it is None."""
        peaks, x = self.peaks, self.x
        index, missing = np.full((3, len(thresholds)), -1), np.full((3, len(distances)), np.nan)
        if (
            peaks.sample_count < 2
            or not peaks.amplitude.max() > peaks.noise_floor
            or is_unknown.all()
        ):
            return WaveExtent(index, missing, "none")
        has_ended = end_time is not None and end_time <= peaks.current_time
        background = peaks.baseline + peaks.background_offset
        background[np.abs(background) <= 3 * peaks.noise] = 0
        baseline, background = np.abs(background), np.interp(distances, x, background)
        maxima, bias = peaks.max_magnitude, NOISE_BIAS * peaks.noise
        if end_time is not None and end_time < peaks.current_time:
            maxima = self._get_maxima_until(end_time)
        has_signal = maxima > baseline + peaks.noise_floor
        maxima = np.where(has_signal, maxima - bias, np.minimum(maxima, baseline))
        global_maximum, is_observed = np.fmax.reduce(maxima), ~np.isnan(maxima)
        if not global_maximum > 0:
            return WaveExtent(index, missing, "none")
        observed = np.interp(distances, x[is_observed], maxima[is_observed], right=0)
        if self.has_gaps and len(peak_indices) > 1:
            log_maxima = np.log(maxima[peak_indices])
            interpolated = np.interp(distances, x[peak_indices], log_maxima, -np.inf, -np.inf)
            observed = np.maximum(observed, np.exp(interpolated))
        estimates = observed + np.array([[-bias], [0], [bias]]) * (observed > np.abs(background))
        is_ahead = distances > (x[peak_indices[-1]] if len(peak_indices) else -np.inf)
        if forecast is not None:
            predicted = wave.predict_amplitudes(
                forecast, peaks, x, is_unknown, distances[is_ahead], end_time
            )
            # The wave may oppose the background, or oscillate about it.
            if background.any():
                extremes = [
                    np.abs(background[is_ahead] + predicted * s)
                    for s in self._get_relative_range(peak_indices[-1])
                ]
                predicted = np.maximum(*extremes)
            estimates[:, is_ahead] = np.maximum(estimates[:, is_ahead], predicted)
        estimates /= global_maximum
        reached = estimates[:, None, ::-1] >= thresholds[:, None]
        index = np.where(reached.any(axis=2), len(distances) - 1 - reached.argmax(axis=2), -1)
        if forecast is None:
            # Without a forecast, a radius is final only if the run has ended or later peaks are
            # below the threshold.
            levels = thresholds * global_maximum
            is_final = np.zeros(len(thresholds), bool)
            if has_ended or not is_ahead.any():
                hidden = (distances > x[-1]) | (np.interp(distances, x, is_unknown) > 0) & is_ahead
                next_hidden = np.append(hidden, False)[index[1] + 1]
                far_baseline = baseline[-1]
                is_final = ~next_hidden & (
                    (levels > far_baseline + peaks.noise_floor) | (levels <= far_baseline)
                )
            if len(peak_indices) > 1:
                is_final |= (maxima[peak_indices[-2:]].max() < levels) & (
                    distances[index[1]] < x[peak_indices[-1]]
                )
            index[1:, ~is_final] = -1
            estimates[:, is_ahead & (not has_ended)] = np.nan
        return WaveExtent(index, estimates, forecast.model if forecast else "none")

    def _get_relative_range(self, k: int) -> np.ndarray:
        """Return the minimum and maximum deviation at location `k`, divided by its amplitude."""
        peaks = self.peaks
        value_range = np.array(self.record.get_value_range(k))
        return (value_range - peaks.baseline - peaks.background_offset[k]) / peaks.amplitude[k]

    def _get_maxima_until(self, end_time: float) -> np.ndarray:
        """Return the maximum magnitude at each location up to `end_time`."""
        record = self.record
        blocks = np.searchsorted(record.get_block_times()[0], end_time, side="right")
        size = np.fmax(np.abs(record.low[:blocks]), np.abs(record.high[:blocks]))
        earlier_maxima = np.fmax.reduce(size, initial=np.nan)
        return np.where(self.peaks.max_time <= end_time, self.peaks.max_magnitude, earlier_maxima)

    def _backtest_autoregression(
        self, peak_indices: np.ndarray, grid: np.ndarray
    ) -> models.Backtests | None:
        """Backtest the spatial auto-regression like the decay models, and forecast its peaks."""
        model, peaks = self.regression.fit_spatial_model(), self.peaks
        if (
            model is None
            or peak_indices[-1] + 1 < len(model.upstream)
            or peaks.background_offset.any()
        ):
            return None
        global_maximum, lag = peaks.amplitude.max(), model.lag / self.record.stride
        traces = interpolate_gaps(self.record.get_means() - peaks.baseline) / global_maximum
        shifted = (model.intercept - peaks.baseline * (1 - model.upstream.sum())) / global_maximum
        model = model._replace(intercept=shifted)

        def predict_log_peaks(fitted: Model, last: int, count: int) -> np.ndarray:
            # Pad in time for the wave's travel, repeating the last value of each trace.
            padding = min(math.ceil(lag * count), 8 * len(traces))
            observed = np.pad(
                traces[:, : last + 1][:, -len(model.upstream) :], ((0, padding), (0, 0)), "edge"
            )
            step = padding / count if padding < lag * count else lag
            return np.log(
                np.abs(extrapolate_traces(fitted, observed, step, count)).max(axis=0) + 1e-300
            )

        y, errors = np.log(wave.debias_amplitudes(peaks)[peak_indices] / global_maximum), []
        for size in models.get_fold_sizes(len(peak_indices)):
            last = peak_indices[size - 1]
            fitted = refit_model(model, traces[:, max(last - 64, 0) : last + 1], lag)
            if fitted is not None:
                predicted = predict_log_peaks(fitted, last, peak_indices[-1] - last)
                errors.extend(predicted[peak_indices[size:] - last - 1] - y[size:])
        last = peak_indices[-1]
        spacing = self.x[last] - self.x[last - 1]
        count = math.ceil((grid[-1] - grid[0]) / spacing)
        if not errors or count > _MAX_EXTRAPOLATION_STEPS:
            return None
        predicted = np.append(y[-1], predict_log_peaks(model, last, count))
        curve = np.interp(grid, grid[0] + spacing * np.arange(count + 1), predicted)
        score = np.mean(np.square(errors), keepdims=True)
        if not np.isfinite(curve.sum() + score[0]):
            return None
        return models.Backtests(
            np.array(["autoregressive"]), curve[None], score, np.array([_AUTOREGRESSION_PRIOR])
        )

    def _get_curves(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Return the times, means and value ranges of each location's nonempty blocks."""
        record = self.record
        time, blocks = record.get_block_times()[0], len(record)
        ranges = (record.high[:blocks] - record.low[:blocks]).T
        return [
            (time[is_observed], mean[is_observed], value_range[is_observed])
            for mean, value_range in zip(record.get_means().T, ranges, strict=True)
            for is_observed in [np.isfinite(mean)]
        ]

    def find_events(self) -> list[tuple[int, str, float, float, float, float]]:
        """Return each event, prefixed with the index of its location."""
        curves = enumerate(self._get_curves())
        return [(k, *event) for k, curve in curves for event in find_turning_points(*curve)]

    def find_change_points(self) -> list[ChangePoint | None]:
        """Return the change point at each location."""
        return [find_change_point(time, mean) for time, mean, _ in self._get_curves()]
