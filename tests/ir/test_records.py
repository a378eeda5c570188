"""What a contraction records: the roles of its axes, and the formats of its operands."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from harness import check_interpreted, lowered, sample

from fuseline.ir.buffers import View, contiguous
from fuseline.ir.convolution import roles_of
from fuseline.ir.formats import Format
from fuseline.ir.index import Axis, make_axes
from fuseline.ir.origin import Origin
from fuseline.ir.stages import Define, Graph, Signature
from fuseline.ir.values import Contract, load
from fuseline.ir.verifier import InvalidIRError, verify_graph
from fuseline.lowering.schedule.loops import nest_of

CPU = torch.device("cpu")
PANELS = Format(torch.float32, 16)


def packed_product():
    """A graph of one product, of 5 rows by 32 columns over a depth of 3 by 4."""
    (row, column), over = make_axes("i", (5, 32)), make_axes("r", (3, 4))
    k = over[0].index * 4 + over[1].index
    shapes = {"x": (5, 12), "w": PANELS.shape(32, 12), "y": (5, 32)}
    x, w, y = (contiguous(name, torch.float32, shape, CPU) for name, shape in shapes.items())
    left, right = load(x, [row.index, k]), load(w, PANELS.position(column.index, k))
    product = Contract(torch.float32, over, left, right, (), None, PANELS)
    return Graph(Signature((x, w), (View.of(y),)), (Define(y, (row, column), product, (Origin("mm"),)),))


def test_a_default_field_does_not_make_another_node():
    product = packed_product().stages[0].value
    assert Contract(product.dtype, product.over, *product.operands) is product.replaced(right_format=None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"right_format": Format(torch.float32, 8)}, "does not lie in its format"),
        ({"right_format": Format(torch.bfloat16, 16)}, "not of its format's type"),
        ({"left_format": PANELS}, "does not lie in its format"),
        ({"roles": ("sample", "target")}, "has no role"),
    ],
)
def test_the_verifier_rejects_a_false_record(change, message):
    verify_graph(graph := packed_product())
    (stage,) = graph.stages
    with pytest.raises(InvalidIRError, match=message):
        verify_graph(replace(graph, stages=(replace(stage, value=stage.value.replaced(**change)),)))


def test_a_format_lasts_as_long_as_the_columns_and_the_order_of_the_depth():
    nest = nest_of(packed_product().stages[0])
    (row, column), (high, low) = nest.outer, nest.inner
    k, half, rest = Axis("k", 12), Axis("half", 2), Axis("rest", 16)

    def format_over(outer, inner, moves):
        return nest.rewritten(outer, inner, moves).contracts[0].right_format

    assert format_over(nest.outer, (k,), {high: k.index // 4, low: k.index % 4}) is PANELS
    assert format_over(nest.outer, (low, high), {}) is None
    assert format_over((half, row, rest), nest.inner, {column: half.index * 16 + rest.index}) is None


def test_an_integer_operand_means_the_same_in_its_format():
    x, w = (torch.randint(-128, 128, (rows, 21), dtype=torch.int8) for rows in (3, 7))
    check_interpreted(lambda x, w: F.linear(x.float(), w.float()), x, w)


def filter_gradient(dy, x, w):
    settings = [1], [0], [1], False, [0], 1
    return torch.ops.aten.convolution_backward(dy, x, w, None, *settings, [False, True, False])[1]


@pytest.mark.parametrize(
    ("fn", "shapes", "expected"),
    [
        (F.conv1d, [(1, 5, 9), (7, 5, 2)], ([], [8], [2], 5, 7, False)),
        (
            lambda x, w: F.conv_transpose1d(x, w, stride=3),
            [(1, 5, 9), (5, 7, 6)],
            ([3], [10], [2], 5, 7, False),
        ),
        (filter_gradient, [(2, 7, 8), (2, 5, 9), (7, 5, 2)], ([], [8], [2], 5, 7, True)),
    ],
)
def test_a_convolution_names_its_axes(fn, shapes, expected):
    stages, _ = lowered(fn, *(sample(*shape) for shape in shapes))
    (stage,) = (stage for stage in stages.stages if isinstance(stage.value, Contract))
    roles = roles_of(stage.value, stage.axes)
    spatial = ([axis.extent for axis in axes] for axes in (roles.phases, roles.positions, roles.taps))
    assert (*spatial, roles.source.extent, roles.target.extent, roles.is_gradient) == expected
