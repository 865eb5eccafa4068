"""Model levels and rotated poles get their real coordinates, or else no physical size."""

import numpy as np
import pytest
import xarray as xr

import lvdask as lv
from lvdask.datamodel.geometry import find_geometry
from lvdask.datamodel.grid import find_grid

METRES = {"units": "m"}
SIGMA = (np.arange(8) + 0.5) / 8 - 1


def make_ocean(standard_name, formula_terms):
    """Return 2 steps of 8 levels on 3 x 4 cells of 10 m, over a sloping floor."""
    dims = ("time", "s_rho", "y", "x")
    level_attrs = {"standard_name": standard_name, "formula_terms": formula_terms}
    return xr.Dataset(
        {
            "salt": (dims, np.broadcast_to(SIGMA[:, None, None], (2, 8, 3, 4))),
            "h": (("y", "x"), np.tile([0.1, 0.2, 0.3, 0.4], (3, 1)), {"units": "km"}),
            "zeta": (("time", "y", "x"), np.multiply.outer([0.0, 20], np.ones((3, 4))), METRES),
            "Cs_r": ("s_rho", -(SIGMA**2)),
            "hc": 50.0,
            "theta": 1e-4,
        },
        {
            "s_rho": ("s_rho", SIGMA, level_attrs),
            "y": ("y", 10.0 * np.arange(3), METRES),
            "x": ("x", 10.0 * np.arange(4), METRES),
        },
    )


def classify(volume, fitted=None, **options):
    model = lv.Voxel2Vec(8, steps=1).fit(volume if fitted is None else fitted)
    return model.classify(volume, eps=2.0, **options)


ROMS_TERMS = "s: s_rho C: Cs_r eta: zeta depth: h depth_c: hc"


@pytest.mark.parametrize(
    ("name", "terms", "expected_top"),
    [
        ("ocean_sigma_coordinate", "sigma: s_rho eta: zeta depth: h", 12.5),
        ("ocean_s_coordinate", "s: s_rho eta: zeta depth: h a: theta b: theta depth_c: hc", 12.5),
        ("ocean_s_coordinate_g1", ROMS_TERMS, 16.015625),
        ("ocean_s_coordinate_g2", ROMS_TERMS, 17.1875),
    ],
)
def test_levels_fill_the_water_column(name, terms, expected_top, no_compute):
    ocean = make_ocean(name, terms)
    with no_compute():
        salt = lv.open_volume(ocean)["salt"]
    assert salt["z_s_rho"][1, -1, 0, 0] == pytest.approx(expected_top, rel=1e-4)
    expected = 12 * 100 * (250 + 10)  # the mean depth, and the mean sea level of both steps
    for features in (classify(salt), classify(ocean, ocean["salt"])):
        assert features["volume"].item() == pytest.approx(expected, rel=1e-3)


def test_isosurface_lies_at_the_derived_height(put):
    ocean = make_ocean("ocean_sigma_coordinate", "sigma: s_rho eta: zeta depth: h").isel(time=0)
    x, _, z = lv.to_cpu(lv.isosurface(put(ocean), -0.5).compute())["vertices"].values.T
    np.testing.assert_allclose(z, -0.5 * (100 + 10 * x), rtol=1e-6)


def test_scale_of_the_level_dimension_replaces_derived_heights():
    salt = lv.open_volume(make_ocean("ocean_s_coordinate_g2", ROMS_TERMS))["salt"]
    assert classify(salt, scale={"s_rho": 70})["volume"].item() == pytest.approx(12 * 100 * 70)


def test_hybrid_height_without_orography_has_no_volume():
    air = make_ocean("atmosphere_hybrid_height_coordinate", "a: s_rho b: Cs_r orog: h")
    air["s_rho"].attrs["units"] = "m"
    with pytest.warns(UserWarning, match="'s_rho' holds model levels"):
        assert "volume" not in classify(air["salt"])


def test_wrf_heights_come_from_the_geopotential(tmp_path):
    dims = ("Time", "south_north", "west_east")
    longitude, latitude = np.meshgrid(0.01 * np.arange(4), 0.01 * np.arange(3))
    staggered = ("Time", "bottom_top_stag", *dims[1:])
    geopotential = 9.81 * 100 * np.arange(6)[:, None, None] + np.zeros((2, 1, 3, 4))
    xr.Dataset(
        {
            "T": (("Time", "bottom_top", *dims[1:]), np.arange(120.0).reshape(2, 5, 3, 4)),
            "PH": (staggered, 0.25 * geopotential),
            "PHB": (staggered, 0.75 * geopotential),
            "XLONG": (dims, [longitude] * 2, {"units": "degree_east"}),
            "XLAT": (dims, [latitude] * 2, {"units": "degree_north"}),
        }
    ).to_netcdf(tmp_path / "wrfout.nc")
    features = classify(lv.open_volume(tmp_path / "wrfout.nc")["T"])
    assert features["volume"].item() == pytest.approx(12 * 1111.95**2 * 500, rel=1e-3)


def test_rotated_pole_gives_true_longitude_and_latitude(tmp_path):
    mapping = {
        "grid_mapping_name": "rotated_latitude_longitude",
        "grid_north_pole_latitude": 39.25,
        "grid_north_pole_longitude": -162.0,
    }
    angle_attrs = {"standard_name": "grid_longitude", "units": "degrees"}
    rotated = xr.Dataset(
        {"v": (("rlat", "rlon"), np.ones((3, 3))), "pole": ((), 0, mapping)},
        {"rlon": ("rlon", [-90.0, 0, 90], angle_attrs), "rlat": [0.0, 10, 90]},
    )
    field = lv.open_volume(rotated)["v"]
    positions = find_geometry(field, find_grid(field)).positions(
        np.array([[0.0, 1], [1, 1], [0, 2], [2, 0]])
    )
    expected = [[18, 50.75], [18, 60.75], [108, 0], [-162, 39.25]]
    np.testing.assert_allclose((positions[:, :2] + 180) % 360 - 180, expected, atol=1e-9)
    lv.export(field, tmp_path / "a.nc")
    exported = xr.load_dataset(tmp_path / "a.nc")
    assert (exported["rlon"].units, exported["lon"].units) == ("degrees", "degrees_east")


@pytest.mark.parametrize("name", ["ocean_sigma_z_coordinate", "ocean_double_sigma_coordinate"])
def test_levels_without_a_supported_formula_have_no_physical_size(name):
    salt = make_ocean(name, "sigma: s_rho depth: h")["salt"].isel(time=0)
    salt["s_rho"].attrs["units"] = "m"
    with pytest.raises(ValueError, match="holds model levels"):
        find_geometry(salt, find_grid(salt)).compute_cell_factors()
