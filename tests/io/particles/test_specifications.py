"""Conventions of simulation codes and standards that change positions, masses, boxes or steps."""

import ase
import ase.io
import gsd.hoomd
import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

import lvdask as lv
from tests.io.particles.test_reader import write_gadget
from tests.io.particles.test_text_frames import SCALED, get_positions

POINTS = 10 * SCALED
TIME_UNITS = {"units": "hours since 2021-03-01"}
EAST, NORTH = {"units": "degrees_east"}, {"units": "degrees_north"}


def get_box(particles):
    return [particles.attrs[key].tolist() for key in ("box_min", "box_max", "periodic")]


def get_ids(series):
    return [step["id"].values.tolist() for step in series]


def write_openpmd(path, species_names=("ions",), axes="xyz"):
    def write_constant(parent, name, value, **attrs):
        parent.create_group(name).attrs.update(attrs, value=value, shape=[len(POINTS)])

    with h5py.File(path, "w") as file:
        file.attrs.update(openPMD="1.1.0", basePath="/data/%T/", particlesPath="particles/")
        for iteration in (100, 20):
            file.create_group(f"data/{iteration}").attrs.update(time=iteration, timeUnitSI=0.5)
            for index, name in enumerate(species_names):
                species = file.create_group(f"data/{iteration}/particles/{name}")
                for column, axis in enumerate(axes):
                    species[f"position/{axis}"] = (POINTS[:, column] + index).astype("f4")
                    species[f"position/{axis}"].attrs["unitSI"] = 1e-6
                    write_constant(species, f"positionOffset/{axis}", iteration, unitSI=2.0)
                species["momentum/x"] = np.ones(7)
                species["momentum/x"].attrs["unitSI"] = 3.0
                species["momentum"].attrs["unitDimension"] = [1.0, 1, -1, 0, 0, 0, 0]
                species["id"] = np.arange(7, dtype="u8") + 2**63
                species["weighting"] = np.arange(7.0)
                species["particlePatches/numParticles"] = np.ones(7)
                write_constant(species, "mass", 2.0, unitSI=5.0, macroWeighted=0)


@pytest.mark.parametrize("axes", ["xyz", "xz"])
def test_openpmd_has_absolute_positions_in_si_units(tmp_path, axes):
    write_openpmd(tmp_path / "run.h5", axes=axes)
    series = lv.open_particle_series(tmp_path / "run.h5")
    assert [step.attrs["time"] for step in series] == [10, 50]
    step = series[1]
    np.testing.assert_allclose(get_positions(step) - 200, 1e-6 * POINTS[:, : len(axes)], atol=1e-12)
    assert {name: array.values[3] for name, array in step.items()} == {
        "mass": 30,
        "momentum_x": 3,
        "weighting": 3,
    }
    assert step["momentum_x"].attrs["units"] == "m kg s-1"
    assert step["id"].values.tolist() == [2**63 + index for index in range(7)]


def test_openpmd_species_must_be_chosen(tmp_path):
    write_openpmd(path := tmp_path / "run.h5", ["electrons", "ions"])
    with pytest.raises(lv.InputError, match="species electrons, ions: choose one with group="):
        lv.open_particle_series(path)
    for options in (
        {"group": "ions", "step": 0},
        {"group": "data/20/particles/ions"},
        {"positions": [f"ions/position/{axis}" for axis in "xyz"], "step": 0},
    ):
        relative = get_positions(lv.open_particles(path, **options)) - 40
        np.testing.assert_allclose(relative, 1e-6 * (POINTS + 1), atol=1e-12)


def write_phantom(path, side):
    with h5py.File(path, "w") as file:
        file.update({f"header/{axis}min": 0.0 for axis in "xyz"})
        file.update({f"header/{axis}max": side for axis in "xyz"})
        file.update({"header/massoftype": [0.5, 0, 3], "header/time": 4.5, "sinks/xyz": POINTS[:2]})
        file["particles/xyz"] = POINTS
        file["particles/itype"] = np.int8([1, -1, 3, -3, 1, 1, 1])
        file["particles/h"] = np.float32([1, 1, 1, 1, 0, -1, 1])
        file["particles/iorig"] = np.arange(1, 8)


