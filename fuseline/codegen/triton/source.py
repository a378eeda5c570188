"""A kernel as a Python module of Triton functions, with the data that says how to launch them."""

import re
from collections.abc import Sequence
from functools import lru_cache

from fuseline.codegen.triton.attention.phases import attention_candidates, phase_nests
from fuseline.codegen.triton.candidates import Writer
from fuseline.codegen.triton.chunks import loop_candidates
from fuseline.codegen.triton.matmul import matmul_candidates
from fuseline.codegen.triton.reach import index_reach, largest
from fuseline.codegen.triton.sorting import sort_candidate
from fuseline.ir.kernels import Body, Nest
from fuseline.ir.sizes import expression
from fuseline.plan.triton import Candidate, Module, Phase
from fuseline.target import Gpu


@lru_cache(maxsize=1 << 10)
def emit(body: Body, name: str, deterministic: bool, gpu: Gpu, allows_tf32: bool = False) -> Module:
    """The name is for profilers. `deterministic` forbids atomics, as it does in PyTorch."""
    writer = Writer(body, gpu, deterministic)
    stem = f"fuseline_{re.sub('[^a-z0-9]+', '_', name.lower())}"
    parts = phase_nests(body.phases)
    phases = tuple(
        _phase(writer, f"{stem}_{position}" if len(parts) > 1 else stem, nests)
        for position, nests in enumerate(parts)
    )
    parameters = tuple((buffer.name, buffer.dtype) for buffer in body.parameters)
    return Module(writer.source, parameters, tuple(body.symbols), phases, writer.has_precision, allows_tf32)


def _phase(writer: Writer, name: str, nests: Sequence[Nest]) -> Phase:
    stores = [store for nest in nests for store in nest.stores]
    ends = {
        buffer.name: 1 + largest(index_reach(store.address) for store in stores if store.buffer is buffer)
        for buffer in dict.fromkeys(store.buffer for store in stores)
    }
    written = tuple((parameter, expression(end)) for parameter, end in ends.items())
    return Phase(name, tuple(_candidates(writer, name, nests)), written)


def _candidates(writer: Writer, name: str, nests: Sequence[Nest]) -> list[Candidate]:
    if nests[-1].attends:
        return attention_candidates(writer, name, nests)
    (nest,) = nests
    if nest.is_sort:
        return [sort_candidate(writer, name, nest)]
    if nest.contracts:
        return matmul_candidates(writer, name, nest)
    return loop_candidates(writer, name, nest)
