"""What one call ran, as data. `Report` adds the ways to show it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fuseline.diagnostics.report.records import Compilation, GraphRun, Kernel, Recompile

if TYPE_CHECKING:
    from fuseline.plan.program import Fallback
    from fuseline.plan.step_graph import RefusedFusion

UNCAPTURED = "uncaptured code"


@dataclass(frozen=True)
class Findings:
    kernels: list[Kernel] = field(default_factory=list)  # in launch order
    fallbacks: list[Fallback] = field(default_factory=list)
    _subject: str = field(default="", compare=False)
    _runs: list[GraphRun] = field(default_factory=list, compare=False)
    _versions: dict[Compilation, None] = field(default_factory=dict, compare=False)  # of uncaptured code
    _seconds_outside: float = field(default=0, compare=False)  # of graphs, and of compiling them

    @property
    def graph_breaks(self) -> list[Fallback]:
        """The fallbacks that are Python code which was never captured."""
        return [fallback for fallback in self.fallbacks if fallback.op == UNCAPTURED]

    @property
    def recompiles(self) -> list[Recompile]:
        """Each time so far that the code which ran was compiled again."""
        versions = dict.fromkeys(version for ran in self._compilations for version in ran.versions)
        return [
            Recompile(version.code, version.reason) for version in versions | self._versions if version.reason
        ]

    @property
    def refused_fusions(self) -> list[RefusedFusion]:
        return [refusal for run in self._runs for step, _ in run.steps for refusal in step.refused]

    @property
    def bytes_before(self) -> int:
        """What the captured ops would read and write if each ran alone."""
        return sum(run.unfused_bytes for run in self._runs)

    @property
    def bytes_after(self) -> int:
        """What the kernels and the ops left to PyTorch read and write."""
        return sum(measure.bytes for run in self._runs for measure in run.measures)

    @property
    def compile_seconds(self) -> dict[str, float]:
        """How long each step of compiling these graphs took, in this call or an earlier one."""
        totals: dict[str, float] = defaultdict(float)
        for compilation in self._compilations:
            for step, seconds in compilation.seconds.items():
                totals[step] += seconds
        return dict(totals)

    @property
    def _compilations(self) -> list[Compilation]:
        return list(dict.fromkeys(run.compilation for run in self._runs if run.compilation))

    def _add(self, run: GraphRun) -> None:
        self._runs.append(run)
        for step, measure in run.steps:
            if step.kernel is not None:
                code = run.program.kernels[step.kernel]
                amounts = measure.bytes, measure.flops, measure.seconds
                self.kernels.append(Kernel(code.name, code.ops, step.lines, code.ir, code.source, *amounts))
