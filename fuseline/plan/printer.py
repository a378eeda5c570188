"""A plan as text, for people to read."""

from collections.abc import Iterable, Iterator, Mapping

from fuseline.plan.expressions import Expression, text
from fuseline.plan.plan import Arena, Argument, Call, Layout, Plan, Reference, Run, Size, View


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
    for step in plan.steps:
        yield from (f"allocate {name}: {_layout(plan.tensors[name])}" for name in step.allocates)
        yield from _run(step) if isinstance(step, Run) else [_call(step)]
        if step.frees:
            yield f"free {', '.join(step.frees)}"
    yield f"return {', '.join(map(_argument, plan.outputs))}"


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
