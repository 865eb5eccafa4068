import numpy as np
import pandas as pd
import pytest
import xarray as xr

import lvdask as lv
from lvdask.cli import main
from lvdask.cli.groups import _resolve_cluster_labels
from lvdask.particles.density import estimate_cluster_densities


@pytest.fixture
def ds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ds = lv.datasets.halos(12_000)
    for step in range(3):
        ds.assign_coords(x=(ds["x"] + step) % 100).to_netcdf(f"snap_{step}.nc")
    return ds


def run_command(text):
    return main([*text.split(), "-q"])


def test_halos_are_found_measured_exported_and_tracked(ds):
    assert run_command("particles snap_*.nc --radius 4 --step 1 -o halos.zarr") == 0
    assert run_command("separate halos.zarr --cluster 1 --eps 1.5 -o groups.zarr") == 0
    result = lv.load("halos.zarr")
    expected = lv.separate(result, result["label"] == 1, 1.5, min_size=20)
    np.testing.assert_array_equal(lv.load("groups.zarr")["group"], expected)

    assert run_command("export groups.zarr/table -o groups.csv") == 0
    table = pd.read_csv("groups.csv", index_col="group")
    measured = lv.measure(result.drop_vars("latent"), expected)
    pd.testing.assert_frame_equal(table, measured, check_like=True)

    assert run_command("track snap_*.nc --groups groups.zarr/table --largest 3 -o paths.zarr") == 0
    x = lv.load("paths.zarr")["x"]
    np.testing.assert_allclose(x, (table["x"][:3].values[:, None] + [-1, 0, 1]) % 100, atol=0.3)


def test_a_snapshot_is_split_by_friends_of_friends(ds, capsys):
    assert run_command("separate snap_*.nc --step 0 -o groups.zarr") == 0
    expected = lv.separate(ds, linking_length=0.2, min_size=20)
    np.testing.assert_array_equal(lv.load("groups.zarr")["group"], expected)
    assert run_command("separate snap_0.nc --eps 1e-6 -o none.zarr") == 0
    assert "no group has 20 particles" in capsys.readouterr().out
    assert run_command("separate groups.zarr -o groups.zarr/table") == 1
    assert "inside the input" in capsys.readouterr().err
    assert run_command("separate snap_0.nc -o groups.csv") == 1
    assert "a Zarr directory, such as groups.zarr" in capsys.readouterr().err
    for arguments, message in {
        "separate snap_0.nc --cluster 1": "has labels",
        "track snap_*.nc --groups none.zarr": "holds no group",
        "track snap_*.nc --center 1 2 3": "needs --width",
    }.items():
        assert run_command(f"{arguments} -o out.zarr") == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("label_value", [0, 1])
def test_the_densest_cluster_is_found_for_any_label(ds, label_value):
    ds.assign(label=(ds["in_halo"] == label_value).astype(int)).to_netcdf("labelled.nc")
    labelled = lv.open_particles("labelled.nc")
    assert _resolve_cluster_labels(labelled, ["densest"]) == [label_value]


def test_densities_are_multiples_of_the_lowest():
    x, y = np.random.default_rng(0).random((2, 10_000))
    label = (np.arange(10_000) >= 2000).astype(int)
    x[0] = np.nan
    ds = xr.Dataset({"label": ("particle", label)})
    ds = ds.assign_coords(x=("particle", (x + label) * 1e-30), y=("particle", y * 1e-30))
    assert estimate_cluster_densities(ds).tolist() == pytest.approx([1, 4], rel=0.1)


def test_absent_cluster_is_rejected(ds, capsys):
    ds.assign(label=ds["in_halo"]).to_netcdf("labelled.nc")
    assert run_command("separate labelled.nc --cluster 1 7 --eps 1 -o out.zarr") == 1
    assert "--cluster 7 has no particles; the labels are 0, 1" in capsys.readouterr().err


def test_variables_and_steps_are_chosen_for_export(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    label = (("time", "y", "x"), np.arange(8).reshape(2, 2, 2))
    lv.save(xr.Dataset({"label": label, "voxels": ("feature", [1, 2, 3])}), "v.zarr")
    assert run_command("export v.zarr -v label --isel time=1 -o v.csv") == 0
    assert pd.read_csv("v.csv")["label"].tolist() == [4, 5, 6, 7]
    assert run_command("export v.zarr -v lable -o w.csv") == 1
    assert "there are: label, voxels" in capsys.readouterr().err


def test_input_files_are_exported(ds, capsys):
    assert run_command("export snap_*.nc --step 1 -o p.parquet") == 0
    np.testing.assert_array_equal(pd.read_parquet("p.parquet")["x"], (ds["x"] + 1) % 100)
    lv.export(xr.DataArray(np.arange(8.0).reshape(2, 2, 2), dims=("time", "y", "x")), "v.nc")
    assert run_command("export v.nc --isel time=1 -o v.csv") == 0
    assert pd.read_csv("v.csv")["values"].tolist() == [4, 5, 6, 7]
    for arguments, message in {
        "export snap_*.nc -o q.parquet": "choose one with --step",
        "export v.nc --step 1 -o w.nc": "choose with --isel",
        "export v.nc --isel time=1 -o v.nc": "would replace the input",
    }.items():
        assert run_command(arguments) == 1
        assert message in capsys.readouterr().err


def test_step_is_required_for_several_files(ds, capsys):
    assert run_command("separate snap_*.nc -o groups.zarr") == 1
    assert "choose it with --step, from 0 to 2" in capsys.readouterr().err


@pytest.mark.parametrize(("pair_distance", "expected_eps"), [(0.1, 0.2), (0.5, 1.5)])
def test_default_eps_of_cluster(tmp_path, monkeypatch, pair_distance, expected_eps):
    monkeypatch.chdir(tmp_path)
    x, y = np.mgrid[:10, :10].reshape(2, -1).astype(float)
    x[0] = 1 - pair_distance
    particles = lv.as_particles(pd.DataFrame({"x": x, "y": y}), box=([0, 0], [10, 10]))
    model = lv.PatchAutoencoder(radius=1.5, n_patches=64, max_steps=1).fit(particles)
    lv.save(particles.assign(label=("particle", np.zeros(100, int))), "in.zarr", {"model": model})
    assert run_command("separate in.zarr --cluster 0 --min-size 2 -o out.zarr") == 0
    assert lv.load("out.zarr")["group"].attrs["eps"] == pytest.approx(expected_eps)
