"""A nest of short reductions over a moving window, such as a depthwise convolution, as C++ loops.

Each lane is a row. A task computes a run of neighbouring rows at once, with the taps in that direction
unrolled. Equal values are one node, so the run loads each input and each weight once, and only the
loads at its two ends are left with a guard. Along the other taps, padding is skipped by a branch.

If lanes run along the image, the rows of a few filters are *jammed* into one, so that they share its loads.
"""

import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import reduce

import torch

from fuseline.codegen.cpp.columns import in_columns
from fuseline.codegen.cpp.copies import as_copies
from fuseline.codegen.cpp.lanes import Lanes, cheapest, choose_lanes, cost
from fuseline.codegen.cpp.loops import Loops, Range
from fuseline.codegen.cpp.prefetching import STREAMED_BYTES
from fuseline.codegen.cpp.writer import ELEMENT_TYPES, Local, Writer
from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer, nesting_order
from fuseline.ir.index import ZERO, Axis, Index, as_index, as_one, flat_index, start_of, substitute, volume
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.rewrite import Rewriter, can_fault, walk
from fuseline.ir.sizes import estimate
from fuseline.ir.sweeps import Sweep, sweeps
from fuseline.ir.values import IndexValue, Load, Op, Reduce, Value, const, neutral, unwidened, where
from fuseline.native.constants import CACHE_LINE

LARGEST_WINDOW, LARGEST_FILTER = 256, 1024  # points
MOST_JAMMED = 4  # filters
SHORTEST_TILED_RUN = 4
SHORTEST_COLUMN = 32
LONGEST_RUN = 8  # rows: their accumulators and a few weights fill 16 registers
MOST_UNROLLED_TAPS = 9
MOST_UNROLLED_VALUES = 700  # bounds the time that a kernel takes to build
LANE_BLOCK = 128  # elements
TALLEST_STACK = 8
MOST_PREFETCHED_LINES = 48

_TRUE = const(True, torch.bool)


@dataclass(frozen=True)
class Window:
    lanes: Lanes
    along: Axis  # the outer axis that a run lies on
    run: int
    tap: Axis | None  # the inner axis that is unrolled
    stride: float  # how many taps the window moves by from one row of a run to the next
    above: Axis | None = None  # a task is a stack of runs along it, which share cached inputs
    within: tuple[Axis, ...] = ()  # a task has all of these, which lie inside `along` in memory
    ahead: tuple[tuple[Buffer, Index], ...] = ()  # what to prefetch at each point, for a run's first row
    is_jammed: bool = False
    has_interior: bool = (
        False  # vectors that meet no padding get code without masks, which are slow before AVX-512
    )


def loops_for(code: Writer, nest: Nest, vector_bytes: int) -> Loops:
    lanes = choose_lanes(nest, vector_bytes)
    if lanes is None:
        return Loops(code, nest, lanes)
    if copies := as_copies(code, nest, lanes):
        return copies
    if nest.is_sequential or can_fault(nest.values):
        return in_columns(code, nest, lanes) or Loops(code, nest, lanes)
    if not nest.inner:
        return _in_whole_rows(code, nest, lanes, vector_bytes) or Loops(code, nest, lanes)
    if in_planes := _in_planes(code, nest, vector_bytes):
        return in_planes
    if not sizes.at_most(volume(nest.inner), LARGEST_WINDOW):
        return Loops(code, nest, lanes)
    if window := _find_window(nest, lanes, vector_bytes):
        return WindowLoops(code, nest, window)
    return _in_wide_columns(code, nest, lanes) or Loops(code, nest, lanes)


def _in_whole_rows(code: Writer, nest: Nest, plain: Lanes, vector_bytes: int) -> Loops | None:
    """Joins the two axes of a row that interleaves phases, if it can then be stored through tiles."""
    if len(nest.outer) < 3 or not sizes.at_most(nest.outer[-1].extent, LONGEST_RUN):
        return None
    if all(plain.step(store.address) == 1 or plain.goes_through_tile(store) for store in nest.stores):
        return None
    row, moves = as_one(nest.outer[-2].name, nest.outer[-2:])
    joined = nest.rewritten((*nest.outer[:-2], row), (), moves)
    lanes = cheapest(joined, vector_bytes, [(axis, row) for axis in nest.outer[:-2]])
    return Loops(code, joined, lanes) if cost(joined, lanes) < cost(nest, plain) else None


