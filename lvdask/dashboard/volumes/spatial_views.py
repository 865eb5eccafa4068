"""Spatial views of a volume: slices and surfaces, of a variable or of the features."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from lvdask.dashboard import figures, widgets
from lvdask.dashboard.page import Controls, Page, View
from lvdask.dashboard.scene import Scene
from lvdask.dashboard.volumes.selectors import HEIGHT, get_level_label
from lvdask.datamodel.missing import mask_values
from lvdask.plot.raster import labels_to_rgb, values_to_rgb
from lvdask.plot.style import get_label_color

_MAX_SURFACES = 8
_SLICE_SIZE, _MAP_SIZE = (270, 200), (700, 430)


class PositionSlider(Controls):
    """A slider along one dimension, with its value."""

    def __init__(self, page: Page, dim: Hashable, name: str) -> None:
        super().__init__(page)
        self._dim, self._slider = dim, widgets.create_slider(self.app._axes.sizes[dim], name)
        page.on_change(self._slider, "Drawing", lambda index: self.app.go_to({dim: int(index)}))
        self._text = widgets.create_text(width=170, height=20)
        self.panel = widgets.create_row(self._text, self._slider)

    def get_dependencies(self) -> Any:
        """Return the index."""
        return self.app.position[self._dim]

    def draw_content(self, content: Any) -> None:
        """Move the slider."""
        widgets.set_slider(self._slider, content)
        value = widgets.format_value(self.app._axes.coords[self._dim][content])
        self._text.text = widgets.format_heading(str(self._dim), value)


class VariableSelect(Controls):
    """A menu of the variables."""

    def __init__(self, page: Page) -> None:
        super().__init__(page)
        self._menu = widgets.create_select("", 180, self.app.volume)
        self.panel = widgets.create_controls(
            page.on_change(self._menu, "Drawing", self.app.show_variable)
        )

    def get_dependencies(self) -> Any:
        """Return the variable."""
        return self.app.variable

    def draw_content(self, content: Any) -> None:
        """Set the menu."""
        self._menu.value = content


class FieldLayer:
    """A variable at the current step, or at one `side` of the compared pair."""

    def __init__(self, app: Any, side: int | None = None) -> None:
        self._app, self._side = app, side

    def get_step_key(self, side: int | None = None) -> Any:
        """Return the key of the displayed step, or of that on another side."""
        app, side = self._app, self._side if side is None else side
        return app._get_step_key(
            app.variable, {} if side is None else {app._comparison_dim: app.pair[side]}
        )

    def get_dependencies(self) -> Any:
        """Return a value that changes with what is drawn."""
        return self.get_step_key(), self._app.levels, self._side is not None and self._app.pair

    def format_title(self) -> str:
        """Return the name of what is drawn."""
        app = self._app
        if self._side is None:
            return f"{app.variable} = {', '.join(f'{level:.4g}' for level in self._get_levels())}"
        value = app._axes.coords[app._comparison_dim][app.pair[self._side]]
        return f"{app._comparison_dim} {widgets.format_value(value)}"

    def render_slice(self, image: Any) -> tuple[np.ndarray, dict[str, list[Any]], Any]:
        """Return the colours of a slice, its contours, and the title and limits of its scale."""
        from contourpy import contour_generator

        fill_values = self._app._get_preview(*self.get_step_key()).fill_values
        image = image._replace(values=mask_values(image.values, fill_values))
        low, high = limits = figures.compute_color_limits(self._sample_values())
        lines: dict[str, list[Any]] = {"xs": [], "ys": [], "color": []}
        if min(image.values.shape) > 1:
            contours = contour_generator(
                image.x, image.y, image.values, line_type="ChunkCombinedNan"
            )
            for k, level in enumerate(self._get_levels()):
                if (points := contours.lines(level)[0][0]) is not None:
                    lines["xs"].append(points[:, 0].copy())
                    lines["ys"].append(points[:, 1].copy())
                    lines["color"].append(get_label_color(get_level_label(k)))
        fractions = (image.resample_to_pixels().astype(np.float64) - low) / (high - low)
        title = widgets.format_title(self._app.volume[self._app.variable])
        return values_to_rgb(fractions), lines, (title, limits)

    def add_surfaces(self, builder: Any) -> str:
        """Add the isosurfaces to a scene, and return a summary."""
        preview = self._app._get_preview(*self.get_step_key())
        levels = self._get_levels()[:_MAX_SURFACES]
        # The lowest level usually encloses the others, so they are seen through it.
        opacities = [0.35 if level < max(levels) else 1 for level in levels]
        return "; ".join(
            preview.add_surface(
                builder, preview.values, level, False, _label_to_rgb(get_level_label(k)), opacity
            )
            for k, (level, opacity) in enumerate(zip(levels, opacities, strict=True))
        )

    def _get_levels(self) -> list[float]:
        return self._app.levels or [
            float(np.mean(figures.compute_color_limits(self._sample_values())))
        ]

    def _sample_values(self) -> np.ndarray:
        """Return values that set the colour scale, which both sides of a pair share."""
        steps = map(self.get_step_key, [None] if self._side is None else [0, 1])
        arrays = [self._app._get_preview(*step).values.ravel() for step in steps]
        rng = np.random.default_rng(self._app.seed)
        return np.concatenate([rng.choice(array, 20_000) for array in arrays])


class LabelLayer:
    """The features at the current step, with the selected ones highlighted."""

    def __init__(self, app: Any) -> None:
        self._app = app

    def get_step_key(self) -> Any:
        """Return the key of the displayed step."""
        return self._app._get_step_key(None, {})

    def get_dependencies(self) -> Any:
        """Return a value that changes with what is drawn."""
        return self.get_step_key(), self._app.selected, self._app.kept

    def format_title(self) -> str:
        """Return the name of what is drawn."""
        selected = self._app.selected
        return f"Feature{'s' * (len(selected) != 1)} {', '.join(map(str, selected))}"

    def render_slice(self, image: Any) -> tuple[np.ndarray, dict[str, list[Any]], Any]:
        """Return the colours of a slice, as `FieldLayer.render_slice` does."""
        labels, app = image.resample_to_pixels(), self._app
        colors = labels_to_rgb(np.where(np.isin(labels, app.kept + app.selected), labels, -1))
        strength = np.where(np.isin(labels, app.selected), 1, 0.3)
        pixels = (255 - (255 - colors) * strength[..., None]).astype(np.uint8)
        return pixels, {"xs": [], "ys": [], "color": []}, ("", None)

    def add_surfaces(self, builder: Any) -> str:
        """Add the surface of each selected feature to a scene, and return a summary."""
        from scipy.ndimage import gaussian_filter

        preview, summaries = self._app._get_preview(*self.get_step_key()), []
        for feature in self._app.selected[:_MAX_SURFACES]:
            inside = (preview.values == feature).astype(np.float32)
            # Smooth the staircase artefacts without moving any voxel across the level 0.5.
            smooth = 0.2 * inside + 0.8 * gaussian_filter(inside, 1.0, mode="nearest")
            smooth = np.where(inside > 0, smooth.clip(min=0.55), smooth.clip(max=0.45))
            summaries.append(
                preview.add_surface(builder, smooth, 0.5, True, _label_to_rgb(feature))
            )
        return "; ".join(summaries)


class SurfaceView(View):
    """The surfaces of a `FieldLayer` or of `LabelLayer`, in 3-D."""

    def __init__(self, page: Page, layer: FieldLayer | LabelLayer, name: str, height: int) -> None:
        super().__init__(page)
        self._layer, self._scene = layer, Scene(name, height)
        self._heading = widgets.create_heading("3-D")
        self.panel = widgets.create_card(self._heading, self._scene)

    def get_dependencies(self) -> Any:
        """Return the layer's dependencies."""
        return self._layer.get_dependencies()

    def compute_content(self) -> Any:
        """Return the content of the scene, and its heading."""
        summary = self._layer.add_surfaces(builder := self.app._axes.create_scene_builder())
        return builder.content, widgets.format_heading(self._layer.format_title(), summary)

    def draw_content(self, content: Any) -> None:
        """Send the scene."""
        self._scene.content, self._heading.text = content


