"""The sharing of memory that AOTAutograd gets wrong when it makes a graph functional.

Such a graph, or such a call, runs in PyTorch as Dynamo captured it.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch._functorch._aot_autograd import runtime_wrappers
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule

from fuseline.compiler.compiled_graph import CompiledGraph
from fuseline.compiler.workarounds import scalar_indices
from fuseline.runtime.program import Fallback

_MOST_REMEMBERED = 256  # sets of addresses
_MOST_WORK = 10_000  # for NumPy to decide whether two strided tensors share an element
_IN_PLACE_OPERATORS = frozenset(
    getattr(operator, name)
    for name in (
        *("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"),
        *("iand", "ior", "ixor", "ilshift", "irshift"),
    )
)


def in_pytorch(captured: GraphModule, reason: str, strict: bool) -> Callable[..., Any]:
    _LazyGraphModule.force_recompile(captured)  # called as a module, it would print each error it raises
    return CompiledGraph(lambda: captured.forward, (Fallback("whole graph", reason),), strict).run


def hazard(captured: GraphModule) -> str | None:
    """Why the graph would not mean the same without its writes in place."""
    seen = set()
    for node in captured.graph.nodes:
        for written in _written_by(node):
            for view, base in _views_behind(written):
                if view in seen:
                    break
                seen.add(view)
                if _cannot_be_undone(view, base):
                    return f"it writes through {_name(view)}, a view with gaps or repeats"
    return scalar_indices.hazard(captured)


def detach_stale_views(captured: GraphModule) -> None:
    """Autograd refuses to look at a view made under `no_grad` of a parameter that has since changed."""
    output = captured.graph.output_node()
    for node in output.all_input_nodes:
        try:
            getattr(_example(node), "grad_fn", None)
        except RuntimeError:
            with captured.graph.inserting_before(output):
                detached = captured.graph.call_method("detach", (node,))
            detached.meta = node.meta
            output.replace_input_with(node, detached)
            captured.recompile()


def inputs_taken_as_apart() -> AbstractContextManager[Any]:
    """AOTAutograd would build on how the first call's inputs overlap, and never check it again."""
    return patch.object(runtime_wrappers, "compute_overlapping_inputs", lambda *_: set())


def unless_overlapping(
    run: Callable[..., Any],
    captured: GraphModule,
    examples: Sequence[Any],
    written: Sequence[int],
    strict: bool,
) -> Callable[..., Any]:
    """`run`, but for the calls in which an input that is written shares elements with another."""
    tensors = [at for at, each in enumerate(examples) if _is_in_memory(each)]
    if len(tensors) < 2 or not (changing := [tensors.index(at) for at in written if at in tensors]):
        return run
    sizes = [at for at, each in enumerate(examples) if isinstance(each, torch.SymInt)]
    reason = "an input that it writes shares elements with another input"
    exactly = cache(partial(in_pytorch, captured, reason, strict))
    chosen: dict[tuple[int, ...], Callable[..., Any]] = {}
    address = torch._C.TensorBase.data_ptr

    def choose_and_run(*inputs: Any) -> Any:
        key = (*[address(inputs[at]) for at in tensors], *[inputs[at] for at in sizes])
        if (found := chosen.get(key)) is None:
            if len(chosen) >= _MOST_REMEMBERED:
                chosen.clear()
            found = chosen[key] = exactly() if _overlap([inputs[at] for at in tensors], changing) else run
        return found(*inputs)

    return choose_and_run


def _is_in_memory(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and torch._C._has_storage(value)
        and not value.is_nested
    )


def _overlap(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> bool:
    changing, reaching = set(written), list[tuple[int, int]]()
    for start, at in sorted((x.data_ptr(), at) for at, x in enumerate(tensors) if x.numel() and x.data_ptr()):
        reaching = [(end, other) for end, other in reaching if end > start]
        rivals = (tensors[other] for _, other in reaching if at in changing or other in changing)
        if any(_share_elements(tensors[at], each) for each in rivals):
            return True
        reaching.append((start + _span(tensors[at]), at))
    return False


def _span(x: torch.Tensor) -> int:
    elements = (
        x.numel() if x.is_contiguous() else 1 + sum(map(lambda n, step: (n - 1) * step, x.shape, x.stride()))
    )
    return elements * x.itemsize


def _share_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    try:
        return a.device == b.device and np.shares_memory(_layout(a), _layout(b), _MOST_WORK)  # type: ignore[arg-type]
    except Exception:  # TooHardError, which NumPy has moved between versions
        return True


def _layout(x: torch.Tensor) -> np.ndarray:
    """An array at the same addresses. It is never read."""
    layout = {"shape": tuple(x.shape), "strides": tuple(step * x.itemsize for step in x.stride())}
    interface = {"data": (x.data_ptr(), True), "typestr": f"|V{x.itemsize}", "version": 3, **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _written_by(node: Node) -> list[Node]:
    name = _name(node)
    is_in_place = (
        node.target in _IN_PLACE_OPERATORS
        or node.target is scalar_indices.assign
        or (name.endswith("_") and not name.endswith("__"))
        or name.startswith("__i")
        or node.kwargs.get("inplace")
    )
    found: list[Node] = []
    if node.op in ("call_function", "call_method"):
        torch.fx.node.map_arg((node.args[:1] if is_in_place else (), node.kwargs.get("out")), found.append)
    return found


def _views_behind(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each step from a view back to the tensor that owns its memory."""
    while (storage := _storage(node)) is not None:
        base = next((each for each in node.all_input_nodes if _storage(each) == storage), None)
        if base is None:
            return
        yield node, base
        node = base


def _cannot_be_undone(view: Node, base: Node) -> bool:
    made, source = _example(view), _example(base)
    if not isinstance(made, torch.Tensor) or not isinstance(source, torch.Tensor):
        return False
    if _name(view) == "unfold":
        settings = dict(zip(("dimension", "size", "step"), view.args[1:], strict=False)) | dict(view.kwargs)
        return bool(settings["size"] != settings["step"] or made.numel() != source.numel())
    is_expanded = _name(view).startswith(("expand", "broadcast")) and bool(made.numel() != source.numel())
    return is_expanded or _name(view) == "as_strided"


def _name(node: Node) -> str:
    target = getattr(node.target, "overloadpacket", node.target)
    return target if isinstance(target, str) else getattr(target, "__name__", "")


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _storage(node: Node) -> int | None:
    """Of a tensor, or of the pieces of one."""
    value = _example(node)
    value = value[0] if isinstance(value, list | tuple) and value else value
    has_storage = isinstance(value, torch.Tensor) and torch._C._has_storage(value)
    return value.untyped_storage()._cdata if has_storage else None
