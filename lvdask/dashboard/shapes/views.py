"""The views of shapes: similar levels, the table, a query's matches, and their locations."""

import functools
from typing import Any

import numpy as np
import panel as pn
import xarray as xr

import lvdask as lv
from lvdask.core.devices import to_cpu
from lvdask.dashboard import figures, widgets
from lvdask.dashboard.page import Controls, Page, View
from lvdask.dashboard.scene import Scene, SceneBuilder, compute_side_lengths
from lvdask.dashboard.shapes.options import MAX_MATCHES, SCOPES
from lvdask.dashboard.widgets import models
from lvdask.plot.shapes import format_origin, render_thumbnail
from lvdask.plot.style import get_label_color

_HEIGHT = 440
_MAX_TABLE_ROWS = 5000
_COLUMNS = ("shape", "level", "points", "area", "volume", "x", "y", "z")
_COLUMN_COUNT, _IMAGE_SIZE, _CAPTION_HEIGHT = 6, 200, 0.24
_MAX_TRIANGLES = 1_000_000
_MAX_POINTS = 20_000
_QUERY_COLOR, _MATCH_COLOR = (233, 180, 86), (86, 180, 233)


def build_layout(page: Page) -> pn.Column:
    """Add the views, and return their layout."""
    app: Any = page.explorer

    @functools.lru_cache(1)
    def load_meshes(rows: tuple[int, ...]) -> list[xr.Dataset]:
        return [to_cpu(mesh) for mesh in app.index.shapes[list(rows)]]

    levels, table = page.add_view(LevelsView(page)), page.add_view(TableView(page))
    options = page.add_view(QueryControls(page))
    matches = page.add_view(MatchesView(page, load_meshes))
    location = page.add_view(LocationView(page, load_meshes))
    return pn.Column(
        widgets.create_row(levels.panel, table.panel, location.panel),
        widgets.create_card(options.panel, matches.panel),
        sizing_mode="stretch_width",
    )


def _get_result_rows(app: Any) -> tuple[int, ...]:
    return (app.shape, *app.matches.index.tolist())


def _concatenate_rows(rows: list[Any]) -> dict[str, Any]:
    return {key: [row[key][0] for row in rows] for key in rows[0]}


class LevelsView(View):
    """The similarity of levels. A tap chooses the level of its column."""

    def __init__(self, page: Page) -> None:
        super().__init__(page)
        self._figure, self._figure_key = models.Column(align="center"), None
        self._marker = figures.create_source("level-ring", "at")
        heading = widgets.create_heading(
            "Similarity of levels", "tap a level; dots mark representatives"
        )
        self.panel = widgets.create_card(heading, self._figure, width=470, height=_HEIGHT)

    def get_dependencies(self) -> Any:
        """Return the volume and the level."""
        return self.app.source, self.app.level

    def compute_content(self) -> Any:
        """Return the map if it is new, and the marker's position, or None without levels."""
        if (matrix := self.app.similarity) is None:
            return None, None
        plot, levels = None, matrix["level"].values
        if self._figure_key != self.app.source:
            self._figure_key = self.app.source
            plot = figures.render_figure(lv.plot.level_similarity(matrix), 460, 400)
            plot.name, plot.title.visible = "levels-map", False
            figures.on_tap(self.page, plot, "Searching", self._handle_tap)
            self._scale = plot.x_range.end + 0.5  # a large matrix is downsampled
        return plot, np.flatnonzero(levels == self.app.level) * self._scale / len(levels)

    def draw_content(self, content: Any) -> None:
        """Replace the map, and mark the level."""
        plot, positions = content
        self.panel.visible = positions is not None
        if plot is not None:
            style = {"size": 13, "line_color": "white", "line_width": 2.5}
            plot.scatter("at", "at", source=self._marker, fill_color=get_label_color(1), **style)
            self._figure.children = [plot]
        self._marker.data = {"at": [] if positions is None else positions.tolist()}

    def _handle_tap(self, x: float, y: float) -> None:
        levels = self.app.similarity["level"].values
        self.app.set_level(
            levels[np.clip(round(x * len(levels) / self._scale), 0, len(levels) - 1)]
        )


