"""Makes sizes symbolic before they have changed, where they surely will.

Dynamo waits for each size to change, and compiles again each time. For text that takes too many graphs.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch._dynamo.pgo import FrameStateSizeEntry, auto_dynamic
from torch._dynamo.variables import builder

from fuseline.compiler.patches.replacing import replaced


def cache_names(frame_locals: Mapping[str, Any]) -> list[str]:
    """The arguments that hold the key-value cache of a Hugging Face model, which is generating text."""
    keywords = (value.items() for value in frame_locals.values() if type(value) is dict)
    named = (pair for pairs in (frame_locals.items(), *keywords) for pair in pairs)
    return [repr(name) for name, value in named if hasattr(type(value), "get_seq_length")]


@contextmanager
def anticipated(caches: list[str], versions: int) -> Iterator[None]:
    """For tracing a frame that has been compiled `versions` times."""
    record_tensor, record = builder.record_automatic_dynamic, builder.process_automatic_dynamic

    def is_cached(name: str) -> bool:
        return any(cache in name for cache in caches)

    def record_number(tx: Any, name: str, seen: FrameStateSizeEntry, **options: Any) -> FrameStateSizeEntry:
        entry = record(tx, name, seen, **options)
        return replace(entry, scalar=auto_dynamic) if is_cached(name) and "len" in name else entry

    def record_sizes(tx: Any, name: str, tensor: torch.Tensor) -> FrameStateSizeEntry:
        entry, rank = record_tensor(tx, name, tensor), tensor.dim()
        if not isinstance(entry.size, tuple):
            return entry
        # Tokens and masks have no size that the weights fix. Dynamo still sets apart a size of 1.
        is_text = not (tensor.is_floating_point() or tensor.is_complex()) or "mask" in name
        is_text = is_text and (rank <= 2 or bool(caches))
        if is_text and (caches or (versions >= 2 and auto_dynamic in entry.size)):
            varying = set(range(rank))
        elif caches and (rank == 3 or is_cached(name)):
            varying = {0, rank - 2}  # the batch and the length
        else:
            return entry
        sizes = tuple(auto_dynamic if dim in varying else size for dim, size in enumerate(entry.size))
        return replace(entry, size=sizes)

    with (
        replaced(builder, "record_automatic_dynamic", record_sizes),
        replaced(builder, "process_automatic_dynamic", record_number),
    ):
        yield
