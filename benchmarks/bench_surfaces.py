"""Isosurfaces and shapes compared with VTK, whose STDThread back end uses every core."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import xarray as xr
from scipy import ndimage

import lvdask as lv
from benchmarks.harness import (
    Peer,
    SkipBenchmark,
    compare_with_peer,
    get_data_path,
    measure_median_time,
    measure_peak_memory,
    report_result,
    start_two_workers,
    time_call,
)


def to_data_array(values):
    return xr.DataArray(values, dims=("z", "y", "x"), name="v")


def create_axes(side, low, high):
    line = np.linspace(low, high, side, dtype=np.float32)
    return line[:, None, None], line[:, None], line


def create_gyroid(side, periods=3.8):
    z, y, x = create_axes(side, 0, 2 * np.pi * periods)
    return np.sin(x) * np.cos(y) + np.sin(y) * np.cos(z) + np.sin(z) * np.cos(x)


def create_sphere(side):
    z, y, x = create_axes(side, -1, 1)
    return 0.8 - np.sqrt(x * x + y * y + z * z)


def load_head(side=None):
    (volume,) = lv.open_volume(get_data_path("volumes/headsq/quarter.nhdr")).data_vars.values()
    values = volume.to_numpy()
    return values if side is None else ndimage.zoom(values, side / np.array(values.shape), order=1)


def create_vtk_contour(values, normals=True):
    """Return a function that contours `values` with VTK; the image is built beforehand."""
    try:
        from vtkmodules.util.numpy_support import numpy_to_vtk
        from vtkmodules.vtkCommonCore import vtkSMPTools
        from vtkmodules.vtkCommonDataModel import vtkImageData
        from vtkmodules.vtkFiltersCore import vtkFlyingEdges3D
    except ImportError as error:
        raise SkipBenchmark("VTK is not installed") from error
    vtkSMPTools.SetBackend("STDThread")
    image = vtkImageData()
    image.SetDimensions(values.shape[::-1])
    image.GetPointData().SetScalars(numpy_to_vtk(values.ravel()))

    def contour(level):
        algorithm = vtkFlyingEdges3D()
        algorithm.SetInputData(image)
        algorithm.SetValue(0, level)
        algorithm.SetComputeNormals(normals)
        algorithm.ComputeScalarsOff()
        algorithm.Update()
        return algorithm.GetOutput()

    return contour


def compare_one_level(name, values, level, chunks=None, target=2, repeats=5):
    volume, contour = to_data_array(values), create_vtk_contour(values)
    volume = volume if chunks is None else volume.chunk(chunks).persist()
    triangle_count = lv.isosurface(volume, level).compute().sizes["face"]
    difference = "float32 vertices" + ("" if chunks is None else ", unchunked input")
    compare_with_peer(
        f"{name}, {triangle_count / 1e6:.2g}M triangles",
        lambda: lv.isosurface(volume, level).compute(),
        Peer("vtkFlyingEdges3D", lambda: contour(level), difference, is_serial=False),
        target,
        repeats,
    )


def bench_one_level():
    values = create_gyroid(512)
    compare_one_level("512^3 gyroid", values, 0.0)
    compare_one_level("512^3 gyroid, uint8", (values * 80 + 128).astype(np.uint8), 127.5)
    compare_one_level("512^3 sphere", create_sphere(512), 0.0)
    compare_one_level("256^3 noise", np.random.default_rng(0).random((256,) * 3, np.float32), 0.5)
    compare_one_level("64^3 gyroid", create_gyroid(64, 2), 0.0, repeats=31)


def bench_chunked():
    values = create_gyroid(512)
    compare_one_level("512^3 gyroid, 8 slabs", values, 0.0, {"z": 64})
    compare_one_level("512^3 gyroid, 8 cubes", values, 0.0, 256)
    compare_one_level("512^3 gyroid, 64 cubes", values, 0.0, 128)
    compare_one_level("512^3 gyroid, 512 planes", values, 0.0, {"z": 1}, repeats=3)


def create_vtk_sweep(values, level_count, normals):
    """Return a function that contours and labels lvdask's `level_count` default levels."""
    contour = create_vtk_contour(values, normals)  # skips the benchmark if VTK is not installed
    from vtkmodules.vtkFiltersCore import vtkPolyDataConnectivityFilter

    low, high = float(values.min()), float(values.max())
    levels = low + (high - low) / level_count * (np.arange(level_count) + 0.5)

    def run_sweep():
        for level in levels:
            algorithm = vtkPolyDataConnectivityFilter()
            algorithm.SetInputData(contour(level))
            algorithm.SetExtractionModeToAllRegions()
            algorithm.ColorRegionsOn()
            algorithm.Update()

    return run_sweep


