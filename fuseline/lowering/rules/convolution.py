"""Convolution on the CPU, in any number of dimensions, and its gradients.

A dense one is a contraction with the axes (sample, group, *positions, output channel), over
(*taps, input channel). With one input channel in each group it is a reduction over the taps.
The weight's gradient has the axes (group, *taps, input channel, output channel), and runs over
(sample, *positions).
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fuseline.ir import sizes
from fuseline.ir.index import Axis, Index, as_index, make_axes, range_guard, row_major, unravel, volume
from fuseline.ir.rewrite import at
from fuseline.ir.sizes import Size
from fuseline.ir.values import Role, Value, const, inside, where
from fuseline.lowering.builder import Builder, CannotLower, Tensor, require_same_type, widen
from fuseline.lowering.rules.matmul import leave_to_tiles
from fuseline.lowering.rules.registry import lowers

aten = torch.ops.aten

# A transposed convolution is computed by phases unless they take so many times the useful multiplications.
# A single phase may go on to Winograd's algorithm.
MOST_WASTE, MOST_WASTE_IN_ONE_PHASE = 1.4, 3
MANY_CHANNELS = 64  # which repay the further passes over an image

_Axes = dict[Role, Sequence[Axis]]  # in their order


@dataclass(frozen=True)
class _Window:
    """How a filter moves along one dimension."""

    stride: int
    padding: int
    dilation: int

    def reached(self, position: Axis, tap: Axis) -> Index:
        return position.index * self.stride + tap.index * self.dilation - self.padding


@dataclass(frozen=True)
class _Patch:
    """What a window holds. Beyond the edges it counts as zero."""

    element: Value
    is_inside: Value


@lowers(aten.convolution.default)
def convolution(builder: Builder, x: Tensor, weight: Tensor, bias: Tensor | None, *_: object) -> Value:
    _, example, _, stride, padding, dilation, transposed, output_padding, groups = builder.example_args
    windows = _checked_windows(builder, x, weight, stride, padding, dilation)
    for window, extra in zip(windows, itertools.cycle(output_padding if transposed else ()), strict=False):
        if int(extra) >= max(window.stride, window.dilation):
            raise CannotLower("its output padding is too large")
    weight = _settled(weight, example) if transposed or int(groups) != 1 else weight
    product = (_spread if transposed else _gathered)(builder, x, weight, windows, int(groups), builder.axes)
    if bias is None:
        return product
    require_same_type(x, bias)
    builder.require_shape(bias.shape, builder.result.shape[1:2])
    return product + widen(bias.at(builder.axes[1:2]))


@lowers(aten.convolution_backward.default)
def gradients(
    builder: Builder, gradient: Tensor, x: Tensor, weight: Tensor, *_: object
) -> tuple[Tensor | None, ...]:
    """The gradients of the input, the weight and the bias."""
    _, _, example, _, stride, padding, dilation, transposed, _, groups, _ = builder.example_args
    if x.shape[0] == 0:  # each is a sum over no samples
        return None, None, None
    windows = _checked_windows(builder, x, weight, stride, padding, dilation)
    require_same_type(x, gradient)
    weight, groups = _settled(weight, example), int(groups)
    channels = weight.shape[1] * groups if transposed else weight.shape[0]
    builder.require_shape(gradient.shape[:2], (x.shape[0], channels))
    of_input = of_weight = of_bias = None
    if builder.results[0] is not None:
        backwards = _gathered if transposed else _spread
        of_input = Tensor(x.axes, backwards(builder, gradient, weight, windows, groups, x.axes))
    if builder.results[1] is not None:
        image, other = (gradient, x) if transposed else (x, gradient)
        of_weight = Tensor(weight.axes, _correlated(builder, image, other, windows, groups, weight.axes))
    if builder.results[2] is not None:
        channel, over = Axis("i0", channels), make_axes("over", gradient.shape[:1] + gradient.shape[2:])
        element = widen(gradient.at([over[0], channel, *over[1:]]))
        of_bias = Tensor((channel,), builder.reduce("add", element, over))
    return of_input, of_weight, of_bias


def _checked_windows(builder: Builder, x: Tensor, weight: Tensor, *settings: Sequence[int]) -> list[_Window]:
    """The windows for this call's strides, paddings and dilations, which Dynamo then guards on.

    Irregular arguments are left to PyTorch, which may refuse them.
    """
    if builder.device.type != "cpu":
        raise CannotLower("on a GPU, convolution is left to cuDNN")
    require_same_type(x, weight)
    if not x.dtype.is_floating_point:
        raise CannotLower(f"convolution of {x.dtype} is not supported")
    if x.is_empty or weight.is_empty:
        raise CannotLower("an operand is empty")
    if x.rank != weight.rank or not 3 <= x.rank <= 5:
        raise CannotLower("its shapes do not fit")
    dims = x.rank - 2
    if any(len(setting) not in (1, dims) for setting in settings):
        raise CannotLower("its strides, paddings or dilations do not fit")
    windows = [_Window(*(int(setting[dim % len(setting)]) for setting in settings)) for dim in range(dims)]
    if any(window.stride < 1 or window.padding < 0 or window.dilation < 1 for window in windows):
        raise CannotLower("its strides, paddings or dilations do not fit")
    leave_to_tiles(builder, x.dtype, sizes.product((x.shape[0], *x.shape[2:])), *weight.shape[:2])
    return windows


def _settled(weight: Tensor, example: torch.Tensor) -> Tensor:
    """The filters with this call's shape, which Dynamo then guards on: groups and phases divide it."""
    axes = make_axes("i", map(int, example.shape))
    return Tensor(axes, weight.at(axes))


