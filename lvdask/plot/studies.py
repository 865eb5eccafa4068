"""The figure of a parameter study."""

from typing import TYPE_CHECKING, Any

import holoviews as hv
import numpy as np

from lvdask.core.errors import InputError
from lvdask.plot.style import apply_style, get_label_color

if TYPE_CHECKING:
    from lvdask.latent.study.api import ParameterStudy

_SIZE = {"frame_width": 190, "frame_height": 170}
_MAX_BARS = 250
_RECOMMENDED_COLOR = "#d55e00"
_BAND_COLOR = "#f6e3c5"
MATRIX_COLORS = {"empty": "#f0f0f0", "other": "#cfe3f2", "agreed": "#8fd3b6"}


def study(result: "ParameterStudy") -> hv.Layout:
    """Plot a parameter study: diagnostics above, and each clustering on each embedding below.

    Bands mark the agreed ranges, and dashed lines the recommended settings.

    Parameters
    ----------
    result : ParameterStudy

    Returns
    -------
    holoviews.Layout

    Examples
    --------
    >>> z = np.random.default_rng(0).normal(size=(200, 2)) + np.repeat([[0], [9]], 100, axis=0)
    >>> len(lv.plot.study(lv.study_parameters(z, embeddings=[])))
    12
    """
    from lvdask.latent.study.api import ParameterStudy
    from lvdask.latent.study.consensus import format_range

    if not isinstance(result, ParameterStudy):
        raise InputError(
            f"result must be the output of lv.study_parameters, not a {type(result).__name__}"
        )
    views = [
        _plot_reachability(result),
        _plot_kmeans_score(result, "silhouette"),
        _plot_kmeans_score(result, "inertia"),
    ]
    views.append(_plot_agreement_matrix(result))
    views += [
        _plot_sweep(result, m, name)
        for m in ("optics", "dbscan")
        for name in ("n_clusters", "noise")
    ]
    first = next((m for m in result.recommended if m in ("valleys", "tsne", "umap")), "valleys")
    methods = (first, "optics", "dbscan", "kmeans")
    labels = {m: result.labels(m).values if m in result.recommended else None for m in methods}
    views += [_plot_embedding(result, p, m, labels[m]) for p in result.embeddings for m in methods]
    spacing = {"sublabel_format": "", "fig_size": 85, "hspace": 0.4, "vspace": 0.4}
    return apply_style(
        hv.Layout(views).cols(4),
        title=f"{format_range(result.n_clusters)} clusters" if result.n_clusters else result.status,
        shared_axes=False,
        bokeh={},
        matplotlib=spacing,
    )


def get_label_colors(labels: np.ndarray) -> np.ndarray:
    """Return the colour of each label."""
    return np.array([get_label_color(k) for k in (*range(labels.max() + 1), -1)])[labels]


def compute_eps_limits(result: "ParameterStudy") -> tuple[float, float]:
    """Return axis limits that cover the reachability plot of every min_samples."""
    eps = result.sweeps["eps"].values
    return 0.9 * float(eps[0]), 1.1 * float(eps[-1])


def choose_log_ticks(low: float, high: float) -> list[float]:
    """Return three ticks with two significant digits inside the logarithmic range."""
    return [float(f"{tick:.2g}") for tick in np.geomspace(low, high, 7)[1::2]]


def format_cluster_count(labels: np.ndarray) -> str:
    """Return "1 cluster" or "n clusters"."""
    return f"{labels.max() + 1} cluster" + "s" * int(labels.max() != 0)


def list_matrix_cells(result: "ParameterStudy") -> list[tuple[str, str, str, str]]:
    """Return the two methods, the text and the colour of each cell of the matrix."""
    from lvdask.latent.study.consensus import METHOD_TITLES, format_range, intersect_ranges

    cells = []
    for a, row in result.matrix.iterrows():
        for b, span in row.items():
            kind = (
                "agreed"
                if intersect_ranges(span, result.n_clusters)
                else "other"
                if span
                else "empty"
            )
            text = format_range(span).replace(" to ", "–") if span else ""
            cells.append((METHOD_TITLES[str(a)], METHOD_TITLES[str(b)], text, MATRIX_COLORS[kind]))
    return cells


def _create_panel(layers: list[Any], title: str, **options: Any) -> hv.Overlay:
    options = {"show_legend": False, "fontsize": {"title": 10}} | options
    return apply_style(
        hv.Overlay(layers),
        title=title,
        bokeh=_SIZE,
        matplotlib={"hooks": [_format_square_axes]},
        **options,
    )


def _format_square_axes(plot: Any, element: Any) -> None:
    """Matplotlib hook: set a square aspect and readable ticks on logarithmic axes."""
    axes = plot.handles["axis"]
    axes.set(aspect="auto", box_aspect=1)
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":
            axis.set_ticks(
                ticks := choose_log_ticks(*axis.get_view_interval()), [f"{t:g}" for t in ticks]
            )
            axis.set_ticks([], minor=True)
    for layer in plot.subplots.values():
        if "cbar" in layer.handles:
            layer.handles["cbar"].minorticks_off()


def _style_dashed_line(line: Any) -> Any:
    return apply_style(
        line,
        color=_RECOMMENDED_COLOR,
        bokeh={"line_dash": "dashed", "line_width": 1.5},
        matplotlib={"linestyle": "--", "linewidth": 1.2},
    )


def _create_band(low: float, high: float) -> hv.VSpan:
    matplotlib = {"facecolor": _BAND_COLOR, "edgecolor": _BAND_COLOR, "color": None}
    return apply_style(
        hv.VSpan(low, high), alpha=0.6, bokeh={"color": _BAND_COLOR}, matplotlib=matplotlib
    )


