"""Which ops share a kernel, and which must stay apart."""

import pytest
import torch
import torch.nn.functional as F
from harness import sample

import fuseline


def rope(x, cos, sin):
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-high, low), dim=-1) * sin


def matrices(count, *shape):
    return [sample(*(shape or (19, 37))) for _ in range(count)]


ONE_KERNEL = {
    "activation_of_sum": lambda x, y: F.gelu(x + y),
    "sum_with_activation": lambda x, y: x + F.silu(y),
    "diamond": lambda x, y: (shared := (x * y).tanh()).exp() + shared.sin(),
    "norm_of_sum": lambda x, y: F.layer_norm(x + y, [37]),
    "sum_and_its_norm": lambda x, y: (total := x + y, F.layer_norm(total, [37])),
    "rms_norm_by_hand": lambda x, y: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + y[0]),
    "masked_softmax": lambda x, y: (x * 0.125).masked_fill(y[:1] > 0.8, -1e9).softmax(-1).half(),
    "softmax_of_norm": lambda x, y: (F.layer_norm(x, [37]) * y).softmax(-1).sum(-1),
    "softmax_over_columns": lambda x, y: (x + y).softmax(0) * y,
    "siblings": lambda x, y: (x.sin(), x.cos() + y, (x.flatten() * 2)),
    "sibling_reductions": lambda x, y: (x.sum(1), (x * y).amax(1), x.exp()),
    "costly_scale_for_each_column": lambda x, y: x / y[0].exp().sqrt(),
    "cosine_similarity": lambda x, y: F.cosine_similarity(x, y),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel(check, name):
    check(ONE_KERNEL[name], *matrices(2), kernels=1)


@pytest.mark.parametrize("name", ["norm_of_sum", "masked_softmax", "siblings", "rms_norm_by_hand"])
def test_one_kernel_for_all_batch_sizes(check, name):
    check(
        ONE_KERNEL[name],
        *matrices(2),
        more=[matrices(2, 4, 37), matrices(2, 300, 37)],
        dynamic=True,
        kernels=1,
    )


def test_rope(check):
    check(rope, sample(2, 3, 9, 64), *matrices(2, 9, 64), kernels=1)
    check(
        rope,
        sample(2, 3, 9, 22),
        *matrices(2, 9, 22),
        more=[(sample(5, 3, 7, 22), *matrices(2, 7, 22))],
        kernels=1,
    )


def test_rows_and_columns_stay_apart(check):
    check(lambda x: x.softmax(0).softmax(1), sample(19, 19), kernels=2)
    check(lambda x: x - x.sum(1), sample(19, 19))
    check(lambda x: (shared := x.exp().tanh()) + shared.t(), sample(19, 19), kernels=2)


def test_fusion_makes_no_cycle(check):
    def around_a_matmul(x, w):
        shared = x.exp()
        return shared, (shared @ w).sum(1, keepdim=True) + shared

    check(around_a_matmul, sample(9, 20), sample(20, 20), kernels=3)


def test_repeated_work_is_done_once(check):
    report = check(lambda x, w: (x @ w).exp() + (x @ w).exp().sum(), sample(9, 20) / 9, sample(20, 7))
    code = "\n".join(kernel.ir for kernel in report.kernels)
    assert (code.count("contract("), code.count("exp(")) == (1, 2)  # one is in the kernel's name


def test_unneeded_work_is_pruned(check):
    def wasteful(x):
        x.softmax(-1).sort()
        return torch.var_mean(x, 1)[1] + 1

    report = check(wasteful, sample(9, 20), kernels=1)
    assert report.kernels[0].ir.count("sweep") == 1


def test_long_chain(check):
    def chain(x):
        for step in range(150):
            x = (x * 0.9 + step % 3).abs() - x * 0.3
        return x

    assert len(check(chain, sample(33)).kernels) <= 3


def block(x, y, w):
    return F.layer_norm(F.linear(x.relu(), w).tanh() + 1, [37]) * 2, (y + 1).exp(), y.sin()


@pytest.mark.parametrize(
    ("disabled", "kernels"),
    [
        ((), 3),
        ("prologue", 4),
        ("epilogue", 3),
        ("epilogue,reduction", 5),
        ("horizontal", 4),
        ("pointwise", 4),
        ("attention", 3),
    ],
)
def test_each_fusion_can_be_turned_off(check, disabled, kernels):
    check(block, *matrices(2), sample(37, 37) / 6, disable_fusions=disabled, kernels=kernels)


def test_ops_without_a_rule_run_between_kernels(check):
    report = check(
        lambda x: torch.linalg.svdvals((x / 8).t()).exp() + 1,
        sample(9, 70),
        strict=False,
        kernels=2,
    )
    assert [(fallback.op, fallback.reason) for fallback in report.fallbacks] == [
        ("aten._linalg_svd.default", "it has no lowering")
    ]


def test_denied_random_numbers_are_drawn_in_eager_order():
    def noisy(x):
        return F.dropout(x, 0.5) + torch.randn_like(x)

    x, results = sample(9, 20), []
    for fn in (noisy, fuseline.compile(noisy, deny_ops="dropout, randn_like")):
        torch.manual_seed(1)
        results.append(fn(x))
    torch.testing.assert_close(*results)
