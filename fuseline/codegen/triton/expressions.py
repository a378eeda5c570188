"""Values and stores as Triton statements over one tile.

A value has length 1, or no dimension at all, along the axes that it does not vary with.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer
from fuseline.ir.index import Atom, Axis, Index, Indirect, Quotient
from fuseline.ir.kernels import Store
from fuseline.ir.printer import sum_text
from fuseline.ir.rewrite import walk
from fuseline.ir.scalar_ops import FLOATS, HALVES, INTEGERS, SCALAR_OPS
from fuseline.ir.values import Const, IndexValue, Load, Op, Value

DOWN, ACROSS = "[:, None]", "[None, :]"  # the two ways in which an axis can run through a tile
_ALL = "tl.full([], 1, tl.int1)"  # Triton takes no Python bool for a mask

_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "bit_and": "&", "bit_or": "|", "bit_xor": "^"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<="},
}
_DIVISIONS = {"quotient": "//", "remainder": "%"}  # Triton's round toward zero
# Every other function is libdevice's, as in eager's kernels: Triton's own are approximations.
_FUNCTIONS = {
    **{"where": "tl.where", "muladd": "tl.fma", "abs": "tl.abs", "floor": "tl.floor", "ceil": "tl.ceil"},
    **{name: f"fl.{name}" for name in ("maximum", "minimum", "power", "shift_left", "shift_right")},
    "random_bits": "fl.random_bits",
    "round": "libdevice.nearbyint",
}


class Expressions:
    """The body of one function."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.known: dict[Any, str] = {}  # the names of values and of atoms
        self._masks: dict[Axis, str] = {}  # of the axes whose last block overhangs
        self._names: Counter[str] = Counter()
        self._read: set[Buffer] = set()
        self._indent = ""

    def line(self, text: str) -> None:
        self.lines.append(self._indent + text)

    def declare(self, stem: str, text: str) -> str:
        name = f"{stem}_{self._names[stem]}"
        self._names[stem] += 1
        self.line(f"{name} = {text}")
        return name

    def bind(self, axis: Axis, block: str, length: str, orientation: str, *, overhangs: bool) -> None:
        """Makes an axis run through a block, along one dimension of the tile."""
        self.line(f"{axis.name} = fl.positions({block}, {length}, INDEX){orientation}")
        if overhangs:
            self._masks[axis] = f"{axis.name}_live"
            self.line(f"{self._masks[axis]} = {axis.name} < {sizes.text(axis.extent)}")

    @contextmanager
    def loop(
        self, axes: Sequence[Axis], length: str, roots: Iterable[Value], bounds: str = ""
    ) -> Iterator[None]:
        """`step` counts the blocks of equally long axes. What does not vary with them is computed first.

        `bounds` are the arguments of `range`, if the loop takes only some of the blocks.
        """
        for value in walk(roots, self.known):
            if value.axes.isdisjoint(axes) and not isinstance(value, Const):
                self.value(value)
        bounds = bounds or f"ceil_div({sizes.text(axes[0].extent)}, {length})"
        with self.block(f"for step in range({bounds})"):
            yield

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        """An indented block. Values that are computed inside it are not known after it."""
        outside = dict(self.known)
        self.line(f"{head}:")
        self._indent += "    "
        yield
        self._indent, self.known = self._indent[:-4], outside

    def live(self, axes: Iterable[Axis], guard: Sequence[Index] = ()) -> str | None:
        """Which elements of the tile exist, if not all."""
        tests = sorted(self._masks[axis] for axis in axes if axis in self._masks)
        return " & ".join(tests + [f"({self._test(index)})" for index in guard]) or None

    def value(self, root: Value) -> str:
        for value in walk([root], self.known):
            if value is root or not isinstance(value, Const):  # other constants may become literals
                self.known[value] = self._computed(value)
        return self.known[root]

    def filled(self, value: Value, axes: Iterable[Axis], shape: str) -> str:
        """The value over a whole tile."""
        text = self.value(value)
        return text if value.axes.issuperset(axes) else f"tl.broadcast_to({text}, {shape})"

    def index(self, index: Index) -> str:
        return sum_text(index, self._atom)

    def load(self, load: Load, *, pads: bool = False) -> str:
        """Masked elements are zero with `pads`, and under a guard, as they may be checked as indices."""
        self._read.add(load.buffer)
        live = self.live(load.axes, load.guard)
        pointer = self._pointer(load.buffer.name, load.address)
        if live and not load.address.axes.issuperset(load.axes):  # a guard varies where the address does not
            pointer = f"tl.broadcast({pointer}, {live})[0]"
        padding = ", other=0" if pads or load.guard else ""
        return self.declare(load.buffer.name, f"tl.load({pointer}{f', {live}{padding}' if live else ''})")

    def store(self, stores: Sequence[Store], axes: Sequence[Axis], shape: str, *, atomic: bool) -> None:
        """Writes at each point of these axes. Values come first, as a store may overwrite their inputs."""
        values = [self.value(store.value) for store in stores]
        pointers = [self._pointer(store.buffer.name, store.address) for store in stores]
        if any(store.buffer in self._read for store in stores):
            self.line("tl.debug_barrier()  # several threads may read what one of them overwrites")
        live = self.live(axes)
        mask = f", {live}" if live else ""
        for store, value, pointer in zip(stores, values, pointers, strict=True):
            if not store.address.axes.issuperset(axes):
                pointer = f"tl.broadcast_to({pointer}, {shape})"
            if store.combiner and atomic:
                self.line(f"fl.atomic_{store.combiner}({pointer}, {value}, {live or _ALL})")
                continue
            if store.combiner:
                old, dtype = self.declare("old", f"tl.load({pointer}{mask})"), store.buffer.dtype
                if dtype in HALVES:
                    old, value = f"{old}.to(tl.float32)", f"{value}.to(tl.float32)"
                value = f"fl.{store.combiner}({old}, {value}).to({type_text(dtype)})"
            self.line(f"tl.store({pointer}, {value}{mask})")

    def _test(self, index: Index) -> str:
        """Tests `index >= 0`. Triton vectorizes a masked access only if the left side rises."""
        varying = index - index.offset
        if varying.terms and all(sizes.at_most(factor, 0) for _, factor in varying.terms):
            return f"{self.index(varying * -1)} < {sizes.text(sizes.normal(index.offset + 1))}"
        return f"{self.index(index)} >= 0"

    def _pointer(self, name: str, address: Index) -> str:
        offset = self.index(address)
        return f"{name} + {offset if offset.isidentifier() or offset.isdigit() else f'({offset})'}"

    def _computed(self, value: Value) -> str:
        if isinstance(value, Const):
            return self.declare("constant", constant_text(value, "()"))
        if isinstance(value, Load):
            return self.load(value)
        if isinstance(value, IndexValue):
            if value.dtype == torch.bool:
                return self.declare("inside", self._test(value.index))
            return self.declare("position", f"tl.cast({self.index(value.index)}, {type_text(value.dtype)})")
        assert isinstance(value, Op)
        if value.name == "after":
            return self.value(value.args[-1])
        return self.declare(value.name, self._op_text(value))

    def _op_text(self, op: Op) -> str:
        name, last = op.name, op.args[-1]
        if name in _OPERATORS:
            return f" {_OPERATORS[name]} ".join(self._weakly_typed(op.args))
        is_position = isinstance(op.args[0], IndexValue) and op.args[0].index.is_nonnegative
        if name in _DIVISIONS and is_position and isinstance(last, Const) and last.number > 0:
            return f" {_DIVISIONS[name]} ".join(self._weakly_typed(op.args))
        args = [self.value(arg) for arg in op.args]
        if name == "cast":
            return args[0] + "".join(f".to({type_text(dtype)})" for dtype in _casts(last.dtype, op.dtype))
        if name == "bitcast":
            return f"{args[0]}.to({type_text(op.dtype)}, bitcast=True)"
        if name == "bit_not":
            return f"~{args[0]}"
        if name == "neg":  # before 3.8 Triton subtracts from zero, which loses the sign of a zero
            return f"{args[0]} * -1.0" if op.dtype in FLOATS else f"-{args[0]}"
        if name in ("div", "sqrt"):  # for float32, the plain ones are not correctly rounded
            if op.dtype == torch.float32:
                return f"tl.{name}_rn({', '.join(args)})"
            return " / ".join(args) if name == "div" else f"libdevice.sqrt({args[0]})"
        if name == "recurrence":  # a degree that was not loaded could be huge
            return f"fl.recurrence({', '.join(args)}, {self.live(op.axes) or _ALL})"
        if name != "where" and SCALAR_OPS[name].can_fault:
            return f"fl.{name}({', '.join(args)}, {self.live(last.axes) or _ALL})"
        return f"{_FUNCTIONS.get(name, f'libdevice.{name}')}({', '.join(args)})"

    def _weakly_typed(self, args: Sequence[Value]) -> list[str]:
        """An operator's operands. Beside a tensor, a number can stand as it is if Triton reads it exactly."""
        has_tensor = not all(isinstance(arg, Const) for arg in args)
        return [
            repr(arg.number) if has_tensor and isinstance(arg, Const) and _is_plain(arg) else self.value(arg)
            for arg in args
        ]

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Axis):
            return atom.name
        if atom in self.known:
            return self.known[atom]
        if isinstance(atom, Indirect):
            arguments = f"{self.value(atom.value)}, {sizes.text(atom.bound)}"
            text = f"fl.checked({arguments}, {self.live(atom.value.axes) or _ALL}, {atom.wraps}, INDEX)"
        else:
            dividend, divisor = self.index(atom.dividend), sizes.text(atom.divisor)
            if atom.dividend.is_nonnegative:
                dividend = dividend if dividend.isidentifier() else f"({dividend})"
                text = f"{dividend} {'//' if isinstance(atom, Quotient) else '%'} {divisor}"
            else:
                if not atom.dividend.terms:  # a literal has no type
                    dividend = f"tl.cast({dividend}, INDEX)"
                text = f"fl.floor_{'div' if isinstance(atom, Quotient) else 'mod'}({dividend}, {divisor})"
        self.known[atom] = self.declare("index", text)
        return self.known[atom]


