"""The files that each release stored, in released/, still open and give the answers that they gave."""

import platform
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fuseline
from fuseline import quantization

RELEASES = Path(__file__).parent / "released"


@pytest.fixture(params=["20d2419"])
def load(request):
    with torch.no_grad():
        yield lambda name: torch.load(RELEASES / request.param / f"{name}.pt", weights_only=False)


def assert_answers_as(module, name, load):
    expected = load("expected")
    assert_close(module(expected["x"]), expected[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["prepared", "converted"])
def test_quantized_module(load, name):
    assert_answers_as(load(name), name, load)


def test_compiled_module(load):
    assert_answers_as(fast := load("compiled"), "compiled", load)
    report = fuseline.explain(fast, load("expected")["x"])
    assert report.kernels


def test_quantized_state(load):
    model = nn.Sequential(
        *(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(2), nn.Linear(20, 8)),
        nn.TransformerEncoderLayer(8, 2, 12, batch_first=True),
    )
    assert_answers_as(quantization.load(model.eval(), load("int8_state")), "converted", load)


@pytest.mark.parametrize("bits", [4, 8])
def test_packed_weights_of_format_1(bits):
    saved = torch.load(RELEASES / "packed_format_1.pt", weights_only=False)[bits]
    model = nn.Sequential(nn.Embedding(20, 40), nn.Linear(40, 18))
    for module in saved["module"], quantization.load(model, saved["state"]):
        assert_close(module(torch.arange(20)), saved["expected"], rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it was saved for x86")
def test_saved_model_of_format_1():
    """It is `{"rows": table[ids] * 2}`, for any number of ids and a table of the numbers from 0 to 11."""
    saved = fuseline.load(RELEASES / "saved_format_1")
    assert_close(saved(ids=torch.tensor([3, 0])), {"rows": torch.tensor([[18.0, 20, 22], [0, 2, 4]])})
    with pytest.raises(IndexError):
        saved(torch.tensor([4]))
    with pytest.raises(fuseline.Error, match="must have 1 dimensions"):
        saved(torch.tensor([[0]]))
