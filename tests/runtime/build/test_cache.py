"""The disk cache under stress: crowds, crashes, damage, bad folders and its limit."""

import os
import resource
import shutil
import signal
import stat
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from harness import assert_same, sample
from processes import Child, compiler_that

import fuseline
from fuseline.compiler import torch_internals
from fuseline.compiler.capture import graph_cache
from fuseline.runtime import host, runner
from fuseline.runtime.build import cache, libraries
from fuseline.runtime.build.toolchain import Toolchain
from fuseline.target import CPUS

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSELINE_CACHE_DIR", str(path := tmp_path / 'l\'été de "Zoë" */ $cache'))
    monkeypatch.setattr(graph_cache, "_in_memory", {})
    return path


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Counts the compiler's runs, in all processes."""
    (log := tmp_path / "log").touch()
    monkeypatch.setenv("CXX", compiler_that(f'printf . >> "{log}"', tmp_path / "my compiler"))
    return lambda: len(log.read_text())


def key(name):
    return cache.digest(str(name))


def answer_of(number):
    """Builds and calls a tiny library."""
    source = f'extern "C" __attribute__((visibility("default"))) int answer() {{ return {number}; }}'
    return libraries.library(source, Toolchain.of(host.cpu())).result().answer()


def model(x):
    return x.tanh() * 3


def run_model():
    x = sample(19)
    assert_same(fuseline.compile(model, strict=True)(x), model(x))
    runner.start_build().result()  # a first call does not wait for it


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextmanager
def one_warning(message):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (ours,) = [str(warning.message) for warning in caught if "Fuseline" in str(warning.message)]
    assert message in ours


def test_eight_processes_fill_one_cache(folder, builds):
    children = [Child(lambda at: [answer_of((at + n) % 3) for n in range(3)], at) for at in range(8)]
    assert [sorted(child.result()) for child in children] == [[0, 1, 2]] * 8
    assert (builds(), len(contents(folder))) == (3, 3)


@pytest.mark.sweep
def test_eight_processes_compile_one_model(folder, builds):
    for child in [Child(run_model) for _ in range(8)]:
        child.result()
    assert builds() == len(contents(folder / "kernels"))


def test_process_killed_in_mid_write(folder):
    def die_writing():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        cache.produce(cache.path("kernels", key(0)), lambda: bytes(1000))

    (process := Child(die_writing).process).join()
    assert process.exitcode == -signal.SIGXFSZ
    assert 500 in map(len, contents(folder).values())
    assert cache.read("kernels", key(0)) is None
    assert cache.produce(cache.path("kernels", key(0)), lambda: b"whole") == b"whole"  # its lock is free
    assert cache.read("kernels", key(0)) == b"whole"
    cache.shrink(0)
    assert not contents(folder)


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def test_damaged_entry_is_a_miss():
    cache.write("kernels", key(0), b"contents")
    assert cache.read("kernels", key(0)) == b"contents"
    whole = (entry := cache.path("kernels", key(0))).read_bytes()
    shutil.copy(entry, cache.path("kernels", key(1)))
    assert cache.read("kernels", key(1)) is None
    for damaged in (whole[:-1], whole[1:], whole + b"\0", b"C" + whole[1:], flipped(whole), b""):
        entry.write_bytes(damaged)
        assert cache.read("kernels", key(0)) is None


def test_damaged_kernels_and_graphs_are_rebuilt(folder, builds):
    Child(run_model).result()
    entries, count = contents(folder), builds()
    frames = {"frame"} if torch_internals.RELEASE >= (2, 14) else set()
    assert {entry.parent.name for entry in entries} == {"graph", "kernels", *frames}
    for at, (entry, data) in enumerate(entries.items()):
        entry.write_bytes(data[: len(data) // 2] if at % 2 else flipped(data))
    run_model()
    assert builds() == 2 * count
    assert all(cache.read(entry.parent.name, entry.stem) for entry in entries)


def test_triton_binaries_are_checked_too(folder, monkeypatch, tmp_path):
    targets = pytest.importorskip("targets")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    with targets.bound_variants() as variants:
        fuseline.compile(torch.neg, strict=True, target="triton")(sample(19))

    def binary():
        return targets.build(variants[0], targets.ARCHITECTURES["sm_90"]).kernel

    first = binary()
    for entry, data in (contents(folder / "triton") | contents(tmp_path / "triton")).items():
        if entry.suffix != ".json":
            entry.write_bytes(flipped(data))
    assert binary() == first
    monkeypatch.setattr("triton.compile", None)
    assert binary() == first


def test_folder_that_cannot_be_made(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FUSELINE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with one_warning("cannot write its cache"):
        run_model()


def test_full_folder(folder):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        with one_warning("cannot write its cache"):
            return [cache.produce(cache.path("kernels", key(at)), lambda: bytes(999)) for at in range(3)]

    assert Child(fill).result() == [bytes(999)] * 3
    assert not contents(folder)


def test_read_only_folder_is_still_read(folder):
    def as_plain_user():
        if os.geteuid() == 0:  # root may write anywhere
            os.chdir(folder)
            os.chroot(".")
            os.environ["FUSELINE_CACHE_DIR"] = "/"
            os.setuid(NOBODY)
        with one_warning("Permission denied"):
            return [cache.produce(cache.path("kernels", name), lambda: b"new") for name in keys]

    keys = [key(at) for at in range(3)]
    cache.write("kernels", keys[0], b"old")
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o555)
    assert Child(as_plain_user).result() == [b"old", b"new", b"new"]


def test_cache_is_private(folder):
    before = os.umask(0)
    try:
        answer_of(1)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))} == {0o700, 0o600}


