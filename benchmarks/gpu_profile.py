"""Kernel launches, host synchronisations and kernel times of one call, as CUPTI records them."""

import collections
import dataclasses
import re
import warnings
from collections.abc import Callable
from types import ModuleType

import lvdask as lv
from benchmarks.harness import SkipBenchmark
from lvdask.core.devices import require_gpu


@dataclasses.dataclass(frozen=True)
class Profile:
    """GPU activity of CuPy and torch during one call.

    Attributes
    ----------
    launch_count
        Kernel launches.
    synchronisation_count
        Device-to-host copies. Each blocks the host until the queued kernels have finished.
    upload_count
        Host-to-device copies.
    milliseconds
        Device time by kernel name, with copies and fills as entries of their own.
    """

    launch_count: int
    synchronisation_count: int
    upload_count: int
    milliseconds: collections.Counter[str]


def import_cupy() -> ModuleType:
    """Return CuPy, or skip the benchmark if there is no GPU."""
    try:
        require_gpu()
    except lv.DeviceError as error:
        raise SkipBenchmark("no GPU") from error
    import cupy

    return cupy


def profile_call(function: Callable[[], object]) -> Profile:
    """Call `function` once under torch's profiler, which also records CuPy's kernels."""
    from torch.autograd import DeviceType
    from torch.profiler import ProfilerActivity, profile

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events", UserWarning)
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            function()
            import_cupy().cuda.Device().synchronize()
        events = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    milliseconds: collections.Counter[str] = collections.Counter()
    for event in events:
        milliseconds[shorten_name(event.name)] += event.device_time / 1e3
    return Profile(
        sum(not event.name.startswith(("Memcpy", "Memset")) for event in events),
        sum(event.name.startswith("Memcpy DtoH") for event in events),
        sum(event.name.startswith("Memcpy HtoD") for event in events),
        milliseconds,
    )


def shorten_name(name: str) -> str:
    """Remove the return type, namespaces, template arguments and dtypes from a kernel's name."""
    return re.split(r"[<(]|(?<=\w)__", name.removeprefix("void "))[0].split("::")[-1].strip()[:40]
