"""The inputs of an optimizer's kernels: tables that say where each tensor lies, and which numbers it takes.

The kernels trust all that is checked here. What they cannot do raises `NotImplementedError`, with the reason.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from fuseline.compiler.optimizers.batches import Batch
from fuseline.ir.scalar_ops import widened
from fuseline.lowering.graph import DEVICE_TYPES
from fuseline.lowering.optimizers import PIECE_LENGTHS, Update

_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class _Share:
    """The parameters of one kernel. Each array has a row for each."""

    positions: np.ndarray  # of its tensors, among those of all batches
    batches: np.ndarray  # which of `used` it belongs to
    used: Sequence[int]
    counts: Sequence[int]  # of elements
    pieces: Sequence[Tensor]


class Inputs(NamedTuple):
    of_kernels: dict[Update, list[Tensor]]
    addressed: list[Tensor]  # these must live while the kernels run, and some may be copies


class Tables:
    """Keeps all but the addresses and the numbers, for as long as the tensors' kinds and layouts stay."""

    def __init__(self) -> None:
        self._shares: dict[Update, _Share] = {}
        self._outline: list[Any] | None = None
        self._guards: Any = None

    def inputs(self, batches: Sequence[Batch]) -> Inputs:
        outline = [(batch.formula, len(batch.rows), len(batch.rows[0])) for batch in batches]
        tensors = [tensor for batch in batches for row in batch.rows for tensor in row]
        if not (outline == self._outline and self._guards.check(*tensors)):
            self._outline, given = None, tensors
            tensors = list(chain.from_iterable(_prepared(row) for batch in batches for row in batch.rows))
            self._shares = self._shared_out(batches, tensors)
            if tensors and all(ours is theirs for ours, theirs in zip(tensors, given, strict=True)):
                self._guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
                self._outline = outline
        everywhere = np.fromiter(map(Tensor.data_ptr, tensors), np.int64, len(tensors))
        inputs, written = {}, [0]
        for update, share in self._shares.items():
            addresses = everywhere[share.positions]
            written += addresses[:, 1:].ravel().tolist()
            lowest = share.positions.flat[addresses.argmin()]
            offsets = _table((addresses - everywhere[lowest]) // update.dtype.itemsize, torch.int64, update)
            numbers = np.array([batches[at].numbers for at in share.used], float)[share.batches]
            inputs[update] = [tensors[lowest], offsets, _table(numbers, widened(update.dtype), update)]
            inputs[update] += share.pieces
        if len(set(written)) < len(written):
            raise NotImplementedError("parameters share memory, or have none")
        return Inputs(inputs, tensors)

    def _shared_out(self, batches: Sequence[Batch], tensors: Sequence[Tensor]) -> dict[Update, _Share]:
        members, start = defaultdict(list), 0
        for at, (formula, numbers, rows) in enumerate(batches):
            for row in rows:
                if count := (parameter := tensors[start + 1]).numel():
                    kind = formula, len(row), len(numbers), parameter.dtype, parameter.device
                    members[kind].append((range(start, start + len(row)), at, count))
                start += len(row)
        shares = {}
        for kind, found in members.items():
            update, (positions, owners, counts) = Update(*kind), zip(*found, strict=True)
            if (earlier := self._shares.get(update)) and earlier.counts == counts:
                pieces = earlier.pieces
            else:
                pieces = [_table(table, torch.int64, update) for table in _pieces(counts)]
            used, places = np.unique(owners, return_inverse=True)
            shares[update] = _Share(np.array(positions), places, used.tolist(), counts, pieces)
        return shares


def _table(array: np.ndarray, dtype: torch.dtype, update: Update) -> Tensor:
    return torch.from_numpy(array).to(dtype).to(update.device, non_blocking=True)


def _pieces(counts: Sequence[int]) -> Iterator[np.ndarray]:
    """Cuts the parameters into pieces, longest first. Each length has a table of (parameter, offset)."""
    done = np.zeros(len(counts), np.int64)
    for length in PIECE_LENGTHS:
        fitting = (np.array(counts) - done) // length
        owners = np.repeat(np.arange(len(counts)), fitting)
        ranks = np.arange(len(owners)) - (fitting.cumsum() - fitting)[owners]
        yield np.stack([owners, done[owners] + ranks * length], axis=1)
        done += fitting * length


def _prepared(row: Sequence[Tensor]) -> list[Tensor]:
    """This process's part of each tensor, with the gradient laid out as the parameter is."""
    if len({getattr(tensor, "placements", None) for tensor in row}) > 1:
        raise NotImplementedError("a parameter is sharded otherwise than its gradient")
    gradient, parameter, *state = tensors = [getattr(tensor, "_local_tensor", tensor) for tensor in row]
    if not all(map(_is_plain, tensors)):
        raise NotImplementedError("only plain strided tensors of real numbers are supported")
    if len({(tensor.dtype, tensor.device, tensor.shape) for tensor in tensors}) > 1:
        raise NotImplementedError("a parameter differs from its gradient or state in type, device or shape")
    if not (_is_dense(parameter) and all(_has_layout(tensor, parameter) for tensor in state)):
        raise NotImplementedError("a parameter has gaps, or is laid out otherwise than its state")
    if not _has_layout(gradient, parameter):
        gradient = torch.empty_like(parameter).copy_(gradient)
    return [gradient, parameter, *state]


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and tensor.dtype in _DTYPES
        and tensor.device.type in DEVICE_TYPES
        and not (tensor.is_neg() or tensor.is_nested or tensor._is_zerotensor())
    )


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or _has_layout(torch.empty_like(tensor, device="meta"), tensor)


def _has_layout(tensor: Tensor, model: Tensor) -> bool:
    ours, theirs = tensor.stride(), model.stride()
    return ours == theirs or all(
        a == b for extent, a, b in zip(model.shape, ours, theirs, strict=True) if extent > 1
    )
