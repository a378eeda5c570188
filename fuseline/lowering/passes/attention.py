"""Finds attention that is written out as two products and a softmax.

Before: scores = f(q @ k.T); weights = softmax(scores); result = weights @ v
After:  result = attend(score=f(dot(q, k)), value=v), which stores neither scores nor weights
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from fuseline.ir.attention import MOST_DOTS
from fuseline.ir.buffers import Buffer
from fuseline.ir.index import Axis, Index, volume
from fuseline.ir.origin import merged_origins
from fuseline.ir.rewrite import Rewriter, at, can_fault, is_too_large, loads, walk
from fuseline.ir.stages import Define, Graph, Stage, references
from fuseline.ir.values import (
    Aggregate,
    Attend,
    Const,
    Contract,
    Dot,
    Load,
    Op,
    Reduce,
    Value,
    const,
    load,
    uncast,
)
from fuseline.lowering.passes.tables import stored


def find_attention(graph: Graph, disabled: frozenset[str]) -> Graph:
    """The graph must be pruned. The stages that attention replaces are dropped."""
    if "attention" in disabled:
        return graph
    defines = dict(graph.defines)
    readers: dict[str, set[str]] = defaultdict(set)
    for name in references(graph.signature.outputs):
        readers[name].add("")
    for stage in graph.stages:
        for name in stage.reads:
            readers[name].add(stage.name)

    replaced: dict[str, list[Define]] = {}
    for stage in list(defines.values()):
        for is_transposed in (False, True) if isinstance(stage.value, Contract) else ():
            match = _Match(defines, stage, is_transposed)
            found = match.stages()
            if found and all(readers[name] <= {stage.name, *match.taken} for name in match.taken):
                replaced |= {name: [] for name in match.taken} | {stage.name: found}
                del defines[stage.name]  # it is no longer a product that later scores could be made of
                break
    graph = graph.expanded(lambda stage: replaced.get(stage.name, [stage]))
    return replace(graph, stages=tuple(_with_heads_merged(graph.stages)))


def _with_heads_merged(stages: Iterable[Stage]) -> Iterator[Stage]:
    """Makes attention store its result with the heads merged, if the next product reads it that way."""
    results: dict[str, Define] = {}  # attention's stages, and those that may become its epilogue
    copies: dict[Value, Value] = {}
    for stage in stages:
        if not isinstance(stage, Define):
            pass
        elif isinstance(stage.value, Contract):
            for element in stage.loads:
                source, axes = results.get(element.buffer.name), stage.axes + stage.value.over
                axes = tuple(axis for axis in axes if axis in element.axes)
                if (
                    not source
                    or element in copies
                    or element.address.is_affine
                    or element.guard
                    or element.operands
                ):
                    continue
                if volume(axes) == volume(source.axes):
                    yield (copy := stored(source, f"merged{len(copies)}", axes, element))
                    copies[element] = copy.element(axes)
            if not copies.keys().isdisjoint(stage.loads):
                stage = stage.rewritten(Rewriter(done=dict(copies)))
        elif isinstance(stage.value, Attend) or (
            not isinstance(stage.value, Aggregate) and stage.reads and results.keys() >= set(stage.reads)
        ):
            results[stage.name] = stage
        yield stage


class _Match:
    """Reads one side of a matrix product as the weights of attention, and the other as its values."""

    def __init__(self, defines: Mapping[str, Define], product: Define, is_transposed: bool) -> None:
        self.defines, self.product, self.is_transposed = defines, product, is_transposed
        self.taken: dict[str, Define] = {}  # the stages that it would replace
        self.row, self.column = product.axes[-2:][:: -1 if is_transposed else 1]
        self.key = product.value.over[0]  # type: ignore[attr-defined]

    def stages(self) -> list[Define]:
        product = self.product.value
        assert isinstance(product, Contract)
        weights, value = product.operands[:: -1 if self.is_transposed else 1]
        if len(product.over) != 1 or (softmax := self._softmax(weights)) is None:
            return []
        kind, score = softmax[0], self._with_products(softmax[1])
        dots = [node for node in walk([score]) if isinstance(node, Dot)]
        if not 0 < len(dots) <= MOST_DOTS or score.dtype != product.dtype or can_fault([score]):
            return []
        if is_too_large(score) or any(element.buffer.name in self.taken for element in loads([score, value])):
            return []
        attend = Attend(product.dtype, kind, product.over, score, const(1, product.dtype), value)
        taken = (stage for name, stage in self.defines.items() if name in self.taken)
        origins = merged_origins(*(stage.origins for stage in taken), self.product.origins)
        if not self.is_transposed:
            return [replace(self.product, value=attend, origins=origins)]
        old, axes = self.product.buffer, (*self.product.axes[:-2], self.row, self.column)
        shape, strides = ((*dims[:-2], dims[-1], dims[-2]) for dims in (old.shape, old.strides))
        by_rows = Buffer(f"{old.name}_by_rows", old.dtype, shape, strides, old.device)
        copy = replace(self.product, value=load(by_rows, [axis.index for axis in axes]))
        return [Define(by_rows, axes, attend, origins), copy]

    def _softmax(self, weights: Value) -> tuple[str, Value] | None:
        """If the weights are a softmax over the keys, gives its kind and its scores."""
        kind, tested = "softmax", None
        match self._opened(weights):
            case Op(name="where", args=(Op(name="eq", args=(first, second)), zero, shares)):
                if (second, zero) != (const(-math.inf, second.dtype), const(0, zero.dtype)):
                    return None
                kind, tested, weights = "safe_softmax", first, shares
        match self._opened(weights):
            case Op(name="mul", args=(term, Op(name="div", args=(one, total)))) if one is const(1, one.dtype):
                pass
            case Op(name="div", args=(term, total)):
                pass
            case _:
                return None
        match self._opened(term):
            case Op(name="exp", args=(shifted,)) if self._is_over_keys("add", term, total):
                match self._opened(shifted):
                    case Op(name="sub", args=(score, peak)) if self._is_over_keys("maximum", score, peak):
                        return (kind, score) if tested in (None, peak) else None
        return None

    def _opened(self, value: Value, taken: dict[str, Define] | None = None) -> Value:
        """Looks through elementwise stages and casts between floats, to the op that computes a value."""
        while True:
            if isinstance(value, Op) and value.name == "cast" and _is_float(value, *value.args):
                value = value.args[0]
            elif (stage := self._stage_of(value)) and not isinstance(stage.value, Aggregate):
                opened = at(stage.value, stage.axes, value.position)  # type: ignore[attr-defined]
                if is_too_large(opened):
                    return value
                (self.taken if taken is None else taken)[stage.name] = stage
                value = opened
            else:
                return value

    def _is_over_keys(self, combiner: str, term: Value, result: Value) -> bool:
        element = self._opened(result)
        stage = self._stage_of(element)
        if stage is None or not isinstance(element, Load) or not isinstance(stage.value, Reduce):
            return False
        reduction = stage.value
        extents = [axis.extent for axis in reduction.over]
        if reduction.combiner != combiner or extents != [self.key.extent] or self.key in element.axes:
            return False
        self.taken[stage.name] = stage
        body = at(reduction.body, stage.axes + reduction.over, (*element.position, self.key.index))
        return self._opened(body, {}) is self._opened(term, {})

    def _with_products(self, score: Value) -> Value:
        """Inlines the stages between the score and its matrix products, which become `Dot`s."""
        size = volume((*self.product.axes[:-2], self.row, self.key))
        reached: set[str] = set()
        waiting = walk([score])
        while waiting:
            stage = self._stage_of(waiting.pop())
            if stage and stage.name not in reached and volume(stage.axes) == size:
                reached.add(stage.name)
                waiting += () if isinstance(stage.value, Aggregate) else stage.loads

        leads_to_product: dict[str, Value] = {}

        def inlined(element: Load) -> Value:
            stage = self._stage_of(element)
            if stage is None or stage.name not in leads_to_product or isinstance(stage.value, Contract):
                return element
            self.taken[stage.name] = stage
            return at(leads_to_product[stage.name], stage.axes, element.position)

        for name, stage in self.defines.items():
            if name not in reached:
                continue
            if isinstance(stage.value, Contract):
                leads_to_product[name] = stage.value
            elif not isinstance(stage.value, Aggregate) and not leads_to_product.keys().isdisjoint(
                stage.reads
            ):
                opened = Rewriter(replace_load=inlined).value(stage.value)
                if not is_too_large(opened):
                    leads_to_product[name] = opened
        score = Rewriter(replace_load=inlined).value(score)
        dots: dict[Value, Value] = {}
        for element in loads([score]):
            stage = self._stage_of(element) if element.buffer.name in leads_to_product else None
            if stage and (dot := self._dot(stage, element.position, f"d{len(dots)}")):
                dots[element], self.taken[stage.name] = dot, stage
        return _without_divisions(Rewriter(done=dots).value(score))

    def _dot(self, stage: Define, position: Sequence[Index], name: str) -> Dot | None:
        product = stage.value
        if not isinstance(product, Contract) or len(product.over) != 1:
            return None
        depth = Axis(name, product.over[0].extent)
        sides = [at(side, stage.axes + product.over, (*position, depth.index)) for side in product.operands]
        left, right = sorted(sides, key=lambda side: self.key in side.axes)
        if self.key in left.axes or self.row in right.axes or product.dtype != self.product.value.dtype:
            return None
        return Dot(product.dtype, (depth,), left, right)

    def _stage_of(self, value: Value) -> Define | None:
        is_plain = isinstance(value, Load) and not value.guard and not value.operands
        return self.defines.get(value.buffer.name) if is_plain else None  # type: ignore[attr-defined]


def _without_divisions(score: Value) -> Value:
    """Multiplies a product by a constant divisor's reciprocal, which rounds less than the product does."""
    scaled: dict[Value, Value] = {}
    for node in walk([score]):
        match node:
            case Op(name="div", args=(product, Const(number=by))) if 1e-30 < abs(by) < 1e30:
                match uncast(uncast(product)):  # it may have been rounded to half precision
                    case Dot() | Op(name="mul", args=(Dot(), _)):
                        scaled[node] = product * (1 / by)
    return Rewriter(done=scaled).value(score)


def _is_float(*values: Value) -> bool:
    return all(value.dtype.is_floating_point for value in values)
