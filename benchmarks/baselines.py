"""The baseline patch descriptors of the particle paper, and a baseline tracker."""

import numpy as np
from scipy.spatial import KDTree

from benchmarks.particle_data import get_positions
from lvdask.datamodel.box import Box
from lvdask.particles.tracking.mean_shift import SEARCH_EXTENT, SearchWindow
from lvdask.particles.tracking.regions import track_regions


def _find_neighbour_pairs(ds, radius):
    position, side = get_positions(ds)
    tree = KDTree(position, boxsize=side)
    pairs = tree.sparse_distance_matrix(tree, radius, output_type="ndarray")
    return position, pairs["i"], pairs["j"]


def compute_neighbourhood_mean(ds, name, radius):
    """Return the mean of an attribute over each patch, as one column."""
    _, centre, neighbour = _find_neighbour_pairs(ds, radius)
    return (np.bincount(centre, ds[name].values[neighbour]) / np.bincount(centre))[:, None]


def compute_patch_pca(ds, name, radius):
    """Return the concatenated principal axes of each patch's (x, y, z, attribute) rows."""
    position, centre, neighbour = _find_neighbour_pairs(ds, radius)
    values = ds[name].values / np.ptp(ds[name].values)
    columns = [*((position[neighbour] - position[centre]) / (2 * radius)).T, values[neighbour]]
    patch_sizes = np.bincount(centre)
    columns = [column - (np.bincount(centre, column) / patch_sizes)[centre] for column in columns]
    covariance = np.array(
        [[np.bincount(centre, a * b) / patch_sizes for a in columns] for b in columns]
    )
    axes = np.linalg.eigh(covariance.T)[1][..., ::-1]
    axes *= np.sign(np.take_along_axis(axes, np.abs(axes).argmax(axis=1)[:, None], axis=1))
    return axes.transpose(0, 2, 1).reshape(len(axes), -1)


def track_raw_attributes(series, names, centres, widths):
    """Track as `lvdask.track` does, but on raw attributes; return (features, steps, 3) centres."""
    box = Box.from_attrs(series[0].attrs, 3)

    def gather_neighbourhoods(step, centres, half_widths):
        position, side = get_positions(series[step])
        values = np.column_stack([series[step][name] for name in names]).astype(float)
        centres = box.wrap(centres - box.origin)
        members = KDTree(position, boxsize=side).query_ball_point(
            centres, SEARCH_EXTENT * half_widths, np.inf
        )
        return [
            SearchWindow(box.to_minimum_image(position[rows] - centre) / half_width, values[rows])
            for rows, centre, half_width in zip(members, centres, half_widths, strict=True)
        ]

    results = track_regions(
        gather_neighbourhoods, centres, widths / 2, 0, [range(1, len(series))], min_similarity=0.4
    )
    return np.stack([step_centres for _, step_centres, _ in results], axis=1)
