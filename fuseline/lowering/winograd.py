"""Chooses Winograd's algorithm for the convolutions where it pays. Only the C++ back end has it."""

from collections.abc import Container
from dataclasses import replace

import torch

from fuseline.ir import sizes
from fuseline.ir.buffers import contiguous
from fuseline.ir.index import as_index, make_axes
from fuseline.ir.rewrite import at, can_fault
from fuseline.ir.stages import Define, Graph, Stage, is_fixed
from fuseline.ir.values import Contract, at_least_zero, cast, load, where
from fuseline.ir.winograd import BLOCK, TAPS, TILE, Winograd, filters_of, image_of, unwidened

# Times, in multiply-adds of one block of channels.
_TILE_PRODUCTS, _FILTER_TRANSFORM, _TILE_TRANSFORM = 42, 150, 400
_FEWEST_TILES, _TILES_IN_CACHE = 4, 28


def use_winograd(graph: Graph) -> Graph:
    stages: list[Stage] = []
    for stage in graph.stages:
        if isinstance(stage, Define) and _applies(stage) and _pays(stage):
            stages += _as_winograd(stage, graph.fixed)
        else:
            stages.append(stage)
    return replace(graph, stages=tuple(stages))


def _applies(stage: Define) -> bool:
    product = stage.value
    if type(product) is not Contract or product.dtype != torch.float32 or stage.buffer.device.type != "cpu":
        return False
    if len(stage.axes) != 5 or [axis.extent for axis in product.over[:-1]] != [TAPS, TAPS]:
        return False
    _, group, _, _, target = stage.axes
    return (
        all(isinstance(axis.extent, int) for axis in (group, target, product.over[-1]))
        and product.right.axes <= {group, target, *product.over}
        and not can_fault([product.right])
        and image_of(product, stage.axes) is not None
    )


def _pays(stage: Define) -> bool:
    assert isinstance(stage.value, Contract)
    samples, _, height, width, targets = (sizes.estimate(axis.extent) for axis in stage.axes)
    sources = sizes.estimate(stage.value.over[-1].extent)
    tiles = max(samples * -(-height // TILE) * -(-width // TILE), _FEWEST_TILES)
    source_blocks, target_blocks = -(-sources // BLOCK), -(-targets // BLOCK)
    each_filter = tiles * _TILE_PRODUCTS + -(-tiles // _TILES_IN_CACHE) * _FILTER_TRANSFORM
    time = sources * target_blocks * each_filter + tiles * (source_blocks + target_blocks) * _TILE_TRANSFORM
    return time < samples * height * width * TAPS * TAPS * sources * targets / BLOCK


def _as_winograd(stage: Define, fixed: Container[str]) -> list[Define]:
    """Filters are read as they lie if they can be, unless they can be packed ahead of the call."""
    product = stage.value
    assert isinstance(product, Contract)
    (_, group, _, _, target), (i, j, source) = stage.axes, product.over
    if target.extent % BLOCK == 0 and filters_of(product, stage.axes) and not is_fixed(product.right, fixed):
        return [replace(stage, value=Winograd(product.dtype, product.over, product.left, product.right))]
    shape = (group.extent, sizes.rounded_up_quotient(target.extent, BLOCK), source.extent, TAPS, TAPS, BLOCK)
    own = make_axes("i", shape)
    own_group, block, *own_over, lane = (axis.index for axis in own)
    channel = block * BLOCK + lane
    room = as_index(target.extent - 1) - channel
    element = at(
        unwidened(product.right), [group, target, source, i, j], [own_group, channel, *own_over], [room]
    )
    packed = contiguous(f"{stage.name}_filters", element.dtype, shape, stage.buffer.device)
    position = [group.index, target.index // BLOCK, source.index, i.index, j.index, target.index % BLOCK]
    right = cast(load(packed, position), product.dtype)
    return [
        Define(packed, own, where(at_least_zero(room), element, 0), stage.origins),
        replace(stage, value=Winograd(product.dtype, product.over, product.left, right)),
    ]
