"""Times one program of the survey, in this process."""

import statistics
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

import fuseline
from benchmarks.everyday.programs import PROGRAMS, Program
from benchmarks.runners import Forward, Inputs
from benchmarks.worker import keep_freed_pages, time_block
from benchmarks.workloads import Workload

ROUNDS, BLOCK_SECONDS = 5, 0.08
COMPILERS = {"fuseline": fuseline.compile, "inductor": torch.compile}


@dataclass(frozen=True)
class Measurement:
    milliseconds: dict[str, float]  # by runner
    speedup: float  # over the fastest rival
    error: float  # relative to eager's result, in the L2 norm


def measure(name: str, rivals: Sequence[str]) -> Measurement:
    warnings.filterwarnings("ignore")
    keep_freed_pages()
    program = PROGRAMS[name]
    torch.set_grad_enabled(program.has_gradients)
    model, inputs = _built(program)
    calls: dict[str, Forward] = {"eager": model}
    for runner in ("fuseline", *rivals):
        if runner in COMPILERS:
            calls[runner] = COMPILERS[runner](model, dynamic=program.is_symbolic or None)
    if program.has_gradients:
        calls = {runner: _with_backward(forward, model, inputs) for runner, forward in calls.items()}
    results = {runner: call(*inputs).double() for runner, call in calls.items()}
    # All runners share PyTorch's threads, so none needs a pause for another's to park.
    rounds = [
        {runner: time_block(call, inputs, BLOCK_SECONDS, pause=0) for runner, call in calls.items()}
        for _ in range(ROUNDS)
    ]
    return Measurement(
        {runner: statistics.median(times[runner] for times in rounds) for runner in calls},
        statistics.median(min(times[rival] for rival in rivals) / times["fuseline"] for times in rounds),
        float((results["fuseline"] - results["eager"]).norm() / results["eager"].norm()),
    )


def _built(program: Program) -> Workload:
    def converted(x: torch.Tensor) -> torch.Tensor:
        return x.to(program.dtype).requires_grad_(program.has_gradients) if x.is_floating_point() else x

    torch.manual_seed(0)
    model, inputs = program.build()
    return model.to(program.dtype).train(program.has_gradients), tuple(map(converted, inputs))


def _with_backward(forward: Forward, model: nn.Module, inputs: Inputs) -> Forward:
    """The call computes the gradients of all inputs and weights, and gives the first."""
    leaves = [tensor for tensor in (*inputs, *model.parameters()) if tensor.requires_grad]
    torch.manual_seed(1)
    of_result = torch.randn_like(model(*inputs))
    return lambda *given: torch.autograd.grad(forward(*given), leaves, of_result)[0]
