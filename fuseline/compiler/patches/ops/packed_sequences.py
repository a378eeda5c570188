"""Packed sequences, with no number read into Python. Their sizes come from data, as those of a mask do."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from fuseline.compiler.patches.dynamo import stand_ins
from fuseline.errors import Requirement
from fuseline.lowering.rules.requirements import WITHIN

_LENGTHS, _SAMPLES = Requirement.LENGTHS.name, Requirement.SAMPLES.name


def by_masks() -> AbstractContextManager[None]:
    return stand_ins.traced({pack_padded_sequence: _pack, pad_packed_sequence: _pad})


@dataclass(frozen=True)
class Packing:
    """How the rows of packed sequences lie among the steps and samples of padded ones."""

    live: Tensor  # by step and sample, as is the next
    rows: Tensor
    places: Tensor  # by row

    @staticmethod
    def of(batch_sizes: Tensor, rows: int, samples: int) -> "Packing":
        ends = batch_sizes.cumsum(0) + _zero_if(batch_sizes[:1] == samples, _SAMPLES)
        sample, row = (torch.arange(count, device="cpu") for count in (samples, rows))
        starts, live = ends - batch_sizes, sample < batch_sizes[:, None]
        step = torch.searchsorted(ends, row, right=True)
        return Packing(live, (starts[:, None] + sample).where(live, 0), step * samples + row - starts[step])


def samples_in(batch_sizes: Tensor, rows: int) -> int:
    """`batch_sizes[0]`, as a size."""
    return (torch.arange(rows, device="cpu") < batch_sizes[0]).nonzero().shape[0]


def _pack(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    x = input.transpose(0, 1) if batch_first else input
    if not (
        isinstance(lengths, Tensor)
        and lengths.is_cpu
        and x.is_cpu
        and x.numel()
        and lengths.shape == x.shape[1:2]
    ):
        return pack_padded_sequence(input, lengths, batch_first, enforce_sorted)
    lengths, order = lengths.long(), None
    if not enforce_sorted:
        lengths, order = lengths.sort(descending=True)
        x = x.index_select(1, order)
    is_sorted = lengths <= torch.cat([lengths.new_full((1,), x.shape[0]), lengths[:-1]])
    lengths = lengths + _zero_if(is_sorted & (lengths > 0), _LENGTHS)
    live = torch.arange(x.shape[0], device="cpu")[:, None] < lengths
    counts = live.sum(1)
    rows, batch_sizes = x[live], counts[counts > 0]
    for tensor in (rows, batch_sizes):
        torch._check(tensor.shape[0] > 0)
    return PackedSequence(rows, batch_sizes, order)


def _pad(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    rows, batch_sizes, _, order = sequence
    if not rows.is_cpu:
        return pad_packed_sequence(sequence, batch_first, padding_value, total_length)
    packing = Packing.of(
        batch_sizes, rows.shape[0], samples_in(batch_sizes, rows.shape[0]) if order is None else len(order)
    )
    live, places = packing.live, packing.rows
    if total_length is not None:
        torch._check(total_length >= live.shape[0])
        live, places = (
            torch.constant_pad_nd(x, (0, 0, 0, total_length - x.shape[0])) for x in (live, places)
        )
    if order is not None:
        live, places = live[:, order], places[:, order]
    padded = rows[places].masked_fill(~live[(..., *[None] * (rows.dim() - 1))], padding_value)
    if batch_first:
        padded = padded.transpose(0, 1) if order is None else padded.transpose(0, 1).contiguous()
    return padded, live.sum(0)


def _zero_if(holds: Tensor, requirement: str) -> Tensor:
    return WITHIN((~holds).long(), 0.0, 0.0, requirement)
