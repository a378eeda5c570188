"""Stores, in the order in which it is read, an operand that a window would read across its grain.

A window visits each element many times, so one pass to transpose or compute the operand pays.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fuseline.ir import sizes
from fuseline.ir.buffers import contiguous
from fuseline.ir.convolution import roles_of
from fuseline.ir.index import ZERO, Axis, Index, make_axes, volume
from fuseline.ir.rewrite import Rewriter, at, can_fault, loads, walk
from fuseline.ir.stages import Define, Graph, Stage
from fuseline.ir.values import Contract, Load, Op, Reduce, Value, load
from fuseline.lowering.layout import is_convolution

FEWEST_REUSES = 8


def copy_across_grain(graph: Graph) -> Graph:
    stages: list[Stage] = []
    for stage in graph.stages:
        if isinstance(stage, Define) and is_convolution(stage):
            stages += _with_image(stage)
        elif isinstance(stage, Define) and isinstance(stage.value, Reduce):
            stages += _with_filters(stage)
        else:
            stages.append(stage)
    return replace(graph, stages=tuple(stages))


def _with_image(stage: Define) -> list[Define]:
    """A convolution's left operand, padding included, with its channels innermost."""
    product = stage.value
    assert isinstance(product, Contract)
    roles = roles_of(product, stage.axes)
    if roles is None or volume(roles.taps) == 1:
        return [stage]
    sample, group, source = roles.sample, roles.group, roles.source
    if _lies_along(product.left, source) or can_fault([product.left]):
        return [stage]
    axes: list[Axis] = [sample]
    reached: list[Index] = [sample.index]
    moves: dict[Axis, Index] = {}
    for position, tap in zip(roles.positions, roles.taps, strict=True):
        if (sliding := _sliding(product.left, position, tap)) is None:
            return [stage]
        fine, index = sliding
        assert index.bounds is not None
        axes.append(Axis(f"reached{len(axes)}", sizes.normal(index.bounds[1] + 1)))
        reached.append(index)
        moves |= {position: ZERO, tap: ZERO, fine: axes[-1].index}
    axes += [group, source]
    reached += [group.index, source.index]
    image = Rewriter(moves).value(product.left)
    if not image.axes.issubset(axes) or at(image, axes, reached) is not product.left:
        return [stage]
    copy = _stored(stage, "image", axes, image)
    left = load(copy.buffer, reached)
    return [copy, replace(stage, value=Contract(product.dtype, product.over, left, product.right))]


def _lies_along(operand: Value, axis: Axis) -> bool:
    """Whether the operand is one load, at most padded and widened, that is contiguous along the axis."""
    values = walk([operand])
    is_plain = all(each.name in ("where", "bit_and", "cast") for each in values if isinstance(each, Op))
    addresses = [each.address for each in values if isinstance(each, Load)]
    return (
        is_plain
        and len(addresses) == 1
        and addresses[0].is_affine
        and (axis.extent == 1 or addresses[0].coefficient(axis) == 1)
    )


def _sliding(operand: Value, position: Axis, tap: Axis) -> tuple[Axis, Index] | None:
    """The index through which the two axes reach the operand, and the one of them that moves it by 1."""
    if position.extent == 1 or tap.extent == 1:
        return (tap, tap.index) if position.extent == 1 else (position, position.index)
    for form in (form for each in walk([operand]) for index in each.indices for form in index.linear_forms()):
        for fine, coarse in ((tap, position), (position, tap)):
            steps = form.coefficient(coarse), form.coefficient(fine)
            if 0 not in steps and (ratio := sizes.exact_quotient(*steps)) and sizes.at_most(1, ratio):
                return fine, fine.index + coarse.index * ratio
    return None


def _with_filters(stage: Define) -> list[Define]:
    """The small operands of a reduction, such as a depthwise filter, with the grain of its large ones."""
    reduction, outer = stage.value, [axis for axis in stage.axes if axis.extent != 1]
    assert isinstance(reduction, Reduce)
    streamed = [each.address for each in stage.loads if each.axes.issuperset(outer)]
    grain = [axis for axis in outer if {address.coefficient(axis) for address in streamed} == {1}]
    if not grain:
        return [stage]
    innermost = grain[0]
    loops = sorted((*reduction.over, *outer), key=lambda axis: axis is innermost)
    copies: list[Define] = []
    tables: dict[Value, Value] = {}
    for operand in _reused(reduction.body, outer):
        steps = {each.address.coefficient(innermost) for each in loads([operand])}
        if not steps.issubset((0, 1)) and not can_fault([operand]):
            axes = [axis for axis in loops if axis in operand.axes]
            copies.append(_stored(stage, f"filter{len(copies)}", axes, operand))
            tables[operand] = load(copies[-1].buffer, [axis.index for axis in axes])
    return [*copies, replace(stage, value=Rewriter(done=tables).value(reduction)) if copies else stage]


def _reused(body: Value, axes: Sequence[Axis]) -> Iterator[Value]:
    """The largest parts of the body that many points of the axes have in common."""

    def is_reused(value: Value) -> bool:
        return sizes.estimate(volume(axis for axis in axes if axis not in value.axes)) >= FEWEST_REUSES

    parts = (part for value in walk([body]) if not is_reused(value) for part in value.operands)
    return filter(is_reused, dict.fromkeys(parts))


def _stored(reader: Define, role: str, axes: Sequence[Axis], value: Value) -> Define:
    shape = [axis.extent for axis in axes]
    own = make_axes("i", shape)
    buffer = contiguous(f"{reader.name}_{role}", value.dtype, shape, reader.buffer.device)
    return Define(buffer, own, at(value, axes, [axis.index for axis in own]), reader.origins)
