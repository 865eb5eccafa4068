"""Serialising the state of a probe as scalars and arrays.

The maps below give the stored key of each attribute. An attribute may be renamed; its key is part
of the saved format.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr

PROBE_KEYS = {
    "iteration": "iteration",
    "skipped": "skipped",
    "converged": "converged",
    "_sample_count": "samples",
    "_time": "time",
    "_has_variable_dim": "named",
    "_attrs": "attrs",
}
RECORD_KEYS = {
    "sample_count": "samples",
    "stride": "stride",
    "clock": "clock",
    "total": "total",
    "count": "count",
    "low": "low",
    "high": "high",
}
PEAKS_KEYS = {
    "sample_count": "samples",
    "start_time": "start",
    "current_time": "now",
    "baseline": "rest",
    "noise": "noise",
    "background_offset": "slope",
    "initial_rows": "opening",
    "max_magnitude": "top",
    "max_time": "top_time",
    "amplitude": "height",
    "rise_moments": "rise",
}
REGRESSION_KEYS = {
    "sample_count": "samples",
    "origin": "origin",
    "recent": "recent",
    "space": "space",
    "time": "time",
}
CONVERGENCE_KEYS = {
    "converged": "converged",
    "peak_count": "points",
    "sample_count": "samples",
    "previous_forecast": "promise",
    "radii": "radii",
}


def _iterate_fields(probe: Any) -> Iterator[tuple[str, Any, str]]:
    """Yield each value's stored key, its owner and its attribute name."""
    for attribute, key in PROBE_KEYS.items():
        yield key, probe, attribute
    for k, (name, analysis) in enumerate(probe._analyses.items()):
        yield f"gaps_{k}", analysis, "has_gaps"
        parts = [
            ("record", analysis.record, RECORD_KEYS),
            ("peaks", analysis.peaks, PEAKS_KEYS),
            ("regression", analysis.regression, REGRESSION_KEYS),
        ]
        if name in probe._monitors:
            parts.append(("verdict", probe._monitors[name], CONVERGENCE_KEYS))
        for prefix, owner, keys in parts:
            for attribute, key in keys.items():
                yield f"{prefix}_{k}_{key}", owner, attribute


def serialize_state(probe: Any) -> tuple[dict[str, Any], xr.Dataset]:
    """Return the scalars and the arrays of `probe`."""
    scalars, arrays = {}, {}
    for key, owner, field in _iterate_fields(probe):
        if isinstance(value := getattr(owner, field), np.ndarray):
            arrays[key] = [f"{key}_{axis}" for axis in range(value.ndim)], value
        else:
            scalars[key] = value
    return scalars, xr.Dataset(arrays)


def restore_state(probe: Any, scalars: dict[str, Any], arrays: xr.Dataset) -> None:
    """Load the result of `serialize_state` into a new probe with the same settings."""
    for key, owner, field in list(_iterate_fields(probe)):
        setattr(owner, field, arrays[key].values if key in arrays else scalars[key])
