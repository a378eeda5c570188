"""A convolution that is to be computed by Winograd's algorithm, and how its operands are seen there."""

from dataclasses import dataclass

from fuseline.ir import sizes
from fuseline.ir.convolution import Roles
from fuseline.ir.index import ZERO, Axis, substitute
from fuseline.ir.rewrite import at, can_fault
from fuseline.ir.scalar_ops import HALVES
from fuseline.ir.sizes import Size
from fuseline.ir.values import Contract, Load, Value, uncast
from fuseline.native.constants import WINOGRAD_BLOCK, WINOGRAD_TAPS, WINOGRAD_TILE

TAPS, TILE = WINOGRAD_TAPS, WINOGRAD_TILE  # along each side of a filter, and of a tile of results
BLOCK = WINOGRAD_BLOCK  # output channels whose filters are read together


class Winograd(Contract):
    """The same sum as a `Contract`, for 3 by 3 filters of stride 1 or their gradient. It shares no nest."""


@dataclass(frozen=True)
class Filters:
    """Where filters lie, in elements. `tap` counts them in row-major order."""

    load: Load
    group: Size
    block: Size
    target: Size  # within a block
    source: Size
    tap: Size


def image_of(product: Contract, roles: Roles) -> tuple[tuple[Axis, ...], Value] | None:
    """The left operand over (sample, group, y + i, x + j, source), if it varies only with these."""
    (y, x), (i, j) = roles.positions, roles.taps
    down, across = (Axis(f"{each.name}_padded", sizes.normal(each.extent + TAPS - 1)) for each in (y, x))
    image = at(product.left, [y, x, i, j], [down.index, across.index, ZERO, ZERO])
    if (
        can_fault([image])
        or at(image, [down, across], [y.index + i.index, x.index + j.index]) is not product.left
    ):
        return None
    return (roles.sample, roles.group, down, across, roles.source), image


def filters_of(product: Contract, roles: Roles) -> Filters | None:
    """The right operand, if it lies in memory in a way that the driver can read."""
    target, (i, j) = roles.target, roles.taps
    stored = unwidened(product.right)
    if not isinstance(stored, Load) or stored.guard:
        return None
    block, lane = Axis("block", sizes.rounded_up_quotient(target.extent, BLOCK)), Axis("lane", BLOCK)
    address = substitute(stored.address, {target: block.index * BLOCK + lane.index})
    own = (roles.group, block, lane, roles.source, j)
    found = Filters(stored, *map(address.coefficient, own))
    is_regular = (
        address.is_affine and address.axes <= {*own, i} and address.coefficient(i) == TAPS * found.tap
    )
    return found if is_regular and 1 in (found.target, found.source, found.tap, -found.tap) else None


def unwidened(value: Value) -> Value:
    """A half-precision value as it was before it became float32."""
    return uncast(value) if uncast(value).dtype in HALVES else value
