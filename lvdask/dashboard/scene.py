"""The 3-D view: points, surfaces and lines in a labelled box, drawn by Panel's copy of vtk.js.

`panel.pane.VTK` would build a new WebGL context at every change, and needs VTK in Python.
Here the browser keeps its context and camera, and only arrays are sent.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import param
from panel.custom import JSComponent
from panel.io.resources import DIST_DIR

_VERTICAL_ASPECT = 0.3


class Scene(JSComponent):
    """A view that the user can rotate, pan and zoom."""

    content = param.Dict(default={}, doc="From `SceneBuilder.content`.")

    library = param.String(default="", doc="The source of vtk.js, on one scene of a page.")

    _esm = Path(__file__).with_suffix(".js").read_text()

    def __init__(self, name: str, height: int) -> None:
        super().__init__(height=height, sizing_mode="stretch_width", margin=2, css_classes=[name])


def embed_vtk_library(layout: Any) -> None:
    """Send vtk.js along with the first scene of a page.

    ``pn.extension("vtk")`` either fetches it from the internet or, inlined in a notebook, breaks
    its string literals at the characters that Python counts as line ends.
    """
    for scene in layout.select(Scene)[:1]:
        (path,) = (DIST_DIR / "bundled" / "abstractvtkplot").rglob("vtk.js")
        scene.library = path.read_bytes().decode()


class SceneBuilder:
    """Builds the content of a `Scene`. Positions are normalised to [0, 1] along each axis.

    Parameters
    ----------
    titles : three str
    low, high : three numbers each
    sides : three numbers
        The lengths at which the sides are drawn; a negative length reverses the axis.
    """

    def __init__(self, titles: Sequence[str], low: Any, high: Any, sides: Any) -> None:
        self._sides = (np.asarray(sides) / np.abs(sides).max()).astype(np.float32)
        self._layers: list[dict[str, Any]] = []
        self._axes = [
            {
                "title": title,
                "ends": _format_axis_limits(a, b)[:: 1 if side > 0 else -1],
                "half": abs(side) / 2,
            }
            for title, a, b, side in zip(titles, low, high, self._sides.tolist(), strict=True)
        ]
        self.add_box(np.zeros(3), np.ones(3), (170, 178, 186), 1)

    def add_points(self, positions: np.ndarray, colors: np.ndarray, size: float) -> None:
        """Add points; `positions` and the uint8 RGB `colors` are shaped (n, 3)."""
        self._add_layer("points", positions, colors=colors.astype(np.uint8).tobytes(), size=size)

    def add_surface(
        self, positions: np.ndarray, normals: np.ndarray, faces: Any, color: Any, opacity: float = 1
    ) -> None:
        """Add triangles of one colour."""
        normals = normals / self._sides
        normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-30)
        faces = faces if self._sides.prod() > 0 else faces[:, ::-1]  # mirroring flips the winding
        color = np.add(color, max(110 - int(max(color)), 0))  # black would show no shading
        arrays = {"normals": normals.astype("<f4").tobytes(), "cells": _encode_cells(faces)}
        self._add_layer(
            "surface", positions, color=list(map(int, color)), opacity=opacity, **arrays
        )

    def add_lines(self, segments: np.ndarray, color: Any, width: float) -> None:
        """Add straight lines, shaped (line, 2, 3)."""
        cells = _encode_cells(np.arange(2 * len(segments)).reshape(-1, 2))
        self._add_layer(
            "lines", segments.reshape(-1, 3), cells=cells, color=list(color), size=width
        )

    def add_box(self, low: np.ndarray, high: np.ndarray, color: Any, width: float) -> None:
        """Add the edges of a box."""
        corners = np.where(list(np.ndindex(2, 2, 2)), high, low)
        edges = [(k, k | bit) for k in range(8) for bit in (1, 2, 4) if not k & bit]
        self.add_lines(corners[edges], color, width)

    @property
    def content(self) -> dict[str, Any]:
        """The value for `Scene.content`."""
        return {"layers": self._layers, "axes": self._axes}

    def _add_layer(self, kind: str, positions: np.ndarray, **details: Any) -> None:
        if len(positions):
            points = ((positions - 0.5) * self._sides).astype("<f4").tobytes()
            self._layers.append({"kind": kind, "points": points, **details})


def compute_side_lengths(extent: np.ndarray, units: Sequence[str]) -> np.ndarray:
    """Return display lengths: `extent`, except for a z in other units or a very short side."""
    sides = np.array(extent, float)
    if units[2] not in units[:2]:
        sides[2] = _VERTICAL_ASPECT * sides[:2].max()
    return np.where(sides < sides.max() / 20, _VERTICAL_ASPECT * sides.max(), sides)


def _encode_cells(indices: np.ndarray) -> bytes:
    return np.insert(indices.astype("<u4"), 0, indices.shape[1], axis=1).tobytes()


def _format_axis_limits(low: float, high: float) -> list[str]:
    """Return both ends of an axis, with enough digits to distinguish them."""
    digits = 3 + max(int(np.log10(max(abs(low), abs(high)) / (high - low))), 0) if high > low else 3
    return [f"{float(f'{end:.{digits}g}'):.{max(digits, 6)}g}" for end in (low, high)]
