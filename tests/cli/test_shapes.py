import shutil
from pathlib import Path

import pytest
import xarray as xr

import lvdask as lv
from lvdask.cli import main
from lvdask.shapes import training

LEVEL_OPTIONS = "--levels 0.2 0.3 --min-points 50"


def run_shapes(text):
    action, *rest = text.split()
    return main(["shapes", action, "-q", *rest])


@pytest.fixture(scope="module")
def built_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shapes")
    ring, star, other = (
        lv.datasets.scattered_solids(1, kind, 20, seed).drop_attrs()
        for seed, kind in enumerate(["ring", "star", "ring"])
    )
    (directory / "new").mkdir()
    xr.concat([ring, star], "time").to_netcdf(directory / "run.nc", engine="h5netcdf")
    other.to_netcdf(directory / "new/run.nc", engine="h5netcdf")
    assert (
        run_shapes(f"build {directory}/run.nc {LEVEL_OPTIONS} --max-steps 2 -o {directory}/i.zarr")
        == 0
    )
    return directory


@pytest.fixture(autouse=True)
def _copy_files(built_directory, tmp_path, monkeypatch):
    shutil.copytree(built_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def read_printed_indices(capsys):
    rows = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    return [int(row) for row in rows if row.isdecimal()]


def test_each_step_is_a_source_and_a_query_draws_its_matches(capsys):
    index = lv.load("i.zarr")
    assert list(index.table["source"]) == ["run.nc (time=0)"] * 2 + ["run.nc (time=1)"] * 2
    assert len(index.model.loss_) == 1
    assert run_shapes("query i.zarr 0 --all-levels -k 2") == 0
    assert read_printed_indices(capsys) == list(index.query(0, 2, distinct=False).index)
    assert Path("i.png").exists()
    assert Path("i_0.png").exists()


def test_a_query_may_be_a_volume_or_a_mesh_file(capsys):
    pytest.importorskip("pyvista")
    lv.export(lv.load("i.zarr").shapes[3], "star.stl")
    assert run_shapes("query i.zarr star.stl -k 1 --no-picture") == 0
    assert read_printed_indices(capsys) == [3]
    Path("cut.stl").write_bytes(Path("star.stl").read_bytes()[:5000])
    assert run_shapes("query i.zarr cut.stl") == 1
    assert run_shapes("query i.zarr new/run.nc --level 0.3 -k 1 --no-picture") == 0
    assert read_printed_indices(capsys) in ([0], [1])


def test_adding_and_reusing_a_model():
    before = lv.load("i.zarr").codes
    assert run_shapes(f"build new/run.nc {LEVEL_OPTIONS} --add -o i.zarr --no-picture") == 0
    assert run_shapes(f"build run.nc new/run.nc --model i.zarr {LEVEL_OPTIONS} --no-picture") == 0
    added, rebuilt = lv.load("i.zarr"), lv.load("run_shapes.zarr")
    xr.testing.assert_identical(added.codes[:4], before)
    assert abs(added.codes.values - rebuilt.codes.values).max() < 1e-5
    assert rebuilt.table["source"].iloc[-1] == "new/run.nc"
    assert added.shapes[5].sizes["vertex"] == added.table["points"][5]


def test_an_interrupted_build_resumes_without_the_volumes(monkeypatch, capsys):
    def raise_interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    command = f"build run.nc {LEVEL_OPTIONS} --max-steps 2 --no-picture"
    with monkeypatch.context() as patch:
        patch.setattr(training, "_compute_loss", raise_interrupt)
        assert run_shapes(command) == 130
    monkeypatch.setattr(lv, "extract_shapes", raise_interrupt)
    assert run_shapes(command) == 0
    xr.testing.assert_identical(lv.load("run_shapes.zarr").codes, lv.load("i.zarr").codes)
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("build run.nc --levels 0.3", "lower --min-points 1500"),
        (f"build run.nc {LEVEL_OPTIONS} --add -o i.zarr", "already has shapes from"),
        ("build run.nc --add", "needs -o"),
        ("build run.nc -o run.nc", "did not write"),
        ("build run.nc --scale z", "DIM=LENGTH"),
        ("query i.zarr 4", "no shape 4"),
        ("query i.zarr run.nc", "give --level"),
        ("query i.zarr run.nc --level 0.3", "--isel"),
        ("query i.zarr new/run.nc --level 7", "no surface"),
        ("query i.zarr 0 -o a.jpg", ".png"),
    ],
)
def test_invalid_arguments_are_reported(command, message, capsys):
    def read_index_files():
        return {path: path.read_bytes() for path in Path("i.zarr").rglob("*") if path.is_file()}

    before = read_index_files()
    assert run_shapes(command) == 1
    assert message in capsys.readouterr().err
    assert read_index_files() == before
