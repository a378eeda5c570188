"""The small programs that `fuseline doctor` compiles and compares with PyTorch."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F

from fuseline.compiler import api
from fuseline.compiler.options import is_disabled
from fuseline.errors import Error

LARGEST_GPU_ERROR = 0.005  # relative to the norm of a row; float16 rounds to 0.0005


def _matmul(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return F.gelu(F.linear(x, weight, bias))


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def _reduction(x: torch.Tensor) -> torch.Tensor:
    return F.layer_norm(x + 3, x.shape[-1:])


# The sizes leave a tile overhanging, and the reduction's rows are long enough to be cut into chunks.
GPU_TRIALS: dict[str, tuple[Callable[..., torch.Tensor], list[tuple[int, ...]]]] = {
    "matmul": (_matmul, [(200, 256), (136, 256), (136,)]),
    "attention": (_attention, [(1, 2, 200, 64)] * 3),
    "reduction": (_reduction, [(2, 40_000)]),
}


def on_cpu() -> str:
    def trial(x: torch.Tensor) -> torch.Tensor:
        return (x * 2 + 1).softmax(-1)

    x = torch.randn(512, 500, device="cpu")  # enough for all the threads
    result, finding = _run_compiled(trial, x)
    torch.testing.assert_close(result, trial(x))
    return finding


def on_gpu(name: str, device: str) -> str:
    """Compares a trial in float16, which every GPU has, with PyTorch's result in float32."""
    trial, shapes = GPU_TRIALS[name]
    inputs = [torch.randn(shape, device=device, dtype=torch.float16) for shape in shapes]
    result, finding = _run_compiled(trial, *inputs, target="triton")
    expected = trial(*(x.float() for x in inputs))
    error = float(((result - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    if not error <= LARGEST_GPU_ERROR:
        raise Error(f"The result differs from PyTorch's by {error:.2g} of a row's norm.")
    return finding


def _run_compiled(trial: Callable[..., Any], *inputs: torch.Tensor, **options: Any) -> tuple[Any, str]:
    """The result, and what to say if it is right."""
    if is_disabled():
        raise Error("FUSELINE_DISABLE is set, so everything runs in PyTorch.")
    start = time.perf_counter()
    # An empty cache makes the compiler run. The user's choice of ops is for their models, not for this.
    with (
        tempfile.TemporaryDirectory() as empty,
        _environment(FUSELINE_CACHE_DIR=empty, FUSELINE_ALLOW_OPS="", FUSELINE_DENY_OPS=""),
    ):
        result = api.compile(trial, strict=True, **options)(*inputs)
    return result, f"ok: compiled in {time.perf_counter() - start:.1f} s, and agrees with PyTorch"


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
