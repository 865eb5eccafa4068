from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given

import lvdask as lv
from lvdask.core.devices import is_on_gpu
from lvdask.latent.windows import create_sliding_windows
from tests.latent.reference import make_gaussian_clusters
from tests.particles.reference import chunkings


def make_small_model(**options):
    return lv.Autoencoder([8], 2, **{"max_steps": 20} | options)


def encode_reference(model, rows):
    state = model._state
    hidden = (rows - state["low"].values) / state["span"].values @ state["weight_0"].values
    hidden = np.maximum(hidden + state["bias_0"].values, 0)
    return hidden @ state["weight_1"].values + state["bias_1"].values


def test_fit_is_robust_to_units_and_outliers():
    rows, truth = make_gaussian_clusters((1200, 800, 400), 6, separation=20)
    rows = rows * [1e-30, 1e50, 1, 1, 1, 0] + [0, 0, 1e9, 0, 0, 7]
    with_outlier = np.vstack([rows, [[1, 0, 0, 0, 0, 7]]])
    model = lv.Autoencoder([32], 2, max_steps=600).fit(with_outlier)
    assert model.loss_ < 0.02  # predicting the mean gives 0.08
    np.testing.assert_array_equal(lv.KMeans(3).fit_predict(model.transform(rows)), truth)


def test_lazy_rows_equal_the_reference(put, no_compute):
    rows = make_gaussian_clusters()[0]
    rows[3, 1], rows[4, 0] = np.nan, np.inf
    z = xr.DataArray(rows.reshape(20, 30, 4), {"y": np.arange(20)}, ["y", "x", "value"])
    lazy = put(z.chunk(y=7, value=3))
    model = make_small_model().fit(lazy)
    xr.testing.assert_identical(model._state, make_small_model().fit(z)._state)
    with no_compute():
        latent = model.transform(lazy)
    assert is_on_gpu(latent.compute().data) == is_on_gpu(lazy.data)
    assert (latent.dims, list(latent.coords)) == (("y", "x", "latent"), ["y"])
    expected = encode_reference(model, np.where(np.isinf(rows), np.nan, rows))
    np.testing.assert_allclose(lv.to_cpu(latent).values.reshape(-1, 2), expected, atol=1e-5)


@given(chunks=chunkings(30))
def test_windows_equal_the_reference_for_any_chunks(chunks):
    series = np.arange(60).reshape(30, 2)
    padded = np.vstack([np.full((6, 2), np.nan), series])
    expected = [padded[t : t + 7].T.ravel() for t in range(30)]
    np.testing.assert_array_equal(
        create_sliding_windows(da.from_array(series, (chunks, 1)), 7, None), expected
    )


@pytest.mark.parametrize("window", [None, 1, 5])
def test_containers_agree(window, no_compute):
    rows = make_gaussian_clusters(dimension=3)[0][:80]
    table = pd.DataFrame(rows, pd.Index(np.arange(80) * 2, name="time"), list("abc"))
    expected = make_small_model(window=window).fit_transform(rows)
    assert np.isnan(expected).any(axis=1).sum() == (window or 1) - 1
    model = make_small_model(window=window).fit(table)
    frame = pd.DataFrame(expected, table.index, ["latent_0", "latent_1"])
    pd.testing.assert_frame_equal(model.transform(table[list("cba")]), frame, atol=1e-5)
    lazy = model.transform(dd.from_pandas(table, npartitions=3))
    pd.testing.assert_frame_equal(lazy.compute(), frame, atol=1e-5)
    with no_compute():
        latent = model.transform(table.to_xarray()[list("bca")].chunk(time=3))
    np.testing.assert_allclose(latent, expected, atol=1e-5)
    np.testing.assert_array_equal(latent["time"], table.index)


def test_other_dimensions_are_separate_series(client):
    series = xr.DataArray(make_gaussian_clusters()[0][:50].T, dims=["station", "time"])
    model = make_small_model(window=4).fit(series.chunk(time=20))
    latent = model.transform(series.chunk(station=3, time=20))
    assert latent.dims == ("station", "time", "latent")
    np.testing.assert_allclose(latent[2], model.transform(series[2].values), atol=1e-6)
    np.testing.assert_allclose(latent[2], model.transform(series[2].to_series()), atol=1e-6)


def test_save_and_load(tmp_path):
    series = np.sin(np.arange(99))
    model = make_small_model(window=6).fit(series)
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(
        lv.load(tmp_path / "model").transform(series), model.transform(series)
    )


def test_format_1_loads():
    model = lv.load(Path(__file__).parents[1] / "fixtures/autoencoder_v1.zarr")
    np.testing.assert_allclose(model.transform(np.arange(3.0))[2], [-0.1534, -0.0638], atol=1e-4)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: lv.Autoencoder([0]).fit(np.eye(3)), "each of hidden"),
        (lambda: make_small_model().fit(np.full((5, 2), np.nan)), "two rows with no NaN"),
        (lambda: make_small_model(window=9).fit(np.arange(5)), "two windows of 9 steps"),
        (lambda: make_small_model(window=0).fit(np.arange(5)), "window must be"),
        (lambda: make_small_model(dim="t").fit(np.eye(3)), "requires window="),
        (
            lambda: make_small_model(window=2, dim="t").fit(xr.DataArray(np.eye(3))),
            "dim must be one of",
        ),
        (lambda: make_small_model(window=2).fit(np.ones((3, 3, 3))), r"\(time, channel\)"),
        (lambda: make_small_model().fit(np.eye(3)).transform(np.eye(4)), "have 4 values"),
        (lambda: make_small_model().fit(pd.DataFrame({"a": ["x"]})), "'a' does not hold numbers"),
    ],
)
def test_invalid_input_raises(invalid_call, message):
    with pytest.raises(lv.InputError, match=message):
        invalid_call()
