"""A kernel whose last phases run in row tiles, as its `Body.row_tiles` say.

Those phases are emitted as usual, but for a few rows from a first one that is a symbol. The images between
them lie in a thread's scratch, behind pointers that are shifted so that their addresses stay as they are.
"""

from collections.abc import Sequence

from fuseline.ir import sizes
from fuseline.ir.index import Axis, as_index
from fuseline.ir.kernels import Body, Nest, RowTile
from fuseline.native.constants import CACHE_LINE, ROW_TILE_STATE_BYTES

FUNCTION = "row_tiles"


def one_tile(body: Body) -> Body:
    """The body with its tiled phases cut down to a single tile."""
    ahead = body.phases[: -len(body.row_tiles)]
    return Body(body.parameters, (*ahead, *map(_cut, body.tiled_phases, body.row_tiles, _firsts(body))))


def emit_row_tiles(body: Body, functions: Sequence[str], scratch: int) -> tuple[str, int]:
    """The function that runs every tile, and the scratch that it needs.

    `functions` are those of the tiled phases in `one_tile`, which need `scratch` bytes themselves.
    """
    last, firsts = body.row_tiles[-1], _firsts(body)
    in_sample = last.row.extent // last.height
    inside = [
        f"const i64 sample = tile / {in_sample};",
        f"const i64 {firsts[-1]} = tile % {in_sample} * {last.height};",
    ]
    pointers = {parameter: f"args[{at}]" for at, parameter in enumerate(body.parameters)}
    image_bytes = 0
    for at, tile in reversed(list(enumerate(body.row_tiles[:-1]))):
        image = body.tiled_phases[at].stores[0].buffer
        row_bytes = tile.pitch * image.dtype.itemsize
        wanted, latest = f"{tile.stride} * {firsts[at + 1]} + {tile.lead}", tile.row.extent - tile.height
        inside.append(f"const i64 {firsts[at]} = greater(0, lesser({wanted}, {latest}));")
        skipped = f"(sample * {tile.row.extent} + {firsts[at]}) * {row_bytes}"
        pointers[image] = f"i64(images) + {tile.offset} - {skipped}"
        image_bytes = max(image_bytes, tile.offset + tile.height * row_bytes)
    library = f"args[{len(body.parameters) + len(body.symbols)}]"
    inside.append(
        f"const i64 own[] = {{{', '.join([*pointers.values(), *one_tile(body).symbols, library])}}};"
    )
    inside.append("PHASES[phase](own, sharers);")

    start = sizes.rounded_up(scratch, ROW_TILE_STATE_BYTES)
    tiles = sizes.text(sizes.normal(in_sample * (last.sample.extent if last.sample else 1)))
    head = "[&](i64 tile, i64 phase, char* images, const Team& sharers)"
    lines = [
        f"static constexpr PhaseFunction PHASES[] = {{{', '.join(functions)}}};",
        *(f"const i64 {name} = args[{at}];" for at, name in enumerate(body.symbols, len(body.parameters))),
        f"run_row_tiles(team, {tiles}, {len(functions)}, {start}, {head} {{",
        *(f"  {line}" for line in inside),
        "});",
    ]
    opening = (
        f'#include "driver/row_tiles.h"\n\nFL_EXPORT void {FUNCTION}(const i64* args, const Team& team) {{'
    )
    text = "\n".join([opening, *(f"  {line}" for line in lines), "}", ""])
    return text, start + ROW_TILE_STATE_BYTES + sizes.rounded_up(image_bytes, CACHE_LINE)


def _cut(nest: Nest, tile: RowTile, first: str) -> Nest:
    axes = {tile.row: Axis(tile.row.name, tile.height)}
    moves = {tile.row: axes[tile.row].index + sizes.symbol(first, nonnegative=True)}
    if tile.sample:
        axes[tile.sample] = Axis(tile.sample.name, 1)
        moves[tile.sample] = as_index(sizes.symbol("sample", nonnegative=True))
    outer = (axes.get(axis, axis) for axis in nest.outer)
    return nest.rewritten(
        tuple(axis for axis in outer if nest.contracts or axis.extent != 1), nest.inner, moves
    )


def _firsts(body: Body) -> list[str]:
    """The symbol for each tiled phase's first row."""
    return [f"first{at}" for at in range(len(body.row_tiles))]
