"""Records a static program's launches as a CUDA graph, and replays them.

A recording reads and writes fixed addresses. Inputs that stay where they are, such as weights, are
used in place. Inputs that have been seen to move are copied in, and results are copied out.

The activations that a forward pass saves are not copied. Its recording lends them out, and is not replayed
again until autograd has dropped them. The backward pass is recorded on those same addresses.
"""

import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch

from fuseline.plan.program import Replay
from fuseline.runtime.tensor_memory import read_address

Run = Callable[..., tuple[Any, ...]]

MOST_RECORDINGS = 4  # of one program on one stream: one for each forward pass that awaits its backward pass

_lenders: "WeakValueDictionary[int, _Recording]" = WeakValueDictionary()  # by the address of a storage
_failed_graphs: list[Any] = []  # in torch 2.11 the allocator of pinned memory may still point to one


class Recorder:
    """All that is specific to CUDA."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def stream(self) -> int | None:
        """None while the caller is recording a graph of their own, which then takes in our launches."""
        if torch.cuda.is_current_stream_capturing():
            return None
        return torch.cuda.current_stream(self.device).cuda_stream

    def record(self, run: Run, inputs: Sequence[torch.Tensor]) -> tuple[Callable[[], None], tuple[Any, ...]]:
        """Runs nothing. Gives what replays the launches, and the results that a replay fills."""
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        try:
            with _own_cublas_workspaces(), self._capturing(graph, pool):
                results = run(*inputs)
        except BaseException:
            self._recover(graph, pool)
            raise
        return graph.replay, results

    @contextmanager
    def _capturing(self, graph: Any, pool: Any) -> Iterator[None]:
        # The outer stream context restores the caller's stream even if ending the capture fails.
        with (
            torch.cuda.device(self.device),
            torch.cuda.stream(torch.cuda.Stream()),
            torch.cuda.graph(graph, pool, torch.cuda.current_stream(), capture_error_mode="thread_local"),
        ):
            yield

    def _recover(self, graph: Any, pool: Any) -> None:
        """Finishes what torch 2.11 leaves undone when it cannot end a capture. In 2.14, `reset` is enough."""
        _failed_graphs.append(graph)
        graph.reset()
        with suppress(RuntimeError):  # the allocator has already stopped serving this pool
            torch._C._cuda_endAllocateToPool(self.device.index, pool)
            torch._C._cuda_releasePool(self.device.index, pool)
        # The generator refuses to draw until a capture ends. Replacing its state would detach other graphs.
        with suppress(RuntimeError), self._capturing(torch.cuda.CUDAGraph(), None):
            torch.zeros(1, device=self.device)


@contextmanager
def _own_cublas_workspaces() -> Iterator[None]:
    """PyTorch caches a workspace for each stream, and reuses streams. Two recordings must not share one."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


class _Recording:
    def __init__(
        self,
        recorder: Recorder,
        run: Run,
        inputs: Sequence[torch.Tensor],
        moving: Collection[int],
        first_saved: int | None,
    ) -> None:
        with torch.inference_mode(False):  # or a later call outside that mode could not write to them
            self.copies = {at: _like(inputs[at]) for at in moving}
        self.addresses = [None if at in moving else read_address(tensor) for at, tensor in enumerate(inputs)]
        recorded = [self.copies.get(at, tensor) for at, tensor in enumerate(inputs)]
        self.borrowed = {address for address in map(_storage_address, recorded) if address in _lenders}
        self.launch, results = recorder.record(run, recorded)
        self.flat_copies = {at: _flat(copy) for at, copy in self.copies.items()}

        # Results that share memory, with each other or with an input, must still do so when copied out.
        sources = {_memory(tensor): (at, int(tensor.storage_offset())) for at, tensor in enumerate(recorded)}
        self.bases: list[torch.Tensor] = []
        self.lent: dict[int, torch.UntypedStorage] = {}  # of the bases that only the backward pass gets
        self.results: list[Any] = []
        for position, result in enumerate(results):
            if isinstance(result, torch.Tensor):
                if _memory(result) not in sources:
                    if first_saved is not None and position >= first_saved and result.numel():
                        self.lent[len(self.bases)] = result.untyped_storage()
                        _lenders[_storage_address(result)] = self
                    sources[_memory(result)] = (len(inputs) + len(self.bases), 0)
                    elements = result.untyped_storage().nbytes() // result.itemsize
                    self.bases.append(result.as_strided((elements,), (1,), 0))
                source, start = sources[_memory(result)]
                result = _View(source, result.shape, result.stride(), int(result.storage_offset()) - start)
            self.results.append(result)
        self.own_references: int | None = None  # to the lent storages; counted before they are first lent

    def suits(self, addresses: Sequence[int | None]) -> bool:
        """Whether it was recorded for these addresses, and nothing that it has lent is still in use."""
        return self.addresses == addresses and self.own_references in (None, self._references())

    def replay(self, inputs: Sequence[torch.Tensor], mutated: Sequence[int]) -> tuple[Any, ...]:
        if self.own_references is None:
            self.own_references = self._references()
        for at, flat in self.flat_copies.items():
            flat.copy_(inputs[at].as_strided(flat.shape, (1,)))
        self.launch()
        for at in mutated:
            if at in self.copies:
                inputs[at].data.copy_(self.copies[at])  # like a kernel, leaves versions to AOTAutograd
        # A hook may drop a saved tensor while another stream still reads it, which only the allocator sees.
        lent = (
            self.lent if self.lent and not torch._C._autograd._top_saved_tensors_default_hooks(True) else ()
        )
        sources = [*inputs, *(base if at in lent else base.clone() for at, base in enumerate(self.bases))]
        return tuple(result.of(sources) if isinstance(result, _View) else result for result in self.results)

    def _references(self) -> int:
        return sum(torch._C._storage_Use_Count(storage._cdata) for storage in self.lent.values())


