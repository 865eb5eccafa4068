import numpy as np
import pytest
import xarray as xr

import lvdask as lv
from tests.surfaces.reference import compute_area, compute_signed_volume, create_ball

pyvista = pytest.importorskip("pyvista")
meshio = pytest.importorskip("meshio")
SUFFIXES = [".ply", ".stl", ".obj", ".VTP"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_vtk_reads_each_format(put, tmp_path, suffix):
    surface, path = lv.isosurface(put(create_ball(12).chunk(5)), -0.7), tmp_path / f"ball{suffix}"
    lv.export(lv.isosurface(create_ball(12), -0.5), path)
    lv.export(surface, path)
    mesh, loaded = lv.to_cpu(surface.compute()), pyvista.read(path)
    assert (loaded.n_cells, loaded.n_points) == (mesh.sizes["face"], mesh.sizes["vertex"])
    np.testing.assert_allclose(
        loaded.points[loaded.regular_faces], mesh["vertices"].values[mesh["faces"]], atol=1e-6
    )
    if suffix != ".stl":
        np.testing.assert_allclose(loaded.point_data.active_normals, mesh["normals"], atol=1e-6)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_empty_mesh_is_written_and_unsigned_file_is_not_replaced(tmp_path, suffix, no_compute):
    path = tmp_path / f"mesh{suffix}"
    for level in (5, -0.7):
        lv.export(lv.isosurface(create_ball(4), level), path)
    path.write_text("user data")
    with no_compute(), pytest.raises(FileExistsError):
        lv.export(lv.isosurface(create_ball(4).chunk(), -0.7), path)
    assert path.read_text() == "user data"


def test_attribute_names_are_sanitised(tmp_path):
    names = ["x", "sea salt\nend_header", '"><a b="&', "°C"]
    mesh = lv.isosurface(
        create_ball(8), -0.7, sample=dict.fromkeys(names, create_ball(8).x)
    ).compute()
    lv.export(mesh, tmp_path / "a.ply")
    lv.export(mesh, tmp_path / "a.vtp")
    ply, vtp = meshio.read(tmp_path / "a.ply").point_data, pyvista.read(tmp_path / "a.vtp")
    assert list(ply)[3:] == ["x_", "sea_salt_end_header", "___a_b___", "_C"]
    assert set(vtp.point_data.keys()) == {"Normals", "x", "sea salt_end_header", "___a b=__", "°C"}
    np.testing.assert_array_equal(ply["x_"], mesh["x"])
    np.testing.assert_array_equal(vtp["°C"], mesh["x"])


def test_mesh_far_from_origin_keeps_precision_or_is_rejected(tmp_path):
    mesh = lv.isosurface(create_ball(8).assign_coords(x=create_ball(8).x + 1e7), -0.7).compute()
    for name, read in (("a.ply", meshio.read), ("a.obj", meshio.read), ("a.vtp", pyvista.read)):
        lv.export(mesh, tmp_path / name)
        np.testing.assert_array_equal(read(tmp_path / name).points, mesh["vertices"])
    with pytest.raises(lv.InputError, match="single precision"):
        lv.export(mesh, tmp_path / "a.stl")
    assert not (tmp_path / "a.stl").exists()


def test_to_pyvista_copies_a_saved_mesh_or_a_shape(tmp_path):
    mesh = lv.isosurface(create_ball(12), -0.7).compute()
    lv.save(mesh, tmp_path / "mesh.zarr")
    shape = lv.extract_shapes(create_ball(12), levels=[-0.7], min_points=1)[0]
    for source in (mesh, lv.load(tmp_path / "mesh.zarr"), shape):
        data = source.lv.to_pyvista()
        assert (data.area, data.volume) == pytest.approx(
            (compute_area(mesh), compute_signed_volume(mesh))
        )
        data.points *= 2
    assert abs(mesh["vertices"]).max() <= 0.7


def test_unsupported_objects_and_suffixes_are_rejected(tmp_path):
    with pytest.raises(lv.InputError, match="cannot export a KMeans"):
        lv.export(lv.KMeans(2), tmp_path / "a.nc")
    with pytest.raises(lv.InputError, match="not a mesh"):
        lv.export(xr.Dataset(), tmp_path / "a.ply")
    with pytest.raises(lv.InputError, match=r"one of \.ply"):
        lv.export(lv.isosurface(create_ball(4), -0.7), tmp_path / "a.glb")
