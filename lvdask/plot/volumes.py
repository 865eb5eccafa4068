"""Figures of voxel2vec results."""

import functools
import re
from collections.abc import Hashable
from typing import Any

import holoviews as hv
import numpy as np
import pandas as pd
import xarray as xr

from lvdask.core.devices import to_cpu, to_numpy
from lvdask.core.errors import InputError
from lvdask.datamodel.axes import is_longitude
from lvdask.datamodel.grid import decode_values, find_grid
from lvdask.datamodel.missing import compute_finite_range, find_fill_values
from lvdask.parallel.scheduling import compute_with_progress
from lvdask.plot.style import apply_style, check_result, escape_tex, get_label_color, to_dimension

__all__ = [
    "association",
    "feature_layout",
    "features",
    "prediction",
    "projection",
    "similarity",
    "transfer_function",
    "variable_ranking",
    "voxel_vectors",
]

_MAX_PIXELS = 600
_MAX_TICKS = 14
_FRAME: dict[str, Any] = {
    "bokeh": {"frame_width": 320, "frame_height": 320},
    "matplotlib": {"aspect": "square"},
}


def similarity(matrix: xr.DataArray, ranges: pd.DataFrame | None = None) -> Any:
    """Draw a similarity map, with a box around each range and a dot at its representative.

    Parameters
    ----------
    matrix : xarray.DataArray
        From `lvdask.Voxel2Vec.similarity`.
    ranges : pandas.DataFrame, optional
        From `lvdask.Voxel2Vec.representative_values`.

    Examples
    --------
    >>> model = lv.Voxel2Vec().fit(lv.datasets.materials(16))
    >>> figure = lv.plot.similarity(model.similarity(), model.representative_values(3))
    """
    check_result(matrix, xr.DataArray, "model.similarity()")
    matrix = _downsample_array(matrix)
    values = matrix[matrix.dims[0]].to_numpy()
    # The axes show ranks: on a value axis, an outlier's bin would compress all other bins.
    figure = _plot_matrix(
        matrix, [f"{value:.4g}" for value in values], "similarity", (0, 1), ticks=6
    )
    if ranges is None:
        return figure
    low, high = (np.searchsorted(values, ranges[end]) - 0.5 for end in ("low", "high"))
    boxes = apply_style(
        hv.Rectangles((low, low, high, high)),
        bokeh={"fill_alpha": 0, "line_color": "red"},
        matplotlib={"facecolor": "none", "edgecolor": "red"},
    )
    positions = np.searchsorted(values, ranges["value"])
    return figure * boxes * _style_points(hv.Points((positions, positions)), "red", 6)


def transfer_function(function: pd.DataFrame) -> Any:
    """Draw the colours and opacities from `lvdask.Voxel2Vec.transfer_function`.

    Examples
    --------
    >>> model = lv.Voxel2Vec().fit(lv.datasets.materials(16))
    >>> figure = lv.plot.transfer_function(model.transfer_function(3))
    """
    check_result(function, pd.DataFrame, "model.transfer_function(n)", "value", "opacity")
    values = function["value"].to_numpy()
    # The axis shows ranks, as in the similarity map, because bin widths may vary widely.
    function = function.assign(value=np.arange(len(values)))
    ticks = _choose_tick_options([f"{value:.4g}" for value in values], 6)
    areas = [
        apply_style(
            hv.Area(part, "value", "opacity"),
            color="#" + bytes(round(255 * c) for c in np.array(rgb)).hex(),
            bokeh={},
            matplotlib={},
        )
        for rgb, part in function.groupby(["red", "green", "blue"], sort=False)
    ]
    return apply_style(hv.Overlay(areas), ylim=(0, 1), **ticks, **_FRAME)