def _gathered(
    builder: Builder, x: Tensor, weight: Tensor, windows: Sequence[_Window], groups: int, axes: Sequence[Axis]
) -> Value:
    """The element at `axes` of a convolution: each output gathers from a window of inputs."""
    sample, channel, *positions = axes
    group, source = Axis("group", groups), Axis("source", weight.shape[1])
    target = Axis("target", weight.shape[0] // groups)
    taps = make_axes("tap", weight.shape[2:])
    reached = list(map(_Window.reached, windows, positions, taps))
    patch = _patch_at(x, sample, _within(group, source), reached)
    factor = widen(weight.at([_within(group, target), source, *taps]))
    own: _Axes = {"sample": [sample], "group": [group], "position": positions, "target": [target]}
    over: _Axes = {"tap": taps, "source": [source]}
    return _summed(builder, patch, factor, own, over, channel, is_depthwise=source.extent == 1)


def _spread(
    builder: Builder, x: Tensor, weight: Tensor, windows: Sequence[_Window], groups: int, axes: Sequence[Axis]
) -> Value:
    """The element at `axes` of a transposed convolution: each input spreads over a window of outputs.

    Outputs a stride apart are reached by the same taps. So each such phase is a convolution of stride 1.
    """
    sample, channel, *positions = axes
    group, source = Axis("group", groups), Axis("source", weight.shape[0] // groups)
    target = Axis("target", weight.shape[1])
    dims = list(zip(itertools.count(), windows, weight.shape[2:], positions))
    choices = [_phases(*dim, are_cut=False) for dim in dims]
    waste = _waste(choices, (*x.shape[2:], *weight.shape[2:]))
    most = MOST_WASTE if any(window.stride > 1 for window in windows) else MOST_WASTE_IN_ONE_PHASE
    if waste > most and source.extent >= MANY_CHANNELS:
        return _overlapped(builder, x, weight, windows, group, axes)
    # Alone, a phase takes no extra step and may suit Winograd's algorithm. That pays if it has many channels.
    if (
        target.extent >= MANY_CHANNELS // 2
        and len(windows) > 1
        and all(window.stride == 2 for window in windows)
    ):
        choices = [_phases(*dim, are_cut=True) for dim in dims]
    result: Value = widen(const(0, x.dtype))
    for parts in itertools.product(*choices):
        patch = _patch_at(x, sample, _within(group, source), [part.reached for part in parts])
        factor = widen(weight.at([_within(group, source), target, *(part.filter_tap for part in parts)]))
        phases = [part.phase for part in parts if part.phase.extent != 1]
        steps = [part.step for part in parts]
        own: _Axes = {
            "sample": [sample],
            "group": [group],
            "phase": phases,
            "position": steps,
            "target": [target],
        }
        over: _Axes = {"tap": [part.tap for part in parts], "source": [source]}
        total = _summed(builder, patch, factor, own, over, channel, is_depthwise=source.extent == 1)
        moves = {axis: index for part in parts for axis, index in part.of_output.items()}
        guard = [index for part in parts for index in part.guard]
        result = where(inside(guard), at(total, list(moves), list(moves.values()), guard), result)
    return result


def _waste(choices: Sequence[Sequence["_Phases"]], pixels_and_taps: Sequence[Size]) -> float:
    """The phases' multiplications over the useful ones. The others meet the padding around a small image."""
    computed = sizes.product(
        sum(volume((part.phase, part.step, part.tap)) for part in dim) for dim in choices
    )
    useful = sizes.product(pixels_and_taps)
    return computed / useful if isinstance(computed, int) and isinstance(useful, int) else 1


def _overlapped(
    builder: Builder, x: Tensor, weight: Tensor, windows: Sequence[_Window], group: Axis, axes: Sequence[Axis]
) -> Value:
    """A transposed convolution as the products of each pixel with all taps, summed where they overlap."""
    sample, channel, *positions = axes
    source, targets = Axis("source", weight.shape[0] // group.extent), weight.shape[1]
    pixels, column = make_axes("pixel", x.shape[2:]), Axis("column", sizes.product(weight.shape[1:]))
    left = widen(x.at([sample, _within(group, source), *pixels]))
    right = widen(weight.at([_within(group, source), *unravel(column.index, weight.shape[1:])]))
    product = builder.contract(left, right, (group, sample, *pixels, column), source)
    over, reached, taps, guard = [], [], [], []
    for pixel, window, position, length in zip(pixels, windows, positions, weight.shape[2:], strict=True):
        shifted, reaching = (
            position.index + window.padding,
            (length - 1) * window.dilation // window.stride + 1,
        )
        over.append(Axis(f"over_{pixel.name}", min(reaching, pixel.extent)))
        reached.append(
            shifted // window.stride - over[-1].index if reaching < pixel.extent else over[-1].index
        )
        distance = shifted - reached[-1] * window.stride
        taps.append(distance // window.dilation)
        guard += [*range_guard(reached[-1], pixel.extent), *range_guard(taps[-1], length)]
        guard += [distance % window.dilation * -1]
    place = [
        channel.index // targets,
        *reached,
        row_major([channel.index % targets, *taps], weight.shape[1:]),
    ]
    term = at(product, [group, *pixels, column], place, guard)
    return builder.reduce("add", where(inside(guard), term, 0), over)


def _correlated(
    builder: Builder, x: Tensor, other: Tensor, windows: Sequence[_Window], groups: int, axes: Sequence[Axis]
) -> Value:
    """The element at `axes` of the sum of all windows of `x`, each times its element of `other`."""
    channel, source, *taps = axes
    group, target = Axis("group", groups), Axis("target", channel.extent // groups)
    sample, *positions = make_axes("over", other.shape[:1] + other.shape[2:])
    patch = _patch_at(x, sample, _within(group, source), list(map(_Window.reached, windows, positions, taps)))
    factor = widen(other.at([sample, _within(group, target), *positions]))
    own: _Axes = {"group": [group], "tap": taps, "source": [source], "target": [target]}
    over: _Axes = {"sample": [sample], "position": positions}
    return _summed(builder, patch, factor, own, over, channel, is_depthwise=source.extent == 1)


@dataclass(frozen=True)
class _Phases:
    """Along one dimension of a transposed convolution, the phases that are reached by equally many taps."""

    phase: Axis
    step: Axis  # counts the outputs of one phase
    tap: Axis
    reached: Index  # the input
    filter_tap: Index
    of_output: dict[Axis, Index]  # the phase and the step, where `guard` says that an output is among these
    guard: list[Index]


def _phases(dim: int, window: _Window, length: int, position: Axis, *, are_cut: bool) -> list[_Phases]:
    """Phases that stay together share their windows, but take one more step if they start a step apart."""
    stride, padding, dilation = window.stride, window.padding, window.dilation
    # Tap `phase + period * j` takes input i to output `stride * (i + gap * j) + dilation * phase - padding`.
    common = math.gcd(stride, dilation)
    period, gap = stride // common, dilation // common
    shifted = position.index + padding
    own_phase = (shifted // common * pow(gap, -1, period)) % period
    own_step = shifted // stride - own_phase * dilation // stride
    fewest, longer = divmod(length, period)
    found = []
    cut = padding % stride if are_cut and dilation == 1 else 0
    for first, end in itertools.pairwise(sorted({0, longer, cut, period})):
        taps = fewest + (first < longer)
        start = -((dilation * (end - 1) - padding) // stride)
        reach = sizes.normal(position.extent + padding - dilation * first - stride * start)
        if taps == 0 or sizes.at_most(reach, 0):
            continue
        phase, tap = Axis(f"phase{dim}", end - first), Axis(f"tap{dim}", taps)
        step = Axis(f"step{dim}", sizes.rounded_up_quotient(reach, stride))
        back = as_index(taps - 1) - tap.index  # so that inputs rise with the tap, as in a convolution
        reached, filter_tap = step.index + start - back * gap, phase.index + first + back * period
        of_output = {phase: own_phase - first, step: own_step - start}
        guard = [(shifted % common) * -1, own_phase - first, as_index(end - 1) - own_phase]
        found.append(_Phases(phase, step, tap, reached, filter_tap, of_output, guard))
    return found


def _summed(
    builder: Builder,
    patch: _Patch,
    factor: Value,
    own: _Axes,
    summed: _Axes,
    channel: Axis,
    *,
    is_depthwise: bool,
) -> Value:
    """The sum of the products, with `channel` in place of the group and the target."""
    (group,), (target,) = own["group"], own["target"]
    axes, over = (list(itertools.chain(*by_role.values())) for by_role in (own, summed))
    roles = [role for role, playing in (own | summed).items() for _ in playing]
    split = [channel.index // target.extent, channel.index % target.extent]
    if volume(over) == 1 or (is_depthwise and group.extent != 1):
        term = where(patch.is_inside, patch.element * factor, 0)
        return builder.reduce("add", at(term, [group, target], split), over)
    product = builder.contract(where(patch.is_inside, patch.element, 0), factor, axes, *over, roles=roles)
    return at(product, [group, target], split)


def _patch_at(x: Tensor, sample: Axis, channel: Index, position: Sequence[Index]) -> _Patch:
    ends = (as_index(extent - 1) - index for extent, index in zip(x.shape[2:], position, strict=True))
    guard = [*position, *ends]
    return _Patch(widen(x.at([sample, channel, *position], guard)), inside(guard))


def _within(group: Axis, channel: Axis) -> Index:
    return group.index * channel.extent + channel.index
