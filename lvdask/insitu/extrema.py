"""Maxima, minima and inflection points of a noisy, unevenly sampled curve.

Slope and curvature are tested in windows of every size. An event lies between two windows that do
not overlap and have opposite signs, both significant against noise. So there is no smoothing
length to choose, and on clean data this is the paper's rule of changing gradients.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lvdask.insitu.peaks import MAD_PER_STD

KINDS = ("maximum", "minimum", "inflection")
_NOISE_WINDOW = 41
_POWERS = np.vander(np.linspace(-1, 1, 401), 4, increasing=True)
# Cubic monomials and their derivatives on a fine grid.
_CUBIC_BASIS = np.array([_POWERS, np.roll(_POWERS, 1, axis=1) * np.arange(4)])


def compute_fourth_differences(t: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return fourth divided differences, normalised to preserve the variance of white noise."""
    n = len(t) - 4
    times = np.array([t[k : k + n] for k in range(5)])
    times = (times - times[0]) / (times[4] - times[0])
    weights = 1 / np.array([(times[k] - np.delete(times, k, 0)).prod(axis=0) for k in range(5)])
    return sum(weights[k] * y[k : k + n] for k in range(5)) / np.sqrt((weights**2).sum(axis=0))


def estimate_quantization(y: np.ndarray) -> float:
    """Return the quantisation step of `y`, or 0 if the curve changes too fast to reveal it."""
    steps = np.abs(np.diff(y))
    min_step = steps[steps > 0].min(initial=np.inf)
    is_unit_step = (steps > 0) & (steps < 1.5 * min_step)
    has_plateaus = np.count_nonzero(steps == 0) > len(y) // 10 and (steps < 1.5 * min_step).any()
    is_plausible = np.count_nonzero(is_unit_step) > 6 or min_step < 1e-5 * np.abs(y).max()
    return float(min_step) if has_plateaus and is_plausible else 0.0


