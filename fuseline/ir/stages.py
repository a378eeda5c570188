"""A graph as lowering leaves it: a sequence of stages, each the only writer of its result."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch

from fuseline.ir.buffers import Buffer, View
from fuseline.ir.index import Axis, Index
from fuseline.ir.origin import Origin
from fuseline.ir.rewrite import Rewriter, loads, walk
from fuseline.ir.values import Load, Value, load
from fuseline.plan.expressions import Expression


@dataclass(frozen=True)
class Variable:
    """A Python object that kernels never look into: a tuple, a float, a tensor of an unknown kind."""

    name: str


@dataclass(frozen=True, eq=False)
class Define:
    """`buffer[axes] = value`. An aggregate only ever stands at the top of the value."""

    buffer: Buffer
    axes: tuple[Axis, ...]
    value: Value
    origins: tuple[Origin, ...]  # the last is the op that the buffer is a result of
    is_split: bool = False  # one of the two steps of a reduction

    @property
    def name(self) -> str:
        return self.buffer.name

    @property
    def position(self) -> tuple[Index, ...]:
        return tuple(axis.index for axis in self.axes)

    def element(self, axes: Iterable[Axis]) -> Value:
        """A load of its result, where these axes are the position."""
        return load(self.buffer, [axis.index for axis in axes])

    def rewritten(self, rewriter: Rewriter) -> "Define":
        return replace(self, value=rewriter.value(self.value))

    @cached_property
    def loads(self) -> list[Load]:
        return loads([self.value])

    @cached_property
    def reads(self) -> list[str]:
        return list(dict.fromkeys(load.buffer.name for load in self.loads))


@dataclass(frozen=True, eq=False)
class Scatter:
    """`buffer` is `base` after `base[position] = value` at each point of the axes, in order.

    It takes over the memory of `base`, so it runs after every other reader of `base`.
    """

    buffer: Buffer
    base: Buffer
    axes: tuple[Axis, ...]
    position: tuple[Index, ...]
    value: Value
    combiner: str | None  # merges the value with the old element instead of replacing it
    origins: tuple[Origin, ...]

    @property
    def name(self) -> str:
        return self.buffer.name

    @property
    def is_whole(self) -> bool:
        """Whether it replaces each element once."""
        is_direct = self.position == tuple(axis.index for axis in self.axes) and self.combiner is None
        return is_direct and self.buffer.shape == tuple(axis.extent for axis in self.axes)

    def rewritten(self, rewriter: Rewriter) -> "Scatter":
        return replace(
            self, value=rewriter.value(self.value), position=tuple(map(rewriter.index, self.position))
        )

    @cached_property
    def loads(self) -> list[Load]:
        return loads([self.value, *(atom.value for index in self.position for atom in index.indirects)])

    @cached_property
    def reads(self) -> list[str]:
        return list(dict.fromkeys([self.base.name, *(load.buffer.name for load in self.loads)]))


@dataclass(frozen=True, eq=False)
class Call:
    """An op left to PyTorch, or plain Python work. Arguments nest Views, Variables, sizes and constants."""

    result: Buffer | Variable
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    origin: Origin
    reason: str | None = None  # why it is not compiled; None if there was nothing to compile
    denied: bool = False  # by the user
    has_effects: bool = False  # draws random numbers, say: it is never pruned or reordered with its like
    mutates: bool = False  # so nothing moves across it
    measures: bool = False  # symbols are read off its result, so no later stage moves ahead of it

    @property
    def name(self) -> str:
        return self.result.name

    @cached_property
    def reads(self) -> list[str]:
        return list(dict.fromkeys(references((self.args, self.kwargs))))


Stage = Define | Scatter | Call


@dataclass(frozen=True)
class Signature:
    """What a graph takes and gives."""

    inputs: tuple[Buffer | Variable, ...]
    outputs: tuple[Any, ...]  # as a Call's arguments
    symbols: Mapping[str, Expression] = field(default_factory=dict)  # see `Plan.sizes`
    constants: Mapping[str, Any] = field(default_factory=dict)  # further inputs, by name
    frozen: frozenset[str] = frozenset()  # the inputs that are the same in every call
    assumptions: tuple[Expression, ...] = ()  # see `Plan`
    takes_over: bool = False  # its inputs come in a list that it empties, to free each after its last use


@dataclass(frozen=True)
class Graph:
    signature: Signature
    stages: tuple[Stage, ...]

    @cached_property
    def defines(self) -> Mapping[str, Define]:
        return {stage.name: stage for stage in self.stages if isinstance(stage, Define)}

    @cached_property
    def fixed(self) -> frozenset[str]:
        """The frozen inputs, and the stages that follow from them alone."""
        fixed = set(self.signature.frozen)
        for stage in self.stages if fixed else ():
            if (
                isinstance(stage, Define)
                and fixed.issuperset(stage.reads)
                and is_fixed(stage.value, fixed, stage.axes)
            ):
                fixed.add(stage.name)
        return frozenset(fixed)

    def expanded(
        self,
        expand: Callable[[Define], Iterable[Stage]],
        on_device: Callable[[torch.device], bool] = lambda _: True,
    ) -> "Graph":
        """Replaces each `Define` on a chosen device, in order, by the stages that `expand` gives for it."""
        parts = (
            expand(stage) if isinstance(stage, Define) and on_device(stage.buffer.device) else [stage]
            for stage in self.stages
        )
        return replace(self, stages=tuple(chain.from_iterable(parts)))


def is_fixed(value: Value, fixed: Container[str], axes: Iterable[Axis] = ()) -> bool:
    """Whether a value can be computed ahead of the call, at each point of its own axes and of these."""
    return all(isinstance(axis.extent, int) for axis in axes) and value in fixed_values(value, fixed)


def fixed_values(root: Value, fixed: Container[str]) -> set[Value]:
    """The values under the root that read only the `fixed` buffers, and use no run-time size."""
    found: set[Value] = set()
    for value in walk([root]):
        if (
            (not isinstance(value, Load) or value.buffer.name in fixed)
            and found.issuperset(value.operands)
            and all(isinstance(axis.extent, int) for axis in (*value.axes, *getattr(value, "over", ())))
            and not any(index.symbols for index in value.indices)
        ):
            found.add(value)
    return found


def references(argument: Any) -> Iterator[str]:
    """The names of the buffers and variables in a Call's argument."""
    if isinstance(argument, View):
        yield argument.buffer.name
    elif isinstance(argument, Variable):
        yield argument.name
    elif isinstance(argument, list | tuple | Mapping):
        for item in argument.values() if isinstance(argument, Mapping) else argument:
            yield from references(item)
