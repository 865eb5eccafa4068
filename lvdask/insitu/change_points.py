"""Change-point detection: the time at which a curve changes regime.

A change is a bend (the paper's "inflection point", where a plateau starts to fall), a step, the
start of a relaxation or the end of a growth. It is reported only if it fits significantly better
than a smooth trend, and both regimes have been sampled.
"""

import math
from typing import NamedTuple

import numpy as np

from lvdask.insitu.extrema import compute_fourth_differences, estimate_quantization
from lvdask.insitu.peaks import MAD_PER_STD

_MIN_SAMPLE_COUNT = 16
_MIN_REGIME_FRACTION = 0.03  # minimum duration of each regime, as a fraction of the run
_COARSE_BLOCK_COUNT = 96
_REFINED_MODEL_COUNT = 3
# The degree of the polynomial trend, and the basis terms that start at the change point.
type _ChangeModel = tuple[int, tuple[str, ...]]
_CHANGE_MODELS: tuple[_ChangeModel, ...] = (
    (1, ("bend",)),
    (2, ("bend", "bend2")),
    (0, ("step",)),
    (1, ("step", "bend")),
    (1, ("relax",)),
    (2, ("kink", "relax")),
    (1, ("grow",)),
    (1, ("root",)),
    (1, ("square",)),
)
_GRADUAL_TERMS = {"bend", "step"}  # other terms start abruptly, whatever their width
# A trend is also smooth if it is a polynomial in log(time + offset).
_LOG_TIME_OFFSETS = (0.003, 0.03, 0.3)


class ChangePoint(NamedTuple):
    """The time of a change point, its standard error, and the duration of the transition."""

    time: float
    error: float
    duration: float


class _Fit(NamedTuple):
    squared_error: float
    time: float
    width: float
    log_width_step: float  # of the grid search


_INITIAL_FIT = _Fit(math.inf, 0.5, 0.03, 1.8)
# Search grids: each time offset is combined with three widths.
_GLOBAL_OFFSETS = np.linspace(-0.49, 0.49, 33).repeat(3)
_LOCAL_OFFSETS = np.linspace(-1, 1, 5).repeat(3)
_WIDTH_STEPS = np.tile([-1, 0, 1], 33)


