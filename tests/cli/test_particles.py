import matplotlib.image
import numpy as np
import pytest

import lvdask as lv
from lvdask.cli import main
from tests.particles.reference import compute_best_f1


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lv.datasets.halos(4000).to_netcdf("snap.nc")
    return "snap.nc"


def test_the_demo_finds_its_halos(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["demo"]) == 0
    captured = capsys.readouterr()
    assert "cluster 2" in captured.out
    assert "training" in captured.err
    result = lv.load("demo.zarr")
    assert compute_best_f1(result["label"], result["in_halo"]) > 0.9
    assert matplotlib.image.imread("demo.png")[..., :3].std() > 0.1


def test_cluster_and_threads_give_the_same_labels(snapshot, _cluster, capsys):  # noqa: PT019
    arguments = ["particles", snapshot, "-o", "out.zarr", "--radius", "5", "--chunks", "1500", "-q"]
    assert main([*arguments, "--scheduler", _cluster.scheduler_address]) == 0
    first = lv.load("out.zarr").compute()
    assert main(arguments) == 0
    assert capsys.readouterr().err == ""
    result, model, kmeans = (lv.load(f"out.zarr/{part}") for part in ("", "model", "kmeans"))
    np.testing.assert_array_equal(result["label"], first["label"])
    np.testing.assert_array_equal(kmeans.predict(model.transform(result)), result["label"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "snap.nc"], "lvdask did not write"),
        (["-o", "mine.zarr"], "mine.png exists"),
        (["-o", "o.zarr", "--attributes", "speed"], "no attribute 'speed'"),
        (["-o", "o.zarr", "--radius", "60"], "half the periodic box"),
        (["-o", "o.zarr", "--step", "3"], "--step"),
        (["-o", "o.zarr", "--box", "0", "1", "2"], "--box"),
        (["-o", "o.zarr", "--scheduler", "fast"], "--scheduler"),
    ],
)
def test_errors_are_one_line_and_nothing_is_lost(snapshot, tmp_path, capsys, arguments, message):
    (tmp_path / "mine.png").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["particles", snapshot, "-q", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_input_named_by_a_pattern_is_not_replaced(tmp_path, capsys):
    lv.save(lv.datasets.halos(100), tmp_path / "run1.zarr")
    assert main(["particles", f"{tmp_path}/run*.zarr", "-o", f"{tmp_path}/run1.zarr"]) == 1
    assert "would replace the input" in capsys.readouterr().err
