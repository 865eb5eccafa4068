"""The views that set the selection: similarity map, feature discs and association matrix."""

from typing import Any

import numpy as np

import lvdask as lv
from lvdask.dashboard import figures, widgets
from lvdask.dashboard.page import Controls, Page
from lvdask.dashboard.widgets import models
from lvdask.plot.style import get_label_color

HEIGHT = 530
_CARD_SIZE: dict[str, Any] = {"width": 500, "height": HEIGHT}
_SIDE = 390
_MAX_VALUES = 512
_MEASURES = ("association", "distance")


def get_level_label(k: int) -> int:
    """Return the label whose colour the k-th isosurface has."""
    return (1, 0, 5)[k] if k < 3 else k + 3


class _MatrixView(Controls):
    """A matrix of `lvdask.plot`, with markers on the selected cells."""

    def __init__(self, page: Page, name: str) -> None:
        super().__init__(page)
        self._name, self._figure, self._figure_key = name, models.Column(align="center"), None
        self._markers = figures.create_source(f"{name}-markers", "x", "y", "color")

    def _render_if_changed(self, key: Any, create_view: Any, handle_tap: Any) -> Any:
        """Render `create_view()` if `key` has changed since the last call; else return None."""
        if key == self._figure_key:
            return None
        self._figure_key = key
        plot = figures.render_figure(create_view(), 490, 410)
        plot.name, plot.title.visible = f"{self._name}-map", False
        figures.on_tap(self.page, plot, "Drawing", handle_tap)
        return plot

    def _update_markers(self, plot: Any, x: Any, y: Any, colors: list[str]) -> None:
        if plot is not None:
            style = {"source": self._markers, "size": 13, "line_color": "white", "line_width": 2.5}
            plot.scatter("x", "y", fill_color="color", **style)
            self._figure.children = [plot]
        self._markers.data = {"x": list(x), "y": list(y), "color": colors}


