"""Partial updates of inputs, as of a key-value cache."""

import pytest
import torch
from harness import sample

import fuseline


def copy_rows(cache, new, rows):
    cache.index_copy_(2, rows, new * 2)
    return cache.sum(2)


def put_rows(cache, new, rows):
    cache[:, :, rows] = new * 2
    return cache.sum(2)


def add_rows(cache, new, rows):
    cache.index_add_(2, rows, new)
    return cache.sum(2)


def assign_slice(cache, new, rows):
    cache[:, :, 3:5] = new * 2
    return cache.sum(2)


def assign_row(cache, new, rows):
    cache[:, :, -2] = new[:, :, 0]
    return cache.sum(2)


def arguments():
    return sample(2, 3, 50, 8), sample(2, 3, 2, 8), torch.tensor([7, 4])


@pytest.mark.parametrize("update", [copy_rows, put_rows, add_rows, assign_slice, assign_row])
def test_only_the_new_elements_are_written(check, update):
    *writes, _ = check(update, *arguments()).kernels
    assert len(writes) <= 1 + (update is add_rows)  # a sum's indices are checked first
    cache = arguments()[0]
    assert 0 < sum(write.bytes for write in writes) < cache.nbytes / 5


def test_old_elements_that_are_still_needed_survive(check):
    def update(cache, other, new, rows):
        old = cache * 2
        cache.index_copy_(2, rows, new)
        other[:, :, 1:] = other[:, :, :-1].clone()
        return old + cache, other + 1

    cache, new, rows = arguments()
    check(update, cache, sample(2, 3, 50, 8), new, rows)


def test_a_result_equal_to_the_update_is_a_tensor_of_its_own():
    def update(cache, new, rows):
        result = cache.index_copy(2, rows, new)
        cache.copy_(result)
        return result

    cache, new, rows = arguments()
    result = fuseline.compile(update, strict=True)(cache, new, rows)
    assert torch.equal(result, cache) and result.data_ptr() != cache.data_ptr()


def test_a_slice_at_a_changing_position(check):
    def update(cache, new, start):
        cache[:, :, start : start + new.shape[2]] = new
        return cache.sum(2)

    cache = sample(2, 3, 50, 8)
    more = [(cache, sample(2, 3, length, 8), start) for length, start in ((3, 9), (5, 45), (2, 20))]
    check(update, cache, sample(2, 3, 4, 8), 5, more=more)


def test_a_chain_of_scatters_copies_nothing_between_them(check):
    def chained(x, rows):
        first = torch.zeros_like(x).index_add(0, rows, x[:4])
        second = first.index_add(0, rows.flip(0), x[4:8])
        return second.index_add(0, rows // 2, first[:4] * 0 + second[:4]).index_copy(0, rows, x[1:5])

    def forked(x, rows):
        first = x.index_add(0, rows, x[:4])
        return first.index_add(0, rows, x[4:8]), first.index_fill(0, rows, 2)

    inputs = sample(9, 21), torch.tensor([3, 0, 8, 5])
    check(chained, *inputs, kernels=7)
    check(forked, *inputs)
