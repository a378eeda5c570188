"""Hands Dynamo's instructions and calls to this package, where they meet a sequence of a symbolic length."""

import dis
import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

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
from fuseline.compiler.patches.loops.sequences import PEELED, Items, apply, retreat, retreats, sequence_of
from fuseline.compiler.patches.loops.tracing import Growing, open_loops, trace_as_scan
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
            wrapped(SideEffects, "store_attr", _store_attribute),
        ):
            stack.enter_context(patch)
        yield


def can_unroll() -> bool:
    """Whether the frame that is being traced has a loop as a scan, and could do without."""
    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    return tracer is not None and bool(_scanned(tracer.output))


def _scanned(output: Any) -> set[Any]:
    return vars(output).setdefault("scanned_sites", set())


def _run(run: Any, tx: Any) -> None:
    """A scan may also fail later, as when AOTAutograd finds that its body writes to an operand."""
    try:
        run(tx)
    except exc.BackendCompilerFailed as error:
        if sites := _scanned(tx.output):
            retreat(frozenset(sites), cause=error)
        raise


def _compile(compile_graph: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
    sequences.check_watched(output)
    result = compile_graph(output, *args, **kwargs)
    if vars(output).get("has_retreated"):
        retreat(frozenset())
    return result


def _get_iterator(get: Any, tx: Any, instruction: Any) -> None:
    if iterator := sequences.iterated(tx, tx.stack[-1]):
        tx.stack[-1] = iterator
    else:
        get(tx, instruction)


def _next_step(advance: Any, tx: Any, instruction: Any) -> None:
    if not isinstance(items := sequence_of(iterator := tx.stack[-1]), Items):
        return advance(tx, instruction)
    level = max(retreats(tx).get(site, 0) for site in iterator.sites)
    if sequences.value_of(items.count) > 0:
        if level == PEELED and not items.is_peeled:
            tx.push(items.item(tx, ConstantVariable.create(0)))
            rest = lambda tx, at: items.item(tx, apply(tx, operator.add, at, 1))  # noqa: E731
            iterator.sequence = replace(
                items, count=apply(tx, operator.sub, items.count, 1), item=rest, is_peeled=True
            )
            return None
        _scanned(tx.output).update(iterator.sites)
        try:
            trace_as_scan(tx, instruction, iterator.sites, items)
        except Exception as error:
            if isinstance(error, exc.RestartAnalysis) and not isinstance(
                error, exc.SpeculationRestartAnalysis
            ):
                raise
            retreat(iterator.sites, level + 1, error)
    iterator.sequence, tx.stack[-1] = None, ListIteratorVariable([], mutation_type=ValueMutationNew())
    return advance(tx, instruction)


def _append_in_comprehension(append: Any, tx: Any, instruction: Any) -> None:
    if isinstance(sequence_of(variable := tx.stack[-1 - instruction.arg]), Growing):
        _append(tx, variable, tx.pop())
    else:
        append(tx, instruction)


def _append(tx: Any, variable: Any, item: Any) -> ConstantVariable:
    sequence, loops = variable.sequence, open_loops(tx.output)
    rows_so_far: Any = sequence.rows if isinstance(sequence, Items) and sequence.is_list else None
    if isinstance(sequence, Growing) and loops[-1] is sequence.loop:
        sequence.appended.append(item)
    elif rows_so_far and is_side_effect_safe(variable.mutation_type):
        variable.sequence = sequences.list_of(tx, variable.sites, [(rows_so_far, True), (item, False)])
    else:
        retreat(variable.sites)
    return ConstantVariable.create(None)


def _load_attribute(load: Any, tx: Any, name: str) -> None:
    if name == "append" and sequence_of(variable := tx.stack[-1]):
        tx.stack[-1] = LambdaVariable(partial(_append, tx, variable))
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
    result = name == "unbind" and _called(sequences.unbound, tx, [tensor, *args], kwargs)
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

    for loop in (loops := open_loops(output)):
        loop.note((args, kwargs))
    counters = {loop.counter for loop in loops}
    while loops and not kwargs and (split := rows.with_row_apart(make_row, counters, target, args)):
        kind, (target, args) = "call_function", split
    return create(output, kind, target, args, kwargs, *rest, **named)


def _store_attribute(store: Any, effects: Any, owner: Any, *args: Any, **kwargs: Any) -> None:
    """Dynamo would let a constant pass, and check it at the end of an op of its own."""
    if open_loops(effects.output_graph_weakref()) and not is_side_effect_safe(owner.mutation_type):
        raise rows.NotALoopError
    store(effects, owner, *args, **kwargs)
