"""Sizes on the sphere, and statistics that weight voxels by them."""

import numpy as np
import pytest
import xarray as xr

import lvdask as lv
from lvdask.datamodel.gaps import find_region_start
from lvdask.datamodel.geometry import find_geometry
from lvdask.datamodel.grid import find_grid
from tests.surfaces.reference import to_curvilinear


def make_globe():
    """Return a warm body across the date line, on longitudes -175 to 175."""
    depth = xr.DataArray(np.arange(50.0, 500, 100), dims="depth", attrs={"units": "m"})
    grid = xr.Dataset(
        coords={"depth": depth, "lat": np.arange(-85.0, 90, 10), "lon": np.arange(-175.0, 180, 10)}
    )
    is_warm = (abs(grid.depth - 250) < 150) & (abs(grid.lat) < 30) & (abs(grid.lon) > 150)
    return (10.0 + 10 * is_warm).drop_attrs(deep=False).assign_coords(grid.coords).rename("v")


def fit_and_classify(volume, **options):
    return lv.Voxel2Vec(steps=20).fit(volume).classify(volume, **options)


def compute_cell_sizes(volume):
    grid = find_grid(volume)
    return find_geometry(grid.trim(volume), grid).compute_cell_volumes()


@pytest.mark.parametrize(("direction", "is_lazy"), [(1, False), (-1, True)])
def test_region_cut_by_the_date_line_equals_the_contiguous_region(put, direction, is_lazy):
    globe = make_globe()
    split = globe.isel(lon=(globe.lon > 120) | (globe.lon < -130))[..., ::direction]
    contiguous = split.assign_coords(lon=split.lon % 360).sortby("lon")
    split = put(split.swap_dims(lon="x").chunk() if is_lazy else split)
    actual, expected = (lv.Voxel2Vec(steps=20).fit(v) for v in (split, contiguous))
    assert (actual.counts_ != expected.counts_).nnz == 0
    np.testing.assert_allclose(
        actual.classify(split)["volume"], expected.classify(contiguous)["volume"]
    )
    order = np.argsort(lv.to_cpu(split["lon"]).values % 360)
    prediction = lv.to_cpu(actual.predict(split)).values
    np.testing.assert_array_equal(prediction[..., order], expected.predict(contiguous))
    tables = [lv.extract_shapes(v, levels=[15], min_points=1).table for v in (split, contiguous)]
    np.testing.assert_allclose(*(table[["area", "volume"]] for table in tables))
    mesh = lv.to_cpu(lv.isosurface(split, 15, sample=split).compute())
    np.testing.assert_allclose(mesh["v"], 15)


@pytest.mark.parametrize("dim", ["lat", "lon"])
def test_cells_do_not_fill_a_gap(dim):
    globe = make_globe()
    indices = [2, 3, 4, 12, 13, 14]
    bands = globe.isel({dim: indices})
    expected = compute_cell_sizes(globe).take(indices, globe.dims.index(dim))
    np.testing.assert_allclose(compute_cell_sizes(bands), expected)
    with pytest.raises(lv.InputError, match=f"'{dim}' has a gap"):
        lv.isosurface(bands, 15)
    np.testing.assert_allclose(compute_cell_sizes(to_curvilinear(bands)), expected, rtol=0.1)
    with pytest.raises(lv.InputError, match="has a gap"):
        lv.isosurface(to_curvilinear(bands), 15)


@pytest.mark.parametrize("placeholder", [np.nan, 0, -1, 1e20])
def test_ocean_cells_ignore_coordinates_over_land(placeholder):
    longitude, latitude = np.meshgrid(175 + np.arange(12.0), 5 + np.arange(9.0))
    is_land = np.zeros(longitude.shape, bool)
    is_land[3:6, 1:5] = is_land[3:6, 6:9] = True  # with a strait one cell wide between them

    def make_field(mask):
        coords = {"lon": (longitude + 180) % 360 - 180, "lat": latitude}
        coords = {k: (("j", "i"), np.where(mask, placeholder, v)) for k, v in coords.items()}
        return xr.DataArray(np.where(is_land, np.nan, latitude), coords, ("j", "i"))

    actual, expected = (compute_cell_sizes(make_field(m))[~is_land] for m in (is_land, False))
    np.testing.assert_allclose(actual, expected, rtol=0.01)
    assert fit_and_classify(make_field(is_land).chunk())["volume"].sum() == pytest.approx(
        actual.sum()
    )


