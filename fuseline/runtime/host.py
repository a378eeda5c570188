"""What this machine is. Only the API asks, and passes the answer down as a `Target`."""

import os
import platform
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from fuseline.target import CPUS, GPUS, Cpu, Gpu, Target

_LEVEL2_CACHE_SIZE = 191  # glibc's name for sysconf, which Python does not list
_X86_KINDS = {"AVX512": "x86-64-v4", "AVX2": "x86-64-v3"}  # by PyTorch's names


def target(
    name: str | None = None, devices: Iterable[torch.device] = (), precision: str | None = None
) -> Target:
    """For the options `target` and `precision`, and a graph with tensors on these devices."""
    return replace(_machine(name, devices), precision=precision or "full")


def _machine(name: str | None, devices: Iterable[torch.device]) -> Target:
    if name in CPUS:
        return Target(CPUS[name], back_end="cpp")
    if name in GPUS:
        return Target(cpu(), GPUS[name], "triton")
    card = next((device for device in devices if device.type == "cuda"), None)
    is_present = card is not None and torch.cuda.is_available()  # a fake tensor needs none
    return Target(cpu(), gpu(card), name) if card and is_present else Target(cpu(), back_end=name)


def cpu() -> Cpu:
    """Its instruction set is that of PyTorch's own kernels, so ATEN_CPU_CAPABILITY lowers both."""
    machine, capability = platform.machine(), torch.backends.cpu.get_cpu_capability()
    if machine == "x86_64":
        kind = CPUS[_X86_KINDS.get(capability, "x86-64-v2")]
    else:
        kind = replace(CPUS["aarch64"], name=machine, architecture=machine)
    level2_bytes = max(os.sysconf(_LEVEL2_CACHE_SIZE), 0) or kind.level2_bytes
    if kind.vector_bytes == 64:  # without VNNI, the additions take one of its two vector units
        kind = replace(kind, has_fast_int16="avx512_vnni" in cpu_features())
        kind = replace(kind, has_bfloat16_tiles="amx_bf16" in cpu_features())
    is_amd = "sse4a" in cpu_features()
    has_bfloat16_dot = is_amd and kind.vector_bytes == 64 and "avx512_bf16" in cpu_features()
    return replace(kind, level2_bytes=level2_bytes, is_amd=is_amd, has_bfloat16_dot=has_bfloat16_dot)


def gpu(device: torch.device) -> Gpu:
    card = torch.cuda.get_device_properties(device)
    name = card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    # ROCm has no larger limit to opt in to.
    shared_bytes = getattr(card, "shared_memory_per_block_optin", card.shared_memory_per_block)
    return Gpu(name, card.multi_processor_count, shared_bytes)


@cache
def cpu_features() -> frozenset[str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return frozenset(
        word for line in lines if line.startswith(("flags", "Features")) for word in line.split()
    )


def lacks(wanted: Cpu) -> list[str]:
    """What this machine would need to run code for a CPU."""
    if wanted.architecture != platform.machine():
        return [f"an {wanted.architecture} processor"]
    return [feature for feature in wanted.features if feature not in cpu_features()]
