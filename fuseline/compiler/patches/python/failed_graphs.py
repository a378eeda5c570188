"""When a graph raises, its frame runs again in Python, from the start.

Dynamo applies a frame's side effects after its graph, so a graph that raises has left them all out, and no
`finally` or `__exit__` has run. Running again does what eager does, up to the op that fails:

    try:
        results = graph(...)
    except BaseException as error:
        return rerun(error, the frame's arguments and cells)

A compiled graph makes no write that spoils this: see `lowering/passes/updates.py`. A graph that runs in
PyTorch has its writes undone.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
from torch._dynamo import disable
from torch._dynamo.bytecode_transformation import InstructionExnTabEntry, create_instruction
from torch._dynamo.codegen import PyCodegen
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from fuseline.compiler.patches.python import collectives, nodes, random_draws
from fuseline.compiler.patches.replacing import wrapped
from fuseline.errors import DivisionByZeroError, Error, IndexOutOfRangeError, InvalidValueError

# Other exceptions are signals, such as the one with which a checkpoint ends its recomputation.
_OPS_ERRORS = (RuntimeError, ValueError, LookupError, ArithmeticError, AssertionError, TypeError)
_CHECKPOINT = torch.ops.higher_order.tag_activation_checkpoint
_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


@contextmanager
def run_again_in_python() -> Iterator[None]:
    with (
        nodes.before_compiling(_marking_written_inputs),
        wrapped(PyCodegen, "make_call_generated_code", _with_a_handler),
    ):
        yield


def undoing_writes(captured: GraphModule) -> Callable[..., Any]:
    """Runs Dynamo's graph in PyTorch. If an op raises, the inputs get their old elements back."""
    captured = _with_eager_checkpoints(captured)
    inputs = captured.graph.find_nodes(op="placeholder")
    written = [position for position, node in enumerate(inputs) if node.meta.get("is_undone_on_error")]

    def run(*inputs: Any) -> Any:
        saved = [(inputs[position].data, inputs[position].detach().clone()) for position in written]
        try:
            return captured.forward(*inputs)
        except Exception as error:
            for tensor, before in saved if _is_an_ops_error(error) else ():
                tensor.copy_(before)
            raise

    return run if written else captured.forward


def _with_eager_checkpoints(module: GraphModule) -> GraphModule:
    """Dynamo's op for a checkpoint is meant for tracing: in the backward pass it would draw new numbers."""
    parts = [part for part in module.modules() if isinstance(part, GraphModule)]
    if not any(part.graph.find_nodes(op="call_function", target=_CHECKPOINT) for part in parts):
        return module
    twin = GraphModule(module, copy.deepcopy(module.graph))
    for node in twin.graph.find_nodes(op="call_function", target=_CHECKPOINT):
        with twin.graph.inserting_before(node):
            settings = {"preserve_rng_state": node.kwargs.get("preserve_rng_state", True)}
            call = twin.graph.call_function(checkpoint, node.args, {**settings, "use_reentrant": False})
        node.replace_all_uses_with(call)
        twin.graph.erase_node(node)
    for name, part in list(twin.named_children()):
        if isinstance(part, GraphModule):
            setattr(twin, name, _with_eager_checkpoints(part))
    twin.recompile()
    return twin


class LeftToPythonError(Exception):
    """A graph that has done nothing yet asks for its frame to run in Python."""


@dataclass(frozen=True)
class Frame:
    code: CodeType  # takes all its arguments by position
    scope: dict[str, Any]
    has_handlers: bool
    has_draws: bool

    def rerun(self, error: BaseException, args: Any, cells: tuple[CellType, ...]) -> Any:
        run = FunctionType(self.code, self.scope, closure=cells)
        if isinstance(error, LeftToPythonError):
            return run(*args)
        if not _is_an_ops_error(error):
            raise error
        if self.has_draws:
            random_draws.rewind()
        try:
            result = run(*args)
        except Exception as eagers_error:
            if not isinstance(error, type(eagers_error)):
                raise
        else:
            # A loop divides by zero to say that an integer of Python's has outgrown 64 bits.
            if self.has_handlers or isinstance(error, DivisionByZeroError):
                return result
        raise error


def _is_an_ops_error(error: BaseException) -> bool:
    if isinstance(error, Error):
        return isinstance(error, IndexOutOfRangeError | DivisionByZeroError | InvalidValueError)
    return isinstance(error, _OPS_ERRORS) and not isinstance(error, torch.OutOfMemoryError)


def _with_a_handler(call_graph: Any, codegen: Any, name: str) -> None:
    if collectives.are_in(codegen.tx.output):
        return call_graph(codegen, name)
    error = codegen.tx.output.new_var("error")
    start = len(codegen.get_instructions())
    call_graph(codegen, name)
    call = codegen.get_instructions()[start:]
    handler, end = codegen.create_store(error), create_instruction("NOP")
    entry = InstructionExnTabEntry(call[0], call[-1], handler, 0, False)
    for instruction in call:
        instruction.exn_tab_entry = copy.copy(entry)
    codegen.extend_output([create_instruction("JUMP_FORWARD", target=end), handler])
    _return_rerun(codegen, error)
    codegen.append_output(end)


def rerunner(
    code: CodeType, scope: dict[str, Any], has_handlers: bool, has_draws: bool
) -> Callable[..., Any]:
    return disable(Frame(by_position(code), scope, has_handlers, has_draws).rerun)


def by_position(code: CodeType) -> CodeType:
    """The same code, but it takes each of its arguments by position, `*args` and `**kwargs` too."""
    count = _argument_count(code)
    return code.replace(co_argcount=count, co_kwonlyargcount=0, co_flags=code.co_flags & ~_VARIADIC)


def load_frame(codegen: Any) -> None:
    """Pushes a tuple of the frame's arguments, and one of its cells."""
    code = codegen.tx.f_code
    count = _argument_count(code)
    for name in code.co_varnames[:count]:
        load = codegen.create_load_deref if name in code.co_cellvars else codegen.create_load
        codegen.append_output(load(name))
    codegen.append_output(create_instruction("BUILD_TUPLE", arg=count))
    codegen.extend_output([codegen.create_load_closure(name) for name in code.co_freevars])
    codegen.append_output(create_instruction("BUILD_TUPLE", arg=len(code.co_freevars)))


def _argument_count(code: CodeType) -> int:
    return code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _VARIADIC).bit_count()


def _return_rerun(codegen: Any, error: str) -> None:
    output, code = codegen.tx.output, codegen.tx.f_code
    has_handlers = any(traced.co_exceptiontable for traced in output.tracing_context.traced_code)
    # Tracing assumes more of a size from data than eager does, such as that it does not broadcast.
    has_handlers |= bool(output.shape_env.deferred_runtime_asserts or output.shape_env.size_like)
    rerun = rerunner(code, codegen.tx.f_globals, has_handlers, bool(output.random_calls))
    codegen.extend_output(codegen.load_function_name(output.install_global("__rerun", rerun), True))
    codegen.append_output(codegen.create_load(error))
    load_frame(codegen)
    codegen.call_function(3, False)
    codegen.append_output(create_instruction("RETURN_VALUE"))


def _marking_written_inputs(output: Any, results: list[Node]) -> None:
    if not collectives.are_in(output):
        for node in nodes.written_inputs(output):
            node.meta["is_undone_on_error"] = True
