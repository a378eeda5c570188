"""Times one AdamW step on MiniLM's parameters: compiled, PyTorch's default, and its `fused=True`.

Runners take turns in one process. Run nothing else meanwhile.
"""

import statistics

import torch

import fuseline
from benchmarks.worker import ROUNDS, keep_freed_pages, time_block
from benchmarks.workloads import build


def adamw(model: torch.nn.Module, **settings: bool) -> torch.optim.AdamW:
    parameters = [torch.nn.Parameter(weight.detach().clone()) for weight in model.parameters()]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return torch.optim.AdamW(parameters, **settings)


def main() -> None:
    keep_freed_pages()
    model, _ = build("minilm_train")
    steps = {
        "fuseline": fuseline.compile(adamw(model).step, strict=True),
        "default": adamw(model).step,
        "fused": adamw(model, fused=True).step,
    }
    rounds = [{name: time_block(step, ()) for name, step in steps.items()} for _ in range(ROUNDS)]
    for name in steps:
        ratio = statistics.median(times[name] / times["fuseline"] for times in rounds)
        print(f"{name:<10}{statistics.median(times[name] for times in rounds):7.1f} ms {ratio:6.2f}x")


if __name__ == "__main__":
    main()
