"""`python -m benchmarks --write`, and the blocks that it fills in docs/benchmarks/."""

import re

import pytest

import lvdask as lv
from benchmarks import __main__ as runner
from benchmarks import pages
from benchmarks.harness import SkipBenchmark, report_result

PAGE = """\
# Title

<!-- begin a.first -->
old first
<!-- end -->

Text between blocks.

<!-- begin a.first_variant -->
old variant
<!-- end -->

<!-- begin a.empty -->
<!-- end -->
"""


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "PAGE_DIRECTORY", tmp_path)
    path = tmp_path / "a.md"
    path.write_text(PAGE)
    return path


@pytest.fixture
def run_benchmarks(monkeypatch):
    def run_benchmarks(functions, arguments=("--write",)):
        monkeypatch.setattr(runner, "find_benchmarks", lambda words: functions.items())
        return runner.main(list(arguments))

    return run_benchmarks


def report_rows():
    report_result("small", "1 s", 1, at_most=2)
    report_result("wide", {"Time": "2 s", "Count": 3})
    report_result("  |v|", r"\1", 1, at_least=2)


def test_write_replaces_only_the_block_of_the_benchmark(page, run_benchmarks, capsys):
    expected = rf"""
| Case | Result | Target |
|---|---|---|
| small | 1 s | at most 2: met |
| &emsp;\|v\| | \1 | at least 2: **missed** |

| Case | Time | Count |
|---|---|---|
| wide | 2 s | 3 |

*STAMP with lvdask {lv.__version__}.*

"""
    for _ in range(2):
        assert run_benchmarks({"a.first": report_rows}) == 0
        stamp = r"Measured on \d{4}-\d\d-\d\d( with lvdask \S+), Python 3\.\S+, \d+ .+ cores"
        actual = re.sub(stamp, r"STAMP\1", page.read_text())
        assert actual == PAGE.replace("old first\n", expected)
    assert re.search(r"elapsed: \d+\.\d s", capsys.readouterr().out)


def test_pages_are_unchanged_without_write(page, run_benchmarks):
    assert run_benchmarks({"a.first": report_rows}, []) == 0
    assert page.read_text() == PAGE


@pytest.mark.parametrize(("error", "exit_status"), [(SkipBenchmark, 0), (RuntimeError, 1)])
def test_an_unfinished_benchmark_leaves_its_block(page, run_benchmarks, error, exit_status):
    def raise_error():
        report_result("partial", "0 s")
        raise error

    assert run_benchmarks({"a.first": raise_error, "a.empty": report_rows}) == exit_status
    text = page.read_text()
    assert "old first" in text
    assert "partial" not in text
    assert "| small |" in text


def test_a_block_is_written_before_the_next_benchmark_starts(page, run_benchmarks):
    def interrupt_run():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_benchmarks({"a.first": report_rows, "a.empty": interrupt_run})
    assert "| small |" in page.read_text()


@pytest.mark.parametrize("text", ["", PAGE * 2, PAGE.replace("<!-- end -->\n", "", 1)])
def test_a_missing_duplicate_or_unclosed_block_is_an_error(page, run_benchmarks, capsys, text):
    page.write_text(text)
    assert run_benchmarks({"a.first": report_rows}) == 1
    assert "expected 1 block for a.first" in capsys.readouterr().out
    assert page.read_text() == text


def test_every_benchmark_has_exactly_one_block():
    titles = [title for title, _ in runner.find_benchmarks([])]
    assert sorted(match["title"] for _, match in pages.find_blocks()) == sorted(titles)
