"""Detecting the delimiter, header, first row and decimal mark in the first lines of a table."""

import collections
import csv
import dataclasses
import itertools
import re
from collections.abc import Callable, Sequence

from lvdask.core.errors import InputError
from lvdask.datamodel.positions import split_unit

_NANS = [sign + nan for sign in ("", "+", "-") for nan in ("nan", "NaN", "NAN", "Nan")]
MISSING_MARKERS = (
    "",
    "NA",
    "<NA>",
    "N/A",
    "n/a",
    "#N/A",
    "null",
    "NULL",
    "None",
    "-",
    "--",
    "?",
    *_NANS,
)
# A spreadsheet's error values begin like a comment.
COMMENT_PATTERN = r"(?:#(?!N/A|DIV/0|VALUE!|NUM!|REF!|NULL!|NAME\?)|%|//|!)"

type KeyFinder = Callable[[list[str]], Sequence[str] | None]
"""Given the names of all columns, returns those that the caller requires, or None if absent."""

_SAMPLE_ROWS = 50
_MAX_AMBIGUOUS_WIDTH = 8
# In order of preference: a comma can also be a decimal mark, and a blank can be padding.
_DELIMITERS = "\t;| ,"
_GROUP_SPACES = "\u00a0\u202f"
NUMBER_PATTERNS = {
    decimal: rf"[-+−]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group} '’{_GROUP_SPACES}][0-9]{{3}})+)"
    rf"(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eEdD][-+]?[0-9]+)?|[-+]?(?i:inf(?:inity)?)"
    for decimal, group in (".,", ",.")
}
"""For each decimal mark, a regular expression for a number, grouped digits included."""
_NUMBER = {mark: re.compile(pattern) for mark, pattern in NUMBER_PATTERNS.items()}
_COMMENT = re.compile(rf'\s*"?{COMMENT_PATTERN}+(\s*)')
_DATE = re.compile(r"\d{1,4}(([-/.])\d{1,2}\2|[- ][A-Z][a-z]{2}[- ])\d{1,4}([ T]\d[\d:.+Z-]*)?")
_UNIT = re.compile(
    r"[(\[].*[)\]]|.*[/^°%²³].*|-|[nµμumcdhkMG]?(m|s|g|pc|yr|Pa|eV|Hz|[JNVWAKl])[23]?|"
    r"(?i:deg\w*|rad|sec(onds?)?|min|h|days?|d?bar|psu|ppm|px|erg|msun|counts?|n/a|none|unitless|met(er|re)s?|a\.u\.)"
)
_ROW_LABEL_NAME = re.compile(r"(?i)id|name|label|sample|index|time|date")
# Source Extractor names each column in a comment of its own, as in "#   2 X_IMAGE".
_COLUMN_COMMENT = re.compile(r"#\s+(\d+) +([A-Z][A-Z0-9_]+)\b")
_COMMON_NAME = re.compile(r"(?i)[xyzt]|id|mass|time")


@dataclasses.dataclass(frozen=True)
class RowFormat:
    """The delimiter and the column types of a table."""

    delimiter: str
    is_numeric: tuple[bool, ...]
    """For each column, whether it holds numbers or dates."""

    @property
    def width(self) -> int:
        """The number of columns."""
        return len(self.is_numeric)

    def is_comment(self, line: str) -> bool:
        """Return whether `line` is a comment, and not a row with a label such as ``#12``."""
        if not (match := _COMMENT.match(line)):
            return False
        is_quoted = '"' in match[0]
        if self.is_numeric[0] or (match[1] and not is_quoted):
            return True
        cells = split_cells(line, self.delimiter)
        has_values = any(map(_is_value, itertools.compress(cells, self.is_numeric)))
        return len(cells) != self.width or not (has_values or self._has_row_cells(line))

    def is_marked_row(self, line: str) -> bool:
        """Return whether a comment such as ``#12,0.5,1.5`` may be a row with the label ``#12``."""
        match = _COMMENT.match(line)
        if not match or (match[1] and '"' not in match[0]):
            return False
        label, *cells = split_cells(line, self.delimiter)
        value = _COMMENT.sub("", label, count=1)
        is_label = value.isdecimal() or not _is_value(value)
        is_complete = self._has_row_cells(line, first_column=1)
        return is_label and is_complete and _count_values(cells) > 0

    def is_row(self, line: str) -> bool:
        """Return whether `line` has a number or a missing value in each numeric column."""
        return not self.is_comment(line) and self._has_row_cells(line)

    def _has_row_cells(self, line: str, first_column: int = 0) -> bool:
        cells = split_cells(line, self.delimiter)
        if len(cells) != self.width or set(cells) <= {"", "-", "--"}:
            return False
        pairs = zip(cells[first_column:], self.is_numeric[first_column:], strict=True)
        return all(
            _is_value(cell) or cell in MISSING_MARKERS for cell, is_numeric in pairs if is_numeric
        )