class SliceView(View):
    """One slice of a layer; for 2-D data, `slice_dim` is None and all of it is drawn."""

    def __init__(
        self,
        page: Page,
        layer: FieldLayer | LabelLayer,
        slice_dim: Hashable | None,
        name: str,
        select_feature: Callable[[int], None] | None = None,
    ) -> None:
        super().__init__(page)
        axes = self.app._axes
        self._layer, self._slice_dim, self._select_feature = layer, slice_dim, select_feature
        self._dims = [dim for dim in axes.dims if dim != slice_dim]
        width, height = axes.compute_frame_size(
            self._dims, *(_MAP_SIZE if slice_dim is None else _SLICE_SIZE)
        )
        self._plot = plot = figures.create_image_figure(
            name, width, height, isinstance(layer, FieldLayer)
        )
        figures.label_axes(plot, *(axes.titles[dim] for dim in self._dims))
        for axis in plot.axis:
            axis.ticker.desired_num_ticks = 4
        self._image = figures.add_image(plot, f"{name}-pixels")
        self._lines = figures.create_source(f"{name}-lines", "xs", "ys", "color")
        plot.multi_line("xs", "ys", color="color", source=self._lines, line_width=1.5)
        self._bar = figures.add_color_bar(plot)
        figures.on_tap(page, plot, "Drawing", self._handle_tap)
        self._heading = widgets.create_heading("")
        top = (
            self._heading
            if slice_dim is None
            else page.add_view(PositionSlider(page, slice_dim, name)).panel
        )
        self.panel = widgets.create_card(top, figures.create_pane(plot), min_width=width + 168)
        self.panel.height = HEIGHT if slice_dim is None else _SLICE_SIZE[1] + 94

    def get_dependencies(self) -> Any:
        """Return the layer's dependencies, and the index of the slice."""
        return self._layer.get_dependencies(), self.app.position.get(self._slice_dim)

    def compute_content(self) -> Any:
        """Return the window, the title, and the rendered slice."""
        image = self._load_slice()
        return image.window, self._layer.format_title(), *self._layer.render_slice(image)

    def draw_content(self, content: Any) -> None:
        """Replace the image."""
        (x_range, y_range), title, pixels, self._lines.data, scale = content
        self._image.data = figures.to_image_data(pixels, (x_range, y_range))
        down = self.app._axes.is_positive_down(self._dims[1])
        figures.set_window(self._plot, (x_range, y_range[::-1] if down else y_range))
        figures.set_color_bar(self._bar, *scale)
        self._heading.text = widgets.format_heading(title)

    def _load_slice(self) -> Any:
        step = self.app._select_array(*self._layer.get_step_key())
        return self.app._axes.load_slice(
            step, self._slice_dim, self.app.position.get(self._slice_dim)
        )

    def _handle_tap(self, x: float, y: float) -> None:
        """Move the other slices to the tapped point, and select the feature there."""
        lines, image = self.app._axes.axis_values, self._load_slice()
        coordinates = zip(self._dims, (x, y), strict=True)
        self.app.go_to(
            {dim: int(np.abs(lines[dim] - value).argmin()) for dim, value in coordinates}
        )
        label = image.values[np.abs(image.y - y).argmin(), np.abs(image.x - x).argmin()]
        if self._select_feature is not None and label >= 0:
            self._select_feature(int(label))


def _label_to_rgb(label: int) -> np.ndarray:
    return labels_to_rgb(np.array(label))
