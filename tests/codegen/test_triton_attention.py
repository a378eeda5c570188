"""Attention's candidates on a GPU: each gives eager's answer, and ours skip and split their work."""

import math
from contextlib import contextmanager
from functools import partial
from unittest import mock

import harness
import pytest
import targets
import torch
import torch.nn.functional as F
from harness import assert_same, sample
from training import check_gradients, leaves
from triton.runtime.interpreter import InterpreterBuilder

import fuseline
from fuseline.codegen.triton.attention import composite, skipping
from fuseline.codegen.triton.source import emit
from fuseline.runtime.triton import steps
from fuseline.runtime.triton.tuning import Tuner

sdpa = F.scaled_dot_product_attention
grouped = partial(sdpa, enable_gqa=True)
check = partial(harness.check, target="triton")
BF16, INF, NAN = torch.bfloat16, math.inf, math.nan


def qkv(heads, rows, keys, width, key_heads=None, dtype=torch.float32):
    shapes = ((heads, rows), *[(key_heads or heads, keys)] * 2)
    return [sample(1, length, count, width, dtype=dtype).transpose(1, 2) for count, length in shapes]


@contextmanager
def preferring(prefix):
    """Runs the candidate whose name starts so wherever there is one. Fails if there never is."""
    found = set()

    def preferred(tuner):
        choices = tuner.site.choices
        wanted = [choice for name, choice in choices.items() if name.startswith(prefix)]
        found.update(wanted)
        return wanted or list(choices.values())

    with mock.patch.object(Tuner, "_preferred", preferred), targets.bounds_checked():
        yield found
    assert found


@contextmanager
def counted_products():
    """Gives a list with the multiplications of each `tl.dot` that runs."""
    products, dot = [], InterpreterBuilder.create_dot

    def counting(self, left, right, *args):
        products.append(left.data.size * right.data.shape[1])
        return dot(self, left, right, *args)

    with mock.patch.object(InterpreterBuilder, "create_dot", counting):
        yield products


def ahead(q, k):
    return torch.arange(k.shape[-2]) - torch.arange(q.shape[-2])[:, None]


def in_a_window(q, k, v):
    return sdpa(q, k, v, (ahead(q, k) <= 0) & (ahead(q, k) > -30))


def written_causal(q, k, v):
    return (q @ k.mT / 4).masked_fill(ahead(q, k) > 0, -INF).softmax(-1) @ v


def filled(fill, q, k, v, mask):
    return (q @ k.mT / 4).masked_fill(~mask, fill).softmax(-1) @ v


def biased(q, k, v, bias):
    return (q @ k.mT / 4 + bias).softmax(-1) @ v


def poisoned(operands):
    """The operands as they are, and then with a NaN or an infinity in a late position of each."""
    yield operands
    for which, number in ((0, NAN), (1, NAN), (2, NAN), (2, INF)):
        changed = [x.clone() for x in operands]
        changed[which][0, -1, -3 if operands[which].shape[2] > 3 else 0, 1] = number
        yield changed


@pytest.mark.parametrize(("depth", "width"), [(80, 96), (72, 300), (300, 1)])
def test_heads_in_pieces(depth, width):
    q, k, _ = qkv(1, 20, 70, depth, dtype=BF16)
    with counted_products() as products:
        check(sdpa, q, k, sample(1, 1, 70, width, dtype=BF16))
    assert (depth, width) != (80, 96) or sum(products) == 32 * 128 * (80 + 96)


def test_gradients_of_heads_in_pieces():
    check_gradients(partial(sdpa, is_causal=True), *leaves(*[(1, 1, 40, 48)] * 3), target="triton")


def test_half_values_keep_float32_weights_for_a_float32_result():
    check(lambda *xs: sdpa(*(x.float() for x in xs)), *qkv(1, 9, 20, 16, dtype=BF16))


@pytest.fixture
def small_masks_are_skipped(monkeypatch):
    monkeypatch.setattr(skipping, "FEWEST_SCORES_BY_DATA", 0)


LENGTH = 256
TRIANGLE = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
LOWEST = torch.finfo(torch.float32).min
SKIPPED = {
    "window": (in_a_window, ()),
    "written": (written_causal, ()),
    "tensor": (sdpa, (TRIANGLE,)),
    "finite bias": (biased, (torch.where(TRIANGLE & (torch.arange(LENGTH) > 1), 0, LOWEST),)),
}


