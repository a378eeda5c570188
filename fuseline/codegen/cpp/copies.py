"""A nest that only moves elements, as a join, a padding or a slice does, as copies of stretches of its rows.

    before:  y[i] = where(i < 500, a[i if i < 500], b[i - 500 if i >= 500])
    after:   y[0:500] = a[0:500];  y[500:] = b[0:]

No element is widened, masked or tested.
"""

from collections.abc import Mapping, Sequence

from fuseline.codegen.cpp.expressions import Expressions
from fuseline.codegen.cpp.lanes import Lanes
from fuseline.codegen.cpp.loops import BLOCK, Loops, Range
from fuseline.codegen.cpp.prefetching import prefetch_rows
from fuseline.codegen.cpp.writer import Writer
from fuseline.ir import sizes
from fuseline.ir.choices import alternatives, choice_tests
from fuseline.ir.index import Axis, Index, start_of
from fuseline.ir.kernels import Nest
from fuseline.ir.rewrite import can_fault
from fuseline.ir.values import Load, Value

MOST_REPEATS = 4  # of a piece in the code, on average
MOST_IN_LANES = 8  # pieces; with more, even to copy element by element beats choosing among them all


def as_copies(code: Writer, nest: Nest, chosen: Lanes) -> Loops | None:
    """`chosen` are the lanes that the nest would have otherwise."""
    if not only_moves(nest):
        return None
    lanes, pieces = Lanes(nest.outer[-1], chosen.count), alternatives(nest.stores[0].value)
    # Long rows that are looked up are prefetched between their vectors.
    if can_fault(nest.values) and not (len(pieces) == 1 and sizes.at_most(lanes.axis.extent, lanes.count)):
        return None
    is_in_rows = lies_in_rows(nest) and chosen.axis is lanes.axis and chosen.tiled is None
    return CopyLoops(code, nest, lanes) if is_in_rows or len(pieces) > MOST_IN_LANES else None


def only_moves(nest: Nest) -> bool:
    """Whether each row of the result is a few stretches of other buffers, or of a repeated value."""
    if nest.inner or len(nest.stores) != 1:
        return False
    (store,), axis = nest.stores, nest.outer[-1]
    pieces = alternatives(store.value)
    sources = [piece for piece in pieces if axis in piece.axes]
    if store.combiner or store.address.indirects or not _moves_by(store.address, axis, [1]):
        return False
    if store.value.dtype != store.buffer.dtype or any(load.buffer is store.buffer for load in nest.loads):
        return False
    if not all(isinstance(source, Load) and _moves_by(source.address, axis) for source in sources):
        return False
    tests = [test for value in nest.values for test in choice_tests(value)]
    tests += [test for load in nest.loads for test in load.guard]
    is_cut = all(_moves_by(test, axis, [-1, 0, 1]) and not test.indirects for test in tests)
    return is_cut and _stretches(nest, axis) <= MOST_REPEATS * len(pieces)


def lies_in_rows(nest: Nest) -> bool:
    """Whether no piece is read with a stride."""
    return all(load.address.coefficient(nest.outer[-1]) in (0, 1) for load in nest.loads)


def _stretches(nest: Nest, axis: Axis) -> int:
    """How many copies the code would hold. What lies on both sides of a piece is written out twice."""
    counts: dict[Value, int] = {}
    for value in nest.values:
        if steps := {test.coefficient(axis) for test in choice_tests(value)}:
            _, then, otherwise = value.operands
            counts[value] = counts.get(then, 1) + counts.get(otherwise, 1) * (2 if steps >= {-1, 1} else 1)
    return counts.get(nest.stores[0].value, 1)


def _moves_by(index: Index, axis: Axis, steps: Sequence[int] | None = None) -> bool:
    """Whether the axis moves the index by a fixed step, which is one of these if they are given."""
    step = index.coefficient(axis)
    is_looked_up = any(axis in atom.value.axes for atom in index.indirects)
    return not is_looked_up and index.atoms.count(axis) == (step != 0) and (steps is None or step in steps)


