"""The machine that a graph is compiled for. Passes and emitters read it here, and never ask the host."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Cpu:
    name: str
    architecture: str  # as `platform.machine` spells it
    vector_bytes: int
    features: tuple[str, ...]  # the instruction sets that its code may use, as /proc/cpuinfo spells them
    level2_bytes: int  # of one core's cache
    is_amd: bool = False  # only prefetching depends on it
    has_fast_int16: bool = True  # whether it multiplies integers of 16 bits faster than float32
    has_bfloat16_dot: bool = False  # whether it has `vdpbf16ps`, and that is faster than two FMAs
    has_bfloat16_tiles: bool = False  # whether it has AMX, which only PyTorch's kernels use


@dataclass(frozen=True)
class Gpu:
    name: str  # its architecture, as Triton's compiler spells it
    multiprocessors: int
    shared_memory_bytes: int  # the most that one program may use


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

CPUS = {
    cpu.name: cpu
    for cpu in (
        Cpu("x86-64-v2", "x86_64", 16, (), 256 << 10),
        Cpu("x86-64-v3", "x86_64", 32, _AVX2, 512 << 10),
        Cpu("x86-64-v4", "x86_64", 64, _AVX512, 1 << 20),
        Cpu("aarch64", "aarch64", 16, (), 1 << 20, has_fast_int16=False),
    )
}
# Each stands for a common card of its architecture: A100, A10, RTX 4090 and H100 SXM.
GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("sm_80", 108, 163 << 10),
        Gpu("sm_86", 72, 99 << 10),
        Gpu("sm_89", 128, 99 << 10),
        Gpu("sm_90", 132, 227 << 10),
    )
}


class Device(Protocol):
    """A `torch.device`. Saved models import this file, so it does not import PyTorch."""

    @property
    def type(self) -> str: ...


@dataclass(frozen=True)
class Target:
    """A graph may hold tensors of both kinds, so a target has a CPU and a GPU."""

    cpu: Cpu
    gpu: Gpu = GPUS["sm_90"]
    back_end: str | None = None  # "cpp" or "triton" for all kernels; or else the device of each decides
    precision: str = "full"  # or "fast", which lets float32 products round their operands
    may_fall_back: bool = False  # whether an op that has a rule may run in PyTorch, if it is faster there

    @property
    def rounds_on_cpu(self) -> bool:
        return self.precision == "fast" and self.cpu.has_fast_int16

    def is_cpu(self, device: Device) -> bool:
        """Whether kernels on this device are C++. Triton's are written for the GPU, wherever tensors lie."""
        return device.type == "cpu" and self.back_end != "triton"
