from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import lvdask as lv


def make_nested_clusters(n=2000, seed=0):
    """Return two distant groups, of two and three clusters, and labels in descending size."""
    rng = np.random.default_rng(seed)
    truth = rng.choice(5, n, p=[0.4, 0.25, 0.2, 0.1, 0.05])
    centroids = np.array([[0, 0], [0, 12], [200, 0], [200, 12], [212, 0]])
    return xr.DataArray(centroids[truth] + rng.normal(size=(n, 2)), dims=["row", "latent"]), truth


def build_tree(z, **options):
    tree = lv.ClusterTree(**options).fit(z)
    left, right = tree.split(tree.root)
    assert tree.split(left) + tree.split(right, 3) == tree.leaves == [3, 4, 5, 6, 7]
    return tree


def test_splits_find_nested_clusters_lazily(put, no_compute):
    z, truth = make_nested_clusters()
    z[0], truth[0] = np.nan, -4
    z = put(z.chunk(row=450))
    tree = build_tree(z, sample=300)
    with no_compute():
        labels, mask, margin = tree.predict(z), tree.mask(z, 2), tree.margin(z, 6)
    np.testing.assert_array_equal(lv.to_cpu(labels), truth + 3)
    np.testing.assert_array_equal(lv.to_cpu(mask), truth >= 2)
    np.testing.assert_array_equal(lv.to_cpu(margin) > 0, truth == 3)
    sizes = np.bincount(truth[1:])
    assert tree.table["size"].tolist() == [1999, sizes[:2].sum(), sizes[2:].sum(), *sizes]


def test_margin_is_the_distance_to_the_boundary():
    z = np.array([[0.0], [0], [10]])
    tree, points = lv.ClusterTree().fit(z), np.array([[1.0], [7], [np.nan]])
    np.testing.assert_allclose(tree.margin(points, tree.split(0)[0]), [4, -2, np.nan])
    np.testing.assert_allclose(lv.KMeans(2).fit(z).margin(points, 1), [-4, 2, np.nan])


def test_distributed_predict_on_another_step(client):
    tree = build_tree(make_nested_clusters()[0].chunk(row=700))
    later, truth = make_nested_clusters(500, seed=1)
    np.testing.assert_array_equal(tree.predict(later.chunk(row=99)), truth + 3)


def test_revoke_removes_descendants_and_ids_are_not_reused():
    z = make_nested_clusters()[0]
    tree = build_tree(z)
    tree.revoke(tree.root)
    assert (tree.leaves, set(tree.predict(z).values)) == ([0], {0})
    assert tree.split(tree.root) == [8, 9]


def test_weights_count_in_sizes():
    z, truth = make_nested_clusters()
    tree = lv.ClusterTree().fit(z, weights=np.where(truth >= 2, 10, 1))
    heaviest = tree.split(tree.root)[0]
    leaves = tree.split(heaviest, 3)
    assert tree.table["size"][leaves].tolist() == (10 * np.bincount(truth)[2:]).tolist()


def test_a_loaded_tree_can_be_split_further(tmp_path):
    z, truth = make_nested_clusters()
    table = pd.DataFrame(z.values, columns=["a", "b"])
    tree = lv.ClusterTree().fit(table)
    tree.rename(tree.split(tree.root)[1], "<b>far</b> ü")
    tree.save(tmp_path / "tree")
    loaded = lv.load(tmp_path / "tree")
    assert repr(loaded) == repr(tree)
    with pytest.raises(lv.InputError, match="attach"):
        loaded.split("<b>far</b> ü")
    assert loaded.attach(table[["b", "a"]]).split("<b>far</b> ü", 3) == [3, 4, 5]
    loaded.rename(5, "a name that is longer than the others")
    np.testing.assert_array_equal(
        loaded.mask(table, "a name that is longer than the others"), truth == 4
    )


def test_format_1_loads():
    tree = lv.load(Path(__file__).parents[1] / "fixtures/cluster_tree_v1.zarr")
    assert tree.predict(np.array([[0.2], [10.5], [80]])).tolist() == [3, 4, 2]
    assert tree.table["name"][2] == "hot"


def test_invalid_calls_leave_the_tree_unchanged():
    tree = build_tree(make_nested_clusters()[0])
    tree.rename(1, "left")
    before = repr(tree)
    for invalid_call, message in [
        (lambda: tree.split(1), "revoke it first"),
        (lambda: tree.split(9), "no node 9"),
        (lambda: tree.split("right"), "no node 'right'"),
        (lambda: tree.split(7, 1), "k must be"),
        (lambda: tree.split(7, 1000), "1000 clusters need"),
        (lambda: tree.rename(2, "left"), "named 'left' already"),
        (lambda: tree.predict(np.ones((2, 3))), "length 3"),
    ]:
        with pytest.raises(lv.InputError, match=message):
            invalid_call()
    assert repr(tree) == before


def test_auto_split_estimates_k_or_does_not_split():
    tree = lv.ClusterTree().fit(make_nested_clusters()[0])
    assert tree.split(tree.split(tree.root)[1], "auto") == [3, 4, 5]
    assert tree.split(3, "auto") == tree.children(3) == []


def test_a_split_takes_the_clusters_of_a_fitted_kmeans():
    z = make_nested_clusters()[0]
    kmeans, tree = lv.KMeans(9, seed=5).fit(z), lv.ClusterTree().fit(z)
    assert tree.split(tree.root, kmeans) == list(range(1, 10))
    np.testing.assert_array_equal(tree.predict(z), kmeans.predict(z) + 1)
    np.testing.assert_array_equal(tree.table["size"][1:], kmeans.sizes_)
    with pytest.raises(lv.InputError, match="length 2"):
        tree.split(1, lv.KMeans(2).fit(np.eye(3)))
    table = pd.DataFrame(np.eye(2), columns=["a", "b"])
    with pytest.raises(lv.InputError, match="fitted to the columns"):
        lv.ClusterTree().fit(table).split(0, lv.KMeans(2).fit(table[["b", "a"]]))
