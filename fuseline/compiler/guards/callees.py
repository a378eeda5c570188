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
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch.fx import GraphModule

from fuseline.compiler.guards import lookups
from fuseline.compiler.guards.lookups import ABSENT, Lookup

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
_MOST_ITEMS = 32  # a longer dictionary is a table, not settings


class Callees:
    """The Python functions that some calls reach, and the look-ups that lead to them, in a fixed order."""

    def __init__(self) -> None:
        self.functions: dict[FunctionType, None] = {}
        self._lookups: dict[tuple[int, str], Lookup] = {}

    @classmethod
    def of(cls, calls: Iterable[Any]) -> "Callees":
        """Each call is a function, or the name of a tensor's method."""
        callees = cls()
        for call in calls:
            (callees._add_method if isinstance(call, str) else callees.add_call)(call)
        return callees

    @property
    def reached(self) -> list[Lookup]:
        return list(self._lookups.values())

    def add_call(self, function: Any) -> None:
        if getattr(function, "__module__", None) == operator.add.__module__:
            for method in _methods_of(function.__name__.rstrip("_")):
                self._add_method(method)
        else:
            self._enter(function, is_direct=True)

    def _add_method(self, name: Any) -> None:
        if callable(getattr(torch.Tensor, name, None)) or name in vars(torch.Tensor):
            self._add(torch.Tensor, name, is_direct=True)

    def _add(self, owner: Any, name: str, is_direct: bool = False) -> None:
        lookup = Lookup(owner, name)
        if (id(owner), name) in self._lookups or not _is_lasting(lookup):
            return
        self._lookups[id(owner), name] = lookup
        self._enter(lookup.value, is_direct)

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
            self._add(cell, "cell_contents", is_own)
        if is_own and not _COMPUTING.fullmatch(str(function.__globals__.get("__name__"))):
            return
        for part in lookups.parts_of(function):
            self._add(function, part.name)
        paths, attributes = _names_in(function.__code__)
        for path in paths:
            (self._follow_in_torch if is_own else self._follow_in_patch)(function, path)
        for name in attributes:
            self._add_method(name)

    def _follow_in_torch(self, function: FunctionType, path: tuple[str, ...]) -> None:
        owner: Any = function.__globals__
        for name in path:
            value = Lookup(owner, name).value
            if callable(value):
                self._add(owner, name, is_direct=True)
            if not isinstance(value, ModuleType) or value.__name__.partition(".")[0] != "torch":
                return
            owner = value

    def _follow_in_patch(self, function: FunctionType, path: tuple[str, ...]) -> None:
        """A user's patch may read settings, so the data on the path is guarded too, not only functions."""
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        root, *rest = path
        lookup = Lookup(cells[root], "cell_contents") if root in cells else Lookup(function.__globals__, root)
        while True:
            self._add(lookup.owner, lookup.name)
            value = lookup.value
            if type(value) is dict and len(value) <= _MOST_ITEMS:
                for key in [key for key in value if isinstance(key, str)]:
                    self._add(value, key)
            if not rest or value is ABSENT or type(value) is dict or isinstance(value, torch.Tensor):
                return
            lookup = Lookup(value, rest.pop(0))

    def guard(self) -> None:
        """From now on, Dynamo compiles the frame again if one of the look-ups changes."""
        if self._lookups:
            install_guard(
                GlobalStateSource().make_guard(functools.partial(guard_unchanged, reached=self.reached))
            )


def calls_in(captured: GraphModule) -> list[Any]:
    graphs = (module.graph for module in captured.modules() if isinstance(module, GraphModule))
    nodes = (node for graph in graphs for node in graph.nodes if node.op in ("call_method", "call_function"))
    calls = (node.args[1] if node.target is getattr else node.target for node in nodes)
    return list({id(call): call for call in calls}.values())


def _is_torchs(function: FunctionType) -> bool:
    return function.__code__.co_filename.startswith(_TORCH_FOLDER)


def is_trusted(code: CodeType) -> bool:
    """Whether it is PyTorch's or Python's own, and so is determined by their versions."""
    file = code.co_filename
    return file.startswith(_TORCH_FOLDER) or (bool(_LIBRARY.search(file)) and "-packages" not in file)


def is_patch(function: FunctionType) -> bool:
    """PyTorch's own functions may be wrapped by decorators of the standard library, or by ours."""
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return not _is_torchs(function) and (package == "torch" or package not in TRUSTED)


def _is_ours(value: Any) -> bool:
    return isinstance(value, FunctionType) and value.__code__.co_filename.startswith(_OUR_FOLDER)


def _is_lasting(lookup: Lookup) -> bool:
    """A bound method is new at each look-up, and a patch of our own ends with the trace."""
    value = lookup.value
    return value is not ABSENT and value is lookup.value and not _is_ours(value)


def guard_unchanged(builder: Any, guard: Any, reached: list[Lookup]) -> None:
    lasting = filter(_is_lasting, reached)
    lookups.guard(builder.guard_manager.root, [(lookup, lookup.value) for lookup in lasting])


def _methods_of(operation: str) -> tuple[str, ...]:
    """An operator may also go to its right operand, and one in place may fall back to the plain one."""
    plain = operation[1:] if operation[1:] in _OPERATORS.values() and operation[0] == "i" else operation
    return f"__{operation}__", f"__{plain}__", f"__{_MIRRORED.get(plain, f'r{plain}')}__"


@functools.lru_cache(maxsize=1 << 10)
def _names_in(code: CodeType) -> tuple[tuple[tuple[str, ...], ...], tuple[str, ...]]:
    """The code's dotted names that start at a global or a closure, and the other attributes it reads."""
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