@dataclasses.dataclass(frozen=True)
class Header:
    """The names and units of the columns, which may be empty, and indices of lines."""

    names: list[str]
    units: list[str]
    line_index: int | None
    first_row_index: int


def get_default_names(column_count: int) -> list[str]:
    """Return the names of columns that have none."""
    return [f"column_{index + 1}" for index in range(column_count)]


def split_cells(line: str, delimiter: str) -> list[str]:
    """Split a line into stripped cells. The delimiter ``" "`` matches any run of whitespace."""
    if delimiter == " ":
        line = " ".join(line.split())
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:  # a stray carriage return, or a cell above the field size limit
        return [line]
    return [cell.strip() for cell in cells]


def detect_row_format(lines: list[str]) -> RowFormat:
    """Return the delimiter and width that give the most numbers."""
    matches = [(line, _COMMENT.match(line)) for line in lines if line.strip()]
    # The last lines of the sample are rows, however long the preamble.
    unmarked = [line for line, match in matches if not match][-_SAMPLE_ROWS:]
    marked = [line for line, match in matches if match and not match[1]][-_SAMPLE_ROWS:]
    # Every row may begin with a comment mark, as colours such as #ff0000 do.
    row_format = _fit_row_format(unmarked) or _fit_row_format(marked)
    if row_format is None:
        example = f", only such as {unmarked[-1][:60]!r}" if unmarked else ""
        raise InputError(f"the text has no rows with two or more numbers{example}")
    return row_format


def detect_header(lines: list[str], row_format: RowFormat, find_keys: KeyFinder) -> Header:
    """Return the header of a table. A candidate with the key columns takes precedence."""
    delimiter, width = row_format.delimiter, row_format.width
    row_index = _find_first_row(lines, row_format)
    declared = list(filter(None, map(_COLUMN_COMMENT.match, lines[:row_index])))
    if [int(match[1]) for match in declared] == list(range(1, width + 1)):
        return Header([match[2] for match in declared], [""] * width, None, row_index)
    labels = {
        index: _split_labels(line, delimiter, width)
        for index, line in enumerate(lines[:row_index])
        if line.strip(f' \t"{delimiter}')
    }
    uncommented = [index for index in labels if not _COMMENT.match(lines[index])]
    # R's write.table quotes the names of rows and columns, and gives the former no header.
    if all(line.startswith('"') for line in lines[: row_index + 1]) and row_index == 1:
        labels = {i: [""] * (len(cells) == width - 1) + cells for i, cells in labels.items()}
    keyed = [index for index in labels if find_keys(_parse_labels(labels[index])[0])]
    index = next((index for index in reversed(keyed) if len(labels[index]) == width), None)
    if index is None:
        if mismatched := [index for index in keyed if index in (*uncommented, max(labels))]:
            raise InputError(
                f"line {mismatched[-1] + 1} names {len(labels[mismatched[-1]])} columns, but the "
                f"rows have {width} values: give each column one name, and quote those that hold "
                "a delimiter"
            )
        index = _choose_header(labels, uncommented, width)
        # A comment with as many words as there are columns may be prose.
        if index is not None and index not in uncommented and find_keys(get_default_names(width)):
            has_common_name = any(map(_COMMON_NAME.fullmatch, labels[index]))
            index = index if has_common_name and width <= 3 else None
    if index is None:
        # A malformed first row must be reported, and not skipped as a title.
        malformed = [i for i in uncommented if 2 * _count_values(labels[i]) >= max(width, 3)]
        row_index = min([*malformed, row_index])
        # Columns may be named by numbers, such as wavelengths or years.
        cells = split_cells(lines[row_index], delimiter)
        if len(cells) == width and _ROW_LABEL_NAME.fullmatch(cells[0]):
            return Header(cells, [""] * width, row_index, row_index + 1)
        row_index += _is_range_header(lines, row_index, delimiter)
        return Header([""] * width, [""] * width, None, row_index)
    names, units = _parse_labels(labels[index])
    for later in (i for i in labels if i > index):
        cells = labels[later]
        has_label = any(
            cell and not is_numeric
            for cell, is_numeric in zip(cells, row_format.is_numeric, strict=False)
        )
        is_malformed_row = later in uncommented and (
            _count_values(cells)
            or (has_label and len(cells) == width and re.search(r"\w", "".join(cells[1:])))
        )
        is_adjacent = later == index + 1 and len(cells) == width
        if is_adjacent and (_is_units(cells) or (later in uncommented and not is_malformed_row)):
            row_units = [cell.strip("()[]") if cell.strip("-:=") else "" for cell in cells]
            units = [unit or cell for unit, cell in zip(units, row_units, strict=True)]
        elif is_malformed_row:
            return Header(names, units, index, later)
    return Header(names, units, index, row_index)


