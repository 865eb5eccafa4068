"""Corrupt and mislabelled files of every format, and file fingerprints."""

import gzip
import pickle
import struct
import subprocess
import sys

import h5py
import mrcfile
import nibabel
import numpy as np
import pytest
import pyvista as pv
import tifffile

import lvdask as lv
from lvdask.io import sources
from tests.io.particles import test_arrays
from tests.io.particles.test_text_frames import POINTS, format_frame, write_gsd
from tests.io.volumes import test_reader
from tests.io.volumes.test_images import STACK
from tests.io.volumes.test_reader import VALUES, create_volume


def write_legacy(path, **options):
    image = pv.ImageData(dimensions=(6, 5, 4))
    image["values"] = VALUES.ravel()
    image.save(path, **options)


VOLUME_WRITERS = {
    name: write
    for name, write in test_reader.WRITERS.items()
    if not name.endswith(("zarr", "nhdr"))
} | {
    "wide.nc": lambda path: create_volume().to_netcdf(
        path, format="NETCDF3_64BIT", unlimited_dims=["z"]
    ),
    "a.mrc": lambda path: mrcfile.write(path, VALUES),
    "a.nii": lambda path: nibabel.Nifti1Image(VALUES, np.eye(4)).to_filename(path),
    "a.nii.gz": lambda path: nibabel.Nifti1Image(VALUES, np.eye(4)).to_filename(path),
    "a.tif": lambda path: tifffile.imwrite(path, STACK, metadata=None),
    "packed.tif": lambda path: tifffile.imwrite(path, STACK, compression="zlib"),
    "image.vtk": write_legacy,
    "words.vtk": lambda path: write_legacy(path, binary=False),
    "a.npy": lambda path: np.save(path, VALUES),
    "a_6x5x4_float32.raw": VALUES.tofile,
}
PARTICLE_WRITERS = test_arrays.WRITERS | {
    "a.dump": lambda path: path.write_text(format_frame()),
    "a.dump.gz": lambda path: path.write_bytes(gzip.compress(format_frame().encode())),
    "a.xyz": lambda path: path.write_text(
        "7\n\n" + "".join(f"C {x} {y} {z}\n" for x, y, z in POINTS)
    ),
    "a.gsd": lambda path: write_gsd(path, [4, 4, 4, 0, 0, 0]),
    "a.parquet": lambda path: lv.export(lv.datasets.halos(50), path),
}


def open_file(path):
    if path.name in VOLUME_WRITERS:
        return lv.open_volume(path)
    return lv.open_particles(path, step=-1)


def write_file(directory, name):
    (VOLUME_WRITERS | PARTICLE_WRITERS)[name](directory / name)
    return directory / name


@pytest.mark.parametrize("name", [*VOLUME_WRITERS, *PARTICLE_WRITERS])
def test_truncated_file_raises_one_line_error_on_opening(tmp_path, name, capfd):
    content = write_file(tmp_path, name).read_bytes()
    for fraction in (0, 0.02, 0.3, 0.6, 0.9):
        (tmp_path / name).write_bytes(content[: int(fraction * len(content))])
        with pytest.raises(lv.InputError, match=name) as caught:
            open_file(tmp_path / name)
        assert "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("end", [b"ble", b"ble \nLOO", b"default\n0 1 2", b"default\n0 1 2 "])
def test_legacy_vtk_truncated_in_last_array_is_rejected(tmp_path, end):
    content = (path := write_file(tmp_path, "text.vtk")).read_bytes()
    path.write_bytes(content.rstrip())
    assert open_file(path)["mass"].values.tolist() == list(range(7))
    path.write_bytes(content[: content.rindex(end) + len(end)])
    with pytest.raises(lv.InputError, match="truncated"):
        open_file(path)


@pytest.mark.parametrize("padding", [0, 20_000])
def test_classic_netcdf_without_last_value_is_rejected(tmp_path, padding):
    field = lv.open_volume(create_volume()["values"].pad(x=(0, padding), z=(0, 8)))
    field.to_netcdf(tmp_path / "a.nc", format="NETCDF3_CLASSIC")
    assert lv.open_volume(tmp_path / "a.nc").equals(field)
    (tmp_path / "b.nc").write_bytes((tmp_path / "a.nc").read_bytes()[:-4])
    with pytest.raises(lv.InputError, match=r"b\.nc: the file is truncated"):
        lv.open_volume(tmp_path / "b.nc")


@pytest.mark.parametrize("name", ["a.mrc", "a.nii", "a.tif", "points.vti", "a.nc", "a.h5", "a.npy"])
def test_open_particles_rejects_volume_files(tmp_path, name):
    with pytest.raises(lv.InputError, match=name):
        lv.open_particles(write_file(tmp_path, name))


@pytest.mark.parametrize("name", ["a.dump", "a.xyz", "a.gsd", "a.vtp", "a.parquet", "records.npy"])
def test_open_volume_rejects_particle_files(tmp_path, name):
    with pytest.raises(lv.InputError, match=f"{name}.*lv.open_particles"):
        lv.open_volume(write_file(tmp_path, name))


