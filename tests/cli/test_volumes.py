import numpy as np
import pytest
import xarray as xr

import lvdask as lv
from lvdask.cli import main


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ocean")
    ocean = lv.datasets.ocean(resolution=10, months=3)
    for k in range(3):
        ocean.isel(time=[k]).to_netcdf(directory / f"month_{k}.nc")
    return str(directory / "month_*.nc")


def test_the_result_equals_the_librarys(files, tmp_path, capsys):
    output = tmp_path / "out.zarr"
    assert main(["volume", files, "-o", str(output), "-v", "temperature", "salinity"]) == 0
    ocean, result = lv.open_volume(files), lv.load(output)
    expected = lv.Voxel2Vec().fit(ocean).classify(ocean)
    xr.testing.assert_allclose(result, expected)
    xr.testing.assert_equal(lv.load(output / "model").classify(ocean)["label"], expected["label"])
    assert result.attrs["lvdask_job"] == "volume"
    assert (tmp_path / "out.png").stat().st_size > 10_000
    summary = capsys.readouterr().out
    assert "periodic in lon" in summary
    assert f"{int(expected['voxels'][0]):,} voxels" in summary


def test_values_steps_and_a_preset(files, tmp_path):
    output, preset = tmp_path / "out.zarr", tmp_path / "salt.json"
    options = f"-v salinity --values 4 --steps 2 --window 0 1 1 --transfer-function {preset}"
    assert main(["volume", files, "-o", str(output), "-q", *options.split()]) == 0
    assert len(lv.load(output / "representative_values")) == 4
    assert lv.load(output / "association")["distance"].shape == (3, 3)
    assert np.isin(lv.load(output / "steps"), lv.load(output)["time"]).sum() == 2
    assert "RGBPoints" in preset.read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "among: temperature, salinity"),
        ("-v heat", "no field 'heat'"),
        ("-v salinity --bins 1", "bins"),
        ("-v salinity --transfer-function a.txt", ".json"),
    ],
)
def test_invalid_arguments_give_one_line_and_no_output(files, tmp_path, capsys, options, cause):
    assert main(["volume", files, "-o", str(tmp_path / "out.zarr"), *options.split()]) == 1
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