class SimilarityView(_MatrixView):
    """The similarity map. A tap picks the two values of a cell, or the value of a block."""

    def __init__(self, page: Page) -> None:
        super().__init__(page, "similarity")
        count = len(self.app.model.vectors_)
        self._matrix = self.app.model.similarity(slice(None, None, -(-count // _MAX_VALUES)))
        self._values = self._matrix["value"].to_numpy()
        self._tap_mode = widgets.create_radio_buttons(["Value", "Block"])
        self._blocks = widgets.create_spinner("Blocks", 70, 1, 1)
        page.on_change(self._blocks, "Finding blocks", self.app.set_blocks)
        self._heading = widgets.create_heading("Similarity of values")
        controls = widgets.create_controls(
            self._tap_mode, self._blocks, page.add_view(LevelsInput(page)).text_input
        )
        self.panel = widgets.create_card(self._heading, self._figure, controls, **_CARD_SIZE)

    def get_dependencies(self) -> Any:
        """Return the number of blocks, and the levels."""
        return self.app.n_blocks, self.app.levels

    def compute_content(self) -> Any:
        """Return the map if it is new, and what it depends on."""
        app = self.app
        plot = self._render_if_changed(
            app.n_blocks, lambda: lv.plot.similarity(self._matrix, app.blocks), self._handle_tap
        )
        return plot, *self.get_dependencies()

    def draw_content(self, content: Any) -> None:
        """Mark the levels on the diagonal."""
        plot, self._blocks.value, levels = content
        positions = np.interp(levels, self._values, np.arange(len(self._values)))
        self._update_markers(
            plot,
            positions,
            positions,
            [get_label_color(get_level_label(k)) for k in range(len(positions))],
        )
        detail = "tap a value or a block"
        if len(positions) == 2:
            detail = (
                f"{float(self._matrix[tuple(positions.round().astype(int))]):.2f} between the two"
            )
        self._heading.text = widgets.format_heading("Similarity of values", detail)

    def _handle_tap(self, x: float, y: float) -> None:
        count = len(self._values)
        if abs(x - y) < count / 50:  # snap to the diagonal
            x = y = (x + y) / 2
        values = self._values[np.clip(np.rint([x, y]), 0, count - 1).astype(int)]
        if self._tap_mode.active == 1:
            blocks = self.app.blocks
            values = blocks["value"].to_numpy()[np.searchsorted(blocks["high"][:-1], values)]
        self.app.set_levels(*values)


class LevelsInput(Controls):
    """A text input for the levels."""

    def __init__(self, page: Page) -> None:
        super().__init__(page)
        self.text_input = text_input = widgets.create_text_input(
            "Isosurface at", 180, placeholder="auto"
        )
        page.on_change(
            text_input,
            "Drawing",
            lambda text: self.app.set_levels(*widgets.parse_numbers(text_input)),
        )

    def get_dependencies(self) -> Any:
        """Return the levels."""
        return self.app.levels

    def draw_content(self, content: Any) -> None:
        """Set the text."""
        widgets.set_text(self.text_input, " ".join(f"{level:.6g}" for level in content))


class FeaturesView(Controls):
    """Each feature as a disc with an area proportional to its physical volume."""

    def __init__(self, page: Page) -> None:
        super().__init__(page)
        table = self.app._table
        self._x, self._y, self._radius = (table[f"layout_{k}"].values for k in ("x", "y", "radius"))
        ends = [[(c - self._radius).min(), (c + self._radius).max()] for c in (self._x, self._y)]
        self._half_width = 0.54 * np.ptp(ends, axis=1).max() or 1.0
        plot = figures.create_figure(
            "features", False, width=_SIDE, height=_SIDE, x_range=(0, 1), y_range=(0, 1)
        )
        figures.set_window(
            plot, np.mean(ends, axis=1)[:, None] + [-self._half_width, self._half_width]
        )
        columns = ("feature", "x", "y", "radius", "color", "alpha", "line", "tooltip")
        self._discs = figures.create_source("discs", *columns)
        discs = plot.circle(
            "x", "y", "radius", source=self._discs, fill_color="color", fill_alpha="alpha",
            line_color="line", line_width=2,
        )  # fmt: skip
        plot.text(
            "x", "y", "feature", source=self._discs, anchor="center", text_font_size="13px",
            text_color=figures.TEXT_COLOR, background_fill_color="white",
            background_fill_alpha=0.85, border_radius=6, padding=(3, 0),
        )  # fmt: skip
        plot.add_tools(models.HoverTool(renderers=[discs], tooltips="@tooltip"))
        figures.on_tap(page, plot, "Selecting", self._handle_tap)

        self._min_percent = models.Spinner(
            title="Hide below (% of voxels)", low=0, high=100, step=0.1, width=170
        )
        page.on_change(
            self._min_percent,
            "Filtering",
            lambda fraction: self.app.hide_below((fraction or 0) / 100),
        )
        self._multi_select = models.Toggle(label="Choose several")
        self._heading = widgets.create_heading("Features")
        self._summary = widgets.create_heading("")
        controls = widgets.create_controls(self._min_percent, self._multi_select)
        self.panel = widgets.create_card(
            self._heading, figures.create_pane(plot), self._summary, controls, **_CARD_SIZE
        )

    def get_dependencies(self) -> Any:
        """Return the selected features, the visible ones, and the size threshold."""
        return self.app.selected, self.app.kept, self.app.min_share

    def draw_content(self, content: Any) -> None:
        """Redraw the discs."""
        selected, visible, fraction = content
        self._discs.data = {
            "feature": [str(k) for k in visible],
            "x": self._x[visible],
            "y": self._y[visible],
            "radius": self._radius[visible],
            "color": [get_label_color(k) for k in visible],
            "alpha": [1.0 if k in selected else 0.45 for k in visible],
            "line": [figures.TEXT_COLOR if k in selected else get_label_color(k) for k in visible],
            "tooltip": [self._describe_feature(k) for k in visible],
        }
        self._min_percent.value = round(100 * fraction, 10)
        detail = f"{len(visible)} of {len(self._x)}; area shows volume; similar ones are close"
        self._heading.text = widgets.format_heading("Features", detail)
        names = ", ".join(map(str, selected)) or "none"
        self._summary.text = widgets.format_heading(
            names, self._describe_feature(*selected) if len(selected) == 1 else ""
        )

    def select_feature(self, feature: int) -> None:
        """Select `feature`, or toggle it while "Choose several" is active."""
        self.app.select(list({feature} ^ set(self.app.selected * self._multi_select.active)))

    def _describe_feature(self, feature: int) -> str:
        row = self.app._table.isel(feature=feature)
        spans = [
            f"{name} {float(row[f'{name}_low']):.4g} to "
            f"{widgets.format_value(row[f'{name}_high'], 4)}"
            for name in np.atleast_1d(row.attrs["variables"])
        ]
        return "; ".join([f"{int(row['voxels']):,} voxels", *spans])

    def _handle_tap(self, x: float, y: float) -> None:
        visible = self.app.kept
        gaps = (np.hypot(self._x - x, self._y - y) - self._radius)[visible]
        if len(visible) and gaps.min() < self._half_width / 20:
            self.select_feature(visible[gaps.argmin()])


class AssociationView(_MatrixView):
    """The association or the distance of each pair of steps. A tap compares them."""

    def __init__(self, page: Page) -> None:
        super().__init__(page, "association")
        self._measure = page.on_change(
            widgets.create_radio_buttons(_MEASURES), "Drawing", lambda measure_index: None
        )
        self._heading = widgets.create_heading("Association")
        controls = widgets.create_controls(
            self._measure, page.add_view(LevelsInput(page)).text_input
        )
        self.panel = widgets.create_card(self._heading, self._figure, controls, **_CARD_SIZE)

    def get_dependencies(self) -> Any:
        """Return the measure and the pair."""
        return self._measure.active, self.app.pair

    def compute_content(self) -> Any:
        """Return the matrix if it is new, and what it depends on."""
        measure_index, pairs = self._measure.active, self.app.association
        plot = self._render_if_changed(
            measure_index, lambda: list(lv.plot.association(pairs))[measure_index], self._handle_tap
        )
        return plot, _MEASURES[measure_index], self.app.pair

    def draw_content(self, content: Any) -> None:
        """Mark the pair."""
        plot, measure, (first, second) = content
        self._update_markers(plot, [first], [second], [get_label_color(1)])
        value = float(self.app.association[measure][first, second])
        self._heading.text = widgets.format_heading(
            measure.title(), f"{value:.3f}; tap a pair of steps"
        )

    def _handle_tap(self, x: float, y: float) -> None:
        last = len(self.app.association["distance"]) - 1
        self.app.compare(*np.clip(np.rint([x, y]), 0, last).astype(int).tolist())
