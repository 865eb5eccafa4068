"""Models of a wave's amplitude and arrival time by distance, weighted by backtest error.

Each model is linear in a basis function of distance, so a few matrix products fit all of them.
Distance is normalised to 0 at the first completed peak and 1 at the last. The source position is
unknown, so each model has several candidate offsets.

The constants here, in `wave` and in `analysis` were tuned on the LULESH runs of
`benchmarks.bench_insitu`; its membrane and flood runs motivated further model families.
"""

import math
from typing import NamedTuple

import numpy as np

DECAY_FAMILIES = ("power", "exponential", "damped", "stretched")
# Exponents of a point's rank that give its weight in a fit.
_RECENCY_EXPONENTS = np.array([0, 2, 5])[:, None, None]
MIN_PEAKS_FOR_ALL_MODELS = 10  # peaks needed to discriminate between all models
_FOLD_COUNT = 4
# The weight trimmed from each tail of the ensemble, for its mean and for its variance.
_TRIM_FRACTIONS = np.array([[0.3], [0.01]])
# Errors of adjacent peaks are correlated, which caps the effective sample size.
_MAX_EFFECTIVE_SAMPLES = 3
_MIN_DRIFT = 0.01  # lower bound on the relative extrapolation error

# Family, exponent of distance (0 for its logarithm), source offset index, absorption, prior weight.
_DECAY_ROWS = (
    *(("power", 0, k, 0, w) for k, w in enumerate((0.24, 0.06, 0.06, 0.04, 0.03, 0.02))),
    ("exponential", 1, 0, 0, 0.3),
    *(("damped", 0, 0, absorption, 0.008) for absorption in np.geomspace(0.2, 8, 10)),
    *(("stretched", power, 0, 0, 0.01) for power in (0.5, 0.75, 1.4, 2)),
)
# A sound wave has the exponent 1; plane, cylindrical and spherical blasts have 1.5, 2 and 2.5.
_ARRIVAL_ROWS = (
    ("steady", 1, 0, 0, 0.3),
    *(
        ("power", power, k, 0, w * (0.1 if power in (1.5, 2, 2.5) else 0.025))
        for power in (
            0.5,
            0.75,
            0.9,
            1.1,
            1.2,
            1.35,
            1.5,
            1.65,
            1.8,
            2,
            2.15,
            2.3,
            2.5,
            2.75,
            3,
            3.5,
        )
        for k, w in ((0, 0.5), (2, 0.3), (4, 0.2))
    ),
    # A blast that slows to the speed of sound: distance, less a multiple of its logarithm.
    *(
        ("settling", 0, k, -1 / lead, 0.015)
        for k, leads in ((0, (0.04, 0.08, 0.14, 0.22)), (4, (0.15, 0.25, 0.35, 0.45, 0.55)))
        for lead in leads
    ),
)


class ModelTable(NamedTuple):
    """A table of candidate models, with one array for each column."""

    name: np.ndarray
    power: np.ndarray
    source: np.ndarray
    absorption: np.ndarray
    prior: np.ndarray

    def select_families(self, *names: str) -> "ModelTable":
        """Return the models of the families `names`."""
        return ModelTable(*(column[np.isin(self.name, names)] for column in self))


DECAY_MODELS, ARRIVAL_MODELS = (
    ModelTable(*map(np.array, zip(*t, strict=True))) for t in (_DECAY_ROWS, _ARRIVAL_ROWS)
)
_BASIC_DECAY_MODELS = DECAY_MODELS.select_families("power", "exponential")


def select_decay_models(model: str, count: int) -> ModelTable:
    """Return the decay models for `count` peaks; those with an extra parameter need more peaks."""
    if model in DECAY_FAMILIES:
        return DECAY_MODELS.select_families(model)
    return DECAY_MODELS if count >= MIN_PEAKS_FOR_ALL_MODELS else _BASIC_DECAY_MODELS


class Backtests(NamedTuple):
    """The forecast curve, backtest score and prior of each model and weighting of the points."""

    name: np.ndarray
    curve: np.ndarray
    score: np.ndarray  # mean squared error on held-out points
    prior: np.ndarray


