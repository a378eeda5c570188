"""What a lowering rule works with: tensors as expressions, and a builder of stages."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from fuseline.ir import scalar_ops, sizes
from fuseline.ir.buffers import Buffer, View, contiguous
from fuseline.ir.index import MOST_DIVISIONS, ZERO, Axis, Index, as_index, make_axes, volume
from fuseline.ir.origin import Origin
from fuseline.ir.rewrite import Rewriter, at
from fuseline.ir.scalar_ops import HALVES
from fuseline.ir.sizes import Size
from fuseline.ir.stages import Call, Define, Scatter, Stage, Variable
from fuseline.ir.values import (
    Const,
    Contract,
    IndexValue,
    Load,
    Number,
    Reduce,
    Role,
    Scan,
    Sort,
    SortMethod,
    Value,
    cast,
    const,
    index_value,
    load,
)
from fuseline.target import Target


class CannotLower(Exception):
    """A rule declines these arguments, so the op runs in PyTorch. The message is the reason."""


@dataclass(frozen=True)
class Tensor:
    """The element at `axes` is `value`."""

    axes: tuple[Axis, ...]
    value: Value

    @staticmethod
    def of(buffer: Buffer) -> "Tensor":
        axes = make_axes("i", buffer.shape)
        is_empty = 0 in buffer.shape
        return Tensor(
            axes, const(0, buffer.dtype) if is_empty else load(buffer, [axis.index for axis in axes])
        )

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(axis.extent for axis in self.axes)

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    def at(self, position: Sequence[Index | Axis], guard: Sequence[Index] = ()) -> Value:
        """One element. As in broadcasting, leading indices may be extra and length 1 ignores its index."""
        own = position[len(position) - self.rank :]
        indices = [
            ZERO if axis.extent == 1 else as_index(index) for axis, index in zip(self.axes, own, strict=True)
        ]
        return at(self.value, self.axes, indices, guard)

    def along(self, dims: int | Iterable[int] | None) -> tuple[Axis, ...]:
        """The axes that a `dim` argument names: all of them if it names none."""
        dims = [dims] if isinstance(dims, int) else list(dims or range(self.rank))
        return tuple(self.axes[dim] for dim in sorted({dim % self.rank for dim in dims})) if self.rank else ()


@dataclass(frozen=True)
class Scattered:
    """A rule's result that is `base` with elements replaced, as in `ir.stages.Scatter`."""

    base: Tensor
    axes: tuple[Axis, ...]
    position: tuple[Index, ...]
    value: Value
    combiner: str | None = None


Operand: TypeAlias = Tensor | Number | Size | Variable
# A graph that is an operand. It takes a builder and its inputs, adds its stages, and gives its results.
Subgraph: TypeAlias = Callable[..., list[Any]]
Definition = tuple[tuple[Axis, ...], Value, torch.device]


def widen(value: Value) -> Value:
    """The value in the type that arithmetic on it happens in."""
    return cast(value, scalar_ops.widened(value.dtype))


def require_same_type(*tensors: Tensor) -> None:
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise CannotLower("its types differ")


def require_fitting(dtype: torch.dtype, *scalars: Any) -> None:
    """Leaves the op to PyTorch, which raises, if the type cannot hold one of the scalars."""
    try:
        for scalar in scalars:
            if isinstance(scalar, int | float):
                torch.empty(1, dtype=dtype, device="cpu").masked_fill_(
                    torch.ones(1, dtype=torch.bool, device="cpu"), scalar
                )
    except (RuntimeError, OverflowError):
        raise CannotLower(f"a scalar does not fit {dtype}") from None


def is_free(value: Value) -> bool:
    """Whether having this value again costs no more than loading a copy of it."""
    if sum(index.divisions for index in value.indices) > MOST_DIVISIONS:
        return False
    if isinstance(value, Load):
        return not value.guard and not value.operands
    return isinstance(value, Const) or (isinstance(value, IndexValue) and not value.operands)


