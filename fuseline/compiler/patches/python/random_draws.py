"""Gives Python's and NumPy's random numbers the values and the final state that they have in eager.

Dynamo draws a single number from the global generator before the graph runs, and passes it in as a tensor.
That is right as long as the number only scales or shifts a tensor, or is not used. All else runs in Python.
"""

import operator
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch._dynamo import output_graph
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.utils import np
from torch._dynamo.variables import UnspecializedPythonVariable, misc, user_defined

from fuseline.compiler.patches.python import graph_breaks, nodes
from fuseline.compiler.patches.replacing import wrapped

_REASON = "Python's random numbers are drawn in Python"
_NUMPY_REASON = "NumPy's random numbers are drawn by NumPy"
_MOVES = ("STORE_FAST", "STORE_DEREF", "POP_TOP", "RETURN_VALUE")
_ARITHMETIC = (
    *(operator.add, operator.sub, operator.mul, operator.truediv),
    *(operator.iadd, operator.isub, operator.imul, operator.itruediv),
)

_latest = threading.local()  # how to undo the draws that this thread made for its latest graph


@contextmanager
def as_in_python() -> Iterator[None]:
    with (
        ExitStack() as after_a_draw,
        # Dynamo would replay a generator from the state that it had during tracing.
        wrapped(misc.RandomClassVariable, "call_function", lambda *_: graph_breaks.refuse(_REASON)),
        wrapped(misc.RandomVariable, "call_method", lambda *_: graph_breaks.refuse(_REASON)),
        wrapped(user_defined, "call_random_fn", partial(_draw, after_a_draw)),
        wrapped(misc.NumpyVariable, "call_function", _drawing_from_numpy),
        nodes.before_each_op(_checking_ops),
        wrapped(output_graph, "_get_gen_rand_values_fn", _remembering_the_state),
    ):
        yield


def rewind() -> None:
    """Takes back the draws for a graph that has raised, as its frame is about to make them again."""
    for restore, state in _latest.states:
        restore(state)


def _remembering_the_state(make_drawer: Any, calls: Any) -> Callable[[], list[Any]]:
    draw = make_drawer(calls)
    generators = {
        (owner.getstate, owner.setstate)
        if isinstance(owner := getattr(function, "__self__", None), random.Random)
        else (np.random.get_state, np.random.set_state)
        for function, _, _ in calls
    }

    def remember_and_draw() -> list[Any]:
        _latest.states = [(restore, save()) for save, restore in generators]
        return draw()

    return remember_and_draw


def _draw(patches: ExitStack, draw: Any, tracer: Any, function: Any, args: Any, kwargs: Any) -> Any:
    if not tracer.output.random_calls:  # only frames that draw pay for a check of each instruction
        patches.enter_context(wrapped(InstructionTranslatorBase, "pop", _checking_pop))
        patches.enter_context(wrapped(InstructionTranslatorBase, "popn", _allowing_arithmetic))
    site, state = graph_breaks.site_of(tracer.output), random.getstate()
    number = draw(tracer, function, args, kwargs)
    random.setstate(state)
    number.as_proxy().node.meta["drawn_at"] = site
    return number


def _drawing_from_numpy(call: Any, function: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo would draw from PyTorch's generator instead."""
    if getattr(misc.get_np_to_tnp_map().get(function.value), "__module__", None) != "torch._numpy.random":
        return call(function, tracer, args, kwargs)
    if not all(argument.is_python_constant() for argument in (*args, *kwargs.values())):
        graph_breaks.refuse(_NUMPY_REASON)
    state = np.random.get_state()
    try:
        named = {name: argument.as_python_constant() for name, argument in kwargs.items()}
        if type(function.value(*(argument.as_python_constant() for argument in args), **named)) not in (
            int,
            float,
        ):
            graph_breaks.refuse(_NUMPY_REASON)
        return user_defined.call_random_fn(tracer, function.value, args, kwargs)
    finally:
        np.random.set_state(state)


def _checking_pop(pop: Any, tracer: Any) -> Any:
    """Code such as `isinstance(number, float)` or `table[number]` would see the tensor, and add no op."""
    value = pop(tracer)
    if _is_draw(value) and not (
        tracer.output.should_exit or tracer.current_instruction.opname.startswith(_MOVES)
    ):
        _draw_in_python(tracer.output, value.as_proxy().node)
    return value


def _allowing_arithmetic(pop: Any, tracer: Any, count: int) -> Any:
    operands = tracer.stack[-2:]
    if tracer.current_instruction.opname == "BINARY_OP" and all(operand.is_tensor() for operand in operands):
        del tracer.stack[-2:]
        return operands
    return pop(tracer, count)


def _is_draw(value: Any) -> bool:
    return type(value) is UnspecializedPythonVariable and "drawn_at" in value.as_proxy().node.meta


def _checking_ops(output: Any, target: Any, args: Any, kwargs: Any) -> None:
    if output.random_calls:
        operands = nodes.nodes_in((args, kwargs))
        for draw in (node for node in operands if "drawn_at" in node.meta):
            if target not in _ARITHMETIC or not any(_absorbs(node, draw) for node in operands):
                _draw_in_python(output, draw)


def _absorbs(node: Any, draw: Any) -> bool:
    """Whether the result has the type that it would have with a Python number."""
    tensor, number = nodes.tensor_of(node), draw.meta["example_value"]
    return (
        tensor is not None
        and tensor.dim() > 0
        and (tensor.is_floating_point() or not number.is_floating_point())
    )


def _draw_in_python(output: Any, draw: Any) -> None:
    graph_breaks.trace_again_with_break(
        output, draw.meta["drawn_at"], "a random number is used by Python code"
    )
