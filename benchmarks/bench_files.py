"""Loading each format, compared with its own library, and the memory use of streaming."""

import contextlib
import gzip
import os
import tempfile
from pathlib import Path

import dask
import h5py
import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.parquet
import xarray as xr

import lvdask as lv
from benchmarks.harness import (
    compute_median_timings,
    measure_peak_memory,
    measure_timing,
    report_result,
    time_call,
)
from lvdask.io import blocks

MAX_TIME_RATIO = 1.2


@contextlib.contextmanager
def create_temporary_directory():
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


def compare_loading(name, path, open_file, read_with_library, library, repeats=3):
    """Compare reading `path` into whole arrays, and delete it.

    ``persist()`` does not concatenate the chunks, which is less work, so it has no ratio.
    """
    functions = (
        lambda: open_file(path).persist(),
        lambda: open_file(path).compute(),
        lambda: read_with_library(path),
    )

    def time_uncached(function):
        os.utime(path)  # invalidates lvdask's block cache
        return measure_timing(function)

    rounds = [[time_uncached(function) for function in functions] for _ in range(repeats + 1)]
    persisted, computed, peer = compute_median_timings(rounds[1:])
    ratio = computed.elapsed / peer.elapsed
    cells = {
        "persist": f"{persisted.elapsed:.3g} s",
        "compute": f"{computed.elapsed:.3g} s",
        "Library": library,
        "Library's time": f"{peer.elapsed:.3g} s",
        "Time ratio": f"{ratio:.2f}",
        "Cores used: lvdask, library": ", ".join(
            f"{timing.cpu / timing.elapsed:.1f}" for timing in (computed, peer)
        ),
    }
    report_result(
        f"{name}, {path.stat().st_size / 1e6:.0f} MB", cells, ratio, at_most=MAX_TIME_RATIO
    )
    path.unlink()


def create_volume(side):
    return np.random.default_rng(0).integers(0, 256, (side,) * 3, np.uint8).astype(np.float32)


def create_positions_and_velocities(row_count):
    rng = np.random.default_rng(0)
    return rng.random((row_count, 3), np.float32), rng.random((row_count, 3), np.float32)


def create_table(row_count):
    return pd.DataFrame(
        np.hstack(create_positions_and_velocities(row_count)),
        columns=["x", "y", "z", "vx", "vy", "vz"],
    )


def write_rows(file, rows, delimiter):
    options = pyarrow.csv.WriteOptions(
        include_header=False, delimiter=delimiter, quoting_style="none"
    )
    pyarrow.csv.write_csv(pyarrow.table(rows), file, options)


def read_hdf5(path):
    with h5py.File(path) as file:
        return [array[:] for array in file.get("PartType1", file).values()]


def bench_uncompressed_volumes():
    import mrcfile
    import nibabel
    import nrrd
    import tifffile

    values = create_volume(512)
    with create_temporary_directory() as directory:
        np.save(path := directory / "a.npy", values)
        compare_loading("npy", path, lv.open_volume, np.load, "NumPy")
        values.tofile(path := directory / "a_512x512x512_float32.raw")
        compare_loading("raw", path, lv.open_volume, lambda p: np.fromfile(p, "f4"), "NumPy")
        mrcfile.write(path := directory / "a.mrc", values)
        compare_loading("MRC", path, lv.open_volume, mrcfile.read, "mrcfile")
        nibabel.Nifti1Image(values.T, np.eye(4)).to_filename(path := directory / "a.nii")
        compare_loading("NIfTI", path, lv.open_volume, read_nifti, "nibabel")
        nrrd.write(str(path := directory / "a.nrrd"), values, {"encoding": "raw"}, index_order="C")
        compare_loading("NRRD", path, lv.open_volume, lambda p: nrrd.read(str(p)), "pynrrd")
        tifffile.imwrite(path := directory / "a.tif", values)
        compare_loading("TIFF", path, lv.open_volume, tifffile.imread, "tifffile")
        with h5py.File(path := directory / "a.h5", "w") as file:
            file["values"] = values
        compare_loading("HDF5", path, lv.open_volume, read_hdf5, "h5py")
        xr.DataArray(values, dims=list("zyx"), name="v").to_netcdf(path := directory / "a.nc")
        compare_loading("netCDF", path, lv.open_volume, xr.load_dataset, "xarray", 9)


def read_nifti(path):
    import nibabel

    return np.asarray(nibabel.load(path, mmap=False).dataobj)


def bench_compressed_volumes():
    import nibabel
    import pyvista
    import tifffile

    values = create_volume(320)
    image = pyvista.ImageData(dimensions=values.shape)
    image["values"] = values.ravel()
    with create_temporary_directory() as directory:
        nibabel.Nifti1Image(values.T, np.eye(4)).to_filename(path := directory / "a.nii.gz")
        compare_loading("NIfTI, gzip", path, lv.open_volume, read_nifti, "nibabel")
        tifffile.imwrite(
            path := directory / "a.tif", values, compression="zlib", compressionargs={"level": 1}
        )
        compare_loading("TIFF, zlib", path, lv.open_volume, tifffile.imread, "tifffile")
        image.save(path := directory / "a.vti", compression="lz4")
        compare_loading("VTI, LZ4", path, lv.open_volume, pyvista.read, "VTK")
        image.save(path := directory / "a.vtk")
        compare_loading("legacy VTK image", path, lv.open_volume, pyvista.read, "VTK")