def _in_planes(code: Writer, nest: Nest, vector_bytes: int) -> Loops | None:
    """Lanes run along the rows of an image, and the filters are broadcast. A run is a stack of rows."""
    if len(nest.outer) < 2 or nest.element_stores or not sizes.at_most(volume(nest.inner), LARGEST_FILTER):
        return None
    *others, pixel = nest.outer
    lanes = cheapest(nest, vector_bytes, [(pixel, None)])
    summed = [load for load in nest.loads if load.axes.issuperset(nest.inner)]
    images = [load for load in summed if pixel in load.axes]
    filters = [load for load in summed if pixel not in load.axes]
    rows = [axis for axis in others if all(axis not in load.axes for load in filters)]
    targets = [axis for axis in others if all(axis not in load.axes for load in images)]
    if not (images and filters and rows + targets):
        return None
    if any(lanes.step(load.address) not in (1, 2) for load in images) or any(
        lanes.step(store.address) != 1 for store in nest.stores
    ):
        return None
    wide = [axis for axis in targets if sizes.at_most(lanes.count, axis.extent)]
    if any(load.address.coefficient(axis) == 1 for load in filters for axis in wide):
        return None  # the filters lie ready for lanes of their own
    accumulators = min(16 if vector_bytes == 64 else 9, max(1, MOST_UNROLLED_VALUES // 2 // len(nest.values)))
    if not rows and images[0].buffer.estimated_bytes < filters[0].buffer.estimated_bytes:
        return None  # it is the other way round: lanes run along the filters
    if not rows:  # then the run is one of filters
        run = _run_length(targets[-1].extent, accumulators)
        return WindowLoops(code, nest, Window(lanes, targets[-1], run, None, 0))
    target = max(targets, key=lambda axis: _jam_length(axis.extent, accumulators), default=None)
    jammed = _jam_length(target.extent, accumulators) if target else 1
    run = min(LONGEST_RUN, accumulators // jammed)
    run = _run_length(rows[-1].extent, run) if isinstance(rows[-1].extent, int) else run
    window = Window(lanes, rows[-1], run, *_nearest_tap(nest, images[0], rows[-1]), is_jammed=jammed > 1)
    window = replace(window, has_interior=vector_bytes < 64 and estimate(pixel.extent) >= 4 * lanes.count)
    if target is None:
        return WindowLoops(code, nest, window)
    block = Axis(target.name, sizes.exact_quotient(target.extent, jammed))
    # An image that is nearly as large as the result is read only once: each part meets all filters in turn.
    if MOST_JAMMED * images[0].buffer.estimated_bytes >= nest.stores[0].buffer.estimated_bytes:
        window = replace(window, within=(block,))
    return WindowLoops(code, _jammed(nest, target, block), window)


def _jam_length(extent: sizes.Size, longest: int) -> int:
    lengths = range(min(longest, MOST_JAMMED), 0, -1)
    return next(length for length in lengths if sizes.exact_quotient(extent, length) is not None)


def _jammed(nest: Nest, axis: Axis, block: Axis) -> Nest:
    """The nest over blocks of the axis, with all of a block's rows in one."""
    length = estimate(sizes.exact_quotient(axis.extent, block.extent))
    outer = tuple(block if old is axis else old for old in nest.outer)
    rows = (nest.rewritten(outer, nest.inner, {axis: block.index * length + at}) for at in range(length))
    return Nest(outer, nest.inner, (), tuple(store for row in rows for store in row.row_stores))


def _in_wide_columns(code: Writer, nest: Nest, lanes: Lanes) -> Loops | None:
    """Sums down columns take a run of neighbouring vectors, so that they read whole stretches of memory."""
    vectors = sizes.exact_quotient(lanes.axis.extent, lanes.count)
    passes = sweeps(nest)
    if lanes.axis not in nest.outer or lanes.tiled or not isinstance(vectors, int) or len(passes) != 1:
        return None
    longest = min(
        LONGEST_RUN // len(passes[0].reductions or [None]), MOST_UNROLLED_VALUES // 2 // len(nest.values)
    )
    run = next((length for length in range(longest, 1, -1) if vectors % length == 0), None)
    if run is None or estimate(volume(nest.inner)) < SHORTEST_COLUMN:
        return None
    vector, lane = Axis(f"{lanes.axis.name}h", vectors), Axis(f"{lanes.axis.name}l", lanes.count)
    outer = (*(axis for axis in nest.outer if axis is not lanes.axis), vector, lane)
    split = nest.rewritten(outer, nest.inner, {lanes.axis: vector.index * lanes.count + lane.index})
    # Each task asks for its share of the next table in the order of memory, which the hardware can follow.
    row = flat_index(nest.inner)
    share = (vector.index * volume(nest.inner) + row * run) * lanes.count
    ahead = []
    for load in nest.loads:
        corner = substitute(load.address, dict.fromkeys((lanes.axis, *nest.inner), ZERO))
        is_dense = load.address - corner is row * lanes.axis.extent + lanes.axis.index
        if is_dense and run < vectors and load.buffer.estimated_bytes >= STREAMED_BYTES:
            first = corner + share + volume((lanes.axis, *nest.inner))
            ahead += [
                (load.buffer, first + at)
                for at in range(0, run * lanes.count, CACHE_LINE // load.dtype.itemsize)
            ]
    return WindowLoops(
        code, split, Window(Lanes(lane, lanes.count), vector, run, None, 1, ahead=tuple(ahead))
    )


def _find_window(nest: Nest, plain: Lanes, vector_bytes: int) -> Window | None:
    if len(nest.outer) < 2 or nest.element_stores:
        return None
    lanes = cheapest(nest, vector_bytes, [(axis, None) for axis in reversed(nest.outer)])
    if sizes.at_most(nest.outer[-1].extent, LONGEST_RUN):  # scalars beat a few lanes that must be gathered
        lanes = min(lanes, Lanes(nest.outer[-1], 1), key=lambda choice: cost(nest, choice))
    axes = [axis for axis in reversed(nest.outer) if axis is not lanes.axis]
    summed = [load for load in nest.loads if load.axes.issuperset(nest.inner)]
    sharing = [
        axis for axis in axes if any(lanes.axis in load.axes and axis not in load.axes for load in summed)
    ]
    along = (sharing or axes)[0]  # if possible, one along which a run has a filter in common
    images = [load for load in summed if along in load.axes and (sharing or _moves(load, nest))]
    if not images or cost(nest, lanes) > 2 * cost(nest, plain):
        return None
    tap, stride = _nearest_tap(nest, images[0], along)
    size = (
        sum(1 + (estimate(tap.extent) - 1) * (tap in value.axes) // 4 for value in nest.values) if tap else 1
    )
    run = _run_length(along.extent, min(LONGEST_RUN, max(1, MOST_UNROLLED_VALUES // size)))
    within, beyond = axes[: axes.index(along)], axes[axes.index(along) + 1 :]
    above = beyond[0] if beyond and beyond[0] in images[0].axes and len(nest.inner) > 1 else None
    return Window(lanes, along, run, tap, stride, above, tuple(reversed(within)))


def _nearest_tap(nest: Nest, image: Load, along: Axis) -> tuple[Axis | None, float]:
    """The inner axis that moves most like `along`, if it can be unrolled, and a `Window`'s stride."""
    steps = {axis: abs(estimate(image.address.coefficient(axis))) or 1 for axis in (along, *nest.inner)}
    nearest = min(nest.inner, key=lambda axis: max(steps[axis] / steps[along], steps[along] / steps[axis]))
    return nearest if estimate(nearest.extent) <= MOST_UNROLLED_TAPS else None, steps[along] / steps[nearest]


def _moves(load: Load, nest: Nest) -> bool:
    """Whether a load goes through a window that is padded, is small, or overlaps the next."""
    address = load.address
    if not load.axes.issuperset(nest.outer):
        return False
    is_padded = any(not index.axes.isdisjoint(nest.inner) for index in load.guard)
    if is_padded or not address.is_affine or volume(nest.inner) < SHORTEST_COLUMN:
        return len(nest.outer) > 2
    extents = tuple(axis.extent for axis, _ in address.terms)  # type: ignore[union-attr]
    return nesting_order(extents, tuple(step for _, step in address.terms)) is None


def _run_length(extent: sizes.Size, longest: int) -> int:
    """A length that divides the extent if possible, as a remainder would need code of its own."""
    if not isinstance(extent, int):
        return (longest + 1) // 2
    lengths = range(min(longest, extent), min(longest, extent) // 2, -1)
    return min(lengths, key=lambda length: (extent % length, -length))


class WindowLoops(Loops):
    def __init__(self, code: Writer, nest: Nest, window: Window) -> None:
        super().__init__(code, nest, window.lanes)
        self.window = window

    def _block_lengths(self) -> dict[Axis, int | None]:
        window = self.window
        lengths: dict[Axis, int | None] = {window.along: window.run, window.lanes.axis: LANE_BLOCK}
        lengths |= dict.fromkeys(window.within)
        if window.above is None:
            return lengths
        return {window.above: _run_length(window.above.extent, TALLEST_STACK)} | lengths

    def _rows(self, ranges: Mapping[Axis, Range]) -> None:
        with ExitStack() as loops:
            for axis in filter(None, (self.window.above, *self.window.within)):
                loops.enter_context(self._loop(axis, ranges[axis]))
            self._runs(ranges)

    def _runs(self, ranges: Mapping[Axis, Range]) -> None:
        along, run = self.window.along, self.window.run
        begin, end = ranges[along]
        lane_range = ranges[self.window.lanes.axis]
        if sizes.exact_quotient(along.extent, run) is not None:
            return self._run("", begin, run, lane_range)
        self._run(f"if ({begin} + {run} <= {sizes.text(along.extent)})", begin, run, lane_range)
        if isinstance(along.extent, int):
            return self._run("else", begin, along.extent % run, lane_range)
        with self.code.block("else"):
            self.code.line(f"i64 row = {begin};")
            for length in (run // 2, 1) if run > LONGEST_RUN // 2 else (1,):
                with self.code.block(f"for (; row + {length} <= {end}; row += {length})"):
                    self._run("", "row", length, lane_range)

    def _run(self, head: str, begin: str, length: int, lane_range: Range) -> None:
        nest, along = self.nest, self.window.along
        first = Axis(along.name, sizes.normal(along.extent - length + 1))
        rows = [nest.rewritten(nest.outer, nest.inner, {along: first.index + at}) for at in range(length)]
        places = {value: at for at, row in enumerate(rows) for value in row.values}
        element_stores = tuple(store for row in rows for store in row.element_stores)
        row_stores = tuple(store for row in rows for store in row.row_stores)
        with self.code.block(head, [first]):
            self.code.line(f"const i64 {first.name} = {begin};")
            for buffer, address in _lines_of_next_run(nest, self.window):
                self._prefetch(buffer, substitute(address, {along: first.index}))
            with self._loop(self.window.lanes.axis, lane_range):
                for sweep in sweeps(Nest(nest.outer, nest.inner, element_stores, row_stores)):
                    self._reduce(sweep, places)
                self._store_rows(rows)

    def _store_rows(self, rows: Sequence[Nest]) -> None:
        """A run that is contiguous in memory, where the lanes are not, is transposed in a tile."""
        lanes = replace(self.window.lanes, tiled=self.window.along)
        places: dict[Store, str] = {}
        write_backs = []
        for at, store in enumerate(self.nest.row_stores):
            if not (SHORTEST_TILED_RUN <= len(rows) <= lanes.count and lanes.goes_through_tile(store)):
                continue
            tile, stores = self.code.fresh("tile"), [row.row_stores[at] for row in rows]
            self.code.line(f"Tile<{ELEMENT_TYPES[store.buffer.dtype]}, {lanes.count}> {tile}{{}};")
            places |= {own: f"{tile}.vectors[{row}]" for row, own in enumerate(stores)}
            corner = f"{store.buffer.name} + ({self.expressions.first_lane(stores[0].address)})"
            step = sizes.text(lanes.step(store.address))
            write_backs.append(f"{tile}.store({corner}, {step}, {len(rows)}, live);")
        self._stores([store for row in rows for store in row.row_stores], places, in_lanes=True)
        for line in write_backs:
            self.code.line(line)

    def _reduce(self, sweep: Sweep, places: Mapping[Value, int]) -> None:
        code, lanes = self.code, self.window.lanes
        totals = {reduction: code.fresh("total") for reduction in sweep.reductions}
        for reduction, name in totals.items():
            code.line(f"auto {name} = {self.expressions.vector(neutral(reduction))};")
        bodies = {reduction: reduction.body for reduction in totals}
        edges = _edge_tests(bodies.values(), lanes, self.nest.inner) if self.window.has_interior else {}
        if edges:
            inside = " && ".join(f"{self.expressions.first_lane(least)} >= 0" for least in edges.values())
            rewriter = self._assuming(list(edges), [lanes.axis])
            with code.block(f"if ({inside})", [lanes.axis]):
                self._accumulate(
                    sweep, {old: rewriter.value(body) for old, body in bodies.items()}, totals, places
                )
        with code.block("else", [lanes.axis]) if edges else nullcontext():
            self._accumulate(sweep, bodies, totals, places)
        for reduction, name in totals.items():
            code.blocks[-1].locals[reduction] = Local(name, True, code.depth)

    def _accumulate(
        self,
        sweep: Sweep,
        bodies: Mapping[Reduce, Value],
        totals: Mapping[Reduce, str],
        places: Mapping[Value, int],
    ) -> None:
        code, tap = self.code, self.window.tap
        rolled = [axis for axis in self.nest.inner if axis is not tap]
        tests = [
            [test.index for test in _peeled(body, neutral(reduction))[0] if isinstance(test, IndexValue)]
            for reduction, body in bodies.items()
        ]
        skipping = [
            index
            for index in (() if sweep.stores else tests[0])
            if all(index in of_reduction for of_reduction in tests)
            and index.axes.isdisjoint((tap, self.window.lanes.axis))
            and not index.axes.isdisjoint(rolled)
        ]
        with ExitStack() as loops:
            for axis in rolled:
                loops.enter_context(self._loop(axis, ("0", sizes.text(axis.extent))))
            for buffer, address in self.window.ahead:
                self._prefetch(buffer, address)
            if skipping:
                condition = " && ".join(f"{self.expressions.index(index)} >= 0" for index in skipping)
                loops.enter_context(code.block(f"if ({condition})", rolled))
            # Terms go in the order of the image, unless the filters are too many to stay in registers.
            stride = 0 if self.window.is_jammed else self.window.stride
            terms = sorted(
                self._terms(bodies, skipping, rolled), key=lambda term: places[term[0]] * stride + term[1]
            )
            uses = Counter(load for *_, term in terms for load in _own_loads(term))
            for reduction, _, term in terms:
                self._hold([load for load in _own_loads(term) if uses.pop(load, 0) > 1])
                self._take(totals[reduction], reduction, term)
            self._stores(sweep.stores, {}, in_lanes=True)

    def _terms(
        self, bodies: Mapping[Reduce, Value], holding: Sequence[Index], rolled: Sequence[Axis]
    ) -> Iterator[tuple[Reduce, int, Value]]:
        """The body of each reduction at each unrolled tap, where the `holding` tests are known to hold."""
        tap = self.window.tap
        for at in range(estimate(tap.extent) if tap else 1):
            rewriter = replace(self._assuming(holding, rolled), axes={tap: as_index(at)} if tap else {})
            yield from ((reduction, at, rewriter.value(body)) for reduction, body in bodies.items())

    def _assuming(self, holding: Sequence[Index], bound: Sequence[Axis]) -> Rewriter:
        """Drops tests, for use in a branch that binds these axes."""

        def unguarded(load: Load) -> Value:
            if load.address.axes.isdisjoint(bound):  # it may be loaded ahead of the test
                return load
            return load.replaced(guard=tuple(index for index in load.guard if index not in holding))

        known: dict[Value, Value] = {IndexValue(torch.bool, index): _TRUE for index in holding}
        known |= {
            value: value for block in self.code.blocks for value in block.locals if isinstance(value, Reduce)
        }
        return Rewriter(replace_load=unguarded, done=known)

    def _prefetch(self, buffer: Buffer, address: Index) -> None:
        self.code.line(f"__builtin_prefetch({buffer.name} + ({self.expressions.index(address)}), 0, 2);")

    def _hold(self, shared: Sequence[Load]) -> None:
        """Holds loads in registers. GCC would otherwise repeat one for each instruction that uses it."""
        for load in shared:
            if (local := self.expressions.value(load)).is_vector:
                held = self.expressions.declare("held", f"in_register({local.text})", True, local.depth)
                self.code.blocks[local.depth].locals[load] = held

    def _take(self, total: str, reduction: Reduce, term: Value) -> None:
        vector = self.expressions.vector
        tests, term = _peeled(term, neutral(reduction))
        is_product = isinstance(term, Op) and term.name == "mul" and term.dtype.is_floating_point
        if reduction.combiner == "add" and is_product:
            # Many terms share each factor, so to mask the factors costs less than to mask each sum.
            masks = [
                test for test in tests if isinstance(test, IndexValue) and self.window.lanes.axis in test.axes
            ]
            tests = [test for test in tests if test not in masks]
            factors = (vector(_zero_unless(masks, factor)) for factor in term.operands)
            taken = f"fma({', '.join(factors)}, {total})"
        else:
            taken = f"{reduction.combiner.title()}::of({total}, {vector(term)})"
        if tests:
            taken = f"where({self.expressions.value(reduce(operator.and_, tests)).text}, {taken}, {total})"
        self.code.line(f"{total} = {taken};")


def _edge_tests(bodies: Iterable[Value], lanes: Lanes, taps: Sequence[Axis]) -> dict[Index, Index]:
    """The tests for padding along the lanes, each with its least value in a vector, over all taps."""
    found = {}
    for value in walk(bodies):
        if isinstance(value, IndexValue) and value.dtype == torch.bool and (test := value.index).is_affine:
            steps = {axis: test.coefficient(axis) for axis in (lanes.axis, *taps)}
            if steps[lanes.axis] != 0 and all(isinstance(step, int) for step in steps.values()):
                spans = {axis: lanes.count if axis is lanes.axis else axis.extent for axis in steps}
                lowest = sum(min(step, 0) * (spans[axis] - 1) for axis, step in steps.items())
                found[test] = start_of(test, taps) + lowest
    return found


def _lines_of_next_run(nest: Nest, window: Window) -> Iterator[tuple[Buffer, Index]]:
    """The lines to prefetch of an image that is broadcast, since each miss of such a load would stall."""
    moving = (window.along, *nest.inner)
    for image in nest.loads:
        address, unit = image.address, CACHE_LINE // image.dtype.itemsize
        steps = [address.coefficient(axis) for axis in moving]
        extents = [window.run, *(axis.extent for axis in nest.inner)]
        if (
            window.lanes.axis not in image.axes
            and image.axes.issuperset(moving)
            and address.is_affine
            and all(isinstance(size, int) for size in steps + extents)
        ):
            points = itertools.product(*map(range, extents))
            lines = sorted({sum(map(operator.mul, steps, point)) // unit for point in points})
            start = substitute(address, dict.fromkeys(nest.inner, ZERO)) + window.run * steps[0]
            if len(lines) <= MOST_PREFETCHED_LINES:
                yield from ((image.buffer, start + line * unit) for line in lines)


def _own_loads(term: Value) -> list[Load]:
    """A term's loads, apart from those inside the reductions of earlier sweeps."""
    finished = {value for value in walk([term]) if isinstance(value, Reduce)}
    return [value for value in walk([term], finished) if isinstance(value, Load)]


def _zero_unless(tests: Sequence[Value], factor: Value) -> Value:
    """The factor where all tests hold. A load needs none of its guard's, as it gives zero where they fail."""
    own, element = _peeled(factor, const(0, factor.dtype))
    guard = source.guard if isinstance(source := unwidened(element), Load) else ()
    needed = [test for test in (*own, *tests) if not (isinstance(test, IndexValue) and test.index in guard)]
    return where(reduce(operator.and_, needed, _TRUE), element, 0)


def _peeled(term: Value, nothing: Value) -> tuple[list[Value], Value]:
    """The tests that must all hold for a term to be other than `nothing`, and its value where they do."""
    waiting, tests = [], []
    while isinstance(term, Op) and term.name == "where" and term.args[2] is nothing:
        waiting.append(term.args[0])
        term = term.args[1]
    while waiting:
        test = waiting.pop()
        if isinstance(test, Op) and test.name == "bit_and":
            waiting += test.args
        else:
            tests.append(test)
    return tests, term
