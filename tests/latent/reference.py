import numpy as np


def make_gaussian_clusters(sizes=(300, 200, 100), dimension=4, seed=0, separation=9.0):
    """Return shuffled rows of unit Gaussians, and each row's index into `sizes`."""
    rng = np.random.default_rng(seed)
    truth = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    return separation * np.eye(dimension)[truth] + rng.normal(size=(len(truth), dimension)), truth


def make_concentric_rings(row_count=900, seed=0):
    """Return two concentric rings, which k-means cannot separate, and each row's label."""
    rng = np.random.default_rng(seed)
    truth, angle = (np.arange(row_count) % 3 == 0).astype(int), rng.uniform(0, 2 * np.pi, row_count)
    circle = np.stack([np.cos(angle), np.sin(angle), 0 * angle], axis=1)
    return circle * np.where(truth, 1, 2.5)[:, None] + rng.normal(0, 0.05, (row_count, 3)), truth
