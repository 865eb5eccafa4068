import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import lvdask as lv


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    return pd.DataFrame(rng.random((50, 4)), columns=["X", "Y", "Z", "heat"]).assign(ID=range(50))


@pytest.mark.parametrize("kind", ["pandas", "dask", "indexed", "xarray", "vector", "nullable"])
def test_containers_give_the_same_particles(table, kind):
    vector = (("axis", "atom"), table[["X", "Y", "Z"]].to_numpy().T)
    source = {
        "pandas": lambda: table,
        "dask": lambda: dd.from_pandas(table, npartitions=4),
        "indexed": lambda: table.set_index("ID"),
        "xarray": lambda: xr.Dataset({name: ("n", column) for name, column in table.items()}),
        "vector": lambda: xr.Dataset(
            {"pos": vector, "heat": ("atom", table.heat), "id": ("atom", table.ID)}
        ),
        "nullable": lambda: table.convert_dtypes(),
    }[kind]()
    ds = lv.as_particles(source)
    assert (set(ds.coords), list(ds.data_vars)) == ({"x", "y", "z", "id"}, ["heat"])
    for name, column in table.items():
        np.testing.assert_array_equal(ds[name.lower()], column)
    np.testing.assert_array_equal(ds.attrs["box_max"], table[["X", "Y", "Z"]].max())
    assert ds.attrs["periodic"].tolist() == [0, 0, 0]


def test_lazy_data_with_a_box_is_not_read(no_compute):
    ds = lv.datasets.halos(100).chunk(particle=30)
    with no_compute():
        assert lv.as_particles(ds, periodic="xz").attrs["periodic"].tolist() == [1, 0, 1]
        frame = ds.lv.to_dataframe()
    assert frame.npartitions == 4
    np.testing.assert_array_equal(frame["velocity_y"].compute(), ds["velocity"].sel(axis="y"))


def test_the_input_is_not_modified(table):
    source = xr.Dataset({name: ("n", column) for name, column in table.items()})
    before = source.copy(deep=True)
    lv.as_particles(source, (0, 1), True)
    xr.testing.assert_identical(source, before)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: t.drop(columns="X"), {}, "no coordinates x and y among Y, Z, heat, ID"),
        (lambda t: t[:0], {}, "no particles"),
        (lambda t: t.assign(X=np.nan), {}, "no particles with a position"),
        (lambda t: t.assign(X="a"), {}, "must be numbers"),
        (lambda t: t, {"periodic": True}, "need their box"),
        (lambda t: t, {"box": (0, 0.5)}, "no longer fits"),
        (lambda t: t, {"box": (1, 0)}, "low below high"),
        (lambda t: t, {"box": 5}, r"box must be \(low, high\)"),
        (lambda t: t, {"box": (0, 1), "periodic": [True, False]}, "periodic must be"),
        (lambda t: t, {"positions": ["a", "b"]}, "there is no 'a'"),
        (lambda t: t.to_numpy(), {}, "must be an xarray Dataset or a DataFrame"),
        (lambda t: xr.Dataset(coords={"x": [1, 2], "y": [1]}), {}, "open_volume"),
    ],
)
def test_bad_input(table, change, options, message):
    with pytest.raises(lv.InputError, match=message):
        lv.as_particles(change(table), **options)


def test_units_are_never_mixed():
    ds = lv.datasets.halos(10)
    ds["z"].attrs["units"] = "m"
    with pytest.raises(lv.InputError, match="different units"):
        lv.as_particles(ds)
