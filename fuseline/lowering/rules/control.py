"""`scan`, `while_loop` and `cond`, as the loops and branches of ir/control.py.

A carry has two halves. Each step reads one and writes the other, so no kernel overwrites what it still reads.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer, contiguous
from fuseline.ir.control import Branch, Control, Loop, Region, Window
from fuseline.ir.index import Index, as_index, make_axes
from fuseline.ir.rewrite import loads
from fuseline.ir.sizes import Size
from fuseline.ir.stages import Call, Define, Variable
from fuseline.ir.values import cast, index_value, indirect, load
from fuseline.lowering.builder import Builder, CannotLower, Operand, Subgraph, Tensor
from fuseline.lowering.rules.registry import lowers

higher_order = torch.ops.higher_order


@lowers(higher_order.scan)
def scan(
    builder: Builder,
    step: Subgraph,
    firsts: Sequence[Tensor],
    sequences: Sequence[Tensor],
    others: Sequence[Operand],
    mutated_arg_indices: str = "",
) -> tuple[Any, ...]:
    loop, count = _LoopBuilder.within(builder), sequences[0].shape[0]
    carries = list(map(loop.carry, firsts))
    rows = [_row(sequence, as_index(loop.counter)) for sequence in sequences]
    results = step(loop.inside, *map(loop.current, carries), *rows, *others)
    for carry, value in zip(carries, results, strict=False):
        loop.advance(carry, value)
    pairs = list(zip(builder.results, results, strict=True))[len(carries) :]
    is_reversed = any(map(_runs_backwards, sequences))
    stacks = [loop.stack(rows, row, is_reversed) if rows and rows.span != 0 else None for rows, row in pairs]
    loop.finish(higher_order.scan, count)
    return (*(_row(Tensor.of(carry), as_index(count) % 2) for carry in carries), *stacks)


@lowers(higher_order.map_impl)
def map_rows(builder: Builder, step: Subgraph, sequences: Sequence[Tensor], others: Sequence[Operand]) -> Any:
    return scan(builder, step, (), sequences, others)


@lowers(higher_order.while_loop)
def while_loop(
    builder: Builder,
    test: Subgraph,
    step: Subgraph,
    firsts: Sequence[Tensor],
    others: Sequence[Operand],
    mutated_arg_indices: str = "",
) -> tuple[Tensor, ...]:
    """The test moves to the end of the step, where it fuses with what it reads."""
    loop = _LoopBuilder.within(builder)
    flag = loop.result_from(_truth(*test(builder, *firsts, *others)))
    last = loop.result_from(Tensor((), index_value(0)))  # the half that was written last
    carries = list(map(loop.carry, firsts))
    results = step(loop.inside, *map(loop.current, carries), *others)
    for carry, value in zip(carries, results, strict=True):
        loop.advance(carry, value)
    loop.give(_truth(*test(loop.inside, *results, *others)), flag)
    loop.give(Tensor((), index_value(1 - loop.parity)), last)
    loop.finish(higher_order.while_loop, None, flag)
    return tuple(_row(Tensor.of(carry), indirect(load(last, ()), 2, wraps=False)) for carry in carries)


@lowers(higher_order.cond)
def cond(
    builder: Builder, condition: Operand, first: Subgraph, second: Subgraph, operands: Sequence[Operand]
) -> tuple[Tensor | None, ...]:
    flag = _stored(builder, _truth(condition), _device_of(builder.example_args[0], builder.device))
    bodies = []
    for name, subgraph in (("then", first), ("else", second)):
        body = _BodyBuilder(builder, _inside(builder, name))
        for buffer, value in zip(builder.results, subgraph(body.inside, *operands), strict=True):
            if buffer is not None:
                body.give(value, buffer, strides=buffer.strides)
        bodies.append(body.region())
    _add(builder, Branch, higher_order.cond, bodies, flag=flag)
    return tuple(Tensor.of(buffer) if buffer else None for buffer in builder.results)


@dataclass
class _BodyBuilder:
    outside: Builder
    inside: Builder
    windows: list[Window] = field(default_factory=list)

    def give(self, value: Tensor, owner: Buffer, *place: Size, strides: tuple[Size, ...] = ()) -> None:
        """Writes the value into a result. `place` is a window's start, index and stride."""
        _require_tensor(value)
        self.inside.require_shape(value.shape, owner.shape[len(owner.shape) - value.rank :])
        if not value.is_empty:
            buffer = _stored(self.inside, value, owner.device, owner.dtype, strides)
            self.windows.append(Window(buffer, owner, *place))

    def region(self) -> Region:
        return Region(tuple(self.inside.stages), tuple(self.windows))


