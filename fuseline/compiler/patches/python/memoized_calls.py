"""Calls of functions behind `functools.cache` and `lru_cache`, whose caches Dynamo would ignore.

The function is traced first, to see that it is pure. The graph then takes what the real cache holds, as an
input that the guards look up on each call. A symbolic size is no key, so a table of such a size is computed
in the graph, provided that nobody could tell.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import CallFunctionNoArgsSource, GlobalSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.utils import is_safe_constant
from torch._dynamo.variables import SymNodeVariable, TupleVariable, UserDefinedObjectVariable, VariableTracker
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch._dynamo.variables.lists import SizeVariable
from torch.fx import Node

from fuseline.compiler.patches.python import graph_breaks, nodes, side_effects
from fuseline.compiler.patches.replacing import wrapped


@contextmanager
def served_by_their_caches() -> Iterator[None]:
    with (
        wrapped(WrapperUserFunctionVariable, "call_function", _call),
        nodes.before_compiling(_checking_recomputed_tables),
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
    sizes = nodes.nodes_in([size.as_proxy() for size in _sizes_in((*args, *kwargs.values()))])
    served = vars(output).setdefault("memoized_results", {})
    key = cache, *((name, type(value), value) for name, value in (*enumerate(values), *named.items()))
    if not sizes and key in served:
        return served[key]

    traced, inputs = _trace_if_pure(tracer, cache.__wrapped__, args, kwargs, reason)
    states = _random_states()
    fresh = cache.__wrapped__(*values, **named)
    if not _agree(traced, fresh) or states != _random_states():
        graph_breaks.refuse(f"{reason}, as its result varies")
    if sizes:
        if not set(inputs) <= set(sizes) or not _is_made_of_tensors_and_numbers(traced):
            graph_breaks.refuse(f"{reason}, as its arguments vary")
        if not _equal(cache(*values, **named), fresh):
            graph_breaks.refuse(f"{reason}, as its result varies")
        for node in nodes.nodes_in(traced.as_proxy()):
            node.meta.update(memoized_at=(site, reason), writes_when_memoized=nodes.write_count(node))
        return traced
    if function.source is not None and not function.self_args():
        install_guard(function.source.make_guard(GuardBuilder.ID_MATCH))
    look_up = functools.partial(cache, *values, **named)
    source = CallFunctionNoArgsSource(GlobalSource(output.install_global("__memoized", look_up)))
    served[key] = VariableTracker.build(tracer, look_up(), source)
    return served[key]


def _value_of(argument: Any, reason: str) -> Any:
    """The argument in the call that is being traced. Guards keep it so, unless it is a symbolic size."""
    if isinstance(argument, SymNodeVariable) and argument.sym_num.node.has_hint():
        return argument.sym_num.node.hint
    if type(argument.realize()) in (TupleVariable, SizeVariable):
        return argument.python_type()(_value_of(item, reason) for item in argument.items)
    if isinstance(argument, UserDefinedObjectVariable) and argument.source is not None:
        install_guard(argument.source.make_guard(GuardBuilder.ID_MATCH))
        return argument.value
    if not argument.is_python_constant():
        graph_breaks.refuse(f"{reason}, as its arguments vary")
    return argument.as_python_constant()


def _trace_if_pure(tracer: Any, function: Any, args: Any, kwargs: Any, reason: str) -> tuple[Any, list[Node]]:
    """The function's result, and the nodes that it reads from the rest of the graph."""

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
    read = (variable.unwrap() for variable in seen if variable is not None and variable.is_realized())
    if any(map(output.side_effects.is_modified, filter(side_effects.is_from_outside, read))):
        graph_breaks.refuse(f"{reason}, as it reads what was just changed")
    added = takewhile(lambda node: node is not last, reversed(output.graph.nodes))
    ops = {node for node in added if node.op != "placeholder"}
    inputs = [node for op in ops for node in op.all_input_nodes if node not in ops]
    if any(map(nodes.write_count, inputs)) or len(output.random_calls) > draw_count:
        graph_breaks.refuse(f"{reason}, as its result varies")
    return result, inputs


def _random_states() -> list[bytes]:
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [bytes(state.tolist()) for state in (torch.get_rng_state(), *on_gpus)]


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


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, tuple):
        return all(map(_equal, first, second))
    return torch.equal(first, second) if isinstance(first, torch.Tensor) else first == second


def _sizes_in(arguments: Any) -> list[Any]:
    """The symbolic numbers among the arguments and in their tuples."""
    sizes = [argument for argument in arguments if isinstance(argument, SymNodeVariable)]
    tuples = [argument for argument in arguments if isinstance(argument, TupleVariable)]
    return sizes + [size for argument in tuples for size in _sizes_in(argument.items)]


def _is_made_of_tensors_and_numbers(variable: Any) -> bool:
    if isinstance(variable, TupleVariable):
        return all(map(_is_made_of_tensors_and_numbers, variable.items))
    return variable.is_tensor() or isinstance(variable, SymNodeVariable) or _is_literal(variable)


def _checking_recomputed_tables(output: Any, results: list[Node]) -> None:
    """A table that is written to, or that leaves the graph, has to be the cache's own."""
    for table in (node for node in output.graph.nodes if "memoized_at" in node.meta):
        is_returned = any(nodes.share_memory(table, result) for result in results)
        if is_returned or nodes.write_count(table) > table.meta["writes_when_memoized"]:
            graph_breaks.trace_again_with_break(output, *table.meta["memoized_at"])
