"""Frames of text, each a header and a declared number of rows, as in LAMMPS dumps and XYZ.

One pass records the byte offsets of all frames, which allows random access afterwards.
"""

import codecs
import collections
import itertools
from collections.abc import Sequence
from typing import IO

import xarray as xr

from lvdask.core.errors import InputError
from lvdask.io.sources import Source
from lvdask.io.tables.text_rows import TextLayout, open_rows

_BLOCK_ROWS = 2**18
MAX_LINE_BYTES = 2**20


def read_nonblank_line(file: IO[bytes]) -> str:
    """Return the next non-blank line, stripped, or "" at the end of the file."""
    while line := file.readline(MAX_LINE_BYTES):
        if text := line.removeprefix(codecs.BOM_UTF8).strip():
            return text.decode(errors="replace")
    return ""


def skip_rows(file: IO[bytes], row_count: int, frame_index: int) -> list[int]:
    """Skip `row_count` lines, and return the byte offsets of their block boundaries."""
    offsets, widths = [file.tell()], set()
    for first_row in range(0, row_count, _BLOCK_ROWS):
        block_rows = min(_BLOCK_ROWS, row_count - first_row)
        boundary_lines = [next(file, b"")]
        if block_rows > 1:
            collections.deque(itertools.islice(file, block_rows - 2), maxlen=0)
            boundary_lines.append(next(file, b""))
        widths |= {len(line.split()) for line in boundary_lines}
        if not boundary_lines[-1] or (len(widths) > 1 and not boundary_lines[-1].endswith(b"\n")):
            raise InputError(
                f"frame {frame_index} is truncated: it has fewer than {row_count:,} atoms"
            )
        offsets.append(file.tell())
    return offsets


def open_frame_columns(
    source: Source, offsets: list[int], row_count: int, names: Sequence[str], kinds: str
) -> dict[str, xr.Variable]:
    """Open the columns of a frame lazily, and check that it has `row_count` rows."""
    columns = open_rows(source, offsets, TextLayout(tuple(names), kinds))
    if (actual_count := columns[names[0]].size) != row_count:
        raise InputError(f"a frame declares {row_count:,} atoms, but has {actual_count:,}")
    return columns
