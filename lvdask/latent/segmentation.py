"""Optimal segmentation of a sequence of unit vectors, by dynamic programming."""

import itertools
from collections.abc import Iterator

import numpy as np

MAX_SEGMENT_COUNT = 1024
"""Longer sequences are split only at this many evenly spaced indices."""


def find_optimal_segmentations(
    unit_vectors: np.ndarray, weights: np.ndarray
) -> Iterator[tuple[np.ndarray, float]]:
    """Yield the boundaries and the cost of the best split into 1, 2, 3, ... contiguous segments.

    The cost is the weighted sum of squared distances to the segment means. Boundaries start with 0
    and end with ``len(unit_vectors)``.
    """
    cuts = np.unique(np.linspace(0, len(unit_vectors), MAX_SEGMENT_COUNT + 1).round().astype(int))
    weighted = unit_vectors * weights[:, None]
    sums = np.vstack([0 * weighted[0], weighted.cumsum(axis=0)])[cuts]
    cumulative = np.append(0, weights.cumsum())[cuts]
    # Entry (i, j) of these tables describes the segment from cut i to cut j.
    products, mass = sums @ sums.T, cumulative - cumulative[:, None]
    squares = products.diagonal() + products.diagonal()[:, None] - 2 * products
    costs = mass - np.divide(squares, mass, out=np.full(mass.shape, -np.inf), where=mass > 0)
    best, predecessors = costs[0], list[np.ndarray]()
    for _ in cuts[1:]:
        ends = itertools.accumulate(predecessors[::-1], lambda end, starts: starts[end], initial=-1)
        yield cuts[[*ends, 0][::-1]], float(best[-1])
        extended = best[:, None] + costs
        best = extended.min(axis=0)
        predecessors.append(extended.argmin(axis=0))