@dataclass(frozen=True)
class _View:
    source: int
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    def of(self, sources: Sequence[torch.Tensor]) -> torch.Tensor:
        source = sources[self.source]
        return source.as_strided(self.shape, self.strides, source.storage_offset() + self.offset).detach()


@dataclass
class Replayer:
    """Stands in for `run`. The first call runs as usual, as it builds and tunes; the second records."""

    run: Run
    replay: Replay
    recorder: Recorder
    lock: threading.Lock = field(default_factory=threading.Lock)
    recordings: dict[int, list[_Recording]] = field(default_factory=dict)  # by stream, as streams may overlap
    first_addresses: list[int] | None = None
    moving: set[int] = field(default_factory=set)  # it only grows, which bounds how often we record
    borrowed: set[int] = field(default_factory=set)  # the inputs that a forward pass's recording has lent
    has_failed: bool = False

    def __call__(self, *inputs: torch.Tensor) -> tuple[Any, ...]:
        if self.has_failed or (stream := self.recorder.stream()) is None:
            return self.run(*inputs)
        addresses: list[Any] = list(map(read_address, inputs))
        for at in self.replay.mutated:  # asking for the address tells frozen models of the write
            addresses[at] = inputs[at].data_ptr()
        with self.lock, torch.no_grad():
            for at in self.moving:
                addresses[at] = None
            suitable = (known for known in self.recordings.get(stream, ()) if known.suits(addresses))
            recording = next(suitable, None) or self._record(stream, inputs, addresses)
            return recording.replay(inputs, self.replay.mutated) if recording else self.run(*inputs)

    def _record(self, stream: int, inputs: Sequence[torch.Tensor], addresses: list[int]) -> _Recording | None:
        """None if this call is better launched kernel by kernel."""
        lent = {at for at, tensor in enumerate(inputs) if _storage_address(tensor) in _lenders}
        self.borrowed |= lent - self.moving
        if self.first_addresses is None:
            self.first_addresses = addresses
            return None
        if not lent >= self.borrowed:  # the forward pass of this call was not replayed
            return None
        moved = {at for at, address in enumerate(self.first_addresses) if address != addresses[at]}
        if moved := moved - self.moving - self.borrowed:
            self.moving |= moved
            self.recordings.clear()
        recordings = self.recordings.setdefault(stream, [])
        recordings[:] = [known for known in recordings if all(map(_lenders.__contains__, known.borrowed))]
        if len(recordings) == MOST_RECORDINGS:
            return None
        try:
            recordings.append(
                _Recording(self.recorder, self.run, inputs, self.moving, self.replay.first_saved)
            )
        except RuntimeError as error:  # an op that runs in PyTorch waited for the GPU, say
            self.has_failed = True
            message = f"Fuseline could not record a CUDA graph, so it launches kernels one by one: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
            return None
        return recordings[-1]


def _like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """All of a fresh tensor's memory, which can be copied to even if its elements overlap."""
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,))


def _storage_address(tensor: torch.Tensor) -> int:
    return torch._C._data_address(tensor)  # type: ignore[attr-defined]


def _memory(tensor: torch.Tensor) -> tuple[int, torch.dtype]:
    return _storage_address(tensor), tensor.dtype
