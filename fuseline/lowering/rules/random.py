"""Random bits as a pure function of a seed and a position, so that any kernel can compute them again.

`rewrites/randomness.py` writes each of PyTorch's random ops in terms of the two ops defined here.
"""

from collections.abc import Sequence
from typing import Any

import torch

from fuseline.ir.index import Axis, Index, as_index, row_major
from fuseline.ir.scalar_ops import SCALAR_OPS
from fuseline.ir.sizes import Size, product
from fuseline.ir.values import Value, index_value, op, where
from fuseline.lowering.builder import Builder, Operand, Tensor, widen
from fuseline.lowering.rules.registry import lowers

SEED_WORDS = 4
_COUNTERS = 2**32

_library = torch.library.Library("fuseline", "FRAGMENT")
_library.define("seeds(int count, Device device) -> Tensor[]", tags=(torch.Tag.nondeterministic_seeded,))
_library.define("random_bits(Tensor seed, SymInt[] shape) -> Tensor")


def _draw_seeds(count: int, device: torch.device) -> Sequence[torch.Tensor]:
    """Kernels see each seed as a tensor of its own. With offsets into one, equal layers would differ."""
    rows = torch.randint(-(2**31), 2**31, (count, SEED_WORDS), dtype=torch.int32, device=device)
    return torch._foreach_mul(rows.unbind(), 1)  # an op's results may not share memory


def _random_bits(seed: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    position = torch.arange(torch.Size(shape).numel(), device=seed.device)
    first, second, *rest = seed
    key = (first, second + (position // _COUNTERS).int(), *rest)
    return SCALAR_OPS["random_bits"].reference(position.int(), *key).view(shape)


def _fake_seeds(count: int, device: torch.device) -> Any:
    return [torch.empty(SEED_WORDS, dtype=torch.int32, device=device) for _ in range(count)]


_library.impl("seeds", _draw_seeds, "CompositeExplicitAutograd")
_library.impl("random_bits", _random_bits, "CompositeExplicitAutograd")
torch.library.register_fake("fuseline::seeds", _fake_seeds, lib=_library)
torch.library.register_fake("fuseline::random_bits", lambda seed, shape: seed.new_empty(shape), lib=_library)

SEEDS, RANDOM_BITS = torch.ops.fuseline.seeds.default, torch.ops.fuseline.random_bits.default


def bits_at(builder: Builder, seed: Tensor, position: Sequence[Index | Axis], shape: Sequence[Size]) -> Value:
    """One element of `random_bits(seed, shape)`."""
    flat = row_major(map(as_index, position), shape)
    key = [seed.at([as_index(word)]) for word in range(SEED_WORDS)]
    if not builder.at_most(product(shape), _COUNTERS):
        key[1] += index_value(flat // _COUNTERS, torch.int32)
    return op("random_bits", index_value(flat, torch.int32), *key)


def threshold(probability: float) -> int:
    """The bound that `bits >> 1` is below with this probability. Halving lets it express both 0 and 1."""
    return round(probability * 2**31) - 2**30


def happens(bits: Value, probability: float) -> Value:
    return op("shift_right", bits, 1) < threshold(probability)


@lowers(RANDOM_BITS)
def random_bits(builder: Builder, seed: Tensor, _: Sequence[Size]) -> Value:
    return bits_at(builder, seed, builder.axes, builder.result.shape)


@lowers(torch.ops.aten.native_dropout_backward)
def masked_and_scaled(builder: Builder, x: Tensor, mask: Tensor, scale: Operand) -> Value:
    """Dropout and its gradient. It multiplies by the mask, so that a dropped NaN stays NaN, as in eager."""
    value = widen(x.at(builder.axes))
    return value * where(builder.element(mask, torch.bool), builder.element(scale, value.dtype), 0)
