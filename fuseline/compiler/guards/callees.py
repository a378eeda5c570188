"""What the nodes of a captured graph run in Python, which Dynamo neither records nor guards.

A node names `F.multi_head_attention_forward`, but not the attention that this calls, which users patch.
So the names in each function's code are followed to the functions and methods that they stand for now.
"""

import dis
import functools
import operator
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch._dynamo.guards import GuardManagerType, install_guard
from torch._dynamo.source import GlobalStateSource
from torch.fx import GraphModule

TRUSTED = frozenset({"torch", "fuseline", "typing_extensions", *sys.stdlib_module_names})

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_OUR_FOLDER = f"{Path(__file__).parents[2]}{os.sep}"
_LIBRARY = re.compile(f"(site|dist)-packages|^<frozen|^{re.escape(os.path.dirname(os.__file__))}")
# The rest of PyTorch's Python checks arguments, or serves tensor subclasses and tracers.
_COMPUTING = re.compile(r"torch(\.(functional|_tensor|_lowrank|_linalg_utils|masked\..*|nn\..*))?")
_OPERATORS = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow"},
    **{"@": "matmul", "&": "and", "|": "or", "^": "xor", "<<": "lshift", ">>": "rshift"},
    **{"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne", "[]": "getitem"},
    **{"UNARY_NEGATIVE": "neg", "UNARY_INVERT": "invert", "BINARY_SUBSCR": "getitem"},
    **{"BINARY_SLICE": "getitem", "STORE_SUBSCR": "setitem", "STORE_SLICE": "setitem"},
}
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
_LITERALS = (int, float, str)
_MOST_ITEMS = 32  # a longer dictionary is a table, not settings
_ABSENT = object()


@dataclass(frozen=True, eq=False)
class Binding:
    """An item of a dictionary, or an attribute of anything else."""

    owner: Any
    name: str

    @property
    def value(self) -> Any:
        if type(self.owner) is dict:
            return self.owner.get(self.name, _ABSENT)
        with suppress(Exception):  # a property or an empty cell may raise anything
            return getattr(self.owner, self.name)
        return _ABSENT

    def __str__(self) -> str:
        owner = (
            self.owner.get("__name__") if type(self.owner) is dict else getattr(self.owner, "__name__", None)
        )
        return f"{owner or type(self.owner).__name__}.{self.name}"


class Callees:
    """The Python functions that some calls reach, and the bindings that lead to them, in a fixed order."""

    def __init__(self) -> None:
        self.functions: dict[FunctionType, None] = {}
        self._bindings: dict[tuple[int, str], Binding] = {}

    @classmethod
    def of(cls, captured: GraphModule) -> "Callees":
        callees = cls()
        graphs = (module.graph for module in captured.modules() if isinstance(module, GraphModule))
        for node in (node for graph in graphs for node in graph.nodes):
            if node.op == "call_method":
                callees._add_method(node.target)
            elif node.target is getattr:
                callees._add_method(node.args[1])
            elif node.op == "call_function":
                callees.add_call(node.target)
        return callees

    @property
    def bindings(self) -> list[Binding]:
        return list(self._bindings.values())

    def add_call(self, function: Any) -> None:
        if getattr(function, "__module__", None) == operator.add.__module__:
            for method in _methods_of(function.__name__.rstrip("_")):
                self._add_method(method)
        else:
            self._enter(function, is_direct=True)

    def _add_method(self, name: Any) -> None:
        if callable(getattr(torch.Tensor, name, None)) or name in vars(torch.Tensor):
            self._bind(torch.Tensor, name, is_direct=True)

    def _bind(self, owner: Any, name: str, is_direct: bool = False) -> None:
        binding = Binding(owner, name)
        if (id(owner), name) in self._bindings or not _is_lasting(binding):
            return
        self._bindings[id(owner), name] = binding
        self._enter(binding.value, is_direct)

    def _enter(self, function: Any, is_direct: bool) -> None:
        """Another library's function counts if PyTorch calls it directly. Its own callees do not."""
        if isinstance(function, functools.partial | MethodType):
            self._enter(function.__func__ if isinstance(function, MethodType) else function.func, is_direct)
        if not isinstance(function, FunctionType) or function in self.functions or _is_ours(function):
            return
        is_own = _is_torchs(function)
        if not (is_own or is_direct) and _LIBRARY.search(function.__code__.co_filename):
            return
        self.functions[function] = None
        for cell in function.__closure__ or ():
            self._bind(cell, "cell_contents", is_own)
        if is_own and not _COMPUTING.fullmatch(str(function.__globals__.get("__name__"))):
            return
        for part in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, part) is not None:
                self._bind(function, part)
        paths, attributes = _names_in(function.__code__)
        for path in paths:
            (self._follow_in_torch if is_own else self._follow_in_patch)(function, path)
        for name in attributes:
            self._add_method(name)

    def _follow_in_torch(self, function: FunctionType, path: tuple[str, ...]) -> None:
        owner: Any = function.__globals__
        for name in path:
            value = Binding(owner, name).value
            if callable(value):
                self._bind(owner, name, is_direct=True)
            if not isinstance(value, ModuleType) or value.__name__.partition(".")[0] != "torch":
                return
            owner = value

    def _follow_in_patch(self, function: FunctionType, path: tuple[str, ...]) -> None:
        """A patch may read switches too, so its data counts as well."""
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        root, *rest = path
        binding = (
            Binding(cells[root], "cell_contents") if root in cells else Binding(function.__globals__, root)
        )
        while True:
            self._bind(binding.owner, binding.name)
            value = binding.value
            if type(value) is dict and len(value) <= _MOST_ITEMS:
                for key in [key for key in value if isinstance(key, str)]:
                    self._bind(value, key)
            if not rest or value is _ABSENT or type(value) is dict or isinstance(value, torch.Tensor):
                return
            binding = Binding(value, rest.pop(0))

    def guard(self) -> None:
        """From now on, Dynamo compiles the frame again if one of the bindings changes."""
        if self._bindings:
            install_guard(
                GlobalStateSource().make_guard(functools.partial(_guard_bindings, bindings=self.bindings))
            )


