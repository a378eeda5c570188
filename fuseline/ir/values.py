"""Values: typed scalar expressions over axes, and the constructors that keep them simplified.

No simplification changes a result: floating-point arithmetic is never reordered or dropped.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache, reduce
from typing import Literal

import torch

from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer
from fuseline.ir.formats import Format, GroupFormat
from fuseline.ir.index import Axis, Index, Indirect, as_index
from fuseline.ir.node import Node
from fuseline.ir.scalar_ops import FLOATS, HALVES, INTEGERS, SCALAR_OPS, identity
from fuseline.ir.sizes import Size

Number = bool | int | float
Role = Literal["sample", "group", "phase", "position", "tap", "source", "target"]  # see `convolution.Roles`
SortMethod = Literal["stable", "unstable", "top", "unsorted_top", "last"]


class Value(Node):
    dtype: torch.dtype

    @property
    def indices(self) -> tuple[Index, ...]:
        """The indices that this node itself holds."""
        return ()

    @cached_property
    def operands(self) -> tuple[Value, ...]:
        """The values that this one is computed from, including those inside its indices."""
        return tuple(atom.value for index in self.indices for atom in index.indirects)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        """The axes that this value varies with."""
        return frozenset().union(
            *(part.axes for part in self.indices), *(part.axes for part in self.operands)
        )

    def __post_init__(self) -> None:
        _ = self.axes  # computed bottom-up, so that a deep expression never recurses

    def __add__(self, other: Value | Number) -> Value:
        return op("add", self, other)

    def __radd__(self, other: Number) -> Value:
        return op("add", other, self)

    def __sub__(self, other: Value | Number) -> Value:
        return op("sub", self, other)

    def __rsub__(self, other: Number) -> Value:
        return op("sub", other, self)

    def __mul__(self, other: Value | Number) -> Value:
        return op("mul", self, other)

    def __rmul__(self, other: Number) -> Value:
        return op("mul", other, self)

    def __truediv__(self, other: Value | Number) -> Value:
        return op("div", self, other)

    def __rtruediv__(self, other: Number) -> Value:
        return op("div", other, self)

    def __neg__(self) -> Value:
        return op("neg", self)

    def __and__(self, other: Value | Number) -> Value:
        return op("bit_and", self, other)

    def __or__(self, other: Value | Number) -> Value:
        return op("bit_or", self, other)

    def __invert__(self) -> Value:
        return op("bit_not", self)

    def __lt__(self, other: Value | Number) -> Value:
        return op("lt", self, other)

    def __le__(self, other: Value | Number) -> Value:
        return op("le", self, other)

    def __gt__(self, other: Value | Number) -> Value:
        return op("lt", other, self)

    def __ge__(self, other: Value | Number) -> Value:
        return op("le", other, self)


class Const(Value):
    bits: int  # of the number as a float64, for floats: Python equates 0.0 with -0.0

    @property
    def number(self) -> Number:
        if self.dtype.is_floating_point:
            return struct.unpack("d", struct.pack("q", self.bits))[0]
        return bool(self.bits) if self.dtype == torch.bool else self.bits


class IndexValue(Value):
    """An index as an integer; as a bool, whether the index is at least zero."""

    index: Index

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.index,)


class Load(Value):
    """An element of a buffer. Where an index of `guard` is negative, nothing is read and it is arbitrary."""

    buffer: Buffer
    position: tuple[Index, ...]
    guard: tuple[Index, ...]

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.position + self.guard

    @cached_property
    def address(self) -> Index:
        return self.buffer.address(self.position)

    def from_buffer(self, buffer: Buffer) -> Load:
        """The same element of another buffer."""
        return Load(self.dtype, buffer, self.position, self.guard)


class Op(Value):
    """One of SCALAR_OPS, `where`, `cast`, or `after`: its last operand, once the others are computed."""

    name: str
    args: tuple[Value, ...]

    @cached_property
    def operands(self) -> tuple[Value, ...]:
        return self.args


class _Combining(Value):
    combiner: str
    over: tuple[Axis, ...]
    body: Value

    @cached_property
    def operands(self) -> tuple[Value, ...]:
        return (self.body,)


class Reduce(_Combining):
    """`body` combined over all points of `over`, in any order."""

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return self.body.axes.difference(self.over)


class Scan(_Combining):
    """`body` combined over the points of `over` in row-major order, up to and including this one."""

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return self.body.axes.union(self.over)


class Sort(Value):
    """At each point of `over`, the position of the `body` that sorting puts there. NaN is greatest.

    Only the first `count` points have a meaning. The method says where equal keys go: "stable" keeps their
    order, "unstable" is eager's `sort`, and "top" and "unsorted_top" are eager's `topk`. "last" is its
    `kthvalue`, and gives a meaning to the last of those points alone.
    """

    over: tuple[Axis, ...]
    body: Value
    count: Index  # a size
    is_descending: bool
    method: SortMethod

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.count,)

    @cached_property
    def operands(self) -> tuple[Value, ...]:
        return (self.body,)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return self.body.axes.union(self.over)


class Contract(Value):
    """The sum of `left * right` over `over`: a matrix product, or with several axes a convolution.

    Of the last two axes around it, `left` varies only with the first (the row) and `right` only
    with the second (the column). Any axes before them are the batch.

    One of type int32 is exact, and the values of its operands fit int8.

    The fields after `right` record what earlier steps know or have chosen. None changes its meaning.
    """

    over: tuple[Axis, ...]
    left: Value
    right: Value
    roles: tuple[Role, ...] = ()  # of a convolution: one for each axis around it, then for each of `over`
    left_format: Format | None = None
    right_format: Format | GroupFormat | None = None
    # "winograd" is for small filters of stride 1. "rounded" may round blocks of both operands to 16 bits.
    # "pairs" is for operands of bfloat16 with an even depth.
    algorithm: Literal["matmul", "winograd", "rounded", "pairs"] = "matmul"
    is_routed: bool = False  # `right` also varies with the row, by an index from data (see ir/routing.py)

    @cached_property
    def operands(self) -> tuple[Value, ...]:
        return (self.left, self.right)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return (self.left.axes | self.right.axes).difference(self.over)

    @property
    def factor_type(self) -> torch.dtype:
        """The narrowest type that is sure to hold its operands."""
        return torch.int8 if self.dtype == torch.int32 else self.dtype

    @property
    def formats(self) -> tuple[Format | None, Format | GroupFormat | None]:
        return self.left_format, self.right_format


class Dot(Contract):
    """A product inside an `Attend`: `left` varies with the row, `right` with the key. `over` is its own."""


class Attend(Value):
    """The sum of `weight * factor * value` over the one axis of `over`, the key.

    Of the last two axes around it, `score` and `factor` vary only with the row, and `value` only with
    the column. They hold the `Dot`s, which are never stored. By `kind`, the weights are:

    - "softmax": the softmax of the scores;
    - "safe_softmax": the same, but zero in a row whose scores are all -inf;
    - "exp": exp(score), for scores that are normalized already.

    Two more kinds are instead statistics of a row of scores: its "peak", or 0 if that is -inf, and its
    "total", the sum of exp(score - peak).
    """

    kind: str
    over: tuple[Axis, ...]
    score: Value
    factor: Value
    value: Value

    @cached_property
    def operands(self) -> tuple[Value, ...]:
        return (self.score, self.factor, self.value)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return (self.score.axes | self.factor.axes | self.value.axes).difference(self.over)

    @property
    def is_statistic(self) -> bool:
        return self.kind in ("peak", "total")


Aggregate = Reduce | Scan | Sort | Contract | Attend


def const(number: Number, dtype: torch.dtype) -> Value:
    """The number as PyTorch would convert it to this type."""
    if isinstance(number, float) or (dtype.is_floating_point and number >= 2**63):
        return _converted(torch.float64, struct.pack("d", number), dtype)
    return _converted(torch.int64, (number % 2**64).to_bytes(8, "little"), dtype)


def reduced_axes(value: Value) -> tuple[Axis, ...]:
    return value.over if isinstance(value, Reduce) else ()


def neutral(aggregate: Reduce | Scan) -> Const:
    """The value that a reduction or a scan starts from."""
    start = const(identity(aggregate.combiner, aggregate.dtype), aggregate.dtype)
    assert isinstance(start, Const)
    return start


@lru_cache(maxsize=1 << 12)
def _converted(source: torch.dtype, data: bytes, dtype: torch.dtype) -> Const:
    number = torch.frombuffer(bytearray(data), dtype=source).to(dtype).item()
    return Const(
        dtype, struct.unpack("q", struct.pack("d", number))[0] if dtype.is_floating_point else int(number)
    )


def index_value(index: Index | Axis | Size, dtype: torch.dtype = torch.int64) -> Value:
    index = as_index(index)
    if not index.terms and isinstance(index.offset, int):
        return const(index.offset, dtype)
    if dtype in INTEGERS:
        return IndexValue(dtype, index)
    # Twice as many 32-bit lanes fit in a vector.
    carrier = torch.int32 if (index + 2**31).within(2**32) else torch.int64
    return Op(dtype, "cast", (IndexValue(carrier, index),))


def at_least_zero(index: Index) -> Value:
    if index.is_nonnegative or (index * -1 - 1).is_nonnegative:
        return const(index.is_nonnegative, torch.bool)
    return IndexValue(torch.bool, index)


def inside(guard: Sequence[Index]) -> Value:
    """Whether a guard holds."""
    return reduce(operator.and_, map(at_least_zero, guard), const(True, torch.bool))


def indirect(value: Value, bound: Size, *, wraps: bool) -> Index:
    """A value as an index below `bound`, checked at run time unless it is provably in range."""
    if (known := _as_index(value)) is not None:
        for candidate in (known, known + bound) if wraps else (known,):
            if candidate.within(bound):
                return candidate
    # Twice as many 32-bit lanes fit in a vector.
    stays_narrow = value.dtype == torch.int32 and (not wraps or sizes.at_most(bound, 2**31 - 1))
    return as_index(Indirect(value if stays_narrow else cast(value, torch.int64), bound, wraps))


def checking(position: Iterable[Index], value: Value) -> Value:
    """The value, with each indirect index checked even if the value turns out not to vary with it."""
    checks = [IndexValue(torch.int64, as_index(atom)) for index in position for atom in index.indirects]
    return Op(value.dtype, "after", (*checks, value)) if checks else value


def load(buffer: Buffer, position: Sequence[Index], guard: Iterable[Index] = ()) -> Value:
    guard = tuple(dict.fromkeys(index for index in guard if not index.is_nonnegative))
    if 0 in buffer.shape or any(isinstance(at_least_zero(index), Const) for index in guard):
        return const(0, buffer.dtype)
    if guard and all(map(Index.within, position, buffer.shape)) and sizes.at_most(1, buffer.span):
        guard = ()
    return Load(buffer.dtype, buffer, tuple(position), guard)


def cast(value: Value, dtype: torch.dtype) -> Value:
    if value.dtype == dtype:
        return value
    if isinstance(value, Const):
        return const(value.number, dtype)
    if isinstance(value, IndexValue) and value.dtype == torch.int64:
        return index_value(value.index, dtype)
    if isinstance(value, Op) and value.name == "cast" and (value.args[0].dtype, value.dtype) in _LOSSLESS:
        return cast(value.args[0], dtype)
    return Op(dtype, "cast", (value,))


def uncast(value: Value) -> Value:
    """The operand of a cast, and any other value as it is."""
    return value.args[0] if isinstance(value, Op) and value.name == "cast" else value


def unwidened(value: Value) -> Value:
    """A half-precision value as it was before it became float32, and any other value as it is."""
    return uncast(value) if value.dtype == torch.float32 and uncast(value).dtype in HALVES else value


def stored_type(value: Value) -> torch.dtype:
    """The half-precision type that each element is widened from, apart from padding, or else its own."""
    pending, sources = [value], set()
    while pending:
        part = pending.pop()
        if isinstance(part, Op) and part.name == "where":
            pending += part.args[1:]
        elif part is not const(0, part.dtype):
            sources.add(unwidened(part).dtype)
    return sources.pop() if len(sources) == 1 else value.dtype


_SMALL = (torch.bool, torch.uint8, torch.int8, torch.int16)
_LOSSLESS = {
    *((narrow, wide) for narrow in _SMALL for wide in INTEGERS),
    *((narrow, wide) for narrow in HALVES for wide in FLOATS),
    (torch.int32, torch.int64),
    (torch.float32, torch.float64),
}


def where(condition: Value, then: Value | Number, otherwise: Value | Number) -> Value:
    then, otherwise = _typed(then, otherwise)
    if isinstance(condition, Const):
        return then if condition.number else otherwise
    return Op(then.dtype, "where", (condition, then, otherwise))


def unpadded(value: Value) -> tuple[Value, Value]:
    """A condition and an element such that the value is `where(condition, element, 0)`."""
    if isinstance(value, Op) and value.name == "where" and value.args[2] is const(0, value.dtype):
        return value.args[0], value.args[1]
    return const(True, torch.bool), value


def op(name: str, *operands: Value | Number) -> Value:
    """A scalar op. Python numbers take the type of the other operands."""
    args = _typed(*operands)
    return _fold(name, args) or Op(SCALAR_OPS[name].result_type(args[0].dtype), name, args)


def _typed(*operands: Value | Number) -> tuple[Value, ...]:
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Value))
    return tuple(operand if isinstance(operand, Value) else const(operand, dtype) for operand in operands)


def _as_index(value: Value) -> Index | None:
    if value.dtype != torch.int64:
        return None
    if isinstance(value, Const):
        return as_index(value.bits) if abs(value.bits) < 2**31 else None  # indices must not overflow
    return value.index if isinstance(value, IndexValue) else None


def _fold(name: str, args: tuple[Value, ...]) -> Value | None:
    """Keeps arithmetic on positions in the indices, where it needs no vectors and no checks."""
    if len(args) != 2:
        return None
    if args[0].dtype == torch.bool and name in ("bit_and", "bit_or"):
        for known, other in (args, args[::-1]):
            if isinstance(known, Const):
                return other if known.number == (name == "bit_and") else known
    a, b = map(_as_index, args)
    offset = _as_index(args[0].args[0]) if isinstance(args[0], Op) and args[0].name == "abs" else None
    if name in ("lt", "le") and offset is not None and b is not None:  # the two edges of a window
        return op(name, index_value(offset), args[1]) & op(name, index_value(offset * -1), args[1])
    if a is None or b is None:
        return None
    if name in ("lt", "le"):
        return at_least_zero(b - a - int(name == "lt"))
    if name in ("add", "sub"):
        folded = a + b if name == "add" else a - b
    elif name == "mul" and not (a.terms and b.terms):
        folded = a * b.offset if a.terms else b * a.offset
    else:
        return None
    is_small = all(
        abs(sizes.estimate(size)) < 2**31 for size in (folded.offset, *dict(folded.terms).values())
    )
    return index_value(folded) if is_small else None
