"""Tells cheaply whether a frozen weight has changed: by its identity, its version and some of its bytes."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import torch

from fuseline.runtime import memory_watch
from fuseline.runtime.memory_watch import Span
from fuseline.runtime.tensor_memory import elements_spanned

_SAMPLES, _SAMPLE_BYTES = 8, 16
# Batch norm updates its statistics without counting a version, so a small buffer is compared whole.
_SMALL_BUFFER_BYTES = 16 << 10

_version = operator.attrgetter("_version")


@dataclass(frozen=True)
class Stamp:
    identity: int
    version: int | None  # a tensor made under inference_mode has none
    spans: tuple[Span, ...]
    samples: bytes

    @staticmethod
    def of(weight: torch.Tensor) -> "Stamp":
        spans = _spans(weight)
        samples = memory_watch.read(spans)
        return Stamp(id(weight), None if weight.is_inference() else weight._version, spans, samples)


class Watch:
    """Checks the stamps of many weights at once."""

    def __init__(self, stamps: Sequence[Stamp]) -> None:
        self._identities = [stamp.identity for stamp in stamps]
        self._has_version = [stamp.version is not None for stamp in stamps]
        self._versions = [stamp.version for stamp in stamps if stamp.version is not None]
        spans = [span for stamp in stamps for span in stamp.spans]
        self._has_same_samples = memory_watch.watch(spans, b"".join(stamp.samples for stamp in stamps))

    def is_unchanged(self, weights: Sequence[torch.Tensor]) -> bool:
        """The weights must lie at the addresses where they were stamped."""
        return (
            list(map(id, weights)) == self._identities
            and list(map(_version, compress(weights, self._has_version))) == self._versions
            and self._has_same_samples()
        )


def _spans(weight: torch.Tensor) -> tuple[Span, ...]:
    if not weight.is_cpu or not weight.numel():  # reading a GPU's memory would wait for its work
        return ()
    start, size = weight.data_ptr(), elements_spanned(weight) * weight.itemsize
    if size <= (_SAMPLES * _SAMPLE_BYTES if isinstance(weight, torch.nn.Parameter) else _SMALL_BUFFER_BYTES):
        return ((start, size),)
    offsets = ((size - _SAMPLE_BYTES) * at // (_SAMPLES - 1) for at in range(_SAMPLES))
    return tuple((start + offset, _SAMPLE_BYTES) for offset in offsets)
