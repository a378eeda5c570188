"""A nest with contractions as a loop around `tl.dot`. Operands and epilogue are ordinary expressions."""

from dataclasses import dataclass, replace

import torch

from fuseline.codegen.triton.dots import dot_line, dot_side, operands
from fuseline.codegen.triton.expressions import ACROSS, DOWN, Expressions, type_text
from fuseline.codegen.triton.tiling import block_count, overhangs
from fuseline.ir import sizes
from fuseline.ir.index import Axis, as_one, volume
from fuseline.ir.kernels import Nest
from fuseline.ir.rewrite import at
from fuseline.ir.values import Load, Value, const
from fuseline.plan.triton import Function, Tiling
from fuseline.target import Gpu

# Rows, columns, and bytes along the depth; from the best for large products to the best for small.
SHAPES = ((128, 256, 128), (128, 128, 128), (64, 128, 128), (64, 64, 128), (32, 32, 256))
SMALLEST_DEPTH_BYTES = 32  # that tl.dot takes
ACCUMULATOR_BYTES = 128 << 10  # half of a multiprocessor's registers
STAGED_BYTES = 160 << 10  # of shared memory; a GPU with less makes do with the smaller tiles
FEWEST_PROGRAMS, MOST_CANDIDATES = 64, 3


@dataclass(frozen=True)
class _Tile:
    rows: int
    columns: int
    depth: int


def emit_matmul(name: str, nest: Nest, gpu: Gpu) -> tuple[Function, list[str]]:
    *batch, row, column = nest.outer
    (depth,) = nest.inner
    tiles = _tiles(nest)
    code = Expressions()
    counts = f"ceil_div({sizes.text(row.extent)}, ROWS), ceil_div({sizes.text(column.extent)}, COLUMNS)"
    code.line(f"batch, row, column = fl.tile_of(tl.program_id(0).to(INDEX), {counts})")
    for axis, digit in as_one("batch", batch)[1].items():
        if axis.extent != 1:
            code.line(f"{axis.name} = {code.index(digit)}")
    code.bind(row, "row", "ROWS", DOWN, overhangs=overhangs(row, [each.rows for each in tiles]))
    code.bind(
        column, "column", "COLUMNS", ACROSS, overhangs=overhangs(column, [each.columns for each in tiles])
    )

    # The depth runs across the left operand's tile, but down the right one's.
    down = Axis(f"{depth.name}_down", depth.extent)
    pairs = [(left, at(right, [depth], [down.index])) for left, right in map(operands, nest.contracts)]
    dtype = nest.contracts[0].dtype
    products = [code.declare("product", f"tl.zeros([ROWS, COLUMNS], {type_text(dtype)})") for _ in pairs]
    with code.loop([depth, down], "DEPTH", [side for pair in pairs for side in pair]):
        is_ragged = overhangs(depth, [each.depth for each in tiles])
        code.bind(depth, "step", "DEPTH", ACROSS, overhangs=is_ragged)
        code.bind(down, "step", "DEPTH", DOWN, overhangs=is_ragged)
        lefts = {left: _operand(code, left, row, depth, "[ROWS, DEPTH]") for left in dict(pairs)}
        rights = {
            right: _operand(code, right, column, down, "[DEPTH, COLUMNS]")
            for right in dict.fromkeys(right for _, right in pairs)
        }
        for product, (left, right) in zip(products, pairs, strict=True):
            code.line(dot_line(product, lefts[left], rights[right], left.dtype, dtype))
    code.known.update(zip(nest.contracts, products, strict=True))
    code.store(nest.stores, [row, column], "[ROWS, COLUMNS]", atomic=False)
    has_precision = any(left.dtype == torch.float32 for left, _ in pairs)
    return Function(name, tuple(_tiling(nest, tile) for tile in tiles), has_precision), code.lines


def with_one_depth(nest: Nest) -> Nest:
    """A convolution's taps and channels become one axis."""
    if len(nest.inner) == 1:
        return nest
    depth, moves = as_one("depth", nest.inner)
    return nest.rewritten(nest.outer, (depth,), moves)


def _operand(code: Expressions, value: Value, side: Axis, depth: Axis, shape: str) -> str:
    """A tile that is zero past the end of the depth. A plain load goes straight to shared memory."""
    if isinstance(value, Load) and value.axes.issuperset((side, depth)):
        return code.load(value, pads=True)
    tile = code.filled(value, (side, depth), shape)
    if live := code.live([depth]):
        return code.declare("padded", f"tl.where({live}, {tile}, {code.value(const(0, value.dtype))})")
    return tile


def _tiles(nest: Nest) -> list[_Tile]:
    """The candidates for tuning, the likeliest first."""
    *batch, row, column = nest.outer
    itemsize = _itemsize(nest)
    # Without tensor cores a thread holds its operands too, and long unrolled tiles build slowly.
    room = ACCUMULATOR_BYTES // (1 if itemsize <= 2 else 2)
    tiles: dict[_Tile, None] = {}
    for rows, columns, depth_bytes in SHAPES:
        wanted = zip((rows, columns, depth_bytes // itemsize), (row, column, *nest.inner), strict=True)
        tile = _Tile(*(dot_side(length, axis) for length, axis in wanted))
        tile = replace(tile, depth=max(tile.depth, SMALLEST_DEPTH_BYTES // itemsize))
        if _accumulator_bytes(nest, tile) <= room:
            tiles[tile] = None
    *larger, smallest = tiles
    count = volume(nest.outer)
    if not isinstance(count, int):  # sizes may be anything, so the candidates are far apart
        return [*larger[::-2][::-1], smallest]

    def programs(tile: _Tile) -> int:
        return volume(batch) * -(-row.extent // tile.rows) * -(-column.extent // tile.columns)

    return [*(tile for tile in larger if programs(tile) >= FEWEST_PROGRAMS), smallest][:MOST_CANDIDATES]


def _tiling(nest: Nest, tile: _Tile) -> Tiling:
    *batch, row, column = nest.outer
    lefts, rights = (len(set(side)) for side in zip(*map(operands, nest.contracts), strict=True))
    stage_bytes = (lefts * tile.rows + rights * tile.columns) * tile.depth * _itemsize(nest)
    return Tiling(
        (("ROWS", tile.rows), ("COLUMNS", tile.columns), ("DEPTH", tile.depth)),
        sizes.expression(volume(batch) * block_count(row, tile.rows) * block_count(column, tile.columns)),
        warps=8 if _accumulator_bytes(nest, tile) >= ACCUMULATOR_BYTES // 2 else 4,
        stages=min(max(STAGED_BYTES // stage_bytes, 2), 4),
    )


def _itemsize(nest: Nest) -> int:
    return max(operands(each)[0].dtype.itemsize for each in nest.contracts)


def _accumulator_bytes(nest: Nest, tile: _Tile) -> int:
    return tile.rows * tile.columns * sum(each.dtype.itemsize for each in nest.contracts)
