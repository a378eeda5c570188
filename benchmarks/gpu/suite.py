"""`make gpu`: the doctor, the benchmarks and the tests, within a time budget and in one report."""

import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu import shared_tests, timing
from benchmarks.gpu.shared_tests import ROOT

TESTS = ("-m", "gpu and not sweep")
MOST_PRINTED = 10  # problems of one stage; the report has them all


class Findings(NamedTuple):
    summary: str
    problems: dict[str, str]  # the details, by what failed


class Stage(NamedTuple):
    name: str
    share: float  # of the budget; a stage also gets what earlier ones have left
    run: Callable[[float], Findings]  # takes a deadline, in `time.monotonic`


def stages(names: Sequence[str], device: str, jobs: int, tests: Sequence[str] = TESTS) -> list[Stage]:
    """They run one after another, as tests would disturb tuning and timing."""
    return [
        Stage("Doctor", 0.12, doctor),
        Stage("Benchmarks", 0.55, lambda deadline: benchmarks(names, device, jobs, deadline)),
        Stage("Tests", 0.33, lambda deadline: run_tests(tests, jobs, deadline)),
    ]


def run(chosen: Sequence[Stage], seconds: float, report: Path) -> bool:
    """Says whether nothing failed. The report is written anew after each stage, in case the run is killed."""
    deadline, shares = time.monotonic(), sum(stage.share for stage in chosen)
    summaries: list[str] = []
    details: list[str] = []
    report.parent.mkdir(parents=True, exist_ok=True)
    for stage in chosen:
        start, deadline = time.monotonic(), deadline + seconds * stage.share / shares
        print(f"{stage.name}: up to {deadline - start:.0f} s", flush=True)
        try:
            findings = stage.run(deadline)
        except Exception:
            findings = Findings("It did not finish.", {stage.name: traceback.format_exc()})
        heading = f"## {stage.name} ({time.monotonic() - start:.0f} s)"
        summaries.append("\n\n".join(filter(None, [heading, findings.summary, _by_cause(findings.problems)])))
        details += [f"### {name}\n\n```\n{text.strip()}\n```" for name, text in findings.problems.items()]
        report.write_text("\n\n".join([*summaries, *(["## Failures"] if details else []), *details]) + "\n")
    print("", *summaries, f"{len(details)} failures. The report is {report}.", sep="\n\n")
    return not details


def doctor(deadline: float) -> Findings:
    command = [sys.executable, "-m", "fuseline", "doctor"]
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=deadline - time.monotonic())
        output, problem = done.stdout, (done.stdout + done.stderr) if done.returncode else b""
    except subprocess.TimeoutExpired as late:
        output, problem = late.stdout or b"", b"Its time ran out."
    problems = {"fuseline doctor": problem.decode(errors="replace")} if problem else {}
    return Findings(f"```\n{output.decode(errors='replace')}```", problems)


def benchmarks(names: Sequence[str], device: str, jobs: int, deadline: float) -> Findings:
    # Small workloads soon leave their cores to the others, so there may be more processes than cores.
    results = timing.measure_all(names, device, jobs * 3 // 2, deadline)
    return Findings(timing.tables(results), timing.problems(results))


def run_tests(arguments: Sequence[str], jobs: int, deadline: float) -> Findings:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        outcomes = shared_tests.run(arguments, Path(folder), jobs, deadline)
    counts = Counter(outcome.status for outcome in outcomes.values())
    problems = {test: outcome.details for test, outcome in outcomes.items() if outcome.status == "failed"}
    if late := [test for test, outcome in outcomes.items() if outcome.status in ("unfinished", "not run")]:
        problems["tests without an outcome"] = "\n".join([*late, f"Time ran out before {len(late)} tests."])
    return Findings(", ".join(f"{count} {status}" for status, count in counts.most_common()) + ".", problems)


def _by_cause(problems: dict[str, str]) -> str:
    """One line for each distinct error, since one fault often fails many tests."""
    names: dict[str, list[str]] = defaultdict(list)
    for name, text in problems.items():
        lines = text.strip().splitlines() or [""]
        errors = [line[1:] for line in lines if line.startswith("E ")]  # as pytest marks them
        names[(errors[0] if errors else lines[-1]).strip()[:160]].append(name)
    commonest = sorted(names.items(), key=lambda pair: -len(pair[1]))[:MOST_PRINTED]
    return "\n".join(
        f"- {first}{f' and {len(others)} more' if others else ''}: {cause}"
        for cause, (first, *others) in commonest
    )
