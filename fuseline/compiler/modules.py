"""Compiled modules that can stand in for the original anywhere.

A compiled module is an instance of a new subclass, which differs only in `forward` and in what
`methods.py` and `generation.py` add, and it has the very same `__dict__` as the original.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, ClassVar, SupportsIndex

from torch import nn
from torch.compiler import is_dynamo_compiling

from fuseline.compiler import methods
from fuseline.compiler.capture import frames
from fuseline.compiler.capture.graphs import Backend
from fuseline.compiler.capture.huggingface import generation
from fuseline.compiler.options import Options, is_disabled
from fuseline.compiler.patches.dynamo.lasting import never_capture
from fuseline.errors import Error

_STORED_FORMAT = 1


class _CompiledModule:
    """The first base of each compiled subclass."""

    _fuseline_class: ClassVar[type[nn.Module]]
    _fuseline_options: ClassVar[Options]

    def __init_subclass__(cls) -> None:
        """Skips the original class's `__init_subclass__`, which might register the subclass as a model."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if "_fuseline_class" not in vars(type(self)):  # the user's own subclass of a compiled class
            return super().__reduce_ex__(protocol)
        eager: Any = _sharing_state(self, self._fuseline_class)
        create, arguments, *state = eager.__reduce_ex__(protocol)
        stored = (_STORED_FORMAT, self._fuseline_options.arguments(), create, arguments)
        return (restore_module, stored, *state)


class _Forward:
    """The `forward` of a compiled subclass. Unlike a function, it also wins over an instance's own."""

    def __init__(self, cls: type[nn.Module], options: Options) -> None:
        is_method = isinstance(inspect.getattr_static(cls, "forward"), FunctionType)
        self.cls = cls
        self.watch: methods.Watch | None = None  # until `forward` is first used
        self.eager: Any = cls.forward if is_method else None
        self.compiled = frames.compile_function(cls.forward, options)
        self.call_compiled = frames.compile_function(_call, options)

    def __set_name__(self, owner: type, name: str) -> None:
        self.owner: Any = owner

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self.compiled
        if not is_dynamo_compiling() and (watch := self.watch) is not None:
            self.watch = None
            watch.end()
        if "parametrizations" in module._modules and not is_dynamo_compiling():
            _follow_parametrizations(module)
        if "forward" in module.__dict__:
            own = module.__dict__["forward"]
        elif self.cls.forward is not self.eager:  # the class has been patched, or its forward is no function
            own = super(self.owner, module).forward  # type: ignore[misc]
        else:
            return (
                functools.partial(self.eager, module)
                if is_dynamo_compiling()
                else MethodType(self.compiled, module)
            )
        if is_dynamo_compiling():
            return own
        return functools.update_wrapper(functools.partial(self.call_compiled, module, own), own, updated=())

    def __set__(self, module: nn.Module, forward: Any) -> None:
        module.__dict__["forward"] = forward

    def __delete__(self, module: nn.Module) -> None:
        if module.__dict__.pop("forward", None) is None:
            raise AttributeError("forward")


def _follow_parametrizations(module: Any) -> None:
    """`weight_norm(original)` and its like add a property to the original's class, which is not ours."""
    for name in module._modules["parametrizations"]:
        if not hasattr(type(module), name):
            setattr(type(module), name, _parametrized(name))


def _parametrized(name: str) -> property:
    def value(module: Any) -> Any:
        if name in module._modules.get("parametrizations", ()):
            return module.parametrizations[name]()
        return nn.Module.__getattr__(module, name)

    return property(value, lambda module, new: module.parametrizations[name].right_inverse(new))


