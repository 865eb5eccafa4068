import tracemalloc

import dask
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import lvdask as lv
from lvdask.core.devices import is_on_gpu
from lvdask.surfaces import graphs, marching_cubes
from tests.surfaces.reference import (
    chunk_volume,
    compute_area,
    create_ball,
    draw_volumes,
    find_boundary_edges,
    run_marching_cubes,
    to_dataarray,
    track_reads,
)

levels = st.sampled_from([1, 2, 2.5])


def compute_mesh(*args, **kwargs):
    return lv.to_cpu(lv.isosurface(*args, **kwargs).compute())


@given(draw_volumes(), levels)
def test_mesh_equals_the_reference(put, case, level):
    volume, _ = case
    mesh = lv.isosurface(put(volume), level).compute()
    assert is_on_gpu(mesh["faces"].data) == is_on_gpu(put(volume).data)
    mesh = lv.to_cpu(mesh)
    vertices, faces = run_marching_cubes(volume.values, level)
    np.testing.assert_array_equal(mesh["faces"], faces)
    np.testing.assert_allclose(mesh["vertices"], vertices, atol=2e-6)
    np.testing.assert_allclose(np.linalg.norm(mesh["normals"], axis=1), 1, rtol=1e-6)
    assert len(np.unique(mesh["vertices"], axis=0)) == len(vertices)


@given(draw_volumes(), levels, st.sampled_from([False, True, "z", ["x", "y"]]))
def test_mesh_is_independent_of_chunking(put, case, level, periodic):
    volume, chunks = case
    options = {"periodic": periodic, "sample": {"both": put(volume * 2.0), "row": volume[0, 0]}}
    xr.testing.assert_identical(
        compute_mesh(put(chunk_volume(volume, chunks)), level, **options),
        compute_mesh(put(volume), level, **options),
    )


@given(draw_volumes(gaps=False), levels)
def test_every_inner_edge_has_two_triangles(case, level):
    volume, chunks = case
    mesh = compute_mesh(chunk_volume(volume, chunks), level)
    ends = mesh["vertices"].values[find_boundary_edges(mesh["faces"])]
    outer = (ends == 0).all(axis=1) | (ends == np.array(volume.shape) - 1).all(axis=1)
    assert outer.any(axis=1).all()


@given(draw_volumes(), levels)
def test_normals_point_to_the_outer_end_of_their_edge(case, level):
    volume, _ = case
    mesh = compute_mesh(volume, level)
    vertices = mesh["vertices"].values
    low, high = (end(vertices).astype(int) for end in (np.floor, np.ceil))
    outwards = np.where((volume.values[tuple(low.T)] >= level)[:, None], high - low, low - high)
    assert ((mesh["normals"].values * outwards).sum(axis=1) > 0).all()


def test_single_plane_chunks_give_the_same_mesh():
    volume = create_ball(21)
    planes, reads = track_reads(volume.chunk(y=1))
    xr.testing.assert_identical(compute_mesh(planes, -0.7), compute_mesh(volume, -0.7))
    assert sorted(reads.values()) == [1] * 21


def test_mesh_is_independent_of_thread_count(monkeypatch):
    volume = to_dataarray(np.random.default_rng(0).random((20, 30, 70)))
    expected = compute_mesh(volume, 0.5)
    monkeypatch.setattr(marching_cubes, "_VOXELS_PER_THREAD", 100)
    monkeypatch.setattr(marching_cubes, "_VERTICES_PER_BATCH", 500)
    xr.testing.assert_identical(compute_mesh(volume, 0.5), expected)


@pytest.mark.parametrize("dtype", [bool, "i1", ">i2", "u8", "f2", ">f4"])
def test_any_type_and_layout_gives_the_mesh_of_float64(dtype):
    values = np.random.default_rng(0).integers(-3 * (dtype != "u8"), 4, (5, 6, 40)).astype(dtype)
    volume = to_dataarray(np.asfortranarray(values))
    xr.testing.assert_identical(
        compute_mesh(volume, 0.25), compute_mesh(volume.astype(float), 0.25)
    )


def test_the_level_is_not_rounded_to_the_type_of_the_values():
    peak = to_dataarray(np.pad(np.float32([[[0.1]]]), 1))
    top = float(peak.max())
    assert compute_mesh(peak, top).sizes["face"] == 8
    assert compute_mesh(peak, np.nextafter(top, 1)).sizes["face"] == 0


