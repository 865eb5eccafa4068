"""The main job from a file on a GPU: on threads, on a cluster, and above the pool's limit."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import dask
import numpy as np

import lvdask as lv
from benchmarks.gpu_profile import import_cupy
from benchmarks.harness import report_result, start_two_workers, time_call
from benchmarks.particle_data import sample_uniform_particles

PARTICLE_COUNT = 16_000_000
CHUNK_ROWS = 500_000
POOL_LIMIT = 2**30  # the latent vectors alone take 1 GB


@contextlib.contextmanager
def limit_memory_pool() -> Iterator[None]:
    pool = import_cupy().get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + POOL_LIMIT)
    try:
        with dask.config.set(num_workers=2):
            yield
    finally:
        pool.set_limit(0)


def run_pipeline() -> None:
    import_cupy()
    ds, radius = sample_uniform_particles(PARTICLE_COUNT)
    model = lv.PatchAutoencoder(radius=radius, n_patches=2048, max_steps=10).fit(ds)
    kmeans = lv.KMeans(4).fit(model.transform(ds, at=np.random.default_rng(0).random((4096, 3))))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "particles.zarr"
        lv.save(ds.chunk(particle=CHUNK_ROWS), path)

        def time_labelling(device: str) -> tuple[np.ndarray, float]:
            def compute_labels() -> None:
                opened = lv.open_particles(path, chunks=CHUNK_ROWS, device=device)
                results.append(lv.to_cpu(kmeans.predict(model.transform(opened))).values)

            results: list[np.ndarray] = []
            compute_labels()  # compiles the kernels in each process
            seconds = time_call(compute_labels)
            return results[-1], seconds

        expected, seconds = time_labelling("cpu")
        report_result("read, encode and label 16M: CPU threads", f"{seconds:.3g} s")
        for name, open_context in [
            ("GPU, threads", contextlib.nullcontext),
            ("GPU, 2 threads, pool limit of 1 GiB", limit_memory_pool),
            ("GPU, 2 worker processes", start_two_workers),
        ]:
            with open_context():
                labels, seconds = time_labelling("gpu")
            # Latent vectors agree to rounding, so a row on a cluster boundary may change sides.
            mismatch_count = np.count_nonzero(labels != expected)
            report_result(name, f"{seconds:.3g} s; {mismatch_count} labels differ")
            assert mismatch_count <= 1e-5 * PARTICLE_COUNT
