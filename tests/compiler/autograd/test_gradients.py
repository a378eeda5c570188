"""Gradients of common layers, and what is saved for them."""

from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from training import check_gradients, leaves, saved_elements

import fuseline


def batch_norm(x, weight, bias, mean, variance):
    return F.relu(F.batch_norm(x, mean, variance, weight, bias, training=True))


def test_activations(target):
    def function(x):
        return F.gelu(x) + F.gelu(x, approximate="tanh") * F.silu(x) + F.leaky_relu(x) * F.relu6(4 * x)

    check_gradients(function, *leaves(301), target=target)


def test_softmax_and_layer_norm(target):
    def function(x, weight, bias):
        return F.layer_norm(x, [37], weight, bias).softmax(-1)

    check_gradients(function, *leaves((3, 11, 37), 37, 37), target=target)


def test_group_norm():
    check_gradients(lambda x, weight, bias: F.group_norm(x, 3, weight, bias), *leaves((4, 12, 5, 7), 12, 12))


def test_weight_norm():
    check_gradients(
        lambda direction, length: torch._weight_norm(direction, length, 0), *leaves((6, 21), (6, 1))
    )


def test_batch_norm_and_its_running_statistics(target):
    x, weight, bias = leaves((6, 19, 5, 3), 19, 19)
    x = (x.detach() + 100).requires_grad_()  # sums of squares in float32 would cancel
    check_gradients(batch_norm, x, weight, bias, torch.randn(19), torch.rand(19), target=target)


def test_batch_norm_in_eval_mode():
    def function(x, weight, bias, mean, variance):
        return F.batch_norm(x, mean, variance, weight, bias)

    check_gradients(function, *leaves((6, 19), 19, 19), torch.randn(19), torch.rand(19))


def test_embedding_and_cross_entropy(target):
    def function(table, ids, labels, weights):
        logits = F.embedding(ids, table, padding_idx=2)
        return F.cross_entropy(logits, labels, weights, ignore_index=1)

    ids, labels = torch.randint(7, (50,)), torch.randint(21, (50,))
    check_gradients(function, *leaves((7, 21)), ids, labels, torch.rand(21), target=target)


def test_cheap_values_are_computed_again():
    def block(x, up, down, weight, bias):
        return F.gelu(F.layer_norm(x, [16], weight, bias) @ up) @ down

    inputs = leaves((64, 16), (16, 32), (32, 16), 16, 16)
    fast = check_gradients(block, *inputs)
    assert saved_elements(fast, *inputs) == 64 * 32 + 2 * 64  # gelu's input, and the rows' statistics


def test_an_input_that_eager_does_not_save_may_change():
    def function(x):
        return (x + 1).sin().cos()

    (leaf,) = leaves(40)
    x = leaf * 1
    y = fuseline.compile(function, strict=True)(x)
    x.zero_()
    y.mul_(2)
    assert_close(torch.autograd.grad(y.sum(), leaf), torch.autograd.grad(2 * function(leaf).sum(), leaf))


def test_an_input_that_the_graph_changes():
    def function(x, state):
        y = (x + state).sin()
        state.add_(1)
        return y * x

    check_gradients(function, *leaves(40), torch.randn(40))


def test_saved_tensors_are_freed_as_the_backward_pass_goes():
    def chain(x, weights):
        for weight in weights:
            x = (x @ weight).tanh()
        return x.sum()

    def peak_bytes(function):
        with torch.profiler.profile(profile_memory=True) as profile:
            torch.autograd.grad(function(x, weights), weights)
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return max(accumulate(event.nbytes() for event in events))

    x, weights = torch.randn(512, 512), leaves(*[(512, 512)] * 6)
    fast = fuseline.compile(chain, strict=True)
    fast(x, weights).backward()
    assert peak_bytes(fast) <= peak_bytes(chain) < 12 << 20


def test_what_a_norm_and_its_parameters_give_back_is_not_saved():
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 2, 1))
    x, saved = torch.randn(2, 3, 9, 9), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor
    ):
        result = fuseline.compile(model, strict=True)(x)
    assert sum(tensor.numel() == 2 * 16 * 81 for tensor in saved) == 1
    got, wanted = (torch.autograd.grad(y.square().sum(), [*model.parameters()]) for y in (result, model(x)))
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-3)