def _is_torchs(function: FunctionType) -> bool:
    return function.__code__.co_filename.startswith(_TORCH_FOLDER)


def is_patch(function: FunctionType) -> bool:
    """PyTorch's own functions may be wrapped by decorators of the standard library, or by ours."""
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return not _is_torchs(function) and (package == "torch" or package not in TRUSTED)


def _is_ours(value: Any) -> bool:
    return isinstance(value, FunctionType) and value.__code__.co_filename.startswith(_OUR_FOLDER)


def _is_lasting(binding: Binding) -> bool:
    """A bound method is new at each look-up, and a patch of our own ends with the trace."""
    value = binding.value
    return value is not _ABSENT and value is binding.value and not _is_ours(value)


def _guard_bindings(builder: Any, guard: Any, bindings: list[Binding]) -> None:
    """One comparison for each, in Dynamo's C++ tree of guards."""
    kind = GuardManagerType.GUARD_MANAGER
    bindings = list(filter(_is_lasting, bindings))
    # Holding the values keeps their addresses from being reused.
    held: dict[Any, Any] = {id(binding.owner): binding.owner for binding in bindings}
    held[object()] = [binding.value for binding in bindings]
    root = builder.guard_manager.root.globals_dict_manager(held, "callees", held, kind)
    for binding in bindings:
        value, owner = binding.value, root.dict_getitem_manager(id(binding.owner), "callees", None, kind)
        reach = owner.dict_getitem_manager if type(binding.owner) is dict else owner.getattr_manager
        manager, claim = reach(binding.name, str(binding), None, kind), [f"{binding} is as it was"]
        if type(value) in _LITERALS and value == value:
            manager.add_equals_match_guard(value, claim, None)
        else:
            manager.add_id_match_guard(id(value), claim, None)


def _methods_of(operation: str) -> tuple[str, ...]:
    """An operator may also go to its right operand, and one in place may fall back to the plain one."""
    plain = operation[1:] if operation[1:] in _OPERATORS.values() and operation[0] == "i" else operation
    return f"__{operation}__", f"__{plain}__", f"__{_MIRRORED.get(plain, f'r{plain}')}__"


@functools.lru_cache(maxsize=1 << 10)
def _names_in(code: CodeType) -> tuple[tuple[tuple[str, ...], ...], tuple[str, ...]]:
    """Its dotted names that start outside it, and the attributes and operators of any other value."""
    paths: list[list[str]] = []
    attributes: list[str] = []
    is_in_path = False
    for instruction in _instructions(code):
        kind, name = instruction.opname, instruction.argval
        if kind == "LOAD_GLOBAL" or (kind == "LOAD_DEREF" and name in code.co_freevars):
            paths.append([name])
            is_in_path = True
        elif kind in ("LOAD_ATTR", "LOAD_METHOD"):
            if is_in_path:
                paths[-1].append(name)
            if not is_in_path or paths[-1][0] not in ("torch", "_VF", "_C"):
                attributes.append(name)
        elif kind != "EXTENDED_ARG":
            is_in_path = False
            attributes += _methods_for(instruction)
    return tuple(dict.fromkeys(map(tuple, paths))), tuple(dict.fromkeys(attributes))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _methods_for(instruction: dis.Instruction) -> tuple[str, ...]:
    kind = instruction.opname
    sign = (
        instruction.argval if kind == "COMPARE_OP" else instruction.argrepr if kind == "BINARY_OP" else kind
    )
    if sign in _OPERATORS:
        return _methods_of(_OPERATORS[sign])
    return _methods_of(f"i{_OPERATORS[sign[:-1]]}") if kind == "BINARY_OP" and sign[:-1] in _OPERATORS else ()
