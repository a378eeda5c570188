"""Threads, processes, interruptions, odd names, long lives and faults: the answer stays eager's."""

import gc
import itertools
import os
import signal
import sys
import threading
import traceback
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
from harness import assert_same, on_threads, sample, threads
from processes import Child, compiler_that, wait_until
from torch import nn
from torch.utils.data import DataLoader

import fuseline
from fuseline.compiler import pipeline
from fuseline.compiler.autograd import aot
from fuseline.compiler.guards import definitions
from fuseline.runtime import arena, host
from fuseline.runtime.build import libraries
from fuseline.runtime.build.toolchain import Toolchain


def smooth(x):
    return (x.tanh() + 1).softmax(-1)


def call_on_all_threads(fast=None, width=500):
    torch.set_num_threads(3)
    x = sample(400, width)
    assert_same((fast or fuseline.compile(smooth, strict=True))(x), smooth(x))
    return len(os.listdir("/proc/self/task"))


@pytest.fixture
def restored_threads():
    with threads(torch.get_num_threads()):
        yield


@pytest.fixture
def warm(restored_threads):
    """A function that has run in a parallel region."""
    call_on_all_threads(fast := fuseline.compile(smooth, strict=True))
    return fast


def test_eight_threads_make_the_first_call():
    graphs, barrier = [], threading.Barrier(8)
    model = nn.Sequential(nn.LayerNorm(24), nn.GELU()).eval()
    fast = fuseline.compile(model, freeze=True, strict=True, passes=[graphs.append])

    @torch.no_grad()
    def call(x):
        barrier.wait()
        assert_same(fast(x), model(x))

    with ThreadPoolExecutor(8) as pool:
        for count, rows in enumerate((5, 7), 1):
            list(pool.map(call, [sample(rows, 24) for _ in range(8)]))
            assert len(graphs) == count


def test_forked_child_has_all_its_threads_and_can_compile(warm):
    assert Child(call_on_all_threads, warm).result() >= 3
    Child(call_on_all_threads, warm, 501).result()
    call_on_all_threads(warm)


def test_spawned_child_takes_a_compiled_module():
    model = nn.LayerNorm(24).requires_grad_(False)
    Child(assert_compiled_like, fuseline.compile(model, strict=True), model, method="spawn").result()


def assert_compiled_like(fast, model):
    x = sample(5, 24)
    assert_same(fast(x), model(x))
    assert fuseline.explain(fast, x).kernels


def test_data_loader_workers(warm):
    rows = sample(800, 500)
    workers = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 240}
    loader = DataLoader(rows, 400, collate_fn=lambda batch: warm(torch.stack(batch)), **workers)
    assert_same(torch.cat(list(loader)), smooth(rows))


def test_fork_while_another_thread_compiles():
    is_compiling, may_end = threading.Event(), threading.Event()

    def dawdle(module):
        is_compiling.set()
        may_end.wait()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(call_on_all_threads, fuseline.compile(smooth, passes=[dawdle]))
        is_compiling.wait()
        os.register_at_fork(before=may_end.set)  # the newest of these runs first
        Child(call_on_all_threads).result()
        other.result()


def test_fork_while_another_thread_checks_the_guards(monkeypatch):
    fast, x = fuseline.compile(smooth, strict=True), sample(4, 500)
    fast(x)
    is_checking, may_end, passes = threading.Event(), threading.Event(), definitions.Unchanged.passes

    def dawdle(*args):
        if not is_checking.is_set():
            is_checking.set()
            may_end.wait()
        return passes(*args)

    monkeypatch.setattr(definitions.Unchanged, "passes", dawdle)
    # With another number of threads, which an earlier test may have left, an earlier guard would fail.
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=[torch.get_num_threads()]) as pool:
        other = pool.submit(fast, x)
        is_checking.wait()
        try:
            Child(lambda: assert_same(fast(x), smooth(x))).result()
        finally:
            may_end.set()
        assert_same(other.result(), smooth(x))


