"""`verify=True` finds a wrong kernel, says where it came from, and raises no false alarm."""

import re
import runpy
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, sample
from torch import nn

import fuseline
from fuseline.codegen import cpp
from fuseline.lowering.rules import registry
from fuseline.runtime.frozen.weight_watch import Watch

NAN, INF = float("nan"), float("inf")


@pytest.fixture(autouse=True)
def own_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture(params=["cpp", "triton"])
def verified(request):
    return partial(fuseline.compile, verify=True, target=request.param)


@pytest.fixture
def miscompile(monkeypatch):
    """Makes an op's results a thousandth too large."""

    def patch(op):
        rule = registry.find_rule(op)
        monkeypatch.setitem(registry._rules, str(op), lambda *args, **kwargs: rule(*args, **kwargs) * 1.001)

    return patch


def script_of(error):
    return re.search(r"to reproduce: python (.*)", str(error.value))[1]


def run_script(monkeypatch, script, *arguments):
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    runpy.run_path(script)


def block(x, w):
    hidden = (x @ w).sin()
    return torch.tanh(hidden @ w.t()) + x.shape[0] // 2


TANH_LINE = f"test_verify.py:{block.__code__.co_firstlineno + 2}"


@pytest.mark.parametrize("dynamic", [False, True])
def test_wrong_lowering_is_named_and_reproduced(verified, miscompile, monkeypatch, dynamic):
    miscompile(torch.ops.aten.tanh.default)
    with pytest.raises(fuseline.Error, match=r"Kernel \w*tanh\w* disagrees") as error:
        verified(block, dynamic=dynamic)(sample(5, 19), sample(19, 23))
    assert "aten.tanh.default" in str(error.value) and TANH_LINE in str(error.value)

    script = script_of(error)
    text = Path(script).read_text()
    assert text.count("torch.ops.aten.tanh.default(") == text.count("torch.ops.aten.mm.default(") == 1
    with pytest.raises(fuseline.Error, match="disagrees"):
        run_script(monkeypatch, script, "--recompile")
    monkeypatch.undo()
    with pytest.raises(fuseline.Error, match="disagrees"):
        run_script(monkeypatch, script)
    run_script(monkeypatch, script, "--recompile")


@pytest.mark.sweep
def test_script_runs_in_a_process_of_its_own(miscompile):
    miscompile(torch.ops.aten.tanh.default)
    with pytest.raises(fuseline.Error) as error:
        fuseline.compile(block, verify=True)(sample(5, 19), sample(19, 23))
    result = subprocess.run([sys.executable, script_of(error)], capture_output=True, text=True)
    assert result.returncode and str(error.value).splitlines()[0] in result.stderr


def test_wrong_emitter_is_found_in_an_update_in_place(monkeypatch):
    def emit(*args, emit=cpp.emit):
        source = emit(*args)
        return replace(source, text=source.text.replace("123.5", "123.75"))

    monkeypatch.setattr(cpp, "emit", emit)
    with pytest.raises(fuseline.Error, match=r"21 of 84 elements differ") as error:
        fuseline.compile(lambda x: x[1].add_(123.5), verify=True)(sample(4, 21))
    with pytest.raises(fuseline.Error, match=r"21 of 84 elements differ"):
        run_script(monkeypatch, script_of(error))


def test_wrong_gradient_is_found(verified, miscompile):
    miscompile(torch.ops.aten.tanh_backward.default)
    loss = verified(block)(sample(5, 19), sample(19, 23).requires_grad_()).mean()
    with pytest.raises(fuseline.Error, match=rf"(?s)aten.tanh_backward.*{TANH_LINE}"):
        loss.backward()


