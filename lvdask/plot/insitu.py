"""The figure of a probe: its data, its forecasts and its events."""

from typing import Any

import holoviews as hv
import numpy as np
import xarray as xr

from lvdask.core.errors import InputError
from lvdask.insitu import Probe, replay
from lvdask.plot.style import apply_style, escape_tex, get_label_color, to_dimension

_MAX_TRACES = 5
_MARKERS = {"maximum": ("triangle", "^"), "minimum": ("inverted_triangle", "v")}
_MARKERS["inflection"] = ("circle", "o")
_DASHED: dict[str, Any] = {"bokeh": {"line_dash": "dashed"}, "matplotlib": {"linestyle": "--"}}
_FRAME = {"frame_width": 420, "frame_height": 300}


def forecast(
    probe: Probe | xr.DataArray,
    thresholds: Any = None,
    *,
    end_time: float | None = None,
    model: str = "auto",
    variable: str | None = None,
    steps: int | None = None,
) -> hv.Layout:
    """Plot the observations and forecasts of a probe.

    The first panel has curves over time, their forecast (dashed), maxima and minima (triangles),
    inflection points (dots) and, with few locations, changes of stage (dotted). For a wave, a
    second has the peaks by location, their forecast with its interval, and the break points.

    Parameters
    ----------
    probe : lvdask.insitu.Probe, or a DataArray to replay
    thresholds, end_time, model : optional
        As for `Probe.break_point`.
    variable : str, optional
        By default the first.
    steps : int, optional
        The number of samples to forecast; by default a tenth of those observed, up to 64.

    Returns
    -------
    holoviews.Layout

    Examples
    --------
    >>> t, x = np.linspace(0, 0.4, 200)[:, None], np.arange(60)
    >>> u = xr.DataArray(np.exp(-x / 8 - (x - 50 * t) ** 2 / 4), {"time": t[:, 0], "x": x})
    >>> len(lv.plot.forecast(lv.insitu.replay(u), [0.01, 0.05], end_time=1.0))
    2
    """
    probe = probe if isinstance(probe, Probe) else replay(probe)
    name = probe.variables[0] if variable is None else variable
    if name not in probe.variables:
        raise InputError(f"variable must be one of {probe.variables}, not {variable!r}")
    record = probe.to_xarray()
    if steps is None:
        steps = int(np.clip(record.sizes["iteration"] * record.attrs["stride"] // 10, 1, 64))
    peaks = _select_variable(probe.peaks(end_time=end_time, model=model), name)
    is_wave = len(probe.locations) > _MAX_TRACES
    panels = [_plot_traces(probe, record[name], probe.forecast(steps)[name], is_wave)]
    if is_wave and (peaks["observed"] > 0).any():
        radii = None
        if thresholds is not None or probe.thresholds is not None:
            radii = _select_variable(
                probe.break_point(thresholds, end_time=end_time, model=model), name
            )
        panels.append(_plot_peaks(peaks, radii, to_dimension(record["location"])))
    return apply_style(
        hv.Layout(panels),
        shared_axes=False,
        bokeh={},
        matplotlib={"sublabel_format": "", "fig_size": 140, "hspace": 0.25},
    )


def _select_variable(result: xr.Dataset, name: str) -> xr.Dataset:
    return result.sel(variable=name) if "variable" in result.dims else result


def _plot_traces(
    probe: Probe, observed: xr.DataArray, predicted: xr.DataArray, is_wave: bool
) -> hv.Overlay:
    axes = [to_dimension(observed["time"]), to_dimension(observed)]
    amplitudes = np.nan_to_num(np.fmax.reduce(np.abs(observed.values), initial=0))
    first, last = int(amplitudes.argmax()), np.flatnonzero(probe.locations == probe.front)
    indices = np.arange(len(amplitudes))
    if is_wave:
        stop = last[0] if len(last) and last[0] >= first + _MAX_TRACES else len(amplitudes) - 1
        indices = np.unique(
            np.linspace(min(first, stop - _MAX_TRACES), stop, _MAX_TRACES).round().astype(int)
        )
    layers = []
    for k, index in enumerate(indices):
        label = escape_tex(f"at {probe.locations[index]:.6g}") if len(amplitudes) > 1 else ""
        line = hv.Curve((observed["time"].values, observed.values[:, index]), *axes, label=label)
        forecast_curve = hv.Curve((predicted["time"].values, predicted.values[:, index]), *axes)
        layers += [
            apply_style(line, color=get_label_color(k), bokeh={}, matplotlib={"linewidth": 1.5}),
            apply_style(forecast_curve, color=get_label_color(k), **_DASHED),
        ]
    events = probe.events()
    events = events[
        (events["variable"] == observed.name) & events["location"].isin(probe.locations[indices])
    ]
    for kind, (bokeh_marker, matplotlib_marker) in _MARKERS.items():
        rows = events[events["kind"] == kind]
        is_inflection = kind == "inflection"
        layers.append(
            apply_style(
                hv.Scatter((rows["time"].to_numpy(), rows["value"].to_numpy()), *axes),
                color="black",
                bokeh={"marker": bokeh_marker, "size": 3 if is_inflection else 7},
                matplotlib={"marker": matplotlib_marker, "s": 5 if is_inflection else 25},
            )
        )
    delays = (
        () if is_wave else _select_variable(probe.delay_time(), str(observed.name))["delay"].values
    )
    layers += [
        apply_style(
            hv.VLine(delay),
            color=get_label_color(k),
            bokeh={"line_dash": "dotted"},
            matplotlib={"linestyle": ":"},
        )
        for k, delay in enumerate(delays)
        if np.isfinite(delay)
    ]
    return apply_style(
        hv.Overlay(layers), padding=(0, 0.05), bokeh=_FRAME, matplotlib={"aspect": 1.4, "xticks": 4}
    )


def _plot_peaks(peaks: xr.Dataset, radii: xr.Dataset | None, location: hv.Dimension) -> hv.Overlay:
    min_ratio = 1e-3 if radii is None else float(radii["threshold"].min()) / 4
    axes, x = [location, hv.Dimension("share", label="peak / largest")], peaks["location"].values
    ratios = peaks.clip(min_ratio / 10)
    blue, red = get_label_color(4), get_label_color(1)
    band = hv.Area((x, ratios["low"].values, ratios["high"].values), location, [axes[1], "high"])
    layers = [
        apply_style(
            band,
            alpha=0.2,
            bokeh={"color": blue, "line_alpha": 0},
            matplotlib={"facecolor": blue, "linewidth": 0},
        ),
        apply_style(
            hv.Curve((x, ratios["peak"].values), *axes, label="forecast"), color=blue, **_DASHED
        ),
        apply_style(
            hv.Scatter((x, ratios["observed"].values), *axes, label="so far"),
            color="black",
            bokeh={"size": 4},
            matplotlib={"s": 10},
        ),
    ]
    if radii is not None:
        level, radius, low, high = (radii[k].values for k in ("threshold", "radius", "low", "high"))
        gap = np.full(len(level), np.nan)
        bars = np.column_stack([low, high, gap]).ravel(), level.repeat(3)
        layers += [
            apply_style(hv.Curve(bars, *axes), color=red, bokeh={}, matplotlib={"linewidth": 1}),
            apply_style(
                hv.Scatter((radius, level), *axes, label="break point"),
                color=red,
                bokeh={"marker": "diamond", "size": 9},
                matplotlib={"marker": "D", "s": 22},
            ),
        ]
    shape = {"aspect": 1.4 / np.log(10)}  # HoloViews measures a log axis in natural logarithms
    return apply_style(
        hv.Overlay(layers), logy=True, ylim=(min_ratio, 1.5), bokeh=_FRAME, matplotlib=shape
    )