def test_phantom_has_masses_by_type_and_no_accreted_particles(tmp_path):
    write_phantom(path := tmp_path / "dump.h5", 10.0)
    particles = lv.open_particles(path, chunks=2)
    np.testing.assert_array_equal(get_positions(particles), POINTS[[0, 1, 2, 3, 6]])
    assert particles["mass"].values.tolist() == [0.5, 0.5, 3, 3, 0.5]
    assert (get_ids([particles]), particles.attrs["time"]) == ([[1, 2, 3, 4, 7]], 4.5)
    assert get_box(particles) == [[0] * 3, [10] * 3, [0] * 3]
    assert get_box(lv.open_particles(path, periodic=True)) == [[0] * 3, [10] * 3, [1] * 3]
    np.testing.assert_array_equal(get_positions(lv.open_particles(path, group="sinks")), POINTS[:2])


def test_phantom_default_domain_is_discarded(tmp_path):
    write_phantom(tmp_path / "disc.h5", 1.0)
    particles = lv.open_particles(tmp_path / "disc.h5")
    assert particles.attrs["box_min"].tolist() == get_positions(particles).min(axis=0).tolist()
    assert "box_is_extent" in particles.attrs


@pytest.mark.parametrize("bit_count", [32, 64])
def test_gadget_integer_coordinates_span_box_size(tmp_path, bit_count):
    integers = (SCALED * 2.0**bit_count).astype(f"u{bit_count // 8}")
    write_gadget(tmp_path / "snap.hdf5", {1: {"IntCoordinates": integers}})
    particles = lv.open_particles(tmp_path / "snap.hdf5")
    np.testing.assert_allclose(get_positions(particles), POINTS, atol=1e-8)
    assert list(particles.data_vars) == ["Masses"]


@pytest.mark.parametrize(
    ("walls", "periodic"), [("", [1, 1, 1]), ("Z", [1, 1, 0]), ("XYZ", [0, 0, 0])]
)
def test_arepo_gas_fills_box_without_periodic_gravity(tmp_path, walls, periodic):
    config = {"GRAVITY_NOT_PERIODIC": ""} | {f"REFLECTIVE_{axis}": 1.0 for axis in walls}
    settings = {"Config": config, "Parameters": {"PeriodicBoundariesOn": 0}}
    write_gadget(tmp_path / "snap.hdf5", {0: {"Coordinates": POINTS}}, **settings)
    assert get_box(lv.open_particles(tmp_path / "snap.hdf5")) == [[0] * 3, [10] * 3, periodic]


def test_isolated_system_with_unused_box_size_is_open(tmp_path):
    write_gadget(tmp_path / "galaxy.hdf5", {1: {"Coordinates": SCALED - 0.5}})
    assert get_box(lv.open_particles(tmp_path / "galaxy.hdf5"))[2] == [0, 0, 0]


def test_mass_aliases_are_merged_across_types(tmp_path):
    types = {
        0: {"Coordinates": POINTS[:1], "Mass": [7.0]},
        1: {"Coordinates": POINTS[1:2]},
        5: {"Coordinates": POINTS[2:3], "DynamicalMasses": [9.0]},
    }
    write_gadget(tmp_path / "snap.hdf5", types)
    particles = lv.open_particles(tmp_path / "snap.hdf5", particle_type=[0, 1, 5])
    assert particles["Masses"].values.tolist() == [7, 2.5, 9]


def test_gadget_group_name_selects_particle_type(tmp_path):
    for index in range(2):
        write_gadget(tmp_path / f"snap.{index}.hdf5", {0: {"Coordinates": POINTS}}, 2)
    gas = lv.open_particles(tmp_path / "snap.0.hdf5", group="PartType0")
    assert (gas.sizes["particle"], get_box(gas)[2]) == (14, [1, 1, 1])


