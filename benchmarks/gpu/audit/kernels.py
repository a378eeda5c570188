"""Compiles a case for a named GPU, and describes its kernels. Nothing is built, and nothing computes.

The tensors are fake ones on the CPU, since autograd and autocast refuse fake CUDA tensors without a GPU.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import fuseline
from benchmarks.gpu.audit.binaries import standalone
from benchmarks.gpu.audit.cases import Case
from fuseline.codegen import triton as emitter
from fuseline.codegen.triton.attention.phases import phase_nests
from fuseline.codegen.triton.candidates import Writer
from fuseline.compiler.capture.graphs import Backend
from fuseline.ir import sizes
from fuseline.ir.groups import row_parts
from fuseline.ir.index import volume
from fuseline.ir.kernels import Body, Nest
from fuseline.ir.routing import is_routed
from fuseline.ir.values import Aggregate, Attend, Contract, Scan
from fuseline.plan import triton as plan
from fuseline.plan.expressions import evaluate
from fuseline.runtime.triton.build import Variant
from fuseline.runtime.triton.variants import Choice, Site

KINDS = ("pointwise", "reduction", "scan", "matmul", "quantized", "routed", "attention")
# For CUDA tensors the rules leave these to cuDNN. For CPU tensors they would compile them.
LEFT_TO_CUDNN = ("aten.convolution.default", "aten.convolution_backward.default")


class Work(NamedTuple):
    bytes: int  # each element that is read or written, once
    flops: int  # of matrix products, masked scores included


@dataclass(frozen=True)
class Launch:
    variant: Variant
    programs: int
    work: Work


@dataclass(frozen=True)
class Candidate:
    name: str
    launches: tuple[Launch, ...]
    library_types: tuple[torch.dtype, ...]  # of the first operand in each call of PyTorch's own kernels

    @property
    def calls_library(self) -> bool:
        return bool(self.library_types)


@dataclass(frozen=True)
class Kernel:
    """One phase of a fused kernel, with the candidates that suit the case's sizes."""

    name: str
    kind: str
    work: Work
    candidates: tuple[Candidate, ...]


@dataclass(frozen=True)
class Emitted:
    body: Body
    module: plan.Module
    nests: Mapping[plan.Launch, Nest]


class NotLoaded(Exception):
    """Ends a compilation. The graph then runs in PyTorch, which on fake tensors only works out shapes."""


def compile_case(case: Case, precision: str, direction: str, architecture: str) -> list[Kernel]:
    """The distinct kernels of a forward pass, and in training those of the backward pass after them."""
    trains, is_mixed = direction == "training", precision == "autocast"
    dtype = torch.float32 if is_mixed else torch.bfloat16
    with FakeTensorMode(allow_non_fake_inputs=True):
        model, inputs = case.build(dtype)
        for tensor in (*model.parameters(), *model.buffers()):  # `to` cannot swap fake parameters
            tensor.data = (
                tensor.data.to(dtype) if tensor.is_floating_point() and case.converts else tensor.data
            )
    if torch.is_tensor(inputs[0]) and inputs[0].is_floating_point():
        inputs[0].requires_grad_(trains)
    options = {"target": architecture, "deny_ops": LEFT_TO_CUDNN, "fullgraph": True}
    compiled = fuseline.compile(model.train(trains), dynamic=None if case.symbolic_size else False, **options)
    with _emitted() as found, torch.set_grad_enabled(trains):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
            result = compiled(*inputs)
        if trains:
            result.backward(torch.empty_like(result))
    return [kernel for emitted in found.values() for kernel in _kernels(emitted, case.symbolic_size)]


@contextmanager
def _emitted() -> Iterator[dict[Body, Emitted]]:
    """Collects what the Triton emitter writes, and raises if the compiler fails."""
    found: dict[Body, Emitted] = {}
    nests: dict[plan.Launch, Nest] = {}
    emit, launch = emitter.emit.__wrapped__, Writer.launch

    def collecting_emit(body: Body, *arguments: Any) -> plan.Module:
        if body not in found:
            module = emit(body, *arguments)
            found[body] = Emitted(body, module, dict(nests))
            nests.clear()
        return found[body].module

    def collecting_launch(writer: Writer, functions: Any, nest: Nest) -> plan.Launch:
        step = launch(writer, functions, nest)
        nests[step] = nest
        return step

    with (
        mock.patch.object(emitter, "emit", collecting_emit),
        mock.patch.object(Writer, "launch", collecting_launch),
        mock.patch.object(Backend, "_load", side_effect=NotLoaded),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "Fuseline failed to compile a graph: (?!NotLoaded)")
        yield found


def _kernels(emitted: Emitted, symbolic_size: int | None) -> Iterator[Kernel]:
    module = emitted.module
    assert symbolic_size or not module.symbols, "the case must say what its symbolic sizes are"
    for phase, nests in zip(module.phases, phase_nests(emitted.body.phases), strict=True):
        is_aligned, values = (True,) * len(module.parameters), (symbolic_size,) * len(module.symbols)
        site = Site(module, phase, is_aligned, values, "ieee")
        candidates = tuple(_candidate(choice, emitted, site.symbols) for choice in site.choices.values())
        work = Work(*map(sum, zip(*(_work(nest, site.symbols) for nest in nests), strict=True)))
        name = phase.name.removeprefix("fuseline_")
        yield Kernel(name, _kind(nests[-1]), work, candidates)


def _candidate(choice: Choice, emitted: Emitted, symbols: Mapping[str, int]) -> Candidate:
    nests = {function.name: nest for step, nest in emitted.nests.items() for function in step.functions}
    launches = tuple(
        Launch(standalone(variant), evaluate(programs, symbols), _work(nests[variant.name], symbols))
        for variant, programs in zip(choice.variants, choice.programs, strict=True)
    )
    dtypes = dict(emitted.module.parameters)
    dtypes |= {temporary.name: temporary.dtype for temporary in choice.candidate.temporaries}
    calls = (
        step for step in plan.without_loops(choice.candidate.steps) if isinstance(step, plan.LibraryCall)
    )
    library_types = tuple(dtypes[call.arguments[0].pointer] for call in calls)
    return Candidate(choice.candidate.name, launches, library_types)


def _kind(nest: Nest) -> str:
    if any(map(row_parts, nest.contracts)):
        return "quantized"
    if is_routed(nest):
        return "routed"
    for kind, aggregate in (
        ("attention", Attend),
        ("matmul", Contract),
        ("scan", Scan),
        ("reduction", Aggregate),
    ):
        if any(isinstance(value, aggregate) for value in nest.values):
            return kind
    return "pointwise"


def _work(nest: Nest, symbols: Mapping[str, int]) -> Work:
    moved = 0
    for accesses in (nest.loads, nest.stores):
        for buffer in {access.buffer for access in accesses}:
            visits = sum(volume(access.address.axes) for access in accesses if access.buffer is buffer)
            elements = min(sizes.evaluate(count, symbols) for count in (visits, buffer.span))
            moved += elements * buffer.dtype.itemsize
    products = [*nest.contracts, *(attend for attend in nest.attends if not attend.is_statistic)]
    terms = sum(volume({*product.axes, *product.over}) for product in products)
    return Work(moved, 2 * sizes.evaluate(terms, symbols))
