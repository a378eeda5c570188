"""The operands of products with weights in groups, for the driver in native/gemm/groups.cpp."""

from fuseline.codegen.cpp.drivers import DriverCall, braced, driver_source, tile_store
from fuseline.ir.formats import GroupFormat
from fuseline.ir.groups import RowParts, WeightParts
from fuseline.ir.index import Axis
from fuseline.ir.kernels import Nest
from fuseline.ir.values import Load, Value


def groups_library(format: GroupFormat) -> str:
    return (
        f"#define FL_BITS {format.bits}\n#define FL_BLOCK {format.block}\n{driver_source('gemm/groups.cpp')}"
    )


def rows_operand(call: DriverCall, parts: RowParts, axes: tuple[Axis, ...], k: Axis) -> str:
    """`axes` are the batch and the row."""

    def filled(role: str, value: Value, inner: Axis) -> str:
        nest = Nest((*axes, inner), (), (), (tile_store(value, axes[-1], inner),))
        return call.callback(role, value.dtype, nest)

    source = call.strided_place("codes", parts.code, (*axes, k)) if isinstance(parts.code, Load) else None
    fills = filled("fill_codes", parts.code, k), filled("fill_steps", parts.step, parts.block)
    return braced(source or braced(), braced(), *fills)


def weight_operand(call: DriverCall, name: str, parts: WeightParts, axes: tuple[Axis, ...], k: Axis) -> str:
    """`axes` are the batch and the column."""
    tables = {"codes": parts.word, "groups": parts.step}
    return braced(
        *(
            call.place(f"{name}_{role}", load, axes[:-1], (axes[-1], k), (0, 0))
            for role, load in tables.items()
        )
    )
