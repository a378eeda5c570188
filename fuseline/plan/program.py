"""A compiled graph as plain data: all that a later process needs to run it."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fuseline.plan.step_graph import Outline
from fuseline.plan.triton import Run
from fuseline.target import Cpu

BUILT_IN = ("aten", "prims", "fuseline")  # the namespaces whose ops are the same in every process


@dataclass(frozen=True)
class KernelReport:
    """A generated kernel: the ATen ops fused in it, its IR and its code."""

    name: str
    ops: tuple[str, ...]
    ir: str
    source: str


@dataclass(frozen=True)
class Fallback:
    """Something that runs in PyTorch, and why."""

    op: str
    reason: str


@dataclass(frozen=True)
class Phase:
    """One native function of a run."""

    source: str
    function: str
    library: str | None  # the source of the driver that it calls
    slots: tuple[int, ...]  # where its arguments are in the run's frame
    kernel: int  # a position among the program's kernels


@dataclass(frozen=True)
class Replay:
    """Says that every call makes the same launches on one device, and does nothing else."""

    device: torch.device
    mutated: tuple[int, ...]  # the inputs that it writes to
    first_saved: int | None = None  # the results from this one on are only saved for the backward pass


@dataclass(frozen=True)
class OpName:
    """Stands for an op of PyTorch's dispatcher, which cannot be pickled."""

    namespace: str
    name: str
    overload: str


def resolved(constant: Any) -> Any:
    """One of a program's constants, as its launcher needs it."""
    if not isinstance(constant, OpName):
        return constant
    return getattr(getattr(getattr(torch.ops, constant.namespace), constant.name), constant.overload)


_PORTABLE = (float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


@dataclass(frozen=True)
class Program:
    cpu: Cpu
    launcher: str  # Python that defines `run`
    constants: Mapping[str, Any]
    runs: tuple[tuple[Phase, ...], ...]
    runner: str  # the source of the native function that executes a run
    headers: str  # the folder of what the sources include
    triton_runs: tuple[Run, ...]
    replay: Replay | None
    kernels: tuple[KernelReport, ...]
    fallbacks: tuple[Fallback, ...]
    preparations: tuple["Preparation", ...] = ()  # `run` takes their results after the graph's inputs
    outline: Outline | None = None  # a preparation has none

    @property
    def portable(self) -> bool:
        """Whether it means the same in another process."""
        return all(each.program.portable for each in self.preparations) and all(
            isinstance(each, _PORTABLE)
            or type(each) is torch.Tensor
            or each is operator.getitem
            or (isinstance(each, OpName) and each.namespace in BUILT_IN)
            for each in self.constants.values()
        )


@dataclass(frozen=True)
class Preparation:
    """A tensor that follows from frozen weights alone, so that it is computed once."""

    program: Program  # takes the weights, and gives a tuple of the one tensor
    weights: tuple[int, ...]  # positions among the graph's inputs
    key: str  # equal keys give equal tensors from the same weights, in whichever graph
