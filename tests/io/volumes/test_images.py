"""Volumes in MRC, NIfTI, TIFF, VTK, NumPy and raw files, and non-standard netCDF."""

import gzip

import gemmi
import meshio
import mrcfile
import netCDF4
import nibabel
import nrrd
import numpy as np
import pytest
import pyvista as pv
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import lvdask as lv
from lvdask.datamodel.geometry import find_geometry
from lvdask.datamodel.grid import find_grid
from lvdask.io.arrays.lazy import open_contiguous_array
from lvdask.io.export.meshes import save_vtk
from lvdask.io.sources import Source
from tests.io.volumes.test_reader import VALUES, create_volume

STACK = np.arange(7 * 5 * 6, dtype=np.uint16).reshape(7, 5, 6)


def get_position(field, **index):
    grid = find_grid(field)
    return find_geometry(field, grid).positions(np.array([[index[d] for d in grid.dims]], float))[0]


@pytest.mark.parametrize("dtype", ["<f4", ">i2"])
def test_mrc_with_its_axes_in_another_order(tmp_path, dtype):
    with mrcfile.new(tmp_path / "a.map.gz", VALUES.astype(dtype), "gzip") as file:
        file.set_image_stack()
        file.header.mx, file.header.my, file.header.mz = 10, 10, 10
        file.header.cella = 10, 20, 30
        file.header.mapc, file.header.mapr, file.header.maps = 3, 1, 2
        file.header.nxstart, file.header.nystart, file.header.nzstart = 1, -2, 4
    field = lv.open_volume(tmp_path / "a.map.gz")["values"]
    assert field.dims == ("y", "x", "z")
    np.testing.assert_array_equal(field, VALUES)
    assert get_position(field, x=1, y=1, z=1).tolist() == [-1, 10, 6]
    with mrcfile.open(tmp_path / "a.map.gz", "r+") as file:
        file.header.origin = 7, 8, 9
    assert get_position(lv.open_volume(tmp_path / "a.map.gz"), x=0, y=0, z=1).tolist() == [7, 8, 12]


def test_mrc_stacks_of_volumes_and_maps_without_a_cell(tmp_path):
    mrcfile.write(tmp_path / "a.mrc", np.array([VALUES, -VALUES]))
    field = lv.open_volume(tmp_path / "a.mrc")["values"]
    np.testing.assert_array_equal(field.isel(member=1), -VALUES)
    assert (field["x"].values.tolist(), field["x"].attrs) == (list(range(6)), {})


@pytest.mark.parametrize("name", ["EMD-3001.map", "EMD-3197.map"])
def test_real_maps_agree_with_gemmi(data, name):
    field = lv.open_volume(data / "volumes" / name)["values"].compute()
    expected = gemmi.read_ccp4_map(str(data / "volumes" / name))
    first = expected.get_extent().minimum
    expected.setup(np.nan, gemmi.MapSetup.NoSymmetry)
    grid = expected.grid
    for index in np.random.default_rng(0).integers(0, field.shape, (20, 3)):
        position = gemmi.Position(*get_position(field, **dict(zip(field.dims, index, strict=True))))
        assert grid.get_nearest_point(position).value == field.values[tuple(index)]
    corner = grid.unit_cell.orthogonalize(first).tolist()
    np.testing.assert_allclose(get_position(field, x=0, y=0, z=0), corner, atol=0.01)


@pytest.mark.parametrize(
    ("name", "kind", "order"),
    [
        ("a.nii.gz", nibabel.Nifti1Image, ">"),
        ("a.nii", nibabel.Nifti2Image, "<"),
        ("a.hdr", nibabel.Nifti1Pair, "<"),
    ],
)
def test_nifti_scaling_and_rotation(tmp_path, name, kind, order):
    affine = np.array([[0, -2, 0.5, 10], [1, 0, 0, -20], [0, 0, 3, 30], [0, 0, 0, 1]])
    image = kind(np.array([VALUES, VALUES / 7]).T, affine, kind.header_class(endianness=order))
    image.set_data_dtype("i2")
    image.to_filename(tmp_path / name)
    field = lv.open_volume(tmp_path / name, chunks={"z": 3})["values"]
    assert field.dims == ("time", "z", "y", "x")
    np.testing.assert_allclose(field.T, nibabel.load(tmp_path / name).get_fdata(), atol=1e-12)
    np.testing.assert_allclose(get_position(field, x=1, y=2, z=3), (affine @ [1, 2, 3, 1])[:3])


