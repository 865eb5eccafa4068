"""Errors for invalid arguments name the expected input."""

import numpy as np
import pytest
import xarray as xr

import lvdask as lv
from lvdask.core.errors import import_extra

MISTAKES = [
    (lambda ds: lv.track([ds], lv.KMeans(2), (1, 1, 1), 5), "fitted PatchAutoencoder"),
    (lambda ds: lv.encode_grid(ds, "model.zarr"), "fitted PatchAutoencoder"),
    (lambda ds: lv.cluster_surface(ds, lv.PatchAutoencoder(), ds["in_halo"], 1), "fitted KMeans"),
    (lambda ds: lv.count_features([ds], lv.KMeans(2), lv.PatchAutoencoder(), 1), "model must"),
    (lambda ds: lv.PatchAutoencoder().fit(["a.nc", "b.nc"]), "open_particle_series"),
    (lambda ds: lv.separate([ds, ds], eps=1), r"series\[0\]"),
    (lambda ds: lv.separate(ds, ds["in_halo"].astype(int), eps=1), "labels == 1"),
    (lambda ds: lv.export("a.csv", ds), "path must be"),
    (lambda ds: lv.load(ds), "path must be"),
]


@pytest.mark.parametrize(("call", "remedy"), MISTAKES)
def test_a_wrong_argument_is_named(call, remedy):
    with pytest.raises(lv.InputError, match=remedy):
        call(lv.datasets.halos(100))


@pytest.mark.parametrize(
    "name",
    [
        *("association", "feature_counts", "feature_layout", "features", "projection"),
        *("similarity", "tracks", "transfer_function", "variable_ranking", "voxel_vectors"),
    ],
)
def test_a_figure_names_its_expected_input(name):
    for wrong in (lv.Voxel2Vec(), xr.Dataset({"a": ("x", np.ones(2))})):
        with pytest.raises(lv.InputError, match="pass the result of"):
            getattr(lv.plot, name)(wrong)


def test_a_missing_extra_is_distinguished_from_a_broken_one(tmp_path, monkeypatch):
    with pytest.raises(ImportError, match=r'^absent is needed.*pip install "lvdask\[formats\]"'):
        import_extra("absent.reader", "formats")
    (tmp_path / "broken_reader.py").write_text("raise ImportError('no libGL')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(lv.LvdaskError, match="fails to import: no libGL"):
        import_extra("broken_reader", "formats")
