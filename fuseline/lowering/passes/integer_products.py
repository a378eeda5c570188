"""Turns each sum of products of two dequantized operands into an exact sum of integers.

    before:  y = contract((a - a_zero) * a_scale, b * b_scale for k)
    after:   sums = contract(int32(a), int32(b) for k);  b_sums = sum(int32(b) for k)
             y = (sums - a_zero * b_sums) * (a_scale * b_scale)

An operand is dequantized if it is `(code - zero) * scale`, where the codes have 8 bits, and the zero point
and the scale stay the same throughout one sum. The lowest int8 code may stand for NaN. The epilogue then
adds a NaN to each sum that has met that code.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from fuseline.ir import sizes
from fuseline.ir.index import ZERO, Axis, make_axes, volume
from fuseline.ir.rewrite import at, can_fault, is_choice, is_too_large, loads
from fuseline.ir.scalar_ops import BYTES
from fuseline.ir.stages import Define, Graph
from fuseline.ir.values import Aggregate, Const, Contract, Load, Op, Reduce, Value, cast, const, load, where
from fuseline.lowering.builder import replace_at
from fuseline.lowering.passes.tables import stored

DEEPEST_CHOICE = 10  # each level of a chain of cats doubles the pieces to look at
_ALWAYS, _NO_ZERO = const(True, torch.bool), const(0, torch.int32)
NAN_CODE = torch.iinfo(torch.int8).min  # stands for a NaN, as in quantization/quantizer.py


@dataclass(frozen=True)
class _Dequantized:
    """`(code - zero) * scale` where `inside` holds, and 0 in the padding."""

    code: Value
    zero: Value  # a constant is int32
    scale: Value | None
    inside: Value
    has_nans: bool = False  # whether NAN_CODE stands for NaN

    @property
    def is_bounded(self) -> bool:
        """Whether the zero point fits the codes' type. That of a token far from zero may lie anywhere."""
        return isinstance(self.zero, Const) or self.zero.dtype == self.code.dtype

    @property
    def largest(self) -> int:
        """The largest magnitude of `code - zero`. If that is unbounded, this still covers the codes."""
        limits = torch.iinfo(self.code.dtype)
        zeros = [self.zero.bits] if isinstance(self.zero, Const) else [limits.min, limits.max]
        return max(limits.max - min(zeros), max(zeros) - limits.min)

    def centered(self, dtype: torch.dtype) -> Value:
        code = cast(self.code, dtype)
        code = where(code > NAN_CODE, code, math.nan) if self.has_nans else code
        return where(self.inside, code if self.zero is _NO_ZERO else code - cast(self.zero, dtype), 0)

    def signed(self) -> tuple[Value, Value] | None:
        """Codes that fit int8, and their zero point, which the padding then holds too."""
        code, zero = cast(self.code, torch.int32), self.zero
        if self.inside is not _ALWAYS and cast(cast(zero, self.code.dtype), zero.dtype) is not zero:
            return None
        zero = cast(zero, torch.int32 if self.is_bounded else torch.float64)
        if self.code.dtype == torch.uint8:
            code, zero = (
                code - 128,
                const(zero.bits - 128, zero.dtype) if isinstance(zero, Const) else zero - 128,
            )
        padded = where(self.inside, cast(code, torch.int8), cast(zero, torch.int8))
        return cast(padded, torch.int32), zero


def sum_as_integers(graph: Graph) -> Graph:
    if not any(load.dtype in BYTES for stage in graph.defines.values() for load in stage.loads):
        return graph
    return graph.expanded(lambda stage: _exact(stage, graph.defines, graph.fixed) or [stage])


