"""Running a program kernel by kernel."""

import pytest
import torch
from harness import assert_same, lowered

from fuseline.compiler import pipeline
from fuseline.runtime import host, launch
from fuseline.runtime.arena import ArenaPool


@pytest.mark.parametrize("target", ["cpp", "triton"])
def test_each_kernel_is_launched_in_its_turn(target):
    def fn(x):
        return (x.sum(0) * x).sum(1)

    x = torch.randn(9, 5)
    _, schedule = lowered(fn, x)
    seen = []

    def around(at, launch_kernel):
        launch_kernel()
        seen.append(at)

    run = launch.load(pipeline.to_program(schedule, host.target(target)), ArenaPool(), around=around)
    assert_same(run(x), [fn(x)])
    assert seen == [0, 1]
