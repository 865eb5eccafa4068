"""``lvdask export``."""

import argparse
import os
from typing import Any

import lvdask as lv
from lvdask.cli import options
from lvdask.cli.common import add_command
from lvdask.core.errors import InputError
from lvdask.io.paths import find_files
from lvdask.storage.atomic import find_latest_complete, resolve_local_path


def add_commands(commands: Any) -> None:
    """Add the command to the parser."""
    summary = "convert a saved result, or any supported input file, to another format"
    parser = add_command(commands, "export", _run_export, summary)
    parser.add_argument("result", metavar="RESULT", help="or a part, such as groups.zarr/table")
    parser.add_argument("--step", type=int, help="step index in a particle series")
    options.add_output_option(
        parser, "such as .nc, .parquet, .csv, .vtp, .vti or .ply", required=True
    )
    parser.add_argument("-v", "--variables", nargs="+", metavar="NAME", help="default: all")
    options.add_selection_options(parser)


def _open_input(args: argparse.Namespace) -> Any:
    from lvdask.io.summary import is_saved_result, open_particles_or_volume

    if "://" not in args.result and is_saved_result(
        str(find_latest_complete(resolve_local_path(args.result)))
    ):
        result, step_count = lv.load(args.result), 0
    else:
        paths = find_files(args.result)
        if str(resolve_local_path(args.output)) in map(os.path.realpath, paths):
            raise InputError(f"the output {args.output} would replace the input")
        result, step_count = open_particles_or_volume(paths, {}, {}, args.step or 0)
    if args.step is None and step_count > 1:
        raise InputError(f"{args.result} holds {step_count} steps: choose one with --step, from 0")
    if args.step is not None and not step_count:
        raise InputError("--step is for files of particles: choose with --isel, as in time=0")
    return result


def _run_export(args: argparse.Namespace) -> None:
    result = _open_input(args)
    if args.variables:
        available = [
            str(name) for name in getattr(result, "variables", getattr(result, "columns", ()))
        ]
        if unknown := [name for name in args.variables if name not in available]:
            raise InputError(
                f"there is no variable {unknown[0]!r}; there are: {', '.join(available)}"
            )
        result = result[args.variables]
    if (args.sel or args.isel) and not hasattr(result, "isel"):
        raise InputError(f"--sel and --isel take arrays, and not a {type(result).__name__}")
    lv.export(options.apply_selection(result, args), args.output)
    print(f"saved       {args.output}")
