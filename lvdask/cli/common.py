"""Command registration, runtime setup, output paths and printing."""

import argparse
import contextlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lvdask as lv
from lvdask.cli.clusters import use_scheduler
from lvdask.core.devices import require_gpu
from lvdask.core.errors import InputError
from lvdask.io.paths import find_files, get_natural_sort_key
from lvdask.storage.atomic import check_file_replaceable, write_atomically
from lvdask.storage.format import check_replaceable, read_header


def add_command(
    commands: Any, name: str, run: Callable[[argparse.Namespace], None], summary: str
) -> argparse.ArgumentParser:
    """Add a command that has the options of `configure_runtime`, and return its parser."""
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run=run)
    # argparse would take -1e3 for an option.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    group = parser.add_argument_group("execution")
    group.add_argument("--device", choices=["cpu", "gpu"], default="cpu", help="default: cpu")
    group.add_argument(
        "--scheduler",
        default="threads",
        help="threads (the default), synchronous, local (processes on this machine), a Dask "
        "scheduler's address or scheduler file, or a file like those in cluster_configs/",
    )
    group.add_argument("--workers", type=int, metavar="N", help="threads, workers or queue jobs")
    group.add_argument("-q", "--quiet", action="store_true", help="hide the progress bars")
    return parser


@contextlib.contextmanager
def configure_runtime(args: argparse.Namespace) -> Iterator[None]:
    """Check the device, and run a block on the chosen scheduler, with progress bars."""
    from lvdask.parallel.scheduling import progress

    # A shell expands snap_* with 10 before 2.
    if len({re.sub("[0-9]+", "", name) for name in getattr(args, "files", ())}) == 1:
        args.files.sort(key=get_natural_sort_key)
    if args.device == "gpu":
        require_gpu()
    with use_scheduler(args.scheduler, args.workers), progress(not args.quiet):
        yield


def create_source_attrs(files: list[str], options: dict[str, Any]) -> dict[str, str]:
    """Return the attribute of a result from which the dashboard reopens its input."""
    return {"lvdask_source": json.dumps({"files": find_files(files), "options": options})}


def load_part(path: str, name: str) -> Any:
    """Return the part `name` of the result at `path`, or None if there is no such part."""
    part = Path(path).expanduser() / name
    return None if read_header(part) is None else lv.load(part)


def check_output_paths(output: str, inputs: list[str]) -> tuple[Path, Path]:
    """Return the paths of a result and of its PNG image; raise if either cannot be written."""
    result = Path(output).expanduser()
    target = check_replaceable(result)
    if result.suffix not in ("", ".zarr"):
        from lvdask.io.export.api import SUFFIXES

        if result.suffix.lower() in SUFFIXES:
            raise InputError(
                f"{output}: the result is a Zarr directory, such as {result.stem}.zarr; "
                f"'lvdask export' then writes {result.suffix}"
            )
    for name in find_files(inputs) if inputs else ():
        source = Path(name).expanduser().resolve()
        if source.is_relative_to(target):
            raise InputError(f"the output {output} would replace the input {name}")
        if target.is_relative_to(source):
            raise InputError(f"the output {output} is inside the input {name}")
    image_path = result.with_name(result.name.removesuffix(".zarr") + ".png")
    check_file_replaceable(image_path)
    return result, image_path


def save_image(figure: Any, image_path: Path, result: Path) -> None:
    """Write `figure` as a PNG image that, if new, is no more accessible than `result`."""
    with write_atomically(check_file_replaceable(image_path), derived_from=result) as draft:
        lv.plot.save_png(figure, draft)


def escape_control_characters(text: str) -> str:
    """Replace unprintable characters, with which a name in a file could control the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def print_field(name: str, text: str) -> None:
    """Print one line of a command's summary."""
    print(f"{name:<12}{escape_control_characters(text)}".rstrip())


def get_file_stem(path: str) -> str:
    """Return the file name without its suffix, and without ``.gz``."""
    return Path(Path(path).name.removesuffix(".gz")).stem
