"""A nest with attention as an online softmax between `tl.dot`s. A program takes a block of rows.

The loop over the keys has no branches, so Triton pipelines its loads. Work is skipped only by its bounds.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from fuseline.codegen.triton.attention.terms import store_to
from fuseline.codegen.triton.attention.tiles import SLICE, Tiles, pieces
from fuseline.codegen.triton.candidates import Writer
from fuseline.codegen.triton.dots import dot_line, exactly_as, operands
from fuseline.codegen.triton.expressions import ACROSS, DOWN, Expressions, type_text
from fuseline.codegen.triton.tiling import block_count, fitted, overhangs
from fuseline.ir import sizes
from fuseline.ir.attention import is_per_row
from fuseline.ir.index import Axis, unravel, volume
from fuseline.ir.kernels import Nest
from fuseline.ir.rewrite import Rewriter, at, loads, walk
from fuseline.ir.values import Attend, Const, Contract, Load, Value, const
from fuseline.plan.triton import Function, Launch, Tiling

FLAGS_AT_ONCE = 1024
_LOWEST = 'float("-inf")'


class Span(NamedTuple):
    """The keys of a row: from the greatest of `starts`, and below the least of `ends`."""

    starts: tuple[Value, ...] = ()
    ends: tuple[Value, ...] = ()


class Alarm(NamedTuple):
    """It is raised for a program if `flag` holds at any point of `axis`, which may be the program's rows."""

    flag: Value
    axis: Axis


class Work(NamedTuple):
    """Says which keys a program visits. Spans are rounded outwards to whole blocks of keys."""

    always: Span = Span()
    unless_alarmed: Span = Span()
    alarms: tuple[Alarm, ...] = ()
    known: Mapping[Value, Value] = {}  # if given, these are the results unless an alarm is raised


def launch_attention(writer: Writer, name: str, nest: Nest, tiles: Tiles, work: Work) -> Launch:
    """The launch has one tiling for each of the tiles' shapes."""
    code = _Attention(nest, tiles, work)
    code.emit()
    function = Function(name, code.tilings(), code.has_precision)
    roots = [*sum((*work.always, *work.unless_alarmed), ()), *(alarm.flag for alarm in work.alarms)]
    tables = loads([*roots, *work.known.values()])
    # The launch passes the buffers that its nest touches, so the tables are added to that nest.
    accesses = (*nest.stores, *(store_to(table, table) for table in tables))
    return writer.launch([(function, code.lines)], Nest(nest.outer, nest.inner, (), accesses))


class _Piece(NamedTuple):
    """The part of a head that one tile holds."""

    axis: Axis
    length: int