def type_text(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch.", "tl.")


def constant_text(constant: Const, shape: str) -> str:
    number, dtype = constant.number, constant.dtype
    if number == 0 and math.copysign(1, number) < 0:  # Triton would write any zero as +0
        text, made = f"tl.full({shape}, -2**31, tl.int32).to(tl.float32, bitcast=True)", torch.float32
    else:
        made = torch.float32 if dtype in HALVES else dtype
        literal = repr(number) if math.isfinite(number) else f'float("{number}")'
        text = f"tl.full({shape}, {literal}, {type_text(made)})"
    return text if made == dtype else f"{text}.to({type_text(dtype)})"


def _is_plain(constant: Const) -> bool:
    if constant.dtype == torch.float32:
        return constant.bits == 0 or torch.finfo(torch.float32).tiny <= abs(constant.number) < math.inf
    return constant.dtype in INTEGERS and abs(constant.number) < 2**31


def _casts(source: torch.dtype, target: torch.dtype) -> tuple[torch.dtype, ...]:
    """The types that eager converts through."""
    if target in HALVES and source != torch.float32:
        return torch.float32, target
    if source.is_floating_point and target in (torch.uint8, torch.int8, torch.int16):
        return torch.int64 if target == torch.uint8 else torch.int32, target
    return (target,)
