"""Keeps a NumPy call in the graph only if it gives NumPy's result there, and tells scalars from arrays.

To Dynamo a NumPy scalar is an array of no dimensions. Here its node says in `meta` that it is a scalar.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch._dynamo import exc, utils
from torch._dynamo.bytecode_transformation import create_binary_subscr
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.utils import np
from torch._dynamo.variables import NumpyNdarrayVariable, misc
from torch._dynamo.variables.builder import VariableBuilder
from torch.fx import Node, Proxy
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves, tree_map_only

from fuseline.compiler.patches import numpy_trials
from fuseline.compiler.patches.replacing import wrapped

_IS_SCALAR = "is_numpy_scalar"
_KNOWN = "numpy_value"  # of a scalar that follows from constants and from inputs, with the sources of those
_WRAPPERS = (utils.numpy_to_tensor_wrapper, utils.numpy_method_wrapper, utils.numpy_operator_wrapper)
_CONVERSIONS = (torch.as_tensor, torch.tensor, torch.asarray, torch._refs.tensor)
_IN_PLACE = {
    getattr(operator, f"__i{name}__"): getattr(operator, f"__{name}__")
    for name in (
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
}


@contextmanager
def checked() -> Iterator[None]:
    with (
        wrapped(VariableBuilder, "_wrap", _marking_inputs),
        wrapped(NumpyNdarrayVariable, "__init__", _marking_results),
        wrapped(NumpyNdarrayVariable, "python_type", _python_type),
        wrapped(OutputGraph, "create_proxy", _create_checked),
        wrapped(PyCodegen, "__call__", _giving_scalars),
    ):
        yield


def _marking_inputs(wrap: Any, builder: Any, value: Any) -> Any:
    variable = wrap(builder, value)
    if type(variable) is NumpyNdarrayVariable and issubclass(type(value), np.ndarray | np.generic):
        meta = variable.proxy.node.meta
        meta[_IS_SCALAR] = isinstance(value, np.generic)
        if meta[_IS_SCALAR]:
            meta[_KNOWN] = value, {builder.source: value}
        install_guard(builder.source.make_guard(GuardBuilder.TYPE_MATCH))  # or a tensor would pass for it
    return variable


def _marking_results(initialize: Any, variable: Any, proxy: Proxy, *args: Any, **kwargs: Any) -> None:
    """An element that comes from iterating, or from a tuple of results, has met no trial of its own."""
    initialize(variable, proxy, *args, **kwargs)
    proxy.node.meta.setdefault(_IS_SCALAR, proxy.node.target is operator.getitem and variable.ndim == 0)


def _is_scalar(node: Node) -> bool:
    return bool(node.meta.get(_IS_SCALAR))


def _python_type(array_type: Any, variable: Any) -> type:
    return (
        type(_one_of_its_type(variable.proxy.node))
        if _is_scalar(variable.proxy.node)
        else array_type(variable)
    )


def _one_of_its_type(node: Node) -> Any:
    return numpy_trials.numpy_type(node.meta["example_value"].dtype).type(1)


def _giving_scalars(load: Any, code: Any, value: Any, *args: Any, **kwargs: Any) -> None:
    load(code, value, *args, **kwargs)
    if type(value) is NumpyNdarrayVariable and _is_scalar(value.proxy.node):
        code.extend_output([code.create_load_const(()), create_binary_subscr()])


def _create_checked(
    create: Any, output: Any, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **named: Any
) -> Proxy:
    meta: dict[str, Any] = {}
    if isinstance(target, _WRAPPERS):
        target, meta = _tried(target, (args, kwargs))
    elif target is utils.numpy_attr_wrapper:
        meta = {_IS_SCALAR: _is_scalar(args[0].node) and args[1] in ("T", "real", "imag")}
    elif any(map(_is_scalar, _nodes_in((args, kwargs)))) and not _takes_tensor_alike(
        kind, target, args, kwargs
    ):
        args, kwargs = map_aggregate((args, kwargs), _as_python_number)
    proxy = create(output, kind, target, args, kwargs, *rest, **named)
    proxy.node.meta.update(meta)
    return proxy


def _tried(call: Any, arguments: Any) -> tuple[Any, dict[str, Any]]:
    """The node's target, and what is known of its result."""
    if getattr(call, "op", None) in _IN_PLACE and any(map(_is_scalar, _nodes_in(arguments[0][0]))):
        call = utils.numpy_operator_wrapper(_IN_PLACE[call.op])  # a scalar never changes
    name, real, nodes = call.__name__.removeprefix("wrapped_"), _in_numpy(call), _nodes_in(arguments)
    if getattr(getattr(call, "f", None), "__module__", None) == "torch._numpy.random":
        raise exc.Unsupported("NumPy's random numbers are drawn by NumPy")
    if (trial := numpy_trials.run(real, _mapped(_described, arguments))) is None:
        raise exc.Unsupported(f"NumPy's {name} may refuse its arguments")
    has_values = "empty" not in name
    if difference := trial.difference(call, has_values):
        repairs = (
            repair for repair in _repairs(call, trial.result) if not trial.difference(repair, has_values)
        )
        if (call := next(repairs, None)) is None:
            raise exc.Unsupported(f"in place of NumPy's {name}, tracing would give {difference}")
    meta: dict[str, Any] = {_IS_SCALAR: isinstance(trial.result, np.generic)}
    if not meta[_IS_SCALAR]:
        return call, meta
    if all(_KNOWN in node.meta for node in nodes):
        known = _mapped(lambda node: node.meta[_KNOWN][0], arguments)
        args, kwargs = tree_map_only(torch.dtype, numpy_trials.numpy_type, known)
        sources = {source: value for node in nodes for source, value in node.meta[_KNOWN][1].items()}
        with np.errstate(all="ignore"), suppress(Exception):  # such a call fails at run time too
            meta[_KNOWN] = real(*args, **kwargs), sources
    return call, meta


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

    if isinstance(expected, list):
        yield repaired(lambda first: first, list)
    elif isinstance(expected, np.ndarray | np.generic):
        yield repaired(lambda first: first, torch.clone)  # `a[0]` must not change when `a` does
        if isinstance(dtype := getattr(torch, expected.dtype.name, None), torch.dtype):
            yield repaired(lambda first: first.to(dtype), lambda result: result.to(dtype))


