"""Ops on complex numbers, as ops on their real and imaginary parts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, where

aten = torch.ops.aten


class Parts(NamedTuple):
    real: Any
    imag: Any


Formula = Callable[..., Parts | Tensor]

# These only move or add elements, so they apply to each part by itself.
PARTWISE = frozenset(
    getattr(aten, name)
    for name in (
        *("clone", "lift_fresh_copy", "_to_copy", "copy", "neg", "where", "masked_fill", "fill", "zero"),
        *("empty", "empty_like", "new_empty", "new_empty_strided", "zeros", "zeros_like", "new_zeros"),
        *("full", "full_like", "new_full", "scalar_tensor", "view_copy", "sum", "mean", "cumsum", "trace"),
        *("cat", "stack", "flip", "roll", "repeat", "tril", "triu", "diag_embed", "constant_pad_nd"),
        *("index", "index_select", "gather", "take", "index_put", "index_copy", "scatter_add"),
        *("diagonal_copy", "unfold_backward"),
        *(f"{view}_{use}" for view in ("select", "slice", "diagonal") for use in ("scatter", "backward")),
        *(
            f"{edge}_pad{rank}d{use}"
            for edge in ("reflection", "replication")
            for rank in (1, 2, 3)
            for use in ("", "_backward")
        ),
    )
)
REAL = frozenset((aten.ones, aten.ones_like, aten.new_ones, aten.eye))  # their imaginary part is zero

# The arguments that are numbers of the op's own type, by their names in the schemas.
NUMBERS = frozenset(
    (
        *("self", "other", "src", "source", "tensors", "tensor1", "tensor2", "tensor", "grad_output"),
        *("value", "values", "fill_value", "s", "alpha", "beta", "exponent", "output"),
        *("end", "weight", "grad_in", "mat", "mat1", "mat2", "batch1", "batch2", "vec"),
    )
)


def _constant(like: Parts, number: complex) -> Parts:
    return Parts(*(torch.full_like(like.real, part) for part in (number.real, number.imag)))


def _where(condition: Tensor, then: Parts, otherwise: Parts) -> Parts:
    return Parts(*(where(condition, *parts) for parts in zip(then, otherwise, strict=True)))


def _add(a: Parts, b: Parts, alpha: Parts | None = None, combine: Callable[..., Tensor] = torch.add) -> Parts:
    return Parts(*map(combine, a, _multiply(alpha, b) if alpha else b))


_subtract = partial(_add, combine=torch.sub)


def _multiply(a: Parts, b: Parts, product: Callable[..., Tensor] = torch.mul) -> Parts:
    real = product(a.real, b.real) - product(a.imag, b.imag)
    return Parts(real, product(a.real, b.imag) + product(a.imag, b.real))


def _divide(a: Parts, b: Parts) -> Parts:
    """Smith's method, which squares nothing and so does not overflow."""
    is_flat = b.real.abs() >= b.imag.abs()
    major, minor = _where(is_flat, b, Parts(b.imag, b.real))
    first, second = _where(is_flat, a, Parts(a.imag, a.real))
    ratio = where(minor == 0, minor * major.sign(), minor / major)
    scale = 1 / where(major == 0, 0, major + minor * ratio)
    imag = (second - first * ratio) * scale
    return Parts((first + second * ratio) * scale, where(is_flat, imag, -imag))


def _reciprocal(z: Parts) -> Parts:
    return _divide(_constant(z, 1), z)


def _conjugate(z: Parts) -> Parts:
    return Parts(z.real, -z.imag)


def _size(z: Parts) -> Tensor:
    return torch.hypot(*z)


def _angle(z: Parts) -> Tensor:
    return torch.atan2(z.imag, z.real)


def _sign(z: Parts) -> Parts:
    size = _size(z)
    return Parts(*(where(size == 0, 0, part / size) for part in z))


def _scaled(scale: Tensor, factor: Tensor) -> Tensor:
    """A product in which a zero factor is exact, so that it stays zero beside an overflow."""
    return where(factor == 0, factor * torch.copysign(torch.ones_like(scale), scale), scale * factor)


