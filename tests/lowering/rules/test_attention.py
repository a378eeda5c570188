"""Attention, as `scaled_dot_product_attention` and written out."""

import math
from functools import partial

import harness
import pytest
import torch
import torch.nn.functional as F
from harness import check_interpreted, sample
from torch import nn

import fuseline

sdpa = F.scaled_dot_product_attention


def qkv(batch, rows, keys, depth, width=None, dtype=torch.float32):
    shapes = ((rows, depth), (keys, depth), (keys, width or depth))
    return [sample(*batch, *shape, dtype=dtype) for shape in shapes]


def soft_capped(q, k, v):
    at = torch.arange(q.shape[-2])
    ahead = at[None, :] - at[:, None]
    scores = 30 * torch.tanh(q @ k.transpose(-1, -2) / 240) + 0.05 * ahead
    return scores.masked_fill(ahead > 0, -math.inf).softmax(-1) @ v


def biased(q, k, v, bias):
    return (q @ k.mT * 0.25 + bias).softmax(-1, dtype=torch.float32).to(v.dtype) @ v


def filled(filler, q, k, v, mask):
    return (q @ k.mT).masked_fill(mask, filler).softmax(-1) @ v


def test_causal_with_grouped_queries(check):
    q, k, v = sample(2, 6, 70, 24), sample(2, 2, 83, 24), sample(2, 2, 83, 24)
    check(partial(sdpa, is_causal=True, enable_gqa=True), q, k, v, kernels=1)


@pytest.mark.parametrize(("rows", "keys", "width"), [(1, 256, 64), (3, 200, 40)])
def test_decoding_from_a_mostly_masked_cache(check, rows, keys, width):
    q, k, v = sample(2, 4, rows, width), sample(2, 2, keys, width), sample(2, 2, keys, width)
    mask = torch.arange(keys) < torch.tensor([70, 5]).view(2, 1, 1, 1)
    check(partial(sdpa, enable_gqa=True), q, k, v, mask, kernels=1)


@pytest.mark.parametrize("filler", [-math.inf, torch.finfo(torch.float32).min])
def test_long_keys_are_split_for_a_single_query(filler):
    """Some spans are masked whole, one row is, and one has a NaN under its mask."""
    attend = partial(sdpa, enable_gqa=True)
    q, k, v = sample(4, 6, 1, 24), sample(4, 2, 2500, 24), sample(4, 2, 2500, 72)
    first, end = torch.tensor([[0, 1300, 0, 0], [2500, 1700, 0, 90]]).view(2, 4, 1, 1, 1)
    bias = torch.where((first <= torch.arange(2500)) & (torch.arange(2500) < end), 0, filler)
    v[3, 0, 2000, 5] = math.nan
    fast = fuseline.compile(attend, strict=True)
    one, *others = harness.on_threads(lambda: fast(q, k, v, bias))
    harness.assert_same(one, attend(q, k, v, bias))
    harness.assert_same(others, [one, one], exact=True)


def test_gradients_of_long_attention_with_one_query_or_one_key():
    for rows, keys in ((1, 700), (700, 1)):
        inputs = [x.requires_grad_() for x in qkv((1, 2), rows, keys, 16, dtype=torch.float64)]
        results = [attend(*inputs) for attend in (fuseline.compile(sdpa, strict=True), sdpa)]
        harness.assert_same(*[(out, torch.autograd.grad(out.square().sum(), inputs)) for out in results])


