"""Other programs of the kinds in `shipped_faults`. Those that are not strict run partly in PyTorch."""

import torch
import torch.nn.functional as F
from fault_cases import EXACT, INF, NAN, RELATIVE, Cases, ints, normal, tiled

case = CASES = Cases()


# Writes through aliases


@case(lambda: (normal(37, 37), normal(37, 37, seed=1), torch.tensor([4, 1, 2])))
def writes_that_read_other_positions(a, b, rows):
    spare = a.clone()
    a.copy_(b.t())
    b.copy_(spare)
    a[:, 1:] += a[:, :-1].clone()
    a[rows] = a[rows.flip(0)]
    b[0] = b[1] + b[0].flip(0)
    return a.add_(a.roll(1, 0)), b.copy_(b @ b / 8)


def _slices(first, second):
    return lambda: (lambda x: (x[first : first + 10], x[second : second + 10]))(normal(20))


def _through_numpy():
    return tuple(torch.from_numpy(piece.numpy()) for piece in _slices(0, 5)())


def _apart():
    return normal(10), normal(10, seed=1)


@case(_apart, _slices(0, 5), _slices(3, 5), _slices(0, 10), _through_numpy, _apart, strict=False)
def inputs_overlap_in_a_later_call(a, b):
    a.add_(1)
    return b * 2


@case(_slices(0, 5), _slices(3, 5), _apart, lambda: (x := ints(0, 99, 10), x.view(torch.int16)), strict=False)
def inputs_overlap_in_the_first_call(a, b):
    a.add_(1)
    return b * 2


@case(
    *[lambda make=make: (*make(), normal(10).requires_grad_()) for make in (_apart, _slices(0, 5))],
    strict=False,
)
def inputs_overlap_in_training(a, b, weight):
    a.add_(1)
    return (b + 1) * weight


@case(lambda: normal(6, 2, 5).unbind(1), lambda: normal(6, 2, 5).unbind(1)[::-1])
def inputs_interleave(keys, values):
    keys.mul_(values)
    return values.add_(keys) * 2


@case(lambda: (normal(3, 11).requires_grad_(),), strict=False)
def write_through_windows_with_gaps(x):
    y = x * 2
    y.unfold(1, 2, 4)[:, 1].fill_(1)
    return y


@case(lambda: (normal(11),), strict=False)
def write_through_windows_that_leave_a_tail(x):
    x.unfold(0, 3, 3).mul_(2)
    return x + 1


@case(lambda: (normal(11),), strict=False)
def write_through_an_expansion(x):
    y = x * 2
    y.expand(3, 11).fill_(1)
    return y


@case(lambda: (tiled([1e10, INF, 1.0], 4),), strict=False)
def write_through_a_broadcast_of_several(x):
    y = x * 2
    torch.broadcast_tensors(y, torch.ones(3, 1))[0].fill_(1)
    return y


@case(lambda: (tiled([1e10, INF, 1.0], 4),), tolerance=EXACT)
def write_through_an_expansion_that_repeats_nothing(x):
    same, wider, several, flags = x * 2, x * 3, x * 4, x > 1
    same.expand_as(x).copy_(x.flip(0))
    wider.expand(1, 1, -1).fill_(1)
    torch.broadcast_tensors(several, x[None])[0].fill_(2)
    flags.broadcast_to(x.shape)[0] = False
    return same, wider, several, flags


def _oddly_laid(rows):
    return lambda: (normal(2 * rows + 1, 7)[1::2, 2:], normal(6, rows).t(), normal(rows + 3, 4)[3:])


@case(_oddly_laid(5), _oddly_laid(9), dynamic=True, strict=False)
def views_of_written_inputs_are_returned(gapped, transposed, shifted):
    half = gapped.shape[0] // 2
    gapped.add_(1)
    transposed.cumsum_(0)
    shifted[:half] = 7
    return gapped[half:], gapped.chunk(2)[-1].t(), transposed[half], shifted[1 : half + 1]


