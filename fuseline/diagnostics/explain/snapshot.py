"""Puts back what a call changed: tensors, their gradients, the objects that hold them, and random state."""

import random
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from fuseline.diagnostics.explain.reachable import Hold, Slots, reachable
from fuseline.runtime.tensor_memory import elements_spanned

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class Snapshot:
    """A context that, when it ends, restores everything that it was given to keep."""

    def __init__(self) -> None:
        self._tensors: dict[int, _KeptTensor] = {}
        self._containers: list[tuple[Any, Any, Hold]] = []  # each with a shallow copy
        on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        self._rewinds = [_rewind(source) for source in (torch.default_generator, *on_gpus, random, np.random)]

    def keep(self, found: Iterable[tuple[Any, Hold]]) -> None:
        for value, hold in found:
            if isinstance(value, Tensor):
                self.keep_tensors([value])
            elif isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
                self._rewinds.append(_rewind(value))
            elif isinstance(value, dict | Slots) and hold is not Hold.NAMED:
                self._containers.append((value, dict(value), hold))
            elif isinstance(value, list | deque | set) and hold is not Hold.NAMED:
                self._containers.append((value, list(value), hold))

    def keep_tensors(self, tensors: Iterable[Tensor | None]) -> None:
        for tensor in tensors:
            if (
                tensor is not None
                and id(tensor) not in self._tensors
                and not torch.nn.parameter.is_lazy(tensor)
            ):
                kept = self._tensors[id(tensor)] = _KeptTensor(tensor)
                self.keep_tensors([kept.gradient])

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *error: object) -> None:
        for container, before, hold in self._containers:
            if _has_changed(container, before) and (hold is Hold.OWNED or _has_tensors(container, before)):
                _refill(container, before)
        # The first copy of shared memory is the oldest. Frozen weights may have been prepared meanwhile.
        for kept in reversed(self._tensors.values()):
            kept.restore()
        for rewind in self._rewinds:
            rewind()


class _KeptTensor:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.data = tensor, tensor.data
        self.version = None if tensor.is_inference() else tensor._version
        self.is_leaf, self.requires_grad = tensor.is_leaf, tensor.requires_grad
        self.gradient = tensor.grad if tensor.is_leaf else None
        self.memory = _memory(self.data)
        # A GPU's tensors are kept on the host, where there is more room.
        self.copy = self.data.clone() if self.memory is None else self.memory.to("cpu", copy=True)

    def restore(self) -> None:
        """A tensor that nothing touched is not written to."""
        tensor = self.tensor
        if self.is_leaf and not tensor.is_leaf and tensor._base is None:
            tensor.detach_()
        if self.is_leaf and tensor.is_leaf and tensor.requires_grad != self.requires_grad:
            tensor.requires_grad = self.requires_grad
        has_new_version = self.version is not None and tensor._version != self.version
        if self.memory is None:
            if has_new_version:
                with torch.no_grad():
                    tensor.copy_(self.copy)
        else:
            if not tensor.is_set_to(self.data):
                tensor.data = self.data
            if not torch.equal(self.memory.cpu(), self.copy):
                with torch.inference_mode():
                    self.memory.copy_(self.copy)
        if has_new_version:  # so that a backward pass which has saved it can still run
            torch._C._autograd._unsafe_set_version_counter((tensor,), (self.version,))  # type: ignore[arg-type]
        if self.is_leaf and tensor.is_leaf and tensor.grad is not self.gradient:
            tensor.grad = self.gradient


def _rewind(generator: Any) -> Callable[[], Any]:
    """A function that puts a random generator back to its present state."""
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return partial(generator.setstate, generator.getstate())
    if isinstance(generator, torch.Generator):
        return partial(generator.set_state, generator.get_state())
    return partial(generator.set_state, generator.get_state(legacy=False))


def _memory(tensor: Tensor) -> Tensor | None:
    """A plain tensor's span of memory as integers, which compare bit by bit. Other tensors give None."""
    is_wrapper = isinstance(tensor, FakeTensor) or hasattr(tensor, "__tensor_flatten__")
    if is_wrapper or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return None
    if tensor.is_meta or not tensor.numel() or not torch._C._has_storage(tensor) or not tensor.data_ptr():
        return None
    size = min(tensor.itemsize, 8)
    span = elements_spanned(tensor)
    start, count = (int(length) * tensor.itemsize // size for length in (tensor.storage_offset(), span))
    flat = torch.empty(0, dtype=_INTEGERS[size], device=tensor.device)
    return flat.set_(tensor.untyped_storage(), start, (count,))  # type: ignore[call-overload]


def _has_changed(container: Any, before: Any) -> bool:
    if len(container) != len(before):
        return True
    if isinstance(before, dict):
        return any(key not in container or container[key] is not value for key, value in before.items())
    return any(now is not then for now, then in zip(container, before, strict=True))


def _has_tensors(*containers: Any) -> bool:
    """Tells model state, such as a key-value cache, from objects such as a progress bar or a logger."""
    return any(isinstance(value, Tensor) for value, _ in reachable(containers))


def _refill(container: Any, before: Any) -> None:
    container.clear()
    if isinstance(before, dict):
        for key, value in before.items():
            container[key] = value
    elif isinstance(container, set):
        container.update(before)
    else:
        container.extend(before)
