"""Space-time auto-regression by running normal equations, which need no learning rate.

Two models are learned, each at several lags. The one that goes forward in space is the paper's,
V(l, t) = b0 + sum of bk V(l - k, t - lag). The one that goes forward in time adds the location's
own past, V(l, t - k lag). A lower-order model uses a submatrix of the same equations.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

_SPACE_LAGS = (1, 2, 4, 8, 16, 32, 64)
_TIME_LAGS = (1, 4, 16)
_DEFAULT_ORDER = 4
_BACKTEST_HORIZON = 64  # samples over which temporal models are backtested
# The target number of (location, lag) terms accumulated per sample. Adjacent samples are strongly
# correlated, so larger problems are subsampled.
_TERMS_PER_SAMPLE = 64
_TERM_PENALTY = 0.95  # each extra term must reduce the error by this factor


class Model(NamedTuple):
    """V(l, t) = intercept + upstream . V(l - k, t - lag) + own . V(l, t - k lag), k = 1, 2, ..."""

    lag: int
    intercept: float
    upstream: np.ndarray
    own: np.ndarray
    error: float = math.nan


MODEL_KEYS = {
    "lag": "lag",
    "intercept": "intercept",
    "upstream": "upstream",
    "own": "own",
    "error": "error",
}
"""The attribute of a prediction in which each field of `Model` is stored."""


class Regression:
    """The most recent samples, and the normal equations accumulated over all samples."""

    def __init__(self, width: int, order: int | None, lag: int | None) -> None:
        self._has_fixed_order = order is not None
        self._order = order or _DEFAULT_ORDER
        self._upstream_count = min(self._order, width - 1 if order else width // 3)
        self._lags = {
            "space": (lag,) if lag else _SPACE_LAGS,
            "time": (lag,) if lag else _TIME_LAGS,
        }
        # For each lag, each term's backward offset in the flattened rows; the first is the target.
        self._term_offsets = {}
        for name, lags in self._lags.items():
            own = range(1, self._order + 1 if name == "time" else 0)
            upstream = range(1, self._upstream_count + 1)
            self._term_offsets[name] = np.array(
                [
                    [0, *(n * width + k for k in upstream), *(k * n * width for k in own)]
                    for n in lags
                ]
            )
        self.sample_count, self.origin = 0, math.nan
        depth = max(self._lags["space"][-1], self._order * self._lags["time"][-1])
        self.recent = np.full((depth + _BACKTEST_HORIZON, width), np.nan)
        self.space, self.time = (
            np.zeros((len(offsets), offsets.shape[1] + 1, offsets.shape[1] + 1))
            for offsets in self._term_offsets.values()
        )

    def add_rows(self, rows: np.ndarray, origin: float) -> None:
        """Accumulate `rows`. Subtracting `origin` avoids cancellation from a large offset."""
        self.origin = origin
        depth, width = self.recent.shape
        window = np.concatenate([self.recent, rows - origin])
        span = width - self._upstream_count
        windows = as_strided(window, (window.size - span + 1, span), (8, 8), writeable=False)
        for name, offsets in self._term_offsets.items():
            # The stride is odd, so that it does not alias with the lags.
            row_stride = min(-(-len(offsets) * span // _TERMS_PER_SAMPLE) | 1, 7)
            used = np.arange(depth + -self.sample_count % row_stride, len(window), row_stride)
            if len(used) == 0 or (name == "space" and not self._upstream_count):
                continue
            terms = np.ones((len(offsets), offsets.shape[1] + 1, len(used), span))
            terms[:, 1:] = windows[(used * width + self._upstream_count) - offsets[:, :, None]]
            terms = terms.reshape(*terms.shape[:2], -1)
            if math.isnan(terms.sum()):
                terms = np.where(np.isnan(terms.sum(axis=1, keepdims=True)), 0.0, terms)
            getattr(self, name)[:] += terms @ terms.transpose(0, 2, 1)
        self.recent = window[-depth:]
        self.sample_count += len(rows)

    def _fit_model(self, name: str, k: int, upstream: int, own: int) -> Model | None:
        """Fit a model; its `error` is the unexplained fraction of the variance."""
        first_own = 2 + self._upstream_count
        columns = [*range(2 + upstream), *range(first_own, first_own + own)]
        fit = solve_normal_equations(getattr(self, name)[k][np.ix_(columns, columns)])
        if fit is None:
            return None
        intercept, weights, unexplained = fit
        intercept += self.origin * (1 - weights.sum())
        return Model(
            self._lags[name][k], intercept, weights[:upstream], weights[upstream:], unexplained
        )

    def _get_orders(self, highest: int) -> range:
        return range(highest if self._has_fixed_order else 1, highest + 1)

    def fit_spatial_model(self) -> Model | None:
        """Return the paper's model at the order and lag that fit best."""
        orders = self._get_orders(self._upstream_count) if self._upstream_count else ()
        lags = range(len(self.space))
        models = [self._fit_model("space", k, order, 0) for order in orders for k in lags]
        return next(iter(_rank_models(models)), None)

    def forecast_in_time(
        self, steps: int, low: float, high: float
    ) -> tuple[Model | None, np.ndarray]:
        """Return the model with the best backtest, and its forecast of `steps` samples.

        Its `error` is the root mean square error of the backtest, which is at most `steps` long. A
        model is skipped if its forecast diverges from the data range `low` to `high`.
        """
        models, boundary_models = self._backtest_temporal_models(
            min(steps, _BACKTEST_HORIZON, self.sample_count // 3)
        )
        margin_factor = 1 + np.arange(steps)[:, None] / max(self.sample_count, 1)
        past = self._fill_gaps(self.recent)
        best, rows = None, np.full((steps, past.shape[1]), np.nan)
        for model in _rank_models([*models]):
            predicted = _run_model(model, boundary_models[model.lag, len(model.own)], past, steps)
            is_valid = is_in_range(predicted, low, high, margin_factor, 0)
            if is_valid.all():
                return model, predicted
            if best is None and is_valid[: min(steps, _BACKTEST_HORIZON)].all():
                best, rows = model, np.where(is_valid, predicted, np.nan)
        return best, rows

    def _backtest_temporal_models(
        self, horizon: int
    ) -> tuple[list[Model], dict[tuple[int, int], Model]]:
        """Return the temporal models, and their boundary variants by (lag, order)."""
        if horizon == 0:
            return [], {}
        past = self._fill_gaps(self.recent[:-horizon])
        expected = self.recent[-horizon:] + self.origin
        models, boundary_models = [], {}
        for order in self._get_orders(self._order):
            for upstream in sorted({0, min(order, self._upstream_count)}):
                for k in range(len(self.time)):
                    model = self._fit_model("time", k, upstream, order)
                    boundary_model = self._fit_model("time", k, 0, order)
                    if model is not None and boundary_model is not None:
                        errors = (_run_model(model, boundary_model, past, horizon) - expected)[
                            np.isfinite(expected + past[-1])
                        ]
                        error = math.sqrt(np.mean(errors * errors)) if errors.size else math.nan
                        models.append(model._replace(error=error))
                        boundary_models[model.lag, order] = boundary_model
        return models, boundary_models

    def _fill_gaps(self, rows: np.ndarray) -> np.ndarray:
        """Interpolate gaps in `rows`; locations without a recent value remain NaN."""
        is_stale = ~np.isfinite(rows[-8:]).any(axis=0)
        return np.where(is_stale, np.nan, interpolate_gaps(rows) + self.origin)


def solve_normal_equations(sums: np.ndarray) -> tuple[float, np.ndarray, float] | None:
    """Solve normal equations whose columns are 1, the target and the terms.

    Returns the intercept, the weights and the unexplained fraction of the target's variance.
    """
    count = sums[0, 0]
    if count < 3 * len(sums) or not np.isfinite(sums).all():
        return None
    means = sums[0, 1:] / count
    covariance = sums[1:, 1:] / count - np.outer(means, means)
    if covariance[0, 0] <= 0:
        return means[0], np.zeros(len(means) - 1), 0.0
    covariance = covariance / covariance.diagonal().max()
    weights = np.linalg.lstsq(covariance[1:, 1:], covariance[1:, 0], rcond=1e-13)[0]
    unexplained = 1 - weights @ covariance[1:, 0] / covariance[0, 0]
    return means[0] - weights @ means[1:], weights, max(unexplained, 1e-12)


def interpolate_gaps(rows: np.ndarray) -> np.ndarray:
    """Return `rows` with the gaps in each column interpolated."""
    rows, is_finite, indices = rows.copy(), np.isfinite(rows), np.arange(len(rows))
    for k in np.flatnonzero(is_finite.any(axis=0) & ~is_finite.all(axis=0)):
        rows[:, k] = np.interp(indices, indices[is_finite[:, k]], rows[is_finite[:, k], k])
    return rows


def extrapolate_traces(model: Model, traces: np.ndarray, lag: float, count: int) -> np.ndarray:
    """Return the traces at `count` further locations; `lag` is in rows of `traces`."""
    order = len(model.upstream)
    known = np.concatenate([traces[:, -order:], np.empty((len(traces), count))], axis=1)
    for k in range(count):
        mixed = model.intercept + known[:, k : k + order] @ model.upstream[::-1]
        known[:, k + order] = _delay_trace(mixed, lag)
    return known[:, order:]


def refit_model(model: Model, traces: np.ndarray, lag: float) -> Model | None:
    """Fit a model of the same order and lag to `traces` alone, for a backtest."""
    order, width = len(model.upstream), traces.shape[1]
    if width <= order:
        return None
    lagged = np.column_stack([_delay_trace(trace, lag) for trace in traces.T])
    terms = [traces[:, order:], *(lagged[:, order - k : width - k] for k in range(1, order + 1))]
    table = np.array([np.ones_like(terms[0]), *terms])[:, math.ceil(lag) :].reshape(order + 2, -1)
    table = table[:, np.isfinite(table).all(axis=0)]
    fit = solve_normal_equations(table @ table.T)
    return fit and model._replace(intercept=fit[0], upstream=fit[1])


def _delay_trace(trace: np.ndarray, lag: float) -> np.ndarray:
    indices = np.arange(len(trace))
    return np.interp(indices - lag, indices, trace)


def is_in_range(
    values: np.ndarray, low: float, high: float, margin_factor: float | np.ndarray, axis: int
) -> np.ndarray:
    """Return a mask that is true along `axis` until `values` leave the range plus a margin.

    The margin is `margin_factor` times ``high - low``.
    """
    margin = margin_factor * (high - low) + 1e-9 * abs(high)
    is_outside = ((values < low - margin) | (values > high + margin)).any(
        axis=1 - axis, keepdims=True
    )
    return ~np.logical_or.accumulate(is_outside, axis=axis)


def _rank_models(models: list[Model | None]) -> list[Model]:
    """Return the models sorted by error, with a penalty for each term."""
    usable = [model for model in models if model is not None and math.isfinite(model.error)]
    return sorted(usable, key=lambda m: m.error / _TERM_PENALTY ** (len(m.upstream) + len(m.own)))


def _run_model(model: Model, boundary_model: Model, past: np.ndarray, steps: int) -> np.ndarray:
    """Forecast `lag` rows at a time. `boundary_model` covers locations without upstream values."""
    lag, order, upstream_count, width = (
        model.lag,
        len(model.own),
        len(model.upstream),
        past.shape[1],
    )
    rows = np.concatenate([past[-lag * order :], np.empty((steps + lag, width))])
    for start in range(lag * order, lag * order + steps, lag):
        lagged = rows[start - lag * order : start].reshape(order, -1)[::-1]
        boundary_values = boundary_model.intercept + (boundary_model.own @ lagged).reshape(
            lag, width
        )
        values = model.intercept + (model.own @ lagged).reshape(lag, width)
        values[:, :upstream_count] = np.nan
        for k, weight in enumerate(model.upstream, 1):
            values[:, upstream_count:] += (
                weight * rows[start - lag : start, upstream_count - k : width - k]
            )
        rows[start : start + lag] = np.where(np.isnan(values), boundary_values, values)
    return rows[lag * order :][:steps]
