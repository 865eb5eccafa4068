"""The ``lvdask`` command. Each command module has ``add_commands``, and defers slow imports."""

import argparse
import gc
import sys
from collections.abc import Sequence

from lvdask.cli import (
    explore,
    export,
    groups,
    info,
    insitu,
    particles,
    shapes,
    study,
    surfaces,
    tracking,
    volumes,
)
from lvdask.cli.common import configure_runtime
from lvdask.core.errors import LvdaskError
from lvdask.core.version import VERSION

_COMMANDS = (
    particles,
    groups,
    tracking,
    volumes,
    surfaces,
    shapes,
    study,
    insitu,
    explore,
    export,
    info,
)


def run() -> None:
    """Run a command and exit the process; the console script's entry point."""
    # The libraries create millions of long-lived objects. Garbage collection passes over them,
    # during import and at exit, would take seconds.
    gc.set_threshold(100_000)
    status = main()
    gc.freeze()
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    parser = argparse.ArgumentParser(
        prog="lvdask", description="Find features in particle and volume data."
    )
    parser.add_argument("--version", action="version", version=f"lvdask {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        module.add_commands(commands)
    args = parser.parse_args(argv)
    try:
        with configure_runtime(args):
            args.run(args)
    except BrokenPipeError:  # the reader of stdout, such as head, has exited
        return 1
    except (LvdaskError, OSError) as error:
        print(f"lvdask: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("lvdask: interrupted", file=sys.stderr)
        return 130
    return 0