class CopyLoops(Loops):
    lanes: Lanes

    def _block_lengths(self) -> Mapping[Axis, sizes.Size | None]:
        return {axis: length and 4 * BLOCK for axis, length in super()._block_lengths().items()}

    def _rows(self, ranges: Mapping[Axis, Range]) -> None:
        nest, axis = self.nest, self.lanes.axis
        if can_fault(nest.values) and len(nest.outer) > 1:
            with self._loop(axis, ranges[axis]):
                prefetch_rows(self.expressions, nest, nest.outer[-2], sizes.estimate(axis.extent))
        self._copy(nest.stores[0].value, ranges[axis], frozenset())

    def _copy(self, value: Value, stretch: Range, known: frozenset[Index]) -> None:
        """Stores the value in a stretch of the row, throughout which the `known` tests hold."""
        if tests := choice_tests(value):
            return self._choose(tests, value.operands[1], value.operands[2], stretch, known)
        if isinstance(value, Load) and (tests := [test for test in value.guard if test not in known]):
            return self._choose(tests, value, None, stretch, known)
        (store,), (begin, end), axis = self.nest.stores, stretch, self.lanes.axis
        to, count = f"{store.buffer.name} + ({self._start(store.address)}) + {begin}", f"{end} - {begin}"
        if not isinstance(value, Load):
            element = Expressions(self.code, None).value(value).text
            return self.code.line(f"fill_stretch({to}, {element}, {count});")
        source, step = (
            f"{value.buffer.name} + ({self._start(value.address)})",
            value.address.coefficient(axis),
        )
        if step == 1:
            return self.code.line(f"copy_stretch({to}, {source} + {begin}, {count});")
        step = sizes.text(step)
        self.code.line(f"copy_stretch({to}, {source} + {step} * {begin}, {count}, {step});")

    def _choose(
        self,
        tests: Sequence[Index],
        then: Value,
        otherwise: Value | None,
        stretch: Range,
        known: frozenset[Index],
    ) -> None:
        code, (begin, end) = self.code, stretch
        of_row, rising, falling = (
            [test for test in tests if test.coefficient(self.lanes.axis) == step] for step in (0, 1, -1)
        )
        holds = " && ".join(f"{self._start(test)} >= 0" for test in of_row)
        refuted = known | {tests[0] * -1 - 1} if len(tests) == 1 else known
        if not rising and not falling:
            with code.block(f"if ({holds})"):
                self._copy(then, stretch, known.union(tests))
            if otherwise is not None:
                with code.block("else"):
                    self._copy(otherwise, stretch, refuted)
            return
        first = self._cut([test * -1 for test in rising], "greater", stretch, holds, end) if rising else begin
        last = (
            self._cut([test + 1 for test in falling], "lesser", (first, end), holds, first)
            if falling
            else end
        )
        parts = [
            (otherwise if rising else None, (begin, first), refuted),
            (then, (first, last), known.union(tests)),
            (otherwise if falling else None, (last, end), refuted),
        ]
        for value, part, facts in parts:
            if value is not None:
                with code.block(f"if ({part[0]} < {part[1]})"):
                    self._copy(value, part, facts)

    def _cut(self, places: Sequence[Index], choose: str, stretch: Range, holds: str, otherwise: str) -> str:
        """Declares the chosen one of the places, brought inside the stretch."""
        text, *others = map(self._start, places)
        for other in others:
            text = f"{choose}({text}, {other})"
        text, name = f"lesser(greater({text}, {stretch[0]}), {stretch[1]})", self.code.fresh("cut")
        self.code.line(f"const i64 {name} = {f'{holds} ? {text} : {otherwise}' if holds else text};")
        return name

    def _start(self, index: Index) -> str:
        return Expressions(self.code, None).index(start_of(index, [self.lanes.axis]))