def test_subfind_catalog_has_all_files_and_box(tmp_path):
    for index, rows in enumerate([POINTS[:3], POINTS[:0], POINTS[3:]]):
        with h5py.File(tmp_path / f"fof_subhalo_tab_001.{index}.hdf5", "w") as file:
            file.create_group("Header").attrs.update(
                Ngroups_ThisFile=len(rows), NumFiles=3, BoxSize=10.0
            )
            file.update({"Group/GroupPos": rows, "Subhalo/SubhaloPos": rows[:1]})
    groups = lv.open_particles(path := tmp_path / "fof_subhalo_tab_001.1.hdf5")
    np.testing.assert_array_equal(get_positions(groups), POINTS)
    assert get_box(groups) == [[0] * 3, [10] * 3, [1] * 3]
    np.testing.assert_array_equal(
        get_positions(lv.open_particles(path, group="Subhalo")), POINTS[[0, 3]]
    )


@pytest.mark.parametrize(
    ("header", "has_box"),
    [
        ("#id x y z A[x] A[y] c_to_a c_to_a(500c)\n#Box size: 10.000000 Mpc/h", True),
        (
            "#id(0) x(1) y(2) z(3) A[x](4) A[y] c_to_a c_to_a(500c)\n#Full box size = 10.0 Mpc/h",
            True,
        ),
        ("#ID(1) Xc(2) Yc(3) Zc(4) A[x](5) A[y](6) c_to_a(7) c_to_a(500c)(8)", False),
        ("#id x y z A[x] A[y] c_to_a c_to_a(500c)\n#Box size: 2.000000 Mpc/h", False),
    ],
)
def test_halo_catalog_headers(tmp_path, header, has_box):
    rows = np.column_stack([np.arange(7), POINTS, np.ones((7, 4))])
    np.savetxt(tmp_path / "halos", rows, "%.17g", header=header, comments="")
    halos = lv.open_particles(tmp_path / "halos")
    np.testing.assert_array_equal(get_positions(halos), POINTS)
    assert list(halos.data_vars) == ["A[x]", "A[y]", "c_to_a", "c_to_a(500c)"]
    extent = [POINTS.min(axis=0).tolist(), POINTS.max(axis=0).tolist(), [0] * 3]
    assert get_box(halos) == ([[0] * 3, [10] * 3, [1] * 3] if has_box else extent)


def test_rockstar_processor_files_form_one_step(tmp_path):
    for step in range(2):
        for index, rows in enumerate(["0 1 2 3\n", "", "1 7 8 9\n"]):
            header = f"#id x y z\n#a = 0.{step + 1}\n#Bounds: (0, 0, 0) - (5, 5, 5)\n"
            (tmp_path / f"halos_{step}.{index}.ascii").write_text(header + rows)
    series = lv.open_particle_series(tmp_path / "halos_*")
    assert get_ids(series) == [[0, 1], [0, 1]]
    assert get_box(series[0])[:2] == [[1, 2, 3], [7, 8, 9]]


def format_dump(timestep, rows, columns="id x y z", bounds="pp pp pp\n0 10\n0 10\n0 10"):
    items = [f"TIMESTEP\n{timestep}", f"NUMBER OF ATOMS\n{len(rows)}", f"BOX BOUNDS {bounds}"]
    header = "".join(f"ITEM: {item}\n" for item in [*items, f"ATOMS {columns}"])
    return header + "".join(" ".join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        pytest.param(
            [{0: [1, 2], 5: []}, {0: [], 5: [1]}, {0: [3], 5: [2, 3]}],
            [[1, 2, 3], [1, 2, 3]],
            id="processors",
        ),
        pytest.param([{0: [1, 2], 5: [2, 1]}] * 2, [[1, 2], [2, 1]] * 2, id="replicas"),
        pytest.param(
            [{0: [1], 5: [1]}, {0: [2], 5: [2]}, {5: [1], 9: [1]}, {5: [2], 9: [2]}],
            [[1, 2]] * 4,
            id="restart",
        ),
    ],
)
@pytest.mark.parametrize("first_column", ["id", "type"])
def test_lammps_files_are_joined_unless_they_repeat_atoms(tmp_path, files, expected, first_column):
    for index, frames in enumerate(files):
        texts = [
            format_dump(step, [(n, n, n, n) for n in ids], f"{first_column} x y z")
            for step, ids in frames.items()
        ]
        (tmp_path / f"dump.{index}").write_text("".join(texts))
    series = lv.open_particle_series(tmp_path / "dump.*")
    assert [step["x"].values.tolist() for step in series] == expected


