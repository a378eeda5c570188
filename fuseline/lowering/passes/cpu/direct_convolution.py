"""Turns a convolution with few terms in each sum into a plain reduction.

    before:  y = contract(x, w for tap, source)
    after:   t[tap, source, target] = w
             y = sum(x * t[tap, source, target] for tap, source)

Its time goes into writing results rather than into sums. The ordinary loops finish each result in a register
and read the image as it lies, where the matmul driver would pass both through memory of its own.
"""

from dataclasses import replace

from fuseline.ir.convolution import Roles, roles_of
from fuseline.ir.index import volume
from fuseline.ir.stages import Define, Graph
from fuseline.ir.values import Contract, Load, Reduce, unpadded, where
from fuseline.lowering.passes.tables import stored
from fuseline.target import Target

MOST_TERMS = 32
FEW_SOURCES = 4  # as in a network's first layer
LARGEST_WINDOW = 256  # terms
FEWEST_TARGETS = 16  # to fill vectors
NARROW_GROUP = range(4, 17)  # channels; the driver would make a tiny matrix product of each group


def use_direct_convolution(graph: Graph, target: Target) -> Graph:
    return graph.expanded(_as_reduction, target.is_cpu)


def _as_reduction(stage: Define) -> list[Define]:
    product = stage.value
    if not isinstance(product, Contract) or not (roles := roles_of(product, stage.axes)) or roles.is_gradient:
        return [stage]
    inside, element = unpadded(product.left)
    is_plain = isinstance(element, Load) and element.address.is_affine
    if not is_plain or not _has_few_terms(roles):
        return [stage]
    over = tuple(axis for axis in product.over if axis.extent != 1)
    axes = [axis for axis in (*stage.axes[:-1], *over, roles.target) if axis in product.right.axes]
    filters = stored(stage, "filters", axes, product.right)
    term = element * filters.element(axes)
    return [filters, replace(stage, value=Reduce(product.dtype, "add", over, where(inside, term, 0)))]


def _has_few_terms(roles: Roles) -> bool:
    terms, sources, targets = volume((*roles.taps, roles.source)), roles.source.extent, roles.target.extent
    if not isinstance(terms, int) or not isinstance(targets, int) or not 1 < terms <= LARGEST_WINDOW:
        return False
    if roles.group.extent != 1 and targets in NARROW_GROUP:
        return True
    return targets >= FEWEST_TARGETS and (sources <= FEW_SOURCES or terms <= min(MOST_TERMS, targets - 1))
