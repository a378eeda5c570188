"""Walking and rebuilding values. Nothing here recurses, so depth is no concern."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from fuseline.ir import values
from fuseline.ir.index import MOST_DIVISIONS, Axis, Index, Indirect, substitute
from fuseline.ir.scalar_ops import SCALAR_OPS
from fuseline.ir.values import Aggregate, Attend, Contract, Dot, IndexValue, Load, Op, Value

MOST_VALUES = 400  # in one kernel


def walk(roots: Iterable[Value], skip: Container[Value] = ()) -> list[Value]:
    """Each value under the roots once, operands first. Values in `skip` are not entered."""
    order: dict[Value, None] = {}
    stack = list(roots)[::-1]
    while stack:
        value = stack[-1]
        if value in order or value in skip:
            stack.pop()
        elif waiting := [
            operand for operand in value.operands if operand not in order and operand not in skip
        ]:
            stack += waiting[::-1]
        else:
            order[stack.pop()] = None
    return list(order)


def loads(roots: Iterable[Value]) -> list[Load]:
    return [value for value in walk(roots) if isinstance(value, Load)]


def is_choice(value: Value) -> bool:
    """Whether positions alone choose between two values."""
    return isinstance(value, Op) and value.name == "where" and not loads(value.args[:1])


def own_cost(value: Value) -> int:
    """The arithmetic in this node alone, in additions."""
    if isinstance(value, Op):
        return SCALAR_OPS[value.name].cost if value.name in SCALAR_OPS else 1
    return 2 * len(value.operands)


def cost(roots: Iterable[Value]) -> int:
    return sum(map(own_cost, walk(roots)))


def is_too_large(root: Value) -> bool:
    """Whether a value is too large for a pass that expands stage after stage to go on."""
    found = walk([root])
    divisions = (index.divisions for value in found for index in value.indices)
    return len(found) > MOST_VALUES or max(divisions, default=0) > MOST_DIVISIONS


def can_fault(roots: Iterable[Value]) -> bool:
    """Whether computing these may hit a bad index, a zero divisor or a refused value."""
    return any(map(_faults, walk(roots)))


def _faults(value: Value) -> bool:
    if isinstance(value, Op) and value.name in SCALAR_OPS and SCALAR_OPS[value.name].can_fault:
        divisor = value.args[1]
        return not (isinstance(divisor, values.Const) and divisor.number)
    return any(index.indirects for index in value.indices)


@dataclass
class Rewriter:
    """Rebuilds values through the simplifying constructors, sharing what they share."""

    axes: Mapping[Axis, Index] = field(default_factory=dict)
    replace_load: Callable[[Load], Value] | None = None  # sees each load after its indices are rewritten
    over: tuple[Axis, ...] | None = None  # the new axes of every aggregate
    drops_checks: bool = False  # drop index checks that the value makes anyway; valid after inlining
    done: dict[Value, Value] = field(default_factory=dict)

    def value(self, root: Value) -> Value:
        for value in walk([root], self.done):
            self.done[value] = self._rebuilt(value)
        return self.done[root]

    def index(self, index: Index) -> Index:
        indirects = {
            atom: values.indirect(self.value(atom.value), atom.bound, wraps=atom.wraps)
            for atom in index.indirects
        }
        return substitute(index, self.axes, indirects)

    def _rebuilt(self, value: Value) -> Value:
        if isinstance(value, Op):
            args = tuple(self.done[arg] for arg in value.args)
            if value.name == "after" and self.drops_checks and _indirects(args[:-1]) <= _indirects(args[-1:]):
                return args[-1]
            return _rebuilt_op(value, args)
        if isinstance(value, Load):
            position = [self.index(index) for index in value.position]
            moved = values.load(value.buffer, position, map(self.index, value.guard))
            return self.replace_load(moved) if self.replace_load and isinstance(moved, Load) else moved
        if isinstance(value, IndexValue):
            index = self.index(value.index)
            is_test = value.dtype == torch.bool
            return values.at_least_zero(index) if is_test else values.index_value(index, value.dtype)
        if isinstance(value, Aggregate):
            over = value.over if self.over is None or isinstance(value, Dot) else self.over
            if isinstance(value, Attend):
                return Attend(
                    value.dtype, value.kind, over, *(self.done[operand] for operand in value.operands)
                )
            if isinstance(value, Contract):
                return value.replaced(over=over, left=self.done[value.left], right=self.done[value.right])
            return value.replaced(over=over, body=self.done[value.body])
        return value


def _indirects(roots: Iterable[Value]) -> set[Indirect]:
    return {atom for value in walk(roots) for index in value.indices for atom in index.indirects}


def _rebuilt_op(value: Op, args: tuple[Value, ...]) -> Value:
    if args == value.args:
        return value
    if value.name == "where":
        return values.where(*args)
    if value.name == "after":
        return Op(value.dtype, "after", args)
    if value.name == "cast":
        return values.cast(args[0], value.dtype)
    return values.op(value.name, *args)


def at(value: Value, axes: Sequence[Axis], position: Sequence[Index], guard: Sequence[Index] = ()) -> Value:
    """A value over `axes` at another position, which need only be valid where `guard` holds."""
    moves = {axis: index for axis, index in zip(axes, position, strict=True) if axis.index is not index}
    if guard:
        guarded = Rewriter(moves, lambda load: values.load(load.buffer, load.position, (*load.guard, *guard)))
        return guarded.value(value)
    return Rewriter(moves).value(value) if moves else value
