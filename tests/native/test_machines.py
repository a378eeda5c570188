"""The same C++ at each vector width, with each compiler, for NEON, and under AddressSanitizer."""

import platform
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import elsewhere
import pytest
import torch
import torch.nn.functional as F
from harness import check, check_rounded, cpu_that_runs_here, sample

import fuseline
from fuseline import native
from fuseline.codegen import cpp
from fuseline.quantization import quantize_weights
from fuseline.runtime import host
from fuseline.runtime.build.toolchain import Toolchain
from fuseline.target import CPUS


def loops(x, ids, flags):
    narrow = (x.half() * 3).bfloat16() + flags, (x * 20).to(torch.int8) // 3, x.double().cumsum(1).sqrt()
    rounded = (x.t().contiguous().softmax(0), F.gelu(x).sin() + x.abs().log1p().tanh(), x[ids, ::2].floor())
    return *narrow, *rounded, x.argmax(1), x.amin(0), x.index_add(0, ids.abs(), x[:3])


def products(x, w, images, filters):
    heads = F.linear(x, w).view(1, 37, 2, 24).transpose(1, 2)
    image = F.conv2d(images, filters, padding=1)
    attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return (
        attended,
        x[:2] @ w.t(),
        F.max_pool2d(image.relu(), 3, 2),
        F.conv2d(image, filters[:, :1], groups=32),
    )


def check_loops():
    check(loops, sample(37, 45), torch.tensor([3, -1, 0]), sample(45, dtype=torch.bool))


def check_products():
    check(products, sample(37, 45), sample(48, 45) / 7, sample(1, 32, 21, 23), sample(32, 32, 3, 3) / 40)


def check_streamed_rows():
    def few_rows(x, w):
        return F.linear(x[:3], w), F.linear(x, w.to(torch.int8).float())

    check(few_rows, sample(8, 3101).round(), sample(23, 3101).round(), exact=True)


