"""Linked views of results, for Jupyter and for ``lvdask explore``."""

from lvdask.dashboard.factory import explore

__all__ = ["explore"]
