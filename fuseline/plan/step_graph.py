"""What `explain` tells of a program, as plain data that is cached with it."""

from dataclasses import dataclass

from fuseline.plan.expressions import Expression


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

    launch: int  # its position among the plan's kernels and calls
    kind: str  # "attention", "matmul", "reduction", "pointwise" or "PyTorch"
    lines: tuple[str, ...]
    sources: tuple[int, ...]  # the earlier steps whose results it reads
    bytes: Expression
    flops: Expression = 0
    refused: tuple[RefusedFusion, ...] = ()
    kernel: int | None = None  # its position among the program's kernels; or else:
    op: str = ""
    reason: str = ""


@dataclass(frozen=True)
class StepGraph:
    steps: tuple[Step, ...]
    unfused_bytes: Expression  # what the ops would read and write, one at a time
    written: tuple[int, ...]  # the inputs that it writes to
    is_repeatable: bool  # it has no effect but on those inputs and on the random state
