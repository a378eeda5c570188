"""A plan says how to run a graph: its sizes, its memory and its steps. It is plain data.

Buffers go by name. Each is an input, a constant of the program, a tensor that the plan allocates, a place
in an arena, or the result of a call.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from fuseline.plan.expressions import Expression

THREADS = "threads"  # the symbol for the most threads that may run a kernel on the CPU
ENDLESS = 1 << 62  # the count of a loop that only its flag ends


@dataclass(frozen=True)
class Layout:
    dtype: str  # as PyTorch names it, such as "float32"
    shape: tuple[Expression, ...]
    strides: tuple[Expression, ...]
    device: str = "cpu"


@dataclass(frozen=True)
class Input:
    name: str
    layout: Layout | None  # None if no kernel looks into it


@dataclass(frozen=True)
class Arena:
    """One allocation for all the buffers of a device that only kernels see."""

    device: str
    bytes: Expression
    offsets: Mapping[str, Expression]


@dataclass(frozen=True)
class Reference:
    """A buffer, or a constant of the program."""

    name: str


@dataclass(frozen=True)
class View:
    """A tensor in a buffer's memory. The offset counts elements from the buffer's first."""

    name: str
    shape: tuple[Expression, ...]
    strides: tuple[Expression, ...]
    offset: Expression


@dataclass(frozen=True)
class Size:
    expression: Expression


# A Reference, a View, a Size, an integer, a boolean or None; or a list, tuple or dictionary of arguments.
Argument: TypeAlias = Any


@dataclass(frozen=True)
class Kernel:
    name: str
    code: int  # a position in the program's code, which equal kernels share
    buffers: tuple[str, ...]
    symbols: tuple[Expression, ...]  # the value of each of the code's symbols


@dataclass(frozen=True)
class Run:
    """Kernels that follow each other on one device, with no return to the caller between them."""

    device: str
    is_native: bool  # or else they are Triton's
    kernels: tuple[Kernel, ...]
    is_parallel: Expression
    allocates: tuple[str, ...] = ()  # before it
    frees: tuple[str, ...] = ()  # after it


@dataclass(frozen=True)
class Call:
    """A function that the runner hands back to Python, such as an op that is left to PyTorch."""

    result: str
    function: str  # a constant of the program
    args: tuple[Argument, ...]
    kwargs: Mapping[str, Argument]
    layout: Layout | None  # that kernels expect of its result
    allocates: tuple[str, ...] = ()
    frees: tuple[str, ...] = ()
    measures: bool = False  # sizes are read off its result, and the arenas are then laid out anew


@dataclass(frozen=True)
class Window:
    """A buffer that lies in another, `start + index * stride` bytes from its beginning."""

    owner: str
    start: Expression
    index: Expression  # a loop's counter or its parity, or 0
    stride: Expression


@dataclass(frozen=True)
class Region:
    steps: tuple["Step", ...]
    windows: Mapping[str, Window]  # they move before each pass through the steps


@dataclass(frozen=True, kw_only=True)
class Control:
    """A step with bodies. If they hold only native kernels, the runner goes through all of it in one call."""

    bodies: tuple[Region, ...]
    flag: str | None  # a buffer of one boolean
    is_parallel: Expression
    allocates: tuple[str, ...] = ()
    frees: tuple[str, ...] = ()

    @property
    def is_native(self) -> bool:
        steps = [step for body in self.bodies for step in body.steps]
        return bool(steps) and all(
            not isinstance(step, Call) and step.is_native and not step.allocates for step in steps
        )


@dataclass(frozen=True, kw_only=True)
class Loop(Control):
    """Goes through its one body at most `count` times, and only while any flag is true."""

    counter: str  # a symbol that counts from 0
    parity: str  # a symbol for the counter's last bit
    count: Expression


@dataclass(frozen=True, kw_only=True)
class Branch(Control):
    """Goes through its first body if its flag is true, and else through its second."""


Step: TypeAlias = Run | Call | Control


def nested(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps in their order, with those of its bodies after each loop or branch."""
    for step in steps:
        yield step
        for body in step.bodies if isinstance(step, Control) else ():
            yield from nested(body.steps)


def buffers_of(step: Step) -> Iterator[str]:
    """Those that its kernels take, and its flags."""
    for part in nested([step]):
        if isinstance(part, Run):
            yield from (name for kernel in part.kernels for name in kernel.buffers)
        elif isinstance(part, Control) and part.flag:
            yield part.flag


@dataclass(frozen=True)
class Plan:
    inputs: tuple[Input, ...]
    sizes: Mapping[str, Expression]  # each over the inputs, the calls that measure, and earlier symbols
    tensors: Mapping[str, Layout]  # those that it allocates; any that no step does are allocated last
    written: frozenset[str]  # the buffers that kernels write
    steps: tuple[Step, ...]
    outputs: tuple[Argument, ...]
    arena: Arena | None = None  # of the native kernels
    scratch_bytes: Expression = 0  # that each of their threads needs
    workspaces: tuple[Arena, ...] = ()  # of Triton's kernels
    takes_over: bool = False  # its inputs come in a list that it empties, to free each after its last use
    # What the kernels take to be true of the inputs' sizes. Dynamo guards on it, and a saved model checks it.
    # What they take to be true of a size from data is checked as soon as that is measured.
    assumptions: tuple[Expression, ...] = ()

    @property
    def measures(self) -> list[str]:
        return [step.result for step in self.steps if isinstance(step, Call) and step.measures]

    @property
    def runs(self) -> list[Run]:
        return [step for step in nested(self.steps) if isinstance(step, Run)]
