"""Checks that IR is well formed, so that a faulty pass fails loudly instead of computing nonsense."""

from collections.abc import Collection, Iterable, Sequence

import torch

from fuseline.ir.attention import can_share_a_nest, spreads_statistics
from fuseline.ir.control import Control, Loop, written_by
from fuseline.ir.formats import Format, GroupFormat, RoundedFormat
from fuseline.ir.groups import weight_parts, widened_weight
from fuseline.ir.index import Axis, Index, always_equal, flat_index, start_of, volume
from fuseline.ir.kernels import Body, Nest
from fuseline.ir.rewrite import loads, walk
from fuseline.ir.routing import right_operand
from fuseline.ir.scalar_ops import COMBINERS, DTYPES, FLOATS, NUMBERS, SCALAR_OPS
from fuseline.ir.stages import Call, Define, Graph, references
from fuseline.ir.values import Aggregate, Attend, Contract, Dot, Load, Op, Reduce, Scan, Value


class InvalidIRError(Exception):
    """A bug in the compiler, never in the user's program."""


def verify_graph(graph: Graph) -> None:
    defined = {given.name for given in graph.signature.inputs} | graph.signature.constants.keys()
    for stage in graph.stages:
        _require(defined.isdisjoint(written_by(stage)), f"{stage.name} has two writers")
        _require(defined.issuperset(stage.reads), f"{stage.name} reads what is not yet defined")
        defined.update(written_by(stage))
        if isinstance(stage, Control):
            _verify_control(stage)
        if isinstance(stage, Call):
            continue
        values = walk([stage.value])
        _verify_values(values)
        _require(stage.value.dtype == stage.buffer.dtype, f"{stage.name} is given a value of another type")
        _require(
            len(stage.position) == len(stage.buffer.shape), f"{stage.name} is written with the wrong rank"
        )
        _verify_scope([stage.value, *stage.position], stage.axes)
        if isinstance(stage.value, Contract):
            _verify_records(stage.value, stage.axes)
        below_top = values[:-1] if isinstance(stage, Define) else values
        for value in below_top:
            is_allowed = isinstance(value, Dot) and isinstance(stage.value, Attend)
            _require(is_allowed or not isinstance(value, Aggregate), f"{stage.name} nests an aggregate")
    _require(defined.issuperset(references(graph.signature.outputs)), "an output is not defined")


def _verify_control(control: Control) -> None:
    has_count = isinstance(control, Loop) and control.count is not None
    _require(has_count == (control.flag is None), f"{control.name} needs either a count or a flag")
    _require(len(control.bodies) == (1 if isinstance(control, Loop) else 2), f"{control.name}: wrong bodies")
    for body in control.bodies:
        verify_graph(body.graph())
        carried = control.results.keys() & body.reads
        _require(carried <= control.starts.keys(), f"{control.name} reads a result that has no start")
        owners = [window.owner.name for window in body.windows]
        _require(sorted(owners) == sorted(control.results), f"{control.name} leaves a result unwritten")
        for window in body.windows:
            _require(window.buffer.dtype == window.owner.dtype, f"{window.buffer.name} has another type")


def verify_body(body: Body) -> None:
    for nest in body.phases:
        _verify_values(nest.values)
        _verify_nest(nest)
        for buffer in [load.buffer for load in nest.loads] + [store.buffer for store in nest.stores]:
            _require(
                buffer in body.parameters and buffer.strides == (1,), f"{buffer.name} is not a parameter"
            )
    for nest, tile in zip(body.tiled_phases, body.row_tiles, strict=True):
        is_known = tile.row in nest.outer and tile.sample in (None, *nest.outer)
        _require(is_known and 0 < tile.height <= tile.row.extent, "a row tile does not fit its phase")


def _verify_records(product: Contract, axes: Sequence[Axis]) -> None:
    """Back ends trust a contraction's roles and formats, and do not look at its addresses again."""
    _require(len(product.roles) in (0, len(axes) + len(product.over)), "an axis has no role")
    operands = product.left, right_operand(product)
    for operand, format, outer in zip(operands, product.formats, axes[-2:], strict=True):
        if isinstance(format, GroupFormat):
            _verify_groups(product, format, outer)
        if not isinstance(format, Format):
            continue
        stored = loads([operand])
        dtypes = [format.dtype] * (2 if isinstance(format, RoundedFormat) else 1)
        _require([load.dtype for load in stored] == dtypes, "an operand is not of its format's type")
        start = start_of(stored[-1].address, (outer, *product.over))
        offset = format.offset(outer.index, flat_index(product.over), outer.extent, volume(product.over))
        _require(always_equal(stored[0].address, start + offset), "an operand does not lie in its format")


