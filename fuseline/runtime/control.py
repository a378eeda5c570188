"""Takes a plan's loops and branches in Python, where the native runner cannot do all of it.

That is so if a body has calls or Triton's kernels, or if someone stands around each kernel.
"""

import ctypes
from collections.abc import Callable, Sequence

from fuseline.plan.encoding import Encoder, Slot
from fuseline.plan.plan import Control, Loop
from fuseline.runtime.arguments import Frame, LinkedStep, Values

ROUND = 256  # steps of an open loop in one native call; even, so that the parity can start again

Test = Callable[[Values, Frame], bool]
_Body = tuple[Sequence[tuple[int, ...]], Sequence[LinkedStep]]  # the moves of its windows, and its steps


def in_python(
    control: Control, bodies: Sequence[_Body], is_true: Test | None, encoder: Encoder
) -> LinkedStep:
    if not isinstance(control, Loop):
        assert is_true is not None
        return lambda values, frame: _run(bodies[not is_true(values, frame)], values, frame)
    counter, parity, count = map(encoder.slot, (control.counter, control.parity, control.count))

    def loop(values: Values, frame: Frame) -> int:
        for step in range(frame[count]):
            if is_true and not is_true(values, frame):
                break
            frame[counter], frame[parity] = step, step % 2
            if faults := _run(bodies[0], values, frame):
                return faults
        return 0

    return loop


def in_rounds(run_round: LinkedStep, is_true: Test) -> LinkedStep:
    """Returns to Python now and then, so that Ctrl-C ends a loop that never would."""

    def loop(values: Values, frame: Frame) -> int:
        while is_true(values, frame):
            if faults := run_round(values, frame):
                return faults
        return 0

    return loop


def flag_in_arena(offset: int, values: Values, frame: Frame) -> bool:
    return ctypes.c_bool.from_address(frame[Slot.ARENA] + frame[offset]).value


def _run(body: _Body, values: Values, frame: Frame) -> int:
    moves, steps = body
    for offset, start, index, stride in moves:
        frame[offset] = frame[start] + frame[index] * frame[stride]
    for step in steps:
        if faults := step(values, frame):
            return faults
    return 0