def detect_decimal_mark(lines: list[str], first_row_index: int, row_format: RowFormat) -> str:
    """Return the decimal mark of the first unambiguous number; 1,234 and 1.234 are ambiguous."""
    ambiguous: dict[str, tuple[int, str]] = {}
    for index in range(first_row_index, len(lines)):
        if row_format.is_comment(lines[index]):
            continue
        cells = split_cells(lines[index], row_format.delimiter)
        for cell, is_numeric in zip(cells, row_format.is_numeric, strict=False):
            marks = [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(cell)]
            if is_numeric and len(marks) == 1:
                return marks[0]
            for mark in marks:
                if is_numeric and mark in cell:
                    ambiguous.setdefault(mark, (index, cell))
    default = "," if row_format.delimiter == ";" else "."
    if set(ambiguous) <= {default}:
        return default
    index, cell = ambiguous["." if default == "," else ","]
    raise InputError(
        f"line {index + 1}: {cell!r} may have a decimal mark or a thousands separator, and no "
        "other number is unambiguous: pass decimal='.' or decimal=','"
    )


def _is_value(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in (*_NUMBER.values(), _DATE))


def _count_values(cells: Sequence[str]) -> int:
    return sum(map(_is_value, cells))


def _fit_row_format(lines: list[str]) -> RowFormat | None:
    best_count, best = 0, None
    for delimiter in _DELIMITERS:
        rows_by_width = collections.defaultdict(list)
        value_counts: collections.Counter[int] = collections.Counter()
        for cells in (split_cells(line, delimiter) for line in lines):
            if (count := _count_values(cells)) >= min(2, len(cells)) > 0:
                rows_by_width[len(cells)].append(cells)
                value_counts[len(cells)] += count
        for width, count in value_counts.items():
            if count > best_count:
                best_count, best = count, (delimiter, rows_by_width[width])
    if best is None:
        return None
    is_numeric = [
        2 * _count_values(column) >= sum(cell not in MISSING_MARKERS for cell in column)
        for column in zip(*best[1], strict=True)
    ]
    # A column without any value in these rows may hold text elsewhere.
    is_empty = [set(column) <= set(MISSING_MARKERS) for column in zip(*best[1], strict=True)]
    return RowFormat(best[0], tuple(a and not b for a, b in zip(is_numeric, is_empty, strict=True)))


def _find_first_row(lines: list[str], row_format: RowFormat) -> int:
    """Return the index of the first valid row, or the number of lines if there is none."""
    start = None
    for index, line in enumerate(lines):
        if row_format.is_row(line):
            start = index if start is None else start
            if _count_values(split_cells(line, row_format.delimiter)):
                return start
        elif line.strip(f' \t"{row_format.delimiter}') and not row_format.is_comment(line):
            # A title padded with delimiters looks like a row of missing values, until text follows.
            start = None
    return len(lines)