def _run_wrapped_module(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo cannot enter DistributedDataParallel's forward, and would not start at a Sequential's."""
    forward = inspect.getattr_static(type(wrapper), "forward")
    return forward.call_compiled(wrapper.module, wrapper.module, *args, **kwargs)


never_capture(_run_wrapped_module)
never_capture(_Forward.__get__)
never_capture(_follow_parametrizations)


def compile_module(module: nn.Module, options: Options) -> nn.Module:
    cls = _compiled_subclass(type(module), options)
    compiled, forward = _sharing_state(module, cls), vars(cls)["forward"]
    steps = methods.compiled_steps(cls)
    for function in (forward.compiled, forward.call_compiled, *steps):
        frames.release_with(compiled, function)
    if not steps:
        forward.watch = methods.Watch(compiled, options.strict)
    return compiled


def compile_class(cls: type[nn.Module], options: Options) -> type[nn.Module]:
    # A class that already has its name is in use: it must stay eager, as a module does.
    if getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls:
        return _compiled_subclass(cls, options)
    # A class that is being decorated must stay the same class, for `super(Name, self)` and for pickle.
    cls.forward = _compiled_forward(cls, options)
    return cls


def restore_module(version: int, *stored: Any) -> nn.Module:
    """Saved modules name this function: it must keep its import path and read every earlier format."""
    if version != _STORED_FORMAT:
        raise Error(f"This module was saved in format {version}, by a newer Fuseline: upgrade to load it.")
    options, create, arguments = stored
    module = create(*arguments)
    return module if is_disabled() else compile_module(module, Options.parse(**options))


def runs_compiled(model: Any) -> bool:
    """Whether calling it reaches compiled code as it is."""
    if isinstance(model, _CompiledModule) or isinstance(getattr(model, "__self__", None), _CompiledModule):
        return True
    function = model.forward if isinstance(model, nn.Module) else model
    function = function.func if isinstance(function, functools.partial) else function
    return frames.is_compiled(inspect.unwrap(function, stop=frames.is_compiled))


def backends_of(model: Any) -> list[Backend]:
    """The back ends behind a result of `fuseline.compile`. Anything else has none."""
    forward = inspect.getattr_static(type(model), "forward", model)
    functions: tuple[Any, ...] = (
        (forward.compiled, forward.call_compiled) if isinstance(forward, _Forward) else (forward,)
    )
    functions = (*functions, *methods.compiled_steps(type(model)))
    return [backend for function in functions if (backend := frames.backend_of(function))]


def _compiled_subclass(cls: type[nn.Module], options: Options) -> type[nn.Module]:
    if "_fuseline_class" in vars(cls):  # compiling again replaces the options
        cls = vars(cls)["_fuseline_class"]
    members: dict[str, Any] = {
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
        "_fuseline_class": cls,
        "_fuseline_options": options,
        "forward": _Forward(cls, options),
        **methods.lightning_members(cls, options),
    }
    if issubclass(cls, nn.parallel.DistributedDataParallel):
        members["_run_ddp_forward"] = _run_wrapped_module
    # A lazy module changes its class on its first call.
    if (final_class := getattr(cls, "cls_to_become", None)) is not None:
        members["cls_to_become"] = _compiled_subclass(final_class, options)
    if hasattr(cls, "__deepcopy__"):  # such as GraphModule: it would bypass __reduce_ex__
        members["__deepcopy__"] = _copy_eager_and_compile
    if issubclass(cls, _CompiledModule):
        return type(cls.__name__, (cls,), members)
    added = generation.bases_for(cls, functools.partial(_compiled_part, options))
    return type(cls.__name__, (_CompiledModule, *added, cls), members)


def _compiled_part(options: Options, part: nn.Module) -> nn.Module:
    return part if runs_compiled(part) else compile_module(part, options)


def _copy_eager_and_compile(module: _CompiledModule, memo: dict[int, Any]) -> nn.Module:
    eager = copy.deepcopy(_sharing_state(module, module._fuseline_class), memo)
    return compile_module(eager, module._fuseline_options)


def _compiled_forward(cls: type[nn.Module], options: Options) -> Any:
    """The class's `forward`, compiled, as the same kind of method."""
    stored = inspect.getattr_static(cls, "forward")
    if isinstance(stored, staticmethod | classmethod):
        return type(stored)(frames.compile_function(stored.__func__, options))
    if not callable(cls.forward):
        raise Error(f"The forward of {cls.__name__} is no function: compile an instance, not the class.")
    compiled = frames.compile_function(cls.forward, options)
    return compiled if hasattr(type(stored), "__get__") else staticmethod(compiled)


def _sharing_state(module: Any, cls: type[nn.Module]) -> nn.Module:
    twin = object.__new__(cls)
    object.__setattr__(twin, "__dict__", module.__dict__)
    return twin


def _call(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`module` is there to tell capture which model this is."""
    return forward(*args, **kwargs)
