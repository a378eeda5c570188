"""Describes a schedule for `explain`: which step feeds which, and how much each one moves and computes.

Traffic counts each byte that a step reads or writes once, as if no cache outlived the step.
"""

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch.utils._pytree import tree_leaves

from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer, View
from fuseline.ir.control import Control, Loop, leaves, windows
from fuseline.ir.index import Axis
from fuseline.ir.kernels import Body, Kernel, Nest, Schedule
from fuseline.ir.scalar_ops import SCALAR_OPS
from fuseline.ir.sizes import Size
from fuseline.ir.stages import Call, Define, Graph, Scatter, Stage, references
from fuseline.ir.values import Attend, Contract, Op, Reduce, Scan, Value
from fuseline.plan import expressions
from fuseline.plan.expressions import Expression
from fuseline.plan.step_graph import RefusedFusion, Step, StepGraph

_Access = tuple[Buffer, Iterable[Axis]]  # an element at each point of the axes
_WRITE_BACK = str(torch.ops.aten.copy_.default)


def step_graph(schedule: Schedule, unfused: Graph | None) -> StepGraph:
    """`unfused` is what lowering gave. Kernels that come from no graph may write anywhere."""
    calls = [step for step in leaves(schedule.steps) if isinstance(step, Call)]
    steps = tuple(_steps(schedule, _results(calls)))
    written = {name for step in leaves(schedule.steps) for name in _written(step)}
    inputs = tuple(given.name for given in schedule.signature.inputs)
    return StepGraph(
        steps,
        _total(_unfused_bytes(unfused) if unfused else (step.bytes for step in steps)),
        tuple(at for at, name in enumerate(inputs) if name in written),
        unfused is not None and all(map(_is_repeatable, calls)),
    )


def _steps(schedule: Schedule, results: dict[str, list[Buffer]]) -> Iterator[Step]:
    writers: dict[str, tuple[int, ...]] = {}
    amounts: dict[Body, tuple[Expression, Expression]] = {}
    count = kernels = 0
    owners = {name: window.owner.name for name, window in windows(schedule.steps).items()}
    for launch, step in enumerate(leaves(schedule.steps)):
        sources = tuple(sorted({at for name in step.reads for at in writers.get(name, ())}))
        if isinstance(step, Kernel):
            if step.body not in amounts:
                amounts[step.body] = _kernel_bytes(step.body), _kernel_flops(step.body)
            yield _kernel_step(step, launch, kernels, sources, *amounts[step.body])
            kernels += 1
        elif step.reason is not None or (hasattr(step.function, "overloadpacket") and any(_views(step))):
            origin = step.origin
            yield Step(
                launch,
                "PyTorch",
                (origin.line,) if origin.line else (),
                sources,
                _call_bytes(step, results),
                op=origin.call if step.denied else origin.op,
                reason=step.reason or "it is PyTorch's own work",
            )
        else:  # plain Python, such as unpacking a tuple
            writers[step.name] = sources
            continue
        writers |= dict.fromkeys(_written(step), (count,))
        for owner in (owners[name] for name in _written(step) if name in owners):
            writers[owner] = (*writers.get(owner, ()), count)
        count += 1


def _kernel_step(
    kernel: Kernel, launch: int, at: int, sources: tuple[int, ...], moved: Expression, flops: Expression
) -> Step:
    phases = kernel.body.phases
    kinds = {
        "attention": any(nest.attends for nest in phases),
        "matmul": any(nest.contracts for nest in phases),
        "reduction": any(nest.inner for nest in phases),
    }
    refused = (
        RefusedFusion(refusal.first.op, refusal.second.op, refusal.reason, refusal.second.line)
        for refusal in kernel.refusals
    )
    return Step(
        launch,
        next((kind for kind, holds in kinds.items() if holds), "pointwise"),
        tuple(dict.fromkeys(origin.line for origin in kernel.origins if origin.line)),
        sources,
        moved,
        flops,
        tuple(refused),
        kernel=at,
    )


def _written(step: Kernel | Call) -> list[str]:
    if isinstance(step, Call):
        return [step.name, *(step.reads if step.mutates else ())]
    pairs = zip(step.arguments, step.body.parameters, strict=True)
    return [name for name, parameter in pairs if parameter in step.body.written]


def _is_repeatable(call: Call) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(call.function, "tags", ())
    is_collective = "c10d" in getattr(call.function, "namespace", "")
    return not is_collective and (is_random or not call.has_effects)


def _kernel_bytes(body: Body) -> Expression:
    reads = [(load.buffer, load.axes) for nest in body.phases for load in nest.loads]
    writes = [(store.buffer, store.address.axes) for nest in body.phases for store in nest.stores]
    return _total(
        _bytes(access for access in accesses if access[0] not in body.private) for accesses in (reads, writes)
    )


def _kernel_flops(body: Body) -> Expression:
    return _total(amount for nest in body.phases for amount in _nest_flops(nest))


