"""``load(save(x))`` is identical to ``x``."""

import datetime
import decimal
import tempfile
from pathlib import Path

import cftime
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

import lvdask as lv

DTYPES = [
    *["?", "i1", "u1", "i2", ">i4", "i8", "u8", "f2", "f4", ">f8", "f8", "c8", "c16", "U3", "S3"],
    *[f"{kind}8[{unit}]" for kind in "mM" for unit in ("s", "ms", "us", "ns")],
]
CALENDARS = ["standard", "proleptic_gregorian", "noleap", "all_leap", "360_day", "julian"]
ATTRIBUTES = [
    {"scale_factor": 0.5, "add_offset": np.float32(3)},
    {"_FillValue": 0},
    {"_FillValue": np.float64(-999.5), "missing_value": 1},
    {"units": "days since 2000-01-01", "calendar": "noleap"},
    {"units": "months since 2000-01-01"},
    {"units": "seconds", "dtype": "timedelta64[s]"},
    {"dtype": "bool", "_Unsigned": "true", "_Encoding": "utf-8"},
    {"coordinates": "absent", "bounds": "absent", "grid_mapping": "absent"},
    {"lvdask": "mine", "_ARRAY_DIMENSIONS": ["other"], "_NCProperties": "", "": 1, 7: "seven"},
    {"array": np.eye(2, dtype="f4"), "empty": np.empty((0, 2), "i2"), "scalar": np.uint64(2**63)},
    {"tuple": (1, (2.0, "3")), "nested": {1: None, "tuple": [b"\xff"]}, "set": {1, 2}},
    {"nan": float("nan"), "infinity": -np.inf, "large": 2**80, "complex": 1j, "flag": np.True_},
    {"date": datetime.date(2020, 2, 29), "time": np.datetime64("2020-01-01T12"), "path": Path("a")},
    {"start": pd.Timestamp("2020-01-01", tz="Asia/Tokyo"), "end": cftime.Datetime360Day(1, 2, 30)},
]
ENCODINGS = [
    {},
    {"dtype": "int8", "scale_factor": 10.0, "_FillValue": -1},
    {"units": "days since 1900-01-01", "dtype": "float32"},
    {"chunks": (7, 7, 7), "compressors": "unknown"},
]
COLUMNS = {
    "nullable": pd.array([2**63 - 1, None, 2**53 + 1], "Int64"),
    "unsigned": pd.array([2**64 - 1, 0, None], "UInt64"),
    "boolean": pd.array([True, None, False], "boolean"),
    "float": pd.array([0.1, None, np.inf], "Float32"),
    "arrow": pd.array([2**60 + 1, None, 0], "int64[pyarrow]"),
    "ordered": pd.Categorical(["b", "a", "b"], ["z", "b", "a"], ordered=True),
    "integer_categories": pd.Categorical([2**60 + 1, None, 3], [2**60 + 1, 3]),
    "binned": pd.cut([1, 5, 9], 2),
    "text": pd.array(["", None, "nan"], "str"),
    "string": pd.array(["\ufffc1", None, "a\n\0"], "string"),
    "zoned": pd.DatetimeIndex(["2020-10-25", None, "2021-07-01"], tz="Europe/Berlin").array,
    "period": pd.period_range("2020-01", periods=3, freq="M").array,
    "interval": pd.interval_range(0, 3).array,
}
OBJECTS = ["a", "", None, np.nan, 2**70, b"\0", "\ud800", (1, 2), decimal.Decimal("0.10")]


def save_and_load(obj):
    with tempfile.TemporaryDirectory() as directory:
        lv.save(obj, Path(directory, "result.zarr"))
        loaded = lv.load(Path(directory, "result.zarr"))
        return loaded if isinstance(loaded, pd.DataFrame) else loaded.compute()


def describe_attrs(attrs):
    """Return text that differs if a value or its type does."""
    return {key: repr(value) for key, value in attrs.items()}


def assert_round_trip(dataset):
    expected = dataset.copy(deep=True).compute()
    loaded = save_and_load(dataset)
    assert list(loaded.data_vars) == list(expected.data_vars)
    assert list(loaded.coords) == list(expected.coords)
    assert set(loaded.xindexes) == set(expected.xindexes)
    assert describe_attrs(loaded.attrs) == describe_attrs(expected.attrs)
    for name, variable in expected.variables.items():
        actual = loaded.variables[name]
        assert (actual.dims, actual.shape) == (variable.dims, variable.shape)
        assert actual.dtype == variable.dtype
        assert describe_attrs(actual.attrs) == describe_attrs(variable.attrs)
        assert describe_attrs(dataset[name].attrs) == describe_attrs(variable.attrs)
        assert repr(actual.values.tolist()) == repr(variable.values.tolist())


@st.composite
def draw_variable(draw, sizes):
    dims = draw(st.lists(st.sampled_from(list(sizes)), unique=True))
    shape = tuple(sizes[dim] for dim in dims)
    if draw(st.integers(0, 4)) == 0:
        offsets = draw(numpy_strategies.arrays("i8", shape, elements=st.integers(0, 10**17)))
        calendar = draw(st.sampled_from(CALENDARS))
        dates = cftime.num2date(offsets.ravel(), "microseconds since 0001-01-01", calendar)
        values = np.array(dates, object).reshape(shape)
    else:
        values = draw(numpy_strategies.arrays(draw(st.sampled_from(DTYPES)), shape))
    attrs, encoding = draw(st.sampled_from(ATTRIBUTES)), draw(st.sampled_from(ENCODINGS))
    variable = xr.Variable(dims, values, attrs, encoding)
    return variable.chunk(2) if draw(st.booleans()) else variable


