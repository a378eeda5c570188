"""Assigns memory, last of all: a tensor to what PyTorch sees, a block of the arena to the rest."""

from bisect import insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from operator import attrgetter

import torch

from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer
from fuseline.ir.control import Control, controls, leaves, windows
from fuseline.ir.kernels import Block, Kernel, Storage
from fuseline.ir.sizes import Size
from fuseline.ir.stages import Call, Graph
from fuseline.lowering.schedule.policy import Policy
from fuseline.lowering.uses import seen_by_pytorch

LARGE_RESULT = 1 << 18  # bytes

_start = attrgetter("start")


def plan_storage(graph: Graph, steps: Sequence[Kernel | Call], policy: Policy) -> Storage:
    seen, inside = seen_by_pytorch(graph), windows(steps)
    flags = [control.flag for control in controls(steps) if control.flag]
    seen |= {flag.name for flag in flags if not policy.target.is_cpu(flag.device)}  # Python reads these
    written = [stage.buffer for stage in leaves(graph.stages) if not isinstance(stage, Call)]
    written += (window.owner for window in inside.values())
    tensors = {buffer.name: buffer for buffer in written if buffer.name in seen}
    placed = seen | inside.keys() | {given.name for given in graph.signature.inputs}
    kernels = [step for step in leaves(steps) if isinstance(step, Kernel)]
    in_scratch = set(_row_tiled_images(kernels)) if policy.reuses_memory else set()
    if graph.signature.takes_over:  # an arena would be at its largest while the gradients are too
        taken, outermost = placed | in_scratch, [step for step in steps if isinstance(step, Kernel)]
        tensors |= {name: buffer for name, buffer in _large_results(outermost) if name not in taken}
        placed |= tensors.keys()
    tensors |= {name: buffer for name, buffer in _kept_past_a_measure(steps) if name not in placed}
    placed |= tensors.keys()
    uses = list(_uses(steps))
    last_use = {name: at for at, (used, _) in enumerate(uses) for name in used}
    temporaries: dict[str, _Temporary] = {}
    for at, (_, results) in enumerate(uses):
        for name, buffer in results.items():
            if name not in placed and name not in temporaries:
                size = 0 if name in in_scratch else sizes.normal(buffer.span * buffer.dtype.itemsize)
                temporaries[name] = _Temporary(name, buffer.device, size, range(at, last_use[name] + 1))
    return Storage(tensors, *_as_blocks(_stack(temporaries.values())))


def _uses(steps: Iterable[Kernel | Call]) -> Iterator[tuple[Iterable[str], Mapping[str, Buffer]]]:
    """What each kernel uses, and what it writes. A loop or a branch uses its own all through its bodies."""
    for step in steps:
        if isinstance(step, Kernel):
            yield step.arguments, step.written
        elif isinstance(step, Control):
            yield (), step.results
            for body in step.bodies:
                yield from _uses(body.steps)
            yield [*step.reads, *step.results], {}


@dataclass(eq=False)
class _Temporary:
    name: str
    device: torch.device
    size: Size
    kernels: range  # that run while it is in use
    start: int = 0  # this and `end` hold for the guessed sizes
    end: int = 0


def _stack(temporaries: Iterable[_Temporary]) -> list[list[_Temporary]]:
    """The buffers in use during each kernel, by address. The largest go first, into the lowest gap."""
    stacks: defaultdict[tuple[torch.device, int], list[_Temporary]] = defaultdict(list)
    for temporary in sorted(temporaries, key=lambda temporary: -sizes.estimate(temporary.size)):
        size, meanwhile = (
            max(sizes.estimate(temporary.size), 1),
            [stacks[temporary.device, at] for at in temporary.kernels],
        )
        for other in sorted(set().union(*meanwhile), key=_start):
            if other.start >= temporary.start + size:
                break
            temporary.start = max(temporary.start, other.end)
        temporary.end = temporary.start + size
        for stack in meanwhile:
            insort(stack, temporary, key=_start)
    return list(stacks.values())


def _as_blocks(stacks: Sequence[list[_Temporary]]) -> tuple[dict[str, int], tuple[Block, ...]]:
    """Keeps only the order of each stack, so that buffers stay apart whatever their sizes are."""
    beneath: dict[_Temporary, set[str]] = {temporary: set() for stack in stacks for temporary in stack}
    for lower, upper in chain.from_iterable(map(pairwise, stacks)):
        beneath[upper].add(lower.name)
    block_of: dict[str, int] = {}
    blocks: dict[Block, int] = {}
    for temporary in sorted(beneath, key=_start):
        block = Block(
            temporary.device, temporary.size, frozenset(block_of[name] for name in beneath[temporary])
        )
        block_of[temporary.name] = blocks.setdefault(block, len(blocks))
    return block_of, tuple(blocks)


def _row_tiled_images(kernels: Sequence[Kernel]) -> Iterator[str]:
    """The buffers of which only a few rows at a time exist, in a thread's scratch."""
    for kernel in kernels:
        yield from (name for name, parameter in kernel.written.items() if parameter in kernel.body.private)


def _kept_past_a_measure(steps: Sequence[Kernel | Call]) -> Iterator[tuple[str, Buffer]]:
    """The arena may move when a size from data becomes known, so these cannot lie in it."""
    earlier: dict[str, Buffer] = {}
    recent: dict[str, Buffer] = {}
    for step in steps:
        if isinstance(step, Call) and step.measures:
            earlier, recent = earlier | recent, {}
        for used, written in _uses([step]):
            yield from ((name, earlier[name].renamed(name)) for name in used if name in earlier)
            recent |= written


def _large_results(kernels: Sequence[Kernel]) -> Iterator[tuple[str, Buffer]]:
    for kernel in kernels:
        for name, parameter in kernel.written.items():
            if parameter.estimated_bytes >= LARGE_RESULT:
                yield name, parameter.renamed(name)