def features(labels: xr.Dataset | xr.DataArray) -> hv.Layout:
    """Draw the middle slices of a label volume, at its first step; voxels with no label are grey.

    Parameters
    ----------
    labels : xarray.Dataset or xarray.DataArray
        The result of `lvdask.Voxel2Vec.classify`, which adds the layout of its features, or any
        volume of labels, such as `lvdask.KMeans` gives.

    Examples
    --------
    >>> volume = lv.datasets.materials(16)
    >>> len(lv.plot.features(lv.Voxel2Vec().fit(volume).classify(volume)))
    4
    """
    if not isinstance(labels, xr.DataArray):
        check_result(labels, xr.Dataset, "model.classify(volume)", "label")
    views = []
    for title, section in _load_middle_slices(
        labels["label"] if isinstance(labels, xr.Dataset) else labels
    ):
        top = max(int(section.max()), 0)
        colours = [get_label_color(label) for label in range(-1, top + 1)]
        views.append(_plot_slice(section, title=title, cmap=colours, clim=(-1.5, top + 0.5)))
    if isinstance(labels, xr.Dataset) and "layout_x" in labels:
        views.append(feature_layout(labels))
    return _create_layout(views, 2)


def feature_layout(result: xr.Dataset) -> Any:
    """Plot each feature of `lvdask.Voxel2Vec.classify` as a disc; similar features are close.

    Examples
    --------
    >>> volume = lv.datasets.materials(16)
    >>> figure = lv.plot.feature_layout(lv.Voxel2Vec().fit(volume).classify(volume))
    """
    check_result(result, xr.Dataset, "model.classify(volume)", "layout_x")
    x, y, radius = (result[f"layout_{name}"].to_numpy() for name in ("x", "y", "radius"))
    labels, angles = result["feature"].to_numpy(), np.linspace(0, 2 * np.pi, 48)
    discs = [
        {"x": a + r * np.cos(angles), "y": b + r * np.sin(angles), "color": get_label_color(label)}
        for a, b, r, label in zip(x, y, radius, labels, strict=True)
    ]
    limit = 1.05 * (np.maximum(np.abs(x), np.abs(y)) + radius).max() or 1.0
    shapes = apply_style(
        hv.Polygons(discs, vdims="color"), color="color", alpha=0.55, bokeh={}, matplotlib={}
    )
    names = hv.Labels((x, y, labels.astype(str)), ["x", "y"], "feature")
    names = apply_style(names, bokeh={"text_color": "black"}, matplotlib={"color": "black"})
    limits: dict[str, Any] = {
        "xlim": (-limit, limit),
        "ylim": (-limit, limit),
        "xaxis": None,
        "yaxis": None,
    }
    return apply_style(shapes * names, title="features", **limits, **_FRAME)


def voxel_vectors(z: xr.DataArray) -> hv.Layout:
    """Draw the middle slices of `lvdask.Voxel2Vec.transform`, three principal components as colour.

    Examples
    --------
    >>> volume = lv.datasets.materials(16)
    >>> len(lv.plot.voxel_vectors(lv.Voxel2Vec().fit(volume).transform(volume)))
    3
    """
    check_result(z, xr.DataArray, "model.transform(volume)")
    sections = _load_middle_slices(z, feature_dim="latent")
    rows = np.concatenate(
        [section.to_numpy().reshape(-1, z.sizes["latent"]) for _, section in sections]
    )
    rows = rows[np.isfinite(rows).all(axis=1)]
    if len(rows) == 0:
        raise InputError(
            "the middle slices of z hold no vectors: select another part of the volume"
        )
    mean = rows.mean(axis=0)
    axes = np.linalg.eigh(np.cov(rows.T, bias=True))[1][:, ::-1].take(range(3), 1, mode="clip")
    scale = 2 * np.abs((rows - mean) @ axes).max() or 1.0
    views = []
    for title, section in sections:
        colours = np.nan_to_num(0.5 + (section.to_numpy() - mean) @ axes / scale, nan=1).clip(0, 1)
        index = [np.arange(size) for size in section.shape[1::-1]]
        kdims = [f"{escape_tex(dim)} index" for dim in section.dims[1::-1]]
        image = hv.RGB((*index, *colours.transpose(2, 0, 1)), kdims)
        up = section[section.dims[0]]
        is_inverted = bool(up[0] > up[-1]) != (up.attrs.get("positive") == "down")
        views.append(apply_style(image, title=title, invert_yaxis=is_inverted, **_FRAME))
    return _create_layout(views, 3)


