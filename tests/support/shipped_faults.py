"""Small programs, each modelled on a public bug report against a fusion compiler. Eager is right in each."""

from functools import partial

import torch
import torch.nn.functional as F
from fault_cases import EXACT, INF, NAN, RELATIVE, Cases, ints, normal, tiled
from harness import default_dtype, threads

case = CASES = Cases()


# Aliasing and mutation order


# Protective clone removed, copy overlaps itself: https://github.com/pytorch/pytorch/issues/197829
@case(lambda: (normal(9, 70),))
def delay_line(history):
    steps = history.shape[0]
    older = history.narrow(0, 0, steps - 2).clone()
    history.narrow(0, 2, steps - 2).copy_(older)
    return history


# Write-back fused with a read at other positions: https://github.com/pytorch/pytorch/issues/198270
@case(lambda: (normal(6, 37), torch.tensor([4, 1]), normal(2, 37, seed=1)))
def patch_then_antisymmetrise(table, rows, patch):
    table[rows] = patch
    table -= torch.flip(table, dims=[0])
    return table


# Lazy reader of a dtype view scheduled after the mutation: https://github.com/pytorch/pytorch/issues/198101
@case(lambda: (ints(-900, 900, 3, 10, dtype=torch.int32),))
def halves_before_overwrite(words):
    halves = words.view(torch.int16) + 3
    halves.mul_(5)
    words[:, 4:].fill_(77)
    return halves.view(torch.int32)


# Identity arithmetic folded, output is the input: https://github.com/pytorch/pytorch/issues/197893
@case(lambda: (normal(4, 21), 1.0))
def unit_gain(signal, gain):
    return signal * gain


# Load hoisted above an atomic add to a size-1 buffer: https://github.com/pytorch/pytorch/issues/191571
@case(lambda: (normal(13, 6), torch.zeros(13, dtype=torch.int64)))
def share_of_group_total(values, group):
    totals = values.new_zeros(1, values.shape[1])
    totals.scatter_add_(0, group[:, None].expand_as(values), values)
    return values - totals[group]


# Vector tails and masks


# Idle lanes enter an 8-bit min/max: https://github.com/pytorch/pytorch/issues/191499
@case(lambda: (ints(9, 120, 21, dtype=torch.uint8), ints(-120, -9, 21, dtype=torch.int8)))
def byte_extremes(positive, negative):
    return positive.amin(), positive.argmin(), negative.amax(), negative.argmax()


# Unmasked lanes take part in an atomic add: https://github.com/pytorch/pytorch/issues/178871
@case(lambda: (normal(21, 1), torch.tensor([1.5]), torch.zeros(21, 1, dtype=torch.int64)))
def pooled_with_offset(parts, offset, slot):
    return parts.new_zeros(1, 1).scatter_add(0, slot, parts + offset)


# NaN, inf, signed zero, arg-reductions


def _rows_with_nan():
    t = normal(5, 37)
    t[0, 0] = t[1, 17] = t[2, 36] = t[3, 5] = t[3, 30] = NAN
    t[4] = -INF
    return (t,)


# Arg-reductions skip NaN: https://github.com/pytorch/pytorch/issues/118266
@case(_rows_with_nan)
def extremes_with_nan(rows):
    return rows.argmax(1), rows.argmin(1), rows.amax(1)


# Times-zero folded, NaN and inf lost: https://github.com/pytorch/pytorch/pull/186281
@case(lambda: (tiled([INF, 2.0, NAN, -INF, -3.0], 5),))
def poison_probe(values):
    return values * 0 + 7


# Division and negative indices


# Float floor-division done as floor(a / b): https://github.com/pytorch/pytorch/issues/197895
@case(lambda: (tiled([2.0, 4.0, 3.0, -2.0, 7.5], 5), tiled([0.2, 0.1, 0.1, 0.2, -2.0], 5)), tolerance=EXACT)
def bucket_number(amount, width):
    return torch.div(amount, width, rounding_mode="floor")


# Smallest int divided by -1 raises SIGFPE: https://github.com/pytorch/pytorch/issues/184406
@case(lambda: (tiled([-(2**31), -7, 7, -(2**31)], 5, torch.int32), tiled([-1, 2, -2, 3], 5, torch.int32)))
def signed_quotient(top, bottom):
    return top // bottom


