"""Matrix products."""

import math

import torch

from fuseline.ir.index import Axis
from fuseline.ir.sizes import Size, estimate
from fuseline.ir.values import Value
from fuseline.lowering.builder import Builder, CannotLower, Operand, Tensor, require_same_type, widen
from fuseline.lowering.rules.promotion import is_constant
from fuseline.lowering.rules.registry import lowers

aten = torch.ops.aten

FEWEST_IN_TILES, LEAST_WORK_IN_TILES = 32, 1 << 22  # along each side of a product, and in all


def leave_to_tiles(builder: Builder, dtype: torch.dtype, *sides: Size) -> None:
    """PyTorch multiplies bfloat16 with AMX, which for a large product gains more than fusion does."""
    target, extents = builder.target, list(map(estimate, sides))
    is_large = min(extents) >= FEWEST_IN_TILES and math.prod(extents) >= LEAST_WORK_IN_TILES
    is_faster = target.cpu.has_bfloat16_tiles and target.is_cpu(builder.device) and dtype == torch.bfloat16
    if target.may_fall_back and is_faster and is_large:
        raise CannotLower("PyTorch multiplies bfloat16 faster on this CPU, with AMX")


def _product(builder: Builder, a: Tensor, b: Tensor, axes: tuple[Axis, ...]) -> Value:
    require_same_type(a, b)
    *batch, row, column = axes
    depth = Axis("k", a.shape[-1])
    if not batch:  # a batch may be part of attention
        leave_to_tiles(builder, a.dtype, row.extent, column.extent, depth.extent)
    left, right = widen(a.at([*batch, row, depth])), widen(b.at([*batch, depth, column]))
    if left.dtype.is_floating_point and depth.extent not in (0, 1):
        return builder.contract(left, right, axes, depth)
    return builder.reduce("add", left * right, [depth])


@lowers(aten.mm.default, aten.bmm.default)
def product(builder: Builder, a: Tensor, b: Tensor) -> Value:
    return _product(builder, a, b, builder.axes)


@lowers(aten.mv)
def product_with_vector(builder: Builder, matrix: Tensor, vector: Tensor) -> Value:
    transposed = Tensor(matrix.axes[::-1], matrix.value)
    return _product(builder, vector, transposed, (Axis("row", 1), *builder.axes))


@lowers(aten.dot, aten.vdot)
def dot(builder: Builder, a: Tensor, b: Tensor) -> Value:
    return builder.reduce("add", widen(a.value) * widen(b.value), a.axes)


@lowers(aten.addmm.default, aten.baddbmm.default)
def product_plus(
    builder: Builder, addend: Tensor, a: Tensor, b: Tensor, beta: Operand = 1, alpha: Operand = 1
) -> Value:
    return _scaled_sum(builder, addend, product(builder, a, b), beta, alpha)


@lowers(aten.addmv.default)
def product_with_vector_plus(
    builder: Builder, addend: Tensor, matrix: Tensor, vector: Tensor, beta: Operand = 1, alpha: Operand = 1
) -> Value:
    require_same_type(addend, matrix)
    return _scaled_sum(builder, addend, product_with_vector(builder, matrix, vector), beta, alpha)


def _scaled_sum(builder: Builder, addend: Tensor, result: Value, beta: Operand, alpha: Operand) -> Value:
    alpha_value, beta_value = (builder.element(scalar, result.dtype) for scalar in (alpha, beta))
    if is_constant(alpha_value, 0) and builder.dtype.itemsize >= 4:  # BLAS then ignores the product, NaNs too
        result = alpha_value
    elif not is_constant(alpha_value, 1):
        result = result * alpha_value
    if is_constant(beta_value, 0):  # eager then ignores the addend, NaNs too
        return result
    added = builder.element(addend, result.dtype)
    return result + (added if is_constant(beta_value, 1) else added * beta_value)
