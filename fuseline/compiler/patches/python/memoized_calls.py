"""Calls of functions behind `functools.cache` and `lru_cache`, whose caches Dynamo would ignore.

The function is traced first, to see that it is pure. The graph then takes what the real cache holds, as an
input that the guards look up on each call. With a symbolic size among the arguments, an op of the graph
looks it up and copies it, provided that nobody could tell the copy from the original. Numbers and shapes
then come from the trace, so a guard checks that the cache has no others, left from before some state changed.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import CallFunctionNoArgsSource, GlobalSource, GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.utils import is_safe_constant
from torch._dynamo.variables import (
    BuiltinVariable,
    PythonModuleVariable,
    SymNodeVariable,
    TorchInGraphFunctionVariable,
    TupleVariable,
    UserDefinedObjectVariable,
    VariableTracker,
)
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.functions import BaseUserFunctionVariable, WrapperUserFunctionVariable
from torch._dynamo.variables.lists import SizeVariable
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeGuardPythonPrinter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fuseline.compiler.patches.python import graph_breaks, nodes, side_effects
from fuseline.compiler.patches.replacing import wrapped
from fuseline.runtime.memoized import MEMOIZED, look_ups

_SIZE = -(2**63)  # stands for a symbolic size among the arguments. A torch.Size holds only integers
_MOST_SIZES = 1024  # for which a guard remembers the function's own result
_CODE = (BaseUserFunctionVariable, BuiltinVariable, PythonModuleVariable, TorchInGraphFunctionVariable)


@contextmanager
def served_by_their_caches() -> Iterator[None]:
    with (
        wrapped(WrapperUserFunctionVariable, "call_function", _call),
        nodes.before_compiling(_checking_copied_tables),
    ):
        yield


def _call(inline: Any, function: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
    cache, output = function.wrapper_obj, tracer.output
    if not isinstance(cache, functools._lru_cache_wrapper) or str(cache.__module__).split(".")[0] == "torch":
        return inline(function, tracer, args, kwargs)
    site, reason = graph_breaks.site_of(output), f"the memoized function {cache.__name__} runs in Python"
    args = [*function.self_args(), *args]
    values = [_value_of(argument, reason) for argument in args]
    named = {name: _value_of(argument, reason) for name, argument in kwargs.items()}
    given = (*args, *kwargs.values())
    shapes = [shape for shape in given if type(shape.realize()) is SizeVariable and _sizes_in([shape])]
    sizes = nodes.nodes_in([size.as_proxy() for size in (*_sizes_in(given), *shapes)])
    served = vars(output).setdefault("memoized_results", {})
    key = cache, *((name, type(value), value) for name, value in (*enumerate(values), *named.items()))
    if not sizes and key in served:
        return served[key]

    traced, inputs, reads_state = _trace_if_pure(tracer, cache.__wrapped__, args, kwargs, reason)
    with _RefusingDraws(f"{reason}, as its result varies"):
        fresh = cache.__wrapped__(*values, **named)
    if not _agree(traced, fresh):
        graph_breaks.refuse(f"{reason}, as its result varies")
    if sizes:
        if not set(inputs) <= set(sizes) or not _is_made_of_tensors_and_numbers(traced):
            graph_breaks.refuse(f"{reason}, as its arguments vary")
        if reads_state:
            if _outline(cache(*values, **named)) != _outline(fresh):
                graph_breaks.refuse(f"{reason}, as its cache holds results for an earlier state")
            _guard_current_results(output, cache, args, kwargs, reason)
        return _looked_up_by_size(tracer, cache, args, kwargs, traced, (site, reason))
    if function.source is not None and not function.self_args():
        install_guard(function.source.make_guard(GuardBuilder.ID_MATCH))
    look_up = functools.partial(cache, *values, **named)
    source = CallFunctionNoArgsSource(GlobalSource(output.install_global("__memoized", look_up)))
    served[key] = VariableTracker.build(tracer, look_up(), source)
    return served[key]


def _looked_up_by_size(tracer: Any, cache: Any, args: Any, kwargs: Any, traced: Any, place: Any) -> Any:
    """The traced result, with the cache's own tensors. The trace only tells their shapes."""
    output, sizes = tracer.output, _sizes_in((*args, *kwargs.values()))
    if not (tensors := _tensors_in(traced)):
        return traced
    if any(size.python_type() is not int for size in sizes):
        graph_breaks.refuse(f"{place[1]}, as its arguments vary")
    look_up = _taking_sizes(cache, args, kwargs, place[1])
    output.install_global("__memoized", look_up)
    look_ups[id(look_up)] = look_up
    blanks = [VariableTracker.build(tracer, torch.empty_like).call_function(tracer, [x], {}) for x in tensors]
    operands = (id(look_up), *([variable.as_proxy() for variable in part] for part in (sizes, blanks)))
    found: Any = wrap_fx_proxy(tracer, output.create_proxy("call_function", MEMOIZED, operands, {}))
    tables = found.items
    for table in tables:
        table.as_proxy().node.meta["memoized_at"] = place
    return _with_tensors(traced, iter(tables))