def test_real_nifti_and_legacy_vtk_files(data):
    image = nibabel.load(path := data / "volumes/avg152T1_RL_nifti.nii.gz")
    field = lv.open_volume(path)["values"]
    np.testing.assert_array_equal(field.T, image.get_fdata())
    np.testing.assert_array_equal(
        get_position(field, x=1, y=2, z=3), (image.affine @ [1, 2, 3, 1])[:3]
    )
    content = (path := data / "volumes/ironProt.vtk").read_bytes()
    expected = np.frombuffer(content.partition(b"default\n")[2], np.uint8, 68**3)
    np.testing.assert_array_equal(lv.open_volume(path)["scalars"].values.ravel(), expected)


def write_slice_by_slice(path):
    for image in STACK:
        tifffile.imwrite(path, image, append=True)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: tifffile.imwrite(path, STACK, byteorder=">"),
        lambda path: tifffile.imwrite(path, STACK, compression="lzw", bigtiff=True),
        lambda path: tifffile.imwrite(path, STACK, tile=(16, 16), metadata=None),
        write_slice_by_slice,
    ],
)
def test_tiff_stacks(tmp_path, write):
    write(tmp_path / "a.tif")
    field = lv.open_volume(tmp_path / "a.tif", chunks={"z": 3, "x": 4})["values"]
    assert field.dims == ("z", "y", "x")
    np.testing.assert_array_equal(field, STACK)


@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "resolution": (2, 4), "metadata": {"spacing": 3, "unit": "\\u00B5m"}},
        {
            "ome": True,
            "compression": "zlib",
            "metadata": {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 3},
        },
    ],
)
def test_tiff_channels_and_voxel_sizes(tmp_path, options):
    options = options | {"metadata": options["metadata"] | {"axes": "ZCYX"}}
    tifffile.imwrite(tmp_path / "a.tif", np.stack([STACK, 2 * STACK], 1), **options)
    ds = lv.open_volume(tmp_path / "a.tif")
    np.testing.assert_array_equal(ds["channel_1"], 2 * STACK)
    assert (get_position(ds, x=1, y=1, z=1).tolist(), ds["z"].attrs["units"]) == (
        [0.5, 0.25, 3],
        "µm",
    )


def test_tiff_slices_in_separate_files_are_stacked(tmp_path):
    for k, image in enumerate(STACK):
        tifffile.imwrite(tmp_path / f"slice{5 * k}.tif", image)
    field = lv.open_volume(tmp_path / "*.tif", spacing=(3, 1, 1))["values"]
    np.testing.assert_array_equal(field, STACK)
    assert (field.chunksizes["z"], get_position(field, x=1, y=2, z=3).tolist()) == ((7,), [1, 2, 9])


@pytest.mark.parametrize("name", ["a.vti", "a.vtk", "a.vtr", "uneven.vtk"])
def test_vtk_point_and_cell_data(tmp_path, name):
    grid = pv.ImageData(dimensions=(6, 5, 4), spacing=(1, 2, 3), origin=(5, 6, 7))
    if name in ("a.vtr", "uneven.vtk"):
        grid = pv.RectilinearGrid(np.arange(6.0) ** 2, np.arange(5.0), np.arange(4.0))
    grid.point_data["flow"] = np.array(grid.points)
    grid.point_data["heat"] = VALUES.ravel()
    grid.cell_data["centre"] = grid.cell_centers().points
    grid.save(tmp_path / name)
    ds = lv.open_volume(tmp_path / name, chunks=2)
    np.testing.assert_array_equal(ds["heat"], VALUES)
    for k, axis in enumerate("xyz"):
        assert (ds["flow"][..., k] == ds[axis]).all()
        assert (ds["centre"][..., k] == ds[f"{axis}_c"]).all()


def test_appended_vti_is_read_by_subextent(tmp_path):
    image = pv.ImageData(dimensions=(6, 5, 4), offset=(2, 0, -1))
    image.point_data["flow"] = np.array(image.points)
    image.cell_data["centre"] = image.cell_centers().points
    save_vtk(image, tmp_path / "a.vti")
    ds = lv.open_volume(tmp_path / "a.vti", chunks=2)
    for k, axis in enumerate("xyz"):
        assert (ds["flow"][..., k] == ds[axis]).all()
        assert (ds["centre"][..., k] == ds[f"{axis}_c"]).all()


def test_legacy_image_agrees_with_meshio(tmp_path):
    header = "DIMENSIONS 3 2 2\nSPACING 1 2 3\nORIGIN 4 5 6\nCELL_DATA 2\nSCALARS a int 1"
    text = f"# vtk DataFile Version 3.0\n\nASCII\nDATASET STRUCTURED_POINTS\n{header}"
    (tmp_path / "a.vtk").write_text(f"{text}\nLOOKUP_TABLE default\n7 8\n")
    field, mesh = lv.open_volume(tmp_path / "a.vtk")["a"], meshio.read(tmp_path / "a.vtk")
    np.testing.assert_array_equal(field.values.ravel(), mesh.cell_data["a"][0].ravel())
    np.testing.assert_array_equal(field["x"], mesh.points[mesh.cells[0].data].mean(1)[:, 0])


