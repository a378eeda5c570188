"""Makes sure that a saved model serves its declared sizes, with more variants where one does not.

Tracing decides each `if` on a size by the example. The answers become conditions, and sizes that fail them
are traced again. If that gives other ops, it is a further variant.

PyTorch's own ops take each size to be 2 or more, and are nearly always right for 1 too. So at sizes of 1,
the ops that were lowered are run and compared with those that the model called.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.export import Dim

from fuseline.compiler.export.compiling import compile_trace
from fuseline.compiler.export.declaration import Declaration, traceable
from fuseline.compiler.export.interface import Arguments, Input
from fuseline.compiler.export.shapes import Shape, Sizes, failed, shape_at
from fuseline.compiler.export.tracing import Trace, TracingFailure, trace
from fuseline.errors import Error
from fuseline.plan import expressions
from fuseline.plan.expressions import Expression
from fuseline.plan.program import Program
from fuseline.target import Cpu, Target

_MOST_VARIANTS, _MOST_TRACES = 8, 40
# Relative to a result's largest element. A false alarm costs only one more variant.
_TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@dataclass
class Variant:
    """It is right for the sizes that meet all its conditions, and all those of one of its paths."""

    trace: Trace
    lowered: fx.GraphModule
    programs: dict[Cpu, Program]
    conditions: list[Expression]  # that PyTorch's ops and the kernels need
    against_ones: frozenset[Expression]  # those of PyTorch's that only say that some size is not 1
    paths: list[list[Expression]]  # through the model's code, which all call the same ops
    checked: set[Any] = field(default_factory=set)  # the sets of symbols that may be 1 together

    @property
    def outputs(self) -> list[Tensor]:
        """As tracing saw them."""
        return [node.meta["val"] for node in self.lowered.graph.output_node().all_input_nodes]

    @property
    def fits(self) -> Expression:
        any_path = expressions.greatest(map(_all_of, self.paths))
        return expressions.product([_all_of(self.conditions), any_path])


def trace_variants(
    model: Any, arguments: Arguments, targets: Sequence[Target]
) -> tuple[Declaration, list[Variant]]:
    search = _Search(model, arguments, targets)
    search.run()
    return search.declared, search.variants


class _Search:
    def __init__(self, model: Any, arguments: Arguments, targets: Sequence[Target]) -> None:
        self._model, self._arguments, self._targets = model, arguments, targets
        examples = list(map(traceable, arguments.inputs))
        shapes, dims = [shape for shape, _ in examples], [kinds for _, kinds in examples]
        first = trace(model, arguments, shapes, dims)
        self.declared = Declaration(arguments.inputs, first.shapes)
        self.declared.check_example(shapes)
        self.variants = [self._compiled(first)]
        self._centers = deque([self.declared.sizes_of(shapes)])  # of the searches that are still to be made
        self._traces = 1
        if arguments.has_dictionaries:
            try:
                is_ordered = not first.does_as(
                    trace(model, arguments.reversed(), shapes, dims), self.declared
                )
            except Error:
                is_ordered = True
            arguments.is_ordered = is_ordered

    def run(self) -> None:
        refused = set()  # what fails at the sizes that the model itself does not take
        while self._centers:
            for sizes in self.declared.probes(self._centers.popleft()):
                if any(self._serves(variant, sizes) for variant in self.variants):
                    continue
                first, shapes = self.variants[0], self.declared.at(sizes)
                reasons = failed([*first.conditions, *first.paths[0]], shapes)
                if reasons not in refused and not self._trace_at(sizes):
                    refused.add(reasons)

    def _trace_at(self, sizes: Sizes) -> bool:
        named = ", ".join(f"{symbol} = {size}" for symbol, size in sizes.items())
        varying = {symbol for symbol, size in sizes.items() if size > 1}
        dims = [
            [Dim.AUTO if extent.free_symbols & varying else None for extent in shape]
            for shape in self.declared.extents
        ]
        self._traces += 1
        try:
            traced = trace(self._model, self._arguments, self.declared.at(sizes), dims)
        except TracingFailure:
            return False
        self._centers.append(sizes)
        for variant in self.variants:
            if self._takes(variant, sizes) and variant.trace.does_as(traced, traced.shapes):
                variant.paths.append(_path(traced))
                break
        else:
            self.variants.append(self._compiled(traced))
        if len(self.variants) > _MOST_VARIANTS or self._traces > _MOST_TRACES:
            raise Error(
                f"The model's code depends on its sizes in too many ways, the last for {named}. Declare "
                "narrower ranges in dynamic_shapes."
            )
        if _interface(self.variants[-1]) != _interface(self.variants[0]):
            raise Error(
                f"The model's result has other types or dimensions for {named} than for the example, as "
                "after `squeeze()`. Make them the same, or leave those sizes out of dynamic_shapes."
            )
        return True

    def _compiled(self, traced: Trace) -> Variant:
        lowered, programs = compile_trace(
            traced, [given.name for given in self._arguments.inputs], self._targets
        )
        needed = [holds for *_, holds in traced.shapes.equalities()]
        needed += (assumption for program in programs.values() for assumption in program.plan.assumptions)
        guards = traced.guards()
        against_ones = frozenset(held for held, guard in guards.items() if _excludes_one(guard)).difference(
            needed
        )
        return Variant(
            traced, lowered, programs, list(dict.fromkeys([*needed, *guards])), against_ones, [_path(traced)]
        )

    def _serves(self, variant: Variant, sizes: Sizes) -> bool:
        shapes = self.declared.at(sizes)
        return any(not failed(path, shapes) for path in variant.paths) and self._takes(variant, sizes)

    def _takes(self, variant: Variant, sizes: Sizes) -> bool:
        """Whether its kernels are right for these sizes. Where a size is 1, its conditions come to say so."""
        unmet = failed(variant.conditions, shapes := self.declared.at(sizes))
        ones = frozenset(symbol for symbol, size in sizes.items() if size == 1)
        if not unmet <= variant.against_ones or not (unmet or (ones and ones not in variant.checked)):
            return not unmet
        if agrees := _lowering_agrees(variant, self._arguments.inputs, shapes):
            variant.conditions = [condition for condition in variant.conditions if condition not in unmet]
            variant.checked.add(ones)
        elif unmet:
            variant.against_ones -= unmet
        else:
            together = expressions.product(
                self.declared.symbols[symbol].formula for symbol in sorted(ones, key=str)
            )
            variant.conditions.append(expressions.apply("ne", together, 1))
        return agrees


def _path(traced: Trace) -> list[Expression]:
    """The model takes it if its inputs have the same fixed sizes, and its questions get the same answers."""
    return [*(holds for *_, holds in traced.shapes.equalities()), *traced.decisions]


def _all_of(conditions: Sequence[Expression]) -> Expression:
    return expressions.product(expressions.apply("ne", condition, 0) for condition in conditions)


def _excludes_one(guard: sympy.Basic) -> bool:
    """As PyTorch asks of each size, to tell what is contiguous and what is broadcast."""
    sides = (guard, guard.reversed) if guard.is_Relational else ()
    return any((side.rel_op, side.rhs) in (("!=", 1), (">", 1), (">=", 2)) for side in sides)


def _interface(variant: Variant) -> Any:
    return variant.trace.result, [(output.dtype, output.dim()) for output in variant.outputs]


@torch.no_grad()
def _lowering_agrees(variant: Variant, inputs: Sequence[Input], shapes: Sequence[Shape]) -> bool:
    sizes = variant.trace.shapes.sizes_of(shapes)
    generator = torch.Generator().manual_seed(0)
    tensors = [_sample(given.example, shape, generator) for given, shape in zip(inputs, shapes, strict=True)]
    arguments = (*variant.trace.weights.values(), *tensors, *sizes.values())
    try:
        called, lowered = (
            _AsTraced(graph, sizes).run(*arguments) for graph in (variant.trace.graph, variant.lowered)
        )
        for ours, theirs in zip(lowered, called, strict=True):
            scale = theirs.double().nan_to_num(0, 0, 0).abs().max().item() if theirs.numel() else 0
            tolerance = _TOLERANCES.get(theirs.dtype, 0) * scale
            torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance, equal_nan=True)
    except Exception:
        return False
    return True


class _AsTraced(fx.Interpreter):
    """Raises if an op gives another shape than it was traced with, as `squeeze()` does at a size of 1."""

    def __init__(self, graph: fx.GraphModule, sizes: Sizes) -> None:
        super().__init__(graph)
        self._sizes = sizes

    def run_node(self, node: fx.Node) -> Any:
        result, traced = super().run_node(node), node.meta.get("val")
        if isinstance(traced, Tensor) and result.shape != shape_at(traced.shape, self._sizes):
            raise ValueError(f"{node} was traced with another shape")
        return result


def _sample(example: Tensor, shape: Shape, generator: torch.Generator) -> Tensor:
    """Integers are the example's, cut short or repeated, so that they stay valid, as token ids must."""
    if example.is_floating_point() or not example.numel():
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu").to(example.dtype)
    for dim, extent in enumerate(shape):
        example = example.index_select(dim, torch.arange(extent, device="cpu") % example.shape[dim])
    return example.contiguous()
