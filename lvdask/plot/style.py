"""Styles shared by all figures, and PNG export."""

from typing import Any

import holoviews as hv
import xarray as xr

from lvdask.core.errors import InputError
from lvdask.storage.atomic import SIGNATURE, PathLike, check_file_replaceable, write_atomically

UNLABELLED = "#bbbbbb"
# Okabe and Ito's colours, then Paul Tol's: both sets stay distinct under colour blindness.
PALETTE = (
    *("#56b4e9", "#d55e00", "#009e73", "#e69f00", "#0072b2", "#cc79a7", "#000000", "#f0e442"),
    *("#332288", "#882255", "#999933", "#44aa99", "#aa4499", "#117733"),
)


def get_label_color(label: int) -> str:
    """Return the colour of a cluster, the same in every figure."""
    return UNLABELLED if label < 0 else PALETTE[label % len(PALETTE)]


def check_result(result: Any, expected_type: type[Any], producer: str, *names: str) -> None:
    """Raise InputError unless `result` has `expected_type` and contains all `names`."""
    if not isinstance(result, expected_type) or any(name not in result for name in names):
        raise InputError(f"pass the result of {producer}, not this {type(result).__name__}")


def to_dimension(array: xr.DataArray) -> hv.Dimension:
    """Return an axis that shows the name and units of `array`, as plain text."""
    units = array.attrs.get("units")
    label = escape_tex(array.attrs.get("long_name", array.name))
    return hv.Dimension(str(array.name), label=label, unit=escape_tex(units) if units else None)


def escape_tex(name: object) -> str:
    """Escape `name` so that neither Matplotlib nor Bokeh parses it as TeX."""
    # Bokeh also parses \( and \[ as math delimiters; a zero-width space prevents that.
    return str(name).replace("\\", "\\\N{ZERO WIDTH SPACE}").replace("$", r"\$")


def apply_style(
    figure: Any, *, bokeh: dict[str, Any], matplotlib: dict[str, Any], **common_options: Any
) -> Any:
    """Set the options of `figure` for Bokeh (interactive) and Matplotlib (files)."""
    if not {"bokeh", "matplotlib"} <= set(hv.Store.renderers):
        active = hv.Store.current_backend if hv.Store.renderers else "bokeh"
        hv.renderer("bokeh")
        hv.renderer("matplotlib")
        hv.Store.set_current_backend(active)
    figure = figure.opts(backend="bokeh", **common_options, **bokeh)
    return figure.opts(backend="matplotlib", **common_options, **matplotlib)


def save_png(figure: Any, path: PathLike) -> None:
    """Write a figure of `lvdask.plot` to a PNG file, without a browser or display.

    Parameters
    ----------
    figure : HoloViews object
    path : path
        Replaced only if it is an image that lvdask wrote.

    Examples
    --------
    >>> ds = lv.datasets.halos(2000)
    >>> lv.plot.save_png(lv.plot.clusters(ds, ds["in_halo"]), directory / "halos.png")
    """
    import matplotlib.pyplot as plt

    target = check_file_replaceable(path)
    if target.suffix.lower() != ".png":
        raise InputError(f"path must end in .png, not {str(path)!r}")
    with plt.rc_context({"figure.hooks": [f"{__name__}:_disable_rasterization"]}):
        rendered = hv.render(figure, backend="matplotlib")
    try:
        with write_atomically(target) as temporary_path:
            rendered.savefig(
                temporary_path, dpi=130, bbox_inches="tight", metadata={"Comment": SIGNATURE}
            )
    finally:
        plt.close(rendered)


def _disable_rasterization(figure: Any) -> None:
    # HoloViews draws a figure several times to measure its layout, which needs no rasterization.
    figure.canvas.draw = figure.draw_without_rendering
