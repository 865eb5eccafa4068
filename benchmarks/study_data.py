"""Seeded data sets with a known number of clusters, as (vectors, labels); label -1 is noise."""

import numpy as np
from scipy.spatial.distance import pdist


def place_clusters(rng, clusters, dimension_count, noise):
    """Place clusters of about unit size apart in `dimension_count` dimensions, then add noise."""
    spread, placed_clusters = 2.0, []
    for cluster in clusters:
        size = np.sqrt(np.linalg.eigvalsh(np.cov(cluster.T))[-1])
        while True:
            centre = rng.normal(0, spread / np.sqrt(dimension_count), dimension_count)
            if all(np.linalg.norm(centre - c) > 3 * (size + s) for c, s in placed_clusters):
                break
            spread *= 1.01
        placed_clusters.append((centre, size))
    rows = np.vstack(
        [cluster + centre for cluster, (centre, _) in zip(clusters, placed_clusters, strict=True)]
    )
    labels = np.repeat(np.arange(len(clusters)), [len(cluster) for cluster in clusters])
    return add_noise_and_rescale(rng, rows, labels, noise)


def add_noise_and_rescale(rng, rows, labels, noise):
    """Add uniform outliers, shuffle the rows, and apply a random offset and scale."""
    outliers = rng.uniform(rows.min(0), rows.max(0), (int(noise * len(rows)), rows.shape[1]))
    rows, labels = np.vstack([rows, outliers]), np.append(labels, np.full(len(outliers), -1))
    order = rng.permutation(len(rows))
    return (rows[order] + rng.normal(0, 100)) * 10 ** rng.uniform(-12, 12), labels[order]


def rotate_randomly(rng, points, dimension_count):
    return (
        points
        @ np.linalg.qr(rng.normal(size=(dimension_count, dimension_count)))[0][: points.shape[1]]
    )


def draw_cluster_sizes(rng, k, row_count, ratio=8):
    proportions = ratio ** rng.random(k)
    return (row_count * proportions / proportions.sum()).astype(int)


def create_mixed(seed, row_count=2000):
    """Balls, ellipsoids, arcs and rings; sizes differ 8-fold, widths 4-fold; up to 10% noise."""
    rng = np.random.default_rng([1, seed])
    k, dimension_count = 2 + seed % 14, int(np.exp(rng.uniform(np.log(3), np.log(33))))
    clusters = []
    for size in draw_cluster_sizes(rng, k, row_count):
        kind, points = rng.integers(4), rng.normal(size=(size, dimension_count))
        if kind == 1:
            points = rotate_randomly(
                rng, points * rng.uniform(0.2, 1, dimension_count), dimension_count
            )
        elif kind > 1:
            angle = rng.uniform(0, np.pi * (kind - 1), size)
            curve = rotate_randomly(
                rng, np.stack([np.cos(angle), np.sin(angle)], 1), dimension_count
            )
            points = 2 * (curve - curve.mean(0)) + points * rng.uniform(0.1, 0.25)
        clusters.append(points * 4 ** rng.random())
    return place_clusters(rng, clusters, dimension_count, rng.uniform(0, 0.1))


def create_crowded(seed, row_count=2000):
    """Gaussians whose tails overlap: the nearest centres are 4.5 to 6 standard deviations apart."""
    rng = np.random.default_rng([2, seed])
    k, dimension_count = 2 + 5 * seed % 14, int(rng.integers(3, 33))
    centres, labels = (
        rng.normal(size=(k, dimension_count)),
        np.repeat(np.arange(k), draw_cluster_sizes(rng, k, row_count, 4)),
    )
    centres *= rng.uniform(4.5, 6) / pdist(centres).min()
    return add_noise_and_rescale(
        rng, centres[labels] + rng.normal(size=(len(labels), dimension_count)), labels, 0.02
    )


def create_single_cluster(seed, row_count=2000):
    """One cluster: a Gaussian blob (round or stretched), a box, heavy tails, a skew, or an arc."""
    rng = np.random.default_rng([0, seed])
    dimension_count = int(np.exp(rng.uniform(np.log(2), np.log(33))))
    normal, angle = rng.normal(size=(row_count, dimension_count)), rng.uniform(0, 4, row_count)
    return [
        normal,
        normal * 10 ** rng.uniform(-1, 0, dimension_count),
        rng.random((row_count, dimension_count)),
        normal / np.sqrt(rng.chisquare(3, (row_count, 1))),
        np.exp(0.7 * normal),
        rotate_randomly(rng, np.stack([np.cos(angle), np.sin(angle)], 1), dimension_count)
        + 0.05 * normal,
    ][seed % 6]


def create_solids(seed, row_count=2000):
    """Boxes, shells, helices, heavy tails and skewed clouds, each in a subspace."""
    rng = np.random.default_rng([3, seed])
    k, dimension_count, clusters = 2 + 3 * seed % 14, int(rng.integers(3, 33)), []
    for size in draw_cluster_sizes(rng, k, row_count):
        subspace_size = int(rng.integers(3, min(dimension_count, 8) + 1))
        normal, parameter = rng.normal(size=(size, subspace_size)), rng.uniform(-1, 1, size)
        points = [
            rng.uniform(-1.7, 1.7, (size, subspace_size)),
            1.7 * normal[:, :3] / np.linalg.norm(normal[:, :3], axis=1, keepdims=True),
            np.stack([np.cos(4 * parameter), np.sin(4 * parameter), 1.7 * parameter], 1),
            normal / np.sqrt(rng.chisquare(5, (size, 1)) / 3),
            rng.gamma(2, 0.7, (size, subspace_size)) - 1.4,
        ][rng.integers(5)]
        points = rotate_randomly(rng, points, dimension_count) + rng.normal(
            0, 0.1, (size, dimension_count)
        )
        clusters.append(points * 3 ** rng.random())
    return place_clusters(rng, clusters, dimension_count, rng.uniform(0, 0.1))


def create_warped(seed, row_count=2000):
    """scikit-learn's moons, circles and unequal blobs, warped by a random one-layer network."""
    from sklearn import datasets

    rng = np.random.default_rng([4, seed])
    if seed % 5 == 0:
        rows, labels = datasets.make_moons(
            (row_count // 3, row_count - row_count // 3), noise=0.07, random_state=seed
        )
    elif seed % 10 == 1:
        rows, labels = datasets.make_circles(row_count, noise=0.05, factor=0.5, random_state=seed)
    else:
        k = int(rng.integers(3, 16))
        rows, labels = datasets.make_blobs(
            draw_cluster_sizes(rng, k, row_count),
            5,
            cluster_std=rng.uniform(0.4, 1.3, k),
            random_state=seed,
        )
    dimension_count = int(rng.integers(rows.shape[1] + 1, 33))
    rows = np.tanh(
        rotate_randomly(rng, rows / rows.std(), dimension_count)
        * np.sqrt(dimension_count / rows.shape[1])
        / 2
    )
    return add_noise_and_rescale(
        rng, rows + rng.normal(0, 0.01, rows.shape), labels, rng.uniform(0, 0.05)
    )
