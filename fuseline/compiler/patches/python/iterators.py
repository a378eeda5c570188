"""Generators and iterators that enter or leave a graph. Dynamo would run them to their end, or copy them."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._dynamo.eval_frame import skip_code
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InliningInstructionTranslator, InstructionTranslator
from torch._dynamo.variables import ListIteratorVariable
from torch._dynamo.variables.functions import LocalGeneratorObjectVariable

from fuseline.compiler.patches.python import caught_errors, graph_breaks, side_effects
from fuseline.compiler.patches.replacing import replaced, wrapped


@contextmanager
def kept_lazy() -> Iterator[None]:
    with (
        wrapped(InliningInstructionTranslator, "__init__", _refusing_coroutines),
        wrapped(LocalGeneratorObjectVariable, "__init__", _noting_its_site),
        wrapped(LocalGeneratorObjectVariable, "reconstruct", _only_if_finished),
        replaced(InstructionTranslator, "replace_tos_if_return_is_generator", lambda tracer: None),
        wrapped(OutputGraph, "compile_subgraph", _checking_abandoned_generators),
        wrapped(ListIteratorVariable, "unpack_var_sequence", _advancing),
        wrapped(ListIteratorVariable, "reconstruct", _only_if_its_items_are_private),
    ):
        yield


def _refusing_coroutines(initialize: Any, tracer: Any, *args: Any, **kwargs: Any) -> None:
    """Dynamo would run the body of an `async def` when it is called."""
    initialize(tracer, *args, **kwargs)
    if tracer.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        skip_code(tracer.f_code)  # torch 2.11 would crash on it as a frame of its own
        graph_breaks.refuse("a coroutine runs in Python")


def _noting_its_site(
    initialize: Any, generator: Any, code: Any, scope: Any, tracer: Any, **rest: Any
) -> None:
    _generators(tracer.output)[tracer] = graph_breaks.site_of(tracer.output)
    initialize(generator, code, scope, tracer, **rest)


def _generators(output: Any) -> dict[Any, graph_breaks.Site]:
    """Where each generator was made, by its tracer."""
    return vars(output).setdefault("generator_sites", {})


def suspended_generators(output: Any) -> list[Any]:
    """Where each generator stands that could go on."""
    tracers = (tracer for tracer in _generators(output) if not _is_finished(tracer))
    return [
        (tracer.instruction_pointer, *map(id, (tracer, *tracer.stack, *tracer.symbolic_locals.values())))
        for tracer in tracers
    ]


def _is_finished(tracer: Any) -> bool:
    if hasattr(tracer, "frame_state"):
        return tracer.frame_state.name in ("FRAME_COMPLETED", "FRAME_CLEARED")
    return tracer.generator_exhausted


def _only_if_finished(reconstruct: Any, generator: Any, codegen: Any) -> None:
    tracer = generator.inline_tracer
    if not _is_finished(tracer):
        site = _generators(tracer.output)[tracer]
        graph_breaks.trace_again_with_break(tracer.output, site, "a generator outlives the graph")
    reconstruct(generator, codegen)


def _checking_abandoned_generators(compile_graph: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
    """Python runs a generator's `finally` as soon as it drops the generator, which Dynamo does not notice."""
    for tracer in _generators(output):
        is_suspended = not _is_finished(tracer) and tracer.current_instruction.opname == "YIELD_VALUE"
        if is_suspended and any(_cleans_up(tracer, start) for start in caught_errors.handlers_of(tracer)):
            graph_breaks.refuse("a generator is left inside `with`, or before its `finally`")
    return compile_graph(output, *args, **kwargs)


def _cleans_up(tracer: Any, start: Any) -> bool:
    """Whether the handler is anything but an `except` that names what it catches."""
    names = (instruction.opname for instruction in tracer.instructions[tracer.indexof[start] + 1 :])
    return next(name for name in names if not name.startswith(("LOAD", "BUILD_TUPLE"))) != "CHECK_EXC_MATCH"


def _advancing(unpack: Any, iterator: Any, tracer: Any) -> Any:
    """Dynamo would not advance the real iterator when `list(iterator)` empties it."""
    items = unpack(iterator, tracer)
    if side_effects.is_from_outside(iterator):
        tracer.output.side_effects.mutation(iterator)
        iterator.index += len(items)
    return items


def _only_if_its_items_are_private(reconstruct: Any, iterator: Any, codegen: Any) -> None:
    """A copy of the items would miss what the caller later does to their container."""
    is_returning = not codegen.tx.output.compile_subgraph_reason.graph_break
    if (
        is_returning
        and not iterator.is_exhausted
        and any(item.source for item in iterator.items[iterator.index :])
    ):
        graph_breaks.refuse("an iterator outlives the graph")
    reconstruct(iterator, codegen)
