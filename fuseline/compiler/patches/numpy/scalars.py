"""Tells NumPy's scalars from its arrays of no dimensions, and hands them to PyTorch's ops as numbers.

Dynamo makes a tensor of both. Here the node of each says in `meta` which it is.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.bytecode_transformation import create_binary_subscr
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.utils import np
from torch._dynamo.variables import NumpyNdarrayVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch.fx import Node, Proxy
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.fx.node import map_aggregate
from torch.types import py_sym_types
from torch.utils._pytree import tree_leaves, tree_map_only

from fuseline.compiler.patches.dynamo import scalar_indices
from fuseline.compiler.patches.numpy.trials import Operand, numpy_type
from fuseline.compiler.patches.python import graph_breaks
from fuseline.compiler.patches.replacing import wrapped

IS_SCALAR = "is_numpy_scalar"  # only the nodes of NumPy's values have it
_KNOWN = "numpy_value"
# These take the scalar's own type, or keep an index in the graph.
_TAKING_TENSORS = (
    *(torch.as_tensor, torch.tensor, torch.asarray, torch._refs.tensor),
    *(scalar_indices.select, scalar_indices.assign),
)


@dataclass(frozen=True)
class _Known:
    """The value of a scalar that depends on no array, and what installs the guards that keep it so."""

    value: Any
    guards: tuple[Callable[[], Any], ...]


@contextmanager
def told_apart() -> Iterator[None]:
    with (
        wrapped(VariableBuilder, "_wrap", _marking_inputs),
        wrapped(NumpyNdarrayVariable, "__init__", _marking_results),
        wrapped(NumpyNdarrayVariable, "python_type", _python_type),
        wrapped(PyCodegen, "__call__", _giving_scalars),
    ):
        yield


def _marking_inputs(wrap: Any, builder: Any, value: Any) -> Any:
    variable = wrap(builder, value)
    if type(variable) is NumpyNdarrayVariable and issubclass(type(value), np.ndarray | np.generic):
        meta = variable.proxy.node.meta
        meta[IS_SCALAR] = isinstance(value, np.generic)
        if meta[IS_SCALAR]:
            guard = builder.source.make_guard(functools.partial(_guard_bytes, expected=value.tobytes()))
            meta[_KNOWN] = _Known(value, (functools.partial(install_guard, guard),))
        install_guard(builder.source.make_guard(GuardBuilder.TYPE_MATCH))  # or a tensor would pass for it
    return variable


def _marking_results(initialize: Any, variable: Any, proxy: Proxy, *args: Any, **kwargs: Any) -> None:
    """An element that comes from iterating, or from a tuple of results, has met no trial of its own."""
    initialize(variable, proxy, *args, **kwargs)
    proxy.node.meta.setdefault(IS_SCALAR, proxy.node.target is operator.getitem and variable.ndim == 0)


def is_scalar(node: Node) -> bool:
    return bool(node.meta.get(IS_SCALAR))


def _python_type(array_type: Any, variable: Any) -> type:
    return (
        type(_one_of_its_type(variable.proxy.node))
        if is_scalar(variable.proxy.node)
        else array_type(variable)
    )


def _one_of_its_type(node: Node) -> Any:
    return numpy_type(node.meta["example_value"].dtype).type(1)


def _giving_scalars(load: Any, code: Any, value: Any, *args: Any, **kwargs: Any) -> None:
    load(code, value, *args, **kwargs)
    if type(value) is NumpyNdarrayVariable and is_scalar(value.proxy.node):
        code.extend_output([code.create_load_const(()), create_binary_subscr()])


def _guard_bytes(builder: Any, guard: Any, expected: bytes) -> None:
    def is_same(scalar: Any) -> bool:
        return isinstance(scalar, np.generic) and scalar.tobytes() == expected

    builder.get_guard_manager(guard).add_lambda_guard(is_same, [f"{guard.name} has its value"], None)


def known_result(function: Callable[..., Any], arguments: Any) -> dict[str, Any]:
    """The `meta` that records a NumPy call's scalar result, if all its operands are known while tracing."""
    operands = {node: _known(node) for node in nodes_in(arguments)}
    known = {node: operand for node, operand in operands.items() if operand}
    if len(known) == len(operands):
        args, kwargs = tree_map_only(
            torch.dtype, numpy_type, mapped(lambda node: known[node].value, arguments)
        )
        guards = tuple(guard for operand in known.values() for guard in operand.guards)
        with np.errstate(all="ignore"), suppress(Exception):  # such a call fails at run time too
            return {_KNOWN: _Known(function(*args, **kwargs), guards)}
    return {}


