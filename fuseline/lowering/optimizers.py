"""An optimizer's update of any number of parameters, as one kernel that does not depend on their shapes.

To the kernel, all tensors lie in one buffer that starts at the lowest of them. Tables say where each
is, and cut them into pieces of a few fixed lengths, each length being one phase.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer, contiguous
from fuseline.ir.index import ZERO, Axis, as_index
from fuseline.ir.kernels import Body, Kernel, Nest, Schedule, Storage, Store
from fuseline.ir.origin import Origin
from fuseline.ir.scalar_ops import widened
from fuseline.ir.stages import Signature
from fuseline.ir.values import Value, cast, indirect, load, op, where
from fuseline.lowering.builder import widen
from fuseline.lowering.rules.elementwise import clamp, interpolate, sign
from fuseline.plan.expressions import Expression, Operation

PIECE_LENGTHS = (4096, 64, 1)
_ADDRESS_SPACE = 2**57

# A formula takes the gradient, the parameter and its state, and then the numbers of that parameter.
# It gives the new parameter and the new state.
Formula = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]


def _slope(gradient: Value, parameter: Value, direction: Value, decay: Value) -> Value:
    return where(
        op("eq", decay, 0), gradient * direction, op("muladd", parameter, decay, gradient * direction)
    )


def sgd(elements: Sequence[Value], numbers: Sequence[Value]) -> Sequence[Value]:
    gradient, parameter, *state = elements
    direction, decay, rate, momentum, undamped, is_first, is_nesterov = numbers
    slope = _slope(gradient, parameter, direction, decay)
    if state:
        state = [where(is_first > 0, slope, op("muladd", slope, undamped, state[0] * momentum))]
        slope = where(is_nesterov > 0, op("muladd", state[0], momentum, slope), state[0])
    return op("muladd", slope, -rate, parameter), *state


def adam(elements: Sequence[Value], numbers: Sequence[Value]) -> Sequence[Value]:
    gradient, parameter, mean, square, *peak = elements
    direction, decay, shrink, mean_share, square_memory, square_share, correction, eps, rate = numbers
    slope = _slope(gradient, parameter, direction, decay)
    state = [interpolate(mean, slope, mean_share), square * square_memory + square_share * slope * slope]
    state += [op("maximum", earlier, state[1]) for earlier in peak]
    return parameter * shrink - rate * state[0] / op("muladd", op("sqrt", state[-1]), correction, eps), *state


Operand = tuple[str, int]  # an "element", a "number" or the result of an "op", by its position

# The ops that the steps of PyTorch's optimizers use, with their arguments in the order of ATen's schemas.
TRACED_OPS: dict[str, Callable[..., Value]] = {
    **{name: partial(op, name) for name in ("mul", "div", "neg", "abs", "sqrt", "maximum", "eq")},
    "add": lambda x, y, alpha: op("muladd", y, alpha, x),
    "sub": lambda x, y, alpha: op("muladd", y, -alpha, x),
    "addcmul": lambda x, a, b, scale: x + scale * a * b,
    "addcdiv": lambda x, a, b, scale: x + scale * a / b,
    "reciprocal": lambda x: 1 / x,
    "lerp": interpolate,
    "sign": sign,
    "clamp": clamp,
    "gt": operator.gt,
    "lt": operator.lt,
    "clone": lambda x: x,
    "copy": lambda _, source: source,
    **dict.fromkeys(("index_put", "masked_fill"), lambda x, mask, number: where(mask, number, x)),
}


@dataclass(frozen=True)
class TracedFormula:
    """A formula as the list of ops that a step was seen to run."""

    name: str
    ops: tuple[tuple[str, tuple[Operand, ...]], ...]
    results: tuple[Operand, ...]

    def __hash__(self) -> int:
        """A step may hash it for each parameter."""
        return hash((self.name, len(self.ops)))

    def __call__(self, elements: Sequence[Value], numbers: Sequence[Value]) -> Sequence[Value]:
        computed: list[Value] = []
        values = {"element": elements, "number": numbers, "op": computed}
        for name, operands in self.ops:
            computed.append(TRACED_OPS[name](*(values[kind][at] for kind, at in operands)))
        return [values[kind][at] for kind, at in self.results]


@dataclass(frozen=True)
class Update:
    """All that a kernel depends on."""

    formula: Formula
    tensors: int  # for each parameter
    numbers: int
    dtype: torch.dtype
    device: torch.device


def schedule_updates(updates: Sequence[Update]) -> Schedule:
    """One kernel for each update.

    A kernel takes the lowest tensor, the offsets from that, the numbers, and the pieces of each length.
    Offsets and numbers have a row for each parameter. A piece is a parameter's row and a position in it.
    """
    inputs: list[Buffer] = []
    symbols: dict[str, Expression] = {}
    kernels = []
    for at, update in enumerate(updates):
        tables = {"offsets": torch.int64, "numbers": widened(update.dtype)}
        tables |= {f"pieces_of_{length}": torch.int64 for length in PIECE_LENGTHS}
        rows = {name: sizes.symbol(f"{name}{at}_rows", nonnegative=True) for name in tables}
        symbols |= {str(symbol): Operation("size", (f"{name}{at}", 0)) for name, symbol in rows.items()}
        # Like the memory, the tables are indexed by address alone.
        buffers = [
            contiguous(name, dtype, [_ADDRESS_SPACE], update.device)
            for name, dtype in {"memory": update.dtype, **tables}.items()
        ]
        phases = tuple(
            _phase(update, buffers[:3], pieces, Axis("piece", rows[pieces.name]), length, rows["offsets"])
            for pieces, length in zip(buffers[3:], PIECE_LENGTHS, strict=True)
        )
        own = [buffer.renamed(f"{buffer.name}{at}") for buffer in buffers]
        name = update.formula.name if isinstance(update.formula, TracedFormula) else update.formula.__name__
        body, origin = Body(tuple(buffers), phases), Origin(name, name)
        kernels.append(Kernel(name, body, tuple(buffer.name for buffer in own), (origin,)))
        inputs += own
    return Schedule(Signature(tuple(inputs), (), symbols), tuple(kernels), Storage({}, {}, ()))


def _phase(
    update: Update,
    buffers: Sequence[Buffer],
    pieces: Buffer,
    piece: Axis,
    length: int,
    parameters: sizes.Size,
) -> Nest:
    memory, offsets, numbers = buffers
    element = Axis("element", length)
    owner, start = (load(pieces, [piece.index * 2 + column]) for column in range(2))
    row = indirect(owner, parameters, wraps=False)
    addresses = [
        indirect(load(offsets, [row * update.tensors + column]) + start, _ADDRESS_SPACE, wraps=False)
        + (as_index(element) if length > 1 else ZERO)
        for column in range(update.tensors)
    ]
    results = update.formula(
        [widen(load(memory, [address])) for address in addresses],
        [load(numbers, [row * update.numbers + column]) for column in range(update.numbers)],
    )
    stores = tuple(
        Store(memory, address, cast(result, update.dtype), None)
        for address, result in zip(addresses[1:], results, strict=True)
    )
    return Nest((piece, element) if length > 1 else (piece,), (), (), stores)
