"""Running estimates of the peak and the arrival time at each location."""

import math

import numpy as np

MAD_PER_STD = 0.6745  # median absolute deviation of a standard normal distribution
NOISE_BIAS = 1.5  # expected excess of a noisy maximum, in standard deviations
_INITIAL_SAMPLE_COUNT = 12  # initial samples used to estimate the noise
# A rise is complete this many standard deviations after its mean time. An ongoing rise of any shape
# stays below 2.3.
_COMPLETION_Z_SCORE = 2.5


class PeakTracker:
    """Running maxima of the magnitude, and of the deviation from the baseline (the amplitude).

    The arrival time is the mean time at which the running amplitude increased. Unlike the time of
    the maximum, it is robust to plateaus and noise, and resolves fractions of a time step.
    """

    def __init__(self, location_count: int) -> None:
        self.sample_count = 0
        self.start_time = self.current_time = self.baseline = math.nan
        self.noise = 0.0
        # A nonuniform background, relative to `baseline`.
        self.background_offset = np.zeros(location_count)
        self.initial_rows = np.full((_INITIAL_SAMPLE_COUNT, location_count), np.nan)
        self.max_magnitude = np.full(location_count, np.nan)
        self.max_time = np.full(location_count, np.nan)
        self.amplitude = np.zeros(location_count)
        # The mean and mean square of the rise time since `start_time`.
        self.rise_moments = np.zeros((2, location_count))

    def add_rows(self, times: np.ndarray, rows: np.ndarray, all_finite: bool) -> None:
        """Add `rows` of shape (samples, locations). `all_finite` means that they have no NaN."""
        if not all_finite:
            has_values = np.isfinite(rows).any(axis=1)
            if not has_values.any():
                return
            times, rows = times[has_values], rows[has_values]
        if self.sample_count < _INITIAL_SAMPLE_COUNT:
            self._estimate_background(times[0], rows)
        self.sample_count += len(rows)
        self.current_time = float(times[-1])

        magnitudes = np.abs(rows)
        maxima = np.fmax.reduce(magnitudes)
        higher = ~(maxima <= self.max_magnitude) & (maxima == maxima)
        np.copyto(self.max_time, times[(magnitudes == maxima).argmax(axis=0)], where=higher)
        np.copyto(self.max_magnitude, maxima, where=higher)

        running = np.concatenate(
            [self.amplitude[None], np.abs(rows - (self.baseline + self.background_offset))]
        )
        np.fmax.accumulate(running, out=running)
        self.amplitude = running[-1].copy()
        running /= np.maximum(self.amplitude, 1e-300)
        # Cube to suppress small increments due to noise.
        running *= running * running
        steps, elapsed = running[1:] - running[:-1], times - self.start_time
        self.rise_moments *= running[0]
        self.rise_moments[0] += elapsed @ steps
        self.rise_moments[1] += (elapsed * elapsed) @ steps

    def _estimate_background(self, time: float, rows: np.ndarray) -> None:
        """Estimate baseline and noise from the first samples at the far locations."""
        if self.sample_count == 0:
            index = np.isfinite(rows[0]).nonzero()[0]
            values = rows[0, index]
            self.start_time = float(time)
            self.baseline = _compute_median(values[len(values) * 3 // 4 :])
            # A background varies smoothly over all locations, unlike noise or the tail of a pulse.
            half = values[len(values) // 2 :]
            change = _compute_median(np.abs(half - _compute_median(half)))
            roughness = _compute_median(np.abs(half[1:] - half[:-1]))
            if change > max(2 * roughness, 2e-4 * np.abs(values - self.baseline).max()):
                self.background_offset = (
                    np.interp(np.arange(len(self.background_offset)), index, values) - self.baseline
                )
        new = rows[: _INITIAL_SAMPLE_COUNT - self.sample_count]
        self.initial_rows[self.sample_count : self.sample_count + len(new)] = new
        far = self.initial_rows[:, self.initial_rows.shape[1] // 2 :]
        second_differences = np.abs(far[2:] - 2 * far[1:-1] + far[:-2])
        median = _compute_median(second_differences[np.isfinite(second_differences)])
        self.noise = median / (MAD_PER_STD * math.sqrt(6))

    @property
    def noise_floor(self) -> float:
        """The amplitude that noise or rounding error alone does not exceed."""
        z_score = math.sqrt(2 * math.log(max(self.sample_count, 2) * len(self.max_magnitude))) + 2
        return max(z_score * self.noise, 1e-12 * max(self.amplitude.max(), abs(self.baseline)))

    def compute_timing(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each rise's mean time since `start_time`, its deviation, and if it is complete."""
        arrival, square = self.rise_moments
        rise_std = np.sqrt(np.maximum(square - arrival * arrival, 0))
        age = (self.current_time - self.start_time) * (1 - 1e-9) - arrival
        return arrival, rise_std, age > _COMPLETION_Z_SCORE * rise_std


def _compute_median(values: np.ndarray) -> float:
    """Return the upper median, or 0 for an empty array."""
    return float(np.sort(values)[len(values) // 2]) if len(values) else 0.0
