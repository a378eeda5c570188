"""Hands complex tensors straight to the CPU's kernels, which need only an address.

    before:  p = as_pairs(z);  kernel(p, q);  w = as_complex(q)
    after:   kernel(z, w)

Each view costs microseconds of Python. One stays if PyTorch, a loop or a branch also gets its pairs.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer, View
from fuseline.ir.control import Control, nested, written_by
from fuseline.ir.kernels import Kernel, Schedule
from fuseline.ir.stages import Call, references
from fuseline.plan.complex_views import as_complex, as_pairs
from fuseline.target import Target


def drop_complex_views(schedule: Schedule, target: Target) -> Schedule:
    signature, tensors = schedule.signature, dict(schedule.storage.tensors)
    calls = [step for step in nested(schedule.steps) if isinstance(step, Call)]
    uses = Counter([*references(signature.outputs), *(name for call in calls for name in call.reads)])
    uses.update(name for call in calls if isinstance(call, Control) for name in written_by(call))
    wholes: dict[str, Buffer] = {}  # by the names of their pairs
    dropped: set[Call] = set()
    for call in (step for step in schedule.steps if isinstance(step, Call) and not step.measures):
        if call.function is as_pairs and isinstance(call.result, Buffer) and not uses[call.name]:
            pairs, name = call.result, call.args[0].name
        elif call.function is as_complex and _is_whole(view := call.args[0]) and uses[view.buffer.name] == 1:
            pairs, name = view.buffer, call.name
        else:
            continue
        is_given = call.function is as_pairs
        if target.is_cpu(pairs.device) and (is_given or pairs.name in tensors):
            wholes[pairs.name] = whole = _as_complex(pairs, name)
            dropped.add(call)
            if not is_given:
                tensors[name] = whole
                del tensors[pairs.name]
    if not dropped:
        return schedule
    # With a layout, an op's result or a gradient is made to fit what the kernels expect.
    declared = {whole.name: whole for whole in wholes.values()}

    def direct(step: Kernel | Call) -> Kernel | Call:
        if isinstance(step, Kernel):
            names = (wholes[name].name if name in wholes else name for name in step.arguments)
            return replace(step, arguments=tuple(names))
        return replace(step, result=declared[step.name]) if step.name in declared else step

    return Schedule(
        replace(signature, inputs=tuple(declared.get(given.name, given) for given in signature.inputs)),
        tuple(direct(step) for step in schedule.steps if isinstance(step, Kernel) or step not in dropped),
        replace(schedule.storage, tensors=tensors),
    )


def _is_whole(view: Any) -> bool:
    return isinstance(view, View) and view == View.of(view.buffer)


def _as_complex(pairs: Buffer, name: str) -> Buffer:
    strides = tuple(sizes.normal(stride // 2) for stride in pairs.strides[:-1])
    return Buffer(name, pairs.dtype.to_complex(), pairs.shape[:-1], strides, pairs.device)
