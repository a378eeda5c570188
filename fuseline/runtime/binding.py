"""Binds a program to a model's tensors, so that a call passes and reads only its other inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from fuseline.plan.plan import Plan
from fuseline.runtime.checklist import Checklist
from fuseline.runtime.frozen import storage_marks
from fuseline.runtime.frozen.prepared import Preparer
from fuseline.runtime.launch import Launch

Tensors = Mapping[int, torch.Tensor]  # by their positions among a program's inputs


@dataclass(frozen=True)
class _Bound:
    launch: Launch
    storages_hold: Callable[[], bool]
    weights_hold: Callable[[], bool] | None


class Binding:
    """The caller must know that each tensor has the layout, the storage and the version that it had.

    This checks the rest: that each storage has its memory where it was, and that frozen ones are unwritten.
    """

    def __init__(
        self, plan: Plan, tensors: Tensors, preparer: Preparer | None, load: Callable[[Tensors], Launch]
    ) -> None:
        buffers = {name for run in plan.runs for kernel in run.kernels for name in kernel.buffers}
        self._read = [at for at in tensors if plan.inputs[at].name in buffers]  # by kernels
        self._tensors, self._preparer, self._load = tensors, preparer, load
        self._bound: _Bound | None = None

    def launcher(self) -> Launch:
        bound = self._bound
        if bound is None or not (bound.storages_hold() and (not bound.weights_hold or bound.weights_hold())):
            bound = self._bound = None  # or the old prepared weights would live on beside the new
            bound = self._bound = self._bind()
        return bound.launch

    def unload(self) -> None:
        self._bound = None

    def _bind(self) -> _Bound:
        tensors, weights_hold = dict(self._tensors), None
        if self._preparer:
            watch, prepared = self._preparer(tensors)
            tensors.update(enumerate(prepared, self._preparer.first_position))
            watch.bindings.add(self)
            weights_hold = watch.storages_hold
        storages = Checklist()
        for storage in {self._tensors[at].untyped_storage() for at in self._read}:
            storages.expect_same_bytes(*storage_marks.state_span(storage))
        return _Bound(self._load(tensors), storages.checker(), weights_hold)
