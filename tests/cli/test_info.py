from pathlib import Path

import numpy as np
import pytest

import lvdask as lv
from lvdask.cli import main


@pytest.fixture
def run_info(capsys):
    def run_command(*args):
        status = main(["info", "-q", *map(str, args)])
        out, err = capsys.readouterr()
        return " ".join(out.split()) if status == 0 else err

    return run_command


def test_particles(run_info, tmp_path):
    for step in (2, 10):
        lv.datasets.halos(100 * step).to_netcdf(tmp_path / f"snap_{step}.nc")
    text = run_info(tmp_path / "snap_*.nc", "--step", 1)
    for expected_text in (
        "kind particles in 3-D steps 2; below is step 1 size 1,000 particles",
        "z 0 to 100 Mpc periodic",
        "velocity float32 (3) km/s",
        "chunks 1 of up to 1,000 particles",
    ):
        assert expected_text in text
    assert "holds 2 steps" in run_info(tmp_path / "snap_*.nc", "--step", 2)


def test_volumes(run_info, tmp_path):
    np.zeros((4, 5, 6), ">i2").tofile(tmp_path / "a.raw")
    assert "raw values need shape=" in run_info(tmp_path / "a.raw")
    text = run_info(tmp_path / "a.raw", "--shape", 4, 5, 6, "--dtype", ">i2")
    assert "size 4 z x 5 y x 6 x; 240 B" in text
    assert "x 0 to 5 steps of 1 open fields values int16 (z, y, x) chunks 1 of" in text


def test_saved_results(run_info):
    fixtures = Path(__file__).parents[1] / "fixtures"
    for path in fixtures.glob("*.zarr"):
        assert "saved by lvdask" in run_info(path)
    assert "model (PatchAutoencoder)" in run_info(fixtures / "particles_v1.zarr")
    assert "kind table of" in run_info(fixtures / "particles_v1.zarr/table")


def test_unrecognised_file_gives_both_reasons_in_one_line(run_info, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(5))
    (line,) = run_info(tmp_path / "a.npy").splitlines()
    assert "a.npy as particles: positions are shaped" in line
    assert "As a volume: it holds no grid" in line
    assert "is a directory" in run_info(tmp_path)
    assert "matches no file" in run_info(tmp_path / "*.nc")


def test_control_characters_in_names_are_escaped(run_info, tmp_path):
    (tmp_path / "a.csv").write_text("x,y,\x1bcred\n1,2,3\n")
    assert "?cred int64" in run_info(tmp_path / "a.csv")


def test_every_real_file(run_info, data):
    for path in (data / "particles").iterdir():
        assert "kind particles in 3-D" in run_info(path)
    for path in [*(data / "volumes").glob("*.*"), data / "volumes/headsq/quarter.nhdr"]:
        expected = {
            "marine_heatwaves.nc": "kind volume in 2-D",
            "marine_heatwaves_unstructured.nc": "lies on an unstructured grid",
        }.get(path.name, "kind volume in 3-D")
        assert expected in run_info(path)


@pytest.mark.parametrize("name", ["shapes", "shape_index"])
def test_shapes_are_listed_by_source(run_info, name):
    path = Path(__file__).parents[1] / "fixtures" / f"{name}_format_1.zarr"
    table, text = lv.load(path).table, run_info(path)
    assert f"size {len(table)} shapes" in text
    for source, count in table["source"].value_counts().items():
        assert f"{source} {count} shapes" in text
    assert "vertices" not in text
