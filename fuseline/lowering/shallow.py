"""Turns a convolution with few terms in each sum into a plain reduction.

Its time goes into writing results rather than into sums. The ordinary loops finish each result in a register
and read the image as it lies, where the matmul driver would pass both through memory of its own.
"""

from dataclasses import replace

import torch

from fuseline.ir import sizes
from fuseline.ir.convolution import roles_of
from fuseline.ir.index import volume
from fuseline.ir.stages import Define, Graph, Stage
from fuseline.ir.values import Contract, Load, Op, Reduce, const, load, where
from fuseline.lowering.copies import stored

MOST_TERMS = 32
FEW_SOURCES, MOST_TERMS_OF_FEW_SOURCES = 4, 256  # as in a network's first layer
FEWEST_TARGETS = 16  # to fill vectors


def reduce_shallow_convolutions(graph: Graph) -> Graph:
    stages: list[Stage] = []
    for stage in graph.stages:
        stages += _as_reduction(stage) if isinstance(stage, Define) else [stage]
    return replace(graph, stages=tuple(stages))


def _as_reduction(stage: Define) -> list[Define]:
    product = stage.value
    if not isinstance(product, Contract) or not (roles := roles_of(product, stage.axes)) or roles.is_gradient:
        return [stage]
    terms, targets = volume(product.over), roles.target.extent
    is_shallow = sizes.at_most(terms, MOST_TERMS) and sizes.at_most(terms + 1, targets)
    is_first = sizes.at_most(roles.source.extent, FEW_SOURCES) and sizes.at_most(
        terms, MOST_TERMS_OF_FEW_SOURCES
    )
    inside, element = const(True, torch.bool), product.left
    if isinstance(element, Op) and element.name == "where" and element.args[2] is const(0, element.dtype):
        inside, element = element.args[:2]
    is_plain = isinstance(element, Load) and element.address.is_affine
    if not (is_shallow or is_first) or not is_plain or not sizes.at_most(FEWEST_TARGETS, targets):
        return [stage]
    over = tuple(axis for axis in product.over if axis.extent != 1)
    axes = [axis for axis in (*stage.axes[:-1], *over, roles.target) if axis in product.right.axes]
    filters = stored(stage, "filters", axes, product.right)
    term = element * load(filters.buffer, [axis.index for axis in axes])
    return [filters, replace(stage, value=Reduce(product.dtype, "add", over, where(inside, term, 0)))]
