"""Corrects the ops that PyTorch takes apart in one way for a real tensor, and in another while it traces."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload

from fuseline.compiler.patches.ops import python_kernels
from fuseline.errors import Requirement
from fuseline.lowering.rules.requirements import WITHIN

aten = torch.ops.aten

_COMPOSITE = DispatchKey.CompositeImplicitAutograd


def corrected() -> AbstractContextManager[None]:
    mended: list[tuple[OpOverload, DispatchKey, Callable[..., torch.Tensor]]] = [
        (aten.max_pool1d.default, _COMPOSITE, _max_pool1d),
        (aten.one_hot.default, _COMPOSITE, _one_hot),
        (aten.index_fill.int_Tensor, DispatchKey.Autograd, _filled),
        (aten.rrelu.default, _COMPOSITE, _contiguous),
        *((op.default, _COMPOSITE, _quantile) for op in (aten.quantile, aten.nanquantile)),
        *((op.default, DispatchKey.Autograd, _chosen_element) for op in (aten.max, aten.min)),
    ]
    wanted = {op: op.py_kernels | {key: partial(kernel, op)} for op, key, kernel in mended}
    return python_kernels.swapped(wanted)


@contextmanager
def checks_kept() -> Iterator[None]:
    """Torch 2.11 drops as dead code the op that raises for a singular matrix."""
    kept = torch.fx.node._side_effectful_functions
    added = {aten._linalg_check_errors.default} - kept
    kept |= added
    try:
        yield
    finally:
        kept -= added


def _needs_gradient(x: torch.Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def _contiguous(op: OpOverload, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Eager's result is contiguous, but tracing gives it the operand's layout."""
    return op._op_dk(_COMPOSITE, *args, **kwargs).contiguous()


def _one_hot(op: OpOverload, x: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """Tracing skips the check of the classes, or leaves it to PyTorch. A lookup makes it in the kernel."""
    if num_classes < 0 or x.dtype != torch.int64:
        return op._op_dk(_COMPOSITE, x, num_classes)
    classes = torch.arange(num_classes, device=x.device)
    return (torch.embedding(classes[:, None], x) == classes).long()


def _filled(
    op: OpOverload, x: torch.Tensor, dim: int, index: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    """The value's gradient would need the distinct indices, whose number is data."""
    if not _needs_gradient(value) or value.dim() or (value.dtype, value.device) != (x.dtype, x.device):
        return op._op_dk(DispatchKey.Autograd, x, dim, index, value)
    return torch.where(torch.zeros_like(x, dtype=torch.bool).index_fill(dim, index, True), value, x)


def _max_pool1d(op: OpOverload, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Without gradients, eager has a kernel of its own on the CPU, whose result is contiguous."""
    result = op._op_dk(_COMPOSITE, x, *args, **kwargs)
    return result.contiguous() if x.device.type == "cpu" and not _needs_gradient(x) else result


def _quantile(op: OpOverload, x: torch.Tensor, q: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Tracing skips the check of `q`."""
    if not torch._C._are_functorch_transforms_active():  # they have no rule for an op of ours
        q = WITHIN(q, 0.0, 1.0, Requirement.QUANTILE.name)
    return op._op_dk(_COMPOSITE, x, q, *args, **kwargs)


def _chosen_element(op: OpOverload, x: torch.Tensor) -> torch.Tensor:
    """Tracing multiplies the gradient by a mask, which would spread a NaN to the elements not chosen."""
    if _needs_gradient(x) and x.device.type == "cpu":
        plain = x.detach()
        x = torch.where((plain == op._op_dk(DispatchKey.Autograd, plain)) | plain.isnan(), x, plain)
    return op._op_dk(DispatchKey.Autograd, x)
