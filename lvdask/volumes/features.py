"""The result of `classify`: a labelled volume, a feature table and a 2-D layout."""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from lvdask.latent.projection import compute_embedding
from lvdask.volumes import graphs
from lvdask.volumes.clustering import Clustering, compute_distances, normalise_rows
from lvdask.volumes.fields import Fields
from lvdask.volumes.sizes import compute_cell_sizes
from lvdask.volumes.vocabulary import Vocabulary

_LAYOUT_AREA = 0.2
"""The fraction of the layout's square that the discs cover."""
_MAX_LAYOUT_ITERATIONS = 200


def create_feature_dataset(
    vocabulary: Vocabulary,
    clustering: Clustering,
    volume: Any,
    fields: Fields,
    scale: Mapping[Hashable, float] | None,
    seed: int,
) -> xr.Dataset:
    """Return the result of `lvdask.Voxel2Vec.classify`."""
    edges, codes, labels = vocabulary.edges, vocabulary.table.codes, clustering.labels
    cells = compute_cell_sizes(volume, fields, scale)
    if cells.error:
        warnings.warn(f"features get no physical volume: {cells.error}", stacklevel=3)
    voxels, sizes = graphs.measure_symbols(fields.trim(), edges, codes, cells.factors)[:, :-1]
    if not voxels.any():
        warnings.warn(
            "no voxel gets a label: all are missing, or hold values that the model was not fitted "
            "to, as in other units",
            stacklevel=3,
        )
    members = [np.flatnonzero(labels == k) for k in range(len(clustering.eps))]
    step_count = np.prod([fields.like.sizes[dim] for dim in fields.grid.pooled])
    table: dict[str, Any] = {
        "voxels": ([int(voxels[rows].sum()) for rows in members], {}),
        "symbols": ([len(rows) for rows in members], {}),
    }
    feature_sizes = np.array([sizes[rows].sum() / step_count for rows in members])
    if not cells.error:
        table["volume"] = (feature_sizes, cells.attrs)
    for k, name in enumerate(vocabulary.names):
        bins = np.array(vocabulary.get_bins(k))
        statistics = np.array(
            [
                _compute_value_statistics(bins[:, rows], voxels[rows], sizes[rows])
                for rows in members
            ]
        )
        for part, column in zip(("low", "median", "high"), statistics.T, strict=True):
            table[f"{name}_{part}"] = (column, vocabulary.get_attrs(k))
    directions, weights = normalise_rows(vocabulary.vectors), vocabulary.table.voxels
    means = np.array([np.average(directions[rows], 0, weights[rows]) for rows in members])
    layout = _compute_layout(normalise_rows(means), feature_sizes, seed)
    for name, column in zip(("layout_x", "layout_y", "layout_radius"), layout, strict=True):
        table[name] = (column, {})
    table.update(eps=(clustering.eps, {}), min_voxels=(clustering.min_voxels, {}))
    data = graphs.map_symbols(fields, edges, codes, np.append(labels, np.int32(-1)))
    label = fields.to_dataarray(data, "label", {"long_name": "feature, or -1 for none"})
    # Simulations often carry a coordinate called "volume"; table columns take precedence.
    label = label.drop_vars([name for name in [*table, "label"] if name in label.coords])
    return xr.Dataset(
        {"label": label, **{name: ("feature", *column) for name, column in table.items()}},
        {"feature": np.arange(len(members))},
        {"modularity": clustering.modularity, "variables": vocabulary.names},
    )


def _compute_value_statistics(
    bins: np.ndarray, voxels: np.ndarray, sizes: np.ndarray
) -> tuple[float, float, float]:
    """Return the minimum, size-weighted median and maximum of a feature, to the nearest bin."""
    low, middle, high = bins
    if not voxels.any():
        return np.nan, np.nan, np.nan
    weights = sizes if sizes.any() else voxels
    median = np.quantile(middle, 0.5, weights=weights, method="inverted_cdf")
    return low[voxels > 0].min(), median, high[voxels > 0].max()


def _compute_layout(means: np.ndarray, sizes: np.ndarray, seed: int) -> tuple[np.ndarray, ...]:
    """Return x, y and radius of each feature's disc: t-SNE, followed by overlap removal."""
    points = compute_embedding(means, "tsne", seed)
    points = (points - points.mean(axis=0)) / max(np.ptp(points, axis=0).max(), 1e-30)
    points += np.random.default_rng(seed).normal(0, 1e-6, points.shape)  # separates duplicates
    radii = np.sqrt(_LAYOUT_AREA / np.pi * sizes / (sizes.sum() or 1))
    min_distances = radii + radii[:, None]
    np.fill_diagonal(min_distances, 0)
    for _ in range(_MAX_LAYOUT_ITERATIONS):
        centre_distances = np.maximum(compute_distances(points, points), 1e-7)
        if (centre_distances >= min_distances).all():
            break
        repulsion = (1.1 * min_distances / centre_distances - 1).clip(0) / 2
        points = points + repulsion.sum(axis=1, keepdims=True) * points - repulsion @ points
    return *points.T, radii
