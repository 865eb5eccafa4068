"""Expansion of paths, glob patterns and URLs into a list of paths."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from lvdask.core.errors import MissingFileError
from lvdask.storage.atomic import PathLike

type Files = PathLike | Sequence[PathLike]


def find_files(files: Files) -> list[str]:
    """Return the absolute paths or URLs named by a path, a pattern, or a list of them.

    A list keeps its order. The matches of a pattern sort naturally, 2 before 10.
    """
    names = [files] if isinstance(files, str | os.PathLike) else list(files)
    if not names:
        raise MissingFileError("the list of files is empty")
    return [path for name in names for path in _expand_pattern(os.fspath(name))]


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return a sort key that compares runs of digits as numbers."""
    return [int(part) if k % 2 else part for k, part in enumerate(re.split(r"([0-9]+)", name))]


def _expand_pattern(name: str) -> list[str]:
    if "://" in name:
        import fsspec

        filesystem, pattern = fsspec.core.url_to_fs(name)
        if "*" not in pattern:  # HTTP may report the directory of a Zarr store as missing
            return [name]
        matches = [filesystem.unstrip_protocol(path) for path in filesystem.glob(pattern)]
    else:
        # Absolute, because workers have their own working directory.
        path = Path(name).expanduser()
        paths = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
        matches = [str(Path(match).absolute()) for match in paths]
    if not matches:
        problem = "matches no file" if glob.has_magic(name) else "does not exist"
        raise MissingFileError(f"{name} {problem}")
    return sorted(matches, key=get_natural_sort_key)
