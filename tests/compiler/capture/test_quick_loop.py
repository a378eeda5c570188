"""The quick loop generates what the library's own does, and shows the same to all that the user gave it."""

import functools

import pytest
import torch
import transformers
from harness import assert_same, spy
from transformers import generation

import fuseline
from fuseline.compiler.capture.huggingface import known_code, quick_loop

TOKENS = {"vocab_size": 12, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(initializer_range=0.5, **LAYERS, **TOKENS)
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, initializer_range=0.5, **TOKENS)
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(d_model=16, d_kv=8, d_ff=24, num_layers=1, decoder_start_token_id=0, **TOKENS)
    ),
}


def is_known(name):
    owner, method = name.split(".")
    return known_code.is_known(getattr(generation.utils, owner, getattr(generation, owner, None)), method)


needs_known_library = pytest.mark.skipif(
    not all(is_known(name) for name in known_code._DIGESTS if "<locals>" not in name),
    reason="this release of transformers runs its own loop; see known_code.py",
)


@pytest.fixture
def quick_runs(monkeypatch):
    return spy(monkeypatch, quick_loop, "_NextInputs")


def described(value):
    if isinstance(value, torch.Tensor):
        return value.tolist(), value.dtype, value.stride(), value.is_inference()
    if isinstance(value, transformers.Cache):
        return int(value.get_seq_length())
    return value if isinstance(value, int | None) else type(value)


class Log(list):
    """A streamer. `between` is called with the model and the number of tokens so far."""

    def __init__(self, model, between):
        self.model, self.between, self.count = model, between, 0

    def put(self, tokens):
        self.append(described(tokens))
        self.count += 1
        self.between(self.model, self.count)

    def end(self):
        self.append("end")

    def note_call(self, module, args, kwargs):
        self.append({name: described(value) for name, value in kwargs.items()})


def history(name, wrap, batch=3, between=lambda model, count: None, **options):
    """The text, all that a streamer and a hook saw, and the state of the random generator."""
    torch.manual_seed(0)
    model = MODELS[name]().eval()
    ids = torch.randint(3, 12, (batch, 5))
    mask = torch.ones_like(ids)
    mask[1:, :2] = 0
    log = Log(model, between)
    model.register_forward_pre_hook(log.note_call, with_kwargs=True)
    options = {"attention_mask": mask, "streamer": log, "max_new_tokens": 14, **options}
    return described(wrap(model).generate(ids, **options)), log[:], torch.rand(1).item()


def assert_same_history(name="llama", **options):
    with torch.compiler.set_stance("force_eager"):
        assert history(name, fuseline.compile, **options) == history(name, lambda model: model, **options)


def edit_text(ids, scores, **_):
    ids[:, -1] = ids.shape[1] % 9 + 3
    return torch.arange(len(ids)) + 8 < ids.shape[1]


def spoil_scores(ids, scores):
    scores[0, [4, 7]] = torch.nan
    return scores


