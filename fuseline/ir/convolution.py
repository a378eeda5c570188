"""What the axes of a convolution's `Contract` stand for."""

from collections.abc import Sequence
from dataclasses import dataclass

from fuseline.ir.index import Axis
from fuseline.ir.values import Contract


@dataclass(frozen=True)
class Roles:
    """The left operand is an image at the positions plus the taps. The right one varies with the target."""

    sample: Axis
    group: Axis
    positions: tuple[Axis, ...]
    taps: tuple[Axis, ...]
    source: Axis
    target: Axis
    is_gradient: bool  # of the filters: the sum runs over samples and positions, not over taps and sources


def roles_of(product: Contract, axes: Sequence[Axis]) -> Roles | None:
    """None for a matrix product."""
    dims = len(product.over) - 1
    if dims == 0 or len(axes) < dims + 3:
        return None
    # Only the filters of a transposed convolution vary with its phases, which lie where these taps do.
    if len(axes) == dims + 4 and axes[0].extent == 1 and axes[2] not in product.right.axes:
        return Roles(product.over[0], axes[1], product.over[1:], tuple(axes[2:-2]), axes[-2], axes[-1], True)
    positions = tuple(axes[-1 - dims : -1])
    return Roles(axes[0], axes[1], positions, product.over[:-1], product.over[-1], axes[-1], False)
