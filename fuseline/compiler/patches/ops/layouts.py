"""Gives results the strides that eager's CPU kernels give them, for the ops whose tracing predicts others.

The layouts follow no rule that holds across ops and releases. So the op runs once, on blank tensors.
An op in place is traced as one with a new result, which gets the layout of the tensor that it replaces.
"""

import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.types import py_sym_types
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from fuseline.compiler.patches.replacing import wrapped

# Group norm's gradient is left out: on torch 2.11, its kernel crashes for some channels-last operands.
_MISPREDICTED = frozenset(
    {
        *("copysign", "div.Tensor_mode", "floor_divide", "heaviside", "ldexp", "logaddexp", "logaddexp2"),
        *("logical_and", "logical_or", "logical_xor", "xlogy", "special_xlog1py", "normal", "max_unpool2d"),
        *("native_group_norm", "native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"),
        *("_native_batch_norm_legit_functional", "_native_batch_norm_legit_no_training"),
        *("_batch_norm_with_update_functional", "_batch_norm_no_update"),
        *(f"{edge}_pad{dims}d" for edge in ("reflection", "replication") for dims in (1, 2, 3)),
        *("reflection_pad3d_backward", "replication_pad3d_backward", "upsample_bicubic2d_backward"),
        *("upsample_nearest3d_backward", "_upsample_nearest_exact3d_backward", "glu_backward"),
        *("mse_loss_backward", "smooth_l1_loss_backward", "huber_loss_backward"),
        *("_softmax_backward_data", "_log_softmax_backward_data", "_fft_r2c", "_fft_c2c", "_fft_c2r"),
        *("binary_cross_entropy", "nll_loss2d_forward", "native_dropout_backward", "roll", "channel_shuffle"),
        *("log_sigmoid_forward", "isin", "pow.Scalar"),
    }
)
# Their strides along dimensions of length 1 decide whether a later op takes an image for channels-last.
_RESHAPES = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
_in_place: ContextVar[str | None] = ContextVar("in_place", default=None)  # the name of the op being traced


@dataclass(frozen=True)
class _Blank:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@contextmanager
def corrected() -> Iterator[None]:
    for name in _MISPREDICTED:
        operator.attrgetter(name)(torch.ops.aten)  # raises if the op has been renamed
    with (
        wrapped(FakeTensorMode, "dispatch", _dispatch),
        wrapped(FunctionalTensorMode, "__torch_dispatch__", _functionalize),
    ):
        yield


