"""Bokeh figures whose data is replaced in place, which makes redraws fast."""

import functools
from collections.abc import Callable
from typing import Any

import holoviews as hv
import numpy as np
import panel as pn
from bokeh.plotting import figure

from lvdask.dashboard.page import Page
from lvdask.dashboard.widgets import models
from lvdask.datamodel.missing import compute_finite_range, find_fill_values
from lvdask.plot.raster import values_to_rgb

TEXT_COLOR = "#26303a"


def create_figure(name: str, axes: bool = True, **options: Any) -> Any:
    """Return an empty figure in the dashboard's style."""
    options = {"tools": "", "toolbar_location": None, "width": None, "height": None} | options
    plot: Any = figure(name=name, **options)
    plot.grid.visible, plot.toolbar.logo = False, None
    for axis in plot.axis:
        axis.update(visible=axes, axis_label_text_font_style="normal", minor_tick_line_color=None)
    plot.outline_line_color = "#c8ced4" if axes else None
    return plot


def create_image_figure(
    name: str, width: int, height: int, has_color_bar: bool, **options: Any
) -> Any:
    """Return a figure for an image of this size, with borders for labels and a colour bar."""
    # Not frame_width and frame_height: with those, Bokeh clips an axis whose labels grow.
    borders: dict[str, Any] = {
        "left": 74,
        "right": 80 if has_color_bar else 12,
        "top": 6,
        "bottom": 48,
    }
    return create_figure(
        name,
        width=width + borders["left"] + borders["right"],
        height=height + borders["top"] + borders["bottom"],
        x_range=(0, 1),
        y_range=(0, 1),
        align="center",
        **{f"min_border_{side}": size for side, size in borders.items()},
        **options,
    )


def create_pane(plot: Any) -> pn.pane.Bokeh:
    """Wrap a Bokeh figure in a Panel pane."""
    return pn.pane.Bokeh(plot, margin=(0, 6, 4, 6), align="center")


def create_source(name: str, *columns: str) -> Any:
    """Return an empty ColumnDataSource with these columns."""
    return models.ColumnDataSource({column: [] for column in columns}, name=name)


def label_axes(plot: Any, x: str, y: str) -> None:
    """Set the axis labels as plain text, which is not parsed as TeX."""
    for axis, label in ((plot.xaxis[0], x), (plot.yaxis[0], y)):
        if getattr(axis.axis_label, "text", None) != label:
            axis.axis_label = models.PlainText(text=label)


def on_tap(page: Page, plot: Any, label: str, task: Callable[[float, float], Any]) -> None:
    """Run `task` with the data coordinates of each tap on `plot`."""
    plot.on_event("tap", lambda event: page.submit_action(label, task, event.x, event.y))


def to_hex_colors(rgb: np.ndarray) -> list[str]:
    """Return rows of red, green and blue bytes as CSS colours."""
    return [f"#{code:06x}" for code in (rgb.astype(np.int64) @ [65536, 256, 1]).tolist()]


def add_image(plot: Any, name: str) -> Any:
    """Add an image glyph to `plot`, and return its source, for `to_image_data`."""
    source = create_source(name, "image", "x", "y", "dw", "dh")
    plot.image_rgba("image", "x", "y", "dw", "dh", source=source)
    return source


def to_image_data(rgb: np.ndarray, window: Any) -> dict[str, Any]:
    """Return source data for `rgb`, row 0 lowest, over ((left, right), (bottom, top))."""
    (left, right), (bottom, top) = window
    pixels = np.dstack([rgb, np.full(rgb.shape[:2], 255, np.uint8)]).view(np.uint32)[..., 0]
    return {
        "image": [pixels],
        "x": [left],
        "y": [bottom],
        "dw": [right - left],
        "dh": [top - bottom],
    }


def set_window(plot: Any, window: Any) -> None:
    """Set the axis ranges, and their reset values, to ((left, right), (bottom, top))."""
    for limits, (start, end) in zip((plot.x_range, plot.y_range), window, strict=True):
        limits.update(start=start, end=end, reset_start=start, reset_end=end)


def add_color_bar(plot: Any) -> Any:
    """Add a hidden colour bar for `values_to_rgb`; `set_color_bar` shows it."""
    mapper = models.LinearColorMapper(palette=to_hex_colors(values_to_rgb(np.linspace(0, 1, 256))))
    color_bar = models.ColorBar(
        color_mapper=mapper, width=10, padding=4, title_text_font_style="normal", visible=False
    )
    plot.add_layout(color_bar, "right")
    return color_bar


def set_color_bar(color_bar: Any, title: str, limits: tuple[float, float] | None) -> None:
    """Set the title and limits of a colour bar; hide it if `limits` is None."""
    color_bar.visible = limits is not None
    if limits is not None:
        color_bar.color_mapper.update(low=limits[0], high=limits[1])
        if getattr(color_bar.title, "text", None) != title:
            color_bar.title = models.PlainText(text=title)


def detect_fill_values(values: np.ndarray) -> list[float]:
    """Return the undeclared fill values, such as -999, in a sample or preview."""
    compute_range = functools.partial(compute_finite_range, values)
    return find_fill_values(*compute_range(), compute_range)[0]


def compute_color_limits(values: np.ndarray) -> tuple[float, float]:
    """Return the 0.5% and 99.5% quantiles of the finite values, or a wider range if equal."""
    values = values[np.isfinite(values)].astype(np.float64)
    if len(values) == 0:
        return 0.0, 1.0
    for tail in (0.005, 0):
        low, high = np.quantile(values, [tail, 1 - tail]).tolist()
        if low < high:
            return low, high
    return low, low + (abs(low) or 1.0)


def render_figure(view: Any, width: int, height: int) -> Any:
    """Return a figure of `lvdask.plot` in the dashboard's style, without tools."""
    plot = hv.render(view, backend="bokeh")
    plot.update(width=width, height=height, frame_width=None, frame_height=None)
    plot.update(toolbar_location=None, tools=[])
    plot.axis.axis_label_text_font_style = "normal"
    return plot
