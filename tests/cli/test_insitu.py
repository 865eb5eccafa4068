import numpy as np
import pandas as pd
import pytest
import xarray as xr

import lvdask as lv
from lvdask.cli import main
from tests.insitu.waves import create_pulse, to_data_array


def run_insitu(capsys, *args):
    assert main(["insitu", "-q", *map(str, args)]) == 0
    return capsys.readouterr().out


def test_a_wave_in_several_files_equals_the_library(tmp_path, capsys):
    runs = xr.concat(
        [to_data_array(*create_pulse(300, 40, length, travel=35)) for length in (5, 7)], "member"
    )
    for k in range(2):
        runs[:, 150 * k : 150 * k + 150].to_netcdf(tmp_path / f"run_{k}.nc")
    options = ["--thresholds", 0.01, 0.05, "--until", 0.4, "-o", tmp_path / "out.zarr"]
    text = run_insitu(capsys, tmp_path / "run_*.nc", *options)
    expected = lv.insitu.break_point(runs.sel(time=slice(0.4)), [0.01, 0.05], end_time=1)
    xr.testing.assert_equal(lv.load(tmp_path / "out.zarr").sel(variable="u", drop=True), expected)
    assert "u, member 1: break points at time 1\n  0.01    32" in text
    events = lv.load(tmp_path / "out.zarr/events").sel(variable="u", member=0, location=7)
    assert events["kind"].values[:3].tolist() == ["inflection", "maximum", "inflection"]
    assert (tmp_path / "out.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sep": ";", "decimal": ",", "encoding": "utf-8-sig"},
        {"sep": "\t", "encoding": "utf-16"},
    ],
)
def test_a_table_of_curves(tmp_path, capsys, options):
    t = np.linspace(0, 50, 101)
    table = {"Step": range(101), "Time (s)": t, "total mass": 2 - np.maximum(t - 31, 0) / 50}
    pd.DataFrame(table | {"heat": -((t - 12) ** 2)}).to_csv(
        tmp_path / "t.csv", index=False, **options
    )
    mass, heat = run_insitu(capsys, tmp_path / "t.csv").splitlines()
    assert float(mass.removeprefix("total mass  stage change at")) == pytest.approx(31, abs=0.05)
    assert heat == "heat        maximum at 12"


def test_a_table_with_a_row_for_each_time_and_location(tmp_path, capsys):
    to_data_array(*create_pulse(100, 30, 4, travel=28)).to_dataframe().to_csv(tmp_path / "long.csv")
    text = run_insitu(capsys, tmp_path / "long.csv", "--thresholds", 0.05)
    assert text.split() == ["u:", "break", "points", "at", "time", "1", "0.05", "11"]


def test_the_white_dwarf_table(data, tmp_path, capsys):
    path = data / "series/castro_wdmerger_freefall_diag.out"
    text = run_insitu(capsys, path, "-v", "KIN. ENERGY", "INT. ENERGY", "-o", tmp_path / "out.zarr")
    assert "KIN. ENERGY  maximum at 34.9133" in text
    assert "INT. ENERGY  maximum at 36.3301" in text


def test_times_are_parsed_and_printed_as_dates(tmp_path, capsys):
    days = xr.date_range("2001-01-01", periods=100, calendar="noleap")
    xr.DataArray(-abs(np.arange(100.0) - 40), {"time": days}, name="u").to_netcdf(tmp_path / "u.nc")
    assert "maximum at 2001-02-10" in run_insitu(capsys, tmp_path / "u.nc")
    assert "no maximum" in run_insitu(capsys, tmp_path / "u.nc", "--until", "2001-02-01")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a,b\n1,2\n2,3\n", [], "--dim"),
        ("time,b\n1,2\n2,3\n", ["-v", "c"], "no variable 'c'"),
        ("time,b\n1,2\n2,3\n", ["--thresholds", "0.1"], "dimension of locations"),
        ("time,b\n1,2\n2,3\n", ["--until", "0"], "no samples"),
        ("time,b\n1,2\n2,3\n", ["--until", "soon"], "--until must be"),
    ],
)
def test_bad_input(tmp_path, capsys, text, options, message):
    (tmp_path / "t.csv").write_text(text)
    assert main(["insitu", str(tmp_path / "t.csv"), *options]) != 0
    assert message in capsys.readouterr().err
