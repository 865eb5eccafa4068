"""Atomic replacement of a file or directory."""

import contextlib
import errno
import glob
import os
import re
import shutil
import socket
import sys
import uuid
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lvdask.core.errors import InputError, OverwriteError
from lvdask.storage.permissions import (
    check_writable,
    copy_permissions,
    create_work_directory,
    restrict_permissions,
    walk_tree,
)

type PathLike = str | os.PathLike[str]

SIGNATURE = "Written by lvdask"
"""Text near the start of each single-file output, which allows a later run to replace it."""

_FLUSH_THREAD_COUNT = 16
_START_TIME_TOLERANCE = 5
"""Seconds by which the reported start time of a process can change with clock corrections."""


def resolve_local_path(path: PathLike) -> Path:
    """Return `path` as an absolute path, with ``~`` and symbolic links resolved."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be a str or os.PathLike, got {type(path).__name__}")
    if "://" in os.fspath(path):
        raise InputError(f"{path}: results are saved to and loaded from file systems, not URLs")
    return Path(path).expanduser().resolve()


def find_latest_complete(path: Path) -> Path:
    """Return the location of the last complete result for `path`.

    This is `path`, unless a save was killed between its two renames.
    """
    previous = _get_previous_path(path)
    return previous if not path.exists() and previous.exists() else path


@contextlib.contextmanager
def write_atomically(
    path: Path,
    remove_orphaned_drafts: bool = True,
    check: Callable[[Path], object] | None = None,
    derived_from: Path | None = None,
) -> Iterator[Path]:
    """Yield a hidden path to write to, and rename it to `path` when the block succeeds.

    An existing `path` keeps its permissions, and is not replaced if it is write-protected.
    With `remove_orphaned_drafts`, the drafts of killed saves to `path` are removed first.
    ``check(path)`` runs
    immediately before the rename, and raises to prevent it. A new file is no more accessible than
    the existing output `derived_from`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name}.lvdask-partial."
    if remove_orphaned_drafts:
        remove_orphans(path.parent, prefix)
    draft = temporary = path.with_name(
        f"{prefix}{get_process_tag()}.{uuid.uuid4().hex[:8]}{path.suffix}"
    )
    try:
        existing = find_latest_complete(path)
        if template := existing if existing.exists() else derived_from:
            create_work_directory(temporary, template)
            draft = temporary / path.name
        yield draft
        if derived_from is not None and not existing.exists():
            restrict_permissions(derived_from, draft)
        if path.exists():  # Otherwise a power failure could destroy both versions.
            _flush_files(draft)
        obsolete = temporary.with_name(f"{temporary.name}.obsolete")
        try:
            with lock_path(path) if draft.is_dir() else contextlib.nullcontext():
                if check is not None:
                    check(path)
                _replace_path(path, draft, obsolete)
        finally:
            _remove_path(obsolete)
    finally:
        _remove_path(temporary)


def _replace_path(path: Path, draft: Path, obsolete: Path) -> None:
    """Rename `draft` to `path`; a directory that it replaces is renamed to `obsolete`."""
    previous = _get_previous_path(path)
    if (existing := find_latest_complete(path)).exists():
        check_writable(existing)
        copy_permissions(existing, draft)
    try:
        # No portable call swaps two directories, so the old one is renamed first.
        if draft.is_dir() and path.exists():
            _remove_path(previous)
            path.rename(previous)
        draft.replace(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
            raise
        raise OverwriteError(f"{path} was changed by another process while it was saved") from error
    finally:
        # A rename, since a partly deleted `previous` would later be loaded as the result.
        if previous.exists():
            previous.rename(obsolete if path.exists() else path)


@contextlib.contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Exclude other threads and processes that lock `path`, if the file system has locks."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    lock_file = path.with_name(f".{path.name}.lvdask-lock")
    while True:
        with lock_file.open("ab") as file:
            with contextlib.suppress(OSError):  # Lustre and NFS can be mounted without locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if not os.path.samestat(os.fstat(file.fileno()), lock_file.stat()):
                    continue
            except FileNotFoundError:  # The previous holder has unlinked this file.
                continue
            try:
                yield
            finally:
                lock_file.unlink(missing_ok=True)
            return


def _flush_files(path: Path) -> None:
    # Concurrent calls share the commits of the file system's journal.
    with ThreadPoolExecutor(_FLUSH_THREAD_COUNT) as executor:
        list(executor.map(_flush_file, filter(Path.is_file, walk_tree(path))))


def _flush_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def remove_orphans(directory: Path, prefix: str) -> None:
    """Remove the entries ``{prefix}{get_process_tag()}.*`` of ended processes on this host."""
    for entry in directory.glob(f"{glob.escape(prefix)}*"):
        tag = entry.name.removeprefix(prefix).partition(".")[0]
        if _is_local_tag(tag) and not is_process_alive(tag):
            _remove_path(entry)


def get_process_tag() -> str:
    """Return ``{host hash}-{pid}-{start time}``, which identifies this process."""
    import psutil

    return f"{_hash_hostname()}-{os.getpid()}-{psutil.Process().create_time():.0f}"


def is_process_alive(tag: str) -> bool:
    """Return whether the process of a `get_process_tag` is known to be running on this host."""
    import psutil

    if not _is_local_tag(tag):
        return False
    pid, *start = map(int, tag.split("-")[1:])
    try:
        process = psutil.Process(pid)
        # A restarted container has the same hostname and PID, but another start time.
        is_same_process = not start or abs(process.create_time() - start[0]) < _START_TIME_TOLERANCE
        return is_same_process and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)


def _hash_hostname() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _is_local_tag(tag: str) -> bool:
    return re.fullmatch(f"{_hash_hostname()}(-[0-9]+){{1,2}}", tag) is not None


def check_file_replaceable(path: PathLike) -> Path:
    """Return `path` resolved; raise if it exists and is not a file with `SIGNATURE`."""
    target = resolve_local_path(path)
    if target.is_file():
        check_writable(target)
        with target.open("rb") as file:
            if SIGNATURE.encode() in file.read(4096):
                return target
    if target.exists():
        raise OverwriteError(f"{path} exists and lvdask did not write it: choose another path")
    return target


def _get_previous_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.lvdask-previous")


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
