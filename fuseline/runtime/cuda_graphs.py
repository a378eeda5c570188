"""Records a static program's launches as a CUDA graph, and replays them.

A recording reads and writes fixed addresses. Inputs that stay where they are, such as weights, are
used in place. Those that have been seen to move are copied in, and results are copied out.
"""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from fuseline.plan.program import Replay
from fuseline.runtime.tensor_memory import read_address

Run = Callable[..., tuple[Any, ...]]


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
        graph = torch.cuda.CUDAGraph()
        # The outer stream context restores the caller's stream even if ending the capture fails.
        with (
            _own_cublas_workspaces(),
            torch.cuda.device(self.device),
            torch.cuda.stream(torch.cuda.Stream()),
            torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"),
        ):
            results = run(*inputs)
        return graph.replay, results


@contextmanager
def _own_cublas_workspaces() -> Iterator[None]:
    """They are cached by stream, and streams are reused: a recording must not borrow another's."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


class _Recording:
    def __init__(
        self, recorder: Recorder, run: Run, inputs: Sequence[torch.Tensor], moving: set[int]
    ) -> None:
        with torch.inference_mode(False):  # or a later call outside that mode could not write to them
            self.copies = {at: _like(inputs[at]) for at in moving}
        self.addresses = [None if at in moving else read_address(each) for at, each in enumerate(inputs)]
        recorded = [self.copies.get(at, each) for at, each in enumerate(inputs)]
        self.launch, results = recorder.record(run, recorded)
        self.flat_copies = {at: _flat(each) for at, each in self.copies.items()}

        # Results that share memory, with each other or with an input, must still do so when copied out.
        sources = {_memory(each): (at, int(each.storage_offset())) for at, each in enumerate(recorded)}
        self.bases: list[torch.Tensor] = []
        self.results: list[Any] = []
        for result in results:
            if isinstance(result, torch.Tensor):
                if _memory(result) not in sources:
                    sources[_memory(result)] = (len(inputs) + len(self.bases), 0)
                    elements = result.untyped_storage().nbytes() // result.itemsize
                    self.bases.append(result.as_strided((elements,), (1,), 0))
                source, start = sources[_memory(result)]
                result = _View(source, result.shape, result.stride(), int(result.storage_offset()) - start)
            self.results.append(result)

    def fits(self, addresses: Sequence[int | None]) -> bool:
        return self.addresses == addresses

    def replay(self, inputs: Sequence[torch.Tensor], mutated: Sequence[int]) -> tuple[Any, ...]:
        for at, flat in self.flat_copies.items():
            flat.copy_(inputs[at].as_strided(flat.shape, (1,)))
        self.launch()
        for at in mutated:
            if at in self.copies:
                inputs[at].data.copy_(self.copies[at])  # like a kernel, leaves versions to AOTAutograd
        sources = [*inputs, *(base.clone() for base in self.bases)]
        return tuple(each.of(sources) if isinstance(each, _View) else each for each in self.results)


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
    recordings: dict[int, _Recording] = field(default_factory=dict)  # by stream, as streams may overlap
    first_addresses: list[int] | None = None
    moving: set[int] = field(default_factory=set)  # only grows, which bounds the number of recordings
    has_failed: bool = False

    def __call__(self, *inputs: torch.Tensor) -> tuple[Any, ...]:
        if self.has_failed or (stream := self.recorder.stream()) is None:
            return self.run(*inputs)
        addresses: list[Any] = list(map(read_address, inputs))
        for at in self.replay.mutated:  # asking for the address tells frozen models of the write
            addresses[at] = inputs[at].data_ptr()
        with self.lock, torch.no_grad():
            if self.first_addresses is None:
                results, self.first_addresses = self.run(*inputs), addresses
                return results
            for at in self.moving:
                addresses[at] = None
            if stream not in self.recordings or not self.recordings[stream].fits(addresses):
                self.recordings.pop(stream, None)
                self.moving.update(
                    at for at, each in enumerate(self.first_addresses) if each != addresses[at]
                )
                try:
                    self.recordings[stream] = _Recording(self.recorder, self.run, inputs, self.moving)
                except RuntimeError as error:  # an op that runs in PyTorch waited for the GPU, say
                    self.has_failed = True
                    message = (
                        f"Fuseline could not record a CUDA graph, so it launches kernels one by one: {error}"
                    )
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
                    return self.run(*inputs)
            return self.recordings[stream].replay(inputs, self.replay.mutated)


def _like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """All of a fresh tensor's memory, which can be copied to even if its elements overlap."""
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,))


def _memory(tensor: torch.Tensor) -> tuple[int, torch.dtype]:
    return torch._C._data_address(tensor), tensor.dtype  # type: ignore[attr-defined]
