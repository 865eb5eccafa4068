"""One open page: its views, and their synchronisation with the explorer.

Tasks run on the explorer's thread, so the page stays responsive. Drawing runs under the lock of a
served document, or on the event loop of a notebook's kernel.
"""

import abc
import asyncio
import collections
import contextlib
import functools
import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import panel as pn

from lvdask.core.errors import LvdaskError
from lvdask.dashboard import widgets
from lvdask.dashboard.scene import embed_vtk_library
from lvdask.dashboard.widgets import models

_logger = logging.getLogger(__name__)
_NOT_DRAWN = object()
_VALUE_PROPERTIES = {models.Slider: "value_throttled", models.RadioButtonGroup: "active"}


class View(abc.ABC):
    """A part of a page. A subclass builds its `panel` in ``__init__``."""

    panel: Any

    def __init__(self, page: "Page") -> None:
        self.page = page
        self.app: Any = page.explorer

    @abc.abstractmethod
    def get_dependencies(self) -> Any:
        """Return a cheap value that changes whenever the view must be redrawn."""

    def compute_content(self) -> Any:
        """Return the argument of `draw_content`. This may be slow, and must not change widgets."""
        return self.get_dependencies()

    @abc.abstractmethod
    def draw_content(self, content: Any) -> None:
        """Apply the result of `compute_content` to the Bokeh models. This must be fast."""


class PageOwner(Protocol):
    """The part of an explorer that a page uses."""

    notes: list[str]
    _lock: threading.RLock
    _executor: ThreadPoolExecutor
    _pages: "weakref.WeakSet[Page]"
    _report_progress: Callable[[float], None]

    def _build_layout(self, page: "Page") -> Any: ...

    def _get_startup_tasks(self) -> list[tuple[str, Callable[[], Any]]]: ...

    def _save_from_page(self, name: str) -> str: ...


