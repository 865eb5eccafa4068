"""The dashboard of a collection of shapes."""

from lvdask.dashboard.shapes.explorer import ShapeExplorer, open_explorer

__all__ = ["ShapeExplorer", "open_explorer"]
