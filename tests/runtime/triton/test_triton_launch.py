"""What launching costs the host, and how a GPU loads binaries. No kernel runs."""

import sys
import threading
from dataclasses import replace
from unittest import mock

import pytest
import targets
import torch
import triton
from harness import sample
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

import fuseline
from fuseline.runtime.triton import build, gpu, launch
from fuseline.runtime.triton.interpreter import Interpreter


@pytest.fixture
def launches(monkeypatch):
    """Lists the number of programs in each launch."""
    seen = []
    monkeypatch.setattr(Interpreter, "bind", lambda *_: lambda programs, *_: seen.append(programs))
    return seen


def calls_made_by(work):
    count = 0

    def counting(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(counting)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def test_a_new_size_needs_little_work_however_many_came_before(launches):
    with mock.patch.object(launch.Runner, "__call__", autospec=True) as call:
        fast = fuseline.compile(lambda x: x[:, :16].softmax(1).cumsum(0), target="triton", dynamic=True)
        fast(sample(5, 17))
    runner, addresses, sizes, owners = call.call_args.args

    def run(rows):
        runner(addresses, tuple(rows if size == 5 else size for size in sizes), owners)

    with mock.patch.object(launch, "Tuner", wraps=launch.Tuner) as tuner:
        for rows in range(2048, 4000):
            run(rows)
        assert tuner.call_count <= 2 * len(runner.states)  # for multiples of 16, and for other sizes
        launches.clear()
        run(2049)
        fewer = launches[0]
        launches.clear()
        assert calls_made_by(lambda: run(4001)) < 100 * len(launches)
    assert launches[0] > fewer
    assert len(runner.recent) == launch.REMEMBERED_SIZES


def test_sizes_of_one_class_may_need_different_variants():
    fast = fuseline.compile(lambda x: x.softmax(1), target="triton", strict=True, dynamic=True)
    for length in (32, 48, 32, 48):  # 32 fits a tile of 32 columns, which would cut 48 short
        x = sample(3, length)
        torch.testing.assert_close(fast(x), x.softmax(1))


@pytest.fixture(scope="module")
def variant():
    with targets.bound_variants() as variants:
        fuseline.compile(lambda x: x.sum(), target="triton", strict=True)(sample(1024))
    return variants[0]


@pytest.fixture
def small_gpu(monkeypatch):
    """Triton's real `CompiledKernel` loads into a driver whose device has no shared memory."""
    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", 89, 32))
    driver.utils.get_device_properties.return_value = {"max_shared_mem": 0}
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    monkeypatch.setattr(gpu, "_binaries", {})
    return gpu.Gpu(torch.device("cuda", 0))


def test_a_binary_that_does_not_fit_is_refused_every_time(small_gpu, variant):
    for _ in range(2):
        small_gpu.build_ahead([variant])
        for _ in range(2):
            with pytest.raises(OutOfResources):
                small_gpu.bind(variant)


def test_a_binary_that_another_thread_has_bound_stays_loaded(small_gpu, variant, monkeypatch):
    def overtaken(variants, target):
        gpu._binaries[variant, 0] = "bound"
        return {variant: "built later"}

    monkeypatch.setattr(gpu, "build_all", overtaken)
    small_gpu.build_ahead([variant])
    assert gpu._binaries == {(variant, 0): "bound"}


def test_variants_build_in_parallel_and_fail_one_by_one(small_gpu, variant, monkeypatch):
    both_building, compile_one = threading.Barrier(2, timeout=60), build._compile

    def meeting(*args):
        both_building.wait()
        return compile_one(*args)

    good, bad = replace(variant, warps=2), replace(variant, warps=3)
    with mock.patch.object(build, "_compile", meeting), mock.patch("os.sched_getaffinity", lambda _: {0, 1}):
        small_gpu.build_ahead([bad, good, good])
    assert list(gpu._binaries) == [(good, 0)]
    with pytest.raises(fuseline.Error, match="cannot build"):
        small_gpu.bind(bad)


def test_all_that_a_run_will_time_is_built_before_its_first_launch(launches, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSELINE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Interpreter, "can_time", lambda self: True)
    fast = fuseline.compile(lambda x, w: (x.relu() @ w).tanh().softmax(1), target="triton", strict=True)
    with mock.patch.object(Interpreter, "build_ahead") as build_ahead, targets.bound_variants() as variants:
        fast(sample(5, 7), sample(7, 9))
    build_ahead.assert_called_once_with(variants)
    assert len(variants) == 4  # the fused product, the library's prologue and epilogue, and the softmax
