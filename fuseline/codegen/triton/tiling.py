"""How a nest without contractions is cut into tiles.

Its axes are flattened into at most two, the row `i` and the column `j`. With aggregates, the columns
are the inner axes, and one program takes all of a row's: at once if they fit, else a block at a time.
Without them every point is independent, and rows only serve a transposition or a broadcast.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fuseline.ir import sizes
from fuseline.ir.index import Axis, Index, as_one, volume
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.scalar_ops import HALVES, NUMBERS
from fuseline.ir.sizes import Size, estimate
from fuseline.ir.sweeps import sweeps
from fuseline.ir.values import Aggregate, Load
from fuseline.target import Gpu

# In elements. A tile of 1024 gives each thread of 4 warps one 16-byte access in half precision.
TILE, LARGE_TILE, TRANSPOSED_SIDE = 1024, 4096, 64
LARGEST_HELD_TILE = 16384  # what a program keeps in registers between sweeps
SHORTEST_BLOCK = 16  # across unit strides: a 32-byte sector of half-precision elements
LONGEST_NEAR_STRIDE = 4


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    is_looped: bool = False
    condition: tuple[Size, ...] = ()  # it suits the sizes at which none of these is negative

    @property
    def warps(self) -> int:
        elements = self.rows * self.columns
        return 16 if elements > LARGE_TILE else min(max(elements // 256, 1), 8)


@dataclass(frozen=True)
class Chunks:
    """Each program loops over only one chunk of its rows."""

    axis: Axis  # counts the chunks, and is the nest's last outer axis
    steps: Size  # the tiles in a chunk


@dataclass(frozen=True)
class Plan:
    nest: Nest  # over `row` and `column`, which is an outer axis if it is parallel
    row: Axis
    column: Axis
    tiles: tuple[Tile, ...]  # for any sizes, the condition of exactly one holds
    is_ordered: bool  # whether stores that may meet are made one by one, instead of atomically
    is_across: bool = False  # whether neighbours in memory are in different rows, as in a sum over columns
    chunks: Chunks | None = None


def plan(nest: Nest, deterministic: bool, gpu: Gpu) -> Plan:
    scatters = [store for store in nest.stores if store.combiner or store.address.indirects]
    scatters += [store for store in nest.element_stores if not store.address.axes.issuperset(nest.inner)]
    is_ordered = any(deterministic or not _has_atomic(store) for store in scatters)
    has_aggregates = any(isinstance(value, Aggregate) for value in nest.values)
    if not has_aggregates and not (nest.inner and (nest.row_stores or is_ordered)):
        return _pointwise(nest, is_ordered)
    row, column, moves = _flattened(nest.outer, nest.inner)
    nearest = [_nearest_axis(address) for address in _streamed(nest)]
    is_across = sum(axis in nest.outer for axis in nearest) > sum(axis in nest.inner for axis in nearest)
    if is_ordered:
        tiles: tuple[Tile, ...] = (Tile(fitted(TRANSPOSED_SIDE, row.extent), 1, is_looped=True),)
    else:
        tiles = _row_tiles(row, column, gpu, is_across, is_reread=len(sweeps(nest)) > 1)
    return Plan(nest.rewritten((row,), (column,), moves), row, column, tiles, is_ordered, is_across)


def fitted(length: int, extent: Size) -> int:
    """A block's length, cut down to the least power of two that covers the extent."""
    return min(length, 1 << max(extent - 1, 0).bit_length()) if isinstance(extent, int) else length


def overhangs(axis: Axis, lengths: Sequence[int]) -> bool:
    return any(sizes.exact_quotient(axis.extent, length) is None for length in lengths)


def block_count(axis: Axis, length: int) -> Size:
    return sizes.rounded_up_quotient(axis.extent, length)