@pytest.mark.parametrize("batch", [(), (3,), (2, 1, 2)])
def test_any_rank_and_value_width(check, batch):
    check(partial(sdpa, scale=0.3), *qkv(batch, 19, 9, 5, 17), sample(19, 9), kernels=1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_types(check, dtype):
    check(sdpa, *qkv((1, 2), 17, 70, 16, dtype=dtype), sample(17, 70, dtype=torch.bool), kernels=1)


def test_symbolic_sizes(check):
    more = [qkv((3, 2), 70, 131, 20), qkv((2, 2), 2, 3, 80)]
    check(partial(sdpa, is_causal=True), *qkv((2, 3), 9, 17, 8), more=more, dynamic=True, kernels=1)


@pytest.mark.parametrize(("rows", "keys"), [(0, 3), (3, 0), (3, 1)])
def test_degenerate_sizes(rows, keys):
    harness.check(sdpa, *qkv((2, 2), rows, keys, 4))


def test_a_soft_cap_and_alibi(check):
    report = check(soft_capped, *qkv((2, 2), 131, 131, 16), kernels=1)
    assert report.kernels[0].bytes == 4 * sample(2, 2, 131, 16).nbytes  # three operands and the result


def test_softmax_in_float32_between_half_products(check):
    check(biased, *qkv((2,), 9, 33, 16, dtype=torch.float16), sample(9, 33, dtype=torch.float16), kernels=1)


@pytest.mark.parametrize("result", ["bqhd", "bdhq"])
def test_einsum(check, result):
    def attention(q, k, v):
        weights = torch.einsum("bkhd,bqhd->bhkq", k, q).softmax(-2)
        return torch.einsum(f"bkhd,bhkq->{result}", v, weights)

    check(attention, sample(2, 7, 3, 8), sample(2, 9, 3, 8), sample(2, 9, 3, 5), kernels=1)


def test_a_softmax_written_out_over_two_products(check):
    def attention(q, k, v, more_q, more_k):
        scores = q @ k.mT + more_q @ more_k.mT
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        return weights / weights.sum(-1, keepdim=True) @ v

    check(attention, *qkv((2,), 9, 11, 8), *qkv((2,), 9, 11, 5)[:2], kernels=1)


def holed_mask():
    """True where hidden: whole rows, whole blocks of keys, and a scattering."""
    mask = torch.rand(40, 400) < 0.2
    mask[:, :128] = mask[:, 250:390] = mask[3] = mask[20:] = True
    return mask


@pytest.mark.parametrize("filler", [-math.inf, -1e9])
def test_fully_masked_rows_follow_the_spelling(check, filler):
    check(partial(filled, filler), *qkv((), 40, 400, 8), holed_mask(), kernels=1)


def test_fully_masked_rows_under_a_bias(check):
    lowest = torch.finfo(torch.float32).min
    first, second = (
        [*qkv((1, 1), 40, 400, 8), torch.where(holed_mask(), filler, 0.0)] for filler in (-math.inf, lowest)
    )
    check(sdpa, *first, more=[second], kernels=1)


@pytest.mark.parametrize("filler", [-math.inf, torch.finfo(torch.float32).min])
def test_a_nan_in_a_masked_block(check, filler):
    q, k, v = qkv((), 20, 512, 8)
    bias = torch.zeros(20, 512)
    bias[:, 128:256] = bias[:, 384:] = filler
    poisoned = v.masked_fill(bias[0, :, None] != 0, math.nan)
    fast = fuseline.compile(biased, strict=True, **check.keywords)
    harness.assert_same(fast(q, k, poisoned, bias), biased(q, k, poisoned, bias))
    harness.assert_same(fast(q, k, v, bias), biased(q, k, v, bias))


@pytest.mark.parametrize("rows", [2, 150])
def test_a_sliding_window(check, rows):
    def attention(q, k, v):
        behind = torch.arange(rows)[:, None] + 200 - torch.arange(500)
        return filled(-math.inf, q / 3, k, v, (behind < 0) | (behind > 40))

    q, k, v = qkv((), rows, 500, 8)
    poisoned = v.index_fill(0, torch.tensor([0, 499]), math.nan)
    fast = fuseline.compile(attention, strict=True, **check.keywords)
    harness.assert_same(fast(q, k, poisoned), attention(q, k, poisoned))
    harness.assert_same(fast(q, k, v), attention(q, k, v))


def test_scores_that_are_not_finite(check):
    q, k, v = qkv((), 20, 140, 8)
    bias = sample(20, 140)
    bias[1, 3], bias[2, 139], bias[3, :130], bias[4, 131] = math.nan, math.inf, -math.inf, 300
    check(biased, q, k, v, bias, kernels=1)


def test_weights_that_are_needed_elsewhere_are_stored():
    def attention(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    harness.check(attention, *qkv((2,), 9, 9, 8), kernels=3)


def test_a_softmax_over_the_queries_is_not_attention():
    harness.check(lambda q, k, v: (q @ k.mT).softmax(-2) @ v, *qkv((2,), 9, 9, 8), kernels=3)


def test_the_fusion_can_be_disabled():
    harness.check(soft_capped, *qkv((2,), 9, 9, 8), kernels=3, disable_fusions=["attention"])


def test_rotary_embeddings_and_head_transposes_are_part_of_it(check):
    def rotated(x, cos, sin):
        low, high = x.chunk(2, -1)
        return x * cos + torch.cat((-high, low), -1) * sin

    def attention(q, k, v, cos, sin):
        q, k, v = (x.view(2, 21, -1, 32).transpose(1, 2) for x in (q, k, v))
        k, v = (
            x[:, :, None].expand(2, 2, 3, 21, 32).reshape(2, 6, 21, 32) for x in (rotated(k, cos, sin), v)
        )
        return sdpa(rotated(q, cos, sin), k, v, is_causal=True).transpose(1, 2).reshape(2, 21, -1)

    inputs = sample(2, 21, 192), sample(2, 21, 64), sample(2, 21, 64), sample(21, 32), sample(21, 32)
    is_cpu = check.keywords["target"] == "cpp"
    check(attention, *inputs, kernels=1 if is_cpu else 2)  # a GPU rotates the keys once, before their loop


def test_a_transformer_encoder_layer():
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).eval()
    padding = torch.arange(9) >= torch.tensor([[9], [6]])
    with torch.no_grad():
        report = harness.check(
            lambda x, mask: layer(x, src_key_padding_mask=mask), sample(2, 9, 32), padding, strides=False
        )
    assert len(report.kernels) <= 7, "\n".join(kernel.ir for kernel in report.kernels)


def test_results_do_not_depend_on_the_thread_count():
    inputs = qkv((3,), 300, 300, 16)
    results = harness.on_threads(partial(fuseline.compile(soft_capped, strict=True), *inputs))
    harness.assert_same(results, [results[0]] * 3, exact=True)
    harness.assert_same(results[0], soft_capped(*inputs))


def test_the_interpreter_agrees():
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    check_interpreted(lambda q, k, v: flash(q, k, v, is_causal=True), *qkv((2, 2), 5, 7, 3))
    check_interpreted(soft_capped, *qkv((2,), 5, 5, 3))


@pytest.mark.parametrize("attention", [sdpa, soft_capped])
def test_the_heads_are_merged_for_the_next_product(attention):
    def block(q, k, v, weight):
        return attention(q, k, v).transpose(1, 2).reshape(2, 9, 24) @ weight

    report = harness.check(block, *qkv((2, 3), 9, 9, 8), sample(24, 5), kernels=2)
    assert "in0[24*i0 + r0]" in report.kernels[1].ir  # a plain matrix, with the heads side by side


def test_groups_of_a_symbolic_size():
    inputs = sample(2, 6, 5, 8), sample(2, 3, 7, 8), sample(2, 3, 7, 8)
    more = [(sample(2, 12, 5, 8), sample(2, 4, 7, 8), sample(2, 4, 7, 8))]
    harness.check(partial(sdpa, enable_gqa=True), *inputs, more=more, dynamic=True, kernels=1)
