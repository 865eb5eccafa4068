from unittest import mock

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from sklearn.cluster import KMeans

import lvdask as lv
from lvdask.core.devices import is_on_gpu, to_numpy
from lvdask.latent.nearest import find_nearest_centroids
from lvdask.parallel.graph import chunk_without_copy
from tests.latent.reference import make_gaussian_clusters
from tests.particles.reference import chunkings


def make_blobs(n, seed=0, spread=5.0):
    rng = np.random.default_rng(seed)
    truth = rng.choice(4, n, p=[0.4, 0.3, 0.2, 0.1])
    return rng.normal(0, spread, (4, 6))[truth] + rng.normal(size=(n, 6)), truth


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", ">f4"])
def test_nearest_equals_the_reference(put, dtype):
    rows = (make_blobs(40_000)[0] * 10).astype(dtype)
    centroids = rows[:7].astype(float) + 0.01 * np.arange(7)[:, None]
    squares = np.square(rows[:, None] - centroids).sum(axis=2)
    actual = find_nearest_centroids(put(rows), centroids)
    np.testing.assert_array_equal(to_numpy(actual.labels), squares.argmin(axis=1))
    np.testing.assert_allclose(to_numpy(actual.squared_distances), squares.min(axis=1), atol=1e-6)


@pytest.mark.parametrize("sample", [500, None])
def test_labels_are_sorted_by_size_and_missing_rows_get_minus_one(put, sample, no_compute):
    rows, truth = make_blobs(4000)
    rows[3, 1], rows[9, 0], truth[[3, 9]] = np.nan, np.inf, -1
    z = put(xr.DataArray(rows, {"id": ("row", np.arange(4000))}, ["row", "latent"]).chunk(row=900))
    model = lv.KMeans(4, sample=sample).fit(z)
    with no_compute():
        labels = model.predict(z)
    assert is_on_gpu(labels.compute().data) == is_on_gpu(z.data)
    assert "id" in labels.coords
    np.testing.assert_array_equal(lv.to_cpu(labels), truth)
    np.testing.assert_array_equal(model.sizes_, np.bincount(truth[truth >= 0]))
    residuals = (rows - model.cluster_centers_[truth])[truth >= 0]
    assert model.inertia_ == pytest.approx(np.square(residuals).sum())


@given(chunks=chunkings(300))
def test_chunks_do_not_change_the_fit(chunks):
    rows = make_blobs(1200, spread=1)[0].reshape(300, 4, 6)
    expected = lv.KMeans(3, sample=400).fit(rows)
    lazy = da.from_array(rows, (chunks, (1, 3), (2, 4)))
    actual = lv.KMeans(3, sample=400).fit(lazy)
    np.testing.assert_array_equal(actual.cluster_centers_, expected.cluster_centers_)
    np.testing.assert_array_equal(actual.predict(lazy), expected.predict(rows))


@pytest.mark.parametrize("sample", [500, None])
def test_distributed_fit_predict(client, sample):
    rows, truth = make_blobs(3000)
    labels = lv.KMeans(4, sample=sample).fit_predict(
        da.from_array(rows, (700, -1)), weights=np.ones(3000)
    )
    np.testing.assert_array_equal(labels, truth)


def test_labels_keep_the_container_type():
    rows, truth = make_blobs(1200)
    cube = xr.DataArray(rows.reshape(30, 40, 6), {"y": np.arange(30)}, ["y", "x", "latent"])
    labels = lv.KMeans(4).fit_predict(cube.transpose("latent", ...))
    xr.testing.assert_equal(labels, cube.isel(latent=0).copy(data=truth.reshape(30, 40)))
    table = pd.DataFrame(rows, np.arange(1200) + 5, list("abcdef"))
    model = lv.KMeans(4).fit(dd.from_pandas(table, npartitions=3))
    expected = pd.Series(truth, table.index, np.int32, "label")
    pd.testing.assert_series_equal(model.predict(table[list("fedcba")]), expected)
    pd.testing.assert_series_equal(
        model.predict(dd.from_pandas(table, npartitions=3)).compute(), expected
    )


@pytest.mark.parametrize("sample", [2000, 65536, None])
def test_weights_agree_with_scikit_learn(put, sample):
    rows, truth = make_blobs(10_000)
    weights = np.where(truth == 3, 50.0, 1.0) * np.exp(rows[:, 0] - rows[:, 0].mean()).clip(0.1, 9)
    weights[:100], rows[:100] = 0, 1e3
    model = lv.KMeans(4, sample=sample).fit(put(rows), weights=put(weights))
    reference = KMeans(4, n_init=5, random_state=0).fit(rows, sample_weight=weights)
    assert model.inertia_ == pytest.approx(reference.inertia_, rel=0.01)
    assert model.sizes_.sum() == pytest.approx(weights.sum())
    assert (np.diff(model.sizes_) < 0).all()


@pytest.mark.parametrize(("method", "dtype"), [("predict", "i4"), ("mask", "?"), ("margin", "f8")])
def test_lazy_and_eager_results_have_one_dtype(put, method, dtype):
    rows = make_blobs(100)[0].astype(np.float32)
    apply = getattr(lv.KMeans(2).fit(rows), method)
    arguments = () if method == "predict" else (1,)
    lazy = apply(put(da.from_array(rows, 60)), *arguments)
    assert lazy.dtype == lazy.compute().dtype == apply(put(rows), *arguments).dtype == dtype


