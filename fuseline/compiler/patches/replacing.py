"""Replaces an attribute of PyTorch's for a while."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Raises AttributeError if the attribute is gone, so that a new PyTorch cannot undo a patch unnoticed."""
    original, is_own = inspect.getattr_static(owner, name), name in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Meanwhile a call of the function or plain method goes to `wrapper`, with the original first."""
    original = getattr(owner, name)
    return replaced(owner, name, wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))
