"""Real models keep their accuracy in int8."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fuseline
from fuseline.quantization import convert, load, prepare

SENTENCES = [
    "The ferry leaves at dawn unless the fog closes the harbour.",
    "How do I reset a forgotten password?",
    "Knead the dough for ten minutes, then let it rest under a damp cloth.",
    "Interest rates rose by a quarter of a point in March, and mortgage lending slowed.",
    "She tuned the cello twice before the audience had found their seats.",
    "A segmentation fault usually means that a program touched memory it does not own.",
    "Bees tell each other where the flowers are by dancing.",
    "The train was late again.",
    "The tenant must give two months' notice in writing before leaving the flat.",
    "Take one tablet a day with food, and call your doctor if the rash spreads.",
    "Our goalkeeper saved two penalties, but we still lost 3-2 after extra time!",
    "Glaciers carved these valleys long before anyone lived here to name them.",
]


def test_a_convnet_trained_on_digits():
    images, labels = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    images, labels = torch.tensor(images).float().view(-1, 1, 8, 8)[order] / 16, torch.tensor(labels)[order]
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(512, 10)),
    )

    def trained(model):
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for batch in torch.arange(1280).repeat(6).split(64):
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        return model.eval()

    def accuracy(model):
        return (model(images[1280:]).argmax(1) == labels[1280:]).float().mean()

    in_int8 = accuracy(fuseline.compile(convert(trained(prepare(model))), freeze=True, strict=True))
    in_float32 = accuracy(trained(model))
    assert in_float32 > 0.96 and in_int8 > in_float32 - 0.01


@pytest.mark.sweep
def test_minilm_embeddings():
    transformers, name = pytest.importorskip("transformers"), "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModel.from_pretrained(name),
    )
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")

    def embeddings(model):
        return (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)

    prepared = prepare(model, activations="token_wise_abs_max")
    fast = fuseline.compile(convert(prepared), freeze=True, strict=True)
    with torch.no_grad():
        cosines = F.cosine_similarity(embeddings(fast), embeddings(model))
    assert cosines.min() >= 0.98


@pytest.mark.sweep
def test_gpt2_trains_converts_and_loads():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=50, use_cache=False)
    model, ids = transformers.GPT2LMHeadModel(config), torch.randint(50, (2, 9))
    prepared = prepare(model)
    fuseline.compile(prepared, strict=True, fullgraph=True)(ids).logits.square().mean().backward()
    assert all(parameter.grad is not None for parameter in prepared.parameters())
    converted = convert(prepared)
    layer, weight = converted.transformer.h[0].mlp.c_fc, model.transformer.h[0].mlp.c_fc.weight
    assert torch.equal(layer.weight_scale, weight.abs().amax(0))
    expected = prepared.eval()(ids).logits
    fast = fuseline.compile(load(model, converted.state_dict()), strict=True, freeze=True)
    assert_close(fast(ids).logits, expected, rtol=0, atol=0.01)
    ir = "".join(kernel.ir for kernel in fuseline.explain(fast, ids).kernels)
    assert ir.count("vnni") == ir.count("contract(") > 0
