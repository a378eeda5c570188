"""A write to a frozen weight is seen wherever its memory is from, and what is not written is not read."""

import copy
import ctypes
import gc
import io
import itertools
import mmap
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import spy
from processes import Child
from test_freeze import SIZE, SPOT, Net, agree, frozen, made, without_gradients  # noqa: F401
from torch import nn

from fuseline.runtime.frozen import checksum, pages, prepared, storage_marks, weight_watch


@pytest.fixture
def summed(monkeypatch):
    monkeypatch.setattr(weight_watch, "SETTLING_SECONDS", 0)  # the test runner may have threads
    return spy(monkeypatch, checksum, "of")


@pytest.fixture(scope="module")
def run():
    """One graph for all the models. It is given the model, and so keeps none alive."""
    return frozen(lambda model, x: model(x))


def check(run, model):
    agree(lambda x: run(model, x), model)


def assert_settles(run, model, summed):
    check(run, model)
    summed.clear()
    check(run, model)
    assert not summed


def with_state(state):
    (model := Net().eval()).load_state_dict(state, assign=True)
    return model


def loaded(folder, **options):
    torch.save(Net().state_dict(), folder / "weights.pt")
    return torch.load(folder / "weights.pt", **options)


def from_safetensors(folder):
    files = pytest.importorskip("safetensors.torch")
    files.save_file(Net().state_dict(), folder / "weights.safetensors")
    return files.load_file(folder / "weights.safetensors")


SOURCES = {
    "allocated": lambda folder: Net().state_dict(),
    "one storage": lambda folder: dict(zip(("weight", "table"), torch.randn(2, SIZE, SIZE), strict=True)),
    "loaded": loaded,
    "mapped": lambda folder: loaded(folder, mmap=True),
    "safetensors": from_safetensors,
}


@pytest.mark.parametrize("source", SOURCES)
def test_writes_through_an_alias_are_seen_by_the_mark_alone(run, source, tmp_path, summed, made):  # noqa: F811
    model = with_state(state := SOURCES[source](tmp_path))
    address = model.weight.data_ptr()
    assert_settles(run, model, summed)
    state["weight"].data[SPOT] += 1
    assert_settles(run, model, summed)
    assert len(made) == 3
    assert model.weight.data_ptr() == address and model.weight[SPOT] == state["weight"][SPOT]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("is_taken_first", [True, False])
def test_a_numpy_array_is_followed_for_as_long_as_it_lives(run, source, is_taken_first, tmp_path, summed):
    model = with_state(SOURCES[source](tmp_path))
    if not is_taken_first:
        check(run, model)
    row = model.weight.detach().numpy()[3]
    for _ in range(3):
        check(run, model)
        check(run, model)
        row[50] += 1
    del row
    assert_settles(run, model, summed)


