"""The pieces of a row that is joined or padded: stretches in which every test of the position has one answer.

    before:  y[i] = where(i < 500, a[i if i < 500], b[i - 500 if i >= 500])
    after:   y[i] = a[i]        in the vectors below 500
             y[i] = b[i - 500]  in those from 500 on

Only a vector that straddles two pieces then needs masks, and a load under each of them.
"""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import torch

from fuseline.codegen.cpp.lanes import Lanes
from fuseline.ir import sizes
from fuseline.ir.index import Axis, Index
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.rewrite import Rewriter, own_cost, walk
from fuseline.ir.scalar_ops import SCALAR_OPS
from fuseline.ir.values import IndexValue, Load, Op, Value, const

TEST_COST = 12  # additions, to make a mask and to load under it
SHORTEST_PIECE, SHORTEST_ROW = 2, 4  # vectors


class Piece(NamedTuple):
    guard: list[Index]  # holds at the first lane of each vector that lies within the piece
    stores: list[Store]


def pieces(nest: Nest, lanes: Lanes) -> list[Piece]:
    """The long pieces along the lanes. There are none if the tests are a small part of the work."""
    axis, extent = lanes.axis, _typical(lanes.axis.extent)
    indices = [index for load in nest.loads for index in load.guard]
    indices += [
        value.index for value in nest.values if isinstance(value, IndexValue) and value.dtype == torch.bool
    ]
    tests = {
        index: (_typical(index.offset), step)
        for index in indices
        if index.is_affine and index.axes == {axis} and isinstance(step := index.coefficient(axis), int)
    }
    if not tests or nest.inner or lanes.tiled or extent < SHORTEST_ROW * lanes.count:
        return []
    if _checks_lanes(nest, axis):  # a piece would skip the checks of the values that it does not choose
        return []
    turns = {min(max(-offset // step, 0), extent) for offset, step in tests.values()}
    found = []
    for begin, end in itertools.pairwise(sorted({0, extent, *turns})):
        if end - begin >= SHORTEST_PIECE * lanes.count:
            answers = {test: offset + step * (begin + 1) >= 0 for test, (offset, step) in tests.items()}
            signed = (test if holds else test * -1 - 1 for test, holds in answers.items())
            guard = [test + min(0, test.coefficient(axis) * (lanes.count - 1)) for test in signed]
            found.append(Piece(list(dict.fromkeys(guard)), _simplified(nest, axis, answers)))
    work = (walk(operand for store in piece.stores for operand in store.operands) for piece in found)
    return found if all(sum(map(own_cost, values)) <= TEST_COST * len(tests) for values in work) else []


def _checks_lanes(nest: Nest, axis: Axis) -> bool:
    checked = [atom.value for index in nest.indices for atom in index.indirects]
    ops = (value for value in nest.values if isinstance(value, Op) and value.name in SCALAR_OPS)
    checked += [op for op in ops if SCALAR_OPS[op.name].can_fault]
    return any(axis in value.axes for value in checked)


def _typical(size: sizes.Size) -> int:
    return sizes.evaluate(size, dict.fromkeys(sizes.symbols([size]), sizes.TYPICAL_SIZE))


def _simplified(nest: Nest, axis: Axis, answers: Mapping[Index, bool]) -> list[Store]:
    def unguarded(load: Load) -> Value:
        if axis not in load.address.axes:  # it may be loaded ahead of the test
            return load
        return load.replaced(guard=tuple(index for index in load.guard if not answers.get(index)))

    known: dict[Value, Value] = {
        IndexValue(torch.bool, test): const(holds, torch.bool) for test, holds in answers.items()
    }
    rewriter = Rewriter(replace_load=unguarded, done=known)
    return [store.rewritten(rewriter) for store in nest.row_stores]
