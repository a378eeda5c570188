"""The ways to run a workload."""

from collections.abc import Callable

import torch
from torch import nn

from benchmarks.workloads import FUSIONS

Forward = Callable[..., torch.Tensor]


def _fuseline(workload: str, model: nn.Module) -> Forward:
    import fuseline  # here, so that the first call pays for the import, as Inductor's does

    return fuseline.compile(model, strict=workload in FUSIONS)


def _inductor(workload: str, model: nn.Module) -> Forward:
    return torch.compile(model, options={"freezing": False, "max_autotune": False})


RUNNERS: dict[str, Callable[[str, nn.Module], Forward]] = {
    "eager": lambda workload, model: model,
    "fuseline": _fuseline,
    "inductor": _inductor,
}
