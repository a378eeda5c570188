"""A nest that goes down columns, as a scan, a scatter or a sum of looked-up rows does, as C++ loops.

Each lane is a column. A task takes a run of neighbouring vectors through the inner axes together. So it
finds each row once, reads a stretch of it, and has a chain of additions in flight for each vector.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from fuseline.codegen.cpp.expressions import literal
from fuseline.codegen.cpp.lanes import Lanes
from fuseline.codegen.cpp.loops import LONGEST_PLAIN_SUM, Loops, Range, register
from fuseline.codegen.cpp.prefetching import prefetch_rows
from fuseline.codegen.cpp.writer import Writer
from fuseline.ir import sizes
from fuseline.ir.index import Axis, volume
from fuseline.ir.kernels import Nest
from fuseline.ir.ragged import ragged_bounds
from fuseline.ir.rewrite import own_cost
from fuseline.ir.sizes import estimate
from fuseline.ir.sweeps import sweeps
from fuseline.ir.values import Op, Reduce, Scan, Value, neutral

LONGEST_RUN = 8  # vectors
LARGEST_RUN = 400  # additions in all of them, which bounds the time that a kernel takes to build
ENOUGH_TASKS = 256


def in_columns(code: Writer, nest: Nest, lanes: Lanes) -> Loops | None:
    if not nest.inner or lanes.axis not in nest.outer or lanes.tiled or len(sweeps(nest)) != 1:
        return None
    reductions = [value for value in nest.values if isinstance(value, Reduce)]
    ranges = set(map(ragged_bounds, reductions))
    # Eager sums a bag in plain float32 too.
    is_long_sum = None in ranges and not sizes.at_most(volume(nest.inner), LONGEST_PLAIN_SUM)
    if is_long_sum or len(ranges) > 1 or (reductions and nest.is_sequential):
        return None
    vectors = -(-estimate(lanes.axis.extent) // lanes.count)
    work = 1 + sum(own_cost(value) for value in nest.values if lanes.axis in value.axes)
    # Memory gives a bag's whole row sooner than its halves, and AVX-512 has the registers for that.
    is_lone_bag = len(reductions) == 1 and None not in ranges
    is_wide_bag = is_lone_bag and lanes.count * reductions[0].dtype.itemsize == 64
    longest = max(1, min(LONGEST_RUN * (2 if is_wide_bag else 1), LARGEST_RUN // work))
    return ColumnLoops(code, nest, lanes, -(-vectors // -(-vectors // longest)))


class ColumnLoops(Loops):
    lanes: Lanes

    def __init__(self, code: Writer, nest: Nest, lanes: Lanes, run: int) -> None:
        super().__init__(code, nest, lanes)
        self.run = run

    def _block_lengths(self) -> Mapping[Axis, sizes.Size | None]:
        """Runs are shorter if threads would otherwise be idle. No result depends on their length."""
        lanes = self.lanes
        vectors = sizes.normal(
            lanes.vector.extent * volume(axis for axis in self.nest.outer if axis is not lanes.axis)
        )
        # Bags are taken to be many: a run of unknown length costs a test for each vector of each lookup.
        has_bags = any(isinstance(value, Reduce) and ragged_bounds(value) for value in self.nest.values)
        if (
            self.run == 1
            or (has_bags and not isinstance(vectors, int))
            or sizes.at_most(ENOUGH_TASKS * self.run, vectors)
        ):
            return {lanes.axis: self.run * lanes.count}
        self.code.line(f"const i64 run = greater(lesser({sizes.text(vectors)} / team.count, {self.run}), 1);")
        return {lanes.axis: sizes.symbol("run", positive=True) * lanes.count}

    def _rows(self, ranges: Mapping[Axis, Range]) -> None:
        nest, code, expressions, count = self.nest, self.code, self.expressions, self.lanes.count
        states = {value: code.fresh("running") for value in nest.values if isinstance(value, Reduce | Scan)}
        for value, name in states.items():
            kind = register(value.dtype, count)
            if isinstance(value, Scan):
                kind, expressions.scans[value] = f"Scan<{value.combiner.title()}, {kind}>", f"{name}[place]"
            start = f"splat<{count}>({literal(neutral(value))})"
            code.line(f"{kind} {name}[] = {{{', '.join([start] * self.run)}}};")
        totals = {value: f"{name}[place]" for value, name in states.items() if isinstance(value, Reduce)}
        bounds = None if nest.element_stores else next(map(ragged_bounds, totals), None)
        with ExitStack() as loops:
            for axis in nest.inner:
                whole = ("0", sizes.text(axis.extent))
                loops.enter_context(self._ragged_loop(axis, bounds) if bounds else self._loop(axis, whole))
            terms = {reduction: reduction.body for reduction in totals}
            if len(totals) == 1 and not nest.element_stores:
                terms = {reduction: self._unless_skipped(reduction, loops) for reduction in totals}
            with self._run(ranges):
                prefetch_rows(expressions, nest, nest.inner[-1], self.run * count)
                for reduction, total in totals.items():
                    term = expressions.vector(terms[reduction])
                    code.line(f"{total} = {reduction.combiner.title()}::of({total}, {term});")
                self._stores(nest.element_stores, {}, in_lanes=True)
        if nest.row_stores:
            with self._run(ranges):
                for reduction, total in totals.items():
                    code.blocks[-1].locals[reduction] = expressions.declare("total", total, True, code.depth)
                self._stores(nest.row_stores, {}, in_lanes=True)

    def _unless_skipped(self, reduction: Reduce, loops: ExitStack) -> Value:
        """The term, inside one branch for the whole run if a test of the row says whether it counts."""
        body = reduction.body
        if not (isinstance(body, Op) and body.name == "where" and body.args[2] is neutral(reduction)):
            return body
        if self.lanes.axis in body.args[0].axes or (test := self.expressions.value(body.args[0])).is_vector:
            return body
        loops.enter_context(self.code.block(f"if ({test.text})"))
        return body.args[1]

    @contextmanager
    def _run(self, ranges: Mapping[Axis, Range]) -> Iterator[None]:
        lanes = self.lanes
        head = f"run_of_vectors<{lanes.count}, {self.run}, {str(lanes.has_tail).lower()}>"
        body = f"[&](int place, i64 {lanes.vector.name}, auto live) FL_LAMBDA"
        with self.code.block(f"{head}({', '.join(ranges[lanes.axis])}, {body}", [lanes.axis], "});"):
            yield
