"""A nest with a `Winograd`, as a description for its driver (see native/winograd/winograd.h).

The image and the epilogue are ordinary elementwise nests, over the rows that the driver asks for.
"""

from collections.abc import Mapping

import torch

from fuseline.codegen.cpp.drivers import block_address, block_buffer, block_cost, driver_source
from fuseline.codegen.cpp.lanes import choose_block_lanes
from fuseline.codegen.cpp.loops import Loops
from fuseline.codegen.cpp.writer import ELEMENT_TYPES, Writer
from fuseline.ir import sizes
from fuseline.ir.convolution import Roles, roles_of
from fuseline.ir.index import ZERO, Axis, Index, as_one, substitute
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.rewrite import Rewriter, at
from fuseline.ir.values import Load, Value, load, unwidened
from fuseline.native.constants import (
    WINOGRAD_BLOCK,
    WINOGRAD_SCRATCH_BYTES,
    WINOGRAD_STEP,
    WINOGRAD_STEP_BYTES,
    WINOGRAD_TAPS,
)

_BLOCK = block_buffer("block", torch.float32)


def library(nest: Nest) -> str:
    if _roles(nest).is_gradient:
        return driver_source("winograd/gradient.cpp")
    return driver_source("winograd/winograd.cpp", ELEMENT_TYPES[unwidened(nest.contracts[0].right).dtype])


def scratch_bytes(nest: Nest) -> sizes.Size:
    roles = _roles(nest)
    steps = 0 if roles.is_gradient else sizes.rounded_up_quotient(roles.source.extent, WINOGRAD_STEP)
    return WINOGRAD_SCRATCH_BYTES + WINOGRAD_STEP_BYTES * steps


def emit_winograd(
    name: str, nest: Nest, arguments: Mapping[str, str], driver: str, vector_bytes: int
) -> list[str]:
    """The functions of one phase. `driver` is the driver's address."""
    (product,), roles = nest.contracts, _roles(nest)
    image = _image(product.left, roles)
    result = (roles.sample, roles.group, *roles.positions)
    if roles.is_gradient:
        epilogues = [_epilogue(nest, *_filter_rows(roles, by_tap)) for by_tap in (False, True)]
        epilogue = min(epilogues, key=lambda each: block_cost(each, vector_bytes))
        gradient = _filling((*result, roles.target), product.right)
        callbacks = {"image": _filling(*image), "epilogue": epilogue, "gradient": gradient}
        kind, last = "Gradient", str(epilogue is epilogues[1]).lower()
    else:
        callbacks = {"image": _filling(*image), "epilogue": _epilogue(nest, nest.outer, {})}
        kind, last = "Convolution", _filters(product.right, roles)

    lines = ['#include "winograd/winograd.h"', ""]
    for role, rows in callbacks.items():
        lines += _callback(f"{name}_{role}", rows, arguments, vector_bytes)
    shape = ", ".join(sizes.text(axis.extent) for axis in (*result, roles.source, roles.target))
    functions = ", ".join(f"{name}_{role}" for role in callbacks)
    main = Writer(arguments)
    main.line(f"const winograd::{kind} problem{{{{{shape}}}, {functions}, {last}}};")
    main.line(f"((winograd::Driver<winograd::{kind}>){driver})(problem, args, team);")
    return lines + main.phase(name)


def _roles(nest: Nest) -> Roles:
    roles = roles_of(nest.contracts[0], nest.outer)
    assert roles is not None
    return roles


def _image(operand: Value, roles: Roles) -> tuple[tuple[Axis, ...], Value]:
    """The left operand as a padded image, over the sum of each position and its tap."""
    padded = [
        Axis(f"{axis.name}_padded", sizes.normal(axis.extent + WINOGRAD_TAPS - 1)) for axis in roles.positions
    ]
    image = at(operand, [*roles.positions, *roles.taps], [*(axis.index for axis in padded), ZERO, ZERO])
    return (roles.sample, roles.group, *padded, roles.source), image


def _filters(operand: Value, roles: Roles) -> str:
    """The driver's `Filters`: where the first lies, and the strides."""
    stored, target = unwidened(operand), roles.target
    assert isinstance(stored, Load)
    block = Axis("block", sizes.rounded_up_quotient(target.extent, WINOGRAD_BLOCK))
    lane = Axis("lane", WINOGRAD_BLOCK)
    address = substitute(stored.address, {target: block.index * WINOGRAD_BLOCK + lane.index})
    steps = map(address.coefficient, (roles.group, block, lane, roles.source, roles.taps[-1]))
    return (
        f"{{{stored.buffer.name} + {sizes.text(stored.address.offset)}, {', '.join(map(sizes.text, steps))}}}"
    )


def _filter_rows(roles: Roles, by_tap: bool) -> tuple[tuple[Axis, ...], dict[Axis, Index]]:
    """The axes of a gradient's epilogue, and the nest's own in terms of them."""
    if by_tap:
        return (roles.group, *roles.taps, roles.source, roles.target), {}
    whole, moves = as_one("filter", (roles.source, *roles.taps))
    return (roles.group, whole, roles.target), moves


def _filling(axes: tuple[Axis, ...], value: Value) -> Nest:
    return Nest(axes, (), (), (Store(_BLOCK, block_address(*axes[-2:]), value, None),))


def _epilogue(nest: Nest, axes: tuple[Axis, ...], moves: Mapping[Axis, Index]) -> Nest:
    rewriter = Rewriter(moves, done={nest.contracts[0]: load(_BLOCK, [block_address(*axes[-2:])])})
    return Nest(axes, (), (), tuple(each.rewritten(rewriter) for each in nest.stores))


def _callback(name: str, rows: Nest, arguments: Mapping[str, str], vector_bytes: int) -> list[str]:
    code = Writer(arguments)
    code.line("block -= row.pixels.begin * pitch + row.channels.begin;")
    pixel, channel = rows.outer[-2:]
    ranges = {
        pixel: ("row.pixels.begin", "row.pixels.end"),
        channel: ("row.channels.begin", "row.channels.end"),
    }
    Loops(code, rows, choose_block_lanes(rows, vector_bytes)).as_block("row.number", ranges)
    block = f"{'' if rows.stores[0].buffer is _BLOCK else 'const '}f32* __restrict block"
    return code.function(
        f"static void {name}(const i64* args, const Team& team, const winograd::Row& row, {block}, i64 pitch)"
    )
