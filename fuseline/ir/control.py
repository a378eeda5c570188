"""Loops and branches: calls whose work is given by stages of their own.

    loop for step < n:                               state has two halves, and starts as `first`
      next[i] = state[parity, i] * a[step, i]        next lies in state[1 - parity]
      y[i] = next[i] + 1                             y lies in ys[step]

A body shares the names and the symbols of the graph around it, and loads from that graph's buffers. It gives
its results through windows. Passes that know nothing of this see a `Call`.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from fuseline.ir.buffers import Buffer, View
from fuseline.ir.kernels import Kernel
from fuseline.ir.sizes import Size
from fuseline.ir.stages import Call, Graph, Signature, Stage, Variable

Step = Stage | Kernel


@dataclass(frozen=True)
class Window:
    """A body's buffer that lies in a result of its loop or branch, from element `start + index * stride`."""

    buffer: Buffer
    owner: Buffer
    start: Size = 0
    index: Size = 0  # the loop's counter, or its parity
    stride: Size = 0


@dataclass(frozen=True, eq=False)
class Region:
    """A body. It never reads the elements that its windows cover."""

    steps: tuple[Any, ...]  # stages, or after fusion kernels and calls
    windows: tuple[Window, ...]

    @cached_property
    def reads(self) -> list[str]:
        """What it takes from outside."""
        own = {name for step in self.steps for name in written_by(step)}
        return list(dict.fromkeys(name for step in self.steps for name in step.reads if name not in own))

    def graph(self, frozen: Iterable[str] = ()) -> Graph:
        outputs = tuple(View.of(window.buffer) for window in self.windows)
        fixed = frozenset(frozen).intersection(self.reads)
        return Graph(Signature(tuple(map(Variable, self.reads)), outputs, frozen=fixed), self.steps)

    def holding(self, steps: Iterable[Step]) -> "Region":
        return replace(self, steps=tuple(steps))


@dataclass(frozen=True, eq=False, kw_only=True)
class Control(Call):
    bodies: tuple[Region, ...]
    flag: Buffer | None = None  # one boolean
    # By a result's name, the buffer whose memory it takes over. Nothing else may read that one.
    starts: Mapping[str, Buffer] = field(default_factory=dict)

    @cached_property
    def results(self) -> dict[str, Buffer]:
        return {window.owner.name: window.owner for body in self.bodies for window in body.windows}

    @cached_property
    def reads(self) -> list[str]:
        given = (buffer.name for buffer in (*self.starts.values(), self.flag) if buffer)
        names = dict.fromkeys([*given, *(name for body in self.bodies for name in body.reads)])
        return [name for name in names if name not in self.results]

    def with_bodies(self, bodies: Iterable[Region]) -> Self:
        return replace(self, bodies=tuple(bodies))


@dataclass(frozen=True, eq=False, kw_only=True)
class Loop(Control):
    """Runs its one body `count` times, or else for as long as its flag is true."""

    counter: Size  # a symbol that counts from 0
    parity: Size  # a symbol for the counter's last bit
    count: Size | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Branch(Control):
    """Runs its first body if its flag is true, and else its second."""


def written_by(step: Step) -> Iterable[str]:
    if isinstance(step, Kernel):
        return step.written
    return step.results if isinstance(step, Control) else (step.name,)


def nested(steps: Iterable[Any]) -> Iterator[Any]:
    """The steps in their order, with those of its bodies after each loop or branch."""
    for step in steps:
        yield step
        for body in step.bodies if isinstance(step, Control) else ():
            yield from nested(body.steps)


def leaves(steps: Iterable[Any]) -> list[Any]:
    """The steps in their order, with each loop or branch replaced by those of its bodies."""
    return [step for step in nested(steps) if not isinstance(step, Control)]


def controls(steps: Iterable[Any]) -> list[Control]:
    return [step for step in nested(steps) if isinstance(step, Control)]


def windows(steps: Iterable[Any]) -> dict[str, Window]:
    """By the names of their buffers, at any depth."""
    bodies = (body for control in controls(steps) for body in control.bodies)
    return {window.buffer.name: window for body in bodies for window in body.windows}
