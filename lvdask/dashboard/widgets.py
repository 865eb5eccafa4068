"""Widgets and their styles. They load no fonts or icons, and show names as plain text."""

import contextlib
from collections.abc import Iterable
from html import escape
from typing import Any

import bokeh.models
import pandas as pd
import panel as pn
import xarray as xr

from lvdask.core.errors import InputError

models: Any = bokeh.models  # its type stubs lack the widgets

PAGE_STYLES = {"background": "#f3f5f7", "padding": "4px 6px"}
_CARD_STYLES = {"background": "white", "border": "1px solid #dde1e6", "border-radius": "6px"}
_CSS = """
:host { overflow: hidden; }
.bk-clearfix { width: 100%; }
div { color: #26303a; font-size: 13px; }
.brand { font-size: 20px; font-weight: 700; color: #0072b2; }
.line { line-height: 20px; white-space: nowrap; overflow: hidden; text-overflow: ellipsis; }
.line b { margin-right: 8px; }
.line span { color: #5b6772; }
.status { display: flex; align-items: center; gap: 10px; min-height: 30px; }
.status.error { color: #8a2c00; background: #fdeee3; border-radius: 4px; padding: 0 10px; }
progress { width: 140px; accent-color: #0072b2; }
"""


def create_text(markup: str = "", **options: Any) -> Any:
    """Return a Div for the markup of the ``format_`` functions."""
    options = {"margin": (4, 8)} | options
    return models.Div(text=markup, disable_math=True, stylesheets=[_CSS], **options)


def format_heading(title: str, detail: str = "") -> str:
    """Return the markup of a bold title followed by a grey detail."""
    return f'<div class="line"><b>{escape(title)}</b><span>{escape(detail)}</span></div>'


def create_heading(title: str, detail: str = "") -> Any:
    """Return the heading of a card."""
    return create_text(format_heading(title, detail), sizing_mode="stretch_width", height=20)


def format_status(kind: str, message: str, fraction: float | None, completed_count: int) -> str:
    """Return the markup of a status message; `kind` is "busy", "note" or "error"."""
    bar = "" if fraction is None else f' value="{fraction:.3f}"'
    bar = f"<progress{bar}></progress>" if kind == "busy" else ""
    attributes = f'role="status" class="status {kind}" data-done="{completed_count}"'
    return f"<div {attributes}>{bar}{escape(message)}</div>"


def create_card(*parts: Any, **options: Any) -> pn.Column:
    """Return a white panel, which shares the width of its row unless it is given one."""
    if "width" not in options:
        options = {"sizing_mode": "stretch_width", "min_width": 300} | options
    return pn.Column(*parts, styles=_CARD_STYLES, margin=4, **options)


def create_row(*parts: Any) -> pn.Row:
    """Return a full-width, wrapping row of the `parts` that are not None."""
    children = (part for part in parts if part is not None)
    return pn.Row(
        *children, sizing_mode="stretch_width", min_width=200, styles={"flex-wrap": "wrap"}
    )


def create_controls(*inputs: Any) -> pn.pane.Bokeh:
    """Return a row of Bokeh widgets.

    Panel's widgets propagate a value after a delay, so a click immediately after an edit would
    use the previous value.
    """
    for widget in inputs:
        widget.update(margin=4, align="end")
    return pn.pane.Bokeh(models.Row(children=list(inputs)), margin=(0, 4))


def create_text_input(title: str, width: int, text: str = "", **options: Any) -> Any:
    """Return a TextInput whose ``value_input`` always equals the displayed text."""
    return models.TextInput(title=title, width=width, value=text, value_input=text, **options)


def set_text(text_input: Any, text: str) -> None:
    """Set the text of a TextInput."""
    text_input.update(value=text, value_input=text)


def parse_numbers(text_input: Any, count: int | None = None) -> list[float]:
    """Parse the numbers in a TextInput; raise InputError unless there are `count` of them."""
    with contextlib.suppress(ValueError):
        values = [float(word) for word in text_input.value_input.replace(",", " ").split()]
        if count in (None, len(values)):
            return values
    expected = {None: "numbers", 1: "a number"}.get(count, f"{count} numbers")
    raise InputError(f"{text_input.title} must be {expected}, not {text_input.value_input!r}")


def create_spinner(title: str, width: int, value: int, low: int, **options: Any) -> Any:
    """Return an integer input."""
    return models.Spinner(title=title, width=width, value=value, low=low, mode="int", **options)


def create_select(title: str, width: int, options: Iterable[str]) -> Any:
    """Return a drop-down list."""
    names = list(options)
    return models.Select(title=title, width=width, options=[*names], value=names[0])


def create_radio_buttons(labels: Iterable[str]) -> Any:
    """Return a radio button group with the first button active."""
    return models.RadioButtonGroup(labels=list(labels), active=0)


def create_slider(size: int, name: str) -> Any:
    """Return a slider over `size` indices. It has no title, which Bokeh could parse as markup."""
    return models.Slider(
        start=0,
        end=max(size - 1, 1),
        value=0,
        title=None,
        tooltips=False,
        sizing_mode="stretch_width",
        width=None,
        min_width=60,
        margin=(7, 16),
        css_classes=[name],
    )


def set_slider(slider: Any, index: int) -> None:
    """Set a slider's value and throttled value, so that returning to the old one fires an event."""
    slider.value = index
    slider.set_from_json("value_throttled", index)


def format_with_units(name: object, units: object) -> str:
    """Return a name followed by its units, if it has any."""
    return f"{name} ({units})" if units else str(name)


def format_title(array: xr.DataArray) -> str:
    """Return the name and units of an array."""
    return format_with_units(array.name, array.attrs.get("units"))


def format_value(array: xr.DataArray, digits: int = 6) -> str:
    """Return a single number or date, with its units."""
    if array.dtype.kind in "iuf":
        return f"{array.item():.{digits}g} {array.attrs.get('units', '')}".strip()
    return str(pd.Index(array.values[None])[0]).removesuffix(" 00:00:00")
