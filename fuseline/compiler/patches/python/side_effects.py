"""Changes to Python objects that Dynamo would drop, or that the rest of the frame would not see."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import GlobalSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import is_safe_constant
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

from fuseline.compiler.patches.python import graph_breaks, nodes
from fuseline.compiler.patches.replacing import wrapped


@contextmanager
def kept() -> Iterator[None]:
    with (
        wrapped(variables.UserFunctionVariable, "get_source", _source_of_its_state),
        wrapped(SideEffects, "store_attr", _checking_attributes),
        wrapped(SideEffects, "mutation", _noting_a_change),
        wrapped(variables.UserDefinedClassVariable, "call_function", _checking_finalizers),
        wrapped(variables.StringFormatVariable, "__init__", _noting_its_time),
        wrapped(variables.StringFormatVariable, "reconstruct", _only_of_unchanged_values),
        nodes.before_each_op(_checking_settings),
        wrapped(OutputGraph, "create_node", _checking_determinism),
    ):
        yield


def is_from_outside(variable: Any) -> bool:
    return isinstance(variable.mutation_type, AttributeMutationExisting | ValueMutationExisting)


def _source_of_its_state(get_source: Any, variable: Any) -> Any:
    """Where Dynamo does not know how to reach a function, it works on copies of its closure and defaults."""
    function = variable.fn
    if (source := get_source(variable)) is not None or not _has_state(function):
        return source
    output = InstructionTranslator.current_tx().output
    names = vars(output).setdefault("function_names", {})
    if function not in names:
        names[function] = output.install_global("__function", function)
    return GlobalSource(names[function])


def _has_state(function: Any) -> bool:
    if not inspect.isfunction(function) or function.__globals__.get("__name__", "").startswith("torch."):
        return False
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    has_cells = any(name != "__class__" for name in function.__code__.co_freevars)
    return has_cells or not all(map(is_safe_constant, defaults))


def _checking_attributes(
    store: Any, effects: Any, owner: Any, name: str, value: Any, *rest: Any, **named: Any
) -> None:
    if isinstance(owner, variables.UserDefinedClassVariable):
        # Its instances and subclasses would go on seeing the old value.
        graph_breaks.refuse(f"the attribute {name} of a class is changed")
    if name in ("__defaults__", "__kwdefaults__", "__code__") and is_from_outside(owner):
        graph_breaks.refuse(f"a function's {name} is changed")
    if isinstance(owner, variables.PythonModuleVariable) and not _is_traced_as_a_module(effects, owner.value):
        graph_breaks.refuse(f"the global {name} is changed through its module")
    if isinstance(owner, variables.UserDefinedObjectVariable) and is_from_outside(owner):
        inherited = inspect.getattr_static(type(owner.value), name, None)
        is_deleted = type(value) is variables.DeletedVariable
        if (
            is_deleted
            and inherited is not None
            and not inspect.isdatadescriptor(inherited)
            and name not in getattr(owner.value, "__dict__", (name,))
        ):
            # Dynamo would delete what it never stored.
            graph_breaks.refuse(f"the attribute {name} is replaced and then deleted")
    store(effects, owner, name, value, *rest, **named)


def _is_traced_as_a_module(effects: Any, module: Any) -> bool:
    """Whether Dynamo reads the globals of the module's functions from the module."""
    is_imported = sys.modules.get(module.__name__) is module
    return is_imported and vars(module) is not effects.output_graph_weakref().global_scope


def _noting_a_change(mutate: Any, effects: Any, variable: Any) -> None:
    output = effects.output_graph_weakref()
    if effects.id_to_variable.get(id(output.current_tx.f_globals)) is variable:
        graph_breaks.refuse("a global is changed through `globals()`")
    _changes(output).append(variable)
    mutate(effects, variable)


def _changes(output: Any) -> list[Any]:
    """The container of each change so far. Dynamo notes only those that come from outside, and not when."""
    return vars(output).setdefault("changed_containers", [])


def _checking_finalizers(construct: Any, kind: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
    if inspect.isfunction(getattr(kind.value, "__del__", None)):
        graph_breaks.refuse(f"an instance of {kind.value.__name__} is made, which has a `__del__`")
    return construct(kind, tracer, args, kwargs)


def _checking_settings(output: Any, target: Any, args: Any, kwargs: Any) -> None:
    """A call such as `torch.set_default_dtype` would be made once, while the graph is compiled."""
    name = nodes.name_of(target)
    if name.startswith("set_") and "autocast" not in name and getattr(torch, name, None) is target:
        graph_breaks.refuse(f"torch.{name} changes a setting")


def _checking_determinism(create: Any, output: Any, kind: str, target: Any, *rest: Any, **named: Any) -> Any:
    if target is torch._C._set_deterministic_algorithms:
        graph_breaks.refuse("torch.use_deterministic_algorithms changes a setting")
    return create(output, kind, target, *rest, **named)


def _noting_its_time(
    initialize: Any, text: Any, *args: Any, earlier_changes: int | None = None, **kwargs: Any
) -> None:
    """Dynamo clones a variable by passing its attributes as keywords."""
    initialize(text, *args, **kwargs)
    now = len(_changes(InstructionTranslator.current_tx().output))
    text.earlier_changes = now if earlier_changes is None else earlier_changes


def _only_of_unchanged_values(reconstruct: Any, text: Any, codegen: Any) -> None:
    """Dynamo formats a string after the graph has run."""
    changed = set(_changes(codegen.tx.output)[text.earlier_changes :])

    def check(value: Any) -> None:
        is_written = value.is_realized() and value.is_tensor() and nodes.write_count(value.as_proxy().node)
        if is_written or value in changed:
            graph_breaks.refuse("a value is formatted that may change afterwards")

    variables.VariableTracker.visit(check, (*text.sym_args, *text.sym_kwargs.values()))
    reconstruct(text, codegen)
