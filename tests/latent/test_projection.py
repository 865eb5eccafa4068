import os
import subprocess
import sys

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.decomposition import PCA
from sklearn.metrics import silhouette_score

import lvdask as lv


@pytest.fixture(scope="module")
def blobs():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, (12, 25))
    vectors = 8 * np.eye(6)[labels] + rng.normal(size=(12, 25, 6))
    vectors[0, :5] = np.nan
    coords = {"y": np.arange(12) * 0.5, "label": (("y", "x"), labels)}
    return xr.DataArray(vectors, coords, ["y", "x", "latent"])


@pytest.mark.parametrize("method", ["tsne", "pca"])
def test_clusters_stay_separated_and_coords_identify_the_rows(blobs, method):
    points = lv.project(blobs * 1e-30, method, sample=150)
    rows = blobs.sel(y=points["y"], x=points["x"])
    assert 140 < len(points) <= 150
    np.testing.assert_array_equal(rows, blobs.values.reshape(-1, 6)[points["row"]])
    assert rows.notnull().all()
    assert silhouette_score(points / points.std(), rows["label"]) > 0.6


def test_umap_keeps_clusters_separated(blobs, tmp_path):
    # Without JIT, in a subprocess: compiling UMAP takes far longer than this run.
    np.save(tmp_path / "z.npy", blobs[1:4])
    script = (
        "import lvdask, numpy; numpy.save('xy.npy', lvdask.project(numpy.load('z.npy'), 'umap'));"
        "assert numpy.isfinite(lvdask.project(numpy.arange(5.0)[:, None], 'umap')).all()"
    )
    environment = {**os.environ, "NUMBA_DISABLE_JIT": "1"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert silhouette_score(np.load(tmp_path / "xy.npy"), blobs["label"][1:4].values.ravel()) > 0.6


def test_pca_equals_scikit_learn(blobs):
    expected = PCA(2).fit_transform(blobs.values.reshape(-1, 6)[5:])
    np.testing.assert_allclose(lv.project(blobs, "pca"), expected, atol=1e-9)


def test_result_is_invariant_to_chunks_device_and_scheduler(blobs, put, client):
    expected = lv.project(blobs, sample=60)
    xr.testing.assert_equal(lv.to_cpu(lv.project(put(blobs.chunk(y=5, x=7)), sample=60)), expected)


def test_rows_are_drawn_by_weight():
    weights = np.repeat([0, 1, 4], 4000)
    points = lv.project(np.arange(24000.0).reshape(-1, 2), "pca", weights, sample=1000)
    np.testing.assert_allclose(np.bincount(points["row"] // 4000), [0, 200, 800], atol=50)


def test_a_dataframe_keeps_its_index():
    frame = pd.DataFrame(np.random.default_rng(0).random((40, 3)), index=np.arange(40) * 3)
    for table in (frame, dd.from_pandas(frame, 3)):
        points = lv.project(table, "pca", sample=10)
        np.testing.assert_array_equal(points["index"], points["row"] * 3)


@pytest.mark.parametrize(
    "vectors", [np.ones((1, 3)), np.ones((9, 3)), np.eye(2)[[0, 1] * 5], np.arange(9.0)[:, None]]
)
def test_few_unique_rows_get_finite_coordinates(vectors):
    points = lv.project(vectors).values
    assert np.isfinite(points).all()
    assert len(np.unique(points, axis=0)) == len(np.unique(vectors, axis=0))


def test_invalid_input_raises(blobs):
    with pytest.raises(lv.InputError, match="method"):
        lv.project(blobs, "isomap")
    with pytest.raises(lv.InputError, match="nothing to project"):
        lv.project(blobs * np.nan)