def _nest_flops(nest: Nest) -> Iterator[Expression]:
    chunked, whole = _chunks(nest)
    for axes, count in map(_flops, nest.values):
        yield _points({*axes - chunked, *whole} if chunked <= axes else axes, count)


def _chunks(nest: Nest) -> tuple[set[Axis], list[Axis]]:
    """The two axes of a split reduction whose last chunk is padded, and the one that they stand for."""
    for room in (room for load in nest.loads for room in load.guard if len(room.terms) == 2):
        for chunk, step in itertools.product(nest.outer, nest.inner):
            if (room.coefficient(chunk), room.coefficient(step)) == (-step.extent, -1):
                return {chunk, step}, [Axis("whole", room.offset + 1)]
    return set(), []


def _flops(value: Value) -> tuple[set[Axis], int]:
    """So many at each point of the axes. A multiply-add is two, and any other arithmetic one, be it `exp`."""
    if isinstance(value, Contract) or (isinstance(value, Attend) and not value.is_statistic):
        return {*value.axes, *value.over}, 2
    if value.dtype.is_floating_point and isinstance(value, Reduce | Scan):
        return {*value.axes, *value.over}, 1
    if value.dtype.is_floating_point and isinstance(value, Op) and value.name in SCALAR_OPS:
        return {*value.axes}, 2 if value.name == "muladd" else 1
    return set(), 0


def _unfused_bytes(graph: Graph) -> Iterator[Expression]:
    """The stages of one ATen op have the very same origin, also where it was decomposed."""
    ops: dict[int, list[Define | Scatter]] = defaultdict(list)
    readers: dict[str, set[int]] = defaultdict(set)
    written_back: set[str] = set()  # results that eager computes in place
    results = _results(graph.stages)
    for stage in graph.stages:
        origin = stage.origin if isinstance(stage, Call) else stage.origins[-1]
        for name in stage.reads:
            readers[name].add(id(origin))
        if isinstance(stage, Control):  # of a branch the first body counts, and of an open loop one step
            count = stage.count if isinstance(stage, Loop) and stage.count is not None else 1
            body = stage.bodies[0].graph()
            yield expressions.product([sizes.expression(count), _total(_unfused_bytes(body))])
        elif isinstance(stage, Call):
            yield _call_bytes(stage, results) if hasattr(stage.function, "overloadpacket") else 0
        elif origin.op == _WRITE_BACK:
            written_back.update(stage.reads)
        else:
            ops[id(origin)].append(stage)
    outputs = set(references(graph.signature.outputs))
    for op, stages in ops.items():
        copies = {
            part.base.name for part in stages if isinstance(part, Scatter) and part.name in written_back
        }
        own = {part.name for part in stages}
        stages = [part for part in stages if part.name not in copies]
        loads = dict.fromkeys(load for part in stages for load in part.loads)
        yield _bytes((load.buffer, load.axes) for load in loads if load.buffer.name not in own)
        bases = {part.base.name for part in stages if isinstance(part, Scatter)}
        yield _bytes(
            (part.buffer, part.axes)
            for part in stages
            if part.name in outputs or part.name in bases or readers[part.name] != {op}
        )


def _results(stages: Iterable[Stage]) -> dict[str, list[Buffer]]:
    """The tensors that each call gives, alone or in a tuple."""
    results: dict[str, list[Buffer]] = defaultdict(list)
    for call in stages:
        if isinstance(call, Call) and isinstance(call.result, Buffer):
            results[call.args[0].name if call.function is operator.getitem else call.name].append(call.result)
    return results


def _views(call: Call) -> list[View]:
    return [leaf for leaf in tree_leaves((call.args, dict(call.kwargs))) if isinstance(leaf, View)]


def _call_bytes(call: Call, results: dict[str, list[Buffer]]) -> Expression:
    if getattr(call.function, "is_view", False):
        return 0
    views = [*_views(call), *map(View.of, results[call.name])]
    return _total(
        _product(
            [extent for extent, stride in zip(view.shape, view.strides, strict=True) if stride != 0],
            view.buffer.dtype.itemsize,
        )
        for view in views
    )


def _bytes(accesses: Iterable[_Access]) -> Expression:
    """No buffer counts for more than its size, however often its elements are visited."""
    visits: dict[Buffer, list[Expression]] = defaultdict(list)
    for buffer, axes in accesses:
        visits[buffer].append(_points(axes, buffer.dtype.itemsize))
    pairs = (
        (_total(amounts), _product([buffer.span], buffer.dtype.itemsize))
        for buffer, amounts in visits.items()
    )
    return _total(expressions.apply("min", visited, whole) for visited, whole in pairs)


def _points(axes: Iterable[Axis], factor: int) -> Expression:
    return _product([axis.extent for axis in axes], factor)


def _product(extents: Sequence[Size], factor: int) -> Expression:
    """Not in sympy, whose arithmetic would slow each compilation."""
    return expressions.product([factor, *map(sizes.expression, extents)])


def _total(amounts: Iterable[Expression]) -> Expression:
    return expressions.total(
        expressions.product([times, amount]) for amount, times in Counter(amounts).items()
    )
