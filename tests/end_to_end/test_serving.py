"""Text generation, and requests of many sizes from several threads: eager's answers from a few graphs."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from harness import assert_same, assert_same_strides, spy
from torch import nn

import fuseline
from fuseline.compiler.capture.graphs import Backend
from fuseline.quantization import quantize_weights

TOKENS = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {
    **{"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "initializer_range": 0.3},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, **TOKENS},
}
BOTH = {
    **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in
       (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))},
    **{"d_model": 32, "init_std": 0.3, "decoder_start_token_id": 1, **TOKENS},
}  # fmt: skip
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER)),
    "mistral": lambda: transformers.MistralForCausalLM(
        transformers.MistralConfig(sliding_window=8, **DECODER)
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, initializer_range=0.3, **TOKENS)
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(d_model=32, d_kv=16, d_ff=48, num_layers=1, decoder_start_token_id=0, **TOKENS)
    ),
    "bart": lambda: transformers.BartForConditionalGeneration(transformers.BartConfig(**BOTH)),
    "whisper": lambda: transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(
            num_mel_bins=8, max_source_positions=20, begin_suppress_tokens=None, **BOTH
        )
    ),
}


@pytest.fixture
def graphs(monkeypatch):
    """What Dynamo has captured."""
    return spy(monkeypatch, Backend, "_compile", at=1)


def assert_generates_alike(fast, model, batch, length, new_tokens=10, **options):
    ids = torch.randint(3, 99, (batch, length))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    inputs["attention_mask"][1:, :2] = 0
    if model.main_input_name == "input_features":
        inputs = {"input_features": torch.randn(batch, 8, 40)}
    results = []
    for version in (fast, model):
        torch.manual_seed(1)
        results.append(
            version.generate(**inputs, max_new_tokens=new_tokens, min_new_tokens=new_tokens, **options)
        )
    assert_same(*results)


@pytest.mark.parametrize("cache", [None, "static"])
def test_two_graphs_generate_any_text(cache, graphs):
    model = MODELS["llama"]().eval()
    fast = fuseline.compile(model, freeze=True, strict=True)
    for length, new_tokens in ((5, 10), (17, 40), (2, 3)):
        assert_generates_alike(fast, model, 1, length, new_tokens, cache_implementation=cache)
    assert len(graphs) == 2

    kept, addresses = transformers.StaticCache(model.config, max_cache_len=30), set()
    if cache:
        model.register_forward_hook(lambda *_: addresses.add(kept.layers[0].keys.data_ptr()))
        fast.generate(torch.randint(3, 99, (1, 5)), max_new_tokens=5, min_new_tokens=5, past_key_values=kept)
        assert (len(addresses), int(kept.get_seq_length())) == (1, 9)


def conversation(model, first, second, **options):
    """Two turns with one cache. Gives the text, and each layer's class, attributes and tensors."""
    options |= {"max_new_tokens": 70, "min_new_tokens": 70, "past_key_values": transformers.DynamicCache()}
    text = model.generate(first, **options)
    text = model.generate(torch.cat([text, second], 1), **options)
    layers = options["past_key_values"].layers
    return text, [(type(x), sorted(vars(x))) for x in layers], [(x.keys, x.values) for x in layers]


def test_the_default_cache_grows_in_place_and_ends_as_in_eager():
    model, turns = MODELS["llama"]().eval(), torch.randint(3, 99, (2, 1, 4))
    text, layers, tensors = conversation(model, *turns)
    fast, seen = fuseline.compile(model, freeze=True, strict=True), []

    def note_keys(module, args, kwargs, _):
        (cache,) = (x for x in kwargs.values() if isinstance(x, transformers.Cache))
        seen.append((cache.layers[0].keys, cache.layers[0].keys.clone()))

    model.register_forward_hook(note_keys, with_kwargs=True)
    our_text, our_layers, our_tensors = conversation(fast, *turns)
    assert our_layers == layers
    assert_same((our_text, our_tensors), (text, tensors))
    assert_same_strides(our_tensors, tensors)
    assert len({keys.data_ptr() for keys, _ in seen}) <= 4  # of 140 tokens
    assert all(torch.equal(keys, then) for keys, then in seen)