@pytest.mark.parametrize("row_count", [100, 40_000])
def test_predict_chunks_only_large_host_arrays_and_only_once(put, row_count, monkeypatch):
    rows, truth = make_blobs(row_count)
    model, z = lv.KMeans(4).fit(rows), put(rows)
    chunk = mock.Mock(wraps=chunk_without_copy)
    monkeypatch.setattr("lvdask.latent.rows.chunk_without_copy", chunk)
    np.testing.assert_array_equal(to_numpy(model.predict(z)), truth)
    assert chunk.call_count == (row_count > 100 and not is_on_gpu(z))


def test_weights_broadcast_by_name():
    z = xr.DataArray([[[0.0], [1.0]], [[0.0], [1.0]]], dims=["y", "x", "latent"])
    model = lv.KMeans(1).fit(z, weights=xr.DataArray([1, 3], dims="x"))
    assert model.cluster_centers_.item() == pytest.approx(0.75)


@pytest.mark.parametrize("seed", range(4))
def test_a_small_distant_cluster_is_found(seed):
    rows = np.random.default_rng(seed).normal(size=(200_000, 16))
    rows[1000:1200, 3] += 30
    labels = lv.KMeans(8, seed=seed).fit_predict(rows)
    np.testing.assert_array_equal(np.flatnonzero(labels == 7), np.arange(1000, 1200))


@pytest.mark.parametrize(("scale", "shift"), [(1e-30, 0), (1e50, 0), (1, 1e7)])
def test_labels_are_invariant_to_scale_and_shift(scale, shift):
    rows = make_blobs(3000, spread=1)[0]
    np.testing.assert_array_equal(
        lv.KMeans(4).fit_predict(rows * scale + shift), lv.KMeans(4).fit_predict(rows)
    )


def test_rows_that_are_nearly_all_missing():
    rows = np.full((100_000, 6), np.nan)
    rows[:300], truth = make_blobs(300)
    np.testing.assert_array_equal(lv.KMeans(4, sample=200).fit_predict(rows)[:300], truth)


def test_fewer_distinct_rows_than_clusters():
    rows = np.repeat([[1.0], [2.0]], [30, 20], axis=0)
    np.testing.assert_array_equal(lv.KMeans(4).fit_predict(rows), rows[:, 0] - 1)
    assert not lv.KMeans(2).fit_predict(np.ones((9, 3))).any()


@pytest.mark.parametrize(
    ("k", "z", "weights", "message"),
    [
        (0, np.ones((5, 2)), None, "k must be"),
        ("many", np.ones((5, 2)), None, "or .auto."),
        ("auto", np.full((5, 2), np.nan), None, "there are 0"),
        (6, np.ones((5, 2)), None, "there are 5"),
        (2, np.full((5, 2), np.nan), None, "there are 0"),
        (2, np.ones(5), None, "shaped"),
        (2, pd.DataFrame({"a": ["x"]}), None, "'a' does not hold numbers"),
        (2, np.ones((5, 2)), np.ones(4), "one value per row"),
        (2, np.ones((5, 2)), -np.ones(5), "not negative"),
        (2, np.ones((5, 2)), np.zeros(5), "there are 0"),
    ],
)
def test_invalid_input_raises(k, z, weights, message):
    with pytest.raises(lv.InputError, match=message):
        lv.KMeans(k).fit(z, weights=weights)


def test_predict_rejects_another_vector_length():
    with pytest.raises(lv.InputError, match="length 3"):
        lv.KMeans(2).fit(make_blobs(50)[0]).predict(np.ones((4, 3)))


@pytest.mark.parametrize(
    ("sizes", "dimension", "separation"),
    [((9000, 300), 2, 9), ((900, 500, 300, 200, 100), 24, 4.5)],
)
def test_auto_k_equals_the_cluster_count(put, sizes, dimension, separation):
    rows, truth = make_gaussian_clusters(sizes, dimension, separation=separation)
    model = lv.KMeans("auto").fit(put(da.from_array(rows, (700, -1))))
    assert (model.k, model.k_) == ("auto", len(sizes))
    assert (model.predict(rows) == truth).mean() > 0.98


@pytest.mark.parametrize(
    ("values", "k"),
    [([1] * 9, 1), ([1], 1), ([0, 1, 5] * 999, 3), ([0, 1, 50, 51], 2), (range(9), 1)],
)
def test_auto_k_with_few_unique_rows(values, k):
    assert lv.KMeans("auto").fit(np.array(values)[:, None]).k_ == k


def test_auto_k_does_not_split_the_tail_off_a_gaussian():
    rows = np.random.default_rng([5, 1500, 2]).normal(size=(1500, 2))
    assert lv.KMeans("auto").fit(rows).k_ == 1


def test_auto_k_is_saved(tmp_path):
    lv.KMeans("auto").fit(make_gaussian_clusters()[0]).save(tmp_path / "k")
    assert (lv.load(tmp_path / "k").k, lv.load(tmp_path / "k").k_) == ("auto", 3)
