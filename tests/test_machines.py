"""The same C++ at each vector width, with each compiler, for NEON, and under AddressSanitizer."""

import shutil
from dataclasses import replace

import elsewhere
import pytest
import torch
import torch.nn.functional as F
from harness import check, sample

import fuseline
from fuseline.codegen import cpp
from fuseline.runtime import toolchain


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


def check_integers():
    def product(x, w):
        return F.linear(x.float() - 3, w.float())

    x, w = (torch.randint(-128, 128, (rows, 301), dtype=torch.int8) for rows in (19, 70))
    check(product, x, w, more=[(x // 16, w)], exact=True)


EACH_KIND = pytest.mark.parametrize(
    "kind",
    [
        check_loops,
        *(pytest.param(each, marks=pytest.mark.sweep) for each in (check_products, check_integers)),
    ],
)


@EACH_KIND
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
@pytest.mark.parametrize("lanes", [8, 16])
def test_widths_that_the_machine_need_not_have(monkeypatch, lanes, compiler, kind):
    """The compiler takes the vectors apart. `test_each_vector_width` runs those that the machine has."""
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setitem(toolchain.INSTRUCTION_SETS, "WIDE", (4 * lanes, (f"-DFL_VECTOR_BYTES={4 * lanes}",)))
    monkeypatch.setattr(toolchain, "instruction_set", lambda: "WIDE")
    kind()


@pytest.mark.parametrize(
    ("instruction_set", "compiler"),
    [
        ("DEFAULT", "g++"),
        pytest.param("AVX2", "g++", marks=pytest.mark.sweep),
        pytest.param("DEFAULT", "clang++", marks=pytest.mark.sweep),
    ],
)
def test_options_in_cxx_do_not_widen_the_vectors(monkeypatch, instruction_set, compiler):
    vector_bytes, _ = toolchain.INSTRUCTION_SETS[instruction_set]
    if vector_bytes >= toolchain.host().vector_bytes or not shutil.which(compiler):
        pytest.skip("needs that compiler, and wider vectors")
    monkeypatch.setenv("CXX", f"{compiler} -march=native")
    monkeypatch.setattr(toolchain, "instruction_set", lambda: instruction_set)
    check_integers()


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
