"""Tells whether a function of the library is the very one that `quick_loop.py` was written to match.

The library's loop changes often, and users patch it. Any change to its source brings back the library's own.
"""

import functools
import hashlib
import linecache
from types import CodeType, FunctionType, MethodType
from typing import Any

# Of transformers 5.27. A name may have a digest for each release in which it means the same.
_DIGESTS = {
    "GenerationMixin._sample": ["fcdb0d992511"],
    "GenerationMixin._has_unfinished_sequences": ["8487ce4004e5"],
    "GenerationMixin._update_model_kwargs_for_generation": ["aa5e6dcc92d2"],
    "deprecate_kwarg.<locals>.wrapper.<locals>.wrapped_func": ["9c69b1ca36b2"],
    "GenerationMixin.prepare_inputs_for_generation": ["018a76f42a13"],
    "StopCheck.__call__": ["e41dc69b66b4"],
    "LogitsProcessorList.__call__": ["42fd45a46c5f"],
    "StoppingCriteriaList.__call__": ["4208f65b2281"],
    "MaxLengthCriteria.__call__": ["ca31e48b853e"],
    "EosTokenCriteria.__call__": ["dc2a4e25683d"],
}


def is_known(owner: Any, name: str) -> bool:
    """Whether the method is known, with every decorator around it."""
    method = getattr(owner, name, None)
    function = method.__func__ if type(method) is MethodType else method
    while type(function) is FunctionType and _is_known(function.__code__):
        if (function := getattr(function, "__wrapped__", None)) is None:
            return True
    return False


@functools.lru_cache(256)
def _is_known(code: CodeType) -> bool:
    return code.co_qualname in _DIGESTS and digest(code) in _DIGESTS[code.co_qualname]


def digest(code: CodeType) -> str:
    """`inspect.getsource` would search every module for the code."""
    last = max(end or 0 for _, end, _, _ in code.co_positions())
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : last]
    return hashlib.sha256("".join(lines).encode()).hexdigest()[:12]
