"""The methods of a compiled module that may never reach its `forward`.

Lightning's steps are compiled as `forward` is. Of any other such method the user is told.
"""

import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves

from fuseline.compiler.capture import frames
from fuseline.compiler.capture.graph_breaks import GraphBreak
from fuseline.compiler.compiled_graph import refusal
from fuseline.compiler.options import Options
from fuseline.compiler.patches.dynamo.lasting import never_capture
from fuseline.diagnostics.report.findings import UNCAPTURED
from fuseline.errors import Unsupported
from fuseline.plan.program import Fallback

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_LOGGERS = ("log", "log_dict")


def lightning_members(cls: type[nn.Module], options: Options) -> dict[str, Any]:
    """What a compiled subclass overrides, if this is a LightningModule.

    Logging would break the graph, so a step only notes what it logs, and that is logged when it returns.
    """
    base = next((base for base in reversed(cls.__mro__) if base.__name__ == "LightningModule"), None)
    if base is None:
        return {}
    logs = _Logs()
    steps = [name for name in _STEPS if getattr(cls, name) is not getattr(base, name)]
    loggers = [name for name in _LOGGERS if getattr(cls, name) is getattr(base, name)]
    return {
        **{name: _step(frames.compile_function(getattr(cls, name), options), logs) for name in steps},
        **{name: _logger(getattr(cls, name), logs) for name in loggers},
    }


class _Logs:
    """Lightning runs one step of a module at a time."""

    def __init__(self) -> None:
        self.calls: list[Any] | None = None  # None outside a step


def _step(compiled: Callable[..., Any], logs: _Logs) -> Callable[..., Any]:
    @functools.wraps(compiled)
    def step(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if logs.calls is not None or is_dynamo_compiling():  # one step calls another
            return compiled(module, *args, **kwargs)
        calls = logs.calls = []
        try:
            result = compiled(module, *args, **kwargs)
        finally:
            logs.calls = None
        for name, arguments, keywords in calls:
            getattr(module, name)(*arguments, **keywords)
        return result

    never_capture(step)
    step.compiled = compiled  # type: ignore[attr-defined]
    return step


def _logger(eager: Callable[..., Any], logs: _Logs) -> Callable[..., Any]:
    name = eager.__name__

    @functools.wraps(eager)
    def log(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if logs.calls is None:
            return eager(module, *args, **kwargs)
        logs.calls.append(
            (name, [_snapshot(x) for x in args], {key: _snapshot(x) for key, x in kwargs.items()})
        )

    return log


def _snapshot(value: Any) -> Any:
    """The step may go on to change what it has logged, as in `loss += penalty`."""
    if isinstance(value, dict):
        return {key: _snapshot(item) for key, item in value.items()}
    return value.clone() if isinstance(value, Tensor) else value


def compiled_steps(cls: type) -> list[Callable[..., Any]]:
    return [step for name in _STEPS if (step := getattr(vars(cls).get(name), "compiled", None))]


class Watch:
    """Tells the user if a method computes with the module's layers while `forward` has never been used."""

    def __init__(self, module: nn.Module, strict: bool) -> None:
        self._subclass, self._strict, self._inside = type(module), strict, threading.local()
        self._names = list(_methods_that_use_layers(module))
        for name in self._names:
            setattr(self._subclass, name, self._watched(name))

    def end(self) -> None:
        names, self._names = self._names, []
        for name in names:
            delattr(self._subclass, name)

    def _watched(self, name: str) -> Callable[..., Any]:
        subclass: Any = self._subclass

        @functools.wraps(getattr(subclass, name))
        def method(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            eager = getattr(super(subclass, module), name)
            if is_dynamo_compiling() or frames.is_running() or vars(self._inside):
                return eager(*args, **kwargs)
            self._inside.name = name
            try:
                result = eager(*args, **kwargs)
            finally:
                del self._inside.name
            gives_tensors = self._names and any(type(leaf) is Tensor for leaf in tree_leaves(result))
            if gives_tensors and name in _methods_that_use_layers(module):
                self._tell(f"{subclass.__name__}.{name}")
            return result

        never_capture(method)
        return method

    def _tell(self, method: str) -> None:
        reason = (
            f"{method} does not call forward, which alone is compiled; pass the method to fuseline.compile"
        )
        fallbacks = [Fallback(UNCAPTURED, reason)]
        if not GraphBreak(fallbacks, self._strict, ()).admit():
            raise Unsupported(refusal("strict", fallbacks))
        warnings.warn(f"{reason}. It ran in PyTorch.", RuntimeWarning, stacklevel=3)


never_capture(Watch.end)


def _methods_that_use_layers(module: nn.Module) -> Iterator[str]:
    """The public methods that name a submodule or a parameter, themselves or through other methods."""
    functions = {
        name: function
        for base in reversed(type(module).__mro__)
        if not base.__module__.startswith("torch.") and "_fuseline_class" not in vars(base)
        for name, function in vars(base).items()
    }
    mentions = {
        name: _names_in(getattr(inspect.unwrap(function), "__code__", function.__code__))
        for name, function in functions.items()
        if isinstance(function, FunctionType) and name != "forward" and not name.startswith("__")
    }
    # A module that is being unpickled has no attributes yet, so any method may turn out to be one.
    found = {*module._modules, *module._parameters} if vars(module) else set(mentions)
    while more := {name for name, names in mentions.items() if name not in found and names & found}:
        found |= more
    return (name for name in mentions if name in found and name[0] != "_" and not hasattr(nn.Module, name))


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(
        *(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    )
