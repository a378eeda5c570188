"""A nest with a `Winograd`, as a description for its driver (see include/winograd.h).

The image and the epilogue are ordinary elementwise nests, over the rows that the driver asks for.
"""

from collections.abc import Mapping

from fuseline.codegen.cpp.lanes import choose_block_lanes
from fuseline.codegen.cpp.loops import Loops
from fuseline.codegen.cpp.writer import ELEMENT_TYPES, Writer
from fuseline.ir import sizes
from fuseline.ir.buffers import contiguous
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.rewrite import Rewriter
from fuseline.ir.values import load
from fuseline.ir.winograd import filters_of, image_of, unwidened

_SCRATCH_BYTES, _STEP_BYTES, _DEPTH = 640 << 10, 256 << 10, 64  # as in winograd.h


def library(nest: Nest) -> str:
    element = ELEMENT_TYPES[unwidened(nest.contracts[0].right).dtype]
    return f'#define FL_ELEMENT {element}\n#include "winograd.cpp"\n'


def scratch_bytes(nest: Nest) -> sizes.Size:
    return _SCRATCH_BYTES + _STEP_BYTES * sizes.rounded_up_quotient(nest.inner[-1].extent, _DEPTH)


def emit_winograd(
    name: str, nest: Nest, arguments: Mapping[str, str], driver: str, vector_bytes: int
) -> list[str]:
    """The functions of one phase. `driver` is the driver's address."""
    (product,) = nest.contracts
    image, filters = image_of(product, nest.outer), filters_of(product, nest.outer)
    assert image is not None and filters is not None
    pitch = sizes.symbol("pitch", positive=True)
    block = contiguous("block", product.dtype, [pitch], filters.load.buffer.device)

    axes, element = image
    filling = Nest(axes, (), (), (Store(block, axes[-2].index * pitch + axes[-1].index, element, None),))
    rewriter = Rewriter(done={product: load(block, [nest.outer[-2].index * pitch + nest.outer[-1].index])})
    epilogue = Nest(nest.outer, (), (), tuple(each.rewritten(rewriter) for each in nest.stores))

    lines = ['#include "winograd.h"', ""]
    for role, rows, parameters in (
        ("image", filling, "const winograd::Row& row, f32* __restrict block"),
        ("epilogue", epilogue, "const Team& team, const winograd::Row& row, const f32* block"),
    ):
        code = Writer(arguments)
        code.line("block -= row.pixels.begin * pitch + row.channels.begin;")
        ranges = {
            axis: (f"row.{part}.begin", f"row.{part}.end")
            for axis, part in zip(rows.outer[-2:], ("pixels", "channels"), strict=True)
        }
        Loops(code, rows, choose_block_lanes(rows, vector_bytes)).as_block("row.number", ranges)
        lines += code.function(f"static void {name}_{role}(const i64* args, {parameters}, i64 pitch)")

    *result, target = nest.outer
    extents = ", ".join(sizes.text(axis.extent) for axis in (*result, nest.inner[-1], target))
    steps = (filters.group, filters.block, filters.target, filters.source, filters.tap)
    first = f"{filters.load.buffer.name} + {sizes.text(filters.load.address.offset)}"
    main = Writer(arguments)
    main.line(f"const winograd::Filters filters{{{first}, {', '.join(map(sizes.text, steps))}}};")
    main.line(
        f"((winograd::Driver){driver})({{{extents}, filters, {name}_image, {name}_epilogue}}, args, team);"
    )
    return lines + main.function(f"FL_EXPORT void {name}(const i64* args, const Team& team)")