def test_thread_count_changes_between_calls():
    def block(x, w):
        return (x @ w).softmax(-1).sum(0)

    fast, x, w = fuseline.compile(block, strict=True), sample(300, 64), sample(64, 200) / 8
    with torch._dynamo.config.patch(recompile_limit=2):
        on_threads(lambda: assert_same(fast(x, w), block(x, w)), (1, 4, 2, 7, 1))


def test_threads_outlive_the_main_thread(tmp_path):
    def serve():
        threading.main_thread().join()
        call_on_all_threads(width=502)
        (tmp_path / "served").touch()

    Child(lambda: threading.Thread(target=serve, daemon=False).start()).result()
    assert (tmp_path / "served").exists()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_ctrl_c_ends_the_builds_and_the_next_call_works(monkeypatch, tmp_path):
    (hang := tmp_path / "hang").touch()
    (sleepers := tmp_path / "sleepers").touch()
    script = f'if [ -e "{hang}" ]; then sleep 1000 & echo $! >> "{sleepers}"; wait; fi'
    monkeypatch.setenv("CXX", compiler_that(script, tmp_path / "compiler"))

    def is_waiting_for_a_build():
        """Elsewhere the interrupt might land in a finalizer, where Python drops it."""
        frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident])
        return [frame.f_code.co_qualname for frame, _ in frames][:2] == ["Condition.wait", "Future.result"]

    def interrupted():
        def press():
            wait_until(lambda: sleepers.read_text() and is_waiting_for_a_build())
            os.killpg(os.getpid(), signal.SIGINT)  # as a terminal does

        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=press).start()
        fast, x = fuseline.compile(smooth, strict=True), sample(3, 19)
        with pytest.raises(KeyboardInterrupt):
            fast(x)
        wait_until(lambda: not any(map(is_running, sleepers.read_text().split())))
        hang.unlink()
        assert gc.isenabled() and not torch.compiler.is_compiling()
        assert_same(fast(x), smooth(x))

    Child(interrupted).result()


ODD = "a\"b'c */ /* é ??/ \n#error 1 / 0\r\\"


@pytest.mark.parametrize("target", ["cpp", "triton"])
def test_odd_names_stay_text(target):

    @torch.compiler.allow_in_graph
    def twice(x):
        return x * 2

    twice.__name__ = ODD
    scope = {"twice": twice}
    text = "def forward(self, x):\n    return twice(next(iter(self.layers.values()))(x)).pinverse().tanh()"
    exec(compile(text, f"/models/{ODD.replace('/', '|')}", "exec"), scope)
    model = type(ODD, (nn.Module,), {"forward": scope["forward"]})()
    model.layers = nn.ModuleDict({ODD: nn.LayerNorm(19)})
    fast, x = fuseline.compile(model.requires_grad_(False), target=target), sample(3, 19)
    assert_same(fast(x), model(x))

    report = fuseline.explain(fast, x)
    assert report.kernels
    for source in (kernel.source for kernel in report.kernels):
        lines = [line.strip() for line in source.splitlines() if "error" in line and "def " not in line]
        assert all(line.startswith(("# ", "// ")) and not line.endswith("\\") for line in lines)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(
    ("is_training", "calls"), [(False, 100_000), pytest.param(True, 30_000, marks=pytest.mark.sweep)]
)
def test_memory_stays_flat(is_training, calls):
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 4)).train(is_training)
    fast, inputs = fuseline.compile(model, freeze=True, strict=True, dynamic=True), sample(40, 16)
    batches = itertools.cycle([inputs[:rows].clone() for rows in range(17, 40)])

    def after(count):
        with torch.set_grad_enabled(is_training):
            for x in itertools.islice(batches, count):
                fast(x).sum().backward() if is_training else fast(x)
        return sys.getallocatedblocks(), resident_bytes()

    (blocks, resident), (later_blocks, later_resident) = after(500), after(calls)
    assert later_blocks - blocks < 1000
    assert later_resident - resident < 2 << 20