def test_the_variable_and_torch_compile_verify_too(miscompile, monkeypatch):
    x = sample(7)
    fuseline.compile(lambda x: x.tanh())(x)  # is in the graph cache from now on
    miscompile(torch.ops.aten.tanh.default)
    with pytest.raises(fuseline.Error, match="disagrees"):
        torch.compile(lambda x: x.tanh(), backend="fuseline", options={"verify": True})(x)
    monkeypatch.setenv("FUSELINE_VERIFY", " True")
    with pytest.raises(fuseline.Error, match="disagrees"):
        fuseline.compile(lambda x: x.tanh())(x)
    monkeypatch.setenv("FUSELINE_VERIFY", "maybe")
    with pytest.raises(fuseline.Error, match="FUSELINE_VERIFY must be 1 or 0"):
        fuseline.compile(lambda x: x.tanh())(x)


def convolutions():
    layers = (nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
    return nn.Sequential(*layers, nn.Conv2d(16, 8, 1), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(288, 5))


def test_frozen_weights_are_checked_against_the_originals(verified, monkeypatch):
    model, images = convolutions().eval().requires_grad_(False), sample(1, 16, 12, 12)
    model[1].running_var.uniform_(0.5, 2)
    fast = verified(model, freeze=True, strict=True)
    assert_same(fast(images), model(images))
    monkeypatch.setattr(Watch, "holds", lambda watch, weights: True)  # as after a write through a raw pointer
    model[0].weight.data[3, 3].mul_(2)
    with pytest.raises(fuseline.Error, match=r"(?s)convolution.*fuseline.refresh"):
        fast(images)


def treacherous(x, w):
    """Rounding decides each of these."""
    tied = x @ w[:, :1].expand_as(w)
    centred = F.layer_norm(x, x.shape[-1:])
    steps = (x.exp().log() - x > 0, (x.abs().sqrt().square() / x.abs()).floor(), F.gelu(x - 6) * 1e6)
    return (tied + x.tanh().atanh() - x).argmax(-1), centred.sum(-1), (centred.mean(-1) * 1e9).sin(), *steps


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rounding_raises_no_alarm(verified, dtype):
    x, w = sample(40, 67, dtype=dtype), sample(67, 67, dtype=dtype)
    x[0, 0], x[1, 1], x[2] = NAN, INF, 0
    assert verified(treacherous, strict=True)(x, w)[1].isnan().tolist() == [True] * 2 + [False] * 38


def test_explain_runs_a_verified_model(verified):
    fast, inputs = verified(block), (sample(5, 19), sample(19, 23))
    report = fuseline.explain(fast, *inputs)
    assert len(report.kernels) == 2 and not report.fallbacks


def test_checks_change_no_result_and_no_random_number(verified):
    def step(x, state):
        noise = torch.poisson(x.detach().abs())  # runs in PyTorch
        state.mul_(0.5).add_(state.flip(0) + noise)
        return (F.dropout(x.sin(), 0.4) * state).sum(0) + torch.empty(21) * 0

    x, results = sample(9, 21).requires_grad_(), []
    for verify in (False, True):
        torch.manual_seed(1)
        result = verified(step, verify=verify)(x, state := torch.ones(9, 21))
        results.append((result, torch.autograd.grad(result.sum(), x), state, torch.rand(3)))
    assert_same(*results, exact=True)


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.sweep)], ids=str
)
def test_training_raises_no_alarm(dtype):
    encoder = nn.TransformerEncoderLayer(16, 2, 40, activation="gelu", batch_first=True)
    for model, x in ((encoder, sample(3, 11, 16)), (convolutions(), sample(3, 16, 12, 12))):
        fuseline.compile(model.to(dtype), verify=True)(x.to(dtype)).square().mean().backward()
        assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_what_eager_leaves_unfilled_is_not_compared(mode):
    bag, ids, offsets = (
        torch.nn.EmbeddingBag(9, 5, mode=mode),
        torch.randint(9, (12,)),
        torch.tensor([0, 3, 7]),
    )
    results = fuseline.compile(bag, verify=True, strict=True)(ids, offsets), bag(ids, offsets)
    torch.testing.assert_close(
        *(torch.autograd.grad(result.square().sum(), bag.weight) for result in results)
    )
