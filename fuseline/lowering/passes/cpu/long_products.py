"""Splits the depth of a long product whose result is too small to share among threads, or is one row.

    before:  y[i, j] = contract(x[i, k], w[k, j] for k < 65540)
    after:   partial[chunk, i, j] = contract(x[i, 4096*chunk + k], w[4096*chunk + k, j] for k < 4096)
             rest[i, j] = contract(x[i, 65536 + k], w[65536 + k, j] for k < 4)
             y[i, j] = sum(partial[chunk, i, j] for chunk < 16) + rest[i, j]

The chunks are fixed by the shape, so the result does not depend on the number of threads.
"""

from dataclasses import replace

from fuseline.ir.index import Axis, Index, as_index, volume
from fuseline.ir.rewrite import at
from fuseline.ir.sizes import at_most, estimate
from fuseline.ir.stages import Define, Graph, is_fixed
from fuseline.ir.values import Contract, Load, Reduce, Value
from fuseline.lowering.passes.tables import stored
from fuseline.target import Target

LARGEST_RESULT = 1024  # elements
SHORTEST_CHUNK, FEWEST_CHUNKS, MOST_CHUNKS = 2048, 4, 64
WIDE, SHORTEST_STREAM, MOST_STREAMS = 1024, 64, 16  # for vector by matrix: columns, rows and chunks
UNIT = 16  # of a chunk's length: whole vectors of any type


def split_long_products(graph: Graph, target: Target) -> Graph:
    return graph.expanded(lambda stage: _in_chunks(stage, graph), target.is_cpu)


def _most_chunks(stage: Define, product: Contract) -> int:
    depth, (*rows, column), matrix = estimate(volume(product.over)), stage.axes, product.right
    if at_most(volume(stage.axes), LARGEST_RESULT) and depth >= FEWEST_CHUNKS * SHORTEST_CHUNK:
        return min(depth // SHORTEST_CHUNK, MOST_CHUNKS)
    # Threads that share out the columns of a matrix would each prefetch into the others' parts of its rows.
    is_streamed = volume(rows) == 1 and isinstance(matrix, Load) and matrix.address.coefficient(column) == 1
    if is_streamed and not product.roles and at_most(WIDE, column.extent):
        return min(depth // SHORTEST_STREAM, MOST_STREAMS)
    return 1


def _in_chunks(stage: Define, graph: Graph) -> list[Define]:
    product = stage.value
    if not isinstance(product, Contract) or not product.dtype.is_floating_point or any(product.formats):
        return [stage]
    is_frozen = any(is_fixed(operand, graph.fixed) for operand in product.operands)  # and so packed whole
    if product.algorithm != "matmul" or is_frozen:
        return [stage]
    first, *others = [axis for axis in product.over if axis.extent != 1] or product.over
    most = _most_chunks(stage, product)
    if not isinstance(first.extent, int) or min(most, first.extent) < FEWEST_CHUNKS:
        return [stage]
    unit = 1 if others else UNIT
    chunk = Axis("chunk", 1 << (min(most, first.extent).bit_length() - 1))
    length = first.extent // (chunk.extent * unit) * unit

    def part(role: str, axes: tuple[Axis, ...], start: Index, extent: int) -> Define:
        k = Axis(first.name, extent)
        left, right = (at(operand, [first], [start + k.index]) for operand in product.operands)
        return stored(stage, role, axes, Contract(product.dtype, (k, *others), left, right))

    stages = [part("partial", (chunk, *stage.axes), chunk.index * length, length)]
    total: Value = Reduce(product.dtype, "add", (chunk,), stages[0].element((chunk, *stage.axes)))
    if rest := first.extent - chunk.extent * length:
        stages += [part("rest", stage.axes, as_index(first.extent - rest), rest)]
        stages += [stored(stage, "chunks", stage.axes, total)]
        total = stages[2].element(stage.axes) + stages[1].element(stage.axes)
    return [*stages, replace(stage, value=total)]
