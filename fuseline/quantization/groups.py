"""Weights of 4 or 8 bits in groups: how they are stored, and the two ops that define what they compute.

A matrix has a row for each output. Rows are padded to whole panels, and columns to whole groups.

    weight[row, k] = (code - zero * 2**bits / 256) * step * scales[row]

`codes[panel, word, lane]` is an int32 with neighbouring codes of row `16 * panel + lane`. Its four bytes hold
four codes of 8 bits; or four of 4 bits in their low halves, and the next four in their high halves.
`groups[panel, group, :, lane]` holds a group's step and its zero, a byte each. Kernels read both as they lie.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuseline.native.constants import GROUP_BLOCK, GROUP_PANEL, VNNI_WORD

BITS, GROUP_SIZES = (4, 8), range(GROUP_BLOCK // 2, 4097, GROUP_BLOCK // 2)
CHUNK = 1 << 18  # weights that are worked on at a time, so that they stay in the cache

_WEIGHT = "Tensor codes, Tensor groups, Tensor scales, int bits, int group_size, int depth"
_library = torch.library.Library("fuseline", "FRAGMENT")
_library.define(f"grouped_linear(Tensor x, {_WEIGHT}) -> Tensor")
_library.define(f"grouped_rows(Tensor? ids, {_WEIGHT}) -> Tensor")
LINEAR, ROWS = torch.ops.fuseline.grouped_linear.default, torch.ops.fuseline.grouped_rows.default


def shapes(rows: int, depth: int, bits: int, group_size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of `codes` and `groups`."""
    panels, groups = -(-rows // GROUP_PANEL), -(-depth // group_size)
    return (panels, groups * group_size * bits // 32, GROUP_PANEL), (panels, groups, 2, GROUP_PANEL)


def pack(codes: Tensor, steps: Tensor, zeros: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """`codes` and `groups`, from bytes by row and column and by row and group."""

    def in_panels(table: Tensor) -> Tensor:
        return F.pad(table, (0, 0, 0, -len(table) % GROUP_PANEL)).unflatten(0, (-1, GROUP_PANEL))

    words = in_panels(codes).unflatten(2, (-1, 8 // bits, VNNI_WORD))
    words = words[..., 0, :] if bits == 8 else words[..., 0, :] | words[..., 1, :] << 4
    groups = torch.stack([in_panels(steps).mT, in_panels(zeros).mT], 2)
    return words.contiguous().view(torch.int32)[..., 0].mT.contiguous(), groups.contiguous()


def _widened(words: Tensor, groups: Tensor, scales: Tensor, bits: int, depth: int) -> Tensor:
    """Rows in float32, from their words by row, and their steps and zeros by row and group."""
    codes = words.contiguous().unsqueeze(-1).view(torch.uint8)
    codes = codes if bits == 8 else torch.cat([codes & 15, codes >> 4], -1)
    steps, zeros = groups.float().split(1, -1)
    rows = codes.flatten(1).unflatten(1, (groups.shape[1], -1)).float()
    return rows.sub_(zeros * 2.0 ** (bits - 8)).mul_(steps).flatten(1)[:, :depth].mul_(scales[:, None])


def _span(
    start: int, end: int, codes: Tensor, groups: Tensor, scales: Tensor, bits: int, depth: int
) -> Tensor:
    """The rows from the first of a panel on."""
    scales, panels = scales[start:end], slice(start // GROUP_PANEL, -(-end // GROUP_PANEL))
    words, groups = (table[panels].movedim(-1, 1).flatten(0, 1)[: len(scales)] for table in (codes, groups))
    return _widened(words, groups, scales, bits, depth)


def _rounded(x: Tensor, group_size: int) -> Tensor:
    """Each block of a row becomes multiples of its own step, from -127 to 127."""
    depth, block = x.shape[-1], math.gcd(group_size, GROUP_BLOCK)
    blocks = F.pad(x.float(), (0, -depth % block)).unflatten(-1, (-1, block))
    step = (blocks.abs().amax(-1, keepdim=True) * (1 / 127)).clamp_min(torch.finfo(torch.float32).tiny)
    return ((blocks / step).round() * step).flatten(-2)[..., :depth]


def _linear(x: Tensor, *weight: Any) -> Tensor:
    """The product of the rounded input and the weight, in float32."""
    codes, groups, scales, bits, group_size, depth = weight
    result, x = _empty_product(x, *weight), _rounded(x, group_size)
    rows = GROUP_PANEL * max(4 * CHUNK // (GROUP_PANEL * depth), 16)
    with torch.autocast(x.device.type, enabled=False):
        for start in range(0, result.shape[-1], rows):
            part = _span(start, start + rows, codes, groups, scales, bits, depth)
            result[..., start : start + rows] = F.linear(x, part)
    return result


def _rows(ids: Tensor | None, *weight: Any) -> Tensor:
    """These rows of the weight in float32, or all of them."""
    codes, groups, scales, bits, _, depth = weight
    result = _empty_rows(ids, *weight)
    if ids is None:
        return result.copy_(_span(0, len(scales), codes, groups, scales, bits, depth))
    ids = ids.flatten()
    scales = F.embedding(ids, scales[:, None])[:, 0]  # which refuses a bad id as an embedding does
    words, groups = (table[ids // GROUP_PANEL, ..., ids % GROUP_PANEL] for table in (codes, groups))
    return result.copy_(_widened(words, groups, scales, bits, depth).reshape(result.shape))


def _require_whole(codes: Tensor, groups: Tensor, scales: Tensor, bits: int, size: int, depth: int) -> None:
    """Kernels rely on this."""
    types = (codes.dtype, groups.dtype, scales.dtype, scales.dim())
    torch._check(
        types == (torch.int32, torch.uint8, torch.float32, 1)
        and bits in BITS
        and size in GROUP_SIZES
        and (codes.shape, groups.shape) == shapes(scales.shape[0], depth, bits, size),
        lambda: "A quantized weight is damaged: its codes, groups and scales do not fit together.",
    )


def _empty_product(x: Tensor, *weight: Any) -> Tensor:
    _require_whole(*weight)
    torch._check(
        x.is_floating_point() and x.dim() > 0 and x.shape[-1] == weight[-1],
        lambda: f"This layer takes {weight[-1]} floating-point features, not {x.dtype} of {list(x.shape)}.",
    )
    return x.new_empty((*x.shape[:-1], weight[2].shape[0]), dtype=torch.float32)


def _empty_rows(ids: Tensor | None, *weight: Any) -> Tensor:
    _require_whole(*weight)
    scales, depth = weight[2], weight[-1]
    if ids is None:
        return scales.new_empty((scales.shape[0], depth))
    is_integer = ids.dtype in (torch.int32, torch.int64)
    torch._check(is_integer, lambda: f"An embedding takes int32 or int64 indices, not {ids.dtype}.")
    return scales.new_empty((*ids.shape, depth))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.dtype, ctx.settings = inputs[0].dtype, inputs[4:]


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The input's gradient passes straight through its rounding."""
    return (gradient @ ROWS(None, *ctx.saved_tensors, *ctx.settings)).to(ctx.dtype), *[None] * 6


_library.impl("grouped_linear", _linear, "CompositeExplicitAutograd")
_library.impl("grouped_rows", _rows, "CompositeExplicitAutograd")
torch.library.register_fake(LINEAR, _empty_product, lib=_library)
torch.library.register_fake(ROWS, _empty_rows, lib=_library)
torch.library.register_autograd(LINEAR, _differentiate, setup_context=_save, lib=_library)
