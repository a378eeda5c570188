"""A kernel whose last phases run in row tiles (see `ir.row_tiles`), each row tile on one thread.

Those phases are emitted as usual, but for a few rows from a first one that is a symbol. The images between
them lie in the thread's scratch, behind pointers that are shifted so that their addresses stay as they are.
"""

from itertools import accumulate

from fuseline.ir import sizes
from fuseline.ir.index import Axis, as_index
from fuseline.ir.kernels import Body, Nest
from fuseline.ir.row_tiles import Rows, RowTiling

ALIGNMENT = 64


def one_row_tile(body: Body, tiling: RowTiling) -> Body:
    ahead = body.phases[: -len(tiling.phases)]
    return Body(body.parameters, (*ahead, *map(_cut, tiling.phases, tiling.heights, _firsts(tiling))))


def emit_row_tiles(
    body: Body, tiling: RowTiling, functions: tuple[str, ...], scratch: int
) -> tuple[str, int]:
    """The function that runs every row tile, and its scratch. The phases' `functions` need `scratch`."""
    last, firsts, own = tiling.phases[-1], _firsts(tiling), one_row_tile(body, tiling)
    *slots, end = accumulate(sizes.rounded_up(size, ALIGNMENT) for size in (scratch, *tiling.slots))
    tasks = sizes.text(sizes.normal(tiling.count * (last.sample.extent if last.sample else 1)))
    inside = [
        f"const i64 sample = task / {tiling.count};",
        f"const i64 {firsts[-1]} = task % {tiling.count} * {tiling.heights[-1]};",
    ]
    pointers = {each: f"args[{at}]" for at, each in enumerate(body.parameters)}
    for at, link in reversed(list(enumerate(tiling.links))):
        rows, latest = tiling.phases[at], tiling.phases[at].row.extent - tiling.heights[at]
        wanted = f"{link.stride} * {firsts[at + 1]} + {link.low}"
        inside.append(f"const i64 {firsts[at]} = greater(0, lesser({wanted}, {latest}));")
        skipped = f"(sample * {rows.row.extent} + {firsts[at]}) * {rows.row_bytes}"
        pointers[rows.result] = f"i64(team.scratch) + {slots[at % 2]} - {skipped}"
    library = f"args[{len(body.parameters) + len(body.symbols)}]"
    inside.append(f"const i64 own[] = {{{', '.join([*pointers.values(), *own.symbols, library])}}};")
    inside += [f"run_alone({function}, own, team);" for function in functions]
    lines = [
        *(f"const i64 {name} = args[{at}];" for at, name in enumerate(body.symbols, len(body.parameters))),
        f"TaskQueue queue{{team, {tasks}}};",
        "for (i64 task = queue.take(); task >= 0; task = queue.take()) {",
        *(f"  {line}" for line in inside),
        "}",
    ]
    head = '#include "runner/row_tiles.h"\n\nFL_EXPORT void row_tiles(const i64* args, const Team& team) {'
    return "\n".join([head, *(f"  {line}" for line in lines), "}", ""]), end


def _cut(rows: Rows, height: int, first: str) -> Nest:
    nest, axes = rows.nest, {rows.row: Axis(rows.row.name, height)}
    moves = {rows.row: axes[rows.row].index + sizes.symbol(first, nonnegative=True)}
    if rows.sample:
        axes[rows.sample] = Axis(rows.sample.name, 1)
        moves[rows.sample] = as_index(sizes.symbol("sample", nonnegative=True))
    outer = (axes.get(axis, axis) for axis in nest.outer)
    return nest.rewritten(
        tuple(axis for axis in outer if nest.contracts or axis.extent != 1), nest.inner, moves
    )


def _firsts(tiling: RowTiling) -> list[str]:
    return [f"first{at}" for at in range(len(tiling.phases))]
