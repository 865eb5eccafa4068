"""Axes for an image of a mesh: the back faces of its bounding box, with ticks and labels."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import holoviews as hv
import numpy as np
from matplotlib.ticker import MaxNLocator

from lvdask.plot.style import apply_style, escape_tex

MARGIN = 0.16
"""The margin for labels, as a fraction of the image width."""

_MIN_LABELLED_LENGTH = 0.06
_TICK_SPACING = 0.11


def compute_box_corners(points: np.ndarray) -> np.ndarray:
    """Return the eight corners of the bounding box of `points`, from the lowest to the highest."""
    return np.array(list(itertools.product(*((line.min(), line.max()) for line in points.T))))


def create_box_axes(
    box: np.ndarray, names: Sequence[str], project: Callable[[np.ndarray], np.ndarray]
) -> tuple[hv.Path, hv.Labels]:
    """Return the grid on the three back faces of a box, and the labels of its axes.

    Parameters
    ----------
    box : array of shape (8, 3)
        From `compute_box_corners`.
    names : three str
    project : callable
        Maps points, shaped (n, 3), to their image x, image y and depth.
    """
    low, high = box[0], box[-1]
    projected = project(box)
    far, box_centre = box[projected[:, 2].argmax()], projected[:, :2].mean(axis=0)
    near = np.where(far == low, high, low)
    lines, labels = [], []
    for axis, name in enumerate(names):
        a, b = (other for other in range(3) if other != axis)
        # The two edges along this axis that lie on the silhouette, and the corner between them.
        path = np.tile(far, (3, 1))
        path[0, a], path[2, b] = near[a], near[b]

        def project_path(value: float, path: np.ndarray = path, axis: int = axis) -> np.ndarray:
            return project(np.where(np.arange(3) == axis, value, path))[:, :2]

        start, end = project_path(low[axis]), project_path(high[axis])
        lines += [start, end]
        if (length := np.linalg.norm(end[0] - start[0])) < _MIN_LABELLED_LENGTH:
            continue
        # Labels go on the lower edge, or on the left one if the axis is vertical.
        side = 0 if (start[0] - start[2])[int(axis < 2)] < 0 else 2
        centre = (start[side] + end[side]) / 2
        normal = (end[side] - start[side])[::-1] * [1, -1] / length
        normal *= np.sign(normal @ (centre - box_centre))
        ticks = _choose_ticks(low[axis], high[axis], int(length / _TICK_SPACING) + 1)
        label_size = np.array([0.011 * max(map(len, ticks.values()), default=0), 0.02])
        for value, text in ticks.items():
            lines.append(project_path(value))
            labels.append((*(lines[-1][side] + normal * (label_size + 0.015)), text, 0.0))
        run, rise = end[side] - start[side]
        slope = (np.degrees(np.arctan2(rise, run)) + 89) % 180 - 89
        labels.append((*(centre + normal * (2 * np.abs(normal) @ label_size + 0.04)), name, slope))
    return _create_grid(lines), _create_labels(labels)


def _choose_ticks(low: float, high: float, max_count: int) -> dict[float, str]:
    values = MaxNLocator(max_count, steps=[1, 2, 5, 10]).tick_values(low, high)
    return {value: f"{value + 0.0:.12g}" for value in values if low <= value <= high}


def _create_grid(lines: list[np.ndarray]) -> hv.Path:
    return apply_style(hv.Path(lines), color="#c8c8c8", bokeh={}, matplotlib={"linewidth": 0.7})


def _create_labels(labels: list[tuple[Any, ...]]) -> hv.Labels:
    rows = [(x, y, escape_tex(text), slope) for x, y, text, slope in labels]
    return apply_style(
        hv.Labels(rows, vdims=["text", "slope"]),
        bokeh={"angle": hv.dim("slope"), "text_color": "black", "text_font_size": "9pt"},
        matplotlib={"rotation": hv.dim("slope"), "color": "black", "size": 9},
    )
