import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, sparse

import lvdask as lv
from lvdask.core.devices import is_on_gpu
from lvdask.datamodel.geometry import EARTH_RADIUS
from lvdask.shapes.levels import smooth_volume
from tests.surfaces.reference import (
    chunk_volume,
    compute_area,
    compute_face_vectors,
    compute_signed_volume,
    create_ball,
    create_globe,
    create_lens,
    create_outcropping_volume,
    draw_volumes,
    find_boundary_edges,
    to_curvilinear,
    to_dataarray,
    track_reads,
)

pytestmark = pytest.mark.filterwarnings("ignore:no shapes were found")
BOUNDS = [f"{axis}_{end}" for end in ("min", "max") for axis in "xyz"]


def split_components(mesh):
    """Split a mesh with SciPy: the largest component first, and then by lowest vertex."""
    faces, n = mesh["faces"].values, mesh.sizes["vertex"]
    pairs = faces[:, :2].ravel(), faces[:, 1:].ravel()
    graph = sparse.coo_array((np.ones(len(pairs[0])), pairs), shape=(n, n))
    labels = sparse.csgraph.connected_components(graph, directed=False)[1]
    for label in np.argsort(-np.bincount(labels), kind="stable"):
        is_member = labels == label
        component = mesh.isel(vertex=is_member, face=is_member[faces[:, 0]])
        yield component.assign(
            faces=component["faces"].copy(data=(is_member.cumsum() - 1)[component["faces"]])
        )


def check_row(row, mesh):
    vertices = mesh["vertices"].values
    weights = np.linalg.norm(compute_face_vectors(mesh), axis=1)
    centre = np.average(vertices[mesh["faces"]].mean(axis=1), axis=0, weights=weights)
    assert (row["points"], row["triangles"]) == (len(vertices), mesh.sizes["face"])
    assert row["area"] == pytest.approx(compute_area(mesh), rel=1e-9, abs=1e-12)
    np.testing.assert_allclose(row[list("xyz")].astype(float), centre, atol=1e-6)
    np.testing.assert_allclose(row[BOUNDS].astype(float), np.r_[vertices.min(0), vertices.max(0)])
    if len(find_boundary_edges(mesh["faces"])):
        assert np.isnan(row["volume"])
    else:
        expected = pytest.approx(compute_signed_volume(mesh), rel=1e-9, abs=1e-9)
        assert row["volume"] * (-1 if row["cavity"] else 1) == expected


@given(draw_volumes(), st.sampled_from([1, 8]))
def test_components_match_the_unchunked_mesh(put, case, min_points):
    volume, chunks = case
    levels = [0.5, 3]
    shapes = lv.extract_shapes(
        put(chunk_volume(volume, chunks)), levels=levels, min_points=min_points
    )
    expected = [
        component
        for level in levels
        for component in split_components(lv.isosurface(volume, level).compute())
        if component.sizes["vertex"] >= min_points
    ]
    for (_, row), mesh, component in zip(shapes.table.iterrows(), shapes, expected, strict=True):
        assert is_on_gpu(mesh["faces"].data) == is_on_gpu(put(volume).data)
        assert row["level"] == mesh.attrs["level"] == component.attrs["level"]
        for name in ("vertices", "normals", "faces"):
            np.testing.assert_allclose(lv.to_cpu(mesh[name]), component[name], atol=1e-6)
        check_row(row, component)


@given(draw_volumes(), st.sampled_from([True, "z", ["x", "y"]]), st.integers(1, 5))
def test_periodic_components_are_independent_of_chunks_and_roll(case, periodic, roll):
    volume, chunks = case
    options = {"levels": [1.5, 3], "min_points": 1, "periodic": periodic}
    unchunked = lv.extract_shapes(volume, **options)
    chunked_shapes = lv.extract_shapes(chunk_volume(volume, chunks), **options)
    pd.testing.assert_frame_equal(chunked_shapes.table, unchunked.table, atol=1e-6)
    for (_, row), mesh, expected in zip(
        unchunked.table[:8].iterrows(), chunked_shapes[:8], unchunked[:8], strict=True
    ):
        xr.testing.assert_identical(mesh, expected)
        check_row(row, mesh)
    shifts = dict.fromkeys("xyz" if periodic is True else periodic, roll)
    rolled = lv.extract_shapes(volume.roll(shifts), **options).table
    for column in ("triangles", "area", "volume", "wraps"):
        np.testing.assert_allclose(
            np.sort(rolled[column]), np.sort(unchunked.table[column]), atol=1e-9
        )


