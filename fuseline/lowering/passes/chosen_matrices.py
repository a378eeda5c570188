"""Has a product read the matrices that indices choose where they lie, as experts are chosen from a stack.

before:  chosen[t, k, j] = w[expert[t], k, j]
         y[t, i, j] = contract(x[t, i, k], chosen[t, k, j] for k)
after:   checked[t] = expert[t]
         y[t, i, j] = contract(x[t, i, k], w[checked[t], k, j] for k)
"""

from dataclasses import replace
from typing import Any

from fuseline.ir import sizes
from fuseline.ir.buffers import contiguous
from fuseline.ir.index import Axis, Indirect, Quotient, as_index, substitute, volume
from fuseline.ir.rewrite import Rewriter, at, loads, walk
from fuseline.ir.stages import Define, Graph
from fuseline.ir.values import Contract, Load, Value, index_value, indirect, load
from fuseline.lowering.passes.tables import stored
from fuseline.lowering.uses import seen_outside_kernels, taken_over

SMALLEST_MATRIX = 1 << 12  # elements


def read_chosen_matrices_in_place(graph: Graph) -> Graph:
    kept = seen_outside_kernels(graph)
    written = taken_over(graph)
    choices = {
        name: (stage, source)
        for name, stage in graph.defines.items()
        if name not in kept and written.isdisjoint(stage.reads) and (source := _chosen(stage))
    }
    return graph.expanded(lambda stage: _reading_in_place(stage, choices)) if choices else graph


def _chosen(stage: Define) -> Load | None:
    """The load, if the stage only copies whole matrices that one index chooses."""
    source = Rewriter(drops_checks=True).value(stage.value) if len(stage.axes) > 1 else None
    if not isinstance(source, Load) or source.guard or len(atoms := set(source.address.indirects)) != 1:
        return None
    others = [axis for axis in stage.axes if axis not in next(iter(atoms)).value.axes]
    is_matrix = sum(axis.extent != 1 for axis in others) > 1
    return source if is_matrix and sizes.estimate(volume(others)) >= SMALLEST_MATRIX else None


def _reading_in_place(stage: Define, choices: dict[str, tuple[Define, Load]]) -> list[Define]:
    product = stage.value
    if (
        type(product) is not Contract
        or product.roles
        or any(product.formats)
        or product.algorithm == "rounded"
    ):
        return [stage]
    for read in loads(product.operands):
        if read.buffer.name in choices and not read.guard and not product.is_routed:
            copy, source = choices[read.buffer.name]
            if isinstance(moved := at(source, copy.axes, read.position), Load) and moved.address.indirects:
                return _with_source(stage, read, moved) or [stage]
    return [stage]


def _with_source(stage: Define, read: Load, source: Load) -> list[Define] | None:
    product, (*batch, row, column) = stage.value, stage.axes
    assert isinstance(product, Contract)
    atom = source.address.indirects[0]
    side = next((axis for axis in (row, column) if axis in atom.value.axes), None)
    if side and (width := _run_length(atom, side)):  # several matrices side by side become a batch
        outer, inner = Axis("matrix", sizes.exact_quotient(side.extent, width) or 1), Axis(side.name, width)
        split = Rewriter({side: outer.index * width + inner.index})
        axes = (*batch, outer, *(inner if axis is side else axis for axis in (row, column)))
        loaded: Any = map(split.value, (read, source))
        parts = _with_source(replace(stage, axes=axes, value=split.value(product)), *loaded)
        if parts is None:
            return None
        buffer = contiguous(
            f"{stage.name}_by_matrix", product.dtype, [axis.extent for axis in axes], stage.buffer.device
        )
        whole = replace(parts[-1], buffer=buffer)
        moves = {outer: side.index // width, inner: side.index % width}
        element = load(whole.buffer, [substitute(axis.index, moves) for axis in axes])
        return [*parts[:-1], whole, replace(stage, value=element)]
    if not atom.value.axes.issubset(batch):
        return None
    # The driver asks where a matrix lies, and has no way to hear of a bad index.
    chosen = [axis for axis in batch if axis in atom.value.axes]
    checked = stored(stage, "choice", chosen, index_value(as_index(atom)))
    safe = {atom: indirect(checked.element(chosen), atom.bound, wraps=False)}
    operand: Value = load(source.buffer, [substitute(index, {}, safe) for index in source.position])
    return [checked, stage.rewritten(Rewriter(done={read: operand}))]


def _run_length(atom: Indirect, axis: Axis) -> sizes.Size | None:
    """For how many points of the axis the index stays the same, if such runs fill the axis."""
    atoms = (part for value in walk([atom.value]) for index in value.indices for part in index.atoms)
    divisors = {part.divisor for part in atoms if isinstance(part, Quotient) and part.dividend is axis.index}
    width = min(divisors, key=sizes.estimate, default=None)
    return width if width and width != axis.extent and sizes.exact_quotient(axis.extent, width) else None
