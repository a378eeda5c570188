"""Equal layers, and the steps of an unrolled loop, run the same code."""

import torch
from harness import sample

from fuseline.lowering.schedule.sharing import FEWEST_STEPS


def count_bodies(report):
    return len({kernel.ir.partition("(")[2] for kernel in report.kernels})


def recurrence(x, weight, state):
    for step in x:
        state = torch.tanh((step + state) @ weight).softmax(-1)
    return state


def test_kernels_that_differ_in_their_symbols_are_one(check):
    def function(a, b):
        return a.softmax(-1), b.softmax(-1)

    more = [(sample(9, 3), sample(2, 131))]
    report = check(function, sample(5, 17), sample(7, 19), more=more, dynamic=True, kernels=2)
    assert count_bodies(report) == 1


def test_more_steps_need_no_more_code(check):
    weight, state = sample(17, 17), sample(4, 17)
    few, many = (check(recurrence, sample(steps, 4, 17), weight, state) for steps in (FEWEST_STEPS + 2, 11))
    assert len(many.kernels) > len(few.kernels) and count_bodies(many) == count_bodies(few)


def test_steps_at_odd_offsets_with_symbolic_sizes(check):
    def function(x, state):
        for step in range(2 * FEWEST_STEPS):
            state = (x[:, 3 * step : 3 * step + 5] - x[:, 3 * step + 1 : 3 * step + 6] + state).cumsum(0)
            state = state.softmax(1)
        return state

    check(function, sample(4, 31), sample(4, 5), more=[(sample(7, 37), sample(7, 5))])


def test_steps_that_write_their_own_rows(check):
    def function(rows, state):
        for step in range(len(rows)):
            state = (state.flip(0) + rows[step]).softmax(0)
            rows[step] = state
        return state

    check(function, sample(2 * FEWEST_STEPS, 12), sample(12))
