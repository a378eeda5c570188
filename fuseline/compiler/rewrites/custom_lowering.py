"""Puts the users' lowerings in place of their ops.

It happens after AOTAutograd, so a gradient comes from the op's own formula, as it does in eager.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import TracingContext
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fuseline.compiler.custom_ops import lowerings
from fuseline.compiler.rewrites import splicing
from fuseline.compiler.rewrites.decompose import decompose
from fuseline.errors import Error
from fuseline.lowering.graph import has_rule
from fuseline.plan.program import BUILT_IN

_READS_VALUES = "reads a tensor's value as a Python number, a NumPy array or a size"
_WAYS_TO_MEMORY = ("numpy", "__array__", "__dlpack__", "tolist", "data_ptr", "storage", "untyped_storage")


class _DeclinedError(Exception):
    """The lowering returned NotImplemented."""


class _WithoutMemory(TorchFunctionMode):
    """A fake tensor refuses to show its memory, but the wrapper that makes it functional shows garbage."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", None) in _WAYS_TO_MEMORY:
            raise DataDependentOutputException(function)
        return function(*args, **(kwargs or {}))


def apply_lowerings(module: GraphModule, within: frozenset[OpOverload] = frozenset()) -> None:
    """Rewrites the graph in place. Inside its own lowering, an op stands for itself."""
    nodes = [node for node in module.graph.nodes if _is_custom(node.target)]
    if nodes and not within:
        _recompile_on_change()
    traces: dict[Hashable, GraphModule | None] = {}
    for node in nodes:
        if node.target not in lowerings or node.target in within or node.meta.get("denied"):
            continue
        if (signature := splicing.signature_of(node)) not in traces:
            traces[signature] = _parts(node, within)
        if (parts := traces[signature]) is not None:
            _name_parts(parts, node)
            splicing.splice(module, node, parts)
    for node in module.graph.nodes if nodes else ():  # with those that came from other lowerings
        if _is_custom(node.target) and node.target in lowerings:
            node.meta["declined"] = True


def _is_custom(op: Any) -> bool:
    return isinstance(op, OpOverload) and op.namespace not in BUILT_IN and not has_rule(op)


def _recompile_on_change() -> None:
    """Guards on all the lowerings, because the backward graph is compiled later and may use other ops."""
    known = dict(lowerings)

    def add_guard(builder: Any, guard: Any) -> None:
        reason = ["a lowering was registered"]
        builder.guard_manager.root.add_lambda_guard(lambda _: lowerings == known, reason, None)

    if TracingContext.try_get() is not None:
        install_guard(GlobalStateSource().make_guard(add_guard))


def _parts(node: Node, within: frozenset[OpOverload]) -> GraphModule | None:
    op = node.target
    assert isinstance(op, OpOverload)
    try:
        parts = splicing.trace_call(node, torch.func.functionalize(_with_defaults(op, lowerings[op])))
    except _DeclinedError:
        return None
    except (DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode) as error:
        raise Error(f"The lowering of {op} {_READS_VALUES}.") from error
    except Exception as error:
        raise Error(f"The lowering of {op} failed: {type(error).__name__}: {error}") from error
    if fault := _fault(parts, node):
        raise Error(f"The lowering of {op} {fault}.")
    for part in parts.graph.nodes:
        part.meta["origin"] = node.meta["origin"]
    apply_lowerings(parts, within | {op})
    decompose(parts)
    return parts


def _with_defaults(op: OpOverload, function: Callable[..., Any]) -> Callable[..., Any]:
    """A graph leaves out the arguments that have their default values."""

    def call(*args: Any, **kwargs: Any) -> Any:
        rest = op._schema.arguments[len(args) :]
        given = {argument.name: kwargs.get(argument.name, argument.default_value) for argument in rest}
        positional = [given.pop(argument.name) for argument in rest if not argument.kwarg_only]
        with _WithoutMemory():
            result = function(*args, *positional, **given)
        if result is NotImplemented:
            raise _DeclinedError
        return result

    return call


def _fault(parts: GraphModule, node: Node) -> str | None:
    if any(
        isinstance(part.target, OpOverload) and part.target._schema.is_mutable for part in parts.graph.nodes
    ):
        return "changes an argument in place"
    if _unknowns(parts.graph.nodes) - _unknowns(node.all_input_nodes):
        return _READS_VALUES
    results, expected = splicing.results_of(parts), tree_leaves(node.meta["val"])
    is_single = not isinstance(parts.graph.output_node().args[0], list | tuple)
    if (
        is_single != isinstance(node.meta["val"], torch.Tensor)
        or len(results) != len(expected)
        or not all(map(splicing.agree, results, expected))
        or [result.device for result in results if result is not None]
        != [result.device for result in expected if result is not None]
    ):
        ours = _describe(results[0] if is_single else results)
        return f"gives {ours}, but the op's fake implementation gives {_describe(node.meta['val'])}"
    return None


def _unknowns(nodes: Iterable[Node]) -> set[Any]:
    """The numbers that depend on data."""
    values = tree_leaves([node.meta.get("val") for node in nodes])
    return set(free_unbacked_symbols([value for value in values if value is not None]))


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)} on {value.device}"
    return f"({', '.join(map(_describe, value))})" if isinstance(value, list | tuple) else repr(value)


def _name_parts(parts: GraphModule, node: Node) -> None:
    """Reports the parts under the custom op's name. A part that runs in PyTorch keeps its own name."""
    origin = node.meta["origin"]
    for part in parts.graph.nodes:
        is_left = isinstance(part.target, OpOverload) and not has_rule(part.target)
        part.meta["origin"] = replace(origin, op=str(part.target)) if is_left else origin