# Negative gather index not wrapped: https://github.com/pytorch/pytorch/pull/102602
@case(lambda: (normal(2, 9, 33),))
def last_tokens(sequence):
    return sequence[:, [-2, -9]] * 2


# Integer width


# Signed wrap-around is undefined in the emitted C++: https://github.com/pytorch/pytorch/issues/190764
@case(
    lambda: (
        tiled([2**31 - 1, -(2**31), 2**30 + 9], 2, torch.int32).view(2, 3),
        tiled([5, -3, 2**30], 2, torch.int32).view(2, 3),
    )
)
def wrapped_then_widened(a, b):
    return (a * b + a + b).sum(1)


def _far_apart_rows():
    # 2 GiB of address space, only three pages touched
    step = 2**30 + 4096
    rows = torch.empty(2 * step + 40, dtype=torch.uint8).as_strided((3, 40), (step, 1))
    rows.copy_(ints(0, 200, 3, 40, dtype=torch.uint8))
    return (rows,)


# Offsets beyond 2**31 with 32-bit indexing: https://github.com/pytorch/torchdynamo/issues/1821
@case(_far_apart_rows)
def read_past_two_gib(rows):
    return rows.float() + 0.5


# Bool, uint8, dtype rules


# Masks from different element widths fail to compile: https://github.com/pytorch/pytorch/issues/141559
@case(lambda: (ints(0, 9, 43), ints(0, 9, 43, seed=1, dtype=torch.uint8), normal(43, dtype=torch.float64)))
def mixed_width_filter(ids, level, score):
    return ((ids != 4) & (level < 6)) | (score > 1)


# Any() of uint8 must stay uint8: https://github.com/pytorch/pytorch/issues/198081
@case(lambda: (ints(0, 2, 6, 3, dtype=torch.uint8),))
def occupancy_code(cells):
    return cells.any(1) * 250 + 9


# Rounding and accuracy


# Explicit bf16/fp16 round trip dropped: https://github.com/pytorch/pytorch/issues/176565
@case(lambda: (normal(7, 29),), tolerance=EXACT)
def quantisation_residue(weights):
    return weights - weights.bfloat16().float(), weights - weights.half().float()


# Float32 accumulation cancels, underflows and overflows: https://github.com/pytorch/pytorch/issues/197089
@case(
    lambda: (torch.stack([normal(999) + 3e5, normal(999, seed=1) * 1e-27, normal(999, seed=2) * 1e27]),),
    tolerance=RELATIVE,
)
def spread_at_extreme_scales(samples):
    return samples.std(dim=1)


# One running float32 accumulator per lane: https://github.com/pytorch/pytorch/issues/154703
@case(lambda: (torch.full((2**23 + 5,), 0.3),), tolerance=RELATIVE)
def long_average(readings):
    return readings.mean()


# Vector body overflows where the scalar tail does not: https://github.com/pytorch/pytorch/issues/198134
@case(
    lambda: (tiled([3e180, 2.0, 9e299], 7, torch.float64), tiled([4e24, -0.5, -6e30], 7)), tolerance=RELATIVE
)
def huge_inverse_hyperbolics(wide, narrow):
    return wide.acosh(), narrow.asinh()


# RNG


# Random offsets assumed contiguous, masks repeat across channels:
# https://github.com/pytorch/pytorch/issues/198333
@case(lambda: (torch.ones(2, 256, 16),))
def dropout_channels_differ(ones):
    kept = F.dropout(ones.transpose(1, 2), 0.5, True).contiguous() != 0
    some_twin = (kept[:, 1:] == kept[:, :-1]).all(-1).any()
    rate_plausible = (kept.float().mean() - 0.5).abs() < 0.05
    return some_twin, rate_plausible


# Strides


# Requested output strides ignored: https://github.com/pytorch/pytorch/issues/130394
@case(lambda: (normal(6, 5),))
def pitched_output(block):
    return block.new_empty_strided((6, 5), (12, 1)).copy_(block.exp())


# Empty tensors, bad indices


