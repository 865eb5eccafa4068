"""HoloViews figures of results."""

from lvdask.plot.insitu import forecast
from lvdask.plot.particles import clusters
from lvdask.plot.shapes import level_similarity, matches
from lvdask.plot.studies import study
from lvdask.plot.style import save_png
from lvdask.plot.surfaces import gallery, surface
from lvdask.plot.tracking import feature_counts, tracks
from lvdask.plot.volumes import (
    association,
    feature_layout,
    features,
    prediction,
    projection,
    similarity,
    transfer_function,
    variable_ranking,
    voxel_vectors,
)

__all__ = [
    "association",
    "clusters",
    "feature_counts",
    "feature_layout",
    "features",
    "forecast",
    "gallery",
    "level_similarity",
    "matches",
    "prediction",
    "projection",
    "save_png",
    "similarity",
    "study",
    "surface",
    "tracks",
    "transfer_function",
    "variable_ranking",
    "voxel_vectors",
]
