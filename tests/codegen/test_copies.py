"""Nests that only move elements, which the C++ back end copies stretch by stretch."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, on_threads, sample

import fuseline


def is_copied(report):
    return all("copy_stretch" in kernel.source for kernel in report.kernels)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.bool])
def test_joined_rows(each_width, dtype):
    def inputs(*widths):
        return [sample(3, width, dtype=dtype) for width in widths]

    more = [inputs(37, 90, 2, 64), inputs(3, 2, 5000, 7)]
    assert is_copied(
        check(lambda *parts: torch.cat(parts, 1), *inputs(450, 1, 64, 35), more=more, exact=True)
    )


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_stack_of_many_is_written_once(dim):
    parts = [sample(3, 37) if at % 5 else sample(37, 3).t() for at in range(70)]
    assert is_copied(check(lambda *parts: torch.stack(parts, dim), *parts, kernels=1, exact=True))


@pytest.mark.parametrize("mode", ["constant", "circular"])
def test_a_padded_image_is_written_once(mode):
    more = [(sample(2, 3, 4, 21),), (sample(2, 3, 9, 200),)]
    report = check(
        lambda x: F.pad(x, (1, 19, 3, 2), mode), sample(2, 3, 5, 37), more=more, kernels=1, exact=True
    )
    assert is_copied(report)


def test_padding_that_also_crops():
    more = [(sample(9, 50, dtype=torch.float16),)]
    x = sample(5, 131, dtype=torch.float16)
    assert is_copied(check(lambda x: F.pad(x, (-7, 40, 2, -1), value=-0.0), x, more=more, exact=True))


def test_windows_and_triangles():
    assert is_copied(check(lambda x: F.unfold(x, 3, dilation=2, padding=3), sample(2, 3, 9, 35), exact=True))
    assert is_copied(check(lambda x: x.triu(-2).tril(30), sample(2, 70, 67), exact=True))


@pytest.mark.parametrize("count", [2, 14])
def test_slices_assigned_one_after_another(count):
    def assigned(x, y):
        for at in range(count):
            x = x.slice_scatter(y[at], 1, 5 * at + 1, 5 * at + 8)
        return x

    report = check(assigned, sample(3, 131), sample(count, 3, 7), exact=True)
    assert all(kernel.source.count("copy_stretch") < 60 for kernel in report.kernels)


def test_short_rows_that_are_looked_up():
    table, ids = sample(90_000, 3), torch.randint(-90_000, 90_000, (131,))
    assert is_copied(check(lambda table, ids: table[ids], table, ids, exact=True))
    with pytest.raises(IndexError):
        fuseline.compile(lambda table, ids: table[ids], strict=True)(table, ids + 90_000)


def test_threads_that_begin_within_a_row_of_tasks():
    x, fast = sample(7, 11, 13, 150), fuseline.compile(lambda x: x.transpose(1, 2).contiguous(), strict=True)
    assert all(torch.equal(result, x.transpose(1, 2)) for result in on_threads(lambda: fast(x)))
