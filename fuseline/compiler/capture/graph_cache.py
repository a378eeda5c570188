"""Whole programs, keyed on what Dynamo captured, so that a warm start skips AOTAutograd and lowering.

A graph has a key only if its text says all that it does: it calls nothing but PyTorch's own
functions, on plain tensors and literals. The key also holds the code of all that these call in turn.
"""

import hashlib
import logging
import marshal
import os
import pickle
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from types import (
    BuiltinFunctionType,
    CodeType,
    EllipsisType,
    FunctionType,
    GetSetDescriptorType,
    MethodDescriptorType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dynamo.source import LocalSource
from torch._functorch import config as aot_config
from torch._guards import Source
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import free_symbols, has_free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from fuseline.compiler import logs
from fuseline.compiler.autograd.aot import Bare
from fuseline.compiler.capture.huggingface import experts
from fuseline.compiler.guards import overridden_kernels
from fuseline.compiler.guards.callees import TRUSTED, Callees, calls_in, is_patch
from fuseline.compiler.options import Options
from fuseline.compiler.rewrites.origins import call_of
from fuseline.runtime.build import cache
from fuseline.runtime.tensor_memory import storage_id
from fuseline.target import Target

_KIND = "graph"
_MOST_IN_MEMORY = 64
LITERALS = (
    *(bool, int, float, complex, str, type(None), EllipsisType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
# Functions of these modules read no state beyond what `settings` lists.
_PLAIN_MODULES = frozenset(
    {
        *("builtins", "math", "_operator"),
        *("torch", "torch.functional", "torch.nn.functional", "torch._tensor", "torch.amp.autocast_mode"),
        *("torch._C", "torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft"),
    }
)
_PLAIN_OPS = ("aten.", "fuseline.grouped_", experts.GROUPED_MM)
_OPS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_NAMED = (type, BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType, GetSetDescriptorType)
# PyTorch's decompositions call into these, whatever the graph names.
_NAMESPACES = (torch, torch.Tensor, torch.nn.functional, torch.special, torch.linalg)

_in_memory: dict[str, bytes] = {}  # oldest first


class OpaqueError(Exception):
    """This part of a graph or of a frame has no description that holds in another process."""


@dataclass(frozen=True)
class Key:
    digest: str
    sizes: tuple[torch.SymInt, ...]  # the graph's symbolic inputs


@dataclass(frozen=True)
class StoredGraph:
    """What a frame's record keeps of its graph."""

    digest: str
    checksum: str  # a program for other sizes may take the same key
    target: str
    calls: tuple[Any, ...]  # the name of a method, or the module and the name of a function
    callees: tuple[str, ...]
    inputs: tuple[Source, ...]
    sizes_in_layouts: tuple[int, ...]

    @staticmethod
    def of(key: Key, captured: GraphModule, target: Target, sizes: Iterable[int]) -> "StoredGraph | None":
        """For a graph that was just found or stored."""
        if (data := _entry(key.digest)) is None:
            return None
        functions = (call for call in calls_in(captured) if not isinstance(call, _OPS))
        named = tuple(call if type(call) is str else (call.__module__, call.__name__) for call in functions)
        callees = _describe_callees(_callees_of(named))
        inputs = tuple(node._dynamo_source for node in captured.graph.find_nodes(op="placeholder"))
        return StoredGraph(key.digest, _checksum(data), repr(target), named, callees, inputs, tuple(sizes))

    def read(self, target: Target) -> tuple[Bare, Callees]:
        """Raises OpaqueError if the program is gone, or if it is not for this process."""
        data, callees = _entry(self.digest), _callees_of(self.calls)
        if data is None or (_checksum(data), repr(target)) != (self.checksum, self.target):
            raise OpaqueError("its program")
        if _describe_callees(callees) != self.callees:
            raise OpaqueError("what its graph calls")
        return pickle.loads(data)[1], callees


def _entry(digest: str) -> bytes | None:
    return _in_memory.get(digest) or cache.read(_KIND, digest)


def _callees_of(calls: Iterable[Any]) -> Callees:
    return Callees.of(call if type(call) is str else getattr(sys.modules[call[0]], call[1]) for call in calls)


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def key_of(
    captured: GraphModule, callees: Callees, options: Options, target: Target, weights: tuple[int, ...]
) -> Key | None:
    """None if the graph cannot be cached safely. Its calls must be tagged."""
    inputs = [node.meta.get("example_value") for node in captured.graph.find_nodes(op="placeholder")]
    sizes = tuple(value for value in inputs if isinstance(value, torch.SymInt))
    try:
        if options.passes or options.verify:
            raise OpaqueError("passes" if options.passes else "checks")
        if overridden_kernels.current():
            raise OpaqueError("overridden kernels")
        numbers = {node: at for at, node in enumerate(captured.graph.nodes)}
        parts = [*_describe_inputs(inputs, sizes), *(_describe_node(node, numbers) for node in numbers)]
        parts += _describe_callees(callees)
    except OpaqueError as error:
        logs.logger("cache").info("graph is not cached, because of its %s", error)
        return None
    lists = [sorted(names) for names in (options.allow_ops, options.deny_ops, options.disable_fusions)]
    return Key(cache.digest(repr(target), repr(settings()), repr(lists), repr(weights), *parts), sizes)


def is_logged() -> bool:
    """Whoever asked to see the stages of compilation needs them to run."""
    return any(logs.logger(topic).isEnabledFor(logging.INFO) for topic in logs.FORMS)


def find(key: Key) -> Bare | None:
    if is_logged():
        return None
    bare = None
    if data := _entry(key.digest):
        guards, stored = pickle.loads(data)
        bare = stored if _replay(guards, key.sizes) else None
    logs.logger("cache").info("graph %s: %s", key.digest[:12], "miss" if bare is None else "hit")
    return bare


def store(key: Key, bare: Bare) -> bool:
    """Tells whether it could."""
    if not bare.program.portable:
        return False
    # Eager never decomposes, so a process with such patches may still use the graphs of others.
    if patch := _patch_under_decompositions():
        logs.logger("cache").info("graph is not stored, because %s is not PyTorch's own", patch)
        return False
    data = _in_memory[key.digest] = pickle.dumps((_guards_on(key.sizes), bare))
    if len(_in_memory) > _MOST_IN_MEMORY:
        del _in_memory[next(iter(_in_memory))]
    cache.write(_KIND, key.digest, data)
    return True


def _patch_under_decompositions() -> str | None:
    members = [member for namespace in _NAMESPACES for member in list(vars(namespace).values())]
    for op, decomposition in list(decomposition_table.items()):
        if getattr(op, "namespace", None) == "aten":
            members += [decomposition, *op.py_kernels.values()]
    patches = (member for member in members if isinstance(member, FunctionType) and is_patch(member))
    return next((patch.__qualname__ for patch in patches), None)


def _guards_on(sizes: tuple[torch.SymInt, ...]) -> str | None:
    """What tracing and lowering assumed about the sizes, as one Python expression.

    PyTorch's own functions for this lose guards. They skip those on a symbol that was later found to equal
    another, and they join the rest without parentheses, so that one `or` excuses all before it.
    """
    if not sizes:
        return None
    shapes: Any = sizes[0].node.shape_env
    symbols = set(free_symbols(sizes))
    guards = [guard for guard in shapes.guards if shapes.replace(guard.expr).free_symbols <= symbols]
    sources = [LocalSource(f"t{position}") for position in range(len(sizes))]
    return " and ".join(f"({test})" for test in shapes.produce_guards(sizes, sources, guards=guards)) or None


def _replay(guards: str | None, sizes: tuple[torch.SymInt, ...]) -> bool:
    """If what the program assumed about the sizes holds, makes Dynamo check it from now on."""
    if guards is None:
        return True
    shapes: Any = sizes[0].node.shape_env
    evaluate = shapes.evaluate_guards_expression
    try:  # plain integers first: evaluating on symbols adds guards, whatever the outcome
        return bool(evaluate(guards, [size.node.hint for size in sizes]) and evaluate(guards, sizes))
    except ArithmeticError:  # the range that keeps a divisor from 0 is only tested after the division
        return False


def settings() -> tuple[object, ...]:
    """The global state that changes which ATen ops a call becomes."""
    cuda = torch.backends.cuda  # its switches govern attention on the CPU too
    return (
        (torch.__version__, torch.version.git_version, sys.version_info[:2]),
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        (torch.get_default_dtype(), torch.get_default_device()),
        [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in ("cpu", "cuda")],
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        (cuda.math_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed()),
        torch._C._get_sdp_priority_order(),
        (torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled),
        (torch.backends.opt_einsum.enabled, torch.backends.opt_einsum.strategy),
        torch.are_deterministic_algorithms_enabled(),
        (torch.is_autocast_cache_enabled(), torch.backends.quantized.engine),
        (aot_config.get_hash(), shape_config.get_hash()),  # type: ignore[attr-defined]
        os.environ.get("TORCH_LINEAR_FLATTEN_3D"),
    )


def _describe_inputs(inputs: list[Any], sizes: tuple[torch.SymInt, ...]) -> list[str]:
    storages: dict[int | None, int] = {}
    descriptions = []
    for value in inputs:
        if isinstance(value, torch.SymInt):
            descriptions.append(str(value))
        elif type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested:
            storage = storages.setdefault(storage_id(value), len(storages))
            layout = (value.shape, value.stride(), value.storage_offset(), storage)
            flags = (value.requires_grad, value.is_conj(), value.is_neg(), value.is_inference())
            descriptions.append(repr((value.dtype, value.device, layout, flags)))
        else:
            raise OpaqueError(f"input of type {type(value).__name__}")
    if not free_symbols(inputs) <= free_symbols(sizes):
        raise OpaqueError("sizes that are not inputs")
    return descriptions


def _describe_node(node: Node, numbers: dict[Node, int]) -> str:
    if node.op in ("get_attr", "call_module"):
        raise OpaqueError(f"attribute {node.target}")
    for value in tree_leaves(node.meta.get("example_value")):
        # Tracing these changes the state of Dynamo in ways that guards do not replay.
        is_sized = isinstance(value, torch.Tensor | torch.SymInt | torch.SymBool)
        if isinstance(value, torch.SymFloat) or (is_sized and has_free_unbacked_symbols(value)):
            raise OpaqueError(f"run-time value {node.name}")
    target = "" if node.op == "placeholder" else _describe_target(node.target)
    return f"{node.op} {target} {_describe_argument((node.args, node.kwargs), numbers)} {call_of(node)}"


def _describe_target(target: Any) -> str:
    if isinstance(target, str):
        if target != "output" and not hasattr(torch.Tensor, target):
            raise OpaqueError(f"method {target}")
        return target
    if isinstance(target, _OPS):
        if str(target).startswith(_PLAIN_OPS):
            return str(target)
    elif (module := getattr(target, "__module__", None)) in _PLAIN_MODULES:
        name = getattr(target, "__name__", "")
        if getattr(sys.modules[module], name, None) is target:
            return f"{module}.{name} {_describe_callee(target)}"
    raise OpaqueError(f"call of {target}")


def _describe_callees(callees: Callees) -> tuple[str, ...]:
    return tuple(f"{lookup} {_describe_callee(lookup.value)}" for lookup in callees.reached)


def digest_of(code: CodeType) -> str:
    # Later formats of marshal depend on reference counts.
    return _checksum(marshal.dumps(_without_slices(code), 2))[:40]


def name_of_builtin(value: Any) -> str:
    """A class or a native function of Python's or PyTorch's, which their versions determine."""
    is_bound = not isinstance(getattr(value, "__self__", None), ModuleType | type | None)
    if isinstance(value, _NAMED) and not is_bound:
        module = getattr(value, "__module__", None) or "torch"
        if module.partition(".")[0] in TRUSTED:
            return f"{module}.{value.__qualname__}"
    raise OpaqueError(f"object of type {type(value).__name__}")


def _describe_callee(value: Any) -> str:
    """A function, or a part of one. One of PyTorch's may have been put in the place of another."""
    if isinstance(value, CodeType):
        return digest_of(value)
    if isinstance(value, FunctionType):
        if is_patch(value):
            raise OpaqueError(f"patch {value.__qualname__}")
        return f"{value.__code__.co_filename} {value.__code__.co_qualname} {value.__code__.co_firstlineno}"
    if isinstance(value, Enum):
        return repr(value)
    if isinstance(value, property):
        return _describe_callee(value.fget)
    if isinstance(value, _NAMED):
        return name_of_builtin(value)
    if isinstance(value, dict | tuple):
        return repr([*map(_describe_callee, value.items() if isinstance(value, dict) else value)])
    return _describe_argument(value, {})


def _without_slices(constant: Any) -> Any:
    """Python 3.14 keeps slices among a code object's constants, and marshal's older formats refuse them."""
    if isinstance(constant, CodeType):
        return constant.replace(co_consts=_without_slices(constant.co_consts))
    if isinstance(constant, slice):
        return b"slice", constant.start, constant.stop, constant.step
    return tuple(map(_without_slices, constant)) if type(constant) is tuple else constant


def _describe_argument(value: Any, numbers: dict[Node, int]) -> str:
    if isinstance(value, Node):
        return f"%{numbers[value]}"
    if type(value) in LITERALS:
        return repr(value)
    if isinstance(value, slice):
        items: Any = (value.start, value.stop, value.step)
    elif isinstance(value, dict):
        items = value.items()
    elif isinstance(value, list | tuple):
        items = value
    else:
        raise OpaqueError(f"argument of type {type(value).__name__}")
    return f"{type(value).__name__}({', '.join(_describe_argument(item, numbers) for item in items)})"
