"""Launches a run of Triton kernels.

Choosing a candidate and loading its variants is done once for each class of sizes. New sizes of a known
class only evaluate a few expressions, and the most recent sizes skip even that.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from operator import or_
from typing import Any

import torch

from fuseline import progress
from fuseline.plan.triton import Module, Phase, Run
from fuseline.runtime.arguments import picker
from fuseline.runtime.triton.executor import Executor, Unsuitable
from fuseline.runtime.triton.gpu import Gpu
from fuseline.runtime.triton.steps import Loaded, Pick, Step
from fuseline.runtime.triton.tuning import Tuner
from fuseline.runtime.triton.variants import Site, holds, size_class

REMEMBERED_SIZES = 256

_Call = tuple[tuple[int, ...], tuple[bool, ...] | None, str]  # sizes, alignments if any is off, precision


@dataclass(eq=False)
class _PhaseState:
    """What has been chosen for a phase. Equal layers share it."""

    executor: Executor
    module: Module
    phase: Phase
    loaded: dict[Any, list[Loaded]] = field(default_factory=dict)  # by the class of the call

    def step(self, call: _Call) -> Step | None:
        """None if nothing that has been chosen so far suits the call."""
        sizes, alignments, precision = call
        symbols = dict(zip(self.module.symbols, sizes, strict=True))
        for loaded in self.loaded.get((size_class(sizes), alignments, precision), ()):
            if holds(loaded.condition, symbols):
                step = loaded.step(symbols)
                return partial(self._unless_refused, step, call) if loaded.calls_library else step
        return None

    def site(self, call: _Call) -> Site:
        sizes, alignments, precision = call
        return Site(
            self.module, self.phase, alignments or (True,) * len(self.module.parameters), sizes, precision
        )

    def remember(self, call: _Call, loaded: Loaded) -> None:
        sizes, alignments, precision = call
        self.loaded.setdefault((size_class(sizes), alignments, precision), []).append(loaded)

    def _unless_refused(self, step: Step, call: _Call, stream: int, arguments: Any, owners: Any) -> None:
        """A library that won can still refuse a later call, for its sizes or because a setting changed."""
        try:
            return step(stream, arguments, owners)
        except (Unsuitable, torch.OutOfMemoryError):
            others = self._without_library
        while (other := others.step(call)) is None:
            others.remember(call, Tuner(self.executor, others.site(call)).choose(arguments, owners))
        return other(stream, arguments, owners)

    @cached_property
    def _without_library(self) -> "_PhaseState":
        candidates = tuple(candidate for candidate in self.phase.candidates if not candidate.calls_library)
        return _PhaseState(self.executor, self.module, replace(self.phase, candidates=candidates))


class Runner:
    def __init__(self, run: Run) -> None:
        self.executor = executor_for(run.device)
        self.states: list[_PhaseState] = []
        self.pickers: list[tuple[Pick, Pick]] = []  # of each phase's arguments, and of its pointers alone
        shared: dict[tuple[int, int], _PhaseState] = {}
        for module, slots in run.kernels:
            for phase in module.phases:
                state = _PhaseState(self.executor, module, phase)
                self.states.append(shared.setdefault((id(module), id(phase)), state))
                self.pickers.append((picker(slots), picker(slots[: len(module.parameters)])))
        self.has_precision = any(state.module.has_precision for state in shared.values())
        self.allows_tf32 = all(state.module.allows_tf32 for state in shared.values())
        self.recent: OrderedDict[_Call, list[Step]] = OrderedDict()

    def __call__(
        self, addresses: tuple[int, ...], sizes: tuple[int, ...], owners: Sequence[torch.Tensor]
    ) -> None:
        """`owners` has the tensor that each address lies in."""
        is_aligned = reduce(or_, addresses) % 16 == 0
        alignments = None if is_aligned else tuple(address % 16 == 0 for address in addresses)
        call = (sizes, alignments, _matmul_precision(self.allows_tf32) if self.has_precision else "ieee")
        slots = addresses + sizes
        with self.executor.current():
            stream, steps = self.executor.stream(), self.recent.get(call)
            if steps is None:
                calls = self._phase_calls(call, slots)
                if (steps := self._known_steps(calls)) is None:
                    with progress.step("building and tuning Triton kernels"):
                        self._first_launch(calls, stream, slots, owners)
                    return
                self.recent[call] = steps
                if len(self.recent) > REMEMBERED_SIZES:
                    self.recent.popitem(last=False)
            for step, (arguments_of, pointers_of) in zip(steps, self.pickers, strict=True):
                step(stream, arguments_of(slots), pointers_of(owners))

    def _phase_calls(self, call: _Call, slots: tuple[int, ...]) -> list[tuple[_PhaseState, _Call]]:
        """The part of a call that each phase sees."""
        _, alignments, precision = call
        calls = []
        for state, (arguments_of, pointers_of) in zip(self.states, self.pickers, strict=True):
            sizes = tuple(arguments_of(slots)[len(state.module.parameters) :])
            own = alignments and tuple(pointers_of(alignments))
            calls.append((state, (sizes, own if own and not all(own) else None, precision)))
        return calls

    def _known_steps(self, calls: Sequence[tuple[_PhaseState, _Call]]) -> list[Step] | None:
        steps = {}
        for state, call in dict.fromkeys(calls):
            if (step := state.step(call)) is None:
                return None
            steps[state, call] = step
        return [steps[phase_call] for phase_call in calls]

    def _first_launch(
        self,
        calls: Sequence[tuple[_PhaseState, _Call]],
        stream: int,
        slots: tuple[int, ...],
        owners: Sequence[torch.Tensor],
    ) -> None:
        """Builds everything at once, but tunes a phase only when those before it have made its inputs."""
        tuners = {
            (state, call): Tuner(self.executor, state.site(call))
            for state, call in dict.fromkeys(calls)
            if state.step(call) is None
        }
        self.executor.build_ahead([variant for tuner in tuners.values() for variant in tuner.variants()])
        for (state, call), (arguments_of, pointers_of) in zip(calls, self.pickers, strict=True):
            arguments, tensors = arguments_of(slots), pointers_of(owners)
            while (step := state.step(call)) is None:
                state.remember(call, tuners[state, call].choose(arguments, tensors))
            step(stream, arguments, tensors)


def executor_for(device: torch.device) -> Executor:
    if device.type != "cpu":
        return Gpu(device)
    from fuseline.runtime.triton.interpreter import Interpreter  # a GPU does not depend on its private parts

    return Interpreter()


def _matmul_precision(allows_tf32: bool) -> str:
    """`torch.set_float32_matmul_precision` sets this flag. Its own getter raises after the newer API."""
    allows_tf32 = allows_tf32 or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allows_tf32 and torch.version.hip is None else "ieee"
