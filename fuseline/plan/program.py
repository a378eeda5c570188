"""A compiled graph as plain data: all that a later process needs to run it."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch

from fuseline.plan.complex_views import COMPLEX_VIEWS
from fuseline.plan.encoding import Phase
from fuseline.plan.plan import Kernel, Plan
from fuseline.plan.step_graph import StepGraph
from fuseline.plan.triton import Module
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
    """One of a program's constants, as a call needs it."""
    if not isinstance(constant, OpName):
        return constant
    return getattr(getattr(getattr(torch.ops, constant.namespace), constant.name), constant.overload)


_PORTABLE = (float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


@dataclass(frozen=True)
class Program:
    cpu: Cpu
    plan: Plan
    constants: Mapping[str, Any]  # the objects that the plan names
    code: tuple[tuple[Phase, ...] | Module, ...]  # of each distinct kernel: native, or Triton's
    libraries: tuple[str, ...]  # the C++ sources of the native kernels and of their drivers
    replay: Replay | None
    kernels: tuple[KernelReport, ...]
    fallbacks: tuple[Fallback, ...]
    preparations: tuple["Preparation", ...] = ()  # the plan takes their results after the graph's inputs
    step_graph: StepGraph | None = None  # a preparation has none

    def phases_of(self, kernel: Kernel) -> tuple[Phase, ...]:
        return cast(tuple[Phase, ...], self.code[kernel.code])

    def module_of(self, kernel: Kernel) -> Module:
        return cast(Module, self.code[kernel.code])

    @property
    def prepared_weights(self) -> tuple[int, ...]:
        """The positions of the inputs that its preparations read."""
        return tuple(sorted({at for preparation in self.preparations for at in preparation.weights}))

    @property
    def portable(self) -> bool:
        """Whether it means the same in another process."""
        return all(preparation.program.portable for preparation in self.preparations) and all(
            isinstance(constant, _PORTABLE)
            or type(constant) is torch.Tensor
            or any(constant is function for function in (operator.getitem, int, *COMPLEX_VIEWS))
            or (isinstance(constant, OpName) and constant.namespace in BUILT_IN)
            for constant in self.constants.values()
        )


@dataclass(frozen=True)
class Preparation:
    """A tensor that follows from frozen weights alone, so that it is computed once."""

    program: Program  # takes the weights, and gives a tuple of the one tensor
    weights: tuple[int, ...]  # positions among the graph's inputs
    key: str  # equal keys give equal tensors from the same weights, in whichever graph
