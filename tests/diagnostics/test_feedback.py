"""What a user sees of Fuseline at work: a line of progress, and kernels in the profiler."""

import io
import os
import re
import select
import sys
from contextlib import redirect_stderr
from types import SimpleNamespace

import pytest
import torch
from harness import assert_same, sample
from processes import wait_until
from torch import nn
from torch.profiler import ProfilerActivity, profile

import fuseline
from fuseline import progress
from fuseline.runtime import profiling


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "REFRESH_SECONDS", 0.01)


@pytest.fixture
def terminal():
    """A stream to a terminal, and a function that gives all that has arrived there so far."""
    (screen, device), arrived = os.openpty(), bytearray()

    def sent():
        while select.select([screen], [], [], 0)[0]:
            arrived.extend(os.read(screen, 1 << 16))
        return arrived.decode()

    with open(device, "w") as stream:
        yield stream, sent
    os.close(screen)


def ended(stream, sent):
    """All that was sent, up to a last word. It takes a moment to arrive."""
    print("end", end="", file=stream, flush=True)
    wait_until(lambda: sent().endswith("end"))
    return sent()


def compile_slowly(delay):
    x = sample(19)
    assert_same(fuseline.compile(lambda x: x.tanh(), passes=[lambda graph: delay()])(x), x.tanh())


def row_showing(text):
    """What a terminal shows once it has been sent one row of text."""
    row = ""
    for line in text.split("\r"):
        row = line + row[len(line) :]
    return row.rstrip()


def test_progress_on_a_terminal_ends_without_a_trace(impatient, terminal, monkeypatch):
    stream, sent = terminal
    monkeypatch.setattr(progress, "REFRESH_SECONDS", None)  # a terminal that nobody reads would fill up
    with redirect_stderr(stream):
        compile_slowly(lambda: wait_until(lambda: "Fuseline: compiling <lambda>" in sent()))
    assert row_showing(text := ended(*terminal)) == "end" and "\n" not in text


def test_a_shorter_line_replaces_a_longer_one(impatient, terminal):
    stream, sent = terminal
    with redirect_stderr(stream), progress.step("compiling"):
        with progress.step("building many kernels"):
            wait_until(lambda: "many kernels" in sent())
        wait_until(lambda: re.fullmatch(r"Fuseline: compiling \(\d+ s\)", row_showing(sent())))
    assert row_showing(ended(*terminal)) == "end"


def test_a_step_that_ends_as_its_line_is_due_clears_only_what_it_showed():
    lines, answers = [], iter([False])
    just_ended = SimpleNamespace(wait=lambda seconds: next(answers, True), is_set=lambda: True)
    progress._tick(SimpleNamespace(show=lines.append), ["compiling"], just_ended)
    assert [bool(line) for line in lines] == [True, False]


def test_short_compilation_shows_nothing(terminal, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", None)
    with redirect_stderr(terminal[0]):
        compile_slowly(lambda: None)
    assert ended(*terminal) == "end"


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
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    return result, [event.name.removeprefix("fuseline::") for event in events if "fuseline::" in event.name]


@pytest.mark.parametrize("target", ["cpp", "triton"])
def test_profiler_names_each_kernel(target, monkeypatch):
    model = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.LayerNorm(16)).eval().requires_grad_(False)
    fast, x = fuseline.compile(model, freeze=True, strict=True, target=target), sample(5, 16)
    names = [kernel.name for kernel in fuseline.explain(fast, x).kernels]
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
