"""Captures `x[i]` where `i` is a tensor of no dimensions.

PyTorch reads such an index into Python, which tracing cannot do. Here it stays a tensor, and the result is
a copy where eager's is a view: `hazard` finds the graphs in which that would show.
"""

import operator
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._dynamo.output_graph import OutputGraph
from torch._subclasses.fake_tensor import is_fake
from torch.fx import GraphModule, Proxy

from fuseline.compiler.patches.replacing import wrapped

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)  # bytes are a mask

_is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]


def captured() -> AbstractContextManager[None]:
    return wrapped(OutputGraph, "create_proxy", _create_proxy)


def _create_proxy(
    create: Any, graph: OutputGraph, kind: str, target: Any, args: Any, *rest: Any, **named: Any
) -> Proxy:
    is_indexing = target is operator.getitem or target is operator.setitem
    if not is_indexing or not isinstance(x := _value_of(args[0]), torch.Tensor) or _is_captured(args[1]):
        return create(graph, kind, target, args, *rest, **named)
    if any(_is_scalar(part) and part.constant is None for part in map(_value_of, _parts(args[1]))):
        target = select if target is operator.getitem else assign
    proxy = create(graph, kind, target, args, *rest, **named)
    if target is select and all(map(_keeps_a_view, map(_value_of, _parts(args[1])))):
        proxy.node.meta["version_of_base"] = _version(x)
    return proxy


def _is_captured(key: Any) -> bool:
    """Within the functions that `flex_attention` takes, PyTorch itself makes one look-up of such a key."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(isinstance(mode, TransformGetItemToIndex) for mode in modes) and all(
        isinstance(part, int) or isinstance(_value_of(part), torch.Tensor) for part in _parts(key)
    )


def select(x: torch.Tensor, key: Any) -> torch.Tensor:
    if not is_fake(x) or (split := _first_scalar(x, key)) is None:
        return x[key]
    dim, lookup, rest = split
    return select(x[lookup].squeeze(dim), rest)


def assign(x: torch.Tensor, key: Any, value: Any) -> None:
    if not is_fake(x) or (split := _first_scalar(x, key)) is None:
        x[key] = value
        return
    dim, lookup, rest = split
    part = x[lookup]
    assign(part.squeeze(dim), rest, value)
    x[lookup] = part


def hazard(module: GraphModule) -> str | None:
    """Why the graph must run in PyTorch: a write could show that a result of `select` is a copy."""
    graph = module.graph
    outside = [*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes]
    for node in (lookup for lookup in graph.nodes if "version_of_base" in lookup.meta):
        result, base = node.meta["example_value"], node.all_input_nodes[0].meta["example_value"]
        values = [value for value in map(_value_of, outside) if isinstance(value, torch.Tensor)]
        are_both_seen = all(any(_is_alias(x, value) for value in values) for x in (result, base))
        if are_both_seen or _version(result) or _version(base) != node.meta["version_of_base"]:
            return "it needs a view at a position that a tensor gives"
    return None


def _first_scalar(x: torch.Tensor, key: Any) -> tuple[int, tuple[Any, ...], tuple[Any, ...]] | None:
    """For the key's first scalar: the dimension that it indexes, a key for it alone, and the other parts."""
    parts = _parts(key)
    if (at := next((at for at, part in enumerate(parts) if _is_scalar(part)), None)) is None:
        return None
    dim = dimension_of(x, parts, at)
    return dim, (*[slice(None)] * dim, parts[at].long().unsqueeze(0)), parts[:at] + parts[at + 1 :]


def dimension_of(x: torch.Tensor, parts: Sequence[Any], at: int) -> int:
    """The dimension that one part of a key indexes."""
    if any(part is Ellipsis for part in parts[:at]):
        return x.dim() - sum(map(_dims_taken, parts[at:]))
    return sum(map(_dims_taken, parts[:at]))


def _dims_taken(part: Any) -> int:
    if isinstance(part, torch.Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.dim()
    return 0 if part is None or part is Ellipsis or isinstance(part, bool) else 1


def _parts(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _is_scalar(part: Any) -> bool:
    return isinstance(part, torch.Tensor) and part.dim() == 0 and part.dtype in _INTEGERS


def _keeps_a_view(part: Any) -> bool:
    return _is_scalar(part) or not isinstance(part, torch.Tensor | list | tuple)


def _value_of(value: Any) -> Any:
    node = value.node if isinstance(value, Proxy) else value
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else value


def _version(x: torch.Tensor) -> int:
    return 0 if x.is_inference() else x._version