def check_filter_gradient():
    def gradient(output_gradient, x, weight):
        settings = [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [False, True, False]
        return torch.ops.aten.convolution_backward(output_gradient, x, weight, None, *settings)[1]

    x, output_gradient = F.threshold(sample(2, 40, 13, 18), 2, 0), sample(2, 56, 13, 18).relu() / 20
    x[0, 3, 5, 5] = torch.inf
    assert "winograd(" in check(gradient, output_gradient, x, sample(56, 40, 3, 3)).kernels[-1].ir


def check_integers():
    def product(x, w):
        return F.linear(x.float() - 3, w.float())

    x, w = (torch.randint(-128, 128, (rows, 301), dtype=torch.int8) for rows in (19, 70))
    check(product, x, w, more=[(x // 16, w)], exact=True)


def check_groups():
    layers = [quantize_weights(torch.nn.Linear(150, 41), bits=bits, group_size=64) for bits in (4, 8)]
    for layer in layers:  # the largest codes, against the largest of the rows
        layer.packed.codes[0] = -1
    x = torch.cat([torch.ones(1, 150), -torch.ones(1, 150), sample(57, 150)])
    check(lambda x: [layer(x) for layer in layers], x, more=[(x[:9],)])


def check_rounding():
    def products(x, other, weight):
        return F.linear(x, weight), x.t() @ other, other.relu() @ other.t()

    x = sample(67, 301)
    x[5] *= 1e25
    check_rounded(products, [sample(70, 301)], (x, sample(67, 95)))
    attend = partial(F.scaled_dot_product_attention, is_causal=True)
    check_rounded(attend, [], (sample(1, 2, 133, 35), sample(1, 2, 151, 35), sample(1, 2, 151, 37)))


def check_sorts():
    def orders(x):
        return x.sort(), x.double().sort(stable=True), x.topk(2), x.double().topk(40), x.kthvalue(77)

    check(orders, (sample(3, 301) * 9).round(), exact=True)


def check_recurrence():
    check(torch.nn.LSTM(24, 70).requires_grad_(False), sample(5, 3, 24))


SLOW_KINDS = (
    check_sorts,
    check_recurrence,
    check_products,
    check_streamed_rows,
    check_filter_gradient,
    check_integers,
    check_groups,
    check_rounding,
)
EACH_KIND = pytest.mark.parametrize(
    "kind",
    [
        check_loops,
        *(pytest.param(kind, marks=pytest.mark.sweep) for kind in SLOW_KINDS),
    ],
)


@EACH_KIND
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
@pytest.mark.parametrize("lanes", [8, 16])
def test_widths_that_the_machine_need_not_have(monkeypatch, lanes, compiler, kind):
    """The compiler takes the vectors apart. `test_each_vector_width` runs those that the machine has."""
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("CXX", f"{compiler} -DFL_VECTOR_BYTES={4 * lanes}")
    cpu = replace(host.cpu(), vector_bytes=4 * lanes, features=())
    monkeypatch.setattr(host, "cpu", lambda: cpu)
    kind()


@pytest.mark.parametrize(
    ("cpu", "compiler"),
    [
        ("x86-64-v2", "g++"),
        pytest.param("x86-64-v3", "g++", marks=pytest.mark.sweep),
        pytest.param("x86-64-v2", "clang++", marks=pytest.mark.sweep),
    ],
)
def test_options_in_cxx_do_not_widen_the_vectors(monkeypatch, cpu, compiler):
    if cpu_that_runs_here(cpu).vector_bytes >= host.cpu().vector_bytes or not shutil.which(compiler):
        pytest.skip("needs that compiler, and wider vectors")
    monkeypatch.setenv("CXX", f"{compiler} -march=native")
    monkeypatch.setattr(host, "cpu", lambda: CPUS[cpu])
    check_integers()


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [check_groups, check_rounding])
@pytest.mark.parametrize("options", ["", "-DFL_NO_DOT"])
@pytest.mark.parametrize("cpu", CPUS)
def test_with_and_without_a_dot_instruction(monkeypatch, cpu, options, kind):
    cpu = cpu_that_runs_here(cpu)
    monkeypatch.setenv("CXX", f"{Toolchain.of(cpu).command[0]} {options}")
    monkeypatch.setattr(host, "cpu", lambda: cpu)
    kind()


def test_no_builtin_is_needed_that_new_clang_has_dropped():
    """Clang 22 has these only as `__builtin_elementwise_*`. Here g++ claims to have those too."""
    if platform.machine() != "x86_64" or not shutil.which("g++"):
        pytest.skip("needs g++ for x86")
    files = [Path(native.FOLDER, "kernel.h"), *Path(native.FOLDER).rglob("*.cpp")]
    for cpu in (cpu for cpu in CPUS.values() if cpu.architecture == "x86_64"):
        options = [
            *Toolchain.of(cpu).flags,
            "-I",
            native.FOLDER,
            "-D__has_builtin(name)=1",
            "-w",
            "-E",
            "-x",
            "c++",
        ]
        text = subprocess.check_output(["g++", *options, *files], text=True)
        assert "inline_erf" in text
        assert not re.findall(r"__builtin_ia32_(?:sqrt|vfmadd)\w+", text)


@EACH_KIND
@pytest.mark.parametrize("cpu", CPUS)
def test_the_clang_in_ziglang(monkeypatch, cpu, kind):
    """PyPI's ziglang holds a far newer Clang than Debian's."""
    pytest.importorskip("ziglang")
    cpu = cpu_that_runs_here(cpu)
    monkeypatch.setenv("CXX", shlex.join([sys.executable, "-m", "ziglang", "cc", "-g0"]))
    monkeypatch.setattr(host, "cpu", lambda: cpu)
    kind()


@pytest.mark.sweep
@EACH_KIND
@pytest.mark.parametrize("machine", [elsewhere.NEON, elsewhere.SANITIZED], ids=["neon", "sanitized"])
def test_elsewhere(machine, kind):
    with elsewhere.running_on(machine):
        kind()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("overrun", "complaint"), [("out0", "heap-buffer-overflow"), ("team.scratch", "poison")]
)
def test_sanitizer_sees_an_overrun(monkeypatch, overrun, complaint):
    def emit(*args, emit=cpp.emit):
        source = emit(*args)
        head, brace, tail = source.text.rpartition("}")
        text = f"{head}((volatile char*){overrun})[4 * 19] = 1;\n{brace}{tail}"
        return replace(source, text=text)

    monkeypatch.setattr(cpp, "emit", emit)
    with elsewhere.running_on(elsewhere.SANITIZED), pytest.raises(AssertionError, match=complaint):
        fuseline.compile(lambda x: x + 1)(sample(19))
