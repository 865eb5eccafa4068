"""Shapes, the connected components of isosurfaces: extraction, encoding and search."""

from lvdask.shapes.collection import Shapes
from lvdask.shapes.extract import extract_shapes

__all__ = ["Shapes", "extract_shapes"]