def _exact(stage: Define, defines: Mapping[str, Define], fixed: frozenset[str]) -> list[Define] | None:
    """The stages of the integer sums, and the stage itself as their epilogue."""
    total = stage.value
    if stage.name in fixed or not isinstance(total, Contract | Reduce) or not (factors := _factors(total)):
        return None
    left, right = (_dequantized(factor, total.over, defines) for factor in factors)
    if left is None or right is None:
        return None
    largest = volume(total.over) * left.largest * right.largest
    if not sizes.at_most(largest, 2**31 - 1):
        return None
    is_bounded = left.is_bounded and right.is_bounded
    added: list[Define] = []

    def stored_as(role: str, axes: Sequence[Axis], value: Value) -> Value:
        added.append(stored(stage, role, axes, value))
        return added[-1].element(axes)

    def sum_of(role: str, body: Value) -> Value:
        over = tuple(axis for axis in total.over if axis.extent != 1)
        axes = [axis for axis in stage.axes if axis in body.axes]
        return stored_as(role, axes, Reduce(body.dtype, "add", over, body))

    def looked_up(role: str, factor: Value) -> Value:
        """Stores a factor that has indirect indices, as a product cannot check them."""
        axes = [axis for axis in (*stage.axes, *total.over) if axis in factor.axes]
        return (
            cast(stored_as(role, axes, cast(factor, torch.int8)), factor.dtype)
            if can_fault([factor])
            else factor
        )

    def least_in_pixels(code: Value) -> Value:
        *taps, channel = total.over
        if is_choice(code) and channel not in code.operands[0].axes:
            return where(code.operands[0], *map(least_in_pixels, code.operands[1:]))
        if volume(taps) == 1 or not (found := _least_along(channel, code, stage, f"pixels{len(added)}")):
            return cast(code, torch.int32)
        added.append(found[0])
        return found[1]

    def least_code(role: str, operand: _Dequantized) -> Value:
        """The least code in each sum. Channels are reduced first, as neighbouring windows share that work."""
        code = where(operand.inside, least_in_pixels(operand.code), 0)
        over = tuple(axis for axis in total.over if axis in code.axes and axis.extent != 1)
        axes = [axis for axis in stage.axes if axis in code.axes]
        return stored_as(role, axes, Reduce(code.dtype, "minimum", over, code)) if over else code

    least_codes = []
    if isinstance(total, Reduce):  # float32 multiplies faster, and is as exact while the sums are small
        dtype = torch.float32 if sizes.at_most(largest, 2**24) else torch.int32
        dtype = dtype if is_bounded else torch.promote_types(total.dtype, torch.float32)
        dtype = torch.float64 if dtype == torch.int32 and (left.has_nans or right.has_nans) else dtype
        term = replace(left, inside=_ALWAYS).centered(dtype) * right.centered(dtype)
        result = sum_of("sums", where(left.inside, term, 0))
    elif (lefts := left.signed()) and (rights := right.signed()):
        (a, a_zero), (b, b_zero), axes = lefts, rights, stage.axes
        weights_come_first = not total.roles and all(load.buffer.name in fixed for load in loads([a]))
        if weights_come_first:  # back ends stream the right operand
            (a, a_zero), (b, b_zero), axes = rights, lefts, (*axes[:-2], axes[-1], axes[-2])
        a, b = looked_up("left", a), looked_up("right", b)
        wide = partial(cast, dtype=torch.int32 if is_bounded else torch.float64)
        result = wide(stored_as("sums", axes, Contract(torch.int32, total.over, a, b, total.roles)))
        if b_zero is not _NO_ZERO:
            result -= wide(b_zero) * wide(sum_of("left_sums", a))
        if a_zero is not _NO_ZERO:
            centered = b if b_zero is _NO_ZERO else cast(b, b_zero.dtype) - b_zero
            result -= wide(a_zero) * wide(sum_of("right_sums", centered))
        sides = {"left_least": left, "right_least": right}
        least_codes = [least_code(role, operand) for role, operand in sides.items() if operand.has_nans]
    else:
        return None
    scale = _product(left.scale, right.scale, total.dtype)
    result = cast(result, total.dtype)
    for least in least_codes:
        result += where(least > NAN_CODE, const(0, total.dtype), math.nan)
    added.sort(key=lambda table: isinstance(table.value, Contract))  # an epilogue joins its latest producer
    return [*added, replace(stage, value=result if scale is None else result * scale)]


