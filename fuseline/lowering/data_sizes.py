"""Sizes that come from data: where each is measured, and what must hold of it.

    before:  y = aten.index(x, [mask])                  y has u0 rows
    after:   count = sum(mask[i]);  s0 = int(count)     a call that measures
             y[i] = x[place[i]] for i < s0

Such a size may be 0 or 1 without a guard to say so. Where that would change the meaning of an op, or leave
a load with nothing to read, the plan checks that it is not. If a check fails, the frame runs in Python.
"""

import math
import operator
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.types import py_sym_types

from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer
from fuseline.ir.index import Axis, volume
from fuseline.ir.sizes import Size
from fuseline.ir.stages import Call, Define, Graph, Scatter, Stage
from fuseline.ir.values import Attend, Value
from fuseline.lowering.builder import Builder, CannotLower
from fuseline.lowering.rules import find_rule
from fuseline.lowering.symbols import Symbols
from fuseline.plan import expressions
from fuseline.plan.expressions import Operation

aten = torch.ops.aten

_RANGE_CHECKS = (aten.sym_constrain_range.default, aten.sym_constrain_range_for_size.default)
_SELECTS = (aten.select, aten.select_copy, aten.select_scatter)
_EXTREMES = ("maximum", "minimum")
_NEEDS_TERMS = re.compile(r"aten\.((a|arg|amin)?(max|min)|(nan)?median|linalg_vector_norm|norm|dist)\.")
_SQUEEZES = (aten.squeeze, aten.squeeze_copy)


class DataSizes:
    def __init__(self, symbols: Symbols, can_measure: bool = True) -> None:
        """Nothing is measured in the body of a loop or a branch, whose memory is laid out before it."""
        self.symbols, self.can_measure = symbols, can_measure
        self.counts: dict[Value, tuple[Size, str]] = {}  # see `Builder.counts`

    def checks(self, node: fx.Node) -> bool:
        """Whether the node asserts something of measured sizes, or leads only to that. The plan checks it."""
        if node.target is aten._assert_scalar.default or node.target in _RANGE_CHECKS:
            fact = _example(node.args[0])
            expression = fact.node.expr if isinstance(fact, py_sym_types) else sympy.sympify(fact)
            # Where a size from data must equal an input's, what was known of the one is asked of the other.
            is_of_inputs = isinstance(fact, torch.SymBool) and not has_free_unbacked_symbols(fact)
            is_true = expression is sympy.true or (is_of_inputs and statically_known_true(fact))
            return is_true or self.symbols.is_checked(expression)
        is_a_test = isinstance(node.meta.get("val"), torch.SymBool) and bool(node.users)
        return is_a_test and all(map(self.checks, node.users))

    def meet(self, node: fx.Node) -> None:
        """Declares the sizes that a node gives, and requires what its tracing took for granted."""
        if self.can_measure and _gives_sizes(node) and find_rule(node.target):
            for extent, _ in _reads("", node.meta.get("val")):
                self.symbols.declare(extent)
        if node.target is operator.truediv and self._is_handed_in(_example(node.args[1])):
            node.target = _divided
        packet = getattr(node.target, "overloadpacket", None)
        if packet in _SQUEEZES:
            shape, dims = _example(node.args[0]).shape, (*node.args, None)[1]
            named = range(len(shape)) if dims is None else [dims] if isinstance(dims, int) else dims
            for extent in self._from_data(shape[dim] for dim in named if shape):  # type: ignore[union-attr]
                self.symbols.require(Operation("ne", (sizes.expression(extent), 1)))
        elif (
            packet is aten.bincount and (*node.args, None)[1] is not None
        ):  # of no numbers, it gives integers
            for extent in self._from_data(_example(node.args[0]).shape):
                self.symbols.require(Operation("gt", (sizes.expression(extent), 0)))
        elif packet in _SELECTS:
            dim, index = map(_example, node.args[-2:])
            extents = self._from_data([_example(node.args[0]).shape[dim]])
            for extent in extents if self._is_known(index) else ():
                place = sizes.expression(self.symbols.size(index))
                self.symbols.require(Operation("lt", (place, sizes.expression(extent))))
                self.symbols.require(Operation("ge", (place, sizes.expression(-extent))))

    def commit(self, builder: Builder) -> None:
        """Takes over what a rule has measured."""
        new = [found for count, found in builder.counts.items() if self.counts.get(count) != found]
        if new and not self.can_measure:
            raise CannotLower("a size comes from data inside a loop or a branch")
        if self.symbols.unmeasured - {size for size, _ in new}:
            raise CannotLower("its rule does not measure a size that comes from data")
        for size, call in new:
            self.symbols.measure(size, Operation("value", (call,)))
        self.counts = builder.counts
        if not self.symbols.are_symbolic:
            return
        for stage in builder.stages if _NEEDS_TERMS.match(builder.origins[-1].op) else ():
            is_extreme = isinstance(stage, Define) and getattr(stage.value, "combiner", "") in _EXTREMES
            if is_extreme and self.symbols.comes_from_data(terms := volume(stage.value.over)):  # type: ignore[union-attr]
                self.symbols.require(Operation("gt", (sizes.expression(terms), 0)))
        for buffer, axes in _accesses(builder.stages):
            extents = {axis.extent for axis in axes}
            for extent in filter(self.symbols.comes_from_data, set(buffer.shape) - extents):
                has_elements = expressions.apply("gt", sizes.expression(extent), 0)
                is_idle = expressions.apply("eq", sizes.expression(volume(axes)), 0)
                self.symbols.require(expressions.apply("or_", has_elements, is_idle))

    def read_off(self, name: str, node: fx.Node) -> bool:
        """Measures what PyTorch gives for a node, if its operands do not tell its sizes."""
        result: Any = node.meta.get("val") if self.can_measure else None
        reads = [read for read in _reads(name, result) if _gives_sizes(node) or not self._is_known(read[0])]
        if _is_strided(result) and not self._is_known(result.storage_offset()):
            reads.append((result.storage_offset(), Operation("storage_offset", (name,))))
        for number, _ in reads:
            self.symbols.declare(number)
        reads = [(number, read) for number, read in reads if self._is_known(number)]
        for number, read in reads:
            self.symbols.measure(self.symbols.size(number), read)
        return bool(reads)

    def _is_handed_in(self, number: Any) -> bool:
        """Whether it follows from sizes that another graph measured, as the forward pass does."""
        is_from_data = isinstance(number, py_sym_types) and has_free_unbacked_symbols(number)
        return is_from_data and self._is_known(number) and not self.symbols.is_checked(number.node.expr)

    def _is_known(self, number: Any) -> bool:
        return self.symbols.are_known([number])

    def _from_data(self, numbers: Iterable[Any]) -> list[Size]:
        known = map(self.symbols.size, filter(self._is_known, numbers))
        return list(filter(self.symbols.comes_from_data, known))


