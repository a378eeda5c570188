"""Prefetches for loads and stores at indices from data, which the hardware cannot foresee.

Each function adds lines to the loop over the lanes. An address that is wrong, or out of range, does no harm.
"""

from collections.abc import Iterator

from fuseline.codegen.cpp.expressions import Expressions
from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer
from fuseline.ir.index import ZERO, Axis, Index, substitute, volume
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.rewrite import at
from fuseline.ir.sizes import estimate
from fuseline.ir.values import Load, uncast
from fuseline.native.constants import CACHE_LINE

STREAMED_BYTES = 1 << 20  # a buffer this large is not in cache, so its next row is worth asking for
MOST_ROWS_AHEAD, ELEMENTS_AHEAD = 40, 4096
MOST_LINES = 10  # that one vector asks for in one place


def prefetch_rows(expressions: Expressions, nest: Nest, axis: Axis, length: int) -> None:
    """Asks for the rows that the ids further along the axis name, or else for those past a window of rows.

    `length` elements of each row are used.
    """
    assert expressions.lanes is not None
    later = axis.index + max(1, min(MOST_ROWS_AHEAD, ELEMENTS_AHEAD // length))
    for buffer, address in _looked_up(nest):
        atom, *others = address.indirects
        if others or expressions.lanes.step(address) != 1 or axis not in atom.value.axes:
            continue
        pitch = address.coefficient(atom)
        if isinstance(ids := uncast(atom.value), Load) and not ids.operands:
            row = expressions.value(at(ids, [axis], [later], [later * -1 + (axis.extent - 1)])).text
            start = expressions.first_lane(substitute(address, {}, {atom: ZERO}))
            in_a_line = CACHE_LINE // (expressions.count * buffer.dtype.itemsize)  # vectors
            test = f"if ({expressions.lanes.vector.name} % {in_a_line} == 0) " if in_a_line > 1 else ""
            expressions.code.line(
                f"{test}prefetch_looked_up({buffer.name} + ({start}) + {sizes.text(pitch)} * i64({row}));"
            )
        elif axis in nest.inner and not nest.is_sequential:
            ahead = expressions.first_lane(address + pitch * axis.extent)
            expressions.code.line(f"__builtin_prefetch({buffer.name} + ({ahead}), 0, 2);")


def prefetch_tables(expressions: Expressions, nest: Nest) -> None:
    """Where each row looks up a table of its own, asks for the next row's in the order of memory."""
    lanes = expressions.lanes
    assert lanes is not None
    starts = {
        (buffer, substitute(address, {}, dict.fromkeys(varying, ZERO))): None
        for buffer, address in _looked_up(nest)
        if (varying := [atom for atom in address.indirects if lanes.axis in atom.value.axes])
    }
    for buffer, start in starts:
        row = next((axis for axis in reversed(nest.outer) if axis in start.axes), None)
        if row is None or lanes.axis in start.axes:
            continue
        pitch, rows_ahead = start.coefficient(row), 1
        for atom in start.indirects:  # rows that are looked up too are taken to be evenly spread
            if row in atom.value.axes:
                pitch, rows_ahead = (
                    start.coefficient(atom),
                    estimate(atom.bound) // estimate(volume(atom.value.axes)),
                )
        ratio, line = -(-estimate(pitch) // estimate(lanes.axis.extent)), CACHE_LINE // buffer.dtype.itemsize
        if rows_ahead and 1 < lanes.count <= ratio * lanes.count <= MOST_LINES * line:
            for offset in range(0, ratio * lanes.count, line):
                ahead = expressions.first_lane(start + pitch * rows_ahead + lanes.axis.index * ratio + offset)
                expressions.code.line(f"__builtin_prefetch({buffer.name} + ({ahead}));")


def _looked_up(nest: Nest) -> Iterator[tuple[Buffer, Index]]:
    accesses: list[Load | Store] = [*nest.loads, *nest.stores]
    for buffer, address in dict.fromkeys((access.buffer, access.address) for access in accesses):
        if address.indirects and buffer.estimated_bytes >= STREAMED_BYTES:
            yield buffer, address