def _style_curve(curve: hv.Curve, color: str) -> hv.Curve:
    return apply_style(curve, color=color, bokeh={"line_width": 1.5}, matplotlib={"linewidth": 1.2})


def _plot_reachability(result: "ParameterStudy") -> hv.Overlay:
    plot = result.reachability()
    low, high = compute_eps_limits(result)
    labels = np.full(plot.size, -1)
    if result.recommended:
        labels = result.labels().values[plot["sample"].values]
    # Downsample by the maximum of each bin, which preserves the peaks.
    bins = np.array_split(np.arange(plot.size), min(plot.size, _MAX_BARS))
    peak_rows = np.array([rows[plot.values[rows].argmax()] for rows in bins])
    x, tops = np.array([rows[0] for rows in bins]), plot.values[peak_rows].clip(low, high)
    columns = (
        x,
        np.full(len(x), low),
        np.append(x[1:], plot.size),
        tops,
        get_label_colors(labels[peak_rows]),
    )
    bars = hv.Rectangles(columns, ["order", "reachability", "x1", "y1"], "color")
    layers = [
        apply_style(bars, color="color", bokeh={"line_color": None}, matplotlib={"linewidth": 0})
    ]
    if "optics" in result.recommended:
        layers.append(_style_dashed_line(hv.HLine(result.recommended["optics"]["eps"])))
    title = f"OPTICS, min_samples {plot['min_samples'].item()}"
    return _create_panel(layers, title, logy=high > 10 * low, ylim=(low, high))


def _plot_kmeans_score(result: "ParameterStudy", name: str) -> hv.Overlay:
    score = result.sweeps[name]
    layers = [_style_curve(hv.Curve((score["k"].values, score.values), "k", name), "#0072b2")]
    if result.n_clusters:
        layers.insert(0, _create_band(result.n_clusters[0] - 0.5, result.n_clusters[1] + 0.5))
    if "kmeans" in result.recommended:
        layers.append(_style_dashed_line(hv.VLine(result.recommended["kmeans"]["k"])))
    return _create_panel(layers, "k-means", xlabel="k", ylabel=name)


def _plot_agreement_matrix(result: "ParameterStudy") -> hv.Overlay:
    rows, columns, texts, colors = zip(*list_matrix_cells(result), strict=True)
    names = list(dict.fromkeys(rows))
    x, y = (np.array([names.index(name) for name in side]) for side in (columns, rows))
    boxes = hv.Rectangles((x - 0.5, -y - 0.5, x + 0.5, 0.5 - y, colors), vdims="color")
    layers = [
        apply_style(
            boxes, color="color", bokeh={"line_color": "white"}, matplotlib={"edgecolor": "white"}
        ),
        apply_style(
            hv.Labels((x, -y, texts)),
            bokeh={"text_font_size": "8pt"},
            matplotlib={"size": 8, "color": "black"},
        ),
    ]
    ticks = {"xticks": list(enumerate(names)), "yticks": [(-k, n) for k, n in enumerate(names)]}
    return _create_panel(
        layers, "counts in common", xlabel="", ylabel="", xrotation=30, padding=0, **ticks
    )


def _plot_sweep(result: "ParameterStudy", method: str, name: str) -> hv.Overlay:
    from lvdask.latent.study.consensus import METHOD_TITLES

    values = result.sweeps[name].sel(algorithm=method)
    eps, label = values["eps"].values, "clusters" if name == "n_clusters" else "noise fraction"
    layers = [_create_band(*span)] if (span := result.ranges[method]["eps"]) else []
    min_samples, has_colorbar = values["min_samples"].values, (method, name) == ("dbscan", "noise")
    lines = [
        {"eps": eps, name: line, "min_samples": m}
        for line, m in zip(values.values, min_samples, strict=True)
    ]
    scale = {"cmap": "viridis_r", "logz": True, "clim": (min_samples[0] / 1.5, min_samples[-1])}
    layers.append(
        apply_style(
            hv.Contours(lines, ["eps", name], "min_samples"),
            color="min_samples",
            colorbar=has_colorbar,
            bokeh={"line_width": 1.5},
            matplotlib={
                "linewidth": 1.2,
                "cbar_ticks": [(m, str(m)) for m in min_samples[::2].tolist()],
            },
            **scale,
        )
    )
    if method in result.recommended:
        layers.append(_style_dashed_line(hv.VLine(result.recommended[method]["eps"])))
    return _create_panel(
        layers,
        METHOD_TITLES[method],
        xlabel="eps",
        ylabel=label,
        logx=bool(eps[-1] > 10 * eps[0]),
        xlim=(eps[0], eps[-1]),
    )


def _plot_embedding(
    result: "ParameterStudy", embedding: str, method: str, labels: Any
) -> hv.Overlay:
    from lvdask.latent.study.consensus import METHOD_TITLES

    coordinates = result.embeddings[embedding].values
    subtitle = "nothing recommended" if labels is None else format_cluster_count(labels)
    labels = np.full(len(coordinates), -1) if labels is None else labels
    order = np.argsort(labels >= 0, kind="stable")  # draw noise first
    points = hv.Points((*coordinates[order].T, get_label_colors(labels)[order]), vdims="color")
    size = float(np.clip(120 / np.sqrt(len(coordinates)), 1.5, 5))
    dots = apply_style(
        points,
        color="color",
        bokeh={"size": size, "line_color": None},
        matplotlib={"s": size**2, "linewidth": 0},
    )
    title = f"{METHOD_TITLES[method]} on {METHOD_TITLES.get(embedding, 'PCA')}:\n{subtitle}"
    return _create_panel([dots], title, xaxis="bare", yaxis="bare")
