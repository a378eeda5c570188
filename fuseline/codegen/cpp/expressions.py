"""Values and stores as C++ statements, each in the outermost block that can compute it.

A value is a vector if it varies from lane to lane, and a plain scalar if not.
"""

import math
from dataclasses import dataclass, field, replace

import torch

from fuseline.codegen.cpp.idioms import idiom
from fuseline.codegen.cpp.lanes import Lanes
from fuseline.codegen.cpp.writer import ELEMENT_TYPES, Local, Writer
from fuseline.ir import sizes
from fuseline.ir.index import (
    ZERO,
    Atom,
    Axis,
    Index,
    Indirect,
    Quotient,
    Remainder,
    as_index,
    combine,
    substitute,
)
from fuseline.ir.kernels import PARTIAL_SUM, THREADS, Store
from fuseline.ir.printer import sum_text
from fuseline.ir.rewrite import can_fault, walk
from fuseline.ir.scalar_ops import HALVES, SCALAR_OPS, widened
from fuseline.ir.values import Const, IndexValue, Load, Op, Scan, Value, uncast

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "bit_and": "&", "bit_or": "|", "bit_xor": "^"}
_PREFIXES = {"neg": "-", "bit_not": "~"}
_LARGEST_TEST_STEP = 1 << 20
_LONG_SERIES = 12  # terms


