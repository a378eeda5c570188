"""Where a piece of the IR came from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    """One ATen op, and the call in the user's program that it derives from."""

    op: str  # before any decomposition: "aten.addmm.default"
    call: str = ""  # the name the user knows: "linear"
    site: str = ""  # tells the calls of one graph apart
    line: str = ""  # "model.py:12"
