"""A `Sort` as C++. For each row, generated loops write integer keys, and native/sorting/ orders them."""

import torch

from fuseline.codegen.cpp.lanes import cheapest
from fuseline.codegen.cpp.loops import Loops
from fuseline.codegen.cpp.writer import ELEMENT_TYPES, Writer
from fuseline.ir import sizes
from fuseline.ir.buffers import contiguous
from fuseline.ir.index import Axis, as_one, volume
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.scalar_ops import widened
from fuseline.ir.sizes import Size
from fuseline.ir.values import Sort, Value, cast, load, op, where
from fuseline.native.constants import SORT_MARGIN

HEADER = '#include "sorting/sorting.h"'


def sort_rows(code: Writer, nest: Nest, vector_bytes: int) -> Size:
    """Writes the phase's body. Gives the bytes of scratch that it needs."""
    column, moves = as_one("j", nest.inner)
    (store,) = nest.rewritten(nest.outer, (column,), moves).stores
    sort = store.value
    assert isinstance(sort, Sort)
    key, count = _integer_key(sort), sort.count.offset
    keys, positions = (
        contiguous(name, value.dtype, [column.extent], store.buffer.device)
        for name, value in (("keys", key), ("positions", sort))
    )

    def along_the_row(write: Store, length: Size) -> None:
        own = Axis(column.name, length)
        part = Nest((*nest.outer, column), (), (), (write,))
        part = part.rewritten((*nest.outer, own), (), {column: own.index})
        with code.block("", nest.outer):
            loops = Loops(code, part, cheapest(part, vector_bytes, [(own, None)]))
            loops.as_block("task", {own: ("0", sizes.text(length))})

    code.line(f"const Range tasks = share(team, {sizes.text(volume(nest.outer))});")
    with code.block("for (i64 task = tasks.begin; task < tasks.end; ++task)"):
        kind = f"Sorter<{ELEMENT_TYPES[key.dtype]}, {ELEMENT_TYPES[sort.dtype]}>"
        code.line(f"{kind} sorter(team.scratch, {sizes.text(column.extent)});")
        code.line("auto* keys = sorter.row.keys;")
        along_the_row(Store(keys, column.index, key, None), column.extent)
        code.line(f"sorter.{sort.method}({sizes.text(count)});")
        code.line("const auto* positions = sorter.row.positions;")
        along_the_row(store.replaced(value=load(positions, [column.index])), count)
    return sizes.normal(2 * (column.extent + 2 * SORT_MARGIN) * (key.dtype.itemsize + sort.dtype.itemsize))


def _integer_key(sort: Sort) -> Value:
    """Integers that ascend in the sort's order. All NaNs are equal, and so are the two zeros."""
    key = number = cast(sort.body, widened(sort.body.dtype))
    if number.dtype.is_floating_point:
        size = op("bitcast", op("abs", number))
        key = where(op("bitcast", number) < 0, -size, size)
        key = where(op("ne", number, number), torch.iinfo(key.dtype).max, key)
    return ~key if sort.is_descending else key
