"""Chooses Winograd's algorithm for the convolutions where it pays. Only the C++ back end has it.

before:  y = contract(x, w for tap, source)
after:   p[block, source, tap, lane] = w[16*block + lane, source, tap], unless the driver can read w
         y = winograd(x, p for tap, source)

It transforms the last two dimensions. Along any earlier one, the positions count as further samples, and the
taps as further sources.
"""

from dataclasses import replace

import torch

from fuseline.ir import sizes
from fuseline.ir.buffers import contiguous
from fuseline.ir.convolution import Roles, dilation_of, roles_of
from fuseline.ir.index import Axis, as_index, flat_index, make_axes, substitute, unravel, volume
from fuseline.ir.rewrite import at, can_fault
from fuseline.ir.stages import Define, Graph, is_fixed
from fuseline.ir.values import Contract, Load, Value, at_least_zero, cast, load, unwidened, where
from fuseline.lowering.passes.cpu.pairs import suits_pairs
from fuseline.lowering.passes.cpu.rounding import is_worth_rounding
from fuseline.native.constants import WINOGRAD_BLOCK as BLOCK
from fuseline.native.constants import WINOGRAD_TAPS as TAPS
from fuseline.native.constants import WINOGRAD_TILE as TILE
from fuseline.target import Target

# Times, in multiply-adds of one block of channels, for filters of 3 by 3.
_TILE_PRODUCTS, _FILTER_TRANSFORM, _TILE_TRANSFORM = 42, 150, 400
_FEWEST_TILES, _TILES_IN_CACHE = 4, 28
_SPEED_IN_16_BITS = 1.7  # of a direct convolution, against one in float32


def use_winograd(graph: Graph, target: Target) -> Graph:
    return graph.expanded(lambda stage: _as_winograd(stage, graph, target) or [stage], target.is_cpu)


def _as_winograd(stage: Define, graph: Graph, target: Target) -> list[Define] | None:
    product = stage.value
    if not isinstance(product, Contract) or product.dtype != torch.float32:
        return None
    roles = roles_of(product, stage.axes)
    if roles is None or not _applies(product, roles):
        return None
    down, across = (dilation_of(product.left, roles.positions[dim], roles.taps[dim]) for dim in (-2, -1))
    is_plain = [down, across, *(tap.extent for tap in roles.taps)] == [1, 1, TAPS, TAPS]
    if not down or not across or (roles.is_gradient and not is_plain):
        return None
    is_in_16_bits = is_worth_rounding(stage, graph, target) or suits_pairs(product, target)
    if not _pays(roles, down, across, _SPEED_IN_16_BITS if is_in_16_bits else 1):
        return None
    # Filters are read as they lie if they can be, unless they can be packed ahead of the call.
    is_readable = roles.target.extent % BLOCK == 0 and _is_readable(product.right, roles)
    if roles.is_gradient or (is_readable and not is_fixed(product.right, graph.fixed)):
        return [replace(stage, value=product.replaced(algorithm="winograd"))]
    packing, right = _packed(stage, product.right, roles)
    return [packing, replace(stage, value=product.replaced(right=right, algorithm="winograd"))]


def _applies(product: Contract, roles: Roles) -> bool:
    fixed_axes = (roles.group, roles.source, roles.target, *roles.taps)
    return (
        [axis.extent for axis in roles.taps[-2:]] in ([TAPS] * 2, [TAPS - 1] * 2)
        and not roles.phases
        and all(isinstance(axis.extent, int) for axis in fixed_axes)
        and (volume(roles.taps[:-2]) == 1 or roles.source.extent % BLOCK == 0)  # no vector spans two taps
        and not can_fault(product.operands)
    )


def _is_readable(filters: Value, roles: Roles) -> bool:
    """Whether the filters lie as `Filters` in winograd.h can describe them."""
    stored, target, (down, across) = unwidened(filters), roles.target, roles.taps[-2:]
    if not isinstance(stored, Load) or stored.guard or volume(roles.taps[:-2]) != 1:
        return False
    block, lane = Axis("block", sizes.rounded_up_quotient(target.extent, BLOCK)), Axis("lane", BLOCK)
    address = substitute(stored.address, {target: block.index * BLOCK + lane.index})
    tap = address.coefficient(across)
    return (
        address.is_affine
        and address.axes <= {roles.group, block, lane, roles.source, down, across}
        and address.coefficient(down) == across.extent * tap
        and 1 in (address.coefficient(lane), address.coefficient(roles.source), tap, -tap)
    )


def _pays(roles: Roles, down: int, across: int, direct_speed: float) -> bool:
    samples = sizes.estimate(volume((roles.sample, *roles.positions[:-2])))
    sources = sizes.estimate(volume((*roles.taps[:-2], roles.source)))
    height, width, targets = (sizes.estimate(axis.extent) for axis in (*roles.positions[-2:], roles.target))
    in_lattice = -(-height // (TILE * down)) * -(-width // (TILE * across))
    tiles = max(samples * down * across * in_lattice, _FEWEST_TILES)
    source_blocks, target_blocks = -(-sources // BLOCK), -(-targets // BLOCK)
    per_filter = tiles * _TILE_PRODUCTS + -(-tiles // _TILES_IN_CACHE) * _FILTER_TRANSFORM
    time = sources * target_blocks * per_filter + tiles * (source_blocks + target_blocks) * _TILE_TRANSFORM
    taps = roles.taps[-1].extent
    share = ((TILE + taps - 1) / (TILE + TAPS - 1)) ** 2  # of the points
    return time * share * direct_speed < samples * height * width * taps * taps * sources * targets / BLOCK


def _packed(stage: Define, filters: Value, roles: Roles) -> tuple[Define, Value]:
    """A stage that stores the filters in whole blocks of targets, and their element there."""
    group, target, sources, (i, j) = (
        roles.group,
        roles.target,
        (*roles.taps[:-2], roles.source),
        roles.taps[-2:],
    )
    blocks = sizes.rounded_up_quotient(target.extent, BLOCK)
    own = make_axes("i", shape := (group.extent, blocks, volume(sources), i.extent, j.extent, BLOCK))
    own_group, block, own_source, own_i, own_j, lane = (axis.index for axis in own)
    channel = block * BLOCK + lane
    room = as_index(target.extent - 1) - channel
    place = [own_group, channel, *unravel(own_source, (axis.extent for axis in sources)), own_i, own_j]
    element = at(unwidened(filters), [group, target, *sources, i, j], place, [room])
    packed = contiguous(f"{stage.name}_filters", element.dtype, shape, stage.buffer.device)
    position = [
        group.index,
        target.index // BLOCK,
        flat_index(sources),
        i.index,
        j.index,
        target.index % BLOCK,
    ]
    packing = Define(packed, own, where(at_least_zero(room), element, 0), stage.origins)
    return packing, cast(load(packed, position), filters.dtype)
