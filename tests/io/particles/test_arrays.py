"""Particles in NumPy, HDF5 and VTK files, and trajectories."""

import h5py
import meshio
import numpy as np
import pytest
import pyvista as pv
import xarray as xr
from sklearn.metrics.pairwise import haversine_distances

import lvdask as lv
from tests.io.particles.test_reader import write_gadget
from tests.io.particles.test_text_frames import POINTS, get_positions

MASS = np.arange(7.0)
RECORDS = np.rec.fromarrays([*POINTS.T, MASS], dtype=[(n, ">f8") for n in ("X", "Y", "Z", "mass")])


def write_hdf5(path, arrays, **attrs):
    with h5py.File(path, "w") as file:
        file.update(arrays)
        file.attrs.update(attrs)


def write_vtk(path, cells=False, **options):
    cloud = pv.PolyData(POINTS)
    (cloud.cell_data if cells else cloud.point_data)["mass"] = MASS
    (cloud.cast_to_unstructured_grid() if path.suffix == ".vtu" else cloud).save(path, **options)


WRITERS = {
    "records.npy": lambda path: np.save(path, RECORDS),
    "a.npz": lambda path: np.savez(path, pos=POINTS, mass=MASS, notes={"pickled": 1}),
    "packed.npz": lambda path: np.savez_compressed(path, positions=POINTS.T, mass=MASS),
    "vector.h5": lambda path: write_hdf5(path, {"run/Position": POINTS, "run/mass": MASS}),
    "records.h5": lambda path: write_hdf5(path, {"table": RECORDS}),
    "nested.h5": lambda path: write_hdf5(
        path,
        {
            f"e/{v}/{a}": POINTS[:, k] + (v != "position")
            for v in ("momentum", "position")
            for k, a in enumerate("xyz")
        }
        | {"e/mass": MASS},
    ),
    "a.vtk": write_vtk,
    "text.vtk": lambda path: write_vtk(path, binary=False),
    "a.vtp": write_vtk,
    "cells.vtu": lambda path: write_vtk(path, cells=True),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_layout_is_read_by_workers(tmp_path, name, client):
    WRITERS[name](tmp_path / name)
    ds = lv.open_particles(tmp_path / name, chunks=3)
    assert ds.chunks["particle"] == (3, 3, 1)
    ds = ds.compute()
    np.testing.assert_allclose(get_positions(ds), POINTS, rtol=1e-5 if "text" in name else 0)
    np.testing.assert_array_equal(ds["mass"], MASS)


def test_hdf5_with_user_block(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        file["pos"] = POINTS.astype(">f8")
        file.create_dataset("mass", data=MASS, compression="gzip")
    ds = lv.open_particles(tmp_path / "a.h5")
    np.testing.assert_array_equal(get_positions(ds), POINTS)
    np.testing.assert_array_equal(ds["mass"], MASS)


def test_npy_layout_is_inferred_from_shape(tmp_path):
    path = tmp_path / "a.npy"
    for array in (POINTS, POINTS.T, np.asfortranarray(POINTS.astype(">f8"))):
        np.save(path, array)
        np.testing.assert_array_equal(get_positions(lv.open_particles(path)), POINTS)
    np.save(path, [POINTS, POINTS + 1])
    np.testing.assert_array_equal(get_positions(lv.open_particles(path, step=1)), POINTS + 1)
    np.save(path, np.column_stack([MASS, POINTS]))
    with pytest.raises(lv.InputError, match=r"column_4: name them with positions="):
        lv.open_particles(path)
    ds = lv.open_particles(path, positions=["column_2", "column_3", "column_4"])
    np.testing.assert_array_equal(get_positions(ds), POINTS)


def test_hdf5_with_named_fields_steps_and_species(tmp_path):
    path = tmp_path / "a.h5"
    arrays = {f"Step#{k}/r": POINTS + k for k in (10, 2)}
    write_hdf5(path, arrays, box_min=[-20] * 3, box_max=[20] * 3, periodic=[1, 0, 0])
    with pytest.raises(lv.InputError, match=r"found no positions among Step#10/r \(7, 3\)"):
        lv.open_particles(path)
    first, second = lv.open_particle_series(path, positions="r")
    np.testing.assert_allclose(second["x"] - first["x"], 8)
    assert first.attrs["periodic"].tolist() == [1, 0, 0]
    write_hdf5(path, {"gas/pos": POINTS, "stars/pos": POINTS[:4]})
    with pytest.raises(lv.InputError, match=r"several groups hold positions \(gas, stars\)"):
        lv.open_particles(path)
    for choice in ({"group": "stars"}, {"positions": "stars/pos"}):
        np.testing.assert_array_equal(get_positions(lv.open_particles(path, **choice)), POINTS[:4])


@pytest.mark.parametrize(
    ("groups", "kind", "side", "periodic"),
    [
        ({"Config": {"LONG_X": 2.0, "REFLECTIVE_Y": 1.0}}, 0, [20, 10, 10], [1, 0, 1]),
        ({"Config": {"GRAVITY_NOT_PERIODIC": ""}}, 0, [10] * 3, [1] * 3),
        (
            {"Config": {"NSOFTCLASSES": 1, "PERIODIC": "", "LONG_Z_BITS": 2}},
            1,
            [10, 10, 2.5],
            [1] * 3,
        ),
        ({"Header": {"BoxSize": [4.0, 5, 1], "Dimension": [2]}}, 0, [4, 5], [1, 1]),
    ],
)
def test_boxes_of_arepo_gadget_and_swift(tmp_path, groups, kind, side, periodic):
    write_gadget(tmp_path / "s.hdf5", {kind: {"Coordinates": np.eye(3)}}, **groups)
    ds = lv.open_particles(tmp_path / "s.hdf5")
    assert (ds.attrs["box_max"].tolist(), ds.attrs["periodic"].tolist()) == (side, periodic)


def test_virtual_snapshot_requires_source_files(tmp_path):
    write_gadget(tmp_path / "s.0.hdf5", {1: {"Coordinates": abs(POINTS)}}, 2)
    write_gadget(tmp_path / "s.hdf5", {}, 2, Header={"Virtual": [1]})
    layout = h5py.VirtualLayout(POINTS.shape, "f8")
    layout[:] = h5py.VirtualSource("s.0.hdf5", "PartType1/Coordinates", POINTS.shape)
    with h5py.File(tmp_path / "s.hdf5", "a") as file:
        file.create_group("PartType1").create_virtual_dataset("Coordinates", layout)
    np.testing.assert_array_equal(
        get_positions(lv.open_particles(tmp_path / "s.hdf5")), abs(POINTS)
    )
    (tmp_path / "s.0.hdf5").unlink()
    with pytest.raises(FileNotFoundError, match=r"s\.0\.hdf5 is missing"):
        lv.open_particles(tmp_path / "s.hdf5")


def test_amber_netcdf_has_a_box_for_each_frame(tmp_path):
    variables = {
        "coordinates": (("frame", "atom", "spatial"), [abs(POINTS)] * 2),
        "cell_lengths": (("frame", "cell_spatial"), [[8.0, 8, 8], [9, 9, 9]]),
        "cell_angles": (("frame", "cell_angular"), [[90.0, 90, 60], [90, 90, 90]]),
    }
    xr.Dataset(variables).to_netcdf(tmp_path / "a.nc", format="NETCDF3_64BIT")
    assert lv.open_particles(tmp_path / "a.nc", step=1).attrs["box_max"].tolist() == [9] * 3
    with pytest.raises(lv.InputError, match="sheared"):
        lv.open_particles(tmp_path / "a.nc", step=0)


@pytest.mark.parametrize(
    ("name", "read_reference"),
    [
        ("double_dam_break_frame_26_4732_particles.vtk", meshio.read),
        # meshio cannot decode appended base64 arrays with the base64 module of Python 3.14.
        ("fluid_250_particles.vtu", pv.read),
    ],
)
def test_real_vtk_files_agree_with_a_reference_reader(data, name, read_reference):
    ds, mesh = (read(data / "particles" / name) for read in (lv.open_particles, read_reference))
    np.testing.assert_array_equal(get_positions(ds), mesh.points)
    np.testing.assert_array_equal(ds["velocity"], mesh.point_data["velocity"])


def test_real_npy_file_matches_numpy(data):
    path = data / "particles/halo_low_res.npy"
    np.testing.assert_array_equal(get_positions(lv.open_particles(path)), np.load(path))


def create_parcels_dataset(**attrs):
    """Three particles near the date line: the second starts late, and the third ends early."""
    nan, dims = np.nan, ("trajectory", "obs")
    variables = {
        "lon": (
            dims,
            [[179.9, 180, -179.9], [-179.9, -179.8, nan], [179.9, nan, nan]],
            {"units": "degrees_east"},
        ),
        "lat": (dims, [[60.0, 60, 60], [60, 60, nan], [60, nan, nan]], {"units": "degrees_north"}),
        "z": (dims, [[0.0, 0, 0], [0, 0, nan], [50, nan, nan]], {"units": "m", "positive": "down"}),
        "time": (
            dims,
            [[0.0, 1, 2], [1, 2, nan], [0, nan, nan]],
            {"units": "hours since 2020-01-01"},
        ),
        "size": ("trajectory", [1.0, 2, 3]),
    }
    return xr.Dataset(
        variables, {"trajectory": [10, 11, 12]}, {"feature_type": "trajectory", **attrs}
    )


@pytest.mark.parametrize("layout", ["zarr", "netcdf", "ragged"])
def test_trajectories_are_split_by_time_and_converted_to_metres(tmp_path, layout, client):
    ds, path = create_parcels_dataset(), tmp_path / "drift"
    if layout == "ragged":
        is_valid = ds["lon"].notnull().values
        rows = {
            k: ("obs", v.broadcast_like(ds["lon"]).values[is_valid], v.attrs) for k, v in ds.items()
        }
        count = ("trajectory", is_valid.sum(1), {"sample_dimension": "obs"})
        ds = xr.Dataset({**rows, "count": count}, ds.coords, ds.attrs)
    ds.to_zarr(path, zarr_format=2) if layout == "zarr" else ds.to_netcdf(path)
    steps = [step.compute() for step in lv.open_particle_series(path)]
    assert [step["id"].values.tolist() for step in steps] == [[10, 12], [10, 11], [10, 11]]
    assert steps[2]["time"] == np.datetime64("2020-01-01T02")
    assert {k: v.values.tolist() for k, v in steps[0].items()} == {"size": [1, 3]}
    np.testing.assert_allclose(get_positions(steps[0]), [[0, 0, 0], [0, 0, -50]], atol=1e-6)
    # A tenth of a degree at 60 degrees north, and the same position in two steps.
    np.testing.assert_allclose(
        np.linalg.norm(np.diff(get_positions(steps[1]), axis=0)), 5559.7, atol=0.1
    )
    np.testing.assert_allclose(get_positions(steps[1])[1], get_positions(steps[2])[0])


def test_flat_mesh_is_not_converted_and_pressure_axis_is_rejected(tmp_path):
    create_parcels_dataset(parcels_mesh="flat").to_netcdf(tmp_path / "a.nc")
    assert get_positions(lv.open_particles(tmp_path / "a.nc", step=0))[1].tolist() == [
        179.9,
        60,
        50,
    ]
    (tmp_path / "a.csv").write_text("lat,lon,depth (dbar)\n0,0,5\n0,1,6\n")
    with pytest.raises(lv.InputError, match="depth has the unit 'dbar'"):
        lv.open_particles(tmp_path / "a.csv")
    ds = lv.open_particles(tmp_path / "a.csv", positions=["lon", "lat"])
    np.testing.assert_allclose(ds["x"], [-55597, 55597], atol=1)


def test_real_drifters_keep_their_distances(data):
    series = lv.open_particle_series(data / "particles/openoil.nc")
    with xr.open_dataset(data / "particles/openoil.nc") as file:
        last = file.isel(time=-1).dropna("trajectory", subset=["lon"]).astype(float)
    ds = series[-1].compute()
    assert (len(series), list(ds.data_vars)) == (67, ["viscosity"])
    np.testing.assert_array_equal(ds["id"], last["trajectory"])
    arc_lengths = 6_371_000 * haversine_distances(np.radians([last["lat"], last["lon"]]).T)[0]
    expected = np.hypot(arc_lengths, last["z"] - last["z"][0])
    np.testing.assert_allclose(
        np.linalg.norm(get_positions(ds) - get_positions(ds)[0], axis=1), expected, rtol=1e-4
    )


@pytest.mark.parametrize("order", "CF")
def test_box_of_position_vector_ignores_non_finite_values(tmp_path, order):
    position = np.random.default_rng(0).normal(size=(2100, 3))
    position[5, 0], position[-1] = np.nan, [9, -9, np.inf]
    np.save(tmp_path / "a.npy", np.asarray(position, order=order))
    ds = lv.open_particles(tmp_path / "a.npy", chunks=700)
    finite = np.ma.masked_invalid(position)
    assert ds.attrs["box_min"].tolist() == finite.min(axis=0).tolist()
    assert ds.attrs["box_max"].tolist() == finite.max(axis=0).tolist()
    np.testing.assert_array_equal(ds["z"], position[:, 2])
