import pickle

import fsspec
import h5py
import nrrd
import numpy as np
import pytest
import pyvista as pv
import xarray as xr
import zarr

import lvdask as lv
from lvdask.datamodel.geometry import find_geometry
from lvdask.datamodel.grid import find_grid

VALUES = np.arange(4 * 5 * 6, dtype=np.float32).reshape(4, 5, 6)


def create_volume(shift=0):
    coords = {"z": [9.0, 4, 1, 0], "y": np.arange(5.0), "x": np.arange(6.0)}
    return xr.Dataset({"values": (("z", "y", "x"), VALUES + shift)}, coords)


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("fields/values", data=VALUES.astype(">f4"), chunks=(2, 5, 6))


def write_vti(path, cells=False):
    image = pv.ImageData(dimensions=np.array(VALUES.shape[::-1]) + cells, spacing=(1, 2, 3))
    (image.cell_data if cells else image.point_data)["values"] = VALUES.ravel()
    image.save(path)


def write_nrrd(path, **header):
    nrrd.write(str(path), VALUES, header, index_order="C")


WRITERS = {
    "a.nc": lambda path: create_volume().to_netcdf(path),
    "classic.nc": lambda path: create_volume().to_netcdf(path, format="NETCDF3_CLASSIC"),
    "grouped.nc": lambda path: create_volume().to_netcdf(path, group="run/one"),
    "a.zarr": lambda path: create_volume().to_zarr(path, consolidated=False),
    "two.zarr": lambda path: create_volume().to_zarr(path, zarr_format=2),
    "bare.zarr": lambda path: zarr.create_array(path, data=VALUES),
    "a.h5": write_hdf5,
    "raw.nrrd": lambda path: write_nrrd(path, encoding="raw"),
    "gzip.nrrd": write_nrrd,
    "detached.nhdr": write_nrrd,
    "points.vti": write_vti,
    "cells.vti": lambda path: write_vti(path, cells=True),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("scheme", ["", "file://"])
def test_each_format_opens_lazily_and_pickles(tmp_path, name, scheme, no_compute):
    WRITERS[name](tmp_path / name)
    with no_compute():
        field = lv.open_volume(f"{scheme}{tmp_path / name}", chunks={"z": 3, "x": 4})["values"]
    assert field.dims == ("z", "y", "x")
    assert field.chunks == ((3, 1), (5,), (4, 2))
    if not (scheme and name in ("a.nc", "grouped.nc")):  # an open local file does not pickle
        field = pickle.loads(pickle.dumps(field))
    np.testing.assert_array_equal(field, VALUES)
    np.testing.assert_array_equal(field[1, ::2, 1:], VALUES[1, ::2, 1:])


@pytest.mark.parametrize("name", ["a.nc", "a.h5", "raw.nrrd", "points.vti"])
def test_pattern_in_another_file_system(tmp_path, name):
    WRITERS[name](tmp_path / name)
    for k in range(2):
        fsspec.filesystem("memory").put(str(tmp_path / name), f"/{tmp_path.name}/{k}{name}")
    series = lv.open_volume(f"memory://{tmp_path.name}/*")
    np.testing.assert_array_equal(series["values"], [VALUES, VALUES])


def test_workers_read_the_files(tmp_path, client):
    for name in ["a.nc", "a.zarr", "a.h5", "gzip.nrrd"]:
        WRITERS[name](tmp_path / name)
        assert lv.open_volume(tmp_path / name, chunks=3)["values"].sum().compute() == VALUES.sum()


@pytest.mark.parametrize(
    ("label", "dim"),
    [
        (lambda ds, k: ds, "time"),
        (lambda ds, k: ds.assign_coords(member=k), "member"),
        (lambda ds, k: ds.expand_dims(time=[k]), "time"),
        (lambda ds, k: ds.expand_dims("Time"), "Time"),
        (lambda ds, k: ds.expand_dims(time=[0]), "member"),
    ],
)
def test_series_joins_in_natural_order(tmp_path, label, dim):
    for k in (10, 2, 1):
        label(create_volume(k), k).to_netcdf(tmp_path / f"run_{k}.nc")
    series = lv.open_volume(tmp_path / "run_*.nc")["values"]
    assert series.isel(x=0, y=0, z=0).squeeze().dims == (dim,)
    assert series.isel(x=0, y=0, z=0).values.ravel().tolist() == [1, 2, 10]


def test_files_of_different_variables_merge(tmp_path):
    for name in ("salt", "heat"):
        for k in range(2):
            step = create_volume(k).rename(values=name).expand_dims(time=[k])
            step.to_netcdf(tmp_path / f"{name}{k}.nc")
    both = lv.open_volume(tmp_path / "*.nc")
    assert both["salt"].shape == both["heat"].shape == (2, 4, 5, 6)


def test_files_on_different_grids_are_rejected(tmp_path):
    create_volume().to_netcdf(tmp_path / "1.nc")
    create_volume().assign_coords(x=np.arange(6.0) + 1).to_netcdf(tmp_path / "2.nc")
    with pytest.raises(lv.InputError, match="different grids: 'x'"):
        lv.open_volume(tmp_path / "*.nc")


def test_packing_fill_values_and_calendars(tmp_path):
    times = xr.date_range("0001-02-29", periods=2, calendar="360_day", use_cftime=True)
    ds = create_volume().where(lambda ds: ds["values"] > 3).expand_dims(time=times)
    packing = {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -99}
    ds.to_netcdf(tmp_path / "a.nc", encoding={"values": packing})
    xr.testing.assert_equal(lv.open_volume(tmp_path / "a.nc"), ds)
    with xr.open_dataset(tmp_path / "a.nc", mask_and_scale=False) as undecoded:
        xr.testing.assert_equal(lv.open_volume(undecoded), ds)


def test_spatial_dims_and_periodic_are_stored_in_attributes():
    field = xr.DataArray(VALUES, dims=["a", "b", "c"], name="v")
    opened = lv.open_volume(field, spatial_dims=["b", "c"], periodic="c")["v"]
    grid = find_grid(opened)
    assert (grid.dims, grid.periodic, grid.pooled) == (("b", "c"), (False, True), ("a",))
    assert find_grid(opened.isel(c=slice(4))).periodic == (False, False)
    assert not field.attrs


def test_nrrd_and_vti_preserve_affine(tmp_path):
    steps = np.array([[0, 2.0, 0], [-1, 0, 0], [0, 0, 3]])
    write_nrrd(tmp_path / "a.nrrd", **{"space directions": steps, "space origin": [5.0, 6, 7]})
    image = pv.ImageData(dimensions=(6, 5, 4), spacing=(2, 1, 3), origin=(5, 6, 7))
    image.direction_matrix = (steps / [[2], [1], [3]]).T
    image["values"] = VALUES.ravel()
    image.save(tmp_path / "a.vti")
    for name in ("a.nrrd", "a.vti"):
        field = lv.open_volume(tmp_path / name)["values"].isel(x=slice(1, None))
        geometry = find_geometry(field, find_grid(field))
        np.testing.assert_allclose(geometry.positions(np.array([[3.0, 4, 4]])), image.points[-1:])
        np.testing.assert_allclose(geometry.compute_cell_volumes(), 6)


@pytest.mark.parametrize("name", ["a.nc", "a.h5", "raw.nrrd", "gzip.nrrd", "points.vti"])
def test_error_names_truncated_file(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(lv.InputError, match=name):
        lv.open_volume(path).compute()


def test_non_volume_files_are_rejected(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("x,y\n")
    xr.Dataset({"t": (("time", "nCells"), np.ones((2, 9)))}).to_netcdf(tmp_path / "mesh.nc")
    for name, cause in {
        "empty": "empty",
        "text": "holds no volume",
        "": "is a directory",
        "mesh.nc": "unstructured",
    }.items():
        with pytest.raises(lv.InputError, match=cause):
            lv.open_volume(tmp_path / name)


def test_real_files_agree_with_vtk(data):
    for name in ("headsq/quarter.nhdr", "salt_step025.vti"):
        image = pv.read(data / "volumes" / name)
        (field,) = lv.open_volume(data / "volumes" / name).values()
        rows = slice(None, None, -1 if "nhdr" in name else 1)  # VTK flips the rows of NRRD slices
        np.testing.assert_array_equal(field.values[:, rows].ravel(), image.active_scalars)
        np.testing.assert_allclose([field[dim][1] for dim in "xyz"], image.spacing, rtol=1e-6)


def test_unchunked_netcdf_is_decoded_as_xarray_does(tmp_path):
    values = np.random.default_rng(0).random((3, 4, 5))
    values[0, 0, 0] = np.nan
    ds = xr.Dataset(dict.fromkeys("ab", (list("zyx"), values)), {"x": np.arange(5.0)})
    packed = {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -7}
    ds.to_netcdf(path := tmp_path / "a.nc", group="deep", encoding={"a": packed})
    xr.testing.assert_equal(lv.open_volume(path, chunks=2), xr.load_dataset(path, group="deep"))


@pytest.mark.parametrize("layout", [{"contiguous": True}, {"chunksizes": (1, 2)}])
def test_values_that_were_never_written_are_missing(tmp_path, layout):
    import netCDF4

    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        dims = [file.createDimension(name, 2) for name in "yx"]
        file.createVariable("a", "f4", dims, **layout)[0] = [1, 2]
    np.testing.assert_array_equal(lv.open_volume(tmp_path / "a.nc")["a"], [[1, 2], [np.nan] * 2])