def _is_range_header(lines: list[str], index: int, delimiter: str) -> bool:
    """Return whether a line is 0,1,2..., the header that pandas writes for an array."""
    first, *rows = (split_cells(line, delimiter) for line in lines[index : index + _SAMPLE_ROWS])
    has_index = first[:1] == [""]
    if first[has_index:] != [str(number) for number in range(len(first) - has_index)]:
        return False
    if has_index or len(first) > _MAX_AMBIGUOUS_WIDTH:
        return True
    # pandas writes the float 1 as 1.0, so none of its columns mixes both notations.
    notations = [
        {cell.lstrip("-").isdecimal() for cell in column if cell}
        for column in zip(*(row for row in rows if len(row) == len(first)), strict=True)
    ]
    if {True, False} in notations or (delimiter == " " and {True} in notations):
        return False
    if {False} in notations:
        return delimiter != " " or len(first) > 2
    if len(first) <= 3 or not notations:
        return False  # a point of a lattice
    raise InputError(
        f"line {index + 1}: {lines[index]!r} may be a row, or the header that pandas writes for "
        "an array: put a line of column names above it or instead of it"
    )


def _split_labels(line: str, delimiter: str, width: int) -> list[str]:
    """Split a line into labels, in the way that gives `width` of them if there is one."""
    candidates = []
    if comment := _COMMENT.match(line):
        # The mark may also be the first label, as in "#,x,y" and "% Cu,x,y".
        if line[comment.end() :].startswith(delimiter) or comment[0].lstrip().startswith('"'):
            candidates.append(split_cells(line, delimiter))
        stripped = line[comment.end() :]
    else:
        stripped = line
    candidates.append(split_cells(stripped, delimiter))
    if delimiter == " ":
        candidates.append(split_cells(re.sub(r"\s+(?=[(\[])", "", stripped), " "))
        candidates.append(re.split(r"\s{2,}|\t", stripped.strip()))
    if comment:  # a comment need not use the delimiter of the rows, and may begin "columns:"
        texts = (stripped, stripped.partition(":")[2])
        candidates += [re.split(r"[,;\s]+", text.strip()) for text in texts]
        if ":" in candidates[0][0] if candidates[0] else False:
            candidates.insert(0, split_cells(stripped.partition(": ")[2], delimiter))
        if comment[1]:
            candidates.append(split_cells(line, delimiter))
    for cells in candidates:
        while len(cells) > width and not cells[-1]:
            cells.pop()
    return next((cells for cells in candidates if len(cells) == width), candidates[0])


def _parse_labels(labels: list[str]) -> tuple[list[str], list[str]]:
    """Return the name and the unit in each label."""
    # AHF and Consistent Trees append the number of the column, as in Xc(6).
    for start in (0, 1):
        stems = [label.removesuffix(f"({n})") for n, label in enumerate(labels, start)]
        is_numbered = all(map(str.__ne__, stems[:2], labels[:2]))
        if is_numbered and len(set(stems)) == len(stems):
            labels = stems
    pairs = [split_unit(label) for label in labels]
    counts = collections.Counter(name for name, _ in pairs)
    # A suffix that distinguishes columns, as in b_to_a and b_to_a(500c), is part of the name.
    pairs = [
        pair if counts[pair[0]] == 1 else (label, "")
        for pair, label in zip(pairs, labels, strict=True)
    ]
    return [name for name, _ in pairs], [unit for _, unit in pairs]


def _is_units(cells: list[str]) -> bool:
    nonempty = [cell for cell in cells if cell]
    return 2 * sum(bool(_UNIT.fullmatch(cell)) for cell in nonempty) > len(nonempty)


def _choose_header(labels: dict[int, list[str]], uncommented: list[int], width: int) -> int | None:
    """Return the index of the last line that names most columns and is not a row of units."""
    name_counts = {
        index: sum(bool(re.search(r"\w", cell)) and not _is_value(cell) for cell in cells)
        for index, cells in labels.items()
        if len(cells) == width
    }
    candidates = [index for index, count in name_counts.items() if 2 * count >= width]
    candidates = [index for index in candidates if index in uncommented] or [
        index for index in candidates if not _count_values(labels[index])
    ]
    candidates = [
        index
        for index in candidates
        if index - 1 not in candidates
        or (not _is_units(labels[index]) and len(set(labels[index])) == width)
    ]
    # A header may lack the name of an index column, so one name fewer still ties.
    return max(candidates, key=lambda i: (min(name_counts[i], width - 1), i), default=None)
