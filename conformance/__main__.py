"""python -m conformance: runs what the results file lacks, then reports."""

import argparse
import gc
import multiprocessing
import random
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from conformance import report, results
from conformance.catalogues import Case, cases
from conformance.judge import Verdict, judge

_SECONDS_FOR_A_SAMPLE = 600
_DEPTHS = (2, 4, 8, 16, 32, 64, 256)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex on names such as op_db/add/float32")
    parser.add_argument("--samples", type=int, help="at most so many of each case; by default all")
    parser.add_argument("--skip", type=int, default=0, help="leave out the first so many of each case")
    parser.add_argument("--results", type=Path, default=Path("build/conformance.jsonl"))
    parser.add_argument("--again", choices=("all", "imperfect"), help="rerun recorded samples")
    parser.add_argument("--target", choices=("cpp", "triton"))
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--write", type=Path, help="the page to write, such as docs/coverage.md")
    arguments = parser.parse_args()
    chosen = [case for case in cases() if re.search(arguments.pattern, str(case), re.IGNORECASE)]
    if not chosen:
        parser.error(f"no case matches {arguments.pattern!r}")
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    shuffled = random.Random(0).sample(chosen, len(chosen))
    for lap in _laps(arguments.skip, arguments.samples):
        _run(shuffled, lap, arguments)
    found = results.read(arguments.results)
    if arguments.write:
        arguments.write.write_text(report.page(chosen, found))
    failures = report.failures(chosen, found)
    print(report.summary(chosen, found), *failures, sep="\n")
    return int(bool(failures))


def _laps(start: int, stop: int | None) -> Iterator[range]:
    """The samples that each pass over the cases takes, so that any part of a run is a fair sample."""
    stop = sys.maxsize if stop is None else stop
    for end in (*_DEPTHS, stop):
        if lap := range(start, min(end, stop)):
            yield lap
            start = lap.stop


def _run(chosen: Sequence[Case], lap: range, arguments: argparse.Namespace) -> None:
    """A worker that dies leaves its sample recorded as crashed, and another goes on from the next case."""
    context = multiprocessing.get_context("fork")
    taken = context.Value("i", 0)
    gc.freeze()
    while taken.value < len(chosen):
        workers = [
            context.Process(target=_work, args=(chosen, lap, taken, arguments)) for _ in range(arguments.jobs)
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()


def _work(chosen: Sequence[Case], lap: range, taken, arguments: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    known = results.read(arguments.results)
    while True:
        with taken.get_lock():
            place, taken.value = taken.value, taken.value + 1
        if place >= len(chosen):
            return
        case = chosen[place]
        settled = {at for at, verdict in known[str(case)].items() if _stands(verdict, arguments.again)}
        if all(at in settled for at in lap):
            continue
        for at, make in enumerate(case.samples(seed=0)[lap.start : lap.stop], lap.start):
            if at not in settled:
                results.record(arguments.results, case, at, Verdict("crashed", "it died or hung"))
                signal.alarm(_SECONDS_FOR_A_SAMPLE)
                results.record(arguments.results, case, at, judge(case, make, target=arguments.target))


def _stands(verdict: Verdict, again: str | None) -> bool:
    return again is None or (again == "imperfect" and verdict.outcome == "agrees" and not verdict.fallbacks)


if __name__ == "__main__":
    sys.exit(main())
