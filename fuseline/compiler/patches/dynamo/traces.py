"""Tells the frame cache of a trace: of its guards, and of what it took from the process without a guard."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any, Protocol

import torch
from torch._dynamo import convert_frame
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import (
    TorchInGraphFunctionVariable,
    UserDefinedObjectVariable,
    VariableTracker,
    functions,
)
from torch._dynamo.variables.torch import constant_fold_functions
from torch._guards import Source

from fuseline.compiler.patches.python import set_order
from fuseline.compiler.patches.replacing import wrapped

# These follow from their arguments, and from settings that are part of a record's key.
_REPEATABLE = (
    *(torch._assert, torch.is_complex, torch.is_floating_point, torch.promote_types),
    *(torch.get_autocast_dtype, torch.is_autocast_enabled, torch.nn.functional._Reduction.get_enum),  # type: ignore[attr-defined]
)
_CONSTANT_BUILTINS = ("NotImplemented", "Ellipsis", "__debug__")


class Observer(Protocol):
    def note_folded(self, function: Any) -> None: ...
    def note_address(self, address: int, source: Source | None) -> None: ...
    def note_unrepeatable(self, what: str) -> None: ...
    def note_guarded(self, code: CodeType, output: Any) -> None: ...


@contextmanager
def observed(observer: Observer | None) -> Iterator[None]:
    if observer is None:
        yield
        return

    def call(trace: Any, variable: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        function = variable.value
        is_distributed = str(getattr(function, "__module__", "")).startswith("torch.distributed")
        if function in constant_fold_functions and not args and not kwargs:
            observer.note_folded(function)
        elif is_distributed or (function in constant_fold_functions and function not in _REPEATABLE):
            observer.note_unrepeatable(f"call of {function.__name__}")
        return trace(variable, tracer, args, kwargs)

    def address_of(get_id: Any, variable: Any, tracer: Any) -> int | None:
        if (address := get_id(variable, tracer)) is not None:
            # Dynamo guards on each attribute that it reads of such an object.
            is_guarded = isinstance(variable, UserDefinedObjectVariable)
            observer.note_address(address, variable.source if is_guarded else None)
        return address

    def assume_constant(invoke: Any, *args: Any, **kwargs: Any) -> Any:
        observer.note_unrepeatable("result that is assumed to be constant")
        return invoke(*args, **kwargs)

    def load_builtin(load: Any, tracer: Any, name: str) -> Any:
        if not callable(tracer.f_builtins.get(name)) and name not in _CONSTANT_BUILTINS:
            observer.note_unrepeatable(f"look-up of {name} among the builtins")
        return load(tracer, name)

    def note_walk(items: Any) -> None:
        """The order of a set follows from hashes, and only those of numbers are the same in every process."""
        if any(key.vt.python_type() is not int for key in items.items):
            observer.note_unrepeatable("loop over a set")

    def build_guards(build: Any, code: CodeType, output: Any, *args: Any, **kwargs: Any) -> Any:
        built = build(code, output, *args, **kwargs)
        observer.note_guarded(code, output)
        return built

    with (
        wrapped(TorchInGraphFunctionVariable, "call_function", call),
        wrapped(VariableTracker, "get_id", address_of),
        wrapped(functions, "invoke_and_store_as_constant", assume_constant),
        set_order.before_walks(note_walk),
        wrapped(InstructionTranslatorBase, "load_builtin_from_argval", load_builtin),
        wrapped(convert_frame, "CheckFunctionManager", build_guards),
    ):
        yield
