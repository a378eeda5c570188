"""PyTorch's transformer layers compile whole, and give what their fast path gives."""

import pytest
import torch
from harness import assert_same
from torch import nn

import fuseline

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

ON_THE_RIGHT = torch.arange(6) >= torch.tensor([[6], [3], [1]])
PADDINGS = (ON_THE_RIGHT, ON_THE_RIGHT.flip(1), torch.arange(6) >= torch.tensor([[4], [0], [2]]))


def encoder(**options):
    norm = nn.LayerNorm(8)
    nn.init.normal_(norm.bias)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, 1, norm, **options).eval()


@torch.no_grad()
@pytest.mark.parametrize("mask_check", [True, False])
def test_padded_positions(mask_check):
    model, x = encoder(mask_check=mask_check), torch.randn(3, 6, 8)
    fast = fuseline.compile(model, strict=True)
    for padding in PADDINGS:
        assert_same(fast(x, src_key_padding_mask=padding), model(x, src_key_padding_mask=padding))
    x[ON_THE_RIGHT] = torch.nan
    assert_same(fast(x, None, ON_THE_RIGHT), model(x, None, ON_THE_RIGHT))


@torch.no_grad()
def test_padding_as_floats_and_with_the_fast_path_off():
    model, x = encoder(), torch.randn(3, 6, 8)
    fast, padding = fuseline.compile(model, strict=True), ON_THE_RIGHT * -2.0
    assert_same(fast(x, None, padding), model(x, None, padding))
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        assert_same(fast(x, None, padding), model(x, None, padding))
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def test_padded_positions_with_gradients_on():
    model, x = encoder(), torch.randn(3, 6, 8)
    fast = fuseline.compile(lambda x: model(x, src_key_padding_mask=ON_THE_RIGHT), strict=True)
    assert_same(fast(x), model(x, src_key_padding_mask=ON_THE_RIGHT))
