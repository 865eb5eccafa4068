"""The controls for colour, time, separating and tracking, and the results of the last two."""

import itertools
from typing import Any

import numpy as np

import lvdask as lv
from lvdask.core.errors import InputError
from lvdask.dashboard import figures, widgets
from lvdask.dashboard.page import Controls, Page, View
from lvdask.dashboard.particles.spatial_views import ImageView, sample_selection
from lvdask.dashboard.widgets import models
from lvdask.datamodel.particles import create_step_coords
from lvdask.plot.style import get_label_color

_MAX_TABLE_ROWS = 500


class ToolsView(Controls):
    """Colour, image axes, time step, separation and the tracked box."""

    def __init__(self, page: Page, image: ImageView) -> None:
        super().__init__(page)
        app, axes = self.app, self.app._frame.axes
        self._image = image
        self._color = page.on_change(
            widgets.create_select("Colour by", 220, app.colors), "Colouring", app.color_by
        )
        pairs = {
            f"{axes[a]} {axes[b]}": (a, b) for a, b in itertools.combinations(range(len(axes)), 2)
        }
        plane = widgets.create_select("Image axes", 116, pairs)
        page.on_change(plane, "Drawing", lambda name: image.set_view_axes(pairs[name]))

        self._eps = widgets.create_text_input("Link distance", 106, placeholder="auto")
        self._min_size = widgets.create_spinner("Smallest group", 106, 10, 1)
        separate = page.create_button("Separate", "Separating", self._separate_groups, width=116)
        rows = [
            widgets.create_controls(self._color, plane),
            widgets.create_controls(self._eps, self._min_size, separate),
        ]

        self._step_slider = widgets.create_slider(len(app.series), "step")
        self._time = widgets.create_heading("")
        self._centre = widgets.create_text_input("Box centre", 160, placeholder="tap the image")
        self._width = widgets.create_text_input("Width", 76, f"{app._frame.extent.max() / 10:.3g}")
        if len(app.series) > 1:
            page.on_change(
                self._step_slider, "Encoding the step", lambda step: app.go_to(int(step))
            )
            for text_input in (self._centre, self._width):
                page.on_change(text_input, "Placing the box", lambda text: self._handle_box_input())
            figures.on_tap(page, image.plot, "Placing the box", self._handle_tap)
            track = page.create_button("Track", "Tracking", self._track_box, width=92)
            rows += [
                widgets.create_controls(self._centre, self._width, track),
                self._time,
                self._step_slider,
            ]
        self.panel = widgets.create_card(widgets.create_heading("Tools"), *rows, width=364)

    def get_dependencies(self) -> Any:
        """Return the colours, the step and the box."""
        return self.app.colors, self.app.color, self.app.step, self.app.box

    def compute_content(self) -> Any:
        """Add the time of the step, if it has one."""
        time = create_step_coords([self.app.particles]).get("time")
        return (
            *self.get_dependencies(),
            "" if time is None else f"time {widgets.format_value(time[0])}",
        )

    def draw_content(self, content: Any) -> None:
        """Set the controls."""
        colors, color, step, box, time = content
        self._color.update(options=colors, value=color)
        widgets.set_slider(self._step_slider, min(step, self._step_slider.end))
        self._time.text = widgets.format_heading(f"Step {step} of {self._step_slider.end}", time)
        # Full precision, so that editing a width does not move the centre.
        text = "" if box is None else " ".join(f"{part:.12g}" for part in box[0])
        widgets.set_text(self._centre, text)
        if box is not None:
            widgets.set_text(self._width, f"{box[1]:.12g}")

    def _separate_groups(self) -> str:
        eps = widgets.parse_numbers(self._eps, 1)[0] if self._eps.value_input.strip() else None
        table = self.app.separate(eps, self._min_size.value)
        return f"Found {len(table):,} groups, linked within {self.app.groups.attrs['eps']:.4g}"

    def _handle_box_input(self) -> None:
        if self._centre.value_input.strip():
            centre = widgets.parse_numbers(self._centre, len(self.app._frame.axes))
            self.app.place_box(centre, *widgets.parse_numbers(self._width, 1))

    def _handle_tap(self, x: float, y: float) -> None:
        """Place the box, at the depth where it contains the most displayed particles."""
        frame = self.app._frame
        pair = list(self._image.pair)
        (width,) = widgets.parse_numbers(self._width, 1)
        points = sample_selection(self.app)[0] * frame.extent + frame.low
        centre = frame.low + frame.extent / 2
        centre[pair] = x, y
        points = points[(np.abs(points - centre)[:, pair] <= width / 2).all(axis=1)]
        for axis in set(range(len(centre))) - set(pair) if len(points) else ():
            depths = np.sort(points[:, axis])
            ends = np.searchsorted(depths, depths + width, "right")
            first = (ends - np.arange(len(depths))).argmax()
            centre[axis] = np.median(depths[first : ends[first]])
        place_rounded_box(self.app, centre, width)

    def _track_box(self) -> str:
        lost = self.app.track()["lost"]
        return f"Tracked through {int((~lost).sum())} of {lost.size} steps"


