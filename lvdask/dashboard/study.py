"""The dashboard of a parameter study: drag eps across the reachability plot."""

import functools
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import panel as pn
import xarray as xr

import lvdask as lv
from lvdask.core.errors import InputError
from lvdask.dashboard import figures, widgets
from lvdask.dashboard.explorer import Explorer, action
from lvdask.dashboard.page import Controls, Page, View
from lvdask.dashboard.widgets import create_card, create_heading, create_row, models
from lvdask.latent.study.api import ParameterStudy
from lvdask.latent.study.consensus import METHOD_TITLES, format_range
from lvdask.plot.studies import (
    choose_log_ticks,
    compute_eps_limits,
    format_cluster_count,
    get_label_colors,
    list_matrix_cells,
)

_LINE_STYLE = {"line_color": "#d55e00", "line_width": 3, "line_dash": "dashed"}
_LIMITS = ("n_clusters", "eps", "min_samples")
_EPS_METHODS = ("dbscan", "optics")


def open_explorer(
    study: ParameterStudy, results: Sequence[Any], opened_path: Path | None, seed: int
) -> "StudyExplorer":
    """Return the explorer of a study, at the clustering that it was saved with."""
    if results:
        raise InputError("results do not apply to a ParameterStudy: pass it alone")
    app = StudyExplorer(study, seed)
    if opened_path and (opened_path / "chosen").is_dir():
        chosen = dict(lv.load(opened_path / "chosen").attrs)
        app.show(chosen.pop("method"), **chosen)
    return app


class StudyExplorer(Explorer):
    """A study, and the displayed clustering of its sample.

    Attributes
    ----------
    study : ParameterStudy
        With the current limits applied.
    method : str
    settings : dict
        ``study.predict(z, method, **settings)`` applies them to all rows.
    labels : xarray.DataArray
        Of the sample.
    """

    def __init__(self, study: ParameterStudy, seed: int = 0) -> None:
        super().__init__(seed)
        self.study = study
        self.min_samples: int = study.reachability()["min_samples"].item()
        self.eps = float(study.sweeps["eps"].median())
        self._apply_recommendation()

    @action
    def show(self, method: str, **settings: Any) -> None:
        """Show the clusters of `method`; `settings` default to those recommended, then the line."""
        line = {"eps": self.eps, "min_samples": self.min_samples} if method in _EPS_METHODS else {}
        settings = line | self.study.recommended.get(method, {}) | settings
        self.labels = self.study.labels(method, **settings)
        self.method, self.settings = method, settings
        if line:
            self.eps, self.min_samples = settings["eps"], settings["min_samples"]

    def cut(self, eps: float | None = None, min_samples: int | None = None) -> None:
        """Move the eps line, and show the DBSCAN clusters there (OPTICS, if it is displayed)."""
        self.show(
            self.method if self.method in _EPS_METHODS else "dbscan",
            eps=self.eps if eps is None else eps,
            min_samples=self.min_samples if min_samples is None else min_samples,
        )

    @action
    def narrow(self, **limits: Any) -> None:
        """Set the limits of `ParameterStudy.narrow` in place of all earlier ones."""
        self.study = self.study.widen().narrow(**limits)
        self._apply_recommendation()

    def predict(self, z: Any) -> Any:
        """Apply the displayed clustering to all rows."""
        return self.study.predict(z, self.method, **self.settings)

    def _apply_recommendation(self) -> None:
        line = self.study.recommended.get("dbscan", {})
        self.eps = line.get("eps", self.eps)
        self.min_samples = line.get("min_samples", self.min_samples)
        self.show(next(iter(self.study.recommended), "dbscan"))

    def _build_layout(self, page: Page) -> pn.Column:
        upper_views = page.add_view(_ReachabilityView(page)), page.add_view(_ConsensusView(page))
        lower_views = [
            _SweepView(page),
            *(_EmbeddingView(page, name) for name in self.study.embeddings),
        ]
        return pn.Column(
            page.add_view(_StudyControls(page)).panel,
            create_row(*(view.panel for view in upper_views)),
            create_row(*(page.add_view(view).panel for view in lower_views)),
            sizing_mode="stretch_width",
        )

    def _to_saved(self) -> tuple[Any, dict[str, xr.DataArray]]:
        return self.study, {"chosen": self.labels.assign_attrs(self.settings, method=self.method)}


class _ClusteringView(View):
    """A view that follows the displayed clustering."""

    def get_dependencies(self) -> Any:
        app = self.app
        return app.method, dict(app.settings), app.eps, app.min_samples, dict(app.study.limits)


