"""Compiles a pretrained sentence encoder, and compares it with eager PyTorch: `make demo`."""

import statistics
import time
import zlib
from collections.abc import Callable

import torch
import transformers
from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from torch import nn

import fuseline

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ARCHITECTURE = transformers.BertConfig(
    hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
)
SENTENCES = [
    "The cat dozed on the warm windowsill.",
    "A kitten is sleeping in the sun.",
    "The compiler fuses many small loops into one.",
    "Merging loops makes the generated code run faster.",
]

Tokens = tuple[torch.Tensor, torch.Tensor]  # ids, and a mask that is 0 on padding


class SentenceEncoder(nn.Module):
    """Unit-length embeddings: the mean of a sentence's token vectors."""

    def __init__(self, transformer: nn.Module) -> None:
        super().__init__()
        self.transformer = transformer

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        vectors = self.transformer(input_ids=ids, attention_mask=mask).last_hidden_state
        mean = (vectors * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return nn.functional.normalize(mean, dim=-1)


def load_pretrained() -> tuple[nn.Module, Tokens]:
    cached = all(
        isinstance(try_to_load_from_cache(MODEL, f), str) for f in ("model.safetensors", "tokenizer.json")
    )
    if not cached:  # one quick request, because a download retries for minutes when offline
        get_hf_file_metadata(hf_hub_url(MODEL, "config.json"), timeout=5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, local_files_only=cached)
    transformer = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.float32, local_files_only=cached)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    return transformer, (batch["input_ids"], batch["attention_mask"])


def load_random() -> tuple[nn.Module, Tokens]:
    def hashed_words(sentence: str) -> torch.Tensor:
        return torch.tensor([1 + zlib.crc32(word.encode()) % 30000 for word in sentence.split()])

    torch.manual_seed(0)
    ids = nn.utils.rnn.pad_sequence([hashed_words(sentence) for sentence in SENTENCES], batch_first=True)
    return transformers.BertModel(ARCHITECTURE), (ids, (ids != 0).long())


def load() -> tuple[nn.Module, Tokens]:
    print(f"Loading {MODEL}")
    try:
        return load_pretrained()
    except Exception as error:  # the hub's HTTP library, and so its errors, vary with its version
        print(f"It could not be fetched ({type(error).__name__}); is this machine offline?")
        print("Using the same architecture with random weights, so the similarities mean nothing.")
        return load_random()


def milliseconds(encoder: Callable[..., torch.Tensor], tokens: Tokens, calls: int) -> float:
    times = []
    for _ in range(calls):
        begin = time.perf_counter()
        encoder(*tokens)
        times.append(1e3 * (time.perf_counter() - begin))
    return statistics.median(times)


def print_similarities(embeddings: torch.Tensor) -> None:
    print("\nCosine similarity of each sentence to the others:")
    for sentence, row in zip(SENTENCES, (embeddings @ embeddings.T).tolist(), strict=True):
        print(*(f"{similarity:5.2f}" for similarity in row), "", sentence)


@torch.no_grad()
def main() -> None:
    transformers.logging.set_verbosity_error()
    transformer, tokens = load()
    eager = SentenceEncoder(transformer).eval()

    fast = fuseline.compile(eager)
    print(f"The first call, which compiles, took {milliseconds(fast, tokens, 1) / 1e3:.1f} s")

    embeddings, expected = fast(*tokens), eager(*tokens)
    print_similarities(embeddings)
    rounds = [(milliseconds(eager, tokens, 20), milliseconds(fast, tokens, 20)) for _ in range(5)]
    eager_ms, fast_ms = map(statistics.median, zip(*rounds, strict=True))
    report = fuseline.explain(fast, *tokens)
    left_to_pytorch = ", ".join(sorted({str(fallback.op) for fallback in report.fallbacks})) or "none"
    print(f"\nError against eager  {(embeddings - expected).norm() / expected.norm():.1e} (relative L2)")
    print(f"Speed-up             {eager_ms / fast_ms:.2f}x ({eager_ms:.2f} ms to {fast_ms:.2f} ms)")
    print(f"Kernels              {len(report.kernels)}")
    print(f"Fallbacks            {len(report.fallbacks)} ({left_to_pytorch})")


if __name__ == "__main__":
    main()
