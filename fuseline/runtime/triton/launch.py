"""Launches a run of Triton kernels. All deciding is done once for each set of sizes and alignments."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import itemgetter, or_
from typing import Any

import torch

from fuseline.plan.triton import Run
from fuseline.runtime.build import progress
from fuseline.runtime.triton import tuning
from fuseline.runtime.triton.executor import Executor
from fuseline.runtime.triton.gpu import Gpu
from fuseline.runtime.triton.steps import Site, Step

MOST_PLANS = 1024

Pick = Callable[[Sequence[Any]], Sequence[Any]]


class Runner:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.executor = executor_for(run.device)
        phases = (phase for module, _ in run.kernels for phase in module.phases)
        self.has_precision = any(each.has_precision for phase in phases for each in phase.functions)
        self.plans: dict[Any, list[tuple[Step, Pick, Pick]]] = {}

    def __call__(
        self, addresses: tuple[int, ...], sizes: tuple[int, ...], owners: Sequence[torch.Tensor]
    ) -> None:
        """`owners` has the tensor that each address lies in."""
        misaligned = reduce(or_, addresses) % 16 and tuple(each % 16 == 0 for each in addresses)
        precision = _matmul_precision() if self.has_precision else "ieee"
        key, slots = (sizes, misaligned, precision), addresses + sizes
        with self.executor.current():
            stream, plan = self.executor.stream(), self.plans.get(key)
            if plan is None:
                if len(self.plans) >= MOST_PLANS:
                    self.plans.clear()
                with progress.step("building and tuning Triton kernels"):
                    self.plans[key] = self._first_launch(stream, slots, owners, precision)
                return
            for step, arguments_of, owners_of in plan:
                step(stream, arguments_of(slots), owners_of(owners))

    def _first_launch(
        self, stream: int, slots: tuple[int, ...], owners: Sequence[torch.Tensor], precision: str
    ) -> list[tuple[Step, Pick, Pick]]:
        """Decides on each step only when those before it have run, so that tuning sees real inputs."""
        plan = []
        for module, places in self.run.kernels:
            count = len(places) - len(module.symbols)
            arguments_of, owners_of = _picker(places), _picker(places[:count])
            arguments = tuple(arguments_of(slots))
            is_aligned = tuple(address % 16 == 0 for address in arguments[:count])
            for phase in module.phases:
                site = Site(self.executor, module, phase, is_aligned, arguments[count:], precision)
                step = tuning.choose(site, arguments, owners_of(owners))
                step(stream, arguments, owners_of(owners))
                plan.append((step, arguments_of, owners_of))
        return plan


def executor_for(device: torch.device) -> Executor:
    if device.type != "cpu":
        return Gpu(device)
    from fuseline.runtime.triton.interpreter import Interpreter  # a GPU does not depend on its private parts

    return Interpreter()


def _matmul_precision() -> str:
    """`torch.set_float32_matmul_precision` sets this flag. Its own getter raises after the newer API."""
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32" and torch.version.hip is None
    return "tf32" if allows_tf32 else "ieee"


def _picker(places: Sequence[int]) -> Pick:
    return itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1))
