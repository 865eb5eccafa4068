"""Small bodies inside a feature, such as an inclusion in a material.

A body is a subtree of the symbols' single-linkage tree whose voxels are mostly adjacent to each
other and have a sharp boundary. The peaks of a smooth field are contiguous too, but their embedding
distance to the surrounding voxels is no larger than that of any two neighbours.
"""

import numpy as np
import scipy.sparse as sp
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

_MIN_BOUNDARY_CONTRAST = 5
"""The mean embedding distance across a boundary, relative to the mean inside the feature."""


def find_bodies(
    distances: np.ndarray,
    pairs: sp.csr_array,
    voxels: np.ndarray,
    members: np.ndarray,
    sizes: tuple[float, float],
) -> list[tuple[np.ndarray, float]]:
    """Return the symbols of each body among `members`, and the distance that links them.

    `distances` and `pairs` hold the distance and the adjacent voxel count of each symbol pair, and
    `sizes` the minimum and maximum voxel count of a body.
    """
    n = len(members)
    if n < 2:
        return []
    tree = hierarchy.linkage(
        squareform(distances[np.ix_(members, members)], checks=False), "single"
    )
    # In leaf order each subtree is a contiguous range, so prefix sums give its totals.
    lengths = np.append(np.ones(n), tree[:, 3]).astype(int)
    starts = np.zeros_like(lengths)
    for branch, (a, b) in reversed(list(enumerate(tree[:, :2].astype(int), n))):
        starts[a], starts[b] = starts[branch], starts[branch] + lengths[a]
    order, stops = members[starts[:n].argsort()], starts + lengths

    def sum_subtrees(values: np.ndarray) -> np.ndarray:
        sums = np.append(0, values.cumsum())
        return sums[stops] - sums[starts]

    def sum_inside_and_across(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sums = np.pad(rows[:, order].cumsum(axis=0).cumsum(axis=1), (1, 0))
        inside = sums[stops, stops] - 2 * sums[starts, stops] + sums[starts, starts]
        return inside, sum_subtrees(rows.sum(axis=1)) - inside

    adjacency = (pairs + pairs.T)[order].toarray()
    inside, across = sum_inside_and_across(adjacency)
    steps_inside, steps_across = sum_inside_and_across(adjacency * distances[order])
    size = sum_subtrees(voxels[order])
    small = (size >= sizes[0]) & (size < min(sizes[1], size[-1] / 2))
    sharp = (
        steps_across * inside[-1] > _MIN_BOUNDARY_CONTRAST * steps_inside[-1] * across
    )  # the root is last
    candidates = np.flatnonzero(small & sharp & (inside > across))
    free, heights, bodies = np.ones(n, bool), np.append(np.zeros(n), tree[:, 2]), []
    for branch in candidates[np.argsort(across[candidates] / inside[candidates], kind="stable")]:
        if free[run := slice(starts[branch], stops[branch])].all():
            free[run] = False
            bodies.append((np.sort(order[run]), float(heights[branch])))
    return bodies
