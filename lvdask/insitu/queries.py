"""The query methods of a probe. They neither alter its estimates nor block on other ranks."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lvdask.core.errors import InputError, check_count
from lvdask.insitu import arguments, tables
from lvdask.insitu.forecast.analysis import VariableAnalysis
from lvdask.insitu.record import BlockRecord
from lvdask.insitu.regression import (
    MODEL_KEYS,
    Model,
    extrapolate_traces,
    interpolate_gaps,
    is_in_range,
)
from lvdask.storage.format import get_stored_fields

_MAX_SPATIAL_STEPS = 10_000


class ProbeQueries:
    """Query mixin of `Probe`. With a dict of providers, results have a ``variable`` dimension."""

    locations: np.ndarray
    _sign: int
    _has_variable_dim: bool
    _thresholds: np.ndarray
    _end_time: float | None
    _attrs: dict[str, dict[str, Any]]

    def _get_analyses(self) -> dict[str, VariableAnalysis]:
        raise NotImplementedError

    def break_point(
        self,
        thresholds: Any = None,
        *,
        end_time: float | None = None,
        model: str = "auto",
        locations: Any = None,
    ) -> xr.Dataset:
        """Return the furthest location whose peak will reach each threshold.

        Parameters
        ----------
        thresholds : number or sequence of numbers, optional
            Fractions of the global maximum magnitude. By default the probe's own.
        end_time : float, optional
            When the full run would end; by default the probe's own. With neither, time
            is unbounded.
        model : {"auto", "power", "exponential", "damped", "stretched", "autoregressive"}
            The decay model. "auto" averages all models, weighted by backtest error.
        locations : sequence of numbers, optional
            The candidate locations, which may extend beyond the probe's.

        Returns
        -------
        xarray.Dataset
            Along ``threshold``: ``radius``; ``low`` and ``high``, a 95% interval; ``observed``, the
            radius so far; ``beyond``, true where the radius is the last location;
            and the ``model`` of highest weight. Undetermined values are NaN.
        """
        if thresholds is None and len(self._thresholds) == 0:
            raise InputError("pass thresholds, as in break_point([0.01, 0.05])")
        levels = self._thresholds if thresholds is None else arguments.check_thresholds(thresholds)
        query = self._resolve_end_time(end_time), self._resolve_locations(locations), self._sign
        model, results = arguments.check_model(model), {}
        for name, analysis in self._get_analyses().items():
            columns = tables.compute_break_point_columns(analysis, levels, *query, model)
            variables = {
                k: ("threshold", c)
                for k, c in zip(tables.BREAK_POINT_COLUMNS, columns, strict=True)
            }
            results[name] = xr.Dataset(variables, {"threshold": levels})
        return self._concat_variables(results)

    def peaks(
        self, *, end_time: float | None = None, model: str = "auto", locations: Any = None
    ) -> xr.Dataset:
        """Return the observed and forecast peak at each location, relative to the maximum.

        The arguments are those of `break_point`.

        Returns
        -------
        xarray.Dataset
            Along ``location``: ``observed``, ``peak``, ``low`` and ``high``.
        """
        query_locations, end, results = (
            self._resolve_locations(locations),
            self._resolve_end_time(end_time),
            {},
        )
        for name, analysis in self._get_analyses().items():
            with np.errstate(all="ignore"):
                distances = self._sign * query_locations.astype(float)
                low, peak, high = analysis.estimate_extent(
                    np.ones(1), end, distances, arguments.check_model(model)
                ).peaks
                relative_maxima = analysis.peaks.max_magnitude / np.fmax.reduce(
                    analysis.peaks.max_magnitude
                )
            observed = xr.DataArray(relative_maxima, {"location": self.locations}).reindex(
                location=query_locations
            )
            forecast = {"peak": peak, "low": low, "high": high}
            results[name] = xr.Dataset(
                {"observed": observed} | {key: ("location", row) for key, row in forecast.items()}
            )
        return self._concat_variables(results)

    def forecast(self, steps: int | None = None, *, locations: Any = None) -> xr.Dataset:
        """Run the auto-regressive model forward in time, or in space.

        Parameters
        ----------
        steps : int, optional
            The number of samples to forecast, at the probe's locations.
        locations : sequence of numbers, optional
            Alternatively, locations beyond the probe's last, to which to extrapolate the record.

        Returns
        -------
        xarray.Dataset
            Each variable by ``iteration`` and ``location``; NaN with too few samples, and from
            where the model diverges from the range of the data. Its attributes are the model:
            ``lag``, ``intercept``, the weights ``upstream`` and ``own``, and ``error``. In time
            that is the root mean square error of such a forecast over the latest samples, and in
            space the unexplained fraction of the variance of one step.
        """
        if (steps is None) == (locations is None):
            raise InputError("pass steps to forecast in time, or locations to forecast in space")
        analyses = self._get_analyses()
        record = next(iter(analyses.values())).record
        time, iteration = record.get_block_times()
        query_locations = (
            self.locations if locations is None else self._resolve_locations(locations)
        )
        if steps is not None:
            step_offsets = np.arange(1, check_count("steps", steps) + 1)
            iteration, time = (
                _extrapolate_clock(v, record, step_offsets) for v in (iteration, time)
            )
        result = self._create_dataset(time, iteration, query_locations)
        for name, analysis in analyses.items():
            with np.errstate(all="ignore"):
                if steps:
                    model, values = analysis.regression.forecast_in_time(
                        steps, *analysis.record.get_value_range()
                    )
                else:
                    model, values = _forecast_in_space(analysis, self._sign * query_locations)
            attrs = self._attrs.get(name, {}) | (
                get_stored_fields(model, MODEL_KEYS) if model else {}
            )
            values = np.where(np.isfinite(values), values, np.nan)
            result[name] = ("iteration", "location"), values, attrs
        return result

    def events(self) -> pd.DataFrame:
        """Return the maxima, minima and inflection points that are significant against noise.

        Returns
        -------
        pandas.DataFrame
            ``variable``, ``location``, ``kind``, ``time``, ``value``, and the ``earliest`` and
            ``latest`` time at which the event can lie; in order of time at each location.
        """
        with np.errstate(all="ignore"):
            rows = [
                (name, self.locations[k], *event)
                for name, analysis in self._get_analyses().items()
                for k, *event in sorted(analysis.find_events(), key=lambda e: (e[0], e[2]))
            ]
        types = {"variable": str, "location": self.locations.dtype, "kind": str}
        types |= dict.fromkeys(tables.EVENT_COLUMNS[1:], float)
        return pd.DataFrame(rows, columns=list(types)).astype(types)

    def delay_time(self) -> xr.Dataset:
        """Return the time of the change point at each location, or NaN if there is none.

        Returns
        -------
        xarray.Dataset
            Along ``location``: ``delay``, a 95% interval ``low`` to ``high``, and the ``duration``
            of the change.
        """
        results = {}
        for name, analysis in self._get_analyses().items():
            with np.errstate(all="ignore"):
                columns = np.array(
                    [
                        tables.compute_delay_columns(change_point)
                        for change_point in analysis.find_change_points()
                    ]
                ).T
            variables = {
                k: ("location", c) for k, c in zip(tables.DELAY_COLUMNS, columns, strict=True)
            }
            results[name] = xr.Dataset(variables, {"location": self.locations})
        return self._concat_variables(results)

    def to_xarray(self) -> xr.Dataset:
        """Return the record: each variable by ``iteration`` and ``location``.

        Beyond `history` samples, each row is the mean of ``stride`` samples (an attribute).
        ``<name>_peak`` and ``<name>_peak_time``, the largest magnitude and its time, stay exact.
        """
        analyses = self._get_analyses()
        record = next(iter(analyses.values())).record
        result = self._create_dataset(*record.get_block_times(), self.locations).assign_attrs(
            stride=record.stride
        )
        for name, analysis in analyses.items():
            attrs = self._attrs.get(name, {})
            result[name] = ("iteration", "location"), analysis.record.get_means(), attrs
            result[f"{name}_peak"] = "location", analysis.peaks.max_magnitude.copy()
            result[f"{name}_peak_time"] = "location", analysis.peaks.max_time.copy()
        return result

    def _create_dataset(
        self, time: np.ndarray, iteration: np.ndarray, locations: np.ndarray
    ) -> xr.Dataset:
        is_integral = (iteration % 1 == 0).all()
        coords: dict[Hashable, Any] = {
            "iteration": iteration.astype(int) if is_integral else iteration,
            "time": ("iteration", time, self._attrs.get("time", {})),
            "location": ("location", locations, self._attrs.get("location", {})),
        }
        return xr.Dataset(coords=coords)

    def _resolve_end_time(self, end_time: float | None) -> float | None:
        return self._end_time if end_time is None else arguments.check_time("end_time", end_time)

    def _resolve_locations(self, locations: Any) -> np.ndarray:
        if locations is None:
            return self.locations
        return arguments.sort_locations(locations, self._sign)

    def _concat_variables(self, results: dict[str, xr.Dataset]) -> xr.Dataset:
        if not self._has_variable_dim:
            return next(iter(results.values()))
        return xr.concat(list(results.values()), "variable").assign_coords(variable=list(results))


def _extrapolate_clock(
    means: np.ndarray, record: BlockRecord, step_offsets: np.ndarray
) -> np.ndarray:
    """Extrapolate the block means of time or iteration to future samples, at the latest rate."""
    if len(means) < 2:
        return step_offsets + (means[-1] if len(means) else -1.0)
    last = (record.sample_count - 1) % record.stride + 1
    blocks = min(len(means) - 1, 4)
    rate = (means[-1] - means[-1 - blocks]) / ((blocks - 0.5) * record.stride + last / 2)
    return means[-1] + rate * (step_offsets + (last - 1) / 2)


def _forecast_in_space(
    analysis: VariableAnalysis, distances: np.ndarray
) -> tuple[Model | None, np.ndarray]:
    """Return the spatial model, and its prediction of shape (blocks, distances)."""
    x, model, record = analysis.x, analysis.regression.fit_spatial_model(), analysis.record
    if len(x) < 2 or distances[0] <= x[-1]:
        raise InputError(
            "locations must lie beyond the probe's last location, and the probe needs at "
            f"least two; it has {len(x)}"
        )
    steps_beyond = (distances - x[-1]) / (x[-1] - x[-2])
    count = int(np.ceil(steps_beyond[-1] - 1e-9))
    if count > _MAX_SPATIAL_STEPS:
        raise InputError(
            f"locations extend {count:,} spacings beyond the probe's last; the limit is "
            f"{_MAX_SPATIAL_STEPS:,}"
        )
    if model is None:
        return None, np.full((len(record), len(distances)), np.nan)
    traces = interpolate_gaps(record.get_means())
    traces = np.hstack(
        [traces[:, -1:], extrapolate_traces(model, traces, model.lag / record.stride, count)]
    )
    traces = np.where(is_in_range(traces, *record.get_value_range(), 1, 1), traces, np.nan)
    return model, np.array([np.interp(steps_beyond, np.arange(count + 1), row) for row in traces])
