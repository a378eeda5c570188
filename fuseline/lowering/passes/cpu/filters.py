"""Transposes the filters of a transposed convolution, once in each call. Frozen ones are packed instead.

    before:  y = contract(x, w[source, target, tap] for tap, source)
    after:   t[source, tap, target] = w[source, target, tap]
             y = contract(x, t[source, tap, target] for tap, source)

A phase of the output reads only some of the taps, so without the copy it would gather every element.
"""

from collections.abc import Container
from dataclasses import replace

from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer, contiguous
from fuseline.ir.convolution import roles_of
from fuseline.ir.index import make_axes
from fuseline.ir.stages import Define, Graph
from fuseline.ir.values import Contract, Load, Value, cast, load, unwidened
from fuseline.target import Target


def transpose_filters(graph: Graph, target: Target) -> Graph:
    copies: dict[Value, Buffer] = {}  # all phases share one
    return graph.expanded(lambda stage: _with_copy(stage, graph.fixed, copies), target.is_cpu)


def _with_copy(stage: Define, fixed: Container[str], copies: dict[Value, Buffer]) -> list[Define]:
    product = stage.value
    if not isinstance(product, Contract) or product.algorithm != "matmul":
        return [stage]
    if not (roles := roles_of(product, stage.axes)) or roles.is_gradient:
        return [stage]
    weight = unwidened(product.right)
    if not isinstance(weight, Load) or weight.guard or weight.buffer.name in fixed:
        return [stage]
    source, target = roles.group.index * roles.source.extent + roles.source.index, roles.target
    area = weight.address.coefficient(target)
    tap = weight.address - (source * target.extent + target.index) * area
    shape = (sizes.product((roles.group.extent, roles.source.extent)), area, target.extent)
    is_whole = weight.buffer.shape == (sizes.product(shape),) and weight.buffer.strides == (1,)
    if not (is_whole and sizes.at_most(2, area) and tap.within(area)):
        return [stage]
    axes = own_source, own_tap, own_target = make_axes("i", shape)
    element = load(
        weight.buffer, [(own_source.index * target.extent + own_target.index) * area + own_tap.index]
    )
    fresh = contiguous(f"{stage.name}_filters", weight.dtype, shape, stage.buffer.device)
    copy = copies.setdefault(element, fresh)
    right = cast(load(copy, [source, tap, target.index]), product.dtype)
    reader = replace(stage, value=product.replaced(right=right))
    return [Define(copy, axes, element, stage.origins), reader] if copy is fresh else [reader]
