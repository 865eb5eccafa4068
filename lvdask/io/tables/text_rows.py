"""Block-wise parsing of text rows with Arrow, for tables, LAMMPS dumps and XYZ files."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import dask
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import xarray as xr

from lvdask.core.errors import InputError
from lvdask.datamodel.integers import EXACT_FLOAT_LIMIT, choose_nullable_dtype, get_fill_attrs
from lvdask.datamodel.missing import compute_finite_range
from lvdask.datamodel.particles import DIM
from lvdask.datamodel.positions import IDENTIFIER_NAME
from lvdask.io.blocks import Arrays, BlockReader, from_blocks, read_cached_block
from lvdask.io.formats import wrap_read_errors
from lvdask.io.sources import Source
from lvdask.io.tables.text_headers import (
    COMMENT_PATTERN,
    MISSING_MARKERS,
    NUMBER_PATTERNS,
    RowFormat,
)
from lvdask.parallel.scheduling import compute_with_progress

logger = logging.getLogger(__name__)

BLOCK_BYTES = 16 * 2**20
QUOTED_CELL = rb'(?<![^\n,;\t|])"(?:[^"]|""){0,4096}+"(?![^\r\n,;\t|])'
_MAX_FIXED_WIDTH = 64
_PROBE_BYTES = 2**12
_PROBE_ROWS = 64
_DATE_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y")
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S")
_CELL_PADDING = ' \t"\u00a0'
# Names that identify the particles of a long table, besides those of `IDENTIFIER_NAME`.
_TRACK_NAME = re.compile(r"(?i)particle([\W_]?identifier)?|(track|trajectory)(id)?")
_NOTATION_PREFIX = "\0notation:"
"""With a column's name, the key under which a parsed block holds its `_Notation`."""


@dataclasses.dataclass(frozen=True)
class TextLayout:
    """The columns and syntax of the rows. The delimiter ``" "`` matches any run of whitespace."""

    names: tuple[str, ...]
    kinds: str
    """For each column NumPy's ``f``, ``i`` or ``O`` (text), ``s`` for stripped text, ``t`` for
    numbers or ISO dates, or ``?`` to infer the type from its values."""
    delimiter: str = " "
    decimal: str = "."
    header: bytes = b""
    """The header line, skipped wherever it recurs, as in concatenated files."""
    row_format: RowFormat | None = None
    """Distinguishes comments from rows that begin with a comment mark."""
    may_have_labels: bool = False
    """Whether the first column may hold labels such as ``#12``, even among numbers."""


class _Notation(NamedTuple):
    """How the integers of an identifier column are written in one block."""

    min_width: int = sys.maxsize
    """The length of the shortest cell."""
    max_padded_width: int = 0
    """The length of the longest cell with a leading zero."""
    has_decimal_mark: bool = False


class _ColumnStatistics(NamedTuple):
    dtype: np.dtype
    low: float
    high: float
    longest: str = ""
    missing_count: int = 0
    """The number of missing integers."""
    notation: _Notation = _Notation()


def open_rows(source: Source, offsets: Sequence[int], layout: TextLayout) -> dict[str, xr.Variable]:
    """Return the columns of the rows in the blocks that the byte `offsets` delimit, lazily.

    All rows are read once, to count them and to find each column's type. The encoding ``range``
    of a column of numbers holds its lowest and highest finite value.
    """

    def create_readers(layout: TextLayout) -> list[BlockReader]:
        spans = itertools.pairwise(offsets)
        return [functools.partial(_read_block, source, *span, layout) for span in spans]

    reads = create_readers(layout)
    if len(reads) == 1:
        block_statistics: Sequence[Any] = [_compute_block_statistics(reads[0])]
    else:
        calls = [dask.delayed(_compute_block_statistics)(read) for read in reads]
        block_statistics = compute_with_progress("reading text", *calls)
    nonempty = [k for k, (count, _) in enumerate(block_statistics) if count]
    if not nonempty:
        raise InputError("there are no particles")
    statistics = {name: [block_statistics[k][1][name] for k in nonempty] for name in layout.names}
    kinds = "".join(
        "s" if _has_mixed_padding(statistics[name]) else kind
        for name, kind in zip(layout.names, layout.kinds, strict=True)
    )
    if kinds != layout.kinds:
        logger.info("%s: identifiers with mixed zero padding are read as text", source.path)
        return open_rows(source, offsets, dataclasses.replace(layout, kinds=kinds))
    columns = {name: _merge_statistics(name, blocks) for name, blocks in statistics.items()}
    # A block in which a text column is empty cannot infer the type, so it is set explicitly.
    kinds = "".join(
        "O"
        if columns[name].dtype == object and any(b.dtype != object for b in statistics[name])
        else kind
        for name, kind in zip(layout.names, layout.kinds, strict=True)
    )
    reads = create_readers(dataclasses.replace(layout, kinds=kinds))
    arrays = from_blocks(
        [reads[k] for k in nonempty],
        dict.fromkeys(columns, tuple(block_statistics[k][0] for k in nonempty)),
        {name: np.empty(0, _choose_storage_dtype(column)) for name, column in columns.items()},
    )
    return {
        name: xr.Variable(
            DIM,
            arrays[name],
            get_fill_attrs(column.dtype, column.missing_count > 0),
            {"range": (column.low, column.high)},
        )
        for name, column in columns.items()
    }


