"""The library's own ops for a grouped matmul, which it traces in the place of PyTorch's for most types."""

from fuseline.ir.index import make_axes
from fuseline.ir.values import Value
from fuseline.lowering.builder import Builder, Tensor
from fuseline.lowering.rules.grouped_matmul import by_depth, by_rows, transposed
from fuseline.lowering.rules.registry import lowers

GROUPED_MM = "transformers.grouped_mm_fallback"


@lowers(GROUPED_MM)
def grouped_product(builder: Builder, x: Tensor, weight: Tensor, ends: Tensor) -> Value:
    return by_rows(builder, x, weight, ends, builder.axes)


@lowers(f"{GROUPED_MM}_backward")
def gradients(builder: Builder, x: Tensor, weight: Tensor, ends: Tensor, grad: Tensor) -> tuple[Value, Value]:
    return (
        by_rows(builder, grad, transposed(weight), ends, make_axes("i", x.shape)),
        by_depth(builder, transposed(x), grad, ends, make_axes("i", weight.shape)),
    )
