"""Keeps upsampling, the margin losses and the shrinks whole while AOTAutograd traces.

PyTorch otherwise takes these ops apart before autograd sees them: into lookups whose gradients are scatters,
and into formulas whose gradients differ from eager's at their kinks.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fuseline.compiler.patches.ops import python_kernels
from fuseline.lowering.rules.antialiasing import ANTIALIASED
from fuseline.lowering.rules.upsampling import MODES

aten = torch.ops.aten

_EARLY = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)
_KINKED = (aten.multi_margin_loss, aten.multilabel_margin_loss_forward, aten.hardshrink, aten.softshrink)
_MEAN = 1


def kept_whole() -> AbstractContextManager[None]:
    wanted = {op.default: _late_kernels(op.default) for op in _KINKED}
    wanted[aten.multi_margin_loss.default][DispatchKey.Autograd] = _multi_margin_loss
    wanted[aten.multilabel_margin_loss.default] = dict.fromkeys(_EARLY, _multilabel_margin_loss)
    for op in (aten.multi_margin_loss_backward.default, aten.multilabel_margin_loss_backward.default):
        wanted[op] = {DispatchKey.Meta: lambda grad, x, *_: x.new_empty(x.shape)} | op.py_kernels
    for name in MODES:
        op = getattr(aten, name)
        wanted[op.default] = _late_kernels(op.default)
        wanted[op.vec] = op.vec.py_kernels | dict.fromkeys(_EARLY, partial(_with_output_size, op.default))
    for name in (*MODES, *ANTIALIASED):
        backward = getattr(aten, f"{name}_backward").default
        wanted[backward] = {DispatchKey.Meta: _gradient_shape} | backward.py_kernels
    return python_kernels.swapped(wanted)


def _late_kernels(op: OpOverload) -> dict[DispatchKey, Callable[..., Any]]:
    return {key: kernel for key, kernel in op.py_kernels.items() if key not in _EARLY}


def _with_output_size(op: OpOverload, x: torch.Tensor, size: Sequence[int] | None, *settings: Any) -> Any:
    """Computes the output's size from the scales. PyTorch's own overload cannot take symbolic sizes."""
    *flags, scales = settings
    size = upsample_compute_output_size(x.size(), size, scales)
    if statically_known_true(x.shape[0] == 0):  # PyTorch's shape function fails on an empty batch
        return x.reshape(*x.shape[:2], *size).clone()
    return op(x, size, *flags, *(scales or ()))


def _gradient_shape(grad: torch.Tensor, _: Sequence[int], shape: Sequence[int], *__: Any) -> torch.Tensor:
    return torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=suggest_memory_format(grad))


def _multilabel_margin_loss(x: torch.Tensor, target: torch.Tensor, reduction: int = _MEAN) -> torch.Tensor:
    """The loss of a lone sample is a scalar, which tracing only knows if it is reduced."""
    return aten.multilabel_margin_loss_forward(x, target, reduction if x.dim() == 2 else _MEAN)[0]


def _multi_margin_loss(
    x: torch.Tensor,
    target: torch.Tensor,
    p: Any = 1,
    margin: Any = 1,
    weight: Any = None,
    reduction: int = _MEAN,
) -> torch.Tensor:
    """Reduces a lone sample's loss, so that tracing knows it for a scalar, and calls autograd's kernel."""
    settings = (p, margin, weight, reduction if target.dim() else _MEAN)
    return aten.multi_margin_loss.default._op_dk(DispatchKey.Autograd, x, target, *settings)
