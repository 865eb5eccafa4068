import importlib.util
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.cluster import DBSCAN
from sklearn.metrics import adjusted_rand_score

import lvdask as lv
from lvdask.core.devices import is_on_gpu
from lvdask.latent.study import parameter_sweep
from tests.latent.reference import make_concentric_rings, make_gaussian_clusters


def run_study(z, **options):
    return lv.study_parameters(z, embeddings=[], **options)


@pytest.fixture(scope="module")
def three_clusters():
    z, truth = make_gaussian_clusters()
    return run_study(z), z, truth


def test_every_recommendation_finds_the_clusters_in_all_rows(put, no_compute):
    rows, truth = make_gaussian_clusters((3000, 2000, 1000))
    rows[5], rows[6], truth[5:7] = np.nan, 1e3, -1
    z = put(xr.DataArray(rows.reshape(60, 100, 4), dims=["y", "x", "latent"]).chunk(y=25))
    study = run_study(z, sample=600)
    assert (study.status, study.n_clusters) == ("agreed", (3, 3))
    assert list(study.recommended) == ["valleys", "kmeans", "dbscan", "optics"]
    np.testing.assert_array_equal(study.vectors, rows[study.vectors["row"]])
    for method in study.recommended:
        with no_compute():
            labels = study.predict(z, method)
        assert is_on_gpu(labels.compute().data) == is_on_gpu(z.data)
        labels = lv.to_cpu(labels).values.ravel()
        assert (labels == truth).mean() > 0.99
        assert labels[5] == -1
        assert labels[6] == -1 or method == "kmeans"


def test_dbscan_settings_give_the_same_labels_in_scikit_learn(three_clusters):
    study = three_clusters[0]
    for settings in (study.recommended["dbscan"], {"eps": 1.1, "min_samples": 13}):
        expected = DBSCAN(**settings).fit_predict(study.vectors)
        assert adjusted_rand_score(expected, study.labels("dbscan", **settings)) == 1
        np.testing.assert_array_equal(
            study.predict(study.vectors, "dbscan", **settings), study.labels("dbscan", **settings)
        )


def test_curved_clusters_without_umap(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *a: None if name == "umap" else find_spec(name, *a),
    )
    z, truth = make_concentric_rings(450)
    study = lv.study_parameters(z)
    assert study.n_clusters == (2, 2)
    assert "UMAP is left out: it needs lvdask's 'umap' extra" in study.notes
    assert list(study.matrix) == ["tsne", "kmeans", "dbscan", "optics"]
    assert study.matrix.loc["tsne", "optics"] == (2, 2)
    for method in (None, "tsne"):
        np.testing.assert_array_equal(study.predict(z, method), truth)


def test_clusters_split_by_an_embedding_are_merged(monkeypatch):
    def split_embedding(vectors, method, seed):
        return vectors[:, :2] + 3 * np.sign(vectors[:, :1]) * (method != "pca")

    monkeypatch.setattr(parameter_sweep, "compute_embedding", split_embedding)
    monkeypatch.setattr("lvdask.latent.study.api.import_extra", lambda *names: None)
    study = lv.study_parameters(make_concentric_rings()[0], embeddings=["umap", "tsne"])
    assert study.ranges["umap"]["n_clusters"][0] == 2
    assert study.matrix.shape == (5, 5)


def test_valleys_of_very_different_density():
    rng = np.random.default_rng(0)
    truth = np.repeat([0, 1, 2], [400, 300, 200])
    z = np.array([[30, 0, 0], [0, 0, 0], [0, 0.3, 0]])[truth]
    z = z + rng.normal(size=z.shape) * np.array([3, 0.02, 0.02])[truth, None]
    study = run_study(z)
    assert study.n_clusters[0] <= 3 <= study.n_clusters[1]
    assert (study.predict(z) == truth).mean() > 0.98


