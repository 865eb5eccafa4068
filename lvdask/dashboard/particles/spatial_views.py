"""Spatial views of particles: a 3-D sample, and a rasterized image of all of them."""

from typing import Any

import numpy as np

from lvdask.dashboard import figures, widgets
from lvdask.dashboard.page import Page, View
from lvdask.dashboard.scene import Scene, SceneBuilder, compute_side_lengths
from lvdask.plot.raster import labels_to_rgb, rasterize_particles, values_to_rgb

MAX_POINTS = 50_000
_BACKGROUND_POINT_COUNT = 6000
_IMAGE_SIZE = 450
_BLACK = (20, 20, 20)


class SceneView(View):
    """A 3-D sample of the selected particles, with a sparse grey sample of the others."""

    def __init__(self, page: Page) -> None:
        super().__init__(page)
        self._scene = Scene("particles-3d", _IMAGE_SIZE + 58)
        self._heading = widgets.create_heading("3-D")
        self.panel = widgets.create_card(self._heading, self._scene)

    def get_dependencies(self) -> Any:
        """Return the display key, the box and the track."""
        return self.app._get_display_key(), self.app.box, id(self.app.path)

    def compute_content(self) -> Any:
        """Return the content of the scene, and the detail of its heading."""
        app, frame = self.app, self.app._frame
        sides = compute_side_lengths(frame.extent, [""] * 3)
        builder = SceneBuilder(frame.titles, frame.low, frame.low + frame.extent, sides)
        positions, values, total = sample_selection(app)
        if total < app.sizes.iloc[0]:
            background_mask = (
                app.labels.data >= 0 if len(app.lassoed) else ~app._get_selection_mask()
            )
            background, _ = frame.sample_particles(
                background_mask, _BACKGROUND_POINT_COUNT / frame.size, background_mask, app.seed
            )
            builder.add_points(background, np.full(background.shape, 205), 1.5)
        size = float(np.clip(330 / np.sqrt(len(positions) + 1), 1.6, 5))
        builder.add_points(positions, _to_rgb(values), size)
        for centre, width in list_boxes(app):
            low, high = ((centre + side * width / 2 - frame.low) / frame.extent for side in (-1, 1))
            builder.add_box(low, high, _BLACK, 2)
        builder.add_lines((_compute_track_segments(app) - frame.low) / frame.extent, _BLACK, 3)
        count_text = (
            f"{len(positions):,} of {total:,}" if len(positions) < total else f"all {total:,}"
        )
        return builder.content, f"{count_text} selected particles, by {app._get_colouring().title}"

    def draw_content(self, content: Any) -> None:
        """Send the scene."""
        self._scene.content = content[0]
        self._heading.text = widgets.format_heading("3-D", content[1])


class ImageView(View):
    """All particles, projected along one axis and rasterized again after each zoom."""

    def __init__(self, page: Page) -> None:
        super().__init__(page)
        self.plot = plot = figures.create_image_figure(
            "image",
            _IMAGE_SIZE,
            _IMAGE_SIZE,
            True,
            tools="pan,wheel_zoom",
            active_scroll="wheel_zoom",
        )
        self._image, self._bar = figures.add_image(plot, "pixels"), figures.add_color_bar(plot)
        self._lasso_points = figures.create_source("lassoed", "x", "y", "color")
        plot.scatter("x", "y", source=self._lasso_points, color="color", size=4, line_color=None)
        self.overlay = figures.create_source("overlay", "xs", "ys")
        for color, width in (("white", 4), (figures.TEXT_COLOR, 2)):
            plot.multi_line("xs", "ys", source=self.overlay, color=color, line_width=width)
        self.pair = (0, 1)
        self._zoom: Any = None
        plot.on_event("rangesupdate", self._handle_zoom)
        plot.on_event(
            "doubletap", lambda event: page.submit_action("Drawing", self.set_view_axes, self.pair)
        )
        self._heading = widgets.create_heading("All particles")
        self.panel = widgets.create_card(
            self._heading,
            figures.create_pane(plot),
            width=_IMAGE_SIZE + 168,
            height=_IMAGE_SIZE + 92,
        )

    def set_view_axes(self, pair: tuple[int, int]) -> None:
        """Reset the zoom, with `pair` as the horizontal and vertical axes."""
        self.pair, self._zoom = pair, None

    def get_dependencies(self) -> Any:
        """Return the display key, the axes and the zoom window."""
        return self.app._get_display_key(), self.pair, self._zoom

    def compute_content(self) -> Any:
        """Return the image, its window, the particles in the lasso, and the titles."""
        app, frame, pair = self.app, self.app._frame, list(self.pair)
        low, extent = frame.low[pair, None], frame.extent[pair, None]
        # Equal axis scales, with the aspect ratio limited to 4:1.
        sides = np.minimum(extent.max(), 4 * extent)
        window = np.array(self._zoom or low + extent / 2 + sides * [-0.5, 0.5])
        colouring, mask = app._get_colouring(), app._get_selection_mask()
        dots: dict[str, Any] = {"x": [], "y": [], "color": []}
        if len(app.lassoed):
            positions, values, _ = sample_selection(app)
            x, y = positions[:, pair].T * extent + low
            dots = {"x": x, "y": y, "color": figures.to_hex_colors(_to_rgb(values))}
            mask = mask & False
        scaled: Any = tuple(map(tuple, ((window - low) / extent).tolist()))
        x, y = (frame.positions[k] for k in pair)
        pixels = rasterize_particles(
            x, y, mask, colouring.values, scaled, (_IMAGE_SIZE, _IMAGE_SIZE)
        )
        titles = [frame.titles[k] for k in pair]
        return pixels, window.tolist(), self._zoom, dots, titles, colouring, frame.size

    def draw_content(self, content: Any) -> None:
        """Replace the image."""
        pixels, window, zoom, self._lasso_points.data, titles, colouring, size = content
        self._image.data = figures.to_image_data(pixels, window)
        if zoom is None:
            figures.set_window(self.plot, window)
        figures.label_axes(self.plot, *titles)
        figures.set_color_bar(self._bar, colouring.title, colouring.limits)
        detail = f"{size:,}; scroll to zoom, tap twice for the whole box"
        self._heading.text = widgets.format_heading("All particles", detail)

    def _handle_zoom(self, event: Any) -> None:
        window = (event.x0, event.x1), (event.y0, event.y1)
        self.page.submit_action("Drawing", setattr, self, "_zoom", window)


