"""Running a program kernel by kernel."""

import pytest
import torch
from harness import assert_same, lowered

from fuseline.compiler import pipeline
from fuseline.runtime import launch
from fuseline.runtime.arena import ArenaPool


@pytest.mark.parametrize("target", ["cpp", "triton"])
def test_each_kernel_is_seen_with_its_memory(target):
    def fn(x):
        return (x.sum(0) * x).sum(1)

    x = torch.randn(9, 5)
    _, schedule = lowered(fn, x)
    written = []

    def around(step):
        step.launch()
        body = schedule.steps[step.kernel].body
        at = body.parameters.index(*body.written)
        written.append(step.memory(at, torch.float32, body.parameters[at].span).clone())

    run = launch.load(pipeline.to_program(schedule, target), ArenaPool(), around=around)
    assert_same(run(x), [fn(x)])
    assert_same(written, [x.sum(0), fn(x)])