def report_sweep(name, values, level_count, chunks=None, repeats=1):
    """Report both times without a ratio: lvdask builds only a table, and VTK builds meshes."""
    run_vtk_sweep = create_vtk_sweep(values, level_count, normals=False)
    volume = (
        to_data_array(values) if chunks is None else to_data_array(values).chunk(chunks).persist()
    )
    elapsed = measure_median_time(lambda: lv.extract_shapes(volume, level_count).table, repeats)
    cells = {
        "lvdask: table of components": f"{elapsed:.3g} s",
        "VTK: labelled meshes": f"{measure_median_time(run_vtk_sweep, repeats):.3g} s",
    }
    report_result(name, cells)


def bench_sweep_meshes():
    values = load_head(256)
    volume = to_data_array(values)

    def extract_all_meshes():
        return [mesh.sizes["face"] for mesh in lv.extract_shapes(volume, 32, min_points=1)]

    peer = Peer(
        "vtkFlyingEdges3D, all cores, then vtkPolyDataConnectivityFilter",
        create_vtk_sweep(values, 32, normals=True),
        "one mesh per level, and no measurements",
        is_serial=True,
    )
    compare_with_peer("head 256^3, 32 levels, every component's mesh", extract_all_meshes, peer, 4)


def bench_sweep_tables():
    report_sweep("head 256^3, 32 levels", load_head(256), 32, repeats=3)
    report_sweep("head 256^3, 32 levels, 64 chunks", load_head(256), 32, chunks=64)
    report_sweep("head 93 x 64 x 64, 255 levels", load_head(), 255)
    rng = np.random.default_rng(0)
    report_sweep("128^3 noise, 4 levels", rng.random((128,) * 3, np.float32), 4)
    blobs = np.zeros((384,) * 3, np.float32)
    for corner in rng.integers(0, 384 - 32, (12, 3)):
        blobs[tuple(slice(k, k + 32) for k in corner)] += np.maximum(create_sphere(32), 0)
    report_sweep("384^3 with 12 small blobs, 64 levels", blobs, 64)


def bench_area():
    try:
        import pyvista
    except ImportError as error:
        raise SkipBenchmark("PyVista is not installed") from error
    iron = pyvista.read(get_data_path("volumes/ironProt.vtk"))
    salt = max(lv.open_volume(get_data_path("volumes/salt_step025.vti")).values(), key=np.size)
    wind = max(lv.open_volume(get_data_path("volumes/isabel_speed.nc")).values(), key=np.size)
    for name, values in {
        "head": load_head(),
        "iron protein": np.asarray(iron.active_scalars).reshape(iron.dimensions[::-1]),
        "salt": salt.to_numpy(),
        "hurricane": wind[0].to_numpy(),
    }.items():
        contour, errors = create_vtk_contour(values), []
        for level in np.linspace(float(values.min()), float(values.max()), 12)[1:-1]:
            area = lv.to_pyvista(lv.isosurface(to_data_array(values), level)).area
            errors.append(100 * abs(area / pyvista.wrap(contour(level)).area - 1))
        cells = {"Median": f"{np.median(errors):.2f}%", "Maximum": f"{max(errors):.2f}%"}
        report_result(name, cells, max(errors), at_most=0.5)


