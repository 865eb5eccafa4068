"""Resuming a killed command from its work directory."""

import argparse
import contextlib
import hashlib
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import lvdask as lv
from lvdask.core.errors import InputError, LvdaskError
from lvdask.io.paths import find_files
from lvdask.storage.atomic import get_process_tag, is_process_alive
from lvdask.storage.permissions import create_work_directory
from lvdask.storage.scratch import use_scratch_directory

# These options do not affect the result, so the fingerprint omits them.
_EXECUTION_OPTIONS = ("run", "scheduler", "workers", "quiet", "output")


class ResumableJob:
    """The work directory of one command, for one fingerprint of its inputs and settings."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def checkpoint_stage(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the results of tasks are checkpointed under `name`."""
        return use_scratch_directory(self._directory / name)

    def load_or_compute[T](self, name: str, compute: Callable[[], T]) -> T:
        """Load the result that an earlier run saved as `name`, or compute and save it."""
        path = self._directory / f"{name}.zarr"
        if path.exists():
            return lv.load(path)
        result = compute()
        lv.save(result, path)
        return result


@contextlib.contextmanager
def open_resumable_job(args: argparse.Namespace, output: Path) -> Iterator[ResumableJob]:
    """Yield a job whose work directory, beside `output`, is deleted when the block succeeds."""
    output = output.resolve()
    root = output.with_name(f".{output.name}.lvdask-work")
    directory = root / _compute_fingerprint(args)
    for marker in root.glob("*/running-*"):
        if is_process_alive(marker.name.removeprefix("running-")):
            raise InputError(f"another lvdask process is writing {output.name}")
    is_resumed = directory.exists()
    if is_resumed:
        print("lvdask: resuming an unfinished run", file=sys.stderr)
    elif root.exists():
        print(
            "lvdask: the input or settings differ from the unfinished run's: restarting",
            file=sys.stderr,
        )
    create_work_directory(root, output)
    directory.mkdir(exist_ok=True)
    marker = directory / f"running-{get_process_tag()}"
    marker.touch()
    try:
        yield ResumableJob(directory)
    except LvdaskError as error:
        # Delete a new work directory, unless OSError or MemoryError caused the error and
        # checkpoints exist.
        is_system_error = any(isinstance(e, OSError | MemoryError) for e in _walk_causes(error))
        if not is_resumed and not (is_system_error and len(list(directory.iterdir())) > 1):
            shutil.rmtree(directory, ignore_errors=True)
        raise
    else:
        shutil.rmtree(root, ignore_errors=True)
    finally:
        marker.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            root.rmdir()


def _walk_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _compute_fingerprint(args: argparse.Namespace) -> str:
    from lvdask.io.companions import list_with_companions
    from lvdask.io.sources import compute_fingerprint

    arguments = vars(args)
    settings = sorted(
        (key, value) for key, value in arguments.items() if key not in _EXECUTION_OPTIONS
    )
    # A saved model, and the result that --add extends, are inputs too.
    names = [*arguments.get("files", ()), arguments.get("model")]
    names.append(arguments.get("add") and args.output)
    files = list_with_companions(
        [path for name in filter(None, names) for path in find_files(name)]
    )
    state = (lv.__version__, settings, [compute_fingerprint(path) for path in files])
    return hashlib.sha256(repr(state).encode()).hexdigest()[:16]
