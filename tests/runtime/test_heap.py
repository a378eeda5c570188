"""Weights that kernels read where they lie go on huge pages, and nothing else about them changes."""

import subprocess
import sys
import types

import pytest
import torch
from harness import spy
from torch import nn

import fuseline
from fuseline.quantization import quantize_weights
from fuseline.runtime import heap
from fuseline.runtime.arena import HUGE_PAGE


def test_only_pages_that_weights_nearly_fill_are_moved(monkeypatch):
    memory = torch.randint(256, (5 * HUGE_PAGE,), dtype=torch.uint8)
    pages, before = memory[-memory.data_ptr() % HUGE_PAGE :].split(HUGE_PAGE), memory.clone()
    weights = [*pages[0].chunk(4)[1:], pages[1].chunk(2)[0], pages[1].chunk(2)[0], pages[2], pages[3][::2]]
    monkeypatch.setattr(heap, "_libc", types.SimpleNamespace(madvise=heap._libc.madvise))
    moved = spy(monkeypatch, heap._libc, "madvise")
    heap.put_on_huge_pages(weights)
    assert not moved
    monkeypatch.setattr(heap, "LARGE_WEIGHTS", HUGE_PAGE)
    heap.put_on_huge_pages(weights)
    assert sorted(page.value for page in moved) == [pages[0].data_ptr(), pages[2].data_ptr()]
    assert torch.equal(memory, before)


def test_freezing_offers_the_codes(monkeypatch):
    offered = []
    monkeypatch.setattr(heap, "put_on_huge_pages", offered.extend)
    model = quantize_weights(nn.Sequential(nn.Linear(32, 16, bias=False)))
    fuseline.compile(model, freeze=True, strict=True)(torch.randn(1, 32))
    assert set(map(id, offered)) == {id(model[0].packed.codes), id(model[0].packed.groups)}


LOADING = """
import ctypes, threading, torch, fuseline

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096

def load():
    blocks = [bytearray(b"x") * (1 << 20) for _ in range(40)]
    while blocks:
        blocks.pop()

fuseline.compile(model := torch.nn.Linear(4096, 4096))
bytearray(30 << 20)  # once glibc has freed this, it keeps twice as much at a heap's end
(loader := threading.Thread(target=load)).start()
loader.join()
ctypes.CDLL(None).malloc_trim(0)
before = resident()
fuseline.compile(model, freeze=True)
print((before - resident()) >> 20)
"""


@pytest.mark.sweep
@pytest.mark.skipif(not heap._malloc_trim, reason="needs glibc")
def test_freezing_returns_the_heap_of_a_thread_that_loaded():
    assert int(subprocess.check_output([sys.executable, "-c", LOADING])) > 30
