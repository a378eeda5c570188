"""Whether a schedule does the same launches at every call, so that a CUDA graph can stand for it."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fuseline.ir.buffers import Buffer, View
from fuseline.ir.kernels import Kernel, Schedule
from fuseline.ir.stages import Call, references
from fuseline.plan.complex_views import as_complex
from fuseline.plan.program import Replay

_WAITS_FOR_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def plan_replay(schedule: Schedule) -> Replay | None:
    signature = schedule.signature
    calls = [step for step in schedule.steps if isinstance(step, Call)]
    devices = set(_devices(schedule))
    is_static = not signature.symbols and all(isinstance(given, Buffer) for given in signature.inputs)
    if not (schedule.steps and is_static and len(devices) == 1 and all(map(_only_launches, calls))):
        return None
    written = {name for call in calls if call.mutates for name in references(call.args[:1])}
    written |= {name for step in schedule.steps if isinstance(step, Kernel) for name in step.written}
    return Replay(
        devices.pop(), tuple(at for at, given in enumerate(signature.inputs) if given.name in written)
    )


def _devices(schedule: Schedule) -> Iterator[torch.device]:
    mentioned: list[Any] = [*schedule.signature.inputs, *schedule.signature.outputs]
    for step in schedule.steps:
        mentioned += (
            [step] if isinstance(step, Kernel) else tree_leaves((step.result, step.args, step.kwargs))
        )
    for item in mentioned:
        if isinstance(item, Buffer | Kernel | View):
            yield (item.buffer if isinstance(item, View) else item).device
        elif isinstance(item, torch.device) and item.type == "cpu":
            yield item


def _only_launches(call: Call) -> bool:
    """A user's op may do anything in Python, which a replay would leave out."""
    # Not `as_pairs`: what it launches depends on whether its tensor is lazily conjugated.
    if call.function in (operator.getitem, as_complex):
        return True
    is_known = getattr(call.function, "namespace", None) in ("aten", "fuseline")
    # These wait for data without a tag that says so: for the size of a mask, or for an error code.
    if any(name in str(call.function) for name in ("index_put", "masked_scatter", "linalg")):
        return False
    return is_known and _WAITS_FOR_DATA.isdisjoint(call.function.tags)  # type: ignore[attr-defined]
