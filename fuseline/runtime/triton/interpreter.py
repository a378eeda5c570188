"""Triton's interpreter as a place to run kernels on CPU tensors, mended where it differs from a GPU.

All use of the interpreter's private parts is here.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from fuseline.errors import DivisionByZeroError, IndexOutOfRangeError, InvalidValueError
from fuseline.ir.scalar_ops import SCALAR_OPS
from fuseline.runtime.triton.build import LANGUAGE_LOCK, Variant
from fuseline.runtime.triton.executor import Launcher

_builder = interpreter.interpreter_builder
_COMBINERS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "logaddexp": np.logaddexp,
}
_LIBDEVICE: dict[str, Callable[..., torch.Tensor]] = {
    "nearbyint": torch.round,
    **{name: row.reference for name, row in SCALAR_OPS.items() if hasattr(libdevice, name)},
}


class Interpreter:
    name = "interpreter"

    def current(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def stream(self) -> int:
        return 0

    def build_ahead(self, variants: Sequence[Variant]) -> None:
        pass

    def bind(self, variant: Variant) -> Launcher:
        return lambda programs, stream, arguments: _interpret(variant, programs, arguments)

    def can_time(self) -> bool:
        return False  # it would say nothing about a GPU

    def time(self, work: Callable[[], None]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start


def _interpret(variant: Variant, programs: int, arguments: Sequence[int]) -> None:
    with LANGUAGE_LOCK:
        function = variant.function
        with _interpreted_language(), np.errstate(all="ignore"):
            scalars = list(map(_scalar, arguments, variant.types))
            _builder.set_grid_dim(programs, 1, 1)
            for program in range(programs):
                _builder.set_grid_idx(program, 0, 0)
                _call(function, *scalars, **variant.constants)


@contextmanager
def _interpreted_language() -> Iterator[None]:
    # It patches the modules that it finds among a function's globals.
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    try:
        scope.set_attr(JITFunction, "__call__", _call)
        scope.set_attr(tl.tensor, "__index__", lambda scalar: scalar.handle.data.item())
        scope.set_attr(tl, "reduce", _reduce)
        scope.set_attr(tl, "associative_scan", _scan)
        scope.set_attr(tl, "device_assert", _assert)
        scope.set_attr(_builder, "options", replace(_builder.options, sanitize_overflow=False))
        scope.set_attr(_builder, "cast_impl", _cast)
        scope.set_attr(_builder, "create_select", _select)
        scope.set_attr(_builder, "create_splat", _splat)
        scope.set_attr(_builder, "create_minimumf", _minimum)
        scope.set_attr(_builder, "create_dot", _dot)
        scope.set_attr(_builder, "create_atomic_rmw", _atomic)
        for name, reference in _LIBDEVICE.items():
            scope.set_attr(libdevice, name, partial(_elementwise, reference))
        yield
    finally:
        scope.restore()


def _call(function: Any, *args: Any, **kwargs: Any) -> Any:
    if function.fn.__name__ == "require_divisor" and not args[0].handle.data.all():
        raise DivisionByZeroError("ZeroDivisionError: integer division by zero")
    rewritten = (
        InterpretedFunction.rewritten_fn.get(function.fn) or InterpretedFunction(function.fn).rewrite()
    )
    return rewritten(*args, **kwargs)


def _scalar(number: int, type_name: str) -> tl.tensor:
    dtype = tl.str_to_ty(type_name, None)
    return tl.tensor(TensorHandle(np.array([number], interpreter._get_np_dtype(dtype)), dtype), dtype)


def _tensor(data: np.ndarray, dtype: tl.dtype) -> tl.tensor:
    shaped = tl.block_type(dtype, list(data.shape)) if data.ndim else dtype
    return tl.tensor(TensorHandle(np.atleast_1d(data), dtype), shaped)


def _assert(holds: tl.tensor, message: str) -> None:
    """On CPU tensors, a bad index or value raises what it does in C++."""
    if not holds.handle.data.all():
        raise (IndexOutOfRangeError if message.startswith("index") else InvalidValueError)(message)


def _elementwise(reference: Callable[..., torch.Tensor], *args: tl.tensor) -> tl.tensor:
    result = reference(*(torch.tensor(arg.handle.data, device="cpu") for arg in args)).numpy()
    return _tensor(result if any(arg.type.is_block() for arg in args) else result.squeeze(), args[0].dtype)


def _reduce(terms: tl.tensor, axis: int, combine: Any, keep_dims: bool = False) -> tl.tensor:
    """The interpreter would call `combine` for each element."""
    data = terms.handle.data
    total = _COMBINERS[combine.__name__].reduce(data, axis, data.dtype, keepdims=keep_dims)
    return _tensor(total, terms.dtype)


def _scan(terms: tl.tensor, axis: int, combine: Any) -> tl.tensor:
    data = terms.handle.data
    return _tensor(_COMBINERS[combine.__name__].accumulate(data, axis, data.dtype), terms.dtype)


def _cast(source: TensorHandle, target: tl.dtype) -> TensorHandle:
    """The interpreter holds bfloat16 as its bits, and converts it wrongly."""
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    if target.scalar != tl.bfloat16:
        return InterpreterBuilder.cast_impl(_builder, source, target)
    rounded = torch.tensor(source.data, device="cpu").bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _select(condition: TensorHandle, then: TensorHandle, otherwise: TensorHandle) -> TensorHandle:
    """Triton 3.6's atomic minimum selects between int64 and uint64, which NumPy would make floats."""
    chosen = np.where(condition.data, then.data.astype(otherwise.data.dtype), otherwise.data)
    return TensorHandle(chosen, otherwise.dtype.scalar)


def _splat(block: tl.block_type, scalar: TensorHandle) -> TensorHandle:
    """The interpreter takes a comparison's result to have the type of what it compared."""
    typed = TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar
    return InterpreterBuilder.create_splat(_builder, block, typed)


def _minimum(a: TensorHandle, b: TensorHandle) -> TensorHandle:
    """On a GPU -0.0 is the lesser zero, where NumPy may give either."""
    least = np.where((a.data == b.data) & np.signbit(a.data), a.data, np.minimum(a.data, b.data))
    return TensorHandle(least, a.dtype.scalar)


def _dot(left: TensorHandle, right: TensorHandle, total: TensorHandle, *options: Any) -> TensorHandle:
    left, right = (_cast(side, total.dtype) for side in (left, right))
    return InterpreterBuilder.create_dot(_builder, left, right, total, *options)


def _atomic(op: Any, pointers: TensorHandle, values: TensorHandle, mask: TensorHandle, *options: Any) -> Any:
    if values.dtype.scalar != tl.bfloat16:
        return InterpreterBuilder.create_atomic_rmw(_builder, op, pointers, values, mask, *options)
    # Only addition exists for bfloat16, and no kernel uses what it returns.
    live = np.broadcast_to(mask.data, pointers.data.shape)
    for address, value in zip(pointers.data[live], _cast(values, tl.float32).data[live], strict=True):
        pointer = TensorHandle(np.array([address]), pointers.dtype)
        old = _cast(_builder.create_load(pointer, None, None, False), tl.float32)
        new = _cast(TensorHandle(old.data + value, tl.float32), tl.bfloat16)
        _builder.create_store(pointer, new, None, None)
    return values
