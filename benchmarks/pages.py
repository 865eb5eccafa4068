"""Writing results as Markdown tables into the marked blocks of ``docs/benchmarks/*.md``."""

import contextlib
import datetime
import platform
import re
from pathlib import Path

from dask.system import CPU_COUNT

import lvdask as lv
from benchmarks.harness import Row

PAGE_DIRECTORY = Path(__file__).parents[1] / "docs/benchmarks"

# The body excludes markers, so a block without its end marker cannot absorb the next block.
_BLOCK = re.compile(
    r"^<!-- begin (?P<title>\S+) -->\n(?P<body>(?:(?!<!-- begin ).*\n)*?)<!-- end -->$",
    re.MULTILINE,
)


def get_cpu_model() -> str:
    with contextlib.suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1].strip()
    return platform.processor() or platform.machine()


def format_stamp() -> str:
    return (
        f"Measured on {datetime.date.today()} with lvdask {lv.__version__}, "
        f"Python {platform.python_version()}, {CPU_COUNT} {get_cpu_model()} cores"
    )


def _format_line(cells: list[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|").replace("\n", " ") for cell in cells) + " |"


def format_tables(rows: list[Row]) -> str:
    """Return one Markdown table for each distinct set of columns, in order of first use."""
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row.cells), []).append(row)
    tables = []
    for columns, group in groups.items():
        has_target = any(row.target for row in group)
        header = ["Case", *columns, *["Target"] * has_target]
        lines = [_format_line(header), "|---" * len(header) + "|"]
        for row in group:
            name = re.sub("^ +", "&emsp;", row.name)  # Markdown ignores leading spaces
            target = row.target.replace("missed", "**missed**")
            lines.append(_format_line([name, *row.cells.values(), *[target] * has_target]))
        tables.append("\n".join(lines))
    return "\n\n".join(tables)


def find_blocks() -> list[tuple[Path, re.Match[str]]]:
    """Return the page and the match, with groups ``title`` and ``body``, of every block."""
    return [
        (page, match)
        for page in sorted(PAGE_DIRECTORY.glob("*.md"))
        for match in _BLOCK.finditer(page.read_text("utf-8"))
    ]


def write_block(title: str, rows: list[Row]) -> None:
    """Replace the body of the block of benchmark `title` with `rows` and a stamp."""
    blocks = [(page, match) for page, match in find_blocks() if match["title"] == title]
    if len(blocks) != 1:
        raise LookupError(f"expected 1 block for {title} in {PAGE_DIRECTORY}, found {len(blocks)}")
    page, match = blocks[0]
    body = f"\n{format_tables(rows)}\n\n*{format_stamp()}.*\n\n"
    start, stop = match.span("body")
    page.write_text(match.string[:start] + body + match.string[stop:], "utf-8")