@pytest.mark.parametrize(("start", "east"), [(-180, 178), (0, 0), (0, 90)])
def test_a_spherical_cap_across_the_date_line(put, start, east):
    volume = put(create_lens(create_globe(1.0, start), east).chunk(lon=100))
    shapes = lv.extract_shapes(volume, levels=[0])
    (row,) = shapes.table.itertuples()
    top, bottom = EARTH_RADIUS - 250, EARTH_RADIUS - 750
    solid_angle = 2 * np.pi * (1 - np.cos(np.radians(30)))
    assert row.volume == pytest.approx(solid_angle * (top**3 - bottom**3) / 3, rel=0.01)
    assert row.area == pytest.approx(solid_angle * (top**2 + bottom**2), rel=0.01)
    assert (row.unit, row.cavity, row.wraps) == ("m", False, False)
    np.testing.assert_allclose([row.x, row.y, row.z], [east, 0, 500], atol=0.1)
    np.testing.assert_allclose([row.x_min, row.x_max], [east - 30, east + 30], atol=0.01)
    assert len(find_boundary_edges(lv.to_cpu(shapes[0])["faces"])) == 0


@pytest.mark.parametrize("mirror", [1, -1])
def test_a_cap_over_the_pole_of_a_curvilinear_grid(mirror):
    u, v = (xr.DataArray(np.linspace(-25, 25, 80), dims=dim) for dim in "ij")
    depth = create_globe().depth
    inside = 20 - np.hypot(v, u)
    volume = xr.where(abs(depth - 500) < 250, inside, -abs(inside) - 1e-9).assign_coords(
        depth=depth, lat=70 + inside, lon=np.degrees(np.arctan2(v * mirror, u))
    )
    (row,) = lv.extract_shapes(volume.chunk(30), levels=[0]).table.itertuples()
    cap = 2 * np.pi * (1 - np.cos(np.radians(20))) * (EARTH_RADIUS - 500) ** 2
    assert (row.area, row.volume) == pytest.approx((2 * cap, 500 * cap), rel=0.02)
    assert (row.cavity, row.y) == (False, pytest.approx(90, abs=0.01))


def test_a_ring_round_the_globe_has_a_volume_but_a_sheet_across_a_box_has_none():
    grid = create_globe()
    ring = (abs(grid.depth - 500) < 250) & (abs(grid.lat) <= 30) & (grid.lon >= 0)
    ring = ring.assign_coords(grid.coords)
    (row,) = lv.extract_shapes(ring, levels=[0.5]).table.itertuples()
    shell = 4 * np.pi * (EARTH_RADIUS - 500) ** 2 * 500
    assert row.wraps
    assert row.volume == pytest.approx(shell * np.sin(np.radians(31)), rel=0.005)
    layer = to_dataarray(np.pad(np.ones((4, 5, 1)), [(0, 0), (0, 0), (1, 1)]))
    table = lv.extract_shapes(layer, levels=[0.5], min_points=1, periodic=True).table
    assert (table["area"].tolist(), table["volume"].isna().all()) == ([20, 20], True)


@pytest.mark.parametrize("pole", [90, -90])
def test_a_cap_on_a_row_of_poles_is_closed_but_a_sheet_over_the_globe_is_not(put, pole):
    grid = create_globe().assign_coords(lat=np.arange(90, -91, -2.0))
    cap = (abs(grid.depth - 500) < 250) & (abs(grid.lat - pole) <= 20) & (grid.lon >= 0)
    cap = put(cap.assign_coords(grid.coords).chunk(lon=50))
    (row,) = lv.extract_shapes(cap, levels=[0.5]).table.itertuples()
    expected = 2 * np.pi * (1 - np.cos(np.radians(21))) * (EARTH_RADIUS - 500) ** 2 * 500
    assert row.volume == pytest.approx(expected, rel=0.01)
    assert (row.cavity, row.y) == (False, pytest.approx(pole))
    sheet = (grid.depth + 0 * grid.lat + 0 * grid.lon).assign_coords(grid.coords)
    (row,) = lv.extract_shapes(sheet, levels=[450]).table.itertuples()
    assert row.area == pytest.approx(4 * np.pi * (EARTH_RADIUS - 450) ** 2, rel=0.001)
    assert (np.isnan(row.volume), row.y) == (True, pytest.approx(0, abs=0.01))


