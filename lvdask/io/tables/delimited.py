"""CSV and other delimited text tables."""

import codecs
import collections
import dataclasses
import re

import xarray as xr
from charset_normalizer import from_bytes

from lvdask.core.errors import InputError
from lvdask.io.sources import Source
from lvdask.io.tables.text_headers import (
    KeyFinder,
    detect_decimal_mark,
    detect_header,
    detect_row_format,
    get_default_names,
)
from lvdask.io.tables.text_rows import BLOCK_BYTES, QUOTED_CELL, TextLayout, open_rows

_SAMPLE_BYTES = 2**18
_MAX_LINE_BYTES = 2**20
_LAST_LINE_BYTES = 2**14
_RECORD = re.compile(rb"((?:%b|[^\n])*+)\n" % QUOTED_CELL)
_TOTAL = re.compile(r'(?i)[\s",;|]*((grand )?totals?|sum|average|mean):?[\s",;|]')


def open_text_table(
    path: str, decimal: str | None, find_keys: KeyFinder, key_kind: str
) -> xr.Dataset:
    """Open a text table lazily. The encoding ``preamble`` holds the text above its first row.

    The columns that `find_keys` returns identify the header, and are parsed as `key_kind`, which
    is one of `TextLayout.kinds`.
    """
    source = _to_utf8(Source.from_path(path))
    with source.open() as file:
        start = len(codecs.BOM_UTF8) * (file.read(3) == codecs.BOM_UTF8)
        file.seek(start)
        raw_lines = _split_records(file.read(_SAMPLE_BYTES) + file.readline(_MAX_LINE_BYTES))
        lines = [line.decode(errors="replace").rstrip("\r") for line in raw_lines]
        row_format = detect_row_format(lines)
        header = detect_header(lines, row_format, find_keys)
        default_names = get_default_names(row_format.width)
        names = [name or default for name, default in zip(header.names, default_names, strict=True)]
        if duplicates := [name for name, count in collections.Counter(names).items() if count > 1]:
            raise InputError(f"two columns are named {duplicates[0]!r}")
        keys = find_keys(names) or ()
        first_row_index, size = header.first_row_index, source.get_size()
        may_have_labels = names[0] not in keys
        if may_have_labels and header.line_index is not None:
            skipped = range(header.line_index + 1, first_row_index)
            marked = (index for index in skipped if row_format.is_marked_row(lines[index]))
            first_row_index = next(marked, first_row_index)
        offsets = [start + sum(len(line) + 1 for line in raw_lines[:first_row_index])]
        while offsets[-1] < size:
            file.seek(min(offsets[-1] + BLOCK_BYTES, size))
            file.readline(_MAX_LINE_BYTES)
            offsets.append(file.tell())
        file.seek(max(size - _LAST_LINE_BYTES, offsets[0]))
        tail = file.read().rstrip(f" \t\r\n{row_format.delimiter}".encode())
    layout = TextLayout(
        tuple(names),
        "".join(key_kind if name in keys else "?" for name in names),
        row_format.delimiter,
        decimal or detect_decimal_mark(lines, first_row_index, row_format),
        b"" if header.line_index is None else raw_lines[header.line_index].rstrip(b"\r"),
        row_format,
        may_have_labels,
    )
    columns = open_rows(source, offsets, layout)
    total = _TOTAL.match(tail.rpartition(b"\n")[2].decode(errors="replace"))
    if total and sum(line.startswith(total[0]) for line in lines[first_row_index:]) <= 1:
        raise InputError(f"the last row begins {total[1]!r}, and would count as data: remove it")
    for name, label, unit in zip(names, header.names, header.units, strict=True):
        low, high = columns[name].encoding["range"]
        if not label and low > high and columns[name].dtype.kind == "f":
            del columns[name]  # the result of a delimiter at the end of each row
        elif unit:
            columns[name].attrs["units"] = unit
    table = xr.Dataset(columns)
    table.encoding["preamble"] = "\n".join(lines[:first_row_index])
    return table


def _split_records(sample: bytes) -> list[bytes]:
    """Split at line feeds, except at those inside a quoted cell."""
    if b'"' not in sample:
        return sample.split(b"\n")
    return [match[1] for match in _RECORD.finditer(sample + b"\n")]


def _to_utf8(source: Source) -> Source:
    head = source.read_head(_SAMPLE_BYTES).rstrip(bytes(range(0x80, 0x100)))  # no partial character
    match = from_bytes(
        head, cp_isolation=["ascii", "utf_8", "utf_16", "cp1252"], threshold=1
    ).best()
    if match is None:
        raise InputError("the file is of no known format, and is not UTF-8 text")
    if match.encoding in ("ascii", "utf_8") and b"\n" in head:
        return source
    return dataclasses.replace(source, encoding=match.encoding.replace("ascii", "utf_8"))
