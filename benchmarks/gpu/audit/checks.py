"""What the audit refuses. Each check yields a sentence for every fault that it finds in a kernel."""

from collections.abc import Callable, Iterator, Mapping

from benchmarks.gpu.audit.binaries import Binary
from benchmarks.gpu.audit.kernels import Candidate, Kernel, Launch
from fuseline.ir.scalar_ops import HALVES
from fuseline.runtime.triton.build import Variant
from fuseline.target import Gpu

Binaries = Mapping[Variant, Binary]

# A launch is large if each of its programs has this much to do. At its share of an H100's peak rates,
# a multiprocessor needs about 10 microseconds for either, which is the cost of a few more launches.
LARGE_BYTES, LARGE_FLOPS = 256 << 10, 64 << 20


def tensor_cores(kernel: Kernel, binaries: Binaries, gpu: Gpu) -> Iterator[str]:
    for candidate, launch, binary in _built(kernel, binaries):
        if binary.wide_products or (launch.work.flops and not binary.tensor_core):
            yield f"{candidate.name} multiplies half-precision operands off the tensor cores"
    for candidate in kernel.candidates:
        if not HALVES.issuperset(candidate.library_types):
            yield f"{candidate.name} widens half-precision operands before it calls the library"


def spills(kernel: Kernel, binaries: Binaries, gpu: Gpu) -> Iterator[str]:
    for candidate, _, binary in _built(kernel, binaries):
        if binary.spills_in_loops:
            yield f"{candidate.name} has {binary.spills_in_loops} spill instructions in a main loop"


def shared_memory(kernel: Kernel, binaries: Binaries, gpu: Gpu) -> Iterator[str]:
    for candidate, _, binary in _built(kernel, binaries):
        if binary.shared_bytes > gpu.shared_memory_bytes:
            yield f"{candidate.name} needs {binary.shared_bytes} bytes, and has {gpu.shared_memory_bytes}"


def programs(kernel: Kernel, binaries: Binaries, gpu: Gpu) -> Iterator[str]:
    """Tuning passes over a tile that is too large, so one candidate of each sort must fill the GPU."""

    def starved(candidate: Candidate) -> list[Launch]:
        few = (launch for launch in candidate.launches if launch.programs < gpu.multiprocessors)
        return [
            launch
            for launch in few
            if launch.work.bytes > LARGE_BYTES * launch.programs
            or launch.work.flops > LARGE_FLOPS * launch.programs
        ]

    for calls_library in (False, True):
        rivals = [candidate for candidate in kernel.candidates if candidate.calls_library == calls_library]
        if rivals and all(map(starved, rivals)):
            most = max(starved(candidate)[0].programs for candidate in rivals)
            yield f"a large launch has {most} programs for {gpu.multiprocessors} multiprocessors"


def library(kernel: Kernel, binaries: Binaries, gpu: Gpu) -> Iterator[str]:
    is_pytorchs_too = kernel.work.flops and kernel.kind not in ("quantized", "routed")
    if is_pytorchs_too and not any(candidate.calls_library for candidate in kernel.candidates):
        yield "PyTorch's own kernel is not among its candidates"


CHECKS: dict[str, Callable[[Kernel, Binaries, Gpu], Iterator[str]]] = {
    "tensor cores": tensor_cores,
    "spills": spills,
    "shared memory": shared_memory,
    "programs": programs,
    "library": library,
}


def faults(kernel: Kernel, binaries: Binaries, gpu: Gpu) -> list[tuple[str, str]]:
    """The name of each check that the kernel fails, with the reason."""
    return [(name, reason) for name, check in CHECKS.items() for reason in check(kernel, binaries, gpu)]


def _built(kernel: Kernel, binaries: Binaries) -> Iterator[tuple[Candidate, Launch, Binary]]:
    for candidate in kernel.candidates:
        for launch in candidate.launches:
            if launch.variant in binaries:
                yield candidate, launch, binaries[launch.variant]
