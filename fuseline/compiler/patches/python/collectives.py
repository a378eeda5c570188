"""Keeps a collective out of any graph whose frame would have to run again after an error.

Other processes expect each collective once. So the graph is broken between a collective and an op that can
fail after a write, after a side effect or under a handler.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from fuseline.compiler.patches.python import caught_errors, graph_breaks, nodes


@dataclass
class _Seen:
    """What a graph holds so far."""

    has_collective: bool = False
    needs_rerun: bool = False
    checks: set[Any] = field(default_factory=set)


def run_once() -> AbstractContextManager[None]:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return nodes.before_each_op(_checking_op) if is_distributed else nullcontext()


def are_in(output: Any) -> bool:
    return _seen(output).has_collective


def _seen(output: Any) -> _Seen:
    return vars(output).setdefault("collectives_seen", _Seen())


def _checking_op(output: Any, target: Any, args: Any, kwargs: Any) -> None:
    seen = _seen(output)
    is_explicit = "c10d" in (nodes.namespace_of(target) or "")
    if is_explicit or any(map(_may_communicate, nodes.tensors_in((args, kwargs)))):
        if seen.needs_rerun:
            graph_breaks.refuse("a collective follows an op that can raise")
        seen.has_collective = True
    if not is_explicit and not seen.needs_rerun and caught_errors.can_fail(target, args, kwargs):
        check = _check_of(target, (args, kwargs))
        if check not in seen.checks and _has_something_to_replay(output):
            if seen.has_collective:
                graph_breaks.refuse(f"{nodes.name_of(target)} can raise after a collective")
            seen.needs_rerun = True
        seen.checks.add(check)


def _may_communicate(operand: torch.Tensor) -> bool:
    """Any op on a DTensor may redistribute it, which Dynamo's graph does not show."""
    return hasattr(operand, "device_mesh")


def _check_of(target: Any, operands: Any) -> Any:
    """A key that is equal for ops that fail together, as the updates of all layers' key-value caches do."""
    if not caught_errors.checks_only_integers(target):
        return object()
    return target, *(
        str(tensor.shape) if tensor is not None and tensor.is_floating_point() else node
        for node in nodes.nodes_in(operands)
        for tensor in [nodes.tensor_of(node)]
    )


def _has_something_to_replay(output: Any) -> bool:
    tracer = output.current_tx
    while tracer is not None and next(caught_errors.handlers_of(tracer), None) is None:
        tracer = tracer.parent
    return tracer is not None or not output.side_effects.is_empty() or bool(nodes.written_inputs(output))
