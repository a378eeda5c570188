"""A file with a line for each sample that has run, so that a run can resume. A later line wins."""

import json
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

from conformance.catalogues import Case
from conformance.judge import Verdict

Results = dict[str, dict[int, Verdict]]  # by case, and by the sample's place in its seeded order


def record(path: Path, case: Case, at: int, verdict: Verdict) -> None:
    with path.open("a") as file:
        file.write(json.dumps([str(case), at, asdict(verdict)]) + "\n")


def read(path: Path) -> Results:
    results: Results = defaultdict(dict)
    for line in path.read_text().splitlines() if path.exists() else ():
        case, at, fields = json.loads(line)
        results[case][at] = Verdict(**{**fields, "fallbacks": tuple(map(tuple, fields["fallbacks"]))})
    return results
