"""An op that can fail on its operands' values runs in Python if the program would catch the error.

A graph has no handlers. One that only cleans up or raises again needs no graph break: see `failed_graphs`.
"""

import builtins
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.variables import ConstantVariable, VariableTracker, WithExitFunctionVariable

from fuseline import recomputation
from fuseline.compiler.patches.python import graph_breaks, nodes
from fuseline.errors import DivisionByZeroError, IndexOutOfRangeError

_CHECKS_VALUES = re.compile(
    r"linalg_(?!.*norm)|cholesky|inverse|multinomial|bernoulli|poisson|binary_cross_entropy$|_assert"
)
_CHECKS_INTEGERS = re.compile(
    r"embedding|index|gather|scatter|take|put_?$|one_hot|nll_loss|cross_entropy|margin_loss|unpool|bincount"
)
# These check all their integer operands but the first.
_CHECKS_LATER_INTEGERS = re.compile(r"[gs]etitem|^select$|^assign$|floor_?div|^div|mod_*$|remainder")
_ERRORS = (IndexOutOfRangeError, DivisionByZeroError, torch.linalg.LinAlgError, AssertionError)
_NO_NEXT_INSTRUCTION = (
    "RERAISE",
    "RAISE_VARARGS",
    "JUMP_FORWARD",
    "JUMP_BACKWARD",
    "JUMP_BACKWARD_NO_INTERRUPT",
)


def left_to_python() -> AbstractContextManager[None]:
    return nodes.before_each_op(_checking_handlers)


def can_fail(target: Any, args: Any, kwargs: Any) -> bool:
    """Whether the op refuses some values. Any custom op is assumed to."""
    name = nodes.name_of(target)
    if not checks_only_integers(target):
        return True
    if _CHECKS_LATER_INTEGERS.search(name):
        args = args[1:]
    elif not _CHECKS_INTEGERS.search(name):
        return False
    tensors = nodes.tensors_in((args, kwargs))
    return any(not (tensor.is_floating_point() or tensor.dtype is torch.bool) for tensor in tensors)


def checks_only_integers(target: Any) -> bool:
    """Whether no floating-point value can make the op fail."""
    is_custom = nodes.namespace_of(target) not in (None, "aten", "prims") and target is not recomputation.FLAG
    return not is_custom and not _CHECKS_VALUES.search(nodes.name_of(target))


def handlers_of(tracer: Any) -> Iterator[Instruction]:
    """The first instruction of each `except`, `finally` or `with` around the frame's current instruction."""
    instruction = tracer.current_instruction
    while instruction.exn_tab_entry is not None:
        instruction = instruction.exn_tab_entry.target
        if instruction.opname == "PUSH_EXC_INFO":
            yield instruction


def _checking_handlers(output: Any, target: Any, args: Any, kwargs: Any) -> None:
    tracer = output.current_tx if can_fail(target, args, kwargs) else None
    while tracer is not None:
        is_suppressed = any(_suppresses(tracer, variable) for variable in tracer.stack)
        if is_suppressed or any(_recovers(tracer, start) for start in handlers_of(tracer)):
            graph_breaks.refuse(f"{nodes.name_of(target)} can raise an error that the program catches")
        tracer = tracer.parent


def _suppresses(tracer: Any, variable: Any) -> bool:
    """Whether this entry of the frame's stack belongs to a `contextlib.suppress` of an op's error."""
    if (
        type(variable) is not WithExitFunctionVariable
        or type(getattr(variable.ctx, "cm_obj", 0)) is not suppress
    ):
        return False
    name = ConstantVariable("_exceptions")
    kinds = VariableTracker.build(tracer, getattr).call_function(tracer, [variable.ctx, name], {})
    return not kinds.is_python_constant() or any(map(_takes_an_error, kinds.as_python_constant()))


def _recovers(tracer: Any, start: Instruction) -> bool:
    """Whether some path through the handler takes an op's error and goes on without raising."""
    instructions, pending, seen = tracer.instructions, [start], set()
    while pending:
        instruction = pending.pop()
        if (at := tracer.indexof[instruction]) in seen or instruction.opname == "WITH_EXCEPT_START":
            continue
        seen.add(at)
        if instruction.opname == "POP_EXCEPT":
            return True
        if instruction.target is not None:
            pending.append(instruction.target)
        is_passed_over = instructions[at - 1].opname == "CHECK_EXC_MATCH" and not _matches(tracer, at - 1)
        if instruction.opname not in _NO_NEXT_INSTRUCTION and not is_passed_over:
            pending.append(instructions[at + 1])
    return False


def _matches(tracer: Any, end: int) -> bool:
    """Whether the `except` clause that ends here takes an op's error. A computed type may."""
    start = end
    while tracer.instructions[start - 1].opname in ("LOAD_GLOBAL", "LOAD_ATTR", "BUILD_TUPLE"):
        start -= 1
    if tracer.instructions[start - 1].opname.startswith(("LOAD", "CALL")):
        return True
    kinds: list[Any] = []
    for instruction in tracer.instructions[start:end]:
        if instruction.opname == "LOAD_GLOBAL":
            kinds.append(
                tracer.f_globals.get(instruction.argval, getattr(builtins, instruction.argval, None))
            )
        elif instruction.opname == "LOAD_ATTR" and kinds:
            kinds.append(getattr(kinds.pop(), instruction.argval, None))
    return not kinds or any(map(_takes_an_error, kinds))


def _takes_an_error(kind: Any) -> bool:
    return not isinstance(kind, type) or any(issubclass(error, kind) for error in _ERRORS)
