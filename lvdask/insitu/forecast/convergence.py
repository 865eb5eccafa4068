"""Convergence test: compare the previous forecast with later observations."""

import math

import numpy as np

from lvdask.insitu.forecast import models, wave
from lvdask.insitu.forecast.analysis import VariableAnalysis

# Fewer locations are treated as independent series, unless thresholds are given.
MIN_WAVE_LOCATIONS = 8
_CHECK_GROWTH = 1.2  # factor by which the data grows between checks
# The maximum radius, as a multiple of the distance travelled: backtests do not bound the error
# beyond it. Set on runs like the irregular waves of `benchmarks.bench_insitu`.
_MAX_EXTRAPOLATION_RATIO = 4


class ConvergenceMonitor:
    """Tracks whether the forecasts for one variable agree with later observations."""

    def __init__(self) -> None:
        self.converged = False
        self.peak_count = self.sample_count = 0
        # Shaped (6, distances): distance, log amplitude and its error, log arrival time and its
        # error, and epoch. For change points, their times.
        self.previous_forecast = np.zeros(0)
        self.radii = np.zeros(0)

    def update(
        self,
        analysis: VariableAnalysis,
        thresholds: np.ndarray,
        end_time: float | None,
        tolerance: float,
    ) -> None:
        """Validate the previous forecast and store a new one, if there is enough new data."""
        if len(analysis.x) < MIN_WAVE_LOCATIONS and not len(thresholds):
            self._check_change_points(analysis, tolerance)
            return
        peaks, x = analysis.peaks, analysis.x
        is_unknown = analysis.find_unknown_peaks()
        peak_indices = wave.find_completed_peaks(peaks, is_unknown)
        # A later wave has invalidated most of the peaks.
        if 2 * len(peak_indices) < self.peak_count:
            self._reset_forecast(0)
        count, has_reached_end = len(peak_indices), len(x) - 1 in peak_indices[-1:]
        # Allow one check before convergence is possible.
        min_count = max(min(models.MIN_PEAKS_FOR_ALL_MODELS, len(x) - 2) - 2, wave.MIN_PEAK_COUNT)
        next_count = max(_CHECK_GROWTH * self.peak_count, self.peak_count + 2, min_count)
        has_new_peaks = count >= next_count or (count > self.peak_count > 0 and has_reached_end)
        previous, new_peaks = self.previous_forecast, peak_indices[self.peak_count :]
        if self.converged and has_new_peaks and _is_within_intervals(previous, analysis, new_peaks):
            self.peak_count, self.sample_count = count, peaks.sample_count  # no refit needed
            return
        if not has_new_peaks and not (
            self.converged and peaks.sample_count > _CHECK_GROWTH * self.sample_count
        ):
            return
        forecast = wave.forecast_peaks(peaks, x, peak_indices, is_unknown, x[-1])
        self.sample_count = peaks.sample_count
        if forecast is None:
            self._reset_forecast(count)
        elif has_new_peaks:
            self.peak_count, max_error = count, tolerance * (x[-1] - x[0])
            epoch = np.full(len(forecast.x), forecast.epoch)
            self.previous_forecast = np.array(
                [forecast.x, *forecast.amplitude, *forecast.arrival, epoch]
            )
            if len(thresholds):
                index = analysis.compute_extent(
                    forecast, peak_indices, is_unknown, thresholds, end_time, x
                ).furthest_index
                previous_radii = self.radii
                low, self.radii, high = np.where(index < 0, np.nan, x[index])
                uncertainty = max(np.max(high - self.radii), np.max(self.radii - low))
                first, last = x[peak_indices[[0, -1]]]
                is_precise = (
                    len(previous)
                    and max(uncertainty, np.abs(self.radii - previous_radii).max()) <= max_error
                    and self.radii.max() - first <= _MAX_EXTRAPOLATION_RATIO * (last - first)
                )
            else:
                distance = x[-1]
                if end_time is not None:
                    distance = min(forecast.locate_front(end_time - peaks.start_time), distance)
                is_precise = (
                    len(previous)
                    and _estimate_distance_error(forecast, previous, distance) <= max_error
                )
            self.converged = bool(
                is_precise
                and (count >= models.MIN_PEAKS_FOR_ALL_MODELS or has_reached_end)
                and _is_within_intervals(previous, analysis, peak_indices)
            )

    def _reset_forecast(self, peak_count: int) -> None:
        self.converged, self.peak_count, self.previous_forecast = False, peak_count, np.zeros(0)

    def _check_change_points(self, analysis: VariableAnalysis, tolerance: float) -> None:
        """Converge once `_CHECK_GROWTH` times the data leaves all change points unchanged."""
        peaks = analysis.peaks
        if self.converged or peaks.sample_count < _CHECK_GROWTH * self.sample_count:
            return
        times, errors, _ = np.array([p or (math.nan,) * 3 for p in analysis.find_change_points()]).T
        previous, self.previous_forecast = self.previous_forecast, times
        self.sample_count = peaks.sample_count
        if len(previous):
            uncertainty = np.maximum(np.abs(times - previous), wave.INTERVAL_Z_SCORE * errors)
            # Times are far more precise than radii, so they use a tenth of the tolerance.
            max_error = tolerance / 10 * (times - peaks.start_time)
            self.converged = bool((uncertainty <= max_error).all())


def _is_within_intervals(
    previous_forecast: np.ndarray, analysis: VariableAnalysis, peak_indices: np.ndarray
) -> bool:
    """Return whether the peaks observed after the forecast lie within its intervals."""
    peaks, x = analysis.peaks, analysis.x
    indices = peak_indices[x[peak_indices] > previous_forecast[0, 0]]
    amplitude, amplitude_error, arrival, arrival_error = (
        np.interp(x[indices], previous_forecast[0], row) for row in previous_forecast[1:5]
    )
    elapsed = peaks.rise_moments[0, indices] - previous_forecast[5, 0]
    z_scores = (
        (np.log(wave.debias_amplitudes(peaks)[indices]) - amplitude) / amplitude_error,
        (np.log(elapsed) - arrival) / arrival_error,
    )
    limit = len(indices) * wave.INTERVAL_Z_SCORE**2
    return len(indices) > 0 and all(z @ z <= limit for z in z_scores)


def _estimate_distance_error(
    forecast: wave.WaveForecast, previous: np.ndarray, max_distance: float
) -> float:
    """Return the larger of the error at `max_distance` and the last change, as a distance."""
    k = min(max(int(forecast.x.searchsorted(max_distance)), 1), len(forecast.x) - 1)
    position, uncertainties = forecast.x[k], []
    for (mean, error), earlier in (
        (forecast.amplitude, previous[1]),
        (forecast.arrival, previous[3]),
    ):
        deviation = max(
            wave.INTERVAL_Z_SCORE * error[k],
            abs(mean[k] - np.interp(position, previous[0], earlier)),
        )
        slope = abs(mean[k] - mean[k - 1]) / (position - forecast.x[k - 1])
        # A nearly constant amplitude has no well-defined threshold distance.
        uncertainties.append(0.0 if deviation < 0.01 else deviation / slope)
    return max(uncertainties)
