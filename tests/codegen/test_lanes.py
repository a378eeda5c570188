"""Each way in which the C++ loops fetch and combine lanes, at each vector width."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import check, check_interpreted, sample

import fuseline


def source_of(report):
    return "\n".join(kernel.source for kernel in report.kernels)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_short_strides(each_width, dtype):
    def strided(x):
        return [F.pad(x[first::step], (2, 3)) for first, step in ((0, 2), (1, 3), (2, 4), (0, 5), (6, 8))]

    assert "load_stepping" in source_of(check(strided, sample(311, dtype=dtype), exact=True))


@pytest.mark.parametrize("width", [2, 5, 8, 11])
def test_narrow_rows(each_width, width):
    check(
        lambda x: (x.softmax(-1), x.cumsum(-1), x.argmax(-1)), sample(131, width), more=[(sample(70, width),)]
    )


def test_narrow_rows_of_float64(each_width):
    check(lambda x: x.mT.contiguous(), sample(3, 6, 16, dtype=torch.float64), exact=True)


def test_rolled_and_repeated_rows(each_width):
    def moved(x):
        spread = x.repeat_interleave(40, 0).t().flatten()[3:]
        return x.roll(1, 1) + x.roll((2, -19), (0, 1)), x.roll(77), x.repeat(1, 3)[:, 5:], spread

    report = check(moved, sample(3, 131), more=[(sample(4, 70),), (sample(5, 20),)], exact=True)
    assert "__builtin_expect" in source_of(report)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_the_interior_of_a_padded_row(each_width, mode):
    more = [(sample(2, 3, length),) for length in (64, 20)]
    check(lambda x: F.pad(x, (3, 19), mode), sample(2, 3, 131), more=more, exact=True)


def test_the_pieces_of_a_joined_row(each_width):
    def inputs(*widths):
        return [sample(3, width) for width in widths]

    more = [inputs(37, 90, 2, 64), inputs(3, 2, 70, 5)]
    report = check(lambda *parts: torch.cat(parts, 1).flip(1), *inputs(50, 13, 64, 35), more=more, exact=True)
    assert "else if" in source_of(report)


def test_a_piece_that_is_not_chosen_is_still_checked():
    fast = fuseline.compile(lambda x, at: torch.where(torch.arange(131) < 50, x[at], 0), strict=True)
    with pytest.raises(IndexError):
        fast(sample(120), torch.arange(131).roll(-20))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_whole_and_partial_tiles(each_width, dtype):
    more = [(sample(2, 1040, 19, dtype=dtype),), (sample(2, 3, 5, dtype=dtype),)]
    check(lambda x: x.mT.contiguous(), sample(2, 37, 1050, dtype=dtype), more=more, exact=True)


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_lookups_near_and_far(each_width, index_type):
    def looked_up(tables, near, far):
        return [
            [table[1:].index_select(0, at) for at in (near, far)] + [table[:5].index_select(0, far % 5)]
            for table in tables
        ]

    dtypes = torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int8, torch.bool
    near, far = torch.linspace(0, 199, 131), torch.randint(200, (131,))
    tables = [sample(201, dtype=dtype) for dtype in dtypes]
    report = check(looked_up, tables, near.to(index_type), far.to(index_type), exact=True)
    assert "look_up" in source_of(report)


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_a_bad_index_in_any_lane_raises(each_width, index_type):
    fast = fuseline.compile(lambda x, at: x.index_select(0, at), strict=True)
    for place, bad in itertools.product((0, 17, 36), (-1, 50, torch.iinfo(index_type).min)):
        at = torch.arange(37, dtype=index_type)
        at[place] = bad
        with pytest.raises(IndexError):
            fast(sample(50), at)


def test_lookups_in_two_dimensions(each_width):
    def inputs(channels, height, width, count):
        return sample(channels, height, width), *(
            torch.randint(-side, side, (count,)) for side in (height, width)
        )

    check(
        lambda x, rows, columns: x[:, rows, columns],
        *inputs(9, 4, 5, 131),
        more=[inputs(9, 7, 3, 40)],
        exact=True,
    )


def test_scans_through_the_lanes(each_width):
    def scans(x):
        return x.cumsum(-1), (x > 0).cumsum(-1), x.cummax(-1), x.logcumsumexp(-1), x.half().cumsum(-1)

    x = sample(4, 131)
    x[1, 40], x[1, 90], x[2, 17], x[3, :20] = torch.inf, -torch.inf, torch.nan, -torch.inf
    assert "ParallelScan" in source_of(check(scans, x, more=[(sample(2, 33),)]))


@pytest.mark.parametrize("rows", [1, 19])
def test_scans_without_digits_to_spare_keep_their_order(each_width, rows):
    factors = torch.full((rows, 40), 1e200, dtype=torch.float64).index_fill(1, torch.tensor(0), 0)
    check(lambda x, y: (x.cumsum(-1), y.cumprod(-1)), sample(rows, 131).double().relu(), factors, exact=True)


def test_scans_and_scatters_down_columns(each_width):
    def down(x, at):
        return x.cumsum(0), x[:5].index_add(0, at, x), x[:5].index_reduce(0, at, x, "amax")

    more = [(sample(7, 5), torch.randint(5, (7,)))]
    assert "run_of_vectors" in source_of(check(down, sample(9, 300), torch.randint(5, (9,)), more=more))


def test_tables_large_enough_to_prefetch():
    def looked_up(table, ids, columns):
        return F.embedding(ids, table), F.embedding_bag(ids, table), table.gather(1, columns)

    check(looked_up, sample(4100, 70), torch.randint(4100, (9, 20)), torch.randint(70, (4100, 50)))


def bags(features, count=70):
    offsets = torch.tensor([0, 0, 3, 3, 20, 21, count - 2, count])
    return sample(11, features), torch.randint(11, (count,)), offsets


@pytest.mark.parametrize("features", [1, 3, 300])
def test_ragged_bags(each_width, features):
    def bagged(table, ids, offsets):
        return (
            F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=ids / 7),
            F.embedding_bag(ids, table, offsets, mode="mean", padding_idx=4),
            F.embedding_bag(ids, table, offsets, mode="max", include_last_offset=True),
        )

    check(bagged, *bags(features), more=[bags(features, 300)])


def test_bags_with_other_offsets_share_a_kernel_but_not_a_loop():
    def bagged(table, ids, offsets):
        return F.embedding_bag(ids, table, offsets) + F.embedding_bag(ids, table, offsets // 2)

    assert source_of(check(bagged, *bags(20), kernels=1)).count("j0 = (index_") == 2
    check_interpreted(bagged, *bags(20))


def test_the_first_bag_must_start_at_zero():
    table, ids, offsets = bags(4)
    with pytest.raises(RuntimeError, match="start at 0"):
        fuseline.compile(F.embedding_bag, strict=True)(ids, table, offsets.clamp(min=1))


@pytest.mark.parametrize("channels", [3, 19])
def test_sampling_and_its_gradients(each_width, channels):
    def sampled(x, grid, gradient):
        backward = torch.ops.aten.grid_sampler_2d_backward(gradient, x, grid, 0, 0, False, [True, True])
        return F.grid_sample(x, grid, align_corners=False), backward

    def inputs(height, width):
        return sample(2, channels, height, width), sample(2, 7, 9, 2), sample(2, channels, 7, 9)

    check(sampled, *inputs(5, 6), more=[inputs(4, 7)])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_resizing_by_few_and_by_many_taps(each_width, layout):
    def resized(x):
        sizes = (5, 9), (30, 100), (70, 200)
        filtered = [F.interpolate(x, size, mode="bicubic", antialias=True) for size in sizes]
        return filtered, [F.interpolate(x, size, mode="bilinear") for size in sizes]

    x = sample(1, 3, 41, 131).contiguous(memory_format=layout)
    x[0, 1, 20, 130] = torch.nan
    check(resized, x)
