"""A planned nest as the body of a Triton function."""

from collections.abc import Sequence
from contextlib import nullcontext

from fuseline.codegen.triton.expressions import ACROSS, DOWN, Expressions, constant_text
from fuseline.codegen.triton.tiling import Chunks, Plan, Tile, block_count, overhangs
from fuseline.ir import sizes
from fuseline.ir.index import Axis
from fuseline.ir.rewrite import walk
from fuseline.ir.sweeps import Sweep, sweeps
from fuseline.ir.values import Reduce, Scan, neutral
from fuseline.plan.triton import Function, Tiling


def emit_loops(name: str, plan: Plan) -> list[tuple[Function, list[str]]]:
    """One function for the tiles that hold whole rows, and one for those that loop over them."""
    functions = []
    for is_looped in dict.fromkeys(tile.is_looped for tile in plan.tiles):
        loops = _Loops(plan, [tile for tile in plan.tiles if tile.is_looped == is_looped])
        function = Function(f"{name}_looped" if is_looped and not plan.chunks else name, loops.tilings())
        functions.append((function, loops.emit()))
    return functions


class _Loops:
    def __init__(self, plan: Plan, tiles: Sequence[Tile]) -> None:
        self.plan, self.nest, self.tiles = plan, plan.nest, tiles
        self.row, self.column = plan.row, plan.column
        self.code = Expressions()
        named = ((self.row, "ROWS"), (self.column, "COLUMNS"))
        self.lengths = {axis: length for axis, length in named if axis.extent != 1}  # the tile's dimensions
        self.axes = list(self.lengths)
        self.shape = f"[{', '.join(self.lengths.values())}]"
        self.is_flat = len(self.axes) < 2
        self.is_looped = tiles[0].is_looped and self.column in self.axes
        self.bounds = ""  # of the loops, if they do not take whole rows

    def tilings(self) -> tuple[Tiling, ...]:
        return tuple(
            Tiling(
                tuple((name, self._length(tile, axis)) for axis, name in self.lengths.items()),
                sizes.expression(
                    sizes.product(block_count(axis, self._length(tile, axis)) for axis in self.nest.outer)
                ),
                tile.warps,
                condition=tuple(map(sizes.expression, tile.condition)),
            )
            for tile in self.tiles
        )

    def emit(self) -> list[str]:
        code, nest = self.code, self.nest
        parallel = [axis for axis in self.axes if axis in nest.outer]
        blocks = ["tl.program_id(0)"] * len(parallel)
        if self.plan.chunks:
            blocks = self._bind_chunk(self.plan.chunks)[: len(parallel)]
        elif len(parallel) == 2:
            code.line(f"across = ceil_div({sizes.text(self.column.extent)}, COLUMNS)")
            blocks = [f"{blocks[0]} // across", f"{blocks[1]} % across"]
        for axis, block in zip(parallel, blocks, strict=True):
            self._bind(axis, block)
        if nest.inner and not self.is_looped:
            self._bind(self.column, "0")
        for sweep in sweeps(nest):
            self._sweep(sweep)
        code.store(nest.row_stores, parallel, self._row_shape(), atomic=not self.plan.is_ordered)
        return code.lines

    def _bind_chunk(self, chunks: Chunks) -> list[str]:
        """Gives the block of rows, which varies fastest among the programs."""
        code, chunk, steps = self.code, chunks.axis.name, sizes.text(chunks.steps)
        code.line(f"down = {sizes.text(block_count(self.row, self.tiles[0].rows))}")
        code.line(f"{chunk} = tl.program_id(0).to(INDEX) // down")
        end = f"ceil_div({sizes.text(self.column.extent)}, COLUMNS)"
        self.bounds = f"{chunk} * {steps}, tl.minimum(({chunk} + 1) * {steps}, {end})"
        return ["tl.program_id(0) % down"]

    def _sweep(self, sweep: Sweep) -> None:
        """Values are computed again in each looped sweep: their inputs are likely still in cache."""
        code = self.code
        roots = [reduction.body for reduction in sweep.reductions]
        roots += [operand for store in sweep.stores for operand in store.operands]
        scans = [value for value in walk(roots, code.known) if isinstance(value, Scan)]
        states: dict[Reduce | Scan, str] = {}
        if self.is_looped:
            for reduction in sweep.reductions:
                states[reduction] = code.declare("partial", constant_text(neutral(reduction), self.shape))
            for scan in scans:
                states[scan] = code.declare("carry", constant_text(neutral(scan), self._row_shape()))
        with code.loop([self.column], "COLUMNS", roots, self.bounds) if self.is_looped else nullcontext():
            if self.is_looped:
                self._bind(self.column, "step")
            for scan in scans:
                code.known[scan] = self._scanned(scan, states.get(scan))
            for reduction in sweep.reductions:
                terms = self._terms(reduction)
                if self.is_looped:
                    code.line(f"{states[reduction]} = fl.{reduction.combiner}({states[reduction]}, {terms})")
                else:
                    states[reduction] = terms
            code.store(sweep.stores, self.axes, self.shape, atomic=not self.plan.is_ordered)
            if self.plan.is_ordered and sweep.stores:
                code.line("tl.debug_barrier()  # the next step may touch the same elements")
        for reduction in sweep.reductions:
            code.known[reduction] = code.declare("total", self._reduced(states[reduction], reduction))

    def _terms(self, reduction: Reduce) -> str:
        terms = self.code.filled(reduction.body, self.axes, self.shape)
        if live := self.code.live([self.column]):
            return f"tl.where({live}, {terms}, {self.code.value(neutral(reduction))})"
        return terms

    def _reduced(self, terms: str, aggregate: Reduce | Scan) -> str:
        if self.column not in self.axes:
            return terms
        keeps = "" if self.is_flat else ", keep_dims=True"
        return f"tl.reduce({terms}, {len(self.axes) - 1}, fl.{aggregate.combiner}{keeps})"

    def _scanned(self, scan: Scan, carry: str | None) -> str:
        """Elements past the end of a row come last, so they reach no others."""
        code, combine = self.code, f"fl.{scan.combiner}"
        running = code.filled(scan.body, self.axes, self.shape)
        if self.column in self.axes:
            running = f"tl.associative_scan({running}, {len(self.axes) - 1}, {combine})"
        running = code.declare("running", f"{combine}({carry}, {running})" if carry else running)
        if carry:
            is_last = f"{self.column.name} % COLUMNS == COLUMNS - 1"
            last = f"tl.where({is_last}, {running}, {code.value(neutral(scan))})"
            code.line(f"{carry} = {self._reduced(last, scan)}")
        return running

    def _bind(self, axis: Axis, block: str) -> None:
        if axis in self.axes:
            orientation = "" if self.is_flat else DOWN if axis is self.row else ACROSS
            lengths = [self._length(tile, axis) for tile in self.tiles]
            self.code.bind(axis, block, self.lengths[axis], orientation, overhangs=overhangs(axis, lengths))

    def _length(self, tile: Tile, axis: Axis) -> int:
        return {self.row: tile.rows, self.column: tile.columns}.get(axis, 1)

    def _row_shape(self) -> str:
        """The shape of what has one element for each point of the outer axes."""
        if not self.nest.inner or self.column not in self.axes:
            return self.shape
        return "[]" if self.is_flat else "[ROWS, 1]"