def require_keys(graph: Graph) -> Graph:
    """Attention's kernels need at least one key. Only a size from data can leave them none."""
    signature = graph.signature
    calls = (stage.name for stage in graph.stages if isinstance(stage, Call) and stage.measures)
    measured = expressions.measured_by(signature.symbols, calls).keys()
    keys = {
        volume(stage.value.over): None for stage in graph.defines.values() if isinstance(stage.value, Attend)
    }
    facts = (
        Operation("gt", (sizes.expression(size), 0)) for size in keys if measured & {*sizes.symbols([size])}
    )
    return replace(graph, signature=replace(signature, assumptions=(*signature.assumptions, *facts)))


def _divided(dividend: float, divisor: float) -> float:
    """Eager's gradients divide in C++, so a mean of no elements raises nothing."""
    return dividend / divisor if divisor else dividend * math.copysign(math.inf, divisor)


def _gives_sizes(node: fx.Node) -> bool:
    if node.target is aten.index.Tensor:
        indices: Any = node.args[1]
        return any(index and _example(index).dtype in (torch.bool, torch.uint8) for index in indices)
    if node.target is aten.repeat_interleave.Tensor:
        return node.kwargs.get("output_size") is None
    is_tagged = torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())
    return is_tagged or bool(node.meta.get("unbacked_bindings"))


def _reads(name: str, result: Any) -> Iterator[tuple[Any, Operation]]:
    """Each extent of a result, and how to read it."""
    if _is_strided(result):
        yield from ((extent, Operation("size", (name, dim))) for dim, extent in enumerate(result.shape))
    for at, part in enumerate(result if isinstance(result, list | tuple) else ()):
        for dim, extent in enumerate(part.shape if _is_strided(part) else ()):
            if has_free_unbacked_symbols(extent):
                yield extent, Operation("part_size", (name, at, dim))


def _accesses(stages: Iterable[Stage]) -> Iterator[tuple[Buffer, Iterable[Axis]]]:
    """Each buffer that is read or updated without a guard, with the axes that the access varies with."""
    for stage in stages:
        if isinstance(stage, Define | Scatter):
            yield from ((load.buffer, load.axes) for load in stage.loads if not load.guard)
        if isinstance(stage, Scatter):
            yield stage.buffer, stage.axes


def _example(argument: Any) -> Any:
    return argument.meta.get("val") if isinstance(argument, fx.Node) else argument


def _is_strided(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.layout == torch.strided and not example.is_nested
