"""Routed products: those in which data chooses the part of an operand that takes part.

    y[i, j] = contract(x[i, k], w[expert[i], k, j] for k)                          by rows
    y[e, i, j] = contract(x[i, k] in range[e], z[k, j] in range[e] for k)          by depth

The first is marked `is_routed`, as its right operand varies with the row. A back end makes one ordinary
product of each run of rows that have the same route. The second is an ordinary `Contract` whose operands are
zero outside a range, and a back end that knows the form multiplies the range alone.
"""

from fuseline.ir.index import Axis, Indirect
from fuseline.ir.kernels import Nest
from fuseline.ir.ragged import Bounds, range_of
from fuseline.ir.rewrite import Rewriter, walk
from fuseline.ir.values import Contract, Value, const, index_value


def route_of(product: Contract) -> Indirect | None:
    """The index that chooses the right operand for each row."""
    indices = (
        (index for value in walk([product.right]) for index in value.indices) if product.is_routed else ()
    )
    return next((atom for index in indices for atom in index.indirects), None)


def with_route(route: Indirect, axis: Axis) -> Rewriter:
    """Puts an axis in the place of a route."""
    return Rewriter(done={route.value: index_value(axis)})


def right_operand(product: Contract) -> Value:
    """The right operand as it is within one route."""
    route = route_of(product)
    return with_route(route, Axis("route", route.bound)).value(product.right) if route else product.right


def depth_range(nest: Nest) -> Bounds | None:
    """The range of the depth outside which all operands are zero, if it varies with the only batch axis."""
    if len(nest.outer) != 3 or len(nest.inner) != 1 or nest.contracts[0].algorithm != "matmul":
        return None
    operands = (operand for product in nest.contracts for operand in product.operands)
    bounds, *others = {range_of(operand, nest.inner[0], const(0, operand.dtype)) for operand in operands}
    return bounds if bounds and not others and all(end.axes <= {nest.outer[0]} for end in bounds) else None


def is_routed(nest: Nest) -> bool:
    """Whether it is a matmul that is routed either way."""
    return bool(nest.contracts and not nest.attends and (nest.contracts[0].is_routed or depth_range(nest)))
