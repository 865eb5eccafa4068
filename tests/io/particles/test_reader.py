import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import lvdask as lv


@pytest.fixture
def ds():
    return lv.datasets.halos(300)


def write_gadget(path, types, files=1, **groups):
    with h5py.File(path, "w") as file:
        header = {"BoxSize": 10.0, "MassTable": [0, 2.5], "NumPart_ThisFile": [0, 0]}
        file.create_group("Header").attrs.update(header, NumFilesPerSnapshot=files)
        for name, attrs in groups.items():
            file.require_group(name).attrs.update(attrs)
        for kind, variables in types.items():
            for name, values in variables.items():
                file[f"PartType{kind}/{name}"] = values


@pytest.mark.parametrize("kind", ["netcdf4", "netcdf3", "zarr", "lvdask", "url"])
def test_labelled_formats(put, ds, tmp_path, kind, no_compute):
    path = tmp_path / "snap"
    if kind == "zarr":
        ds.to_zarr(path, zarr_format=2)
    elif kind == "lvdask":
        lv.save(ds, path)
    else:
        ds.to_netcdf(path, format="NETCDF3_64BIT" if kind == "netcdf3" else "NETCDF4")
    with no_compute():
        device = "gpu" if put is lv.to_gpu else "cpu"
        opened = lv.open_particles(
            path.as_uri() if kind == "url" else path, chunks=128, device=device
        )
    assert opened.chunks["particle"] == (128, 128, 44)
    xr.testing.assert_identical(lv.to_cpu(opened), ds)


def test_parquet_file_with_row_groups_lists_and_attrs(ds, tmp_path):
    table = lv.to_dataframe(ds).compute()[["x", "y", "z", "id"]]
    table["v"] = list(ds["velocity"].values)
    table["n"] = pd.array([None, *range(299)], "Int64")
    table["name"] = "a"
    table.attrs = {"box_min": [0, 0, 0], "box_max": [100, 100, 100], "periodic": [1, 1, 0]}
    table.to_parquet(tmp_path / "a.parquet", row_group_size=70)
    opened = lv.open_particles(tmp_path / "a.parquet", chunks=110)
    np.testing.assert_array_equal(opened["y"], ds["y"])
    np.testing.assert_array_equal(opened["v"], ds["velocity"])
    np.testing.assert_array_equal(opened["n"], [np.nan, *range(299)])
    assert opened["name"].values[7] == "a"
    assert (opened["id"].dtype, opened.attrs["periodic"].tolist()) == ("i8", [1, 1, 0])


def test_parquet_directory_keeps_row_order_on_cluster(ds, tmp_path, client):
    table = lv.to_dataframe(ds).compute()
    parts = dd.from_pandas(table, npartitions=12)
    parts[(parts["id"] >= 0) & (parts.index >= 25)].to_parquet(tmp_path / "parts")
    np.testing.assert_array_equal(lv.open_particles(tmp_path / "parts")["id"], ds["id"][25:])


def test_steps_inside_and_across_files(ds, tmp_path):
    for number in (2, 10):
        steps = [
            ds.reset_coords().assign(x=lambda d, t=t: d["x"] * 0 + t) for t in (number, number + 1)
        ]
        xr.concat(steps, "time", data_vars="all").to_netcdf(tmp_path / f"run_{number}.nc")
    series = lv.open_particle_series(tmp_path / "run_*.nc")
    assert [float(step["x"][0]) for step in series] == [2, 3, 10, 11]
    assert float(series[1:][-1]["x"][0]) == 11
    assert float(lv.open_particles(tmp_path / "run_10.nc", step=1)["x"][0]) == 11
    with pytest.raises(lv.InputError, match="2 steps: choose one with step="):
        lv.open_particles(tmp_path / "run_2.nc")