def _exp(z: Parts) -> Parts:
    # The root of the scale is applied twice, as the scale itself may overflow where a part does not.
    root, turn = (z.real / 2).exp(), where(z.real == -math.inf, z.imag.nan_to_num(0, 0, 0), z.imag)
    real = where((z.real == math.inf) & ~turn.isfinite(), math.inf, root * turn.cos() * root)
    return Parts(real, _scaled(root, _scaled(root, turn.sin())))


def _expm1(z: Parts) -> Parts:
    real = z.real.expm1() * z.imag.cos() - 2 * (z.imag / 2).sin().square()
    return Parts(real, z.real.exp() * z.imag.sin())


def _scaled_size(z: Parts) -> tuple[Tensor, Tensor]:
    """A power of two, and the size times its square. That neither overflows nor is subnormal."""
    limits, major = torch.finfo(z.real.dtype), torch.maximum(z.real.abs(), z.imag.abs())
    root = where(major > limits.max / 4, 0.5, torch.ones_like(major))
    root = where(major < limits.tiny * 4, 1 / limits.eps, root)
    return root, _size(Parts(*(part * root.square() for part in z)))


def _log(z: Parts) -> Parts:
    major, minor = torch.maximum(z.real.abs(), z.imag.abs()), torch.minimum(z.real.abs(), z.imag.abs())
    near_one = ((major - 1) * (major + 1) + minor * minor).log1p() / 2
    root, size = _scaled_size(z)
    shift = where(root > 1, -math.log2(torch.finfo(size.dtype).eps), where(root < 1, -1, root - 1))
    far = size.log() - shift * math.log(4)
    return Parts(where((major > 0.5) & (major < 2), near_one, far), _angle(z))


def _sqrt(z: Parts) -> Parts:
    root, size = _scaled_size(z)
    major = (size / 2 + z.real.abs() * root.square() / 2).sqrt() / root
    major = where(z.imag.isinf(), math.inf, major)
    minor = where(major == 0, 0, where(z.imag.isinf(), math.inf, z.imag.abs() / (2 * major)))
    real, imag = _where(z.real >= 0, Parts(major, minor), Parts(minor, major))
    return Parts(real, torch.copysign(imag, z.imag))


def _power(z: Parts, exponent: Parts) -> Parts:
    return _exp(_multiply(exponent, _log(z)))


