"""``lvdask info``."""

import argparse
from typing import Any

from lvdask.cli import options
from lvdask.cli.common import add_command, print_field


def add_commands(commands: Any) -> None:
    """Add the command to the parser."""
    parser = add_command(commands, "info", _run_info, "describe a file or a saved result")
    options.add_files_argument(parser, "one file, or a series")
    group = parser.add_argument_group("particles")
    group.add_argument("--step", type=int, default=0, help="the step to describe; default: 0")
    options.add_particle_format_options(group)
    options.add_layout_options(parser.add_argument_group("volumes"))


def _run_info(args: argparse.Namespace) -> None:
    from lvdask.io.summary import describe_files

    particle_options = options.get_particle_format_options(args)
    volume_options = options.get_layout_options(args)
    for name, text in describe_files(args.files, particle_options, volume_options, args.step):
        print_field(name, text)
