"""Tuning and cuBLAS's place in it, with the interpreter for a GPU and a script for a clock."""

import itertools

import harness
import pytest
import targets
import torch
import torch.nn.functional as F
from harness import sample
from triton.runtime.errors import OutOfResources

import fuseline
from fuseline.runtime.triton import tuning
from fuseline.runtime.triton.interpreter import Interpreter


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """Each candidate is faster than the one before, so the library wins where it can. Lists the timings."""
    timings, clock = [], itertools.count(0, -1)

    def time(self, work):
        work()
        work()
        timings.append(work)
        return next(clock)

    monkeypatch.setenv("FUSELINE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Interpreter, "can_time", lambda self: True)
    monkeypatch.setattr(Interpreter, "time", time)
    return timings


def winners(folder):
    return [tuning.cache.read("tuning", entry.stem).decode() for entry in (folder / "tuning").iterdir()]


def check(fn, *inputs, **options):
    with targets.bound_variants() as variants:
        harness.check(fn, *inputs, target="triton", **options)
    return variants


LIBRARY = {
    "plain": (lambda x, w, b: x @ w.t(), False),
    "bias": (F.linear, False),
    "three_products": (
        lambda x, w, b: [F.linear(x, part, b[:8]) for part in (w[:8], w[8:16], w[16:24])],
        False,
    ),
    "batch": (lambda x, w, b: torch.baddbmm(b[:5], x.view(3, 7, 24), w[:15].view(3, 5, 24).mT), False),
    "one_row": (lambda x, w, b: F.linear(x[3:4], w, b), False),
    "between_kernels": (lambda x, w, b: F.linear(x.softmax(1), w, b).softmax(1), False),
    "activation": (lambda x, w, b: F.gelu(F.linear(x, w, b)), True),
    "gated": (lambda x, w, b: F.silu(x @ w[:20].t()) * (x @ w[20:].t()), True),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", LIBRARY)
def test_library_computes_the_same(timed, tmp_path, name, dtype):
    fn, has_epilogue = LIBRARY[name]
    variants = check(
        fn, sample(21, 24, dtype=dtype) / 5, sample(40, 24, dtype=dtype) / 2, sample(40, dtype=dtype)
    )
    assert "library" in winners(tmp_path)
    epilogues = {variant for variant in variants if variant.name.endswith("_epilogue")}
    assert len(epilogues) == has_epilogue
    assert all(variant.name in targets.assembly(variant) for variant in epilogues)


def test_library_rounds_no_sooner_than_eager(timed, tmp_path):
    a, b = torch.full((1, 8, 32), 200.0).half(), torch.full((1, 32, 8), 200.0).half()
    check(lambda a, b: torch.baddbmm(a[..., :8], a, b, alpha=1e-3), a, b)  # the product alone overflows
    check(lambda a, b: a.float() @ b.float(), sample(8, 32).bfloat16(), sample(32, 8).bfloat16())
    assert winners(tmp_path) == ["library"] * 2


@pytest.mark.parametrize("detaches", [False, True])
def test_library_takes_weights_that_need_gradients(timed, tmp_path, detaches):
    def fn(x, weight):
        with torch.set_grad_enabled(detaches):
            return x @ (weight.detach() if detaches else weight)

    x, weight = sample(21, 24), sample(24, 40).requires_grad_()
    harness.assert_same(fuseline.compile(fn, target="triton", strict=True)(x, weight), fn(x, weight))
    assert winners(tmp_path) == ["library"]


def test_tuning_leaves_the_callers_tensors_alone(timed):
    check(
        lambda total, x, w: total.add_(x @ w), sample(21, 40), sample(21, 24), sample(24, 40) / 5, kernels=1
    )
    assert len(timed) == 2


def test_tuning_sees_real_indices(timed):
    def looked_up(table, scores, x, w):
        return x @ w + table[scores.argmax(1)]

    check(looked_up, sample(9, 40), sample(21, 9), sample(21, 24), sample(24, 40) / 5)
    assert len(timed) == 2


def test_winner_is_kept_on_disk(timed, tmp_path):
    inputs = sample(21, 24), sample(24, 40) / 5
    check(torch.mm, *inputs)
    tuning._winners.clear()
    assert (check(torch.mm, *inputs), len(timed)) == ([], 2)

    (entry,) = (tmp_path / "tuning").iterdir()
    entry.write_bytes(b"damaged")
    tuning._winners.clear()
    check(torch.mm, *inputs)
    assert (winners(tmp_path), len(timed)) == (["library"], 4)


def test_dynamic_sizes_are_tuned_once_for_each_power_of_two(timed, tmp_path):
    weight = sample(24, 40) / 5
    more = [(sample(rows, 24), weight) for rows in (18, 31, 70)]
    check(lambda x, w: (x @ w).tanh(), sample(17, 24), weight, more=more, dynamic=True)
    assert len(winners(tmp_path)) == 2


def test_tiles_that_do_not_fit_are_passed_over(timed, monkeypatch):
    bind, limit = Interpreter.bind, 32

    def limited(self, variant):
        if dict(variant.blocks).get("ROWS", 1) > limit:
            raise OutOfResources(2, 1, "shared memory")
        return bind(self, variant)

    monkeypatch.setattr(Interpreter, "bind", limited)
    inputs = sample(70, 24), sample(24, 40) / 5
    check(lambda x, w: x.relu() @ w, *inputs, dynamic=True)
    assert len(timed) == 2  # the smallest tile, and the library
    limit = 0
    with pytest.raises(fuseline.Error, match="more resources"):
        check(lambda x, w: x.abs() @ w, *inputs)
