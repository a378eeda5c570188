"""Pooling and its gradients, as reductions over a window. A gradient gathers from the windows around it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from fuseline.ir import sizes
from fuseline.ir.index import ZERO, Axis, Index, as_index, make_axes, range_guard, row_major, unravel
from fuseline.ir.scalar_ops import identity
from fuseline.ir.sizes import Size
from fuseline.ir.values import Value, at_least_zero, cast, checking, const, index_value, inside, op, where
from fuseline.lowering.builder import Builder, CannotLower, Scattered, Tensor, require_same_type, widen
from fuseline.lowering.rules.elementwise import is_nan
from fuseline.lowering.rules.indexing import checked, filled
from fuseline.lowering.rules.registry import lowers

Setting = Size | Sequence[Size]


@dataclass(frozen=True)
class Reach:
    """A window along one dimension: `index` runs over it as `tap` does, wherever `guard` holds."""

    tap: Axis
    index: Index
    guard: list[Index]


@dataclass(frozen=True)
class Sliding:
    """Windows of one length, a stride apart."""

    counts_padding: bool
    inputs: Size
    outputs: Size
    length: Size
    stride: Size
    padding: Size
    dilation: Size

    def window(self, output: Index, name: str) -> Reach:
        tap = Axis(name, self.length)
        index = self.start(output) + tap.index * self.dilation
        return Reach(tap, index, range_guard(index, self.inputs))

    def covering(self, position: Index, name: str) -> Reach:
        """The outputs whose windows lie over an input."""
        last = (self.length - 1) * self.dilation
        tap = Axis(name, sizes.rounded_up_quotient(last + 1, self.stride))
        output = (position + self.padding) // self.stride + tap.index - (tap.extent - 1)
        return Reach(tap, output, [*range_guard(output, self.outputs), self.start(output) + last - position])

    def count(self, output: Index, dtype: torch.dtype) -> Value:
        margin = self.padding if self.counts_padding else 0
        start = self.start(output)
        count = index_value(self.length, dtype)
        for room in (start + margin, as_index(self.inputs + margin - self.length) - start):
            if not room.is_nonnegative:
                count = count + where(at_least_zero(room), 0, index_value(room, dtype))
        return count

    def start(self, output: Index) -> Index:
        return output * self.stride - self.padding


@dataclass(frozen=True)
class Adaptive:
    """Windows that share out the inputs, and overlap where they do not divide them."""

    inputs: Size
    outputs: Size

    def window(self, output: Index, name: str) -> Reach:
        if isinstance(self.inputs, int) and isinstance(self.outputs, int):
            longest = (
                self.inputs + 2 * self.outputs - 1 - math.gcd(self.inputs, self.outputs)
            ) // self.outputs
        else:
            longest = sizes.exact_quotient(self.inputs, self.outputs) or (
                sizes.rounded_up_quotient(self.inputs, self.outputs) + 1
            )
        tap = Axis(name, longest)
        start, last = self._ends(output)
        return Reach(tap, start + tap.index, [last - start - tap.index])

    def covering(self, position: Index, name: str) -> Reach:
        return Adaptive(self.outputs, self.inputs).window(position, name)

    def count(self, output: Index, dtype: torch.dtype) -> Value:
        start, last = self._ends(output)
        return index_value(last - start + 1, dtype)

    def _ends(self, output: Index) -> tuple[Index, Index]:
        return output * self.inputs // self.outputs, ((output + 1) * self.inputs - 1) // self.outputs


Windows = Sequence[Sliding | Adaptive]  # for each of the last dimensions


def sliding(
    dims: int,
    inputs: Sequence[Size],
    outputs: Sequence[Size],
    length: Setting,
    stride: Setting = (),
    padding: Setting = 0,
    dilation: Setting = 1,
    counts_padding: bool = True,
) -> list[Sliding]:
    lists = [
        setting if isinstance(setting, Sequence) else [setting]
        for setting in (length, stride or length, padding, dilation)
    ]
    return [
        Sliding(counts_padding, inputs[dim], outputs[dim], *(values[dim % len(values)] for values in lists))
        for dim in range(-dims, 0)
    ]


def _adaptive(dims: int, inputs: Sequence[Size], outputs: Sequence[Size]) -> Windows:
    return list(map(Adaptive, inputs[-dims:], outputs[-dims:]))


def _gathered(
    builder: Builder, windows: Windows, *, backward: bool = False
) -> tuple[list[Axis], list[Index], list[Index]]:
    """The taps of one element of the result, the position that they reach, and its guard."""
    own = [axis.index for axis in builder.axes]
    reaches = [
        (window.covering if backward else window.window)(own[dim], f"tap{-dim}")
        for dim, window in enumerate(windows, -len(windows))
    ]
    position = [*own[: -len(windows)], *(reach.index for reach in reaches)]
    return [reach.tap for reach in reaches], position, [index for reach in reaches for index in reach.guard]


def _place(position: Sequence[Index], plane: Sequence[Size]) -> Index:
    """An element's flat position in its plane, which the indices of max pooling hold."""
    return row_major(position[-len(plane) :], plane)


