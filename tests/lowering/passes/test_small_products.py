"""Products of small matrices, which need no driver."""

import pytest
import torch
from harness import check, sample


def is_a_plain_sum(report):
    return all("sum(" in kernel.ir for kernel in report.kernels)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((71, 3, 3), (71, 3, 3)),
        ((67, 4, 4), (67, 4, 1)),
        ((67, 1, 5), (67, 5, 2)),
        ((5, 19, 21), (5, 21, 23)),
        ((1031, 3), (3, 2)),
        ((131, 7), (7, 150)),
    ],
)
def test_each_layout(left, right):
    def products(a, b, a_by_columns, b_by_columns):
        return (a @ b).relu(), a_by_columns @ b, a @ b_by_columns

    a, b = sample(*left), sample(*right)
    a.view(-1)[4], b.view(-1)[-1] = torch.nan, torch.inf
    report = check(products, a, b, a.mT.contiguous().mT, b.mT.contiguous().mT)
    assert "sum(" in report.kernels[0].ir


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_types(dtype):
    assert is_a_plain_sum(check(torch.matmul, *sample(2, 40, 5, 5, dtype=dtype), kernels=1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_driver_takes_tiny_matrices_of_any_size(dtype):
    def pair(*sizes):
        batch, rows, depth, columns = sizes
        return sample(batch, rows, depth, dtype=dtype), sample(batch, depth, columns, dtype=dtype)

    def products(a, b):
        return (a @ b).relu(), a @ a.mT

    check(products, *pair(9, 3, 4, 5), more=[pair(7, 16, 15, 2), pair(3, 17, 2, 18)], dynamic=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_driver_takes_a_tiny_result_of_any_depth(dtype):
    def pair(depth, rows, columns):
        return sample(depth, rows, dtype=dtype) / 8, sample(depth, columns, dtype=dtype)

    more = [pair(17, 16, 8), pair(1024, 2, 16), pair(9, 3, 2)]
    check(lambda a, b: (a.mT @ b).relu(), *pair(131, 5, 7), more=more, dynamic=True)


def test_a_batch_of_any_size():
    more = [(sample(count, 3, 3), sample(count, 3, 3)) for count in (2, 77)]
    assert is_a_plain_sum(check(lambda a, b: a @ b @ a.mT, sample(30, 3, 3), sample(30, 3, 3), more=more))
