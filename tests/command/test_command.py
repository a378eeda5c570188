"""The `fuseline` command."""

import runpy
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from fuseline.command import doctor, trials
from fuseline.command.main import main
from fuseline.runtime.build import cache
from fuseline.runtime.triton import interpreter


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSELINE_CACHE_DIR", str(path := tmp_path / "é cache"))
    return path


def rows(capsys):
    lines = capsys.readouterr().out.splitlines()
    return {name: text.strip() for name, _, text in (line.partition("  ") for line in lines)}


def test_doctor(capsys, monkeypatch):
    monkeypatch.setenv("FUSELINE_ALLOW_OPS", "gelu")
    monkeypatch.setenv("FUSELINE_DENY_OPS", "softmax")
    assert main(["doctor"]) == 0
    found = rows(capsys)
    assert {"compiler", "vector width", "threads", "Triton", "GPU", "cache"} <= found.keys()
    assert found["trial kernel"].startswith("ok") and found["variables"] == "FUSELINE_ALLOW_OPS=gelu"


@pytest.mark.parametrize(
    ("variable", "value", "row", "message"),
    [
        ("CXX", "no-such-compiler", "compiler", "not a program"),
        ("CXX", "false", "trial kernel", "cannot build C++"),
        ("FUSELINE_DISABLE", "1", "trial kernel", "FUSELINE_DISABLE is set"),
        ("FUSELINE_DENY_OP", "gelu", "variables", "Did you mean 'FUSELINE_DENY_OPS'"),
        ("fuseline_verfy", "1", "variables", "Did you mean 'FUSELINE_VERIFY'?"),
        ("FUSELINE_DENY_OPS", "softmux", "variables", "Unknown op"),
        ("FUSELINE_CACHE_LIMIT", "lots", "cache", "must be a size"),
    ],
)
def test_doctor_names_what_is_wrong(capsys, monkeypatch, variable, value, row, message):
    monkeypatch.setenv(variable, value)
    assert main(["doctor"]) == 1
    assert message in rows(capsys)[row]


@pytest.fixture
def stand_in_gpu(monkeypatch):
    """Triton's interpreter runs the GPU's trials."""
    card = SimpleNamespace(
        name="T4", major=7, minor=5, multi_processor_count=40, shared_memory_per_block=1 << 16
    )
    monkeypatch.setattr(doctor, "gpu_device", lambda: "cpu")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(trials, "on_cpu", lambda: "ok")


def test_doctor_checks_a_gpu_against_pytorch(capsys, stand_in_gpu):
    assert main(["doctor"]) == 0
    found = rows(capsys)
    assert all(found[f"GPU {name}"].startswith("ok") for name in ("matmul", "attention", "reduction"))
    assert "40 multiprocessors, 64 KiB" in found["GPU"] and "older than sm_80" in found["GPU"]


def test_doctor_notices_a_gpu_that_multiplies_wrongly(capsys, monkeypatch, stand_in_gpu):
    monkeypatch.setattr(interpreter, "_dot", lambda left, right, total, *options: total)
    assert main(["doctor"]) == 1
    found = rows(capsys)
    assert [found[f"GPU {name}"][:6] for name in trials.GPU_TRIALS] == ["FAILED", "FAILED", "ok: co"]


def test_a_checkout_need_not_be_installed(capsys, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: metadata.distribution("no-such-package"))
    assert main(["cache"]) == 0 and "not installed" in doctor.own_version()


def test_info(capsys, folder):
    assert main(["cache", "info"]) == 0
    assert rows(capsys) == {"folder": str(folder), "limit": "1.00 GB", "total": "0 entries, 0 B"}
    assert not folder.exists()
    for kind, name in (("kernels", "a"), ("kernels", "b"), ("graph", "c")):
        cache.write(kind, cache.digest(name), bytes(1468))
    folder.chmod(0o777)
    assert main([" Cache", "INFO"]) == 0
    found = rows(capsys)
    assert (found["kernels"], found["graph"]) == ("2 entries, 3.00 kB", "1 entry, 1.50 kB")
    assert "other users can write" in found["problem"]


def test_clear_deletes_only_our_own_entries(capsys, folder, tmp_path):
    key = cache.digest("ours")
    cache.write("kernels", key, b"code")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (folder / "link").symlink_to(elsewhere)
    theirs = [folder / "notes.txt", folder / "kernels" / key, folder / "kernels" / "model.fuseline"]
    theirs.append(elsewhere / cache.path("kernels", key).name)
    for path in theirs:
        path.write_text("precious")
    assert main(["cache", "clear"]) == 0
    assert "Deleted 1 entry" in capsys.readouterr().out
    assert not cache.path("kernels", key).exists()
    assert all(path.read_text() == "precious" for path in theirs)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [([], 0, "doctor"), (["--version"], 0, "fuseline 0."), (["cache", "purge"], 2, "invalid choice")],
)
def test_as_a_module(capsys, monkeypatch, arguments, status, message):
    monkeypatch.setattr(sys, "argv", ["fuseline", *arguments])
    with pytest.raises(SystemExit) as ending:
        runpy.run_module("fuseline", run_name="__main__")
    assert ending.value.code == status
    assert message in "".join(capsys.readouterr())
