"""Cuts long rows into chunks where one program for each row would leave the GPU idle.

    before:  total[i] = sum(x[i, j] for j);  y[i, j] = x[i, j] / total[i]
    after:   partial[i, chunk] = sum(x[i, j] for j in chunk);  total[i] = sum(partial[i, chunk] for chunk)
             y[i, j] = x[i, j] / total[i], again with one program for each chunk

Each of these is a launch. A scan starts each chunk from the total of the chunks before it. The sizes and
the GPU fix the chunks, and no program waits for another, so results do not depend on scheduling.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from fuseline.codegen.triton.candidates import Writer
from fuseline.codegen.triton.loops import emit_loops
from fuseline.codegen.triton.tiling import (
    LARGE_TILE,
    TRANSPOSED_SIDE,
    Chunks,
    Plan,
    Tile,
    block_count,
    fitted,
    plan,
)
from fuseline.ir import sizes
from fuseline.ir.index import Axis, as_index
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.rewrite import Rewriter, at, loads, walk
from fuseline.ir.values import (
    Op,
    Reduce,
    Scan,
    Value,
    at_least_zero,
    cast,
    index_value,
    load,
    neutral,
    op,
    where,
)
from fuseline.plan.triton import Candidate, Launch

# Programs for each multiprocessor. It takes the first number to keep the memory busy. Chunks aim at the
# second, so that the last, partly filled wave of programs matters little.
RESIDENT, WANTED = 4, 16
LAUNCH_STEPS = 6  # two more launches cost about as much as this many steps of a loop that waits for memory
CACHED_STEPS = 4  # a chunk of this many tiles is still in the L2 cache when it is read again
UNCACHED_STEPS = 16  # a row of this many is not

Aggregate = Reduce | Scan


def loop_candidates(writer: Writer, name: str, nest: Nest) -> list[Candidate]:
    """For a nest with no matrix product. Exactly one candidate suits any sizes, so none is ever timed."""
    whole = plan(nest, writer.deterministic, writer.gpu)
    gain = _gain(whole, writer.gpu.multiprocessors)
    candidates = []
    if not sizes.at_most(0, gain):
        launch = writer.launch(emit_loops(name, whole), whole.nest)
        candidates.append(writer.candidate("loops", [launch], [] if isinstance(gain, int) else [-1 - gain]))
    if not sizes.at_most(gain, -1):
        launches = _Passes(writer, name, whole).launches()
        candidates.append(writer.candidate("chunks", launches, [] if isinstance(gain, int) else [gain]))
    return candidates


def _gain(whole: Plan, multiprocessors: int) -> sizes.Size:
    """Chunks pay where this is not negative: the steps that idle multiprocessors would take over."""
    tile = whole.tiles[-1]
    if whole.is_ordered or not tile.is_looped:
        return -1
    steps, room = block_count(whole.column, tile.columns), RESIDENT * multiprocessors
    if _has_centred(whole.nest) and sizes.at_most(UNCACHED_STEPS, steps):
        return 0  # they save a pass through memory, however many rows there are
    if sizes.at_most(steps, LAUNCH_STEPS):
        return -1
    return sizes.normal(steps * (room - block_count(whole.row, tile.rows)) - LAUNCH_STEPS * room)


class _Passes:
    """A pass over the chunks takes every aggregate whose terms are known. A small launch then merges."""

    def __init__(self, writer: Writer, name: str, whole: Plan) -> None:
        self.writer, self.name, self.whole = writer, name, whole
        self.row, self.column = whole.row, whole.column
        rows = fitted(TRANSPOSED_SIDE, self.row.extent) if whole.is_across else 1
        self.tile = Tile(rows, LARGE_TILE // rows, is_looped=True)
        steps = block_count(self.column, self.tile.columns)
        tiles = steps * block_count(self.row, rows)
        self.steps = sizes.rounded_up_quotient(tiles + 1, WANTED * writer.gpu.multiprocessors)  # never zero
        if _has_centred(whole.nest):  # each chunk is read twice. Unknown sizes may be large or small.
            self.steps = min(self.steps, CACHED_STEPS) if isinstance(self.steps, int) else CACHED_STEPS // 2
        self.chunk = Axis("chunk", sizes.rounded_up_quotient(steps, self.steps))
        self.known: dict[Value, Value] = {}  # the aggregates of earlier passes, in terms of temporaries
        self.partials: dict[Reduce, Store] = {}  # those of the pass that is being written
        self.written: list[Launch] = []

    def launches(self) -> list[Launch]:
        nest = self.whole.nest
        element_stores, row_stores = nest.element_stores, nest.row_stores
        pending = self._pending(_operands(nest.stores))
        while pending:
            merged: dict[Value, Value] = {}
            for aggregate in pending:
                if (value := self._merged(aggregate, merged)) is not None:
                    merged[aggregate] = value
            pending = [aggregate for aggregate in pending if aggregate not in merged]
            # Stores wait for the last pass, since they may overwrite what an earlier one reads.
            stores_now = not pending and not self._pending(_operands(element_stores))
            self._pass(element_stores if stores_now else ())
            element_stores = () if stores_now else element_stores
            still_read = {source.buffer for source in loads(_operands(element_stores))}
            ends_rows = not pending and still_read.isdisjoint(store.buffer for store in row_stores)
            self._merge(merged, row_stores if ends_rows else (), keeps=bool(element_stores or pending))
            row_stores = () if ends_rows else row_stores
        if element_stores:
            self._pass(element_stores)
        if row_stores:
            self._launch_loops(Nest((self.row,), (), (), _rewritten(row_stores, self.known)))
        return self.written

    def _pending(self, roots: Iterable[Value]) -> list[Aggregate]:
        return [value for value in walk(roots, self.known) if isinstance(value, Aggregate)]

    def _merged(self, aggregate: Aggregate, merged: dict[Value, Value]) -> Value | None:
        """The aggregate in terms of this pass's partial results, or None if it needs another pass.

        For a scan that is where each chunk starts from.
        """
        dtype, combiner, chunk = aggregate.dtype, aggregate.combiner, self.chunk
        if not self._pending([aggregate.body]):
            partial = self._partial(combiner, self._settled(aggregate.body))
            if isinstance(aggregate, Reduce):
                return Reduce(dtype, combiner, (chunk,), partial)
            before = chunk.index - 1
            previous = where(
                at_least_zero(before), at(partial, [chunk], [before], [before]), neutral(aggregate)
            )
            return Scan(dtype, combiner, (chunk,), previous)
        if (centred := _centred(aggregate)) is None:
            return None
        form, x, centre = centred
        if self._pending([x]) or any(needed not in merged for needed in self._pending([centre])):
            return None
        x, centre = self._settled(x), Rewriter(done=self.known | merged).value(centre)
        term = self._exponentials(x, centre) if form == "exp" else self._deviations(x, centre, form == "mul")
        return Reduce(dtype, "add", (chunk,), term)

    def _exponentials(self, x: Value, centre: Value) -> Value:
        """A chunk's sum of exp(x - centre). It is taken around the chunk's own peak, and then scaled."""
        peak = Reduce(x.dtype, "maximum", (self.column,), x)
        shift = where(op("eq", op("abs", peak), torch.inf), 0, peak)
        return self._partial("add", op("exp", x - shift)) * op("exp", self._partial("maximum", x) - centre)

    def _deviations(self, x: Value, centre: Value, are_squared: bool) -> Value:
        """A chunk's sum of x - centre, or of its square. It is taken around the chunk's own mean."""
        length = self.steps * self.tile.columns
        left = as_index(self.column.extent) - self.chunk.index * length
        count = cast(op("minimum", index_value(left), index_value(length)), x.dtype)
        deviation = x - Reduce(x.dtype, "add", (self.column,), x) / count
        gap, total = self._partial("add", x) / count - centre, self._partial("add", deviation)
        if not are_squared:
            return total + count * gap
        return self._partial("add", deviation * deviation) + gap * (2 * total + count * gap)

    def _partial(self, combiner: str, body: Value) -> Value:
        """Has this pass reduce each chunk, and gives the load of the result.

        A row's results lie side by side, so that merging takes one program for each row.
        """
        reduction = Reduce(body.dtype, combiner, (self.column,), body)
        if reduction not in self.partials:
            element = self.writer.table("partial", body.dtype, (self.row, self.chunk))
            self.partials[reduction] = Store(element.buffer, element.address, reduction, None)
        store = self.partials[reduction]
        return load(store.buffer, [store.address])

    def _settled(self, value: Value) -> Value:
        return Rewriter(done=dict(self.known)).value(value)

    def _pass(self, element_stores: Sequence[Store]) -> None:
        stores = _rewritten(element_stores, self.known), tuple(self.partials.values())
        nest = Nest((self.row, self.chunk), (self.column,), *stores)
        planned = replace(self.whole, nest=nest, tiles=(self.tile,), chunks=Chunks(self.chunk, self.steps))
        self.written.append(self.writer.launch(emit_loops(self._next_name(), planned), nest))
        self.partials = {}

    def _merge(self, merged: dict[Value, Value], row_stores: Sequence[Store], keeps: bool) -> None:
        """With `keeps`, the results are stored for later launches."""
        starts, totals = [], list(_rewritten(row_stores, self.known | merged))
        for aggregate, value in merged.items() if keeps else ():
            if isinstance(aggregate, Scan):
                element = self.writer.table("start", value.dtype, (self.row, self.chunk))
                starts.append(Store(element.buffer, element.address, value, None))
                running = Scan(value.dtype, aggregate.combiner, (self.column,), self._settled(aggregate.body))
                self.known[aggregate] = _combined(aggregate.combiner, element, running)
            else:
                self.known[aggregate] = element = self.writer.table("total", value.dtype, (self.row,))
                totals.append(Store(element.buffer, element.address, value, None))
        self._launch_loops(Nest((self.row,), (self.chunk,), tuple(starts), tuple(totals)))

    def _launch_loops(self, nest: Nest) -> None:
        self.written.append(self.writer.loops(self._next_name(), nest))

    def _next_name(self) -> str:
        return f"{self.name}_step{len(self.written)}"


def _has_centred(nest: Nest) -> bool:
    return any(isinstance(value, Reduce) and _centred(value) for value in nest.values)


def _centred(total: Aggregate) -> tuple[str, Value, Value] | None:
    """Matches the second sweeps of softmax and of a variance, which chunks can take along with the first.

    They sum exp(x - peak), x - mean or (x - mean)**2. It gives the term's last op, x and the centre.
    """
    term = total.body
    if not (isinstance(total, Reduce) and total.combiner == "add" and isinstance(term, Op)):
        return None
    is_wrapped = term.name == "exp" or (term.name == "mul" and term.args[0] is term.args[1])
    difference = term.args[0] if is_wrapped else term
    if not (isinstance(difference, Op) and difference.name == "sub"):
        return None
    x, centre = difference.args
    if term.name == "exp":
        is_centre = Reduce(x.dtype, "maximum", total.over, x) in walk([centre])
    else:  # around anything but the mean, an infinite element need not give NaN
        is_quotient = isinstance(centre, Op) and centre.name == "div"
        is_centre = is_quotient and centre.operands[0] is Reduce(x.dtype, "add", total.over, x)
    return (term.name, x, centre) if is_centre and centre.axes.isdisjoint(total.over) else None


def _combined(combiner: str, first: Value, second: Value) -> Value:
    if combiner != "logaddexp":
        return op(combiner, first, second)
    gap = where(op("eq", first, second), 0, op("abs", first - second))  # equal infinities have none
    return op("maximum", first, second) + op("log1p", op("exp", -gap))


def _operands(stores: Iterable[Store]) -> list[Value]:
    return [operand for store in stores for operand in store.operands]


def _rewritten(stores: Iterable[Store], replacements: dict[Value, Value]) -> tuple[Store, ...]:
    rewriter = Rewriter(done=dict(replacements))
    return tuple(store.rewritten(rewriter) for store in stores)
