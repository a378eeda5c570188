"""A convolution's axes by name, from the roles that its `Contract` records."""

from collections.abc import Sequence
from dataclasses import dataclass

from fuseline.ir import sizes
from fuseline.ir.index import ZERO, Axis, Index
from fuseline.ir.rewrite import at, walk
from fuseline.ir.values import Contract, Role, Value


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


def sliding(image: Value, position: Axis, tap: Axis) -> tuple[Axis, Index] | None:
    """The index through which the two axes reach the image, and the one of them that moves it by 1."""
    if position.extent == 1 or tap.extent == 1:
        return (tap, tap.index) if position.extent == 1 else (position, position.index)
    for form in (form for part in walk([image]) for index in part.indices for form in index.linear_forms()):
        for fine, coarse in ((tap, position), (position, tap)):
            steps = form.coefficient(coarse), form.coefficient(fine)
            if 0 not in steps and (ratio := sizes.exact_quotient(*steps)) and sizes.at_most(1, ratio):
                return fine, fine.index + coarse.index * ratio
    return None


def dilation_of(image: Value, position: Axis, tap: Axis) -> int | None:
    """The number d, if the image varies with the two axes only through `position + d * tap`."""
    _, reached = sliding(image, position, tap) or (None, ZERO)
    dilation = reached.coefficient(tap)
    if reached.coefficient(position) != 1 or not isinstance(dilation, int):
        return None
    padded = Axis("padded", sizes.normal(position.extent + dilation * (tap.extent - 1)))
    whole = at(image, [position, tap], [padded.index, ZERO])
    return dilation if at(whole, [padded], [reached]) is image else None
