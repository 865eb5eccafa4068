"""Triangle meshes, and the isosurfaces of chunked volumes."""

from lvdask.surfaces.lazy_mesh import LazyMesh, isosurface

__all__ = ["LazyMesh", "isosurface"]
