"""Gives the buffers that only kernels see the strides that their writers and readers want.

    before:  y[n, c, h, w] = conv(x, ...)  with strides (C*H*W, H*W, W, 1), as eager has them
    after:   y[n, c, h, w] = conv(x, ...)  with strides (H*W*C, 1, W*C, C)
             and, only if PyTorch sees y, a copy with eager's strides

A convolution writes its channels innermost, and wants to read them so. Any other stage has its channels
where they come from, or else where they go. A graph without a convolution is left as it is, and
so is one for a GPU, where cuDNN takes convolutions in eager's layouts.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer, nesting_order
from fuseline.ir.convolution import roles_of
from fuseline.ir.index import Axis, volume
from fuseline.ir.rewrite import Rewriter, loads
from fuseline.ir.stages import Call, Define, Graph, Scatter, Stage
from fuseline.ir.values import Contract, Load, load
from fuseline.lowering.uses import seen_outside_kernels
from fuseline.target import Target

FEWEST_CHANNELS = 8  # fewer would leave most of a vector idle

Dims = frozenset[int]


def choose_layouts(graph: Graph, target: Target) -> Graph:
    """This runs before inlining, which weighs each value by the loops that it will be computed in."""
    channels = _channel_dims(
        [stage for stage in graph.defines.values() if target.is_cpu(stage.buffer.device)]
    )
    if not channels:
        return graph
    seen = seen_outside_kernels(graph)
    scattered = {stage.base.name for stage in graph.stages if isinstance(stage, Scatter)}
    read = {name for stage in graph.stages if not isinstance(stage, Call) for name in stage.reads}
    movable = (channels.keys() & read) - scattered
    moved: dict[str, Buffer] = {}
    rewriter = Rewriter(replace_load=lambda old: old.from_buffer(moved.get(old.buffer.name, old.buffer)))
    stages: list[Stage] = []
    for stage in graph.stages:
        if not isinstance(stage, Call) and not moved.keys().isdisjoint(stage.reads):
            stage = stage.rewritten(rewriter)
        if not isinstance(stage, Define) or stage.name not in movable:
            stages.append(stage)
            continue
        buffer = _with_innermost(stage.buffer, channels[stage.name])
        if buffer is stage.buffer:
            stages.append(stage)
        elif stage.name in seen:  # PyTorch gets a copy, which the same kernel will store
            own = moved[stage.name] = buffer.renamed(f"{stage.name}_own")
            stages += [replace(stage, buffer=own), replace(stage, value=load(own, stage.position))]
        else:
            moved[stage.name] = buffer
            stages.append(replace(stage, buffer=buffer))
    return replace(graph, stages=tuple(stages))


def _channel_dims(stages: list[Define]) -> dict[str, Dims]:
    """The dimensions that hold channels, for each buffer that is connected with a convolution."""
    products = (
        (stage.name, stage.value, stage.axes) for stage in stages if isinstance(stage.value, Contract)
    )
    convolutions = {name: roles for name, value, axes in products if (roles := roles_of(value, axes))}
    if not convolutions:
        return {}
    channels: dict[str, Dims] = {}
    free = {stage.name for stage in stages if not isinstance(stage.value, Contract)}
    for stage in stages:
        if (roles := convolutions.get(stage.name)) and not roles.is_gradient:
            channels[stage.name] = frozenset(map(stage.axes.index, (roles.group, roles.target)))
        elif stage.name in free:
            for source in _whole_loads(stage):
                along = {
                    axis for dim in channels.get(source.buffer.name, ()) for axis in source.position[dim].axes
                }
                dims = frozenset(dim for dim, axis in enumerate(stage.axes) if axis in along)
                if sizes.estimate(volume(stage.axes[dim] for dim in dims)) >= FEWEST_CHANNELS:
                    channels.setdefault(stage.name, dims)
    for stage in reversed(stages):
        if roles := convolutions.get(stage.name):
            sources = stage.loads if roles.is_gradient else loads(stage.value.operands[:1])
            along = {roles.group, roles.source, roles.target}
        else:
            sources = list(_whole_loads(stage))
            along = {stage.axes[dim] for dim in channels.get(stage.name, ())}
        for source in sources:
            if source.buffer.name in free and (dims := _dims_along(source, along)):
                channels.setdefault(source.buffer.name, dims)
    return channels


def _whole_loads(stage: Define) -> Iterator[Load]:
    """The loads that are not broadcast."""
    axes = [axis for axis in stage.axes if axis.extent != 1]
    return (source for source in stage.loads if source.axes.issuperset(axes))


def _dims_along(source: Load, axes: Iterable[Axis]) -> Dims:
    return frozenset(dim for dim, index in enumerate(source.position) if not index.axes.isdisjoint(axes))


def _with_innermost(buffer: Buffer, dims: Dims) -> Buffer:
    order = nesting_order(buffer.shape, buffer.strides)
    if order is None or (wanted := tuple(sorted(order, key=dims.__contains__))) == order:
        return buffer
    strides = list(buffer.strides)
    for at, dim in enumerate(wanted):
        strides[dim] = sizes.product(buffer.shape[inner] for inner in wanted[at + 1 :])
    return Buffer(buffer.name, buffer.dtype, buffer.shape, tuple(strides), buffer.device)
