"""Attention in training: row statistics forward, the weights computed again backward, and dropout."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, sample
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import check_gradients, kernels_of, leaves, saved_elements

import fuseline
from fuseline.lowering.rules.attention_ops import ATTENTION

sdpa = F.scaled_dot_product_attention


@pytest.fixture
def target(check):
    return check.keywords["target"]


def test_causal_with_grouped_queries(target):
    inputs = leaves((1, 4, 70, 16), (1, 2, 150, 16), (1, 2, 150, 16))
    check_gradients(partial(sdpa, is_causal=True, enable_gqa=True), *inputs, target=target)


def test_broadcast_operands_and_fully_masked_rows(target):
    mask = sample(2, 1, 19, dtype=torch.bool) & (torch.arange(3) > 0)[:, None]
    check_gradients(sdpa, *leaves((2, 3, 5), (19, 5), (1, 19, 9)), mask, target=target)


def test_rows_that_a_finite_bias_masks():
    """Their peak would swallow the logarithm of their total, were the two saved as one sum."""
    bias = torch.where(torch.arange(9)[:, None] < 2, torch.finfo(torch.float32).min, 0)
    q, k, v = inputs = leaves(*[(2, 9, 4)] * 3)
    results = fuseline.compile(sdpa, strict=True)(*inputs, bias), (q @ k.mT / 2 + bias).softmax(-1) @ v
    assert_same(*(torch.autograd.grad(result.square().sum(), inputs) for result in results))


def test_autocast_with_symbolic_sizes():
    def attention(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            return sdpa(q, k, v, scale=0.2)

    check_gradients(attention, *leaves((2, 3, 17, 8), (2, 3, 21, 8), (2, 3, 21, 8)), dynamic=True)


def test_a_learned_bias_gets_its_gradient():
    check_gradients(sdpa, *leaves(*[(1, 2, 9, 4)] * 3, (9, 9)))


def test_only_row_statistics_are_saved():
    layer, (x,) = nn.MultiheadAttention(16, 2, dropout=0.1, batch_first=True), leaves((1, 256, 16))
    fast = fuseline.compile(lambda x: layer(x, x, x, need_weights=False)[0].sin(), strict=True)
    assert saved_elements(fast, x) < 256 * 256


def test_the_number_of_kernels():
    fast = fuseline.compile(partial(sdpa, dropout_p=0.1), strict=True)
    forward, backward = kernels_of(fast, *leaves(*[(2, 2, 9, 4)] * 3))
    assert (len(forward), len(backward)) == (1, 3)


def test_dropout_has_one_mask_forward_and_backward(target):
    q, k, v = leaves((2, 40, 8), (2, 150, 8), (2, 150, 6))
    slope = sample(2, 40, 6)

    def attention(q, k, v):  # the last columns show the weights
        return sdpa(q, k, torch.cat((v, torch.eye(150).expand(2, -1, -1)), -1), dropout_p=0.25)

    fast = fuseline.compile(attention, strict=True, target=target)
    result, weights = fast(q, k, v).split([6, 150], -1)
    survives = weights != 0
    expected = ((q @ k.mT / 8**0.5).softmax(-1) * survives / 0.75) @ v
    assert 0.73 < survives.float().mean() < 0.77
    assert not torch.equal(fast(q, k, v)[..., 6:] != 0, survives)
    assert_same(*([output, torch.autograd.grad(output, (q, k, v), slope)] for output in (result, expected)))


def test_a_checkpoint_draws_the_same_mask():
    inputs, attention = leaves(*[(2, 2, 9, 4)] * 3), partial(sdpa, dropout_p=0.5)
    results = []
    for function in (attention, partial(checkpoint, attention, use_reentrant=False)):
        torch.manual_seed(0)
        result = fuseline.compile(lambda *args, function=function: function(*args), strict=True)(*inputs)
        results.append([result, torch.autograd.grad(result.square().sum(), inputs)])
    assert_same(*results)


def test_the_ops_mean_the_same_in_pytorch():
    inputs = leaves((2, 4, 9, 4), (2, 2, 11, 4), (2, 2, 11, 3))
    seed, mask = torch.arange(4, dtype=torch.int32), sample(9, 11, dtype=torch.bool)

    def attention(q, k, v):
        return ATTENTION(q, k, v, mask, seed, 0.3, True, None, [2, 4, 9, 3])[0]

    check_gradients(attention, *inputs)


def test_pytorchs_own_op_has_its_gradients():
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    check_gradients(lambda *args: flash(*args, is_causal=True)[0], *leaves(*[(2, 2, 9, 4)] * 3))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("is_decoding", [False, True])
def test_random_shapes_and_masks(dtype, is_decoding):
    def written_out(q, k, v, mask):
        k, v = (x.repeat_interleave(3, 1) for x in (k, v))
        weights = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~mask, -1e30).softmax(-1)
        return (weights * mask) @ v

    fast, choose = fuseline.compile(partial(sdpa, enable_gqa=True), strict=True), random.Random(0).choice
    for _ in range(60):
        rows = 1 if is_decoding else choose([2, 15, 16, 17, 48, 49, 97, 197, 300, 610])
        keys, depth, width = choose([2, 7, 64, 127, 129, 400]), *(choose([2, 16, 40, 64, 129]) for _ in "kv")
        q, k, v = inputs = leaves((2, 6, rows, depth), (2, 2, keys, depth), (2, 2, keys, width), dtype=dtype)
        ahead = torch.arange(keys) - torch.arange(rows)[:, None]
        mask = (ahead < choose([1, 70, 1000])) & (ahead > choose([-1000, -20, 130]))
        mask = mask & (torch.arange(keys) < torch.randint(keys + 1, (2, 1, 1, 1)))
        for x, dims in ((q, [3] if is_decoding else [2, 3]), (k, [2, 3]), (v, [2, 3])):
            torch._dynamo.mark_dynamic(x, dims)
        torch._dynamo.mark_dynamic(mask, [3] if is_decoding else [2, 3])
        slope = sample(2, 6, rows, width, dtype=dtype)
        results = fast(*inputs, mask), written_out(*inputs, mask)
        assert_same(*([result, torch.autograd.grad(result, inputs, slope)] for result in results))