def test_lammps_positions_of_any_processor_are_wrapped(tmp_path):
    for index, x in enumerate([1, 32]):
        (tmp_path / f"dump.{index}").write_text(format_dump(0, [(index, x, 1, 1)], "id xu yu zu"))
    assert lv.open_particles(tmp_path / "dump.*")["x"].values.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("columns", "row", "bounds"),
    [
        ("x ys zu", (3, 0.5, 8), "pp pp pp\n0 10\n0 10\n0 10"),
        ("xs ys zs", (0.9, 0.5, 0.8), "xy xz yz pp pp ff\n0 15 0\n0 10 5\n0 10 0"),
    ],
)
def test_lammps_mixed_styles_and_tilted_open_axis(tmp_path, columns, row, bounds):
    (tmp_path / "dump").write_text(format_dump(0, [row], columns, bounds))
    np.testing.assert_allclose(get_positions(lv.open_particles(tmp_path / "dump")), [[3, 5, 8]])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Atoms have nonperiodic")
def test_amber_trajectory_written_by_ase(tmp_path):
    unwrapped = POINTS - 5 + [30, 0, 40]
    atoms = ase.Atoms("H7", unwrapped, cell=[10] * 3, pbc=[1, 1, 0], celldisp=[-5] * 3)
    ase.io.write(tmp_path / "md.nc", atoms, format="netcdftrajectory")
    particles = lv.open_particles(tmp_path / "md.nc")
    np.testing.assert_allclose(get_positions(particles), unwrapped - [30, 0, 0], atol=1e-5)
    low, high, periodic = get_box(particles)
    np.testing.assert_allclose(low, [-5, -5, unwrapped[:, 2].min()], atol=1e-5)
    np.testing.assert_allclose(high, [5, 5, unwrapped[:, 2].max()], atol=1e-5)
    assert periodic == [1, 1, 0]


def test_amber_restart_has_cell_and_slab_keeps_its_angle(tmp_path):
    def open_restart(lengths, angles):
        xr.Dataset(
            {
                "coordinates": (("atom", "spatial"), POINTS),
                "cell_lengths": ("cell_spatial", lengths),
                "cell_angles": ("cell_angular", angles),
            }
        ).to_netcdf(path := tmp_path / f"{angles[2]}.ncrst")
        return lv.open_particles(path)

    assert get_box(open_restart([10.0] * 3, [90.0] * 3)) == [[0] * 3, [10] * 3, [1] * 3]
    with pytest.raises(lv.InputError, match="sheared"):
        open_restart([10.0, 10, 0], [0.0, 0, 120])


def test_gsd_omitted_arrays_agree_with_gsd_hoomd(tmp_path):
    stored_arrays = [
        {"position": POINTS[:4], "mass": [2, 3, 4, 5]},
        {"position": POINTS[:4], "orientation": np.ones((4, 4))},
        {"position": POINTS, "body": np.arange(7)},
    ]
    with gsd.hoomd.open(tmp_path / "run.gsd", "w") as file:
        for arrays in stored_arrays:
            frame = gsd.hoomd.Frame()
            frame.configuration.box = [20, 20, 20, 0, 0, 0]
            vars(frame.particles).update(arrays, N=len(arrays["position"]))
            file.append(frame)
    with gsd.hoomd.open(tmp_path / "run.gsd") as file:
        for step, frame in zip(lv.open_particle_series(tmp_path / "run.gsd"), file, strict=True):
            for name in ("mass", "orientation", "body"):
                np.testing.assert_array_equal(
                    step[name], getattr(frame.particles, name), strict=True
                )


