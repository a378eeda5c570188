"""A convolution's axes by name, from the roles that its `Contract` records."""

from collections.abc import Sequence
from dataclasses import dataclass

from fuseline.ir.index import Axis
from fuseline.ir.values import Contract, Role


@dataclass(frozen=True)
class Roles:
    """The left operand is an image at the positions plus the taps. The right one varies with the target."""

    sample: Axis
    group: Axis
    phases: tuple[Axis, ...]  # of a transposed convolution: outputs that are a stride apart share a phase
    positions: tuple[Axis, ...]
    taps: tuple[Axis, ...]
    source: Axis  # the input channel within a group
    target: Axis  # the output channel within a group
    is_gradient: bool  # of the filters: the sum runs over samples and positions, not over taps and sources


def roles_of(product: Contract, axes: Sequence[Axis]) -> Roles | None:
    """`axes` are those around the product. A plain matrix product has no roles."""
    if not product.roles:
        return None
    pairs = list(zip(product.roles, (*axes, *product.over), strict=True))

    def playing(wanted: Role) -> tuple[Axis, ...]:
        return tuple(axis for role, axis in pairs if role == wanted)

    (sample,), (group,) = playing("sample"), playing("group")
    (source,), (target,) = playing("source"), playing("target")
    spatial = playing("phase"), playing("position"), playing("tap")
    return Roles(sample, group, *spatial, source, target, is_gradient=sample in product.over)
