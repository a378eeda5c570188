"""Tells cheaply that frozen weights have not changed, and otherwise which of them have.

While a storage keeps its mark, nothing has written to it through PyTorch. Readers such as `torch.save` take
the mark off too, so a checksum then decides. A NumPy array of the storage writes past the mark, so
then its pages are watched too. Any other memory that others can write gets a checksum in each call.

PyTorch takes the mark off before a write and says nothing at its end, unless it counts a version. So while
another thread may be in the middle of a write, a new mark is not trusted for a moment.
"""

import math
import operator
import sys
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch

from fuseline.runtime import forks
from fuseline.runtime.checklist import Checklist
from fuseline.runtime.frozen import checksum, storage_marks
from fuseline.runtime.frozen.checksum import Span
from fuseline.runtime.frozen.pages import Protection
from fuseline.runtime.frozen.storage_aliases import Survey
from fuseline.runtime.tensor_memory import elements_spanned, read_address

SETTLING_SECONDS = 1.0  # a write that has changed nothing for so long is taken to have ended

_version = operator.attrgetter("_version")
_lock = threading.RLock()
forks.wait_for(_lock)


@dataclass
class _Reading:
    contents: object  # equal only for equal elements
    version: int | None
    settles_at: float | None  # None if it holds for as long as the mark does
    has_lost_mark: bool = False


@dataclass
class _Record:
    """What is known of one storage. It has only one mark, so all the models that read it share this."""

    marked: bytes | None = None  # its state when it was marked
    readings: dict[Span, _Reading] = field(default_factory=dict)
    watches: weakref.WeakSet["Watch"] = field(default_factory=weakref.WeakSet)
    export: weakref.ref[torch.Tensor] | None = None  # lives as long as a NumPy array of the storage
    pages: Protection | None = None  # see the writes through that array

    def renew(self, weights: Sequence[torch.Tensor], survey: Survey) -> None:
        """Puts the mark back, if it is gone and would see every write."""
        storage = weights[0].untyped_storage()
        is_marked = self.marked == storage_marks.state(storage)
        if self.marked is not None:
            if is_marked and (self.pages is None or (self._is_exported() and self.pages.holds())):
                return
            self._end_watches()  # the new mark would look to them like their own
        for reading in self.readings.values():
            reading.has_lost_mark = True
        self.pages, is_watchable = None, is_marked or not weights[0].is_cpu or survey.is_private(weights[0])
        if is_watchable and weights[0].is_cpu:
            if not self._is_exported() and (tensor := survey.exported(weights)) is not None:
                self.export = weakref.ref(tensor, self._end_watches)
            if self._is_exported():
                start = read_address(weights[0]) - int(weights[0].storage_offset()) * weights[0].itemsize
                self.pages = Protection.of((start, storage.nbytes()))
                is_watchable = self.pages is not None
        if not (is_marked and is_watchable):
            self.marked = storage_marks.mark(storage) if is_watchable else None

    def read(self, weight: torch.Tensor, settling_seconds: float) -> _Reading:
        span, version = _span(weight), None if weight.is_inference() else weight._version
        last, now = self.readings.get(span), time.monotonic()
        is_touched = last is not None and (last.has_lost_mark or last.version != version)
        if last is not None and not is_touched and last.settles_at is None:
            return last
        # Reading a GPU's memory would wait for its work.
        contents = checksum.of([span]) if weight.is_cpu else object()
        if last is None or self.marked is None:
            settles_at = now
        elif is_touched or (weight.is_cpu and contents != last.contents):
            settles_at = now + settling_seconds
        else:
            settles_at = last.settles_at or now
        self.readings[span] = _Reading(contents, version, settles_at if settles_at > now else None)
        return self.readings[span]

    def _is_exported(self) -> bool:
        return self.export is not None and self.export() is not None

    def _end_watches(self, _: object = None) -> None:
        watches, self.watches = self.watches, weakref.WeakSet()
        for watch in watches:
            watch.has_ended = True


_records: weakref.WeakKeyDictionary[torch.UntypedStorage, _Record] = weakref.WeakKeyDictionary()


class Watch:
    """Stands for some weights as they are now. It keeps none of them alive."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        sharing = defaultdict(list)
        for weight in weights:
            sharing[weight.untyped_storage()].append(weight)
        if any(weight.is_cpu for weight in weights):
            checksum.load()  # a fork must not wait for the lock while its holder waits for a compiler
        self.has_ended, survey, marks = False, Survey(), Checklist()
        with _lock:
            for storage, sharers in sharing.items():
                (record := _records.setdefault(storage, _Record())).renew(sharers, survey)
                record.watches.add(self)
            for storage in sharing:
                address, _ = storage_marks.state_span(storage)
                marks.expect_bytes(address, _records[storage].marked or storage_marks.state(storage))
            protections = [pages for storage in sharing if (pages := _records[storage].pages)]
            records = [_records[weight.untyped_storage()] for weight in weights]
            settling_seconds = SETTLING_SECONDS if _is_another_thread_busy() else 0
            pairs = list(zip(records, weights, strict=True))
            readings = [record.read(weight, settling_seconds) for record, weight in pairs]
            if any(record.marked is None and not weight.is_cpu for record, weight in pairs):
                self.has_ended = True
            is_summed = [
                weight.is_cpu and (record.marked is None or reading.settles_at is not None)
                for (record, weight), reading in zip(pairs, readings, strict=True)
            ]
        self.bindings: weakref.WeakSet[Any] = weakref.WeakSet()  # that hold on to what was prepared
        self._marks_hold = marks.checker()
        self._pages = Protection.joined(protections) if protections else None
        self.contents: list[Any] = [reading.contents for reading in readings]
        self._has_version = [reading.version is not None for reading in readings]
        self._versions = [reading.version for reading in readings if reading.version is not None]
        self._spans = list(map(_span, compress(weights, is_summed)))
        self._checksums = b"".join(compress(self.contents, is_summed))
        self._ends_at = min((reading.settles_at or math.inf for reading in readings), default=math.inf)

    def holds(self, weights: Sequence[torch.Tensor]) -> bool:
        """The weights must lie where they did, in the same storages."""
        try:
            versions = list(map(_version, compress(weights, self._has_version)))
        except RuntimeError:  # one has been wrapped anew under inference_mode
            return False
        return versions == self._versions and self.storages_hold()

    def end(self) -> None:
        """Says that what was prepared from these weights has been dropped."""
        self.has_ended = True
        for binding in list(self.bindings):
            binding.unload()

    def storages_hold(self) -> bool:
        """All of `holds` but the versions. The weights' storages must be alive."""
        return (
            self._marks_hold()
            and (self._pages is None or self._pages.holds())
            and not self.has_ended  # after the marks, as a watch is ended before a mark is put back
            and (self._ends_at == math.inf or time.monotonic() < self._ends_at)
            and (not self._spans or checksum.of(self._spans) == self._checksums)
        )


def forget_readings() -> None:
    """Says that any weight may have been written through a raw pointer."""
    with _lock:
        for record in list(_records.values()):
            record.readings.clear()


def _is_another_thread_busy() -> bool:
    """A thread that only waits for an event or for another thread, like a progress bar's, is idle."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return any(frame.f_code.co_filename != threading.__file__ for frame in frames.values())


def _span(weight: torch.Tensor) -> Span:
    start, end = int(weight.storage_offset()) * weight.itemsize, weight.untyped_storage().nbytes()
    size = elements_spanned(weight) * weight.itemsize if weight.numel() else 0
    return read_address(weight), max(0, min(size, end - start))
