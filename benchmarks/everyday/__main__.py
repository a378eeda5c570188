"""Times everyday programs against the faster of eager PyTorch and Inductor, each in a process of its own.

Fuseline runs with its default settings. Run nothing else meanwhile.
"""

import argparse
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks.everyday.measuring import measure
from benchmarks.everyday.programs import KINDS, PROGRAMS
from benchmarks.names import one_of

RIVALS = ("eager", "inductor")
LEVEL = 0.95  # a smaller speed-up counts as slower


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.everyday",
        description=__doc__,
        epilog="\n".join(f"{kind}: {', '.join(members)}" for kind, members in KINDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "names",
        nargs="*",
        type=one_of([*KINDS, *PROGRAMS]),
        default=list(KINDS),
        metavar="PROGRAM",
        help="programs or kinds of them (default: all)",
    )
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=RIVALS)
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    names = list(dict.fromkeys(name for wanted in arguments.names for name in KINDS.get(wanted, [wanted])))
    runners = list(dict.fromkeys(["fuseline", "eager", *arguments.rivals]))
    print(f"| program | {' | '.join(f'{runner} ms' for runner in runners)} | speed-up | error |")
    print(f"|---|{'--:|' * (len(runners) + 2)}", flush=True)
    speedups = {}
    for name in names:
        # A fork has PyTorch imported already, and none of an earlier program's memory or compiled code.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            try:
                result = process.submit(measure, name, arguments.rivals).result()
            except Exception as failure:
                print(f"{name} failed: {failure!r}", file=sys.stderr)
                continue
        speedups[name] = result.speedup
        times = " | ".join(f"{result.milliseconds[runner]:.3g}" for runner in runners)
        print(f"| {name} | {times} | {result.speedup:.2f}x | {result.error:.1e} |", flush=True)
    if speedups:
        print(f"\nGeometric mean: {statistics.geometric_mean(speedups.values()):.2f}x")
    if slower := sorted((name for name in speedups if speedups[name] < LEVEL), key=speedups.__getitem__):
        print(f"Under {LEVEL}x, the slowest first: {', '.join(slower)}")
    if failed := [name for name in names if name not in speedups]:
        print(f"Failed, and left out of the mean: {', '.join(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
