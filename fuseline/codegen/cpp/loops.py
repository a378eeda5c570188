"""A nest as C++ loops.

Threads share out tasks: points of the outer axes, and blocks of those that carry lanes or tiles.
With lanes along an inner axis a task is one row, and each reduction ends by combining its lanes.
With lanes along an outer axis each lane is a row of its own.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

import torch

from fuseline.codegen.cpp.expressions import Expressions, literal
from fuseline.codegen.cpp.lanes import Lanes, is_in_order
from fuseline.codegen.cpp.pieces import pieces
from fuseline.codegen.cpp.prefetching import STREAMED_BYTES, prefetch_rows, prefetch_tables
from fuseline.codegen.cpp.writer import ELEMENT_TYPES, Local, Writer
from fuseline.ir import sizes
from fuseline.ir.index import Axis, flat_index, substitute, volume
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.ragged import Bounds, ragged_bounds
from fuseline.ir.rewrite import can_fault, own_cost, walk
from fuseline.ir.scalar_ops import widened
from fuseline.ir.sizes import Size, estimate
from fuseline.ir.sweeps import Sweep, sweeps
from fuseline.ir.values import Load, Reduce, Scan, Value, neutral

BLOCK, TILED_BLOCK, LONGEST_WHOLE_ROW, MANY_ROWS = 1024, 16, 16384, 64  # in elements
QUEUED_ROW = 4096  # a task this long repays the atomic add that lets a fast thread help a slow one
LONGEST_PLAIN_SUM = 256  # terms in one float32 accumulator
LARGEST_UNROLLED, LIGHT_WORK = 800, 8  # additions in all turns of a narrow tile, and in each of a whole one

Range = tuple[str, str]


class Loops:
    def __init__(self, code: Writer, nest: Nest, lanes: Lanes | None) -> None:
        self.code, self.nest, self.lanes = code, nest, lanes
        self.expressions = Expressions(code, lanes)
        self.scratch_bytes: Size = 0
        self._kept: dict[Value, str] = {}
        self._is_block = False

    def as_tasks(self) -> None:
        """This thread's share of the whole nest."""
        lengths = self._block_lengths()
        plain = [axis for axis in self.nest.outer if axis not in lengths]
        counts = {axis: axis.extent for axis in plain}
        for axis, length in lengths.items():
            counts[axis] = sizes.rounded_up_quotient(axis.extent, length) if length else 1
        is_long = any(not length and estimate(axis.extent) >= QUEUED_ROW for axis, length in lengths.items())
        with self._tasks(counts, plain, is_long) as digits:
            ranges = {}
            for axis, length in lengths.items():
                extent, begin = sizes.text(axis.extent), f"{axis.name}_begin"
                if counts[axis] == 1:
                    ranges[axis] = ("0", extent)
                else:
                    self.code.line(f"const i64 {begin} = {digits[axis]} * {length};")
                    ranges[axis] = (begin, f"lesser({begin} + {length}, {extent})")
            self._rows(ranges)
        self._report_faults()

    @contextmanager
    def _tasks(
        self, counts: Mapping[Axis, Size], plain: Sequence[Axis], is_queued: bool
    ) -> Iterator[dict[Axis, str]]:
        """The loop over the tasks, which declares the plain axes. Gives each axis's digit of a task.

        In a thread's own share the last digit counts up, since to divide can take longer than a short row.
        """
        code, count = self.code, sizes.text(sizes.product(counts.values()))
        digits = dict(zip(counts, _digits("task", list(counts.values())), strict=True))
        moving = [axis for axis in counts if counts[axis] != 1]
        counted = moving[-1] if len(moving) > 1 and not is_queued else None
        if is_queued:
            code.line(f"TaskQueue queue{{team, {count}}};")
            head = "for (i64 task = queue.take(); task >= 0; task = queue.take())"
        else:
            code.line(f"const Range tasks = share(team, {count});")
            head = f"for (i64 task = tasks.begin; task < tasks.end;{'' if counted else ' ++task'})"
        with ExitStack() as loops:
            divided = [axis for axis in plain if axis is not counted]
            loops.enter_context(code.block(head, divided))
            for axis in divided:
                code.line(f"const i64 {axis.name} = {digits[axis]};")
            if counted:
                name = counted.name if counted in plain else "digit"
                stop = f"lesser(tasks.end, task - {name} + {sizes.text(counts[counted])})"
                head = f"for (i64 {name} = {digits[counted]}, stop = {stop}; task < stop; ++task, ++{name})"
                loops.enter_context(code.block(head, [counted] if counted in plain else []))
                digits[counted] = name
            yield digits

    def as_block(self, batch: str, ranges: Mapping[Axis, Range]) -> None:
        """A block of one matrix of a batch, for the matmul driver."""
        assert self.lanes is not None
        self._is_block = True
        declare_batch(self.code, batch, [axis for axis in self.nest.outer if axis not in ranges])
        with ExitStack() as loops:
            for axis in ranges.keys() - {self.lanes.axis, self.lanes.tiled}:
                loops.enter_context(self._loop(axis, ranges[axis]))
            self._rows(ranges)
        self._report_faults()

    def _block_lengths(self) -> Mapping[Axis, Size | None]:
        """For each outer axis that a task has a range of, the range's length: None for all of it."""
        if self.lanes is None or self.lanes.axis in self.nest.inner:
            return {}
        axis, tiled = self.lanes.axis, self.lanes.tiled
        if tiled in self.nest.outer:
            # A task is a narrow strip, along which the stores follow memory.
            is_wide = not sizes.at_most(tiled.extent, TILED_BLOCK)
            across, along = (
                (axis, tiled)
                if is_wide and any(map(self.lanes.goes_through_tile, self.nest.stores))
                else (tiled, axis)
            )
            return {across: TILED_BLOCK, along: BLOCK}
        if self.nest.inner:
            vectors = BLOCK // (self.lanes.count * max(1, estimate(volume(self.nest.inner))))
            return {axis: self.lanes.count * max(1, vectors)}
        has_many_rows = estimate(volume(self.nest.outer)) >= MANY_ROWS * estimate(axis.extent)
        return {axis: None if has_many_rows and sizes.at_most(axis.extent, LONGEST_WHOLE_ROW) else BLOCK}

    def _rows(self, ranges: Mapping[Axis, Range]) -> None:
        lanes, stores = self.lanes, self.nest.row_stores
        in_lanes = lanes is not None and lanes.axis in self.nest.outer
        with ExitStack() as loops:
            if lanes is not None and in_lanes:
                loops.enter_context(self._loop(lanes.axis, ranges[lanes.axis]))
            all_sweeps = sweeps(self.nest)
            for sweep in all_sweeps:
                for bounds, part in self._by_bounds(sweep).items():
                    self._sweep(part, self._prefetches(sweep, all_sweeps), bounds)
            tiles: dict[Store, str] = {}
            if lanes is not None and lanes.tiled in self.nest.outer:
                tiles = loops.enter_context(self._tiles(ranges[lanes.tiled], _stored(stores), stores))
            if lanes is not None and not (self.nest.inner or lanes.tiled or self._is_block):
                self._elementwise()
            else:
                self._stores(stores, tiles, in_lanes)

    def _elementwise(self) -> None:
        lanes, nest, code = self.lanes, self.nest, self.code
        assert lanes is not None
        prefetch_tables(self.expressions, nest)
        for row in [axis for axis in nest.outer if axis is not lanes.axis][-1:]:
            prefetch_rows(self.expressions, nest, row, estimate(lanes.axis.extent))
        head = ""
        for guard, stores in pieces(nest, lanes):
            tests = " && ".join(f"{self.expressions.first_lane(index)} >= 0" for index in guard)
            with code.block(f"{head} if ({tests})".lstrip(), [lanes.axis]):
                self._stores(stores, {}, in_lanes=True)
            head = "else"
        with code.block(head, [lanes.axis]) if head else nullcontext():
            self._stores(nest.row_stores, {}, in_lanes=True)

    def _by_bounds(self, sweep: Sweep) -> dict[Bounds | None, Sweep]:
        """Ragged reductions get a loop for each range, and keep nothing for later sweeps."""
        lanes, nest = self.lanes, self.nest
        if not any(map(ragged_bounds, nest.values)) or nest.is_sequential or (lanes and lanes.tiled):
            return {None: sweep}
        found = {reduction: ragged_bounds(reduction) for reduction in sweep.reductions}
        return {
            bounds: Sweep(
                (), tuple(key for key in found if found[key] == bounds), () if bounds else sweep.stores
            )
            for bounds in [*found.values(), *[None] * bool(sweep.stores)]
        }

    def _sweep(self, sweep: Sweep, prefetches: Sequence[str], bounds: Bounds | None) -> None:
        lanes, expressions = self.lanes, self.expressions
        assert lanes is not None
        row_depth = self.code.depth
        roots = [*sweep.keeps, *(reduction.body for reduction in sweep.reductions), *_stored(sweep.stores)]
        accumulators = {reduction: self._accumulator(reduction) for reduction in sweep.reductions}
        for scan in walk(roots, self._kept):
            if isinstance(scan, Scan):
                expressions.scans[scan] = self._scan_state(scan)
        with ExitStack() as loops:
            tiles: dict[Store, str] = {}
            for axis in sorted(self.nest.inner, key=lambda axis: (axis is lanes.tiled, axis is lanes.axis)):
                whole = ("0", sizes.text(axis.extent))
                if axis is lanes.tiled:
                    tiles = loops.enter_context(self._tiles(whole, roots, sweep.stores))
                else:
                    loops.enter_context(
                        self._ragged_loop(axis, bounds) if bounds else self._loop(axis, whole)
                    )
            slot = self._slot()
            expressions.provided |= {value: f"{row}[{slot}]" for value, row in self._kept.items()}
            if self.nest.is_sequential and not lanes.tiled:
                prefetch_tables(expressions, self.nest)
            for line in prefetches:
                self.code.line(line)
            for value in sweep.keeps:
                self.code.line(f"{self._row_of_scratch(value)}[{slot}] = {expressions.vector(value)};")
            for reduction, name in accumulators.items():
                live = "live" if lanes.axis in self.nest.inner else "All{}"
                self.code.line(f"{name}.take({expressions.vector(reduction.body)}, {live});")
            self._stores(sweep.stores, tiles, in_lanes=True)
        expressions.provided.clear()
        for reduction, name in accumulators.items():
            is_per_lane = lanes.axis in self.nest.outer
            text = (
                f"{name}.lanes()"
                if is_per_lane
                else f"combine_lanes<{reduction.combiner.title()}>({name}.lanes())"
            )
            self.code.blocks[row_depth].locals[reduction] = expressions.declare(
                "total", text, is_per_lane, row_depth
            )

    def _stores(self, stores: Sequence[Store], tiles: Mapping[Store, str], in_lanes: bool) -> None:
        for value in _stored(stores):  # all are computed first, as a store may overwrite what they read
            self.expressions.value(value)
        for store in stores:
            if store in tiles:
                self.code.line(f"{tiles[store]} = {self.expressions.vector(store.value)};")
            else:
                self.expressions.store(store, in_lanes)

    @contextmanager
    def _loop(self, axis: Axis, bounds: Range) -> Iterator[None]:
        (begin, end), lanes = bounds, self.lanes
        if lanes is None or axis is not lanes.axis:
            head, tail = f"for (i64 {axis.name} = {begin}; {axis.name} < {end}; ++{axis.name})", "}"
        elif lanes.has_tail:
            head, tail = (
                f"vectors<{lanes.count}>({begin}, {end}, [&](i64 {lanes.vector.name}, auto live) FL_LAMBDA",
                "});",
            )
        else:
            name, first = lanes.vector.name, "0" if begin == "0" else f"{begin} / {lanes.count}"
            head, tail = (
                f"for (i64 {name} = {first}, end = {end} / {lanes.count}; {name} < end; ++{name})",
                "}",
            )
        with self.code.block(head, [axis], tail):
            yield

    @contextmanager
    def _ragged_loop(self, axis: Axis, bounds: Bounds) -> Iterator[None]:
        assert self.lanes is not None
        begin, end = map(self.expressions.index, bounds)
        if axis is self.lanes.axis:  # whole vectors, in which the tests still choose
            end = f"lesser(round_up({end}, {self.lanes.count}), {sizes.text(axis.extent)})"
        with self._loop(axis, (f"({begin})", end)):
            if axis is not self.lanes.axis:
                self.code.blocks[-1].locals |= dict.fromkeys(bounds.tests(axis), Local("i32(-1)", False, 0))
            yield

    @contextmanager
    def _tiles(
        self, bounds: Range, roots: Sequence[Value], stores: Sequence[Store]
    ) -> Iterator[dict[Store, str]]:
        """The loop over the tiled axis. Gives the place in a tile for each store that goes through one."""
        lanes = self.lanes
        assert lanes is not None and lanes.tiled is not None
        first = Axis(f"{lanes.tiled.name}_first", lanes.tiled.extent)
        loads = [
            value for value in walk(roots, self._kept) if isinstance(value, Load) and value not in self.code
        ]
        name, extent, (begin, end) = lanes.tiled.name, lanes.tiled.extent, bounds
        # Only an unrolled tile stays in registers. A driver's many blocks would take too long to build.
        work = sum(own_cost(value) for value in self.nest.values if lanes.tiled in value.axes)
        is_narrow = sizes.at_most(extent, lanes.count)
        is_light = extent * work <= LARGEST_UNROLLED if is_narrow else work <= LIGHT_WORK
        unrolled = 0 if self._is_block or not is_light else extent if is_narrow else lanes.count
        head = f"each_tile<{lanes.count}, {unrolled}>"
        with self.code.block(
            f"{head}({begin}, {end}, [&](i64 {first.name}, auto count) FL_LAMBDA", tail="});"
        ):
            places, write_backs = {}, []
            accesses: list[Load | Store] = [*loads, *stores]
            for access in filter(lanes.goes_through_tile, accesses):
                tile = self.code.fresh("tile")
                corner = self.expressions.first_lane(substitute(access.address, {lanes.tiled: first.index}))
                step = sizes.text(lanes.step(access.address))
                arguments = f"{access.buffer.name} + ({corner}), {step}, count, live"
                kind, factor = (
                    f"{ELEMENT_TYPES[access.buffer.dtype]}, {lanes.count}",
                    lanes.interleave_factor(access),
                )
                self.code.line(
                    f"InterleavedTile<{kind}, {factor}> {tile};" if factor else f"Tile<{kind}> {tile};"
                )
                place = f"{tile}.vectors[{lanes.tiled.name} - {first.name}]"
                if isinstance(access, Load):
                    self.code.line(f"{tile}.load({arguments});")
                    self.expressions.provided[access] = place
                else:
                    places[access] = place
                    write_backs.append(f"{tile}.store({arguments});")
            with self.code.block(
                f"each_point({first.name}, count, [&](i64 {name}) FL_LAMBDA", [lanes.tiled], "});"
            ):
                yield places
            for line in write_backs:
                self.code.line(line)

    def _report_faults(self) -> None:
        if can_fault(self.nest.values) or any(store.address.indirects for store in self.nest.stores):
            self.code.line("report(team, faults);")

    def _accumulator(self, reduction: Reduce) -> str:
        assert self.lanes is not None
        name, count = self.code.fresh("accumulator"), self.lanes.count
        kind = register(reduction.dtype, count)
        is_short = sizes.at_most(
            volume(self.nest.inner), LONGEST_PLAIN_SUM * (count if self.lanes.axis in self.nest.inner else 1)
        )
        is_long_sum = reduction.combiner == "add" and reduction.dtype == torch.float32 and not is_short
        kind = f"LongSum<{kind}>" if is_long_sum else f"Reduction<{reduction.combiner.title()}, {kind}>"
        self.code.line(f"{kind} {name}{{splat<{count}>({literal(neutral(reduction))})}};")
        return name

    def _scan_state(self, scan: Scan) -> str:
        assert self.lanes is not None
        is_across = self.lanes.axis in self.nest.inner
        name, count = self.code.fresh("scan"), 1 if is_across and is_in_order(scan) else self.lanes.count
        kind = "ParallelScan" if is_across and count > 1 else "Scan"
        kind += f"<{scan.combiner.title()}, {register(scan.dtype, count)}>"
        self.code.line(f"{kind} {name}{{splat<{count}>({literal(neutral(scan))})}};")
        return name

    def _scratch_axes(self) -> list[Axis]:
        """The loops of a sweep, outermost first. A kept value has a whole vector at each of their points."""
        assert self.lanes is not None
        others = [axis for axis in self.nest.inner if axis is not self.lanes.axis]
        return [*others, self.lanes.vector] if self.lanes.axis in self.nest.inner else others

    def _slot(self) -> str:
        axes = self._scratch_axes()
        return self.expressions.index(flat_index(axes))

    def _row_of_scratch(self, value: Value) -> str:
        count, name = self.expressions.count, self.code.fresh("kept")
        kind = register(value.dtype, count)
        self.code.line(
            f"auto* __restrict {name} = ({kind}*)(team.scratch + {sizes.text(self.scratch_bytes)});", 0
        )
        row_bytes = volume(self._scratch_axes()) * count * widened(value.dtype).itemsize
        self.scratch_bytes = sizes.normal(self.scratch_bytes + sizes.rounded_up(row_bytes, 64))
        self._kept[value] = name
        return name

    def _prefetches(self, sweep: Sweep, all_sweeps: Sequence[Sweep]) -> list[str]:
        """Keeps memory busy during the sweeps that only compute, by asking for what comes next."""
        lanes, nest = self.lanes, self.nest
        assert lanes is not None
        if (
            len(all_sweeps) < 2
            or lanes.axis not in nest.inner
            or not nest.outer
            or sweep is not all_sweeps[1]
        ):
            return []
        lines = []
        accesses: list[Load | Store] = [*nest.loads, *nest.element_stores]
        for access in accesses:
            address, buffer = access.address, access.buffer
            if (
                buffer.estimated_bytes >= STREAMED_BYTES
                and address.is_affine
                and lanes.step(address) == 1
                and nest.outer[-1] in address.axes
            ):
                ahead = self.expressions.first_lane(address + address.coefficient(nest.outer[-1]))
                lines.append(f"__builtin_prefetch({buffer.name} + ({ahead}), 0, 2);")
        return lines


def declare_batch(code: Writer, batch: str, axes: Sequence[Axis]) -> None:
    for axis, digit in zip(axes, _digits(batch, [axis.extent for axis in axes]), strict=True):
        code.line(f"const i64 {axis.name} = {digit};")


def _digits(number: str, radices: Sequence[Size]) -> list[str]:
    """C++ for each digit of a number, the most significant first."""
    digits = []
    for at, radix in enumerate(radices):
        weight = sizes.product(radices[at + 1 :])
        digit = f"u64({number})" if weight == 1 else f"u64({number}) / {sizes.text(weight)}"
        digits.append(digit if at == 0 else f"{digit} % {sizes.text(radix)}")
    return digits


def _stored(stores: Sequence[Store]) -> list[Value]:
    return [value for store in stores for value in store.operands]


def register(dtype: torch.dtype, count: int) -> str:
    return f"Vec<{ELEMENT_TYPES[widened(dtype)]}, {count}>"
