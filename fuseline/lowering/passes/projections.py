"""Makes one wide product of attention's projections where their widths differ, as with grouped queries.

    before:  q = x @ wq; k = x @ wk; v = x @ wv
    after:   joined = x @ cat(wq, wk, wv)
             q, k, v = split(joined)

Products of equal width do not need this: they fuse as siblings, each with its own epilogue. It is only for
the CPU, which packs the weights anyway. For cuBLAS, a GPU would have to copy them in every call.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

from fuseline.ir.index import Axis, Index, always_equal, row_major, unravel, volume
from fuseline.ir.origin import merged_origins
from fuseline.ir.rewrite import Rewriter, at, can_fault, loads
from fuseline.ir.sizes import Size
from fuseline.ir.stages import Define, Graph, Stage
from fuseline.ir.values import Aggregate, Attend, Contract, Value, load
from fuseline.lowering.builder import Tensor
from fuseline.lowering.passes.tables import stored
from fuseline.lowering.rules.movement import joined
from fuseline.lowering.uses import Use, seen_outside_kernels, uses_of
from fuseline.target import Target


def join_projections(graph: Graph, target: Target, disabled: frozenset[str]) -> Graph:
    if "horizontal" in disabled:
        return graph
    uses, seen = uses_of(graph), seen_outside_kernels(graph)
    given = {argument.name for argument in graph.signature.inputs}
    siblings: dict[tuple[object, ...], list[Define]] = defaultdict(list)
    for stage in graph.defines.values():
        if (
            type(stage.value) is Contract
            and len(stage.value.over) == 1
            and not stage.value.right_format
            and target.is_cpu(stage.buffer.device)
        ):
            weights = {element.buffer.name for element in loads([stage.value.right])}
            if weights <= given and not can_fault([stage.value]) and _feeds_attention(stage, uses):
                siblings[stage.value.left, stage.value.over, stage.axes[:-1]].append(stage)

    changed: dict[str, list[Stage]] = {}
    for products in siblings.values():
        results = [_finished(product, uses, given) for product in products]
        is_private = seen.isdisjoint(stage.name for stage in products + results)
        is_alike = len({result.buffer.dtype for result in results}) == 1
        if is_private and is_alike and len({product.axes[-1] for product in products}) > 1:
            changed |= _as_one(products, results)
    return graph.expanded(lambda stage: changed.get(stage.name, [stage]))


def _feeds_attention(stage: Define, uses: Mapping[str, Sequence[Use]]) -> bool:
    """Whether attention reads the stage with no other product in between."""
    waiting, visited = [stage.name], set()
    while waiting:
        for reader, _ in uses[waiting.pop()]:
            if isinstance(reader.value, Attend):
                return True
            if not isinstance(reader.value, Contract) and reader not in visited:
                visited.add(reader)
                waiting.append(reader.name)
    return False


def _finished(product: Define, uses: Mapping[str, Sequence[Use]], given: set[str]) -> Define:
    """The stage that adds a product's bias or rounds it, in whatever shape; or else the product itself."""
    (reader, element), *others = uses[product.name]
    if others or not isinstance(reader, Define) or isinstance(reader.value, Aggregate) or element.guard:
        return product
    is_finish = (
        volume(reader.axes) == volume(product.axes)
        and always_equal(element.address, row_major(reader.position, reader.buffer.shape))
        and given.issuperset(name for name in reader.reads if name != product.name)
        and not can_fault([reader.value])
    )
    return reader if is_finish else product


def _as_one(products: Sequence[Define], results: Sequence[Define]) -> dict[str, list[Stage]]:
    """For each product and each result, the stages that replace it."""
    first = products[0]
    assert isinstance(first.value, Contract)
    over, left = first.value.over, first.value.left
    weights = joined([Tensor(over + product.axes, product.value.operands[1]) for product in products], -1)
    axes = weights.axes[len(over) :]
    added = [_stage("joined", axes, Contract(first.buffer.dtype, over, left, weights.value), products)]
    starts = list(accumulate((product.axes[-1].extent for product in products[:-1]), initial=0))
    if results != products:
        pieces = map(partial(_piece, added[0]), products, results, starts)
        added.append(_stage("finished", axes, joined(list(pieces), -1).value, results))
    changed: dict[str, list[Stage]] = {product.name: [] for product in products}
    for product, result, start in zip(products, results, starts, strict=True):
        changed[result.name] = [replace(result, value=_part(added[-1], _reshaped(result, product), start))]
    return changed | {first.name: [*added, *changed[first.name]]}


def _piece(wide: Define, product: Define, result: Define, start: Size) -> Tensor:
    """A result over its product's axes, made from the wide product."""
    element = _part(wide, product.position, start)
    if result is not product:
        rewriter = Rewriter(replace_load=lambda read: element if read.buffer is product.buffer else read)
        element = rewriter.value(at(result.value, result.axes, _reshaped(product, result)))
    return Tensor(product.axes, element)


def _part(wide: Define, position: Sequence[Index], start: Size) -> Value:
    return load(wide.buffer, [*position[:-1], position[-1] + start])


def _reshaped(stage: Define, other: Define) -> tuple[Index, ...]:
    return unravel(row_major(stage.position, stage.buffer.shape), other.buffer.shape)


def _stage(role: str, axes: tuple[Axis, ...], value: Value, parts: Sequence[Define]) -> Define:
    origins = merged_origins(*(part.origins for part in parts))
    return replace(stored(parts[0], role, axes, value), origins=origins)