class _Attention(Expressions):
    def __init__(self, nest: Nest, tiles: Tiles, work: Work) -> None:
        super().__init__()
        self.nest, self.tiles, self.work = nest, tiles, work
        self.attend, self.dtype = nest.attends[0], nest.attends[0].dtype
        self.type = type_text(self.dtype)
        *self.batch, self.row, self.column = nest.outer
        (self.key,) = nest.inner
        self.key_down = Axis(f"{self.key.name}_down", self.key.extent)  # keys run down an operand's tile
        self.has_precision = False
        self._pieces: dict[sizes.Size, list[_Piece]] = {}  # equally wide heads share axes, and so their tiles
        self._sums: dict[tuple[Attend, _Piece], str] = {}

    def tilings(self) -> tuple[Tiling, ...]:
        matrices = volume(self.batch) * self._slices()
        return tuple(
            Tiling(
                (("ROWS", tile.rows), ("KEYS", tile.keys)),
                sizes.expression(sizes.normal(matrices * block_count(self.row, tile.rows))),
                tile.warps,
                tile.stages,
            )
            for tile in self.tiles.shapes
        )

    def emit(self) -> None:
        columns = self._place()
        steps = self._steps()
        for dot in self.nest.contracts:
            for piece in self._whole(dot.over[0]):
                self._row_tile(operands(dot)[0], dot.over[0], piece)
        if self.attend.kind != "exp":
            self.line(f"peak = tl.full([ROWS, 1], {_LOWEST}, {self.type})")
            self.line(f"total = tl.zeros([ROWS, 1], {self.type})")
        sums = [attend for attend in self.nest.attends if not attend.is_statistic]
        for attend in sums:
            for piece in columns:
                zeros = f"tl.zeros([ROWS, {piece.length}], {self.type})"
                self._sums[attend, piece] = self.declare("sums", zeros)
        self._hoist([self.attend.score, *(attend.factor for attend in sums)])
        with self.block(f"for step in range({steps})"):
            is_ragged = overhangs(self.key, [tile.keys for tile in self.tiles.shapes])
            self.bind(self.key, "step", "KEYS", ACROSS, overhangs=is_ragged)
            self.bind(self.key_down, "step", "KEYS", DOWN, overhangs=is_ragged)
            for dot in self.nest.contracts:
                self.known[dot] = self._product(dot)
            self._weigh()
            for attend, dtype in zip(sums, self.tiles.value_types, strict=True):
                self._accumulate(attend, dtype, columns)
        self._finish(columns)

    def _slices(self) -> sizes.Size:
        return 1 if pieces(self.column) else block_count(self.column, SLICE)

    def _place(self) -> list[_Piece]:
        """Finds the program's rows and gives its columns. Late rows go first, as they see the most keys."""
        self.line(f"down = ceil_div({sizes.text(self.row.extent)}, ROWS)")
        self.line("matrix = tl.program_id(0).to(INDEX) // down")
        extents = [*(axis.extent for axis in self.batch), self._slices()]
        *digits, part = unravel(Axis("matrix", sizes.product(extents)).index, extents)
        for axis, digit in zip(self.batch, digits, strict=True):
            if axis.extent != 1:
                self.line(f"{axis.name} = {self.index(digit)}")
        is_ragged = overhangs(self.row, [tile.rows for tile in self.tiles.shapes])
        self.bind(self.row, "down - 1 - tl.program_id(0) % down", "ROWS", DOWN, overhangs=is_ragged)
        return self._whole(self.column) or [
            self._slice(Axis("columns", self.column.extent), self.index(part))
        ]

    def _whole(self, width: Axis) -> list[_Piece]:
        if width.extent not in self._pieces:
            self._pieces[width.extent], start = [], 0
            for length in pieces(width):
                axis, end = Axis(f"head{width.extent}_{start}", width.extent), start + length
                self.bind(axis, str(start // length), str(length), ACROSS, overhangs=end > width.extent)
                self._pieces[width.extent].append(_Piece(axis, length))
                start = end
        return self._pieces[width.extent]

    def _slice(self, axis: Axis, block: str) -> _Piece:
        self.bind(axis, block, str(SLICE), ACROSS, overhangs=overhangs(axis, [SLICE]))
        return _Piece(axis, SLICE)

    def _steps(self) -> str:
        """The range of the blocks of keys to visit."""
        widest = self._narrowed("0", sizes.text(self.key.extent), self.work.always)
        start, end = self._narrowed(*widest, self.work.unless_alarmed)
        if self.work.alarms:
            self._raise_alarms(self.work.alarms)
            end = self.declare("end", f"tl.where(alarm, {widest[1]}, {0 if self.work.known else end})")
            if start != widest[0]:
                start = self.declare("start", f"tl.where(alarm, {widest[0]}, {start})")
        return f"ceil_div({end}, KEYS)" if start == "0" else f"{start} // KEYS, ceil_div({end}, KEYS)"

    def _narrowed(self, start: str, end: str, span: Span) -> tuple[str, str]:
        for bound in span.starts:
            least = self._among_rows("min", bound, sizes.text(self.key.extent))
            start = self.declare("start", f"tl.maximum({start}, {least})")
        for bound in span.ends:
            end = self.declare(
                "end", f"tl.maximum(tl.minimum({end}, {self._among_rows('max', bound, '0')}), 0)"
            )
        return start, end

    def _among_rows(self, reduction: str, value: Value, neutral: str) -> str:
        text = f"{self.value(value)}.to(INDEX)"
        if self.row not in value.axes:
            return text
        live = self.live([self.row])
        return f"tl.{reduction}({f'tl.where({live}, {text}, {neutral})' if live else text})"

    def _raise_alarms(self, alarms: Sequence[Alarm]) -> None:
        self.line("alarm = tl.full([], 0, tl.int1)")
        for flag, axis in alarms:
            if axis is self.row or axis not in flag.axes:
                self.line(f"alarm |= {self._among_rows('max', flag, '0')} != 0")
                continue
            length = fitted(FLAGS_AT_ONCE, axis.extent)
            with self.loop([axis], str(length), [flag]):
                self.bind(axis, "step", str(length), "", overhangs=overhangs(axis, [length]))
                raised = " & ".join(filter(None, [self.value(flag), self.live([axis])]))
                self.line(f"alarm |= tl.max(({raised}).to(tl.int32)) != 0")

    def _hoist(self, roots: Sequence[Value]) -> None:
        """Computes what is the same for all keys."""
        varying: set[Value] = set(self.nest.contracts)
        for value in walk(roots, varying.copy()):
            if self.key in value.axes or not varying.isdisjoint(value.operands):
                varying.add(value)
            elif not isinstance(value, Const):
                self.value(value)

    def _product(self, dot: Contract) -> str:
        (depth,), (left, right) = dot.over, operands(dot)
        product = self.declare("product", f"tl.zeros([ROWS, KEYS], {self.type})")

        def add(piece: _Piece) -> None:
            sides = self._row_tile(left, depth, piece), f"tl.trans({self._key_tile(right, depth, piece)})"
            self._dot(product, *sides, left.dtype)

        for piece in self._whole(depth):
            add(piece)
        if not pieces(depth):
            with self.block(f"for part in range({sizes.text(block_count(depth, SLICE))})"):
                add(self._slice(depth, "part"))
        return product

    def _weigh(self) -> None:
        score, live = self.value(self.attend.score), self.live([self.key])
        score = self.declare("score", f"tl.where({live}, {score}, {_LOWEST})") if live else score
        if self.attend.kind == "exp":
            self.line(f"weights = tl.exp({score})")
            return
        self.line(f"higher = tl.maximum(peak, tl.reduce({score}, 1, fl.maximum, keep_dims=True))")
        self.line(f"shift = tl.where(higher == {_LOWEST}, 0, higher)")
        self.line(f"weights, decay, peak = tl.exp({score} - shift), tl.exp(peak - shift), higher")
        self.line("total = total * decay + tl.sum(weights, 1, keep_dims=True)")
        for sums in self._sums.values():
            self.line(f"{sums} *= decay")

    def _accumulate(self, attend: Attend, dtype: torch.dtype, columns: Sequence[_Piece]) -> None:
        weights = "weights"
        if attend.factor is not const(1, self.dtype):
            weights, live = f"(weights * {self.value(attend.factor)})", self.live([self.key])
            weights = f"tl.where({live}, {weights}, 0)" if live else weights
        weights = self.declare("weighted", f"{weights}.to({type_text(dtype)})")
        values = exactly_as(attend.value, dtype)
        assert values is not None
        for piece in columns:
            self._dot(self._sums[attend, piece], weights, self._key_tile(values, self.column, piece), dtype)

    def _dot(self, total: str, left: str, right: str, dtype: torch.dtype) -> None:
        # Triton cannot build a float64 product of what follows from a narrower load, such as a mask's,
        # but it does not look past a reduction.
        if dtype == torch.float64:
            left, right = (f"tl.sum({side}[:, :, None], 2)" for side in (left, right))
        self.has_precision |= dtype == torch.float32
        self.line(dot_line(total, left, right, dtype, self.dtype))

    def _row_tile(self, value: Value, width: Axis, piece: _Piece) -> str:
        return self._tile(at(value, [width], [piece.axis.index]), self.row, "ROWS", piece)

    def _key_tile(self, value: Value, width: Axis, piece: _Piece) -> str:
        moved = at(value, [self.key, width], [self.key_down.index, piece.axis.index])
        return self._tile(moved, self.key_down, "KEYS", piece)

    def _tile(self, value: Value, side: Axis, length: str, piece: _Piece) -> str:
        """An operand of `tl.dot`. It is zero past the ends of both axes, and is loaded only once."""
        axes = (side, piece.axis)
        if (value, axes) not in self.known:
            if isinstance(value, Load) and value.axes.issuperset(axes):
                tile = self.load(value, pads=True)
            else:
                tile = self.filled(value, axes, f"[{length}, {piece.length}]")
                if live := self.live(axes):
                    tile = f"tl.where({live}, {tile}, {self.value(const(0, value.dtype))})"
                tile = self.declare("operand", tile)
            self.known[value, axes] = tile
        return self.known[value, axes]

    def _finish(self, columns: Sequence[_Piece]) -> None:
        statistics = {"peak": f"tl.where(peak == {_LOWEST}, 0, peak)", "total": "total"}
        for attend in self.nest.attends:
            if attend.is_statistic:
                name = self._unless_known(
                    attend, self.declare(attend.kind, statistics[attend.kind]), Rewriter()
                )
                self.known[attend] = self.known[Rewriter().value(attend)] = name
        reciprocal = {"softmax": "1 / total", "safe_softmax": "tl.where(total == 0, 0, 1 / total)"}
        per_row = [store for store in self.nest.stores if is_per_row(store, self.nest)]
        for piece in columns:
            rewriter = Rewriter({self.column: piece.axis.index})
            for attend in self.nest.attends:
                if (sums := self._sums.get((attend, piece))) is None:
                    continue
                if attend.kind in reciprocal:
                    sums = self.declare("result", f"{sums} * ({reciprocal[attend.kind]})")
                self.known[rewriter.value(attend)] = self._unless_known(attend, sums, rewriter)
            stores = [store.rewritten(rewriter) for store in self.nest.stores if store not in per_row]
            self.store(stores, [self.row, piece.axis], f"[ROWS, {piece.length}]", atomic=False)
        self.store(per_row, [self.row], "[ROWS, 1]", atomic=False)

    def _unless_known(self, attend: Attend, computed: str, rewriter: Rewriter) -> str:
        if attend not in self.work.known:
            return computed
        known = self.value(rewriter.value(self.work.known[attend]))
        return self.declare("result", f"tl.where(alarm, {computed}, {known})")
