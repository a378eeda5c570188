"""Times Fuseline against eager PyTorch and its peers, one process for each workload.

Run nothing else meanwhile. Ratios hold from run to run; absolute times do not.
"""

import argparse
import dataclasses
import difflib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from benchmarks.ceiling import measure_ceiling
from benchmarks.runners import RUNNERS
from benchmarks.tables import Results, first_call_table, steady_table
from benchmarks.workloads import GROUP_OF, GROUPS

DEFAULT_GROUPS = ["fusions", "blocks", "transformers"]


def one_of(known: Collection[str]) -> Callable[[str], str]:
    def parse(typed: str) -> str:
        name = typed.lower().replace("-", "_")
        if name in known:
            return name
        nearest = "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(name, known, 1))
        raise argparse.ArgumentTypeError(f"unknown name {typed!r}{nearest} (known: {', '.join(known)})")

    return parse


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"{group}: {', '.join(members)}" for group, members in GROUPS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "names",
        nargs="*",
        type=one_of([*GROUPS, *GROUP_OF]),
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
    parser.add_argument("--first-call", action="store_true", help="time the first call, cold and warm")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement here")
    arguments = parser.parse_args()
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"--json needs a file in a folder that exists, not {arguments.json}")
    return arguments


def run_worker(cache: str, *arguments: str) -> Any:
    caches = {"TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor", "FUSELINE_CACHE_DIR": f"{cache}/fuseline"}
    worker = subprocess.run(
        [sys.executable, "-m", "benchmarks.worker", *arguments],
        cwd=Path(__file__).parents[1],
        env=os.environ | caches,
        capture_output=True,
        text=True,
        check=True,
    )
    return json.loads(worker.stdout.splitlines()[-1])


def measure_steady_state(name: str, runners: Sequence[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        return run_worker(cache, "steady", name, *runners)


def measure_first_calls(name: str, runners: Sequence[str]) -> dict[str, Any]:
    seconds = {}
    for runner in runners:
        with tempfile.TemporaryDirectory() as cache:
            seconds[runner] = {state: run_worker(cache, "first", name, runner) for state in ("cold", "warm")}
    return seconds


def main() -> int:
    arguments = parse_arguments()
    names = [name for name, group in GROUP_OF.items() if {name, group} & set(arguments.names)]
    runners = list(
        dict.fromkeys(arguments.runners if arguments.first_call else ["eager", *arguments.runners])
    )
    measure = measure_first_calls if arguments.first_call else measure_steady_state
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