def _pointwise(nest: Nest, is_ordered: bool) -> Plan:
    nearest = [axis for axis in map(_nearest_axis, _streamed(nest)) if axis]
    # A scatter's inner axes keep their order, before or after the others.
    is_outer_nearer = any(axis in nest.outer for axis in nearest)
    axes = nest.inner + nest.outer if is_outer_nearer else nest.outer + nest.inner
    cut = min((axes.index(axis) + 1 for axis in nearest if axis is not axes[-1]), default=0)
    if cut:
        size, longest = LARGE_TILE, LARGE_TILE // fitted(TRANSPOSED_SIDE, volume(axes[:cut]))
    elif axes and (snug := _snug_block(axes[-1])) and any(_is_per_row(load, axes[-1]) for load in nest.loads):
        size, longest, cut = TILE, snug, len(axes) - 1
    else:
        size, longest = TILE, TILE
    row, column, moves = _flattened(axes[:cut], axes[cut:])
    columns = fitted(longest, column.extent)
    tile = Tile(fitted(size // columns, row.extent), columns)
    flat = Nest(axes, (), (), nest.stores).rewritten((row, column), (), moves)
    return Plan(flat, row, column, (tile,), is_ordered)


def _is_per_row(load: Load, column: Axis) -> bool:
    """Whether a row shares the load, as it does a channel's scale. A flat tile would repeat it."""
    return bool(load.axes) and column not in load.axes


def _snug_block(axis: Axis) -> int | None:
    """The longest block that barely overhangs the axis, if rows of it start at multiples of 16 bytes."""
    if not isinstance(axis.extent, int) or axis.extent % 8:
        return None
    lengths = (TILE >> halvings for halvings in range((TILE // SHORTEST_BLOCK).bit_length()))
    return next((length for length in lengths if -axis.extent % length <= axis.extent // 8), None)


def _row_tiles(row: Axis, column: Axis, gpu: Gpu, is_across: bool, is_reread: bool) -> tuple[Tile, ...]:
    plenty = max(estimate(row.extent) // (2 * gpu.multiprocessors), 1)
    most_rows = 1 << (plenty.bit_length() - 1)  # with more, there would be too few programs
    least_rows = fitted(min(max(most_rows, SHORTEST_BLOCK), TRANSPOSED_SIDE) if is_across else 1, row.extent)
    longest = (LARGEST_HELD_TILE if is_reread else LARGE_TILE) // least_rows

    def whole(columns: int, *condition: Size) -> Tile:
        rows = min(TILE // columns, max(most_rows, 32 // columns))
        return Tile(fitted(max(rows, least_rows), row.extent), columns, False, condition)

    if isinstance(column.extent, int):
        if column.extent <= longest:
            return (whole(fitted(longest, column.extent)),)
        return (Tile(least_rows, LARGE_TILE // least_rows, True),)
    length = column.extent
    ladder = [1 << bits for bits in range(SHORTEST_BLOCK.bit_length(), longest.bit_length())]
    return (
        whole(SHORTEST_BLOCK, SHORTEST_BLOCK - length),
        *(whole(columns, length - columns // 2 - 1, columns - length) for columns in ladder),
        Tile(least_rows, LARGE_TILE // least_rows, True, (length - longest - 1,)),
    )


def _flattened(rows: Sequence[Axis], columns: Sequence[Axis]) -> tuple[Axis, Axis, dict[Axis, Index]]:
    (row, row_moves), (column, column_moves) = as_one("i", rows), as_one("j", columns)
    return row, column, row_moves | column_moves


def _streamed(nest: Nest) -> list[Index]:
    """The addresses that make most of the traffic: not those of a bias or a scale."""
    addresses = [access.address for access in nest.stores] + [access.address for access in nest.loads]
    most = max(estimate(volume(address.axes)) for address in addresses)
    return [address for address in addresses if estimate(volume(address.axes)) * 2 > most]


def _nearest_axis(address: Index) -> Axis | None:
    """The axis along which an access touches neighbouring elements, if any."""
    strides = {atom: abs(estimate(factor)) for atom, factor in address.terms if isinstance(atom, Axis)}
    near = (axis for axis, stride in strides.items() if stride <= LONGEST_NEAR_STRIDE)
    return min(near, key=strides.__getitem__, default=None)


def _has_atomic(store: Store) -> bool:
    dtype = store.buffer.dtype
    if store.combiner == "add":
        return dtype in NUMBERS or dtype in HALVES
    return store.combiner is None or (store.combiner != "mul" and dtype in NUMBERS)
