"""Traces `associative_scan` as a plain `scan`, which does the least work.

PyTorch's tree of combinations has other ops for each length, and the gradient of its own op needs memory
for the square of the length.
"""

import sys
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._higher_order_ops.scan import scan
from torch._subclasses.fake_tensor import is_fake

from fuseline.compiler.patches.dynamo import stand_ins
from fuseline.compiler.patches.replacing import wrapped

_MODULE: Any = sys.modules["torch._higher_order_ops.associative_scan"]  # a function hides it in its package


def in_order() -> AbstractContextManager[None]:
    functions = {_MODULE.generic_associative_scan: _generic, _MODULE._maybe_compile_and_run_fn: _pointwise}
    return stand_ins.traced(functions, callers=_MODULE.__name__)


def in_order_for_export() -> AbstractContextManager[None]:
    """`torch.export` cannot trace the `vmap` of the generic mode inside a scan, so that stays a tree."""

    def pointwise(original: Any, run: Any, combine: Any, sequences: Any) -> Any:
        return (_pointwise if is_fake(sequences[0]) else original)(run, combine, sequences)

    return wrapped(_MODULE, "_maybe_compile_and_run_fn", pointwise)


def _pointwise(run: Any, combine: Any, sequences: list[torch.Tensor]) -> Any:
    """Its result is nested as that of `combine` is."""
    return torch.utils._pytree.tree_unflatten(_generic(combine, sequences), combine.keywords["spec"])


def _generic(combine: Any, sequences: list[torch.Tensor], additional_inputs: Any = ()) -> list[torch.Tensor]:
    """`combine` takes the leaves of two elements, each with a leading dimension."""
    if sequences[0].shape[0] < 2:
        return [sequence.clone() for sequence in sequences]

    def step(totals: list[torch.Tensor], rows: list[torch.Tensor]) -> Any:
        results = torch.utils._pytree.tree_leaves(combine(*(x[None] for x in (*totals, *rows))))
        return [result[0].clone() for result in results], [result[0].clone() for result in results]

    firsts = [sequence[0].clone(memory_format=torch.contiguous_format) for sequence in sequences]
    _, later = scan(step, firsts, [sequence[1:] for sequence in sequences])
    return [torch.cat([first[None], rows]) for first, rows in zip(firsts, later, strict=True)]