def test_gadget_in_several_files(tmp_path, client):
    position = np.random.default_rng(0).random((9, 3)) * 10
    gas = {"Coordinates": position[7:], "Masses": [1.0, 2.0], "Density": [5.0, 6.0]}
    write_gadget(tmp_path / "snap.0.hdf5", {1: {"Coordinates": position[:4]}}, 2)
    write_gadget(tmp_path / "snap.1.hdf5", {0: gas, 1: {"Coordinates": position[4:7]}}, 2)
    dark = lv.open_particles(tmp_path / "snap.1.hdf5")
    np.testing.assert_array_equal(dark["z"], position[:7, 2])
    assert len(lv.open_particle_series(tmp_path / "snap.*.hdf5")) == 1
    both = lv.open_particles(tmp_path / "snap.0.hdf5", particle_type=[1, 0])
    assert list(both.data_vars) == ["Masses", "type"]
    assert both["Masses"].values.tolist() == [2.5] * 7 + [1, 2]
    with pytest.raises(lv.InputError, match=r"no particles of type 4; found \[0, 1\]"):
        lv.open_particles(tmp_path / "snap.0.hdf5", particle_type=4)
    (tmp_path / "snap.1.hdf5").unlink()
    with pytest.raises(FileNotFoundError, match=r"snap\.1\.hdf5"):
        lv.open_particles(tmp_path / "snap.0.hdf5")


@pytest.mark.parametrize(
    ("groups", "periodic"),
    [
        ({}, 1),
        ({"Header": {"BoxSize": 0.0}}, 0),
        ({"Parameters": {"InitialConditions:periodic": "0"}}, 0),
        ({"Header": {"Git_commit": "a"}, "Config": {"NSOFTCLASSES": 1.0}}, 0),
        ({"Config": {"GRAVITY_NOT_PERIODIC": ""}}, 0),
    ],
)
def test_gadget_periodicity(tmp_path, groups, periodic):
    write_gadget(tmp_path / "s.hdf5", {1: {"Coordinates": np.eye(3)}}, **groups)
    assert lv.open_particles(tmp_path / "s.hdf5").attrs["periodic"].tolist() == [periodic] * 3


def test_real_gadget_file_matches_h5py(data):
    path = data / "particles/gadget_snapshot_004.hdf5"
    gas = lv.open_particles(path, particle_type=0, chunks=10_000)
    with h5py.File(path) as file:
        np.testing.assert_array_equal(gas["y"], file["PartType0/Coordinates"][:, 1])
        np.testing.assert_array_equal(gas["Velocities"], file["PartType0/Velocities"])
        np.testing.assert_array_equal(gas["id"], file["PartType0/ParticleIDs"])
    assert float(gas["Masses"][0]) == pytest.approx(4.23507638)
    assert (gas.attrs["box_max"].tolist(), gas.attrs["periodic"].tolist()) == ([5e4] * 3, [1] * 3)
    assert gas.attrs["UnitLength_in_cm"] == 3.085678e21


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"hello", "no rows with two or more numbers"),
        (b"\0\1\2", "no known format"),
        (b"\x89HDF\r\n", "cannot be read"),
        (b"PAR1", "cannot be read"),
    ],
)
def test_errors_name_invalid_file(tmp_path, content, message):
    (tmp_path / "bad.nc").write_bytes(content)
    with pytest.raises(lv.InputError, match=rf"bad\.nc.* {message}"):
        lv.open_particles(tmp_path / "bad.nc")


def test_missing_files_and_coordinates(ds, tmp_path):
    with pytest.raises(FileNotFoundError, match="matches no file"):
        lv.open_particle_series(tmp_path / "*.nc")
    with pytest.raises(lv.InputError, match="is a directory"):
        lv.open_particles(tmp_path)
    ds.rename(x="a").to_netcdf(tmp_path / "a.nc")
    with pytest.raises(lv.InputError, match=r"a\.nc: found no coordinates"):
        lv.open_particles(tmp_path / "a.nc")
    np.testing.assert_array_equal(
        lv.open_particles(tmp_path / "a.nc", positions=["a", "y", "z"])["x"], ds["x"]
    )
