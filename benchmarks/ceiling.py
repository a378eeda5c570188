"""Measures what this machine can do at best, on as many threads as PyTorch uses."""

import ctypes
import os
import platform
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

STREAMED_BYTES = 2**30  # far beyond any cache
MULTIPLY_ADD_ROUNDS = 10**7
TRIALS = 10


@dataclass(frozen=True)
class Ceiling:
    threads: int
    flops_per_second: float
    read_bytes_per_second: float
    copy_bytes_per_second: float  # read plus written

    def floor_ms(self, flops: int, traffic: int) -> tuple[float, str]:
        """The least time that the work can take, and which limit sets it."""
        bandwidth = max(self.read_bytes_per_second, self.copy_bytes_per_second)
        return max((1e3 * flops / self.flops_per_second, "compute"), (1e3 * traffic / bandwidth, "memory"))


def _build_loops() -> ctypes.CDLL:
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    flags = ["-x", "c", "-O2", native, "-ffp-contract=fast", "-fPIC", "-shared"]
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(__file__).with_suffix(".c"), f"{folder}/ceiling.so"
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", binary], check=True)
        return ctypes.CDLL(binary)


def measure_ceiling() -> Ceiling:
    loops, threads = _build_loops(), torch.get_num_threads()
    share = STREAMED_BYTES // threads
    # Writing the zeros gives each page memory of its own.
    buffers = [np.full(share + 64, 0, np.uint8) for _ in range(threads)]
    aligned = [buffer.ctypes.data + -buffer.ctypes.data % 64 for buffer in buffers]

    def best_rate(name: str, amount: int) -> float:
        loop, rates = loops[name], []
        loop.argtypes, loop.restype = [ctypes.c_void_p, ctypes.c_long], ctypes.c_long
        with ThreadPoolExecutor(threads) as pool:
            for _ in range(TRIALS):
                begin = time.perf_counter()
                work = sum(pool.map(loop, aligned, [amount] * threads))
                rates.append(work / (time.perf_counter() - begin))
        return max(rates)

    return Ceiling(
        threads,
        best_rate("multiply_add", MULTIPLY_ADD_ROUNDS),
        best_rate("stream_read", share),
        best_rate("stream_copy", share),
    )
