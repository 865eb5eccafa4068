"""Figures of features over time."""

import itertools

import holoviews as hv
import numpy as np
import xarray as xr

from lvdask.datamodel.box import Box
from lvdask.plot.style import apply_style, check_result, escape_tex, get_label_color, to_dimension

_MAX_LABELS = 20


def tracks(path: xr.Dataset) -> hv.Layout:
    """Draw the result of `lvdask.track` as seen along each axis, and its similarity by step.

    A numbered dot marks the start of a track, and a cross the last position of a lost feature.

    Parameters
    ----------
    path : xarray.Dataset

    Returns
    -------
    holoviews.Layout

    Examples
    --------
    >>> ds = lv.datasets.halos(20_000)
    >>> model = lv.PatchAutoencoder(radius=3.0, max_steps=100).fit(ds)
    >>> halos = lv.measure(ds, lv.separate(ds, eps=0.7))[:3]
    >>> len(lv.plot.tracks(lv.track([ds, ds], model, halos, width=8)))
    4
    """
    check_result(path, xr.Dataset, "lv.track", "center", "similarity")
    axes = [str(axis) for axis in path["axis"].values]
    centres = path["center"].transpose(..., "step", "axis").values
    centres = centres.reshape(-1, *centres.shape[-2:])
    names = np.atleast_1d(path["trajectory"])
    start = path.indexes["step"].get_indexer([path.attrs["start"]])[0]
    # A group has the colour that it has in `clusters`.
    colors = [
        get_label_color(k) for k in (names if names.dtype.kind in "iu" else range(len(names)))
    ]
    is_tracked = np.pad(np.isfinite(centres[..., 0]), ((0, 0), (1, 1)), mode="edge")
    ends = centres[is_tracked[:, 1:-1] & ~(is_tracked[:, :-2] & is_tracked[:, 2:])]
    # A line breaks where its feature crosses a periodic boundary.
    jumps = Box.from_attrs(path.attrs, len(axes)).find_periodic_jumps(centres)
    lines = [
        np.insert(c, np.flatnonzero(j) + 1, np.nan, 0) for c, j in zip(centres, jumps, strict=True)
    ]
    texts = [f"  {escape_tex(name)}" for name in names[:_MAX_LABELS]]

    views = []
    for pair in map(list, itertools.combinations(range(len(axes)), 2)):
        kdims = [to_dimension(path[axes[k]]) for k in pair]
        start_points = hv.Points((*centres[:, start, pair].T, colors), kdims, "color")
        layers = [
            _plot_lines([line[:, pair] for line in lines], kdims, colors),
            apply_style(start_points, color="color", bokeh={"size": 6}, matplotlib={"s": 20}),
            apply_style(
                hv.Points(ends[:, pair], kdims),
                color="black",
                bokeh={"size": 9, "marker": "x"},
                matplotlib={"marker": "X", "s": 40},
            ),
            apply_style(
                hv.Labels((*centres[:_MAX_LABELS, start, pair].T, texts), kdims, "name"),
                bokeh={"text_align": "left", "text_color": "black", "text_font_size": "9pt"},
                matplotlib={"horizontalalignment": "left", "color": "black", "size": 9},
            ),
        ]
        views.append(
            apply_style(
                hv.Overlay(layers), show_legend=False, padding=0.08, bokeh={}, matplotlib={}
            )
        )
    scores = path["similarity"].transpose(..., "step").values.reshape(len(centres), -1)
    curves = [np.column_stack([path["step"], row]) for row in scores]
    views.append(
        _plot_lines(
            curves, [hv.Dimension("step"), hv.Dimension("similarity", range=(0, 1.05))], colors
        )
    )
    layout = hv.Layout(views).cols(2)
    return apply_style(layout, bokeh={}, matplotlib={"sublabel_format": "", "hspace": 0.3})


def feature_counts(counts: xr.DataArray) -> hv.Curve:
    """Draw the result of `lvdask.count_features`.

    Parameters
    ----------
    counts : xarray.DataArray

    Returns
    -------
    holoviews.Curve

    Examples
    --------
    >>> len(lv.plot.feature_counts(xr.DataArray([3, 5, 4], dims="step", name="count")))
    3
    """
    check_result(counts, xr.DataArray, "lv.count_features")
    coordinate = counts["time" if "time" in counts.coords else "step"]
    curve = hv.Curve(
        (coordinate.values, counts.values), to_dimension(coordinate), to_dimension(counts)
    )
    limits = (0, 1.08 * max(float(counts.max()), 1))
    return apply_style(
        curve, color=get_label_color(4), ylim=limits, aspect=2, bokeh={}, matplotlib={}
    )


def _plot_lines(
    lines: list[np.ndarray], kdims: list[hv.Dimension], colors: list[str]
) -> hv.Contours:
    names = [kdim.name for kdim in kdims]
    data = [
        {**dict(zip(names, line.T, strict=True)), "color": color}
        for line, color in zip(lines, colors, strict=True)
    ]
    return apply_style(
        hv.Contours(data, kdims, "color"), color="color", show_legend=False, bokeh={}, matplotlib={}
    )
