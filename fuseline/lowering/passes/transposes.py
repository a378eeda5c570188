"""Adds transposing stages, so that no stage reads its large operands with a stride.

    before:  y[h, w, c] = sum(x[h + r, w + s, c] * filter[c, r, s] for r, s)
    after:   table[r, s, c] = filter[c, r, s]
             y[h, w, c] = sum(x[h + r, w + s, c] * table[r, s, c] for r, s)

An operand that is read many times over, by a window or by broadcasting, is worth one pass that stores it
in the order in which it is read. That holds on the CPU, whose vectors cannot gather cheaply. A GPU gets no
transposed copy. It gets only what channels-last group norm needs: sums by columns, and each group's
statistics as a table over the channels, which every element would otherwise compute again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fuseline.ir import sizes
from fuseline.ir.convolution import roles_of, sliding
from fuseline.ir.index import ZERO, Axis, Index, unravel, volume
from fuseline.ir.rewrite import Rewriter, at, can_fault, loads, walk
from fuseline.ir.stages import Define, Graph
from fuseline.ir.values import (
    Aggregate,
    Contract,
    Load,
    Op,
    Reduce,
    Value,
    cast,
    load,
    reduced_axes,
    stored_type,
)
from fuseline.lowering.passes.tables import stored
from fuseline.target import Target

FEWEST_REUSES = 16
FEWEST_ROWS = 32
MOST_TERMS = 256
LINE = 16  # elements in a cache line

Images = dict[tuple[Value, tuple[Axis, ...]], Define]  # by value and axes: convolutions may share one


def transpose_strided_operands(graph: Graph, target: Target) -> Graph:
    images: Images = {}
    return graph.expanded(lambda stage: _with_copies(stage, target.is_cpu(stage.buffer.device), images))


def _with_copies(stage: Define, transposes: bool, images: Images) -> list[Define]:
    if isinstance(stage.value, Contract):
        return _with_image(stage, images) if transposes else [stage]
    if isinstance(stage.value, Reduce) or not isinstance(stage.value, Aggregate):
        return [part for step in _by_columns(stage) for part in _with_tables(step, transposes)]
    return [stage]


def _with_image(stage: Define, images: Images) -> list[Define]:
    """Copies a convolution's left operand, padding included, with its channels innermost."""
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
        if (slides := sliding(product.left, position, tap)) is None:
            return [stage]
        fine, index = slides
        assert index.bounds is not None
        axes.append(Axis(f"reached{len(axes)}", sizes.normal(index.bounds[1] + 1)))
        reached.append(index)
        moves |= {position: ZERO, tap: ZERO, fine: axes[-1].index}
    axes += [group, source]
    reached += [group.index, source.index]
    image = Rewriter(moves).value(product.left)
    if not image.axes.issubset(axes) or at(image, axes, reached) is not product.left:
        return [stage]
    dtype = stored_type(image) if image.dtype.is_floating_point else product.factor_type
    copy = stored(stage, "image", axes, cast(image, dtype))
    shared = images.setdefault((copy.value, copy.axes), copy)
    left = cast(load(shared.buffer, reached), product.dtype)
    reader = replace(stage, value=product.replaced(left=left))
    return [copy, reader] if shared is copy else [reader]


def _lies_along(operand: Value, axis: Axis) -> bool:
    """Whether the operand is one load, at most padded and widened, that is contiguous along the axis."""
    values = walk([operand])
    is_plain = all(value.name in ("where", "bit_and", "cast") for value in values if isinstance(value, Op))
    addresses = [value.address for value in values if isinstance(value, Load)]
    return (
        is_plain
        and len(addresses) == 1
        and addresses[0].is_affine
        and (axis.extent == 1 or addresses[0].coefficient(axis) == 1)
    )