@pytest.mark.parametrize("name", SKIPPED)
def test_masked_blocks_are_skipped_but_hide_no_nan(small_masks_are_skipped, name):
    attention, mask = SKIPPED[name]
    first, *others = ([*operands, *mask] for operands in poisoned(qkv(1, LENGTH, LENGTH, 16)))
    with counted_products() as products:
        check(attention, *first)
    assert sum(products) <= 0.85 * LENGTH * LENGTH * 32
    check(attention, *first, more=others)


def test_is_causal_skips_with_no_kernel_before_it():
    with targets.bound_variants() as variants, counted_products() as products:
        check(partial(sdpa, is_causal=True), *qkv(1, LENGTH, LENGTH, 16))
    assert len(variants) == 1 and sum(products) <= 0.65 * LENGTH * LENGTH * 32


@pytest.mark.parametrize("name", ["window", "tensor"])
def test_gradients_skip_masked_blocks_but_hide_no_nan(small_masks_are_skipped, name):
    attention, mask = SKIPPED[name]
    fast, slope = fuseline.compile(attention, strict=True, target="triton"), sample(1, 1, LENGTH, 16)

    def compare(operands):
        inputs = [x.requires_grad_() for x in operands]
        assert_same(*(torch.autograd.grad(fn(*inputs, *mask), inputs, slope) for fn in (fast, attention)))

    first, *others = poisoned(qkv(1, LENGTH, LENGTH, 16))
    with counted_products() as products:
        compare(first)
    assert sum(products) <= 0.65 * LENGTH * LENGTH * 16 * 9
    compare(others[1])


def test_decoding_packs_its_heads_and_splits_keys_of_any_length():
    calls = []
    for keys in (300, 515, 100):
        mask = torch.arange(keys) < torch.tensor([keys - 9, 40, 0, keys] * 2).view(1, 8, 1, 1)
        calls.append([*qkv(8, 1, keys, 16, key_heads=2), mask])
    calls += [[*operands, calls[1][3]] for operands in poisoned(calls[1][:3])]
    with preferring("split"):
        check(grouped, *calls[0], more=calls[1:])
    with counted_products() as products:
        check(grouped, *calls[0])
    assert sum(products) == 2 * 16 * 320 * 32  # each of two groups is one tile of 16 rows


def test_split_keys_give_the_statistics_for_gradients():
    with preferring("split"):
        check_gradients(grouped, *leaves((1, 4, 3, 16), *[(1, 2, 300, 16)] * 2), target="triton")


def rotated_and_merged(q, k, v, cos):
    q, k = (x * cos + x.roll(8, -1) for x in (q, k))
    return grouped(q, k, v, is_causal=True).transpose(1, 2).flatten(2).sin()


FUSED = {
    "causal groups": (rotated_and_merged, lambda: [*qkv(4, 20, 20, 16, 2), sample(20, 16)]),
    "mask": (grouped, lambda: [*qkv(4, 5, 21, 12, 1), torch.rand(5, 21) > torch.arange(5)[:, None] / 4]),
    "bias": (partial(sdpa, scale=0.3), lambda: [*(x[0] for x in qkv(2, 1, 21, 8)), sample(2, 1, 21)]),
    "five dimensions": (sdpa, lambda: [sample(2, 3, 2, 9, 8), sample(2, 1, 2, 7, 8), sample(3, 1, 7, 8)]),
}


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("name", FUSED)
def test_the_library_computes_both_passes(name, dtype):
    attention, make = FUSED[name]
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in make()]
    for x in inputs[:3]:
        x.requires_grad_()
    with preferring("library") as found, counted_products() as products:
        check_gradients(attention, *inputs, target="triton")
    assert len(found) == 2 and not products


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 2)])
def test_the_library_computes_some_gradients(wanted):
    inputs = [x.requires_grad_(position in wanted) for position, x in enumerate(qkv(2, 9, 11, 8))]
    with preferring(("library", "composite")), counted_products() as products:
        check_gradients(sdpa, *inputs, target="triton")
    assert not products


