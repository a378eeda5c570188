"""Working memory goes back to the system when traffic stops needing it, and running out is eager's error."""

import itertools
import os
import resource
import weakref
from pathlib import Path

import pytest
import torch
from harness import assert_same, sample
from processes import Child
from torch import nn

import fuseline
from fuseline.native.constants import ARENA_PATIENCE as PATIENCE
from fuseline.runtime import arena
from fuseline.runtime.arena import ArenaPool

MB = 1 << 20
SMALL, LARGE, LARGE_SCRATCH = (4096, 4096), (400 * MB, 4096), (4096, 400 * MB)
# What batch-size finders look for.
REFUSAL = "DefaultCPUAllocator: can't allocate memory"


@pytest.fixture
def made(monkeypatch):
    """Weak references to the arenas that get mapped."""
    references, start = [], arena.Arena.__init__

    def noting(self, *sizes):
        start(self, *sizes)
        references.append(weakref.ref(self))

    monkeypatch.setattr(arena.Arena, "__init__", noting)
    return references


def mapped_bytes(made):
    return sum(alive.size + alive.sparse_size for reference in made if (alive := reference()))


def serve(pool, requests):
    for request in requests:
        pool.give_back(pool.take(*request))


def serve_at_once(pool, requests):
    for taken in [pool.take(*request) for request in requests]:
        pool.give_back(taken)


def process_bytes():
    """The size of the address space, and of the resident set."""
    pages = Path("/proc/self/statm").read_text().split()[:2]
    return [int(count) * os.sysconf("SC_PAGE_SIZE") for count in pages]


@torch.no_grad()
def test_memory_returns_after_a_large_request():
    model = nn.Sequential(nn.Linear(8, 2048), nn.GELU(), nn.Linear(2048, 8)).eval()
    fast, small, large = fuseline.compile(model, dynamic=True, strict=True), sample(7, 8), sample(20_000, 8)
    fast(small)
    _, before = process_bytes()
    fast(large)
    for _ in range(200):
        fast(small)
    assert process_bytes()[1] - before < 40 * MB
    assert_same(fast(small), model(small))


@pytest.mark.parametrize("burst", [[LARGE], [LARGE_SCRATCH], [LARGE] * 8, [(MB, MB)] * 32])
def test_arenas_that_are_no_longer_needed_are_freed(burst, made):
    pool = ArenaPool()
    serve_at_once(pool, burst)
    serve(pool, [SMALL] * (PATIENCE + 1))
    assert mapped_bytes(made) <= 2 * MB


@pytest.mark.parametrize(
    "cycle", [[LARGE], [SMALL, LARGE], [LARGE, *[SMALL] * PATIENCE], [LARGE, LARGE_SCRATCH], [SMALL]]
)
def test_steady_and_alternating_traffic_keeps_its_arena(cycle, made):
    serve(pool := ArenaPool(), cycle)
    count = len(made)
    serve(pool, itertools.islice(itertools.cycle(cycle), 10 * PATIENCE))
    assert len(made) == count


def test_threads_that_keep_overlapping_keep_their_arenas(made):
    pool = ArenaPool()
    for _ in range(3 * PATIENCE):
        serve_at_once(pool, [LARGE] * 4)
        serve(pool, [LARGE] * 5)
    assert len(made) == 4


def attend(x):
    weights = (x @ x.t()).softmax(-1)
    return (weights @ weights).sum(0)


@pytest.mark.parametrize("rows", [8_000_000, 1 << 32], ids=["past the address space", "past 64 bits"])
def test_running_out_is_a_runtime_error_and_the_next_call_works(rows):
    fast, row = fuseline.compile(attend, dynamic=True, strict=True), sample(1, 2)
    small = row.expand(100, 2)
    assert_same(fast(small), attend(small))
    with pytest.raises(RuntimeError, match=REFUSAL) as caught:
        fast(row.expand(rows, 2))
    assert len(caught.value.args) == 1
    assert_same(fast(small), attend(small))


def test_a_request_that_fits_is_not_refused_for_the_sake_of_spare_room():
    def serve_under_a_limit():
        serve_at_once(pool := ArenaPool(), [LARGE] * 2)
        _, hard = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (process_bytes()[0] + 50 * MB, hard))
        serve(pool, [(800 * MB, 0)])
        with pytest.raises(RuntimeError, match=REFUSAL):
            serve(pool, [(900 * MB, 0)])
        serve(pool, [(800 * MB, 0)])

    Child(serve_under_a_limit).result()
