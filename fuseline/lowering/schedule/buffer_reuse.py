"""Lets a product's epilogue store its result over a residual that nothing reads later.

    before:  y[i, j] = contract(x, w for k) + residual[i, j]
    after:   residual[i, j] = contract(x, w for k) + residual[i, j]

That saves the memory, and the fetch of each cache line that is about to be written.
"""

from collections.abc import Iterator, Sequence

from fuseline.ir.kernels import Nest
from fuseline.ir.rewrite import loads
from fuseline.ir.sizes import estimate
from fuseline.target import Target

SMALLEST = 1 << 18  # bytes; less stays in the cache anyway


def overwritten(kernels: Sequence[Sequence[Nest]], kept: set[str], target: Target) -> dict[str, str]:
    """Maps each result that reuses memory to that memory's first owner. `kept` buffers share nothing."""
    nests = [nest for phases in kernels for nest in phases]
    free = {store.buffer.name for nest in nests for store in nest.stores} - kept
    last_reader = {load.buffer.name: nest for nest in nests for load in nest.loads}
    memory: dict[str, str] = {}
    for phases in kernels:
        for result, residual in _candidates(phases, target):
            if result in free and residual in free and last_reader[residual] is phases[-1]:
                memory[result] = memory.get(residual, residual)
                break
    return memory


def _candidates(phases: Sequence[Nest], target: Target) -> Iterator[tuple[str, str]]:
    """Pairs of a result and a buffer, of which the kernel reads only what the result would replace."""
    last = phases[-1]
    if (
        not last.contracts
        or last.attends
        or last.element_stores
        or not target.is_cpu(last.stores[0].buffer.device)
    ):
        return
    elsewhere = {load.buffer for load in loads(last.contracts)}
    elsewhere |= {load.buffer for nest in phases[:-1] for load in nest.loads}
    for store in last.stores:
        result = store.buffer
        if store.combiner or estimate(result.span) * result.dtype.itemsize < SMALLEST:
            continue
        for residual in loads([store.value]):
            is_alike = (residual.dtype, residual.buffer.span, residual.address) == (
                result.dtype,
                result.span,
                store.address,
            )
            is_only = all(other is residual for other in last.loads if other.buffer is residual.buffer)
            if is_alike and is_only and not residual.guard and residual.buffer not in elsewhere:
                yield result.name, residual.buffer.name
