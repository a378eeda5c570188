"""Compiles a few small models with the Python, PyTorch and compiler at hand, and compares them with eager.

It needs no pytest, so it runs in a bare installation, also under emulation: see emulate_arm.sh.
"""

import multiprocessing
import os
import platform
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fuseline
from fuseline import quantization


def compare(model: Callable[..., Any], *inputs: Tensor, freeze: bool = False) -> None:
    with torch.no_grad():
        got = fuseline.compile(model, strict=True, freeze=freeze)(*inputs)
        torch.testing.assert_close(got, model(*inputs), rtol=1e-4, atol=1e-4)


def elementwise() -> None:
    def formulas(x: Tensor) -> tuple[Tensor, ...]:
        narrow = (x.half() * 3).bfloat16(), (x * 20).to(torch.int8) // 3
        return F.gelu(x).sin() + x.abs().log1p().tanh(), x.softmax(0), x.argmax(1), *narrow

    compare(formulas, torch.randn(301, 245))


def matmul() -> None:
    model = nn.Sequential(nn.Linear(45, 130), nn.GELU(), nn.Linear(130, 37), nn.LayerNorm(37))
    compare(model.eval(), torch.randn(67, 45), freeze=True)


def convolution() -> None:
    layers = nn.Conv2d(3, 32, 3, 2), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.MaxPool2d(2)
    compare(nn.Sequential(*layers, nn.Conv2d(32, 32, 3, groups=32)).eval(), torch.randn(1, 3, 41, 37))


def attention() -> None:
    def causal(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    compare(causal, *(torch.randn(1, 2, 70, 24) for _ in range(3)))


def int8() -> None:
    x, prepared = torch.randn(19, 96), quantization.prepare(nn.Sequential(nn.Linear(96, 70)))
    quantization.calibrate(prepared, [(x,)])
    compare(quantization.convert(prepared), x, freeze=True)


def training() -> None:
    layer, x = nn.Conv2d(32, 32, 3, padding=1), torch.randn(2, 32, 12, 13).relu().requires_grad_()
    got, want = (
        torch.autograd.grad(model(x).square().sum() / 20, (x, layer.weight))
        for model in (fuseline.compile(layer, strict=True), layer)
    )
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def fork() -> None:
    def in_child() -> None:
        x = torch.randn(400, 500)
        got = fuseline.compile(lambda x: x.softmax(-1), strict=True)(x)
        assert len(os.listdir("/proc/self/task")) >= 2
        torch.testing.assert_close(got, x.softmax(-1))

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(timeout=1200)
    assert child.exitcode == 0


def main() -> None:
    warnings.filterwarnings("error", "Fuseline")  # running in PyTorch would hide a failure
    torch.manual_seed(0)
    torch.set_num_threads(2)
    print(f"torch {torch.__version__} on {platform.machine()}, {torch.backends.cpu.get_cpu_capability()}")
    for trial in (elementwise, matmul, convolution, attention, int8, training, fork):
        trial()
        print(f"{trial.__name__}: agrees with eager", flush=True)


if __name__ == "__main__":
    main()
