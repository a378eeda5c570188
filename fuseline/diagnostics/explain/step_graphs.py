"""Outlines a schedule for `explain`: which step feeds which, and how much each one moves and computes.

Traffic counts each byte that a step reads or writes once, as if no cache outlived the step.
"""

import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch.utils._pytree import tree_leaves

from fuseline.codegen.launcher import function_name
from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer, View
from fuseline.ir.index import Axis
from fuseline.ir.kernels import Body, Kernel, Nest, Schedule
from fuseline.ir.scalar_ops import SCALAR_OPS
from fuseline.ir.sizes import Size
from fuseline.ir.stages import Call, Define, Graph, Scatter, Stage, references
from fuseline.ir.values import Attend, Contract, Op, Reduce, Scan, Value
from fuseline.plan.step_graph import Amount, Outline, RefusedFusion, Step

_Access = tuple[Buffer, Iterable[Axis]]  # an element at each point of the axes
_WRITE_BACK = str(torch.ops.aten.copy_.default)


def outline(schedule: Schedule, unfused: Graph | None) -> Outline:
    """`unfused` is what lowering gave. Kernels that come from no graph may write anywhere."""
    calls = [step for step in schedule.steps if isinstance(step, Call)]
    steps = tuple(_steps(schedule, _results(calls)))
    written = {name for step in schedule.steps for name in _written(step)}
    inputs = tuple(each.name for each in schedule.signature.inputs)
    return Outline(
        steps,
        _total(_unfused_bytes(unfused) if unfused else (step.bytes for step in steps)),
        inputs,
        schedule.signature.symbols,
        schedule.signature.takes_over,
        tuple(at for at, name in enumerate(inputs) if name in written),
        unfused is not None and all(map(_is_repeatable, calls)),
    )


def _steps(schedule: Schedule, results: dict[str, list[Buffer]]) -> Iterator[Step]:
    writers: dict[str, tuple[int, ...]] = {}
    amounts: dict[Body, tuple[Amount, Amount]] = {}
    count = kernels = 0
    for step in schedule.steps:
        sources = tuple(sorted({at for name in step.reads for at in writers.get(name, ())}))
        if isinstance(step, Kernel):
            if step.body not in amounts:
                amounts[step.body] = _kernel_bytes(step.body), _kernel_flops(step.body)
            yield _kernel_step(step, kernels, sources, *amounts[step.body])
            kernels += 1
        elif step.reason is not None or (hasattr(step.function, "overloadpacket") and any(_views(step))):
            origin = step.origin
            yield Step(
                "PyTorch",
                (origin.line,) if origin.line else (),
                sources,
                _call_bytes(step, results),
                op=origin.call if step.denied else origin.op,
                reason=step.reason or "it is PyTorch's own work",
                constant=function_name(step),
            )
        else:  # plain Python, such as unpacking a tuple
            writers[step.name] = sources
            continue
        writers |= dict.fromkeys(_written(step), (count,))
        count += 1


def _kernel_step(kernel: Kernel, at: int, sources: tuple[int, ...], moved: Amount, flops: Amount) -> Step:
    phases = kernel.body.phases
    kinds = {
        "attention": any(each.attends for each in phases),
        "matmul": any(each.contracts for each in phases),
        "reduction": any(each.inner for each in phases),
    }
    refused = (
        RefusedFusion(each.first.op, each.second.op, each.reason, each.second.line)
        for each in kernel.refusals
    )
    return Step(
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


def _kernel_bytes(body: Body) -> Amount:
    reads = [(each.buffer, each.axes) for nest in body.phases for each in nest.loads]
    writes = [(each.buffer, each.address.axes) for nest in body.phases for each in nest.stores]
    return _total(
        _bytes(each for each in accesses if each[0] not in body.private) for accesses in (reads, writes)
    )


def _kernel_flops(body: Body) -> Amount:
    return _total(amount for nest in body.phases for amount in _nest_flops(nest))


def _nest_flops(nest: Nest) -> Iterator[Amount]:
    chunked, whole = _chunks(nest)
    for axes, each in map(_flops, nest.values):
        yield _points({*axes - chunked, *whole} if chunked <= axes else axes, each)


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


def _unfused_bytes(graph: Graph) -> Iterator[Amount]:
    """The stages of one ATen op have the very same origin, also where it was decomposed."""
    ops: dict[int, list[Define | Scatter]] = defaultdict(list)
    readers: dict[str, set[int]] = defaultdict(set)
    written_back: set[str] = set()  # results that eager computes in place
    results = _results(graph.stages)
    for stage in graph.stages:
        origin = stage.origin if isinstance(stage, Call) else stage.origins[-1]
        for name in stage.reads:
            readers[name].add(id(origin))
        if isinstance(stage, Call):
            yield _call_bytes(stage, results) if hasattr(stage.function, "overloadpacket") else 0
        elif origin.op == _WRITE_BACK:
            written_back.update(stage.reads)
        else:
            ops[id(origin)].append(stage)
    outputs = set(references(graph.signature.outputs))
    for op, stages in ops.items():
        copies = {
            each.base.name for each in stages if isinstance(each, Scatter) and each.name in written_back
        }
        own = {each.name for each in stages}
        stages = [each for each in stages if each.name not in copies]
        loads = dict.fromkeys(load for each in stages for load in each.loads)
        yield _bytes((load.buffer, load.axes) for load in loads if load.buffer.name not in own)
        bases = {each.base.name for each in stages if isinstance(each, Scatter)}
        yield _bytes(
            (each.buffer, each.axes)
            for each in stages
            if each.name in outputs or each.name in bases or readers[each.name] != {op}
        )


def _results(stages: Iterable[Stage]) -> dict[str, list[Buffer]]:
    """The tensors that each call gives, alone or in a tuple."""
    results: dict[str, list[Buffer]] = defaultdict(list)
    for call in stages:
        if isinstance(call, Call) and isinstance(call.result, Buffer):
            results[call.args[0].name if call.function is operator.getitem else call.name].append(call.result)
    return results


def _views(call: Call) -> list[View]:
    return [each for each in tree_leaves((call.args, dict(call.kwargs))) if isinstance(each, View)]


def _call_bytes(call: Call, results: dict[str, list[Buffer]]) -> Amount:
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


def _bytes(accesses: Iterable[_Access]) -> Amount:
    """No buffer counts for more than its size, however often its elements are visited."""
    visits: dict[Buffer, list[Amount]] = defaultdict(list)
    for buffer, axes in accesses:
        visits[buffer].append(_points(axes, buffer.dtype.itemsize))
    pairs = (
        (_total(each), _product([buffer.span], buffer.dtype.itemsize)) for buffer, each in visits.items()
    )
    return _total(
        min(a, b) if isinstance(a, int) and isinstance(b, int) else f"min({a}, {b})" for a, b in pairs
    )


def _points(axes: Iterable[Axis], factor: int) -> Amount:
    return _product([axis.extent for axis in axes], factor)


def _product(extents: Sequence[Size], factor: int) -> Amount:
    """Text, since sympy's arithmetic would slow each compilation."""
    fixed = factor * math.prod(each for each in extents if isinstance(each, int))
    varying = sorted(sizes.text(each) for each in extents if not isinstance(each, int))
    return "*".join([str(fixed), *varying]) if varying else fixed


def _total(amounts: Iterable[Amount]) -> Amount:
    counts = Counter(amounts)
    fixed = sum(each * times for each, times in counts.items() if isinstance(each, int))
    varying = "".join(f", {times}*{each}" for each, times in counts.items() if isinstance(each, str))
    return f"sum(({fixed}{varying}))" if varying else fixed