@pytest.mark.parametrize("part", [".", "kernels"])
@pytest.mark.parametrize(
    ("expose", "message"),
    [
        (lambda path: path.chmod(0o1777), "other users can write"),
        (lambda path: path.chmod(0o770), "other users can write"),
        pytest.param(lambda path: os.chown(path, NOBODY, -1), "belongs to another user", marks=as_root),
    ],
)
def test_folder_that_others_can_write_to_is_refused(folder, part, expose, message):
    cache.write("kernels", key(0), b"planted")
    before = contents(folder)
    expose(folder / part)
    with one_warning(message):
        assert cache.read("kernels", key(0)) is None
        assert answer_of(2) == 2
    assert contents(folder) == before


@pytest.mark.parametrize(
    "expose",
    [lambda path: path.chmod(0o606), pytest.param(lambda path: os.chown(path, NOBODY, -1), marks=as_root)],
)
def test_entry_that_others_can_write_to_is_replaced(expose):
    cache.write("kernels", key(0), b"planted")
    expose(entry := cache.path("kernels", key(0)))
    assert cache.produce(entry, lambda: b"ours") == cache.read("kernels", key(0)) == b"ours"


@pytest.mark.skipif(host.cpu().vector_bytes == 16, reason="this CPU can stand for no lesser one")
def test_different_cpus_share_a_folder(folder, monkeypatch):
    run_model()
    first = contents(folder)
    monkeypatch.setattr(host, "cpu", lambda: CPUS["x86-64-v2"])
    run_model()
    assert first.items() <= contents(folder).items()
    assert len(contents(folder)) == 2 * len(first)


def test_march_native_is_not_shared_between_cpus(monkeypatch):
    def fingerprint(command, features):
        monkeypatch.setenv("CXX", command)
        monkeypatch.setattr(host, "cpu_features", lambda: {features})
        return Toolchain.of(host.cpu()).fingerprint

    assert fingerprint("c++", "old") == fingerprint("c++", "new")
    assert fingerprint("c++ -march=native", "old") != fingerprint("c++ -march=native", "new")


def test_longest_unused_entries_are_evicted(folder, monkeypatch):
    monkeypatch.setenv("FUSELINE_CACHE_LIMIT", "20 kB")
    cache.write("graph", key("used"), b"often")
    (folder / "graph" / key("theirs")).write_bytes(bytes(50_000))
    for at in range(60):
        cache.write("kernels", key(at), bytes(700))
        os.utime(cache.path("kernels", key(at)), (at, at))
        assert sum(file.size for file in cache.files()) <= 20_000
        if at == 0:
            os.utime(cache.path("graph", key("used")), (0, 0))
            assert cache.read("graph", key("used"))
    kept = [at for at in range(60) if cache.path("kernels", key(at)).exists()]
    assert len(kept) > 20 and kept == list(range(kept[0], 60))
    assert cache.read("graph", key("used")) and (folder / "graph" / key("theirs")).exists()


def test_model_runs_when_nothing_may_be_kept(folder, monkeypatch):
    monkeypatch.setenv("FUSELINE_CACHE_LIMIT", "0")
    run_model()
    assert not contents(folder)


@pytest.mark.parametrize(
    ("text", "size"),
    [("", 10**9), ("123", 123), (" 500 mb ", 5 * 10**8), ("1.5G", 15 * 10**8), ("2GiB", 2**31), ("7B", 7)],
)
def test_limit_as_users_write_it(monkeypatch, text, size):
    monkeypatch.setenv("FUSELINE_CACHE_LIMIT", text)
    assert cache.limit() == size


@pytest.mark.parametrize("text", ["lots", "-1", "5 PB", "GB"])
def test_bad_limit_is_a_clear_error(monkeypatch, text):
    monkeypatch.setenv("FUSELINE_CACHE_LIMIT", text)
    with pytest.raises(fuseline.Error, match="FUSELINE_CACHE_LIMIT must be a size"):
        fuseline.compile(model)


def test_folder_may_vanish_and_start_with_a_tilde(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FUSELINE_CACHE_DIR", " ~/kept ")
    for data in (b"first", b"second"):
        cache.write("kernels", key(0), data)
        assert cache.read("kernels", key(0)) == data
        shutil.rmtree(Path(tmp_path, "kept"))
