"""A few random programs against eager, on the IR's interpreter and both back ends. For more: make fuzz."""

import os
from dataclasses import replace

import fuzz
import pytest
import torch
from random_programs import Program, checked_values, random_program

from fuseline.codegen import cpp


@pytest.mark.parametrize("seed", range(len(fuzz.BACK_ENDS)))
def test_a_random_program_agrees_with_eager(seed):
    if (back_end := fuzz.back_end_of(seed)) == "triton":
        pytest.importorskip("triton")
    program = random_program(seed)
    assert not fuzz.faults(program, back_end, **fuzz.options_of(seed)), program


def test_a_seed_gives_one_program():
    whole, again, start = random_program(7), random_program(7), random_program(7, most_steps=2)
    assert str(whole) == str(again)
    assert start.steps == whole.steps[:2]


def written(*steps, rounding=()):
    x = torch.tensor([[-2.0, 1, 1], [0, 1, 2]])
    return Program([[x, x, x[0]]], True, False, False, None, steps=steps, rounding=frozenset(rounding))


def test_a_step_that_rounding_could_tip_over_is_refused():
    centred = written("v0 - v0.mean(1, keepdim=True)", "v3.tanh()", rounding=[3])
    checked_values(centred, [3])
    for last in ("v3.relu()", "v3.amax(1)", "(v3 * 3000).sum(1)"):
        with pytest.raises(ValueError, match="differ"):
            checked_values(replace(centred, steps=(centred.steps[0], last)), [3])


@pytest.mark.filterwarnings("ignore:Fuseline failed to compile")
@pytest.mark.parametrize(
    ("old", "new", "fault"), [(" - ", " + ", "differ"), ("const auto", "invalid", "failed to compile")]
)
def test_a_faulty_kernel_is_found(monkeypatch, old, new, fault):
    emit = cpp.emit
    monkeypatch.setattr(fuzz.graph_cache, "key_of", lambda *_: None)
    monkeypatch.setattr(
        cpp, "emit", lambda *args: replace(emit(*args), text=emit(*args).text.replace(old, new))
    )
    assert any(fault in found for found in fuzz.faults(written("v0 - v2"), "cpp"))


def test_an_op_without_a_rule_is_found():
    assert any(
        "ran in PyTorch" in found for found in fuzz.faults(written("torch.linalg.det(v0[:, :2])"), "stages")
    )


def test_a_campaign_goes_on_after_a_fault_an_error_and_a_crash(monkeypatch):
    troubles = {"11": lambda: ["wrong"], "12": lambda: 1 / 0, "13": lambda: os._exit(3)}
    monkeypatch.setattr(fuzz, "random_program", lambda seed, _: str(seed))
    monkeypatch.setattr(fuzz, "faults", lambda program, *_, **__: troubles.get(program, list)())
    found = {
        seed: (program, "".join(faults)) for seed, program, faults in fuzz.campaign(range(10, 17), jobs=2)
    }
    assert "ZeroDivisionError" in found.pop(12)[1]
    assert found.pop(11) == ("11", "wrong")
    assert found.pop(13) == ("13", "the process died or hung, with status 3")
    assert found == {seed: (str(seed), "") for seed in (10, 14, 15, 16)}
