import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.cluster import DBSCAN, OPTICS, cluster_optics_dbscan
from sklearn.metrics import adjusted_rand_score, silhouette_score

from lvdask.latent import optics
from lvdask.latent.distances import compute_squared_distances, to_column_major
from lvdask.latent.kmeans import cluster_count, lloyd
from tests.latent.reference import make_gaussian_clusters


@given(n=st.integers(1, 1200), width=st.integers(1, 9))
def test_distances_and_neighbours_equal_the_reference(n, width):
    rows = np.random.default_rng(n).normal(size=(n, width))
    expected = cdist(rows, rows)
    np.testing.assert_allclose(
        compute_squared_distances(rows[:9], to_column_major(rows)), expected[:9] ** 2
    )
    np.testing.assert_array_equal(
        optics.build_neighbour_graph(rows, 5).indices, expected.argsort(axis=1)[:, :5]
    )


@pytest.mark.parametrize(("width", "min_samples"), [(3, 2), (5, 7), (16, 20)])
def test_orderings_and_labels_equal_scikit_learn(width, min_samples):
    rows = make_gaussian_clusters((150, 100, 50), width, separation=5)[0]
    (ordering,) = optics.compute_orderings(optics.build_neighbour_graph(rows, 20), [min_samples])
    reference = OPTICS(min_samples=min_samples, algorithm="kd_tree").fit(rows)
    np.testing.assert_array_equal(ordering.order, reference.ordering_)
    np.testing.assert_allclose(ordering.reachability, reference.reachability_[reference.ordering_])
    grid = optics.create_eps_grid([ordering], 12)
    counts, noise = optics.sweep_eps([ordering], grid, 1)
    for k, eps in enumerate(grid):
        expected = cluster_optics_dbscan(
            reachability=reference.reachability_,
            core_distances=reference.core_distances_,
            ordering=reference.ordering_,
            eps=eps,
        )
        assert adjusted_rand_score(expected, optics.extract_clusters(ordering, eps, "optics")) == 1
        dbscan, labels = (
            DBSCAN(eps, min_samples=min_samples).fit(rows),
            optics.extract_clusters(ordering, eps, "dbscan"),
        )
        core = dbscan.core_sample_indices_
        assert adjusted_rand_score(dbscan.labels_[core], labels[core]) == 1
        np.testing.assert_array_equal(labels < 0, dbscan.labels_ < 0)
        assert counts[:, 0, k].tolist() == [expected.max() + 1, dbscan.labels_.max() + 1]
        assert noise[:, 0, k].tolist() == [(expected < 0).mean(), (dbscan.labels_ < 0).mean()]
    assert noise[1, 0, 0] > 0.9
    assert (counts[1, 0, -1], noise[1, 0, -1]) == (1, 0)


@given(n=st.integers(5, 1100), width=st.integers(1, 6), steps=st.integers(1, 4))
def test_lloyd_iterations_equal_the_reference(n, width, steps):
    rng = np.random.default_rng(n)
    rows, weights = rng.normal(size=(n, width)), rng.uniform(0.1, 2, n)
    points = lloyd.WeightedPoints.from_vectors(rows, weights)
    initial = lloyd.draw_initial_centroids(points, 3, 2, 2, rng)[..., :width]
    for centroids, actual in zip(
        initial, lloyd.run_lloyd(points, initial, steps, 0).centroids, strict=True
    ):
        assert (cdist(centroids, rows) == 0).sum() == len(np.unique(centroids, axis=0)) == 3
        for _ in range(steps):
            labels = cdist(rows, centroids).argmin(axis=1)
            centroids = [np.average(rows[labels == k], 0, weights[labels == k]) for k in range(3)]
        np.testing.assert_allclose(actual[:, :width], centroids, atol=1e-9)


def test_initial_centroids_are_drawn_by_weight_and_squared_distance():
    points = lloyd.WeightedPoints.from_vectors(np.array([[0.0], [1], [2]]), np.array([1e9, 2, 1]))
    second = lloyd.draw_initial_centroids(points, 2, 3000, 1, np.random.default_rng(0))[:, 1, 0]
    assert (second == 2).mean() == pytest.approx(4 / 6, abs=0.03)


def test_silhouettes_equal_scikit_learn():
    rows = make_gaussian_clusters((60, 30, 1), separation=5)[0]
    runs = cluster_count.sweep_k(rows, [2, 3, 9], 0)
    expected = [silhouette_score(rows, run.labels[0]) for run in runs]
    np.testing.assert_allclose(cluster_count.compute_silhouettes(rows, runs), expected)
