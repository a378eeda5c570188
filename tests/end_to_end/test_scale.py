"""Very long graphs, and tensors past 2**31 elements."""

import cProfile
import pstats

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, check, check_interpreted, lowered, sample
from torch import fx

import fuseline
from fuseline.compiler import pipeline
from fuseline.ir.printer import body_text
from fuseline.runtime import host

aten = torch.ops.aten


def chain(op, x, w, steps):
    for step in range(steps // 2):
        x = op(aten.add.Tensor, op(aten.tanh.default, x), step % 3 / 4)
    return [x]


def layers(op, x, w, steps):
    for _ in range(steps // 5):
        hidden = op(aten.tanh.default, op(aten.mm.default, x, w))
        x = op(aten.add.Tensor, x, op(aten.sub.Tensor, hidden, op(aten.amax.default, hidden, [1], True)))
    return [x]


def fan(op, x, w, steps):
    """Each step reads the same input, and all are summed at the end."""
    first, *rest = (op(aten.mul.Tensor, x, step) for step in range(steps // 2))
    for other in rest:
        first = op(aten.add.Tensor, first, other)
    return [first, *rest[::10]]


def updates(op, x, w, steps):
    for step in range(steps // 3):
        row = op(aten.sin.default, op(aten.select.int, x, 0, step % 8))
        x = op(aten.select_scatter.default, x, row, 0, (step + 1) % 8)
    return [x]


def calls_to_compile(shape, steps):
    """Counts the Python calls that lowering, fusion and code generation make."""
    graph = fx.Graph()

    def op(target, *args):
        node = graph.call_function(target, args)
        node.meta["val"] = target(*fx.node.map_arg(args, lambda operand: operand.meta["val"]))
        return node

    x, w = graph.placeholder("x"), graph.placeholder("w")
    x.meta["val"], w.meta["val"] = sample(8, 16), sample(16, 16)
    graph.output(shape(op, x, w, steps))
    with cProfile.Profile(builtins=False) as profile:
        pipeline.compile_graph(graph, {}, frozenset(), host.target("triton"), pipeline.Role())
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("steps", [100, pytest.param(500, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("shape", [chain, layers, fan, updates])
def test_work_grows_as_the_graph_does(shape, steps):
    assert calls_to_compile(shape, 10 * steps) < 13 * calls_to_compile(shape, steps)


@pytest.mark.sweep
def test_five_thousand_ops_need_no_deep_recursion():
    def call(target, *args):
        return target(*args)

    def deep(x, w):
        return layers(call, x, w, 2500)[0] / 500, chain(call, x, w, 2500)

    check(deep, sample(8, 16), sample(16, 16) / 4000)


def shuffled(x):
    return x.view(2, 3, 20, 4, 4).transpose(1, 2).reshape(2, 60, 4, 4)


# Each step repeats the indices, or the loads, of the step before it.
MOVES = {
    "views": lambda x, step: shuffled(x),
    "shuffles": lambda x, step: shuffled(x).relu(),
    "transposes": lambda x, step: x.reshape((15, 64, 5, 48)[step % 4], -1).t().reshape(x.shape) + 1,
    "rolls": lambda x, step: x.roll(7 + step).transpose(2, 3).contiguous(),
    "cats": lambda x, step: torch.cat([x[:, step + 1 :], x[:, : step + 1]], 1),
    "pads": lambda x, step: shuffled(F.pad(x, (0, 0, 0, 0, 1, 0))[:, :60].flip(1)),
    "mirrors": lambda x, step: F.pad(x, (1, 0, 1, 0), "reflect")[..., :4, :4],
}
# All but the first make some pass look back through the whole chain.
USES = {
    "result": lambda chain, x: chain(x),
    "positions": lambda chain, x: chain(torch.arange(1920).view(x.shape)),
    "operand": lambda chain, x: chain(x).reshape(48, 40) @ x.view(40, 48),
    "scores": lambda chain, x: (
        chain((x.view(48, 40) @ x.view(48, 40)[:40].t()).view(x.shape)).reshape(48, 40).softmax(-1)
        @ x.view(40, 48)
    ),
    "codes": lambda chain, x: chain(x).clamp(-9, 9).to(torch.int8),
    "int8 operand": lambda chain, x: (
        chain(x.to(torch.int8) * 0.5).reshape(48, 40) @ (x.view(40, 48).to(torch.int8) * 2.0)
    ),
}


def moving(move, use, steps):
    def chain(x):
        for step in range(steps):
            x = MOVES[move](x, step)
        return x

    return lambda x: USES[use](chain, x)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("move", MOVES)
def test_code_grows_as_a_chain_of_moves_does(move, use):
    x, steps = sample(2, 60, 4, 4).round(), 24
    _, schedule = lowered(moving(move, use, steps), x)
    assert sum(len(body_text("", kernel.body)) for kernel in schedule.steps) < 800 * steps
    check_interpreted(moving(move, use, steps // 2), x)


@pytest.mark.parametrize("move", ["views", "shuffles", "rolls"])
def test_a_long_chain_of_moves(check, move):
    check(moving(move, "result", 12), sample(2, 60, 4, 4), exact=True)


def test_deeply_nested_remainders():
    def scrambled(x):
        for step in range(40):
            x = x[: 50 - step].repeat(3)[step % 7 :: 2]
        return x

    check_interpreted(scrambled, sample(50))


LONG = 2**31 + 37


@pytest.mark.sweep
@pytest.mark.parametrize("dynamic", [False, True])
def test_past_two_to_the_31_elements(dynamic):
    def far(x, ids):
        y = x + 1
        return y, y.argmax(), y.sum(), x[ids], x[37:].view(2**11, -1).amax(1)[-2:], x.flip(0)[:3] + 0

    x = torch.zeros(LONG, dtype=torch.uint8)
    x[-2], x[2**31 - 1] = 7, 3
    y, *rest = fuseline.compile(far, strict=True, dynamic=dynamic)(x, torch.tensor([LONG - 2, -38]))
    assert y[-39:].tolist() == [1, 4, *[1] * 35, 8, 1]
    assert [tensor.tolist() for tensor in rest] == [LONG - 2, LONG + 10, [7, 3], [0, 7], [0, 7, 0]]


@pytest.mark.sweep
def test_positions_past_two_to_the_31_that_no_memory_backs():
    def last_true(rows, columns):
        both = rows[:, None] & columns
        return both.sum(), both.to(torch.uint8).argmax()

    rows, columns = torch.zeros(2**16 + 3, dtype=torch.bool), torch.zeros(2**15 + 1, dtype=torch.bool)
    rows[-1] = columns[-2:] = True
    expected = torch.tensor(2), torch.tensor(len(rows) * len(columns) - 2)
    assert_same(fuseline.compile(last_true, strict=True)(rows, columns), expected)
