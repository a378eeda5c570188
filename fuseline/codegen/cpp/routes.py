"""A routed product (see ir/routing.py): an ordinary one over symbols, and a phase that calls it by route."""

from collections.abc import Mapping
from dataclasses import dataclass

from fuseline.codegen.cpp.expressions import Expressions
from fuseline.codegen.cpp.writer import Writer
from fuseline.ir import sizes
from fuseline.ir.index import Axis, as_index
from fuseline.ir.kernels import Nest
from fuseline.ir.rewrite import Rewriter
from fuseline.ir.routing import depth_range, route_of, with_route
from fuseline.ir.values import Value

SYMBOLS = ("route", "route_start", "route_length")  # they follow a phase's other arguments
_NUMBER, _START, _LENGTH = (sizes.symbol(name, nonnegative=True) for name in SYMBOLS)


@dataclass(frozen=True)
class Routed:
    whole: Nest
    part: Nest  # for one route

    @staticmethod
    def of(nest: Nest) -> "Routed | None":
        if nest.attends or nest.partial_sums or not nest.contracts:
            return None
        if route := route_of(nest.contracts[0]):
            (*batch, row, column), number = nest.outer, Axis("number", route.bound)
            plain = _rewritten(nest, with_route(route, number))
            unmarked: dict[Value, Value] = {each: each.replaced(is_routed=False) for each in plain.contracts}
            rows = Axis(row.name, _LENGTH)
            moves = {row: rows.index + _START, number: as_index(_NUMBER)}
            plain = _rewritten(plain, Rewriter(done=unmarked))
            return Routed(nest, plain.rewritten((*batch, rows, column), nest.inner, moves))
        if depth_range(nest):
            (group, *sides), (depth,) = nest.outer, nest.inner
            terms = {side: side.operands[1] for product in nest.contracts for side in product.operands}
            part = Axis(depth.name, _LENGTH)
            moves = {depth: part.index + _START, group: as_index(_NUMBER)}
            return Routed(
                nest, _rewritten(nest, Rewriter(done=terms)).rewritten(tuple(sides), (part,), moves)
            )
        return None

    def phase(self, name: str, part: str, arguments: Mapping[str, str], count: int) -> list[str]:
        """`part` multiplies for one route. It takes the phase's `count` arguments, and then `SYMBOLS`."""
        code = Writer(arguments)
        with code.block("auto advance = [&](Route& current)", tail="};"):
            self._next_range(code) if depth_range(self.whole) else self._next_rows(code)
        with code.block(
            "run_routes(team, advance, [&](const Route& current, const Team& sharers)", tail="});"
        ):
            given = [*(f"args[{at}]" for at in range(count)), "current.number", "current.range.begin"]
            code.line(f"const i64 own[] = {{{', '.join(given)}, size(current.range)}};")
            code.line(f"{part}(own, sharers);")
        return ['#include "driver/routes.h"', "", *code.phase(name)]

    def _next_rows(self, code: Writer) -> None:
        row, route = self.whole.outer[-2], route_of(self.whole.contracts[0])
        assert route is not None
        with code.block(f"auto route_of = [&](i64 {row.name}) -> i64", [row], tail="};"):
            code.line(f"return {Expressions(code, None).index(as_index(route))};")
        code.line("Range& rows = current.range;")
        code.line(f"if ((rows.begin = rows.end) >= {sizes.text(row.extent)}) return false;")
        code.line("current.number = route_of(rows.begin);")
        code.line(f"while (++rows.end < {sizes.text(row.extent)} && route_of(rows.end) == current.number);")
        code.line("return true;")

    def _next_range(self, code: Writer) -> None:
        group, bounds = self.whole.outer[0], depth_range(self.whole)
        assert bounds is not None
        code.line(f"if (++current.number >= {sizes.text(group.extent)}) return false;")
        with code.block("", [group]):
            code.line(f"const i64 {group.name} = current.number;")
            begin, end = map(Expressions(code, None).index, bounds)
            code.line(f"current.range = {{{begin}, greater(i64({begin}), i64({end}))}};")
        code.line("return true;")


def _rewritten(nest: Nest, rewriter: Rewriter) -> Nest:
    return Nest(nest.outer, nest.inner, (), tuple(store.rewritten(rewriter) for store in nest.stores))
