"""A product of bfloat16 operands as one of *words*, which each hold two neighbours along the depth.

The matmul driver moves a word as it does a float32. Only the instruction that multiplies looks inside.
"""

import torch

from fuseline.ir import sizes
from fuseline.ir.buffers import contiguous
from fuseline.ir.index import ZERO, Axis, always_equal, as_one
from fuseline.ir.kernels import Nest
from fuseline.ir.rewrite import Rewriter, at, loads
from fuseline.ir.values import Const, Contract, Load, Op, Value, cast, load, op, unwidened, where

_WORDS = sizes.symbol("words", positive=True)  # in a buffer; as it is unknown, every load keeps its guard
WORD_TYPES = {torch.bfloat16: torch.float32, torch.int8: torch.int16, torch.uint8: torch.int16}  # hold two


def words_name(parameter: str) -> str:
    """The variable that points to a parameter's words."""
    return f"{parameter}_words"


def in_words(nest: Nest) -> Nest:
    """The nest with half the depth. Only the driver gives its contractions their meaning."""
    if sizes.exact_quotient(nest.inner[-1].extent, 2) is None:
        whole, moves = as_one("k", nest.inner)
        nest = nest.rewritten(nest.outer, (whole,), moves)
    *others, k = nest.inner
    pair = Axis(k.name, sizes.exact_quotient(k.extent, 2))
    inner = (*others, pair)

    def word(operand: Value) -> Value:
        return _word(*(at(operand, [k], [pair.index * 2 + half]) for half in range(2)))

    products: dict[Value, Value] = {
        old: Contract(old.dtype, inner, word(old.left), word(old.right)).replaced(algorithm="pairs")
        for old in nest.contracts
    }
    rewriter = Rewriter(done=products)
    return Nest(nest.outer, inner, (), tuple(store.rewritten(rewriter) for store in nest.stores))


def _word(low: Value, high: Value) -> Value:
    """Two widened numbers in one word. If they lie so in memory, that is a plain load."""
    if _is_choice(low) and _is_choice(high) and low.operands[0] is high.operands[0]:
        return where(low.operands[0], *map(_word, low.operands[1:], high.operands[1:]))
    if isinstance(low, Const) and low is high and not low.bits:
        return low
    if (word := _loaded_together(unwidened(low), unwidened(high))) is not None:
        return word
    low, high = map(Rewriter(done=_bytes_of_words(low, high)).value, (low, high))
    return op("bitcast", op("shift_right", op("bitcast", low), 16) & 0xFFFF | op("bitcast", high))


def _bytes_of_words(low: Value, high: Value) -> dict[Value, Value]:
    """Takes neighbouring codes from one load, where each alone would be loaded with a stride."""
    taken: dict[Value, Value] = {}
    for first, second in zip(loads([low]), loads([high]), strict=False):
        if first.dtype.itemsize == 1 and (word := _loaded_together(first, second)) is not None:
            both = cast(word, torch.int32)
            taken |= {first: cast(both, first.dtype), second: cast(op("shift_right", both, 8), first.dtype)}
    return taken


def _loaded_together(first: Value, second: Value) -> Value | None:
    if not (
        isinstance(first, Load)
        and isinstance(second, Load)
        and first.dtype in WORD_TYPES
        and (first.buffer, first.guard) == (second.buffer, second.guard)
        and always_equal(first.address + 1, second.address)
        and first.address % 2 is ZERO
    ):
        return None
    words = contiguous(words_name(first.buffer.name), WORD_TYPES[first.dtype], [_WORDS], first.buffer.device)
    return load(words, [first.address // 2], first.guard)


def _is_choice(value: Value) -> bool:
    return isinstance(value, Op) and value.name == "where"