def _by_columns(stage: Define) -> list[Define]:
    """Where a result reduces a few neighbouring columns, as in group norm, each is reduced first."""
    reduction = stage.value
    if not isinstance(reduction, Reduce) or not (streamed := _streamed(stage)):
        return [stage]
    member = _axis_with_step(streamed, reduction.over, 1)
    group = member and _axis_with_step(streamed, stage.axes, member.extent)
    rows = tuple(axis for axis in reduction.over if axis is not member)
    if member is None or group is None or sizes.estimate(volume(rows)) < FEWEST_ROWS:
        return [stage]
    if not isinstance(member.extent, int) or member.extent % LINE == 0 or member.extent > 4 * LINE:
        return [stage]
    column = Axis("column", volume((group, member)))
    body = at(reduction.body, (group, member), unravel(column.index, (group.extent, member.extent)))
    others = [axis for axis in stage.axes if axis is not group]
    columns = stored(stage, "columns", [*others, column], Reduce(body.dtype, reduction.combiner, rows, body))
    partial = load(
        columns.buffer, [*(axis.index for axis in others), group.index * member.extent + member.index]
    )
    total = replace(stage, value=Reduce(partial.dtype, reduction.combiner, (member,), partial))
    return [replace(step, is_split=True) for step in (columns, total)]


def _with_tables(stage: Define, transposes: bool) -> list[Define]:
    """Small operands, such as a depthwise filter or a statistic of each group, in the large ones' order."""
    over = reduced_axes(stage.value)
    streamed, usable_steps = _streamed(stage), {0, 1}
    if not streamed and transposes and _sums_products(stage):  # both factors are reused, so the result leads
        streamed, usable_steps = [stage.buffer.address(stage.position)], {0, 1, 2}
    if (innermost := _axis_with_step(streamed, stage.axes, 1)) is None:
        return [stage]
    loops = sorted((*over, *stage.axes), key=lambda axis: axis is innermost)
    copies: list[Define] = []
    tables: dict[Value, Value] = {}
    for operand in _reused(stage):
        addresses = [source.address for source in loads([operand])]
        is_divided = any(
            innermost in address.axes and address.coefficient(innermost) == 0 for address in addresses
        )
        is_strided = bool(over) and any(
            address.coefficient(innermost) not in usable_steps for address in addresses
        )
        if (is_divided or (transposes and is_strided)) and not can_fault([operand]):
            axes = [axis for axis in loops if axis in operand.axes]
            copies.append(stored(stage, f"table{len(copies)}", axes, operand))
            tables[operand] = copies[-1].element(axes)
    return [*copies, stage.rewritten(Rewriter(done=tables)) if copies else stage]


def _sums_products(stage: Define) -> bool:
    """Whether it is a short matrix product or a convolution that was left to the ordinary loops."""
    total = stage.value
    if not isinstance(total, Reduce) or not isinstance(total.body, Op) or total.body.name != "mul":
        return False
    return total.combiner == "add" and sizes.at_most(volume(total.over), MOST_TERMS)


def _streamed(stage: Define) -> list[Index]:
    """The addresses that move with every axis, reduced or not."""
    over = reduced_axes(stage.value)
    axes = [axis for axis in (*stage.axes, *over) if axis.extent != 1]
    return [source.address for source in stage.loads if source.axes.issuperset(axes)]


def _axis_with_step(addresses: Sequence[Index], axes: Sequence[Axis], step: sizes.Size) -> Axis | None:
    return next(
        (axis for axis in axes if {address.coefficient(axis) for address in addresses} == {step}), None
    )


def _reused(stage: Define) -> Iterator[Value]:
    """The largest parts of the value that many of the stage's points have in common."""
    over = reduced_axes(stage.value)

    def is_reused(value: Value) -> bool:
        others = (axis for axis in (*stage.axes, *over) if axis not in value.axes)
        return value is not stage.value and sizes.estimate(volume(others)) >= FEWEST_REUSES

    parts = (part for value in walk([stage.value]) if not is_reused(value) for part in value.operands)
    return filter(is_reused, dict.fromkeys(parts))
