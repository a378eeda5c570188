"""`make gpu`, with stand-ins for the GPU."""

import os
import time
from functools import partial

import harness
import pytest
import torch
from stand_in_measurements import measurement
from torch import nn

from benchmarks.gpu import models, shared_tests, suite, timing, turns
from benchmarks.gpu.__main__ import main
from benchmarks.gpu.turns import Failure

AMPLE = 300  # seconds

TESTS = """
import os, sys, types
import pytest

def lost_context():
    raise RuntimeError("device-side assert triggered")

@pytest.mark.parametrize("number", range(6))
def test_passes(number):
    assert "torch" not in sys.modules

def test_fails():
    assert 1 + 1 == 3

def test_skips():
    pytest.skip()

def test_crashes():
    os._exit(3)

def test_loses_the_gpu():
    cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=lost_context)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
"""


def after(seconds):
    return time.monotonic() + seconds


@pytest.fixture
def no_plugins(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")


def test_measurements_take_turns_and_outlive_each_others_failures():
    names = ["first", "raises", "crashes", "crashes in its turn", "second", "in the next wave"]
    results = turns.take_turns(measurement, names, 5, after(AMPLE))
    assert "ValueError: no such kernel" in results["raises"].reason
    assert "status 7 while compiling" in results["crashes"].reason
    assert "status 9 while measuring" in results["crashes in its turn"].reason
    first, second, last = results["first"], results["second"], results["in the next wave"]
    assert second[0] < first[1] < first[2] < second[1] < second[2] < last[0]


def test_a_late_measurement_is_stopped_and_later_ones_do_not_start():
    results = turns.take_turns(measurement, ["hangs", "first"], 1, after(turns.TURN_SECONDS + 1))
    assert "still compiling" in results["hangs"].reason and "no time left" in results["first"].reason


def test_tests_go_on_after_a_failure_a_crash_and_a_lost_gpu(tmp_path, no_plugins):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_lacking.py").write_text("import no_such_package")
    (tmp_path / "test_broken.py").write_text("raise ValueError")
    outcomes = shared_tests.run([str(tmp_path)], tmp_path / "work", 2, after(AMPLE))
    by_name = {test.rpartition("test_")[2]: outcome for test, outcome in outcomes.items()}
    assert {name: outcome.status for name, outcome in by_name.items()} == {
        **{f"passes[{number}]": "passed" for number in range(6)},
        **dict.fromkeys(["fails", "crashes", "loses_the_gpu", "broken.py"], "failed"),
        **dict.fromkeys(["skips", "lacking.py"], "skipped"),
    }
    assert "1 + 1" in by_name["fails"].details and "unusable" in by_name["loses_the_gpu"].details


def test_tests_that_do_not_end_in_time_are_a_failure(tmp_path, no_plugins):
    (tmp_path / "test_slow.py").write_text("import time\ndef test_slow(): time.sleep(600)")
    assert suite.run_tests([str(tmp_path)], 1, after(2)).problems


def test_one_report_holds_every_stage(tmp_path, capsys):
    report, deadlines = tmp_path / "new" / "report.md", []

    def stage(findings, deadline):
        deadlines.append(deadline)
        assert report.exists() == (len(deadlines) > 1)
        return suite.Findings(*findings)

    problems = {f"test {number}": f"line {number}\nE   KeyError: 'x'\nlast" for number in range(3)}
    stages = [
        suite.Stage("Good", 1, partial(stage, ("All is well.", {}))),
        suite.Stage("Broken", 1, partial(stage, ())),
        suite.Stage("Failing", 2, partial(stage, ("3 failed.", problems))),
    ]
    assert not suite.run(stages, 400, report)
    assert [round(deadline - deadlines[0]) for deadline in deadlines] == [0, 100, 300]
    assert all(text in report.read_text() for text in ("All is well.", "TypeError", "3 failed.", "line 2"))
    assert "- test 0 and 2 more: KeyError: 'x'" in capsys.readouterr().out


def test_figures_are_held_against_the_goals():
    results = {
        "rope": {"of copy": 0.8, "error": 0.001},
        "swiglu": {"of copy": 0.98, "error": float("nan")},
        "bert_base": {"vs inductor": 0.9},
        "vit_base": {"vs inductor": 1.6},
        "smollm2": Failure("It was late."),
    }
    goals = [
        [cell.strip() for cell in line.split("|")[3:6]] for line in timing.tables(results).splitlines()[-4:]
    ]
    assert goals == [
        ["0.885", "2 of 8", "met"],
        ["1.2", "2 of 8", "met"],
        ["0.9", "2 of 8", "missed"],
        ["", "none", ""],
    ]
    assert list(timing.problems(results)) == ["swiglu", "smollm2"]


@pytest.mark.parametrize(("name", "columns"), [("swiglu", {"of copy", "error"}), ("bert_train", set())])
def test_a_measurement_on_the_cpu(monkeypatch, tmp_path, name, columns):
    monkeypatch.setitem(
        models.GROUPS[models.GROUP_OF[name]], name, lambda: (nn.LayerNorm(8), (torch.randn(4, 8),))
    )
    monkeypatch.setattr(models, "build", partial(models.build, fusion_bytes=1 << 12))
    monkeypatch.setattr(models, "FUSION_BYTES", 1 << 12)
    monkeypatch.setattr(timing, "ROUND_SECONDS", 1e-3)
    monkeypatch.setattr(torch, "compile", lambda model, mode: model)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with torch.enable_grad(), harness.threads(1):
        ready, row = timing._measurement("cpu", str(tmp_path), name)
    assert ready is None and set(timing.COLUMNS) - set(row) == {"of copy", "error"} - columns
    assert not timing.problems({name: row})


def test_it_says_that_there_is_no_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        main([])
    assert "There is no GPU" in capsys.readouterr().err


@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name in models.GROUP_OF if name not in models.FUSIONS])
def test_every_workload_builds_offline(monkeypatch, name):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    model, inputs = models.build(name, "meta")
    assert all(tensor.is_meta for tensor in (*model.parameters(), *inputs))


@pytest.mark.sweep
def test_a_rehearsal_on_the_cpu(tmp_path):
    arguments = [
        "small_mlp",
        "--device",
        "cpu",
        "--jobs",
        "1",
        "--report",
        str(report := tmp_path / "report.md"),
    ]
    assert main([*arguments, "--seconds", "900", "--stages", "doctor", "benchmarks"]) == 0
    assert "agrees with PyTorch" in report.read_text() and "| small_mlp" in report.read_text()
