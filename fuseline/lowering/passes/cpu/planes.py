"""Computes a narrow convolution of channels-first tensors plane by plane, so that neither is transposed.

    before:  y[n, h, w, target] = contract(x[n, source, h + i, w + j], filter for i, j, source)
    after:   y[n, target, h, w] = sum(x[n, source, h + i, w + j] * filter for i, j, source)

Lanes then run along the rows of the image. A wide convolution does so much with each element that it can
afford to put its channels innermost, and then its narrow neighbours do too. In one dimension it need
not: it stays a matrix product, of the filters with windows that are copied along the row.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fuseline.ir.convolution import Roles, roles_of
from fuseline.ir.index import volume
from fuseline.ir.rewrite import loads
from fuseline.ir.sizes import at_most, estimate
from fuseline.ir.stages import Define, Graph, is_fixed
from fuseline.ir.values import Aggregate, Contract, Reduce, Value, stored_type
from fuseline.lowering.passes.layout import FEWEST_CHANNELS
from fuseline.lowering.passes.tables import stored
from fuseline.lowering.passes.transposes import FEWEST_REUSES
from fuseline.lowering.uses import Use, uses_of
from fuseline.target import Target

FEW_SOURCES, FEW_TARGETS, FEW_TERMS = 4, 8, 32  # in a group; any one of them makes it narrow
MOST_TERMS, MOST_UNFOLDED = 1024, 64
LONG_ROW = 128  # pixels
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

    def suits_planes(stage: Define, roles: Roles) -> bool:
        is_fit = _is_narrow(roles) or _is_one_long_row(stage, roles, graph, target)
        return is_fit and _reads_planes(stage, roles, target) and _is_read_in_planes(stage, uses)

    planar = {name for name, roles in convolutions.items() if suits_planes(graph.defines[name], roles)}
    if len(planar) < len(convolutions):
        planar = {name for name in planar if _has_few_channels(convolutions[name])}
    return graph.expanded(
        lambda stage: _by_planes(stage, convolutions[stage.name]) if stage.name in planar else [stage],
        target.is_cpu,
    )


def _is_narrow(roles: Roles) -> bool:
    terms, few_targets = (
        volume((*roles.taps, roles.source)),
        FEW_TARGETS * (1 if roles.group.extent == 1 else 2),
    )
    limits = (roles.source.extent, FEW_SOURCES), (roles.target.extent, few_targets), (terms, FEW_TERMS)
    return at_most(terms, MOST_TERMS) and any(at_most(size, limit) for size, limit in limits)


def _is_one_long_row(stage: Define, roles: Roles, graph: Graph, target: Target) -> bool:
    """Whether the driver can multiply panels of the image by the filters as they lie."""
    product, (row, *others) = stage.value, roles.positions
    assert isinstance(product, Contract)
    is_packed = is_fixed(product.right, graph.fixed) or stored_type(product.right) != product.dtype
    return (
        not (others or roles.phases or is_packed)
        and roles.group.extent == 1
        and target.precision == "full"
        and estimate(row.extent) >= LONG_ROW
    )


def _has_few_channels(roles: Roles) -> bool:
    """Whether both images stay channels-first even beside a wide convolution."""
    return all(
        at_most(volume((roles.group, channel)), FEWEST_CHANNELS - 1)
        for channel in (roles.source, roles.target)
    )


def _reads_planes(stage: Define, roles: Roles, target: Target) -> bool:
    product, row = stage.value, roles.positions[-1]
    assert isinstance(product, Contract)
    steps = {image.address.coefficient(row) for image in loads([product.left])}
    terms = estimate(volume(product.over))
    if steps == {2}:  # without AVX-512 the shuffles cost more than to transpose a result of many channels
        is_contiguous = target.cpu.vector_bytes == 64 or at_most(roles.target.extent, FEW_TARGETS)
    else:  # a later pass unfolds a strided image into a table, which should not outgrow the result
        may_unfold = terms <= MOST_UNFOLDED and at_most(max(FEWEST_REUSES, terms), roles.target.extent)
        is_contiguous = steps == {1} or (may_unfold and _is_narrow(roles))
    return product.dtype.is_floating_point and estimate(row.extent) >= SHORTEST_ROW and is_contiguous


def _is_read_in_planes(stage: Define, uses: Mapping[str, Sequence[Use]]) -> bool:
    """Whether the result is channels-first, and nothing then runs along its channels, as after patches."""
    pending = {reader.name: reader for reader, _ in uses[stage.name]}
    seen = set(pending)
    while pending:
        _, image = pending.popitem()
        if len(image.buffer.shape) < 3 or image.buffer.strides[-1] != 1:
            return False
        for reader, element in uses[image.name]:
            value = reader.value
            if isinstance(value, Contract) and value.roles:
                continue
            innermost = (value.over if isinstance(value, Aggregate) else reader.axes)[-1:]
            channel, *_, pixel = (index.axes for index in element.position[1:])
            if channel.intersection(innermost) and pixel.isdisjoint(innermost):
                return False
            if reader.name not in seen and reader.buffer.shape == image.buffer.shape:
                seen.add(reader.name)
                pending[reader.name] = reader
    return True


def _by_planes(stage: Define, roles: Roles) -> list[Define]:
    product = stage.value
    assert isinstance(product, Contract)
    over = tuple(axis for axis in (roles.source, *roles.taps) if axis.extent != 1)
    axes = (roles.sample, *roles.phases, roles.group, roles.target, *roles.positions)
    if _is_narrow(roles):
        total: Value = Reduce(product.dtype, "add", over, product.left * product.right)
    else:
        total = Contract(product.dtype, over, product.right, product.left)
    planes = stored(stage, "planes", axes, total)
    return [planes, replace(stage, value=planes.element(axes))]
