"""Transferring the labels of a sample to other rows."""

import numpy as np

from lvdask.core.devices import Array, get_array_module
from lvdask.latent.nearest import find_nearest_centroids
from lvdask.latent.rows import RowFunction


def to_unit_directions(rows: Array) -> Array:
    """Return the rows scaled to unit length; a zero row becomes NaN."""
    xp = get_array_module(rows)
    with np.errstate(invalid="ignore"):
        rows = rows / xp.abs(rows.astype(np.float64)).max(axis=1, keepdims=True)
        return rows / xp.linalg.norm(rows, axis=1, keepdims=True)


def label_normalised_rows(rows: Array, classifier: RowFunction) -> Array:
    """Apply `classifier` to the rows scaled to unit length."""
    return classifier(to_unit_directions(rows))


def label_by_nearest_reference(
    rows: Array, references: np.ndarray, labels: np.ndarray, radii: np.ndarray
) -> Array:
    """Return the label of each row's nearest reference row, or -1 beyond that one's radius."""
    xp = get_array_module(rows)
    if len(references) == 0:
        return xp.full(len(rows), -1, np.int32)
    index, squares = find_nearest_centroids(rows, references)
    within = (index >= 0) & (squares <= xp.asarray(radii**2)[index])
    return xp.where(within, xp.asarray(labels)[index], -1).astype(np.int32)
