"""How the elements of a contraction's operand lie in memory, if the matmul driver can read them there."""

from fuseline.ir.index import Axis, Index, is_linear, volume
from fuseline.ir.rewrite import loads
from fuseline.ir.sizes import Size, estimate
from fuseline.ir.values import IndexValue, Load, Op, Value


def strides(index: Index, *axes: Axis) -> tuple[Size, ...]:
    return tuple(index.coefficient(axis) for axis in axes)


def largest_load(value: Value) -> Load | None:
    return max(loads([value]), key=lambda each: estimate(volume(each.axes)), default=None)


def pieces(value: Value, outer: Axis, depth: Axis) -> list[Load]:
    """The strided matrices, with equal strides, that the value joins along `outer`. Empty if it does not."""
    found: list[Load] = []
    tests: list[Index] = []
    pending = [value]
    while pending:
        each = pending.pop()
        if isinstance(each, Load) and is_linear(each.address, outer, depth):
            found.append(each)
            tests += each.guard
        elif isinstance(each, Op) and each.name == "where" and isinstance(each.args[0], IndexValue):
            pending += each.args[1:]
            tests.append(each.args[0].index)
        else:
            return []
    is_regular = len({strides(each.address, outer, depth) for each in found}) == 1
    return (
        found
        if is_regular and all(is_linear(each, outer) and depth not in each.axes for each in tests)
        else []
    )
