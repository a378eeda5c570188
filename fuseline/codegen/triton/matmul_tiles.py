"""The tiles that tuning tries for a nest with matrix products. The nest has one inner axis, the depth."""

from dataclasses import dataclass, replace

from fuseline.codegen.triton.dots import SMALLEST_SIDE, block_length, dot_side, operands
from fuseline.codegen.triton.tiling import block_count
from fuseline.ir import sizes
from fuseline.ir.index import volume
from fuseline.ir.kernels import Nest
from fuseline.ir.rewrite import loads, own_cost, walk
from fuseline.ir.sizes import Size
from fuseline.ir.values import Load
from fuseline.plan.triton import Tiling
from fuseline.target import Gpu

# Rows, columns, and bytes along the depth; from the best for large products to the best for small.
SHAPES = ((128, 256, 128), (128, 128, 128), (64, 128, 128), (64, 64, 128), (32, 32, 256))
# A product with this few rows waits for memory, so its tiles are narrow and deep.
FEW_ROWS, FEW_ROWS_SHAPES = 32, ((32, 128, 256), (32, 64, 256), (32, 32, 256))
SMALLEST_DEPTH_BYTES = 32  # that tl.dot takes
ACCUMULATOR_BYTES = 128 << 10  # half of a multiprocessor's registers
CHEAP_EPILOGUE = 12  # additions
FEWEST_STAGES, MOST_STAGES = 3, 4
MOST_CANDIDATES = 3
USUAL_SPLITS, MOST_SPLITS, SHORTEST_SPLIT = 4, 32, 256


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int
    stages: int = FEWEST_STAGES
    splits: int = 1  # the programs that share the depth of one tile
    condition: tuple[Size, ...] = ()  # it suits the sizes at which none of these is negative


def whole_depth_tiles(nest: Nest, gpu: Gpu) -> list[Tile]:
    """The likeliest is first. A large tile suits only the sizes at which it keeps most of the GPU busy."""
    *larger, smallest = _fitting_tiles(nest, gpu)
    is_static = isinstance(volume(nest.outer), int)
    if not is_static:  # the sizes may be anything, so the tiles are far apart
        larger = larger[::-2][::-1]
    busy = gpu.multiprocessors * 3 // 4
    tiles = (_if_nonnegative(tile, _programs(nest, tile) - busy) for tile in larger)
    return [*filter(None, tiles), smallest][:MOST_CANDIDATES]