# Resize reads from an empty buffer instead of raising: https://github.com/pytorch/pytorch/issues/197095
@case(lambda: (torch.empty(1, 2, 0, 6),), raises=(RuntimeError, IndexError))
def enlarge_empty_image(image):
    return F.interpolate(image, size=(3, 9), mode="nearest")


def _storage_free_zeros():
    leaf = normal(19).requires_grad_()
    return torch.autograd.grad(leaf.sgn(), leaf, torch.ones(19))


# ZeroTensor input has no storage: https://github.com/pytorch/pytorch/issues/197067
@case(_storage_free_zeros)
def shift_zero_gradient(grad):
    return grad[2:] - 1.5


# Exception thrown inside an OpenMP region aborts the process:
# https://github.com/pytorch/pytorch/issues/195402
@case(lambda: (normal(4, 40_000), torch.tensor([0, 4, 2])), raises=(RuntimeError, IndexError))
def lookup_beyond_table(table, keys):
    return table.relu()[keys]


# Attention rewrites


def _attention_inputs():
    allowed = torch.ones(6, 6, dtype=torch.bool).tril()
    allowed[2] = False
    return (*(normal(2, 3, 6, 8, seed=s) for s in range(3)), allowed)


# Fusion changes the result for fully masked rows: https://github.com/pytorch/pytorch/issues/100318
@case(_attention_inputs)
def fully_masked_row(q, k, v, allowed):
    logits = q @ k.mT / 8**0.5
    finite_fill = logits.masked_fill(~allowed, -1e9).softmax(-1) @ v  # that row: mean of v
    infinite_fill = logits.masked_fill(~allowed, -INF).softmax(-1) @ v  # that row: NaN
    return finite_fill, infinite_fill, F.scaled_dot_product_attention(q, k, v, allowed)  # that row: 0


# Gradients


# Overhanging pool window divided by the full kernel size: https://github.com/pytorch/pytorch/issues/198119
@case(lambda: (normal(1, 2, 8, 10).requires_grad_(),))
def ragged_average_pool(image):
    return F.avg_pool2d(image, kernel_size=3, stride=3, ceil_mode=True)


# Dynamic shapes, stale state, caches, processes


# Symbolic size times a float scale rounds differently: https://github.com/pytorch/pytorch/issues/147261
@case(lambda: (normal(1, 1, 300 * 396),), lambda: (normal(1, 1, 300 * 41),), dynamic=True)
def decimate(wave):
    return F.interpolate(wave, scale_factor=1 / 300, mode="nearest")


# Python float baked into a reused kernel: https://github.com/pytorch/pytorch/issues/194976
@case(
    lambda: (normal(5, 18) * 4, 0.25), *[lambda c=c: (normal(5, 18) * 4, c) for c in (0.75, 3.0, 0.25, 1.5)]
)
def capped_activation(values, cap):
    return values.clamp(min=-cap, max=cap) * values.sigmoid().clamp(max=cap)


_HEAD = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8)).eval().requires_grad_(False)


def _load_checkpoint(seed):
    _HEAD.load_state_dict(
        {
            key: normal(*t.shape, seed=seed + n).abs() + 0.1 if t.is_floating_point() else t
            for n, (key, t) in enumerate(_HEAD.state_dict().items())
        }
    )
    return (normal(2, 3, 9, 9),)


# Folded weights survive load_state_dict: https://github.com/pytorch/pytorch/issues/104984
@case(lambda: _load_checkpoint(10), lambda: _load_checkpoint(50))
def head_after_reload(images):
    return _HEAD(images)


# Key omits the default dtype: https://github.com/pytorch/pytorch/pull/184500
@case(lambda: (), settings=[partial(default_dtype, dtype) for dtype in (torch.float32, torch.float64)])
def ambient_dtype_ramp():
    return torch.ones(11).cumsum(0) / 3


# Count baked into the cached kernel (reported as a slowdown):
# https://github.com/pytorch/pytorch/issues/167463
@case(lambda: (ints(0, 99, 200_003),), settings=[partial(threads, count) for count in (1, 2, 1)])
def total_under_thread_change(counts):
    return (counts * 3).sum(), counts.argmax()
