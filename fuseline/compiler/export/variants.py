"""Makes sure that a saved model serves all its declared sizes, with more variants where one does not.

Tracing decides each `if` on a size by the example, and notes a guard. Sizes that fail a guard get a variant.
Sizes of 1 are apart: tracing takes every size to be 2 or more and mostly notes nothing of that, yet the graph
is nearly always right for 1 too. So there the traced graph is run, and compared with the model.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from fuseline.compiler.export.interface import Arguments, flatten_result
from fuseline.compiler.export.shapes import Shape, Shapes, Sizes, input_name, traceable_shape
from fuseline.compiler.export.tracing import TracingFailure, Variant, trace
from fuseline.errors import Error
from fuseline.plan import expressions
from fuseline.plan.expressions import Expression
from fuseline.target import Cpu

_MOST_VARIANTS = 8
# Relative to a result's largest element. A false alarm costs only one more variant.
_TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def trace_variants(model: Callable[..., Any], arguments: Arguments, cpus: Sequence[Cpu]) -> list[Variant]:
    """The first is traced from the example, and gives the model its declared shapes."""
    inputs = arguments.inputs
    variants = [
        trace(model, arguments, list(map(traceable_shape, inputs)), [given.dims for given in inputs], cpus)
    ]
    declared = variants[0].shapes
    refused: set[frozenset[Expression]] = set()  # the failed conditions of sizes that the model does not take
    for sizes in declared.probes():
        if any(_serves(variant, model, arguments, declared, sizes) for variant in variants):
            continue
        if (failed := variants[0].failed_conditions(declared.at(sizes))) in refused:
            continue
        if (variant := _traced_at(model, arguments, declared, sizes, cpus)) is None:
            refused.add(failed)
            continue
        named = ", ".join(f"{declared.symbols[symbol].name} = {size}" for symbol, size in sizes.items())
        if (variant.result, _types(variant)) != (variants[0].result, _types(variants[0])):
            raise Error(
                f"The model's result has other types or dimensions for {named} than for the example, as "
                "after `squeeze()`. Make them the same, or leave those sizes out of dynamic_shapes."
            )
        if len(variants) == _MOST_VARIANTS:
            raise Error(
                f"The model's code depends on its sizes in more than {_MOST_VARIANTS} ways, the last for "
                f"{named}. Declare narrower ranges in dynamic_shapes."
            )
        variants.append(variant)
    return variants


def _traced_at(
    model: Callable[..., Any], arguments: Arguments, declared: Shapes, sizes: Sizes, cpus: Sequence[Cpu]
) -> Variant | None:
    varying = {symbol for symbol, size in sizes.items() if size > 1}
    dims = [
        [Dim.AUTO if extent.free_symbols & varying else None for extent in shape]
        for shape in declared.extents
    ]
    try:
        return trace(model, arguments, declared.at(sizes), dims, cpus)
    except TracingFailure:  # the model does not take these sizes, and neither will the saved one
        return None


def _serves(
    variant: Variant, model: Callable[..., Any], arguments: Arguments, declared: Shapes, sizes: Sizes
) -> bool:
    """Whether it is right for these sizes. Where a size is 1, its conditions are changed to say so."""
    failed = variant.failed_conditions(shapes := declared.at(sizes))
    ones = [declared.symbols[symbol].formula for symbol, size in sizes.items() if size == 1]
    if not failed <= variant.against_ones or not (failed or ones):
        return not failed
    pairs = zip(arguments.inputs, shapes, strict=True)
    inputs = {input_name(at): _resized(given.example, shape) for at, (given, shape) in enumerate(pairs)}
    if agrees := _agrees(variant, model, arguments, inputs):
        variant.conditions = [condition for condition in variant.conditions if condition not in failed]
    elif failed:
        variant.against_ones -= failed
    else:
        variant.conditions.append(expressions.apply("ne", expressions.product(ones), 1))
    return agrees


@torch.no_grad()
def _agrees(
    variant: Variant, model: Callable[..., Any], arguments: Arguments, inputs: Mapping[str, Tensor]
) -> bool:
    try:
        expected, tree = flatten_result(arguments.call(model, list(inputs.values())))
        for ours, theirs in zip(variant.run_in_pytorch(inputs), expected, strict=False):
            step = _TOLERANCES.get(theirs.dtype, 0)
            scale = theirs.double().nan_to_num(0, 0, 0).abs().max().item() if theirs.numel() else 0
            torch.testing.assert_close(ours, theirs, rtol=0, atol=step * scale, equal_nan=True)
    except Exception:
        return False
    return tree == variant.result


def _resized(example: Tensor, shape: Shape) -> Tensor:
    """Cut short or repeated, so that its elements stay valid, as token ids must."""
    for dim, extent in enumerate(shape):
        if extent != example.shape[dim]:
            example = example.index_select(dim, torch.arange(extent) % example.shape[dim])
    return example.detach().contiguous()


def _types(variant: Variant) -> list[tuple[torch.dtype, int]]:
    return [(output.dtype, output.dim()) for output in variant.outputs]
