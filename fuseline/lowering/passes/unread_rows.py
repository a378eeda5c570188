"""Computes only the rows of a batch of products that are read: for each row, those of its own matrix.

    before:  all[e, i, j] = contract(x[i, k], w[e, k, j] for k)
             y[i, j] = all[expert[i], i, j]
    after:   all[i, j] = contract(x[i, k], w[expert[i], k, j] for k)
             y[i, j] = all[i, j]

Earlier passes see an ordinary batch of products, and so pack its weights as they would any others.
"""

from dataclasses import replace

from fuseline.ir.buffers import Buffer, contiguous
from fuseline.ir.index import as_index, make_axes
from fuseline.ir.rewrite import Rewriter
from fuseline.ir.stages import Call, Define, Graph, Stage
from fuseline.ir.values import Contract, Load, Value, indirect, load
from fuseline.lowering.uses import seen_outside_kernels, uses_of

_Choice = tuple[int, int | None, Buffer]  # the dimension that is chosen, the row's, and the table of routes


def skip_unread_rows(graph: Graph) -> Graph:
    names = [name for name, stage in graph.defines.items() if "grouped_mm" in stage.origins[-1].op]
    if not names:
        return graph
    seen, uses = seen_outside_kernels(graph), uses_of(graph)
    stages: dict[str, Stage] = {stage.name: stage for stage in graph.stages}
    order = {name: at for at, name in enumerate(stages)}
    for name in reversed(names):  # a product that an earlier pass has split is several stages
        readers = [stages[reader] for reader in dict.fromkeys(reader.name for reader, _ in uses[name])]
        reads = (each for reader in readers if not isinstance(reader, Call) for each in reader.loads)
        choices = {_choice(read) for read in reads if read.buffer.name == name}
        choice, stage = next(iter(choices), None), stages[name]
        if choice is None or len(choices) > 1 or name in seen or order.get(choice[2].name, -1) > order[name]:
            continue
        assert isinstance(stage, Define)
        if isinstance(stage.value, Contract) and choice[0] >= len(stage.axes) - 2:
            continue
        stages[name] = chosen = _only_chosen(stage, choice)
        rewriter = Rewriter(replace_load=lambda old, new=chosen.buffer, dim=choice[0]: _moved(old, new, dim))  # type: ignore[misc]
        stages |= {reader.name: reader.rewritten(rewriter) for reader in readers}  # type: ignore[union-attr]
    return replace(graph, stages=tuple(stages.values()))


def _choice(read: Load) -> _Choice | None:
    for dim, index in enumerate(read.position):
        atom = next(iter(index.indirects), None)
        if atom and index is as_index(atom) and isinstance(route := atom.value, Load) and not route.guard:
            row = len(read.position) - 2
            if route.position in ((), (read.position[row],)) and dim < row:
                return dim, row if route.position else None, route.buffer
    return None


def _only_chosen(stage: Define, choice: _Choice) -> Define:
    dim, row, routes = choice
    kept = [axis for at, axis in enumerate(stage.axes) if at != dim]
    axes = make_axes("i", (axis.extent for axis in kept))
    moves = {old: new.index for old, new in zip(kept, axes, strict=True)}
    route = load(routes, [] if row is None else [moves[stage.axes[row]]])
    moves[stage.axes[dim]] = indirect(route, stage.axes[dim].extent, wraps=False)
    value = Rewriter(moves).value(stage.value)
    if isinstance(value, Contract) and isinstance(stage.value, Contract):
        value = value.replaced(is_routed=stage.axes[dim] in stage.value.right.axes)
    buffer = contiguous(stage.name, value.dtype, [axis.extent for axis in axes], stage.buffer.device)
    return replace(stage, buffer=buffer, axes=axes, value=value)


def _moved(old: Load, buffer: Buffer, dim: int) -> Value:
    position = old.position[:dim] + old.position[dim + 1 :]
    return load(buffer, position, old.guard) if old.buffer.name == buffer.name else old
