"""What `explain` tells of a program, as plain data that is cached with it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

Amount: TypeAlias = int | str  # a number, or Python over the outline's symbols


@dataclass(frozen=True)
class RefusedFusion:
    """Two neighbouring ops that stayed in different kernels, and why."""

    first: str
    second: str
    reason: str
    line: str  # where the second was called


@dataclass(frozen=True)
class Step:
    """A kernel, or an op that runs in PyTorch."""

    kind: str  # "attention", "matmul", "reduction", "pointwise" or "PyTorch"
    lines: tuple[str, ...]
    sources: tuple[int, ...]  # the earlier steps whose results it reads
    bytes: Amount
    flops: Amount = 0
    refused: tuple[RefusedFusion, ...] = ()
    kernel: int | None = None  # its position among the program's kernels; or else:
    op: str = ""
    reason: str = ""
    constant: str = ""  # the launcher's name for the function that it calls


@dataclass(frozen=True)
class Outline:
    steps: tuple[Step, ...]
    unfused_bytes: Amount  # what the ops would read and write, one at a time
    inputs: tuple[str, ...]
    symbols: Mapping[str, str]  # Python over the inputs and earlier symbols
    takes_list: bool  # of its inputs, which it empties
    written: tuple[int, ...]  # the inputs that it writes to
    is_repeatable: bool  # it has no effect but on those inputs and on the random state
