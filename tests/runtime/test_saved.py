"""Loading and calling a saved model: from Python without PyTorch, and from C."""

import json
import os
import pickle
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import assert_same, sample
from processes import Child, wait_until
from torch import nn
from torch.export import Dim

import fuseline
from fuseline.command.main import main
from fuseline.runtime import host
from fuseline.runtime.build import libraries
from fuseline.runtime.build.toolchain import Toolchain

ROOT = Path(__file__).parents[2]


def network():
    torch.manual_seed(0)
    return (
        nn.Sequential(nn.Linear(24, 96), nn.LayerNorm(96), nn.Tanh(), nn.Linear(96, 20))
        .eval()
        .requires_grad_(False)
    )


def export(folder, **options):
    dims = {"input": {0: Dim("rows", max=5000)}}
    fuseline.export(network(), folder, (sample(1, 24),), dynamic_shapes=dims, **options)
    return folder


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return export(tmp_path_factory.mktemp("saved"))


@pytest.fixture
def folder(original, tmp_path):
    """A copy, so that it has been moved."""
    return Path(shutil.copytree(original, tmp_path / "Moved modèl"))


def test_it_needs_only_numpy_and_libc(folder, tmp_path):
    script = """
import sys, numpy, fuseline
from fuseline.command.main import main
saved = fuseline.load(sys.argv[1])
numpy.save(sys.argv[2], saved(numpy.load(sys.argv[2])))
assert main(["inspect", sys.argv[1]]) == 0
assert not {"torch", "sympy", "platformdirs", "jinja2", "triton"} & set(sys.modules)
maps = open("/proc/self/maps").read()
assert "r--s" in next(line for line in maps.splitlines() if "weights-" in line) and "omp" not in maps
"""
    np.save(data := tmp_path / "data.npy", (x := sample(700, 24)).numpy())
    environment = os.environ | {"PATH": "", "FUSELINE_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", script, folder, data], env=environment, check=True)
    assert_same(torch.from_numpy(np.load(data)), network()(x))
    assert not (tmp_path / "cache").exists()


def test_arrays_of_any_layout_and_tensors(folder):
    saved, x = fuseline.load(str(folder)), sample(9, 24)
    expected, array = network()(x), x.numpy()
    unaligned = np.frombuffer(b"\0" + array.tobytes(), np.float32, offset=1).reshape(9, 24)
    for given in (array, np.asfortranarray(array), array[::-1].copy()[::-1], array.astype(">f4"), unaligned):
        assert_same(torch.from_numpy(saved(given)), expected)
    assert_same(saved(input=x.t().contiguous().t().requires_grad_()), expected)
    assert_same(pickle.loads(pickle.dumps(saved))(x), expected)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ([np.zeros((2, 24))], {}, "input must be float32, not float64"),
        ([torch.zeros(2, 24, dtype=torch.int32)], {}, "input must be float32, not int32"),
        ([[[0.0] * 24]], {}, "input must be a NumPy array or a tensor, not list"),
        ([torch.zeros(2, 24, device="meta")], {}, "input is on meta"),
        ([np.zeros(24, "f")], {}, "input must have 2 dimensions, not 1"),
        ([np.zeros((1,) * 20, "f")], {}, "input must have 2 dimensions, not 20"),
        ([np.zeros((2, 25), "f")], {}, "Dimension 1 of input has size 25, but the model was exported for 24"),
        ([np.zeros((5001, 24), "f")], {}, "rows is 5001 .* exported for 1 to 5000"),
        ([np.zeros((0, 24), "f")], {}, "rows is 0"),
        ([], {}, "input is missing"),
        ([np.zeros((2, 24), "f")] * 2, {}, "got 2 arguments"),
        ([], {"inputs": np.zeros((2, 24), "f")}, "no argument 'inputs'"),
    ],
)
def test_a_bad_call_names_its_cause(original, args, kwargs, message):
    with pytest.raises(fuseline.Error, match=message):
        fuseline.load(original)(*args, **kwargs)


def edit_plan(folder, **changes):
    plan = folder / "plan.json"
    plan.write_text(json.dumps(json.loads(plan.read_text()) | changes))


DAMAGE = {
    "weights.* is damaged": lambda folder: os.truncate(*folder.glob("weights-*"), 4096),
    r"weights.* (is missing|cannot be read)": lambda folder: os.remove(*folder.glob("weights-*")),
    r"\.so is (damaged|missing or cut)": lambda folder: os.truncate(*folder.glob("*.so"), 30000),
    r"\.so is missing": lambda folder: os.remove(*folder.glob("*.so")),
    r"plan\.json is (missing or )?damaged": lambda folder: os.truncate(folder / "plan.json", 20),
    r"cannot read plan\.json|plan\.json is missing": lambda folder: os.remove(folder / "plan.json"),
    "format 2.* newer": lambda folder: edit_plan(folder, format=2),
    "exported for (aarch64|x86-64-v2)": lambda folder: edit_plan(
        folder, cpus=["aarch64" if platform.machine() == "x86_64" else "x86-64-v2"]
    ),
}