@dataclass
class Expressions:
    code: Writer
    lanes: Lanes | None
    # Values that the loops around provide, as C++ for the innermost block: kept rows and tiles.
    provided: dict[Value, str] = field(default_factory=dict)
    scans: dict[Scan, str] = field(default_factory=dict)  # the variable with each one's state
    least_depth: int = 0  # nothing is computed further out

    @property
    def count(self) -> int:
        return self.lanes.count if self.lanes else 1

    def value(self, root: Value) -> Local:
        computed = _Either(self.code, self.provided)
        while len(pending := walk([root], computed)) > _LONG_SERIES:
            if (choice := next(filter(self._has_long_tail, reversed(pending)), None)) is None:
                break
            self._choose_lazily(choice)
        for value in pending:
            local = self._computed(value)
            self.code.blocks[local.depth].locals[value] = local
        if (known := self.code.find(root)) is not None:
            return known
        fetched = self.code.blocks[-1].locals[root] = self.declare(
            "value", self.provided[root], True, self.code.depth
        )
        return fetched

    def vector(self, value: Value) -> str:
        return self._spread(self.value(value))

    def declare(self, stem: str, text: str, is_vector: bool, depth: int) -> Local:
        name = self.code.fresh(stem)
        self.code.line(f"const auto {name} = {text};", depth)
        return Local(name, is_vector, depth)

    def index(self, index: Index) -> str:
        """The index of one lane, in terms of `lane`."""
        return sum_text(self.lanes.split(index) if self.lanes else index, self._atom)

    def first_lane(self, index: Index) -> str:
        if self.lanes:
            index = substitute(self.lanes.split(index), {self.lanes.lane: ZERO})
        return sum_text(index, self._atom)

    def store(self, store: Store, in_lanes: bool) -> None:
        """Writes one element, or with `in_lanes` one for each lane."""
        name, value = store.buffer.name, self.value(store.value)
        is_contiguous = in_lanes and self._step(store.address) == 1
        address = (
            f"{name} + ({self.first_lane(store.address) if is_contiguous else self.index(store.address)})"
        )
        live = ", live" if is_contiguous else ""
        element = self._spread(value) if is_contiguous else "element" if in_lanes else value.text
        if store.combiner and store.combiner != PARTIAL_SUM:
            old = f"load<{self.count if is_contiguous else 1}>({address}{live})"
            element = (
                f"cast<{ELEMENT_TYPES[store.buffer.dtype]}>({store.combiner.title()}::of({old}, {element}))"
            )
        statement = f"store({address}, {element}{live});"
        if store.combiner == PARTIAL_SUM:
            statement = (
                f"add_partial_sum({address} + team.index * {partial_sums_width(store)}, {element}{live});"
            )
        if in_lanes and not is_contiguous:
            statement = (
                f"scatter({self._spread(value)}, live, [&](int lane, auto element) {{ {statement} }});"
            )
        self.code.line(f"if (!faults) {statement}" if store.address.indirects else statement)

    def _has_long_tail(self, value: Value) -> bool:
        """Whether it is a choice whose second side alone sums a long series, as for a function's far end."""
        if not (isinstance(value, Op) and value.name == "where" and self.lanes and value.args[2].operands):
            return False
        if self.lanes.axis not in value.axes or self.code.depth_binding(value.axes) < self.code.depth:
            return False
        own = set(walk(value.args[2:], _Either(self.code, self.provided)))
        if not _is_long_series(own):
            return False
        own -= set(walk(value.args[:2]))
        return (
            _is_long_series(own) and all(isinstance(step, Op | Const) for step in own) and not can_fault(own)
        )

    def _choose_lazily(self, choice: Value) -> None:
        (test, then, otherwise), code = choice.operands, self.code
        name, arguments = code.fresh("where"), f"{self.value(test).text}, {self.vector(then)}"
        with code.block(f"const auto {name} = where_lazily({arguments}, [&]() FL_LAMBDA", tail="});"):
            code.line(f"return {replace(self, least_depth=code.depth).vector(otherwise)};")
        code.blocks[-1].locals[choice] = Local(name, True, code.depth)

    def _computed(self, value: Value) -> Local:
        if isinstance(value, Const):
            return Local(literal(value), False, 0)
        args = [self.value(operand) for operand in value.operands]
        own_axes = frozenset().union(*(index.axes for index in value.indices))
        depth = max([self.least_depth, self.code.depth_binding(own_axes), *(arg.depth for arg in args)])
        if isinstance(value, Load):
            return self._load(value, depth)
        if isinstance(value, IndexValue):
            return (
                self._test(value.index, depth) if value.dtype == torch.bool else self._position(value, depth)
            )
        if isinstance(value, Scan):
            return self.declare(
                "running", f"{self.scans[value]}.take({self._spread(args[0])}, live)", True, self.code.depth
            )
        assert isinstance(value, Op)
        if value.name == "after":
            return Local(args[-1].text, args[-1].is_vector, depth)
        if shorter := idiom(value):
            value, args = shorter, [self.value(operand) for operand in shorter.args]
        is_vector = any(arg.is_vector for arg in args)
        texts = [self._spread(arg) if is_vector else arg.text for arg in args]
        if value.name == "where" and not args[0].is_vector:
            texts[0] = args[0].text
        return self.declare(value.name, _op_text(value, texts, is_vector), is_vector, depth)

    def _load(self, load: Load, depth: int) -> Local:
        name, step = load.buffer.name, self._step(load.address)
        tests = [self.value(IndexValue(torch.bool, index)) for index in load.guard]
        masks = [test.text for test in tests if test.is_vector]
        live, is_vector = " & ".join(["live", *masks]), step != 0 or bool(masks)
        if not is_vector:
            text = f"load<1>({name} + ({self.index(load.address)}))"
        elif step == 1:
            text = f"load<{self.count}>({name} + ({self.first_lane(load.address)}), {live})"
        elif self.lanes and self.lanes.is_shuffled(step):
            text = f"load_stepping<{self.count}, {step}>({name} + ({self.first_lane(load.address)}), {live})"
        else:
            text = self._lane_by_lane(load.dtype, live, f"{name}[{self.index(load.address)}]")
            if any(self._checked(atom).is_vector for atom in load.address.indirects):
                text = text if masks else self._looked_up(load, text)
            elif step is None:
                text = self._between_wraps(load, live, text)
        if conditions := [test.text for test in tests if not test.is_vector]:
            nothing = f"Register<{ELEMENT_TYPES[load.dtype]}, {self.count if is_vector else 1}>{{}}"
            text = f"{' && '.join(conditions)} ? {text} : {nothing}"
        return self.declare(name, text, is_vector, depth)

    def _looked_up(self, load: Load, otherwise: str) -> str:
        """A load whose lanes differ only in their indices from data, which then add up in a vector."""
        terms = [
            (atom, factor)
            for atom, factor in load.address.terms
            if isinstance(atom, Indirect) and self._checked(atom).is_vector and sizes.at_most(1, factor)
        ]
        varying = combine((as_index(atom), factor) for atom, factor in terms)
        if self._step(start := load.address - varying) != 0 or varying.bounds is None:
            return otherwise
        size, places = sizes.normal(varying.bounds[1] + 1), self._checked(terms[0][0]).text
        fits = True
        if [factor for _, factor in terms] != [1]:
            products = (
                f"convert<i32>({self._checked(atom).text}) * i32({sizes.text(by)})" for atom, by in terms
            )
            places, fits = " + ".join(products), sizes.at_most(size, 2**31)
        text = f"look_up({load.buffer.name} + ({self.first_lane(start)}), {places}, {sizes.text(size)}, live)"
        if len(terms) > 1:  # points in a plane seldom lie in one row
            text = f"gather_at({load.buffer.name} + ({self.first_lane(start)}), {places})"
        return text if fits else f"({sizes.text(size)} <= {2**31} ? {text} : {otherwise})"

    def _between_wraps(self, load: Load, live: str, otherwise: str) -> str:
        """A load at a divided address, as after `roll`, whose lanes are mostly neighbours, or equal."""
        assert self.lanes is not None
        between = self.lanes.step_between_wraps(load.address)
        if between is None or between[0] not in ((1,) if load.guard else (0, 1)):
            return otherwise
        address = f"{load.buffer.name} + ({self.first_lane(load.address)})"
        text = (
            f"load<{self.count}>({address}, {live})"
            if between[0]
            else f"splat<{self.count}>(load<1>({address}))"
        )
        ends = (
            (dividend % divisor + step * (self.count - 1), divisor) for dividend, step, divisor in between[1]
        )
        tests = (f"u64({self.first_lane(end)}) < u64({sizes.text(divisor)})" for end, divisor in ends)
        return f"(__builtin_expect({' && '.join(tests)}, 1) ? {text} : {otherwise})"

    def _position(self, value: IndexValue, depth: int) -> Local:
        step, element = self._step(value.index), ELEMENT_TYPES[value.dtype]
        if step is None:
            text = self._lane_by_lane(value.dtype, "All{}", self.index(value.index))
        else:
            text = f"{element}({self.first_lane(value.index)})"
            text += f" + {element}({sizes.text(step)}) * iota<{element}, {self.count}>()" if step != 0 else ""
        return self.declare("position", text, step != 0, depth)

    def _test(self, index: Index, depth: int) -> Local:
        step, by_vector = self._step(index), index // self.count
        if step == 0 or self._step(by_vector) == 0:  # all lanes agree; dividing keeps the sign
            text = f"-i32({self.index(index if step == 0 else by_vector)} >= 0)"
            return self.declare("inside", text, False, depth)
        if isinstance(step, int) and abs(step) <= _LARGEST_TEST_STEP:
            text = f"at_least_zero<{self.count}>({self.first_lane(index)}, {step})"
        else:
            text = self._lane_by_lane(torch.int32, "All{}", f"-i32({self.index(index)} >= 0)")
        return self.declare("inside", text, True, depth)

    def _lane_by_lane(self, dtype: torch.dtype, live: str, element: str) -> str:
        function = f"[&](int lane) FL_LAMBDA {{ return {element}; }}"
        return f"gather<{ELEMENT_TYPES[dtype]}, {self.count}>({live}, {function})"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Axis):
            return atom.name
        if isinstance(atom, Indirect):
            local = self._checked(atom)
            text = f"{local.text}[lane]" if local.is_vector else local.text
            return text if atom.value.dtype == torch.int64 else f"i64({text})"
        dividend, divisor = sum_text(atom.dividend, self._atom), sizes.text(atom.divisor)
        is_near = isinstance(atom, Remainder) and (atom.dividend + atom.divisor).within(3 * atom.divisor)
        if is_near and not (isinstance(atom.divisor, int) and atom.dividend.is_nonnegative):
            return f"wrapped({dividend}, {divisor})"
        if atom.dividend.is_nonnegative:
            return f"i64(u64({dividend}) {'/' if isinstance(atom, Quotient) else '%'} {divisor})"
        return f"{'floor_div' if isinstance(atom, Quotient) else 'floor_mod'}({dividend}, {divisor})"

    def _checked(self, atom: Indirect) -> Local:
        if (known := self.code.find(atom)) is not None:
            return known
        value = self.value(atom.value)
        live = "live" if value.is_vector else "All{}"
        text = f"checked<{str(atom.wraps).lower()}>({value.text}, {sizes.text(atom.bound)}, {live}, faults)"
        local = self.code.blocks[value.depth].locals[atom] = self.declare(
            "index", text, value.is_vector, value.depth
        )
        return local

    def _step(self, index: Index) -> sizes.Size | None:
        if any(self._checked(atom).is_vector for atom in index.indirects):
            return None
        return self.lanes.direct_step(index) if self.lanes else 0

    def _spread(self, local: Local) -> str:
        return local.text if local.is_vector else f"splat<{self.count}>({local.text})"


