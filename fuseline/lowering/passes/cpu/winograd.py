"""Chooses Winograd's algorithm for the convolutions where it pays. Only the C++ back end has it."""

from collections.abc import Container
from dataclasses import replace

import torch

from fuseline.ir import sizes
from fuseline.ir.buffers import contiguous
from fuseline.ir.convolution import Roles, roles_of
from fuseline.ir.index import as_index, make_axes
from fuseline.ir.rewrite import at, can_fault
from fuseline.ir.stages import Define, Graph, is_fixed
from fuseline.ir.values import Contract, Value, at_least_zero, cast, load, where
from fuseline.ir.winograd import BLOCK, TAPS, TILE, Winograd, filters_of, image_of, unwidened

# Times, in multiply-adds of one block of channels.
_TILE_PRODUCTS, _FILTER_TRANSFORM, _TILE_TRANSFORM = 42, 150, 400
_FEWEST_TILES, _TILES_IN_CACHE = 4, 28


def use_winograd(graph: Graph) -> Graph:
    return graph.expanded(lambda stage: _as_winograd(stage, graph.fixed) or [stage])


def _as_winograd(stage: Define, fixed: Container[str]) -> list[Define] | None:
    product = stage.value
    if type(product) is not Contract or product.dtype != torch.float32 or stage.buffer.device.type != "cpu":
        return None
    roles = roles_of(product, stage.axes)
    if roles is None or not _applies(product, roles, len(stage.axes)) or not _pays(roles):
        return None
    # Filters are read as they lie if they can be, unless they can be packed ahead of the call.
    is_readable = roles.target.extent % BLOCK == 0 and filters_of(product, roles) is not None
    if roles.is_gradient or (is_readable and not is_fixed(product.right, fixed)):
        return [replace(stage, value=Winograd(product.dtype, product.over, product.left, product.right))]
    packing, right = _packed(stage, product.right, roles)
    return [packing, replace(stage, value=Winograd(product.dtype, product.over, product.left, right))]


def _applies(product: Contract, roles: Roles, rank: int) -> bool:
    return (
        [axis.extent for axis in roles.taps] == [TAPS, TAPS]
        and (roles.is_gradient or rank == 5)  # no phases
        and all(isinstance(axis.extent, int) for axis in (roles.group, roles.source, roles.target))
        and not can_fault([product.right])
        and image_of(product, roles) is not None
    )


def _pays(roles: Roles) -> bool:
    axes = (roles.sample, *roles.positions, roles.source, roles.target)
    samples, height, width, sources, targets = (sizes.estimate(axis.extent) for axis in axes)
    tiles = max(samples * -(-height // TILE) * -(-width // TILE), _FEWEST_TILES)
    source_blocks, target_blocks = -(-sources // BLOCK), -(-targets // BLOCK)
    each_filter = tiles * _TILE_PRODUCTS + -(-tiles // _TILES_IN_CACHE) * _FILTER_TRANSFORM
    time = sources * target_blocks * each_filter + tiles * (source_blocks + target_blocks) * _TILE_TRANSFORM
    return time < samples * height * width * TAPS * TAPS * sources * targets / BLOCK


def _packed(stage: Define, filters: Value, roles: Roles) -> tuple[Define, Value]:
    """A stage that stores the filters in whole blocks of targets, and their element there."""
    group, source, target, (i, j) = roles.group, roles.source, roles.target, roles.taps
    shape = (group.extent, sizes.rounded_up_quotient(target.extent, BLOCK), source.extent, TAPS, TAPS, BLOCK)
    own = make_axes("i", shape)
    own_group, block, *own_over, lane = (axis.index for axis in own)
    channel = block * BLOCK + lane
    room = as_index(target.extent - 1) - channel
    element = at(unwidened(filters), [group, target, source, i, j], [own_group, channel, *own_over], [room])
    packed = contiguous(f"{stage.name}_filters", element.dtype, shape, stage.buffer.device)
    position = [group.index, target.index // BLOCK, source.index, i.index, j.index, target.index % BLOCK]
    packing = Define(packed, own, where(at_least_zero(room), element, 0), stage.origins)
    return packing, cast(load(packed, position), filters.dtype)
