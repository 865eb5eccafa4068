"""Images of meshes and of shape collections."""

from typing import Any

import holoviews as hv
import numpy as np
import xarray as xr
from matplotlib import colormaps, colors

from lvdask.core.devices import to_cpu
from lvdask.core.errors import InputError, check_count
from lvdask.plot.box import MARGIN, compute_box_corners, create_box_axes
from lvdask.plot.style import apply_style, escape_tex, get_label_color
from lvdask.surfaces import LazyMesh
from lvdask.surfaces.mesh import is_mesh

__all__ = ["gallery", "surface"]

_MAX_VERTICES = 5_000_000
_VERTICAL_ASPECT = 0.3
_SHADOW_GREY = 222


def surface(
    mesh: Any, color: str | None = None, azimuth: float = -60, elevation: float | None = None
) -> hv.Overlay:
    """Draw a mesh in labelled axes, with z upwards or depth downwards, above its shadow.

    A vertical axis in another unit is stretched to fit, and degrees of longitude have their length
    at the middle latitude. Of a mesh with more than five million vertices, that many are drawn as
    points.

    Parameters
    ----------
    mesh : LazyMesh or mesh Dataset
    color : str, optional
        A variable on the vertices, drawn from dark (low) to bright (high).
    azimuth, elevation : float
        The viewer's direction in degrees, from the x axis and above the xy plane. The default
        elevation is 25, or 45 where the vertical axis is stretched.

    Examples
    --------
    >>> peak = xr.DataArray(np.pad([[[1]]], 1), dims=("z", "y", "x"))
    >>> lv.plot.save_png(lv.plot.surface(lv.isosurface(peak, 0.5)), directory / "peak.png")
    """
    mesh = mesh.compute() if isinstance(mesh, LazyMesh) else mesh
    if not is_mesh(mesh) or "normals" not in mesh:
        raise InputError(
            f"mesh must be a result of lv.isosurface or one shape of a collection, with normals, "
            f"not this {type(mesh).__name__}"
        )
    if color is not None and (color not in mesh or mesh[color].dims != ("vertex",)):
        raise InputError(
            f"color: the mesh has no variable {color!r}; add it with isosurface(sample=...)"
        )
    if elevation is None:
        elevation = 45 if _has_mixed_units(mesh) else 25
    triangle_count, mesh = mesh.sizes["face"], _load_drawable_mesh(mesh)
    box = compute_box_corners(mesh["vertices"].to_numpy()) if mesh.sizes["face"] else None
    pixels, caption = render_shaded(mesh, color, 820, azimuth, elevation, box)
    name = mesh.attrs.get("variable") or mesh.attrs.get("source") or "surface"
    level = mesh.attrs.get("level", np.nan)
    title = f"{name}{'' if np.isnan(level) else f' = {level:.4g}'}: {triangle_count:,} triangles"
    # The grid shows through the background, and through the shadow.
    alpha = np.select([(pixels == grey).all(axis=2) for grey in (255, _SHADOW_GREY)], [0, 170], 255)
    layers = [hv.RGB(np.dstack([pixels, alpha.astype(np.uint8)]))]
    top = 0.5
    if box is not None:
        grid, labels = _create_axes(mesh, box, azimuth, elevation)
        layers, top = [grid, *layers, labels], grid.range("y")[1]
    limits = {"xlim": (-0.5 - MARGIN, 0.5 + MARGIN), "ylim": (-top - MARGIN / 2, top + 0.02)}
    return _apply_frame(hv.Overlay(layers), title + caption, 820, **limits)


def gallery(shapes: Any, n: int = 12) -> hv.Layout:
    """Draw up to `n` shapes, spread evenly through a collection, each scaled to its frame.

    Parameters
    ----------
    shapes : Shapes
    n : int

    Examples
    --------
    >>> peak = xr.DataArray(np.pad([[[1]]], 1), dims=("z", "y", "x"))
    >>> len(lv.plot.gallery(lv.extract_shapes(peak, 3, min_points=1)))
    3
    """
    if not len(shapes):
        raise InputError("shapes is empty: there are no shapes to draw")
    rows = (
        np.linspace(0, len(shapes) - 1, min(check_count("n", n), len(shapes))).round().astype(int)
    )
    images, has_several_sources = [], shapes.table["source"].nunique() > 1
    for row, mesh in zip(rows, shapes[rows], strict=True):
        level = mesh.attrs["level"]
        title = f"shape {row}" + ("" if np.isnan(level) else f", level {level:.4g}")
        title += f"\n{abbreviate_source(mesh.attrs['source'])}" * has_several_sources
        images.append(create_titled_image(render_shaded(mesh, None, 320, -60, 25)[0], title, 240))
    layout = hv.Layout(images).cols(4)
    return apply_style(
        layout, bokeh={}, matplotlib={"sublabel_format": "", "hspace": 0, "vspace": 0.2}
    )


