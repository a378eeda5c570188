"""A plan is data, and the native runner computes its sizes as Python would."""

import dataclasses
import itertools
import json
from array import array

import pytest
import torch
from harness import assert_same, lowered, sample

from fuseline.compiler.programs import to_program
from fuseline.plan.encoding import Encoder
from fuseline.plan.expressions import Operation, apply, evaluate
from fuseline.plan.plan import Arena, Plan
from fuseline.plan.printer import plan_text
from fuseline.runtime import host, launch, sizes
from fuseline.runtime.arena import ArenaPool

A, B = (Operation("value", (name,)) for name in "ab")
BINARY = ("add", "mul", "floordiv", "ceil_div", "mod", "max", "min", "lt", "le", "eq", "ne", "ge", "gt")
SCALED = apply("mul", A, apply("truediv", B, 4))
NUMBERS = (-(2**63), -7, -2, 0, 1, 2, 6, 2**40 + 1, 2**63 - 1, 2**70)


@pytest.mark.parametrize(
    "size",
    [
        *(apply(name, A, B) for name in (*BINARY, "and_", "or_")),
        *(apply(name, SCALED) for name in ("trunc", "floor", "ceil", "round")),
        apply("floor", apply("add", apply("sqrt", apply("mul", A, A)), 0.5)),
        apply("add", apply("mul", A, 2), apply("trunc", apply("mul", A, 2.0))),
    ],
    ids=str,
)
def test_sizes_are_pythons(size, monkeypatch):
    plan = Plan((), {}, {}, frozenset(), (), (), arena=Arena("cpu", 0, {}))
    slot = (encoder := Encoder(plan)).slot(size)
    exactly, handed_back = sizes._compute_exactly, []
    monkeypatch.setattr(
        sizes, "_compute_exactly", lambda *args: handed_back.append(args[3]) or exactly(*args)
    )
    compute = sizes.size_computer(plan, encoder, {"a": 0, "b": 1})
    for a, b in itertools.product(NUMBERS, repeat=2):
        try:
            expected = evaluate(size, {"a": a, "b": b})
        except ZeroDivisionError:
            with pytest.raises(ZeroDivisionError):
                compute([a, b], array("q", encoder.frame))
        else:
            assert compute([a, b], array("q", encoder.frame))[slot] == expected, (a, b)
    assert [-7, 2] not in handed_back


def program_with_a_call():
    def fn(x, w):
        return torch.linalg.vector_norm((x @ w).relu() @ w, dim=1)[1:], torch.fft.rfft(x).abs()

    return fn, to_program(lowered(fn, sample(9, 16), sample(16, 16), symbolic=True)[1], host.target())


def test_a_plan_holds_no_python_and_serves_any_size():
    fn, program = program_with_a_call()
    text = json.dumps(dataclasses.asdict(program.plan), default=sorted)
    assert "aten._fft_r2c.default" in text
    run = launch.load(program, ArenaPool())
    for rows, columns in ((9, 16), (300, 20)):
        x, w = sample(rows, columns), sample(columns, columns) / 4
        assert_same(run(x, w), fn(x, w))


def test_a_plan_can_be_read():
    lines = [line.strip() for line in plan_text(program_with_a_call()[1].plan).splitlines()]
    for start in ("plan(", "s0 = size(", "arena of ", "allocate ", "run in parallel if (", "return view("):
        assert any(line.startswith(start) for line in lines), start