def _estimate_noise(t: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the local standard deviation of the noise at each sample."""
    size = np.abs(compute_fourth_differences(t, y)) / MAD_PER_STD
    if len(size) < 2 * _NOISE_WINDOW:
        return np.full(len(y), np.median(size))
    step = _NOISE_WINDOW // 3
    local = np.median(sliding_window_view(size, _NOISE_WINDOW)[::step], axis=1)
    # Medians of short windows are noisy: take the local maximum, and divide by its bias of 1.3.
    local = sliding_window_view(np.pad(local, 2, mode="edge"), 5).max(axis=1) / 1.3
    centres = step * np.arange(len(local)) + _NOISE_WINDOW // 2 + 2
    return np.maximum(np.interp(np.arange(len(y)), centres, local), np.median(size))


def find_turning_points(
    t: np.ndarray, y: np.ndarray, block_ranges: np.ndarray
) -> Iterator[tuple[str, float, float, float, float]]:
    """Yield the kind, time, value, earliest and latest time of each event.

    `block_ranges` is the range of the values that each sample averages. A smaller variation may be
    aliasing of a fast oscillation.
    """
    if len(y) < 7 or not 0 < np.ptp(y) < math.inf:
        return
    scale = np.ptp(y)
    u, v = (t - t[0]) / (t[-1] - t[0]), (y - y[0]) / scale
    noise = np.maximum(_estimate_noise(u, v), 1e-11 + 1e-15 * np.abs(y).max() / scale)
    min_contrast = (block_ranges / 2 + estimate_quantization(y)) / scale
    for degree in (1, 2):
        for sign, a, b in _find_sign_changes(
            *_find_significant_windows(u, v, noise, min_contrast, degree), degree
        ):
            event_time, value = _refine_event(u, v, a, b, degree, sign)
            kind = KINDS[2] if degree == 2 else KINDS[sign < 0]
            yield kind, t[0] + event_time * (t[-1] - t[0]), y[0] + value * scale, t[a], t[b]


def _find_significant_windows(
    t: np.ndarray, y: np.ndarray, noise: np.ndarray, min_contrast: np.ndarray, degree: int
) -> tuple[np.ndarray, np.ndarray]:
    """Find the windows in which a derivative is significantly positive (row 0) or negative (row 1).

    Returns two arrays of shape (2, samples): the first end of the windows that start at or after
    each sample, and the last start of those that end at or before it.
    """
    n = len(y)
    sums = np.pad(np.cumsum([t, y, noise * noise, min_contrast], axis=1), ((0, 0), (1, 0)))
    first_end, last_start = np.full((2, n), n), np.full((2, n), -1)
    # Short curves give a poor estimate of their noise.
    z_score = math.sqrt(2 * math.log(n)) + 1.2 + 20 / n
    size = 1
    while (length := (degree + 1) * size) <= n:
        step = max(size // 3, 1)
        count = (n - length) // step + 1
        edges = np.array([sums[:, k * size :: step][:, :count] for k in range(degree + 2)])
        mean_time, value, variance, floor = ((edges[1:] - edges[:-1]) / size).transpose(1, 0, 2)
        weights = np.array([[-1.0], [1.0]])
        if degree == 2:
            late_weight = (mean_time[1] - mean_time[0]) / (mean_time[2] - mean_time[0])
            weights = np.array([1 - late_weight, -np.ones(count), late_weight])
        contrast = (weights * value).sum(axis=0)
        error = np.sqrt(np.abs((weights * weights * variance).sum(axis=0)) / size)
        threshold = np.maximum(z_score * error + floor.sum(axis=0) / (degree + 1), 1e-9)
        for row, is_significant in enumerate((contrast > threshold, contrast < -threshold)):
            starts = is_significant.nonzero()[0] * step
            ends = starts + length - 1
            first_end[row, starts] = np.minimum(first_end[row, starts], ends)
            last_start[row, ends] = np.maximum(last_start[row, ends], starts)
        size = max(size + 1, size * 3 // 2)
    first_end = np.minimum.accumulate(first_end[:, ::-1], axis=1)[:, ::-1]
    return first_end, np.maximum.accumulate(last_start, axis=1)


def _find_sign_changes(
    first_end: np.ndarray, last_start: np.ndarray, degree: int
) -> Iterator[tuple[int, int, int]]:
    """Yield the sign before each reversal, and the samples between which it lies."""
    n, shared = first_end.shape[1], degree - 1
    row = int(first_end[:, 0].argmin())
    end = first_end[row, 0]
    while end < n and (end := first_end[1 - row, end - shared]) < n:
        yield 1 - 2 * row, last_start[row, last_start[1 - row, end] + shared], end
        row = 1 - row


def _refine_event(
    t: np.ndarray, y: np.ndarray, a: int, b: int, degree: int, sign: int
) -> tuple[float, float]:
    """Return the time and value of an event between the samples `a` and `b`."""
    if degree == 1 and b - a < 5:
        k = a + (sign * y[a : b + 1]).argmax()
        return t[k], y[k]
    # Noise obscures the event: locate it in a running mean, then refine with a cubic fit.
    size = max((b - a) // (2 * degree + 2), 1)
    sums = np.zeros((2, b - a + 2))
    np.cumsum([t[a : b + 1], y[a : b + 1]], axis=1, out=sums[:, 1:])
    mean_time, level = (sums[:, size:] - sums[:, :-size]) / size
    if degree == 2:
        level = (level[size:] - level[:-size]) / (mean_time[size:] - mean_time[:-size])
    centre = a + (sign * level).argmax() + (degree * size - 1) / 2
    half_width = max((b - a) * (0.8 if degree == 1 else 0.45), 1.5)
    part = slice(max(math.ceil(centre - half_width), 0), int(centre + half_width) + 1)
    start, span = t[part][0], t[part][-1] - t[part][0]
    powers = np.vander(2 * (t[part] - start) / span - 1, min(4, len(t[part])), increasing=True)
    weights = np.linalg.lstsq(powers, y[part])[0]
    curve, slope = _CUBIC_BASIS[:, :, : len(weights)] @ weights
    k = (sign * (curve if degree == 1 else slope)).argmax()
    event_time = min(max(start + span * k / (len(curve) - 1), t[a]), t[b])
    return event_time, min(max(curve[k], y[part].min()), y[part].max())
