"""The error for a kernel that disagrees with PyTorch, and the script that shows it again."""

import operator
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from fuseline.diagnostics.verify.reference import Segment, distance
from fuseline.errors import Error
from fuseline.ir.kernels import THREADS, Kernel, Schedule, Storage
from fuseline.ir.origin import Origin
from fuseline.ir.stages import Signature, Variable
from fuseline.plan.program import Program
from fuseline.runtime import launch as launching
from fuseline.runtime.arena import ArenaPool
from fuseline.target import Target

_SCRIPT = '''\
"""Shows again that a kernel of Fuseline's disagrees with the ATen ops below.

    python reproduce.py              runs the very kernel, which is in kernel.txt, on its saved arguments
    python reproduce.py --recompile  compiles the ops anew, to see whether the fault is still there
"""

import builtins
import math
import operator
import sys
from math import inf, nan
from pathlib import Path

import torch
from torch import device

import fuseline
from fuseline.diagnostics.verify.mismatch import reproduce


def ops({inputs}):
{lines}


reproduce(Path(__file__).with_name("case.pt"), ops, fuseline.compile if "--recompile" in sys.argv else None)
'''

ToProgram = Callable[[Schedule, Target], Program]  # the end of the compiler's pipeline


@dataclass(frozen=True)
class Launch:
    target: Target
    to_program: ToProgram
    kernel: Kernel
    arguments: Sequence[Any]  # the tensors as the kernel found them, then the value of each symbol


@dataclass(frozen=True)
class Finding:
    """What one of a kernel's arguments should hold afterwards."""

    position: int
    expected: Tensor
    allowed: Tensor

    def describe(self, actual: Tensor) -> str | None:
        """None if these elements are right."""
        gaps = distance(actual, self.expected)
        if not (wrong := gaps > self.allowed).any():
            return None
        worst = tuple(map(int, torch.unravel_index(gaps.where(wrong, -1).argmax(), gaps.shape)))
        return (
            f"{int(wrong.sum())} of {wrong.numel()} elements differ by more than rounding explains; "
            f"at {list(worst)} the kernel gives {actual[worst].item():.9g} "
            f"and PyTorch {self.expected[worst].item():.9g}"
        )


@dataclass(frozen=True)
class _Case:
    program: Program  # of the one kernel
    arguments: Sequence[Any]
    threads: int
    finding: Finding
    target: Target
    inputs: Sequence[Any]  # of the ATen ops


def report(launch: Launch, finding: Finding, actual: Tensor, segment: Segment, is_frozen: bool) -> Error:
    kernel = launch.kernel
    origins = [*kernel.origins, *(node.meta["origin"] for node in segment.nodes if _computes(node))]
    places = ", ".join(dict.fromkeys(origin.line for origin in origins if origin.line))
    lines = [
        f"Kernel {kernel.name} disagrees with PyTorch: {finding.describe(actual)}.",
        f"  ops: {', '.join(dict.fromkeys(origin.op for origin in origins))}",
        f"  source: {places or 'inside PyTorch'}",
    ]
    try:
        lines.append(f"  to reproduce: python {_save(launch, finding, segment)}")
    except OSError as error:
        lines.append(f"  no script could be saved: {error}")
    if is_frozen:
        lines.append("If a frozen weight was written through a raw pointer, call fuseline.refresh.")
    return Error("\n".join(lines))


def report_control(origin: Origin, finding: Finding, actual: Tensor) -> Error:
    place = origin.line or "inside PyTorch"
    return Error(
        f"The kernels of {origin.op} disagree with PyTorch: {finding.describe(actual)}.\n  source: {place}"
    )


def reproduce(path: Path, ops: Callable[..., Tensor], compile: Callable[..., Any] | None) -> None:
    """A saved script calls this, with `fuseline.compile` to compile anew. It raises if a kernel is wrong."""
    case: _Case = torch.load(path, weights_only=False)
    torch.set_num_threads(case.threads)
    with torch.no_grad():
        if compile:
            compile(ops, target=case.target.back_end, precision=case.target.precision, verify=True)(
                *case.inputs
            )
        else:
            launching.load(case.program, ArenaPool())(*case.arguments)
            if problem := case.finding.describe(case.arguments[case.finding.position]):
                raise Error(f"Kernel {case.program.kernels[0].name} disagrees with PyTorch: {problem}.")
    print("The kernels agree with PyTorch.")


def _save(launch: Launch, finding: Finding, segment: Segment) -> Path:
    kernel = launch.kernel
    named = zip([*kernel.arguments, *kernel.body.symbols], launch.arguments, strict=True)
    arguments = {name: value for name, value in named if name != str(THREADS)}
    symbols = {name: arguments.pop(name) for name in kernel.body.symbols if name in arguments}
    alone = Schedule(Signature(tuple(map(Variable, arguments)), (), symbols), (kernel,), Storage({}, {}, ()))
    program = launch.to_program(alone, launch.target)
    inputs = list(segment.given.values())
    case = _Case(program, list(arguments.values()), torch.get_num_threads(), finding, launch.target, inputs)

    folder = Path(tempfile.mkdtemp(prefix="fuseline-mismatch-"))
    torch.save(case, folder / "case.pt")
    (folder / "kernel.txt").write_text(f"{program.kernels[0].ir}\n\n{program.kernels[0].source}", "utf-8")
    lines = [*(f"{node} = {_expression(node)}" for node in segment.nodes), f"return {segment.results[0]}"]
    text = _SCRIPT.format(inputs=", ".join(map(str, segment.given)), lines="    " + "\n    ".join(lines))
    (script := folder / "reproduce.py").write_text(text, "utf-8")
    return script


def _computes(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and not node.target.is_view


def _expression(node: fx.Node) -> str:
    op: Any = node.target
    if op is operator.getitem:
        return f"{node.args[0]}[{node.args[1]}]"
    is_aten = isinstance(op, torch._ops.OpOverload)  # the rest is arithmetic on sizes
    function = f"torch.ops.{op}" if is_aten else f"{op.__module__.lstrip('_')}.{op.__name__}"
    arguments = [*map(repr, node.args), *(f"{name}={value!r}" for name, value in node.kwargs.items())]
    return f"{function}({', '.join(arguments)})"
