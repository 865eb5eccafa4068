import numpy as np
import pytest
import xarray as xr

import lvdask as lv
from lvdask.datamodel.geometry import EARTH_RADIUS, find_geometry
from lvdask.datamodel.grid import find_grid


def geometry_of(volume, **options):
    grid = find_grid(volume)
    return find_geometry(grid.trim(volume), grid, **options)


def on(**coords):
    return xr.DataArray(
        np.zeros([len(c[0]) for c in coords.values()]), {k: (k, *c) for k, c in coords.items()}
    )


def globe():
    return on(lat=(np.linspace(90, -90, 91),), lon=(np.linspace(0, 360, 181),))


def test_uneven_descending_axes_share_one_unit():
    geometry = geometry_of(on(x=([9, 5, 4], {"units": "km"}), y=([0, 2], {"units": "meters"})))
    assert geometry.unit == "m"
    np.testing.assert_allclose(
        geometry.compute_cell_volumes(), np.outer([4000, 2500, 1000], [2, 2])
    )
    point = geometry.positions(np.array([[0.5, 1]]))
    np.testing.assert_allclose([point, geometry.to_physical(point)], [[[7, 2, 0]], [[7000, 2, 0]]])


def test_a_globe_has_the_area_of_a_sphere_and_wraps():
    geometry = geometry_of(globe())
    np.testing.assert_allclose(geometry.compute_cell_volumes().sum(), 4 * np.pi * EARTH_RADIUS**2)
    point = geometry.positions(np.array([[30, 179.5]]))
    np.testing.assert_allclose(point, [[359, 30, 0]])
    np.testing.assert_allclose(
        geometry.from_physical(geometry.to_physical(point)), [[-1, 30, 0]], atol=1e-6
    )


def test_bounds_give_the_exact_volume_of_a_shell():
    sea = globe().expand_dims(depth=[10.0, 500]).to_dataset(name="v")
    sea["depth"].attrs = {"units": "m", "bounds": "depth_bnds"}
    sea["depth_bnds"] = (("depth", "two"), [[0, 20], [20, 4000]])
    shell = 4 / 3 * np.pi * (EARTH_RADIUS**3 - (EARTH_RADIUS - 4000) ** 3)
    for volume in (sea, lv.open_volume(sea)["v"]):
        np.testing.assert_allclose(geometry_of(volume).compute_cell_volumes().sum(), shell)


def test_two_dimensional_longitudes_across_the_date_line():
    plain = on(lat=(np.arange(40.0, 50),), lon=(np.arange(175.0, 187),))
    lat, lon = np.meshgrid(plain["lat"], (plain["lon"] + 180) % 360 - 180, indexing="ij")
    bent = xr.DataArray(
        plain.values, {"lon": (("j", "i"), lon), "lat": (("j", "i"), lat)}, ["j", "i"]
    )
    found = geometry_of(bent)
    np.testing.assert_allclose(
        found.compute_cell_volumes(), geometry_of(plain).compute_cell_volumes(), rtol=1e-3
    )
    np.testing.assert_allclose(found.positions(np.array([[1, 4.5]])), [[179.5, 41, 0]])


def test_lazy_terrain_following_depths(no_compute):
    floor = np.array([[100.0, 200], [300, 400]])
    depth = xr.Variable(("s", "y", "x"), np.multiply.outer([0.25, 0.75], floor)).chunk()
    with no_compute():
        sizes = geometry_of(xr.DataArray(depth).assign_coords(depth=depth)).compute_cell_volumes()
    np.testing.assert_allclose(sizes.sum(axis=0), floor)


def test_an_affine_follows_its_dimensions():
    affine = np.array([[0, 2, 0, 5], [1, 0, 0, 6], [0, 1, -3, 7], [0, 0, 0, 1.0]])
    volume = xr.DataArray(np.zeros((3, 4, 5)), dims=list("ijk"), attrs={"affine": affine})
    expected = [(affine @ [1, 2, 3, 1])[:3]]
    np.testing.assert_allclose(geometry_of(volume).positions(np.array([[1, 2, 3.0]])), expected)
    turned = geometry_of(volume.assign_attrs(affine_dims=list("ijk")).T)
    np.testing.assert_allclose(turned.positions(np.array([[3, 2, 1.0]])), expected)
    np.testing.assert_allclose(turned.compute_cell_volumes(), 6)


def test_pressure_needs_a_scale():
    air = globe().expand_dims(level=[1000, 900])
    air["level"].attrs["units"] = "hPa"
    with pytest.raises(lv.InputError, match="'level' is in 'hPa'"):
        geometry_of(air).compute_cell_volumes()
    assert geometry_of(air, scale={"level": 8}).factors == (1, 1, 8)


@pytest.fixture
def bounded():
    lines = {"depth": np.arange(5.0, 60, 10), "lat": np.arange(-87.0, 90, 6)}
    lines["lon"] = np.arange(0.0, 360, 6)
    volume = xr.Dataset({"v": (list(lines), np.zeros((6, 30, 60)))})
    for (name, line), units in zip(lines.items(), ("m", "degrees_N", "degrees_E"), strict=True):
        volume.coords[name] = (name, line, {"units": units, "bounds": f"{name}_bnds"})
        volume[f"{name}_bnds"] = (
            (name, "two"),
            line[:, None] + np.diff(line)[0] * np.r_[-0.5, 0.5],
        )
    return lv.open_volume(volume)["v"]


@pytest.mark.parametrize(
    "change",
    [
        lambda v: v.coarsen(lat=2, lon=2).mean(),
        lambda v: v[:, :, ::3],
        lambda v: v.interp(lat=np.arange(-87.0, 88, 3)),
        lambda v: v.assign_coords(lon=(v["lon"] + 180) % 360 - 180).sortby("lon"),
        lambda v: v.assign_coords(depth=("depth", v["depth"].values / 1000, {"units": "km"})),
    ],
)
def test_bounds_that_no_longer_fit_are_not_used(bounded, change):
    found, expected = (
        find_geometry(v, find_grid(v)).compute_cell_volumes().sum()
        for v in (change(bounded), bounded)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_an_isosurface_closes_over_a_lazy_curvilinear_seam():
    lon, lat = np.meshgrid(np.arange(0.0, 360, 20), np.arange(-60.0, 61, 20))
    values = np.cos(np.radians(lon)) * np.cos(np.radians(lat)) * np.array([0, 1, 0])[:, None, None]
    coords = {"lon": (("j", "i"), lon), "lat": (("j", "i"), lat)}
    volume = xr.DataArray(values, coords, ["depth", "j", "i"])
    found, expected = (lv.isosurface(v, 0.6).compute() for v in (volume.chunk(i=7), volume))
    xr.testing.assert_equal(found, expected)


def test_degrees_take_no_scale():
    field = lv.datasets.ocean(months=1)["temperature"]
    with pytest.raises(lv.InputError, match="take no scale"):
        find_geometry(field, find_grid(field), scale={"lon": 2.0})