def _guard_current_results(output: Any, cache: Any, args: Any, kwargs: Any, reason: str) -> None:
    """In each call, the cache must give the numbers and shapes that the function itself gives now."""
    cached, computed = (_taking_sizes(call, args, kwargs, reason) for call in (cache, cache.__wrapped__))
    expected = functools.lru_cache(_MOST_SIZES)(lambda sizes: _outline(computed(sizes)))
    formulas = "".join(f"{_formula(size.sym_num.node)}, " for size in _sizes_in((*args, *kwargs.values())))
    find_sizes = eval(f"lambda L: ({formulas})", {**_get_closure_vars(), "G": output.global_scope})

    def is_current(frame_locals: Any) -> bool:
        try:
            return _outline(cached(sizes := find_sizes(frame_locals))) == expected(sizes)
        except Exception:  # the guards on shapes may not have run yet
            return False

    def add(builder: Any, _: Any) -> None:
        builder.guard_manager.root.add_epilogue_lambda_guard(
            is_current, [f"{cache.__name__} is current"], None
        )

    install_guard(GlobalStateSource().make_guard(add))


def _formula(size: Any) -> str:
    """Python for a symbolic number, in terms of the frame's variables."""
    sources = size.shape_env.var_to_sources
    return ShapeGuardPythonPrinter(sources, lambda source: source.name, sources).doprint(size.expr)


def _outline(result: Any) -> str:
    """A description of a result that leaves out only the elements of its tensors."""
    return repr(tree_map_only(torch.Tensor, lambda tensor: (tensor.shape, tensor.dtype), result))


def _taking_sizes(function: Any, args: Any, kwargs: Any, reason: str) -> Any:
    """The call, as a function of the symbolic sizes among its arguments."""
    patterns = [_value_of(argument, reason, size=_SIZE) for argument in (*args, *kwargs.values())]
    return functools.partial(_call_with_sizes, function, tuple(patterns), tuple(kwargs))


def _call_with_sizes(cache: Any, patterns: Any, keywords: Sequence[str], sizes: Sequence[int]) -> Any:
    values = _with_sizes(patterns, iter(sizes))
    count = len(values) - len(keywords)
    return cache(*values[:count], **dict(zip(keywords, values[count:], strict=True)))


def _with_sizes(pattern: Any, sizes: Iterator[int]) -> Any:
    if type(pattern) in (tuple, torch.Size):
        return type(pattern)(_with_sizes(item, sizes) for item in pattern)
    return next(sizes) if type(pattern) is int and pattern == _SIZE else pattern


def _tensors_in(variable: Any) -> list[Any]:
    if isinstance(variable, TupleVariable):
        return [tensor for item in variable.items for tensor in _tensors_in(item)]
    return [variable] if variable.is_tensor() else []


def _with_tensors(variable: Any, tensors: Iterator[Any]) -> Any:
    if isinstance(variable, TupleVariable) and _tensors_in(variable):
        return TupleVariable([_with_tensors(item, tensors) for item in variable.items])
    return next(tensors) if variable.is_tensor() else variable


def _value_of(argument: Any, reason: str, size: Any = None) -> Any:
    """The argument's value in the call that is being traced. Guards fix all of it but symbolic sizes."""
    if isinstance(argument, SymNodeVariable) and argument.sym_num.node.has_hint():
        return size or argument.sym_num.node.hint
    if type(argument.realize()) in (TupleVariable, SizeVariable):
        return argument.python_type()(_value_of(item, reason, size) for item in argument.items)
    if isinstance(argument, UserDefinedObjectVariable) and argument.source is not None:
        is_by_identity = type(argument.value).__eq__ is object.__eq__
        install_guard(
            argument.source.make_guard(GuardBuilder.ID_MATCH if is_by_identity else _guard_same_key)
        )
        return argument.value
    if not argument.is_python_constant():
        graph_breaks.refuse(f"{reason}, as its arguments vary")
    return argument.as_python_constant()


