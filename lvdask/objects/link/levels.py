"""Linking of shapes that are the same object at consecutive isolevels."""

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

_BOUNDS = [f"{axis}_{end}" for end in ("min", "max") for axis in "xyz"]
_MIN_SIZE_RATIO = 0.25  # of the smaller to the larger bounding box diagonal
_CONTAINMENT_TOLERANCE = 0.1  # as a fraction of the smaller diagonal
_LEVEL_SPACING = 10.0  # in the k-d tree; over twice any distance between normalised boxes


def link_across_levels(table: pd.DataFrame) -> np.ndarray:
    """Return for each shape the index of the first row of its object.

    Shapes of one source at consecutive levels are linked if their bounding boxes are mutual nearest
    neighbours and the larger contains the smaller. Where an object splits, one part continues it.
    """
    if not len(table) or not {"source", "level", "cavity", *_BOUNDS} <= set(table):
        return np.arange(len(table))
    table = table.reset_index(drop=True)
    valid_rows = table[np.isfinite(table[["level", *_BOUNDS]].to_numpy(float)).all(axis=1)]
    volumes = valid_rows.groupby(["source", "cavity"], dropna=False)
    # Normalise each axis separately, since their units may differ.
    low = volumes[_BOUNDS[:3]].transform("min").to_numpy(float)
    spans = volumes[_BOUNDS[3:]].transform("max").to_numpy(float) - low
    boxes = valid_rows[_BOUNDS].to_numpy(float) - np.tile(low, 2)
    boxes /= np.tile(np.where(spans > 0, spans, 1), 2)
    # Consecutive levels of a volume differ by one step, and different volumes by more.
    steps = (
        valid_rows.groupby(["source", "cavity", "level"], dropna=False).ngroup() + volumes.ngroup()
    )
    links = valid_rows.index.to_numpy()[_match_boxes(boxes, steps.to_numpy(float))]
    graph = coo_array((np.ones(links.shape[1]), tuple(links)), (len(table),) * 2)
    components = connected_components(graph, directed=False)[1]
    return np.unique(components, return_index=True)[1][components]


def _match_boxes(boxes: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return the (2, link) indices of the matching normalised `boxes` at consecutive `steps`."""
    tree = KDTree(np.column_stack([boxes, _LEVEL_SPACING * steps]))
    up, down = (
        tree.query(
            np.column_stack([boxes, _LEVEL_SPACING * to]), distance_upper_bound=_LEVEL_SPACING / 2
        )[1]
        for to in (steps + 1, steps - 1)
    )
    below = np.flatnonzero(np.append(down, -1)[up] == np.arange(len(boxes)))
    pairs = boxes[links := np.stack([below, up[below]])]
    sides = pairs[..., 3:] - pairs[..., :3]
    overlap = pairs[..., 3:].min(axis=0) - pairs[..., :3].max(axis=0)
    small, large = np.sort(np.linalg.norm(sides, axis=2), axis=0)
    is_contained = (overlap >= sides.min(axis=0) - _CONTAINMENT_TOLERANCE * small[:, None]).all(
        axis=1
    )
    return links[:, is_contained & (small >= _MIN_SIZE_RATIO * large)]
