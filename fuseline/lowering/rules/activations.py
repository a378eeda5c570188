"""Activation functions, and the gradients of the commonest."""

import math
from functools import partial

import torch

from fuseline.ir.values import Value, op, where
from fuseline.lowering.rules import promotion

aten = torch.ops.aten

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715

activation = partial(promotion.elementwise, scalars="wide")

activation(aten.relu)(lambda x: where(x < 0, 0, x))
activation(aten.sigmoid)(lambda x: 1 / (1 + op("exp", -x)))
activation(aten.silu)(lambda x: x / (1 + op("exp", -x)))
activation(aten.mish)(lambda x: x * op("tanh", op("log1p", op("exp", x))))
activation(aten.leaky_relu)(lambda x, slope=0.01: where(x > 0, x, x * slope))
activation(aten.threshold)(lambda x, threshold, value: where(x <= threshold, value, x))
activation(aten.hardsigmoid)(lambda x: _ramp(x) / 6)
activation(aten.hardswish)(lambda x: x * _ramp(x) / 6)

activation(aten.threshold_backward)(lambda grad, x, threshold: where(x <= threshold, 0, grad))
activation(aten.sigmoid_backward)(lambda grad, y: grad * (1 - y) * y)
activation(aten.tanh_backward)(lambda grad, y: grad * (1 - y * y))
activation(aten.leaky_relu_backward)(lambda grad, x, slope, is_result: where(x > 0, grad, grad * slope))

# At a NaN, eager's vector loop and the scalar loop that finishes a tensor disagree. These follow the first.
activation(aten.hardtanh_backward)(lambda grad, x, low, high: where((x > low) & (x < high), grad, 0))
activation(aten.hardshrink_backward, aten.softshrink_backward)(
    lambda grad, x, width: where((x < -width) | (x > width), grad, 0)
)
activation(aten.hardswish_backward)(
    lambda grad, x: where(x <= -3, 0, where(x >= 3, grad, grad * (x / 3 + 0.5)))
)


@activation(aten.elu_backward)
def elu_gradient(
    grad: Value, alpha: Value, scale: Value, input_scale: Value, is_result: Value, x: Value
) -> Value:
    if promotion.is_constant(is_result, 1):
        return where(x > 0, grad * scale, grad * input_scale * (x + alpha * scale))
    return where(x > 0, grad * scale, grad * input_scale * (alpha * scale) * op("exp", x * input_scale))


@activation(aten.silu_backward)
def silu_gradient(grad: Value, x: Value) -> Value:
    gate = 1 / (1 + op("exp", -x))
    return grad * gate * (1 + x * (1 - gate))


@activation(aten.gelu)
def gelu(x: Value, approximate: str = "none") -> Value:
    return x * 0.5 * (1 + _gelu_curve(x, approximate))


@activation(aten.gelu_backward)
def gelu_gradient(grad: Value, x: Value, approximate: str = "none") -> Value:
    curve = _gelu_curve(x, approximate)
    if approximate == "tanh":
        slope = (1 - curve * curve) * op("muladd", x * x, 3 * _GELU_CUBIC * _GELU_SCALE, _GELU_SCALE)
    else:
        slope = op("exp", x * x * -0.5) * _GELU_SCALE
    return grad * 0.5 * op("muladd", x, slope, 1 + curve)


def _gelu_curve(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return op("tanh", x * op("muladd", x * x, _GELU_CUBIC * _GELU_SCALE, _GELU_SCALE))
    return op("erf", x * math.sqrt(0.5))


@activation(aten.elu)
def elu(
    x: Value, alpha: Value | float = 1, scale: Value | float = 1, input_scale: Value | float = 1
) -> Value:
    return where(x > 0, x * scale, op("expm1", x * input_scale) * (alpha * scale))


@activation(aten.softplus)
def softplus(x: Value, beta: Value | float = 1, threshold: Value | float = 20) -> Value:
    return where(x * beta > threshold, x, op("log1p", op("exp", x * beta)) / beta)


def _ramp(x: Value) -> Value:
    return op("minimum", op("maximum", x + 3, 0), 6)
