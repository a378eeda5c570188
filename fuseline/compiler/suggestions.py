"""The error for a misspelt name."""

import difflib
from collections.abc import Collection

from fuseline.errors import Error

_MOST_CHOICES_TO_LIST = 12


def unknown_name(kind: str, name: str, known: Collection[str], source: str) -> Error:
    message = f"Unknown {kind} {name!r} in {source}."
    if nearest := difflib.get_close_matches(name, known):
        message += f" Did you mean {' or '.join(map(repr, nearest))}?"
    if len(known) <= _MOST_CHOICES_TO_LIST:
        message += f" The choices are: {', '.join(known)}."
    return Error(message)
