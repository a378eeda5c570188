"""Seeded random programs: views, broadcasts, reductions, matmuls and mutation, wired into a graph."""

import random

import torch
import torch.nn.functional as F
from harness import layouts, sample

EXTENTS = (1, 2, 3, 4, 6, 8, 16, 17, 18, 32, 35)


def _dim(draw, x):
    return draw.randrange(x.dim())


def _unary(draw, x, y):
    fn = draw.choice([torch.tanh, torch.sin, torch.neg, torch.abs, F.gelu, torch.sigmoid, torch.clone])
    return lambda x, y: fn(x)


def _binary(draw, x, y):
    fn = draw.choice([torch.add, torch.mul, torch.sub, torch.maximum])
    if x.numel() == y.numel() and draw.random() < 0.7:
        return lambda x, y: fn(x, y.reshape(x.shape))
    return lambda x, y: fn(x, y)


def _widths(draw, x, y):
    return lambda x, y: (x.double() * torch.arange(x.shape[-1]) / 16).float()


def _permute(draw, x, y):
    order = draw.sample(range(x.dim()), x.dim())
    return (
        (lambda x, y: x.permute(order).contiguous()) if draw.random() < 0.3 else lambda x, y: x.permute(order)
    )


def _reshape(draw, x, y):
    dim, parts = _dim(draw, x), draw.choice([2, 3, 4])
    return draw.choice([lambda x, y: x.flatten(dim, dim + 1), lambda x, y: x.unflatten(dim, (parts, -1))])


def _slice(draw, x, y):
    index = (slice(None),) * _dim(draw, x) + (
        draw.choice([0, -1, None, slice(1, None), slice(None, -1), slice(None, None, 2), slice(1, 3)]),
    )
    return lambda x, y: x[index]


def _move(draw, x, y):
    dim, before = _dim(draw, x), draw.randint(-1, 3)
    return draw.choice(
        [
            lambda x, y: x.flip(dim),
            lambda x, y: x.roll(before, dim),
            lambda x, y: torch.cat([x, y], dim),
            lambda x, y: torch.cat([x.tanh(), x], dim),
            lambda x, y: F.pad(x, (before, 2), value=0.5),
            lambda x, y: x.unsqueeze(dim).expand(*x.shape[:dim], 3, *x.shape[dim:]),
        ]
    )


def _reduce(draw, x, y):
    dims = draw.sample(range(x.dim()), draw.randint(1, min(2, x.dim())))
    fn, keep = draw.choice([torch.mean, torch.amax]), draw.random() < 0.6
    return draw.choice([lambda x, y: fn(x, dims, keep), lambda x, y: x - fn(x, dims, True)])


def _normalize(draw, x, y):
    dim = _dim(draw, x)
    return draw.choice(
        [
            lambda x, y: x.softmax(dim),
            lambda x, y: F.layer_norm(x, x.shape[-1:], eps=0.1),
            lambda x, y: x.cumsum(dim) / x.shape[dim],
        ]
    )


def _matmul(draw, x, y):
    if y.dim() < 2:
        raise ValueError("not a matrix")
    return draw.choice([lambda x, y: x @ y / x.shape[-1], lambda x, y: x @ y.mT / x.shape[-1]])


def _lookup(draw, x, y):
    dim = _dim(draw, x)

    def rows(x):
        return torch.arange(x.shape[dim]) * 5 % x.shape[dim]

    return draw.choice([lambda x, y: x.index_select(dim, rows(x)), lambda x, y: x.index_add(dim, rows(x), y)])


def _mutate(draw, x, y):
    if 0 in x.stride():
        raise ValueError("its elements overlap")
    return draw.choice(
        [lambda x, y: x.mul_(0.5), lambda x, y: x.add_(y.clone()), lambda x, y: x[-1].fill_(0.25)]
    )


STEPS = (
    _unary,
    *[_binary] * 4,
    _widths,
    _permute,
    _reshape,
    _slice,
    _move,
    _reduce,
    _reduce,
    _normalize,
    _matmul,
    _lookup,
    _mutate,
)


def random_program(seed):
    """A function and its inputs."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    shape = draw.choices(EXTENTS, k=draw.randint(2, 3))
    inputs = [sample(*shape), sample(*shape), sample(*shape[1:])]
    inputs = [draw.choice([x, x, *layouts(x)]) for x in inputs]
    steps, length = [], draw.randint(4, 14)

    def run(*values):
        values = list(values)
        for step, first, second in steps:
            values.append(step(values[first], values[second]))
        return values

    while len(steps) < length:
        values = run(*(x.clone() for x in inputs))
        first, second = (
            len(values) - 1 - min(int(draw.expovariate(0.5)), len(values) - 1),
            draw.randrange(len(values)),
        )
        try:
            step = draw.choice(STEPS)(draw, values[first], values[second])
            result = step(values[first], values[second])
        except (RuntimeError, IndexError, ValueError):
            continue
        if 0 < result.numel() < 100_000 and result.dim() <= 5:
            steps.append((step, first, second))
    outputs = [-1, *draw.sample(range(3, length + 2), 2)]

    def program(*given):
        values = run(*given)
        return [values[at] for at in outputs]

    return program, inputs
