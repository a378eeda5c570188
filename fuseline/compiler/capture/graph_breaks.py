"""Code that Dynamo did not capture: graph breaks, skipped frames, and frames past the recompile limit."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType

from torch._dynamo.output_graph import GraphCompileReason

from fuseline.compiler.torch_internals import spelled
from fuseline.diagnostics.explain.recorder import current_recorder
from fuseline.diagnostics.report.findings import UNCAPTURED
from fuseline.diagnostics.report.records import Compilation
from fuseline.plan.program import Fallback

_BRANCH = spelled("generic_jump", "_dynamo/symbolic_convert.py", 'f"{} ')  # starts the reason for its break


@dataclass
class GraphBreak:
    """The code that one version of a frame leaves to PyTorch: the rest after a break, or the whole frame."""

    fallbacks: Sequence[Fallback]
    strict: bool
    versions: Sequence[Compilation]  # all of the frame's, for the report, as a frame may have no graph
    withdrawn: bool = False

    def admit(self, frame_locals: object = None) -> bool:
        """Whether this version may run now. It then does run, so this also adds it to `explain`'s report."""
        if self.withdrawn:
            return False
        if (recorder := current_recorder.get()) is None:
            return not self.strict
        # Each frame up the stack breaks for the same reason.
        reported = recorder.report.fallbacks
        reported.extend(fallback for fallback in self.fallbacks if fallback not in reported)
        recorder.report._versions.update(dict.fromkeys(self.versions))
        return True


def describe_break(reason: GraphCompileReason) -> Fallback:
    is_branch = reason.reason.startswith(_BRANCH)
    cause = "a branch depends on a tensor's value" if is_branch else _summary(reason.reason)
    places = [f" at {os.path.basename(frame.filename)}:{frame.lineno}" for frame in reason.user_stack]
    return Fallback(UNCAPTURED, f"graph break{''.join(places[-1:])}: {cause}")


def describe_skip(code: CodeType, message: str) -> Fallback:
    return Fallback(UNCAPTURED, f"{describe_code(code)} was not captured: {_summary(message)}")


def describe_code(code: CodeType) -> str:
    place = f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
    return "the call" if is_ours(code) else f"{code.co_name} at {place}"


def is_ours(code: CodeType) -> bool:
    """Whether this is one of the wrappers that we put around the user's callable."""
    return Path(code.co_filename).is_relative_to(Path(__file__).parents[1])


def _summary(message: str) -> str:
    """The title and the explanation of one of Dynamo's messages, without its hints and links."""
    title, *rest = (line.strip() for line in message.strip().splitlines() or [""])
    explanations = [line.removeprefix("Explanation:") for line in rest if line.startswith("Explanation:")]
    return ".".join([title, *explanations[:1]])
