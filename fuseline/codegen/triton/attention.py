"""A nest with attention as an online softmax between `tl.dot`s. A program takes a block of rows."""

from contextlib import nullcontext

import torch

from fuseline.codegen.triton.dots import SMALLEST_SIDE, dot_line, dot_side, narrowed
from fuseline.codegen.triton.expressions import ACROSS, DOWN, Expressions, type_text
from fuseline.codegen.triton.tiling import block_count, overhangs
from fuseline.ir import sizes
from fuseline.ir.attention import NEGLIGIBLE, Visibility, is_per_row, sums_of, visibility
from fuseline.ir.index import Axis, Index, unravel, volume
from fuseline.ir.kernels import Nest
from fuseline.ir.rewrite import at, walk
from fuseline.ir.values import Const, Contract, Load, Value, const
from fuseline.plan.triton import Function, Tiling
from fuseline.target import Gpu

# Rows and keys, by the bytes in an operand's element: the candidates for tuning, the likeliest first.
SHAPES = {
    2: ((128, 64), (64, 64), (64, 32), (16, 32)),
    4: ((64, 32), (32, 32), (16, 16)),
    8: ((32, 16), (16, 16)),
}
WIDEST, PIECE = 256, 64  # a wider head, or one of unknown width, is taken piece by piece
ACCUMULATOR_BYTES = 64 << 10
_LOWEST = 'float("-inf")'


def emit_attention(name: str, nest: Nest, gpu: Gpu) -> tuple[Function, list[str]]:
    code = _Attention(nest)
    code.emit()
    return Function(name, code.tilings(), code.dtype == torch.float32 and code.itemsize > 2), code.lines