def _guard_same_key(builder: Any, guard: Any) -> None:
    """An equal object, such as a new instance of a frozen dataclass, finds the same entry of the cache."""
    key = builder.get(guard)
    builder.get_guard_manager(guard).add_lambda_guard(
        lambda other: type(other) is type(key) and other in {key}, [f"{guard.name} is an equal key"], None
    )


def _trace_if_pure(
    tracer: Any, function: Any, args: Any, kwargs: Any, reason: str
) -> tuple[Any, list[Node], bool]:
    """The function's result, the nodes that it reads, and whether it reads data besides its arguments."""

    def allowing_new_objects(check: Any, effects: Any, variable: Any) -> Any:
        if side_effects.is_from_outside(variable):
            graph_breaks.refuse(f"{reason}, as it has side effects")
        return check(effects, variable)

    def noting(use: Any, owner: Any, variable: Any, *rest: Any, **named: Any) -> Any:
        seen.append(variable)
        return use(owner, variable, *rest, **named)

    seen: list[Any] = []
    output = tracer.output
    last, draw_count = nodes.last_node(output), len(output.random_calls)
    with (
        wrapped(SideEffects, "check_allowed_side_effect", allowing_new_objects),
        wrapped(SideEffects, "load_attr", noting),
        wrapped(InstructionTranslatorBase, "push", noting),
    ):
        result = VariableTracker.build(tracer, function).call_function(tracer, args, kwargs)
    # The cache is filled now, before the changes that the frame has made so far take effect.
    read = [variable.unwrap() for variable in seen if variable is not None and variable.is_realized()]
    if any(map(output.side_effects.is_modified, filter(side_effects.is_from_outside, read))):
        graph_breaks.refuse(f"{reason}, as it reads what was just changed")
    added = takewhile(lambda node: node is not last, reversed(output.graph.nodes))
    ops = {node for node in added if node.op != "placeholder"}
    inputs = [node for op in ops for node in op.all_input_nodes if node not in ops]
    if any(map(nodes.write_count, inputs)) or len(output.random_calls) > draw_count:
        graph_breaks.refuse(f"{reason}, as its result varies")
    given = {argument.source for argument in (*args, *kwargs.values())}
    outside = (
        variable for variable in seen if variable is not None and variable.source not in (None, *given)
    )
    return result, inputs, any(not isinstance(variable.unwrap(), _CODE) for variable in outside)


class _RefusingDraws(TorchDispatchMode):
    """Breaks the graph before a random op advances the generator."""

    def __init__(self, reason: str) -> None:
        super().__init__()
        self._reason = reason

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags:
            graph_breaks.refuse(self._reason)
        return op(*args, **(kwargs or {}))


def _agree(traced: Any, value: Any) -> bool:
    """Whether a real call, made now, is like the call that the frame would make."""
    if traced.is_tensor():
        is_tensor = isinstance(value, torch.Tensor)
        return is_tensor and traced.dtype == value.dtype and traced.device == value.device
    if type(traced.realize()) is TupleVariable:
        is_as_long = type(value) is tuple and len(value) == len(traced.items)
        return is_as_long and all(map(_agree, traced.items, value))
    return not _is_literal(traced) or traced.as_python_constant() == value


def _is_literal(variable: Any) -> bool:
    return variable.is_python_constant() and is_safe_constant(variable.as_python_constant())


def _sizes_in(arguments: Any) -> list[Any]:
    """The symbolic numbers among the arguments and in their tuples, in order."""
    sizes: list[Any] = []
    for argument in arguments:
        if isinstance(argument, TupleVariable):
            sizes += _sizes_in(argument.items)
        elif isinstance(argument, SymNodeVariable):
            sizes.append(argument)
    return sizes


def _is_made_of_tensors_and_numbers(variable: Any) -> bool:
    if isinstance(variable, TupleVariable):
        return all(map(_is_made_of_tensors_and_numbers, variable.items))
    return variable.is_tensor() or isinstance(variable, SymNodeVariable) or _is_literal(variable)


def _checking_copied_tables(output: Any, results: list[Node]) -> None:
    """A table that is written to, or that leaves the graph, has to be the cache's own."""
    for table in (node for node in output.graph.nodes if "memoized_at" in node.meta):
        is_returned = any(nodes.share_memory(table, result) for result in results)
        if is_returned or nodes.write_count(table):
            graph_breaks.trace_again_with_break(output, *table.meta["memoized_at"])