@case(_slices(0, 10), _apart, _slices(10, 0), dynamic=True, strict=False)
def views_of_written_inputs_that_once_shared_a_storage(a, b):
    return a.add_(1)[a.shape[0] // 2 :], b.mul_(2)[b.shape[0] // 2 :]


@case(lambda: (normal(20)[2:14],), lambda: (normal(20)[1:13],), strict=False)
def write_at_an_offset_in_the_storage(x):
    x.as_strided((2,), (2,), 3).mul_(5)
    return x * 1


@case(lambda: (normal(5, 8),), tolerance=EXACT)
def bits_are_read_and_written(x):
    before = x.view(torch.uint8) + 0
    x.view(torch.int32).bitwise_xor_(-(2**31))
    return before, (x + 1).view(torch.int16), x.view(torch.int64)


@case(lambda: (torch.nn.Parameter(normal(9, 3)),), settings=[torch.no_grad])
def row_of_a_parameter_is_changed(weight):
    return weight[7].add_(1)


@case(lambda: (normal(4, 21), ints(0, 9, 5)))
def identities_give_new_tensors(x, n):
    moved = (
        torch.cat([x]),
        F.pad(x, (0, 0)),
        x.repeat(1, 1),
        x.roll(0, 0),
        x[None].sum(0),
        x.double().float(),
    )
    return (
        x + 0,
        x / 1,
        x**1,
        x.clamp(-INF, INF),
        x.exp(),
        x.exp(),
        n.floor(),
        n // 1,
        n | 0,
        x.float(),
        *moved,
    )


# Indices


def _at(position):
    return lambda: (normal(5, 6, 5).requires_grad_(), torch.tensor(position))


@case(_at(2), _at(-1), _at(5), raises=IndexError)
def index_of_no_dimensions(x, i):
    return x[i] * 2, x[..., i] + 1, x[None, i, :, i.int()] + 1, x[i, :, [0, 2]], x[x[:, 0, 0].argmax()].sum()


@case(lambda: (normal(5, 6), torch.tensor(2)), lambda: (normal(5, 6), torch.tensor(-1)))
def assignment_at_an_index_of_no_dimensions(x, i):
    x[i] = 3
    x[1:, i] = x[1:, 0] * 2
    return x + 1


@case(lambda: (normal(5, 6), torch.tensor(2)), strict=False)
def index_of_no_dimensions_gives_a_view(x, i):
    row = x[i]
    x.mul_(2)
    x[:, i].add_(1)
    return row, row + 1


@case(lambda: (normal(9, 33), torch.tensor([-2, -9])))
def negative_indices(x, i):
    steps = torch.arange(9) - 4
    return (
        x[:, i],
        x.index_fill(0, i, 1),
        x.index_put((i,), x[:2]),
        x[steps % 9],
        x[steps // 2],
        x.roll(-11, 0),
    )


@case(
    lambda: (normal(9, 9), torch.tensor([0, 1])),
    lambda: (normal(9, 9), torch.tensor([1, 2**32])),
    raises=(RuntimeError, IndexError),
)
def index_that_fits_only_in_32_bits(x, i):
    return x.index_add(0, i, x[:2])


# Empty tensors


def _empty_image():
    return (torch.empty(1, 2, 0, 6),)


@case(_empty_image, raises=IndexError)
def maximum_of_nothing(x):
    return x.max(2)


@case(_empty_image, raises=IndexError, strict=False)
def position_of_the_maximum_of_nothing(x):
    return x.argmax()


@case(_empty_image, raises=RuntimeError)
def pooling_of_nothing(x):
    return F.adaptive_avg_pool2d(x, 2)


@case(_empty_image, raises=RuntimeError)
def blending_of_nothing(x):
    return F.interpolate(x, size=(3, 9), mode="bilinear")


@case(lambda: (torch.empty(0, 6),))
def identities_of_reductions(x):
    return x.sum(0), x.mean(0), x.prod(0), x.all(), x.t() @ x, F.pad(x, (0, 0, 1, 1)), F.mse_loss(x, x)


# Tails, special values and widths


@case(lambda: (ints(9, 120, 21, dtype=torch.uint8), ints(-120, -9, 21, dtype=torch.int8), normal(21)))
def idle_lanes(a, b, x):
    return (
        a.bool().all(),
        b.max(0),
        b.cummax(0),
        100 // a,
        100 % b,
        (x.abs() + 1).amin(),
        x.prod(),
        x.logsumexp(0),
    )


def _special_pairs():
    values = torch.tensor([NAN, INF, -INF, 0.0, -0.0, 1.0, -2.5])
    return values.repeat(7), values.repeat_interleave(7)


@case(_special_pairs)
def special_values_are_not_simplified(a, b):
    signs = (1 / zero for zero in (a + 0, 0 - a, a * 0, a.relu(), (a - 0.3).ceil(), a.tanh(), a.clamp(max=0)))
    return a - a, a / a, a == a, a.maximum(b), a.clamp(b, b + 1), a % b, a // b, a**b, a.lerp(b, 0.0), *signs


@case(lambda: (tiled([-(2**63), -7, 7, 2**63 - 1], 5, torch.int64), tiled([-128, -7, 7, 127], 5, torch.int8)))
def integers_at_their_limits(wide, narrow):
    shifts = wide >> 65, wide << 64, narrow << 9, narrow >> 9
    return (
        wide // -1,
        wide % -1,
        wide.abs(),
        wide + 1 > wide,
        narrow // -1,
        narrow**3,
        narrow + narrow > 0,
        *shifts,
    )


@case(lambda: (normal(203) * 9,), tolerance=EXACT)
def each_rounding_happens(x):
    return (
        x.half().bfloat16().float(),
        x.int().float(),
        x * x + x,
        x + 1e8 - 1e8,
        x * 1e-40,
        x // 0.1,
        x.half() / 3,
    )


@case(lambda: (tiled([3e38, -3e38, 1e-45, 88.7, 89.0, -103.0, 1e10, -20.0], 5),), tolerance=RELATIVE)
def functions_at_extreme_arguments(x):
    # In torch 2.11 eager's sinh(89) overflows in float32, though the answer fits.
    sinh = x.sinh() if torch.compiler.is_compiling() else x.double().sinh().float()
    return x.exp(), x.expm1(), x.log1p(), x.tanh(), sinh, x.sin(), x.sigmoid(), F.softplus(x), x.hypot(x)


@case(lambda: (torch.ones(64, 64),))
def random_numbers_repeat_only_where_they_should(x):
    a, b, kept, filled = torch.rand_like(x), torch.rand_like(x), F.dropout(x[:1].expand_as(x)) != 0, x.clone()
    filled.t().uniform_()
    return (
        (a == b).all(),
        (kept[0] == kept[1]).all(),
        (filled[0] == filled[1]).all(),
        (a.t() == a.t().clone()).all(),
    )


# Gradients and values that go stale


@case(lambda: (normal(1, 2, 8, 10).round().requires_grad_(),))
def gradients_at_ragged_edges_and_ties(x):
    averages = F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool2d(x, 2, 3, 0, True, divisor_override=5)
    return *averages, F.max_pool2d(x, 3, 2, 1, ceil_mode=True), x.abs(), x.amax(-1), x.clamp(-1, 1)


@case(*[lambda gain=gain: (normal(5), gain) for gain in (0.0, -0.0, 0.0)], dynamic=False)
def sign_of_a_constant_zero(x, gain):
    return 1 / (x * gain)


@case(*[lambda n=n: (normal(5, 18) * 4, n) for n in (2, 3, -2)])
def integer_argument_changes(x, n):
    return x.roll(n, 0), x.tril(n), x[n] * 1, x.long() // n


@case(*[lambda level=level: (torch.full((2, 768), level),) for level in (3.3, 254.9, 3e5)])
def norms_of_equal_elements(x):
    return F.layer_norm(x, (768,), eps=1e-12), F.group_norm(x[:, None], 1, eps=1e-12).abs() < 0.1


@case(*[lambda n=n: (ints(0, 4, 3, n),) for n in (16, 40)], strict=False)
def ties_in_a_sort(x):
    return x.argsort(), x.argsort(descending=True), x.argsort(stable=True)


@case(lambda: (normal(8), normal(8).abs(), normal(4, 2)), strict=False)
def writes_through_gapped_windows_by_other_spellings(x, statistics, batch):
    mean, variance = statistics.unfold(0, 2, 3)[:2]
    return F.relu(x.unfold(0, 3, 3), True) + 0, F.batch_norm(batch, mean, variance, training=True)


@case(lambda: (torch.tensor([1e-30, 0, 3e38, 0.5]), torch.tensor([130, 200, -160, 16])), tolerance=EXACT)
def powers_of_two_that_are_out_of_range(x, exponent):
    wide = torch.ldexp(x.double(), exponent * 7)
    return torch.ldexp(x, exponent), torch.ldexp(*x.frexp()), torch.ldexp(x.half(), exponent), wide