class Page:
    """The views of an explorer in one browser tab or notebook cell."""

    def __init__(self, explorer: PageOwner) -> None:
        pn.extension(inline=True)
        self.explorer = explorer
        self._views: list[tuple[View, Callable[[], bool]]] = []
        self._drawn_keys: dict[View, Any] = {}
        self._is_drawing, self._pending_count, self._completed_count = False, 0, 0
        self._message: tuple[str, str] = ("note", "; ".join(explorer.notes))
        self._queue: collections.deque[Callable[[], None]] = collections.deque()
        self._schedule_flush: Callable[[], Any] = lambda: None
        self._status = widgets.create_text(
            sizing_mode="stretch_width", min_width=200, min_height=30
        )

        name = widgets.create_text_input("", 170, _choose_output_name(), css_classes=["save-name"])
        save_button = self.create_button(
            "Save", "Saving", lambda: explorer._save_from_page(name.value_input)
        )
        header = pn.Row(
            widgets.create_text('<span class="brand">lvdask</span>', width=76),
            self._status,
            widgets.create_controls(name, save_button),
            sizing_mode="stretch_width",
        )
        self.layout = pn.Column(
            header,
            explorer._build_layout(self),
            sizing_mode="stretch_width",
            styles=widgets.PAGE_STYLES,
        )

        embed_vtk_library(self.layout)

        document = pn.state.curdoc
        startup_tasks = [("Drawing", lambda: None), *explorer._get_startup_tasks()]
        if document is not None and document.session_context:
            # Tasks start now, but their results are drawn only after the page has loaded.
            # Bokeh builds documents on executor threads, which have no event loop.
            schedule_flush = document.locked_callback(self._flush, policy="latest")
            pn.state.onload(lambda: self._set_flush_scheduler(schedule_flush))
            document.on_session_destroyed(lambda context: explorer._pages.discard(self))
            for label, task in startup_tasks:
                self.submit_action(label, task)
        else:  # run synchronously, so that the notebook stores a complete cell output
            for label, task in startup_tasks:
                self._pending_count += 1
                self._run_task(label, task)
            with contextlib.suppress(RuntimeError):  # a script that exports the page has no loop
                loop = asyncio.get_running_loop()
                self._schedule_flush = lambda: loop.call_soon_threadsafe(self._flush_to_cell)
            self._flush()
        explorer._pages.add(self)

    def add_view[V: View](self, view: V) -> V:
        """Register and return `view`. Views are drawn in the order of registration."""
        self._views.append((view, lambda: True))
        return view

    @contextlib.contextmanager
    def defer_while_hidden(self, is_visible: Callable[[], bool]) -> Iterator[None]:
        """Compute the views added in this block only while `is_visible` returns True."""
        first = len(self._views)
        yield
        self._views[first:] = [(view, is_visible) for view, _ in self._views[first:]]

    def submit_action(self, label: str, task: Callable[..., Any], *args: Any) -> None:
        """Queue `task`, then a redraw. A string that it returns becomes the status message."""
        if not self._is_drawing:  # ignore widget events caused by `draw_content`
            self._pending_count += 1
            self._show_status("busy", label)
            self.explorer._executor.submit(self._run_task, label, functools.partial(task, *args))

    def on_change(self, widget: Any, label: str, task: Callable[[Any], Any]) -> Any:
        """Run `task` with each value that the user sets on `widget`, and return the widget."""
        name = _VALUE_PROPERTIES.get(type(widget), "value")
        widget.on_change(name, lambda attr, old, new: self.submit_action(label, task, new))
        return widget

    def create_button(
        self, caption: str, label: str, task: Callable[[], Any], **options: Any
    ) -> Any:
        """Return a button that runs `task`."""
        button = models.Button(label=caption, **options)
        button.on_click(lambda event: self.submit_action(label, task))
        return button

    def refresh(self) -> None:
        """Compute the views that are out of date, and have each drawn as soon as it is ready."""
        for view, is_visible in self._views:
            try:
                with self.explorer._lock:
                    if not is_visible() or (key := view.get_dependencies()) == self._drawn_keys.get(
                        view, _NOT_DRAWN
                    ):
                        continue
                    self._drawn_keys[view] = key
                    content = view.compute_content()
                self._enqueue(functools.partial(self._draw_view, view, content))
            except Exception as error:
                self._report_error(error)
                self._enqueue(functools.partial(self._show_status, *self._message))

    def _run_task(self, label: str, task: Callable[[], Any]) -> None:
        def report_progress(fraction: float | None) -> None:
            self._enqueue(functools.partial(self._show_status, "busy", label, fraction))

        report_progress(None)
        try:
            with self.explorer._lock:
                self.explorer._report_progress = report_progress
                result = task()
            if isinstance(result, str):
                self._message = "note", result
        except Exception as error:
            self._report_error(error)
            # Reset the controls to the explorer's state.
            self._drawn_keys = {
                v: k for v, k in self._drawn_keys.items() if not isinstance(v, Controls)
            }
        finally:
            self.explorer._report_progress = lambda fraction: None
        self.refresh()
        self._enqueue(self._finish_task)

    def _report_error(self, error: Exception) -> None:
        if isinstance(error, LvdaskError | OSError):
            self._message = "error", str(error)
        else:
            _logger.error("A dashboard task failed", exc_info=error)
            self._message = "error", f"{type(error).__name__}: {error}"

    def _enqueue(self, change: Callable[[], None]) -> None:
        """Queue `change` to the document, from any thread. Changes are applied in order."""
        self._queue.append(change)
        with contextlib.suppress(RuntimeError):  # the loop of a server that has been stopped
            self._schedule_flush()

    def _set_flush_scheduler(self, schedule_flush: Callable[[], Any]) -> None:
        self._schedule_flush = schedule_flush
        schedule_flush()

    def _flush(self) -> None:
        while self._queue:
            self._queue.popleft()()

    def _flush_to_cell(self) -> None:
        self._flush()
        pn.io.push_notebook(self.layout)

    def _draw_view(self, view: View, content: Any) -> None:
        self._is_drawing = True
        try:
            view.draw_content(content)
        except Exception as error:
            self._report_error(error)
        finally:
            self._is_drawing = False

    def _finish_task(self) -> None:
        self._pending_count -= 1
        self._completed_count += 1
        if self._pending_count == 0:
            self._show_status(*self._message)
            self._message = "note", ""

    def _show_status(self, kind: str, message: str, fraction: float | None = None) -> None:
        self._status.text = widgets.format_status(kind, message, fraction, self._completed_count)


class Controls(View):
    """Widgets that show the explorer's state, and return to it when an action fails."""


def _choose_output_name() -> str:
    names = (f"explored{f'-{k}' if k > 1 else ''}.zarr" for k in range(1, 10**6))
    return next(name for name in names if not Path(name).exists())
