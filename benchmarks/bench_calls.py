"""Every public function and command: cold and warm, small and large, on threads and a cluster."""

import contextlib
import multiprocessing
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from benchmarks.calls import CALLS, COMMANDS, SIZES, Inputs, run_call
from benchmarks.harness import report_result, start_two_workers, time_call


@contextlib.contextmanager
def use_empty_cache():
    """Give child processes an empty Numba cache, so that they compile every kernel."""
    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=name):
        yield


def time_calls(inputs):
    inputs.create_all()
    return [time_call(lambda name=name: run_call(name, inputs)) for name in CALLS]


def report_table(names, columns):
    for name, *times in zip(names, *columns.values(), strict=True):
        cells = zip(columns, times, strict=True)
        report_result(name, {title.capitalize(): f"{elapsed:.3f}" for title, elapsed in cells})


def bench_functions():
    """A cold call's time includes the imports and compilation that no earlier call needed."""
    columns = {}
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        time_calls(Inputs("small", directory))
        spawn = multiprocessing.get_context("spawn")
        with use_empty_cache(), ProcessPoolExecutor(1, spawn) as pool:
            columns["cold"] = pool.submit(time_calls, Inputs("small", directory)).result()
        for backend in ("memory", "threads", "cluster"):
            with start_two_workers() if backend == "cluster" else contextlib.nullcontext():
                if backend != "memory":
                    time_calls(Inputs("small", directory, lazy=True))
                for size in SIZES:
                    columns[f"{size}, {backend}"] = time_calls(
                        Inputs(size, directory, backend != "memory")
                    )
    report_table(CALLS, columns)


def time_command(arguments, directory):
    program = [sys.executable, "-m", "lvdask", *shlex.split(arguments)]
    return time_call(
        lambda: subprocess.run(program, cwd=directory, check=True, capture_output=True)
    )


def bench_commands():
    """Each command is a new process; a cold one compiles every kernel that it uses."""
    columns = {"cold": [], "small": [], "large": [], "large, local": []}
    with tempfile.TemporaryDirectory() as name:
        for size in SIZES:
            inputs, directory = Inputs(size, Path(name)), Path(name, size)
            directory.mkdir()
            for step, ds in enumerate(inputs.series):
                ds.drop_vars("in_halo").to_netcdf(directory / f"snap_{step}.nc")
            inputs.volume.to_netcdf(directory / "volume.nc")
            inputs.solids.to_netcdf(directory / "solids.nc")
            inputs.wave.to_netcdf(directory / "wave.nc")
        for arguments in COMMANDS:
            with use_empty_cache():
                columns["cold"].append(time_command(arguments, Path(name, "small")))
                columns["small"].append(time_command(arguments, Path(name, "small")))
                columns["large"].append(time_command(arguments, Path(name, "large")))
                on_cluster = f"{arguments} --scheduler local --workers 2"
                columns["large, local"].append(time_command(on_cluster, Path(name, "large")))
    report_table(
        [re.match(r"[a-z]+( build| query)?", arguments)[0] for arguments in COMMANDS], columns
    )


def bench_demo():
    with tempfile.TemporaryDirectory() as directory, use_empty_cache():
        for name, target in (("with an empty cache", 60), ("with a warm cache", 20)):
            elapsed = time_command("demo", directory)
            report_result(f"lvdask demo, {name}", f"{elapsed:.1f} s", elapsed, at_most=target)
