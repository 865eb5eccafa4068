"""The page layout of the volume views: one tab per result."""

from typing import Any

import panel as pn

from lvdask.dashboard import widgets
from lvdask.dashboard.page import Page
from lvdask.dashboard.volumes.selectors import HEIGHT, AssociationView, FeaturesView, SimilarityView
from lvdask.dashboard.volumes.spatial_views import (
    FieldLayer,
    LabelLayer,
    PositionSlider,
    SliceView,
    SurfaceView,
    VariableSelect,
)
from lvdask.dashboard.widgets import create_row

_SCENE_HEIGHT = HEIGHT - 34


def build_layout(page: Page) -> pn.Column:
    """Add the views of the available results, and return their layout."""
    app: Any = page.explorer
    tab_specs = {
        "Values": (_build_values_tab, app.n_blocks > 0),
        "Features": (_build_features_tab, app.features is not None),
        "Steps": (_build_steps_tab, app.association is not None),
    }
    builders = {title: build for title, (build, is_available) in tab_specs.items() if is_available}
    tabs, sliders = widgets.create_radio_buttons(builders), {}
    for dim in app._axes.nonspatial_dims:
        sliders[dim] = page.add_view(PositionSlider(page, dim, "step")).panel
    panels = []
    for k, build in enumerate(builders.values()):
        with page.defer_while_hidden(lambda k=k: tabs.active == k):  # type: ignore[misc]
            panels.append(pn.Column(*build(page, app), sizing_mode="stretch_width"))

    def switch_tab(attr: str, old: Any, new: int) -> None:
        for k, panel in enumerate(panels):
            panel.visible = k == new
        if "Steps" in builders:  # in that tab the matrix selects the steps
            sliders[app._comparison_dim].visible = list(builders)[new] != "Steps"

    switch_tab("active", None, 0)
    tabs.on_change("active", switch_tab)
    page.on_change(tabs, "Drawing", lambda k: None)
    for slider in sliders.values():
        slider.margin = (5, 0, 0, 0)
    top = create_row(widgets.create_controls(tabs), *sliders.values())
    return pn.Column(top, *panels, sizing_mode="stretch_width")


def _build_values_tab(page: Page, app: Any) -> list[Any]:
    selector = page.add_view(SimilarityView(page)).panel
    return (
        [selector]
        if app.volume is None
        else _build_spatial_rows(page, app, selector, FieldLayer(app), "values")
    )


def _build_features_tab(page: Page, app: Any) -> list[Any]:
    discs = page.add_view(FeaturesView(page))
    return _build_spatial_rows(
        page, app, discs.panel, LabelLayer(app), "features", discs.select_feature
    )


def _build_steps_tab(page: Page, app: Any) -> list[Any]:
    selector, dims, sides = page.add_view(AssociationView(page)).panel, app._axes.dims, []
    for side in range(0 if app.volume is None else 2):
        field, name = FieldLayer(app, side), f"side{side}"
        views: list[Any] = [SliceView(page, field, dims[2] if dims[2:] else None, f"{name}-slice")]
        if dims[2:]:
            views.insert(0, SurfaceView(page, field, f"{name}-3d", 290))
        sides.append(
            pn.Column(
                *(page.add_view(v).panel for v in views), sizing_mode="stretch_width", min_width=446
            )
        )
    has_several_variables = app.volume is not None and len(app.volume) > 1
    return [
        *([page.add_view(VariableSelect(page)).panel] if has_several_variables else []),
        create_row(selector, *sides),
    ]


def _build_spatial_rows(
    page: Page, app: Any, selector: Any, layer: Any, name: str, select_feature: Any = None
) -> list[Any]:
    """Return `selector` beside the 3-D view and above three slices, or in 2-D beside the map."""
    dims = app._axes.dims
    if len(dims) == 2:
        return [
            create_row(
                selector,
                page.add_view(SliceView(page, layer, None, f"{name}-0", select_feature)).panel,
            )
        ]
    slices = [
        page.add_view(SliceView(page, layer, dim, f"{name}-{k}", select_feature)).panel
        for k, dim in enumerate(dims[::-1])
    ]
    scene = page.add_view(SurfaceView(page, layer, f"{name}-3d", _SCENE_HEIGHT))
    return [create_row(selector, scene.panel), create_row(*slices)]