def _functionalize(dispatch: Callable[..., Any], mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    token = _in_place.set(op.overloadpacket.__name__ if isinstance(op, OpOverload) else None)
    try:
        return dispatch(mode, op, *args, **kwargs)
    finally:
        _in_place.reset(token)


def _dispatch(
    dispatch: Callable[..., Any],
    mode: FakeTensorMode,
    op: Any,
    types: Any,
    args: Any = (),
    kwargs: Any = None,
) -> Any:
    kwargs = kwargs or {}
    results = dispatch(mode, op, types, args, kwargs)
    if _stands_for_update(op) and _can_ask([args[0], results]) and results.dim() == args[0].dim():
        with mode:
            return _laid_out(results, _described(args[0].stride()))
    if op in _RESHAPES and type(results) is FakeTensor and (strides := _strides_of_view(args[0], results)):
        with mode:
            return results.as_strided(results.shape, strides)
    if not _is_mispredicted(op) or not _can_ask(tree_leaves((args, kwargs, results))):
        return results
    real = _real_strides(op, _described(args), _described(list(kwargs.items())))
    if real is None:
        return results
    with mode:
        if isinstance(results, torch.Tensor):
            return _laid_out(results, real[0])
        return tuple(map(_laid_out, results, real))


def _stands_for_update(op: Any) -> bool:
    return (
        isinstance(op, OpOverload)
        and op.namespace == "aten"
        and _in_place.get() == f"{op.overloadpacket.__name__}_"
        and [str(result.type) for result in op._schema.returns] == ["Tensor"]
        and not op.is_view
    )


def _is_mispredicted(op: Any) -> bool:
    return (
        isinstance(op, OpOverload)
        and op.namespace == "aten"
        and not _MISPREDICTED.isdisjoint((op.__name__, op.overloadpacket.__name__))
        and not any(result.alias_info for result in op._schema.returns)
    )


def _can_ask(values: Sequence[Any]) -> bool:
    """Whether the op can run on blanks, and needs to: tracing is right if every tensor is row-major."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return (
        all(type(x) is FakeTensor and x.device.type == "cpu" and x.layout == torch.strided for x in tensors)
        and not any(x.is_nested or has_free_unbacked_symbols(x) for x in tensors)
        and all(value.node.hint is not None for value in values if isinstance(value, py_sym_types))
        and not any(isinstance(value, torch.Generator) for value in values)
        and not all(map(_is_row_major, _described(tensors)))
    )


def _is_row_major(blank: _Blank) -> bool:
    order = _order(blank.shape, blank.strides)
    return order == sorted(order)


def _described(value: Any) -> Any:
    """A hashable form with this call's sizes. It adds no guard, as only the order of the strides matters."""
    if isinstance(value, torch.Tensor):
        return _Blank(_described(value.shape), _described(value.stride()), value.dtype)
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return value.node.hint if isinstance(value, py_sym_types) else value


def _strides_of_view(source: torch.Tensor, view: torch.Tensor) -> list[Any] | None:
    """Eager's, if they are others. There a dimension of length 1 steps over the whole of the next."""
    if view.layout != torch.strided or view.is_nested or not source.dim():
        return None
    lengths, strides = _described(view.shape), list(view.stride())
    if 1 not in lengths or 0 in lengths or None in lengths:
        return None
    for dim in reversed(range(view.dim())):
        if lengths[dim] == 1:
            strides[dim] = strides[dim + 1] * view.shape[dim + 1] if strides[dim + 1 :] else source.stride(-1)
    return None if _described(strides) == _described(view.stride()) else strides


@lru_cache(maxsize=1 << 10)
def _real_strides(op: OpOverload, args: Any, kwargs: Any) -> list[tuple[int, ...]] | None:
    own = {"generator": torch.Generator()} if torch.Tag.nondeterministic_seeded in op.tags else {}
    with (
        _disable_current_modes(),
        no_python_dispatcher(),
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
    ):
        for number in (0, 1):  # a class may have to be 0, and a divisor must not be
            try:
                results = op(*_made(args, number), **dict(_made(kwargs, number)) | own)
            except (RuntimeError, IndexError, ValueError):
                continue
            return [() if result is None else result.stride() for result in tree_leaves(results)]
    return None


def _made(value: Any, number: int) -> Any:
    if isinstance(value, _Blank):
        span = 1 + sum(
            (extent - 1) * stride for extent, stride in zip(value.shape, value.strides, strict=True)
        )
        memory = torch.full([max(span, 0)], number, dtype=value.dtype, device="cpu")
        return memory.as_strided(value.shape, value.strides)
    return [_made(item, number) for item in value] if isinstance(value, tuple) else value


def _laid_out(result: torch.Tensor | None, strides: tuple[int, ...]) -> torch.Tensor | None:
    if result is None or len(strides) != result.dim():
        return result
    blank = _described(result)
    if 0 in blank.shape or _order(blank.shape, blank.strides) == _order(blank.shape, strides):
        return result
    order = sorted(range(result.dim()), key=lambda dim: (-strides[dim], blank.shape[dim] == 1))
    return torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device)


def _order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The dimensions that are stepped along, the outermost first."""
    stepped = (dim for dim, extent in enumerate(shape) if extent > 1 and strides[dim])
    return sorted(stepped, key=lambda dim: -strides[dim])