def abbreviate_source(source: str) -> str:
    """Abbreviate `source` to at most 22 characters."""
    return source if len(source) <= 22 else f"{source[:9]}…{source[-12:]}"


def _load_drawable_mesh(mesh: xr.Dataset) -> xr.Dataset:
    """Load `mesh` into host memory; above `_MAX_VERTICES`, subsample it to points."""
    step = -(-mesh.sizes["vertex"] // _MAX_VERTICES)
    if step > 1:
        mesh = mesh.drop_vars("faces").isel(vertex=slice(None, None, step))
        mesh["faces"] = ("face", "corner"), np.arange(mesh.sizes["vertex"])[:, None].repeat(3, 1)
    return to_cpu(mesh).compute()


def _has_mixed_units(mesh: xr.Dataset) -> bool:
    return len(set(mesh.attrs.get("axis_units", ()))) > 1


def _compute_axis_scales(mesh: xr.Dataset, points: np.ndarray) -> np.ndarray:
    """Return the display scale of each axis, for a mesh that spans `points`."""
    scales = np.ones(3)
    if len(points) and _has_mixed_units(mesh):  # x and y are degrees, or share their unit
        if all(unit.startswith("degree") for unit in mesh.attrs["axis_units"][:2]):
            middle = (points[:, 1].min() + points[:, 1].max()) / 2
            scales[0] = max(np.cos(np.radians(middle)), 0.05)
        spans = np.ptp(points, axis=0) * scales
        if spans.all():
            scales[2] = _VERTICAL_ASPECT * spans[:2].max() / spans[2]
    scales[2] *= -1 if mesh.attrs.get("positive") == "down" else 1
    return scales


def _create_axes(
    mesh: xr.Dataset, box: np.ndarray, azimuth: float, elevation: float
) -> tuple[Any, Any]:
    from lvdask.surfaces.render import compute_camera_axes, project_points

    scales, axes = _compute_axis_scales(mesh, box), compute_camera_axes(azimuth, elevation)
    names, units = mesh.attrs.get("axis_names", "xyz"), mesh.attrs.get("axis_units", [""] * 3)
    return create_box_axes(
        box,
        [f"{name} ({unit})" if unit else name for name, unit in zip(names, units, strict=True)],
        lambda points: (project_points(points * scales, axes, box * scales).T - 0.5) * [1, -1, 1],
    )


def render_shaded(
    mesh: xr.Dataset,
    color: str | None,
    size: int,
    azimuth: float,
    elevation: float,
    box: np.ndarray | None = None,
) -> tuple[np.ndarray, str]:
    """Return an RGB image of `mesh`, with a shadow if `box` is given, and a colour caption."""
    from lvdask.surfaces.render import render_mesh

    mesh = _load_drawable_mesh(mesh)
    vertices, faces = mesh["vertices"].to_numpy(), mesh["faces"].to_numpy()
    scales = _compute_axis_scales(mesh, vertices if box is None else box)
    vertices, frame = vertices * scales, None if box is None else box * scales
    face_indices, depth, view_direction = render_mesh(
        vertices, faces, size, azimuth, elevation, frame
    )
    visible_faces = faces[face_indices[face_indices >= 0]]
    normals = mesh["normals"].to_numpy()[visible_faces] / scales
    cosines = np.abs(normals @ view_direction) / np.linalg.norm(normals, axis=2)
    light = (0.3 + 0.7 * cosines.mean(axis=1)) * (1 - 0.35 * depth[face_indices >= 0])
    base_color, caption = np.array(colors.to_rgb(get_label_color(0))), ""
    if color is not None and np.isfinite(values := mesh[color].to_numpy()).any():
        low, high = (end(values[np.isfinite(values)]) for end in (np.min, np.max))
        shades = colors.Normalize(low, high)(values[visible_faces].mean(axis=1))
        base_color = colormaps["viridis"].with_extremes(bad="0.7")(shades)[:, :3]
        caption = f"\n{color} from {low:.4g} (dark) to {high:.4g} (bright)"
    pixels = np.full((size, size, 3), 255, np.uint8)
    if frame is not None and elevation > 0:
        vertices[:, 2] = frame[:, 2].min()
        pixels[render_mesh(vertices, faces, size, azimuth, elevation, frame)[0] >= 0] = _SHADOW_GREY
    pixels[face_indices >= 0] = base_color * light[:, None] * 255
    return pixels, caption


def create_titled_image(pixels: np.ndarray, title: str, width: int) -> hv.RGB:
    """Return an image with a title, and no axes."""
    return _apply_frame(hv.RGB(pixels), title, width)


def _apply_frame(figure: Any, title: str, width: int, **options: Any) -> Any:
    return apply_style(
        figure,
        # HoloViews fills in the fields of a title.
        title=escape_tex(title).replace("{", "(").replace("}", ")"),
        xaxis=None,
        yaxis=None,
        data_aspect=1,
        **options,
        bokeh={"frame_width": width, "shared_axes": False},
        matplotlib={"fig_inches": width / 100, "show_frame": False},
    )
