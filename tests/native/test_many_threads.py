"""The layers of small models have tasks for many threads, which do not change their results."""

import os
from pathlib import Path

import pytest
import torch
from harness import channels_last, sample, threads
from torch import nn

import fuseline
from fuseline.runtime import host

COUNTER = Path(__file__).parents[1] / "support" / "count_tasks.h"


@pytest.fixture
def count_tasks(monkeypatch, capfd):
    """Gives the tasks and the threads of each phase of a frozen layer, or of each phase of a row tile."""
    monkeypatch.setenv("CXX", f"{os.environ.get('CXX', 'g++')} -include {COUNTER}")

    @torch.no_grad()
    def count(layer, x, team):
        fast = fuseline.compile(layer.eval(), freeze=True, strict=True)
        with threads(1):
            alone = fast(x)
        torch.testing.assert_close(alone, layer(x), rtol=1e-4, atol=1e-4)
        capfd.readouterr()
        with threads(team):
            assert torch.equal(fast(x), alone)
        lines = (line.split() for line in capfd.readouterr().out.splitlines())
        return [(int(tasks), int(sharers)) for _, tasks, sharers in lines]

    return count


@pytest.mark.parametrize(("rows", "width", "fewest"), [(16, 384, 24), (1, 1000, 63), (49, 150, 40)])
def test_a_product_of_few_rows(count_tasks, rows, width, fewest):
    ((tasks, _),) = count_tasks(nn.Linear(600, width), sample(rows, 600), 64)
    assert tasks >= fewest


@pytest.mark.parametrize(("side", "channels", "fewest"), [(7, 500, 32), (14, 256, 64)])
def test_a_convolution_of_a_small_image(count_tasks, side, channels, fewest):
    layer = nn.Conv2d(256, channels, 3, padding=1)
    *_, (tasks, _) = count_tasks(layer, channels_last(1, 256, side, side), 64)
    assert tasks >= fewest or host.cpu().vector_bytes < 64


@pytest.mark.parametrize("team", [16, 64])
def test_row_tiles_are_shared(count_tasks, team):
    stem = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    phases = count_tasks(stem, channels_last(1, 3, 224, 224), team)
    assert sum(min(phase) for phase in phases) >= 2 * team * 7 // 8
