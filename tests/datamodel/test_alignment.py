import dask.dataframe as dd
import numpy as np
import pytest

import lvdask as lv


@pytest.fixture(scope="module")
def ds():
    return lv.datasets.halos(3000)


@pytest.fixture(scope="module")
def table(ds):
    return lv.to_dataframe(ds).compute().drop(columns=["velocity_y", "velocity_z"])


@pytest.mark.parametrize("lazy", [False, True])
def test_reordered_labels_are_rejected(ds, lazy):
    groups, weights = ds["in_halo"].sortby("id"), ds["velocity"][:, 0].sortby("id") ** 2
    data = ds.chunk(particle=700) if lazy else ds
    with pytest.raises(lv.InputError, match="differ in their 'id'"):
        lv.measure(data, groups)
    with pytest.raises(lv.InputError, match="differ in their 'id'"):
        lv.KMeans(2).fit(data["velocity"], weights=weights)
    with pytest.raises(lv.InputError, match="tile both"):
        lv.measure(lv.tile(data), ds["in_halo"])
    assert lv.measure(data, ds["in_halo"].copy())["count"].tolist() == [2100, 900]


def test_a_series_is_matched_by_its_index(table):
    mask = table["in_halo"] > 0
    expected = lv.separate(table, mask.to_numpy(), 2.0)
    np.testing.assert_array_equal(lv.separate(table, mask[::-1], 2.0), expected)
    lazy = dd.from_pandas(table, npartitions=3)
    np.testing.assert_array_equal(lv.separate(lazy, lazy["in_halo"] > 0, 2.0), expected)
    with pytest.raises(lv.InputError, match="index"):
        lv.separate(table, mask[1:], 2.0)


def test_a_merged_dask_frame_keeps_one_order(ds, table):
    left, right = (
        dd.from_pandas(table[c], npartitions=8) for c in (["id", "x", "y", "z"], ["id", "in_halo"])
    )
    merged = lv.as_particles(left.merge(right, on="id"), (0, 100), True)
    found, expected = (lv.measure(d, lv.separate(d, eps=1.5).values) for d in (merged, ds))
    assert found["radius"][0] == pytest.approx(expected["radius"][0])


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
def test_nullable_columns_keep_their_type(table, backend):
    frame = table.assign(id=table["id"] + 2**60, hot=table["x"] > 50).convert_dtypes(
        dtype_backend=backend
    )
    for source in (frame.set_index(["id", "in_halo"]), dd.from_pandas(frame, npartitions=2)):
        found = lv.as_particles(source)
        np.testing.assert_array_equal(found["id"], table["id"] + 2**60)
        assert (found["in_halo"].dtype.kind, found["hot"].dtype.kind) == ("i", "b")


def test_masked_entries_are_missing():
    rows = np.ma.masked_greater([[0.0], [1], [9], [1e20]], 10)
    assert lv.KMeans(2).fit_predict(rows).tolist() == [0, 0, 1, -1]


def test_axes_and_periods_are_not_guessed(ds, table):
    with pytest.raises(lv.InputError, match="positions="):
        lv.as_particles(table.rename(columns={"z": "Z"}))
    flat = lv.as_particles(table.rename(columns={"z": "Z"}), positions=["x", "y"])
    assert (len(flat.attrs["box_min"]), "Z" in flat) == (2, True)
    assert "z_value" in lv.as_particles(table, positions=["x", "y"])
    assert lv.separate(ds.drop_vars("z"), eps=1.0).values.max() > 0
    with pytest.raises(lv.InputError, match="need their box"):
        lv.as_particles(flat, periodic=True)
    assert lv.as_particles(lv.as_particles(flat, (0, 100)), periodic=True).attrs["periodic"].all()


def test_a_result_with_latents_is_a_table_too(ds, no_compute):
    result = ds.assign(latent=(("particle", "latent"), np.eye(3000, 2))).chunk()
    with no_compute():
        assert {"latent_0", "latent_1"} <= set(lv.to_dataframe(result).columns)
    assert "latent" not in lv.KMeans(2).fit_predict(result["latent"]).coords


def test_categories_are_shuffled_with_their_tiles(table):
    source = table.assign(kind=table["in_halo"].map({0: "field", 1: "halo"}).astype("category"))
    tiled = lv.tile(source.to_xarray()).compute()
    assert ((tiled["kind"] == "halo") == (tiled["in_halo"] == 1)).all()