def prediction(volume: xr.DataArray, predicted: xr.DataArray) -> hv.Layout:
    """Draw the middle slice of a variable, of `lvdask.Voxel2Vec.predict`, and of their difference.

    Examples
    --------
    >>> volume = lv.datasets.materials(16)
    >>> len(lv.plot.prediction(volume, lv.Voxel2Vec().fit(volume).predict(volume)))
    3
    """
    check_result(predicted, xr.DataArray, "model.predict(volume) for one variable")
    volume = decode_values(volume).assign_attrs(predicted.attrs)  # they name the spatial dimensions
    (title, actual), (_, estimate) = (
        _load_middle_slices(array, 1)[0] for array in (volume, predicted)
    )
    compute_range = functools.partial(compute_finite_range, actual.to_numpy())
    actual = actual.where(~actual.isin(find_fill_values(*compute_range(), compute_range)[0]))
    error = estimate.where(actual.notnull()) - actual
    span, max_error = (float(actual.min()), float(actual.max())), float(np.abs(error).max())
    views = [
        _plot_slice(actual, title=title, cmap="viridis", clim=span, colorbar=True),
        _plot_slice(estimate, title="predicted", cmap="viridis", clim=span, colorbar=True),
        _plot_slice(
            error, title="difference", cmap="RdBu_r", clim=(-max_error, max_error), colorbar=True
        ),
    ]
    return _create_layout(views, 3)


def association(pairs: xr.Dataset, steps: xr.DataArray | None = None) -> hv.Layout:
    """Draw both matrices of `lvdask.association`, with dots at `lvdask.representative_steps`.

    Examples
    --------
    >>> series = xr.concat([lv.datasets.materials(12, noise=n) for n in (0.1, 0.2, 0.5)], "time")
    >>> pairs = lv.association(series)
    >>> len(lv.plot.association(pairs, lv.representative_steps(pairs, 2)))
    2
    """
    check_result(pairs, xr.Dataset, "lv.association", "association", "distance")
    labels = list(pairs[pairs["distance"].dims[0]].to_index().astype(str))
    # Strip a time of day that is common to all dates, and seconds that are all 0.
    for ending in (r" \d\d:\d\d:\d\d$", r"(?<= \d\d:\d\d):00$"):
        ends = {match and match[0] for match in (re.search(ending, text) for text in labels)}
        if len(ends) == 1:
            labels = [re.sub(ending, "", text) for text in labels]
    views = [_plot_matrix(pairs[name], labels, name) for name in ("association", "distance")]
    views[1] = apply_style(views[1], ylabel="", bokeh={}, matplotlib={})
    if steps is not None:
        positions = steps["position"].to_numpy()
        views[1] = views[1] * _style_points(hv.Points((positions, positions)), "red", 8)
    return _create_layout(views, 2)


def variable_ranking(ranking: xr.Dataset) -> hv.Layout:
    """Draw the entropy, gain and mutual information from `lvdask.rank_variables`.

    Examples
    --------
    >>> len(lv.plot.variable_ranking(lv.rank_variables(lv.datasets.abc_flow(12))))
    2
    """
    check_result(ranking, xr.Dataset, "lv.rank_variables", "entropy")
    names = [escape_tex(name) for name in ranking["variable"].to_numpy()]
    bars = [
        apply_style(
            hv.Bars((names, to_numpy(ranking[name].data)), "variable", "bits"),
            color=get_label_color(k),
            bokeh={},
            matplotlib={},
        )
        for k, name in enumerate(("entropy", "gain"))
    ]
    information = _plot_matrix(ranking["mutual_information"], names, "mutual information (bits)")
    return _create_layout(
        [
            apply_style(
                hv.Overlay(bars), title="entropy (blue) and gain (red)", xrotation=90, **_FRAME
            ),
            information,
        ],
        2,
    )


def projection(points: xr.DataArray, labels: Any = None) -> Any:
    """Draw the result of `lvdask.project`.

    Parameters
    ----------
    points : xarray.DataArray
    labels : array of int, optional
        One for each row of the vectors that were projected, in their shape.

    Examples
    --------
    >>> figure = lv.plot.projection(lv.project(np.eye(6), "pca"), labels=[0, 0, 0, 1, 1, 1])
    """
    check_result(points, xr.DataArray, "lv.project")
    point_labels = np.zeros(len(points), int)
    if labels is not None:
        labels = to_cpu(xr.DataArray(labels))
        indices = np.unravel_index(points["row"].to_numpy(), labels.shape)
        point_labels = labels.variable[
            tuple(xr.Variable("sample", index) for index in indices)
        ].to_numpy()
    kdims = [f"{points.name} {k}" for k in (1, 2)]
    colours = [get_label_color(int(label)) for label in point_labels]
    dots = _style_points(hv.Points((*to_numpy(points.data).T, colours), kdims, "color"), "color", 3)
    return apply_style(dots, **_FRAME)


