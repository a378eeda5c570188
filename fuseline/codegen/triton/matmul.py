"""A nest with matrix products as a loop around `tl.dot`. Operands and epilogue are ordinary expressions."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import zip_longest

import torch

from fuseline.codegen.triton.candidates import Writer
from fuseline.codegen.triton.dots import block_length, block_scale, dot_line, operands
from fuseline.codegen.triton.expressions import ACROSS, DOWN, Expressions, type_text
from fuseline.codegen.triton.library import library_candidates
from fuseline.codegen.triton.matmul_tiles import Tile, split_depth_tile, tiling, whole_depth_tiles
from fuseline.codegen.triton.tiling import overhangs
from fuseline.ir import sizes
from fuseline.ir.index import Axis, Indirect, as_index, as_one
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.rewrite import Rewriter, at
from fuseline.ir.routing import depth_range, is_routed, route_of, with_route
from fuseline.ir.values import Load, Value, const
from fuseline.plan.triton import Candidate, Function, Launch


def matmul_candidates(writer: Writer, name: str, nest: Nest) -> list[Candidate]:
    nest = _with_one_depth(nest)
    whole = writer.per_tiling(_launch(writer, name, nest, whole_depth_tiles(nest, writer.gpu)))
    tile = None if depth_range(nest) else split_depth_tile(nest, writer.gpu)
    split = _split_depth(writer, name, nest, tile) if tile else []
    # PyTorch has no kernel for weights in groups, and would need them all in float32. Nor can it route.
    is_special = block_length(nest.contracts[0]) or is_routed(nest)
    library = [] if is_special else library_candidates(writer, name, nest)
    return [*split, *whole, *library]


def _with_one_depth(nest: Nest) -> Nest:
    """A convolution's taps and channels become one axis."""
    if len(nest.inner) == 1:
        return nest
    depth, moves = as_one("depth", nest.inner)
    return nest.rewritten(nest.outer, (depth,), moves)


def _split_depth(writer: Writer, name: str, nest: Nest, tile: Tile) -> list[Candidate]:
    """Programs write partial sums, and a second kernel adds them in a fixed order and runs the epilogue."""
    split = Axis("split", tile.splits)
    rewriter, partial_stores = Rewriter(), []
    for contract in nest.contracts:
        table = writer.table("partials", contract.dtype, (split, *nest.outer))
        partial_stores.append(Store(table.buffer, table.address, contract, None))
        parts = (at(table, [split], [as_index(part)]) for part in range(tile.splits))
        rewriter.done[contract] = reduce(operator.add, parts)
    products = _launch(
        writer, f"{name}_split", Nest(nest.outer, nest.inner, (), tuple(partial_stores)), [tile]
    )
    stores = [store.rewritten(rewriter) for store in nest.stores]
    combination = writer.pointwise(f"{name}_combined", nest.outer, stores)
    return writer.per_tiling(products, label=f"SPLITS={tile.splits}", after=[combination])


def _launch(writer: Writer, name: str, nest: Nest, tiles: Sequence[Tile]) -> Launch:
    has_precision = any(operands(contract)[0].dtype == torch.float32 for contract in nest.contracts)
    function = Function(name, tuple(tiling(nest, tile) for tile in tiles), has_precision)
    return writer.launch([(function, _lines(nest, tiles))], nest)


def _lines(nest: Nest, tiles: Sequence[Tile]) -> list[str]:
    """The tiles all have the same number of splits. Those take turns along the depth, block by block."""
    *batch, row, column = nest.outer
    splits, code = tiles[0].splits, Expressions()
    program, block, stride = "tl.program_id(0).to(INDEX)", "step", "DEPTH"
    if splits > 1:
        code.line(f"split = {program} % {splits}")
        program, block, stride = f"{program} // {splits}", f"step * {splits} + split", f"DEPTH * {splits}"
    counts = f"ceil_div({sizes.text(row.extent)}, ROWS), ceil_div({sizes.text(column.extent)}, COLUMNS)"
    code.line(f"batch, row, column = fl.tile_of({program}, {counts})")
    for axis, digit in as_one("batch", batch)[1].items():
        if axis.extent != 1:
            code.line(f"{axis.name} = {code.index(digit)}")
    code.bind(row, "row", "ROWS", DOWN, overhangs=overhangs(row, [tile.rows for tile in tiles]))
    code.bind(
        column, "column", "COLUMNS", ACROSS, overhangs=overhangs(column, [tile.columns for tile in tiles])
    )

    route = route_of(nest.contracts[0])
    multiply = partial(_multiply, code, nest, tiles, block, stride)
    products = _by_route(code, nest, route, multiply) if route and route.value.axes else multiply(Rewriter())
    code.known.update(zip(nest.contracts, products, strict=True))
    code.store(nest.stores, [row, column], "[ROWS, COLUMNS]", atomic=False)
    return code.lines


