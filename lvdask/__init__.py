"""Find features in particle and volume data too big for one machine."""

import importlib
from typing import Any

from lvdask import accessor as accessor
from lvdask.core.version import VERSION

__version__ = VERSION

# Each name is imported when first used, which defers the imports of large libraries.
_SUBPACKAGES = ("datasets", "insitu", "plot")
_MODULE_BY_NAME = {
    "Autoencoder": "latent.autoencoder",
    "ClusterTree": "latent.tree",
    "DeviceError": "core.errors",
    "InputError": "core.errors",
    "KMeans": "latent.kmeans.estimator",
    "LazyMesh": "surfaces",
    "LvdaskError": "core.errors",
    "ParameterStudy": "latent.study.api",
    "PatchAutoencoder": "particles.autoencoder",
    "ShapeAutoencoder": "shapes.autoencoder",
    "ShapeIndex": "shapes.index",
    "Shapes": "shapes",
    "Voxel2Vec": "volumes",
    "as_particles": "datamodel.particles",
    "association": "volumes",
    "cluster_surface": "particles.gridding",
    "count_features": "particles.counting",
    "encode_grid": "particles.gridding",
    "explore": "dashboard",
    "export": "io.export.api",
    "extract_shapes": "shapes",
    "isosurface": "surfaces",
    "isosurface_similarity": "shapes.similarity",
    "load": "loading",
    "measure": "objects.measure.particles",
    "open_particle_series": "io.particles.reader",
    "open_particles": "io.particles.reader",
    "open_volume": "io.volumes.reader",
    "progress": "parallel.scheduling",
    "project": "latent.projection",
    "rank_variables": "volumes",
    "representative_steps": "volumes",
    "save": "storage.format",
    "scratch": "storage.scratch",
    "separate": "objects.label.particles",
    "study_parameters": "latent.study.api",
    "tile": "neighbors.spatial_sort",
    "to_cpu": "core.devices",
    "to_dataframe": "datamodel.particles",
    "to_gpu": "core.devices",
    "to_pyvista": "io.export.api",
    "track": "particles.tracking.api",
}

__all__ = sorted([*_MODULE_BY_NAME, *_SUBPACKAGES])


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"lvdask.{name}")
    if name in _MODULE_BY_NAME:
        return getattr(importlib.import_module(f"lvdask.{_MODULE_BY_NAME[name]}"), name)
    raise AttributeError(f"module 'lvdask' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
