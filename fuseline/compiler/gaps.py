"""Code that Dynamo did not capture: graph breaks, skipped frames, and frames past the recompile limit."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType

from torch._dynamo.output_graph import GraphCompileReason

from fuseline.compiler.report import current_report
from fuseline.runtime.program import Fallback

_OP = "uncaptured code"


@dataclass
class Gap:
    """What runs in PyTorch when one version of a frame does."""

    fallbacks: Sequence[Fallback]
    strict: bool
    withdrawn: bool = False

    def admit(self, frame_locals: object = None) -> bool:
        """Whether the frame may run this way now. If it may, it does: so this also reports it."""
        if self.withdrawn:
            return False
        if (report := current_report.get()) is None:
            return not self.strict
        # Each frame up the stack breaks for the same reason.
        report.fallbacks.extend(each for each in self.fallbacks if each not in report.fallbacks)
        return True


def describe_break(reason: GraphCompileReason) -> Fallback:
    is_branch = reason.reason.startswith("generic_jump")
    cause = "a branch depends on a tensor's value" if is_branch else _summary(reason.reason)
    places = [f" at {os.path.basename(frame.filename)}:{frame.lineno}" for frame in reason.user_stack]
    return Fallback(_OP, f"graph break{''.join(places[-1:])}: {cause}")


def describe_skip(code: CodeType, message: str) -> Fallback:
    folder, file = os.path.split(code.co_filename)
    is_our_wrapper = folder == os.path.dirname(__file__)
    subject = "the call" if is_our_wrapper else f"{code.co_name} at {file}:{code.co_firstlineno}"
    return Fallback(_OP, f"{subject} was not captured: {_summary(message)}")


def _summary(message: str) -> str:
    """The title and the explanation of one of Dynamo's messages, without its hints and links."""
    title, *rest = (line.strip() for line in message.strip().splitlines() or [""])
    explanations = [line.removeprefix("Explanation:") for line in rest if line.startswith("Explanation:")]
    return ".".join([title, *explanations[:1]])
