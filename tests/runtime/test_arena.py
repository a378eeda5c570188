"""What a backward pass gives back of the forward pass's arena."""

import ctypes

from fuseline.runtime.arena import HUGE_PAGE, NOT_SHED, Arena


def test_only_what_lies_far_past_the_need_is_shed():
    arena = Arena(NOT_SHED + 2 * HUGE_PAGE)
    kept, shed = (ctypes.c_uint8.from_address(arena.address + NOT_SHED + HUGE_PAGE + at) for at in (-1, 0))
    kept.value = shed.value = 7
    arena.shed(100)
    assert (kept.value, shed.value) == (7, 0)