def build_example(folder, compiler="cc"):
    source, program = ROOT / "examples/run_saved_model.c", folder.parent / f"{folder.name}-example"
    subprocess.run(
        [compiler, "-std=c99", "-Wall", "-Werror", "-I", folder, source, "-o", program, "-ldl"], check=True
    )
    return program


def run_example(command, folder, x):
    numbers = " ".join(map(repr, x.flatten().tolist()))
    return subprocess.run(
        [*command, folder, *map(str, x.shape)], input=numbers, capture_output=True, text=True
    )


def assert_example_agrees(command, folder):
    done = run_example(command, folder, x := sample(300, 24))
    assert done.returncode == 0, done.stderr
    assert_same(torch.tensor(list(map(float, done.stdout.split()))).view(300, 20), network()(x))


@pytest.fixture(scope="module")
def example(original):
    return build_example(original)


def test_the_example_in_c(example, folder):
    assert_example_agrees([example], folder)
    assert (
        "has size 5, but the model was exported for 24" in run_example([example], folder, sample(2, 5)).stderr
    )


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_folder_is_named(example, folder, message):
    DAMAGE[message](folder)
    with pytest.raises(fuseline.Error, match=message):
        fuseline.load(folder)
    done = run_example([example], folder, sample(2, 24))
    assert done.returncode == 1
    assert re.search(message, done.stderr), done.stderr


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True])
def test_a_bad_number_of_threads(original, threads):
    with pytest.raises(fuseline.Error, match="threads must be"):
        fuseline.load(original, threads=threads)


def test_threads_and_forked_children_share_a_model(original):
    saved, inputs = fuseline.load(original, threads=3), [sample(rows, 24) for rows in (1, 700, 4000, 90)]
    expected = [fuseline.load(original, threads=1)(x) for x in inputs]

    def serve(at):
        for _ in range(20):
            assert_same(saved(inputs[at]), expected[at], exact=True)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))
    Child(serve, 2).result()
    serve(2)


def test_deleting_it_ends_its_threads_and_unmaps_its_weights(folder):
    def in_a_process_of_its_own():
        x, before = sample(4000, 24).numpy(), len(os.listdir("/proc/self/task"))
        saved = fuseline.load(folder, threads=3)
        saved(x)
        assert len(os.listdir("/proc/self/task")) == before + 2
        del saved
        wait_until(lambda: len(os.listdir("/proc/self/task")) == before)
        assert f"{folder}/weights" not in Path("/proc/self/maps").read_text()

    Child(in_a_process_of_its_own).result()


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/a/b\n", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ("0::/host/path\n", {"cpu.max": "50000 100000"}, 1),
        (
            "5:memory:/\n3:cpu,cpuacct:/\n",
            {"cpu,cpuacct/cpu.cfs_quota_us": "100000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("3:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_default_threads_keep_to_a_containers_quota(tmp_path, groups, files, cores):
    for name, text in {"groups": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    source = '#include "saved/machine.h"\n'
    source += "FL_EXPORT long cores(char* groups, char* root) { return fl::usable_cores(groups, root); }"
    library = libraries.library(source, Toolchain.of(host.cpu())).result()
    found = library.cores(os.fsencode(tmp_path / "groups"), os.fsencode(tmp_path))
    assert found == (cores or len(os.sched_getaffinity(0)))


def test_inspect(folder, capsys):
    assert main([" Inspect", str(folder), "--plans"]) == 0
    printed = capsys.readouterr().out
    for line in ("input: float32[rows, 24]", "0: float32[rows, 20]", "rows: 1 to 5000", "layer_norm_tanh("):
        assert line in printed
    assert main(["inspect", str(folder.parent)]) == 1
    assert "not a saved model" in capsys.readouterr().err


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {', '.join(programs)}")


@pytest.mark.sweep
@needs("aarch64-linux-gnu-g++", "qemu-aarch64")
def test_arm_under_emulation(tmp_path):
    folder = export(tmp_path / "model", cpus=["aarch64", "x86-64-v4"])
    program = build_example(folder, "aarch64-linux-gnu-gcc")
    assert_example_agrees(["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program], folder)


@pytest.mark.sweep
@needs("qemu-x86_64")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
def test_an_old_cpu_takes_what_it_can_run_or_refuses(tmp_path):
    folder = export(tmp_path / "model", cpus=["x86-64-v4", "x86-64-v2"])
    command = ["qemu-x86_64", "-cpu", "Nehalem", build_example(folder)]
    assert_example_agrees(command, folder)
    edit_plan(folder, cpus=["x86-64-v4"])
    done = run_example(command, folder, sample(2, 24))
    assert (done.returncode, "exported for x86-64-v4, but this CPU lacks avx2" in done.stderr) == (1, True)


@pytest.mark.sweep
def test_the_compiler_from_pypi_serves_where_there_is_no_other(tmp_path, monkeypatch):
    pytest.importorskip("ziglang")
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("FUSELINE_CACHE_DIR", str(tmp_path / "cache"))
    model, x = network(), sample(300, 24)
    assert_same(fuseline.compile(model, strict=True)(x), model(x))
    assert_same(fuseline.load(export(tmp_path / "model"))(x), model(x))
