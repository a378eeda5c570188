"""Times the workloads on a GPU in bfloat16, beside eager and Inductor. Needs no network.

python -m benchmarks.gpu [GROUP or WORKLOAD ...]
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch

import fuseline
from benchmarks import workloads
from benchmarks.runners import Forward
from benchmarks.work import count_bytes
from benchmarks.workloads import FUSIONS, GROUP_OF, GROUPS, Call, Workload

ROUNDS, ROUND_SECONDS = 5, 0.05
FUSION_BYTES = 512 << 20  # of the inputs: several times any L2 cache
COLUMNS = ("eager ms", "inductor ms", "fuseline ms", "vs inductor", "of copy", "error")

_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
_SMOLLM2 = {
    **{"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30},
    **{"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
}


def _bert(batch: int, length: int, **sizes: int) -> Workload:
    from transformers import BertConfig, BertModel

    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, length * 3 // 4 :] = 0
    model = Call(lambda m, ids, mask: m(ids, mask).last_hidden_state, BertModel(BertConfig(**sizes)))
    return model, (torch.randint(1000, 20000, (batch, length)), mask)


def _decoder(kind: str, length: int, **sizes: int) -> Workload:
    from transformers import AutoConfig, AutoModelForCausalLM

    decoder = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes))
    return Call(lambda m, ids: m(ids, use_cache=False).logits, decoder), (torch.randint(20000, (1, length)),)


def _vit() -> Workload:
    from transformers import ViTConfig, ViTForImageClassification

    vit = ViTForImageClassification(ViTConfig(num_labels=1000))
    return Call(lambda m, x: m(x).logits, vit), (torch.randn(1, 3, 224, 224),)


def _convnet(name: str) -> Workload:
    import timm

    return timm.create_model(name), (torch.randn(1, 3, 224, 224),)


# The architectures of `workloads`, with random weights.
MODELS: dict[str, Callable[[], Workload]] = {
    "minilm_query": lambda: _bert(1, 16, **_MINILM),
    "minilm_batch": lambda: _bert(8, 128, **_MINILM),
    "bert_base": lambda: _bert(1, 128),
    "distilgpt2": lambda: _decoder("gpt2", 64, n_layer=6),
    "smollm2": lambda: _decoder("llama", 32, **_SMOLLM2),
    "vit_base": _vit,
    "resnet18": lambda: _convnet("resnet18"),
    "resnet50": lambda: _convnet("resnet50"),
    "mobilenet_v2": lambda: _convnet("mobilenetv2_100"),
}


def build(name: str, device: str = "cuda", fusion_bytes: int = FUSION_BYTES) -> Workload:
    torch.manual_seed(0)
    model, given = MODELS[name]() if name in MODELS else workloads.build(name)
    inputs = tuple(x.to(device, torch.bfloat16 if x.is_floating_point() else None) for x in given)
    if name in FUSIONS:
        batch, times = len(inputs[0]), -(-fusion_bytes // sum(x.nbytes for x in inputs))
        inputs = tuple(torch.cat([x] * times) if _is_batched(x, batch) else x for x in inputs)
    if name == "custom_attention":  # its bias is float32
        model = Call(_autocast, model)
    return model.to(device, torch.bfloat16).eval(), inputs


def _autocast(model: torch.nn.Module, *inputs: torch.Tensor) -> torch.Tensor:
    with torch.autocast("cuda", torch.bfloat16):
        return model(*inputs)


def _is_batched(x: torch.Tensor, batch: int) -> bool:
    return len(x) == batch and not (x.dim() == 1 and x.is_floating_point())  # not a bias or a scale


def runners(name: str, model: torch.nn.Module) -> dict[str, Forward]:
    """Fusions are timed by their kernels alone: with CUDA graphs, each would also copy its result."""
    graphs = name not in FUSIONS
    return {
        "eager": model,
        "inductor": torch.compile(model, mode="reduce-overhead" if graphs else None),
        "fuseline": fuseline.compile(model, cuda_graphs=graphs, strict=name in FUSIONS),
    }


def milliseconds(forward: Forward, inputs: tuple[torch.Tensor, ...]) -> float:
    """For each of many calls in a row, with the wait for the last."""
    torch.cuda.synchronize()
    calls, start = 0, time.perf_counter()
    while time.perf_counter() - start < ROUND_SECONDS:
        for _ in range(10):
            forward(*inputs)
        calls += 10
        torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / calls


def copy_bytes_per_millisecond() -> float:
    source = torch.zeros(FUSION_BYTES // 4, device="cuda")
    copy = torch.empty_like(source).copy_
    return 2 * source.nbytes / min(milliseconds(copy, (source,)) for _ in range(ROUNDS))


@torch.no_grad()
def fill_caches(name: str) -> None:
    """Leaves Triton's and Inductor's builds on disk, but not what Fuseline tunes on a GPU this busy."""
    warnings.filterwarnings("ignore")
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"FUSELINE_CACHE_DIR": folder, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        model, inputs = build(name)
        for forward in runners(name, model).values():
            forward(*inputs)


@torch.no_grad()
def measure(name: str, copy_rate: float) -> dict[str, float]:
    torch.compiler.reset()
    model, inputs = build(name)
    forwards = runners(name, model)
    outputs = {runner: [f(*inputs).float() for _ in range(3)][-1] for runner, f in forwards.items()}
    rounds = [{runner: milliseconds(f, inputs) for runner, f in forwards.items()} for _ in range(ROUNDS)]
    row = {f"{runner} ms": statistics.median(each[runner] for each in rounds) for runner in forwards}
    row["vs inductor"] = row["inductor ms"] / row["fuseline ms"]
    row["error"] = float((outputs["fuseline"] - outputs["eager"]).norm() / outputs["eager"].norm())
    if name in FUSIONS:
        row["of copy"] = count_bytes(model, inputs) / row["fuseline ms"] / copy_rate
    return row


def line(label: str, row: dict[str, float]) -> str:
    return f"| {label} | {' | '.join(f'{row[each]:.3g}' if each in row else '' for each in COLUMNS)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        default=[each for each in GROUPS if each != "training"],
        help="groups or workloads",
    )
    names = [each for name in parser.parse_args().names for each in GROUPS.get(name, [name])]
    if unknown := set(names) - set(GROUP_OF):
        parser.error(f"unknown workloads: {sorted(unknown)}")
    if not torch.cuda.is_available():
        parser.exit(1, "There is no GPU to time.\n")
    warnings.filterwarnings("ignore")

    spawn, workers = multiprocessing.get_context("spawn"), min(len(os.sched_getaffinity(0)), 10)
    with ProcessPoolExecutor(workers, spawn, max_tasks_per_child=1) as pool:
        for started in [pool.submit(fill_caches, name) for name in reversed(names)]:
            with contextlib.suppress(torch.OutOfMemoryError):  # alone on the GPU, it will build later
                started.result()

    copy_rate = copy_bytes_per_millisecond()
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}; copies at {copy_rate / 1e6:.0f} GB/s\n"
    )
    print(f"| workload | {' | '.join(COLUMNS)} |\n|---|{'---:|' * len(COLUMNS)}")
    for group in dict.fromkeys(map(GROUP_OF.get, names)):
        rows = []
        for name in (name for name in names if GROUP_OF[name] == group):
            rows.append(measure(name, copy_rate))
            print(line(name, rows[-1]), flush=True)
        ratios = (each for each in ("vs inductor", "of copy") if each in rows[0])
        means = {each: statistics.geometric_mean(row[each] for row in rows) for each in ratios}
        print(line(f"**{group}**, geometric mean", means))


if __name__ == "__main__":
    main()
