"""Keeps a NumPy call in the graph only if Dynamo's stand-in gives NumPy's result there."""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo import utils
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.utils import np
from torch._dynamo.variables import misc
from torch.fx import Node, Proxy

from fuseline.compiler.patches.numpy import scalars, trials
from fuseline.compiler.patches.numpy.scalars import IS_SCALAR, described, is_scalar, mapped, nodes_in
from fuseline.compiler.patches.python import graph_breaks, nodes
from fuseline.compiler.patches.replacing import wrapped

_COPY = "stands_for_a_view"
_WRAPPERS = (utils.numpy_to_tensor_wrapper, utils.numpy_method_wrapper, utils.numpy_operator_wrapper)
_OPERATORS = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
_IN_PLACE = {getattr(operator, f"__i{name}__"): getattr(operator, f"__{name}__") for name in _OPERATORS}


@contextmanager
def checked() -> Iterator[None]:
    with (
        scalars.told_apart(),
        wrapped(OutputGraph, "create_proxy", _create_checked),
        nodes.before_compiling(_check_copies),
    ):
        yield


def _create_checked(
    create: Any, output: Any, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **named: Any
) -> Proxy:
    meta: dict[str, Any] = {}
    if isinstance(target, _WRAPPERS):
        target, meta = _tried(output, target, (args, kwargs))
    elif target is utils.numpy_attr_wrapper:
        meta = {IS_SCALAR: is_scalar(args[0].node) and args[1] in ("T", "real", "imag")}
    else:
        args, kwargs = scalars.for_pytorch(functools.partial(create, output), kind, target, (args, kwargs))
    proxy = create(output, kind, target, args, kwargs, *rest, **named)
    proxy.node.meta.update(meta)
    return proxy


def _tried(output: OutputGraph, call: Any, arguments: Any) -> tuple[Any, dict[str, Any]]:
    """Compares the call with NumPy's on samples. Gives the target to trace, and the node's `meta`."""
    if getattr(call, "op", None) in _IN_PLACE and any(map(is_scalar, nodes_in(arguments[0][0]))):
        call = utils.numpy_operator_wrapper(_IN_PLACE[call.op])  # a scalar never changes
    name, real = call.__name__.removeprefix("wrapped_"), _in_numpy(call)
    if (trial := trials.run(real, mapped(described, arguments))) is None:
        graph_breaks.refuse(f"NumPy's {name} may refuse its arguments")
    has_values = "empty" not in name
    difference = trial.difference(call, has_values)
    if difference == trials.COPY_FOR_VIEW:
        base = nodes_in(arguments)[0]
        return call, {IS_SCALAR: False, _COPY: (graph_breaks.site_of(output), base, nodes.write_count(base))}
    if difference:
        repairs = (
            repair for repair in _repairs(call, trial.result) if not trial.difference(repair, has_values)
        )
        if (call := next(repairs, None)) is None:
            graph_breaks.refuse(f"in place of NumPy's {name}, tracing would give {difference}")
    if isinstance(trial.result, np.generic):
        return call, {IS_SCALAR: True, **scalars.known_result(real, arguments)}
    return call, {IS_SCALAR: False}


def _check_copies(output: OutputGraph, results: list[Node]) -> None:
    """PyTorch has no negative strides, so `a[::-1]` is a copy. That serves only if no write could show it."""
    outside = [*output.graph.find_nodes(op="placeholder"), *results]
    for copy in (node for node in output.graph.nodes if _COPY in node.meta):
        site, base, writes = copy.meta[_COPY]
        are_both_seen = all(any(nodes.share_memory(node, seen) for seen in outside) for node in (copy, base))
        if are_both_seen or nodes.write_count(copy) or nodes.write_count(base) != writes:
            graph_breaks.trace_again_with_break(output, site, "NumPy gives a view where tracing would copy")


def _in_numpy(call: Any) -> Callable[..., Any]:
    if isinstance(call, utils.numpy_method_wrapper):
        return lambda array, *args, **kwargs: getattr(array, call.method)(*args, **kwargs)
    return call.op if isinstance(call, utils.numpy_operator_wrapper) else _numpy_functions()[call.f]


@functools.cache
def _numpy_functions() -> dict[Any, Any]:
    return {stand_in: function for function, stand_in in misc.get_np_to_tnp_map().items()}


def _repairs(call: Any, expected: Any) -> Iterator[Any]:
    """Other ways to make the call, which a trial may find right: copying it, or computing in NumPy's type."""

    def repaired(before: Callable[[Any], Any], after: Callable[[Any], Any]) -> Any:
        def function(*args: Any, **kwargs: Any) -> Any:
            return after(call(before(args[0]), *args[1:], **kwargs))

        function.__name__ = call.__name__.removeprefix("wrapped_")
        return utils.numpy_to_tensor_wrapper(function)

    if isinstance(expected, list | tuple):
        yield repaired(lambda first: first, list if isinstance(expected, list) else tuple)
    elif isinstance(expected, np.ndarray | np.generic):
        yield repaired(lambda first: first, torch.clone)  # `a[0]` must not change when `a` does
        if isinstance(dtype := getattr(torch, expected.dtype.name, None), torch.dtype):
            yield repaired(lambda first: first.to(dtype), lambda result: result.to(dtype))