def test_the_centroid_of_a_ring_lies_at_its_mean_latitude():
    grid = create_globe()
    ring = (abs(grid.depth - 500) < 250) & (abs(grid.lat - 40) <= 2) & (grid.lon >= 0)
    ring = ring.assign_coords(grid.coords).chunk(lon=50)
    (row,) = lv.extract_shapes(ring, levels=[0.5]).table.itertuples()
    np.testing.assert_allclose([row.x, row.y, row.z], [180, 40, 500], atol=0.1)


def test_chunked_longitudes_are_still_periodic():
    volume = to_curvilinear(create_lens(create_globe(), 3))
    table, expected = (lv.extract_shapes(v, levels=[0]).table for v in (volume.chunk(50), volume))
    assert expected["volume"].notna().tolist() == [True]
    pd.testing.assert_frame_equal(table, expected)


@pytest.mark.parametrize("sign", [1, -1])
def test_zero_thickness_layers_keep_a_component_closed(sign):
    volume = create_outcropping_volume(sign)
    shapes = lv.extract_shapes(volume.chunk(x=10), levels=[0], min_points=1)
    expected = lv.isosurface(volume, 0).compute()
    assert shapes.table["volume"].tolist() == [pytest.approx(compute_signed_volume(expected))]
    assert not shapes.table["cavity"].any()
    xr.testing.assert_equal(shapes[0], expected)


def test_sizes_are_in_one_unit_and_pressure_needs_a_scale():
    volume = create_ball(30)
    expected = lv.extract_shapes(volume, levels=[-0.7]).table
    volume = volume.assign_coords(y=volume.y * 1000)
    for dim, units in zip("xyz", ("km", "m", "hPa"), strict=True):
        volume[dim].attrs["units"] = units
    with pytest.raises(lv.InputError, match="scale="):
        lv.extract_shapes(volume, levels=[-0.7])
    table = lv.extract_shapes(volume, levels=[-0.7], scale={"z": 1000}).table
    assert table["unit"][0] == "m"
    np.testing.assert_allclose(table[["area", "volume"]], expected[["area", "volume"]] * [1e6, 1e9])
    np.testing.assert_allclose(table[BOUNDS], expected[BOUNDS] * ([1, 1000, 1] * 2))


@pytest.mark.parametrize(("factor", "shift"), [(1e-30, 0), (1e50, 0), (1, 2e6)])
def test_table_is_equivariant_to_scale_and_offset(factor, shift):
    volume = create_ball(16)
    moved = (volume * factor).assign_coords({d: volume[d] * factor + shift for d in volume.dims})
    table, expected = (lv.extract_shapes(v, 5, min_points=1).table for v in (moved, volume))
    np.testing.assert_array_equal(table["points"], expected["points"])
    np.testing.assert_allclose(table["area"] / factor**2, expected["area"], rtol=1e-6)
    np.testing.assert_allclose(table["volume"] / factor**3, expected["volume"], rtol=1e-6)
    np.testing.assert_allclose((table["x"] - shift) / factor, expected["x"], atol=1e-6)


def test_default_levels_lie_between_the_values_of_bytes():
    ramp = to_dataarray(np.broadcast_to(np.arange(256.0), (2, 3, 256)).copy())
    ramp[0, 0] = np.inf
    for volume in (ramp, chunk_volume(ramp, ((1, 0, 1), (3,), (100, 156)))):
        table = lv.extract_shapes(volume, min_points=1).table
        np.testing.assert_array_equal(table["level"], np.arange(255) + 0.5)


@pytest.mark.parametrize(("options", "times"), [({"levels": [-0.7, -0.5]}, 1), ({"smooth": 1}, 2)])
def test_each_chunk_is_read_once_or_twice_and_once_more_to_save(tmp_path, options, times):
    volume, reads = track_reads(create_ball(12).chunk(6))
    shapes = lv.extract_shapes(volume, 9, min_points=1, **options)
    assert sorted(reads.values()) == [times] * 8
    shapes.save(tmp_path / "shapes.zarr")
    assert sorted(reads.values()) == [times + 1] * 8


def test_tasks_do_not_grow_with_levels():
    counts = []

    def count_tasks(graph, keys, **options):
        counts.append(len(graph.__dask_graph__()))
        return dask.get(graph, keys)

    with dask.config.set(scheduler=count_tasks):
        for n in (2, 40):
            lv.extract_shapes(
                create_ball(12).chunk(6), levels=np.linspace(-1, -0.5, n), min_points=1
            )
    assert counts == [counts[0]] * 2