def test_particle_count_splits_rows_into_steps(tmp_path):
    xr.Dataset(
        {
            "particle_count": ("time", [1, 0, 2]),
            "X": ("particle_instance", [0.0, 1, 2, np.nan]),
            "Y": ("particle_instance", [0.0, 1, 2, np.nan]),
            "pid": ("particle_instance", [0, 0, 1, -1]),
            "release_time": ("particle", [0.0, 2], TIME_UNITS),
        },
        {"time": ("time", [0, 1, 2], TIME_UNITS)},
    ).to_netcdf(tmp_path / "larvae.nc")
    series = lv.open_particle_series(tmp_path / "larvae.nc")
    assert get_ids(series) == [[0], [0, 1]]
    assert series[1]["time"] == np.datetime64("2021-03-01T02")


@pytest.mark.parametrize("layout", ["contiguous", "indexed", "incomplete"])
def test_trajectories_with_unwritten_rows_and_any_names(tmp_path, layout):
    ids = [2**60 + 1, 2**60 + 2]
    with netCDF4.Dataset(tmp_path / "floats.nc", "w") as file:
        file.featureType = "trajectory"
        file.createDimension("float", 3)
        file.createDimension("fix", 3 if layout == "incomplete" else 5)

        def write_variable(name, dtype, dims, values, attrs):
            variable = file.createVariable(name, dtype, dims, fill_value=-9)
            variable.setncatts(attrs)
            variable[tuple(map(slice, np.shape(values)))] = values

        write_variable("wmo", "i8", ("float",), ids, {"cf_role": "trajectory_id"})
        write_variable("launch", "f8", ("float",), [0, 1], TIME_UNITS)
        dims, shape = (("float", "fix"), (2, 2)) if layout == "incomplete" else (("fix",), (4,))
        write_variable("juld", "f8", dims, np.reshape([0, 1, 1, 2], shape), TIME_UNITS)
        write_variable("lon", "f8", dims, np.reshape([0, 1, 2, 3], shape), EAST)
        write_variable("lat", "f8", dims, np.zeros(shape), NORTH)
        if layout == "contiguous":
            write_variable("size", "i4", ("float",), [2, 2], {"sample_dimension": "fix"})
        elif layout == "indexed":
            write_variable("owner", "i4", dims, [0, 0, 1, 1], {"instance_dimension": "float"})
    series = lv.open_particle_series(tmp_path / "floats.nc")
    assert get_ids(series) == [ids[:1], ids, ids[1:]]
    assert series[2]["time"] == np.datetime64("2021-03-01T02")


@pytest.mark.parametrize("format_name", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_invalid_and_unwritten_netcdf_values_are_missing(tmp_path, format_name):
    with netCDF4.Dataset(tmp_path / "snap.nc", "w", format=format_name) as file:
        file.createDimension("particle", 3)
        for name in ("x", "y", "heat"):
            file.createVariable(name, "f4", ("particle",))[:] = [1, 2, -999]
            file[name].valid_range = np.float32([0, 10])
        file.createVariable("salt", "i2", ("particle",))[:2] = [10, 20]
        file["salt"].scale_factor = 0.5
    from_xarray = lv.as_particles(xr.load_dataset(tmp_path / "snap.nc"))
    for particles in (lv.open_particles(tmp_path / "snap.nc"), from_xarray):
        np.testing.assert_array_equal(particles["heat"], [1, 2, np.nan])
        np.testing.assert_array_equal(particles["salt"], [5, 10, np.nan])
        assert get_box(particles)[:2] == [[1, 1], [2, 2]]


def test_invalid_hdf5_values_are_missing_and_ids_exact(tmp_path):
    with h5py.File(tmp_path / "snap.h5", "w") as file:
        file.update({"pos": POINTS[:2], "heat": [1.0, -999], "host_id": [2**60 + 1, -1]})
        file["heat"].attrs["valid_min"] = 0.0
        file["host_id"].attrs["_FillValue"] = -1
    particles = lv.open_particles(tmp_path / "snap.h5")
    np.testing.assert_array_equal(particles["heat"], [1, np.nan])
    assert particles["host_id"].values.tolist() == [2**60 + 1, -1]