def test_depths_that_are_missing_below_the_floor():
    depth = np.tile([[5.0], [15], [25]], (1, 3))
    depth[2:, 1] = depth[1:, 2] = np.nan
    volume = xr.DataArray(depth[:, None] * [[1], [1]], dims=["z", "y", "x"])
    sizes = compute_cell_sizes(volume.assign_coords(depth=volume))
    np.testing.assert_allclose(np.nansum(sizes[:, 0], axis=0), [30, 20, 10])


def test_negative_heights_equal_depths():
    globe = make_globe().assign_coords(depth=("depth", [0.0, 10, 30, 60, 100], {"units": "m"}))
    flipped = globe.rename(depth="z").assign_coords(z=("z", -globe.depth.values, {"units": "m"}))
    np.testing.assert_allclose(compute_cell_sizes(flipped), compute_cell_sizes(globe))


def test_indices_and_unknown_angles_give_no_physical_size():
    field = make_globe()[2]
    assert "units" not in fit_and_classify(field.drop_vars(["lon", "lat"]))["volume"].attrs
    radians = {dim: (dim, np.radians(field[dim].values), {"units": "rad"}) for dim in field.dims}
    with pytest.warns(UserWarning, match="no physical volume"):
        assert "volume" not in fit_and_classify(field.assign_coords(radians))


@pytest.mark.filterwarnings("ignore:features get no physical volume")
@pytest.mark.parametrize("vertical_unit", ["m", "hPa"])
def test_median_and_feature_order_follow_area(tmp_path, vertical_unit):
    globe = make_globe()
    globe["depth"].attrs["units"] = vertical_unit
    latitude = globe.copy(data=abs(globe.lat).broadcast_like(globe).values + 0.5)
    # Half of the area lies below 30 degrees, and half of the voxels below 45.
    assert 24 < fit_and_classify(latitude, eps=2.0)["v_median"].item() < 37
    is_polar = globe.copy(data=(latitude > 40).values.astype(float))
    lv.Voxel2Vec(steps=20).fit(is_polar).save(tmp_path / "model.zarr")
    features = lv.load(tmp_path / "model.zarr").classify(is_polar)
    assert features["v_median"].values.tolist() == [0, 1]
    assert features["voxels"][0] < features["voxels"][1]


def test_entropy_is_weighted_by_area(put):
    globe = make_globe()
    fields = xr.Dataset({"tropics": abs(globe.lat) < 30, "east": globe.lon > 0})
    fields = fields.broadcast_like(globe).astype(float)
    for volume in (fields, fields.chunk(lat=5, lon=20)):
        ranking = lv.to_cpu(lv.rank_variables(put(volume)))
        np.testing.assert_allclose(ranking["mutual_information"], np.eye(2), atol=1e-9)


def test_centroid_of_an_open_band_lies_at_its_latitude():
    globe = make_globe()
    band = (abs(globe.depth - 250) < 150) & (abs(globe.lat - 50) < 10) & (abs(globe.lon) < 170)
    table = lv.extract_shapes(band.assign_coords(globe.coords), levels=[0.5], min_points=1).table
    np.testing.assert_allclose(table[["x", "y"]], [[0, 50]], atol=1)


def test_three_columns_across_the_prime_meridian_are_one_region():
    assert find_region_start(np.array([0.0, 10, 350])) == 2
    assert find_region_start(np.array([0.0, 10, 20])) == 0
