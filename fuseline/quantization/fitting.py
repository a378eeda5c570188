"""Chooses the codes, steps and zeros that stand for a matrix. `groups.py` says what they mean."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from fuseline.quantization.groups import CHUNK

# The search for a 4-bit grid starts with each end of a group's range this many steps outside the grid.
_OVERHANGS = (-0.1, 0.25, 0.6)
_DAMPING = 0.01  # of the inputs' mean square: it keeps a compensation from relying on few samples
_COLUMNS = 64  # whose errors reach all later columns in one product
_TINY = torch.finfo(torch.float32).tiny


def fit(
    weight: Tensor, bits: int, size: int, moments: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Codes by row and padded column, steps and zeros by row and group, and each row's scale.

    With `moments`, the sum of the outer products of sample inputs, it keeps the layer's output for those.
    """
    padding = -weight.shape[1] % size
    importance = None
    if moments is not None:
        order, spread = _elimination(moments)
        importance = spread.diagonal()[order.argsort()] ** -2
        importance = F.pad(importance / importance.mean(), (0, padding))
    parts = [
        _nearest(F.pad(rows.float(), (0, padding)), bits, size, importance)
        for rows in weight.split(max(CHUNK // weight.shape[1], 1))
    ]
    codes, steps, zeros, scales = map(torch.cat, zip(*parts, strict=True))
    if moments is not None:
        grid = steps * scales[:, None], zeros * 2.0 ** (bits - 8)
        codes[:, order] = _compensated(weight[:, order], (order // size).tolist(), *grid, bits, spread)
    return codes, steps, zeros, scales


def _nearest(rows: Tensor, bits: int, size: int, importance: Tensor | None) -> tuple[Tensor, ...]:
    """What `fit` gives, with each weight at the nearest point of its group's grid."""
    top, unit = 2**bits - 1, 2.0 ** (bits - 8)
    peaks = rows.abs().amax(1, keepdim=True).clamp_min(2**16 * _TINY)
    # A group's members lie along the first dimension, so that its sums need no work across a vector.
    members = (rows / peaks).unflatten(1, (-1, size)).permute(2, 0, 1).contiguous()
    low, high = members.amin(0).clamp_max(0), members.amax(0).clamp_min(0)
    if bits == 8:  # it spares one step, so that rounding the zero clips nothing
        step, center = (high - low) / (top - 1), (high + low) / 2
    else:
        weights = None if importance is None else importance.view(-1, size).T[:, None].contiguous()
        step, center = _best_grid(members, low, high, top, weights)
    scales = step.amax(1, keepdim=True).clamp_min(_TINY) / 255
    steps = (step / scales).ceil() if bits == 8 else (step / scales).round().maximum(step.sign())
    step = (steps.clamp_(0, 255) * scales).clamp_min(_TINY)
    zeros = ((top / 2 - center / step) / unit).round().clamp(0, 255)
    codes = (members / step).add_(zeros * unit).round_().clamp_(0, top).byte()
    return codes.permute(1, 2, 0).flatten(1), steps.byte(), zeros.byte(), (scales * peaks)[:, 0]


def _best_grid(
    members: Tensor, low: Tensor, high: Tensor, top: int, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each group's step, and the middle of its grid. It tries several, each refitted by least squares."""
    weighted = members if weights is None else members * weights
    count = len(members) if weights is None else weights.sum(0).clamp_min(_TINY)
    total, codes, terms = weighted.sum(0), torch.empty_like(members), torch.empty_like(members)
    best = torch.stack([torch.zeros_like(low), (high - low) / top, (high + low) / 2])  # gain, step, middle

    def consider(step: Tensor, middle: Tensor) -> None:
        inverse = step.clamp_min(_TINY).reciprocal()
        zero = top / 2 - middle * inverse
        torch.addcmul(zero, members, inverse, out=codes).round_().clamp_(0, top)
        cross = torch.mul(codes, weighted, out=terms).sum(0)
        counted = codes if weights is None else torch.mul(codes, weights, out=terms)
        mean = counted.sum(0) / count
        scatter = (torch.mul(counted, codes, out=terms).sum(0) - count * mean * mean).clamp_min(0)
        covariance = cross - mean * total
        zero = (
            (mean - total / count * scatter / covariance).where(covariance * scatter > 0, zero).clamp(0, top)
        )
        along, square = cross - zero * total, scatter + count * (mean - zero) ** 2
        step = (along / square.clamp_min(_TINY)).clamp_min(0)
        found = torch.stack([step * along, step, (top / 2 - zero) * step])  # the gain is what the error loses
        best.copy_(found.where(found[0] > best[0], best))

    for below, above in itertools.product(_OVERHANGS, repeat=2):
        step = (high - low) / (top + below + above)
        consider(step, (high + low + (below - above) * step) / 2)
    consider(best[1], best[2])
    return best[1], best[2]


def _elimination(moments: Tensor) -> tuple[Tensor, Tensor]:
    """The columns with the largest inputs first, and the upper Cholesky factor of the inverse moments.

    Its row says how the later columns best make up for an error in one (Frantar et al., "GPTQ", 2022).
    """
    squares = moments.diagonal()
    order = squares.argsort(descending=True, stable=True)
    damped = moments[order][:, order].double() / squares.double().mean()
    for tries in itertools.count():  # rounding in the moments' sums may outweigh the damping
        damped.diagonal().add_(_DAMPING * 10**tries)
        # The factor of the reversed matrix, reversed, is the inverse of the wanted one.
        factor, has_failed = torch.linalg.cholesky_ex(damped.flip(0, 1))
        if not has_failed:
            break
    factor = factor.flip(0, 1).float()
    identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
    return order, torch.linalg.solve_triangular(factor, identity, upper=True).contiguous()


def _compensated(
    weight: Tensor, groups: list[int], steps: Tensor, zeros: Tensor, bits: int, spread: Tensor
) -> Tensor:
    """Rounds one column after another, and moves each error into the columns that are left."""
    columns = weight.T.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    steps, zeros = steps.T.clamp_min(_TINY).contiguous(), zeros.T.contiguous()
    codes, shares = torch.empty_like(columns, dtype=torch.uint8), spread / spread.diagonal()[:, None]
    for start in range(0, len(columns), _COLUMNS):
        end = min(start + _COLUMNS, len(columns))
        for at in range(start, end):  # a finished column holds its error
            column, step, zero = columns[at], steps[groups[at]], zeros[groups[at]]
            column.addmv_(columns[start:at].T, shares[start:at, at], alpha=-1)
            codes[at] = code = torch.addcdiv(zero, column, step).round_().clamp_(0, 2**bits - 1)
            column.addcmul_(code.sub_(zero), step, value=-1)
        columns[end:].addmm_(shares[start:end, end:].T, columns[start:end], alpha=-1)
    return codes.T
