"""Vertices lie in real coordinates, and the surface faces outwards, on every kind of grid."""

import itertools

import numpy as np
import pytest
import xarray as xr

import lvdask as lv
from tests.surfaces.reference import (
    compute_area,
    compute_face_vectors,
    compute_signed_volume,
    create_ball,
    create_globe,
    create_lens,
    create_outcropping_volume,
    find_boundary_edges,
    to_curvilinear,
)

LINE = np.linspace(-1, 1, 30)


def check_sphere(volume, centre=(0, 0, 0), **options):
    mesh = lv.to_cpu(lv.isosurface(volume, -0.6, **options).compute())
    radial = (mesh["vertices"].values - centre) / 0.6
    np.testing.assert_allclose(np.linalg.norm(radial, axis=1), 1, atol=0.01)
    assert (mesh["normals"].values * radial).sum(axis=1).min() > 0.985
    assert compute_signed_volume(mesh) == pytest.approx(4 / 3 * np.pi * 0.6**3, rel=0.02)
    assert len(find_boundary_edges(mesh["faces"])) == 0
    xr.testing.assert_identical(
        lv.to_cpu(lv.isosurface(volume.chunk(17), -0.6, **options).compute()), mesh
    )


@pytest.mark.parametrize("order", list(itertools.permutations("xyz")))
@pytest.mark.parametrize("signs", [(1, 1, 1), (-1, 1, 1), (1, -1, -1)])
def test_uneven_descending_and_transposed_axes(put, order, signs):
    lines = np.sinh(LINE), LINE, LINE + LINE**3
    coords = {dim: line[::sign] for dim, line, sign in zip("xyz", lines, signs, strict=True)}
    check_sphere(put(create_ball(**coords).transpose(*order)))


@pytest.mark.parametrize("mirror", [1, -1])
def test_an_affine(put, mirror):
    matrix = np.array([[0.01, 0.07, 0], [0.06, -0.02, 0.01], [0, 0.02, 0.08 * mirror]])
    offset = np.array([5, 6, 7]) - matrix @ [14.5, 14.5, 14.5]
    points = np.moveaxis(np.indices((30, 30, 30)), 0, -1) @ matrix.T + offset
    volume = xr.DataArray(-np.linalg.norm(points - [5, 6, 7], axis=-1), dims=("i", "j", "k"))
    check_sphere(put(volume.assign_attrs(affine=np.c_[matrix, offset])), (5, 6, 7))


def create_curvilinear_ball(mirror=1, east=0):
    s, v, u = (xr.DataArray(LINE, dims=dim) for dim in ("s", "eta", "xi"))
    lon, lat = 1.1 * u + 0.3 * v + 0.1 * v**2, (v - 0.3 * u) * mirror
    depth = s * (1 + 0.2 * u) + 0.1 * v
    volume = -np.sqrt(depth**2 + lat**2 + lon**2).transpose("s", "eta", "xi")
    lon = (lon + east + 180) % 360 - 180
    return volume.assign_coords(lon=lon.T, lat=lat, depth=depth.assign_attrs(units="m"))


@pytest.mark.parametrize("mirror", [1, -1])
def test_2d_longitude_and_latitude_with_3d_depth(put, mirror):
    check_sphere(put(create_curvilinear_ball(mirror)))


def test_a_curvilinear_grid_across_the_date_line_is_contiguous():
    check_sphere(create_curvilinear_ball(east=179.8), (179.8, 0, 0))


def test_a_point_without_coordinates_is_missing():
    volume = create_curvilinear_ball()
    masked = volume.assign_coords(depth=volume.depth.where(volume.xi < 15))
    mesh = lv.isosurface(masked, -0.6).compute()
    assert np.isfinite(mesh["vertices"]).all()
    np.testing.assert_array_equal(
        mesh["faces"], lv.isosurface(volume.where(volume.xi < 15), -0.6).compute()["faces"]
    )


@pytest.mark.parametrize("layout", ["plain", "repeated", "descending", "2-d", "descending 2-d"])
def test_the_cells_across_a_periodic_edge_are_meshed(layout):
    volume = create_lens(create_globe(), 3)
    if layout == "repeated":
        volume = xr.concat([volume, volume[..., :1].assign_coords(lon=[360.0])], "lon")
    if "descending" in layout:
        volume = volume[..., ::-1]
    if "2-d" in layout:
        volume = to_curvilinear(volume)
    mesh = lv.isosurface(volume, 0).compute()
    assert compute_area(mesh) == pytest.approx(
        compute_area(lv.isosurface(create_lens(create_globe(), 183), 0).compute())
    )
    assert np.ptp(mesh["vertices"].values[mesh["faces"], 0], axis=1).max() <= 2
    assert (mesh.attrs["axis_names"], mesh.attrs["positive"]) == (["lon", "lat", "depth"], "down")


@pytest.mark.parametrize("periodic", [None, "i"])
@pytest.mark.parametrize("ndim", [1, 2])
def test_chunked_longitudes_are_still_periodic(tmp_path, periodic, ndim):
    volume = to_curvilinear(create_lens(create_globe(4.0), 3))
    if ndim == 1:
        volume = volume.assign_coords(lon=volume.lon.variable[0], lat=volume.lat.variable[:, 0])
    expected = lv.isosurface(volume, 0).compute()
    surface = lv.isosurface(volume.chunk(i=50), 0, periodic=periodic)
    xr.testing.assert_identical(surface.compute(), expected)
    surface.to_zarr(tmp_path / "mesh.zarr")
    xr.testing.assert_identical(lv.load(tmp_path / "mesh.zarr"), expected)


@pytest.mark.parametrize("sign", [1, -1])
def test_zero_thickness_layers_are_oriented_consistently(tmp_path, sign):
    volume = create_outcropping_volume(sign)
    expected = lv.isosurface(volume, 0).compute()
    assert compute_signed_volume(expected) > 100
    agreement = (
        compute_face_vectors(expected) * expected["normals"].values[expected["faces"]].sum(1)
    ).sum(1)
    assert (agreement < 0).mean() < 0.01
    surface = lv.isosurface(volume.chunk(x=10), 0)
    xr.testing.assert_identical(surface.compute(), expected)
    surface.to_zarr(tmp_path / "mesh.zarr")
    xr.testing.assert_identical(lv.load(tmp_path / "mesh.zarr"), expected)


def test_a_curvilinear_periodic_axis_requires_a_period():
    with pytest.raises(lv.InputError, match="'modulo'"):
        lv.isosurface(create_curvilinear_ball(), -0.6, periodic="s")


def test_the_arctic_ocean(data):
    ocean = lv.open_volume(data / "volumes/Arctic20_1to5Feb_2016.nc").isel(time=0)
    mesh = lv.isosurface(ocean["temperature"], 2, sample=ocean["salinity"]).compute()
    lon, lat, depth = mesh["vertices"].values.T
    assert ocean.longitude.min() <= lon.min() < lon.max() <= ocean.longitude.max()
    assert ocean.latitude.min() <= lat.min() < lat.max() <= ocean.latitude.max()
    assert 0 <= depth.min() < depth.max() <= ocean.depth.max()
    assert ((mesh["salinity"] > 30) & (mesh["salinity"] < 36)).all()
    agreement = (
        compute_face_vectors(mesh) * mesh["normals"].values[mesh["faces"]].sum(axis=1)
    ).sum(axis=1)
    assert (agreement > 0).mean() > 0.95
