"""A convolution by Winograd's algorithm, as a problem for its driver (see native/winograd/winograd.h).

The image and the epilogue are ordinary elementwise nests, over the rows that the driver asks for.
"""

from collections.abc import Mapping

from fuseline.codegen.cpp.drivers import (
    DriverCall,
    Problem,
    block_cost,
    braced,
    driver_source,
    tile_element,
    tile_store,
)
from fuseline.codegen.cpp.writer import ELEMENT_TYPES
from fuseline.ir import sizes
from fuseline.ir.convolution import Roles, dilation_of, roles_of
from fuseline.ir.index import ZERO, Axis, Index, as_one, substitute, volume
from fuseline.ir.kernels import Nest
from fuseline.ir.rewrite import Rewriter
from fuseline.ir.values import Load, Value, unwidened
from fuseline.native.constants import (
    WINOGRAD_BLOCK,
    WINOGRAD_SCRATCH_BYTES,
    WINOGRAD_STEP,
    WINOGRAD_STEP_BYTES,
)

_HEADER = "winograd/winograd.h"


def describe(call: DriverCall, nest: Nest) -> Problem:
    (product,) = nest.contracts
    roles = roles_of(product, nest.outer)
    assert roles is not None
    (*planes, y, x), (*deep_taps, i, j) = roles.positions, roles.taps
    down, across = dilation_of(product.left, y, i), dilation_of(product.left, x, j)
    assert down and across
    source, sources = as_one(roles.source.name, (*deep_taps, roles.source))
    batch = (roles.sample, *planes, roles.group)
    result = (*batch, y, x)

    # The image is filled with its padding, over the sum of each position and its tap.
    padded_y = Axis(f"{y.name}_padded", sizes.normal(y.extent + down * (i.extent - 1)))
    lattice, padded_x = _by_lattices(x, across, j.extent - 1)
    image = Rewriter(sources | {y: padded_y.index, x: padded_x, i: ZERO, j: ZERO}).value(product.left)
    extents = (axis.extent for axis in (roles.group, y, x, source, roles.target))
    fields: dict[str, str | bool] = {
        "shape": braced(volume(batch[:-1]), *extents, down, across),
        "image": call.callback("image", product.dtype, _fill((*batch, padded_y, *lattice, source), image)),
    }
    if roles.is_gradient:
        by_filter, by_tap = (_epilogue(nest, *_filter_rows(roles, by_tap)) for by_tap in (False, True))
        epilogue = min(by_filter, by_tap, key=lambda choice: block_cost(choice, call.vector_bytes))
        fields |= {
            "epilogue": call.callback("epilogue", product.dtype, epilogue),
            "gradient": call.callback(
                "gradient", product.dtype, _fill((*result, roles.target), product.right)
            ),
            "by_tap": epilogue is by_tap,
        }
        library = driver_source("winograd/gradient.cpp")
        return Problem(_HEADER, "winograd::Gradient", fields, library, WINOGRAD_SCRATCH_BYTES)

    filters = unwidened(product.right)
    assert isinstance(filters, Load)
    lattice, own_x = _by_lattices(x, across, 0)
    epilogue = _epilogue(nest, (*batch, y, *lattice, roles.target), {x: own_x})
    fields |= {
        "epilogue": call.callback("epilogue", product.dtype, epilogue),
        "filters": _filters(filters, roles),
    }
    library = f"#define FL_TAPS {j.extent}\n" + driver_source(
        "winograd/winograd.cpp", ELEMENT_TYPES[filters.dtype]
    )
    steps = sizes.rounded_up_quotient(source.extent, WINOGRAD_STEP)
    scratch_bytes = WINOGRAD_SCRATCH_BYTES + WINOGRAD_STEP_BYTES * steps
    return Problem(_HEADER, "winograd::Convolution", fields, library, scratch_bytes)


def _by_lattices(x: Axis, dilation: int, margin: int) -> tuple[tuple[Axis, Axis], Index]:
    """The axes that number the lattices and the pixels in one, and where in the row that is."""
    left = Axis("left", dilation)
    pixel = Axis("pixel", sizes.normal(sizes.rounded_up_quotient(x.extent, dilation) + margin))
    return (left, pixel), left.index + pixel.index * dilation


def _filters(stored: Load, roles: Roles) -> str:
    """The driver's `Filters`: where the first lies, and the strides."""
    block = Axis("block", sizes.rounded_up_quotient(roles.target.extent, WINOGRAD_BLOCK))
    lane = Axis("lane", WINOGRAD_BLOCK)
    address = substitute(stored.address, {roles.target: block.index * WINOGRAD_BLOCK + lane.index})
    steps = map(address.coefficient, (roles.group, block, lane, roles.source, roles.taps[-1]))
    return braced(f"{stored.buffer.name} + {sizes.text(stored.address.offset)}", *steps)


def _filter_rows(roles: Roles, by_tap: bool) -> tuple[tuple[Axis, ...], dict[Axis, Index]]:
    """The axes of a gradient's epilogue, and the nest's own in terms of them."""
    if by_tap:
        return (roles.group, *roles.taps, roles.source, roles.target), {}
    whole, moves = as_one("filter", (roles.source, *roles.taps))
    return (roles.group, whole, roles.target), moves


def _fill(axes: tuple[Axis, ...], value: Value) -> Nest:
    return Nest(axes, (), (), (tile_store(value, axes[-2], axes[-1]),))


def _epilogue(nest: Nest, axes: tuple[Axis, ...], moves: Mapping[Axis, Index]) -> Nest:
    (product,) = nest.contracts
    rewriter = Rewriter(moves, done={product: tile_element(product.dtype, axes[-2], axes[-1])})
    return Nest(axes, (), (), tuple(store.rewritten(rewriter) for store in nest.stores))
