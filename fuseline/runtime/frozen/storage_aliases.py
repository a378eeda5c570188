"""Finds out whether a CPU storage's memory can be written without going through the storage."""

import gc
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import torch

from fuseline.runtime.frozen import storage_marks
from fuseline.runtime.tensor_memory import storage_id


class Survey:
    """Looks through the process only if a question needs that, and then only once."""

    def is_private(self, weight: torch.Tensor) -> bool:
        """Whether its memory is neither lent by a library, such as NumPy, nor shared between processes."""
        storage = weight.untyped_storage()
        if storage_marks.is_allocated(storage):
            return True
        start = torch._C._data_address(weight)  # type: ignore[attr-defined]
        return not storage_marks.is_borrowed(storage) and any(start in file for file in self._private_files)

    def exported(self, weights: Sequence[torch.Tensor]) -> torch.Tensor | None:
        """The tensor that an array from `.numpy()` holds, if the storage of these weights has one.

        `.numpy()` forbids resizing the storage, but so does loading it from a file. Arrays are hidden from
        the garbage collector, so their tensors are those that nothing seems to refer to. If `gc.freeze`
        may have hidden such a tensor too, a weight stands in for it.
        """
        storage, known = weights[0].untyped_storage(), set(map(id, weights))
        holders = torch._C._storage_Use_Count(storage._cdata) - 1  # one is `storage`
        if storage.resizable() or holders <= len(known):
            return None
        tensors = self._tensors[storage._cdata]
        others = tensors.keys() - known
        if holders > len(known) + len(others) and self._hides_objects:
            return weights[0]
        orphans = others and others - self._referred_to
        return tensors[orphans.pop()] if orphans else None

    @cached_property
    def _private_files(self) -> list[range]:
        """The addresses of the files that are mapped so that no write reaches them."""
        with open("/proc/self/maps", "rb") as maps:
            rows = [line.split() for line in maps]
        bounds = (span.split(b"-") for span, mode, _, _, inode, *_ in rows if b"p" in mode and int(inode))
        return [range(int(start, 16), int(end, 16)) for start, end in bounds]

    @cached_property
    def _tensors(self) -> dict[int | None, dict[int, torch.Tensor]]:
        """The plain tensors that nothing in C++ holds, by storage and then by id."""
        by_storage: dict[int | None, dict[int, torch.Tensor]] = defaultdict(dict)
        for value in gc.get_objects():
            if type(value) is torch.Tensor and value._use_count() == 1:  # type: ignore[attr-defined]
                by_storage[storage_id(value)][id(value)] = value
        return by_storage

    @cached_property
    def _hides_objects(self) -> bool:
        """Whether `gc.freeze` came after torch's import. Python 3.12 starts with a freeze count above 0."""
        older_than_tensors = vars(torch)
        return gc.get_freeze_count() > 0 and not any(each is older_than_tensors for each in gc.get_objects())

    @cached_property
    def _referred_to(self) -> set[int]:
        own = set(map(id, self._tensors.values()))
        holders = [value for value in gc.get_objects() if id(value) not in own]
        return {id(value) for value in gc.get_referents(*holders) if type(value) is torch.Tensor}