WAYS = {
    "greedy": {},
    "one_text": {"batch": 1},
    "one_token": {"max_new_tokens": 1},
    "many_ends": {"eos_token_id": [3, 4, 5, 6]},
    "other_padding": {"eos_token_id": [3, 4, 5, 6], "pad_token_id": 11},
    "no_end": {"eos_token_id": None},
    "banned_ends": {"eos_token_id": [*range(3, 10)], "min_new_tokens": 6},
    "suppressed": {"suppress_tokens": [*range(6)], "begin_suppress_tokens": [7, 8]},
    "penalties": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    "own_processor": {"logits_processor": [spoil_scores]},
    "own_criterion": {"stopping_criteria": [edit_text]},
    "sampling": {"do_sample": True, "temperature": 3.0, "top_p": 0.9, "min_new_tokens": 3},
    "no_cache": {"use_cache": False},
    "static_cache": {"cache_implementation": "static"},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", MODELS)
def test_ways_of_generating(name, way):
    assert_same_history(name, **WAYS[way])


@needs_known_library
@pytest.mark.parametrize("name", MODELS)
def test_each_way_takes_the_quick_loop(name, quick_runs):
    with torch.compiler.set_stance("force_eager"):
        for options in WAYS.values():
            history(name, fuseline.compile, **(options | {"max_new_tokens": 7}))
    assert len(quick_runs) == len(WAYS)


def test_an_unknown_library_runs_its_own_loop(quick_runs, monkeypatch):
    monkeypatch.setattr(known_code, "_is_known", lambda code: False)
    assert_same_history()
    assert not quick_runs


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_cache_serves_the_next_turn(name):
    def talk(wrap):
        torch.manual_seed(0)
        model, cache = wrap(MODELS[name]().eval()), transformers.DynamicCache()
        ids = torch.randint(3, 12, (2, 4))
        for _ in range(3):
            ids = model.generate(ids, past_key_values=cache, max_new_tokens=5, do_sample=True)
            ids = torch.cat([ids, torch.randint(3, 12, (2, 2))], 1)
        return ids, [layer.keys for layer in cache.layers]

    with torch.compiler.set_stance("force_eager"):
        assert_same(talk(fuseline.compile), talk(lambda model: model))


def test_inputs_that_only_some_models_take():
    assert_same_history("gpt2", token_type_ids=torch.arange(15).view(3, 5) % 4)
    assert_same_history("t5", decoder_attention_mask=torch.ones(3, 1, dtype=torch.long))
    assert_same_history(inputs_embeds=torch.randn(3, 5, 16))
    assert_same_history(position_ids=torch.arange(15).view(3, 5))
    with torch.inference_mode():
        assert_same_history()


@needs_known_library
def test_the_library_prepares_only_the_first_tokens(monkeypatch):
    fast = fuseline.compile(MODELS["llama"]().eval())
    asked = []
    monkeypatch.setattr(type(fast), "is_remote_code", staticmethod(lambda: asked.append(1)))
    counts = []
    for count in (4, 9):
        with torch.compiler.set_stance("force_eager"):
            fast.generate(torch.tensor([[5, 6]]), min_new_tokens=count, max_new_tokens=count)
        counts.append(len(asked))
        asked.clear()
    assert counts[0] == counts[1] > 0


@needs_known_library
def test_hooks_may_write_to_inputs_and_results():
    def change_inputs(module, args, kwargs):
        kwargs["input_ids"].fill_(4)
        kwargs["position_ids"].mul_(2)
        kwargs["attention_mask"][:, -2] = 0

    def change_logits(module, args, result):
        result.logits[0], result.logits[1, :, 5:8], result.logits[2, :, 2] = -torch.inf, torch.nan, torch.nan

    def add_hooks(model, count):
        if count == 3:
            model.register_forward_pre_hook(change_inputs, with_kwargs=True)
        if count == 6:
            model.register_forward_hook(change_logits)

    assert_same_history(between=add_hooks, min_new_tokens=9)


@pytest.mark.parametrize(
    ("owner", "method", "change"),
    [
        (generation.GenerationMixin, "_sample", lambda ids: ids + 1),
        (generation.GenerationMixin, "_has_unfinished_sequences", lambda _: False),
        (generation.GenerationMixin, "prepare_inputs_for_generation", lambda x: x | {"position_ids": None}),
        (generation.GenerationMixin, "_update_model_kwargs_for_generation", lambda x: x | {"use_cache": 1}),
        (generation.LogitsProcessorList, "__call__", torch.neg),
        (generation.StoppingCriteriaList, "__call__", torch.ones_like),
        (generation.EosTokenCriteria, "__call__", torch.ones_like),
    ],
)
@needs_known_library
def test_a_patched_library_is_obeyed(owner, method, change, monkeypatch):
    original = getattr(owner, method)
    patched = functools.wraps(original)(lambda *args, **kwargs: change(original(*args, **kwargs)))
    monkeypatch.setattr(owner, method, patched)
    assert_same_history()


@needs_known_library
def test_the_rest_takes_the_library_s_loop(quick_runs):
    model, ids = MODELS["llama"]().eval(), torch.tensor([[5, 6]])
    fast, options = fuseline.compile(model), {"return_dict_in_generate": True, "output_scores": True}
    with torch.compiler.set_stance("force_eager"):
        assert_same(*(version.generate(ids, max_new_tokens=3, **options).scores for version in (fast, model)))

        class Needy:
            def __call__(self, ids, scores, more):
                return scores

        with pytest.raises(ValueError, match="required parameters"):
            fast.generate(ids, max_new_tokens=3, logits_processor=[Needy()])
    assert not quick_runs


@pytest.mark.sweep
def test_a_streamer_may_change_the_compiled_model():
    def change(model, count):
        layer = model.model.layers[0]
        if count == 4:
            model.lm_head.weight.data.neg_()
        elif count == 7:
            layer.input_layernorm.variance_epsilon = 50.0
        elif count == 10:
            layer.mlp.register_forward_hook(lambda module, args, result: -result)

    options = {"batch": 1, "between": change, "min_new_tokens": 14}
    compiled = functools.partial(fuseline.compile, freeze=True, strict=True)
    wanted = history("llama", lambda model: model, **options)
    assert history("llama", compiled, **options) == wanted
    assert history("llama", lambda model: model, batch=1, min_new_tokens=14) != wanted