def get_fold_sizes(count: int) -> np.ndarray:
    """Return the training size of each backtest fold; the remaining points are held out."""
    first = max(3, count // 2)
    return np.arange(first, count, -(-(count - first) // _FOLD_COUNT))


def backtest_models(
    models: ModelTable, x: np.ndarray, y: np.ndarray, sources: np.ndarray, query_x: np.ndarray
) -> Backtests:
    """Backtest `models` on the points (`x`, `y`), fit them to all, and evaluate at `query_x`."""
    n, sizes = len(x), get_fold_sizes(len(x))
    all_x = np.concatenate([x, query_x])
    logs = np.log(all_x + sources[:, None])[models.source]
    power = models.power[:, None]
    basis = np.where(power > 0, np.exp(power * logs), logs + models.absorption[:, None] * all_x)
    basis -= basis[:, n - 1 : n]
    fit_basis, rank = basis[:, :n], np.arange(1.0, n + 1)
    is_training = rank <= np.append(sizes, n)[:, None]
    weights = rank**_RECENCY_EXPONENTS * is_training
    weights = (weights / weights.sum(axis=2, keepdims=True)).reshape(-1, n).T
    mean, y_mean = fit_basis @ weights, y @ weights
    slope = ((fit_basis * y) @ weights - mean * y_mean) / (
        (fit_basis * fit_basis) @ weights - mean * mean
    )
    shape = (len(basis), len(_RECENCY_EXPONENTS), -1, 1)
    slope, intercept = slope.reshape(shape), (y_mean - slope * mean).reshape(shape)
    fold, point = np.nonzero(~is_training[:-1])
    errors = intercept[:, :, fold, 0] + slope[:, :, fold, 0] * fit_basis[:, None, point] - y[point]
    curve = intercept[:, :, -1] + slope[:, :, -1] * basis[:, None, n:]
    return Backtests(
        models.name.repeat(len(_RECENCY_EXPONENTS)),
        curve.reshape(-1, len(query_x)),
        np.einsum("ijk,ijk->ij", errors, errors).ravel() / len(point),
        models.prior.repeat(len(_RECENCY_EXPONENTS)),
    )


def compute_model_weights(backtests: Backtests, y: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Return each model's weight, and the two components of the backtest error.

    The first, the scatter, is the standard deviation of single points. The second, the drift, is
    relative to the predicted change, so it grows with the extrapolation distance.
    """
    sizes = get_fold_sizes(len(y))
    changes = np.concatenate([y[size:] - y[size - 1] for size in sizes])
    change = changes @ changes / len(changes) + 1e-18
    score = np.fmin(backtests.score, 1e100) + (_MIN_DRIFT / 5) ** 2 * change
    weight = backtests.prior * (score.min() / score) ** (
        min(len(y) - sizes[0], _MAX_EFFECTIVE_SAMPLES) / 2
    )
    weight /= weight.sum()
    error = weight @ score
    # Third differences retain the scatter and suppress a smooth trend; white noise has 20 times its
    # variance in them.
    differences = np.diff(y[max(sizes[0] - 3, 0) :], 3)
    scatter = min(differences @ differences / len(differences) / 20, 0.9 * error)
    return weight, math.sqrt(scatter), math.sqrt((error - scatter) / change + _MIN_DRIFT**2)


def average_curves(
    weight: np.ndarray, curves: np.ndarray, scatter: float, drift: float
) -> np.ndarray:
    """Return the trimmed mean of `curves` (models, distances) and its standard error."""
    order = curves[:, curves.shape[1] * 2 // 3].argsort()
    curves = curves[order]
    cumulative = np.minimum(
        np.maximum(np.append(0, weight[order].cumsum()), _TRIM_FRACTIONS), 1 - _TRIM_FRACTIONS
    )
    inner, outer = (cumulative[:, 1:] - cumulative[:, :-1]) / (1 - 2 * _TRIM_FRACTIONS)
    mean = inner @ curves
    deviations = curves - mean
    variance = outer @ (deviations * deviations) + scatter**2 + (drift * (mean - mean[0])) ** 2
    return np.array([mean, np.sqrt(variance)])