@pytest.mark.parametrize("width", [1, 2, 8, 32])
def test_one_blob_has_no_structure(width):
    z = np.random.default_rng(width).normal(size=(800, width))
    study = run_study(z)
    assert (study.status, study.n_clusters, study.recommended) == ("no structure", None, {})
    with pytest.raises(lv.InputError, match="found no structure, so it recommends nothing"):
        study.predict(z)
    assert set(study.narrow(n_clusters=4).predict(z, "kmeans")) == {0, 1, 2, 3}
    assert lv.KMeans("auto").fit(z).k_ == 1


@pytest.mark.parametrize(
    "make_rows",
    [
        lambda rng: rng.standard_cauchy((600, 3)),
        lambda rng: rng.normal(size=(300, 1)),
        lambda rng: rng.poisson(6, (300, 1)),
        lambda rng: np.stack([rng.normal(0, 3, 1000).round(), rng.normal(0, 3, 1000)], axis=1),
    ],
    ids=["heavy tails", "random gaps", "counts", "stripes"],
)
def test_tails_random_gaps_and_quantisation_give_no_structure(make_rows):
    assert run_study(make_rows(np.random.default_rng(3))).status == "no structure"


def test_quantised_values_keep_their_density():
    z, truth = make_gaussian_clusters((300, 200), 2, separation=5)
    z = z.round().astype(int)
    study = run_study(z)
    assert study.n_clusters == (2, 2)
    assert np.abs(study.vectors - z[study.vectors["row"]]).max() <= 0.5
    assert (study.predict(z) == truth).mean() > 0.97


def test_embeddings_alone_give_no_structure(monkeypatch):
    def split_embedding(graph, embedding, min_size):
        return {2: (graph.vectors[:, 0] > 0).astype(np.int32)}

    monkeypatch.setattr(parameter_sweep, "compute_embedding", lambda vectors, method, seed: vectors)
    monkeypatch.setattr(parameter_sweep, "_cluster_embedding", split_embedding)
    monkeypatch.setattr("lvdask.latent.study.api.import_extra", lambda *names: None)
    z = np.random.default_rng(0).random((200, 2))
    study = lv.study_parameters(z, embeddings=["umap", "tsne"])
    assert study.matrix.loc["tsne", "umap"] == (2, 2)
    assert study.status == study.narrow(eps=(0.01, 1)).status == "no structure"
    assert "only t-SNE and UMAP" in repr(study)


def test_one_method_alone_gives_no_agreement():
    study = run_study(make_gaussian_clusters((800, 800), 32, separation=3.3)[0])
    assert (study.status, study.n_clusters, study.recommended) == ("no agreement", None, {})
    assert study.ranges["kmeans"]["n_clusters"] == (2, 2)
    assert "the methods do not agree" in repr(study)


def test_narrowing_one_range_updates_the_others():
    z, truth = make_gaussian_clusters((200,) * 4)
    z[truth >= 2, 0] += 60
    study = run_study(z)
    coarse = study.narrow(eps=(15, 30))
    assert (study.n_clusters, coarse.n_clusters) == ((4, 4), (2, 2))
    assert coarse.ranges["dbscan"]["eps"] == (15, 30)
    assert coarse.recommended["kmeans"] == {"k": 2}
    assert coarse.widen().ranges == study.ranges
    low, high = study.narrow(n_clusters=2).ranges["optics"]["eps"]
    assert study.ranges["optics"]["eps"][1] < low < 15 < 30 < high
    assert study.narrow(min_samples=(10, None)).ranges["dbscan"]["min_samples"][0] == 10
    assert study.narrow(eps=2.5, min_samples=4).recommended["dbscan"] == {
        "eps": 2.5,
        "min_samples": 4,
    }
    assert study.narrow(eps=(None, 1e-6)).status == "no agreement"
    assert study.narrow(n_clusters=(30, 40)).n_clusters is None


@pytest.mark.parametrize(("scale", "shift"), [(1e-30, 0), (1e50, 0), (1, 1e7)])
def test_study_is_invariant_to_scale_and_shift(three_clusters, scale, shift):
    study, z, _ = three_clusters
    other = run_study(z * scale + shift)
    np.testing.assert_allclose(other.sweeps["eps"], study.sweeps["eps"] * scale, rtol=1e-6)
    np.testing.assert_array_equal(other.sweeps["n_clusters"], study.sweeps["n_clusters"])
    np.testing.assert_array_equal(other.predict(z * scale + shift), study.predict(z))


