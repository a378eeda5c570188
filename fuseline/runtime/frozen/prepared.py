"""The tensors that are computed once from frozen weights, and kept for as long as those stay the same."""

import ctypes
import os
import struct
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fuseline.plan.program import Preparation, Program
from fuseline.runtime import heap
from fuseline.runtime.arena import Arena
from fuseline.runtime.frozen.storage_marks import unmarked_alias
from fuseline.runtime.frozen.weight_watch import Watch

_SLAB_BYTES = 64 << 20  # only the part that is used takes memory
_LEAST_IN_SLAB = 32 << 10
_ALIGNMENT = 64

Launch = Callable[..., Any]
_Key = tuple[str, bytes]  # what is computed, and the places of the weights

_storage = torch._C._storage_address  # type: ignore[attr-defined]
_offset = torch._C.TensorBase.storage_offset
stores: weakref.WeakSet["Store"] = weakref.WeakSet()


Inputs = Sequence[Any] | Mapping[int, Any]  # of a graph, by position


class Preparer:
    """Gives the prepared tensors that a program takes after its graph's own inputs."""

    def __init__(self, store: "Store", program: Program, load: Callable[[Program], Launch]) -> None:
        self.preparations = program.preparations
        self.positions = program.prepared_weights
        self.first_position = len(program.plan.inputs) - len(self.preparations)
        self._store, self._load = store, load
        self._launches: dict[int, Launch] = {}

    def __call__(self, inputs: Inputs) -> tuple[Watch, tuple[torch.Tensor, ...]]:
        return self._store.look_up(self, inputs)

    def launch_of(self, preparation: Preparation) -> Launch:
        """Equal layers share one program."""
        if id(preparation.program) not in self._launches:
            self._launches[id(preparation.program)] = self._load(preparation.program)
        return self._launches[id(preparation.program)]

    def supply(self, launch: Launch) -> Launch:
        """The program as a function of its graph's own inputs."""
        for preparation in self.preparations:  # now, so that a failed build is known while compiling
            self.launch_of(preparation)
        return lambda *inputs: launch(*inputs, *self(inputs)[1])


@dataclass(frozen=True)
class _Prepared:
    tensor: torch.Tensor
    sources: tuple[object, ...]  # the contents of its weights


@dataclass(frozen=True)
class _Set:
    """All that one graph needs for one instance of its model."""

    preparations: tuple[Preparation, ...]  # their id is in the set's key
    watch: Watch
    tensors: tuple[torch.Tensor, ...]


class Store:
    """Shared by the graphs and threads of one compiled model. It keeps no weight alive."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._prepared: dict[_Key, _Prepared] = {}
        self._readers: dict[int, tuple[weakref.ref[Any], set[_Key]]] = {}  # by the id of a weight's storage
        self._sets: dict[tuple[int, bytes], _Set] = {}
        stores.add(self)

    def look_up(self, preparer: Preparer, inputs: Inputs) -> tuple[Watch, tuple[torch.Tensor, ...]]:
        """The tensors, prepared now if need be, and a watch that holds for as long as they are right."""
        weights = [inputs[at] for at in preparer.positions]
        found = self._sets.get(key := (id(preparer.preparations), _places(weights)))
        if found is None or not found.watch.holds(weights):
            found = None  # or the old tensors would live on beside the new
            with self._lock:
                found = self._sets[key] = self._prepare(preparer, inputs)
        return found.watch, found.tensors

    def clear(self) -> None:
        with self._lock:
            self._forget(list(self._readers))

    def _prepare(self, preparer: Preparer, inputs: Inputs) -> _Set:
        watch = Watch([inputs[at] for at in preparer.positions])
        contents = dict(zip(preparer.positions, watch.contents, strict=True))
        slabs, tensors, fresh = _Slabs(), [], []
        for preparation in preparer.preparations:
            weights = [inputs[at] for at in preparation.weights]
            key = preparation.key, _places(weights)
            current = tuple(contents[at] for at in preparation.weights)
            if (prepared := self._prepared.get(key)) is None or prepared.sources != current:
                self._drop([key])
                tensor = slabs.copy_of(*preparer.launch_of(preparation)(*map(unmarked_alias, weights)))
                prepared = self._prepared[key] = _Prepared(tensor, current)
                fresh.append(tensor)
                for weight in weights:
                    self._readers_of(weight.untyped_storage()).add(key)
            tensors.append(prepared.tensor)
        heap.trim_beside(fresh)
        return _Set(preparer.preparations, watch, tuple(tensors))

    def _readers_of(self, storage: torch.UntypedStorage) -> set[_Key]:
        identity, store = id(storage), weakref.ref(self)

        def on_death(_: object) -> None:  # takes no lock: it may interrupt any code
            if (alive := store()) is not None:
                alive._forget([identity])

        return self._readers.setdefault(identity, (weakref.ref(storage, on_death), set()))[1]

    def _forget(self, storages: Iterable[int]) -> None:
        for storage in storages:
            if readers := self._readers.pop(storage, None):
                self._drop(readers[1])

    def _drop(self, keys: Iterable[_Key]) -> None:
        for key in keys:
            if self._prepared.pop(key, None):
                sets, self._sets = self._sets, {}
                for dropped in sets.values():
                    dropped.watch.end()


def _places(weights: Sequence[torch.Tensor]) -> bytes:
    """Their storages and offsets. An address would not tell a second storage over the same memory."""
    return struct.pack(f"{2 * len(weights)}q", *map(_storage, weights), *map(_offset, weights))


def _unlock_stores() -> None:
    """A forked child lacks the thread that was preparing, and prepares what that left undone."""
    for store in stores:
        store._lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_stores)


class _Slabs:
    """Lays large tensors one after another on huge pages. A slab lives as long as any tensor in it."""

    def __init__(self) -> None:
        self._slab: Arena | None = None
        self._used = 0

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        size = tensor.untyped_storage().nbytes()
        if not tensor.is_cpu or size < _LEAST_IN_SLAB:
            return tensor
        if self._slab is None or self._used + size > self._slab.size:
            self._slab, self._used = Arena(max(size, _SLAB_BYTES)), 0
        memory: Any = (ctypes.c_char * size).from_address(self._slab.address + self._used)
        memory.slab = self._slab
        self._used += size + -size % _ALIGNMENT
        flat = torch.frombuffer(memory, dtype=tensor.dtype)
        flat.copy_(tensor.as_strided(flat.shape, (1,)))
        return flat.as_strided(tensor.shape, tensor.stride())
