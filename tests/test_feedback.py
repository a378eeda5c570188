"""What a user sees of Fuseline at work: a line of progress, and kernels in the profiler."""

import io
import os
import select
import sys
from contextlib import redirect_stderr
from types import SimpleNamespace

import pytest
import torch
from harness import assert_same, sample
from processes import PATIENCE, wait_until
from torch import nn
from torch.profiler import ProfilerActivity, profile

import fuseline
from fuseline.runtime import profiling, progress


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "REFRESH_SECONDS", 0.01)


@pytest.fixture
def terminal():
    """A stream to a terminal, and a function that gives what has appeared there since it was last called."""
    screen, device = os.openpty()

    def appeared(patience=0):
        return os.read(screen, 1 << 16).decode() if select.select([screen], [], [], patience)[0] else ""

    with open(device, "w") as stream:
        yield stream, appeared
    os.close(screen)


def compile_slowly(delay):
    x = sample(19)
    assert_same(fuseline.compile(lambda x: x.tanh(), passes=[lambda graph: delay()])(x), x.tanh())


def test_progress_on_a_terminal_ends_without_a_trace(impatient, terminal):
    (stream, appeared), seen = terminal, []
    with redirect_stderr(stream):
        compile_slowly(lambda: seen.append(appeared(PATIENCE)))
    print("end", end="", file=stream, flush=True)
    wait_until(lambda: seen.append(appeared()) or "".join(seen).endswith("end"))
    *_, last, blank, _ = (text := "".join(seen)).split("\r")
    assert text.startswith("Fuseline: compiling <lambda>") and "\n" not in text
    assert blank == " " * len(last.rstrip())


def test_short_compilation_shows_nothing(terminal, monkeypatch):
    stream, appeared = terminal
    monkeypatch.setattr(progress, "QUIET_SECONDS", PATIENCE)
    with redirect_stderr(stream):
        compile_slowly(lambda: None)
    assert not appeared()


def test_pipe_gets_no_progress(impatient):
    with redirect_stderr(io.StringIO()) as stream:
        compile_slowly(lambda: None)
    assert not stream.getvalue()


def test_progress_in_a_notebook_is_one_output_that_ends_empty(impatient, monkeypatch):
    outputs, updates = [], []

    def display(content, **options):
        outputs.append(content)
        return SimpleNamespace(update=lambda content, raw: updates.append(content))

    monkeypatch.setitem(
        sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=1))
    )
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    with progress.step("compiling"), progress.step(lambda: "3 to go"):
        wait_until(lambda: "Fuseline: compiling, 3 to go (" in str(updates))
    assert (len(outputs), updates[-1]) == (1, {"text/plain": ""})


def profiled_kernels(work):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        result = work()
    events = sorted(profiler.events(), key=lambda each: each.time_range.start)
    return result, [each.name.removeprefix("fuseline::") for each in events if "fuseline::" in each.name]


@pytest.mark.parametrize("target", ["cpp", "triton"])
def test_profiler_names_each_kernel(target, monkeypatch):
    model = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.LayerNorm(16)).eval().requires_grad_(False)
    fast, x = fuseline.compile(model, freeze=True, strict=True, target=target), sample(5, 16)
    names = [each.name for each in fuseline.explain(fast, x).kernels]
    for _ in range(2):
        assert_same(profiled_kernels(lambda: fast(x)), (model(x), names))
    monkeypatch.setattr(profiling, "_RecordFunctionFast", None)  # nothing is recorded once it is off
    assert_same(fast(x), model(x))
    assert len(names) == 2


def test_profiler_names_the_kernels_of_a_training_step():
    weight = nn.Parameter(sample(19))
    fast = fuseline.compile(torch.tanh, strict=True)
    step = fuseline.compile(torch.optim.SGD([weight]).step, strict=True)
    _, (forward, backward, update) = profiled_kernels(lambda: (fast(weight).sum().backward(), step()))
    assert "tanh" in forward and "tanh" in backward and "sgd" in update.lower()
