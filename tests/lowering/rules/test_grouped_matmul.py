"""Grouped matmul, and the mixtures of experts that are written with it."""

import pytest
import torch
import torch.nn.functional as F
from harness import Weighted, assert_close_enough, assert_same, check_interpreted, on_threads, sample

import fuseline


def ends(*lengths):
    return torch.tensor(lengths).cumsum(0).int()


def by_rows(x, offs, w):
    return F.grouped_mm(x, w.transpose(1, 2), offs=offs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_in_groups(check, dtype):
    w = sample(5, 56, 40, dtype=dtype) / 6
    first, *more = [
        (sample(sum(lengths), 40, dtype=dtype), ends(*lengths), w)
        for lengths in [(3, 0, 70, 1, 9), (0, 0, 0, 0, 83), (2, 1, 0, 0, 0), (0, 0, 1, 0, 0)]
    ]
    check(lambda *args: by_rows(*args).relu(), *first, more=more, kernels=2)


def test_only_the_chosen_matrices_are_read(check):
    w = sample(4, 24, 16).index_fill(0, torch.tensor([0, 2]), torch.nan)
    w[3, 0, 0] = torch.inf
    report = check(by_rows, sample(9, 16), ends(0, 5, 0, 4), w)
    assert "for i0 < 9, i1 < 24" in report.kernels[-1].ir


@pytest.mark.parametrize("groups", [1, 2])
def test_few_groups(check, groups):
    check(by_rows, sample(7, 16), ends(*(3, 4)[-groups:]) + 3 * (groups == 1), sample(groups, 24, 16))


def test_columns_and_depth_in_groups_and_no_groups(check):
    def products(a, b, c, offs):
        return F.grouped_mm(a, b, offs=offs), F.grouped_mm(b, c, offs=offs), F.grouped_mm(a, a.mT)

    check(products, sample(3, 12, 20), sample(20, 44), sample(44, 8), ends(8, 0, 36))


def test_siblings_are_one_kernel(check):
    def gated(x, offs, gate, up):
        return F.silu(by_rows(x, offs, gate)) * by_rows(x, offs, up)

    check(gated, sample(19, 16), ends(4, 0, 15), sample(3, 24, 16), sample(3, 24, 16), kernels=2)


CHOICES = {
    "one": lambda x, w, chosen: F.linear(x, w[chosen[0, 0]]),
    "for each row": lambda x, w, chosen: w[chosen[:, 1]] @ x[..., None],
    "several for each row": lambda x, w, chosen: torch.einsum("ti,taoi->tao", x, w[chosen]).relu(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CHOICES)
def test_matrices_that_indices_choose_are_not_copied(name, dtype, check):
    x, w = sample(3, 72, dtype=dtype), sample(5, 70, 72, dtype=dtype) / 8
    report = check(CHOICES[name], x, w, torch.tensor([[4, -1], [0, 2], [2, 1]]))
    assert all(
        "contract" in kernel.ir or "pairs" in kernel.ir for kernel in report.kernels if "72" in kernel.ir
    )


def test_the_driver_reads_a_chosen_matrix_in_place():
    fast = fuseline.compile(CHOICES["several for each row"])
    (kernel,) = fuseline.explain(fast, sample(1, 72), sample(5, 70, 72), torch.tensor([[4, 1]])).kernels
    assert kernel.source.count("Access::STRIDED") == 2


def test_a_bad_choice_of_matrix_raises():
    with pytest.raises(IndexError):
        fuseline.compile(CHOICES["for each row"])(sample(3, 72), sample(5, 70, 72), torch.full((3, 2), 5))


def test_the_interpreter():
    x, w = sample(9, 16, dtype=torch.bfloat16), sample(3, 24, 16, dtype=torch.bfloat16)
    check_interpreted(by_rows, x, ends(4, 0, 5), w)


def test_gradients():
    x, w, offs = sample(37, 24).requires_grad_(), sample(4, 16, 24).requires_grad_(), ends(8, 0, 20, 9)

    def loss(x, w):
        return (by_rows(x, offs, w) / 5).tanh().sum()

    fast = fuseline.compile(loss, strict=True)
    assert_same(*(torch.autograd.grad(run(x, w), (x, w)) for run in (fast, loss)))
    kernels = fuseline.explain(lambda: fast(x, w).backward()).kernels
    assert sum("run_routes" in kernel.source for kernel in kernels) == 3


@pytest.mark.parametrize("precision", ["full", "fast"])
@torch.no_grad()
def test_frozen_weights_on_any_number_of_threads(precision):
    model = Weighted(by_rows, sample(4, 192, 256) / 16).eval()
    fast = fuseline.compile(model, strict=True, freeze=True, precision=precision)
    x, offs = sample(300, 256), ends(1, 199, 0, 100)
    first, *others = on_threads(lambda: fast(x, offs))
    (assert_same if precision == "full" else assert_close_enough)(first, model(x, offs))
    assert_same(others, [first] * len(others), exact=True)
    assert "panels" in fuseline.explain(fast, x, offs).kernels[-1].ir or precision == "fast"


def mixture(family, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    sizes |= (
        {"num_local_experts": 4} if family == "Mixtral" else {"num_experts": 4, "moe_intermediate_size": 24}
    )
    config = getattr(transformers, f"{family}Config")(**sizes, **options)
    return getattr(transformers, f"{family}ForCausalLM")(config).eval()


@pytest.mark.parametrize("family", ["Mixtral", pytest.param("Qwen3Moe", marks=pytest.mark.sweep)])
@torch.no_grad()
def test_a_language_model_compiles_whole(family):
    model = mixture(family)
    fast = fuseline.compile(model, strict=True)
    for at, length in enumerate((5, 11, 30)):
        ids = torch.randint(99, (2, length))
        with torch.compiler.set_stance("default" if at < 2 else "fail_on_recompile"):
            assert_same(*(run(ids, use_cache=False).logits for run in (fast, model)))


@pytest.mark.sweep
def test_a_language_model_trains():
    model, ids = mixture("Mixtral"), torch.randint(99, (2, 9))
    losses = (
        run(ids, labels=ids, use_cache=False).loss for run in (fuseline.compile(model, strict=True), model)
    )
    assert_same(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))


@pytest.mark.sweep
def test_a_language_model_is_exported(tmp_path):
    model, ids = mixture("Mixtral", use_cache=False, return_dict=True), torch.randint(99, (2, 9))
    fuseline.export(model, tmp_path / "saved", (ids,))
    assert_same(fuseline.load(tmp_path / "saved")(ids)["logits"], model(ids).logits.detach())