def _hyperbolic(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """sinh and cosh, and a factor of both that is left out, as they may overflow where a part does not."""
    rest = where(x.abs() > 40, x / 2, x)
    return rest.sinh(), rest.cosh(), where(x.abs() > 40, 2 * rest.cosh(), 1)


def _sinh(z: Parts) -> Parts:
    sinh, cosh, factor = _hyperbolic(z.real)
    return Parts(_scaled(z.imag.cos(), sinh) * factor, _scaled(factor, _scaled(cosh, z.imag.sin())))


def _cosh(z: Parts) -> Parts:
    sinh, cosh, factor = _hyperbolic(z.real)
    return Parts(cosh * z.imag.cos() * factor, _scaled(factor, _scaled(sinh, z.imag.sin())))


def _tanh(z: Parts) -> Parts:
    sinh, cos = z.real.sinh(), z.imag.cos()
    divisor = sinh * sinh + cos * cos
    real = where(z.real.abs() > 20, z.real.sign(), sinh * z.real.cosh() / divisor)
    return Parts(real, z.imag.sin() * cos / divisor)


def _turned(z: Parts, quarters: int) -> Parts:
    """The number times i, or times -i."""
    return Parts(-z.imag, z.real) if quarters > 0 else Parts(z.imag, -z.real)


def _sigmoid(z: Parts) -> Parts:
    real, imag = _exp(Parts(-z.real, -z.imag))
    return _reciprocal(Parts(1 + real, imag))


def _log1p(z: Parts) -> Parts:
    real, angle = _log(Parts(1 + z.real, z.imag))
    near_zero = (z.real * (2 + z.real) + z.imag * z.imag).log1p() / 2
    return Parts(where(_size(z) < 0.5, near_zero, real), angle)


def _variance(z: Parts, *args: Any, **kwargs: Any) -> Tensor:
    return aten.var.correction(z.real, *args, **kwargs) + aten.var.correction(z.imag, *args, **kwargs)


def _index_add(x: Parts, dim: int, index: Tensor, source: Parts, alpha: Parts | None = None) -> Parts:
    terms = _multiply(alpha, source) if alpha else source
    return Parts(*(base.index_add(dim, index, term) for base, term in zip(x, terms, strict=True)))


def _added_product(
    product: Callable[..., Tensor],
    x: Parts,
    a: Parts,
    b: Parts,
    beta: Parts | None = None,
    alpha: Parts | None = None,
) -> Parts:
    if beta:  # zero hides a NaN
        x = _where((beta.real == 0) & (beta.imag == 0), _constant(x, 0), _multiply(beta, x))
    return _add(x, _multiply(a, b, product), alpha)


# Eager's own formulas for these exponents, which are constants.
POWERS: dict[complex, Formula] = {
    0: lambda z: _constant(z, 1),
    1: lambda z: z,
    2: lambda z: _multiply(z, z),
    3: lambda z: _multiply(_multiply(z, z), z),
    0.5: _sqrt,
    -0.5: lambda z: _reciprocal(_sqrt(z)),
    -1: _reciprocal,
    -2: lambda z: _reciprocal(_multiply(z, z)),
}

FORMULAS: dict[Any, Formula] = {
    aten.complex: Parts,
    aten.polar: lambda size, angle: Parts(size * angle.cos(), size * angle.sin()),
    aten.add: _add,
    aten.sub: _subtract,
    aten.rsub: lambda a, b, alpha=None: _subtract(b, a, alpha),
    aten.mul: _multiply,
    aten.div: lambda a, b, rounding_mode=None: _divide(a, b),
    aten.addcmul: lambda x, a, b, value=None: _add(x, _multiply(a, b), value),
    aten.addcdiv: lambda x, a, b, value=None: _add(x, _divide(a, b), value),
    aten.lerp: lambda start, end, weight: _add(start, _subtract(end, start), weight),
    aten.reciprocal: _reciprocal,
    aten._conj_physical: _conjugate,
    aten.abs: _size,
    aten.angle: _angle,
    aten.sgn: _sign,
    aten.exp: _exp,
    aten.expm1: _expm1,
    aten.log: _log,
    aten.log1p: _log1p,
    aten.log2: lambda z: Parts(*(part / math.log(2) for part in _log(z))),
    aten.log10: lambda z: Parts(*(part / math.log(10) for part in _log(z))),
    aten.sqrt: _sqrt,
    aten.rsqrt: POWERS[-0.5],
    aten.pow: _power,
    aten.sinh: _sinh,
    aten.cosh: _cosh,
    aten.tanh: _tanh,
    aten.sin: lambda z: _turned(_sinh(_turned(z, 1)), -1),
    aten.cos: lambda z: _cosh(_turned(z, 1)),
    aten.tan: lambda z: _turned(_tanh(_turned(z, 1)), -1),
    aten.sigmoid: _sigmoid,
    aten.tanh_backward: lambda grad, y: _multiply(
        grad, _conjugate(_subtract(_constant(y, 1), _multiply(y, y)))
    ),
    aten.sigmoid_backward: lambda grad, y: _multiply(
        grad, _conjugate(_multiply(_subtract(_constant(y, 1), y), y))
    ),
    aten.eq: lambda a, b: (a.real == b.real) & (a.imag == b.imag),
    aten.ne: lambda a, b: (a.real != b.real) | (a.imag != b.imag),
    aten.isnan: lambda z: z.real.isnan() | z.imag.isnan(),
    aten.isinf: lambda z: z.real.isinf() | z.imag.isinf(),
    aten.linalg_vector_norm: lambda z, *args, dtype=None: torch.linalg.vector_norm(_size(z), *args),
    **{product: partial(_multiply, product=product) for product in (aten.mm, aten.bmm, aten.mv, aten.dot)},
    aten.vdot: lambda a, b: _multiply(_conjugate(a), b, torch.dot),
    aten.addmm: partial(_added_product, torch.mm),
    aten.addmv: partial(_added_product, torch.mv),
    aten.baddbmm: partial(_added_product, torch.bmm),
    aten.index_add: _index_add,
    aten.var: _variance,
    aten.std: lambda *args, **kwargs: _variance(*args, **kwargs).sqrt(),
}
