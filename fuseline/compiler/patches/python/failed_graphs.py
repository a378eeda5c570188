"""When a graph raises, its frame runs again in Python, from the start.

Dynamo applies a frame's side effects after its graph, so a graph that raises has left them all out, and no
`finally` or `__exit__` has run. Running again does what eager does, up to the op that fails:

    saved = snapshot(the tensors that the graph writes)
    try:
        results = graph(...)
    except BaseException as error:
        return rerun(error, saved, the frame's arguments and cells)
"""

import copy
import inspect
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
from torch._dynamo import disable
from torch._dynamo.bytecode_transformation import InstructionExnTabEntry, create_instruction
from torch._dynamo.codegen import PyCodegen
from torch.fx import GraphModule, Node

from fuseline.compiler.patches.python import caught_errors, nodes
from fuseline.compiler.patches.replacing import wrapped
from fuseline.errors import DivisionByZeroError, Error, IndexOutOfRangeError, InvalidValueError

# Each call copies the tensors that its graph writes: counters and statistics, but no key-value cache.
_LARGEST_SAVED_TENSOR = 4096
# Others are signals, such as the one with which a checkpoint ends its recomputation.
_OPS_ERRORS = (RuntimeError, ValueError, LookupError, ArithmeticError, AssertionError, TypeError)
_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS

_Snapshot = list[tuple[torch.Tensor, torch.Tensor]] | None


def run_again_in_python() -> AbstractContextManager[None]:
    return wrapped(PyCodegen, "make_call_generated_code", _with_a_handler)


@dataclass(frozen=True)
class _Frame:
    code: CodeType  # takes all its arguments by position
    scope: dict[str, Any]
    has_handlers: bool

    def rerun(self, error: BaseException, saved: _Snapshot, args: Any, cells: tuple[CellType, ...]) -> Any:
        if saved is None or not _is_an_ops_error(error):
            raise error
        for tensor, before in saved:
            tensor.data.copy_(before)
        try:
            result = FunctionType(self.code, self.scope, closure=cells)(*args)
        except Exception as eagers_error:
            if not isinstance(error, type(eagers_error)):
                raise
        else:
            if self.has_handlers:
                return result
        raise error


def _is_an_ops_error(error: BaseException) -> bool:
    if isinstance(error, Error):
        return isinstance(error, IndexOutOfRangeError | DivisionByZeroError | InvalidValueError)
    return isinstance(error, _OPS_ERRORS) and not isinstance(error, torch.OutOfMemoryError)


@disable
def _snapshot(*tensors: torch.Tensor) -> _Snapshot:
    if any(tensor.numel() > _LARGEST_SAVED_TENSOR for tensor in tensors):
        return None
    return [(tensor, tensor.detach().clone()) for tensor in tensors]


def _with_a_handler(call_graph: Any, codegen: Any, name: str) -> None:
    output, written = codegen.tx.output, _inputs_to_save(codegen.tx.output)
    if written is None:
        return call_graph(codegen, name)
    error, saved = output.new_var("error"), output.new_var("saved")
    if written:
        _load_function(codegen, _snapshot)
        for node in written:
            codegen.call_reconstruct(node.meta["grapharg"])
        codegen.call_function(len(written), False)
    else:
        codegen.append_output(codegen.create_load_const(()))
    codegen.store(saved)

    start = len(codegen.get_instructions())
    call_graph(codegen, name)
    call = codegen.get_instructions()[start:]
    handler, end = codegen.create_store(error), create_instruction("NOP")
    entry = InstructionExnTabEntry(call[0], call[-1], handler, 0, False)
    for instruction in call:
        instruction.exn_tab_entry = copy.copy(entry)
    codegen.extend_output([create_instruction("JUMP_FORWARD", target=end), handler])
    _return_rerun(codegen, error, saved)
    codegen.append_output(end)


def _return_rerun(codegen: Any, error: str, saved: str) -> None:
    output, code = codegen.tx.output, codegen.tx.f_code
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _VARIADIC).bit_count()
    positional = code.replace(co_argcount=count, co_kwonlyargcount=0, co_flags=code.co_flags & ~_VARIADIC)
    has_handlers = any(traced.co_exceptiontable for traced in output.tracing_context.traced_code)
    rerun = disable(_Frame(positional, codegen.tx.f_globals, has_handlers).rerun)
    _load_function(codegen, rerun)
    codegen.extend_output([codegen.create_load(error), codegen.create_load(saved)])
    for name in code.co_varnames[:count]:
        load = codegen.create_load_deref if name in code.co_cellvars else codegen.create_load
        codegen.append_output(load(name))
    codegen.append_output(create_instruction("BUILD_TUPLE", arg=count))
    codegen.extend_output([codegen.create_load_closure(name) for name in code.co_freevars])
    codegen.append_output(create_instruction("BUILD_TUPLE", arg=len(code.co_freevars)))
    codegen.call_function(4, False)
    codegen.append_output(create_instruction("RETURN_VALUE"))


def _load_function(codegen: Any, function: Any) -> None:
    name = codegen.tx.output.install_global(f"__{function.__name__}", function)
    codegen.extend_output(codegen.load_function_name(name, True))


def _inputs_to_save(output: Any) -> list[Node] | None:
    """The inputs that the graph writes, or None if running again would do harm or cost too much."""
    subgraphs = [module.graph for module in output.nn_modules.values() if isinstance(module, GraphModule)]
    ops = [node for graph in (output.graph, *subgraphs) for node in graph.nodes if node.op.startswith("call")]
    inputs = output.graph.find_nodes(op="placeholder")
    # On a GPU, eager's bad index ends the process's use of the device. Other processes expect one collective.
    if not all(tensor.is_cpu for tensor in nodes.tensors_in(inputs)):
        return None
    if any("c10d" in (nodes.namespace_of(op.target) or "") for op in ops):
        return None
    unseen = {node for op in ops if _writes_unseen(op) for node in op.all_input_nodes}
    written = [
        node for node in inputs if nodes.write_count(node) or (node in unseen and nodes.tensors_in(node))
    ]
    if written and not any(caught_errors.can_fail(op.target, op.args, op.kwargs) for op in ops):
        return None
    sizes = [tensor.numel() for tensor in nodes.tensors_in(written)]
    return None if any(type(size) is int and size > _LARGEST_SAVED_TENSOR for size in sizes) else written


def _writes_unseen(op: Node) -> bool:
    """Version counters miss running statistics, and writes through `.data`."""
    name = nodes.name_of(op.target)
    if name in ("batch_norm", "instance_norm"):
        return any(argument is True for argument in (*op.args, *op.kwargs.values()))
    return name == "_get_data_attr"
