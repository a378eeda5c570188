"""What depends on a loop's counter alone: the rows that it selects, and numbers that follow from it.

before:  for t in range(n): h = h + x[:, t] * 0.9**t
after:   the scan's sequences are x.movedim(1, 0) and 0.9 ** arange(n)
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node, Proxy
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true

from fuseline.compiler.patches.dynamo.scalar_indices import dimension_of
from fuseline.compiler.patches.loops.attempts import NotALoopError

_ARITHMETIC = frozenset(
    getattr(operator, name)
    for name in (
        "add",
        "sub",
        "mul",
        "neg",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "lt",
        "le",
        "eq",
        "ne",
        "ge",
        "gt",
    )
)
ON_TENSORS = _ARITHMETIC | {operator.iadd, operator.isub, operator.imul, operator.itruediv}
FROM_DATA = (torch.tensor, torch._refs.tensor, torch.as_tensor)
FILLERS = (torch.full, torch.full_like, "new_full", torch.scalar_tensor, *FROM_DATA)
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_MAY_OVERFLOW = ("add", "sub", "mul")
_SURELY_FITS = 9e18  # under 2**63 by more than a float's rounding


def row(x: Tensor, dim: int, index: Any, width: int | None) -> Tensor:
    """Stands for `x.select(dim, index)`, or for `x.narrow(dim, index, width)`, while a body is traced."""
    return x.select(dim, 0) if width is None else x.narrow(dim, 0, width)


def with_row_apart(
    make_row: Callable[..., Proxy], counters: set[sympy.Symbol], target: Any, args: Any
) -> tuple[Any, Any] | None:
    """For an op that indexes by a counter, the same op on a `row`. Fake tensors cannot take the index."""

    def moves(part: Any) -> bool:
        value = example(part.start if isinstance(part, slice) else part)
        return isinstance(value, torch.SymInt) and not counters.isdisjoint(free_symbols(value))

    if not args or not isinstance(x := example(args[0]), Tensor):
        return None
    if target in ("select", torch.select) and len(args) == 3 and moves(args[2]):
        return operator.getitem, (make_row(args[0], args[1] % x.dim(), args[2], None), ())
    if target not in (operator.getitem, operator.setitem):
        return None
    parts = args[1] if isinstance(args[1], tuple) else (args[1],)
    if (at := next((at for at, part in enumerate(parts) if moves(part)), None)) is None:
        return None
    dim, index, width = dimension_of(x, list(map(example, parts)), at), parts[at], None
    if isinstance(index, slice):
        gap = (
            None
            if index.stop is None or index.step
            else (example(index.stop) - example(index.start)).node.expr
        )
        if gap is None or not gap.is_Integer or gap < 1:
            raise NotALoopError("the width of a slice changes from step to step")
        index, width = index.start, int(gap)
    rest = (*parts[:at], *([] if width is None else [slice(None)]), *parts[at + 1 :])
    return target, (make_row(args[0], dim, index, width), rest, *args[2:])


def example(operand: Any) -> Any:
    node = operand.node if isinstance(operand, Proxy) else operand
    return node.meta.get("example_value") if isinstance(node, Node) else operand


@dataclass(frozen=True)
class Run:
    """The rows that an index takes, if it moves by a fixed stride."""

    dim: int
    start: sympy.Expr
    stride: int
    width: int | None
    index: Node = field(compare=False)

    @staticmethod
    def of(node: Any, counter: sympy.Symbol) -> "Run | None":
        _, dim, index, width = node.args
        start = (position := sympy.expand(example(index).node.expr)).subs(counter, 0)
        stride = sympy.expand((position - start) / counter)
        return Run(dim, start, int(stride), width, index) if stride.is_Integer and stride else None


def lie_inside(x: Tensor, dim: int, start: Any, stride: int, width: int | None, count: Any) -> bool:
    """Whether a run stays in the tensor, and does not pass between -1 and 0. It guards on the answer."""
    least, greatest = (start, start + stride * (count - 1))[:: 1 if stride > 0 else -1]
    if least >= 0:
        return bool(greatest + (width or 1) <= x.shape[dim])
    return width is None and bool(greatest < 0) and bool(least >= -x.shape[dim])


def rows(x: Tensor, dim: int, start: Any, stride: int, width: int | None, count: Any) -> Tensor:
    """The rows of a run, in the order of its steps."""
    if width is not None:
        x = x.unsqueeze(-1) if width == 1 else x.unfold(dim, width, 1)
    span = _span(x, dim, start, stride, count).movedim(dim, 0)
    span = span if width is None else span.movedim(-1, dim + 1)
    return span if stride > 0 else span.flip(0)


def first_of(*run: Any) -> Tensor:
    return rows(*run)[0].clone()


def set_rows(
    x: Tensor, dim: int, start: Any, stride: int, width: int | None, count: Any, new: Tensor
) -> Tensor:
    new = new if width is None else new.squeeze(dim + 1)
    return _span(x, dim, start, stride, count).copy_((new if stride > 0 else new.flip(0)).movedim(0, dim))


def _span(x: Tensor, dim: int, start: Any, stride: int, count: Any) -> Tensor:
    least = start if stride > 0 else start + stride * (count - 1)
    span = x.narrow(dim, least, abs(stride) * (count - 1) + 1)
    return span if abs(stride) == 1 else span[(*[slice(None)] * dim, slice(None, None, abs(stride)))]


def looked_up(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """The row at an index of no dimensions, or the rows at a vector of them."""
    found = x.movedim(dim, 0)[index.reshape(-1)]
    return found if index.dim() else found[0]


def at_each_step(node: Any, is_moving: list[bool]) -> tuple[str, bool]:
    """The first arguments of `arithmetic`, for a number that follows from the counter."""
    is_float = isinstance(example(node), torch.SymFloat)
    # These could raise in Python, or need more than 64 bits.
    may_be_zero = (
        node.target in _DIVISIONS and is_moving[1] and not statically_known_true(example(node.args[1]) > 0)
    )
    if node.target not in _ARITHMETIC or may_be_zero or (node.target is operator.pow and not is_float):
        raise NotALoopError(f"the counter goes into {node.target}")
    operands = map(example, node.args)
    return node.target.__name__, is_float or any(isinstance(x, float | torch.SymFloat) for x in operands)


def arithmetic(name: str, has_floats: bool, *operands: Any) -> Tensor:
    """Python's arithmetic, on vectors of numbers. An overflow divides by zero, so that Python takes over."""
    compute = getattr(operator, name)
    if not has_floats and name not in _MAY_OVERFLOW:
        return compute(*operands)
    wide = compute(*(x.double() if isinstance(x, Tensor) else x for x in operands))
    return wide if has_floats else compute(*operands) // (wide.abs() < _SURELY_FITS).long()


def with_number(name: str, is_number_first: bool, first: Tensor, second: Tensor) -> Tensor:
    """An operator on a tensor and on one of no dimensions that stands for a number, promoted as that is."""
    number, x = (first, second) if is_number_first else (second, first)
    if not x.dim():  # it would yield to the number's type
        return (
            with_number(name, False, x[None], number)[0]
            if x is first
            else with_number(name, True, number, x[None])[0]
        )
    if number.is_floating_point() and not (x.is_floating_point() or x.is_complex()):
        number = number.to(torch.get_default_dtype())
    return getattr(operator, name)(*((number, x) if is_number_first else (x, number)))