def _choose_storage_dtype(column: _ColumnStatistics) -> np.dtype | str:
    # Saving variable-width strings would load the whole column to find the maximum length.
    is_short = column.dtype == object and len(column.longest) <= _MAX_FIXED_WIDTH
    return f"U{len(column.longest) or 1}" if is_short else column.dtype


def _compute_block_statistics(read: BlockReader) -> tuple[int, dict[str, _ColumnStatistics]]:
    columns, row_count, arrays = {}, 0, read_cached_block(read)
    for name, values in arrays.items():
        if name.startswith(_NOTATION_PREFIX):
            continue
        row_count = len(values)
        values = np.ma.compressed(values) if np.ma.isMaskedArray(values) else values
        low, high = (
            compute_finite_range(values) if values.dtype.kind in "biuf" else (np.inf, -np.inf)
        )
        longest = max(values, key=len, default="") if values.dtype == object else ""
        notation = _Notation(*arrays.get(_NOTATION_PREFIX + name, ()))
        columns[name] = _ColumnStatistics(
            values.dtype, low, high, longest, row_count - len(values), notation
        )
    return row_count, columns


def _has_mixed_padding(blocks: list[_ColumnStatistics]) -> bool:
    """Return whether distinct cells, such as 007 and 07, may parse to the same integer."""
    min_width = min(block.notation.min_width for block in blocks)
    return any(block.notation.max_padded_width > min_width for block in blocks)


def _is_identifier(name: str) -> bool:
    return bool(IDENTIFIER_NAME.fullmatch(name) or _TRACK_NAME.fullmatch(name))


def _merge_statistics(name: str, blocks: list[_ColumnStatistics]) -> _ColumnStatistics:
    low, high = min(block.low for block in blocks), max(block.high for block in blocks)
    texts = [block.longest for block in blocks if block.dtype == object]
    if texts and low <= high:
        raise InputError(f"the column {name!r} holds numbers, and also {texts[0]!r}")
    missing_count = sum(block.missing_count for block in blocks)
    # A block in which the column is empty does not determine its dtype.
    dtypes = {block.dtype for block in blocks if block.low <= block.high or not block.missing_count}
    dtype = np.result_type(*dtypes or [np.float64])
    if dtypes == {np.dtype(np.int64), np.dtype(np.uint64)} and low >= 0:
        dtype = np.dtype(np.uint64)
    elif dtype.kind == "f" and _is_identifier(name):
        integer_blocks = [block for block in blocks if block.dtype.kind in "iu"]
        if any(max(-block.low, block.high) >= EXACT_FLOAT_LIMIT for block in integer_blocks):
            raise InputError(
                f"no 64-bit integer holds the column {name!r}, from {low:g} to {high:g}, and "
                "float64 would round its identifiers above 2**53"
            )
    has_decimal_mark = any(block.notation.has_decimal_mark for block in blocks)
    if (missing_count or has_decimal_mark) and dtype.kind in "biu":
        dtype = choose_nullable_dtype(dtype, max(-low, high))
    return _ColumnStatistics(dtype, low, high, max(texts, key=len, default=""), missing_count)


