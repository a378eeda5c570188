"""Turns a schedule into a plan: kernels are gathered into runs, and each buffer gets a place and a life."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import sympy
import torch

from fuseline.ir import control, sizes
from fuseline.ir.buffers import Buffer, View
from fuseline.ir.kernels import Kernel, Schedule
from fuseline.ir.sizes import Size
from fuseline.ir.stages import Call, Variable, references
from fuseline.plan import expressions, plan
from fuseline.plan.expressions import Expression
from fuseline.target import Target

LEAST_PARALLEL_WORK = 1 << 17  # below it, waking the other threads takes longer than they save
LEAST_PARALLEL_STEP = 1 << 16  # for each phase in a loop; below it, the barrier takes longer than it saves
LEAST_TURNOVER = 1 << 20  # bytes allocated or freed, that are worth a return to Python
ALIGNMENT, PAGE = 64, 4096
SKEW = 5 * ALIGNMENT  # between blocks, or equal sizes would put their elements in the same cache sets
GPU_ALIGNMENT = 256


@dataclass(frozen=True)
class Planned:
    plan: plan.Plan
    constants: dict[str, Any]  # the objects that it refers to by name


@dataclass(frozen=True)
class Code:
    """What a kernel runs."""

    position: int  # in the program's code
    sizes: tuple[Size, ...]  # the value of each of that code's symbols


def make_plan(
    schedule: Schedule, target: Target, code_of: Mapping[Kernel, Code], scratch_bytes: Iterable[Size]
) -> Planned:
    """`scratch_bytes` is what each C++ phase needs."""
    return _Planner(schedule, target, code_of).make(scratch_bytes)


class _Planner:
    def __init__(self, schedule: Schedule, target: Target, code_of: Mapping[Kernel, Code]) -> None:
        self.schedule, self.target, self.code_of = schedule, target, code_of
        signature = schedule.signature
        self.sizes = dict(signature.symbols)
        self.constants = dict(signature.constants)
        self.constant_names = {id(value): name for name, value in self.constants.items()}
        self.unallocated = dict(schedule.storage.tensors)
        self.last_use: dict[str, Kernel | Call] = {}
        lasting = {*references(signature.outputs), *signature.constants, *schedule.storage.block_of}
        self._note_last_uses(schedule.steps, lasting | control.windows(schedule.steps).keys())

    def _note_last_uses(self, steps: Sequence[Kernel | Call], lasting: set[str]) -> None:
        """A body frees only its own buffers, as the next pass through it needs the others again."""
        for step in steps:
            self.last_use |= {name: step for name in _used(step) if name not in lasting}
            for body in step.bodies if isinstance(step, control.Control) else ():
                self._note_last_uses(body.steps, lasting.union(_used(step)))

    def make(self, scratch_bytes: Iterable[Size]) -> Planned:
        signature, storage = self.schedule.signature, self.schedule.storage
        kernels = [step for step in control.leaves(self.schedule.steps) if isinstance(step, Kernel)]
        windows = control.windows(self.schedule.steps).values()
        devices = dict.fromkeys(kernel.device for kernel in kernels)
        arenas = {device: self._arena(device) for device in devices}
        steps = tuple(self._steps(self.schedule.steps))
        outputs = self._argument(signature.outputs)
        needed = {
            *references(signature.outputs),
            *(name for step in plan.nested(steps) for name in step.allocates),
        }
        made = plan.Plan(
            inputs=tuple(plan.Input(given.name, _layout_of(given)) for given in signature.inputs),
            sizes=self.sizes,
            tensors={name: _layout(buffer) for name, buffer in storage.tensors.items() if name in needed},
            written=frozenset(name for kernel in kernels for name in kernel.written).union(
                window.owner.name for window in windows
            ),
            steps=steps,
            outputs=outputs,
            arena=next((arena for device, arena in arenas.items() if self.target.is_cpu(device)), None),
            scratch_bytes=expressions.rounded_up(
                expressions.greatest(map(sizes.expression, scratch_bytes)), PAGE
            ),
            workspaces=tuple(
                arena for device, arena in arenas.items() if arena.offsets and not self.target.is_cpu(device)
            ),
            takes_over=signature.takes_over,
            assumptions=signature.assumptions,
        )
        return Planned(made, self.constants)

    def _arena(self, device: torch.device) -> plan.Arena:
        """Each block starts where the last of those beneath it ends."""
        alignment, gap = (ALIGNMENT, SKEW) if self.target.is_cpu(device) else (GPU_ALIGNMENT, 0)
        storage = self.schedule.storage
        starts: dict[int, Expression] = {}
        ends: dict[int, Expression] = {}
        for at, block in enumerate(storage.blocks):
            if block.device == device:
                beneath = expressions.greatest(ends[other] for other in sorted(block.above))
                starts[at] = self._named(f"start{at}", beneath)
                size = expressions.rounded_up(sizes.expression(block.size + gap), alignment)
                ends[at] = self._named(f"end{at}", expressions.total([starts[at], size]))
        offsets = {name: starts[at] for name, at in storage.block_of.items() if at in starts}
        return plan.Arena(str(device), expressions.greatest(ends.values()), offsets)

    def _named(self, name: str, size: Expression) -> Expression:
        """A symbol keeps the expressions that build on this one small."""
        if isinstance(size, expressions.Operation):
            self.sizes[name] = size
            return name
        return size

    def _steps(self, scheduled: Iterable[Kernel | Call]) -> Iterator[plan.Step]:
        for device, group in groupby(scheduled, lambda step: getattr(step, "device", None)):
            steps: list[Any] = list(group)
            yield from map(self._call, steps) if device is None else map(self._run, self._runs(steps))

    def _runs(self, kernels: Iterable[Kernel]) -> Iterator[list[Kernel]]:
        """All in one, unless inputs can be freed on the way, so that later results take their place."""
        signature = self.schedule.signature
        if not signature.takes_over:
            yield list(kernels)
            return
        tensors = {given.name: given for given in signature.inputs if isinstance(given, Buffer)}
        tensors |= self.schedule.storage.tensors
        run, turnover = [], 0
        for kernel in kernels:
            run.append(kernel)
            changing = [tensors.get(name) for name in self._freed([kernel])]
            changing += map(self.unallocated.get, kernel.reads)
            turnover += sum(buffer.estimated_bytes for buffer in changing if buffer)
            if turnover >= LEAST_TURNOVER:
                yield run
                run, turnover = [], 0
        if run:
            yield run

    def _run(self, kernels: Sequence[Kernel]) -> plan.Run:
        device = kernels[0].device
        return plan.Run(
            str(device),
            self.target.is_cpu(device),
            tuple(map(self._kernel, kernels)),
            expressions.apply("ge", sizes.expression(_work(kernels)), LEAST_PARALLEL_WORK),
            self._allocated(kernels),
            self._freed(kernels),
        )

    def _kernel(self, kernel: Kernel) -> plan.Kernel:
        code = self.code_of[kernel]
        return plan.Kernel(kernel.name, code.position, kernel.arguments, _sizes(code.sizes))

    def _control(self, step: control.Control) -> plan.Control:
        allocates = self._allocated([step])  # before its bodies would
        bodies = tuple(
            plan.Region(
                tuple(self._steps(body.steps)),
                {window.buffer.name: _window(window) for window in body.windows},
            )
            for body in step.bodies
        )
        kernels = [inner for inner in control.leaves([step]) if isinstance(inner, Kernel)]
        least_work = LEAST_PARALLEL_STEP * sum(len(kernel.body.phases) for kernel in kernels)
        is_parallel = expressions.product(
            expressions.apply("ge", sizes.expression(work), least)
            for work, least in ((_work(kernels), least_work), (_work([step]), LEAST_PARALLEL_WORK))
        )
        fields: dict[str, Any] = {"bodies": bodies, "flag": step.flag and step.flag.name}
        fields |= {"is_parallel": is_parallel, "allocates": allocates, "frees": self._freed([step])}
        if not isinstance(step, control.Loop):
            return plan.Branch(**fields)
        count = plan.ENDLESS if step.count is None else sizes.expression(step.count)
        return plan.Loop(counter=str(step.counter), parity=str(step.parity), count=count, **fields)

    def _call(self, call: Call) -> plan.Call | plan.Control:
        if isinstance(call, control.Control):
            return self._control(call)
        function = self._constant(call.function, call.origin.op)
        args, kwargs = self._argument(call.args), self._argument(call.kwargs)
        allocates, frees = self._allocated([call]), self._freed([call])
        layout = _layout_of(call.result)
        return plan.Call(call.name, function, args, kwargs, layout, allocates, frees, call.measures)

    def _allocated(self, steps: Sequence[Kernel | Call]) -> tuple[str, ...]:
        return tuple(name for step in steps for name in _used(step) if self.unallocated.pop(name, None))

    def _freed(self, steps: Sequence[Kernel | Call]) -> tuple[str, ...]:
        return tuple(name for step in steps for name in _used(step) if self.last_use.get(name) is step)

    def _argument(self, item: Any) -> plan.Argument:
        if isinstance(item, Variable):
            return plan.Reference(item.name)
        if isinstance(item, View):
            if item == View.of(item.buffer):
                return plan.Reference(item.buffer.name)
            return plan.View(
                item.buffer.name, _sizes(item.shape), _sizes(item.strides), sizes.expression(item.offset)
            )
        if isinstance(item, Mapping):
            return {key: self._argument(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return (list if isinstance(item, list) else tuple)(map(self._argument, item))
        if item is None or type(item) in (int, bool):
            return item
        if isinstance(item, sympy.Expr):
            return plan.Size(sizes.expression(item))
        return plan.Reference(self._constant(item, type(item).__name__))

    def _constant(self, value: Any, stem: str) -> str:
        if id(value) not in self.constant_names:
            name = self.constant_names[id(value)] = f"{stem}#{len(self.constants)}"
            self.constants[name] = value
        return self.constant_names[id(value)]


def _used(step: Kernel | Call) -> list[str]:
    return [*step.reads, *step.results] if isinstance(step, control.Control) else step.reads


def _work(steps: Iterable[Kernel | Call]) -> Size:
    """A loop that only its flag ends is guessed to be short."""
    work: Size = 0
    for step in steps:
        if isinstance(step, Kernel):
            work += sum(phase.work for phase in step.body.phases)
        elif isinstance(step, control.Control):
            count = step.count if isinstance(step, control.Loop) else 1
            work += (4 if count is None else count) * sum(_work(body.steps) for body in step.bodies)
    return sizes.normal(work)


def _window(window: control.Window) -> plan.Window:
    size = window.owner.dtype.itemsize
    place = (window.start * size, window.index, window.stride * size)
    return plan.Window(window.owner.name, *_sizes(map(sizes.normal, place)))


def _layout_of(value: Buffer | Variable) -> plan.Layout | None:
    return _layout(value) if isinstance(value, Buffer) else None


def _layout(buffer: Buffer) -> plan.Layout:
    dtype = str(buffer.dtype).removeprefix("torch.")
    return plan.Layout(dtype, _sizes(buffer.shape), _sizes(buffer.strides), str(buffer.device))


def _sizes(extents: Iterable[Size]) -> tuple[Expression, ...]:
    return tuple(map(sizes.expression, extents))