def test_numpy_and_raw_files(tmp_path, client):
    np.save(tmp_path / "a.npy", np.asfortranarray(VALUES))
    np.savez_compressed(tmp_path / "a.npz", values=VALUES, z=[9, 4, 1, 0])
    (tmp_path / "a_6x5x4_float32.raw.gz").write_bytes(gzip.compress(VALUES.astype("<f4").tobytes()))
    (tmp_path / "a.bin").write_bytes(b"head" + VALUES.astype(">i2").tobytes())
    raw = {"shape": (4, 5, 6), "dtype": ">i2", "offset": 4}
    for path in tmp_path.iterdir():
        ds = lv.open_volume(path, chunks=3, **(raw if path.suffix == ".bin" else {}))
        np.testing.assert_array_equal(ds["values"], VALUES)
    with pytest.raises(lv.InputError, match=r"a\.bin: the file has 244 bytes, but .* require 240"):
        lv.open_volume(tmp_path / "a.bin", shape=(4, 5, 6), dtype="i2")


@given(st.data(), st.sampled_from([(3, 40, 500), (2, 3, 20_000), (9, 7), (2, 3, 4, 5)]))
def test_any_slices_of_contiguous_array_match_numpy(tmp_path_factory, draw, shape):
    values = np.arange(np.prod(shape), dtype=">i4").reshape(shape)
    (path := tmp_path_factory.mktemp("flat") / "a").write_bytes(b"abc" + values.tobytes())
    ends = [sorted(draw.draw(st.sets(st.integers(0, n), min_size=2, max_size=2))) for n in shape]
    slices = tuple(slice(*pair) for pair in ends)
    np.testing.assert_array_equal(
        open_contiguous_array(Source.from_path(str(path)), 3, shape, ">i4").read(slices),
        values[slices],
    )


@pytest.mark.parametrize("encoding", ["ascii", "bzip2", "gzip"])
def test_nrrd_encodings(tmp_path, encoding):
    nrrd.write(
        str(tmp_path / "a.nrrd"), VALUES.astype(">f4"), {"encoding": encoding}, index_order="C"
    )
    np.testing.assert_array_equal(lv.open_volume(tmp_path / "a.nrrd", chunks=3)["values"], VALUES)


@pytest.mark.parametrize(
    "units", ["months since 1955-01-01", "hours since 0000-01-01 00:00:00", "days since 1-1-1"]
)
def test_netcdf_with_undecodable_times_bounds_and_staggering(tmp_path, units):
    ds = (
        create_volume()
        .expand_dims(time=2)
        .assign(
            time=("time", [0.5, 1.5], {"units": units, "climatology": "spans"}),
            spans=(("time", "nv"), [[0, 1], [1, 2]]),
            x_bnds=(("x", "nv"), np.arange(6)[:, None] + [-0.5, 0.5]),
            u=(("time", "z", "y", "x_u"), np.ones((2, 4, 5, 7))),
            crs=((), 0),
        )
    )
    ds.to_netcdf(tmp_path / "a.nc")
    opened = lv.open_volume(tmp_path / "a.nc")
    assert set(opened.data_vars) == {"values", "u", "crs"}
    assert find_grid(opened["u"]).dims == ("z", "y", "x_u")
    np.testing.assert_array_equal(opened["values"], [VALUES] * 2)


def test_unwritten_netcdf_values_are_missing_also_in_gzip(tmp_path, client):
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format="NETCDF3_CLASSIC") as file:
        for dim, size in zip("zyx", VALUES.shape, strict=True):
            file.createDimension(dim, size)
        file.createVariable("values", "f4", tuple("zyx"))[:2] = VALUES[:2]
    (tmp_path / "a.nc.gz").write_bytes(gzip.compress((tmp_path / "a.nc").read_bytes()))
    for path in tmp_path.iterdir():
        expected = np.where(VALUES < 60, VALUES, np.nan)
        np.testing.assert_array_equal(lv.open_volume(path)["values"], expected)


@pytest.mark.parametrize("name", ["Arctic20_1to5Feb_2016.nc", "isabel_speed.nc", "salt_fingers.nc"])
def test_real_netcdf_agrees_with_its_library(data, name):
    ds = lv.open_volume(data / "volumes" / name)
    fields = [key for key, array in ds.items() if array.ndim == 4]
    assert fields
    with netCDF4.Dataset(data / "volumes" / name) as file:
        for key in fields:
            np.testing.assert_allclose(ds[key], file[key][:].filled(np.nan), atol=1e-5)
