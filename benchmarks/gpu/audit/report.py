"""The audit's tables, in Markdown."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from benchmarks.gpu.audit.checks import Binaries
from benchmarks.gpu.audit.kernels import KINDS, Kernel, Work
from benchmarks.gpu.table import table

# Bytes and dense bfloat16 operations a second, from the data sheets of the cards in `fuseline.target.GPUS`.
PEAKS = {
    "sm_80": (2.039e12, 312e12),
    "sm_86": (0.6e12, 125e12),
    "sm_89": (1.008e12, 165e12),
    "sm_90": (3.35e12, 989e12),
}
_KERNEL_COLUMNS = (
    *("kernel", "kind", "roofline µs (estimate)", "candidate", "programs"),
    *("registers", "spills", "shared bytes", "tensor core", "async loads"),
)
_SUMMARY_COLUMNS = (
    *("GPU", "kind", "kernels", "variants built", "most registers"),
    *("variants that spill", "most shared bytes", "kernels that fail"),
)


class Run(NamedTuple):
    architecture: str
    case: str
    precision: str
    direction: str

    def __str__(self) -> str:
        return ", ".join(self)


class Audited(NamedTuple):
    run: Run
    kernel: Kernel
    binaries: Binaries
    faults: list[tuple[str, str]]


def roofline_microseconds(work: Work, architecture: str) -> float:
    bandwidth, rate = PEAKS[architecture]
    return 1e6 * max(work.bytes / bandwidth, work.flops / rate)


def kernel_table(results: Iterable[Audited]) -> str:
    return table(_KERNEL_COLUMNS, (row for audited in results for row in _kernel_rows(audited)))


def _kernel_rows(audited: Audited) -> Iterator[Sequence[object]]:
    """A row for each launch of each candidate. What would repeat the row above is left blank."""
    kernel = audited.kernel
    heading = [
        kernel.name,
        kernel.kind,
        f"{roofline_microseconds(kernel.work, audited.run.architecture):.1f}",
    ]
    for candidate in kernel.candidates:
        name = candidate.name
        for launch in candidate.launches or [None]:
            counts: list[object] = [launch.programs] if launch else []
            if launch and (binary := audited.binaries.get(launch.variant)):
                counts += [binary.registers, binary.spills, binary.shared_bytes]
                counts += [binary.tensor_core, binary.asynchronous_loads]
            yield [*heading, name, *counts]
            heading, name = ["", "", ""], ""


def summary_table(results: Sequence[Audited]) -> str:
    rows = []
    for architecture in dict.fromkeys(audited.run.architecture for audited in results):
        for kind in KINDS:
            family = [
                audited
                for audited in results
                if (audited.run.architecture, audited.kernel.kind) == (architecture, kind)
            ]
            if family:
                rows.append([architecture, kind, *_totals(family)])
    return table(_SUMMARY_COLUMNS, rows)


def _totals(family: Sequence[Audited]) -> list[object]:
    built = {variant: binary for audited in family for variant, binary in audited.binaries.items()}.values()
    failures = Counter(check for audited in family for check in dict(audited.faults))
    return [
        len(family),
        len(built),
        max((binary.registers for binary in built), default=""),
        sum(binary.spills > 0 for binary in built),
        max((binary.shared_bytes for binary in built), default=""),
        ", ".join(f"{count} ({check})" for check, count in failures.items()) or 0,
    ]