@dataclass(kw_only=True)
class _LoopBuilder(_BodyBuilder):
    counter: Size
    parity: Size
    starts: dict[str, Buffer] = field(default_factory=dict)

    @staticmethod
    def within(builder: Builder) -> "_LoopBuilder":
        if len({buffer.device for buffer in builder.results if buffer}) > 1:
            raise CannotLower("its tensors are on different devices")
        counter, parity = (
            sizes.symbol(f"{builder.name}_{name}", nonnegative=True) for name in ("step", "parity")
        )
        return _LoopBuilder(builder, _inside(builder, "body"), counter=counter, parity=parity)

    def result_from(self, first: Tensor) -> Buffer:
        """A result of the loop that holds these elements until a step overwrites them."""
        start = _stored(self.outside, first, self.outside.device)
        result = start.renamed(f"{start.name}_carried")
        if not first.is_empty:
            self.starts[result.name] = start
        return result

    def carry(self, first: Tensor) -> Buffer:
        _require_tensor(first)
        axes = make_axes("i", (2, *first.shape))
        return self.result_from(Tensor(axes, first.at(axes)))

    def current(self, carry: Buffer) -> Tensor:
        return _row(Tensor.of(carry), as_index(self.parity))

    def advance(self, carry: Buffer, value: Tensor) -> None:
        half = carry.strides[0]
        self.give(value, carry, half, self.parity, -half)

    def stack(self, result: Buffer, value: Tensor, is_reversed: bool) -> Tensor:
        """Gives the values of all steps. They lie in the op's own result if they can.

        Those of a reversed sequence are stored backwards, as they are likely to be flipped again.
        """
        rows = contiguous(result.name, result.dtype, result.shape, result.device)
        rows = rows if rows is result and not is_reversed else rows.renamed(f"{result.name}_rows")
        stacked, size, last = Tensor.of(rows), rows.strides[0], rows.shape[0] - 1
        if not is_reversed:
            self.give(value, rows, 0, self.counter, size)
            return stacked
        self.give(value, rows, last * size, self.counter, -size)
        step, *axes = stacked.axes
        return Tensor(stacked.axes, stacked.at([as_index(last) - step.index, *axes]))

    def finish(self, op: Any, count: Size | None, flag: Buffer | None = None) -> None:
        symbols = {"counter": self.counter, "parity": self.parity}
        _add(self.outside, Loop, op, [self.region()], flag=flag, starts=self.starts, count=count, **symbols)


def _add(builder: Builder, kind: type[Control], op: Any, bodies: Sequence[Region], **fields: Any) -> None:
    calls = (stage for body in bodies for stage in body.steps if isinstance(stage, Call))
    fields |= {"bodies": tuple(bodies), "has_effects": any(call.has_effects for call in calls)}
    builder.stages.append(kind(Variable(builder.name), op, (), {}, builder.origins[-1], **fields))


def _inside(builder: Builder, name: str) -> Builder:
    return replace(builder, name=f"{builder.name}_{name}", newly_defined={}, stages=[])


def _stored(
    builder: Builder,
    tensor: Tensor,
    device: torch.device,
    dtype: torch.dtype | None = None,
    strides: tuple[Size, ...] = (),
) -> Buffer:
    """Unlike `Builder.stage`, it lets no other op find the buffer, whose elements will not last."""
    buffer = contiguous(builder.fresh_name(), dtype or tensor.dtype, tensor.shape, device)
    buffer, axes = buffer.replaced(strides=strides or buffer.strides), make_axes("i", tensor.shape)
    builder.stages.append(Define(buffer, axes, cast(tensor.at(axes), buffer.dtype), builder.origins))
    return buffer


def _row(tensor: Tensor, index: Index) -> Tensor:
    axes = make_axes("i", tensor.shape[1:])
    return Tensor(axes, tensor.at([index, *axes]))


def _runs_backwards(sequence: Tensor) -> bool:
    steps = (load.address.coefficient(sequence.axes[0]) for load in loads([sequence.value]))
    return any(sizes.at_most(step, -1) for step in steps)


def _truth(condition: Operand) -> Tensor:
    if isinstance(condition, Variable):
        raise CannotLower("its condition is not a tensor")
    if isinstance(condition, Tensor):
        return Tensor((), cast(condition.at(condition.axes), torch.bool))
    return Tensor((), cast(index_value(condition), torch.bool))


def _device_of(example: Any, otherwise: torch.device) -> torch.device:
    return example.device if isinstance(example, torch.Tensor) else otherwise


def _require_tensor(value: Any) -> None:
    if not isinstance(value, Tensor):
        raise CannotLower("a number passes through it")
