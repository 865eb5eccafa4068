"""Timing, comparison with peers, peak memory, and reporting of results."""

import contextlib
import ctypes
import gc
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

type Function = Callable[[], object]


class SkipBenchmark(Exception):
    """A benchmark's data, peer or device is unavailable."""


class Row(NamedTuple):
    """One result: its case, its text by column, and its target with the outcome (or "")."""

    name: str
    cells: dict[str, str]
    target: str


class Timing(NamedTuple):
    """Elapsed seconds, and CPU seconds summed over the threads of this process."""

    elapsed: float
    cpu: float


class Peer(NamedTuple):
    """Another library's implementation of a job.

    Attributes
    ----------
    name
        The library and function.
    function
        Runs the job.
    difference
        How its work differs from lvdask's.
    is_serial
        Whether it uses one core, whereas lvdask uses all.
    """

    name: str
    function: Function
    difference: str
    is_serial: bool


_recorders: list[list[Row]] = []


@contextlib.contextmanager
def record_rows() -> Iterator[list[Row]]:
    """Yield a list that receives every row reported inside the context."""
    _recorders.append([])
    try:
        yield _recorders[-1]
    finally:
        _recorders.pop()


def report_result(
    name: str,
    result: object,
    value: float | None = None,
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    """Print and record `result`, a single cell or a dict of cells, and test `value` on a target."""
    target = ""
    if at_least is not None:
        target = f"at least {at_least:g}: {'met' if value >= at_least else 'missed'}"
    if at_most is not None:
        target = f"at most {at_most:g}: {'met' if value <= at_most else 'missed'}"
    if isinstance(result, dict):
        cells = {column: str(cell) for column, cell in result.items()}
        text = "; ".join(f"{column}: {cell}" for column, cell in cells.items())
    else:
        cells = {"Result": (text := str(result))}
    print(f"  {name:<48} {text}" + (target and f"  [{target}]"), flush=True)
    for rows in _recorders:
        rows.append(Row(name, cells, target))


def get_data_path(name: str) -> Path:
    """Return the path of a real data set, or skip the benchmark if it does not exist."""
    directory = os.environ.get("LVDASK_TEST_DATA", Path(__file__).parents[2] / "shared/data")
    path = Path(directory) / name
    if not path.exists():
        raise SkipBenchmark(f"{name} is missing: set LVDASK_TEST_DATA")
    return path


def measure_timing(function: Function) -> Timing:
    gc.collect()
    start, cpu_start = time.perf_counter(), time.process_time()
    function()
    return Timing(time.perf_counter() - start, time.process_time() - cpu_start)


def compute_median_timings(rounds: list[list[Timing]]) -> list[Timing]:
    """Return the median of each column of `rounds`, which has one row per repetition."""
    return [
        Timing(*map(statistics.median, zip(*column, strict=True)))
        for column in zip(*rounds, strict=True)
    ]


def time_call(function: Function) -> float:
    """Return the elapsed seconds of one call of `function`."""
    return measure_timing(function).elapsed


def measure_median_time(function: Function, repeats: int = 3) -> float:
    """Return the median elapsed seconds of `function`, after one warm-up call."""
    function()
    return statistics.median(time_call(function) for _ in range(repeats))


def compare_with_peer(
    name: str,
    function: Function,
    peer: Peer,
    target: float | None = None,
    repeats: int = 3,
    warm_up: bool = True,
) -> None:
    """Time `function` and `peer` alternately, and report the ratio of their median times.

    A serial peer's time is also divided by lvdask's CPU time, which removes the advantage of more
    cores. `target` is the minimum speed-up, and applies to that per-core ratio if there is one.
    """
    functions = function, peer.function
    if warm_up:
        function(), peer.function()
    rounds = [[measure_timing(each) for each in functions] for _ in range(repeats)]
    timing, peer_timing = compute_median_timings(rounds)
    speedup = peer_timing.elapsed / timing.elapsed
    cells = {
        "lvdask": f"{timing.elapsed:.3g} s",
        "Peer": f"{peer.name}, {'1 core' if peer.is_serial else 'all cores'}; {peer.difference}",
        "Peer's time": f"{peer_timing.elapsed:.3g} s",
        "Speed-up": f"{speedup:.2g}" if speedup < 1 else f"{speedup:.1f}",
    }
    if peer.is_serial:
        speedup = peer_timing.elapsed / max(timing)
        cells["Per core"] = f"{speedup:.2g}" if speedup < 1 else f"{speedup:.1f}"
    report_result(name, cells, speedup, at_least=target)


def measure_peak_memory(function: Function) -> int:
    """Return the largest increase of this process's resident bytes during `function`."""
    gc.collect()
    if psutil.LINUX:  # free pages that the allocator retains would hide part of the increase
        ctypes.CDLL("libc.so.6").malloc_trim(0)
    process, finished = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample_memory():
        while not finished.wait(0.002):
            samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    try:
        function()
    finally:
        finished.set()
        sampler.join()
    return max(samples) - samples[0]


def start_two_workers():
    """Return the client of a local cluster of two processes, each with one thread."""
    from distributed import Client

    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    return Client(n_workers=2, threads_per_worker=1, **addresses)
