"""Banning tokens by their indices gives the scores of the library's own processors."""

import pytest
import torch
import transformers
from harness import spy
from transformers import generation

import fuseline
from fuseline.compiler.capture.huggingface import banned_tokens

PROCESSORS = {
    "min_length": lambda tokens: generation.MinLengthLogitsProcessor(4, tokens),
    "min_new_tokens": lambda tokens: generation.MinNewTokensLengthLogitsProcessor(2, 2, tokens),
    "suppressed": generation.SuppressTokensLogitsProcessor,
    "suppressed_at_begin": lambda tokens: generation.SuppressTokensAtBeginLogitsProcessor(tokens, 3),
}


@pytest.mark.parametrize("tokens", [[3], [0, 9, 9], [-1, 10, 4], []])
@pytest.mark.parametrize("name", PROCESSORS)
def test_the_scores_are_the_same(name, tokens):
    processors = generation.LogitsProcessorList([PROCESSORS[name](tokens)])
    quick = banned_tokens.by_index(processors)
    assert quick[0] is not processors[0]
    for length in range(1, 6):
        ids, scores = torch.ones(2, length, dtype=torch.long), torch.randn(2, 10)
        scores[1, :5] = torch.nan
        got, wanted = quick(ids, scores), processors(ids, scores)
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
        assert (got is scores) == (wanted is scores)


def test_other_processors_are_left_alone(monkeypatch):
    class MinLengthLogitsProcessor(generation.MinLengthLogitsProcessor):
        pass

    monkeypatch.setattr(generation.SuppressTokensLogitsProcessor, "__call__", lambda *_: None)
    others = [MinLengthLogitsProcessor(4, 2), PROCESSORS["suppressed"]([1]), generation.TopKLogitsWarper(2)]
    assert banned_tokens.by_index(generation.LogitsProcessorList(others)) == others


def test_generate_searches_no_vocabulary(monkeypatch):
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=1, n_head=2)
    ).eval()
    options = {
        "min_new_tokens": 3,
        "max_new_tokens": 3,
        "eos_token_id": 2,
        "suppress_tokens": [*range(9, 99)],
    }
    wanted = model.generate(ids := torch.tensor([[5, 6]]), **options)
    searched = spy(monkeypatch, torch, "isin", at=0)
    with torch.compiler.set_stance("force_eager"):
        assert torch.equal(fuseline.compile(model).generate(ids, **options), wanted)
    assert max(elements.numel() for elements in searched) < 99
