"""The cluster tree and the latent projection."""

from typing import Any

import numpy as np
import pandas as pd

from lvdask.dashboard import figures, widgets
from lvdask.dashboard.page import Controls, Page
from lvdask.dashboard.widgets import models
from lvdask.parallel.scheduling import compute_with_progress
from lvdask.plot.raster import labels_to_rgb
from lvdask.plot.style import get_label_color

_HEIGHT = 234
_METHODS = {"pca": "PCA", "tsne": "t-SNE", "umap": "UMAP"}


class TreeView(Controls):
    """The tree, with its leaves on one level, and the controls of the selected node."""

    def __init__(self, page: Page) -> None:
        super().__init__(page)
        plot = figures.create_figure(
            "tree", False, height=_HEIGHT, sizing_mode="stretch_width", x_range=(0, 1)
        )
        plot.y_range = models.Range1d(-0.36, 1.14)
        self._links = figures.create_source("links", "xs", "ys")
        columns = ("node", "x", "y", "color", "size", "ring", "text", "dx", "dy", "side", "tooltip")
        self._nodes = figures.create_source("nodes", *columns)
        plot.multi_line("xs", "ys", source=self._links, color="#aab2ba", line_width=1.5)
        plot.scatter(
            "x", "y", size="ring", source=self._nodes, fill_color="white",
            line_color=figures.TEXT_COLOR, line_width=2,
        )  # fmt: skip
        dots = plot.scatter("x", "y", size="size", color="color", source=self._nodes)
        plot.text(
            "x", "y", "text", x_offset="dx", y_offset="dy", text_align="side", source=self._nodes,
            text_baseline="top", text_font_size="12px", text_color=figures.TEXT_COLOR,
        )  # fmt: skip
        plot.add_tools(models.HoverTool(renderers=[dots], tooltips="@tooltip"))
        figures.on_tap(page, plot, "Selecting", self._handle_tap)

        k = widgets.create_spinner("", 58, 2, 2, css_classes=["k"])
        self._name = widgets.create_text_input("", 104, placeholder="name")
        self._heading = widgets.create_heading("Cluster tree")
        self._name_key: Any = None
        controls = widgets.create_controls(
            page.create_button(
                "Split into", "Splitting", lambda: self.app.split(k.value), button_type="primary"
            ),
            k,
            page.create_button("Auto", "Splitting", lambda: self.app.split("auto")),
            page.create_button("Revoke", "Revoking", self.app.revoke),
            self._name,
            page.create_button(
                "Name", "Naming", lambda: self.app.rename(self._name.value_input.strip())
            ),
        )
        self.panel = widgets.create_card(
            self._heading, figures.create_pane(plot), controls, min_width=410
        )

    def get_dependencies(self) -> Any:
        """Return the step, the selected node and every node's name."""
        return self.app.step, self.app.node, self.app.tree.table["name"].to_dict()

    def compute_content(self) -> Any:
        """Return the table of nodes, with their positions, and the selected node."""
        return _compute_tree_layout(self.app.tree).assign(count=self.app.sizes), self.app.node

    def draw_content(self, content: Any) -> None:
        """Redraw the tree."""
        table, selected = content
        fraction = table["count"] / max(table["count"].max(), 1)
        size, is_leaf = 11 + 13 * np.sqrt(fraction), ~table.index.isin(table["parent"])
        names = [name or f"{node}" for node, name in table["name"].items()]
        max_label_length = max(56 // is_leaf.sum(), 3)  # characters under a leaf
        percentages = [f"{part:.0%}" if part >= 0.0095 else f"{part:.1%}" for part in fraction]
        self._nodes.data = {
            "node": table.index.tolist(),
            **{axis: table[axis].tolist() for axis in "xy"},
            "color": [get_label_color(node) for node in table.index],
            "size": size.tolist(),
            "ring": np.where(table.index == selected, size + 8, 0).tolist(),
            "text": [
                f"{_truncate_name(name, max_label_length)}\n{part}"
                if is_leaf_node
                else _truncate_name(name, 20)
                for name, part, is_leaf_node in zip(names, percentages, is_leaf, strict=True)
            ],
            "dx": np.where(is_leaf, 0, size / 2 + 7).tolist(),
            "dy": np.where(is_leaf, size / 2 + 7, -16).tolist(),
            "side": np.where(is_leaf, "center", "left").tolist(),
            "tooltip": [
                f"{a}: {n:,} particles" for a, n in zip(names, table["count"], strict=True)
            ],
        }
        children = table[table["parent"] >= 0]
        parents = table.loc[children["parent"]]
        self._links.data = {
            "xs": np.column_stack([parents["x"], children["x"], children["x"]]).tolist(),
            "ys": np.column_stack([parents["y"], parents["y"], children["y"]]).tolist(),
        }
        name, count = table.loc[selected, ["name", "count"]]
        if self._name_key != (selected, name):
            widgets.set_text(self._name, name)
        self._name_key = selected, name
        detail = f"node {selected}{f' ({name})' if name else ''}: {count:,} particles"
        self._heading.text = widgets.format_heading("Cluster tree", detail)

    def _handle_tap(self, x: float, y: float) -> None:
        table = _compute_tree_layout(self.app.tree)
        distance = np.hypot(3 * (table["x"] - x), table["y"] - y)  # the figure is wide
        if distance.min() < 0.3:
            self.app.select(int(distance.idxmin()))


class ProjectionView(Controls):
    """A sample of the latent vectors in a plane, with the selected node in colour, and a lasso."""

    def __init__(self, page: Page) -> None:
        super().__init__(page)
        self._plot = plot = figures.create_figure(
            "projection", height=_HEIGHT, sizing_mode="stretch_width"
        )
        plot.axis.major_label_text_font_size, plot.axis.major_tick_line_color = "0px", None
        self._projected = figures.create_source("projected", "x", "y")
        self._highlighted = figures.create_source("highlighted", "x", "y", "color")
        style = {"size": 3.5, "line_color": None}
        dots = plot.scatter("x", "y", source=self._projected, fill_color="#d5d9dd", **style)
        dots.nonselection_glyph = None
        plot.scatter(
            "x", "y", source=self._highlighted, fill_color="color", fill_alpha=0.8, **style
        )
        plot.add_tools(lasso := models.LassoSelectTool(renderers=[dots], continuous=False))
        plot.toolbar.active_drag = lasso
        self._projected.selected.on_change("indices", self._handle_lasso)
        self._rows, self._points = np.empty(0, int), None

        self._method = widgets.create_radio_buttons(_METHODS.values())
        page.on_change(self._method, "Projecting", lambda k: self.app.project(list(_METHODS)[k]))
        clear = page.create_button("Clear lasso", "Selecting", lambda: self.app.lasso([]))
        self._heading = widgets.create_heading("Latent space")
        controls = widgets.create_controls(self._method, clear)
        self.panel = widgets.create_card(self._heading, figures.create_pane(plot), controls)

    def get_dependencies(self) -> Any:
        """Return the step, the method, the selected leaves and the lasso."""
        app = self.app
        return app.step, app.method, app._list_leaves(app.node), app.lassoed.tobytes()

    def compute_content(self) -> Any:
        """Return the projection, its labels, and which of its points are selected."""
        app = self.app
        points, rows = app.projection, app.projection["row"].to_numpy()
        (labels,) = compute_with_progress("drawing", app._compute_labels()[0][rows])
        if lassoed := len(app.lassoed):
            return points, labels, np.isin(rows, app.lassoed), lassoed
        return points, labels, np.isin(labels, app._list_leaves(app.node)), 0

    def draw_content(self, content: Any) -> None:
        """Redraw the points."""
        points, labels, selected, lassoed = content
        x, y = (points.to_numpy() / (np.abs(points.to_numpy()).max() or 1)).T.astype(np.float32)
        if points is not self._points:
            self._projected.data = {"x": x, "y": y}
            self._points, self._rows = points, points["row"].to_numpy()
        colors = figures.to_hex_colors(labels_to_rgb(labels[selected]))
        self._highlighted.data = {"x": x[selected], "y": y[selected], "color": colors}
        self._projected.selected.indices = []
        self._method.active = list(_METHODS).index(points.name)
        title = _METHODS[points.name]
        figures.label_axes(self._plot, f"{title} 1", f"{title} 2")
        detail = f"{lassoed:,} in the lasso" if lassoed else f"{len(x):,} particles; drag to lasso"
        self._heading.text = widgets.format_heading("Latent space", detail)

    def _handle_lasso(self, attr: str, old: Any, new: Any) -> None:
        if len(new):
            self.page.submit_action("Selecting", self.app.lasso, self._rows[list(new)])


def _compute_tree_layout(tree: Any) -> pd.DataFrame:
    """Return the table of a tree with x and y in [0, 1]: leaves at y = 0, the root on top."""
    positions: dict[int, tuple[float, int]] = {}
    slots = iter((np.arange(len(tree.leaves)) + 0.5) / len(tree.leaves))

    def assign_position(node: int) -> tuple[float, int]:
        children = [assign_position(child) for child in tree.children(node)]
        if children:
            positions[node] = (
                (children[0][0] + children[-1][0]) / 2,
                1 + max(y for _, y in children),
            )
        else:
            positions[node] = next(slots), 0
        return positions[node]

    height = assign_position(tree.root)[1]
    table = tree.table.join(pd.DataFrame.from_dict(positions, orient="index", columns=["x", "y"]))
    return table.assign(y=table["y"] / height if height else 0.5)


def _truncate_name(name: str, max_length: int) -> str:
    return name if len(name) <= max_length else name[: max_length - 1] + "…"
