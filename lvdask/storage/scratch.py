"""The scratch directory, shared by all workers, for spill files and checkpoints."""

import contextlib
import contextvars
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lvdask.core.errors import InputError
from lvdask.storage.atomic import PathLike, get_process_tag, remove_orphans, resolve_local_path

_PREFIX = ".lvdask-scratch."
_active_scratch: contextvars.ContextVar[tuple[Path, Iterator[int]] | None] = contextvars.ContextVar(
    "scratch", default=None
)


@contextlib.contextmanager
def scratch(folder: PathLike) -> Iterator[None]:
    """Exchange particles through files inside a ``with`` block, so that memory stays bounded.

    Use this for more particles than the workers can hold. Inside the block, `separate` and
    `PatchAutoencoder.transform` compute eagerly, and return lazy arrays that read from files.
    Save these before the block ends, which removes the files. The files of a killed process are
    removed by the next `scratch` in the same directory on the same host.

    Parameters
    ----------
    folder : path
        On a file system that all workers share, with about 120 bytes free per particle.

    Examples
    --------
    >>> with lv.scratch(directory):
    ...     lv.save(lv.separate(lv.datasets.halos(2000), eps=1.0), directory / "groups.zarr")
    """
    parent = resolve_local_path(folder)
    parent.mkdir(parents=True, exist_ok=True)
    remove_orphans(parent, _PREFIX)
    prefix = f"{_PREFIX}{get_process_tag()}."
    with (
        tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as directory,
        use_scratch_directory(Path(directory)),
    ):
        yield


@contextlib.contextmanager
def use_scratch_directory(directory: Path | None) -> Iterator[None]:
    """Activate a scratch directory. The same calls in the same order find their earlier files."""
    token = _active_scratch.set(None if directory is None else (directory, itertools.count()))
    try:
        yield
    finally:
        _active_scratch.reset(token)


def has_scratch() -> bool:
    """Return whether a scratch directory is active."""
    return _active_scratch.get() is not None


def create_step_directory(*task_layout: Any) -> Path | None:
    """Create and return the directory of the next step, or None without a scratch directory.

    `task_layout` identifies the division of the step into tasks, which depends on the cluster.
    """
    from dask.base import tokenize

    if (active := _active_scratch.get()) is None:
        return None
    directory = active[0] / f"{next(active[1])}-{tokenize(*task_layout)}"
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def check_shared_directory(directory: Path) -> None:
    """Raise `InputError` if the worker that runs this task cannot access `directory`."""
    if not directory.is_dir():
        raise InputError(
            f"{directory} was deleted or is not visible to a worker: scratch and output "
            "directories must be on a file system that all workers share, and lazy results must "
            "be computed inside lv.scratch"
        )