def _verify_groups(product: Contract, format: GroupFormat, column: Axis) -> None:
    k, depth = flat_index(product.over), volume(product.over)
    dtypes = [load.dtype for load in loads([product.right])]
    _require(dtypes == [torch.int32, torch.uint8, torch.uint8], "an operand is not of its format's type")
    parts = weight_parts(product)
    _require(product.right is widened_weight(format, k, *parts), "an operand is not its format's formula")
    codes, groups = (start_of(load.address, (column, *product.over)) for load in (parts.word, parts.step))
    places = zip(parts, (codes, groups, groups), format.offsets(column.index, k, depth), strict=True)
    lies_so = all(always_equal(load.address, start + offset) for load, start, offset in places)
    _require(lies_so and depth % format.group_size == 0, "an operand does not lie in its format")


def _verify_nest(nest: Nest) -> None:
    for stores, axes in ((nest.element_stores, nest.outer + nest.inner), (nest.row_stores, nest.outer)):
        for store in stores:
            _verify_scope([store.address, store.value], axes)
            is_typed = store.value.dtype == store.buffer.dtype or store in nest.partial_sums
            _require(is_typed, f"{store.buffer.name} is given another type")
    if nest.attends:
        return _verify_attention(nest)
    for value in nest.values:
        if isinstance(value, Aggregate):
            _require(value.over == nest.inner, "an aggregate runs over other axes than its nest's")
            _require(isinstance(value, Contract) == bool(nest.contracts), "a contraction shares a nest")
    _require(not nest.is_sort or len(nest.stores) == 1, "a sort shares a nest")
    for contract in nest.contracts:
        row, column = nest.outer[-2:]
        _require(
            column not in contract.left.axes and row not in right_operand(contract).axes,
            "not a matrix product",
        )
        _require(not nest.element_stores, "a contraction's nest stores elements")


def _verify_attention(nest: Nest) -> None:
    row, column = nest.outer[-2:]
    _require(can_share_a_nest(nest.attends) and not nest.element_stores, "attention shares a nest")
    _require(not spreads_statistics(nest), "attention's columns read a statistic")
    for value in nest.values:
        if isinstance(value, Attend):
            is_valid = column not in value.score.axes | value.factor.axes and row not in value.value.axes
            _require(is_valid and value.over == nest.inner, "not attention")
        elif isinstance(value, Aggregate):
            _require(isinstance(value, Dot), "attention shares a nest")
            rows, keys = value.operands
            _require(rows.axes.isdisjoint(nest.inner) and row not in keys.axes, "not a matrix product")


def _verify_values(values: Iterable[Value]) -> None:
    for value in values:
        _require(value.dtype in DTYPES, f"{value.dtype} is not a type of the IR")
        if isinstance(value, Load):
            _require(len(value.position) == len(value.buffer.shape), f"{value.buffer.name}: wrong rank")
        elif isinstance(value, Op):
            _verify_op(value)
        elif isinstance(value, Reduce | Scan):
            _require(value.combiner in COMBINERS, f"{value.combiner} is not a combiner")
            _require(
                value.dtype == value.body.dtype and value.dtype in NUMBERS, "an aggregate's type is wrong"
            )
        elif isinstance(value, Contract | Attend):
            dtypes = {value.dtype, *(operand.dtype for operand in value.operands)}
            allowed = FLOATS | {torch.int32} if isinstance(value, Contract) else FLOATS
            _require(len(dtypes) == 1 and dtypes <= allowed, "a contraction's type is wrong")


def _verify_op(value: Op) -> None:
    dtypes = [arg.dtype for arg in value.args]
    if value.name == "where":
        is_valid = dtypes == [torch.bool, value.dtype, value.dtype]
    elif value.name == "after":
        is_valid = dtypes[-1] == value.dtype
    elif value.name == "cast":
        is_valid = len(dtypes) == 1
    else:
        row = SCALAR_OPS[value.name]
        is_valid = dtypes == [dtypes[0]] * row.arity and dtypes[0] in row.dtypes
    _require(is_valid, f"{value.name} cannot take {dtypes}")


def _verify_scope(parts: Iterable[Value | Index], axes: Collection[Axis]) -> None:
    for part in parts:
        _require(part.axes.issubset(axes), f"unbound axes: {[axis.name for axis in part.axes - set(axes)]}")


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise InvalidIRError(message)
