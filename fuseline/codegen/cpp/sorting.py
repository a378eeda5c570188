"""A `Sort` as C++. For each row, generated loops write integer keys, and native/sorting/ orders them."""

import torch

from fuseline.codegen.cpp.expressions import Expressions
from fuseline.codegen.cpp.lanes import cheapest
from fuseline.codegen.cpp.loops import Loops
from fuseline.codegen.cpp.writer import ELEMENT_TYPES, Writer
from fuseline.ir import sizes
from fuseline.ir.buffers import contiguous
from fuseline.ir.index import as_one, volume
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.scalar_ops import widened
from fuseline.ir.sizes import Size
from fuseline.ir.values import Sort, Value, cast, op, where
from fuseline.native.constants import SORT_MARGIN

HEADER = '#include "sorting/sorting.h"'


def sort_rows(code: Writer, nest: Nest, vector_bytes: int) -> Size:
    """Writes the phase's body. Gives the bytes of scratch that it needs."""
    column, moves = as_one("j", nest.inner)
    (store,) = nest.rewritten(nest.outer, (column,), moves).stores
    sort = store.value
    assert isinstance(sort, Sort)
    key, length, count = _integer_key(sort), sizes.text(column.extent), sizes.text(sort.count.offset)
    keys = contiguous("keys", key.dtype, [column.extent], store.buffer.device)
    fill = Nest((*nest.outer, column), (), (), (Store(keys, column.index, key, None),))
    code.line(f"const Range tasks = share(team, {sizes.text(volume(nest.outer))});")
    with code.block("for (i64 task = tasks.begin; task < tasks.end; ++task)", nest.outer):
        code.line(
            f"Sorter<{ELEMENT_TYPES[key.dtype]}, {ELEMENT_TYPES[sort.dtype]}> sorter(team.scratch, {length});"
        )
        code.line("auto* keys = sorter.row.keys;")
        loops = Loops(code, fill, cheapest(fill, vector_bytes, [(column, None)]))
        loops.as_block("task", {column: ("0", length)})
        code.line(f"sorter.{sort.method}({count});")
        with code.block(f"for (i64 j = 0; j < {count}; ++j)"):
            address = Expressions(code, None).index(store.address)
            code.line(f"{store.buffer.name}[{address}] = sorter.row.positions[j];")
    return sizes.normal(2 * (column.extent + 2 * SORT_MARGIN) * (key.dtype.itemsize + sort.dtype.itemsize))


def _integer_key(sort: Sort) -> Value:
    """Integers that ascend in the sort's order. All NaNs are equal, and so are the two zeros."""
    key = number = cast(sort.body, widened(sort.body.dtype))
    if number.dtype.is_floating_point:
        size = op("bitcast", op("abs", number))
        key = where(op("bitcast", number) < 0, -size, size)
        key = where(op("ne", number, number), torch.iinfo(key.dtype).max, key)
    return ~key if sort.is_descending else key