@pytest.mark.sweep
def test_other_code_may_change_a_growing_cache(monkeypatch):
    model, turns = MODELS["llama"]().eval(), torch.randint(3, 99, (2, 1, 4))

    def drop_oldest(module, args, kwargs, _):
        (cache,) = (x for x in kwargs.values() if isinstance(x, transformers.Cache))
        layer = cache.layers[0]
        layer.keys, layer.values = layer.keys[..., -6:, :], layer.values[..., -6:, :] * 0.5

    for hooked in (model, model.model.layers[0].self_attn):
        with hooked.register_forward_hook(drop_oldest, with_kwargs=True):
            assert_generates_alike(fuseline.compile(model, strict=True), model, 1, 5)

    update = transformers.DynamicLayer.update
    monkeypatch.setattr(
        transformers.DynamicLayer, "update", lambda layer, k, v, *_, **__: update(layer, k, -v)
    )
    assert_same(conversation(fuseline.compile(model, strict=True), *turns)[2], conversation(model, *turns)[2])


@pytest.mark.sweep
def test_a_generate_that_raises_leaves_a_plain_cache():
    def refuse(ids, scores):
        assert ids.shape[1] < 8
        return scores

    fast, cache = fuseline.compile(MODELS["llama"]().eval(), strict=True), transformers.DynamicCache()
    options = {"logits_processor": [refuse], "past_key_values": cache, "max_new_tokens": 9}
    with pytest.raises(AssertionError):
        fast.generate(torch.randint(3, 99, (1, 5)), min_new_tokens=9, **options)
    assert (type(cache.layers[0]), cache.get_seq_length()) == (transformers.DynamicLayer, 8)


@pytest.mark.sweep
def test_guesses_that_are_cropped_from_the_cache():
    model, assistant = MODELS["llama"]().eval(), MODELS["llama"]().eval()
    fast = fuseline.compile(model, strict=True)
    assert_generates_alike(fast, model, 1, 60, prompt_lookup_num_tokens=3)
    ids, options = torch.randint(3, 99, (1, 5)), {"max_new_tokens": 12}
    guided = fast.generate(ids, assistant_model=fuseline.compile(assistant, strict=True), **options)
    assert_same(guided, model.generate(ids, **options))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "bits"), [("llama", 4), ("gpt2", 8), ("gpt2", 4), ("t5", 4), ("whisper", 4)]
)
def test_generating_from_packed_weights(name, bits, monkeypatch):
    programs = spy(monkeypatch, Backend, "_load", at=1)
    model = quantize_weights(MODELS[name](), bits=bits)
    assert_generates_alike(fuseline.compile(model, freeze=True, strict=True), model, 1, 5)
    ir = "".join(kernel.ir for program in programs for kernel in program.kernels)
    packed, convolutions = ir.count("_bits("), 2 if name == "whisper" else 0
    assert packed >= 8 and ir.count("contract(") - packed <= convolutions


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["t5", "bart", "whisper"])
def test_generate_compiles_the_encoder(name):
    model, modes = MODELS[name]().eval(), []
    norm = next(x for x in model.get_encoder().modules() if "Norm" in type(x).__name__)
    norm.register_forward_hook(lambda *_: modes.append(torch.compiler.is_dynamo_compiling()))
    fast = fuseline.compile(model, freeze=True, strict=True)
    assert_generates_alike(fast, model, 1, 5)
    assert modes == [True, False]
    assert fast.get_encoder() is model.get_encoder()


@pytest.mark.sweep
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_ways_of_generating(name, freeze):
    model = MODELS[name]().eval()
    fast = fuseline.compile(model, freeze=freeze, strict=True)
    assert_generates_alike(fast, model, 1, 5, do_sample=True)
    assert_generates_alike(fast, model, 3, 9)
    assert_generates_alike(fast, model, 1, 6, num_beams=3)
    assert_generates_alike(fast, model, 2, 7, cache_implementation="static")


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(99, 16), nn.Linear(16, 16)

    def forward(self, ids, mask):
        return (self.linear(self.embedding(ids)) * mask[..., None]).sum(1)


def serve(fast, model, shape):
    ids = torch.randint(99, shape)
    with torch.inference_mode():
        assert_same(fast(ids, ids % 2), model(ids, ids % 2))


def test_the_worst_order_of_requests_takes_four_graphs(graphs):
    model = Encoder().eval()
    fast = fuseline.compile(model, freeze=True, strict=True)
    for shape in ((3, 16), (4, 16), (1, 16), (1, 20), (5, 5), (8, 128), (1, 5)):
        serve(fast, model, shape)
    assert len(graphs) == 4


def test_threads_compile_no_graph_twice(graphs):
    model, sizes = Encoder().eval(), random.Random(0)
    fast = fuseline.compile(model, freeze=True, strict=True)
    shapes = [(sizes.choice((1, 1, 2, 8)), sizes.randint(5, 12)) for _ in range(1000)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda shape: serve(fast, model, shape), shapes))
    finally:
        sys.setswitchinterval(interval)
    assert len(graphs) <= 4
