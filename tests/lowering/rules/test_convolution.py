"""Convolution of every kind and its gradients: in the interpreter, and compiled."""

import random
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, check, lowered, sample

import fuseline
from fuseline.compiler import pipeline
from fuseline.ir.index import volume
from fuseline.ir.interpreter import interpret
from fuseline.ir.stages import Call
from fuseline.ir.values import Contract
from fuseline.runtime import host

aten = torch.ops.aten


@dataclass(frozen=True)
class Case:
    image: tuple[int, ...]
    taps: tuple[int, ...]
    stride: tuple[int, ...] = (1,)
    padding: tuple[int, ...] = (0,)
    dilation: tuple[int, ...] = (1,)
    extra: tuple[int, ...] | None = None  # the output padding, if it is transposed
    groups: int = 1
    channels: tuple[int, int] = (3, 5)  # in and out, in each group

    @property
    def settings(self):
        lists = (self.stride, self.padding, self.dilation, self.extra or (0,))
        stride, padding, dilation, extra = ((setting * 3)[: len(self.taps)] for setting in lists)
        return stride, padding, dilation, self.extra is not None, extra, self.groups

    def inputs(self, dtype=torch.float32):
        sources, targets = self.channels
        first, second = (targets, sources) if self.extra is None else (sources, targets)
        shapes = (2, self.groups * sources, *self.image), (self.groups * first, second, *self.taps)
        return [sample(*shape, dtype=dtype) / 2 for shape in (*shapes, [self.groups * targets])]

    def forward(self, x, weight, bias):
        return torch.convolution(x, weight, bias, *self.settings)

    def both_ways(self, x, weight, bias):
        y = self.forward(x, weight, bias)
        return y, *aten.convolution_backward(y, x, weight, bias.shape, *self.settings, [True] * 3)


CASES = {
    "1d": Case((19,), (5,), (2,), (3,)),
    "2d": Case((7, 9), (3, 2), (1, 2), (1, 0), (2, 1)),
    "3d": Case((4, 5, 3), (2, 3, 1), (2, 1, 1), (1,)),
    "pointwise": Case((7, 6), (1, 1), (2,)),
    "patches": Case((9, 8), (4, 4), (4,)),
    "grouped": Case((6, 5), (3, 3), padding=(1,), groups=2),
    "depthwise": Case((7, 8), (3, 3), (2,), (1,), groups=5, channels=(1, 2)),
    "one channel": Case((5, 5), (1, 1), channels=(1, 1)),
    "transposed": Case((4, 5), (3, 4), (2,), (1,), extra=(1, 0)),
    "transposed dilated": Case((5,), (5,), (4,), (3,), (6,), extra=(5,), groups=2),
    "transposed depthwise": Case((3, 4), (2, 3), (3, 1), extra=(2, 0), groups=3, channels=(1, 1)),
}


def check_in_interpreter(case, symbolic=False):
    inputs = case.inputs(torch.float64)
    stages, kernels = lowered(case.both_ways, *inputs, symbolic=symbolic)
    assert not any(isinstance(stage, Call) for stage in stages.stages)
    for program in (stages, kernels):
        assert_same(interpret(program, *inputs), case.both_ways(*inputs))


@pytest.mark.parametrize("name", CASES)
def test_every_kind_in_the_interpreter(name):
    check_in_interpreter(CASES[name])


def test_gradients_of_a_weight_with_symbolic_sizes():
    check_in_interpreter(CASES["1d"], symbolic=True)


@pytest.mark.parametrize("name", ["2d", "depthwise", "transposed"])
def test_compiled_with_gradients(name):
    check(CASES[name].both_ways, *CASES[name].inputs())


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(60))
def test_random_settings(seed):
    choose = random.Random(seed).choice
    dims = choose([1, 2, 2, 3])
    image, taps, stride, padding, dilation = (
        tuple(choose(choices) for _ in range(dims))
        for choices in ([7, 8, 10], [1, 2, 3], [1, 1, 2, 3, 4], [0, 1, 2], [1, 1, 2, 3])
    )
    extra = choose([None, tuple(choose(range(step)) for step in stride)])
    channels = choose([1, 3, 17]), choose([1, 2, 17])
    case = Case(image, taps, stride, padding, dilation, extra, choose([1, 1, 2]), channels)
    check(case.both_ways, *case.inputs(torch.float64), dynamic=seed % 6 == 0)


