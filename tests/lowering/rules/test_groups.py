"""Weights of 4 and 8 bits, compiled."""

import harness
import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, check_interpreted, on_threads, sample
from torch import nn

import fuseline
from fuseline.compiler.capture.graphs import Backend
from fuseline.ir.formats import GroupFormat
from fuseline.ir.stages import Graph
from fuseline.ir.verifier import InvalidIRError, verify_graph
from fuseline.quantization import groups, quantize_weights


def linear(inputs, outputs, **settings):
    return quantize_weights(nn.Linear(inputs, outputs), **settings)


def products_of(report):
    """For each kernel that has any, how many products it computes in the driver for groups."""
    counts = (kernel.source.count("Operand<Grouped> right") for kernel in report.kernels)
    return [count for count in counts if count]


@pytest.mark.parametrize(
    ("bits", "size", "inputs", "outputs"),
    [
        (4, 32, 100, 41),
        pytest.param(8, 32, 64, 16, marks=pytest.mark.sweep),
        pytest.param(4, 48, 130, 7, marks=pytest.mark.sweep),
        pytest.param(8, 128, 300, 97, marks=pytest.mark.sweep),
        pytest.param(4, 32, 1, 1, marks=pytest.mark.sweep),
    ],
)
def test_any_number_of_rows(check, bits, size, inputs, outputs):
    layer, more = (
        linear(inputs, outputs, bits=bits, group_size=size),
        [(sample(n, inputs),) for n in (11, 67)],
    )
    report = check(lambda x: layer(x).relu(), sample(5, inputs), more=more, kernels=2, freeze=True)
    assert f"groups{size}_of_{bits}_bits(" in report.kernels[1].ir


class Gated(nn.Module):
    def __init__(self, width=72, inner=200):
        super().__init__()
        self.gate, self.up = nn.Linear(width, inner, bias=False), nn.Linear(width, inner, bias=False)

    def forward(self, x, residual):
        return F.silu(self.gate(x * 2)) * self.up(x * 2) + residual


def test_siblings_share_their_rounded_input_and_an_epilogue():
    block = quantize_weights(Gated())
    report = harness.check(block, sample(1, 1, 72), sample(200), kernels=2, freeze=True)
    assert products_of(report) == [2]


@pytest.mark.sweep
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(700, 96, 50), (300, 2000, 600), (13, 65536, 20)])
def test_large_products_do_not_depend_on_the_threads(rows, inputs, outputs):
    layer, x = linear(inputs, outputs), sample(rows, inputs)
    fast = fuseline.compile(layer, strict=True, freeze=True)
    first, *others = on_threads(lambda: fast(x))
    assert_same(first, layer(x))
    assert_same(others, [first] * len(others), exact=True)


@pytest.mark.sweep
def test_a_depth_that_the_driver_cannot_stage():
    assert products_of(harness.check(linear(65600, 3), sample(2, 65600))) == []


def test_zeros_and_values_that_are_not_finite():
    x = sample(5, 100)
    x[0], x[1, 3], x[2, 99], x[3] = 0, torch.nan, torch.inf, x[3] * 1e-40
    layer = linear(100, 41)
    harness.check(lambda x: layer(x).relu(), x, freeze=True)
    assert layer(x).isnan().all(1).tolist() == [False, True, True, False, False]


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_and_other_layouts(check, dtype):
    layer, x = linear(70, 20).to(dtype), sample(2, 3, 70, dtype=dtype)
    check(lambda x: layer(x).transpose(0, 2).contiguous(), x, more=[(x,) for x in harness.layouts(x)])


@pytest.mark.parametrize("bits", [4, pytest.param(8, marks=pytest.mark.sweep)])
def test_lookups(check, bits):
    table = quantize_weights(nn.Embedding(21, 70), bits=bits)
    check(table, torch.tensor([[20, 0, 16]]), kernels=1, exact=True)


@pytest.mark.sweep
def test_a_lookup_in_the_padding_is_refused():
    fast = fuseline.compile(quantize_weights(nn.Embedding(21, 70)), strict=True)
    with pytest.raises(IndexError):
        fast(torch.tensor([21]))


def test_freezing_keeps_no_copy_of_the_weights(monkeypatch):
    programs, layer = harness.spy(monkeypatch, Backend, "_load", at=1), linear(100, 41)
    harness.check(lambda x: layer(x).relu(), sample(5, 100), freeze=True)
    assert [len(program.preparations) for program in programs] == [0]


@pytest.mark.parametrize("rows", [1, pytest.param(9, marks=pytest.mark.sweep)])
def test_a_weight_that_the_model_reads_itself_stays_narrow(monkeypatch, rows):
    programs, layer = harness.spy(monkeypatch, Backend, "_load", at=1), linear(250, 270)
    report = harness.check(lambda x: F.linear(x, layer.weight), sample(rows, 250), freeze=True)
    assert [len(program.preparations) for program in programs] == [0]
    assert ("sum(" if rows == 1 else "contract(") in report.kernels[0].ir


def product(x, codes, table, scales):
    return groups.LINEAR(x, codes, table, scales, 4, 32, 40)


def operands():
    weight = linear(40, 19).packed
    return sample(3, 40), weight.codes, weight.groups, weight.scales


def test_the_interpreter_agrees():
    check_interpreted(product, *operands())


@pytest.mark.sweep
def test_tables_that_lie_otherwise_are_computed_as_written():
    x, codes, *rest = operands()
    assert products_of(harness.check(product, x, next(harness.layouts(codes)), *rest)) == []
    assert (
        products_of(harness.check(lambda x, codes, *rest: product(x, ~codes, *rest), x, codes, *rest)) == []
    )


def test_the_verifier_refuses_a_false_format():
    graph, _ = harness.lowered(product, *operands())

    def falsified(stage):
        is_product = getattr(stage.value, "right_format", None)
        value = stage.value.replaced(right_format=GroupFormat(4, 64)) if is_product else stage.value
        return [type(stage)(stage.buffer, stage.axes, value, stage.origins)]

    verify_graph(graph)
    with pytest.raises(InvalidIRError, match="does not lie in its format"):
        verify_graph(Graph.expanded(graph, falsified))


@pytest.mark.sweep
def test_the_inputs_gradient():
    layer, x = linear(40, 19), sample(3, 40).requires_grad_()
    fast = fuseline.compile(layer, strict=True)
    assert_same(*(torch.autograd.grad(run(x).square().sum(), x) for run in (fast, layer)))


@pytest.mark.sweep
def test_export(tmp_path):
    layer, x = linear(100, 41), sample(7, 100)
    fuseline.export(layer, tmp_path / "saved", (x,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    saved = fuseline.load(tmp_path / "saved")
    assert_same([saved(x), saved(x[:1])], [layer(x), layer(x[:1])])
    (weights,) = (tmp_path / "saved").glob("weights*")
    assert weights.stat().st_size < 100 * 41 * 1.2
    assert_same(torch.export.export(layer, (x,)).module()(x), layer(x), exact=True)


@pytest.mark.parametrize("depth", [96, 1056])
def test_triton_multiplies_codes_on_tensor_cores(check_triton, depth):
    """The longer depth is split among programs, whose last block lies past its end."""
    layers = [
        linear(depth, 20),
        linear(depth, 20),
        linear(depth, 20, bits=8, group_size=48),
        nn.Linear(depth, 20),
    ]
    x = sample(3, depth)
    x[1, 40] = torch.inf
    with torch.no_grad():
        report = check_triton(lambda x: sum(layer(x) for layer in layers), x)
    assert sum(kernel.source.count("+= tl.dot(") for kernel in report.kernels) >= 3