def _by_route(
    code: Expressions, nest: Nest, route: Indirect, multiply: Callable[[Rewriter], list[str]]
) -> list[str]:
    """The tile is multiplied once for each route among its rows, and each row keeps its own result."""
    number, past = Axis("route", route.bound), sizes.text(route.bound)
    routes = code.index(as_index(route))
    if live := code.live(route.value.axes):
        routes = code.declare("routes", f"tl.where({live}, {routes}, {past})")
    results = _zeros(code, nest)
    code.line(f"route = tl.min({routes})")
    with code.block(f"while route < {past}"):
        for result, product in zip(results, multiply(with_route(route, number)), strict=True):
            code.line(f"{result} = tl.where({routes} == route, {product}, {result})")
        code.line(f"route = tl.min(tl.where({routes} > route, {routes}, {past}))")
    return results


def _zeros(code: Expressions, nest: Nest) -> list[str]:
    zeros = f"tl.zeros([ROWS, COLUMNS], {type_text(nest.contracts[0].dtype)})"
    return [code.declare("product", zeros) for _ in nest.contracts]


def _multiply(
    code: Expressions, nest: Nest, tiles: Sequence[Tile], block: str, stride: str, routing: Rewriter
) -> list[str]:
    """The loop along the depth. Gives the name of each product."""
    (row, column), (depth,), splits = nest.outer[-2:], nest.inner, tiles[0].splits
    # The depth runs across the left operand's tile, but down the right one's.
    down = Axis(f"{depth.name}_down", depth.extent)
    pairs = [
        (left, at(routing.value(right), [depth], [down.index]))
        for left, right in map(operands, nest.contracts)
    ]
    dtype = nest.contracts[0].dtype
    products = _zeros(code, nest)
    scales = list(filter(None, map(block_scale, nest.contracts)))
    blocks = {axis for axis, _ in scales}
    steps = ""
    if bounds := depth_range(nest):  # whole blocks, in which the operands are zero outside the range
        begin, end = map(code.index, bounds)
        steps = f"({begin}) // DEPTH, ceil_div({end}, DEPTH)"
    with code.loop([depth, down, *blocks], stride, [side for pair in pairs for side in pair], steps):
        for axis in blocks:  # past the end, the operands are zeros
            code.line(f"{axis.name} = tl.cast(tl.minimum({block}, {sizes.text(axis.extent)} - 1), INDEX)")
        is_ragged = overhangs(depth, [tile.depth * splits for tile in tiles])
        code.bind(depth, block, "DEPTH", ACROSS, overhangs=is_ragged)
        code.bind(down, block, "DEPTH", DOWN, overhangs=is_ragged)
        lefts = {left: _operand(code, left, row, depth, "[ROWS, DEPTH]") for left in dict(pairs)}
        rights = {
            right: _operand(code, right, column, down, "[DEPTH, COLUMNS]")
            for right in dict.fromkeys(right for _, right in pairs)
        }
        for product, (left, right), scale in zip_longest(products, pairs, scales):
            if scale:
                code.line(f"{product} += tl.dot({lefts[left]}, {rights[right]}) * {code.value(scale[1])}")
            else:
                code.line(dot_line(product, lefts[left], rights[right], left.dtype, dtype))
    return products


def _operand(code: Expressions, value: Value, side: Axis, depth: Axis, shape: str) -> str:
    """A tile that is zero past the end of the depth. A plain load goes straight to shared memory."""
    if isinstance(value, Load) and value.axes.issuperset((side, depth)):
        return code.load(value, pads=True)
    tile = code.filled(value, (side, depth), shape)
    if live := code.live([depth]):
        return code.declare("padded", f"tl.where({live}, {tile}, {code.value(const(0, value.dtype))})")
    return tile
