"""Particles, volumes and tables, exported and then read by other libraries."""

import dask
import netCDF4
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import pyvista as pv
import xarray as xr

import lvdask as lv
from lvdask.io.export import tables
from tests.io.particles.test_text_frames import get_positions
from tests.io.volumes.test_reader import VALUES, create_volume


@pytest.fixture
def ds():
    ds = lv.datasets.halos(200).chunk(particle=70)
    ds["name"] = ("particle", np.array(["=A1", "<b>"] * 100, object))
    ds["a/b"] = ds["x"].variable > 50
    return ds.assign_attrs(lvdask_source="/home/me", settings={"k": None}, flag=True)


@pytest.mark.parametrize("suffix", [".nc", ".parquet", ".vtp", ".vtu", ".vtk"])
def test_particles_round_trip(put, ds, tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    lv.export(ds.isel(particle=slice(5)), path)
    lv.export(put(ds.drop_vars("name")), path)
    loaded = lv.open_particles(path)
    np.testing.assert_array_equal(get_positions(loaded), get_positions(ds))
    for name, original in (("velocity", "velocity"), ("id", "id"), ("a_b", "a/b")):
        np.testing.assert_array_equal(loaded[name], ds[original])
    assert b"/home/me" not in path.read_bytes()
    assert list(tmp_path.iterdir()) == [path]
    if suffix in (".nc", ".parquet"):
        assert (loaded["x"].attrs["units"], loaded.attrs["periodic"].tolist()) == ("Mpc", [1] * 3)


def test_other_libraries_read_cf_attributes(ds, tmp_path, client):
    for suffix in (".nc", ".parquet", ".vtp"):
        lv.export(ds, tmp_path / f"a{suffix}")
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        assert (file.Conventions, file["y"].axis, file["velocity"].units) == (
            "CF-1.11",
            "Y",
            "km/s",
        )
        assert {"x", "y", "z"} <= set(file["velocity"].coordinates.split())
    assert pq.read_schema(tmp_path / "a.parquet").field("x").metadata[b"units"] == b"Mpc"
    assert pd.read_parquet(tmp_path / "a.parquet")["name"][1] == "<b>"
    cloud = pv.read(tmp_path / "a.vtp")
    np.testing.assert_array_equal(cloud.points, get_positions(ds))
    assert (cloud.n_verts, cloud["name"][1], cloud.field_data["x:units"][0]) == (200, "<b>", "Mpc")


@pytest.mark.parametrize("dtype", ["O", "U3", "S3", "T"])
def test_each_string_dtype_converts_to_vtk(ds, dtype):
    ds["name"] = ("particle", np.array(["oak", "ash"] * 100, dtype))
    assert lv.to_pyvista(ds)["name"][1] == "ash"


def test_large_table_is_computed_once_and_written_in_groups(ds, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_GROUP_BYTES", 2000)
    calls = []
    lazy = ds["x"].data.map_blocks(lambda x: calls.append(1) or x, meta=ds["x"].data._meta)
    with dask.config.set(scheduler="synchronous"):
        lv.export(ds.assign(copy=("particle", lazy)), tmp_path / "a.parquet")
    assert (len(calls), len(list(tmp_path.iterdir()))) == (3, 1)
    assert pq.ParquetFile(tmp_path / "a.parquet").num_row_groups > 3
    loaded = lv.open_particles(tmp_path / "a.parquet")
    np.testing.assert_array_equal(loaded["copy"], ds["x"])
    np.testing.assert_array_equal(loaded["velocity"], ds["velocity"])
    assert loaded.attrs["periodic"].tolist() == [1] * 3


def test_tables_and_volumes_as_rows(tmp_path):
    table = pd.DataFrame({"mass": [1.5, np.nan]}, pd.Index([7, 9], name="group"))
    lv.export(table, tmp_path / "a.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "a.parquet").set_index("group"), table)
    lv.export(table, tmp_path / "a.nc")
    assert xr.load_dataset(tmp_path / "a.nc")["group"].values.tolist() == [7, 9]
    lv.export(create_volume().chunk(2), tmp_path / "a.parquet")
    rows = pd.read_parquet(tmp_path / "a.parquet").set_index(["z", "y", "x"])
    pd.testing.assert_frame_equal(rows, create_volume().to_dataframe())
    with pytest.raises(lv.InputError, match="which size cannot share"):
        lv.export(create_volume().assign(size=("feature", [1, 2])), tmp_path / "a.parquet")


def create_grids():
    uniform = create_volume().assign_coords(z=[9.0, 6, 3, 0]).transpose("x", "z", "y")
    affine = [0, -2, 0.5, 10, 1, 0, 0, -20, 0, 0, 3, 30]
    rotated = uniform.copy()
    rotated["values"].attrs = {"affine": affine, "affine_dims": list("xyz")}
    curved = create_volume().assign_coords(
        lon=lambda d: d.x + 0.1 * d.y, lat=lambda d: d.y + 0 * d.x
    )
    curved["lon"], curved["lat"] = curved["lon"].T, curved["lat"].transpose("y", "x")
    return {
        "uniform": (uniform, ".vti .vtr .vts .vtk", lambda x, y, z: (x, y, z)),
        "flat": (
            uniform.isel(z=0, drop=True),
            ".vti .vtr .vts .vtk",
            lambda x, y, z: (x, y, 0 * x),
        ),
        "rectilinear": (create_volume(), ".vtr .vts .vtk", lambda x, y, z: (x, y, z)),
        "rotated": (
            rotated,
            ".vti .vts .vtk",
            lambda x, y, z: (10 - 2 * y + z / 2, x - 20, 3 * z + 30),
        ),
        "curved": (curved, ".vts .vtk", lambda x, y, z: (x + 0.1 * y, y, z)),
    }


@pytest.mark.parametrize("suffix", [".vti", ".vtr", ".vts", ".vtk"])
@pytest.mark.parametrize("name", create_grids())
def test_vtk_values_have_correct_positions(tmp_path, name, suffix):
    ds, suffixes, to_position = create_grids()[name]
    ds = ds.assign(size=("feature", [3, 4])).expand_dims(time=[np.datetime64("2020-01-01")])
    if suffix not in suffixes:
        with pytest.raises(lv.InputError, match=f"write {suffixes[:4]} instead"):
            lv.export(ds, tmp_path / f"a{suffix}")
        return
    lv.export(ds.chunk(2), tmp_path / f"a{suffix}")
    grid = pv.read(tmp_path / f"a{suffix}")
    rows = ds["values"].to_dataframe().reset_index().sort_values("values")
    expected = np.column_stack(to_position(rows["x"], rows["y"], rows.get("z")))
    np.testing.assert_allclose(grid.points[np.argsort(grid["values"])], expected, atol=1e-12)
    assert grid.field_data["size"].tolist() == [3, 4]


def test_volume_keeps_its_affine_through_netcdf(tmp_path):
    lv.export(create_grids()["rotated"][0], tmp_path / "a.nc")
    loaded, original = (
        lv.to_pyvista(ds)
        for ds in (lv.open_volume(tmp_path / "a.nc"), create_grids()["rotated"][0])
    )
    np.testing.assert_array_equal(loaded.points, original.points)
    with pytest.raises(lv.InputError, match=r"choose one with \.isel\(time=0\)"):
        lv.export(xr.DataArray([VALUES] * 2, dims=["time", *"zyx"]), tmp_path / "a.vti")


@pytest.mark.parametrize("suffix", [".nc", ".parquet", ".vtp", ".vtk"])
def test_failed_export_preserves_file_and_resaved_copy_is_not_replaced(ds, tmp_path, suffix):
    path, resaved_path = tmp_path / f"a{suffix}", tmp_path / f"resaved{suffix}"
    lv.export(ds, path)
    content = path.read_bytes()
    with pytest.raises(ZeroDivisionError):
        lv.export(
            ds.assign(bad=("particle", ds["x"].data.map_blocks(lambda x: 1 / 0, dtype=float))), path
        )
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (content, [path])
    if suffix == ".nc":
        xr.load_dataset(path).to_netcdf(resaved_path)
    elif suffix == ".parquet":
        pq.write_table(pq.read_table(path), resaved_path)
    else:
        pv.read(path).save(resaved_path)
    with pytest.raises(FileExistsError):
        lv.export(ds, resaved_path)


def test_csv_flattens_vectors_escapes_formulas_and_never_overwrites(tmp_path):
    ds = lv.datasets.halos(20)
    lv.export(ds.chunk(particle=7), tmp_path / "p.csv")
    table = pd.read_csv(tmp_path / "p.csv")
    np.testing.assert_allclose(table[[f"velocity_{axis}" for axis in "xyz"]], ds["velocity"], 1e-6)
    np.testing.assert_allclose(table["x"], ds["x"], 1e-6)
    with pytest.raises(lv.LvdaskError, match="never replaced"):
        lv.export(ds, tmp_path / "p.csv")

    names = pd.DataFrame({"=a": ["=1+1", "b"], "n": [-1, 2]}, pd.Index([5, 7], name="group"))
    lv.export(names, tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text().split() == [
        '"group","\'=a","n"',
        '5,"\'=1+1",-1',
        '7,"b",2',
    ]

    lv.export(xr.DataArray([[1, 2]], {"x": [5, 6]}, ("y", "x"), "v"), tmp_path / "v.csv")
    assert (tmp_path / "v.csv").read_text().split() == ['"x","y","v"', "5,0,1", "6,0,2"]


@pytest.mark.parametrize("group_bytes", [500, 2**20])
def test_tables_keep_the_latent_vectors_of_a_saved_result(tmp_path, monkeypatch, group_bytes):
    monkeypatch.setattr(tables, "_GROUP_BYTES", group_bytes)
    latent = np.random.default_rng(0).random((20, 2))
    lv.save(lv.datasets.halos(20).assign(latent=(("particle", "latent"), latent)), tmp_path / "a")
    for name in ("a.csv", "a.parquet"):
        lv.export(lv.load(tmp_path / "a"), tmp_path / name)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "a.csv")[["latent_0", "latent_1"]], latent)
    np.testing.assert_array_equal(list(pd.read_parquet(tmp_path / "a.parquet")["latent"]), latent)


def test_csv_column_name_collision_is_rejected(tmp_path):
    ds = lv.datasets.halos(20)
    with pytest.raises(lv.InputError, match="two columns would be named 'velocity_x'"):
        lv.export(ds.assign(velocity_x=ds["x"].variable), tmp_path / "a.csv")


@pytest.mark.parametrize("name", ["a.vtp", "a.vtk"])
def test_box_round_trips_through_vtk(tmp_path, name):
    ds = lv.datasets.halos(20)
    lv.export(ds, tmp_path / name)
    loaded = lv.open_particles(tmp_path / name)
    assert set(loaded.variables) == set(ds.variables)
    for key in ("box_min", "box_max", "periodic"):
        np.testing.assert_array_equal(loaded.attrs[key], ds.attrs[key])
