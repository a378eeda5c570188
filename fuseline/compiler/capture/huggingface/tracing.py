"""What tracing needs to know: a setting, and how to tell the library's objects, such as a key-value cache."""

from collections.abc import Container, Iterable
from typing import Any

# Its checkpointed layers have side effects, for which Dynamo would otherwise break the graph.
DYNAMO_CONFIG = {"skip_fwd_side_effects_in_bwd_under_checkpoint": True}

_LENGTH_METHOD = "get_seq_length"
_CAPACITY_METHODS = ("get_max_length", "get_max_cache_shape")  # releases differ in the name


def is_original(value: Any, module: str, classes: Container[str], method: str) -> bool:
    """Whether this is of one of the library's own classes, and no one has replaced the method."""
    cls = type(value)
    if cls.__module__ != module or cls.__name__ not in classes or method in vars(value):
        return False
    return getattr(getattr(cls, method), "__globals__", {}).get("__name__") == module


def is_cache(value: Any) -> bool:
    """Whether this is a key-value cache, or one layer of one."""
    return hasattr(type(value), _LENGTH_METHOD)


def is_generating(arguments: Iterable[Any]) -> bool:
    """A model that is given a key-value cache is generating text."""
    return any(map(is_cache, arguments))


def length_attributes(cache: Any) -> set[str]:
    """The attributes that the cache reads to tell its length, and a static cache also its capacity.

    A static cache is allocated for one request. Any other's capacity is a constant of the model.
    """
    is_static = getattr(type(cache), "is_compileable", False) is True
    names = (_LENGTH_METHOD, *(_CAPACITY_METHODS if is_static else ()))
    methods: Any = (vars(base).get(name) for base in type(cache).__mro__ for name in names)
    return {name for method in methods if hasattr(method, "__code__") for name in method.__code__.co_names}