MEMORY_LIMIT_SCRIPT = """
import resource, sys, psutil, lvdask as lv, lvdask.io.particles.reader, lvdask.io.volumes.reader
import nibabel, nrrd, tifffile, mrcfile, netCDF4, h5py, vtkmodules.vtkIOXML, vtkmodules.vtkIOLegacy
limit = psutil.Process().memory_info().vms + 2**29
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for name in sys.argv[1:]:
    try:
        (lv.open_particles if name.endswith(("a.vtk", "vtp")) else lv.open_volume)(name)
    except lv.InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_AS of Linux")
def test_oversized_headers_are_rejected_under_memory_limit(tmp_path):
    replacements = {
        "a.mrc": (struct.pack("<3i", 6, 5, 4), struct.pack("<3i", *[30_000] * 3)),
        "a.nii": (struct.pack("<3h", 4, 5, 6), struct.pack("<3h", *[30_000] * 3)),
        "a.npy": (b"(4, 5, 6), }" + b" " * 12, b"(30000, 30000, 30000), }"),
        "raw.nrrd": (b"6 5 4", b"30000 30000 30000"),
        "gzip.nrrd": (b"6 5 4", b"30000 30000 30000"),
        "image.vtk": (b"DIMENSIONS 6 5 4", b"DIMENSIONS 1200 1200 1200"),
        "words.vtk": (b"POINT_DATA 120", b"POINT_DATA 2000000000"),
        "points.vti": (b"0 5 0 4 0 3", b"0 30000 0 30000 0 30000"),
        "a.vtk": (b"POINTS 7", b"POINTS 2000000000"),
        "a.vtp": (b'NumberOfPoints="7"', b'NumberOfPoints="2000000000"'),
        "classic.nc": (b"z\0\0\0\0\0\0\4", b"z\0\0\0\0\x7f\0\0"),
        "a.tif": (struct.pack("<HHII", 256, 4, 1, 6), struct.pack("<HHII", 256, 4, 1, 2**30)),
    }
    for name, (original, oversized) in replacements.items():
        content = write_file(tmp_path, name).read_bytes()
        assert original in content
        (tmp_path / name).write_bytes(content.replace(original, oversized))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("values", (30_000,) * 3, "f4")
    paths = [str(tmp_path / name) for name in (*replacements, "a.h5")]
    process = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMIT_SCRIPT, *paths], capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")
    for path, line in zip(paths, process.stdout.splitlines(), strict=True):
        assert line.startswith(path)
        assert "alloc" not in line.lower()
        assert "MemoryError" not in line


@pytest.mark.parametrize("name", ["a.xyz", "a.gsd", "ids.vtp"])
def test_text_and_long_integers_can_be_saved(tmp_path, name):
    if name in PARTICLE_WRITERS:
        write_file(tmp_path, name)
    else:
        lv.export(lv.datasets.halos(20), tmp_path / name)
    lv.save(ds := open_file(tmp_path / name), tmp_path / "a.zarr")
    assert lv.load(tmp_path / "a.zarr").equals(ds)


class UnpickleProbe:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("opener", ["open_particles", "open_volume"])
def test_nothing_is_unpickled(tmp_path, opener):
    probe = np.array([[UnpickleProbe(tmp_path / "unpickled")] * 3] * 3)
    np.save(tmp_path / "a.npy", probe)
    np.savez(tmp_path / "a.npz", pos=probe)
    (tmp_path / "b.npy").write_bytes(pickle.dumps(probe))
    for name in ("a.npy", "a.npz", "b.npy"):
        with pytest.raises(lv.InputError, match=name):
            getattr(lv, opener)(tmp_path / name)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("a.mrc", "mrcfile.mrcinterpreter"),
        ("a.nii", "nibabel"),
        ("a.tif", "tifffile"),
        ("raw.nrrd", "nrrd"),
        ("a.gsd", "gsd.fl"),
        ("a.vtp", "vtkmodules.vtkIOXML"),
    ],
)
def test_missing_library_names_its_extra(tmp_path, monkeypatch, name, module):
    path = write_file(tmp_path, name)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"'formats' extra"):
        open_file(path)


@pytest.mark.parametrize("name", ["a.nc", "a.h5", "a.mrc", "image.vtk", "a.dump", "a.npz", "a.gsd"])
def test_task_keys_depend_on_file_fingerprint(tmp_path, name):
    def get_task_keys():
        return {key for array in open_file(tmp_path / name).values() for key in array.data.dask}

    write_file(tmp_path, name)
    before = get_task_keys()
    assert get_task_keys() == before
    (tmp_path / name).rename(tmp_path / "old")
    write_file(tmp_path, name)
    assert not get_task_keys() & before


def test_task_keys_depend_on_options_and_store_contents(tmp_path):
    path = write_file(tmp_path, "a_6x5x4_float32.raw")
    names = {lv.open_volume(path, dtype=t)["values"].data.name for t in ("<f4", ">f4", "<i4")}
    for shift in range(2):
        create_volume(shift).to_zarr(
            tmp_path / "a.zarr", zarr_format=2, mode="r+" if shift else "w"
        )
        names.add(lv.open_volume(tmp_path / "a.zarr")["values"].data.name)
    assert len(names) == 5


def test_decompressed_copies_are_private_and_bounded_in_number(tmp_path, monkeypatch):
    (temporary_directory := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary_directory))
    for k in range(20):
        (tmp_path / f"{k}.gz").write_bytes(gzip.compress(format_frame().encode()))
    assert len(lv.open_particle_series(tmp_path / "*.gz")) == 20
    assert [path.stat().st_mode & 0o077 for path in temporary_directory.iterdir()] == [0] * 16
    sources._copy_cache.cache_clear()
    assert not list(temporary_directory.iterdir())
