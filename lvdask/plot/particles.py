"""Figures of particles."""

import itertools
from typing import Any

import holoviews as hv
import numpy as np
import xarray as xr

from lvdask.core.devices import to_cpu
from lvdask.core.errors import check_count
from lvdask.core.sampling import sample_rows
from lvdask.datamodel.particles import DIM, get_axis_names, get_particle_values, normalise_particles
from lvdask.parallel.scheduling import compute_with_progress
from lvdask.plot.style import apply_style, get_label_color, to_dimension

_MAX_LEGEND_ENTRIES = 14


def clusters(ds: xr.Dataset, labels: Any, max_points: int = 100_000, seed: int = 0) -> hv.Layout:
    """Draw a sample of the particles, coloured by label, as seen along each axis.

    Parameters
    ----------
    ds : xarray.Dataset
    labels : array of int
        One per particle; -1 is grey.
    max_points : int
    seed : int

    Returns
    -------
    holoviews.Layout

    Examples
    --------
    >>> ds = lv.datasets.halos(2000)
    >>> len(lv.plot.clusters(ds, ds["in_halo"]))
    3
    """
    source, ds = ds, normalise_particles(ds)
    axes, particle_count = get_axis_names(ds), ds.sizes[DIM]
    noun = "group" if getattr(labels, "name", None) == "group" else "cluster"
    labels = get_particle_values(ds, source, labels, "labels", "biuf")
    table = xr.Dataset({"label": labels, **{axis: ds[axis].variable for axis in axes}})
    rows = sample_rows(particle_count, check_count("max_points", max_points), seed)
    (table,) = compute_with_progress("drawing", to_cpu(table.isel({DIM: rows})))
    sample_labels = np.nan_to_num(table["label"].values, nan=-1).astype(np.int64)

    groups = {k: sample_labels == k for k in np.unique(sample_labels)[: _MAX_LEGEND_ENTRIES + 1]}
    overflow_mask = sample_labels > max(groups)
    size = float(np.clip(150 / np.sqrt(len(rows)), 0.5, 5))
    pairs, views = list(itertools.combinations(axes, 2)), []
    for pair in pairs:
        points = np.column_stack([table[axis].values for axis in pair])
        kdims = [to_dimension(ds[axis]) for axis in pair]
        low = np.nanmin(points, axis=0)
        extent = np.nanmax(points, axis=0) - np.nanmin(points, axis=0)
        pixels = np.nan_to_num((points - low) / np.where(extent > 0, extent, 1) * 127).astype(int)
        layers = []
        for k, mask in groups.items():
            layer = hv.Points(points[mask], kdims, label=_format_legend_label(noun, k, mask.mean()))
            # Clusters that cover fewer pixels are drawn on top.
            pixel_count = len(np.unique(pixels[mask] @ [128, 1]))
            layers.append(
                _style_points(layer, get_label_color(k), size, zorder=1 + 1 / pixel_count)
            )
        if overflow_mask.any():
            colors = np.array([get_label_color(k) for k in sample_labels[overflow_mask]])
            layers.append(
                _style_points(
                    hv.Points((*points[overflow_mask].T, colors), kdims, "color"), "color", size, 2
                )
            )
        # Equal axis scales, with the aspect ratio limited to 4:1.
        aspect = float(np.clip(extent[0] / extent[1], 1 / 4, 4)) if extent.all() else 1.0
        views.append(
            apply_style(
                hv.Overlay(layers),
                show_legend=pair == pairs[-1],
                legend_position="right",
                padding=0.01,
                aspect=aspect,
                bokeh={"frame_height": round(320 / max(aspect, 1))},
                matplotlib={"legend_opts": {"markerscale": 6 / size}},
            )
        )
    layout = {"sublabel_format": "", "fig_size": 130, "hspace": 0.25}
    return apply_style(hv.Layout(views), bokeh={}, matplotlib=layout)


def _format_legend_label(noun: str, label: int, fraction: float) -> str:
    percent = np.format_float_positional(100 * fraction, 2, fractional=False, trim="-")
    return f"{'unlabelled' if label < 0 else f'{noun} {label}'} ({percent}%)"


def _style_points(points: hv.Points, color: str, size: float, zorder: float) -> hv.Points:
    return apply_style(
        points,
        color=color,
        bokeh={"size": 2 * size, "line_color": None},
        matplotlib={
            "s": 2 * size**2,
            "linewidth": 0,
            "hooks": [lambda plot, _: plot.handles["artist"].set_zorder(zorder)],
        },
    )
