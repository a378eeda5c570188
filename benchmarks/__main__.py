"""Times Fuseline against eager PyTorch and its peers, one process for each workload.

Run nothing else meanwhile. Ratios hold from run to run; absolute times do not.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.ceiling import measure_ceiling
from benchmarks.names import one_of
from benchmarks.runners import RUNNERS
from benchmarks.tables import Results, first_call_table, memory_table, steady_table
from benchmarks.workloads import GROUP_OF, SETS

DEFAULT_GROUPS = ["fusions", "blocks", "models"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"{group}: {', '.join(members)}" for group, members in SETS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "names",
        nargs="*",
        type=one_of([*SETS, *GROUP_OF]),
        default=DEFAULT_GROUPS,
        metavar="WORKLOAD",
        help=f"workloads or groups of them (default: {' '.join(DEFAULT_GROUPS)})",
    )
    parser.add_argument(
        "--runners",
        nargs="+",
        type=one_of(RUNNERS),
        default=["fuseline", "inductor"],
        metavar="RUNNER",
        help=f"any of {', '.join(RUNNERS)}; eager always runs in the steady state",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--first-call", action="store_true", help="time the first call, cold and warm")
    mode.add_argument("--memory", action="store_true", help="measure the peak memory of a call")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep what is compiled or exported here, for later runs"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement here")
    arguments = parser.parse_args()
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"--json needs a file in a folder that exists, not {arguments.json}")
    return arguments


def run_worker(cache: Path | str, *arguments: str) -> Any:
    caches = {
        "TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor",
        "FUSELINE_CACHE_DIR": f"{cache}/fuseline",
        "BENCHMARK_EXPORTS": str(cache),
    }
    # MKL keeps its work buffers between calls, as Fuseline does its arenas. Both must count.
    unpooled = {"MKL_DISABLE_FAST_MM": "1"} if arguments[0] == "memory" else {}
    worker = subprocess.run(
        [sys.executable, "-m", "benchmarks.worker", *arguments],
        cwd=Path(__file__).parents[1],
        env=os.environ | caches | unpooled,
        capture_output=True,
        text=True,
        check=True,
    )
    return json.loads(worker.stdout.splitlines()[-1])


def measure_warm(mode: str, kept: Path | None, name: str, runners: Sequence[str]) -> dict[str, Any]:
    if kept:
        kept.mkdir(parents=True, exist_ok=True)
        return run_worker(kept.absolute(), mode, name, *runners)
    with tempfile.TemporaryDirectory() as cache:
        return run_worker(cache, mode, name, *runners)


def measure_first_calls(name: str, runners: Sequence[str]) -> dict[str, Any]:
    seconds = {}
    for runner in runners:
        with tempfile.TemporaryDirectory() as cache:
            seconds[runner] = {state: run_worker(cache, "first", name, runner) for state in ("cold", "warm")}
    return seconds


def main() -> int:
    arguments = parse_arguments()
    names = [
        name for name in GROUP_OF if any(name in SETS.get(wanted, [wanted]) for wanted in arguments.names)
    ]
    runners = list(
        dict.fromkeys(arguments.runners if arguments.first_call else ["eager", *arguments.runners])
    )
    warm = partial(measure_warm, "memory" if arguments.memory else "steady", arguments.keep)
    measure = measure_first_calls if arguments.first_call else warm
    results: Results = {}
    for number, name in enumerate(names, 1):
        print(f"[{number}/{len(names)}] {name}", file=sys.stderr)
        try:
            results[name] = measure(name, runners)
        except subprocess.CalledProcessError as failure:
            print(f"{failure.stderr}{name} failed with exit status {failure.returncode}", file=sys.stderr)

    record: dict[str, Any] = {"workloads": results, "failed": [name for name in names if name not in results]}
    if results and arguments.first_call:
        print(first_call_table(results, runners))
    elif results and arguments.memory:
        print(memory_table(results))
    elif results:
        ceiling = measure_ceiling()
        record["ceiling"] = dataclasses.asdict(ceiling)
        print(steady_table(results, runners, ceiling))
    if record["failed"]:
        print(f"\nFailed, and left out of the means: {', '.join(record['failed'])}")
    if arguments.json:
        arguments.json.write_text(json.dumps(record, indent=2) + "\n")
    return 1 if record["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
