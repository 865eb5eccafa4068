"""The active Dask scheduler: its thread count and memory, BLAS thread limits, progress bars."""

import contextlib
import contextvars
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask
from dask.system import CPU_COUNT
from tqdm import tqdm

from lvdask.core.devices import Array, is_on_gpu

_scheduler_lock = threading.RLock()
_progress_enabled = contextvars.ContextVar("progress", default=False)


def get_active_client() -> Any:
    """Return the distributed client that would run a computation, or None."""
    if "distributed" not in sys.modules:
        return None
    owner = getattr(dask.base.get_scheduler(), "__self__", None)
    return owner if isinstance(owner, sys.modules["distributed"].Client) else None


@contextlib.contextmanager
def use_local_scheduler() -> Iterator[None]:
    """Compute on threads even if there is a cluster, for data that is costly to send."""
    # Dask's configuration is global: without the lock, one thread could undo another's change.
    with _scheduler_lock:
        if get_active_client() is not None:
            with dask.config.set(scheduler="threads"):
                yield
            return
    yield


def get_task_slot_count() -> int:
    """Return how many tasks the active scheduler runs at once."""
    if (client := get_active_client()) is not None:
        return max(sum(client.nthreads().values()), 1)
    return dask.config.get("num_workers", None) or CPU_COUNT


def get_local_thread_count() -> int:
    """Return how many threads of this process to use."""
    return min(get_task_slot_count(), CPU_COUNT)


@contextlib.contextmanager
def open_thread_pool(threads: int) -> Iterator[Callable[..., Any]]:
    """Yield a ``map`` that uses `threads` threads of this process, and returns a list."""
    if threads <= 1:
        yield lambda function, items: list(map(function, items))
        return
    with ThreadPoolExecutor(threads) as pool:
        yield lambda function, items: list(pool.map(function, items))


def get_task_memory() -> int | None:
    """Return the bytes that the smallest worker has for each thread, if a cluster sets a limit."""
    if (client := get_active_client()) is None:
        return None
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    bytes_per_thread = [w["memory_limit"] // w["nthreads"] for w in workers if w["memory_limit"]]
    return min(bytes_per_thread, default=None)


@functools.cache
def _find_blas_libraries() -> tuple[Any, Any]:
    """Return the libraries with a thread-local limit, and those with a process-wide one."""
    from threadpoolctl import ThreadpoolController

    found = ThreadpoolController().select(user_api="blas")
    paths: tuple[list[str], list[str]] = [], []
    for info in found.info():
        thread_local = info["internal_api"] == "mkl" or info.get("threading_layer") == "openmp"
        paths[not thread_local].append(info["filepath"])
    return found.select(filepath=paths[0]), found.select(filepath=paths[1])


class _BlasThreadLimit:
    """Limits BLAS to one thread while any task holds it, since Dask supplies the threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder_count = 0
        self._thread_state = threading.local()

    def __enter__(self) -> None:
        with self._lock:
            thread_local, process_wide = _find_blas_libraries()
            if self._holder_count == 0:
                self._limit = _call_in_new_thread(lambda: process_wide.limit(limits=1))
            self._holder_count += 1
        vars(self._thread_state).setdefault("limits", []).append(thread_local.limit(limits=1))

    def __exit__(self, *error: object) -> None:
        self._thread_state.limits.pop().restore_original_limits()
        with self._lock:
            self._holder_count -= 1
            if self._holder_count == 0:
                _call_in_new_thread(self._limit.restore_original_limits)


def _call_in_new_thread(function: Callable[[], Any]) -> Any:
    # Once a thread has set OpenBLAS's limit, threadpoolctl ignores all others while that one lives.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


one_blas_thread = _BlasThreadLimit()


def limit_blas_threads(array: Array) -> contextlib.AbstractContextManager[None]:
    """Return `one_blas_thread` for products of a host `array`; on a GPU it would only cost time."""
    return contextlib.nullcontext() if is_on_gpu(array) else one_blas_thread


@contextlib.contextmanager
def progress(show: bool = True) -> Iterator[None]:
    """Show progress bars for the long steps of lvdask inside a ``with`` block.

    Parameters
    ----------
    show : bool
        False hides them again.

    Examples
    --------
    >>> with lv.progress():
    ...     model = lv.KMeans(2).fit(np.array([[0.0], [1.0], [9.0]]))
    """
    token = _progress_enabled.set(show)
    try:
        yield
    finally:
        _progress_enabled.reset(token)


def create_progress_bar(label: str, total: int | None = None) -> Any:
    """Return a tqdm bar, which shows only inside `progress`."""
    layout = "{desc:<22}{percentage:3.0f}% |{bar:24}| {elapsed}{postfix}"
    return tqdm(desc=label, total=total, bar_format=layout, disable=not _progress_enabled.get())


def map_steps(label: str, function: Callable[[int], Any], steps: int) -> list[Any]:
    """Call `function` for each step of a series; a long series gets a single progress bar."""
    if steps <= 2:
        return [function(step) for step in range(steps)]
    results = []
    with create_progress_bar(label, steps) as bar, progress(False):
        for step in range(steps):
            results.append(function(step))
            bar.update()
    return results


def compute_with_progress(label: str, *collections: Any) -> tuple[Any, ...]:
    """Run `dask.compute`, with a labelled bar inside `progress`."""
    if _progress_enabled.get() and get_active_client() is not None:
        return dask.compute(*_persist_on_cluster(label, collections))
    with _create_local_progress_bar(label):
        return dask.compute(*collections)


def persist_with_progress(label: str, collection: Any) -> Any:
    """Run `dask.persist`, with a labelled bar inside `progress`."""
    if _progress_enabled.get() and get_active_client() is not None:
        return _persist_on_cluster(label, (collection,))[0]
    with _create_local_progress_bar(label):
        return dask.persist(collection)[0]


def _create_local_progress_bar(label: str) -> contextlib.AbstractContextManager[Any]:
    if not _progress_enabled.get():
        return contextlib.nullcontext()
    from tqdm.dask import TqdmCallback

    return TqdmCallback(tqdm_class=lambda total: create_progress_bar(label, total))


def _persist_on_cluster(label: str, collections: tuple[Any, ...]) -> tuple[Any, ...]:
    from distributed import as_completed, futures_of

    persisted = dask.persist(*collections)
    futures = futures_of(persisted)
    with create_progress_bar(label, len(futures)) as bar:
        for _ in as_completed(futures, raise_errors=False):
            bar.update()
    return persisted