class Wide(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(128, 128), nn.LayerNorm(128), nn.Linear(128, 128))


@fuseline.compile(freeze=True, strict=True)
class DecoratedWide(Wide):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda: fuseline.compile(Wide(), freeze=True, strict=True),
        lambda: torch.compile(Wide(), backend="fuseline", options={"freeze": True, "strict": True}),
        DecoratedWide,
    ],
    ids=["module", "torch.compile", "decorated class"],
)
def test_deleting_a_model_frees_its_arena_and_packed_weights(make, monkeypatch):
    alive, start = weakref.WeakSet(), arena.Arena.__init__
    monkeypatch.setattr(arena.Arena, "__init__", lambda self, *sizes: alive.add(self) or start(self, *sizes))
    fast = make().eval()
    with torch.no_grad():
        fast(sample(9, 128))
    assert len(alive) == 2
    del fast
    for _ in range(3):  # each collection lets go of what the next one frees
        if alive:
            gc.collect()
    assert not alive


def fail(*args, **kwargs):
    raise KeyError("a bug")


def fail_backward(graph, constants, fusions, target, role, compile_graph=pipeline.compile_graph):
    return fail() if role.takes_over else compile_graph(graph, constants, fusions, target, role)


def reject(source, *rest, library=libraries.library):
    return library(f"{source}\n#error a bug", *rest)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "fault", [(aot, "partition", fail), (pipeline, "compile_graph", fail_backward)], ids=["whole", "backward"]
)
def test_fault_in_training(fault, strict, monkeypatch):
    monkeypatch.setattr(*fault)
    fast, x = fuseline.compile(torch.tanh, strict=strict), sample(19).requires_grad_()
    with expecting_a_fault(strict):
        for _ in range(2):
            assert_same(*(torch.autograd.grad(function(x).sum(), x) for function in (fast, torch.tanh)))


@pytest.mark.parametrize("strict", [False, True])
def test_code_that_the_compiler_rejects(strict, monkeypatch):
    monkeypatch.setattr(libraries, "library", reject)
    fast, x = fuseline.compile(torch.neg, strict=strict), sample(19)
    with expecting_a_fault(strict):
        assert_same([fast(x), fast(x)], [-x, -x])


@contextmanager
def expecting_a_fault(strict):
    if strict:
        with pytest.raises(fuseline.Unsupported, match="a bug"):
            yield
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert sum("a bug" in str(warning.message) for warning in caught) == 1


def test_the_warning_of_a_fault_fails_a_test(monkeypatch):
    monkeypatch.setattr(aot, "lower", fail)
    with pytest.raises(Exception, match="Fuseline failed to compile"):
        fuseline.compile(lambda x: x + 4711)(sample(19))


@pytest.mark.parametrize("make", [partial(torch.optim.SGD, lr=0.1, momentum=0.9), torch.optim.AdamW])
def test_optimizer_loses_no_step_to_a_fault_or_ctrl_c(make, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    ours, theirs = (make([nn.Parameter(torch.ones(5))]) for _ in range(2))
    for path in (ours, theirs):
        path.param_groups[0]["params"][0].grad = torch.arange(5.0)
    step = fuseline.compile(ours.step)
    monkeypatch.setattr(pipeline, "to_program", interrupt)
    with pytest.raises(KeyboardInterrupt):
        step()
    monkeypatch.setattr(pipeline, "to_program", fail)
    with expecting_a_fault(strict=False):
        for path in (step, theirs.step) * 2:
            path()
    assert_same(*([path.param_groups[0]["params"], path.state_dict()["state"]] for path in (ours, theirs)))


def test_unclosed_quote_in_cxx_is_a_clear_error(monkeypatch):
    monkeypatch.setenv("CXX", "g++ '-O1")
    with pytest.raises(fuseline.Error, match="CXX is neither"):
        Toolchain.of(host.cpu())