class _Attention(Expressions):
    def __init__(self, nest: Nest) -> None:
        super().__init__()
        self.nest, self.attend, self.dtype = nest, nest.attends[0], nest.attends[0].dtype
        *self.batch, self.row, self.column = nest.outer
        (self.key,) = nest.inner
        self.type = type_text(self.dtype)
        self.sums = {each: f"sums{at}" for at, each in enumerate(sums_of(nest))}
        products = [*(dot.operands for dot in nest.contracts), *((each.value,) for each in self.sums)]
        self.itemsize = max(side.dtype.itemsize for each in products for side in narrowed(*each))
        self.columns = _width(self.column)
        shapes = dict.fromkeys(
            (dot_side(rows, self.row), dot_side(keys, self.key)) for rows, keys in SHAPES[self.itemsize]
        )
        self.row_bytes = len(self.sums) * self.columns * self.dtype.itemsize  # of the accumulators
        self.shapes = [(rows, keys) for rows, keys in shapes if rows * self.row_bytes <= ACCUMULATOR_BYTES]

    def tilings(self) -> tuple[Tiling, ...]:
        matrices = volume(self.batch) * block_count(self.column, self.columns)
        return tuple(
            Tiling(
                (("ROWS", rows), ("KEYS", keys)),
                sizes.expression(matrices * block_count(self.row, rows)),
                warps=8 if rows * self.row_bytes >= ACCUMULATOR_BYTES else 4,
                stages=3 if self.columns * self.itemsize <= 256 else 2 if rows > SMALLEST_SIDE else 1,
            )
            for rows, keys in self.shapes
        )

    def emit(self) -> None:
        attend, row, column = self.attend, self.row, self.column
        self._place()
        queries = {dot: self._queries(dot, "0") for dot in self.nest.contracts if _is_whole(dot.over[0])}
        self.line(f"peak = tl.full([ROWS, 1], {0 if attend.kind == 'exp' else _LOWEST}, {self.type})")
        self.line(f"total = tl.zeros([ROWS, 1], {self.type})")
        for name in self.sums.values():
            self.line(f"{name} = tl.zeros([ROWS, {self.columns}], {self.type})")
        visible = visibility(self.nest)
        steps, bound = self._steps(visible), visible.ceiling
        varying: set[Value] = set(self.nest.contracts)
        for value in walk([attend.score, *(each.factor for each in self.sums)], varying.copy()):
            if self.key in value.axes or not varying.isdisjoint(value.operands):
                varying.add(value)
            elif not isinstance(value, Const):
                self.value(value)
        with self.block(f"for step in range({steps})"):
            self._bind_keys(self.key, ACROSS)
            with self.block(f"if {self._is_visible(bound)}") if bound else nullcontext():
                for dot in self.nest.contracts:
                    self.known[dot] = self._product(dot, queries.get(dot))
                self._weigh()
                self._accumulate()

        if attend.kind == "safe_softmax":
            self.line("sums0 *= tl.where(total == 0, 0, 1 / total)")
        elif attend.kind == "softmax":
            self.line("sums0 *= 1 / total")
        statistics = {"peak": f"tl.where(peak == {_LOWEST}, 0, peak)", "total": "total"}
        for each in self.nest.attends:
            self.known[each] = (
                self.declare(each.kind, statistics[each.kind]) if each.is_statistic else self.sums[each]
            )
        per_row = [each for each in self.nest.stores if is_per_row(each, self.nest)]
        results = [each for each in self.nest.stores if each not in per_row]
        self.store(results, [row, column], f"[ROWS, {self.columns}]", atomic=False)
        self.store(per_row, [row], "[ROWS, 1]", atomic=False)

    def _place(self) -> None:
        """Late rows go first: under a causal mask they have the most to do."""
        row, column = self.row, self.column
        self.line(f"down = ceil_div({sizes.text(row.extent)}, ROWS)")
        self.line("matrix = tl.program_id(0).to(INDEX) // down")
        pieces = sizes.rounded_up_quotient(column.extent, self.columns)
        extents = [*(axis.extent for axis in self.batch), pieces]
        *digits, piece = unravel(Axis("matrix", sizes.product(extents)).index, extents)
        for axis, digit in zip(self.batch, digits, strict=True):
            if axis.extent != 1:
                self.line(f"{axis.name} = {self.index(digit)}")
        is_ragged = overhangs(row, [rows for rows, _ in self.shapes])
        self.bind(row, "down - 1 - tl.program_id(0) % down", "ROWS", DOWN, overhangs=is_ragged)
        self._bind_width(column, self.index(piece), ACROSS)

    def _steps(self, visible: Visibility) -> str:
        """The blocks of keys that masks by position leave."""

        def extreme(name: str, index: Index) -> str:
            return f"tl.{name}({self.index(index)})" if self.row in index.axes else self.index(index)

        first, end = "0", sizes.text(self.key.extent)
        for each in visible.firsts:
            first = self.declare("first", f"tl.maximum({first}, {extreme('min', each)})")
        for each in visible.lasts:
            end = self.declare("end", f"tl.maximum(tl.minimum({end}, {extreme('max', each + 1)}), 0)")
        return f"{first} // KEYS, ceil_div({end}, KEYS)" if visible.firsts else f"ceil_div({end}, KEYS)"

    def _is_visible(self, bound: Value) -> str:
        floor = self.declare("floor", f"peak - tl.abs(peak) / 1024 - {NEGLIGIBLE[self.dtype]}")
        tests = [f"~({self.value(bound)} <= {floor})", self.live([self.row, self.key])]
        return f"tl.max(({' & '.join(filter(None, tests))}).to(tl.int32)) != 0"

    def _queries(self, dot: Contract, piece: str) -> str:
        (depth,) = dot.over
        self._bind_width(depth, piece, ACROSS)
        return self._operand(narrowed(dot.left, dot.right)[0], self.row, depth, f"[ROWS, {_width(depth)}]")

    def _product(self, dot: Contract, queries: str | None) -> str:
        (depth,) = dot.over
        down = Axis(f"{depth.name}_down", depth.extent)
        keys = at(narrowed(dot.left, dot.right)[1], [depth], [down.index])
        product = self.declare("product", f"tl.zeros([ROWS, KEYS], {self.type})")
        piece = "0" if queries else "piece"
        pieces = sizes.text(block_count(depth, PIECE))
        with nullcontext() if queries else self.block(f"for piece in range({pieces})"):
            left = queries or self._queries(dot, piece)
            self._bind_width(down, piece, DOWN)
            self._dot(product, left, self._operand(keys, self.key, down, f"[{_width(depth)}, KEYS]"), keys)
        return product

    def _weigh(self) -> None:
        attend, live = self.attend, self.live([self.key])
        score = self.value(attend.score)
        score = self.declare("score", f"tl.where({live}, {score}, {_LOWEST})") if live else score
        if attend.kind == "exp":
            self.line(f"weights = tl.exp({score})")
        else:
            self.line(f"higher = tl.maximum(peak, tl.max({score}, 1, keep_dims=True))")
            self.line(f"shift = tl.where(higher == {_LOWEST}, 0, higher)")
            self.line(f"weights, decay, peak = tl.exp({score} - shift), tl.exp(peak - shift), higher")
            self.line("total = total * decay + tl.sum(weights, 1, keep_dims=True)")
            self.line("sums0 *= decay")

    def _accumulate(self) -> None:
        down = Axis(f"{self.key.name}_down", self.key.extent)
        self._bind_keys(down, DOWN)
        for attend, name in self.sums.items():
            weights = "weights"
            if attend.factor is not const(1, self.dtype):
                weights, live = f"weights * {self.value(attend.factor)}", self.live([self.key])
                weights = self.declare("weighted", f"tl.where({live}, {weights}, 0)" if live else weights)
            value = at(narrowed(attend.value)[0], [self.key], [down.index])
            values = self._operand(value, self.column, down, f"[KEYS, {self.columns}]")
            self._dot(name, f"{weights}.to({type_text(value.dtype)})", values, value)

    def _dot(self, total: str, left: str, right: str, operand: Value) -> None:
        # Triton cannot build a float64 product of what follows from a narrower load, such as a mask's,
        # but it does not look past a reduction.
        if operand.dtype == torch.float64:
            left, right = (f"tl.sum({side}[:, :, None], 2)" for side in (left, right))
        self.line(dot_line(total, left, right, operand.dtype, self.dtype))

    def _operand(self, value: Value, side: Axis, summed: Axis, shape: str) -> str:
        """A tile that is zero past the end of the summed axis."""
        if isinstance(value, Load) and value.axes.issuperset((side, summed)):
            return self.load(value, pads=True)
        tile = self.declare("operand", self.filled(value, (side, summed), shape))
        if live := self.live([summed]):
            return self.declare("padded", f"tl.where({live}, {tile}, {self.value(const(0, value.dtype))})")
        return tile

    def _bind_keys(self, axis: Axis, orientation: str) -> None:
        self.bind(
            axis, "step", "KEYS", orientation, overhangs=overhangs(axis, [keys for _, keys in self.shapes])
        )

    def _bind_width(self, axis: Axis, piece: str, orientation: str) -> None:
        self.bind(axis, piece, str(_width(axis)), orientation, overhangs=overhangs(axis, [_width(axis)]))


def _is_whole(width: Axis) -> bool:
    return isinstance(width.extent, int) and width.extent <= WIDEST


def _width(axis: Axis) -> int:
    return dot_side(WIDEST, axis) if _is_whole(axis) else PIECE
