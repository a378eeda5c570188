"""Where a piece of the IR came from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    """One ATen op, and the call in the user's program that it derives from."""

    op: str  # before any decomposition: "aten.addmm.default"
    call: str = ""  # the name the user knows: "linear"
    site: str = ""  # tells the calls of one graph apart
    line: str = ""  # "model.py:12"


@dataclass(frozen=True)
class Refusal:
    """Why two neighbouring ops are not in one kernel."""

    first: Origin
    second: Origin
    reason: str


def merged_origins(*groups: tuple[Origin, ...]) -> tuple[Origin, ...]:
    """Each origin once, in order, except that the very last stays last."""
    *earlier, last = (origin for group in groups for origin in group)
    return (*(origin for origin in dict.fromkeys(earlier) if origin != last), last)
