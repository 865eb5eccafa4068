"""Companion files: those that a file references, such as the data of a detached header."""

import posixpath
import re
from collections.abc import Sequence

from lvdask.io.formats import detect_format, wrap_read_errors
from lvdask.io.sources import Source


def list_with_companions(paths: Sequence[str]) -> list[str]:
    """Return `paths`, each followed by the other files from which its values are read."""
    unique_paths: dict[str, None] = {}
    for path in paths:
        if path not in unique_paths:
            with wrap_read_errors(path):
                unique_paths |= dict.fromkeys([path, *_find_companions(path)])
    return list(unique_paths)


def _find_companions(path: str) -> list[str]:
    format_name = detect_format(path)
    if format_name == "hdf5":
        from lvdask.io.arrays.hdf5 import find_linked_files
        from lvdask.io.particles.gadget import find_snapshot_files

        return find_snapshot_files(path) + find_linked_files(path)
    if format_name == "nrrd":
        from lvdask.io.volumes.nrrd import read_nrrd_header

        return read_nrrd_header(path)[1]
    if format_name == "tiff":
        from lvdask.io.volumes.tiff import open_tiff

        return open_tiff(path).encoding["member_paths"]
    if format_name == "nifti":
        from lvdask.io.volumes.nifti import get_nifti_data_path

        return [get_nifti_data_path(path)]
    if format_name.startswith("vtk") and re.search(
        rb"<VTKFile[^>]*type=.P[A-Z]", Source.from_path(path).read_head(4096)
    ):
        pieces = re.findall(rb'<Piece[^>]*\sSource="([^"]+)"', Source.from_path(path).read_head(-1))
        return [posixpath.join(posixpath.dirname(path), name.decode()) for name in pieces]
    return []
