"""A large frozen model in bfloat16 keeps one copy of its weights."""

import pytest
import torch
from harness import assert_same, sample
from torch import nn

import fuseline
from fuseline.compiler.modules import backends_of
from fuseline.lowering.passes.cpu import large_weights
from fuseline.runtime import host


def copied_bytes(fast):
    stores = (backend.weights for backend in backends_of(fast))
    return sum(prepared.tensor.nbytes for store in stores for prepared in store._prepared.values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_only_a_large_model_is_read_where_it_lies(dtype, monkeypatch):
    for outputs, is_large in (256, False), (384, True):
        monkeypatch.setattr(large_weights, "LARGE_MODEL", 384 * 256 * 2)
        model = nn.Sequential(nn.Linear(256, outputs, bias=False), nn.ReLU()).to(dtype).eval()
        weight = model[0].weight.requires_grad_(False).copy_(sample(outputs, 256).round())
        fast = fuseline.compile(model, freeze=True, strict=True)
        for rows in 1, 3, 40:
            x = sample(rows, 256).round().to(dtype)
            assert_same(fast(x), model(x), exact=True)
            weight.neg_()
        is_in_place = is_large and dtype == torch.bfloat16 and host.cpu().has_bfloat16_dot
        assert copied_bytes(fast) == (0 if is_in_place else weight.nbytes)