class _StudyControls(_ClusteringView, Controls):
    def __init__(self, page: Page) -> None:
        super().__init__(page)
        app, self.methods = self.app, ["valleys", *reversed(self.app.study.ranges)]
        self.method = widgets.create_select(
            "Clustering", 110, (METHOD_TITLES[m] for m in self.methods)
        )
        min_samples_values = {*app.study.sweeps["min_samples"].values.tolist(), app.min_samples}
        self.min_samples = widgets.create_select(
            "min_samples", 100, map(str, sorted(min_samples_values))
        )
        by_title = {title: method for method, title in METHOD_TITLES.items()}
        page.on_change(self.method, "Clustering", lambda title: app.show(by_title[title]))
        page.on_change(self.min_samples, "Clustering", lambda text: app.cut(min_samples=int(text)))
        self.limits = {
            name: widgets.create_text_input(f"Limit {name}", 150, placeholder="low high")
            for name in _LIMITS
        }
        self.panel = create_row(
            widgets.create_controls(self.method, self.min_samples),
            widgets.create_controls(
                *self.limits.values(),
                page.create_button(
                    "Narrow", "Narrowing", self._apply_limits, button_type="primary"
                ),
                page.create_button("Widen", "Widening", app.narrow),
            ),
        )
        self._drawn_limits: Any = None

    def _apply_limits(self) -> None:
        limits = {}
        for name, text_input in self.limits.items():
            if bounds := widgets.parse_numbers(text_input):
                bounds = [
                    int(bound) if name != "eps" and bound.is_integer() else bound
                    for bound in bounds
                ]
                limits[name] = bounds[0] if len(bounds) == 1 else bounds
        self.app.narrow(**limits)

    def draw_content(self, content: Any) -> None:
        method, _, _, min_samples, limits = content
        self.method.value, self.min_samples.value = METHOD_TITLES[method], str(min_samples)
        if limits != self._drawn_limits:  # otherwise preserve the text being edited
            self._drawn_limits = limits
            for name, text_input in self.limits.items():
                widgets.set_text(
                    text_input, " ".join(f"{bound:.6g}" for bound in limits.get(name, ()))
                )


def _add_eps_line(page: Page, plot: Any, axis: str) -> Any:
    """Add and return the eps line, which follows a drag or a tap along `axis`."""
    line = models.Span(dimension={"x": "height", "y": "width"}[axis], location=1, **_LINE_STYLE)
    line.name = f"{plot.name}-line"
    plot.add_layout(line)
    ticks = choose_log_ticks(*compute_eps_limits(page.explorer.study))  # type: ignore[attr-defined]
    getattr(plot, f"{axis}axis")[0].update(
        ticker=models.FixedTicker(ticks=ticks), formatter=models.PrintfTickFormatter(format="%.2g")
    )
    plot.js_on_event(
        "pan", models.CustomJS(args={"line": line}, code=f"line.location = cb_obj.{axis}")
    )
    pending_values: list[float] = []

    def apply_latest_eps() -> None:
        # Drag events arrive faster than redraws, so apply only the latest.
        if values := [pending_values.pop(0) for _ in range(len(pending_values))]:
            page.explorer.cut(values[-1])  # type: ignore[attr-defined]

    def handle_event(event: Any) -> None:
        if (eps := getattr(event, axis)) is not None and 0 < eps < np.inf:
            pending_values.append(eps)
            if len(pending_values) == 1 or event.event_name != "pan":
                page.submit_action("Clustering", apply_latest_eps)

    for name in ("pan", "panend", "tap"):
        plot.on_event(name, handle_event)
    return line


_create_figure = functools.partial(figures.create_figure, sizing_mode="stretch_width", height=300)


def _create_card(title: Any, plot: Any) -> pn.Column:
    return create_card(title, pn.pane.Bokeh(plot, margin=(0, 6, 4, 6), sizing_mode="stretch_width"))


