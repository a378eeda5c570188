"""Sums down columns that another kernel keeps as it goes."""

import pytest
import torch
import torch.nn.functional as F
from harness import deterministic, on_threads
from training import check_gradients, kernels_of, leaves


def normed(x, weight, bias, scale, shift):
    return F.layer_norm(F.linear(x, weight, bias), [weight.shape[0]], scale, shift)


NORMED = ((3, 301, 70), (37, 70), 37, 37, 37)


def partial_sums(fast, inputs):
    return [sum(kernel.ir.count("partial_sum(") for kernel in graph) for graph in kernels_of(fast, *inputs)]


def test_a_norm_gives_all_its_gradients_in_one_pass_on_any_number_of_threads():
    inputs = leaves(*NORMED)
    fast = check_gradients(normed, *inputs)
    assert partial_sums(fast, inputs) == [0, 3]
    results = on_threads(lambda: torch.autograd.grad(fast(*inputs).square().sum(), inputs))
    torch.testing.assert_close(results, [results[0]] * 3, rtol=1e-6, atol=1e-6)


def test_symbolic_sizes():
    inputs = leaves(*NORMED)
    assert partial_sums(check_gradients(normed, *inputs, dynamic=True), inputs) == [0, 3]


def test_a_grouped_convolution_gives_batch_norm_its_statistics():
    def unit(x, weight, scale, shift):
        return F.batch_norm(F.conv2d(x, weight, groups=2) + 100, None, None, scale, shift, training=True)

    inputs = leaves((3, 40, 9, 11), (42, 20, 2, 2), 42, 42)
    assert partial_sums(check_gradients(unit, *inputs), inputs)[0] == 2


@deterministic(True)
def test_deterministic_algorithms_keep_a_fixed_order():
    inputs = leaves(*NORMED)
    assert partial_sums(check_gradients(normed, *inputs), inputs) == [0, 0]


@pytest.mark.parametrize(("disabled", "count"), [("attention", 3), ("reduction", 0)])
def test_only_a_switch_that_concerns_them_turns_them_off(disabled, count):
    inputs = leaves(*NORMED)
    assert partial_sums(check_gradients(normed, *inputs, disable_fusions=disabled), inputs) == [0, count]
