"""A plan as text, for people to read."""

from collections.abc import Iterable, Iterator, Mapping

from fuseline.plan.expressions import Expression, product, text, total
from fuseline.plan.plan import (
    Arena,
    Argument,
    Call,
    Control,
    Layout,
    Loop,
    Plan,
    Reference,
    Run,
    Size,
    Step,
    View,
)


def plan_text(plan: Plan) -> str:
    inputs = (
        f"{given.name}: {_layout(given.layout)}" if given.layout else given.name for given in plan.inputs
    )
    return "\n  ".join([f"plan({', '.join(inputs)}):", *_lines(plan)])


def _lines(plan: Plan) -> Iterator[str]:
    yield from (f"{name} = {text(size)}" for name, size in plan.sizes.items())
    for arena in filter(None, (plan.arena, *plan.workspaces)):
        yield from _arena(arena)
    if plan.scratch_bytes:
        yield f"scratch of {text(plan.scratch_bytes)} bytes for each thread"
    yield from _steps(plan.steps, plan)
    yield f"return {', '.join(map(_argument, plan.outputs))}"


def _steps(steps: Iterable[Step], plan: Plan) -> Iterator[str]:
    for step in steps:
        yield from (f"allocate {name}: {_layout(plan.tensors[name])}" for name in step.allocates)
        if isinstance(step, Control):
            yield from _control(step, plan)
        else:
            yield from _run(step) if isinstance(step, Run) else [_call(step)]
        if step.frees:
            yield f"free {', '.join(step.frees)}"


def _control(control: Control, plan: Plan) -> Iterator[str]:
    headings = [f"if {control.flag}:", "else:"]
    if isinstance(control, Loop):
        limit = f"while {control.flag}" if control.flag else f"< {text(control.count)}"
        headings = [f"loop for {control.counter} {limit}:"]
    for heading, body in zip(headings, control.bodies, strict=True):
        yield heading
        for name, window in body.windows.items():
            start = total([window.start, product([window.index, window.stride])])
            yield f"  {name} lies in {window.owner} at {text(start)}"
        yield from (f"  {line}" for line in _steps(body.steps, plan))


def _arena(arena: Arena) -> Iterator[str]:
    if arena.offsets:
        yield f"arena of {text(arena.bytes)} bytes on {arena.device}:"
        yield from (f"  {name} at {text(offset)}" for name, offset in arena.offsets.items())


def _run(run: Run) -> Iterator[str]:
    if not run.is_native:
        yield f"launch on {run.device}:"
    elif isinstance(run.is_parallel, int):
        yield "run in parallel:" if run.is_parallel else "run on one thread:"
    else:
        yield f"run in parallel if {text(run.is_parallel)}:"
    for kernel in run.kernels:
        yield f"  {kernel.name}({', '.join([*kernel.buffers, *map(text, kernel.symbols)])})"


def _call(call: Call) -> str:
    named = (f"{name}={_argument(value)}" for name, value in call.kwargs.items())
    return f"{call.result} = call {call.function}({', '.join([*map(_argument, call.args), *named])})"


def _layout(layout: Layout) -> str:
    device = "" if layout.device == "cpu" else f" on {layout.device}"
    return f"{layout.dtype}{_sizes(layout.shape)}{_sizes(layout.strides)}{device}"


def _sizes(sizes: Iterable[Expression]) -> str:
    return f"[{', '.join(map(text, sizes))}]"


def _argument(argument: Argument) -> str:
    match argument:
        case Reference(name):
            return name
        case View(name, shape, strides, offset):
            return f"view({name}, {_sizes(shape)}, {_sizes(strides)}, {text(offset)})"
        case Size(expression):
            return text(expression)
        case Mapping():
            return f"{{{', '.join(f'{key}: {_argument(value)}' for key, value in argument.items())}}}"
        case list() | tuple():
            return f"[{', '.join(map(_argument, argument))}]"
    return repr(argument)
