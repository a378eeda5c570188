"""Assigns memory, last of all: a tensor to what PyTorch sees, a block of the arena to the rest."""

from collections.abc import Iterator, Sequence

from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer
from fuseline.ir.kernels import Block, Kernel, Storage
from fuseline.ir.sizes import Size
from fuseline.ir.stages import Call, Graph
from fuseline.lowering.inlining import seen_outside_kernels

LARGE_RESULT = 1 << 18  # bytes


def plan_storage(graph: Graph, steps: Sequence[Kernel | Call]) -> Storage:
    seen = seen_outside_kernels(graph)
    written = (stage.buffer for stage in graph.stages if not isinstance(stage, Call))
    tensors = {buffer.name: buffer for buffer in written if buffer.name in seen}
    placed = seen | {each.name for each in graph.signature.inputs}
    if graph.signature.takes_over:  # an arena would be at its largest while the gradients are too
        tensors |= {name: each for name, each in _large_results(steps) if name not in placed}
        placed |= tensors.keys()
    last_use = {name: step for step in steps for name in step.reads}

    block_of: dict[str, int] = {}
    blocks: list[Block] = []
    free: list[int] = []  # the latest freed comes first, as it is the likeliest to be in cache
    for kernel in (step for step in steps if isinstance(step, Kernel)):
        for name, parameter in zip(kernel.arguments, kernel.body.parameters, strict=True):
            if parameter in kernel.body.written and name not in placed and name not in block_of:
                if all(blocks[each].device != kernel.device for each in free):
                    free.append(len(blocks))
                    blocks.append(Block(kernel.device, ()))
                size = sizes.normal(parameter.span * parameter.dtype.itemsize)
                usable = (each for each in free if blocks[each].device == kernel.device)
                chosen = block_of[name] = min(usable, key=lambda each: _misfit(blocks[each], size))
                free.remove(chosen)
                blocks[chosen] = Block(kernel.device, tuple(dict.fromkeys((*blocks[chosen].sizes, size))))
        free[:0] = (
            block_of[name] for name in kernel.arguments if name in block_of and last_use[name] is kernel
        )
    return Storage(tensors, block_of, tuple(blocks))


def _large_results(steps: Sequence[Kernel | Call]) -> Iterator[tuple[str, Buffer]]:
    for kernel in (step for step in steps if isinstance(step, Kernel)):
        for name, parameter in zip(kernel.arguments, kernel.body.parameters, strict=True):
            is_large = sizes.estimate(parameter.span) * parameter.dtype.itemsize >= LARGE_RESULT
            if is_large and parameter in kernel.body.written:
                yield name, parameter.renamed(name)


def _misfit(block: Block, size: Size) -> tuple[int, int]:
    """How much the block would have to grow, and how much of it would lie idle."""
    room = max(map(sizes.estimate, block.sizes), default=0) - sizes.estimate(size)
    return max(-room, 0), max(room, 0)
