"""``lvdask explore``."""

import argparse
import contextlib
import threading
from typing import Any

import lvdask as lv
from lvdask.cli.common import add_command


def add_commands(commands: Any) -> None:
    """Add the command to the parser."""
    parser = add_command(commands, "explore", _run_explore, "open a saved result in the dashboard")
    parser.add_argument("result", metavar="RESULT", help="a saved result")
    parser.add_argument("--port", type=int, default=0, metavar="N", help="default: a free port")
    parser.add_argument("--address", default="127.0.0.1", help="bind address; default: %(default)s")
    parser.add_argument(
        "--source", nargs="+", metavar="FILE", help="input files of the result, if they have moved"
    )
    parser.add_argument("--show", action="store_true", help="open the page in a browser")


def _run_explore(args: argparse.Namespace) -> None:
    import webbrowser

    app = lv.explore(args.result, source=args.source, device=args.device)
    with app.serve(args.port, args.address) as server, contextlib.suppress(KeyboardInterrupt):
        print(f"open {server.url}", *app.notes, "Ctrl-C stops it", sep="\n", flush=True)
        if args.show:
            webbrowser.open(server.url)
        threading.Event().wait()
