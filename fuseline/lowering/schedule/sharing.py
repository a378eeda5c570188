"""Gives one body to kernels that differ only in their symbols' names, or in where they start in a buffer.

before:  first(x): out[i] = x[i + 64] for i < s3     second(x): out[i] = x[i + 128] for i < s7
after:   both(x): out[i] = x[i + start0] for i < s0, launched with (s3, 64) and with (s7, 128)

So the layers of a model, and the steps of an unrolled loop, are built once.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sympy

from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer
from fuseline.ir.index import Index, as_index, combine
from fuseline.ir.kernels import THREADS, Body, Kernel, Store
from fuseline.ir.node import Node
from fuseline.ir.sizes import Size
from fuseline.ir.values import Load
from fuseline.target import Target

FEWEST_STEPS = 4  # fewer bodies that differ in their offsets keep them as constants
VECTOR_BYTES = 16  # a GPU loads so much at once from an address that it knows to be a multiple of this


@dataclass(frozen=True)
class Shared:
    """The body that a kernel runs, and what that body's symbols stand for in the kernel's graph."""

    body: Body
    meanings: Mapping[Size, Size]

    @cached_property
    def arguments(self) -> tuple[Size, ...]:
        by_name = {str(symbol): meaning for symbol, meaning in self.meanings.items()}
        return tuple(by_name[name] for name in self.body.symbols)

    def in_graph(self, size: Size) -> Size:
        """A size over the body's symbols, in terms of the graph's."""
        return _substituted(size, self.meanings)


def share_bodies(kernels: Sequence[Kernel], target: Target) -> dict[Kernel, Shared]:
    bodies = dict.fromkeys(kernel.body for kernel in kernels)
    renamed = {body: _with_canonical_symbols(body) for body in bodies}
    steps: defaultdict[Body, dict[Body, list[int]]] = defaultdict(dict)
    distinct = dict.fromkeys(shared.body for shared in renamed.values())
    alike = Counter(body.parameters for body in distinct)
    for body in distinct:
        # The emitter of row tiles moves their addresses itself.
        if alike[body.parameters] >= FEWEST_STEPS and not body.row_tiles:
            general, starts = _with_symbolic_starts(body, not target.is_cpu(body.parameters[0].device))
            steps[general][body] = starts
    moved: dict[Body, Shared] = {}
    for general, starts_of in steps.items():
        if len(starts_of) >= FEWEST_STEPS:
            moved |= _with_varying_starts(general, starts_of)
    for body, shared in renamed.items():
        if step := moved.get(shared.body):
            renamed[body] = Shared(step.body, {**shared.meanings, **step.meanings})
    return {kernel: renamed[kernel.body] for kernel in kernels}


def _with_canonical_symbols(body: Body) -> Shared:
    """Numbers the symbols from 0, in the order that the graph gave them."""
    held = (size for node in _nodes(body) for size in _fields(node) if isinstance(size, sympy.Expr))
    symbols = {symbol for size in held for symbol in size.free_symbols} - {THREADS}
    ordered = sorted(symbols, key=lambda symbol: (len(symbol.name), symbol.name))
    names = {
        old: sizes.symbol(f"s{at}", positive=bool(old.is_positive), nonnegative=bool(old.is_nonnegative))
        for at, old in enumerate(ordered)
    }
    return Shared(_with_sizes(body, names), {THREADS: THREADS, **{new: old for old, new in names.items()}})


def _with_symbolic_starts(body: Body, keeps_alignment: bool) -> tuple[Body, list[int]]:
    """Adds a symbol to all addresses of each parameter, for the least constant among them.

    It also gives the value of each parameter's symbol. The distances between addresses stay constants.
    """
    constants: dict[Buffer, list[int]] = {parameter: [] for parameter in body.parameters}
    for nest in body.phases:
        accesses: list[Load | Store] = [*nest.loads, *nest.stores]
        for access in accesses:
            constants[access.buffer].append(int(sympy.sympify(access.address.offset).as_coeff_Add()[0]))
    starts, shifts = [], {}
    for at, (parameter, found) in enumerate(constants.items()):
        unit = VECTOR_BYTES // parameter.dtype.itemsize if keeps_alignment else 1
        starts.append(max(min(found, default=0), 0) // unit)
        shifts[parameter] = unit * (_start(at) - starts[-1])

    def change(node: Any) -> Node:
        if isinstance(node, Load):
            return node.replaced(position=(node.address + shifts[node.buffer],))
        return node.replaced(address=node.address + shifts[node.buffer]) if isinstance(node, Store) else node

    return _rebuilt(body, lambda size: size, change), starts


def _with_varying_starts(general: Body, starts_of: Mapping[Body, list[int]]) -> dict[Body, Shared]:
    """Makes constants again of the starts that all these bodies agree on, and one symbol of equal starts."""
    columns = list(zip(*starts_of.values(), strict=True))
    simpler = {
        _start(at): values[0] if len(set(values)) == 1 else _start(columns.index(values))
        for at, values in enumerate(columns)
    }
    common = _with_sizes(general, simpler)
    return {
        body: Shared(common, {_start(at): value for at, value in enumerate(starts)})
        for body, starts in starts_of.items()
    }


def _start(at: int) -> Size:
    return sizes.symbol(f"start{at}", nonnegative=True)


def _with_sizes(body: Body, meanings: Mapping[Size, Size]) -> Body:
    if all(symbol == meaning for symbol, meaning in meanings.items()):
        return body
    return _rebuilt(body, lambda size: _substituted(size, meanings), lambda node: node)


def _substituted(size: Size, meanings: Mapping[Size, Size]) -> Size:
    if isinstance(size, int):
        return size
    used = {symbol: sympy.sympify(meanings[symbol]) for symbol in size.free_symbols & meanings.keys()}
    return sizes.normal(size.xreplace(used))


def _rebuilt(body: Body, change_size: Callable[[Size], Size], change_node: Callable[[Any], Node]) -> Body:
    """Unlike `Rewriter`, this simplifies nothing, and so keeps every choice that the passes recorded."""
    done: dict[Node, Any] = {}

    def field(item: Any) -> Any:
        if type(item) is tuple:
            return tuple(map(field, item))
        if isinstance(item, Node):
            return done[item]
        return change_size(item) if isinstance(item, sympy.Expr) else item

    for node in _nodes(body):
        new = type(node)(*(field(getattr(node, name)) for name in type(node).__match_args__))
        if isinstance(new, Index) and new is not node:  # the order of its terms depends on the names
            new = combine(((as_index(atom), factor) for atom, factor in new.terms), new.offset)
        done[node] = change_node(new)
    return done[body]


def _nodes(root: Node) -> list[Node]:
    """Each node under the root once, after those that it holds."""
    order: dict[Node, None] = {}
    stack = [root]
    while stack:
        held = () if stack[-1] in order else _fields(stack[-1])
        if waiting := [item for item in held if isinstance(item, Node) and item not in order]:
            stack += reversed(waiting)
        else:
            order[stack.pop()] = None
    return list(order)


def _fields(holder: Node | tuple[Any, ...]) -> Iterator[Any]:
    """A node's fields, with tuples taken apart."""
    names = () if isinstance(holder, tuple) else type(holder).__match_args__
    for item in holder if isinstance(holder, tuple) else (getattr(holder, name) for name in names):
        yield from _fields(item) if type(item) is tuple else (item,)