@pytest.mark.parametrize("library_pass", ["attention", "attention_backward"])
def test_one_pass_in_the_library_suits_the_other_in_triton(library_pass):
    def preferred(tuner):
        choices = tuner.site.choices.values()
        ops = {choice: [getattr(step, "op", None) for step in choice.candidate.steps] for choice in choices}
        return sorted(choices, key=lambda choice: library_pass not in ops[choice])

    attention, make = FUSED["mask"]
    *operands, mask = make()
    with mock.patch.object(Tuner, "_preferred", preferred), counted_products() as products:
        check_gradients(
            attention, *(x.requires_grad_() for x in operands), mask, target="triton", verify=True
        )
    assert products


def test_the_library_takes_symbolic_sizes():
    with preferring("library"), counted_products() as products:
        check(grouped, *qkv(4, 9, 17, 8, 2), more=[qkv(6, 5, 3, 20, 2)], dynamic=True)
        check_gradients(sdpa, *leaves(*[(2, 3, 9, 8)] * 3), target="triton", dynamic=True)
    assert not products


HOLES = (torch.arange(40) < 30) & (torch.arange(40)[:, None] != 7)
WRITTEN = {
    "causal": (written_causal, ()),
    "infinite fill": (partial(filled, -INF), (HOLES,)),
    "finite fill": (partial(filled, -1e4), (HOLES,)),
    "bias": (biased, (torch.where(HOLES, 0.0, LOWEST),)),
}


@pytest.mark.parametrize("name", WRITTEN)
def test_written_out_attention_keeps_its_meaning_in_the_library(name):
    attention, mask = WRITTEN[name]
    first, *others = ([*operands, *mask] for operands in poisoned(qkv(2, 40, 40, 16)))
    with preferring("library"):
        check(attention, *first, more=others)


def test_written_out_attention_is_not_computed_twice():
    with preferring("library"), counted_products() as products:
        check(written_causal, *qkv(2, 40, 40, 16, dtype=BF16))
    assert not products


@pytest.mark.parametrize(
    "attention",
    [
        lambda q, k, v: (q @ k.mT / 9).tanh().mul(9).softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT).masked_fill(ahead(q, k) > 0, -3.0).softmax(-1) @ v,
        lambda q, k, v: sdpa(q.double(), k.double(), v.double(), HOLES),
    ],
)
def test_other_formulas_have_the_composite(attention):
    with preferring("composite"), counted_products() as products:
        check(attention, *qkv(2, 40, 40, 16))
    assert not products


def with_library_in(*passes):
    """Chooses the candidates that call PyTorch for the forward pass, the backward pass, both or neither."""

    def preferred(tuner):
        wanted = ("forward" if torch._C._current_graph_task_id() < 0 else "backward") in passes
        return sorted(
            tuner.site.choices.values(), key=lambda choice: choice.candidate.calls_library != wanted
        )

    return mock.patch.object(Tuner, "_preferred", preferred)


def both_passes(attention, *inputs):
    torch.manual_seed(0)
    result = attention(*inputs)
    slope = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result.dtype)
    return result, torch.autograd.grad(result, inputs[:3], slope)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(composite, "TILE_BYTES", 1500)
    yield
    emit.cache_clear()


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_the_composite_draws_the_same_bits_for_dropout_in_each_tile(small_tiles, monkeypatch, dynamic):
    def attention(q, k, v):
        return sdpa(q, k, v, dropout_p=0.3, is_causal=True)

    def run(*passes):
        with with_library_in(*passes), targets.bounds_checked(), counted_products() as products:
            fast = fuseline.compile(attention, strict=True, target="triton", dynamic=dynamic)
            results = both_passes(fast, *inputs)
        assert bool(products) == (len(passes) < 2)
        return results

    # No count of tiles divides these lengths, and cuBLAS needs copies of operands in this layout.
    inputs = [sample(2, length, 2, 8).transpose(1, 2).requires_grad_() for length in (13, 11, 11)]
    loops, expected = harness.spy(monkeypatch, steps, "_loop_step"), run()
    assert_same(run("forward", "backward"), expected)
    assert len(set(loops)) >= 3 and all(loop.tile_rows != loop.rows for loop in loops)
    assert_same(run("backward"), expected)


def test_overlapping_tiles_add_to_a_tensor_once(small_tiles):
    def attention(total, q, k, v):
        return total.add_((q @ k.mT / 9).tanh().softmax(-1) @ v)

    with preferring("composite"):
        check(attention, sample(1, 2, 23, 8), *qkv(2, 23, 21, 8))


