"""The candidates of a phase with attention.

A forward pass is one nest. The nests of a backward pass are one phase together, because PyTorch computes
all three gradients in one call.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from fuseline.codegen.triton.attention import decoding, skipping
from fuseline.codegen.triton.attention.composite import composite_steps
from fuseline.codegen.triton.attention.formula import NotExpressible
from fuseline.codegen.triton.attention.fused_library import backward_steps, forward_steps
from fuseline.codegen.triton.attention.kernel import Span, Work, launch_attention
from fuseline.codegen.triton.attention.tiles import choose_tiles
from fuseline.codegen.triton.candidates import Writer
from fuseline.ir import sizes
from fuseline.ir.index import volume
from fuseline.ir.kernels import Nest
from fuseline.ir.rewrite import loads
from fuseline.ir.sizes import Size
from fuseline.plan.triton import Candidate, Launch, Step

Condition = list[Size]  # it holds where none of the sizes is negative


def phase_nests(nests: Sequence[Nest]) -> list[Sequence[Nest]]:
    """The nests of each phase. Scheduling puts those of a backward pass last, after the means of its rows."""
    first = len(nests)
    while first and _is_gradient(nests[first - 1]) and _precedes(nests[first - 1], nests[first:]):
        first -= 1
    if first == len(nests):
        return [[nest] for nest in nests]
    if first and (means := _row_means(nests[:first], nests[first:])) is nests[first - 1]:
        first -= len(means.stores) == 1  # nothing else needs this nest, so PyTorch's candidate can do without
    return [*([nest] for nest in nests[:first]), nests[first:]]


def attention_candidates(writer: Writer, name: str, nests: Sequence[Nest]) -> list[Candidate]:
    """The last one calls PyTorch: its fused attention where that can do the work, and otherwise cuBLAS."""
    means = [writer.loops(f"{name}_means", nest) for nest in nests if not nest.attends]
    nests = [nest for nest in nests if nest.attends]
    candidates = [
        writer.candidate(label, [*means, *steps], condition)
        for label, steps, condition in _own_kernels(writer, name, nests)
    ]
    try:
        if _is_gradient(nests[0]):
            row_means = _row_means(writer.body.phases, nests)
            steps = backward_steps(writer, f"{name}_library", row_means, nests, means)
        else:
            steps = forward_steps(writer, f"{name}_library", nests[0])
    except NotExpressible:
        steps = [*means, *composite_steps(writer, name, nests)]
        scores = volume((*nests[0].outer[:-1], *nests[0].inner))  # its tiles divide by their number
        return [*candidates, writer.candidate("composite", steps, [sizes.normal(scores - 1)])]
    return [*candidates, writer.candidate("library", steps)]


def _own_kernels(
    writer: Writer, name: str, nests: Sequence[Nest]
) -> Iterator[tuple[str, list[Step], Condition]]:
    """At any sizes, the candidates that suit them differ only in their tiles."""
    gain, surplus = skipping.gain_from_skipping(nests[0]), -1
    if not _is_gradient(nests[0]):
        nests = [decoding.with_packed_rows(nests[0])]
        surplus = sizes.normal(decoding.chunk_count(nests[0], writer.gpu) - 2)
    for (skips, if_skipping), (splits, if_splitting) in product(_cases(gain), _cases(surplus)):
        features = ["skipping"] * skips + ["split"] * splits
        stem = "_".join([name, *features])
        before, alarms = skipping.find_non_finite(writer, stem, nests) if skips else ([], ())
        launches, after = [], []
        for position, nest in enumerate(nests):
            own_name = f"{stem}_{position}" if len(nests) > 1 else stem
            tiles, span = choose_tiles(nest, writer.gpu), skipping.causal_span(nest)
            reading_mask, visible = skipping.visible_span(writer, own_name, nest) if skips else ([], Span())
            before += reading_mask
            if splits:
                split = decoding.split_keys(writer, nest)
                nest, span = split.chunks, Span(span.starts + split.span.starts, span.ends + split.span.ends)
                after.append(writer.loops(f"{own_name}_combination", split.combination))
            launches.append(launch_attention(writer, own_name, nest, tiles, Work(span, visible, alarms)))
        for rank in range(max(len(launch.functions[0].tilings) for launch in launches)):
            labels, tiled = zip(*(_with_tiling(launch, rank) for launch in launches), strict=True)
            yield " ".join([*features, *labels]), [*before, *tiled, *after], if_skipping + if_splitting


def _cases(test: Size) -> list[tuple[bool, Condition]]:
    """The answers that `test >= 0` can have, each with the condition under which it does."""
    cases = [(False, sizes.normal(-1 - test)), (True, test)]
    return [(answer, [size]) for answer, size in cases if not sizes.at_most(size, -1)]


def _with_tiling(launch: Launch, rank: int) -> tuple[str, Launch]:
    (function,) = launch.functions
    tiling = function.tilings[min(rank, len(function.tilings) - 1)]
    label = " ".join(f"{block}={length}" for block, length in tiling.blocks)
    return label, replace(launch, functions=(replace(function, tilings=(tiling,)),))


def _is_gradient(nest: Nest) -> bool:
    return bool(nest.attends) and nest.attends[0].kind == "exp"


def _precedes(gradient: Nest, others: Sequence[Nest]) -> bool:
    """Whether the nests have the same batch, and the others do not multiply what the first one stores."""
    written = {store.buffer for store in gradient.stores}
    return all(
        other.outer[:-2] == gradient.outer[:-2]
        and written.isdisjoint(load.buffer for load in loads(other.attends))
        for other in others
    )


def _row_means(nests: Sequence[Nest], gradients: Sequence[Nest]) -> Nest | None:
    """The nest that sums, in each row, attention's result times its gradient."""
    read = {load.buffer for load in loads(attend.factor for nest in gradients for attend in nest.attends)}
    reductions = (nest for nest in nests if nest.inner and not nest.contracts)
    return next((nest for nest in reductions if any(store.buffer in read for store in nest.row_stores)), None)
