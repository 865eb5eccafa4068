"""Each main job on a GPU: agreement with the CPU, time, launches, synchronisations, top kernels."""

import functools
import statistics
from collections.abc import Callable

import numpy as np
from dask.system import CPU_COUNT

import lvdask as lv
from benchmarks.gpu_jobs import JOBS, Job
from benchmarks.gpu_pipeline import run_pipeline
from benchmarks.gpu_profile import import_cupy, profile_call
from benchmarks.harness import report_result, time_call


def measure_milliseconds(function: Callable[[], object]) -> float:
    """Return the median of 9 calls, or of as many as take 2 s."""
    times: list[float] = []
    while len(times) < 9 and sum(times) < 2:
        times.append(time_call(function))
    return 1e3 * statistics.median(times)


def check_agreement(job: Job, cpu_result: object, gpu_result: object) -> None:
    expected, actual = (np.asarray(job.get_values(r)) for r in (cpu_result, gpu_result))
    value_range = float(np.nanmax(expected)) - float(np.nanmin(expected))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=job.tolerance * value_range)


def run_job(create_job: Callable[[], Job]) -> None:
    cupy = import_cupy()
    job = create_job()
    data = lv.to_gpu(job.data)

    def run_on_gpu() -> object:
        result = job.run(data)
        cupy.cuda.Device().synchronize()
        return result

    check_agreement(job, job.run(job.data), run_on_gpu())  # also compiles the kernels
    cpu_time = measure_milliseconds(lambda: job.run(job.data))
    gpu_time = measure_milliseconds(run_on_gpu)
    device_name = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    times = {device_name: f"{gpu_time:.4g} ms", f"{CPU_COUNT} CPU cores": f"{cpu_time:.4g} ms"}
    report_result(job.description, times, gpu_time, at_most=job.target_milliseconds)

    profile = profile_call(run_on_gpu)
    top_kernels = profile.milliseconds.most_common(6)
    activity = {
        "Launches": profile.launch_count,
        "Synchronisations": profile.synchronisation_count,
        "Uploads": profile.upload_count,
        "Device time": f"{profile.milliseconds.total():.3g} ms",
        "Top kernels (ms)": ", ".join(f"{name} {time:.3g}" for name, time in top_kernels),
    }
    report_result("profile of one call", activity)


BENCHMARKS = {name: functools.partial(run_job, create_job) for name, create_job in JOBS.items()}
BENCHMARKS["pipeline"] = run_pipeline