def _read_block(source: Source, start: int, stop: int, layout: TextLayout) -> Arrays:
    with wrap_read_errors(source.path), source.open() as file:
        file.seek(start)
        data = file.read(stop - start)
        if len(data) < stop - start:
            raise InputError("the file was truncated after it was opened")
        try:
            data = _normalise_text(data, layout)
            return _parse_block(data, layout)
        except _ParseError as error:
            text, problem = error.args
            cell_character = rf'[^\n\r\t "{layout.delimiter}]'
            match = re.search(
                f"(?<!{cell_character}){re.escape(text)}(?!{cell_character})".encode(), data
            )
            line_number = 1 + data.count(b"\n", 0, match.start() if match else 0)
            file.seek(0)
            for offset in range(0, start, BLOCK_BYTES):
                line_number += file.read(min(BLOCK_BYTES, start - offset)).count(b"\n")
            raise InputError(f"line {line_number}: {text[:80]!r} {problem}") from None


class _ParseError(Exception):
    """An invalid row or cell. The arguments are its text and a description of the problem."""


def _normalise_text(data: bytes, layout: TextLayout) -> bytes:
    """Blank out comment and header lines, and collapse whitespace if it is the delimiter."""

    def drop_comment(match: re.Match[bytes]) -> bytes:
        if not match[0].startswith(b"\n"):
            return match[0]  # a quoted cell, whose lines are not comments
        line, row_format = match[0][1:].decode(errors="replace").rstrip("\r"), layout.row_format
        if row_format and not row_format.is_comment(line):
            return match[0]
        if row_format and layout.may_have_labels and row_format.is_marked_row(line):
            raise _ParseError(
                line,
                "may be a row or a comment: remove the mark to keep the row, or put a space "
                "after the mark to skip it",
            )
        return b"\n"

    comment = rf'\n[ \t]*"?{COMMENT_PATTERN}[^\n]*'.encode()
    has_mark = any(mark in data for mark in (b"#", b"%", b"/", b"!"))
    if has_mark and re.search(comment, b"\n" + data):
        pattern = comment + b"|" + QUOTED_CELL if b'"' in data else comment
        data = re.sub(pattern, drop_comment, b"\n" + data)[1:]
    if layout.header and max(layout.header) in data:  # a one-byte search is much faster
        data = data.replace(b"\n" + layout.header, b"\n").removeprefix(layout.header)
    if layout.delimiter != " ":
        return data
    text = np.frombuffer(data.replace(b"\t", b" ").replace(b"\r", b" "), np.uint8)
    # First the blanks that follow a blank or a line's start, then those that end a line.
    for is_leading in (True, False):
        is_redundant = text == 32
        if is_leading:
            is_redundant[1:] &= text[:-1] <= 32
        else:
            is_redundant[:-1] &= text[1:] == 10
        text = text[~is_redundant] if is_redundant.any() else text
    return text.tobytes()


def _parse_block(data: bytes, layout: TextLayout) -> Arrays:
    kinds = dict(zip(layout.names, layout.kinds, strict=True))
    identifiers = [name for name, kind in kinds.items() if kind in "i?" and _is_identifier(name)]
    text_columns = [name for name, kind in kinds.items() if kind in "Os"]
    table = _parse_csv(data, layout, text_columns + identifiers)
    columns = dict(zip(kinds, table.columns, strict=True))
    if layout.row_format and b'"' in data:
        _check_quotes_closed(table, layout.row_format)
    columns |= _reparse_rounded_integers(data, layout, columns)
    notations = {}
    for name, kind in kinds.items():
        if name in identifiers:
            columns[name], notation = _parse_identifiers(columns[name], name, kind, layout.decimal)
            notations[_NOTATION_PREFIX + name] = np.array(notation)
        else:
            columns[name] = _convert_column(columns[name], name, kind, layout.decimal)
    if all(column.null_count for column in columns.values()):
        # A row of only delimiters is blank, while one such as "NA,NA" is a row of missing values.
        blank_row = rf'\n[ \t"{layout.delimiter}]+(?=[\r\n])'.encode()
        without_blank_rows, blank_count = re.subn(blank_row, b"\n", b"\n" + data + b"\n")
        if blank_count:
            return _parse_block(without_blank_rows[1:], layout)
    return {name: _to_numpy(column, kinds[name]) for name, column in columns.items()} | notations


