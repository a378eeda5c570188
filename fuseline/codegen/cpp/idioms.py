"""Formulas that a function of native/simd/ computes in fewer instructions, with the same bits.

    where(x < 0, 0, x)                              maximum(x, 0)
    int8(where(r != r, -128, r)), r = round(x)      nearest_code(x), if x was clamped to the range of int8

They matter in the epilogue of a shallow integer product, which takes as long as its sums do.
"""

import math

import torch

from fuseline.ir.values import Const, Op, Value, const, op, where

_INT8 = torch.iinfo(torch.int8)


def idiom(value: Op) -> Op | None:
    """The call that ends a formula, if there is one. Only C++ knows its name."""
    return _rectified(value) or _quantized(value)


def _rectified(value: Op) -> Op | None:
    if value.name != "where" or value.dtype != torch.float32:
        return None
    test, floor, x = value.args
    is_number = isinstance(floor, Const) and not math.isnan(floor.number)
    return Op(value.dtype, "maximum", (x, floor)) if is_number and test is (x < floor) else None


def _quantized(value: Op) -> Op | None:
    choice = value.args[0]
    if value.name != "cast" or value.dtype != torch.int8 or choice.dtype != torch.float32:
        return None
    if not (_is(choice, "where") and _is(rounded := choice.operands[2], "round")):
        return None
    is_code = choice is where(op("ne", rounded, rounded), const(_INT8.min, torch.float32), rounded)
    return (
        Op(value.dtype, "nearest_code", rounded.operands)
        if is_code and _fits_int8(*rounded.operands)
        else None
    )


def _fits_int8(value: Value) -> bool:
    if not (_is(value, "minimum") and _is(raised := value.operands[0], "maximum")):
        return False
    limits = raised.operands[1], value.operands[1]
    return all(isinstance(limit, Const) and _INT8.min <= limit.number <= _INT8.max for limit in limits)


def _is(value: Value, name: str) -> bool:
    return isinstance(value, Op) and value.name == name
