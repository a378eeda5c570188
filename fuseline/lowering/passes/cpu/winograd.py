"""Chooses Winograd's algorithm for the convolutions where it pays. Only the C++ back end has it.

before:  y = contract(x, w for tap, source)
after:   p[block, source, tap, lane] = w[16*block + lane, source, tap], unless the driver can read w
         y = winograd(x, p for tap, source)
"""

from collections.abc import Container
from dataclasses import replace

import torch

from fuseline.ir import sizes
from fuseline.ir.buffers import contiguous
from fuseline.ir.convolution import Roles, roles_of
from fuseline.ir.index import ZERO, Axis, as_index, make_axes, substitute
from fuseline.ir.rewrite import at, can_fault
from fuseline.ir.stages import Define, Graph, is_fixed
from fuseline.ir.values import Contract, Load, Value, at_least_zero, cast, load, unwidened, where
from fuseline.native.constants import WINOGRAD_BLOCK as BLOCK
from fuseline.native.constants import WINOGRAD_TAPS as TAPS
from fuseline.native.constants import WINOGRAD_TILE as TILE
from fuseline.target import Target

# Times, in multiply-adds of one block of channels.
_TILE_PRODUCTS, _FILTER_TRANSFORM, _TILE_TRANSFORM = 42, 150, 400
_FEWEST_TILES, _TILES_IN_CACHE = 4, 28


def use_winograd(graph: Graph, target: Target) -> Graph:
    return graph.expanded(lambda stage: _as_winograd(stage, graph.fixed) or [stage], target.is_cpu)


def _as_winograd(stage: Define, fixed: Container[str]) -> list[Define] | None:
    product = stage.value
    if not isinstance(product, Contract) or product.dtype != torch.float32:
        return None
    roles = roles_of(product, stage.axes)
    if roles is None or not _applies(product, roles) or not _pays(roles):
        return None
    # Filters are read as they lie if they can be, unless they can be packed ahead of the call.
    is_readable = roles.target.extent % BLOCK == 0 and _is_readable(product.right, roles)
    if roles.is_gradient or (is_readable and not is_fixed(product.right, fixed)):
        return [replace(stage, value=product.replaced(algorithm="winograd"))]
    packing, right = _packed(stage, product.right, roles)
    return [packing, replace(stage, value=product.replaced(right=right, algorithm="winograd"))]


def _applies(product: Contract, roles: Roles) -> bool:
    return (
        [axis.extent for axis in roles.taps] == [TAPS, TAPS]
        and not roles.phases
        and all(isinstance(axis.extent, int) for axis in (roles.group, roles.source, roles.target))
        and not can_fault(product.operands)
        and _slides_by_one(product.left, roles)
    )


def _slides_by_one(image: Value, roles: Roles) -> bool:
    """Whether the image varies with each position and its tap only through their sum."""
    padded = [Axis(f"{axis.name}_padded", sizes.normal(axis.extent + TAPS - 1)) for axis in roles.positions]
    whole = at(image, [*roles.positions, *roles.taps], [*(axis.index for axis in padded), ZERO, ZERO])
    sums = [position.index + tap.index for position, tap in zip(roles.positions, roles.taps, strict=True)]
    return at(whole, padded, sums) is image


def _is_readable(filters: Value, roles: Roles) -> bool:
    """Whether the filters lie as `Filters` in winograd.h can describe them."""
    stored, target, (down, across) = unwidened(filters), roles.target, roles.taps
    if not isinstance(stored, Load) or stored.guard:
        return False
    block, lane = Axis("block", sizes.rounded_up_quotient(target.extent, BLOCK)), Axis("lane", BLOCK)
    address = substitute(stored.address, {target: block.index * BLOCK + lane.index})
    tap = address.coefficient(across)
    return (
        address.is_affine
        and address.axes <= {roles.group, block, lane, roles.source, down, across}
        and address.coefficient(down) == TAPS * tap
        and 1 in (address.coefficient(lane), address.coefficient(roles.source), tap, -tap)
    )


def _pays(roles: Roles) -> bool:
    axes = (roles.sample, *roles.positions, roles.source, roles.target)
    samples, height, width, sources, targets = (sizes.estimate(axis.extent) for axis in axes)
    tiles = max(samples * -(-height // TILE) * -(-width // TILE), _FEWEST_TILES)
    source_blocks, target_blocks = -(-sources // BLOCK), -(-targets // BLOCK)
    per_filter = tiles * _TILE_PRODUCTS + -(-tiles // _TILES_IN_CACHE) * _FILTER_TRANSFORM
    time = sources * target_blocks * per_filter + tiles * (source_blocks + target_blocks) * _TILE_TRANSFORM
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
