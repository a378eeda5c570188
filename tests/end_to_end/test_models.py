"""Whole models, small and with random weights: results and gradients."""

import copy

import pytest
import torch
import transformers
from harness import assert_same, sample
from torch import nn

import fuseline

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 72}
TRANSFORMERS = {
    "bert": lambda: transformers.BertModel(transformers.BertConfig(vocab_size=99, **SIZES)),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=2, n_head=4, use_cache=False)
    ),
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=99, num_key_value_heads=2, use_cache=False, **SIZES)
    ),
}


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformer_serves_every_batch_and_length(name):
    model = TRANSFORMERS[name]().eval()
    fast = fuseline.compile(model, strict=True)
    with torch.no_grad():
        for shape in ((2, 9), (3, 17), (5, 6)):
            inputs = {
                "input_ids": torch.randint(99, shape),
                "attention_mask": torch.ones(shape, dtype=torch.long),
            }
            inputs["attention_mask"][-1, -2:] = 0
            assert_same(fast(**inputs)[0], model(**inputs)[0])
        kernels = fuseline.explain(fast, **inputs).kernels
    first, second = (at for at, kernel in enumerate(kernels) if "attend" in kernel.ir)
    assert second - first <= 7


@pytest.mark.parametrize("freeze", [False, True])
def test_biased_projections_of_unequal_width_are_one_kernel(check, freeze):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.projections = nn.ModuleList(nn.Linear(24, width) for width in (48, 16, 16))
            self.out = nn.Linear(48, 24)

        def forward(self, x):
            heads = (projection(x).unflatten(-1, (-1, 8)).transpose(1, 2) for projection in self.projections)
            mixed = nn.functional.scaled_dot_product_attention(*heads, enable_gqa=True)
            return self.out(mixed.transpose(1, 2).flatten(2))

    kernels = 3 if check.keywords["target"] == "cpp" else 4  # a GPU keeps the queries' projection apart
    check(Attention().eval().requires_grad_(False), sample(2, 7, 24), kernels=kernels, freeze=freeze)


def assert_same_gradients(model, loss, **options):
    reference = copy.deepcopy(model)
    for runner in (fuseline.compile(model, **options), reference):
        loss(runner).backward()
    assert_same(*([parameter.grad for parameter in one.parameters()] for one in (model, reference)))
    assert_same(model.state_dict(), reference.state_dict())


def test_gradients_of_a_transformer():
    ids = torch.randint(99, (2, 9))
    assert_same_gradients(TRANSFORMERS["llama"](), lambda model: model(input_ids=ids, labels=ids).loss)


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_need_no_fallback(dynamic):
    model = nn.Sequential(
        *(nn.Embedding(50, 21), nn.Linear(21, 36), nn.GELU(), nn.LayerNorm(36), nn.BatchNorm1d(6), nn.SiLU()),
        *(nn.GroupNorm(2, 6), nn.ReLU(), nn.RMSNorm(36), nn.Softmax(-1), nn.Linear(36, 7), nn.LogSoftmax(-1)),
    )
    ids, weights = torch.randint(50, (5, 6)), sample(5, 6, 7)
    assert_same_gradients(model, lambda model: (model(ids) * weights).mean(), strict=True, dynamic=dynamic)


def test_gradients_around_convolutions():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 5)
    )
    images, labels = sample(4, 3, 8, 8), torch.randint(5, (4,))
    assert_same_gradients(model, lambda model: nn.functional.cross_entropy(model(images), labels))