@pytest.mark.parametrize("passes", [("forward",), ("backward",), ("forward", "backward")], ids="+".join)
def test_a_row_under_a_finite_mask_has_equal_weights_whoever_computes_it(passes):
    inputs = [x.requires_grad_() for x in qkv(2, 40, 40, 16)] + [torch.where(HOLES, 0.0, LOWEST)]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = both_passes(sdpa, *inputs)
    with with_library_in(*passes), targets.bounds_checked(), targets.bound_variants() as variants:
        assert_same(both_passes(fuseline.compile(sdpa, strict=True, target="triton"), *inputs), expected)
    epilogues = sum("library_epilogue" in variant.name for variant in variants)
    assert epilogues == ("forward" in passes) + 2 * ("backward" in passes)


def test_a_library_that_won_may_refuse_a_later_call():
    inputs = qkv(2, 9, 11, 8)
    fast = fuseline.compile(lambda *xs: sdpa(*xs), strict=True, target="triton")
    with preferring("library"), counted_products() as products:
        assert_same(fast(*inputs), sdpa(*inputs))
        assert not products
        with mock.patch.object(torch, "_fused_sdp_choice", side_effect=RuntimeError("No available kernel")):
            result = fast(*inputs)
    assert products
    assert_same(result, sdpa(*inputs))


def test_every_candidate_of_one_tensor_that_attends_to_itself():
    """The three gradients are added up, so one nest of the backward pass reads what another stores."""
    names = targets.every_candidate(
        lambda: check_gradients(
            lambda x: sdpa(x, x, x, is_causal=True), *leaves((1, 2, 9, 8)), target="triton"
        )
    )
    assert "library" in names


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("rows", "keys", "width"), [(1, 9, 8), (9, 1, 8), (1, 1, 8), (9, 20, 1), (20, 9, 24)]
)
@pytest.mark.parametrize("is_causal", [False, True])
def test_every_candidate_at_small_sizes(rows, keys, width, is_causal):
    attention, slope = partial(sdpa, is_causal=is_causal), sample(2, 2, rows, width)
    inputs = leaves((2, 2, rows, 8), (2, 2, keys, 8), (2, 2, keys, width))

    def compare():
        results = [
            fn(*inputs) for fn in (fuseline.compile(attention, strict=True, target="triton"), attention)
        ]
        assert_same(*([result, torch.autograd.grad(result, inputs, slope)] for result in results))

    targets.every_candidate(compare)


@pytest.mark.sweep
def test_every_candidate_of_two_backward_passes():
    def attention(q, k, v):
        first, second = sdpa(q, k, v.detach()), sdpa(q.detach(), k.detach(), v)
        return first * second.roll(1, 2)

    inputs = leaves(*[(1, 2, 9, 8)] * 3)
    targets.every_candidate(lambda: check_gradients(attention, *inputs, target="triton"))


@pytest.mark.sweep
def test_every_candidate_of_a_window_with_symbolic_sizes():
    first, *others = (qkv(2, length, length, 16) for length in (20, 300))
    names = targets.every_candidate(lambda: check(in_a_window, *first, more=others))
    assert {name.split()[0] for name in names} >= {"skipping", "library"}


@pytest.mark.sweep
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_llama_has_the_library_in_inference_and_training(implementation):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attn_implementation": implementation}
    llama = transformers.LlamaModel(transformers.LlamaConfig(**sizes, **heads))
    mask = (torch.arange(9) < torch.tensor([[9], [6]])).long()

    def read(x):
        return llama(inputs_embeds=x, attention_mask=mask, use_cache=False).last_hidden_state

    with preferring("library") as found:
        with torch.no_grad():
            check(read, sample(2, 9, 32))
        (x,), slope = leaves((2, 9, 32)), sample(2, 9, 32)
        fast = fuseline.compile(read, strict=True, target="triton")
        assert_same(*(torch.autograd.grad(fn(x), x, slope) for fn in (fast, read)))
    ops = [step.op for choice in found for step in choice.candidate.steps if hasattr(step, "op")]
    assert "attention" in ops and ("attention_backward" in ops) == (implementation == "sdpa")