class TableView(Controls):
    """The shapes of a volume. Tapping a row makes it the query."""

    def __init__(self, page: Page) -> None:
        super().__init__(page)
        self._rows = figures.create_source("shapes", *_COLUMNS)
        self._rows.selected.on_change("indices", self._handle_row_selection)
        float_format = models.ScientificFormatter(precision=3, power_limit_high=5, nan_format="")
        integer_format = models.NumberFormatter(format="0")
        columns = [
            models.TableColumn(
                field=name,
                title=name,
                formatter=integer_format if name in ("shape", "points") else float_format,
            )
            for name in _COLUMNS
        ]
        table = models.DataTable(
            source=self._rows, columns=columns, index_position=None, height=_HEIGHT - 100,
            width=None, sizing_mode="stretch_width",
        )  # fmt: skip
        # By number, since a source's name may be empty.
        self._sources = models.Select(title="Volume", width=240)
        self._sources.options = [(str(k), name) for k, name in enumerate(self.app.sources)]
        page.on_change(self._sources, "Drawing", lambda k: self.app.show(self.app.sources[int(k)]))
        all_levels_button = page.create_button(
            "All levels", "Listing", lambda: self.app.set_level(None)
        )
        self._heading = widgets.create_heading("Shapes")
        self.panel = widgets.create_card(
            self._heading,
            widgets.create_controls(self._sources, all_levels_button),
            pn.pane.Bokeh(table, sizing_mode="stretch_width", margin=(0, 6)),
            height=_HEIGHT,
            min_width=470,
        )
        self._table_key: Any = None

    def get_dependencies(self) -> Any:
        """Return the volume, the level and the query."""
        return self.app.source, self.app.level, self.app.shape

    def compute_content(self) -> Any:
        """Return the largest shapes in index order, the total count, and the dependencies."""
        table = self.app.table
        return (
            table.nlargest(_MAX_TABLE_ROWS, "points").sort_index(),
            len(table),
            *self.get_dependencies(),
        )

    def draw_content(self, content: Any) -> None:
        """Fill the table, and mark the query."""
        table, count, source, level, shape = content
        if self._table_key != (source, level):  # new data would undo the user's sorting
            self._table_key, listed = (source, level), table.reset_index()
            self._rows.selected.indices = []
            self._rows.data = {name: listed[name].to_numpy() for name in _COLUMNS}
        self._rows.selected.indices = np.flatnonzero(table.index == shape).tolist()
        self._sources.value = str(self.app.sources.index(source))
        detail = f"{count:,}" + ("" if level is None else f" at level {level:.4g}")
        detail += (
            f"; the largest {_MAX_TABLE_ROWS:,} are listed"
            if count > _MAX_TABLE_ROWS
            else "; tap one"
        )
        self._heading.text = widgets.format_heading("Shapes", detail)

    def _handle_row_selection(self, attr: str, old: Any, new: Any) -> None:
        if len(new):
            self.page.submit_action(
                "Searching", self.app.query, int(self._rows.data["shape"][new[0]])
            )


class QueryControls(Controls):
    """The query and its options."""

    def __init__(self, page: Page) -> None:
        super().__init__(page)
        app = self.app
        self._shape = widgets.create_spinner("Query", 90, 0, 0, high=len(app.index) - 1)
        self._k = widgets.create_spinner("Matches", 70, 1, 1, high=MAX_MATCHES)
        self._scope = widgets.create_radio_buttons(["All volumes", "Its own", "The others"])
        self._distinct = widgets.create_radio_buttons(["Each object once", "Every level"])
        self._scope.visible = len(app.sources) > 1
        page.on_change(self._shape, "Searching", app.query)
        page.on_change(self._k, "Searching", lambda k: app.query(k=k))
        page.on_change(self._scope, "Searching", lambda k: app.query(scope=SCOPES[k]))
        page.on_change(self._distinct, "Searching", lambda k: app.query(distinct=k == 0))
        self.panel = widgets.create_controls(self._shape, self._k, self._scope, self._distinct)

    def get_dependencies(self) -> Any:
        """Return the values of the controls."""
        return self.app.shape, self.app.k, SCOPES.index(self.app.scope), int(not self.app.distinct)

    def draw_content(self, content: Any) -> None:
        """Set the controls."""
        self._shape.value, self._k.value, self._scope.active, self._distinct.active = content


