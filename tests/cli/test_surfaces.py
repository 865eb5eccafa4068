import numpy as np
import pandas as pd
import pytest
import xarray as xr

import lvdask as lv
from lvdask.cli import main
from tests.surfaces.reference import create_ball


@pytest.fixture(autouse=True)
def _write_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_ball(10).to_netcdf("ball.nc", engine="h5netcdf")
    times = pd.Index(pd.date_range("2020-01-01", periods=2), name="time")
    series = xr.concat([create_ball(10) * 2, create_ball(10)], times)
    xr.Dataset({"a": series, "b": -series}).to_netcdf("run.nc", engine="h5netcdf")


def run_isosurface(text):
    return main(["isosurface", "-q", *text.split()])


def test_default_options(tmp_path, capsys):
    assert run_isosurface("ball.nc --level -0.7") == 0
    expected = lv.isosurface(create_ball(10), -0.7).compute()
    xr.testing.assert_identical(lv.load("ball_ball_-0.7.zarr"), expected)
    assert (tmp_path / "ball_ball_-0.7.png").exists()
    assert f"{expected.sizes['face']} triangles" in capsys.readouterr().out


@pytest.mark.parametrize("step", ["--isel time=1", "--sel time=2020-01-02"])
def test_a_step_with_a_sample_is_written_to_a_mesh_file(step):
    meshio = pytest.importorskip("meshio")
    assert run_isosurface(f"run.nc --level -0.7 -v a {step} --sample b -o a.ply --no-picture") == 0
    mesh = meshio.read("a.ply")
    assert (mesh.points == lv.isosurface(create_ball(10), -0.7).compute()["vertices"]).all()
    assert mesh.point_data["b"] == pytest.approx(0.7)


def test_other_steps_and_close_levels_get_other_names(tmp_path):
    for step, level in [
        ("--isel time=0", -0.7),
        ("--isel time=1", -0.7),
        ("--isel time=1", -0.7000001),
    ]:
        assert run_isosurface(f"run.nc -v a {step} --level {level} --no-picture") == 0
    assert len(list(tmp_path.glob("*.zarr"))) == 3


def test_an_empty_mesh_is_reported(capsys):
    assert run_isosurface("ball.nc --level 9") == 0
    assert "never cross this level (they run from -1.73205 to" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run.nc", "--variable among: a, b"),
        ("run.nc -v c", "no variable 'c'"),
        ("run.nc -v a", "--isel time=0"),
        ("run.nc -v a --isel time=7", "time has 2 values"),
        ("run.nc -v a --sel time=never", "matches nothing"),
        ("run.nc -v a --sel step=1", "the dimensions are"),
        ("ball.nc --sample c", "no variable 'c'"),
        ("ball.nc -o run.nc", "ends in .ply"),
        ("absent.nc", "absent.nc"),
    ],
)
def test_errors_name_the_option_and_write_nothing(tmp_path, capsys, arguments, message):
    assert run_isosurface(f"{arguments} --level 0") == 1
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ball.nc", "run.nc"]


def test_a_raw_file_with_its_layout(tmp_path):
    np.pad(np.ones((1, 1, 1), ">u2"), 1).tofile(tmp_path / "a.bin")
    layout = ["--shape", "3", "3", "3", "--dtype", ">u2", "--spacing", "2"]
    arguments = ["isosurface", str(tmp_path / "a.bin"), "--level", "0.5", "--no-picture", *layout]
    assert main([*arguments, "-o", str(tmp_path / "m.zarr")]) == 0
    assert np.ptp(lv.load(tmp_path / "m.zarr")["vertices"].values, axis=0).tolist() == [2, 2, 2]


def test_feature_boundary_is_extracted():
    label = (create_ball(10) * -3).astype(int).rename("label")
    label.to_netcdf("labels.nc", engine="h5netcdf")
    assert run_isosurface("labels.nc --feature 2 --no-picture") == 0
    expected = lv.isosurface(label == 2, 0.5).compute()
    assert expected.sizes["face"]
    xr.testing.assert_equal(lv.load("labels_label_feature_2.zarr"), expected)


def test_absent_feature_is_reported(capsys):
    lv.save(
        xr.Dataset({"label": (create_ball(10) > -0.7).astype(int)}, {"feature": [0, 1]}), "f.zarr"
    )
    assert run_isosurface("f.zarr --feature 2") == 1
    assert "no feature 2; they go from 0 to 1" in capsys.readouterr().err
    assert run_isosurface("ball.nc --feature 2") == 0
    assert "no voxel has this label" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("output", "mode", "expected_mode"),
    [("a.zarr", 0o700, 0o600), ("a.zarr", 0o754, 0o640), ("a.ply", 0o600, 0o600)],
)
def test_new_image_is_as_private_as_its_result(tmp_path, output, mode, expected_mode):
    assert run_isosurface(f"ball.nc --level -0.7 -o {output} --no-picture") == 0
    (tmp_path / output).chmod(mode)
    assert run_isosurface(f"ball.nc --level -0.7 -o {output}") == 0
    (image_path,) = tmp_path.glob("*.png")
    assert (
        image_path.stat().st_mode & 0o777 == expected_mode & (tmp_path / "ball.nc").stat().st_mode
    )
    assert not list(tmp_path.glob(".*"))
