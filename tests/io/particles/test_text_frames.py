"""LAMMPS dumps, XYZ and GSD."""

import bz2
import gzip
import lzma

import ase
import ase.io
import gsd.hoomd
import numpy as np
import pyarrow as pa
import pytest

import lvdask as lv
from lvdask.io import sources
from lvdask.io.particles import text_frames

LOW, SIDE = np.array([-1.0, 2, 0]), np.array([4.0, 5, 8])
SCALED = np.random.default_rng(0).random((7, 3))
POINTS = LOW + SIDE * SCALED


def get_positions(ds):
    return np.column_stack([ds[axis] for axis in "xyz" if axis in ds.coords])


def format_frame(values=POINTS, names="x y z", step=0, bounds="pp pp ff", tilt=("", "", "")):
    box = [f"{a} {a + b} {t}" for a, b, t in zip(LOW, SIDE, tilt, strict=True)]
    rows = [f"{k + 1} Cu {' '.join(map(str, row))} 0 " for k, row in enumerate(values)]
    head = [
        "ITEM: TIMESTEP",
        step,
        "ITEM: NUMBER OF ATOMS",
        len(rows),
        f"ITEM: BOX BOUNDS {bounds}",
    ]
    lines = [*head, *box, f"ITEM: ATOMS id element {names} c_pe[1]", *rows, ""]
    return "\n".join(map(str, lines))


def open_dump(directory, text, **options):
    (directory / "a.dump").write_text(text)
    return lv.open_particles(directory / "a.dump", **options)


@pytest.mark.parametrize(
    ("names", "values"),
    [
        ("x y z", POINTS),
        ("xs ys zs", SCALED),
        ("xu yu zu", POINTS + SIDE * [3, -2, 0]),
        ("xsu ysu zsu", SCALED + np.array([3, -2, 0])),
    ],
)
def test_each_coordinate_style_maps_into_box(tmp_path, names, values):
    ds = open_dump(tmp_path, "ITEM: UNITS\nmetal\nITEM: TIME\n0.5\n" + format_frame(values, names))
    np.testing.assert_allclose(get_positions(ds), POINTS, atol=1e-12)
    assert ds.attrs["box_max"].tolist() == [3, 7, 8]
    assert ds.attrs["periodic"].tolist() == [1, 1, 0]
    assert (ds.attrs["time"], ds["x"].attrs["units"]) == (0.5, "angstrom")
    assert {name: array.dtype for name, array in ds.items()} == {"element": "U2", "c_pe[1]": "f8"}
    if "u" in names:
        np.testing.assert_allclose(ds["x_unwrapped"], POINTS[:, 0] + 12)


def test_two_dimensional_run_has_two_axes(tmp_path):
    text = format_frame(POINTS * [1, 1, 0], bounds="pp pp pp").replace("0.0 8.0", "-0.5 0.5")
    assert open_dump(tmp_path, text).attrs["periodic"].tolist() == [1, 1]


def test_sheared_box_is_rejected_unless_non_periodic(tmp_path):
    bounds = "xy xz yz pp pp pp"
    axis_aligned = open_dump(tmp_path, format_frame(bounds=bounds, tilt=(0, 0, 0)))
    assert axis_aligned.attrs["periodic"].tolist() == [1, 1, 1]
    text = format_frame(SCALED, "xs ys zs", bounds=bounds, tilt=(1, -0.5, 0.25))
    with pytest.raises(lv.InputError, match=r"a\.dump: .*sheared"):
        open_dump(tmp_path, text)
    expected = ase.io.read(tmp_path / "a.dump", format="lammps-dump-text")
    np.testing.assert_allclose(
        get_positions(open_dump(tmp_path, text, periodic=False)),
        SCALED @ expected.cell + expected.get_celldisp().ravel(),
    )


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        (".gz", gzip.compress),
        (".bz2", bz2.compress),
        (".xz", lzma.compress),
        (".zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
    ],
)
def test_compressed_frames_are_decompressed_once_in_any_order(
    tmp_path, monkeypatch, suffix, compress
):
    monkeypatch.setattr(text_frames, "_BLOCK_ROWS", 3)
    text = "".join(format_frame(POINTS[: k + 1], step=10 * k) for k in range(7))
    (tmp_path / f"a{suffix}").write_bytes(compress(text.replace("\n", "\r\n").encode()))
    series = lv.open_particle_series(tmp_path / f"a{suffix}")
    monkeypatch.setattr(sources.Source, "open_stream", lambda _: pytest.fail("read from the start"))
    for k in reversed(range(7)):
        np.testing.assert_array_equal(get_positions(series[k]), POINTS[: k + 1])
        assert series[k].attrs["timestep"] == 10 * k


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda text: text[:-30],
        lambda text: text[: text.rindex("\n", 0, -1) + 1],
        lambda text: text + "ITEM: TIMESTEP\n5\n",
        lambda text: text.replace("ATOMS\n7", "ATOMS\n9999999999999"),
        lambda text: text.replace("ATOMS\n7", "ATOMS\n5"),
    ],
)
def test_error_names_corrupt_dump_and_frame(tmp_path, corrupt):
    with pytest.raises(lv.InputError, match=r"a\.dump: frame"):
        open_dump(tmp_path, corrupt(format_frame()))


