"""Tells cheaply whether a frozen weight has changed: by its identity, its version and some of its bytes."""

import ctypes
import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress

import torch

from fuseline.runtime import native, toolchain

_SAMPLES, _SAMPLE_BYTES = 8, 16
# Batch norm updates its statistics without counting a version, so a small buffer is compared whole.
_SMALL_BUFFER_BYTES = 16 << 10

# In native code the cache misses of many samples overlap.
_COMPARE = """
struct Span { const char* start; long bytes; };
extern "C" __attribute__((visibility("default")))
bool holds(const Span* span, const char* saved) {
  int differs = 0;
  for (; span->bytes; saved += span->bytes, ++span)
    differs |= span->bytes == 16 ? __builtin_memcmp(span->start, saved, 16) != 0
                                 : __builtin_memcmp(span->start, saved, span->bytes) != 0;
  return !differs;
}
"""
_Compare = ctypes.PYFUNCTYPE(ctypes.c_bool, ctypes.c_char_p, ctypes.c_char_p)  # too short to release the GIL

_version = operator.attrgetter("_version")


@dataclass(frozen=True)
class Stamp:
    identity: int
    version: int | None  # a tensor made under inference_mode has none
    spans: tuple[tuple[int, int], ...]  # the address and the length of each sample
    samples: bytes

    @staticmethod
    def of(weight: torch.Tensor) -> "Stamp":
        spans = _spans(weight)
        samples = b"".join(ctypes.string_at(*span) for span in spans)
        return Stamp(id(weight), None if weight.is_inference() else weight._version, spans, samples)


class Watch:
    """Checks the stamps of many weights at once."""

    def __init__(self, stamps: Sequence[Stamp]) -> None:
        self._identities = [stamp.identity for stamp in stamps]
        self._has_version = [stamp.version is not None for stamp in stamps]
        self._versions = [stamp.version for stamp in stamps if stamp.version is not None]
        words = [word for stamp in stamps for span in stamp.spans for word in span]
        self._spans = struct.pack(f"{len(words) + 2}q", *words, 0, 0)
        self._samples = b"".join(stamp.samples for stamp in stamps)
        self._holds = _comparison() if words else lambda *_: True

    def is_unchanged(self, weights: Sequence[torch.Tensor]) -> bool:
        """The weights must lie at the addresses where they were stamped."""
        return (
            list(map(id, weights)) == self._identities
            and list(map(_version, compress(weights, self._has_version))) == self._versions
            and self._holds(self._spans, self._samples)
        )


def _comparison() -> Callable[[bytes, bytes], bool]:
    return _Compare(("holds", native.library(_COMPARE, ".", toolchain.host()).result()))


def _spans(weight: torch.Tensor) -> tuple[tuple[int, int], ...]:
    if not weight.is_cpu or not weight.numel():  # reading a GPU's memory would wait for its work
        return ()
    last = sum((extent - 1) * step for extent, step in zip(weight.shape, weight.stride(), strict=True))
    start, size = weight.data_ptr(), (last + 1) * weight.itemsize
    if size <= (_SAMPLES * _SAMPLE_BYTES if isinstance(weight, torch.nn.Parameter) else _SMALL_BUFFER_BYTES):
        return ((start, size),)
    offsets = ((size - _SAMPLE_BYTES) * at // (_SAMPLES - 1) for at in range(_SAMPLES))
    return tuple((start + offset, _SAMPLE_BYTES) for offset in offsets)
