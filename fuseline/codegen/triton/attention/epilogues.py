"""The kernel that makes a nest's stores after PyTorch has computed its sums and statistics."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fuseline.codegen.triton.attention.kernel import Alarm, Work, launch_attention
from fuseline.codegen.triton.attention.skipping import causal_span
from fuseline.codegen.triton.attention.tiles import choose_tiles
from fuseline.codegen.triton.candidates import Writer
from fuseline.ir.index import memory_order
from fuseline.ir.kernels import Nest
from fuseline.ir.rewrite import Rewriter
from fuseline.ir.values import Attend, Value, cast
from fuseline.plan.triton import Launch


def epilogue(
    writer: Writer, name: str, nest: Nest, results: Mapping[Attend, Value], alarms: Sequence[Alarm] = ()
) -> Launch:
    """A block of rows for which an alarm is raised drops PyTorch's results, and computes them again."""
    known: dict[Value, Value] = {attend: cast(result, attend.dtype) for attend, result in results.items()}
    if alarms:
        tiles = choose_tiles(nest, writer.gpu)
        work = Work(always=causal_span(nest), alarms=tuple(alarms), known=known)
        return launch_attention(writer, name, nest, replace(tiles, shapes=tiles.shapes[-1:]), work)
    rewriter = Rewriter(done=known)
    axes = memory_order(
        nest.outer, max((store.address for store in nest.stores), key=lambda index: len(index.axes))
    )
    return writer.pointwise(name, axes, [store.rewritten(rewriter) for store in nest.stores])
