"""Replaces an attribute of PyTorch's for a while."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from typing import Any

_ABSENT = object()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Raises AttributeError if the attribute is gone, so that a new PyTorch cannot undo a patch unnoticed."""
    original, is_own = inspect.getattr_static(owner, name, _ABSENT), name in vars(owner)
    if original is _ABSENT:
        raise AttributeError(f"{owner!r} has no attribute {name!r}")
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Sends the calls of a function or a plain method to `wrapper`, which gets the original first."""
    original = getattr(owner, name)
    return replaced(owner, name, wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


@contextmanager
def wrapped_entry(table: Any, key: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
    """As `wrapped`, for a function in a dictionary."""
    original = table[key]
    table[key] = partial(wrapper, original)
    try:
        yield
    finally:
        table[key] = original