@pytest.mark.parametrize("name", ["1d", "transposed dilated"])
def test_symbolic_sizes(name):
    case = CASES[name]
    x, weight, bias = case.inputs()
    check(case.forward, x, weight, bias, more=[(x.repeat(2, 1, 3)[..., 1:], weight, bias)], dynamic=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_types(dtype):
    check(CASES["grouped"].forward, *CASES["grouped"].inputs(dtype))


def test_channels_last_gives_eagers_strides():
    x, weight, bias = CASES["2d"].inputs()
    check(CASES["2d"].forward, x.contiguous(memory_format=torch.channels_last), weight, bias)


def test_triton():
    check(CASES["1d"].both_ways, *CASES["1d"].inputs(), target="triton")


def test_only_the_weights_gradient():
    def gradient(y, x, weight):
        return aten.convolution_backward(y, x, weight, None, *CASES["1d"].settings, [False, True, False])[1]

    inputs = CASES["1d"].inputs()
    check(gradient, CASES["1d"].forward(*inputs), *inputs[:2])


def test_wide_phases_that_start_apart_take_no_extra_step():
    case = Case((6, 5), (4, 6), (2,), (1, 3), extra=(0,), channels=(3, 64))
    stages, _ = lowered(case.forward, *case.inputs())
    products = [stage for stage in stages.stages if isinstance(stage.value, Contract)]
    assert sum(volume(stage.axes[2:-1]) for stage in products) == 12 * 8
    check(case.forward, *case.inputs())


def test_a_transposed_convolution_does_not_multiply_the_gaps_of_its_stride():
    case = Case((32, 32), (3, 3), (2,), (1,), extra=(1,), channels=(4, 4))
    stages, _ = lowered(case.forward, *case.inputs())
    products = [stage for stage in stages.stages if isinstance(stage.value, Contract)]
    assert sum(volume(stage.axes + stage.value.over) for stage in products) == 2 * 32 * 32 * 9 * 4 * 4


def test_the_phases_share_one_transposed_copy_of_the_filters():
    case = Case((4, 4), (3, 3), (2,), (1,), extra=(1,), channels=(8, 6))
    stages, _ = lowered(case.forward, *case.inputs())
    optimized = pipeline.optimize(stages, host.target()).stages
    filters = [stage.value.right.buffer for stage in optimized if isinstance(stage.value, Contract)]
    assert filters == [filters[0]] * 4 and filters[0].shape == (8, 9, 6)


@pytest.mark.parametrize(
    "refused",
    [
        lambda x, w: F.conv2d(x, w, torch.ones(3)),
        lambda x, w: F.conv2d(x, w, torch.ones(4, dtype=torch.float64)),
        lambda x, w: F.conv2d(x, w.double()),
        lambda x, w: F.conv_transpose2d(x, w, stride=2, output_padding=2),
    ],
)
def test_what_eager_refuses(refused):
    inputs = sample(1, 4, 5, 5), sample(4, 4, 3, 3)
    for function in (refused, fuseline.compile(refused)):
        with pytest.raises(RuntimeError):
            function(*inputs)


@pytest.mark.parametrize(
    "case",
    [
        Case((3, 4), (4, 5), (2,), (1,), extra=(1, 0), channels=(64, 5)),
        Case((1, 1), (4, 4), extra=(0,), groups=2, channels=(64, 3)),
        Case((2,), (5,), (2,), (1,), (3,), extra=(1,), channels=(65, 2)),
    ],
)
def test_a_small_image_is_multiplied_by_each_tap_once(case):
    inputs = case.inputs()
    stages, _ = lowered(case.forward, *inputs)
    (product,) = (stage for stage in stages.stages if isinstance(stage.value, Contract))
    assert volume(product.axes + product.value.over) == inputs[0].numel() * inputs[1][0].numel()
    check(case.forward, *inputs)