class OverlayView(View):
    """The box and the track, over the image."""

    def __init__(self, page: Page, image: ImageView) -> None:
        super().__init__(page)
        self._image = image

    def get_dependencies(self) -> Any:
        """Return the step, the box, the track and the axes."""
        return self.app.step, self.app.box, id(self.app.path), self._image.pair

    def compute_content(self) -> Any:
        """Return the lines."""
        pair = list(self._image.pair)
        square = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1], [-1, -1]]) / 2
        lines = [centre[pair] + width * square for centre, width in list_boxes(self.app)]
        lines += list(_compute_track_segments(self.app)[..., pair])
        return {
            name: [line[:, k].tolist() for line in lines] for k, name in enumerate(("xs", "ys"))
        }

    def draw_content(self, content: Any) -> None:
        """Replace the lines."""
        self._image.overlay.data = content


def sample_selection(app: Any) -> tuple[np.ndarray, np.ndarray, int]:
    """Return positions and colour values of a sample of the selection, and the selection's size."""

    def compute() -> tuple[Any, ...]:
        values = app._get_colouring().values
        if total := len(app.lassoed):
            return *frame.take_rows(app.lassoed[:: -(-total // MAX_POINTS)], values), total
        total = int(app.sizes[app.node])
        return *frame.sample_particles(
            app._get_selection_mask(), MAX_POINTS / max(total, 1), values, app.seed
        ), total

    frame = app._frame
    return frame.get_cached("sample", app._get_display_key(), compute)


def list_boxes(app: Any) -> list[tuple[np.ndarray, float]]:
    """Return the centre and width of the placed box, and of those tracked to the current step."""
    boxes = [] if app.box is None else [(np.array(app.box[0]), app.box[1])]
    if app.path is not None and app.step in app.path["step"]:
        step_boxes = app.path.sel(step=app.step)
        centres = step_boxes["center"].to_numpy().reshape(-1, step_boxes.sizes["axis"])
        boxes += zip(centres, np.ravel(step_boxes["width"]).tolist(), strict=True)
    return [(centre, width) for centre, width in boxes if np.isfinite(centre).all()]


def _compute_track_segments(app: Any) -> np.ndarray:
    """Return track segments, shaped (segment, 2, axis), except across periodic boundaries."""
    ndim = len(app._frame.axes)
    if app.path is None:
        return np.empty((0, 2, ndim))
    centres = app.path["center"].transpose(..., "step", "axis").to_numpy()
    segments = np.stack([centres[..., :-1, :], centres[..., 1:, :]], axis=-2).reshape(-1, 2, ndim)
    periods = app._frame.box.periods[:ndim]
    is_within_period = np.abs(segments[:, 1] - segments[:, 0]) <= np.where(
        periods > 0, periods / 2, np.inf
    )
    return segments[is_within_period.all(axis=1)]


def _to_rgb(values: np.ndarray) -> np.ndarray:
    return values_to_rgb(values) if values.dtype.kind == "f" else labels_to_rgb(values)
