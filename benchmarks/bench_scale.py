"""Data larger than memory, on two worker processes of 2 GB; needs 25 GB of temporary disk."""

import contextlib
import os
import shutil
import tempfile
import time
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import xarray as xr
from distributed import Client

import lvdask as lv
from benchmarks.harness import measure_median_time, report_result, time_call
from benchmarks.scale_data import write_gyroid, write_particles
from lvdask.surfaces.mesh import concatenate_delayed, create_mesh_dataset

_SETTLE_SECONDS = 8  # lets a hypervisor reclaim freed pages, so that all runs start alike


@contextlib.contextmanager
def start_workers(count):
    """Start `count` workers of 2 GB, and raise if any of them is restarted."""
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "2GB"}
    with Client(n_workers=count, threads_per_worker=1, **options) as client:
        started = set(client.nthreads())
        yield
        if set(client.nthreads()) != started:
            raise RuntimeError("a worker was killed")


def report_scaling(unit, run_job, directory, sizes):
    """Time `run_job` on a large input and on a tenth of it, on threads and on 1 and 2 workers."""
    small, large = "small", "large"

    def time_cached():
        return measure_median_time(lambda: run_job(small))

    def time_uncached(name):
        # The large input does not fit in the page cache, so both inputs are evicted from it.
        os.sync()
        for path in (Path(directory) / name).rglob("*"):
            if path.is_file():
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        time.sleep(_SETTLE_SECONDS)
        return time_call(lambda: run_job(name))

    thread_time = time_cached()
    with start_workers(1):
        small_time_1, large_time_1 = time_cached(), time_uncached(large)
    with start_workers(2):
        small_time_2, uncached_small_time_2, large_time_2 = (
            time_cached(),
            time_uncached(small),
            time_uncached(large),
        )
    growth, cached_growth = (
        large_time_2 / sizes[1] / (elapsed / sizes[0])
        for elapsed in (uncached_small_time_2, small_time_2)
    )
    report_result(f"{sizes[1] / 1e6:,.0f}M {unit}", f"{large_time_2:.1f} s, no worker killed")
    report_result(
        "  time per element, over that at a tenth",
        f"{growth:.2f}x; {cached_growth:.2f}x if the tenth is cached",
        growth,
        at_most=1.3,
    )
    report_result(
        "  2 workers over 1",
        f"{large_time_1 / large_time_2:.2f}x; {small_time_1 / small_time_2:.2f}x at a tenth",
        large_time_1 / large_time_2,
        at_least=1.7,
    )
    report_result(
        "  cluster speed over threads, at a tenth",
        f"threads {thread_time:.2f} s; {thread_time / small_time_2:.0%}",
        thread_time / small_time_2,
        at_least=0.6,
    )


def bench_particles():
    with tempfile.TemporaryDirectory() as directory:
        for name, n in (("small", 5_000_000), ("large", 50_000_000)):
            write_particles(f"{directory}/{name}", n)
        model = lv.PatchAutoencoder(radius=2.0).fit(lv.open_particles(f"{directory}/small"))

        def run_job(name):
            with lv.scratch(directory):
                z = model.transform(lv.open_particles(f"{directory}/{name}"))
                labels = lv.KMeans(2).fit_predict(z)
                lv.save(
                    xr.Dataset({"z_latent": z.variable, "label": labels.variable}),
                    f"{directory}/out",
                )

        report_scaling("particles to latents and labels", run_job, directory, (5e6, 5e7))


def bench_volume():
    with tempfile.TemporaryDirectory() as directory:
        write_gyroid(f"{directory}/small", 128)
        write_gyroid(f"{directory}/large", 1280)
        sizes = (128 * 1280**2, 1280**3)

        def fit_model(name):
            lv.Voxel2Vec().fit(lv.open_volume(f"{directory}/{name}")["gyroid"])

        def save_isosurface(name):
            shutil.rmtree(f"{directory}/mesh", ignore_errors=True)
            lv.isosurface(lv.open_volume(f"{directory}/{name}")["gyroid"], 0.3).to_zarr(
                f"{directory}/mesh"
            )

        report_scaling("voxels through voxel2vec", fit_model, directory, sizes)
        report_scaling("voxels to a saved isosurface", save_isosurface, directory, sizes)
        report_result("  that mesh", f"{lv.load(f'{directory}/mesh').nbytes / 1e9:.1f} GB")


class _GraphBuilt(Exception):
    """Raised by a stub scheduler, with the task count of the graph that it received."""


def report_graph_cost(name, run):
    """Time `run` until the scheduler receives its first optimised graph."""

    def intercept_graph(graph, keys, **options):
        raise _GraphBuilt(
            len(graph.__dask_graph__() if hasattr(graph, "__dask_graph__") else graph)
        )

    def build_graph():
        with dask.config.set(scheduler=intercept_graph):
            try:
                run()
            except _GraphBuilt as built:
                task_counts.append(built.args[0])

    task_counts = []
    elapsed = time_call(build_graph)
    report_result(
        name, {"Tasks": f"{task_counts[0]:,}", "Time": f"{elapsed:.2f} s"}, elapsed, at_most=3
    )


def bench_graphs():
    """Graphs for 1,000 chunks."""
    small = lv.datasets.halos(5000)
    model = lv.PatchAutoencoder(radius=4.0, max_steps=10).fit(small)
    kmeans = lv.KMeans(2).fit(model.transform(small))
    column = ("particle", da.zeros(500_000_000, chunks=500_000, dtype="f4"))
    velocity = (("particle", "axis"), da.zeros((500_000_000, 3), chunks=(500_000, 3), dtype="f4"))
    ds = xr.Dataset(
        {"velocity": velocity}, {axis: (column[0], column[1] + k) for k, axis in enumerate("xyz")}
    )
    z = da.zeros((500_000_000, 16), chunks=(500_000, 16))
    report_graph_cost("encode", lambda: model.transform(ds).data.compute())
    report_graph_cost("separate", lambda: lv.separate(ds, eps=1.0).data.compute())
    report_graph_cost("k-means, fit", lambda: lv.KMeans(2).fit(z))
    report_graph_cost("k-means, predict", lambda: kmeans.predict(z).compute())

    field = xr.DataArray(da.zeros((2560,) * 3, chunks=256, dtype="f4"), dims=list("zyx"), name="a")
    steps = xr.DataArray(
        da.zeros((8, 1280, 1280, 1280), chunks=(1, 256, 256, 256)), dims=["time", *"zyx"]
    )
    edges = np.linspace(0, 1, 257)
    report_graph_cost("voxel2vec, counting", lambda: lv.Voxel2Vec(bins=edges).fit(field))
    report_graph_cost("association", lambda: lv.association(steps, bins=edges))
    report_graph_cost("isosurface", lambda: lv.isosurface(field, 0.5).compute())
    report_graph_cost("shapes", lambda: lv.extract_shapes(field, levels=edges))

    def write_mesh():
        parts = [dask.delayed(dict)() for _ in range(1000)]
        rows = {"vertices": 10**6, "normals": 10**6, "faces": 2 * 10**6}
        arrays = {
            n: concatenate_delayed(parts, [size] * 1000, np.empty((0, 3)), n)
            for n, size in rows.items()
        }
        with tempfile.TemporaryDirectory() as directory:
            lv.save(create_mesh_dataset(arrays, {}), f"{directory}/mesh")

    report_graph_cost("writing a mesh of 10^9 vertices", write_mesh)
