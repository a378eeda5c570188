"""The tiles of an attention kernel, chosen to fit a GPU's registers and shared memory."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from fuseline.codegen.triton.attention.terms import key_operands, row_operands, summed_operand
from fuseline.codegen.triton.dots import SMALLEST_SIDE, dot_side
from fuseline.ir.index import ZERO, Axis
from fuseline.ir.kernels import Nest
from fuseline.ir.rewrite import at, walk
from fuseline.ir.values import Load, Op
from fuseline.target import Gpu

WIDEST_HEAD, SLICE = 256, 64  # a wider head, or one of unknown width, is taken in slices
MOST_CANDIDATES = 3
# Rows, keys and warps, from the largest tile down. On Hopper, a group of four warps multiplies 64 rows.
_SMALL = ((64, 32, 4), (64, 16, 4), (32, 32, 8), (16, 32, 4))
_WARP_GROUPS = ((128, 128, 8), (128, 64, 8), (64, 64, 4), (128, 32, 8), *_SMALL)
_WARPS = ((128, 64, 4), (128, 64, 8), (64, 64, 4), *_SMALL)
_SCALAR = ((64, 32, 8), (32, 32, 8), (32, 16, 8), (16, 16, 8))
WARP_GROUP_ROWS = 64

# A thread has 255 registers. These limits were found by building kernels: past them, the loop spills.
SUM_REGISTERS = 160  # for scores and sums
MASK_CROWDING, OTHER_CROWDING = 0.75, 0.375  # further registers, for each that holds a score
CROWDED_WARP_GROUP, CROWDED_WARP = (
    198,
    (160, 128),
)  # with those; before Hopper, for up to 64 rows and for more
LOADED_BYTES = 200  # in one step, as each load holds an address
UNROLLED_PRODUCTS = 1024  # in one step without tensor cores; more also take long to build


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Tiles:
    shapes: tuple[Tile, ...]  # the candidates for tuning, the likeliest first
    value_types: tuple[torch.dtype, ...]  # for each sum, the type in which it multiplies weights and values


def pieces(width: Axis) -> list[int]:
    """One or two powers of two that cover a head: 96 is 64 and 32. A head that is sliced has none."""
    if not isinstance(width.extent, int) or width.extent > WIDEST_HEAD:
        return []
    whole = dot_side(WIDEST_HEAD, width)
    rest = dot_side(WIDEST_HEAD, Axis(width.name, width.extent - whole // 2))
    return [whole // 2, rest] if rest < whole // 2 else [whole]


def _held(width: Axis) -> int:
    """How much of a head a program holds at once."""
    return sum(pieces(width)) or SLICE


def choose_tiles(nest: Nest, gpu: Gpu) -> Tiles:
    row, (key,), needs = nest.outer[-2], nest.inner, _Needs(nest, gpu)
    shapes = (_WARP_GROUPS if needs.has_warp_groups else _WARPS) if needs.has_tensor_cores else _SCALAR
    fitting: dict[tuple[int, int], Tile] = {}
    for rows, keys, warps in shapes:
        if rows > WARP_GROUP_ROWS and len(fitting) == MOST_CANDIDATES - 1:
            continue  # the last candidate has fewer rows, and so more programs
        fitted = dot_side(rows, row), dot_side(keys, key)
        for stages in (3, 2):
            if needs.fits(tile := Tile(*fitted, warps if fitted[0] == rows else 4, stages)):
                fitting.setdefault(fitted, tile)
    chosen = tuple(fitting.values())[:MOST_CANDIDATES] or (Tile(SMALLEST_SIDE, SMALLEST_SIDE, 8, 1),)
    return Tiles(chosen, needs.value_types)


class _Needs:
    """Estimates what a tile takes from a multiprocessor. The audit compares that with real binaries."""

    def __init__(self, nest: Nest, gpu: Gpu) -> None:
        *_, row, column = nest.outer
        (key,), self.gpu, self.dots = nest.inner, gpu, len(nest.contracts)
        sums = [attend for attend in nest.attends if not attend.is_statistic]
        self.value_types = tuple(summed_operand(attend, nest).dtype for attend in sums)
        self.sum_bytes = nest.attends[0].dtype.itemsize
        self.columns = len(sums) * _held(column)
        self.depths = sum(_held(dot.over[0]) for dot in nest.contracts)
        # A matrix that two products read is loaded once.
        by_key = {(at(value, [width], [ZERO]), width.extent): width for value, width in key_operands(nest)}
        self.key_bytes = sum(value.dtype.itemsize * _held(width) for (value, _), width in by_key.items())
        self.row_bytes = sum(value.dtype.itemsize * _held(width) for value, width in row_operands(nest))
        others = walk([nest.attends[0].score, *(attend.factor for attend in sums)], nest.contracts)
        tables = [value for value in others if isinstance(value, Load) and key in value.axes]
        self.mask_bytes = sum(table.dtype.itemsize for table in tables if row in table.axes)
        self.key_bytes += sum(table.dtype.itemsize for table in tables if row not in table.axes)
        has_dropout = any(isinstance(value, Op) and value.name == "random_bits" for value in others)
        self.last_piece = pieces(column)[1] if len(pieces(column)) > 1 else WIDEST_HEAD
        self.has_two_sums = len(sums) > 1
        # A narrow piece of a head has a layout of its own, which takes registers too.
        extras = (
            has_dropout + 2 * (self.last_piece == SMALLEST_SIDE) * self.has_two_sums + (self.last_piece <= 32)
        )
        self.crowding = MASK_CROWDING * bool(self.mask_bytes) + OTHER_CROWDING * extras
        generation = int(gpu.name.removeprefix("sm_").rstrip("a")) // 10 if gpu.name.startswith("sm_") else 8
        self.has_tensor_cores = generation >= 8 and all(value.dtype.itemsize == 2 for value, _ in by_key)
        self.has_warp_groups = generation in (9, 10)

    def fits(self, tile: Tile) -> bool:
        threads = 32 * tile.warps
        if self.shared_bytes(tile) > self.gpu.shared_memory_bytes:
            return False
        if not self.has_tensor_cores:
            return tile.rows * tile.keys * (self.depths + self.columns) <= UNROLLED_PRODUCTS * threads
        if self.last_piece <= tile.rows < WARP_GROUP_ROWS and (self.has_two_sums or tile.warps > 4):
            return False  # the warps cannot share out a narrow piece, so each would hold all of it
        sums, scores = (tile.rows * count // threads for count in (self.columns, tile.keys * self.dots))
        crowded = CROWDED_WARP_GROUP if self.has_warp_groups else CROWDED_WARP[tile.rows > WARP_GROUP_ROWS]
        return (
            sums + scores <= SUM_REGISTERS
            and sums + scores * (1 + self.crowding) <= crowded
            and (tile.rows < WARP_GROUP_ROWS or tile.keys * self.key_bytes <= LOADED_BYTES * threads)
        )

    def shared_bytes(self, tile: Tile) -> int:
        """Warp groups multiply straight from shared memory, so they hold one more stage there."""
        in_flight = tile.stages - 1
        held = in_flight + (self.has_tensor_cores and self.has_warp_groups and tile.rows >= WARP_GROUP_ROWS)
        per_score = in_flight * self.mask_bytes + self.sum_bytes  # scores change their layout through it
        return tile.rows * self.row_bytes + tile.keys * (held * self.key_bytes + tile.rows * per_score)
