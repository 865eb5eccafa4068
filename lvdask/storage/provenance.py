"""Deciding whether a directory holds a result of lvdask and nothing else."""

import json
import re
from pathlib import Path
from typing import Any

HEADER_ATTRIBUTE = "lvdask"

_SIGNATURE_KEY = "written_by"
_IGNORED_NAMES = {".zattrs", ".zgroup", ".zmetadata", ".zarray", ".DS_Store", "Thumbs.db"}
_CHUNK_NAME = re.compile(r"[0-9]+(\.[0-9]+)*")


def read_header(directory: Path) -> dict[str, Any] | None:
    """Return the header of a result, or None if `directory` has none."""
    try:
        header = json.loads(json.loads((directory / ".zattrs").read_bytes())[HEADER_ATTRIBUTE])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return header if isinstance(header, dict) and "format" in header else None


def count_entries(directory: Path) -> dict[str, int]:
    """Return the entries of a directory, with the number of chunk files of each array.

    Zarr reads a missing chunk as the fill value, so only a count reveals an incomplete copy.
    """
    return {
        entry.name: sum(1 for _ in entry.glob("[0-9]*")) if (entry / ".zarray").exists() else 0
        for entry in sorted(directory.iterdir())
        if entry.name not in _IGNORED_NAMES
    }


def write_signature(directory: Path) -> None:
    """Mark the consolidated metadata as written by lvdask.

    xarray copies attributes, and so the header, into derived stores. It does not copy this key,
    and drops it when it modifies the store in place.
    """
    path = directory / ".zmetadata"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {_SIGNATURE_KEY: "lvdask"}))


def is_rewritten(directory: Path, header: dict[str, Any]) -> bool:
    """Return whether another program wrote the consolidated metadata of a store with a header."""
    try:
        metadata = json.loads((directory / ".zmetadata").read_bytes())
    except (OSError, ValueError):
        return False
    return header["format"] > 1 and _SIGNATURE_KEY not in metadata


def find_foreign_content(path: Path, is_part: bool = False) -> str | None:
    """Return why an existing `path` must not be replaced, or None if it may be."""
    if path.is_dir() and not any(path.iterdir()):
        return None
    if (header := read_header(path)) is None:
        return "exists and lvdask did not write it"
    names = set(count_entries(path))
    added = names - set(header.get("entries", ()))
    array_names = {name for name in names - added if (path / name / ".zarray").exists()}
    array_files = [file for name in array_names for file in (path / name).iterdir()]
    array_files = [file for file in array_files if file.name not in _IGNORED_NAMES]
    added |= {f"{f.parent.name}/{f.name}" for f in array_files if not _CHUNK_NAME.fullmatch(f.name)}
    if added:
        return f"holds {', '.join(sorted(added))}, which lvdask did not write"
    if is_rewritten(path, header) or not (path / ".zmetadata").exists():
        return "has the attributes of a result, but lvdask did not write it in its present state"
    part_names = sorted(names - array_names)
    # xarray does not copy parts, so a store that has or is one was not derived from a result.
    may_be_derived = not (is_part or part_names)
    if header["format"] == 1 and _has_newer_array(path, array_names, may_be_derived):
        return (
            "has arrays that are newer than its format 1 header, as if lvdask did not write it "
            "(delete it if it is a copy of a result)"
        )
    for name in part_names:
        if reason := find_foreign_content(path / name, is_part=True):
            return f"has the part {name}, which {reason}"
    return None


def _has_newer_array(directory: Path, array_names: set[str], may_be_derived: bool) -> bool:
    """Return whether modification times suggest that xarray wrote arrays of a format 1 store.

    Format 1 has no signature, and xarray's copy of a result has the same bytes. However, lvdask
    wrote the header last, and xarray writes it first. An array with files both older and newer
    than the header was modified in place. One that is entirely newer was derived, or copied.
    """
    header_time = (directory / ".zattrs").stat().st_mtime_ns
    for name in array_names:
        files = [directory / name / ".zarray", *(directory / name).glob("[0-9]*")]
        times = [file.stat().st_mtime_ns for file in files]
        if max(times) > header_time and (may_be_derived or min(times) < header_time):
            return True
    return False
