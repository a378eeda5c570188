"""The arena: buffers that are in use together never overlap, and little of it lies idle."""

import itertools
import random

import pytest
import torch

from fuseline.ir import sizes
from fuseline.lowering import storage

N, M = sizes.symbol("n", positive=True), sizes.symbol("m", positive=True)


def planned(temporaries, values):
    """The range of bytes of each."""
    block_of, blocks = storage._as_blocks(storage._stack(temporaries))
    spans = []
    for block in blocks:
        start = max((spans[at].stop for at in block.above), default=0)
        spans.append(range(start, start + sizes.evaluate(block.size, values)))
    return {each: spans[block_of[each.name]] for each in temporaries}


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
