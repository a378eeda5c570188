"""Quantizes a tensor before it is joined, sliced, repeated or max-pooled, so that only bytes are moved.

    before:  pooled = max(x for tap);  y = int8(round(pooled / scale))
    after:   codes = int8(round(x / scale))
             y = max(codes for tap)

Those ops only choose among elements. Choosing among their 8-bit codes gives the same codes.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from fuseline.ir.index import make_axes, volume
from fuseline.ir.origin import merged_origins
from fuseline.ir.rewrite import Rewriter, at, can_fault, is_choice, is_too_large, loads, walk
from fuseline.ir.scalar_ops import BYTES
from fuseline.ir.stages import Define, Graph
from fuseline.ir.values import Aggregate, Const, Load, Op, Reduce, Value, cast, load, op, where
from fuseline.lowering.builder import widen
from fuseline.lowering.passes.inlining import is_dequantized
from fuseline.lowering.passes.integer_products import NAN_CODE
from fuseline.lowering.passes.tables import stored
from fuseline.lowering.uses import seen_outside_kernels, uses_of


def quantize_early(graph: Graph) -> Graph:
    narrow = {name for name, stage in graph.defines.items() if stage.buffer.dtype in BYTES}
    if not narrow:
        return graph
    narrow -= graph.fixed
    seen = seen_outside_kernels(graph) | graph.fixed
    private = {name for name, uses in uses_of(graph).items() if len({reader for reader, _ in uses}) == 1}
    mover = _Mover(graph.defines, private - seen)
    return graph.expanded(lambda stage: mover.moved(stage) if stage.name in narrow else [stage])


@dataclass(frozen=True)
class _Coding:
    """How an element becomes its code: `formula`, in which only the load `element` varies."""

    formula: Value
    element: Load

    def of(self, value: Value) -> Value:
        return Rewriter(done={self.element: value}).value(self.formula)


@dataclass(frozen=True)
class _Mover:
    defines: Mapping[str, Define]
    private: set[str]  # the buffers that one stage alone reads

    def moved(self, stage: Define) -> list[Define]:
        """The stages that replace a quantizing one. This looks back through the elementwise stages."""
        formula, origins, added = stage.value, stage.origins, list[Define]()
        while (coding := _coding(formula)) and (source := self.defines.get(coding.element.buffer.name)):
            if source.name not in self.private:
                break
            reader = replace(stage, origins=origins)
            if volume(source.axes) != volume(stage.axes):
                value = self._chosen(coding, coding.element, reader, added)
            elif _is_max_pooling(source.value) and self._is_rising(formula, coding.element):
                assert isinstance(source.value, Reduce)
                body = widen(self._chosen(coding, source.value.body, reader, added))
                if _without_nan_code(formula.operands[0]) is not formula.operands[0]:
                    body = where(body > NAN_CODE, body, -NAN_CODE)  # a NaN wins, and the cast wraps it back
                peak = Reduce(body.dtype, "maximum", source.value.over, body)
                pooled = replace(stored(stage, "peaks", source.axes, peak), origins=source.origins)
                value = cast(load(pooled.buffer, coding.element.position), formula.dtype)
                added += [pooled] if added else []
            elif isinstance(source.value, Aggregate):
                break
            else:
                opened = at(source.value, source.axes, coding.element.position)
                if is_too_large(opened):
                    break
                origins = merged_origins(source.origins, origins)
                if not is_choice(opened):
                    formula = coding.of(opened)
                    continue
                value = self._chosen(coding, opened, reader, added)
            return [*added, replace(stage, value=value, origins=origins)] if added else [stage]
        return [stage]

    def _chosen(self, coding: _Coding, choice: Value, reader: Define, added: list[Define]) -> Value:
        """The code of a choice among loads, as a choice among codes. Their stages go to `added`."""
        if is_choice(choice):
            condition, *options = choice.operands
            chosen = (self._chosen(coding, option, reader, added) for option in options)
            return Op(coding.formula.dtype, "where", (condition, *chosen))
        source = self.defines.get(choice.buffer.name) if isinstance(choice, Load) else None
        if source is None or is_dequantized(source):
            return coding.of(choice)
        assert isinstance(choice, Load)
        axes = make_axes("i", source.buffer.shape)
        codes = stored(reader, f"codes_{source.name}", axes, coding.of(source.element(axes)))
        if all(stage.name != codes.name for stage in added):  # several pieces may come from one tensor
            added += self.moved(codes)
        return load(codes.buffer, choice.position, choice.guard)

    def _is_rising(self, formula: Value, element: Load) -> bool:
        """Whether a larger element never has a smaller code."""
        if not isinstance(formula, Op) or formula.name != "cast":
            return False
        value, limits = _without_nan_code(formula.args[0]), torch.iinfo(formula.dtype)
        low, high = self._bounds(value)
        while isinstance(value, Op) and value.dtype.is_floating_point:
            steady = [arg for arg in value.args if not arg.axes]
            is_rising = value.name in ("add", "maximum", "minimum", "round", "cast") or (
                value.name in ("mul", "div") and steady == [value.args[1]] and self._bounds(steady[0])[0] > 0
            )
            if not is_rising or len(value.args) - len(steady) != 1:
                return False
            value = next(arg for arg in value.args if arg.axes)
        return value is element and limits.min <= low and high <= limits.max

    def _bounds(self, value: Value) -> tuple[float, float]:
        """Rough bounds on a value. They suffice for a clamp, and for the inverse of a positive scale."""
        if isinstance(value, Load) and (stage := self.defines.get(value.buffer.name)):
            return self._bounds(stage.value)
        if isinstance(value, Const):
            return value.number, value.number
        name = value.name if isinstance(value, Op) and value.dtype.is_floating_point else None
        if name not in ("maximum", "minimum", "round", "mul", "div"):
            return -math.inf, math.inf
        lows, highs = zip(*map(self._bounds, value.operands), strict=True)
        if name in ("mul", "div"):
            return (math.ulp(0) if min(lows) > 0 else -math.inf), math.inf
        if name == "round":
            return round(lows[0], 0), round(highs[0], 0)
        choose = max if name == "maximum" else min
        return choose(lows), choose(highs)


def _coding(formula: Value) -> _Coding | None:
    varying = [load for load in loads([formula]) if load.axes]
    if len(varying) != 1 or varying[0].guard or can_fault([formula]) or isinstance(formula, Aggregate):
        return None
    (element,) = varying
    uses_position = any(value.axes and value.indices for value in walk([formula], {element}))
    return None if uses_position or element.dtype in BYTES else _Coding(formula, element)


def _without_nan_code(steps: Value) -> Value:
    """`x`, if the value is `where(x != x, NAN_CODE, x)`."""
    if isinstance(steps, Op) and steps.name == "where" and steps.dtype.is_floating_point:
        x = steps.args[2]
        if steps is where(op("ne", x, x), NAN_CODE, x):
            return x
    return steps


def _is_max_pooling(value: Value) -> bool:
    return isinstance(value, Reduce) and value.combiner == "maximum" and not can_fault([value])