def _least_along(channel: Axis, code: Value, owner: Define, role: str) -> tuple[Define, Value] | None:
    """A table of the least code in each group of a buffer's channels, and its element for this load."""
    if not isinstance(code, Load) or can_fault([code]) or any(channel in index.axes for index in code.guard):
        return None
    dims = [dim for dim, index in enumerate(code.position) if channel in index.axes]
    if len(dims) != 1:
        return None
    (dim,), axes = dims, list(make_axes("pixel", code.buffer.shape))
    start, groups = code.position[dim] - channel.index, sizes.exact_quotient(axes[dim].extent, channel.extent)
    if groups is None or channel in start.axes or start % channel.extent is not ZERO:
        return None
    axes[dim] = Axis("group", groups)
    whole = load(code.buffer, replace_at(axes, dim, axes[dim].index * channel.extent + channel.index))
    table = stored(owner, role, axes, Reduce(torch.int32, "minimum", (channel,), cast(whole, torch.int32)))
    return table, load(table.buffer, replace_at(code.position, dim, start // channel.extent), code.guard)


def _factors(total: Contract | Reduce) -> tuple[Value, ...] | None:
    """The two factors of a contraction or of a depthwise convolution. The first includes the padding."""
    if not total.dtype.is_floating_point:
        return None
    if isinstance(total, Contract):
        return total.operands
    inside, term = total.body.operands[:2] if _is_padded(total.body) else (_ALWAYS, total.body)
    if total.combiner != "add" or not isinstance(term, Op) or term.name != "mul":
        return None
    return where(inside, term.args[0], 0), term.args[1]


def _is_padded(value: Value) -> bool:
    return is_choice(value) and value.operands[2] is const(0, value.dtype)


def _dequantized(
    value: Value, over: Sequence[Axis], defines: Mapping[str, Define], depth: int = 0
) -> _Dequantized | None:
    def is_steady(factor: Value) -> bool:
        return factor.axes.isdisjoint(over) and not any(load.guard for load in loads([factor]))

    dtype, inside, scale, has_nans = value.dtype, _ALWAYS, None, False
    while isinstance(value := _opened(value, defines), Op):
        if _is_padded(value):
            inside, value = inside & value.args[0], value.args[1]
        elif _decodes_nan(value, defines):
            value, has_nans = value.args[1], True
            break
        elif is_choice(value) and value.dtype.is_floating_point:  # as between the pieces of a mirrored image
            then = _dequantized(value.args[1], over, defines, depth + 1) if depth < DEEPEST_CHOICE else None
            joined = _either(
                value.args[0], then, then and _dequantized(value.args[2], over, defines, depth + 1)
            )
            return joined and replace(
                joined, scale=_product(scale, joined.scale, dtype), inside=inside & joined.inside
            )
        elif value.name == "mul" and value.dtype.is_floating_point and any(map(is_steady, value.args)):
            value, factor = sorted(value.args, key=is_steady)
            scale = _product(scale, factor, dtype)
        elif value.name == "cast" and value.dtype.is_floating_point:
            value = value.args[0]
        else:
            break
    zero: Value | None = _NO_ZERO
    is_difference = isinstance(value, Op) and value.name == "sub" and value.dtype not in BYTES
    if is_difference and is_steady(value.operands[1]):
        value, zero = value.operands[0], _as_integer(value.operands[1], defines)
    code = _uncast(value, defines)
    if zero is None or code.dtype not in BYTES or code.axes.isdisjoint(over):
        return None
    return _Dequantized(code, zero, scale, inside, has_nans)


def _decodes_nan(value: Op, defines: Mapping[str, Define]) -> bool:
    """Whether it is `where(code > NAN_CODE, code, nan)`."""
    if value.name != "where" or not value.dtype.is_floating_point:
        return False
    test, number, otherwise = value.args
    is_nan = isinstance(otherwise := _opened(otherwise, defines), Const) and math.isnan(otherwise.number)
    return (
        is_nan
        and _opened(test, defines) is (number > NAN_CODE)
        and _uncast(number, defines).dtype == torch.int8
    )


def _either(test: Value, then: _Dequantized | None, otherwise: _Dequantized | None) -> _Dequantized | None:
    if then is None or otherwise is None or then.code.dtype != otherwise.code.dtype:
        return None
    is_alike = replace(otherwise, code=then.code) == then
    code = where(test, then.code, otherwise.code)
    return replace(then, code=code) if is_alike and not is_too_large(code) else None


def _as_integer(value: Value, defines: Mapping[str, Define]) -> Value | None:
    value = _uncast(value, defines)
    if not isinstance(value, Const):
        return None if value.dtype.is_floating_point else value
    fits = float(value.number).is_integer() and abs(value.number) < 2**31
    return cast(value, torch.int32) if fits else None


def _uncast(value: Value, defines: Mapping[str, Define]) -> Value:
    """The same number in the type that it was widened from."""
    while isinstance(opened := _opened(value, defines), Op) and opened.name == "cast":
        source, target = opened.args[0].dtype, opened.dtype
        if target in BYTES or torch.promote_types(source, target) != target:
            break
        value = opened.args[0]
    return value


def _opened(value: Value, defines: Mapping[str, Define]) -> Value:
    """The formula behind a load of an elementwise stage. A load of 8-bit codes stays a load."""
    while isinstance(value, Load) and value.dtype not in BYTES:
        stage = defines.get(value.buffer.name)
        if stage is None or isinstance(stage.value, Aggregate):
            break
        if is_too_large(opened := at(stage.value, stage.axes, value.position, value.guard)):
            break
        value = opened
    return value


def _product(a: Value | None, b: Value | None, dtype: torch.dtype) -> Value | None:
    factors = [cast(factor, dtype) for factor in (a, b) if factor is not None]
    return factors[0] * factors[1] if len(factors) == 2 else next(iter(factors), None)
