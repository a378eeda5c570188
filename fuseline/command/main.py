"""Reads the command line."""

import argparse
import sys
from collections.abc import Sequence

from fuseline.command import inspection, versions
from fuseline.errors import Error


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fuseline", description="Fuseline, a JIT compiler for PyTorch.")
    parser.add_argument("--version", action="version", version=f"fuseline {versions.own_version()}")
    commands = parser.add_subparsers(dest="command")
    commands.add_parser("doctor", help="check this installation, and run trial kernels")
    commands.add_parser("cache", help="show or empty the cache of compiled code").add_argument(
        "action",
        choices=("info", "clear"),
        nargs="?",
        default="info",
        help="info (the default) shows the folder and its size; clear deletes Fuseline's own files in it",
    )
    inspect = commands.add_parser("inspect", help="show what a saved model takes, gives and needs")
    inspect.add_argument("folder", help="as given to fuseline.export")
    inspect.add_argument("--plans", action="store_true", help="also print its sizes, memory and kernels")
    words = list(sys.argv[1:] if arguments is None else arguments)
    count = (
        1 if [word.strip().lower() for word in words[:1]] == ["inspect"] else len(words)
    )  # a path keeps its case
    chosen = parser.parse_args([*(word.strip().lower() for word in words[:count]), *words[count:]])
    try:
        # The other commands are imported only now, as `inspect` also serves where PyTorch is not installed.
        if chosen.command == "doctor":
            from fuseline.command import doctor

            return 0 if doctor.examine() else 1
        if chosen.command == "cache":
            from fuseline.command import cache

            print(cache.clear() if chosen.action == "clear" else cache.info())
        elif chosen.command == "inspect":
            print(inspection.describe(chosen.folder, chosen.plans))
        else:
            parser.print_help()
    except Error as error:
        print(f"fuseline: {error}", file=sys.stderr)
        return 1
    return 0
