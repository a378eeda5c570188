"""Times workloads on a GPU, or with --audit checks their kernels without one. Neither needs a network."""

import argparse
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from benchmarks.gpu import models, suite
from benchmarks.gpu.audit import cases, kernels
from benchmarks.gpu.audit import main as audit
from fuseline.target import GPUS

STAGES = ("doctor", "benchmarks", "tests")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", help="groups or workloads; by default all")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes")
    running = parser.add_argument_group("on a GPU")
    running.add_argument("--stages", nargs="+", choices=STAGES, default=["benchmarks"])
    running.add_argument("--seconds", type=float, default=540, help="the budget for all stages together")
    running.add_argument("--report", type=Path, default=suite.ROOT / "build" / "gpu-report.md")
    running.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only rehearses")
    auditing = parser.add_argument_group("the audit")
    auditing.add_argument("--audit", action="store_true")
    auditing.add_argument("--gpu", nargs="+", choices=GPUS, default=audit.ARCHITECTURES)
    auditing.add_argument("--kind", nargs="+", choices=kernels.KINDS, default=kernels.KINDS)
    auditing.add_argument("--precision", nargs="+", choices=cases.PRECISIONS, default=cases.PRECISIONS)
    auditing.add_argument("--direction", nargs="+", choices=cases.DIRECTIONS, default=cases.DIRECTIONS)
    auditing.add_argument(
        "--build",
        choices=audit.BUILDS,
        default="all",
        help="the candidates to build; three of the five checks see only those that are built",
    )
    chosen = parser.parse_args(arguments)

    def names_in(groups: Mapping[str, Mapping[str, object]]) -> list[str]:
        known = [name for members in groups.values() for name in members]
        names = [name for word in chosen.names or groups for name in groups.get(word, [word])]
        if unknown := [name for name in names if name not in known]:
            parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join([*groups, *known])}.")
        return list(dict.fromkeys(names))

    if chosen.audit:
        runs = audit.runs_of(names_in(cases.GROUPS), chosen.gpu, chosen.precision, chosen.direction)
        return int(not audit.print_audit(audit.audit(runs, chosen.kind, chosen.build, chosen.jobs)))
    stages = suite.stages(names_in(models.GROUPS), chosen.device, chosen.jobs)
    if chosen.device == "cuda" and not torch.cuda.is_available():
        parser.exit(1, "There is no GPU. --audit needs none.\n")
    stages = [stage for stage in stages if stage.name.lower() in chosen.stages]
    return int(not suite.run(stages, chosen.seconds, chosen.report))


if __name__ == "__main__":
    sys.exit(main())