@given(draw_volumes(), st.booleans())
def test_smoothing_is_a_gaussian_mean_of_the_finite_values(put, case, periodic):
    volume, chunks = case
    sigmas, is_finite = [0.6, 0, 1.2], np.isfinite(volume.values)
    total, weight = (
        ndimage.gaussian_filter(v.astype(float), sigmas, mode="wrap" if periodic else "nearest")
        for v in (np.where(is_finite, volume, 0), is_finite)
    )
    unchunked = lv.to_cpu(smooth_volume(put(volume.values), sigmas, [periodic] * 3))
    np.testing.assert_allclose(unchunked, total / np.where(is_finite, weight, np.nan), atol=1e-5)
    lazy = smooth_volume(put(chunk_volume(volume, chunks).data), sigmas, [periodic] * 3)
    np.testing.assert_array_equal(lv.to_cpu(lazy).compute(), unchunked)


def test_smoothing_removes_noise_components():
    noisy = create_ball(32) + np.random.default_rng(0).normal(0, 0.08, (32,) * 3)
    assert len(lv.extract_shapes(noisy, levels=[-0.7], min_points=1)) > 50
    table = lv.extract_shapes(noisy, levels=[-0.7], min_points=1, smooth=1.5).table
    assert table["volume"].tolist() == [pytest.approx(4 / 3 * np.pi * 0.7**3, rel=0.08)]


def test_an_empty_result_warns_with_the_cause():
    points = lv.isosurface(create_ball(8), -0.7).compute().sizes["vertex"]
    for volume in (create_ball(8), create_ball(8).chunk(4)):
        with pytest.warns(UserWarning, match=f"has {points} points: lower min_points=1500"):
            assert list(lv.extract_shapes(volume, levels=[-0.7])) == []
    with pytest.warns(UserWarning, match="cross none of the levels"):
        lv.extract_shapes(create_ball(8), levels=[3])


def test_the_source_names_the_step(put):
    series = create_ball(8).expand_dims(time=pd.date_range("2020-01-01", periods=2))
    step = put(series[1].assign_coords(member=3))
    table = lv.extract_shapes(step, levels=-0.7, min_points=1).table
    assert table["source"].tolist() == ["ball (time=2020-01-02 00:00:00, member=3)"]


@pytest.mark.parametrize(
    ("volume", "options", "message"),
    [
        (create_ball(4) * 0, {}, "throughout"),
        (create_ball(4) * np.nan, {}, "no finite value"),
        (create_ball(4), {"n_levels": 0}, "at least 1"),
        (create_ball(4), {"n_levels": [1, 2]}, "levels="),
        (create_ball(4), {"n_levels": 10**9}, "at most"),
        (create_ball(4), {"levels": []}, "at least 1"),
        (create_ball(4), {"levels": [1, np.nan]}, "finite number"),
        (create_ball(4), {"min_points": -1}, "min_points"),
        (create_ball(4), {"smooth": -1}, "above zero"),
        (create_ball(4), {"smooth": 1e4}, "in voxels"),
        (create_ball(4), {"smooth": {"time": 1}}, "not among"),
        (create_lens(create_globe(10.0), 0), {"periodic": True}, "periodic='lon'"),
    ],
)
def test_bad_input_names_its_cause(volume, options, message):
    with pytest.raises(lv.InputError, match=message):
        lv.extract_shapes(volume, **options)


def test_a_cluster_gives_the_same_shapes(client, tmp_path):
    volume = to_dataarray(np.random.default_rng(0).random((9, 8, 20)))
    options = {"n_levels": 4, "min_points": 30, "periodic": "z", "smooth": 0.5}
    expected = lv.extract_shapes(volume, **options)
    shapes = lv.extract_shapes(volume.chunk(x=5, z=8), **options)
    shapes.save(tmp_path / "shapes.zarr")
    for actual in (shapes, lv.load(tmp_path / "shapes.zarr")):
        pd.testing.assert_frame_equal(actual.table, expected.table)
        for mesh, other in zip(actual, expected, strict=True):
            xr.testing.assert_identical(mesh, other)


def test_head_components_match_scipy(data):
    (head,) = lv.open_volume(data / "volumes/headsq/quarter.nhdr").values()
    table = lv.extract_shapes(head.chunk(40), levels=[1150], min_points=100).table
    components = [
        p for p in split_components(lv.isosurface(head, 1150).compute()) if len(p.vertex) >= 100
    ]
    assert table["points"][0] > 30_000
    for (_, row), component in zip(table.iterrows(), components, strict=True):
        check_row(row, component)
