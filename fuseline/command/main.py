"""Reads the command line."""

import argparse
import sys
from collections.abc import Sequence

from fuseline.command import cache, doctor
from fuseline.errors import Error


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fuseline", description="Fuseline, a JIT compiler for PyTorch.")
    parser.add_argument("--version", action="version", version=f"fuseline {doctor.own_version()}")
    commands = parser.add_subparsers(dest="command")
    commands.add_parser("doctor", help="check this installation, and run trial kernels")
    commands.add_parser("cache", help="show or empty the cache of compiled code").add_argument(
        "action",
        choices=("info", "clear"),
        nargs="?",
        default="info",
        help="info (the default) shows the folder and its size; clear deletes Fuseline's own files in it",
    )
    chosen = parser.parse_args(
        [word.strip().lower() for word in (sys.argv[1:] if arguments is None else arguments)]
    )
    try:
        if chosen.command == "doctor":
            return 0 if doctor.examine() else 1
        if chosen.command == "cache":
            print(cache.clear() if chosen.action == "clear" else cache.info())
        else:
            parser.print_help()
    except Error as error:
        print(f"fuseline: {error}", file=sys.stderr)
        return 1
    return 0
