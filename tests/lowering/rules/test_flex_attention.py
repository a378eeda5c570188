"""`flex_attention` as one `Attend`: eager's answers, the formula's gradients, and no matrix of scores."""

import math
from functools import partial

import pytest
import torch
from harness import assert_same, sample, spy
from torch import nn
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    and_masks,
    create_block_mask,
    flex_attention,
    or_masks,
)
from torch.utils.checkpoint import checkpoint
from training import leaves

import fuseline
from fuseline.runtime import launch

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

WITH_LOG_SUM = AuxRequest(lse=True)


@pytest.fixture
def target(check):
    return check.keywords["target"]


@pytest.fixture(autouse=True)
def eager_is_not_compiled(monkeypatch):
    """Eager captures each `score_mod` with Dynamo, which only takes time."""
    monkeypatch.setattr("torch.nn.attention.flex_attention._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)


def blocks(mask_mod, rows, keys=None, samples=None, **options):
    return create_block_mask(mask_mod, samples, None, rows, keys or rows, device="cpu", **options)


def causal(b, h, i, j):
    return i >= j


def window(b, h, i, j):
    return (i >= j) & (i - j < 100)


def alibi(score, b, h, i, j):
    return score - 0.02 * (h + 1) * (i - j)


def soft_cap(score, b, h, i, j):
    return 2 * torch.tanh(score / 2)


def documents(*lengths):
    ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    return lambda b, h, i, j: ids[i] == ids[j]


def formula(q, k, v, score_mod=None, mask_mod=None):
    """The result and the log-sum-exp. Both functions must broadcast."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    positions = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = score_mod(scores, *positions) if score_mod else scores
    scores = scores.where(mask_mod(*positions), -math.inf) if mask_mod else scores
    return torch._safe_softmax(scores, -1) @ v, scores.logsumexp(-1)


def assert_same_gradients(actual, expected, inputs):
    slope = torch.randn_like(expected)
    assert_same(*((result, torch.autograd.grad(result, inputs, slope)) for result in (actual, expected)))


def test_a_window_with_alibi(check):
    mask = blocks(window, 300)
    check(lambda *x: flex_attention(*x, alibi, mask), *sample(3, 1, 2, 300, 16), kernels=1)


def test_a_window_on_both_sides_needs_no_search(check):
    mask = blocks(lambda b, h, i, j: (i - j).abs() < 20, 150)
    check(partial(flex_attention, block_mask=mask), *sample(3, 1, 1, 150, 8), kernels=1)


def test_documents_with_soft_capping_and_grouped_queries(check):
    mask = blocks(and_masks(causal, documents(150, 7, 113)), 270, BLOCK_SIZE=(32, 64))

    def attend(q, k, v):
        return flex_attention(q, k, v, soft_cap, mask, 0.4, enable_gqa=True, return_aux=WITH_LOG_SUM)

    check(attend, sample(1, 270, 4, 8).transpose(1, 2), sample(1, 2, 270, 8), sample(1, 2, 270, 5))


def test_captured_tables_and_rows_that_are_wholly_masked(check):
    lengths, buckets, table = torch.tensor([0, 140]), torch.randint(7, (33, 150)), sample(2, 7)
    mask = blocks(lambda b, h, i, j: (j < lengths[b]) & (i != 3), 33, 150, samples=2)

    def attend(*operands):
        def biased(score, b, h, i, j):
            return score + table[h, buckets[i, j]]

        return flex_attention(*operands, biased, mask, return_aux=WITH_LOG_SUM)

    check(attend, sample(2, 2, 33, 8), *sample(2, 1, 2, 150, 8))


def test_decoding_at_an_offset(check):
    offset = torch.tensor(250)
    sinks = or_masks(lambda b, h, i, j: j < 4, lambda b, h, i, j: j > i + offset - 40)
    mask = blocks(and_masks(sinks, lambda b, h, i, j: j <= i + offset), 1, 400)
    check(partial(flex_attention, block_mask=mask), sample(2, 2, 1, 16), *sample(2, 2, 2, 400, 16))


def test_only_the_mask_mod_counts_as_in_eager():
    """The tables of this mask leave out blocks that its function shows."""
    counts, columns = torch.ones(1, 1, 3, dtype=torch.int32), torch.zeros(1, 1, 3, 3, dtype=torch.int32)
    mask = BlockMask.from_kv_blocks(counts, columns, BLOCK_SIZE=16, mask_mod=causal)
    attend, operands = partial(flex_attention, block_mask=mask), sample(3, 1, 2, 48, 8)
    assert_same(fuseline.compile(attend, strict=True)(*operands), attend(*operands))


@pytest.mark.parametrize("mask_mod", [causal, documents(130, 140)], ids=["causal", "documents"])
def test_a_mask_hides_a_key_that_is_nan_but_not_a_value(check, mask_mod):
    q, k, v = sample(3, 1, 2, 270, 8)
    k[0, 0, 260, 1] = v[0, 1, 260, 2] = math.nan
    check(partial(flex_attention, block_mask=blocks(mask_mod, 270)), q, k, v)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_types(check, dtype):
    attend = partial(flex_attention, score_mod=alibi, block_mask=blocks(causal, 37), return_aux=WITH_LOG_SUM)
    check(attend, *sample(3, 1, 2, 37, 16, dtype=dtype))


def test_scores_that_ignore_the_product(check):
    check(partial(flex_attention, score_mod=lambda score, b, h, i, j: (i - j) / 4), *sample(3, 1, 2, 9, 4))


def test_a_mask_that_is_made_inside_for_any_length():
    def attend(q, k, v, ids):
        mask = blocks(lambda b, h, i, j: (ids[i] == ids[j]) & (i >= j), q.shape[2])
        return flex_attention(q, k, v, alibi, mask)

    fast = fuseline.compile(attend, strict=True, dynamic=True)
    for length in (150, 290, 333):
        inputs = *sample(3, 2, 2, length, 8), torch.arange(length) // 70
        with torch.compiler.set_stance("default" if length < 300 else "fail_on_recompile"):
            actual = fast(*inputs)
        assert_same(actual, attend(*inputs))


def test_a_symbolic_length_takes_one_kernel():
    fast = fuseline.compile(lambda *operands: flex_attention(*operands), strict=True)
    for length in (20, 30):
        operands = [sample(2, 3, length, 16) for _ in range(3)]
        assert_same(fast(*operands), formula(*operands)[0])
    assert len(fuseline.explain(fast, *operands).kernels) == 1


def test_an_index_out_of_range_raises():
    table = sample(5)
    attend = partial(flex_attention, score_mod=lambda score, b, h, i, j: score + table[i + j])
    with pytest.raises(IndexError):
        fuseline.compile(attend, strict=True)(*sample(3, 1, 1, 4, 4))


@pytest.mark.parametrize(
    ("score_mod", "mask_mod"),
    [(alibi, window), (soft_cap, documents(131, 139)), (alibi, None)],
    ids=["window", "documents", "no mask"],
)
def test_gradients(target, score_mod, mask_mod):
    inputs = leaves((1, 2, 270, 8), (1, 1, 270, 8), (1, 1, 270, 4))
    mask = mask_mod and blocks(mask_mod, 270)
    attend = partial(flex_attention, score_mod=score_mod, block_mask=mask, enable_gqa=True)
    actual = fuseline.compile(attend, strict=True, target=target)(*inputs)
    assert_same_gradients(actual, formula(*inputs, score_mod, mask_mod)[0], inputs)


def test_gradients_of_the_log_sum_and_of_captured_tensors(target):
    *operands, slopes, table = inputs = leaves((2, 2, 19, 8), (1, 2, 23, 8), (1, 2, 23, 8), (2,), (2, 41))
    mask = blocks(causal, 19, 23, samples=2)

    def learned(score, b, h, i, j):
        return score * slopes[h] + table[h, i - j + 22] + slopes[1 - h].detach() * j / 9

    def attend(*operands):
        result, statistics = flex_attention(*operands, learned, mask, return_aux=WITH_LOG_SUM)
        return result * statistics.lse[..., None]

    result, log_sum = formula(*operands, learned, causal)
    actual = fuseline.compile(attend, strict=True, target=target)(*operands)
    assert_same_gradients(actual, result * log_sum[..., None], inputs)


def test_gradients_of_masked_rows_in_a_checkpoint_at_any_length():
    def attend(*operands):
        return flex_attention(*operands, block_mask=blocks(later, operands[0].shape[2]))

    fast = fuseline.compile(lambda *x: checkpoint(attend, *x, use_reentrant=False), strict=True, dynamic=True)
    for length in (140, 150):
        inputs = leaves(*[(2, 2, length, 8)] * 3, dtype=torch.float64)
        assert_same_gradients(fast(*inputs), formula(*inputs, None, later)[0], inputs)


@pytest.mark.parametrize(
    ("score_mod", "mask_mod"), [(None, window), (alibi, causal), (soft_cap, documents(600, 424))]
)
def test_memory_grows_with_the_length(monkeypatch, score_mod, mask_mod):
    programs = spy(monkeypatch, launch, "load")
    attend = partial(flex_attention, score_mod=score_mod, block_mask=blocks(mask_mod, 1024))
    fuseline.compile(attend, strict=True)(*leaves(*[(1, 2, 1024, 8)] * 3)).sum().backward()
    assert len(programs) == 2
    for plan in (program.plan for program in programs):
        in_tensors = sum(4 * math.prod(layout.shape) for layout in plan.tensors.values())
        assert in_tensors + (plan.arena.bytes if plan.arena else 0) < 1024 * 2 * 8 * 4 * 8
        assert plan.scratch_bytes < 1 << 20


@pytest.mark.parametrize("mask_mod", [window, documents(*[100] * 6)], ids=["window", "documents"])
def test_masked_keys_are_skipped(mask_mod):
    """The scores of keys that lie far from their query would be out of range."""
    table = sample(300)
    attend = partial(flex_attention, block_mask=blocks(mask_mod, 600))

    def looked_up(score, b, h, i, j):
        return score + table[(i - j).abs()]

    inputs = leaves(*[(1, 1, 600, 8)] * 3)
    expected = formula(*inputs, lambda s, b, h, i, j: s + table[(i - j).abs() % 300], mask_mod)[0]
    assert_same_gradients(fuseline.compile(attend, strict=True)(*inputs, looked_up), expected, inputs)


def shifted(score, b, h, i, j):
    return score - j / 50


def later(b, h, i, j):
    return i - 2 > j


@pytest.mark.parametrize(
    ("score_mod", "mask_mod"),
    [
        (None, later),
        pytest.param(shifted, None, marks=pytest.mark.sweep),
        pytest.param(soft_cap, documents(131, 139), marks=pytest.mark.sweep),
    ],
)
def test_every_candidate_of_a_gpu(score_mod, mask_mod):
    targets = pytest.importorskip("targets")
    length, mask = (40, blocks(later, 40)) if mask_mod is later else (270, mask_mod and blocks(mask_mod, 270))
    attend = partial(flex_attention, score_mod=score_mod, block_mask=mask, return_aux=WITH_LOG_SUM)

    def compare():
        inputs = leaves(*[(1, 1, length, 16)] * 3)
        actual, statistics = fuseline.compile(attend, strict=True, target="triton")(*inputs)
        expected, log_sum = formula(*inputs, score_mod, mask_mod)
        assert_same(statistics.lse, log_sum)
        assert_same_gradients(actual, expected, inputs)

    targets.every_candidate(compare)


def test_it_can_be_verified_or_left_to_pytorch():
    attend = partial(flex_attention, score_mod=soft_cap, block_mask=blocks(window, 140))
    for options in ({"verify": True, "strict": True}, {"deny_ops": "flex_attention"}):
        inputs = leaves(*[(1, 2, 140, 8)] * 3)
        fast = fuseline.compile(attend, **options)
        assert_same_gradients(fast(*inputs), formula(*inputs, soft_cap, window)[0], inputs)
    assert not fuseline.explain(fast, *inputs).kernels


def test_a_fault_while_it_is_written_out_leaves_a_graph_that_runs(monkeypatch):
    def attend(x):
        return flex_attention(x, x, x, lambda score, b, h, i, j: score * 3) + 1

    monkeypatch.setattr("fuseline.compiler.rewrites.flex_attention._forward", lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        assert_same(fuseline.compile(attend)(x := sample(1, 2, 9, 16)), attend(x))


def test_export(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.slopes, self.mask = nn.Parameter(sample(2)), blocks(window, 140)

        def forward(self, q, k, v):
            return flex_attention(q, k, v, lambda score, b, h, i, j: score * self.slopes[h], self.mask)

    model, operands = Model().eval(), tuple(x.clone() for x in sample(3, 1, 2, 140, 8))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.nn.attention.flex_attention._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", False)
        fuseline.export(model, tmp_path / "saved", operands)
    with torch.no_grad():
        assert_same(fuseline.load(tmp_path / "saved")(*operands), model(*operands))
