"""How the elements of a contraction's operand lie in memory, if the matmul driver can read them there."""

from fuseline.ir.index import ZERO, Axis, Index, is_linear, substitute, volume
from fuseline.ir.rewrite import loads
from fuseline.ir.sizes import Size, estimate
from fuseline.ir.values import IndexValue, Load, Op, Value


def strides(index: Index, *axes: Axis) -> tuple[Size, ...]:
    return tuple(index.coefficient(axis) for axis in axes)


def largest_load(value: Value) -> Load | None:
    return max(loads([value]), key=lambda load: estimate(volume(load.axes)), default=None)


def _is_strided(address: Index, *axes: Axis) -> bool:
    """Data may choose where the matrix starts."""
    starts = {atom: ZERO for atom in address.indirects if atom.value.axes.isdisjoint(axes)}
    return is_linear(substitute(address, {}, starts), *axes)


def pieces(value: Value, outer: Axis, depth: Axis) -> list[Load]:
    """The strided matrices, with equal strides, that the value joins along `outer`. Empty if it does not."""
    found: list[Load] = []
    tests: list[Index] = []
    pending = [value]
    while pending:
        part = pending.pop()
        if isinstance(part, Load) and _is_strided(part.address, outer, depth):
            found.append(part)
            tests += part.guard
        elif isinstance(part, Op) and part.name == "where" and isinstance(part.args[0], IndexValue):
            pending += part.args[1:]
            tests.append(part.args[0].index)
        else:
            return []
    is_regular = len({strides(load.address, outer, depth) for load in found}) == 1
    return (
        found
        if is_regular and all(is_linear(test, outer) and depth not in test.axes for test in tests)
        else []
    )