@pytest.mark.parametrize("name", ["cluster.dump", "traj.light"])
def test_real_dumps_agree_with_ase(data, name):
    path = data / "particles" / name
    expected = ase.io.read(path, ":", format="lammps-dump-text")
    for ds, atoms in zip(lv.open_particle_series(path), expected, strict=True):
        np.testing.assert_array_equal(get_positions(ds.sortby("id")), atoms.positions)
        np.testing.assert_allclose(ds.attrs["box_max"] - ds.attrs["box_min"], atoms.cell.lengths())
        assert ds.attrs["periodic"].tolist() == atoms.pbc.tolist()


def test_ase_extended_xyz_round_trips(tmp_path, client):
    atoms = ase.Atoms("C3H4", SCALED * SIDE, cell=SIDE, pbc=[1, 0, 1], info={"energy": -1.5})
    atoms.new_array("spin", SCALED)
    atoms.new_array("fixed", SCALED[:, 0] > 0.5)
    ase.io.write(tmp_path / "a.xyz", [atoms[:2], atoms])
    ds = lv.open_particles(tmp_path / "a.xyz", step=1)
    np.testing.assert_allclose(get_positions(ds), atoms.positions, atol=1e-8)
    np.testing.assert_allclose(ds["spin"], SCALED, atol=1e-8)
    assert ds["fixed"].values.tolist() == atoms.arrays["fixed"].tolist()
    assert ds["species"].values.tolist() == atoms.get_chemical_symbols()
    assert (ds.attrs["periodic"].tolist(), ds.attrs["energy"]) == ([1, 0, 1], -1.5)


def test_xyz_that_is_plain_sheared_or_outside_its_cell(tmp_path):
    path = tmp_path / "a.xyz"
    path.write_text("2\nit's = water\nO 0 0 1.5\nH\t1 2 3\n\n")
    assert get_positions(lv.open_particles(path)).tolist() == [[0, 0, 1.5], [1, 2, 3]]
    path.write_text('2\nLattice="4 0 0 0 4 0 1 0 4" pbc="T T F"\n1 -3 1 -9\n2 1 9 3')
    ds = lv.open_particles(path)
    assert get_positions(ds).tolist() == [[1, 1, -9], [1, 1, 3]]
    assert ds.attrs["box_min"].tolist() == [0, 0, -9]
    path.write_text(path.read_text().replace("T T F", "T T T"))
    with pytest.raises(lv.InputError, match="sheared"):
        lv.open_particles(path)


def test_real_xyz_file_matches_ase(data):
    ds, atoms = (read(data / "particles/aC_H2O.xyz") for read in (lv.open_particles, ase.io.read))
    np.testing.assert_array_equal(get_positions(ds), atoms.positions)
    np.testing.assert_array_equal(ds["masses"], atoms.get_masses())
    np.testing.assert_array_equal(ds.attrs["box_max"], atoms.cell.lengths())
    assert ds.attrs["periodic"].tolist() == [1, 1, 0]


def write_gsd(path, box):
    with gsd.hoomd.open(path, "w") as file:
        for step in range(2):
            snapshot = gsd.hoomd.Frame()
            snapshot.configuration.box, snapshot.configuration.step = box, step
            snapshot.particles.N, snapshot.particles.mass = 7, np.arange(7)
            snapshot.particles.position = SCALED - step
            snapshot.log["particles/energy"] = SCALED[:, 0]
            file.append(snapshot)


def test_gsd_frames_inherit_from_the_first(tmp_path):
    write_gsd(tmp_path / "a.gsd", [2, 4, 0, 0, 0, 0])
    ds = lv.open_particles(tmp_path / "a.gsd", step=1)
    np.testing.assert_allclose(get_positions(ds), SCALED[:, :2] - 1, atol=1e-7)
    assert ds["mass"].values.tolist() == list(range(7))
    np.testing.assert_array_equal(ds["energy"], SCALED[:, 0])
    assert ds.attrs["box_min"].tolist() == [-1, -2]
    write_gsd(tmp_path / "a.gsd", [2, 4, 3, 0.5, 0, 0])
    with pytest.raises(lv.InputError, match="sheared"):
        lv.open_particles(tmp_path / "a.gsd", step=1)


def test_real_gsd_file_matches_gsd_hoomd(data):
    with gsd.hoomd.open(path := data / "particles/example.gsd") as file:
        for ds, expected in zip(lv.open_particle_series(path), file, strict=True):
            np.testing.assert_array_equal(get_positions(ds), expected.particles.position)
            np.testing.assert_array_equal(ds["typeid"], expected.particles.typeid)
            np.testing.assert_array_equal(2 * ds.attrs["box_max"], expected.configuration.box[:3])
