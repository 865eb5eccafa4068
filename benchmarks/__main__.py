"""Run the benchmarks, and optionally write their results to ``docs/benchmarks/``.

A module ``bench_*.py`` defines ``bench_*`` functions, or a dict ``BENCHMARKS`` of them by name.
A failure is printed, the remaining benchmarks still run, and the exit status is 1.
"""

import argparse
import importlib
import pkgutil
import sys
import time
import traceback
from collections.abc import Callable, Iterator

import benchmarks
from benchmarks import pages
from benchmarks.harness import SkipBenchmark, record_rows


def find_benchmarks(words: list[str]) -> Iterator[tuple[str, Callable[[], None]]]:
    modules = pkgutil.iter_modules(benchmarks.__path__)
    names = [m.name.removeprefix("bench_") for m in modules if m.name.startswith("bench_")]
    requested = {word.partition(".")[0] for word in words}
    if words and requested <= set(names):  # the peers of other modules need not be installed
        names = [name for name in names if name in requested]
    for module_name in names:
        members = vars(importlib.import_module(f"benchmarks.bench_{module_name}"))
        functions = {name: value for name, value in members.items() if name.startswith("bench_")}
        for name, function in (functions | members.get("BENCHMARKS", {})).items():
            title = f"{module_name}.{name.removeprefix('bench_')}"
            if not words or any(word in title for word in words):
                yield title, function


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "words",
        nargs="*",
        metavar="WORD",
        help="run only benchmarks whose title, such as patches.encode_2m, contains a WORD",
    )
    parser.add_argument(
        "--write", action="store_true", help="replace each finished benchmark's block in the docs"
    )
    options = parser.parse_intermixed_args(arguments)
    print(pages.format_stamp())
    exit_status = 0
    for title, function in find_benchmarks(options.words):
        print(title, flush=True)
        start = time.perf_counter()
        try:
            with record_rows() as rows:
                function()
            if options.write:
                pages.write_block(title, rows)
        except SkipBenchmark as reason:
            print(f"  skipped: {reason}")
        except Exception:
            print(f"  FAILED\n{traceback.format_exc()}")
            exit_status = 1
        print(f"  elapsed: {time.perf_counter() - start:.1f} s", flush=True)
    return exit_status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
