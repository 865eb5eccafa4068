from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import lvdask as lv
from lvdask.cli import main
from tests.latent.reference import make_gaussian_clusters

ROWS, TRUTH = make_gaussian_clusters((150, 100, 50))
TABLE = pd.DataFrame(ROWS, columns=list("abcd"))
LABELLED = xr.DataArray(ROWS, dims=["particle", "latent"])


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _skip_image(monkeypatch):
    monkeypatch.setattr(lv.plot, "study", lambda study: None)
    monkeypatch.setattr("lvdask.cli.study.save_image", lambda figure, path, result: None)


def run_study(text):
    return main(["study", "-q", *text.split(), "--embeddings"])


def load_study_vectors():
    return lv.load("study.zarr").vectors.sortby("row").values


def test_default_options(capsys):
    np.save("z.npy", ROWS)
    assert run_study("z.npy --labels") == 0
    assert "clusters    3\n" in capsys.readouterr().out
    assert (lv.load("study.zarr/labels") == TRUTH).mean() > 0.99
    assert Path("study.png").stat().st_size > 10_000


@pytest.mark.usefixtures("_skip_image")
@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("named.csv", TABLE.assign(name="x", label=TRUTH).to_csv),
        ("numbered.csv", pd.DataFrame(ROWS).to_csv),
        ("german.csv", lambda name: TABLE.to_csv(name, sep=";", decimal=",", index=False)),
        ("bare.txt.gz", lambda name: np.savetxt(name, ROWS)),
        ("z.parquet", TABLE.assign(id=TRUTH).to_parquet),
        ("z.npz", lambda name: np.savez(name, z=ROWS, truth=TRUTH)),
        ("z.nc", lambda name: LABELLED.T.to_netcdf(name, engine="h5netcdf")),
        ("table.zarr", lambda name: lv.save(TABLE, name)),
        (
            "run.zarr",
            lambda name: lv.save(
                xr.Dataset(
                    {"v": LABELLED[:, :3].rename(latent="axis"), "latent": LABELLED.variable}
                ),
                name,
            ),
        ),
    ],
)
def test_common_file_layouts(name, write, monkeypatch):
    write(name)
    assert run_study(name) == 0
    np.testing.assert_allclose(load_study_vectors(), ROWS, rtol=1e-12)


@pytest.mark.usefixtures("_skip_image")
def test_symbols_and_shapes_are_compared_by_cosine():
    model = lv.Voxel2Vec(latent_dim=8).fit(lv.datasets.materials(16))
    lv.save(xr.Dataset(attrs={"lvdask_job": "volume"}), "volume.zarr", {"model": model})
    lv.save(LABELLED.rename(particle="shape"), "codes.zarr")
    lv.ShapeIndex(ROWS).save("index.zarr")
    for name, vectors in {"volume": model.vectors_.values, "codes": ROWS, "index": ROWS}.items():
        assert run_study(f"{name}.zarr") == 0
        directions = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        np.testing.assert_allclose(load_study_vectors(), directions[vectors.any(axis=1)], atol=1e-3)


@pytest.mark.usefixtures("_skip_image")
def test_columns_are_chosen_and_a_saved_study_is_narrowed():
    TABLE.to_csv("z.csv")
    assert run_study("z.csv --drop d") == 0
    np.testing.assert_allclose(load_study_vectors(), ROWS[:, :3])
    assert run_study("z.csv --variables c a") == 0
    np.testing.assert_allclose(load_study_vectors(), ROWS[:, [2, 0]])
    assert run_study("study.zarr -o two.zarr -k 2 --min-samples 4 8") == 0
    assert lv.load("two.zarr").limits == {"n_clusters": (2, 2), "min_samples": (4, 8)}


@pytest.mark.usefixtures("_skip_image")
def test_a_series_is_encoded_first(monkeypatch):
    monkeypatch.setitem(lv.Autoencoder.__init__.__kwdefaults__, "max_steps", 20)
    TABLE.assign(time=np.arange(300) / 10).to_csv("z.csv", index=False)
    assert run_study("z.csv --latent-dim 3 --hidden 8 --window 5") == 0
    np.testing.assert_allclose(
        load_study_vectors(), lv.load("study.zarr/model").transform(ROWS)[4:], atol=1e-5
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gone.csv", "gone.csv"),
        ("z.npz", "choose with --variables among a, b"),
        ("z.npz --variables c", "there is no 'c'"),
        ("z.npz --eps 3 1", "low end first"),
        ("z.npz --window 3", "give --latent-dim"),
        ("k.zarr", "holds a KMeans"),
        ("k.zarr -o k.zarr", "would replace the input"),
    ],
)
def test_invalid_arguments_are_reported(text, message, capsys):
    np.savez("z.npz", a=ROWS, b=ROWS)
    lv.KMeans(2).fit(ROWS).save("k.zarr")
    assert run_study(text) == 1
    assert message in capsys.readouterr().err
    assert not Path("study.zarr").exists()
