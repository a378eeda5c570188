"""Kernels load and get their threads wherever PyTorch keeps its OpenMP, and whatever is mounted noexec."""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from harness import assert_same, sample
from processes import PATIENCE, Child

import fuseline
from fuseline.runtime import host, openmp
from fuseline.runtime.build import cache, loader
from fuseline.runtime.build.toolchain import Toolchain

# PyTorch's OpenMP is global only if libtorch_global_deps.so needs it. That of PyPI's aarch64 build does not.
OPENMP_IS_LOCAL = """
import ctypes, os

class Local(ctypes.CDLL):
    def __init__(self, name, mode=0, **settings):
        super().__init__(name, 0 if "global_deps" in str(name) else mode, **settings)

ctypes.CDLL = Local
import torch, fuseline
from processes import Child
assert not hasattr(ctypes.CDLL(None), "GOMP_parallel")
torch.set_num_threads(3)
x = torch.randn(400, 500)
want = x.softmax(-1)  # starts the threads that a child would wait for

def call():
    got = fuseline.compile(lambda x: x.softmax(-1), strict=True)(x)
    threads = len(os.listdir("/proc/self/task"))
    torch.testing.assert_close(got, want)
    return threads

assert Child(call).result() >= 3
"""


def test_openmp_outside_the_global_scope_serves_a_child_that_is_the_first_to_compile():
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", OPENMP_IS_LOCAL]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert result.returncode == 0, result.stderr
    assert "Exception ignored" not in result.stderr


def run_two_kernels():
    x = sample(400, 500)
    for function in (lambda x: x.softmax(-1), lambda x: x * 3):
        assert_same(fuseline.compile(function, strict=True)(x), function(x))


@pytest.fixture
def folders(monkeypatch, tmp_path):
    """New ones, so that no library that is already loaded can serve."""
    kept, temporary = tmp_path / "cache", tmp_path / "temporary"
    kept.mkdir(0o700), temporary.mkdir(0o700)
    monkeypatch.setenv("FUSELINE_CACHE_DIR", str(kept))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    return kept, temporary


@pytest.mark.parametrize("spare", ["libgomp.so.1", "no such library"])
def test_pytorch_without_openmp(folders, spare):
    def run():
        openmp._pytorch_scopes, openmp._SPARE = lambda: ("libc.so.6",), spare
        torch.set_num_threads(3)
        run_two_kernels()
        openmp.dismiss_threads()

    Child(run).result()


def mount_noexec(*folders):
    """Mounts them anew, for the calling process alone. Returns whether the system allows that."""
    new_mounts, new_user, noexec, all_private = 0x20000, 0x10000000, 8, 0x44000
    libc, user, group = ctypes.CDLL(None), os.geteuid(), os.getegid()
    if libc.unshare(new_mounts | (new_user if user else 0)):
        return False
    if user:
        try:
            for name, text in (
                ("setgroups", "deny"),
                ("uid_map", f"{user} {user} 1"),
                ("gid_map", f"{group} {group} 1"),
            ):
                Path("/proc/self", name).write_text(text)
        except OSError:
            return False
    return not libc.mount(None, b"/", None, all_private, None) and not any(
        libc.mount(b"none", bytes(folder), b"tmpfs", noexec, b"mode=700") for folder in folders
    )


def forbidden(*arguments):
    raise PermissionError("no code may run from memory")


def with_noexec(folders, function, memory_may_run=True):
    def run():
        if not memory_may_run:
            loader._from_memory = forbidden
        if is_mounted := mount_noexec(*folders):
            function()
        return is_mounted

    if not Child(run).result():
        pytest.skip("may not mount folders")


def test_temporary_and_cache_folders_are_noexec(folders):
    with_noexec(folders, run_two_kernels)


def test_only_the_cache_folder_may_run_code(folders):
    with_noexec(folders[1:], run_two_kernels, memory_may_run=False)


def test_if_nothing_may_run_code_the_warning_names_the_remedy(folders):
    def run():
        with pytest.warns(RuntimeWarning, match="TMPDIR"):
            assert_same(fuseline.compile(lambda x: x * 3)(torch.ones(3)), torch.full([3], 3.0))

    with_noexec(folders, run, memory_may_run=False)


def test_libraries_in_memory_are_told_apart(tmp_path):
    for number in (1, 2):
        source = f'extern "C" __attribute__((visibility("default"))) int number() {{ return {number}; }}'
        entry = tmp_path / cache.digest(source)
        assert loader._from_memory(Toolchain.of(host.cpu()).build(source), entry).number() == number