class GroupsView(View):
    """The table of the separated groups. Tapping a row places the box around that group."""

    def __init__(self, page: Page) -> None:
        super().__init__(page)
        self._rows = models.ColumnDataSource(name="groups")
        self._table = models.DataTable(
            source=self._rows,
            height=200,
            sizing_mode="stretch_width",
            index_position=None,
            reorderable=False,
            autosize_mode="none",
        )
        self._rows.selected.on_change("indices", self._handle_row_selection)
        self._heading = widgets.create_heading("Groups")
        self.panel = widgets.create_card(
            self._heading, figures.create_pane(self._table), visible=False
        )

    def get_dependencies(self) -> Any:
        """Return the identity of the table."""
        return id(self.app.table), self.app._revision

    def compute_content(self) -> Any:
        """Return the table, and the attributes of its groups."""
        return self.app.table, getattr(self.app.groups, "attrs", {})

    def draw_content(self, content: Any) -> None:
        """List the largest groups."""
        table, attrs = content
        self.panel.visible = table is not None
        if table is None:
            return
        listed = table.head(_MAX_TABLE_ROWS).reset_index()
        data = {f"column_{k}": column.to_numpy() for k, (_, column) in enumerate(listed.items())}
        self._rows.selected.indices = []
        self._rows.data = data | {
            "dot": ["●"] * len(listed),
            "color": [get_label_color(group) for group in listed["group"]],
        }
        dot = models.StringFormatter(text_color={"field": "color"})
        number = models.ScientificFormatter(precision=4, power_limit_high=7, nan_format="")
        self._table.columns = [
            models.TableColumn(field="dot", title="", width=24, formatter=dot)
        ] + [
            models.TableColumn(
                field=field, title=name, width=max(7 * len(name) + 16, 76), formatter=number
            )
            for field, name in zip(data, listed.columns, strict=True)
        ]
        detail = f"{len(table):,} in node {attrs['node']} at step {attrs['step']}"
        suffix = f"; the largest {len(listed)} are listed" * (len(listed) < len(table))
        self._heading.text = widgets.format_heading("Groups", detail + suffix)

    def _handle_row_selection(self, attr: str, old: Any, new: Any) -> None:
        if len(new):
            self.page.submit_action("Placing the box", self._place_group_box, new[0])

    def _place_group_box(self, row: int) -> None:
        app, group = self.app, self.app.table.iloc[row]
        if np.isnan(group["radius"]):
            raise InputError("this group spans the periodic box, so it has no centre")
        if app.step != app.groups.attrs["step"]:
            app.go_to(app.groups.attrs["step"])
        place_rounded_box(
            app, group[app._frame.axes].to_numpy(float), float(f"{4 * group['radius']:.2g}")
        )


class TrackView(View):
    """The figure of the last track."""

    def __init__(self, page: Page) -> None:
        super().__init__(page)
        self._figure = models.Row(align="center")
        self.panel = widgets.create_card(
            widgets.create_heading("Track"), self._figure, visible=False
        )

    def get_dependencies(self) -> Any:
        """Return the identity of the track."""
        return id(self.app.path), self.app._revision if self.app.path is not None else 0

    def compute_content(self) -> Any:
        """Return the figures of `lvdask.plot.tracks`, side by side."""
        views = [] if self.app.path is None else lv.plot.tracks(self.app.path)
        return [figures.render_figure(view, 290, 240) for view in views]

    def draw_content(self, content: Any) -> None:
        """Replace the figures."""
        self._figure.children, self.panel.visible = content, bool(content)


def place_rounded_box(app: Any, centre: np.ndarray, width: float) -> None:
    """Place the box, with `centre` rounded to about 1% of `width`."""
    digits = 2 - int(np.floor(np.log10(width))) if width > 0 else 0
    app.place_box([round(part, digits) for part in centre.tolist()], width)