def _described(node: Node) -> Any:
    value = node.meta.get("example_value")
    if not isinstance(value, torch.Tensor):
        return map_aggregate(value, _hint)
    shape, strides = (tuple(map(_hint, sizes)) for sizes in (value.shape, value.stride()))
    return numpy_trials.Operand(value.dtype, shape, strides, _is_scalar(node))


def _hint(number: Any) -> Any:
    """Any small number serves for one that depends on data."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    return number.node.hint if number.node.has_hint() else number.node.pytype(3)


def _takes_tensor_alike(kind: str, target: Any, args: Any, kwargs: Any) -> bool:
    """Whether an op of PyTorch's gives the same type and shape for a scalar's tensor as for its number."""
    is_own_method = kind == "call_method" and any(map(_is_scalar, _nodes_in(args[0])))  # Dynamo's, as `item`
    if is_own_method or target in _CONVERSIONS or isinstance(target, torch._ops.HigherOrderOperator):
        return True

    def on_meta(as_numbers: bool, node: Node) -> Any:
        if as_numbers and _is_scalar(node):
            return node.meta.get(_KNOWN, [_one_of_its_type(node)])[0].item()
        found = _described(node)
        is_tensor = isinstance(found, numpy_trials.Operand)
        return torch.empty(found.shape, dtype=found.dtype, device="meta") if is_tensor else found

    def outcome(as_numbers: bool) -> Any:
        operands, keywords = _mapped(functools.partial(on_meta, as_numbers), (args, kwargs))
        function = getattr(torch.Tensor, target) if kind == "call_method" else target
        with torch.device("meta"):
            return [
                (part.dtype, part.shape)
                for part in tree_leaves(function(*operands, **keywords))
                if part is not None
            ]

    try:
        return bool(outcome(False) == outcome(True))
    except Exception:
        return False


def _as_python_number(operand: Any) -> Any:
    if not isinstance(operand, Proxy) or not _is_scalar(operand.node):
        return operand
    if _KNOWN not in operand.node.meta:
        raise exc.Unsupported("an op needs the value of a NumPy scalar")
    number, sources = operand.node.meta[_KNOWN]
    for source, value in sources.items():
        install_guard(source.make_guard(functools.partial(_guard_bytes, expected=value.tobytes())))
    return number.item()


def _guard_bytes(builder: Any, guard: Any, expected: bytes) -> None:
    def is_same(scalar: Any) -> bool:
        return isinstance(scalar, np.generic) and scalar.tobytes() == expected

    builder.get_guard_manager(guard).add_lambda_guard(is_same, [f"{guard.name} has its value"], None)


def _mapped(function: Callable[[Node], Any], arguments: Any) -> Any:
    """FX would make lists and dictionaries immutable ones."""
    if isinstance(arguments, Proxy):
        return function(arguments.node)
    if isinstance(arguments, dict):
        return {name: _mapped(function, part) for name, part in arguments.items()}
    if isinstance(arguments, slice):
        return slice(*_mapped(function, (arguments.start, arguments.stop, arguments.step)))
    if isinstance(arguments, list | tuple):
        return (list if isinstance(arguments, list) else tuple)(_mapped(function, part) for part in arguments)
    return arguments


def _nodes_in(arguments: Any) -> list[Node]:
    nodes: list[Node] = []
    _mapped(nodes.append, arguments)
    return nodes