def bench_binary_particles():
    import gsd.hoomd
    import pyvista

    def open_with_box(path):
        return lv.open_particles(path, box=(0, 1))

    def read_gsd(path):
        with gsd.hoomd.open(path) as file:
            return file[0]

    position, velocity = create_positions_and_velocities(row_count := 8_000_000)
    with create_temporary_directory() as directory:
        with h5py.File(path := directory / "a.hdf5", "w") as file:
            file.create_group("Header").attrs.update(BoxSize=1.0, NumPart_ThisFile=[0, row_count])
            file.update({"PartType1/Coordinates": position, "PartType1/Velocities": velocity})
        compare_loading("Gadget", path, lv.open_particles, read_hdf5, "h5py", 9)
        for name, opener in (
            ("npz, box given", open_with_box),
            ("npz, box inferred", lv.open_particles),
        ):
            np.savez(path := directory / "a.npz", position=position, velocity=velocity)
            compare_loading(name, path, opener, lambda p: dict(np.load(p)), "NumPy", 9)
        create_table(row_count).to_parquet(path := directory / "a.parquet")
        compare_loading("Parquet, box given", path, open_with_box, pd.read_parquet, "pandas")
        create_table(row_count).to_xarray().drop_vars("index").to_netcdf(path := directory / "a.nc")
        compare_loading("netCDF, box given", path, open_with_box, xr.load_dataset, "xarray", 9)
        with gsd.hoomd.open(path := directory / "a.gsd", "w") as file:
            frame = gsd.hoomd.Frame()
            frame.particles.N, frame.particles.position, frame.particles.velocity = (
                row_count,
                position - 0.5,
                velocity,
            )
            file.append(frame)
        compare_loading("GSD", path, lv.open_particles, read_gsd, "gsd")
        points = pyvista.PolyData(position)
        points["velocity"] = velocity
        points.save(path := directory / "a.vtp", compression=None)
        compare_loading("VTP", path, lv.open_particles, pyvista.read, "VTK")


def write_dump(file, rows, frame_count=1):
    header = f"ITEM: NUMBER OF ATOMS\n{len(rows)}\nITEM: BOX BOUNDS pp pp pp\n0 1\n0 1\n0 1\n"
    for step in range(frame_count):
        file.write(f"ITEM: TIMESTEP\n{step}\n{header}ITEM: ATOMS {' '.join(rows)}\n".encode())
        write_rows(file, rows, " ")


def bench_text():
    import ase.io

    with create_temporary_directory() as directory:
        for row_count, library, read in (
            (1_000_000, "pandas", pd.read_csv),
            (1_000_000, "Arrow", pyarrow.csv.read_csv),
            (6_000_000, "pandas", pd.read_csv),
        ):
            pyarrow.csv.write_csv(
                pyarrow.table(create_table(row_count)), path := directory / "a.csv"
            )
            compare_loading(
                "CSV", path, lv.open_particles, read, library, 9 if row_count < 2e6 else 1
            )
        rows = create_table(row_count := 200_000)
        with (path := directory / "a.dump").open("wb") as file:
            write_dump(file, rows.assign(id=range(row_count), type=1))
        compare_loading(
            "LAMMPS",
            path,
            lv.open_particles,
            lambda p: ase.io.read(p, format="lammps-dump-text"),
            "ASE",
        )
        with (path := directory / "a.xyz").open("wb") as file:
            file.write(f"{row_count}\nProperties=pos:R:3:velocity:R:3:species:S:1\n".encode())
            write_rows(file, rows.assign(species="C"), " ")
        compare_loading("extended XYZ", path, lv.open_particles, ase.io.read, "ASE")


def bench_frames():
    with create_temporary_directory() as directory:
        for frame_count in (50, 200):
            with gzip.open(path := directory / f"{frame_count}.dump.gz", "wb", 1) as file:
                write_dump(file, create_table(5000), frame_count)
            elapsed = time_call(
                lambda path=path: [ds.compute() for ds in lv.open_particle_series(path)[::-1]]
            )
            report_result(
                f"{frame_count} gzip frames, last to first",
                f"{1e3 * elapsed / frame_count:.1f} ms per frame",
            )


def bench_memory():
    def report_memory(name, path, open_file):
        # Memory that is still held for an earlier file would hide the increase.
        blocks._block_cache.clear()
        pyarrow.default_memory_pool().release_unused()
        size = measure_peak_memory(lambda: dask.compute(open_file(path).max()))
        report_result(
            f"{name}, {path.stat().st_size / 1e6:.0f} MB",
            f"memory increases by {size / 1e6:.0f} MB",
        )

    with create_temporary_directory() as directory:
        block = create_volume(256)
        for count in (8, 32):
            with (path := directory / f"a_256x256x{256 * count}_float32.raw").open("wb") as file:
                for _ in range(count):
                    block.tofile(file)
            report_memory("maximum of raw values", path, lv.open_volume)
            path.unlink()
        rows = pyarrow.BufferOutputStream()
        write_rows(rows, create_table(1_000_000), ",")
        text = rows.getvalue().to_pybytes()
        for count in (8, 24):
            with (path := directory / "a.csv").open("wb") as file:
                file.writelines([b"x,y,z,vx,vy,vz\n", *[text] * count])
            report_memory("maximum of a CSV", path, lv.open_particles)
