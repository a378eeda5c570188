"""The sweeps of a nest: its passes over the inner axes, and what each keeps for later ones.

A reduction must finish before anything can use it, which decides the sweeps. Softmax takes three:
the maximum, the sum, the result. Stores wait for the last, so that no sweep reads what one wrote.
"""

from dataclasses import dataclass

from fuseline.ir.kernels import Nest, Store
from fuseline.ir.rewrite import own_cost, walk
from fuseline.ir.values import Op, Reduce, Value


@dataclass(frozen=True)
class Sweep:
    keeps: tuple[Value, ...]  # saved in a row of scratch, as later sweeps need them too
    reductions: tuple[Reduce, ...]
    stores: tuple[Store, ...]


def sweeps(nest: Nest) -> list[Sweep]:
    ready: dict[Value, int] = {}  # the first sweep that can use each value
    for value in nest.values:
        ready[value] = max((ready[operand] for operand in value.operands), default=0) + isinstance(
            value, Reduce
        )
    reductions = [value for value in nest.values if isinstance(value, Reduce)]
    stored = [operand for store in nest.element_stores for operand in store.operands]
    count = max(
        [ready[reduction] for reduction in reductions] + [ready[value] + 1 for value in stored], default=0
    )

    finished = [[reduction for reduction in reductions if ready[reduction] == at + 1] for at in range(count)]
    first_computed: dict[Value, int] = {}
    keeps: list[dict[Value, None]] = [{} for _ in range(count)]
    for at in range(count):
        roots = [reduction.body for reduction in finished[at]] + (stored if at == count - 1 else [])
        fresh = walk(roots, skip=first_computed.keys() | reductions)
        for value in [*roots, *(operand for computed in fresh for operand in computed.operands)]:
            if value in first_computed and (kept := _worth_keeping(value, nest)) is not None:
                keeps[first_computed[kept]][kept] = None
        first_computed |= dict.fromkeys(fresh, at)
    return [
        Sweep(tuple(keeps[at]), tuple(finished[at]), nest.element_stores if at == count - 1 else ())
        for at in range(count)
    ]


def _worth_keeping(value: Value, nest: Nest) -> Value | None:
    """What to keep so that a later sweep gets `value` cheaply: the value, an operand, or nothing."""
    for _ in range(2):
        varying = {operand for operand in value.operands if not operand.axes.isdisjoint(nest.inner)}
        if isinstance(value, Op) and own_cost(value) == 1 and len(varying) == 1:
            value = varying.pop()
    return value if value.operands and not value.axes.isdisjoint(nest.inner) else None