def _maximum(
    builder: Builder, x: Tensor, taps: Sequence[Axis], position: Sequence[Index], guard: Sequence[Index]
) -> tuple[Value, Value]:
    if x.dtype == torch.bool or x.is_empty:
        raise CannotLower("it has no numbers to compare")
    element = widen(x.at(position, guard))
    best = builder.reduce("maximum", where(inside(guard), element, identity("maximum", x.dtype)), taps)
    plane = x.shape[-len(taps) :]
    is_small = sizes.at_most(sizes.product(plane), 2**31 - 1)
    place = index_value(_place(position, plane), torch.int32 if is_small else torch.int64)
    none = const(identity("minimum", place.dtype), place.dtype)
    # Eager takes the first of equal elements but the last NaN, so a NaN's place counts backwards.
    rank = where(is_nan(element), ~place, where(op("eq", element, best), place, none))
    first = builder.reduce("minimum", where(inside(guard), rank, none), taps)
    return best, where(first < 0, ~first, first)


def _maximum_gradient(builder: Builder, grad: Tensor, indices: Tensor, windows: Windows) -> Value:
    builder.require_shape(indices.shape, grad.shape)
    taps, position, guard = _gathered(builder, windows, backward=True)
    place = index_value(_place([axis.index for axis in builder.axes], [window.inputs for window in windows]))
    is_chosen = op("eq", cast(indices.at(position, guard), torch.int64), place)
    share = where(is_chosen, widen(grad.at(position, guard)), 0)
    return builder.reduce("add", where(inside(guard), share, 0), taps)


def _divided(total: Value, outputs: Sequence[Index], windows: Windows, divisor: Size | None) -> Value:
    if not total.dtype.is_floating_point:
        raise CannotLower("it averages integers")
    if divisor is not None:
        return total / index_value(divisor, total.dtype)
    first, *others = (
        window.count(outputs[dim], total.dtype) for dim, window in enumerate(windows, -len(windows))
    )
    return total / math.prod(others, start=first)


def _average(builder: Builder, x: Tensor, windows: Windows, divisor: Size | None = None) -> Value:
    taps, position, guard = _gathered(builder, windows)
    total = builder.reduce("add", where(inside(guard), widen(x.at(position, guard)), 0), taps)
    return _divided(total, [axis.index for axis in builder.axes], windows, divisor)


def _average_gradient(builder: Builder, grad: Tensor, windows: Windows, divisor: Size | None = None) -> Value:
    taps, position, guard = _gathered(builder, windows, backward=True)
    share = builder.share(_divided(widen(grad.value), [axis.index for axis in grad.axes], windows, divisor))
    return builder.reduce("add", where(inside(guard), Tensor(grad.axes, share).at(position, guard), 0), taps)


def _max_pool(dims: int, builder: Builder, x: Tensor, *settings: Any) -> tuple[Value, Value]:
    windows = sliding(dims, x.shape, builder.result.shape, *settings[:4])
    return _maximum(builder, x, *_gathered(builder, windows))


def _max_pool_backward(dims: int, builder: Builder, grad: Tensor, x: Tensor, *settings: Any) -> Value:
    require_same_type(grad, x)
    return _maximum_gradient(builder, grad, settings[-1], sliding(dims, x.shape, grad.shape, *settings[:4]))


def _avg_pool(
    dims: int,
    backward: bool,
    builder: Builder,
    operand: Tensor,
    length: Setting,
    stride: Setting = (),
    padding: Setting = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: Size | None = None,
) -> Value:
    shapes = (builder.result.shape, operand.shape) if backward else (operand.shape, builder.result.shape)
    windows = sliding(dims, *shapes, length, stride, padding, 1, counts_padding)
    return (_average_gradient if backward else _average)(builder, operand, windows, divisor)


def _avg_pool_backward(dims: int, builder: Builder, grad: Tensor, _: Tensor, *settings: Any) -> Value:
    return _avg_pool(dims, True, builder, grad, *settings)


def _adaptive_max_pool(dims: int, builder: Builder, x: Tensor, _: Setting) -> tuple[Value, Value]:
    return _maximum(builder, x, *_gathered(builder, _adaptive(dims, x.shape, builder.result.shape)))


