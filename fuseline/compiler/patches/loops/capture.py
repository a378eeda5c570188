"""Hands Dynamo's instructions and calls to this package, where they meet a sequence of a symbolic length."""

import dis
import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch._dynamo import exc, symbolic_convert
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    LambdaVariable,
    ListIteratorVariable,
    TensorVariable,
)
from torch._dynamo.variables.base import ValueMutationNew, is_side_effect_safe
from torch._dynamo.variables.builder import wrap_fx_proxy

from fuseline.compiler.patches.loops import rows, sequences
from fuseline.compiler.patches.loops.attempts import PEELED, Attempt, NotALoopError, retreat, retreats
from fuseline.compiler.patches.loops.sequences import Items, apply, emit, list_of, sequence_of, value_of
from fuseline.compiler.patches.loops.tracing import Growing, trace_as_scan
from fuseline.compiler.patches.python import nodes
from fuseline.compiler.patches.replacing import replaced, wrapped

_TRACERS = (
    "InstructionTranslator",
    "InliningInstructionTranslator",
    "InliningGeneratorInstructionTranslator",
)


@contextmanager
def as_scans() -> Iterator[None]:
    handlers = {"GET_ITER": _get_iterator, "FOR_ITER": _next_step, "LIST_APPEND": _append_in_comprehension}
    with ExitStack() as stack:
        for tracer in map(partial(getattr, symbolic_convert), _TRACERS):
            table = list(tracer.dispatch_table)
            for name, handler in handlers.items():
                table[dis.opmap[name]] = partial(handler, table[dis.opmap[name]])
            stack.enter_context(replaced(tracer, "dispatch_table", table))
        for patch in (
            wrapped(InstructionTranslator, "run", _run),
            wrapped(InstructionTranslatorBase, "call_function", _call),
            wrapped(InstructionTranslatorBase, "_load_attr", _load_attribute),
            wrapped(BuiltinVariable, "call_function", _call_operator),
            wrapped(TensorVariable, "call_method", _call_method),
            wrapped(OutputGraph, "create_proxy", _create_proxy),
            wrapped(OutputGraph, "compile_subgraph", _compile),
            nodes.before_compiling(_check_results),
            wrapped(SideEffects, "store_attr", _store_attribute),
        ):
            stack.enter_context(patch)
        yield


def can_unroll() -> bool:
    """Whether the frame that is being traced has a loop as a scan, and could do without."""
    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    return tracer is not None and bool(Attempt.of(tracer.output).scanned)


def _run(run: Any, tx: Any) -> None:
    """A scan may also fail later, as when AOTAutograd finds that its body writes to an operand."""
    try:
        run(tx)
    except exc.BackendCompilerFailed as error:
        if sites := Attempt.of(tx.output).scanned:
            retreat(frozenset(sites), cause=error)
        raise


