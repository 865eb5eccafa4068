"""Access permissions of outputs: a replacement is as private as the output that it replaces."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

from lvdask.core.errors import OverwriteError

_ACL_ATTRIBUTES = ("system.posix_acl_access", "system.posix_acl_default")


def walk_tree(path: Path) -> Iterator[Path]:
    """Yield `path` and all entries below it, without following symbolic links."""
    yield path
    for parent, directory_names, file_names in os.walk(path):
        yield from (Path(parent, name) for name in (*directory_names, *file_names))


def check_writable(path: Path) -> None:
    """Raise `OverwriteError` if `path`, or an entry below it, is write-protected.

    A rename needs no permission on the renamed entry, so it would bypass the protection.
    """
    for entry in walk_tree(path) if path.exists() else ():
        mode = entry.lstat().st_mode
        if not stat.S_ISLNK(mode) and not (mode & stat.S_IWUSR and os.access(entry, os.W_OK)):
            raise OverwriteError(
                f"{entry} is write-protected, so {path.name} is not replaced: "
                "make it writable, or choose another path"
            )


def create_work_directory(directory: Path, output: Path) -> None:
    """Create a directory for the intermediate data of `output`, unless it exists.

    If `output` exists, the directory is private. The exception is an output directory that other
    users may write, whose permissions it takes: workers may run under their user IDs.
    """
    directory.parent.mkdir(parents=True, exist_ok=True)
    try:
        status = output.stat()
    except FileNotFoundError:
        directory.mkdir(exist_ok=True)
        return
    directory.mkdir(mode=0o700, exist_ok=True)
    if stat.S_ISDIR(status.st_mode) and status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        with contextlib.suppress(FileNotFoundError):  # A concurrent save has renamed `output`.
            _copy_entry_permissions(output, directory)
    else:
        _set_mode(directory, 0o700 | directory.stat().st_mode & stat.S_ISGID)


def copy_permissions(source: Path, target: Path) -> None:
    """Give `target` and the entries below it the permissions of their counterparts in `source`.

    An entry without a counterpart takes those of another entry of its type in `source`.
    """
    if source.is_dir() == target.is_dir():
        _copy_entry_permissions(source, target)
    if not (source.is_dir() and target.is_dir()):
        return
    default_file = next((entry for entry in walk_tree(source) if entry.is_file()), None)
    for entry in target.iterdir():
        counterpart = source / entry.name
        if counterpart.exists() and counterpart.is_dir() == entry.is_dir():
            copy_permissions(counterpart, entry)
            continue
        for new_entry in walk_tree(entry):
            if template := source if new_entry.is_dir() else default_file:
                _copy_entry_permissions(template, new_entry)


def restrict_permissions(source: Path, file: Path) -> None:
    """Give a new `file` the group and ACL of the output `source`, and no access that it denies."""
    mode = stat.S_IMODE(file.stat().st_mode)
    _copy_entry_permissions(source, file)
    source_mode = file.stat().st_mode
    if source.is_dir():
        # Reading a result requires search permission on its directory, and readable files.
        source_mode &= (source_mode & 0o111) * 0o7
        for entry in filter(Path.is_file, source.iterdir()):
            source_mode &= entry.stat().st_mode
    _set_mode(file, mode & (source_mode | stat.S_IRWXU))


def _copy_entry_permissions(source: Path, target: Path) -> None:
    expected, actual = source.stat(), target.stat()
    mode = stat.S_IMODE(expected.st_mode)
    if expected.st_gid != actual.st_gid:
        try:
            os.chown(target, -1, expected.st_gid)
        except OSError:  # The new group must get no more access than other users had.
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if expected.st_uid != actual.st_uid:
        with contextlib.suppress(OSError):  # Only root may change the owner.
            os.chown(target, expected.st_uid, -1)
    if sys.platform == "linux":
        for attribute in _ACL_ATTRIBUTES:
            with contextlib.suppress(OSError):  # Inherited from the parent directory, if present.
                os.removexattr(target, attribute)
            with contextlib.suppress(OSError):
                os.setxattr(target, attribute, os.getxattr(source, attribute))
    _set_mode(target, mode)


def _set_mode(path: Path, mode: int) -> None:
    if stat.S_IMODE(path.stat().st_mode) != mode:
        # FAT and some network file systems have one fixed mode, and reject chmod.
        with contextlib.suppress(PermissionError):
            path.chmod(mode)