def find_change_point(t: np.ndarray, y: np.ndarray) -> ChangePoint | None:
    """Return the dominant change point of `y` over the times `t`, or None."""
    n = len(y)
    if n < _MIN_SAMPLE_COUNT or not 1e-13 * np.abs(y).max() < np.ptp(y) < math.inf:
        return None
    y = _remove_spikes(y)
    if np.ptp(y) <= 1.5 * estimate_quantization(y):  # only the last digit has changed
        return None
    u, v = (t - t[0]) / (t[-1] - t[0]), (y - y.mean()) / np.ptp(y)
    noise_std = np.median(np.abs(compute_fourth_differences(u, v))) / MAD_PER_STD
    noise = max(noise_std, estimate_quantization(y) / np.ptp(y), 1e-6) ** 2
    trend_errors = _compute_trend_errors(u, v)
    # A cubic fits well enough.
    if trend_errors[3] - trend_errors[-1] < 20 * min(trend_errors[-1] / n, noise) + 1e-13 * n:
        return None

    def compute_cost(squared_error: float, terms: int) -> float:
        # An information criterion; errors under a thousandth of the range do not justify more
        # terms.
        return n * math.log(squared_error / n + 1e-6) + 1.5 * terms * math.log(n)

    # Fit all models to block means, then refine the best on all samples.
    starts = np.arange(0, n, -(-n // _COARSE_BLOCK_COUNT))
    block_times, means = np.add.reduceat([u, v], starts, axis=1) / np.diff(starts, append=n)
    fits = [
        (_fit_model(block_times, means, model, _INITIAL_FIT, range(6)), model)
        for model in _CHANGE_MODELS
    ]
    # The noise removed by block averaging, plus an allowance for discretisation error.
    scatter = noise * (n - len(starts)) + 1e-5 * n
    fits.sort(
        key=lambda f: compute_cost(
            f[0].squared_error * n / len(starts) + scatter, _count_parameters(f[1])
        )
    )
    fits = [
        (_fit_model(u, v, model, fit, range(4, 10)), model)
        for fit, model in fits[:_REFINED_MODEL_COUNT]
    ]
    fit, (degree, terms) = min(
        fits, key=lambda f: compute_cost(f[0].squared_error, _count_parameters(f[1]))
    )
    squared_error, time, width, _ = fit
    noise_error = min(n * noise, squared_error)
    if squared_error - noise_error > 0.3 * (trend_errors[3] - noise_error) + 0.2 * noise_error:
        return None
    smooth_errors = [
        trend_errors,
        *(_compute_trend_errors(np.log(u + early), v) for early in _LOG_TIME_OFFSETS),
    ]
    smooth = min(
        compute_cost(residual, k + 1) for k, residual in enumerate(np.min(smooth_errors, axis=0))
    )
    if compute_cost(squared_error, _count_parameters((degree, terms))) > smooth:
        return None
    duration = 2 * width if _GRADUAL_TERMS.intersection(terms) else 0.0
    margin = max(_MIN_REGIME_FRACTION, duration)
    if min(time, 1 - time) < margin or min(np.sum(u < time), np.sum(u > time)) < 4:
        return None
    # Residuals above the noise are model misfit, which does not decrease with the sample count.
    misfit = max(1 - (1 + 8 / math.sqrt(n)) * noise_error / (squared_error + 1e-30), 0)
    error = _estimate_time_error(u, v, degree, terms, time, width) * math.sqrt(1 + n / 16 * misfit)
    error = max(error, np.diff(u)[u.searchsorted(time) - 1] / 2)
    span = t[-1] - t[0]
    return ChangePoint(t[0] + time * span, min(error, 1) * span, duration * span)


def _count_parameters(model: _ChangeModel) -> int:
    """Return the number of parameters of a model."""
    return model[0] + len(model[1]) + 3


def _remove_spikes(y: np.ndarray) -> np.ndarray:
    """Return `y` with isolated outliers replaced by the median of three samples."""
    median = np.sort([y[:-2], y[1:-1], y[2:]], axis=0)[1]
    deviation = np.abs(y[1:-1] - median)
    is_outlier = deviation > max(0.1 * np.ptp(median), 6 * np.median(np.abs(np.diff(y))))
    return np.concatenate([y[:1], np.where(is_outlier, median, y[1:-1]), y[-1:]])


def _compute_trend_errors(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Return the residual sum of squares of polynomial fits of `v` in `u`, by degree."""
    scaled = 2 * (u - u[0]) / (u[-1] - u[0]) - 1
    basis = np.linalg.qr(np.polynomial.legendre.legvander(scaled, min(len(u) // 3, 11)))[0]
    return np.maximum(v @ v - np.cumsum((v @ basis) ** 2), 0)


def _build_terms(
    u: np.ndarray, terms: tuple[str, ...], time: np.ndarray, width: np.ndarray
) -> np.ndarray:
    """Return the basis terms, shaped (candidates, terms, samples), for each time and width."""
    z = (u - time[:, None]) / width[:, None]
    after = np.maximum(z, 0)
    basis = {"kink": after}
    if "relax" in terms:
        basis["relax"] = np.exp(-np.minimum(after, 50))
    if "grow" in terms:
        basis["grow"] = np.exp(np.maximum(z - after, -50))
    if "root" in terms:
        basis["root"] = np.sqrt(after)
    if "square" in terms:
        basis["square"] = after * after
    if "bend" in terms:
        basis["bend"] = after + np.log1p(np.exp(-2 * np.minimum(np.abs(z), 25))) / 2
        basis["bend2"] = basis["bend"] ** 2
    if "step" in terms:
        basis["step"] = np.tanh(z)
    return np.stack([basis[name] for name in terms], axis=1)


def _compute_squared_errors(trend: np.ndarray, v: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Return each candidate's residual sum of squares; `v` is orthogonal to `trend`."""
    terms = terms - (terms @ trend) @ trend.T
    residual = np.broadcast_to(v, terms[:, 0].shape)
    for k in range(terms.shape[1]):
        unit = terms[:, k] / (np.linalg.norm(terms[:, k], axis=1, keepdims=True) + 1e-12)
        residual = residual - unit * np.einsum("ij,ij->i", unit, residual)[:, None]
        terms[:, k + 1 :] -= unit[:, None] * (terms[:, k + 1 :] @ unit[:, :, None])
    return np.einsum("ij,ij->i", residual, residual)


def _fit_model(
    u: np.ndarray, v: np.ndarray, model: _ChangeModel, start: _Fit, levels: range
) -> _Fit:
    """Fit the time and width of a model by a successively refined grid search."""
    degree, terms = model
    trend = np.linalg.qr(np.vander(u, degree + 1))[0]
    v = v - trend @ (v @ trend)
    best_error, time, width, log_width_step = start
    for level in levels:
        offsets = 0.09 * 0.55**level * _LOCAL_OFFSETS if level else _GLOBAL_OFFSETS
        times = np.clip(time + offsets, 0.005, 0.995)
        widths = np.clip(width * np.exp(log_width_step * _WIDTH_STEPS[: len(offsets)]), 1e-4, 1)
        squared_error = _compute_squared_errors(trend, v, _build_terms(u, terms, times, widths))
        best = squared_error.argmin()
        best_error, time, width = squared_error[best], times[best], widths[best]
        # Shrink slowly unless the best width is the central one.
        log_width_step *= 0.6 if best % 3 == 1 else 0.85
    return _Fit(best_error, time, width, log_width_step)


def _estimate_time_error(
    u: np.ndarray, v: np.ndarray, degree: int, terms: tuple[str, ...], time: float, width: float
) -> float:
    """Return the standard error of the time, from the fit linearised at its optimum."""
    # At least one sample interval, so that a jump crosses a sample.
    step = max(1 / len(u), np.diff(u)[u.searchsorted(time) - 1])
    times = time + step * np.array([0, -1, 1, 0])
    widths = width * np.array([1, 1, 1, 1.1])
    here, early, late, wider = _build_terms(u, terms, times, widths)
    design = np.column_stack([here.T, np.vander(u, degree + 1)])
    weights = np.linalg.lstsq(design, v)[0]
    residual = v - design @ weights
    time_derivative = weights[: len(terms)] @ (late - early) / (2 * step)
    others = np.column_stack([design, weights[: len(terms)] @ (wider - here)])
    time_derivative -= others @ np.linalg.lstsq(others, time_derivative)[0]
    return math.sqrt((residual @ residual) / len(u) / (time_derivative @ time_derivative + 1e-30))