@pytest.mark.parametrize("watches_pages", [True, False])
def test_an_array_that_the_collector_has_frozen_is_followed(run, watches_pages, monkeypatch):
    if not watches_pages:
        monkeypatch.setattr(pages, "_protect", lambda start, size: False)
    model = Net().eval()
    row = model.weight.detach().numpy()[3]
    gc.freeze()
    try:
        for _ in range(3):
            check(run, model)
            check(run, model)
            row[50] += 1
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("watches_pages", [True, False])
def test_an_array_may_write_anywhere(run, source, watches_pages, tmp_path, monkeypatch):
    if not watches_pages:
        monkeypatch.setattr(pages, "_protect", lambda start, size: False)
    model = with_state(SOURCES[source](tmp_path))
    other, elements = frozen(model), model.weight.detach().numpy().ravel()
    for at in (0, len(elements) // 2, -1):
        for _ in range(2):
            check(run, model)
            agree(other, model)
        elements[at] += 1
    del elements
    check(run, model)
    agree(other, model)


def test_a_weight_with_an_array_is_not_read_whole(run, summed):
    model = Net().eval()
    array = model.weight.detach().numpy()
    if pages.Protection.of((array.ctypes.data, array.nbytes)) is None:
        pytest.skip("the system does not watch pages")
    check(run, model)
    summed.clear()
    check(run, model)
    assert 0 < sum(size for spans in summed for _, size in spans) < 2 * mmap.PAGESIZE


def test_a_child_and_its_parent_each_see_their_own_array(run):
    def write():
        for _ in range(2):
            array[SIZE // 2] += 1
            check(run, model)
            check(run, model)

    model = Net().eval()
    array = model.weight.detach().numpy()
    check(run, model)
    Child(write).result()
    write()


@pytest.mark.parametrize("is_mapped", [False, True])
def test_memory_that_numpy_lent_stays_shared(run, is_mapped, tmp_path, made):  # noqa: F811
    np.save(tmp_path / "weight.npy", torch.randn(SIZE, SIZE).numpy())
    array = np.load(tmp_path / "weight.npy", mmap_mode="c" if is_mapped else None)
    model = with_state({**Net().state_dict(), "weight": torch.from_numpy(array)})
    for _ in range(2):
        for _ in range(3):
            check(run, model)
        array[SPOT] += 1
    assert len(made) == 3 and model.weight[SPOT] == array[SPOT]


@pytest.mark.parametrize("is_shared_first", [True, False])
def test_another_process_writes_shared_memory(run, is_shared_first):
    def write():
        model.weight.data[SPOT] += 1
        check(run, model)

    model = Net().eval()
    if not is_shared_first:
        check(run, model)
    check(run, model.share_memory())
    before = model.weight[SPOT].item()
    Child(write).result()
    assert model.weight[SPOT] != before
    check(run, model)


def test_a_mapped_file_is_closed_with_its_model(run, tmp_path):
    check(run, model := with_state(loaded(tmp_path, mmap=True)))
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    del model
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_a_second_model_looks_first(run, summed):
    fast = frozen(model := Net().eval())
    for _ in range(2):
        assert_settles(run, model, summed)
        agree(fast, model)
        model.weight.data[SPOT] += 1


def test_a_weight_moves_within_its_storage(run):
    model, flat = Net().eval(), torch.randn(2, SIZE, SIZE)
    for half in (*flat, *flat):
        model.weight.data = half
        check(run, model)


def test_readers_cause_no_preparation(run, made, summed):  # noqa: F811
    check(run, model := Net().eval())
    for read in (copy.deepcopy, pickle.dumps, lambda model: torch.save(model, io.BytesIO())):
        read(model)
        assert_settles(run, model, summed)
    assert len(made) == 2


def test_a_buffer_can_still_grow(run):
    check(run, model := Net().eval())
    model.table.resize_(2 * SIZE, SIZE).fill_(0.5).resize_(SIZE, SIZE)
    check(run, model)


def test_a_write_that_another_thread_has_begun(run, monkeypatch, summed):
    """PyTorch asks for the address before a write. The elements follow, and at last perhaps a version."""
    clock = SimpleNamespace(now=1, monotonic=lambda: clock.now)
    monkeypatch.setattr(weight_watch, "time", clock)
    monkeypatch.setattr(weight_watch, "SETTLING_SECONDS", 10)
    check(run, model := Net().eval())
    with ThreadPoolExecutor(1) as writer:
        elements = (ctypes.c_float * 4).from_address(writer.submit(model.weight.data_ptr).result())
        for at in range(3):
            check(run, model)
            check(run, model)
            elements[at] += 1
            clock.now += 9
        check(run, model)
        clock.now += 10
        assert_settles(run, model, summed)
        elements[3] += 1
        torch.autograd.graph.increment_version(model.weight)
        check(run, model)


def test_a_child_forked_while_another_thread_prepares(run, monkeypatch):
    copy_of, is_preparing, may_end = prepared._Slabs.copy_of, threading.Event(), threading.Event()

    def dawdle(slabs, tensor):
        if threading.current_thread() is other:
            is_preparing.set()
            may_end.wait()
        return copy_of(slabs, tensor)

    check(run, model := Net().eval())
    model.weight.data[SPOT] += 1
    monkeypatch.setattr(prepared._Slabs, "copy_of", dawdle)
    (other := threading.Thread(target=torch.no_grad()(check), args=(run, model))).start()
    is_preparing.wait()
    try:
        Child(check, run, model).result()
    finally:
        may_end.set()
        other.join()


def test_storages_of_an_unknown_layout_get_checksums(run, monkeypatch, made):  # noqa: F811
    findings = replace(storage_marks._findings(), is_laid_out_so=False)
    monkeypatch.setattr(storage_marks, "_findings", lambda: findings)
    model = Net().eval()
    for _ in range(2):
        for _ in range(3):
            check(run, model)
        model.weight.data[SPOT] += 1
    assert len(made) == 3


def test_an_eager_call_between_compiled_ones_keeps_the_marks(summed):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(72, 5)
    fast = frozen(model := nn.Sequential(*layers).eval())
    agree(fast, model, (2, 3, 5, 5))
    summed.clear()
    agree(fast, model, (2, 3, 5, 5))
    assert not summed


def test_a_compiled_call_keeps_the_marks(summed, target):
    class Counting(Net):
        def forward(self, x, calls):
            return super().forward(x) + x * self.weight + calls.add_(1)

    fast, x = frozen(Counting().eval(), target=target), torch.randn(SIZE, SIZE)
    counters = torch.zeros(3, 1)
    fast(x, counters[0])
    assert summed
    summed.clear()
    for calls in counters:
        fast(x, calls)
    assert not summed


def test_the_checksum_tells_apart_any_one_or_two_flipped_signs():
    signs = list(itertools.chain(*(itertools.combinations(range(51), count) for count in range(3))))
    rows = np.zeros((len(signs), 51), np.float32)
    for row, flipped in zip(rows, signs, strict=True):
        row[list(flipped)] = -0.0
    sums = np.frombuffer(checksum.of([(row.ctypes.data, row.nbytes) for row in rows]), np.uint64)
    assert len(set(sums)) == len(signs)
