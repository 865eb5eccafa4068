"""Preparing a sample for density estimation: shuffling, dithering and deduplication."""

import numpy as np

from lvdask.core.sampling import draw_uniform_by_row
from lvdask.latent.distances import find_neighbours, standardise_vectors, to_column_major
from lvdask.latent.rows import ChunkedVectors, RowSample

_MIN_QUANTISED_LEVELS = 8
"""A column with fewer distinct values is treated as categorical."""


def draw_shuffled_sample(
    rows: ChunkedVectors, size: int, seed: int, valid_fraction: float = 1.0
) -> RowSample:
    """Return at most `size` valid rows in random order, so that any prefix is a sample too."""
    sample = rows.draw_sample(size, seed, valid_fraction)
    order = draw_uniform_by_row(sample.indices, seed + 1).argsort()[:size]
    return RowSample(*(array[order] for array in sample))


def find_unique_rows(vectors: np.ndarray) -> np.ndarray:
    """Return the index of each row's first occurrence; duplicates would have infinite density."""
    rows = np.ascontiguousarray(vectors + 0)  # turns -0.0 into 0.0
    row_bytes = rows.view(f"V{rows.shape[1] * rows.itemsize}").ravel()
    return np.sort(np.unique(row_bytes, return_index=True)[1])


def dither_quantised_columns(vectors: np.ndarray, seed: int) -> np.ndarray:
    """Add uniform noise to columns whose quantisation step reaches the nearest-neighbour distance.

    Otherwise each level of such a column is a cluster, and deduplication discards the density.
    If no column qualifies, `vectors` itself is returned.
    """
    steps = np.array([_estimate_quantisation_step(column) for column in vectors.T])
    if not steps.any():
        return vectors
    unique = find_unique_rows(vectors)
    scaled, _, scale = standardise_vectors(vectors[unique])
    distances = find_neighbours(scaled[:256], to_column_major(scaled), 2)[1][:, 1]
    steps[steps < 0.99 * (scale * np.median(distances))] = 0
    if not steps.any():
        return vectors
    noise = steps * np.random.default_rng([seed, 1]).uniform(-0.5, 0.5, vectors.shape)
    # Duplicates that also agree in a continuous column are true duplicates, and stay equal.
    if any(len(np.unique(column)) > len(unique) / 4 for column in vectors.T[steps == 0]):
        noise = noise[np.unique(vectors, axis=0, return_inverse=True)[1]]
    return vectors + noise


def _estimate_quantisation_step(column: np.ndarray) -> float:
    """Return the spacing of a column's evenly spaced levels, or 0 if it is not quantised."""
    gaps = np.diff(np.unique(column).astype(np.float64))
    if not _MIN_QUANTISED_LEVELS <= len(gaps) + 1 <= len(column) / 2:
        return 0.0
    return float(gaps.min()) if np.median(gaps) < 1.01 * gaps.min() else 0.0
