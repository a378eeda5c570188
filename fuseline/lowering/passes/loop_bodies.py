"""Optimizes the bodies of loops and branches, and moves work across their edges.

    before:  decay[t, i, j] = exp(dt[t, i] * a[i, j])
             loop:  y[i, j] = decay[step, i, j] * contract(state[i, k], w[j, k] for k)
    after:   p[panel, k, lane] = w[48*panel + lane, k]
             loop:  y[i, j] = exp(dt[step, i] * a[i, j]) * contract(state[i, k], panels48(p[...]) for k)

What is the same in every step is computed once. A sequence far larger than its sources is never stored.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from fuseline.ir.control import Control, Loop, Region
from fuseline.ir.formats import Format
from fuseline.ir.index import volume
from fuseline.ir.rewrite import can_fault
from fuseline.ir.sizes import at_most, estimate
from fuseline.ir.stages import Define, Graph, Stage, is_fixed, references
from fuseline.ir.values import Aggregate, Contract, Load
from fuseline.lowering.passes.constant_folding import with_fixed_parts_apart
from fuseline.lowering.passes.inlining import prune, with_producers
from fuseline.lowering.uses import seen_by_pytorch, taken_over

Pass = Callable[[Graph], Graph]

FEWEST_STEPS = 4  # that repay the packing of an operand
SMALLEST_GAIN = 2  # the bytes of a sequence, over those that it is computed from


def optimize_bodies(graph: Graph, optimize: Pass, pack: Pass) -> Graph:
    """`optimize` is all the passes, and `pack` the one that lays out what it takes for frozen."""
    if not any(isinstance(stage, Control) for stage in graph.stages):
        return graph
    readers = Counter(name for stage in graph.stages for name in stage.reads)
    readers.update(references(graph.signature.outputs))
    private = {name: stage for name, stage in graph.defines.items() if readers[name] == 1}
    stages: list[Stage] = []
    for stage in graph.stages:
        if isinstance(stage, Control):
            bodies = []
            for body in stage.bodies:
                if isinstance(stage, Loop) and stage.count is not None:
                    body = _with_rows_computed(body, stage, private)
                inner = optimize(body.graph(graph.fixed))
                if _repeats(stage):
                    invariant = frozenset(body.reads).difference(stage.results)
                    inner = pack(replace(inner, signature=replace(inner.signature, frozen=invariant)))
                    inner = inner.expanded(partial(_marked_as_repeated, inner.fixed))
                hoisted, left = _split(inner)
                stages += hoisted
                bodies.append(body.holding(left))
            stage = stage.with_bodies(bodies)
        stages.append(stage)
    return replace(graph, stages=tuple(stages))


def _repeats(control: Control) -> bool:
    return isinstance(control, Loop) and (
        control.count is None or not at_most(control.count, FEWEST_STEPS - 1)
    )


def _marked_as_repeated(fixed: frozenset[str], stage: Define) -> list[Define]:
    product = stage.value
    if isinstance(product, Contract) and type(format := product.right_format) is Format:
        is_repeated = product.algorithm == "matmul" and is_fixed(product.right, fixed)
        return [replace(stage, value=product.replaced(right_format=format.replaced(is_repeated=is_repeated)))]
    return [stage]


def _with_rows_computed(body: Region, loop: Loop, private: Mapping[str, Define]) -> Region:
    """Computes each row of a sequence in the step that copies it."""
    readers = Counter(name for step in body.steps for name in step.reads)

    def computed(step: Stage) -> Stage:
        if not (isinstance(step, Define) and isinstance(row := step.value, Load)):
            return step
        sequence = private.get(row.buffer.name)
        is_by_step = any(str(loop.counter) in index.symbols for index in row.position)
        if sequence and is_by_step and readers[sequence.name] == 1 and _is_broadcast(sequence):
            return with_producers(step, {sequence.name: sequence})
        return step

    return body.holding(map(computed, body.steps))


def _is_broadcast(stage: Define) -> bool:
    if isinstance(stage.value, Aggregate) or can_fault([stage.value]):
        return False
    read = sum(estimate(volume(load.axes)) * load.dtype.itemsize for load in stage.loads)
    return SMALLEST_GAIN * read <= stage.buffer.estimated_bytes


def _split(body: Graph) -> tuple[list[Stage], list[Stage]]:
    """The stages that can run ahead of a body, and the rest. None may fault, as the body may not run."""
    body = prune(with_fixed_parts_apart(body))
    kept = seen_by_pytorch(body) | taken_over(body)
    movable, ready = body.fixed - kept, set(body.signature.frozen)
    for name, stage in body.defines.items():
        if name in movable and ready.issuperset(stage.reads) and not can_fault([stage.value]):
            ready.add(name)
    hoisted = [stage for stage in body.stages if stage.name in ready]
    return hoisted, [stage for stage in body.stages if stage.name not in ready]