def test_study_is_invariant_to_chunks_and_scheduler(three_clusters, client):
    z = three_clusters[1]
    lazy = da.from_array(z, ((7, 0, 400, 193), 3))
    study, expected = run_study(lazy, sample=400), run_study(z, sample=400)
    xr.testing.assert_identical(study._data, expected._data)
    np.testing.assert_array_equal(study.predict(lazy), expected.predict(z))


def test_duplicates_count_once_and_cosine_ignores_length():
    z, truth = make_gaussian_clusters((120, 80, 40), separation=12)
    z = np.vstack([z * np.random.default_rng(0).uniform(1, 50, (240, 1))] * 3 + [[0] * 4])
    study = run_study(z, metric="cosine")
    assert "equal rows count once: 240 of the 720 drawn are different" in study.notes
    assert (study.predict(z * 1e200) == [*truth, *truth, *truth, -1]).mean() > 0.99
    assert study.predict(z)[-1] == -1


def test_many_small_clusters():
    z, truth = make_gaussian_clusters((10,) * 12, 12, separation=30)
    assert run_study(z).n_clusters == (12, 12)
    assert adjusted_rand_score(truth, lv.KMeans("auto").fit_predict(z)) == 1


def test_save_and_load(three_clusters, tmp_path):
    table = pd.DataFrame(three_clusters[1], columns=list("abcd"))
    study = run_study(table).narrow(eps=(1, None))
    study.save(tmp_path / "study")
    loaded = lv.load(tmp_path / "study")
    assert repr(loaded) == repr(study)
    pd.testing.assert_series_equal(loaded.predict(table[list("dcba")]), study.predict(table))


def test_format_1_loads():
    study = lv.load(Path(__file__).parents[2] / "fixtures/study_v1.zarr")
    assert study.n_clusters == (2, 2)
    for method in ("valleys", "tsne", "kmeans", "dbscan"):
        assert study.predict(np.array([[12.0, 0], [0, 12]]), method).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda s, z: run_study(z, sample=10**6), "sample must be from 24 to 100,000"),
        (lambda s, z: run_study(z[:3].repeat(20, axis=0)), "the sample has 3"),
        (lambda s, z: run_study(z * np.nan), "the sample has 0"),
        (lambda s, z: run_study(z, min_samples=[1]), "at least 2"),
        (lambda s, z: run_study(z, min_samples=[601]), "at most 600"),
        (lambda s, z: run_study(z, min_samples=[]), "from 1 to 64 values"),
        (lambda s, z: run_study(z, min_size=400), "at most half"),
        (lambda s, z: run_study(z, metric="l1"), "metric must be"),
        (lambda s, z: lv.study_parameters(z, embeddings=["pca"]), "not 'pca'"),
        (lambda s, z: s.narrow(eps=(2, 1)), "low end first"),
        (lambda s, z: s.narrow(eps=np.nan), "finite"),
        (lambda s, z: s.narrow(n_clusters=(1, 2, 3)), r"a number or \(low, high\)"),
        (lambda s, z: s.narrow(min_samples=(500, 600)), "none of the swept values"),
        (lambda s, z: s.predict(z, "umap"), "method must be one of"),
        (lambda s, z: s.predict(z, "kmeans", eps=1), "kmeans takes k, not eps"),
        (lambda s, z: s.predict(z, "dbscan", eps=-1), "eps must be"),
        (lambda s, z: s.predict(z, "valleys", min_samples=99), "must be one of"),
        (lambda s, z: s.predict(z[:, :3]), "length 3"),
    ],
)
def test_invalid_input_raises(three_clusters, invalid_call, message):
    with pytest.raises(lv.InputError, match=message):
        invalid_call(*three_clusters[:2])
