"""The function that computes a block of a matmul's operand, for the driver to read (see native/gemm/gemm.h).

A depth of several axes is cut into *units*. Whole units are filled by nested loops, which need no division.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from fuseline.codegen.cpp.copies import CopyLoops, lies_in_rows, only_moves
from fuseline.codegen.cpp.drivers import INNER, OUTER, PITCH, block_cost, tile_buffer
from fuseline.codegen.cpp.expressions import Expressions
from fuseline.codegen.cpp.lanes import choose_block_lanes
from fuseline.codegen.cpp.loops import Loops, Range, declare_batch
from fuseline.codegen.cpp.operands import largest_load
from fuseline.codegen.cpp.writer import Writer
from fuseline.ir import sizes
from fuseline.ir.index import (
    ZERO,
    Axis,
    Index,
    as_index,
    as_one,
    flat_index,
    is_linear,
    memory_order,
    substitute,
    volume,
)
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.rewrite import Rewriter, at, walk
from fuseline.ir.scalar_ops import widened
from fuseline.ir.values import IndexValue, Load, Value, const, load
from fuseline.native.constants import GEMM_MAX_DEPTH_UNIT

FLAT_UNIT = 16  # whole vectors of any type
LONGEST_RUN, LONGEST_INTERLEAVED = 64, 288
LONGEST_UNROLLED = 7


@dataclass(frozen=True)
class Depth:
    """The order of summation: by `counted`, which numbers the units, then by the axes `within` one."""

    counted: Axis
    within: tuple[Axis, ...]  # none for a flat depth, which `counted` runs through

    @property
    def unit(self) -> int:
        return volume(self.within) if self.within else FLAT_UNIT

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (self.counted, *self.within)

    @property
    def position(self) -> Index:
        return flat_index(self.axes)


def with_depth(nest: Nest, is_flat: bool, may_reorder: bool) -> tuple[Nest, Depth]:
    """The nest over the axes of a Depth."""
    axes = [axis for axis in nest.inner if axis.extent != 1]
    counted = list(nest.inner)
    within: list[Axis] = []
    moves: dict[Axis, Index] = {}
    if not is_flat and len(axes) > 1 and isinstance(axes[-1].extent, int):
        *taps, last = axes
        operands = (largest_load(operand) for product in nest.contracts for operand in product.operands)
        # A filter that lies with its taps innermost is contiguous only over all taps of some channels.
        is_interleaved = (
            may_reorder
            and sizes.at_most(volume(taps) * min(last.extent, FLAT_UNIT), GEMM_MAX_DEPTH_UNIT)
            and any(source is not None and source.address.coefficient(taps[-1]) == 1 for source in operands)
        )
        longest = max(FLAT_UNIT, LONGEST_INTERLEAVED // volume(taps)) if is_interleaved else LONGEST_RUN
        low = Axis("run", _run_length(last.extent, longest))
        high = Axis("runs", last.extent // low.extent)
        moves = {last: high.index * low.extent + low.index}
        counted, within = ([high], [*taps, low]) if is_interleaved else ([*taps, high], [low])
        while high.extent == 1 and counted and sizes.at_most(volume([counted[-1], *within]), 4 * LONGEST_RUN):
            within.insert(0, counted.pop())
        within = [axis for axis in within if axis.extent != 1]
    whole, joins = as_one("unit" if within else "k", counted)
    depth = Depth(whole, tuple(within))
    moves = {axis: substitute(moves.get(axis, axis.index), joins) for axis in nest.inner}
    return nest.rewritten(nest.outer, depth.axes, moves), depth


def _run_length(extent: int, longest: int) -> int:
    divisors = [length for length in range(1, longest + 1) if extent % length == 0]
    return max(divisors, key=lambda length: (length % FLAT_UNIT == 0, length))


@dataclass(frozen=True)
class _Copy:
    """Loops, outermost first, around one store."""

    loops: tuple[Axis, ...]
    address: Index
    value: Value
    useful: float = 1  # the share of the lanes that are not padding

    @cached_property
    def nest(self) -> Nest:
        store = Store(tile_buffer(self.value.dtype), self.address, self.value, None)
        return Nest(self.loops[-2:], (), (), (store,))

    @cached_property
    def moves_bytes(self) -> bool:
        """Whether the last loop only moves bytes. Stretches of them go faster than lanes of 32 bits."""
        return self.value.dtype.itemsize == 1 and only_moves(self.nest) and lies_in_rows(self.nest)


@dataclass(frozen=True)
class Fill:
    value: Value
    batch: tuple[Axis, ...]
    outer: Axis
    depth: Depth
    vector_bytes: int

    @cached_property
    def is_along_k(self) -> bool:
        if self.value.dtype == torch.int8:  # all that the integer driver reads
            return True
        along_k = self._cheapest(self._along_k(self._interior))
        return self._cost(along_k) <= self._cost(self._cheapest(self._along_outer()))

    def emit(self, code: Writer) -> None:
        """Writes the body of the callback."""
        declare_batch(code, "block.batch", self.batch)
        if not self.is_along_k:
            return self._loops(code, self._cheapest(self._along_outer()))
        interior = self._cheapest(self._along_k(self._interior))
        if not self._tests:
            return self._loops(code, interior)
        known = (*self.batch, self.outer, self.depth.counted)
        with self._loop(code, self.outer), self._loop(code, self.depth.counted):
            least = (Expressions(code, None).index(self._least(test)) for test in self._tests)
            with code.block(f"if ({' && '.join(f'{bound} >= 0' for bound in least)})", known):
                self._loops(code, interior, opened=2)
            with code.block("else", known):
                self._loops(code, next(self._along_k(self.value)), opened=2)

    @property
    def _lanes(self) -> int:
        return self.vector_bytes // widened(self.value.dtype).itemsize

    @property
    def _vector(self) -> Axis:
        return Axis("vector", sizes.rounded_up_quotient(self.outer.extent, self._lanes))

    @cached_property
    def _tests(self) -> list[Index]:
        """The tests at a padded image's edges. Most windows pass them all, and are plain copies."""
        values = walk([self.value] if self.depth.within else [])
        tests = (
            value.index for value in values if isinstance(value, IndexValue) and value.dtype == torch.bool
        )
        return [
            test
            for test in tests
            if self.outer in test.axes
            and is_linear(test, *self.depth.within)
            and all(isinstance(test.coefficient(axis), int) for axis in self.depth.within)
        ]

    def _least(self, test: Index) -> Index:
        ends = {
            axis: as_index(axis.extent - 1) if test.coefficient(axis) < 0 else ZERO
            for axis in self.depth.within
        }
        return substitute(test, ends)

    @cached_property
    def _interior(self) -> Value:
        def unguarded(old: Load) -> Value:
            kept = [test for test in old.guard if test not in self._tests or not old.address.axes]
            return load(old.buffer, old.position, kept)

        held: dict[Value, Value] = {
            IndexValue(torch.bool, test): const(True, torch.bool) for test in self._tests
        }
        return Rewriter(replace_load=unguarded, done=held).value(self.value)

    def _along_k(self, value: Value) -> Iterator[_Copy]:
        """The ways to fill along k: with lanes along the depth's last axis, its last two, and so on."""
        depth, address = self.depth, self.outer.index * PITCH + self.depth.position
        if not depth.within:
            yield _Copy((self.outer, depth.counted), address, value)
        for first in reversed(range(len(depth.within))):
            run, moves = as_one("joined", depth.within[first:])
            outside = (self.outer, depth.counted, *depth.within[:first])
            exact = _Copy((*outside, run), substitute(address, moves), Rewriter(moves).value(value))
            if exact.moves_bytes:
                yield exact
                continue
            # Whole vectors are stored, and the next run overwrites the excess.
            padded = Axis("along", sizes.rounded_up(run.extent, self._lanes))
            inside = as_index(run.extent - 1) - padded.index
            yield _Copy(
                (*outside, padded),
                substitute(exact.address, {run: padded.index}),
                at(exact.value, [run], [padded.index], [inside]),
                run.extent / padded.extent,
            )

    def _along_outer(self) -> Iterator[_Copy]:
        """The ways to fill across k: with the depth's own loops, or with one in the order of memory."""
        depth, address = self.depth, self.depth.position * PITCH + self.outer.index
        indices = (index for value in walk([self.value]) for index in value.indices)
        is_divided = not all(is_linear(index, self.outer) for index in indices)
        if is_divided and sizes.exact_quotient(self.outer.extent, self._lanes):  # once for each vector
            lane = Axis("along", self._lanes)
            moves = {self.outer: self._vector.index * self._lanes + lane.index}
            loops = (self._vector, *depth.axes, lane)
            yield _Copy(loops, substitute(address, moves), Rewriter(moves).value(self.value))
        yield _Copy((*depth.axes, self.outer), address, self.value)
        if len(depth.within) > 1:
            run, moves = as_one("joined", in_memory_order(self.value, depth.within))
            value = Rewriter(moves).value(self.value)
            yield _Copy((depth.counted, run, self.outer), substitute(address, moves), value)

    def _cheapest(self, copies: Iterable[_Copy]) -> _Copy:
        return min(copies, key=self._cost)

    def _cost(self, copy: _Copy) -> float:
        if copy.moves_bytes:
            return 1 / min(sizes.estimate(copy.loops[-1].extent), self.vector_bytes)
        return block_cost(copy.nest, self.vector_bytes) / copy.useful

    def _range(self, axis: Axis) -> Range:
        unit = self.depth.unit if self.depth.within else 1
        of_outer, of_k = (OUTER, INNER) if self.is_along_k else (INNER, OUTER)
        blocks = {
            self.outer: (of_outer, 1),
            self._vector: (of_outer, self._lanes),
            self.depth.counted: (of_k, unit),
        }
        (begin, end), step = blocks.get(axis, (("0", str(axis.extent)), 1))
        return (begin, end) if step == 1 else (f"{begin} / {step}", f"{end} / {step}")

    def _loop(self, code: Writer, axis: Axis) -> AbstractContextManager[None]:
        (begin, end), name = self._range(axis), axis.name
        unroll = "FL_UNROLL " if self.depth.within[:1] == (axis,) and axis.extent <= LONGEST_UNROLLED else ""
        return code.block(f"{unroll}for (i64 {name} = {begin}; {name} < {end}; ++{name})", [axis])

    def _loops(self, code: Writer, copy: _Copy, opened: int = 0) -> None:
        """The loops of a copy, apart from the first few, which are open already."""
        lanes = choose_block_lanes(copy.nest, self.vector_bytes)
        # Padded runs must be stored in order.
        if len(copy.loops) - opened < 2 or copy.useful < 1 or copy.moves_bytes:
            lanes = replace(lanes, tiled=None)
        own = [lanes.axis] if lanes.tiled is None else [lanes.tiled, lanes.axis]
        with ExitStack() as loops:
            for axis in copy.loops[opened : -len(own)]:
                loops.enter_context(self._loop(code, axis))
            nest = Nest(tuple(own), (), (), copy.nest.stores)
            kind = CopyLoops if copy.moves_bytes else Loops
            kind(code, nest, lanes).as_block("block.batch", {axis: self._range(axis) for axis in own})


def in_memory_order(value: Value, axes: Sequence[Axis]) -> list[Axis]:
    source = largest_load(value)
    return memory_order(axes, source.address if source else ZERO)
