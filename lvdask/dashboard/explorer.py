"""The base class of explorers: a lock, a worker thread, the open pages, and saving."""

import abc
import functools
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import xarray as xr

from lvdask.core.errors import InputError, OverwriteError
from lvdask.storage.atomic import PathLike, resolve_local_path
from lvdask.storage.format import save

if TYPE_CHECKING:
    from lvdask.dashboard.page import Page
    from lvdask.dashboard.server import Server


def action[Method: Callable[..., Any]](method: Method) -> Method:
    """Decorate a method that mutates an explorer: hold its lock, then redraw the open pages."""

    @functools.wraps(method)
    def run_locked(self: "Explorer", *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            result = method(self, *args, **kwargs)
        self.redraw()
        return result

    return cast(Method, run_locked)


class Explorer(abc.ABC):
    """The state of a dashboard. Pages only display it, so it persists when they close.

    Attributes
    ----------
    notes : list of str
        Messages about views that are unavailable.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.notes: list[str] = []
        self._lock = threading.RLock()
        self._executor = ThreadPoolExecutor(1, "lvdask-dashboard")
        self._pages: weakref.WeakSet[Page] = weakref.WeakSet()
        self._opened_path: Path | None = None
        self._saved_paths: set[Path] = set()
        self._report_progress: Callable[[float], None] = lambda fraction: None

    def serve(self, port: int = 0, address: str = "127.0.0.1") -> "Server":
        """Serve the page from a thread, until ``.stop()`` or the end of a ``with`` block.

        Parameters
        ----------
        port : int
            By default an unused port.
        address : str
            The interface to listen on.

        Returns
        -------
        Server
            Its ``url`` contains a random access key.

        Examples
        --------
        >>> ds = lv.datasets.halos(500)
        >>> with lv.explore(ds, ds["velocity"]).serve() as server:
        ...     server.url.startswith("http://127.0.0.1:")
        True
        """
        from lvdask.dashboard.server import Server

        return Server(self.__panel__, port, address)

    def save(self, path: PathLike) -> None:
        """Save the result and the dashboard's state; `lvdask.explore` reopens both.

        An earlier lvdask result at `path` is replaced, unless it is the one that is open.
        """
        with self._lock:
            result, parts = self._to_saved()
            target = resolve_local_path(path)
            # The open result is read lazily, so it must not be overwritten.
            if self._opened_path and target.is_relative_to(self._opened_path):
                raise InputError(f"{self._opened_path} is open in this dashboard: use another path")
            save(result, target, {name: part for name, part in parts.items() if part is not None})
            self._saved_paths.add(target)

    def redraw(self) -> None:
        """Update the open pages; call this after setting an attribute directly."""
        for page in list(self._pages):
            self._executor.submit(page.refresh)

    def __panel__(self) -> Any:
        from lvdask.dashboard.page import Page

        return Page(self).layout

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> Any:
        return self.__panel__()._repr_mimebundle_(include, exclude)

    def _save_from_page(self, name: str) -> str:
        """Save to `name`, overwriting only paths that this explorer wrote."""
        if not name.strip():
            raise InputError("the output path is empty: enter a directory name")
        target = resolve_local_path(name.strip())
        if target.exists() and target not in self._saved_paths:
            raise OverwriteError(f"{target} exists already: choose another name")
        self.save(target)
        return f"Saved {target}"

    def _get_startup_tasks(self) -> list[tuple[str, Callable[[], Any]]]:
        """Return (label, function) pairs of slow tasks to run after the first draw."""
        return []

    @abc.abstractmethod
    def _build_layout(self, page: "Page") -> Any:
        """Add the views to a page, and return their layout."""

    @abc.abstractmethod
    def _to_saved(self) -> tuple[xr.Dataset, dict[str, Any]]:
        """Return the Dataset to save, and its parts by name; parts that are None are omitted."""
