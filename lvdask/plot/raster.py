"""Images of any number of particles, binned chunk by chunk with Datashader."""

import functools
import threading
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
from matplotlib import colormaps

from lvdask.core.errors import import_extra
from lvdask.parallel.graph import GraphBuilder
from lvdask.plot.style import PALETTE, UNLABELLED

COLORMAP = "viridis"

_REDUCTION_FAN_IN = 4
_BACKGROUND_GREY = 180
_compile_lock = threading.Lock()

type Window = tuple[tuple[float, float], tuple[float, float]]


def labels_to_rgb(labels: np.ndarray) -> np.ndarray:
    """Return `get_label_color` of each label as bytes, along a new last axis."""
    table = np.array([list(bytes.fromhex(c[1:])) for c in (*PALETTE, UNLABELLED)], np.uint8)
    return table.take(np.where(labels < 0, -1, labels % len(PALETTE)), axis=0)


def values_to_rgb(values: np.ndarray) -> np.ndarray:
    """Return the colour of values from 0 to 1 as bytes, along a new last axis; NaN is grey."""
    return colormaps[COLORMAP].with_extremes(bad=UNLABELLED)(values, bytes=True)[..., :3]


def rasterize_particles(
    x: da.Array,
    y: da.Array,
    mask: da.Array,
    values: da.Array,
    window: Window,
    shape: tuple[int, int],
) -> np.ndarray:
    """Render the particles in `mask` in colour, and the others in grey; opacity shows density.

    Parameters
    ----------
    x, y, mask, values : dask.array.Array
        On the host, with the same chunks. Integer `values` are labels, whose colours are
        averaged per pixel; float `values` are in [0, 1], and a pixel shows their mean.
    window : ((left, right), (bottom, top))
    shape : (rows, columns)

    Returns
    -------
    numpy.ndarray
        RGB, uint8, shaped (rows, columns, 3), with row 0 at the bottom.
    """
    from scipy.ndimage import convolve

    graph = GraphBuilder()
    blocks = zip(*map(graph.blocks, (x, y, mask, values)), strict=True)
    parts = [graph.add(_compute_chunk_sums, *block, window, shape) for block in blocks]
    while len(parts) > 1:
        starts = range(0, len(parts), _REDUCTION_FAN_IN)
        parts = [graph.add(sum, parts[k : k + _REDUCTION_FAN_IN]) for k in starts]
    (sums,) = graph.compute("drawing", parts)

    # Single pixels are hard to see in a sparse image, so dilate them to discs.
    if radius := int(min(0.5 * np.sqrt(sums[0].size / max(sums[:2].sum(), 1)) + 0.6, 4)):
        line = np.arange(-radius, radius + 1)
        disc = np.hypot(line, line[:, None]) <= radius + 0.3
        sums = convolve(sums, disc[None].astype(sums.dtype), mode="constant")
    background_count, count, *totals = sums
    with np.errstate(invalid="ignore", divide="ignore"):
        if values.dtype.kind == "f":
            colors = values_to_rgb(totals[1] / totals[0])
        else:
            colors = np.nan_to_num(np.stack(totals, axis=-1) / count[..., None])
    background = 255 + (_BACKGROUND_GREY - 255) * _compute_opacity(background_count, 0.1)
    return (background + (colors - background) * _compute_opacity(count, 0.45)).astype(np.uint8)


def _compute_opacity(count: np.ndarray, min_opacity: float) -> np.ndarray:
    is_occupied = count > 0
    max_count = np.quantile(count[is_occupied], 0.99) if is_occupied.any() else 1
    density = np.log(np.clip(count, 1, max_count)) / np.log(max_count) if max_count > 1 else 0.7
    return (is_occupied * (min_opacity + (1 - min_opacity) * density)).astype(np.float32)[..., None]


def _compute_chunk_sums(
    x: np.ndarray,
    y: np.ndarray,
    mask: np.ndarray,
    values: np.ndarray,
    window: Window,
    shape: tuple[int, int],
) -> np.ndarray:
    """Return per-pixel sums, float32, shaped (channels, rows, columns).

    The channels are the counts outside and inside `mask`, followed by the RGB sums for labels, or
    by the count and the sum of the values that are not NaN.
    """
    with _compile_lock:
        datashader = _load_datashader()
    rows, background_rows = np.flatnonzero(mask), np.flatnonzero(~mask)
    values = values.take(rows)
    weights: Any = (
        [~np.isnan(values), values] if values.dtype.kind == "f" else labels_to_rgb(values).T
    )
    bin_points = functools.partial(_bin_points, datashader, window, shape)
    background_count = bin_points(
        x.take(background_rows), y.take(background_rows), np.ones(len(background_rows), np.float32)
    )
    x, y = x.take(rows), y.take(rows)
    return np.stack([background_count, *(bin_points(x, y, w) for w in (np.ones_like(x), *weights))])


def _bin_points(
    datashader: Any, window: Window, shape: tuple[int, int], *columns: Any
) -> np.ndarray:
    # Use one reduction and one dtype: Datashader compiles each combination in every process.
    arrays = (np.ascontiguousarray(column, np.float32) for column in columns)
    table = pd.DataFrame(dict(zip("xyw", arrays, strict=True)), copy=False)
    canvas = datashader.Canvas(shape[1], shape[0], *window)
    return np.nan_to_num(canvas.points(table, "x", "y", datashader.sum("w")).data.astype("f4"))


@functools.cache
def _load_datashader() -> Any:
    datashader = import_extra("datashader", "dashboard")
    _bin_points(datashader, ((0.0, 1.0), (0.0, 1.0)), (2, 2), *np.zeros((3, 2)))
    return datashader