class _ReachabilityView(_ClusteringView):
    def __init__(self, page: Page) -> None:
        super().__init__(page)
        n, self.limits = len(self.app.study.vectors), compute_eps_limits(self.app.study)
        self.plot = _create_figure(
            "reachability", y_axis_type="log", x_range=(0, n), y_range=self.limits
        )
        figures.label_axes(self.plot, "order of OPTICS", "reachability")
        self.bars = figures.create_source("bars", "x", "low", "top", "color")
        self.plot.vbar("x", 1, bottom="low", top="top", color="color", source=self.bars)
        self.line, self.title = _add_eps_line(page, self.plot, "y"), create_heading("")
        self.panel = _create_card(self.title, self.plot)

    def compute_content(self) -> Any:
        app = self.app
        plot, labels = app.study.reachability(app.min_samples), app.labels.values
        details = ", ".join(
            f"{name} {value:.4g}" for name, value in app.settings.items() if name != "faint"
        )
        noise_fraction = (labels < 0).mean()
        title = widgets.format_heading(
            f"{METHOD_TITLES[app.method]}: {format_cluster_count(labels)}, "
            f"{noise_fraction:.0%} noise",
            f"{details}. Drag the line to set eps.",
        )
        return plot.values, get_label_colors(labels[plot["sample"].values]), app.eps, title

    def draw_content(self, content: Any) -> None:
        values, colors, self.line.location, self.title.text = content
        low, high = self.limits
        self.bars.data = {
            "x": np.arange(len(values)) + 0.5,
            "low": np.full(len(values), low),
            "top": values.clip(low, high),
            "color": colors.tolist(),
        }


class _SweepView(_ClusteringView):
    def __init__(self, page: Page) -> None:
        super().__init__(page)
        sweeps = self.app.study.sweeps
        limits, max_count = compute_eps_limits(self.app.study), int(sweeps["n_clusters"].max())
        plot = _create_figure(
            "sweep", x_axis_type="log", x_range=limits, y_range=(0, 1.05 * max_count + 1)
        )
        figures.label_axes(plot, "eps", "clusters")
        self.source = figures.create_source("sweep-lines", "eps", "n_clusters", "noise")
        plot.extra_y_ranges = {"noise": models.Range1d(start=0, end=1.05)}
        plot.add_layout(models.LinearAxis(y_range_name="noise"), "right")
        plot.varea("eps", 0, "noise", color="#dde1e6", source=self.source, y_range_name="noise")
        plot.step("eps", "n_clusters", mode="center", line_width=2, source=self.source)
        self.line = _add_eps_line(page, plot, "x")
        self.panel = _create_card(
            create_heading("Sweep", "clusters, and in grey the noise fraction"), plot
        )

    def compute_content(self) -> Any:
        app = self.app
        sweeps = app.study.sweeps.sel(
            algorithm=app.method if app.method in _EPS_METHODS else "dbscan"
        )
        line = sweeps.sel(min_samples=app.min_samples, method="nearest")
        return {name: line[name].values for name in ("eps", "n_clusters", "noise")}, app.eps

    def draw_content(self, content: Any) -> None:
        self.source.data, self.line.location = content


class _EmbeddingView(_ClusteringView):
    def __init__(self, page: Page, name: str) -> None:
        super().__init__(page)
        x, y = self.app.study.embeddings[name].values.T
        plot = _create_figure(name, axes=False)
        data = {"x": x, "y": y, "color": get_label_colors(np.full(len(x), -1)).tolist()}
        self.points = models.ColumnDataSource(data, name=f"{name}-dots")
        plot.scatter("x", "y", size=3, color="color", line_color=None, source=self.points)
        self.panel = _create_card(create_heading(METHOD_TITLES.get(name, "PCA")), plot)

    def compute_content(self) -> Any:
        return get_label_colors(self.app.labels.values).tolist()

    def draw_content(self, content: Any) -> None:
        self.points.data["color"] = content


class _ConsensusView(View):
    def __init__(self, page: Page) -> None:
        super().__init__(page)
        self.text = widgets.create_text(width=440, css_classes=["consensus"])
        self.panel = create_card(self.text, width=460, min_height=334)

    def get_dependencies(self) -> Any:
        return dict(self.app.study.limits)

    def compute_content(self) -> str:
        study = self.app.study
        rows: dict[str, str] = {}
        for a, _, text, color in list_matrix_cells(study):
            cell = f'<td style="background: {color}; width: 62px; height: 24px">{text}</td>'
            rows[a] = rows.get(a, f"<th>{a}</th>") + cell
        lines = ["".join(f"<th>{name}</th>" for name in ("", *rows)), *rows.values()]
        table = '<table style="text-align: center"><tr>' + "</tr><tr>".join(lines) + "</tr></table>"
        title = f"{format_range(study.n_clusters)} clusters" if study.n_clusters else study.status
        notes = [
            f"{METHOD_TITLES[m]}: "
            + ", ".join(f"{n} {format_range(ranges[n])}" for n in _LIMITS[1:])
            for m, ranges in study.ranges.items()
            if ranges.get("eps")
        ]
        notes_markup = "".join(f"<div>{escape(note)}</div>" for note in (*notes, *study.notes))
        return (
            widgets.format_heading(title, "cluster counts common to each pair of methods")
            + table
            + notes_markup
        )

    def draw_content(self, content: str) -> None:
        self.text.text = content