def _parse_identifiers(
    column: pa.ChunkedArray, name: str, kind: str, decimal: str
) -> tuple[pa.ChunkedArray, _Notation]:
    """Parse a column of identifiers without passing through float64, which would round them."""
    text, has_decimal_mark = column, False
    if (values := _cast_integers(text)) is None:
        text = _strip_cells(column)
        values = _cast_integers(text)
    if values is None:
        if not pc.all(pc.match_substring_regex(text, f"^(?:{NUMBER_PATTERNS[decimal]})$")).as_py():
            return _convert_column(column, name, kind, decimal), _Notation()
        digits = pc.replace_substring_regex(text, rf"([0-9])[{decimal}]0*$", r"\1")
        values = _convert_column(digits, name, kind, decimal)
        if pa.types.is_floating(values.type):
            long_integers = digits.filter(pc.match_substring_regex(digits, "^[-+]?[0-9]{16,}$"))
            if _get_magnitude(long_integers.cast(pa.float64())) >= EXACT_FLOAT_LIMIT:
                raise InputError(
                    f"the column {name!r} mixes integers above 2**53 with other numbers, so "
                    "float64 would round its identifiers"
                )
        if not pa.types.is_integer(values.type):
            return values, _Notation()
        text, has_decimal_mark = digits, not digits.equals(text)
    if values.null_count == len(values):
        return values, _Notation()
    # Only cells that begin with 0 or a sign sort before "1", which saves matching the others.
    candidates = text.filter(pc.less(text, "1"))
    padded = candidates.filter(pc.match_substring_regex(candidates, "^[-+]?0[0-9]"))
    min_width = pc.min(pc.binary_length(text)).as_py()
    max_padded_width = pc.max(pc.binary_length(padded)).as_py() or 0
    return values, _Notation(min_width, max_padded_width, has_decimal_mark)


def _cast_integers(text: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Return `text` as int64 or uint64, or None if neither holds all cells."""
    for integer_type in (pa.int64(), pa.uint64()):
        with contextlib.suppress(pa.ArrowInvalid):
            text[:_PROBE_ROWS].cast(integer_type)  # a failing cast is slow, and visits all cells
            return text.cast(integer_type)
    return None


def _strip_cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Strip padding from each cell, and replace the markers of missing values with null."""
    text = pc.utf8_trim(column, _CELL_PADDING)
    return pc.if_else(pc.is_in(text, pa.array(MISSING_MARKERS)), None, text)


def _check_quotes_closed(table: pa.Table, row_format: RowFormat) -> None:
    """Reject a quoted cell that contains whole rows, which Arrow would read as one value."""
    for column in table.columns:
        if pa.types.is_string(column.type):
            for cell in column.filter(pc.match_substring(column, "\n")).to_pylist():
                first_line, *other_lines = cell.splitlines()
                if any(map(row_format.is_row, other_lines)):
                    raise _ParseError(first_line, "begins with a quote that its row does not close")


def _reparse_rounded_integers(
    data: bytes, layout: TextLayout, columns: dict[str, pa.ChunkedArray]
) -> dict[str, pa.ChunkedArray]:
    """Return as text the integer columns that Arrow has rounded to float64, as it does uint64."""
    names = [
        name
        for name, kind in zip(layout.names, layout.kinds, strict=True)
        if kind in "i?"
        and pa.types.is_floating(columns[name].type)
        and _get_magnitude(columns[name]) >= EXACT_FLOAT_LIMIT
    ]
    # The first rows exclude large floats, such as masses in grams, without a second full parse.
    if names and b'"' not in (head := data[: data.find(b"\n", _PROBE_BYTES) + 1 or None]):
        first_rows = _parse_csv(head, layout, names)
        float_mark = f"[{layout.decimal}]|[0-9][eE]"
        names = [
            n
            for n in names
            if not pc.any(pc.match_substring_regex(first_rows[n], float_mark)).as_py()
        ]
    table = _parse_csv(data, layout, names) if names else {}
    return {name: table[name] for name in names}


def _get_magnitude(column: pa.ChunkedArray) -> float:
    low, high = compute_finite_range(column.to_numpy())
    return max(-low, high)


def _parse_csv(data: bytes, layout: TextLayout, text_columns: Sequence[str]) -> pa.Table:
    invalid_rows = []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(f' \t"{layout.delimiter}'):
            invalid_rows.append(row)
        return "error" if invalid_rows else "skip"

    try:
        return pyarrow.csv.read_csv(
            pa.py_buffer(data or b"\n"),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 2, column_names=layout.names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=layout.delimiter, invalid_row_handler=handle_invalid_row
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(text_columns, pa.string()),
                null_values=MISSING_MARKERS,
                true_values=["True", "TRUE", "true"],
                false_values=["False", "FALSE", "false"],
                decimal_point=layout.decimal,
            ),
        )
    except pa.ArrowInvalid:
        if not invalid_rows:
            raise
        problem = (
            f"has {invalid_rows[0].actual_columns} values, where the rows have {len(layout.names)}"
        )
        raise _ParseError(invalid_rows[0].text, problem) from None


