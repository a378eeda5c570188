"""A product of bfloat16 operands as one of *words*, which each hold two neighbours along the depth.

The matmul driver moves a word as it does a float32. Only the instruction that multiplies looks inside.
"""

import torch

from fuseline.ir import sizes
from fuseline.ir.buffers import contiguous
from fuseline.ir.index import ZERO, Axis, always_equal, as_one
from fuseline.ir.kernels import Nest
from fuseline.ir.rewrite import Rewriter, at
from fuseline.ir.values import Const, Contract, Load, Op, Value, load, op, unwidened, where

_WORDS = sizes.symbol("words", positive=True)  # in a buffer; as it is unknown, every load keeps its guard


def words_name(parameter: str) -> str:
    """The variable that points to a bfloat16 parameter's words."""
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
    first, second = unwidened(low), unwidened(high)
    if (
        isinstance(first, Load)
        and isinstance(second, Load)
        and (first.buffer, first.guard) == (second.buffer, second.guard)
        and always_equal(first.address + 1, second.address)
        and first.address % 2 is ZERO
    ):
        words = contiguous(words_name(first.buffer.name), torch.float32, [_WORDS], first.buffer.device)
        return load(words, [first.address // 2], first.guard)
    return op("bitcast", op("shift_right", op("bitcast", low), 16) & 0xFFFF | op("bitcast", high))


def _is_choice(value: Value) -> bool:
    return isinstance(value, Op) and value.name == "where"
