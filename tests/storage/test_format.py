import itertools
import json
from pathlib import Path

import cftime
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import lvdask as lv
from lvdask.core.sampling import sample_rows

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_dataset_round_trips_and_opens_in_xarray(put, tmp_path):
    ds = (
        lv.datasets.halos(100)
        .chunk(particle=(10, 60, 30))
        .assign(zero=("particle", np.zeros(100, "i4")))
    )
    lv.save(put(ds), tmp_path / "a.zarr")
    loaded = lv.load(tmp_path / "a.zarr")
    xr.testing.assert_identical(loaded, ds)
    assert loaded.dtypes == ds.dtypes
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "a.zarr"), ds)


@pytest.mark.parametrize("name", [None, "a", "x", "a/b"])
def test_a_dataarray_keeps_its_name(tmp_path, name):
    array = xr.DataArray([1.5, np.nan], {"x": [3, 4]}, name=name, attrs={"units": "K"})
    lv.save(array, tmp_path / "a")
    xr.testing.assert_identical(lv.load(tmp_path / "a"), array)


def test_dataframe_round_trips(tmp_path):
    table = pd.DataFrame(
        {"a/b": [1.5, np.nan], 3: [True, False], "s": ["x", "y"]}, pd.Index([4, 2], name="g")
    )
    lv.save(table, tmp_path / "t")
    pd.testing.assert_frame_equal(lv.load(tmp_path / "t"), table)


def test_a_result_can_replace_the_one_it_is_read_from(tmp_path):
    lv.save(xr.DataArray([1, 2]).chunk(1), tmp_path / "a")
    lv.save(lv.load(tmp_path / "a") * 2, tmp_path / "a")
    assert lv.load(tmp_path / "a").values.tolist() == [2, 4]
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


@pytest.mark.parametrize("kind", ["file", "directory", "zarr", "added", "added to part"])
def test_what_lvdask_did_not_write_is_never_replaced(tmp_path, kind):
    path, array = tmp_path / "out", xr.DataArray([1], name="a")
    if kind == "zarr":
        array.to_zarr(path, zarr_format=2)
    elif kind.startswith("added"):
        lv.save(array, path, {"part": array})
    user_file = {"file": path, "added to part": path / "part/notes", "zarr": path / "a/0"}.get(
        kind, path / "notes"
    )
    user_file.parent.mkdir(exist_ok=True)
    user_file.write_text("mine")
    with pytest.raises(FileExistsError, match="lvdask did not write"):
        lv.save(array, path)
    assert user_file.read_text() == "mine"


def test_a_failed_save_leaves_the_old_result(tmp_path):
    lv.save(xr.DataArray([1, 2]), tmp_path / "a")
    failing = xr.DataArray([3, 4]).chunk(1)
    failing.data = failing.data.map_blocks(lambda block: 1 // 0, meta=failing.data._meta)
    with pytest.raises(ZeroDivisionError):
        lv.save(failing, tmp_path / "a")
    assert lv.load(tmp_path / "a").values.tolist() == [1, 2]
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_save_killed_between_its_renames_leaves_the_old_result(tmp_path):
    lv.save(xr.DataArray([1]), tmp_path / "a")
    (tmp_path / "a").rename(tmp_path / ".a.lvdask-previous")
    assert lv.load(tmp_path / "a").values[0] == 1
    lv.save(xr.DataArray([2]), tmp_path / "a")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_newer_format_is_rejected(tmp_path):
    lv.save(xr.DataArray([1]), tmp_path / "a")
    file = tmp_path / "a/.zattrs"
    header = json.loads(json.loads(file.read_text())["lvdask"])
    assert (header["format"], header["version"]) == (2, lv.__version__)
    file.write_text(json.dumps({"lvdask": json.dumps(header | {"format": 3})}))
    with pytest.raises(lv.InputError, match="upgrade lvdask"):
        lv.load(tmp_path / "a")


def test_load_rejects_missing_and_foreign_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        lv.load(tmp_path / "none")
    with pytest.raises(lv.InputError, match="not saved by lvdask"):
        lv.load(tmp_path)


def test_format_1_still_opens_and_gives_the_same_results():
    directory = FIXTURES / "particles_v1.zarr"
    result, model, kmeans = (lv.load(directory / part) for part in ("", "model", "kmeans"))
    latent = model.transform(result)
    np.testing.assert_allclose(latent, result["latent"], atol=1e-4)
    np.testing.assert_array_equal(kmeans.predict(latent), result["label"])
    assert lv.load(directory / "array").values.tolist() == [1, 2]
    assert lv.load(directory / "table")["count"].to_dict() == {0: 7, 1: 5}


def test_format_1_attributes_do_not_change_values():
    loaded = lv.load(FIXTURES / "attributes_format_1.zarr")
    expected = xr.Dataset(
        {
            "density": ("month", [1.0, 2.0], {"scale_factor": 0.5, "add_offset": 1.0}),
            "count": ("month", [0, -1], {"_FillValue": -1}),
            "age": ("month", [3, 4], {"units": "days since 2000-01-01"}),
            "duration": ("month", np.array([1, 2], "m8[s]")),
            "flag": ("month", [True, False]),
        },
        {
            "month": (
                "month",
                [0.0, 1.0],
                {"units": "months since 2000-01-01", "calendar": "standard"},
            ),
            "time": ("month", np.array(["2020-01-01", "2020-01-02"], "M8[ns]")),
            "model_time": ("month", [cftime.Datetime360Day(2000, 2, day) for day in (29, 30)]),
        },
    )
    xr.testing.assert_identical(loaded, expected)


@pytest.mark.parametrize("row_count", [10, 1001, 10**13])
def test_row_sample_is_independent_of_chunking(row_count):
    expected = sample_rows(row_count, 100, 3)
    boundaries = [0, 1, row_count // 3, row_count // 3, row_count - 1, row_count]
    pieces = [sample_rows(row_count, 100, 3, *span) for span in itertools.pairwise(boundaries)]
    np.testing.assert_array_equal(np.concatenate(pieces), expected)
    assert len(set(expected)) == min(row_count, 100)


def test_replaced_or_incomplete_result_raises(tmp_path):
    lv.save(xr.DataArray([1, 2, 3], name="a").chunk(1), tmp_path / "a")
    old = lv.load(tmp_path / "a")
    lv.save(old * 2, tmp_path / "a")
    with pytest.raises(lv.InputError, match="load it again"):
        old.compute()
    (tmp_path / "a/a/1").unlink()
    with pytest.raises(lv.InputError, match="damaged"):
        lv.load(tmp_path / "a")
