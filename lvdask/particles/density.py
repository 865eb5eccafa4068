"""Estimating the relative number density of each cluster of particles."""

import numpy as np
import pandas as pd
import xarray as xr
from pykdtree.kdtree import KDTree

from lvdask.core.devices import to_cpu
from lvdask.core.sampling import sample_rows
from lvdask.datamodel.particles import DIM, get_axis_names
from lvdask.parallel.scheduling import compute_with_progress

_SAMPLE_SIZE = 50_000
_NEIGHBOUR_COUNT = 8


def estimate_cluster_densities(ds: xr.Dataset) -> pd.Series:
    """Return the median number density for each value of ``label``, relative to the lowest.

    Densities are k-nearest-neighbour estimates in a sample; clusters absent from it are omitted.
    """
    axes = get_axis_names(ds)
    columns = xr.Dataset({name: ds[name].variable for name in (*axes, "label")})
    rows = sample_rows(ds.sizes[DIM], _SAMPLE_SIZE, 0)
    (sample,) = compute_with_progress("comparing densities", to_cpu(columns.isel({DIM: rows})))
    points = np.column_stack([sample[axis] for axis in axes]).astype(np.float64)
    is_valid = np.isfinite(points).all(axis=1) & (sample["label"].values >= 0)
    if is_valid.sum() < 2:
        return pd.Series([], dtype=float)
    points = points[is_valid] - points[is_valid].min(axis=0)
    points /= points.max() or 1.0  # pykdtree does not handle extreme magnitudes
    distances = KDTree(points).query(points, k=min(_NEIGHBOUR_COUNT + 1, len(points)))[0][:, -1]
    medians = pd.Series(distances).groupby(sample["label"].values[is_valid]).median()
    return (medians.max() / medians) ** len(axes)