def _known(node: Node) -> _Known | None:
    """The node's value while tracing, if it has one. Symbolic numbers and shapes have one too."""
    value: Any = node.meta.get("example_value")
    numbers = value if isinstance(value, tuple) else [value]
    symbols = [number for number in numbers if not isinstance(number, int)]
    if all(isinstance(number, py_sym_types) and number.node.has_hint() for number in symbols):
        return _Known(described(node), tuple(functools.partial(guard_scalar, number) for number in symbols))
    return node.meta.get(_KNOWN)


def for_pytorch(create: Callable[..., Proxy], kind: str, target: Any, arguments: Any) -> Any:
    """Converts the scalars among an op's arguments. One stays a tensor if that gives the same result type."""
    if not any(map(is_scalar, nodes_in(arguments))) or target in _TAKING_TENSORS:
        return arguments
    is_own_method = kind == "call_method" and any(map(is_scalar, nodes_in(arguments[0][0])))  # as `item`
    if is_own_method or isinstance(target, torch._ops.HigherOrderOperator):
        return arguments
    function = getattr(torch.Tensor, target, None) if kind == "call_method" else target
    outcome = functools.partial(_outcome, function, arguments)
    if expected := outcome(
        lambda node: node.meta.get(_KNOWN, _Known(_one_of_its_type(node), ())).value.item()
    ):
        if outcome(_on_meta) == expected:
            return arguments
        if expected[0][0] == torch.float32 and outcome(lambda node: _on_meta(node).float()) == expected:
            return _with_scalars(functools.partial(_as_float32, create), arguments)
    return _with_scalars(_as_constant, arguments)


def _outcome(function: Any, arguments: Any, scalar: Callable[[Node], Any]) -> list[tuple[Any, Any]]:
    """The types and shapes of the results. There are none if the op refuses."""
    args, kwargs = mapped(lambda node: scalar(node) if is_scalar(node) else _on_meta(node), arguments)
    with suppress(Exception), torch.device("meta"):
        return [(result.dtype, result.shape) for result in tree_leaves(function(*args, **kwargs))]
    return []


def _on_meta(node: Node) -> Any:
    operand = described(node)
    return (
        torch.empty(operand.shape, dtype=operand.dtype, device="meta")
        if isinstance(operand, Operand)
        else operand
    )


def _with_scalars(convert: Callable[[Proxy], Any], arguments: Any) -> Any:
    def converted(operand: Any) -> Any:
        return convert(operand) if isinstance(operand, Proxy) and is_scalar(operand.node) else operand

    return map_aggregate(arguments, converted)


def _as_float32(create: Callable[..., Proxy], scalar: Proxy) -> Proxy:
    converted = create("call_method", "float", (scalar,), {})
    converted.node.meta["example_value"] = scalar.node.meta["example_value"].float()
    return converted


def _as_constant(scalar: Proxy) -> Any:
    if (known := _known(scalar.node)) is None:
        graph_breaks.refuse("an op needs the value of a NumPy scalar")
    for install in known.guards:
        install()
    return known.value.item()


def described(node: Node) -> Any:
    value = node.meta.get("example_value")
    if not isinstance(value, torch.Tensor):
        return map_aggregate(value, _hint)
    shape, strides = (tuple(map(_hint, sizes)) for sizes in (value.shape, value.stride()))
    kind = "tensor" if IS_SCALAR not in node.meta else "scalar" if is_scalar(node) else "array"
    return Operand(value.dtype, shape, strides, kind)


def _hint(number: Any) -> Any:
    """Any small number serves for one that depends on data."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    return number.node.hint if number.node.has_hint() else number.node.pytype(3)


def mapped(function: Callable[[Node], Any], arguments: Any) -> Any:
    """Applies the function to each node in the arguments. FX's own map would make containers immutable."""
    if isinstance(arguments, Proxy):
        return function(arguments.node)
    if isinstance(arguments, dict):
        return {name: mapped(function, part) for name, part in arguments.items()}
    if isinstance(arguments, slice):
        return slice(*mapped(function, (arguments.start, arguments.stop, arguments.step)))
    if isinstance(arguments, list | tuple):
        return (list if isinstance(arguments, list) else tuple)(mapped(function, part) for part in arguments)
    return arguments


def nodes_in(arguments: Any) -> list[Node]:
    nodes: list[Node] = []
    mapped(nodes.append, arguments)
    return nodes
