"""The results as text: docs/coverage.md, and a run's summary."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from conformance import judge
from conformance.catalogues import Case
from conformance.exclusions import EXCLUSIONS
from conformance.judge import Verdict
from conformance.results import Results

_TITLES = {"common_nn": "`common_nn`", "module_db": "`module_db`, {}", "op_db": "`op_db`, {}"}
_PAGE = """\
# Coverage

Fuseline against the test catalogues in `torch.testing._internal`. `make conformance` writes this page;
these results are from torch {version}, with the C++ back end on {capability}.

{summary}

## Method

- A **case** is an entry of a catalogue, in one dtype or mode. Each of its samples comes in two layouts, as
  given and with gaps between the elements. They are shuffled with a fixed seed, and the layouts alternate.
  `make conformance ARGS="--samples N"` runs the first N of each case, and without `--samples` all. The table
  says how many ran. `make test` runs a seeded choice of cases.
- A sample runs in eager and through `fuseline.compile`, each on a copy of its inputs. It **agrees** if the
  outputs, the inputs and buffers afterwards, and the gradients of all inputs and parameters have the same
  shapes, types and values, and the outputs have the same strides. A module that is the same in both modes is
  evaluated without gradients.
- The tolerance, relative and absolute, is {tolerances}; other types must be
  equal. Past that, a result still agrees if it is no more than {ratio} times as far from eager's answer in
  float64 as eager's own is.
- A sample is **compiled** if all of the call was captured, and no op that computes ran in PyTorch,
  forwards or backwards.
- A case agrees, or is compiled, if all of its samples that ran are. One that eager cannot run is neither.

Results are kept in `build/conformance.jsonl`, so a run resumes where it stopped. To try some cases again:
`python -m conformance "op_db/scatter.*/float32" --again all`, with `--target triton` for the other back end.

## Exclusions

Of these, only the shapes, types and strides are compared.

{exclusions}
{failures}
## What runs in PyTorch

The cases that are not compiled, other dtypes of `op_db` aside, by the first cause.

{fallbacks}
"""


@dataclass(frozen=True)
class _Standing:
    case: Case
    verdicts: list[Verdict]  # of the samples that eager can run

    @property
    def agrees(self) -> bool:
        return bool(self.verdicts) and not any(verdict.is_failure for verdict in self.verdicts)

    @property
    def fallbacks(self) -> list[tuple[str, str]]:
        return [fallback for verdict in self.verdicts for fallback in verdict.fallbacks]


def page(cases: Sequence[Case], results: Results) -> str:
    failed = failures(cases, results)
    return _PAGE.format(
        version=torch.__version__.partition("+")[0],
        capability=torch.backends.cpu.get_cpu_capability(),
        summary=summary(cases, results),
        tolerances=", ".join(
            f"{tolerance:g} in {str(dtype)[6:]}" for dtype, tolerance in judge.TOLERANCES.items()
        ),
        ratio=judge.ERROR_RATIO,
        exclusions=_table(("Reason", "Cases"), ((why, _listed(names)) for why, names in EXCLUSIONS.items())),
        failures="\n## Disagreements\n\n" + "".join(f"- {failure}\n" for failure in failed) if failed else "",
        fallbacks=_fallbacks(cases, results),
    )


def summary(cases: Sequence[Case], results: Results) -> str:
    groups = defaultdict(list)
    for standing in _standings(cases, results):
        groups[_TITLES[standing.case.catalogue].format(standing.case.variant)].append(standing)
    totals = Counter(_TITLES[case.catalogue].format(case.variant) for case in cases)
    rows = []
    for title, group in groups.items():
        verdicts = [verdict for standing in group for verdict in standing.verdicts]
        agreeing = [standing for standing in group if standing.agrees]
        excluded = sum(
            any(verdict.outcome == "excluded" for verdict in standing.verdicts) for standing in agreeing
        )
        compiled = sum(not standing.fallbacks for standing in agreeing)
        invalid = sum(not standing.verdicts for standing in group)
        ran = f"{len(group)} of {totals[title]}" if len(group) < totals[title] else len(group)
        counts = (len(verdicts), len(agreeing) - excluded, excluded, len(group) - len(agreeing) - invalid)
        rows.append((title, ran, *counts, invalid, f"{compiled} ({compiled / len(group):.0%})"))
    header = ("Catalogue", "Cases", "Samples", "Agree", "Excluded", "Disagree", "Eager fails", "Compiled")
    return _table(header, rows)


def failures(cases: Sequence[Case], results: Results) -> list[str]:
    return [
        f"`{case}`, sample {at}: {verdict.detail}"
        for case in cases
        for at, verdict in results[str(case)].items()
        if verdict.is_failure
    ]


def _standings(cases: Sequence[Case], results: Results) -> list[_Standing]:
    return [
        _Standing(case, [verdict for verdict in results[str(case)].values() if verdict.outcome != "invalid"])
        for case in cases
        if results[str(case)]
    ]


def _fallbacks(cases: Sequence[Case], results: Results) -> str:
    names = defaultdict(list)
    for standing in _standings(cases, results):
        if standing.fallbacks and (standing.case.catalogue != "op_db" or standing.case.variant == "float32"):
            names[_cause(standing.fallbacks)].append(standing.case.name)
    ranked = sorted(names.items(), key=lambda item: -len(item[1]))
    return _table(("Cause", "Cases"), ((cause, _listed(affected)) for cause, affected in ranked))


def _cause(fallbacks: Sequence[tuple[str, str]]) -> str:
    op, reason = fallbacks[0]
    if op == "uncaptured code":
        title = re.sub(r"^.*?(:\d+|not captured): ", "", reason).partition(". ")[0]
        return f"Not captured: {title[:80]}"
    if "fft" in op or any("complex" in message for _, message in fallbacks):
        return "Complex numbers"
    return reason[0].upper() + reason[1:]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(set(names)))


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(
        "| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines
    )
