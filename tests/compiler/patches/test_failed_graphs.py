"""A graph that raises leaves tensors and Python objects as eager does, however large its writes are."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import assert_same, sample
from torch.utils.checkpoint import checkpoint

import fuseline

ROWS = 300
GOOD, BAD = torch.tensor([2, 1]), torch.tensor([2, ROWS])


def whole_write_then_check(state, table, rows, index):
    state.mul_(2)
    return table[index]


def check_then_whole_write(state, table, rows, index):
    state.add_(table[index].sum(0))
    return table.sum()


def division_in_place(state, table, rows, index):
    return state.copy_(state.long() // (index[1] - ROWS)).sum()


def cache_then_check(state, table, rows, index):
    state[rows] = table[:2]
    return state.sum(0) + table[index]


def check_then_cache(state, table, rows, index):
    found = table[index]
    state[rows] = table[:2]
    return state[:2] + found


def cache_of_a_lookup(state, table, rows, index):
    state[3:5] = table[index]
    return state.sum(0)


def sum_then_check(state, table, rows, index):
    state.index_add_(0, rows, table[:2])
    return table[index]


def sum_that_is_read_then_check(state, table, rows, index):
    state[rows] += 1
    return state[index]


def sum_at_a_bad_index(state, table, rows, index):
    table.mul_(2)
    state.index_add_(0, index, table[:2])
    return table.sum()


def write_in_pytorch(state, table, rows, index):
    state.as_strided((5,), (2,)).add_(1)
    return table[index]


def write_then_fallback(state, table, rows, index):
    state.mul_(2)
    return torch.linalg.cholesky(torch.eye(2) * (ROWS - index))


def story(function, compile, calls=(GOOD, BAD, GOOD)):
    """The tensors and the notes after each call."""
    torch.manual_seed(0)
    state, table, notes, history = sample(ROWS, 17), sample(ROWS, 17), [], []

    def noted(*args):
        notes.append("before")
        try:
            return function(*args), notes.append("after")
        finally:
            notes.append("finally")

    run = compile(noted)
    for index in calls:
        if index is BAD:
            with pytest.raises((IndexError, RuntimeError)):
                run(state, table, GOOD + 3, index)
        else:
            history.append(run(state, table, GOOD + 3, index))
        history.append((state.clone(), table.clone(), list(notes)))
    return history


@pytest.mark.parametrize(
    "function",
    [
        *(whole_write_then_check, check_then_whole_write, division_in_place),
        *(cache_then_check, check_then_cache, cache_of_a_lookup),
        *(sum_then_check, sum_that_is_read_then_check, sum_at_a_bad_index),
        *(write_in_pytorch, write_then_fallback),
    ],
)
def test_writes_and_effects_before_an_error_happen_once(function):
    is_compiled_whole = function not in (write_in_pytorch, write_then_fallback)
    actual = story(function, lambda noted: fuseline.compile(noted, fullgraph=True, strict=is_compiled_whole))
    assert_same(actual, story(function, lambda noted: noted))


@pytest.mark.parametrize("function", [whole_write_then_check, sum_at_a_bad_index])
def test_tritons_interpreter_writes_once_too(function):
    pytest.importorskip("triton")
    actual = story(function, lambda noted: fuseline.compile(noted, target="triton", strict=True))
    assert_same(actual, story(function, lambda noted: noted))


@pytest.mark.parametrize("function", [cache_then_check, check_then_cache, sum_then_check])
def test_an_update_beside_a_check_copies_nothing(function):
    report = fuseline.explain(function, sample(ROWS, 17), sample(9, 17), GOOD + 3, GOOD)
    assert not any(f"< {ROWS * 17}" in kernel.ir for kernel in report.kernels)


@pytest.mark.parametrize("generator", [random, np.random])
def test_a_draw_before_an_error_is_made_once(generator):
    def scaled(x, index):
        return (x * generator.uniform(1, 2))[index] * generator.uniform(1, 2)

    following = []
    for run in (scaled, fuseline.compile(scaled, strict=True)):
        generator.seed(0)
        with pytest.raises(IndexError):
            run(sample(4), BAD)
        following.append(generator.random())
    assert following[0] == following[1]


def test_one_hot_needs_a_class():
    with pytest.raises(RuntimeError, match="smaller than num_classes"):
        fuseline.compile(lambda x: F.one_hot(x, 0))(GOOD)


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.parametrize("is_first", [True, False])
def test_a_collective_beside_an_error_runs_as_often_as_in_eager(process_group, is_first):
    def reduced(state, table, rows, index):
        found = table + 1 if is_first else table[index]
        dist.all_reduce(found)
        state.mul_(2)
        return found[index] if is_first else found

    outcomes = []
    for compile in (fuseline.compile, lambda noted: noted):
        before = process_group._get_sequence_number_for_group()
        outcomes.append((story(reduced, compile), process_group._get_sequence_number_for_group() - before))
    assert_same(*outcomes)


def test_an_op_on_a_distributed_tensor_counts_as_a_collective(process_group):
    from torch.distributed.tensor import DeviceMesh, DTensor, Partial

    mesh = DeviceMesh.from_group(process_group, "cpu")

    def gathered(state, parts, index):
        whole = parts.full_tensor()
        state.mul_(2)
        return whole[index]

    parts, counts = DTensor.from_local(sample(9, 5), mesh, [Partial()]), []
    for run in (fuseline.compile(gathered), gathered):
        before = process_group._get_sequence_number_for_group()
        with pytest.raises(IndexError):
            run(state := torch.ones(3), parts, GOOD + 99)
        counts.append(process_group._get_sequence_number_for_group() - before)
        assert state.tolist() == [2, 2, 2]
    assert counts[0] == counts[1]
    assert fuseline.explain(gathered, torch.ones(3), parts, GOOD).graph_breaks


def test_caches_between_collectives_leave_one_graph(process_group):
    def layers(caches, x, rows):
        for cache in caches:
            cache[rows] = x
            x = x + cache[:2]
            dist.all_reduce(x)
        return x

    caches, x = [sample(9, 5), sample(9, 5)], sample(2, 5)
    expected = layers([cache.clone() for cache in caches], x, GOOD)
    assert_same(fuseline.compile(layers, fullgraph=True)(caches, x, GOOD), expected)


def test_a_checkpoint_repeats_its_random_numbers_when_the_graph_runs_in_pytorch():
    def dropped(x):
        return checkpoint(lambda x: torch.dropout(x, 0.5, True).sin(), x, use_reentrant=False)

    def function(x):
        y = x.clone()
        y.as_strided((1,), (1,)).add_(1)  # no graph with this is compiled
        return dropped(y) + checkpoint(dropped, y, use_reentrant=False)

    results, x = [], torch.randn(40, requires_grad=True)
    for run in (fuseline.compile(function), function):
        torch.manual_seed(0)
        results.append(torch.autograd.grad(run(x).sum(), x))
    torch.testing.assert_close(*results)
    assert [fallback.op for fallback in fuseline.explain(function, x).fallbacks] == ["whole graph"]
