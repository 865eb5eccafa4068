"""Result columns shared by the probe and the functions on stored output."""

from typing import Any

import numpy as np

from lvdask.insitu.change_points import ChangePoint
from lvdask.insitu.forecast.analysis import VariableAnalysis
from lvdask.insitu.forecast.wave import INTERVAL_Z_SCORE

BREAK_POINT_COLUMNS: dict[str, Any] = {
    "radius": float,
    "low": float,
    "high": float,
    "observed": float,
    "beyond": bool,
    "model": "U14",
}
DELAY_COLUMNS = ("delay", "low", "high", "duration")
EVENT_COLUMNS = ("kind", "time", "value", "earliest", "latest")


def compute_break_point_columns(
    analysis: VariableAnalysis,
    thresholds: np.ndarray,
    end_time: float | None,
    locations: np.ndarray,
    sign: int,
    model: str,
) -> tuple[Any, ...]:
    """Return the `BREAK_POINT_COLUMNS`. `locations` are in propagation order."""
    distances = sign * locations.astype(float)
    with np.errstate(all="ignore"):
        extent = analysis.estimate_extent(thresholds, end_time, distances, model)
        observed_time = (
            analysis.peaks.current_time
            if end_time is None
            else min(end_time, analysis.peaks.current_time)
        )
        observed_extent = analysis.estimate_extent(thresholds, observed_time, distances, model)
    index = np.vstack([extent.furthest_index, observed_extent.furthest_index[1]])
    near, radius, far, observed = np.where(index < 0, np.nan, locations[index])
    low, high = (near, far)[::sign]
    models = np.full(len(thresholds), extent.model, BREAK_POINT_COLUMNS["model"])
    return radius, low, high, observed, extent.furthest_index[1] == len(distances) - 1, models


def compute_delay_columns(change_point: ChangePoint | None) -> tuple[float, ...]:
    """Return the `DELAY_COLUMNS`."""
    if change_point is None:
        return (np.nan,) * len(DELAY_COLUMNS)
    half_width = INTERVAL_Z_SCORE * change_point.error
    return (
        change_point.time,
        change_point.time - half_width,
        change_point.time + half_width,
        change_point.duration,
    )