def _adaptive_max_pool_backward(
    dims: int, builder: Builder, grad: Tensor, x: Tensor, indices: Tensor
) -> Value:
    return _maximum_gradient(builder, grad, indices, _adaptive(dims, x.shape, grad.shape))


def _adaptive_avg_pool(dims: int, builder: Builder, x: Tensor, _: Setting) -> Value:
    return _average(builder, x, _adaptive(dims, x.shape, builder.result.shape))


def _adaptive_avg_pool_backward(dims: int, builder: Builder, grad: Tensor, x: Tensor) -> Value:
    return _average_gradient(builder, grad, _adaptive(dims, x.shape, grad.shape))


def _fractional_max_pool(
    dims: int, builder: Builder, x: Tensor, lengths: Sequence[Size], _: Setting, samples: Tensor
) -> tuple[Value, Value]:
    """The windows start at even steps from a random phase, rounded as in eager."""
    require_same_type(x, samples)
    if x.dtype.itemsize < 4:
        raise CannotLower("PyTorch places its windows in half precision")
    plane = builder.axes[:-dims]
    batch = x.shape[0] if len(plane) == 2 else 1
    if samples.rank != 3 or not builder.at_most(batch, samples.shape[0]):  # eager ignores spare samples
        raise CannotLower("its shapes do not fit")
    builder.require_shape(samples.shape[1:], [x.shape[-dims - 1], dims])
    taps, position = make_axes("tap", lengths), [axis.index for axis in plane]
    for dim, (tap, axis, extent) in enumerate(zip(taps, builder.axes[-dims:], x.shape[-dims:], strict=True)):
        phase = samples.at([ZERO, *plane, as_index(dim if dims == 3 else 1 - dim)])
        room, last, own = (
            index_value(quantity, x.dtype) for quantity in (extent - tap.extent, axis.extent - 1, axis)
        )
        start = op("trunc", (own + phase) * (room / last)) - op("trunc", phase * (room / last))
        start = builder.share(cast(where(own < last, start, room), torch.int32))
        position.append(checked(start, sizes.normal(extent - tap.extent + 1)) + tap.index)
    return _maximum(builder, x, taps, position, [])


def _unpooled(dims: int, combiner: str | None, builder: Builder, x: Tensor, indices: Tensor) -> Any:
    """Scatters each element to the place in its plane that its index names."""
    builder.require_shape(indices.shape, x.shape)
    zeros, plane = filled(builder.result.shape, 0, builder.dtype), builder.result.shape[-dims:]
    place = checked(indices.at(x.axes), sizes.product(plane))
    position = (*(axis.index for axis in x.axes[:-dims]), *unravel(place, plane))
    return (
        zeros.value
        if x.is_empty
        else Scattered(zeros, x.axes, position, checking([place], x.value), combiner)
    )


def _max_unpool(dims: int, builder: Builder, x: Tensor, indices: Tensor, *_: Any) -> Any:
    return _unpooled(dims, None, builder, x, indices)


def _fractional_max_pool_backward(dims: int, builder: Builder, grad: Tensor, *args: Any) -> Any:
    return _unpooled(dims, "add", builder, grad, args[-1])


for _dims in (2, 3):  # PyTorch pools one dimension as two
    lowers(f"aten.max_pool{_dims}d_with_indices")(partial(_max_pool, _dims))
    lowers(f"aten.max_pool{_dims}d_with_indices_backward")(partial(_max_pool_backward, _dims))
    lowers(f"aten.avg_pool{_dims}d")(partial(_avg_pool, _dims, False))
    lowers(f"aten.avg_pool{_dims}d_backward")(partial(_avg_pool_backward, _dims))
    lowers(f"aten.adaptive_max_pool{_dims}d")(partial(_adaptive_max_pool, _dims))
    lowers(f"aten.adaptive_max_pool{_dims}d_backward")(partial(_adaptive_max_pool_backward, _dims))
    lowers(f"aten._adaptive_avg_pool{_dims}d")(partial(_adaptive_avg_pool, _dims))
    lowers(f"aten._adaptive_avg_pool{_dims}d_backward")(partial(_adaptive_avg_pool_backward, _dims))
    lowers(f"aten.fractional_max_pool{_dims}d")(partial(_fractional_max_pool, _dims))
    lowers(f"aten.fractional_max_pool{_dims}d_backward")(partial(_fractional_max_pool_backward, _dims))
    lowers(f"aten.max_unpool{_dims}d")(partial(_max_unpool, _dims))