def _convert_column(column: pa.ChunkedArray, name: str, kind: str, decimal: str) -> pa.ChunkedArray:
    """Convert a column to `kind`, including numbers in notations that Arrow does not parse."""
    if pa.types.is_binary(column.type):
        raise InputError(f"the column {name!r} is not UTF-8 text: save the file as UTF-8")
    if pa.types.is_temporal(column.type):
        is_date = kind == "t" and not pa.types.is_time(column.type)
        return column.cast(pa.timestamp("us") if is_date else pa.string())
    if not pa.types.is_string(column.type) or kind == "O":
        return column
    present = _strip_cells(column)
    if kind == "s":
        return present
    has_years = kind == "t" and pc.all(pc.match_substring_regex(present, r"\d{4}")).as_py()
    if has_years and (dates := _parse_dates(present)) is not None:
        return dates
    is_number = pc.match_substring_regex(present, f"^(?:{NUMBER_PATTERNS[decimal]})$")
    if pc.all(is_number, min_count=0).as_py():
        digits = pc.replace_substring_regex(present, f"[^-+−0-9a-zA-Z{decimal}]", "")
        for old, new in ((decimal, "."), ("−", "-"), ("+", ""), ("D", "e"), ("d", "e")):
            digits = pc.replace_substring(digits, old, new)
        if pc.all(pc.match_substring_regex(digits, "^-?[0-9]+$")).as_py():
            if (integers := _cast_integers(digits)) is not None:
                return integers
            if _is_identifier(name):
                return digits
        return digits.cast(pa.float64())
    # Accounting notation, (3.5) and 3.5-, counts as numeric, so that it is reported.
    number_pattern = rf"^\(?(?:{'|'.join(NUMBER_PATTERNS.values())})[-)]?$"
    if kind != "?" or pc.mean(pc.match_substring_regex(present, number_pattern)).as_py() >= 0.5:
        invalid = present.filter(pc.invert(is_number))
        non_dates = invalid.filter(
            pc.invert(pc.match_substring_regex(invalid, r"^\d{4}-\d\d-\d\d"))
        )
        value = (non_dates if kind == "t" and len(non_dates) else invalid)[0].as_py()
        problem = f"is not a number with {decimal!r} as decimal mark, in the column {name!r}"
        raise _ParseError(value, problem + ", nor are all dates like 2024-01-31" * (kind == "t"))
    text = pc.utf8_trim(column, _CELL_PADDING)
    return pc.if_else(pc.equal(text, ""), None, text)


def _parse_dates(text: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Return timestamps if all cells have one of the unambiguous formats, or else None."""
    for date_format, time_format in itertools.product(_DATE_FORMATS, _TIME_FORMATS):
        with contextlib.suppress(pa.ArrowInvalid):
            return pc.strptime(text, date_format + time_format, "us")
    return None


def _to_numpy(column: pa.ChunkedArray, kind: str) -> np.ndarray:
    if pa.types.is_string(column.type):
        return column.fill_null("").to_numpy()
    if pa.types.is_timestamp(column.type):
        return column.to_numpy()
    if kind not in "ft" and column.null_count == len(column):
        return np.ma.masked_array(np.zeros(len(column), np.int64), True)
    if kind not in "ft" and column.null_count and pa.types.is_integer(column.type):
        return np.ma.masked_array(column.fill_null(0).to_numpy(), column.is_null().to_numpy())
    if column.null_count or kind in "ft":
        column = column.cast(pa.float64(), safe=False)
    return column.to_numpy()