@dataclass(frozen=True)
class _Either:
    code: Writer
    provided: dict[Value, str]

    def __contains__(self, value: object) -> bool:
        return value in self.provided or value in self.code


def _is_long_series(steps: set[Value]) -> bool:
    return sum(isinstance(step, Op) and step.name == "muladd" for step in steps) >= _LONG_SERIES


def partial_sums_width(store: Store) -> str:
    return sizes.text(sizes.exact_quotient(store.buffer.span, THREADS))


def literal(constant: Const) -> str:
    number, register = constant.number, ELEMENT_TYPES[widened(constant.dtype)]
    if isinstance(number, bool):
        return f"i32({-number})"
    if isinstance(number, int):
        return f"{register}({number})" if abs(number) < 2**63 else f"i64({-number}ull)"
    if not math.isfinite(number):
        sign = "-" if number < 0 else ""
        return (
            f"{register}({sign}__builtin_inf())" if math.isinf(number) else f'{register}(__builtin_nan(""))'
        )
    return f"{register}({number!r})"


def _is_within_a_byte(value: Value) -> bool:
    """Whether it is a byte, or the difference of two, as a weight's code less its zero point is."""
    terms = value.args if isinstance(value, Op) and value.name == "sub" else (value,)
    return {_source_type(term) for term in terms} in ({torch.int8}, {torch.uint8})


def _source_type(value: Value) -> torch.dtype:
    """Its type before any conversions to floating point."""
    while value.dtype.is_floating_point and uncast(value) is not value:
        value = uncast(value)
    return value.dtype


def _op_text(op: Op, args: list[str], is_vector: bool) -> str:
    if op.name in _OPERATORS:
        return f"{args[0]} {_OPERATORS[op.name]} {args[1]}"
    if op.name in _PREFIXES:
        return f"{_PREFIXES[op.name]}{args[0]}"
    if op.name == "cast" and op.dtype in HALVES and _is_within_a_byte(op.args[0]):
        return f"cast<f32>({args[0]})"  # there is nothing to round
    if op.name == "cast":
        return f"cast<{ELEMENT_TYPES[op.dtype]}>({args[0]}{' & 1' if op.args[0].dtype == torch.bool else ''})"
    if op.name in SCALAR_OPS and SCALAR_OPS[op.name].can_fault:
        args = [*args, "live" if is_vector else "All{}", "faults"]
    return f"{op.name}({', '.join(args)})"
