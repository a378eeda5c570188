"""Times text generation against eager PyTorch, and a stream of requests against ONNX Runtime.

Runners take turns in one process. Run nothing else meanwhile.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch._dynamo.utils import counters

import fuseline
from benchmarks.worker import PAUSE_SECONDS, keep_freed_pages
from benchmarks.workloads import build

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain, step by step, how a compiler turns a program into machine code."
NEW_TOKENS = 48
REQUESTS = 24

Request = tuple[torch.Tensor, torch.Tensor]


def take_turns(runners: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            time.sleep(PAUSE_SECONDS)  # lets the previous runner's spinning threads park
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return seconds


def show(seconds: Mapping[str, Sequence[float]], count: int, unit: str, notes: Mapping[str, str]) -> None:
    """Speed-ups are over the first runner, and taken within each round."""
    baseline = next(iter(seconds.values()))
    for name, times in seconds.items():
        speed_up = statistics.median(theirs / ours for theirs, ours in zip(baseline, times, strict=True))
        rate = count / statistics.median(times)
        print(
            f"  {name:<24}{rate:8.1f} {unit}/s {speed_up:6.2f}x  {notes.get(name, '')}".rstrip(), flush=True
        )


def first_run(run: Callable[[], Any]) -> tuple[Any, str]:
    graphs, start = counters["stats"]["unique_graphs"], time.perf_counter()
    result = run()
    return (
        result,
        f"{counters['stats']['unique_graphs'] - graphs} graphs in {time.perf_counter() - start:.0f} s",
    )


def generation(rounds: int) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(DECODER)(PROMPT, return_tensors="pt")
    settings = {**prompt, "do_sample": False, "max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    fast = fuseline.compile(model, freeze=True, strict=True)
    runners = {
        "eager": partial(model.generate, **settings),
        "fuseline": partial(fast.generate, **settings),
        "fuseline, static cache": partial(fast.generate, **settings, cache_implementation="static"),
    }
    expected, notes = runners["eager"](), {}
    for name in list(runners)[1:]:
        tokens, cost = first_run(runners[name])
        notes[name] = f"{cost}, {'the same' if torch.equal(tokens, expected) else 'OTHER'} tokens"
    print(f"{DECODER}, {NEW_TOKENS} greedy tokens")
    show(take_turns(runners, rounds), NEW_TOKENS, "tokens", notes)


def requests() -> list[Request]:
    """Batches of 1 to 8 texts, padded to lengths of 5 to 128."""
    sizes, stream = random.Random(0), []
    for _ in range(REQUESTS):
        batch, length = sizes.randint(1, 8), sizes.randint(5, 128)
        lengths = torch.tensor([length, *(sizes.randint(5, length) for _ in range(batch - 1))])
        mask = (torch.arange(length) < lengths[:, None]).long()
        stream.append((torch.randint(1000, 20000, (batch, length)) * mask, mask))
    return stream


def onnx_runtime(model: torch.nn.Module, example: Request, folder: Path) -> Callable[..., torch.Tensor]:
    import onnxruntime

    path = folder / "minilm_dynamic.onnx"
    if not path.exists():
        axes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
        torch.onnx.export(model, example, path, dynamo=True, dynamic_shapes=((axes, axes),), verbose=False)
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]

    def run(*request: torch.Tensor) -> torch.Tensor:
        feed = {name: tensor.numpy() for name, tensor in zip(names, request, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def serve(forward: Callable[..., Any], stream: Sequence[Request], clients: ThreadPoolExecutor | None) -> Any:
    answer = torch.no_grad()(lambda request: forward(*request))
    return list(clients.map(answer, stream) if clients else map(answer, stream))


def stream(rounds: int, folder: Path) -> None:
    model, example = build("minilm_batch")
    given = requests()
    forwards = {
        "ort": onnx_runtime(model, example, folder),
        "eager": model,
        "fuseline": fuseline.compile(model, freeze=True, strict=True),
    }
    answers, cost = first_run(partial(serve, forwards["fuseline"], given, None))
    pairs = zip(answers, serve(model, given, None), strict=True)
    error = max(float((ours - theirs).norm() / theirs.norm()) for ours, theirs in pairs)
    serve(forwards["ort"], given, None)
    with ThreadPoolExecutor(4) as pool:
        for title, clients in (("one thread", None), ("4 threads", pool)):
            print(f"MiniLM, {REQUESTS} requests of 1 to 8 texts of 5 to 128 tokens, from {title}")
            runners = {name: partial(serve, forward, given, clients) for name, forward in forwards.items()}
            show(
                take_turns(runners, rounds), REQUESTS, "requests", {"fuseline": f"{cost}, error {error:.0e}"}
            )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--only", choices=("generation", "stream"), help="take one of the two measurements")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each runner takes")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep the ONNX export here, for later runs"
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    keep_freed_pages()
    if arguments.only != "stream":
        generation(arguments.rounds)
    if arguments.only != "generation":
        with tempfile.TemporaryDirectory() as scratch:
            folder = arguments.keep or Path(scratch)
            folder.mkdir(parents=True, exist_ok=True)
            stream(arguments.rounds, folder)


if __name__ == "__main__":
    main()