@st.composite
def draw_dataset(draw):
    sizes = {"x": draw(st.integers(0, 3)), "y": draw(st.integers(1, 3))}
    variables = {name: draw(draw_variable(sizes)) for name in ("z", "a b", "coordinate")}
    dataset = xr.Dataset(variables, attrs=draw(st.sampled_from(ATTRIBUTES)))
    return dataset.set_coords("coordinate")


@given(draw_dataset())
def test_random_dataset_is_identical(dataset):
    assert_round_trip(dataset)


@pytest.mark.parametrize("dtype", ["i2", "f4", "M8[s]", "?"])
def test_attributes_never_change_values(dtype):
    values = np.array([0, 1, -999]).astype(dtype)
    assert_round_trip(xr.Dataset({f"v{k}": ("x", values, a) for k, a in enumerate(ATTRIBUTES)}))


def test_time_indexes_of_all_calendars_are_identical():
    coords = {
        calendar: xr.date_range("0001-02-28", periods=2, calendar=calendar, use_cftime=True)
        for calendar in CALENDARS
    }
    coords["numpy"] = np.array(["1500-01-01", "NaT"], "M8[s]")
    dataset = xr.Dataset(coords=coords)
    assert_round_trip(dataset)
    xr.testing.assert_identical(save_and_load(dataset), dataset)


def test_object_arrays_are_identical():
    values = np.fromiter(OBJECTS, object)
    assert_round_trip(
        xr.Dataset(
            {
                "mixed": ("x", values),
                "lazy": xr.Variable("y", np.array(["a", "bc", ""], object)).chunk(2),
                "variable_width": ("y", np.array(["a", "bc", ""], "T")),
                "scalar": ((), np.array("a", object)),
                "empty": ("z", np.array([], object)),
            }
        )
    )


def test_indexes_are_identical():
    coords = xr.Coordinates({"x": [3, 1], "id": ("x", [7, 8])}, indexes={})
    array = xr.DataArray([1.0, 2.0], coords, "x", name=("a", 1)).set_xindex("id")
    array = array.assign_coords({"values": 1, "with space": 2}).expand_dims(bins=2, name=["a"])
    array = array.assign_coords(bins=pd.interval_range(0, 2))
    loaded = save_and_load(array)
    xr.testing.assert_identical(loaded, array)
    assert set(loaded.xindexes) == {"id", "bins", "name"}


def test_pandas_dtypes_are_identical():
    table = pd.DataFrame(COLUMNS).assign(objects=pd.Series(OBJECTS[2:5], dtype=object))
    table.attrs = {"box": (1, 2)}
    for rows in (table, table[:0]):
        loaded = save_and_load(rows)
        pd.testing.assert_frame_equal(loaded, rows, check_exact=True, check_index_type=True)
        assert loaded.attrs == table.attrs
    dataset = xr.Dataset({name: ("row", COLUMNS[name]) for name in ("nullable", "ordered")})
    assert_round_trip(dataset)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(2, 8, 2, name="row"),
        pd.date_range("2020", periods=3, freq="MS", tz="UTC"),
        pd.MultiIndex.from_arrays([["a", "a", "b"], COLUMNS["ordered"]], names=["key", None]),
        pd.Index([1, "a", (2, 3)], tupleize_cols=False),
        pd.Index(["a", "a", "b"]),
    ],
)
def test_table_axes_are_identical(index):
    table = pd.DataFrame(np.eye(3), index, index)
    pd.testing.assert_frame_equal(save_and_load(table), table, check_index_type=True)


def test_xarray_reads_the_same_values(tmp_path):
    dataset = xr.Dataset(
        {
            "density": ("time", [1.0, 2.0], {"scale_factor": 0.5}),
            "duration": ("time", np.array([1, "NaT"], "m8[ns]")),
            "name": ("time", np.array(["a", "é"], object)),
        },
        {
            "time": np.array(["2020-01-01", "2020-01-02"], "M8[ns]"),
            "model_time": ("time", [cftime.Datetime360Day(2000, 2, day) for day in (29, 30)]),
        },
    )
    lv.save(dataset, tmp_path / "result.zarr")
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "result.zarr"), dataset)


def test_changes_made_with_xarray_are_loaded(tmp_path):
    path = tmp_path / "result.zarr"
    lv.save(xr.Dataset({"a": ("x", [1, 2]), "b": ("x", [3, 4])}, attrs={"box": (1, 2)}), path)
    times = np.array(["2020-01-01", "2020-01-02"], "M8[ns]")
    derived = xr.open_zarr(path)[["a"]].assign_coords(x=times).assign_attrs(box=[5])
    derived.to_zarr(tmp_path / "derived.zarr", zarr_format=2)
    del derived.attrs["lvdask"]
    xr.testing.assert_identical(lv.load(tmp_path / "derived.zarr"), derived)


@pytest.mark.parametrize(
    ("obj", "message"),
    [
        (xr.DataArray([1], name="a", attrs={"callback": print}), "attribute 'callback' of 'a'"),
        (pd.DataFrame({"handle": [object()]}), "column 'handle'"),
        (xr.Dataset({"a": ((0,), [1])}), "dimension 0"),
        (xr.Dataset({"a": (("x", "y"), [[1]])}).stack(row=["x", "y"]), "reset_index"),
    ],
)
def test_unsupported_content_is_rejected_before_writing(tmp_path, obj, message):
    with pytest.raises(lv.InputError, match=message):
        lv.save(obj, tmp_path / "result.zarr")
    assert not list(tmp_path.iterdir())
