"""An export holds the values of its source."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import lvdask as lv

TABLE = pd.DataFrame(
    {
        "id": pd.array([2**60 + 1, None], "Int64"),
        "count": pd.array([3, None], "Int16"),
        "risk": pd.Categorical(["=high", "low"], ["low", "=high"], ordered=True),
        "time": pd.date_range("2020-01-01", periods=2, tz="Asia/Tokyo"),
    }
)


def test_parquet_keeps_pandas_dtypes(tmp_path):
    lv.export(TABLE, tmp_path / "table.parquet")
    loaded = pd.read_parquet(tmp_path / "table.parquet", dtype_backend="numpy_nullable")
    pd.testing.assert_frame_equal(loaded, TABLE, check_exact=True, check_categorical=False)
    assert loaded["risk"].cat.ordered
    assert loaded["risk"].cat.codes.tolist() == [1, 0]


def test_csv_keeps_digits_and_escapes_categories(tmp_path):
    lv.export(TABLE.drop(columns="time"), tmp_path / "table.csv")
    rows = (tmp_path / "table.csv").read_text().splitlines()
    assert rows[1:] == [f'{2**60 + 1},3,"\'=high"', ',,"low"']


def test_netcdf_keeps_digits_of_nullable_integers(tmp_path):
    lv.export(xr.Dataset({"id": ("row", TABLE["id"].array)}), tmp_path / "table.nc")
    loaded = xr.load_dataset(tmp_path / "table.nc", mask_and_scale=False)["id"]
    assert loaded.values.tolist() == [2**60 + 1, loaded.attrs["missing_value"]]


def test_integer_sentinel_becomes_null(tmp_path):
    ids = xr.DataArray(np.array([7, -1], ">i8"), dims="row", name="id", attrs={"missing_value": -1})
    lv.export(ids, tmp_path / "ids.parquet")
    assert pd.read_parquet(tmp_path / "ids.parquet")["id"].isna().tolist() == [False, True]


@pytest.mark.parametrize(("dtype", "expected"), [("f4", [2, 4]), ("i2", [1, 2])])
def test_only_integers_are_read_as_packed(tmp_path, dtype, expected):
    array = xr.DataArray(np.array([2, 4], dtype), name="density", attrs={"scale_factor": 0.5})
    lv.export(array, tmp_path / "density.nc")
    assert xr.load_dataarray(tmp_path / "density.nc").values.tolist() == expected
    assert array.attrs == {"scale_factor": 0.5}


def test_rotated_coordinates_keep_their_units(tmp_path):
    attrs = {"standard_name": "grid_latitude", "units": "degrees"}
    lv.export(xr.DataArray([1, 2], {"rlat": ("rlat", [0.0, 1.0], attrs)}), tmp_path / "rotated.nc")
    assert xr.load_dataset(tmp_path / "rotated.nc")["rlat"].attrs["units"] == "degrees"


def test_columns_with_equal_names_as_text_are_rejected(tmp_path):
    with pytest.raises(lv.InputError, match="two columns are named '1'"):
        lv.export(pd.DataFrame({1: [0], "1": [1]}), tmp_path / "table.csv")
