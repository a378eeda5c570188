"""Computes a narrow convolution of channels-first tensors plane by plane, so that neither is transposed.

    before:  y[n, h, w, target] = contract(x[n, source, h + i, w + j], filter for i, j, source)
    after:   y[n, target, h, w] = sum(x[n, source, h + i, w + j] * filter for i, j, source)

Lanes then run along the rows of the image. A wide convolution does so much with each element that it can
afford to put its channels innermost, and then its narrow neighbours do too.
"""

from collections.abc import Sequence
from dataclasses import replace

from fuseline.ir.convolution import Roles, roles_of
from fuseline.ir.index import volume
from fuseline.ir.rewrite import loads
from fuseline.ir.sizes import at_most, estimate
from fuseline.ir.stages import Define, Graph
from fuseline.ir.values import Contract, Reduce
from fuseline.lowering.passes.layout import FEWEST_CHANNELS
from fuseline.lowering.passes.tables import stored
from fuseline.lowering.passes.transposes import FEWEST_REUSES
from fuseline.lowering.uses import Use, uses_of
from fuseline.target import Target

FEW_SOURCES, FEW_TARGETS, FEW_TERMS = 4, 8, 32  # in a group; any one of them makes it narrow
MOST_TERMS = 1024
SHORTEST_ROW = 8  # fewer pixels would leave most of a vector idle


def keep_planes(graph: Graph, target: Target) -> Graph:
    convolutions = {
        name: roles
        for name, stage in graph.defines.items()
        if isinstance(stage.value, Contract)
        and (roles := roles_of(stage.value, stage.axes))
        and not roles.is_gradient
    }
    uses = uses_of(graph) if convolutions else {}
    planar = {
        name
        for name, roles in convolutions.items()
        if _is_narrow(roles) and _lies_in_planes(graph.defines[name], roles, uses[name])
    }
    if len(planar) < len(convolutions):
        planar = {name for name in planar if _has_few_channels(convolutions[name])}
    return graph.expanded(
        lambda stage: _by_planes(stage, convolutions[stage.name]) if stage.name in planar else [stage],
        target.is_cpu,
    )


def _is_narrow(roles: Roles) -> bool:
    terms = volume((*roles.taps, roles.source))
    limits = (roles.source.extent, FEW_SOURCES), (roles.target.extent, FEW_TARGETS), (terms, FEW_TERMS)
    return at_most(terms, MOST_TERMS) and any(at_most(size, limit) for size, limit in limits)


def _has_few_channels(roles: Roles) -> bool:
    """Whether both images stay channels-first even beside a wide convolution."""
    return all(
        at_most(volume((roles.group, channel)), FEWEST_CHANNELS - 1)
        for channel in (roles.source, roles.target)
    )


def _lies_in_planes(stage: Define, roles: Roles, uses: Sequence[Use]) -> bool:
    product, row = stage.value, roles.positions[-1]
    assert isinstance(product, Contract)
    steps = {image.address.coefficient(row) for image in loads([product.left])}
    # For a larger stride, a later pass unfolds the image into a table, which should not outgrow the result.
    may_unfold = at_most(max(FEWEST_REUSES, estimate(volume(product.over))), roles.target.extent)
    return (
        product.dtype.is_floating_point
        and estimate(row.extent) >= SHORTEST_ROW
        and (steps in ({1}, {2}) or may_unfold)
        and all(reader.buffer.strides[-1:] == (1,) for reader, _ in uses)
    )


def _by_planes(stage: Define, roles: Roles) -> list[Define]:
    product = stage.value
    assert isinstance(product, Contract)
    over = tuple(axis for axis in product.over if axis.extent != 1)
    axes = (roles.sample, *roles.phases, roles.group, roles.target, *roles.positions)
    planes = stored(stage, "planes", axes, Reduce(product.dtype, "add", over, product.left * product.right))
    return [planes, replace(stage, value=planes.element(axes))]
