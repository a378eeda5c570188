"""Building and launching C++: compilers, reuse of kernels, and threads."""

import os
import platform
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, check, cpu_that_runs_here, on_threads, sample, spy
from processes import compiler_that

import fuseline
from fuseline.compiler.autograd import aot
from fuseline.runtime import runner
from fuseline.runtime.build import libraries, toolchain
from fuseline.target import CPUS

PROGRAM = """
import torch, fuseline
fast = fuseline.compile(lambda x, w: (x @ w).softmax(-1), strict=True)
x, w = torch.randn(9, 20), torch.randn(20, 33, requires_grad=True)
fast(x, w).square().sum().backward()
torch.testing.assert_close(fast(x, w), (x @ w).softmax(-1))
"""


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """The sources that reach the compiler, starting from an empty cache."""
    monkeypatch.setenv("FUSELINE_CACHE_DIR", str(tmp_path / "é cache"))
    return spy(monkeypatch, toolchain.Toolchain, "build", at=1)


def test_second_process_starts_no_compiler(tmp_path):
    log = tmp_path / "log"
    compiler = compiler_that(f'echo started >> "{log}"', tmp_path / "logging-compiler")
    environment = {**os.environ, "CXX": compiler, "FUSELINE_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True)
    assert log.read_text()
    log.unlink()
    subprocess.run([sys.executable, "-c", PROGRAM], env={**environment, "PYTHONHASHSEED": "7"}, check=True)
    assert not log.exists()


def test_a_warm_cache_needs_no_compiler(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "CXX"}
    environment["FUSELINE_CACHE_DIR"] = str(tmp_path / "cache")
    program = f"""{PROGRAM}
layer = torch.nn.Linear(20, 33).eval().requires_grad_(False)
torch.testing.assert_close(fuseline.compile(layer, freeze=True, strict=True)(x), layer(x))
"""
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    subprocess.run([sys.executable, "-c", program], env=environment | {"PATH": str(tmp_path)}, check=True)


def test_code_for_another_architecture_is_refused():
    other = next(name for name, cpu in CPUS.items() if cpu.architecture != platform.machine())
    with pytest.raises(fuseline.Error, match=f"Cannot run code for {other}: this machine lacks an"):
        fuseline.compile(lambda x: x + 1, target=other)(sample(3))


def test_equal_layers_are_built_once(builds):
    layers = torch.nn.Sequential(
        *(torch.nn.Sequential(torch.nn.Linear(21, 21), torch.nn.LayerNorm(21)) for _ in range(6))
    )
    report = fuseline.explain(layers.requires_grad_(False), sample(5, 21))
    assert len(report.kernels) == 12
    assert sum("phase0" in source for source in builds) == 2


def test_one_kernel_serves_all_sizes(builds):
    fast = fuseline.compile(lambda x: F.layer_norm(x.sin(), [24]), dynamic=True, strict=True)
    for shape in ((2, 3), (7, 130), (33, 2)):
        x = sample(*shape, 24)
        assert_same(fast(x), F.layer_norm(x.sin(), [24]))
    assert sum("phase0" in source for source in builds) == 1


@pytest.mark.parametrize(
    ("variable", "message"), [("PATH", "no g\\+\\+ or clang\\+\\+"), ("CXX", "not a program")]
)
def test_missing_compiler_is_a_clear_error(monkeypatch, tmp_path, builds, variable, message):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, str(tmp_path / "nothing"))
    with pytest.raises(fuseline.Error, match=message):
        fuseline.compile(lambda x: x + 1)(sample(3))


def test_program_that_is_no_cpp_compiler_is_a_clear_error(monkeypatch):
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(fuseline.Error, match="cannot build C\\+\\+"):
        fuseline.compile(lambda x: x + 1)(sample(3))


def mixed(x, w, ids, flags):
    hidden = F.gelu(F.linear(x, w)).t().contiguous()
    narrow = (x.half() * 3).bfloat16() + flags, (x * 20).to(torch.int8) // 3
    return hidden.softmax(0), x.double().cumsum(1).sqrt(), x[ids, ::2].floor(), x.argmax(1), *narrow


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
@pytest.mark.parametrize("cpu", CPUS)
def test_each_vector_width(monkeypatch, compiler, cpu):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("CXX", compiler)
    check(
        mixed,
        sample(37, 45),
        sample(21, 45) / 7,
        torch.tensor([3, -1, 0]),
        sample(45, dtype=torch.bool),
        target=cpu_that_runs_here(cpu).name,
    )


def test_result_does_not_depend_on_the_threads():
    fast = fuseline.compile(lambda x, w: ((x @ w).sum(0), x.sum()), strict=True)
    x, w = sample(3001, 300), sample(300, 70)
    results = on_threads(lambda: fast(x, w))
    assert_same(results[1:], results[:-1], exact=True)


def test_threads_share_a_model():
    def block(x, w):
        return F.layer_norm((x @ w).tanh() @ w, [64])

    fast, w = fuseline.compile(block, strict=True), sample(64, 64) / 8
    inputs = [sample(200, 64) for _ in range(4)]
    start = threading.Barrier(len(inputs))

    def serve(x):
        start.wait()
        return [fast(x, w) for _ in range(20)]

    with ThreadPoolExecutor(len(inputs)) as pool:
        for x, results in zip(inputs, pool.map(serve, inputs), strict=True):
            assert_same(results, [block(x, w)] * 20)


@pytest.fixture
def drivers_started(monkeypatch):
    """The names of the drivers that are asked for. None is built, and no graph is lowered."""
    names = set()
    runner.load()  # guards need it, and it is no driver
    monkeypatch.setattr(
        libraries, "library", lambda source, *rest: names.update(re.findall(r"(\w+)\.cpp", source))
    )
    monkeypatch.setattr(aot, "lower", lambda captured, *rest: aot.Lowered(captured, None, ()))
    return names


def test_a_layer_of_attention_starts_its_driver_before_the_first_call(drivers_started):
    fuseline.compile(torch.nn.TransformerEncoderLayer(8, 2, 8))
    assert drivers_started == {"gemm", "attention"}


def test_drivers_start_as_soon_as_they_can_be_foreseen(drivers_started):
    fuseline.compile(torch.nn.LayerNorm(23))(sample(2, 23))
    layer = torch.nn.Linear(23, 23)
    fuseline.compile(layer, target="triton")(sample(2, 23))
    assert not drivers_started
    fuseline.compile(lambda x: layer(x))
    assert drivers_started == {"gemm"}
    fuseline.compile(lambda x: F.scaled_dot_product_attention(x, x, x))(sample(1, 1, 2, 23))
    assert drivers_started == {"gemm", "attention"}
