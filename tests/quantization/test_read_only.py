"""A write to a quantized layer's weight raises, and every way to read it works."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from harness import assert_same
from torch import nn

import fuseline
from fuseline import quantization

KINDS = {
    "packed": quantization.quantize_weights,
    "int8": lambda model: quantization.convert(quantization.prepare(model, activations="abs_max")),
}
WRITES = {
    "in_place": lambda w: w.mul_(2),
    "through_data": lambda w: w.data.add_(1),
    "data_replaced": lambda w: setattr(w, "data", torch.ones(2)),
    "a_row": lambda w: w.__setitem__(0, 1),
    "a_view": lambda w: w.detach().T.chunk(2)[1].zero_(),
    "as_out": lambda w: torch.neg(w.clone(), out=w),
    "initialized": nn.init.xavier_uniform_,
    "trained": lambda w: w.requires_grad_(),
}


@pytest.fixture(params=KINDS)
def layer(request):
    return KINDS[request.param](nn.Sequential(nn.Linear(32, 8)))[0]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_raises(layer, name, mode):
    before = layer.weight.clone()
    with mode(), pytest.raises(fuseline.Error, match="before you quantize"):
        WRITES[name](layer.weight)
    assert torch.equal(layer.weight, before)


def test_reading_gives_plain_tensors(layer):
    weight, x = layer.weight, torch.randn(3, 32, requires_grad=True)
    copies = [
        weight.clone(),
        copy.deepcopy(weight),
        pickle.loads(pickle.dumps(weight)),
        weight.double().float(),
    ]
    for other in (
        *copies,
        torch.zeros(8, 32).copy_(weight),
        torch.cat([weight]),
        torch.tensor(weight.tolist()),
    ):
        assert type(other) is torch.Tensor and torch.equal(other, weight)
        other.zero_()
    assert weight.shape == weight.numpy().shape == (8, 32) and weight.any() and weight._base is None
    assert not weight.requires_grad_(False).requires_grad
    assert_same(torch.autograd.grad((x @ weight.T).sum(), x)[0], weight.sum(0).expand(3, 32))
    assert_same(fuseline.compile(lambda x: x @ layer.weight.T, strict=True)(x), x @ weight.T)
    assert_same(fuseline.compile(lambda x, w: x @ w.T)(x, weight), x @ weight.T)


def test_libraries_that_change_weights_are_told():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, **sizes))
    with pytest.raises(fuseline.Error, match="resizing embeddings"):
        quantization.quantize_weights(model).resize_token_embeddings(120, mean_resizing=False)
    adapted = peft.get_peft_model(
        quantization.quantize_weights(model), peft.LoraConfig(target_modules=["q_proj"])
    )
    with pytest.raises(fuseline.Error, match="merging adapters"):
        adapted.merge_and_unload()