def test_integers_are_not_copied():
    volume = (create_ball(100) * -100).astype(np.uint8)
    compute_mesh(volume[:2], 10)
    tracemalloc.start()
    compute_mesh(volume, 10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * volume.nbytes


@pytest.mark.parametrize("level", [-1e300, -5, 0, 300, 1e300])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_a_level_never_crossed_gives_an_empty_mesh(level, dtype):
    volume = (create_ball(6) * -100).astype(dtype)
    for given_volume in (volume, volume.chunk(3)):
        mesh = compute_mesh(given_volume, level, sample=volume)
        assert (mesh["vertices"].shape, mesh["faces"].shape) == ((0, 3), (0, 3))


def test_fill_values_are_missing():
    values = np.pad(np.int16([[[4]]]), 2)
    values[0, 0, 0] = 999
    assert compute_mesh(to_dataarray(values).assign_attrs(_FillValue=999), 2).sizes["face"] == 8


def test_samples_are_interpolated_and_keep_their_units(put):
    volume = create_ball(12)
    plane = (2 * volume.x - volume.z).rename("plane").assign_attrs(units="K")
    masked = (volume * 0 + 1).where(volume.x < 0).rename("holed").transpose().chunk(5)
    mesh = compute_mesh(put(volume), -0.7, sample=[plane, put(masked), put(volume)])
    x, _, z = mesh["vertices"].values.T
    np.testing.assert_allclose(mesh["plane"], 2 * x - z, atol=1e-12)
    np.testing.assert_allclose(mesh["ball"], -0.7, atol=1e-6)
    np.testing.assert_array_equal(mesh["holed"].isnull(), x > volume.x.values[5])
    assert mesh["plane"].attrs == {"units": "K"}


@pytest.mark.parametrize(("factor", "shift"), [(1e-30, 0), (1e50, 0), (1, 2e6)])
def test_mesh_is_equivariant_to_scale_and_offset(factor, shift):
    volume = create_ball(12)
    moved = (volume / factor).assign_coords({d: volume[d] * factor + shift for d in volume.dims})
    mesh, expected = compute_mesh(moved, -0.7 / factor), compute_mesh(volume, -0.7)
    np.testing.assert_array_equal(mesh["faces"], expected["faces"])
    np.testing.assert_allclose((mesh["vertices"] - shift) / factor, expected["vertices"], atol=1e-8)
    np.testing.assert_allclose(mesh["normals"], expected["normals"], atol=1e-6)


def test_isosurface_is_lazy_and_reads_each_chunk_once(no_compute, tmp_path):
    volume, reads = track_reads(create_ball(12).chunk(5))
    with no_compute():
        surface = lv.isosurface(volume, -0.7, sample=volume, periodic="x")
    assert repr(surface) == "<LazyMesh of ball (z: 12, y: 12, x: 12) at level -0.7>"
    surface.compute()
    assert sorted(reads.values()) == [1] * 27
    surface.to_zarr(tmp_path / "mesh.zarr")
    assert sorted(reads.values()) == [2] * 27


@pytest.mark.parametrize("batch", [1, 400, 10**6])
@pytest.mark.parametrize("chunks", [None, ((3, 0, 1, 2, 1), (2, 3), (60, 10))])
def test_to_zarr_saves_what_compute_gives(put, tmp_path, monkeypatch, batch, chunks):
    monkeypatch.setattr(graphs, "MAX_BATCH_VERTICES", batch)
    values = np.random.default_rng(0).random((7, 5, 70))
    volume = to_dataarray(np.where(values < 0.03, np.nan, values))
    volume = put(chunk_volume(volume, chunks) if chunks else volume)
    surface = lv.isosurface(volume, 0.5, sample=volume, periodic=batch == 400)
    surface.to_zarr(tmp_path / "mesh.zarr")
    xr.testing.assert_identical(lv.load(tmp_path / "mesh.zarr"), lv.to_cpu(surface.compute()))
    assert [path.name for path in tmp_path.iterdir()] == ["mesh.zarr"]


def test_save_keeps_scratch_files_in_the_staging_directory(tmp_path):
    lazy, directories = create_ball(6).chunk(), set()

    def record_directories(values):
        directories.update(path.name for path in tmp_path.iterdir() if path.is_dir())
        return values

    watched = lazy.copy(data=lazy.data.map_blocks(record_directories, meta=lazy.data._meta))
    lv.save(lv.isosurface(watched, -0.7), tmp_path / "mesh.zarr")
    (staging_directory,) = directories
    assert "partial" in staging_directory
    assert not list(tmp_path.rglob(".scratch"))
    xr.testing.assert_identical(lv.load(tmp_path / "mesh.zarr"), compute_mesh(lazy, -0.7))


def test_an_empty_mesh_is_saved(tmp_path):
    surface = lv.isosurface(create_ball(6).chunk(3), 5)
    surface.to_zarr(tmp_path / "mesh.zarr")
    xr.testing.assert_identical(lv.load(tmp_path / "mesh.zarr").compute(), surface.compute())


def test_failed_to_zarr_preserves_existing_files(tmp_path, no_compute):
    (tmp_path / "notes.txt").write_text("mine")
    with no_compute(), pytest.raises(FileExistsError, match="did not write"):
        lv.isosurface(create_ball(6).chunk(3), -0.7).to_zarr(tmp_path)
    lv.isosurface(create_ball(6), -0.7).to_zarr(tmp_path / "mesh.zarr")
    lazy = create_ball(6).chunk(3)
    failing = lazy.copy(data=lazy.data.map_blocks(lambda _: 1 / 0, meta=lazy.data._meta))
    with pytest.raises(ZeroDivisionError):
        lv.isosurface(failing, -0.5).to_zarr(tmp_path / "mesh.zarr")
    assert lv.load(tmp_path / "mesh.zarr").attrs["level"] == -0.7
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mesh.zarr", "notes.txt"]


@pytest.mark.parametrize("bars", [False, True])
def test_a_cluster_gives_the_same_mesh(client, tmp_path, bars):
    volume = create_ball(12)
    with dask.config.set(scheduler="synchronous"):
        expected = compute_mesh(volume, -0.7, sample=volume)
    surface = lv.isosurface(volume.chunk(5).persist(), -0.7, sample=volume)
    with lv.progress(bars):
        xr.testing.assert_identical(surface.compute(), expected)
        surface.to_zarr(tmp_path / "mesh.zarr")
    xr.testing.assert_identical(lv.load(tmp_path / "mesh.zarr").compute(), expected)


def test_global_dask_config_is_not_modified(monkeypatch):
    monkeypatch.delattr(dask.config, "set")
    assert compute_mesh(create_ball(6), -0.7, periodic=True).sizes["face"]


def test_a_sample_is_moved_to_the_device_of_the_volume(put):
    mesh = lv.isosurface(create_ball(6), -0.7, sample=put(create_ball(6))).compute()
    np.testing.assert_allclose(mesh["ball"].data, -0.7)


def test_a_single_step_and_a_single_variable_dataset_are_accepted():
    expected = compute_mesh(create_ball(6), -0.7)
    xr.testing.assert_identical(
        compute_mesh(create_ball(6).expand_dims(time=1).to_dataset(), -0.7), expected
    )


@pytest.mark.parametrize(
    ("volume", "options", "message"),
    [
        (create_ball(4).expand_dims(time=2), {}, r"\.sel\(time="),
        (create_ball(4)[0], {}, "three spatial dimensions"),
        (create_ball(4)[:1], {}, "2 points or more"),
        (create_ball(4).values, {}, "DataArray"),
        (create_ball(4) * 1j, {}, "real numbers"),
        (xr.Dataset({"a": create_ball(4), "b": create_ball(4)}), {}, r"volume\['a'\]"),
        (create_ball(4, x=[0, 2, 1, 3]), {}, "sortby"),
        (create_ball(4, x=[0, 1, 1, 3]), {}, "repeated"),
        (create_ball(4).assign_attrs(affine=np.zeros(12)), {}, "singular"),
        (to_dataarray(np.broadcast_to(0, (2, 2, 2**20))), {}, "at most"),
        (create_ball(4), {"level": np.nan}, "finite number"),
        (create_ball(4), {"level": [1, 2]}, "one finite number"),
        (create_ball(4), {"sample": "heat"}, "takes DataArrays"),
        (create_ball(4), {"sample": {"faces": create_ball(4)}}, "unique, unreserved name"),
        (create_ball(4), {"sample": create_ball(5)}, "another grid"),
        (create_ball(4), {"sample": create_ball(4).expand_dims(time=2)}, r"\.sel\(time="),
    ],
)
def test_bad_input_names_its_cause(volume, options, message):
    with pytest.raises(lv.InputError, match=message):
        lv.isosurface(volume, **{"level": 0, **options})


@pytest.mark.parametrize(
    ("file", "isovalues"),
    [
        ("headsq/quarter.nhdr", [500, 1150, 2500, 3500]),
        ("salt_step025.vti", [20]),
        ("ironProt.vtk", [64, 128]),
        ("isabel_speed.nc", [30]),
    ],
)
def test_area_is_within_half_a_percent_of_vtk(data, file, isovalues):
    pyvista = pytest.importorskip("pyvista")
    if file.endswith(".vtk"):
        image = pyvista.read(data / "volumes" / file)
        values = np.asarray(image.active_scalars).reshape(image.dimensions[::-1])
    else:
        volume = max(lv.open_volume(data / "volumes" / file).values(), key=np.size)
        values = volume[(0,) * (volume.ndim - 3)].to_numpy()
    image = pyvista.ImageData(dimensions=values.shape[::-1])
    image["v"] = values.ravel()
    for level in isovalues:
        mesh = compute_mesh(xr.DataArray(values, dims=("z", "y", "x")).chunk(40), level)
        expected = image.contour([level], method="flying_edges").area
        assert expected > 10
        assert compute_area(mesh) == pytest.approx(expected, rel=0.005)