def replace_at(position: Sequence[Index | Axis], dim: int, index: Index) -> list[Index]:
    replaced = [as_index(coordinate) for coordinate in position]
    replaced[dim] = index
    return replaced


@dataclass
class Builder:
    """Collects the stages of one ATen node. They only join the graph if its rule succeeds."""

    name: str
    target: Target
    origins: tuple[Origin, ...]
    results: Sequence[Buffer | None]  # shaped and laid out as eager's
    example_args: tuple[Any, ...]
    at_most: Callable[[Size, Size], bool]  # decides by this call's sizes, and guards on the answer
    defined: dict[Definition, Buffer]  # the stages of earlier nodes, which are not computed again
    is_written_back: bool = False  # whether the result replaces the first operand, an input of the graph
    newly_defined: dict[Definition, Buffer] = field(default_factory=dict)
    stages: list[Stage] = field(default_factory=list)
    counts: dict[Value, tuple[Size, str]] = field(default_factory=dict)  # with the call that measures each

    @property
    def result(self) -> Buffer:
        """The first of the op's results that is needed."""
        return next(buffer for buffer in self.results if buffer is not None)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return make_axes("i", self.result.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.result.dtype

    @property
    def device(self) -> torch.device:
        return self.result.device

    def element(self, operand: Operand, dtype: torch.dtype, axes: Sequence[Axis] | None = None) -> Value:
        """A tensor or a scalar, broadcast to the result's axes and converted."""
        if isinstance(operand, Tensor):
            return cast(operand.at(self.axes if axes is None else axes), dtype)
        if isinstance(operand, Variable):
            carrier = torch.float64 if dtype.is_floating_point or dtype == torch.bool else torch.int64
            return cast(self.fetched(torch.scalar_tensor, operand, carrier), dtype)
        if isinstance(operand, complex):
            raise CannotLower("a complex scalar")
        if isinstance(operand, bool | int | float):
            return const(operand, dtype)
        return cast(index_value(operand), dtype)

    def require_shape(
        self, shape: Sequence[Size], expected: Sequence[Size], *, broadcasts: bool = False
    ) -> None:
        """Tracing lets some wrong shapes through. PyTorch then raises, where a kernel would overrun."""
        if broadcasts:
            expected = [*[1] * len(shape), *expected][len(expected) :]
        if len(shape) != len(expected) or not all(
            (broadcasts and a == 1) or (self.at_most(a, b) and self.at_most(b, a))
            for a, b in zip(shape, expected, strict=True)
        ):
            raise CannotLower("its shapes do not fit")

    def fetched(
        self, function: Callable[..., torch.Tensor], scalar: Variable | View, dtype: torch.dtype
    ) -> Value:
        """A run-time scalar, which `function` puts where the kernel can read it."""
        buffer = contiguous(self.fresh_name(), dtype, (), self.device)
        options = {"dtype": dtype, "device": self.device}
        self.stages.append(Call(buffer, function, (scalar,), options, self.origins[-1]))
        return load(buffer, ())

    def measure(self, count: Value, size: Size) -> None:
        """Says that a size, which the stages so far do not use, is this number from data."""
        if self.counts.get(count, (None,))[0] == size:
            return
        buffer = contiguous(self.fresh_name(), torch.int64, (), self.device)
        self.stages.append(Define(buffer, (), cast(count, torch.int64), self.origins))
        result, args = Variable(self.fresh_name()), (View.of(buffer),)
        self.stages.append(Call(result, int, args, {}, self.origins[-1], has_effects=True, measures=True))
        self.counts[count] = size, result.name

    def share(self, value: Value) -> Value:
        """A value that is used more than once. Whether it is stored is decided later."""
        return value if is_free(value) else self.stage(_sorted(value.axes), (), value)

    def reduce(self, combiner: str, body: Value, over: Sequence[Axis]) -> Value:
        over = tuple(axis for axis in over if axis.extent != 1)
        if volume(over) == 0:
            return const(scalar_ops.identity(combiner, body.dtype), body.dtype)
        if not over:
            return body
        return self.stage(_sorted(body.axes.difference(over)), over, Reduce(body.dtype, combiner, over, body))

    def scan(self, combiner: str, body: Value, axis: Axis) -> Value:
        scan = Scan(body.dtype, combiner, (axis,), body)
        return body if axis.extent == 1 else self.stage(_sorted(scan.axes), (), scan)

    def sort(self, key: Value, axis: Axis, count: Size, is_descending: bool, method: SortMethod) -> Value:
        """The position of the key that sorting puts at each of the axis's first `count` points."""
        if axis.extent == 1:
            return const(0, torch.int64)
        dtype = torch.int32 if sizes.at_most(axis.extent, 2**31 - 1) else torch.int64
        sort = Sort(dtype, (axis,), key, as_index(count), is_descending, method)
        return self.stage((*_sorted(key.axes - {axis}), axis), (), sort)

    def contract(
        self, left: Value, right: Value, axes: Sequence[Axis], *over: Axis, roles: Sequence[Role] = ()
    ) -> Value:
        """The matrix product over the batch, row and column `axes`."""
        return self.stage(tuple(axes), over, Contract(left.dtype, over, left, right, tuple(roles)))

    def define(self, buffer: Buffer, axes: tuple[Axis, ...], value: Value) -> Value:
        """Adds a stage. Returns the cheapest way to its element at `axes`."""
        definition = (axes, value, buffer.device)
        earlier = self.newly_defined.get(definition) or self.defined.get(definition)
        position = [axis.index for axis in axes]
        if earlier is not None:
            value = load(earlier, position)
        self.stages.append(Define(buffer, axes, value, self.origins))
        if is_free(value):
            return value
        self.newly_defined[definition] = buffer
        return load(buffer, position)

    def scatter(self, buffer: Buffer, update: Scattered) -> Value:
        """Adds the stages of a scatter. Half precision accumulates in float32, and rounds once."""
        axes = make_axes("i", buffer.shape)
        is_widened = update.combiner is not None and buffer.dtype in HALVES
        dtype = torch.float32 if is_widened else buffer.dtype
        base = Buffer(self.fresh_name(), dtype, buffer.shape, buffer.strides, buffer.device)
        self.stages.append(Define(base, axes, cast(update.base.at(axes), dtype), self.origins))
        updated = base.renamed(self.fresh_name()) if is_widened else buffer
        write = (update.axes, update.position, cast(update.value, dtype), update.combiner)
        self.stages.append(Scatter(updated, base, *write, self.origins))
        element = load(updated, [axis.index for axis in axes])
        return self.define(buffer, axes, cast(element, buffer.dtype)) if is_widened else element

    def fresh_name(self) -> str:
        return f"{self.name}_part{len(self.stages)}"

    def stage(
        self, axes: tuple[Axis, ...], over: tuple[Axis, ...], value: Value, like: Buffer | None = None
    ) -> Value:
        """Adds a stage for a value that varies with `axes` and aggregates `over`. Returns its element.

        It is contiguous, or has the strides of `like`.
        """
        shape = tuple(axis.extent for axis in axes)
        own, reduced = make_axes("i", shape), make_axes("r", (axis.extent for axis in over))
        renamed = dict(zip(axes + over, own + reduced, strict=True))
        moves = {old: new.index for old, new in renamed.items()}
        bound = (renamed[value.over[0]],) if isinstance(value, Scan | Sort) else reduced
        buffer = contiguous(self.fresh_name(), value.dtype, shape, self.device)
        if like is not None:
            buffer = Buffer(buffer.name, value.dtype, shape, like.strides, self.device)
        element = self.define(buffer, own, Rewriter(moves, over=bound).value(value))
        return at(element, own, [axis.index for axis in axes])


def _sorted(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return tuple(sorted(axes, key=lambda axis: (len(axis.name), axis.name)))
