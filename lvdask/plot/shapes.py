"""Figures of similar levels and of similar shapes."""

import numbers
from typing import Any

import holoviews as hv
import numpy as np
import pandas as pd
import xarray as xr

from lvdask.core.devices import to_cpu
from lvdask.core.errors import InputError
from lvdask.plot.style import apply_style
from lvdask.plot.surfaces import abbreviate_source, create_titled_image, render_shaded
from lvdask.plot.volumes import similarity
from lvdask.surfaces.mesh import is_mesh

__all__ = ["level_similarity", "matches"]

_MAX_MATCHES = 59


def level_similarity(matrix: xr.DataArray) -> Any:
    """Draw the similarity of levels, with a box around each block and a dot at its representative.

    Parameters
    ----------
    matrix : xarray.DataArray
        From `lvdask.isosurface_similarity`. Negative cosines are drawn as 0.

    Examples
    --------
    >>> shapes = lv.extract_shapes(lv.datasets.scattered_solids(1), 4, min_points=50)
    >>> codes = lv.ShapeAutoencoder(depth=4, max_steps=0).fit(shapes).transform(shapes)
    >>> figure = lv.plot.level_similarity(lv.isosurface_similarity(codes))
    """
    if not isinstance(matrix, xr.DataArray) or "representative" not in matrix.coords:
        raise InputError("matrix must be the result of lv.isosurface_similarity")
    levels = matrix["level"].to_series()
    ranges = levels.groupby(matrix["block"].values).agg(low="min", high="max")
    representatives = levels[matrix["representative"].values].to_numpy()
    if len(representatives) != len(ranges) or matrix.shape[0] != matrix.shape[1]:
        raise InputError(
            f"matrix of shape {matrix.shape} is a subset: pass the whole matrix, and exclude "
            "levels by selecting among the codes"
        )
    return similarity(
        matrix, ranges.assign(value=representatives, high=np.nextafter(ranges["high"], np.inf))
    )


def matches(shapes: Any, found: pd.DataFrame, query: Any = None) -> hv.Layout:
    """Draw a query and its matches, each scaled to its frame and viewed along its shortest axis.

    Parameters
    ----------
    shapes : Shapes, or a ShapeIndex that holds them
    found : pandas.DataFrame
        From `lvdask.ShapeIndex.query`; the first 59 are drawn.
    query : int or mesh, optional
        Drawn first, in orange.

    Examples
    --------
    >>> shapes = lv.datasets.solids(1)
    >>> index = lv.ShapeIndex(np.eye(10), shapes)
    >>> len(lv.plot.matches(index, index.query(0, k=3), 0))
    4
    """
    from lvdask.shapes import Shapes

    if not isinstance(shapes := getattr(shapes, "shapes", shapes), Shapes):
        raise InputError(
            f"shapes is a {type(shapes).__name__}: pass the Shapes, or lv.ShapeIndex(codes, shapes)"
        )
    if not isinstance(found, pd.DataFrame) or "similarity" not in found or found.index.nlevels > 1:
        raise InputError("found must be the result of one query; select one with found.loc[0]")
    found, points = found.head(_MAX_MATCHES), shapes.table["points"].reindex(found.index)
    if (
        points.isna().any()
        or (found.get("points", points[found.index]) != points[found.index]).any()
    ):
        raise InputError("found is not from these shapes: pass the shapes of the queried index")
    panels = [
        (mesh, f"shape {row}: {cosine:.2f}", False)
        for (row, cosine), mesh in zip(
            found["similarity"].items(), shapes[found.index], strict=True
        )
    ]
    if isinstance(query, numbers.Integral):
        panels.insert(0, (shapes[query], f"query: shape {query}", True))
    elif query is not None:
        collection = query if isinstance(query, Shapes) else None
        mesh = query if is_mesh(query) else (collection or Shapes.from_meshes([query]))[0]
        panels.insert(0, (mesh, "query", True))
    if not panels:
        raise InputError("found is empty and query is None: there are no matches to draw")
    images = [
        create_titled_image(
            render_thumbnail(mesh, 320, is_query), f"{title}\n{format_origin(mesh.attrs)}", 240
        )
        for mesh, title, is_query in panels
    ]
    layout = hv.Layout(images).cols(3 if len(images) < 10 else 5)
    return apply_style(
        layout, bokeh={}, matplotlib={"sublabel_format": "", "hspace": 0, "vspace": 0.25}
    )


def format_origin(attrs: Any) -> str:
    """Return a shape's source and level as a short caption."""
    source, level = abbreviate_source(str(attrs.get("source", ""))), attrs.get("level", np.nan)
    return ", ".join(filter(None, [source, "" if np.isnan(level) else f"level {level:.4g}"]))


def render_thumbnail(mesh: xr.Dataset, size: int, is_query: bool) -> np.ndarray:
    """Return an RGB image of `mesh`, viewed from near its shortest principal axis."""
    mesh, view = to_cpu(mesh), (-60.0, 25.0)
    if len(set(mesh.attrs.get("axis_units", ()))) <= 1 and mesh.attrs.get("positive") != "down":
        covariance = np.cov(
            mesh["vertices"].values[:: mesh.sizes["vertex"] // 10_000 + 1].T, ddof=0
        )
        x, y, z = np.linalg.eigh(covariance)[1] @ [1, 0.4, 0.2]
        view = np.degrees(np.arctan2(y, x)), np.degrees(np.arctan2(z, np.hypot(x, y)))
    pixels = render_shaded(mesh, None, size, *view)[0]
    return pixels[..., ::-1] if is_query else pixels  # swapping red and blue keeps the white
