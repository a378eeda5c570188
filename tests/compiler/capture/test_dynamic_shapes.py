"""Sizes become symbolic early because of what a value is, whatever it is called."""

import pytest
import torch
from harness import assert_same, spy

import fuseline
from fuseline.compiler.capture.graphs import Backend


@pytest.fixture
def count_graphs(monkeypatch):
    graphs = spy(monkeypatch, Backend, "_compile", at=1)

    def count(function, calls):
        fast = fuseline.compile(function, fullgraph=True, allow_ops="erfinv")  # no kernel is needed
        for arguments in calls:
            assert_same(fast(*arguments), function(*arguments))
        return len(graphs)

    return count


class Cache:
    def __init__(self, filled, kernel_length=2):
        self.filled, self.kernel_length = filled, kernel_length
        self.entries = torch.randn(2, 1, filled, 4)

    def get_seq_length(self):
        return self.filled


def tokens(*shape):
    return torch.randint(9, shape)


def test_a_caches_length_and_an_additive_mask_never_recompile(count_graphs):
    def step(new, bias, state):
        return new + state.get_seq_length(), state.entries.sum(-1) + bias[:, :, 0]

    calls = [(tokens(2, 1), torch.randn(2, 1, 1, length), Cache(length)) for length in (3, 4, 5)]
    assert count_graphs(step, calls) == 1


def test_layers_that_share_a_length_may_part_later(count_graphs):
    def step(state, layers):
        return [layer.entries.sum(2) * layer.get_seq_length() for layer in layers]

    calls = [
        (Cache(2), [Cache(length) for length in lengths]) for lengths in ((3, 3), (4, 4), (4, 5), (7, 6))
    ]
    assert count_graphs(step, calls) == 2


def test_a_layer_may_fix_the_length_that_it_shares(count_graphs):
    def step(state, layers):
        return [layer.entries.sum(2) * (2, 3, 5, 7, 11)[layer.get_seq_length()] for layer in layers]

    assert count_graphs(step, [(Cache(2), [Cache(length), Cache(length)]) for length in (3, 3, 4)]) == 2


def test_the_coordinates_of_points_are_symbolic_once_they_change(monkeypatch):
    graphs = spy(monkeypatch, Backend, "_compile", at=1)
    fast = fuseline.compile(lambda points: points.sum(-1), dynamic=True, allow_ops="erfinv")
    for count, shape in zip((1, 1, 2, 2, 2), ((300, 3), (7, 3), (300, 2), (400, 4), (9, 30)), strict=True):
        assert_same(fast(points := torch.randn(shape)), points.sum(-1))
        assert len(graphs) == count


def test_other_numbers_of_a_cache_stay_constant(count_graphs):
    calls = [(tokens(2, 1), Cache(3, kernel_length)) for kernel_length in (2, 3)]
    assert count_graphs(lambda new, state: new + state.kernel_length, calls) == 2


def test_a_floating_point_mask_follows_its_tokens(count_graphs):
    requests = (((2, 16), "a"), ((3, 16), "a"), ((3, 16), "b"), ((5, 7), "b"))
    calls = [(tokens(*shape), torch.rand(shape), text) for shape, text in requests]
    assert count_graphs(lambda ids, weights, text: ids * weights * len(text), calls) == 3


def test_features_stay_constant_whatever_their_name(count_graphs):
    calls = [
        (torch.rand(rows, columns), text) for rows, columns, text in ((2, 8, "a"), (3, 8, "a"), (3, 8, "b"))
    ]
    calls.append((torch.rand(3, 9), "b"))
    assert count_graphs(lambda mask, text: mask * len(text), calls) == 4