def _downsample_array(array: xr.DataArray, feature_dim: Hashable = None) -> xr.DataArray:
    return array.thin(
        {dim: -(-size // _MAX_PIXELS) for dim, size in array.sizes.items() if dim != feature_dim}
    )


def _load_middle_slices(
    volume: xr.DataArray, max_count: int = 3, feature_dim: Hashable = None
) -> list[tuple[str, Any]]:
    """Return a title and the values, on the host, of slices across z, y and x."""
    grid = find_grid(volume.isel({feature_dim: 0}) if feature_dim else volume, periodic=False)
    volume = volume.isel(dict.fromkeys(grid.pooled, 0)).reset_coords(drop=True)
    dims = [dim for _, dim in sorted(zip(grid.axes, grid.dims, strict=True), reverse=True)]
    volume = to_cpu(volume.transpose(*dims, ...))
    if len(dims) == 2:
        sections = {escape_tex(volume.name or ""): volume}
    else:
        middles = {dim: volume[dim][volume.sizes[dim] // 2].item() for dim in dims[:max_count]}
        sections = {
            f"{escape_tex(dim)} = {value:.4g}": volume.isel({dim: volume.sizes[dim] // 2})
            for dim, value in middles.items()
        }
    non_degenerate = {
        title: section for title, section in sections.items() if min(section.shape[:2]) > 1
    } or sections
    return list(
        zip(
            non_degenerate,
            compute_with_progress(
                "drawing", *(_downsample_array(c, feature_dim) for c in non_degenerate.values())
            ),
            strict=True,
        )
    )


def _plot_slice(section: xr.DataArray, **options: Any) -> hv.QuadMesh:
    rows, columns = (section[dim] for dim in section.dims)
    # A region across the date line needs monotonic longitudes.
    x = np.unwrap(columns, period=360) if is_longitude(columns) else columns.to_numpy()
    data = x, rows.to_numpy(), section.to_numpy()
    mesh = hv.QuadMesh(
        data, [to_dimension(columns), to_dimension(rows)], hv.Dimension("shown", label=" ")
    )
    return apply_style(mesh, invert_yaxis=rows.attrs.get("positive") == "down", **options, **_FRAME)


def _plot_matrix(
    matrix: xr.DataArray,
    labels: list[str],
    title: str,
    limits: tuple[float, float] = (np.nan, np.nan),
    ticks: int = _MAX_TICKS,
) -> hv.Image:
    n, axis = len(matrix), to_dimension(matrix[matrix.dims[0]])
    kdims = [axis.clone(f"{title}_{side}", label=axis.label + side) for side in ("", " ")]
    values = to_numpy(matrix.compute().data)[::-1]
    image = hv.Image(
        values, kdims, hv.Dimension(title, label=" "), bounds=(-0.5, -0.5, n - 0.5, n - 0.5)
    )
    options = _choose_tick_options(labels, ticks)
    options.update(yticks=options["xticks"], clim=limits)
    return apply_style(image, title=title, cmap="viridis", colorbar=True, **options, **_FRAME)


def _choose_tick_options(labels: list[str], max_count: int) -> dict[str, Any]:
    ticks = [
        (k, escape_tex(labels[k])) for k in range(0, len(labels), -(-len(labels) // max_count))
    ]
    is_crowded = sum(len(text) + 1 for _, text in ticks) > 36
    return {"xticks": ticks, "xrotation": 90 if is_crowded else 0}


def _style_points(points: hv.Points, color: str, size: float) -> hv.Points:
    return apply_style(
        points, color=color, bokeh={"size": size}, matplotlib={"s": size**2, "linewidth": 0}
    )


def _create_layout(views: list[Any], columns: int) -> hv.Layout:
    spacing = {"sublabel_format": "", "fig_size": 110, "hspace": 0.7, "vspace": 0.3}
    return apply_style(
        hv.Layout(views).cols(columns), shared_axes=False, bokeh={}, matplotlib=spacing
    )
