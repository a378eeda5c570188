"""The last step of the pipeline: from scheduled kernels to their source, a plan, and a program of both."""

import logging
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch

from fuseline.codegen import cpp, triton
from fuseline.compiler import logs
from fuseline.errors import Error
from fuseline.ir.control import leaves
from fuseline.ir.kernels import Body, Kernel, Schedule
from fuseline.ir.printer import body_text
from fuseline.ir.stages import Call
from fuseline.lowering.schedule.planning import Code, make_plan
from fuseline.lowering.schedule.replay import plan_replay
from fuseline.lowering.schedule.sharing import share_bodies
from fuseline.plan.encoding import Function, Phase
from fuseline.plan.printer import plan_text
from fuseline.plan.program import Fallback, KernelReport, OpName, Program
from fuseline.plan.triton import Module
from fuseline.runtime import runner
from fuseline.runtime.build import libraries
from fuseline.runtime.build.toolchain import Toolchain
from fuseline.target import Target

ir_log, code_log = map(logs.logger, ("ir", "code"))


@logs.timed("code generation")
def to_program(schedule: Schedule, target: Target, builds_ahead: bool = True) -> Program:
    """With `builds_ahead`, each C++ kernel starts to build while the later ones are written."""
    kernels = [step for step in leaves(schedule.steps) if isinstance(step, Kernel)]
    sources: dict[str, int] = {}  # of the libraries, with their positions
    shared = share_bodies(kernels, target)
    emitted = {
        kernel: _emit(kernel, shared[kernel].body, target, sources, builds_ahead) for kernel in kernels
    }
    distinct = list({id(code): code for code in emitted.values()}.values())
    positions = {id(code): at for at, code in enumerate(distinct)}
    code_of = {
        kernel: Code(positions[id(code)], shared[kernel].arguments) for kernel, code in emitted.items()
    }
    scratch_bytes = (
        shared[kernel].in_graph(size)
        for kernel, code in emitted.items()
        if isinstance(code, cpp.Source)
        for size in code.scratch_bytes
    )
    planned = make_plan(schedule, target, code_of, dict.fromkeys(scratch_bytes))
    text_of = cache(body_text)
    reports = tuple(
        _report(kernel, text_of(kernel.name, shared[kernel].body), code) for kernel, code in emitted.items()
    )
    for report in reports:
        ir_log.info("%s", report.ir)
        code_log.info("%s", report.source)
    if code_log.isEnabledFor(logging.INFO):
        code_log.info("%s", plan_text(planned.plan))
    return Program(
        target.cpu,
        planned.plan,
        {name: _picklable(constant) for name, constant in planned.constants.items()},
        tuple(code if isinstance(code, Module) else _phases(code, sources) for code in distinct),
        tuple(sources),
        plan_replay(schedule),
        reports,
        _fallbacks(step for step in leaves(schedule.steps) if isinstance(step, Call)),
    )


def _emit(
    kernel: Kernel, body: Body, target: Target, sources: dict[str, int], builds_ahead: bool
) -> cpp.Source | Module:
    if not target.is_cpu(kernel.device):
        if target.back_end == "cpp":
            raise Error(
                f'target="cpp" cannot compute on {kernel.device}: leave target out, or move the tensors.'
            )
        deterministic = torch.are_deterministic_algorithms_enabled()
        return triton.emit(body, kernel.name, deterministic, target.gpu, target.precision == "fast")
    code = cpp.emit(body, target.cpu.vector_bytes)
    if builds_ahead and not sources:
        runner.start_build()
    for source in (*code.libraries, code.text):  # the drivers take longest
        if source and source not in sources:
            sources[source] = len(sources)
            if builds_ahead:
                libraries.library(source, Toolchain.of(target.cpu))
    return code


def _phases(code: cpp.Source, sources: dict[str, int]) -> tuple[Phase, ...]:
    return tuple(
        Phase(
            Function(sources[code.text], name),
            Function(sources[driver], "fuseline_driver") if driver else None,
        )
        for name, driver in zip(code.functions, code.libraries, strict=True)
    )


def _report(kernel: Kernel, ir: str, code: cpp.Source | Module) -> KernelReport:
    comment, source = ("#", code.source) if isinstance(code, Module) else ("//", code.text)
    ops = tuple(origin.op for origin in kernel.origins)
    return KernelReport(kernel.name, ops, ir, _heading(kernel, comment) + source)


def _heading(kernel: Kernel, comment: str) -> str:
    """For users to read. It is not compiled, so that equal kernels still build once."""
    lines = [
        kernel.name,
        *dict.fromkeys(f"  {origin.op}  {origin.line}".rstrip() for origin in kernel.origins),
    ]
    # A line break or a backslash in a file's name would end the comment, or extend it.
    return "".join(f"{comment} {line.encode('unicode_escape').decode().rstrip(chr(92))}\n" for line in lines)


def _fallbacks(calls: Iterable[Call]) -> tuple[Fallback, ...]:
    """One for each op, except that all that derives from a denied call counts once, under its name."""
    found = {
        (call.origin.site, call.origin.call) if call.denied else call: Fallback(
            call.origin.call if call.denied else call.origin.op, call.reason
        )
        for call in calls
        if call.reason is not None
    }
    return tuple(found.values())


def _picklable(constant: Any) -> Any:
    if not hasattr(constant, "overloadpacket"):
        return constant
    return OpName(constant.namespace, *constant.__name__.split("."))
