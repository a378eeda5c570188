"""Compares a function in eager with the same function compiled, or lowered and interpreted."""

import inspect
from contextlib import contextmanager
from functools import cache, partial

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import fuseline
from fuseline.compiler import pipeline
from fuseline.ir.interpreter import interpret
from fuseline.lowering.graph import attributes_of
from fuseline.lowering.schedule.policy import Policy
from fuseline.runtime import host
from fuseline.target import CPUS

# Zero, one, primes, and one past a vector of 4, 8 and 16 lanes.
AWKWARD_SIZES = (0, 1, 5, 9, 17, 131)

TOLERANCES = {
    torch.float64: 1e-11,
    torch.float32: 2e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
}


def sample(*shape, dtype=torch.float32):
    if dtype == torch.bool:
        return torch.rand(shape) > 0.5
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=torch.float64).to(dtype)
    return torch.randint(0 if dtype == torch.uint8 else -100, 100, shape).to(dtype)


def channels_last(*shape, dtype=torch.float32):
    return sample(*shape, dtype=dtype).contiguous(memory_format=torch.channels_last)


def layouts(x):
    """The same elements laid out in other ways: transposed, and with gaps and an offset."""
    yield x.permute(*reversed(range(x.dim()))).contiguous().permute(*reversed(range(x.dim())))
    spaced = x.new_zeros([2 * extent + 1 for extent in x.shape])
    yield spaced[(slice(1, None, 2),) * x.dim()].copy_(x)


def twin(x):
    """A copy with the same strides and offset."""
    if not isinstance(x, torch.Tensor):
        return x
    copy = torch.empty(0, dtype=x.dtype, device=x.device).set_(
        x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride()
    )
    return copy.requires_grad_(x.requires_grad)


@contextmanager
def _setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


# Each is a context that takes a value for one of PyTorch's global settings.
threads = partial(_setting, torch.get_num_threads, torch.set_num_threads)
default_dtype = partial(_setting, torch.get_default_dtype, torch.set_default_dtype)
deterministic = partial(
    _setting, torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms
)
onednn = partial(_setting, torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled)
matmul_precision = partial(_setting, torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)


def on_threads(work, counts=(1, 2, 5)):
    """What `work()` gives on each number of threads."""
    results = []
    for count in counts:
        with threads(count):
            results.append(work())
    return results


def cpu_that_runs_here(name):
    if host.lacks(CPUS[name]):
        pytest.skip(f"this machine cannot run {name}")
    return CPUS[name]


def forget_inspected_classes():
    """Early releases of Python 3.12 keep alive each class that `inspect` has looked into."""
    if hasattr(inspect, "_shadowed_dict_from_mro_tuple"):
        inspect._shadowed_dict_from_mro_tuple.cache_clear()


def spy(monkeypatch, owner, name, at=0):
    """A list that gains the argument at a position whenever the owner's function is called."""
    seen, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: seen.append(args[at]) or function(*args))
    return seen


def assert_same(actual, expected, exact=False):
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(wanted, torch.Tensor):
            assert got == wanted
            continue
        tolerance = 0 if exact else TOLERANCES.get(wanted.dtype.to_real(), 0)
        torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_same_strides(actual, expected):
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if isinstance(wanted, torch.Tensor) and wanted.numel():
            steps = [
                [step for step, extent in zip(x.stride(), x.shape, strict=True) if extent > 1]
                for x in (got, wanted)
            ]
            assert steps[0] == steps[1]


class LazyReport:
    """`explain` runs the kernels again, which most tests can do without."""

    def __init__(self, fast, inputs):
        in_this_mode = torch.set_grad_enabled(torch.is_grad_enabled())
        self._explain = cache(in_this_mode(lambda: fuseline.explain(fast, *map(twin, inputs))))

    def __getattr__(self, name):
        return getattr(self._explain(), name)


def check(fn, *inputs, kernels=None, more=(), exact=False, strides=True, **options):
    """Compares results, their strides and the inputs afterwards. `more` holds further inputs to call with."""
    fast = fuseline.compile(fn, **{"strict": True, **options})
    for given in (inputs, *more):
        ours, theirs = [twin(x) for x in given], [twin(x) for x in given]
        actual, expected = fast(*ours), fn(*theirs)
        assert_same((actual, ours), (expected, theirs), exact)
        if strides:
            assert_same_strides(actual, expected)
    report = LazyReport(fast, inputs)
    if kernels is not None:
        assert len(report.kernels) == kernels, "\n".join(kernel.ir for kernel in report.kernels)
    return report


class Weighted(nn.Module):
    """`fn(*inputs, *weights)`, with the weights as parameters."""

    def __init__(self, fn, *weights):
        super().__init__()
        self.fn, self.weights = fn, nn.ParameterList(weights)

    def forward(self, *inputs):
        return self.fn(*inputs, *self.parameters())


def assert_close_enough(actual, expected):
    """For precision="fast", which is held to TF32's relative error in each row."""
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert got.shape == wanted.shape
        errors, sizes = (x.flatten(1).double().norm(dim=1) for x in (got - wanted, wanted))
        assert (errors <= 4e-4 * sizes).all()


def check_rounded(fn, weights, *calls, freeze=True, **options):
    """Compares `fn(*inputs, *weights)` under precision="fast", for each call's inputs. Gives the kernels."""
    model = Weighted(fn, *weights).eval()
    fast = fuseline.compile(model, freeze=freeze, strict=True, precision="fast", **options)
    with torch.no_grad():
        for inputs in calls:
            assert_close_enough(fast(*inputs), model(*inputs))
        kernels = fuseline.explain(fast, *calls[0]).kernels
    assert any("rounded(" in kernel.ir for kernel in kernels) == host.cpu().has_fast_int16
    return kernels


def lowered(fn, *inputs, symbolic=False):
    """A function's stages and its kernels. Every op must have a rule of its own."""
    module = make_fx(
        torch.func.functionalize(lambda *args: tree_leaves(fn(*args))),
        tracing_mode="symbolic" if symbolic else "fake",
    )(*inputs)
    target = host.target()
    stages = pipeline.prune(pipeline.lower(module.graph, attributes_of(module), target))
    return stages, pipeline.to_kernels(pipeline.optimize(stages, target), Policy(target))


def check_interpreted(fn, *inputs, symbolic=False):
    for program in lowered(fn, *inputs, symbolic=symbolic):
        assert_same(interpret(program, *map(twin, inputs)), fn(*map(twin, inputs)))