def split_depth_tile(nest: Nest, gpu: Gpu) -> Tile | None:
    """A tile for results that are too small to fill the GPU, if the depth is long enough to be shared."""
    (depth,) = nest.inner
    tiles, most_splits = _fitting_tiles(nest, gpu), MOST_SPLITS
    if not isinstance(volume(nest.outer), int):  # it is for when symbolic sizes turn out small
        tiles, most_splits = tiles[-1:], USUAL_SPLITS

    def splits_to_fill(tile: Tile) -> int:
        programs = _programs(nest, tile)
        fewest = max(sizes.evaluate(programs, dict.fromkeys(sizes.symbols([programs]), 1)), 1)
        return 1 << (-(-gpu.multiprocessors // fewest) - 1).bit_length()

    tile = next((tile for tile in tiles if splits_to_fill(tile) <= USUAL_SPLITS), tiles[-1])
    splits = min(splits_to_fill(tile), most_splits)
    while splits > 1 and sizes.at_most(depth.extent + 1, splits * SHORTEST_SPLIT):
        splits //= 2
    if splits == 1 or (
        tile is tiles[0] and len(tiles) > 1 and splits == 2
    ):  # then half the tile does as well
        return None
    idle = gpu.multiprocessors - 1 - _programs(nest, tile)
    return _if_nonnegative(replace(tile, splits=splits), idle, depth.extent - splits * SHORTEST_SPLIT)


def tiling(nest: Nest, tile: Tile) -> Tiling:
    blocks = (("ROWS", tile.rows), ("COLUMNS", tile.columns), ("DEPTH", tile.depth))
    return Tiling(
        blocks,
        sizes.expression(_programs(nest, tile)),
        warps=8 if _accumulator_bytes(nest, tile) >= ACCUMULATOR_BYTES // 2 else 4,
        stages=tile.stages,
        condition=tuple(map(sizes.expression, tile.condition)),
    )


def _fitting_tiles(nest: Nest, gpu: Gpu) -> list[Tile]:
    """The shapes, cut down to the nest and to the GPU's registers and shared memory. The largest is first."""
    *_, row, column = nest.outer
    itemsize = max(operands(contract)[0].dtype.itemsize for contract in nest.contracts)
    if itemsize > 2:  # without tensor cores a thread holds its operands too, and long tiles build slowly
        room = ACCUMULATOR_BYTES // 2
    else:
        room = ACCUMULATOR_BYTES if _needs_few_registers(nest) else ACCUMULATOR_BYTES * 3 // 4
    if block := block_length(nest.contracts[0]):  # a block's sums need registers beside the totals
        room //= 2
    if nest.contracts[0].is_routed:  # and so do one route's
        room //= 2
    shallowest = block or max(SMALLEST_DEPTH_BYTES // itemsize, SMALLEST_SIDE)
    tiles: dict[tuple[int, int], Tile] = {}
    shapes = FEW_ROWS_SHAPES if itemsize <= 2 and sizes.at_most(row.extent, FEW_ROWS) else SHAPES
    for rows, columns, depth_bytes in shapes:
        depth = block or max(dot_side(depth_bytes // itemsize, nest.inner[0]), shallowest)
        tile = Tile(dot_side(rows, row), dot_side(columns, column), depth)
        while not _fits(nest, tile, gpu) and tile.depth > shallowest:
            tile = replace(tile, depth=tile.depth // 2)
        tile = replace(tile, stages=MOST_STAGES)
        while not _fits(nest, tile, gpu) and tile.stages > 1:
            tile = replace(tile, stages=tile.stages - 1)
        if _fits(nest, tile, gpu) and _accumulator_bytes(nest, tile) <= room:
            tiles[tile.rows, tile.columns] = tile
    return list(tiles.values()) or [tile]


def _needs_few_registers(nest: Nest) -> bool:
    """Whether it is one product of plain loads, with a cheap epilogue that moves at most two tiles."""
    (contract, *others), whole = nest.contracts, set(nest.outer[-2:])
    epilogue = walk((operand for store in nest.stores for operand in store.operands), nest.contracts)
    tiles = len(nest.stores) + sum(isinstance(value, Load) and value.axes >= whole for value in epilogue)
    is_plain = not others and all(isinstance(side, Load) for side in operands(contract))
    return is_plain and tiles <= 2 and sum(map(own_cost, epilogue)) <= CHEAP_EPILOGUE


def _fits(nest: Nest, tile: Tile, gpu: Gpu) -> bool:
    """Estimates shared memory: each load in the loop is staged, and a computed operand is stored again."""
    *_, row, column = nest.outer
    (depth,) = nest.inner
    staged = computed = 0
    pairs = map(operands, nest.contracts)
    for sides, axis, length in zip(
        zip(*pairs, strict=True), (row, column), (tile.rows, tile.columns), strict=True
    ):
        for load in (load for load in loads(sides) if depth in load.axes):
            staged += (length if axis in load.axes else 1) * tile.depth * load.dtype.itemsize
        computed += sum(
            length * tile.depth * side.dtype.itemsize for side in set(sides) if not isinstance(side, Load)
        )
    # Before Hopper, the tile that is being multiplied is in registers, and needs no buffer.
    buffers = max(tile.stages - 1, 1) if gpu.name.startswith(("sm_7", "sm_8")) else tile.stages
    return buffers * staged + computed <= gpu.shared_memory_bytes


def _accumulator_bytes(nest: Nest, tile: Tile) -> int:
    return tile.rows * tile.columns * sum(contract.dtype.itemsize for contract in nest.contracts)


def _programs(nest: Nest, tile: Tile) -> Size:
    *batch, row, column = nest.outer
    blocks = (block_count(row, tile.rows), block_count(column, tile.columns))
    return sizes.product((tile.splits, volume(batch), *blocks))


def _if_nonnegative(tile: Tile, *terms: Size) -> Tile | None:
    """The tile for the sizes at which no term is negative, or None if there are no such sizes."""
    if any(isinstance(term, int) and term < 0 for term in terms):
        return None
    return replace(tile, condition=tuple(sizes.normal(term) for term in terms if not isinstance(term, int)))
