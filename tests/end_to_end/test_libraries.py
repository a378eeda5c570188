"""Libraries that call a model for the user keep working when that model is compiled."""

from itertools import product

import pytest
import torch
from harness import spy
from torch.testing import assert_close

import fuseline
from fuseline.compiler.capture.graphs import Backend

pytestmark = pytest.mark.sweep

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", "query", "passage"]
REQUESTS = ("a b c", ["a b", "c a b c"], "b", ["a", "b", "c c c c c c"], "c b a a b c a")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def folder(transformers, tmp_path):
    """Holds a small BERT and its tokenizer."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=len(WORDS), **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path)
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(WORDS)}).save_pretrained(tmp_path)
    return str(tmp_path)


def test_every_kind_of_call_of_a_sentence_transformer_stays_compiled(folder, monkeypatch):
    library, graphs = pytest.importorskip("sentence_transformers"), spy(monkeypatch, Backend, "_compile")
    model = library.SentenceTransformer(folder, prompts={"query": "query "}, device="cpu")
    fast = fuseline.compile(model, freeze=True, strict=True)
    kinds = [("encode", {}), ("encode_query", {}), ("encode", {"prompt": "passage a "})]
    kinds.append(("encode_document", {}))

    def serve():
        for texts, (method, options) in product(REQUESTS, kinds):
            actual, expected = (getattr(encoder, method)(texts, **options) for encoder in (fast, model))
            assert_close(actual, expected, atol=2e-5, rtol=2e-5)
        return len(graphs)

    assert 0 < serve() == serve()


def test_a_pipeline_runs_its_compiled_model(transformers, folder):
    classify = transformers.pipeline("text-classification", model=folder, device="cpu", batch_size=2)

    def scores():
        return torch.tensor([result["score"] for texts in REQUESTS for result in classify(texts)])

    expected = scores()
    classify.model = fuseline.compile(classify.model, freeze=True, strict=True)
    assert_close(scores(), expected)
    assert fuseline.explain(lambda: classify("a b")).kernels