def bench_interfaces():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        to_data_array(create_gyroid(512)).chunk(256).to_zarr(
            directory / "gyroid.zarr", zarr_format=2
        )
        to_data_array(load_head(256)).chunk(128).to_zarr(directory / "head.zarr", zarr_format=2)
        volume, head = (
            lv.open_volume(directory / f"{stem}.zarr")["v"] for stem in ("gyroid", "head")
        )
        surface = lv.isosurface(volume, 0)
        runs = {
            "reading the 512^3 gyroid from Zarr": lambda: volume.max().compute(),
            "compute": surface.compute,
            "to_zarr": lambda: surface.to_zarr(directory / "mesh.zarr"),
            "head 256^3 from Zarr, 32 levels": lambda: lv.extract_shapes(head, 32),
            "the same, saved": lambda: lv.extract_shapes(head, 32).save(directory / "shapes.zarr"),
        }
        for title, run in runs.items():
            report_result(f"{title}, threads", f"{measure_median_time(run, 1):.3g} s")
        with start_two_workers():
            for title, run in runs.items():
                report_result(f"{title}, 2 workers", f"{measure_median_time(run, 1):.3g} s")
        saved = lv.load(directory / "shapes.zarr")
        report_result("one saved shape", f"{measure_median_time(lambda: saved[-1]) * 1e3:.3g} ms")
        command = [
            Path(sys.executable).with_name("lvdask"),
            "isosurface",
            directory / "gyroid.zarr",
        ]
        for output in ("cli.zarr", "cli.ply", "cli.vtp"):
            arguments = [*command, "--level", "0", "-o", directory / output]
            elapsed = time_call(
                lambda a=arguments: subprocess.run(a, check=True, capture_output=True)
            )
            report_result(f"lvdask isosurface -o {output}, with its figure", f"{elapsed:.3g} s")


def _create_gyroid_block(block_info):
    z, y, x = (
        np.arange(a, b, dtype=np.float32).reshape(-1, *[1] * (2 - axis)) / np.float32(10)
        for axis, (a, b) in enumerate(block_info[None]["array-location"])
    )
    return np.sin(x) * np.cos(y) + np.sin(y) * np.cos(z) + np.sin(z) * np.cos(x)


def bench_memory():
    values = da.map_blocks(
        _create_gyroid_block, chunks=((128,) * 6,) * 3, meta=np.empty((0,) * 3, "f4")
    )
    with tempfile.TemporaryDirectory() as name:
        path = Path(name) / "result.zarr"
        lv.isosurface(to_data_array(values[:9, :9, :200]), 0).to_zarr(path)
        peak = measure_peak_memory(lambda: lv.isosurface(to_data_array(values), 0).to_zarr(path))
        sizes = f"volume {values.nbytes / 1e9:.1f} GB, mesh {lv.load(path).nbytes / 1e9:.1f} GB"
        report_result("to_zarr of a 768^3 gyroid", f"{sizes}, peak {peak / 1e9:.2f} GB")
        volume = to_data_array(load_head(256))
        peak = measure_peak_memory(lambda: lv.extract_shapes(volume, 128).save(path))
        table = lv.load(path).table
        size = (36 * table["points"].sum() + 12 * table["triangles"].sum()) / 1e9
        report_result(
            "head 256^3, 128 levels, saved", f"meshes {size:.1f} GB, peak {peak / 1e9:.2f} GB"
        )


def measure_graph_overhead(run):
    """Return the seconds that `run` spends outside the scheduler, and its number of tasks."""
    scheduler_times, task_counts = [], []

    def run_graph(expression, keys, **options):
        graph = expression.__dask_graph__()
        start = time.perf_counter()
        results = dask.threaded.get(graph, keys, **options)
        scheduler_times.append(time.perf_counter() - start)
        task_counts.append(len(graph))
        return results

    with dask.config.set(scheduler=run_graph):
        return time_call(run) - sum(scheduler_times), sum(task_counts)


def bench_graphs():
    values = da.map_blocks(
        _create_gyroid_block, chunks=((64,) * 10,) * 3, meta=np.empty((0,) * 3, "f4")
    )
    volume = to_data_array(values)
    with tempfile.TemporaryDirectory() as name:
        path = Path(name) / "result.zarr"
        lv.isosurface(volume[:9, :9, :200], 0).to_zarr(path)
        for title, run in {
            "to_zarr": lambda: lv.isosurface(volume, 0).to_zarr(path),
            "extract_shapes": lambda: lv.extract_shapes(volume, 2),
            "the same, periodic, smoothed, saved": lambda: lv.extract_shapes(
                volume, 1, smooth=0.5, periodic=True
            ).save(path),
        }.items():
            elapsed, task_count = measure_graph_overhead(run)
            report_result(
                f"{title}, 1,000 chunks",
                f"{elapsed:.2g} s, {task_count:,} tasks",
                elapsed,
                at_most=3,
            )