class MatchesView(View):
    """Thumbnails of the query and its matches. A tap makes one the query."""

    def __init__(self, page: Page, load_meshes: Any) -> None:
        super().__init__(page)
        self._load_meshes = load_meshes
        self._plot = plot = figures.create_figure(
            "matches", False, width=_COLUMN_COUNT * _IMAGE_SIZE, height=_IMAGE_SIZE,
            x_range=(0, _COLUMN_COUNT), y_range=(-1, 0), min_border=0,
        )  # fmt: skip
        self._images = figures.add_image(plot, "match-pixels")
        self._captions = figures.create_source("match-captions", "x", "y", "text")
        plot.text(
            "x", "y", "text", source=self._captions, anchor="top_center", text_align="center",
            text_font_size="13px", text_color=figures.TEXT_COLOR,
        )  # fmt: skip
        figures.on_tap(page, plot, "Searching", self._handle_tap)
        self.panel = figures.create_pane(plot)

    def get_dependencies(self) -> Any:
        """Return the query and its matches."""
        return _get_result_rows(self.app)

    def compute_content(self) -> Any:
        """Return the thumbnails, and their captions."""
        rows, images, captions = _get_result_rows(self.app), [], []
        annotations = ["query", *(f"{cosine:.2f}" for cosine in self.app.matches["similarity"])]
        for k, mesh in enumerate(self._load_meshes(rows)):
            left = k % _COLUMN_COUNT
            top = -(k // _COLUMN_COUNT) * (1 + _CAPTION_HEIGHT) - _CAPTION_HEIGHT
            window = (left + 0.03, left + 0.97), (top - 0.94, top)
            images.append(
                figures.to_image_data(render_thumbnail(mesh, _IMAGE_SIZE, k == 0)[::-1], window)
            )
            text = f"shape {rows[k]}: {annotations[k]}\n{format_origin(mesh.attrs)}"
            captions.append(
                {"x": [left + 0.5], "y": [top + _CAPTION_HEIGHT - 0.02], "text": [text]}
            )
        return _concatenate_rows(images), _concatenate_rows(captions)

    def draw_content(self, content: Any) -> None:
        """Replace the thumbnails."""
        self._images.data, self._captions.data = content
        height = -(-len(content[0]["x"]) // _COLUMN_COUNT) * (1 + _CAPTION_HEIGHT)
        self._plot.height = round(height * _IMAGE_SIZE)
        figures.set_window(self._plot, ((0, _COLUMN_COUNT), (-height, 0)))

    def _handle_tap(self, x: float, y: float) -> None:
        k = int(-y / (1 + _CAPTION_HEIGHT)) * _COLUMN_COUNT + int(x)
        rows = _get_result_rows(self.app)
        if 0 <= k < len(rows):
            self.app.query(rows[k])


class LocationView(View):
    """The query and its matches in their volume, among a dot for each other shape."""

    def __init__(self, page: Page, load_meshes: Any) -> None:
        super().__init__(page)
        self._load_meshes, self._scene = load_meshes, Scene("locations", _HEIGHT - 40)
        self._heading = widgets.create_heading("Locations")
        self.panel = widgets.create_card(self._heading, self._scene, height=_HEIGHT)

    def get_dependencies(self) -> Any:
        """Return the volume, the query and its matches."""
        return self.app.source, _get_result_rows(self.app)

    def compute_content(self) -> Any:
        """Return the content of the scene, and its heading."""
        app, rows = self.app, _get_result_rows(self.app)
        table = app._table[app._table["source"] == app.source]
        low, high = (
            np.asarray(table[[f"{a}_{end}" for a in "xyz"]].agg(end)) for end in ("min", "max")
        )
        spans = np.where(high > low, high - low, (high - low).max() or 1.0)
        shapes = app.index.shapes
        space = shapes._spaces[shapes._table["_space"][table.index[0]]]
        sides = compute_side_lengths(spans, space.units) * [1, 1, -1 if space.down else 1]
        titles = list(map(widgets.format_with_units, space.names, space.units))
        builder = SceneBuilder(titles, low, low + spans, sides)
        dots = table[list("xyz")].to_numpy()[:: len(table) // _MAX_POINTS + 1]
        builder.add_points((dots - low) / spans, np.full(dots.shape, 150), 3)
        local_ranks = [k for k, row in enumerate(rows) if row in table.index]
        for k in local_ranks:
            mesh, color = self._load_meshes(rows)[k], _MATCH_COLOR if k else _QUERY_COLOR
            positions = (mesh["vertices"].values - low) / spans
            if mesh.sizes["face"] * len(local_ranks) <= _MAX_TRIANGLES:
                builder.add_surface(
                    positions, mesh["normals"].values * spans, mesh["faces"].values, color
                )
            else:
                positions = positions[:: len(positions) // _MAX_POINTS + 1]
                builder.add_points(positions, np.tile(color, (len(positions), 1)), 2)
        detail = f"{sum(k > 0 for k in local_ranks)} of {len(rows) - 1} matches are in this volume"
        return builder.content, widgets.format_heading("Locations", detail)

    def draw_content(self, content: Any) -> None:
        """Send the scene."""
        self._scene.content, self._heading.text = content
