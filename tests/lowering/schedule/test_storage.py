"""The arena: buffers that are in use together never overlap, and little of it lies idle."""

import itertools
import random
import re

import pytest
import torch
from harness import check, sample

from fuseline.ir import sizes
from fuseline.lowering.schedule import storage

N, M = sizes.symbol("n", positive=True), sizes.symbol("m", positive=True)


def planned(temporaries, values):
    """The range of bytes of each."""
    block_of, blocks = storage._as_blocks(storage._stack(temporaries))
    spans = []
    for block in blocks:
        start = max((spans[at].stop for at in block.above), default=0)
        spans.append(range(start, start + sizes.evaluate(block.size, values)))
    return {temporary: spans[block_of[temporary.name]] for temporary in temporaries}


def temporary(name, size, first, last):
    return storage._Temporary(str(name), torch.device("cpu"), size, range(first, last + 1))


@pytest.mark.parametrize("values", [{"n": 1, "m": 900}, {"n": 5000, "m": 2}])
def test_buffers_stay_apart_at_sizes_far_from_the_guess(values):
    pick = random.Random(0)
    firsts = [pick.randrange(60) for _ in range(150)]
    choices = (0, 64, 1000, 70000, 4 * N, 12 * M, N * M, 3 * N + M)
    temporaries = [
        temporary(at, pick.choice(choices), k, k + pick.randrange(9)) for at, k in enumerate(firsts)
    ]
    spans = planned(temporaries, values)
    for a, b in itertools.combinations(temporaries, 2):
        if set(a.kernels) & set(b.kernels):
            assert spans[a].stop <= spans[b].start or spans[b].stop <= spans[a].start


def test_small_buffers_share_the_place_of_a_large_one():
    temporaries = [temporary("large", 900, 0, 1), *(temporary(at, 300, 2, 3) for at in range(3))]
    assert max(span.stop for span in planned(temporaries, {}).values()) == 900


def residual_sums(x, w, reread):
    first = x @ w
    second = first + first.relu().cumsum(0) @ w
    third = second + second.tanh().cumsum(0) @ w
    shifted = third.roll(1, 0) + third.sin().cumsum(0) @ w  # reads other elements than it writes
    return (shifted @ w).sum(0) + (first @ w if reread else 0)


@pytest.mark.parametrize(("reread", "in_place"), [(False, 2), (True, 1)])
def test_a_result_replaces_a_residual_that_is_not_read_again(reread, in_place):
    def function(x, w):
        return residual_sums(x, w, reread) / 1000

    more = [(sample(rows, 259), sample(259, 259) / 3000) for rows in (263, 5)]
    report = check(function, sample(301, 259), sample(259, 259) / 3000, more=more)
    assert sum(bool(re.search(r"= .*out0\[", kernel.ir)) for kernel in report.kernels) == in_place
