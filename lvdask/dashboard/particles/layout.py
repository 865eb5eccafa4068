"""The page layout of the particle views."""

import panel as pn

from lvdask.dashboard.page import Page
from lvdask.dashboard.particles.clusters import ProjectionView, TreeView
from lvdask.dashboard.particles.spatial_views import ImageView, OverlayView, SceneView
from lvdask.dashboard.particles.tools import GroupsView, ToolsView, TrackView
from lvdask.dashboard.widgets import create_row


def build_layout(page: Page) -> pn.Column:
    """Add the views, the fastest first, and return their layout."""
    tree = page.add_view(TreeView(page))
    is_3d = len(tree.app._frame.axes) == 3
    scene = page.add_view(SceneView(page)).panel if is_3d else None
    projection, image = page.add_view(ProjectionView(page)), ImageView(page)
    tools = page.add_view(ToolsView(page, image))
    page.add_view(OverlayView(page, image))
    page.add_view(image)
    top = [tree.panel, projection.panel, tools.panel]
    for card in top:
        card.height = 308
    return pn.Column(
        create_row(*top),
        create_row(scene, image.panel),
        page.add_view(GroupsView(page)).panel,
        page.add_view(TrackView(page)).panel,
        sizing_mode="stretch_width",
    )
