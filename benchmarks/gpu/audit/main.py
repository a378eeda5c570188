"""Runs the audit: compiles the chosen cases, builds each distinct variant once, checks and prints."""

import itertools
import multiprocessing
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

from benchmarks.gpu.audit import binaries, checks, report
from benchmarks.gpu.audit.cases import CASES, DIRECTIONS, PRECISIONS
from benchmarks.gpu.audit.kernels import KINDS, Kernel, compile_case
from benchmarks.gpu.audit.report import Audited, Run
from fuseline.runtime.triton.build import Variant
from fuseline.target import GPUS

ARCHITECTURES = ("sm_80", "sm_89", "sm_90")
BUILDS = ("all", "first", "none")


def runs_of(
    cases: Sequence[str],
    architectures: Sequence[str] = ARCHITECTURES,
    precisions: Sequence[str] = PRECISIONS,
    directions: Sequence[str] = DIRECTIONS,
) -> list[Run]:
    runs = map(Run._make, itertools.product(architectures, cases, precisions, directions))
    return [run for run in runs if run.direction in CASES[run.case].directions]


def audit(
    runs: Sequence[Run], kinds: Collection[str] = KINDS, builds: str = "all", jobs: int = 1
) -> Iterator[Audited]:
    """`builds` says which of a kernel's candidates to build. Those that do not suit the sizes never are."""
    with _parallel_map(jobs) as mapped:
        print(f"Compiling {len(runs)} programs.", file=sys.stderr)
        compiled = zip(runs, mapped(_compile, runs), strict=True)
        kernels = [(run, kernel) for run, found in compiled for kernel in found if kernel.kind in kinds]
        wanted = [_variants(kernel, builds) for _, kernel in kernels]
        distinct = dict.fromkeys(
            (variant, run.architecture)
            for (run, _), variants in zip(kernels, wanted, strict=True)
            for variant in variants
        )
        print(f"Building {len(distinct)} variants, unless they are in the cache.", file=sys.stderr)
        arriving, built = zip(distinct, mapped(_examine, distinct), strict=True), {}
        for (run, kernel), variants in zip(kernels, wanted, strict=True):
            while any((variant, run.architecture) not in built for variant in variants):
                built.update([next(arriving)])
            own = {variant: built[variant, run.architecture] for variant in variants}
            yield Audited(run, kernel, own, checks.faults(kernel, own, GPUS[run.architecture]))


def print_audit(results: Iterator[Audited]) -> bool:
    """Prints a table for each run as it ends, and then a summary. Says whether every check passed."""
    finished: list[Audited] = []
    for run, group in itertools.groupby(results, key=lambda audited: audited.run):
        finished += (kernels := list(group))
        print(f"## {run}\n\n{report.kernel_table(kernels)}\n", flush=True)
    print(f"## Summary\n\n{report.summary_table(finished)}\n")
    faults = [
        f"- {check}: {audited.run}: {audited.kernel.name}: {reason}"
        for audited in finished
        for check, reason in audited.faults
    ]
    candidates = sum(len(audited.kernel.candidates) for audited in finished)
    verdict = (
        f"The audit found {len(faults)} faults in {len(finished)} kernels, with {candidates} candidates."
    )
    print(*sorted(faults), verdict, sep="\n")
    return not faults


def _variants(kernel: Kernel, builds: str) -> list[Variant]:
    generated = [candidate for candidate in kernel.candidates if not candidate.calls_library]
    chosen = {"all": kernel.candidates, "first": generated[:1], "none": []}[builds]
    return [launch.variant for candidate in chosen for launch in candidate.launches]


def _compile(run: Run) -> list[Kernel]:
    try:
        return compile_case(CASES[run.case], run.precision, run.direction, run.architecture)
    except Exception as error:
        error.add_note(f"It was compiling {run}.")
        raise


def _examine(wanted: tuple[Variant, str]) -> binaries.Binary:
    return binaries.examine(*wanted)


@contextmanager
def _parallel_map(jobs: int) -> Iterator[Callable[..., Iterator[Any]]]:
    if jobs == 1:
        yield map
        return
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)
