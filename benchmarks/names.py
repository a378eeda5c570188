"""Names on a command line, as people type them."""

import argparse
import difflib
from collections.abc import Callable, Collection


def one_of(known: Collection[str]) -> Callable[[str], str]:
    def parse(typed: str) -> str:
        name = typed.lower().replace("-", "_")
        if name in known:
            return name
        nearest = "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(name, known, 1))
        raise argparse.ArgumentTypeError(f"unknown name {typed!r}{nearest} (known: {', '.join(known)})")

    return parse
