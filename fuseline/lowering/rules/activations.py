"""Activation functions, and the simplest of their gradients."""

import math
from functools import partial

import torch

from fuseline.ir.values import Value, op, where
from fuseline.lowering.rules import promotion

aten = torch.ops.aten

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


@activation(aten.gelu)
def gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        scale = math.sqrt(2 / math.pi)
        curve = op("tanh", x * op("muladd", x * x, 0.044715 * scale, scale))
    else:
        curve = op("erf", x * math.sqrt(0.5))
    return x * 0.5 * (1 + curve)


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