def _compile(compile_graph: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
    result = compile_graph(output, *args, **kwargs)
    if Attempt.of(output).has_retreated:
        retreat(frozenset(), cause="")
    return result


def _check_results(output: Any, results: Any) -> None:
    Attempt.of(output).check(nodes.tensors_in(results))


def _get_iterator(get: Any, tx: Any, instruction: Any) -> None:
    if iterator := sequences.iterated(tx, tx.stack[-1]):
        tx.stack[-1] = iterator
    else:
        get(tx, instruction)


def _next_step(advance: Any, tx: Any, instruction: Any) -> None:
    if not isinstance(items := sequence_of(iterator := tx.stack[-1]), Items):
        return advance(tx, instruction)
    level = max(retreats(tx).get(site, 0) for site in iterator.sites)
    if value_of(items.count) > 0:
        if level == PEELED and not items.is_peeled:
            tx.push(items.item(tx, ConstantVariable.create(0)))
            rest = lambda tx, at: items.item(tx, apply(tx, operator.add, at, 1))  # noqa: E731
            iterator.sequence = replace(
                items, count=apply(tx, operator.sub, items.count, 1), item=rest, is_peeled=True
            )
            return None
        Attempt.of(tx.output).scanned.update(iterator.sites)
        try:
            trace_as_scan(tx, instruction, iterator.sites, items)
        except Exception as error:
            if isinstance(error, exc.RestartAnalysis) and not isinstance(
                error, exc.SpeculationRestartAnalysis
            ):
                raise
            retreat(iterator.sites, level + 1, cause=error)
    iterator.sequence, tx.stack[-1] = None, ListIteratorVariable([], mutation_type=ValueMutationNew())
    return advance(tx, instruction)


def _append_in_comprehension(append: Any, tx: Any, instruction: Any) -> None:
    if isinstance(sequence_of(variable := tx.stack[-1 - instruction.arg]), Growing):
        _append(tx, variable, tx.pop())
    else:
        append(tx, instruction)


def _append(tx: Any, variable: Any, item: Any) -> None:
    sequence, loops = variable.sequence, Attempt.of(tx.output).open_loops
    if isinstance(sequence, Growing) and loops[-1] is sequence.loop:
        sequence.appended.append(item)
    else:
        variable.sequence = list_of(tx, variable.sites, [(_rows_to_change(variable), True), (item, False)])


def _insert(tx: Any, variable: Any, position: Any, item: Any) -> None:
    if not isinstance(growing := variable.sequence, Growing) or growing.previous or value_of(position) != 0:
        retreat(variable.sites, cause="an item is inserted into a list")
    _append(tx, variable, item)
    growing.is_prepended = True


def _reverse(tx: Any, variable: Any) -> None:
    variable.sequence = list_of(
        tx, variable.sites, [(emit(tx, torch.flip, _rows_to_change(variable), (0,)), True)]
    )


def _rows_to_change(variable: Any) -> Any:
    items = variable.sequence
    if not (isinstance(items, Items) and items.is_list and is_side_effect_safe(variable.mutation_type)):
        retreat(variable.sites, cause="a list is changed in another way than by one loop")
    return items.rows


_LIST_METHODS: dict[str, Callable[..., None]] = {"append": _append, "insert": _insert, "reverse": _reverse}


def _load_attribute(load: Any, tx: Any, name: str) -> None:
    if name in _LIST_METHODS and sequence_of(variable := tx.stack[-1]):
        method = partial(_LIST_METHODS[name], tx, variable)
        tx.stack[-1] = LambdaVariable(lambda *args: ConstantVariable.create(method(*args)))
    else:
        load(tx, name)


def _call(call: Any, tx: Any, callee: Any, args: Any, kwargs: Any) -> None:
    callee = callee.realize()
    function = vars(callee).get("value", vars(callee).get("fn"))
    if result := _ours(function, tx, args, kwargs):
        tx.push(result)
    else:
        call(tx, callee, args, kwargs)


def _call_operator(call: Any, callee: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    is_ours = callee.fn is operator.getitem and args and sequence_of(args[0])
    return (is_ours and _ours(callee.fn, tx, args, kwargs)) or call(callee, tx, args, kwargs)


def _call_method(call: Any, tensor: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    result = name in sequences.METHODS and _called(sequences.METHODS[name], tx, [tensor, *args], kwargs)
    return result or call(tensor, tx, name, args, kwargs)


def _ours(function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    handler = next((ours for theirs, ours in sequences.FUNCTIONS.items() if theirs is function), None)
    return handler and _called(handler, tx, args, kwargs)


def _called(handler: Callable[..., Any], tx: Any, args: Any, kwargs: Any) -> Any:
    try:
        inspect.signature(handler).bind(tx, *args, **kwargs)
    except TypeError:
        return None
    return handler(tx, *args, **kwargs)


def _create_proxy(
    create: Any, output: Any, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **named: Any
) -> Any:
    def make_row(*operands: Any) -> Any:
        row = create(output, "call_function", rows.row, operands, {})
        return wrap_fx_proxy(output.current_tx, row).as_proxy()

    for loop in (loops := Attempt.of(output).open_loops):
        loop.note((args, kwargs))
    counters = {loop.counter for loop in loops}
    while loops and not kwargs and (split := rows.with_row_apart(make_row, counters, target, args)):
        kind, (target, args) = "call_function", split
    return create(output, kind, target, args, kwargs, *rest, **named)


def _store_attribute(store: Any, effects: Any, owner: Any, *args: Any, **kwargs: Any) -> None:
    """Dynamo would let a constant pass, and check it at the end of an op of its own."""
    if Attempt.of(effects.output_graph_weakref()).open_loops and not is_side_effect_safe(owner.mutation_type):
        raise NotALoopError("the body sets an attribute")
    store(effects, owner, *args, **kwargs)
