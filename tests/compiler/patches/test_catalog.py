"""Each patch is still needed, and none can stop working unnoticed.

A probe is a small program that passes with all the patches and fails without one of them. If a new release of
torch passes a probe without its patch, give that patch a `fixed_in`.
"""

import collections
import functools
import gc
import logging
import math
import random
import re
import subprocess
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import assert_same, channels_last, spy, twin
from torch import nn
from torch._dynamo import convert_frame, eval_frame, guards, symbolic_convert
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.scan import scan
from torch._subclasses import fake_tensor
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import fuseline
from fuseline.compiler import torch_internals
from fuseline.compiler.capture import graph_cache
from fuseline.compiler.capture.frame_cache import records
from fuseline.compiler.export.interface import Arguments
from fuseline.compiler.export.variants import trace_variants
from fuseline.compiler.guards import model_state
from fuseline.compiler.patches import catalog
from fuseline.compiler.patches.ops import constants
from fuseline.compiler.rewrites.tracing import fake_mode_of
from fuseline.runtime import host

NEWEST = (2, 14)  # on this release and later ones, each patch without a `fixed_in` must still be needed
PROBES = {}
X = torch.arange(1.0, 5.0)
SHARED = [1.0]
KEY_OF = graph_cache.key_of


def probe(name):
    return functools.partial(PROBES.__setitem__, name)


def compiled(function, **options):
    """The graph's ops run in PyTorch, since only tracing matters here."""
    return fuseline.compile(function, allow_ops="erfinv", **options)


def agree(function, *calls, **options):
    """Each call is a tuple of arguments, or a change to make before the next call."""
    fast = compiled(function, **options)
    for call in calls or [(X,)]:
        if callable(call):
            call()
        else:
            assert_same(fast(*map(twin, call)), function(*map(twin, call)), exact=True)


def agree_in_effects(make, *inputs):
    """`make` gives a new function with state of its own."""
    fast, plain = compiled(make()), make()
    for _ in range(2):
        assert_same(fast(*inputs), plain(*inputs))


def count_graphs(function, *calls, **options):
    fast = compiled(function, **options)
    for call in calls:
        fast(*call)
    return 1 + len(fuseline.explain(fast, *calls[-1]).recompiles)


def traced_ops(function, *inputs):
    names = []

    def stop(module):
        names.extend(str(node.target) for node in module.graph.nodes)
        raise InterruptedError

    with pytest.raises(fuseline.Error, match="InterruptedError"):
        fuseline.compile(function, passes=[stop])(*inputs)
    return " ".join(names)


def during_a_trace(work):
    """What `work()` gives in another thread, while this one is in the middle of compiling."""
    results = []

    def meanwhile(module):
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(work).result())

    compiled(lambda x: x + 1, passes=[meanwhile])(X)
    return results[0]


def count_calls(owner, name, work):
    calls, original = [], getattr(owner, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
        work()
    return len(calls)


def guard_tree(model):
    """The text of the guards that Dynamo walks in each call."""
    trees, build = [], convert_frame.CheckFunctionManager
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(
            convert_frame, "CheckFunctionManager", lambda *a, **k: trees.append(build(*a, **k)) or trees[-1]
        )
        compiled(model)(X)
    return str(trees[0].guard_manager)


@probe("collector.paused")
def _():
    assert not during_a_trace(gc.isenabled)


@probe("dynamo.overheads.without_tokenizing")
def _():
    def double(x):
        return x * 2

    assert count_calls(symbolic_convert, "get_funcname", lambda: agree(lambda x: double(x))) == 0


@probe("dynamo.overheads.without_underlining")
def _():
    def note(module):
        traces.extend(node.stack_trace for node in module.graph.nodes if node.op == "call_function")

    traces = []
    compiled(lambda x: x.sin() + 1, passes=[note])(X)
    assert traces and all(trace.endswith("passes=[note])(X)\n") for trace in traces)


@probe("dynamo.overheads.without_timing_guards")
def _():
    assert count_calls(guards, "profile_guard_manager", lambda: agree(lambda x: x * 2)) == 0


@probe("dynamo.overheads.without_tracebacks")
def _():
    def fail():
        with pytest.raises(RuntimeError):
            compiled(nn.Linear(8, 8))(torch.ones(3, 9))

    assert count_calls(logging.getLogger(fake_tensor.__name__), "handle", fail) == 0


@probe("dynamo.overheads.breaking_at_once")
def _():
    def function(x):
        y = (x + 1).requires_grad_()
        for _ in range(5):
            y = y.sin()
        return y

    assert count_calls(torch._dynamo.output_graph.OutputGraph, "create_proxy", lambda: agree(function)) < 10


@probe("dynamo.symbolic_sizes.history_of_one_model")
def _():
    class Double(nn.Module):
        def forward(self, x):
            return x * 2

    compiled(Double())(torch.ones(3))
    assert count_graphs(Double(), (torch.ones(4),), (torch.ones(5),)) == 2


@probe("dynamo.symbolic_sizes.anticipated")
def _():
    class Cache:
        def get_seq_length(self):
            return 0

    calls = [(torch.ones(2, length, dtype=torch.int64), Cache()) for length in (3, 4)]
    assert count_graphs(lambda tokens, cache: tokens + 1, *calls) == 1


@probe("dynamo.symbolic_sizes.kept_constant")
def _():
    def note(module):
        shapes.extend(node.meta["val"].shape for node in module.graph.output_node().args[0])

    shapes = []
    compiled(lambda points: points + 1, dynamic=True, passes=[note])(torch.ones(300, 3))
    assert [str(size).isdigit() for size in shapes[0]] == [False, True]


@probe("dynamo.symbolic_sizes.shared_by_layers")
def _():
    class Layer:
        def __init__(self):
            self.keys = torch.ones(1, 1, 3, 4)

        def get_seq_length(self):
            return self.keys.shape[2]

    def step(first, layers):
        return [layer.keys + 1 for layer in layers]

    def note(module):
        lengths.extend(str(node.meta["val"].shape[2]) for node in module.graph.output_node().args[0])

    lengths = []
    compiled(step, passes=[note])(Layer(), [Layer(), Layer(), Layer()])
    assert lengths == [lengths[0]] * 3 and not lengths[0].isdigit()


@probe("dynamo.symbolic_sizes.floats_of_one_frame")
def _():
    agree(lambda x, rate: x.clamp(max=rate), (X, 1.5), dynamic=True)
    assert count_graphs(lambda x, rate: x * rate, (X, 1.5), (X, 2.5), dynamic=True) == 1


@probe("python.loop_breaks.outlined")
def _():
    def halved(x):
        for _ in range(2):
            x = x.sin() / x.sum().item()
        return x

    (fast := fuseline.compile(halved))(X)
    assert any("sin" in kernel.name for kernel in fuseline.explain(fast, X).kernels)


@probe("ops.selections.bounded_after_broadcasting")
def _():
    x = X.clone().requires_grad_()
    fuseline.compile(lambda x: x.masked_select(x[:, None] > 0))(x).sum().backward()
    assert_same(x.grad, torch.full((4,), 4.0))


@probe("ops.selections.unique_slices_as_in_eager")
def _():
    agree(lambda x: x.unique_consecutive(dim=-1), (torch.ones(3, 2),))
    assert compiled(lambda x: x.unique(dim=1))(torch.eye(3)).stride() == (1, 3)


@probe("ops.selections.typed_as_in_eager")
def _():
    assert_same(fuseline.compile(lambda x: x.unique(return_counts=True))(X), X.unique(return_counts=True))


@probe("ops.selections.index_checked")
def _():
    fast = fuseline.compile(lambda x, at: x.cos()[at] + 1, dynamic=True)
    fast(X, 2)
    with pytest.raises(IndexError):
        fast(X, 4)


@probe("dynamo.data_sizes.captured")
def _():
    assert_same(fuseline.compile(lambda x: x[x > 2] * 2, strict=True)(X), X[2:] * 2)


@probe("aot.floats.at_run_time")
def _():
    assert count_graphs(lambda x, rate: x.clamp(max=rate), (X, 1.5), (X, 2.5), (X, 3.5)) == 2


@probe("dynamo.model_shortcut.kept_apart")
def _():
    if not model_state.versions_follow_attributes():
        pytest.skip("this Python does not count the writes to an object's attributes")
    assert guard_tree(nn.Sequential(*(nn.PReLU() for _ in range(30)))).count("TENSOR_MATCH") == 1


def traced_for_export(model, args, **options):
    arguments = Arguments(model, args, None, options.get("dynamic_shapes"))
    return trace_variants(model, arguments, [host.target(None)])[1]


@probe("dynamo.transformer_layers.padding_dropped")
def _():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    x, padding = torch.randn(2, 3, 8), torch.arange(3).expand(2, 3).contiguous() > 1
    (variant,) = traced_for_export(model.eval(), (x, None, padding))
    with torch.no_grad():
        assert_same(
            variant.trace.graph(*variant.trace.weights.values(), x, padding), [model(x, None, padding)]
        )


@probe("ops.size_decisions.noted")
def _():
    batch = [{0: torch.export.Dim.DYNAMIC}]
    assert len(traced_for_export(lambda x: -x if x.shape[0] == 1 else x, (X,), dynamic_shapes=batch)) == 2


@probe("ops.convolution_choice.unguarded")
def _():
    batch = [{0: torch.export.Dim.DYNAMIC}]
    assert len(traced_for_export(nn.Conv1d(2, 2, 3), (torch.randn(2, 2, 9),), dynamic_shapes=batch)) == 1


@probe("dynamo.hook_guards.idle_ones_dropped")
def _():
    tables = re.findall(r"\['0'\]\.(\w+_hooks\w*)", guard_tree(nn.Sequential(nn.ReLU())))
    assert set(tables) == {"_forward_hooks", "_forward_pre_hooks"}


@probe("dynamo.missing_guards.caches_emptied")
def _():
    def scale(x, factor=2):
        return x * factor

    def reloaded(x, factor=2, offset=1):
        return x * factor + offset

    def reload():
        scale.__code__, scale.__defaults__ = reloaded.__code__, reloaded.__defaults__

    agree(lambda x: scale(x), (X,), reload, (X,), fullgraph=True)


@probe("dynamo.missing_guards.slots_read_anew")
def _():
    class Box:
        pass

    box = Box()
    agree(lambda x: x + bool(box), (X,), lambda: setattr(Box, "__bool__", lambda self: False), (X,))


@probe("dynamo.missing_guards.reads_guarded")
def _():
    model = nn.Sequential(nn.ReLU())
    agree(model, (X,), lambda: model[0].register_forward_hook(lambda *args: args[-1] * 2), (X,))


@probe("dynamo.missing_guards.absences_guarded")
def _():
    settings = types.ModuleType("settings")
    agree(lambda x: x * getattr(settings, "gain", 1), (X,), lambda: setattr(settings, "gain", 2), (X,))


@probe("dynamo.missing_guards.aliases_guarded")
def _():
    agree(lambda x, items: x + (items is SHARED), (X, SHARED), (X, [1.0]))


@probe("dynamo.missing_guards.constants_compared_exactly")
def _():
    agree(lambda x, zero: 1 / (x * zero), (X, 0.0), (X, -0.0))


@probe("dynamo.other_threads.generator_not_rewound")
def _():
    assert during_a_trace(lambda: torch.rand(())) != torch.rand(())


@probe("dynamo.other_threads.random_not_rewound")
def _():
    assert during_a_trace(random.random) != random.random()


@probe("dynamo.other_threads.not_told_of_compiling")
def _():
    assert not during_a_trace(lambda: bool(torch.compiler.is_compiling()))


@probe("dynamo.transformer_layers.opened")
def _():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.no_grad():
        assert "layer_norm" in traced_ops(layer, torch.ones(2, 3, 8))


@probe("dynamo.distributions.validated_in_the_graph")
def _():
    agree(lambda x: torch.distributions.Normal(x, x, validate_args=True).mean + 1, fullgraph=True)


@probe("dynamo.value_reads.avoided")
def _():
    agree(lambda x: torch.cov(x), fullgraph=True)


@probe("ops.arithmetic.as_in_python")
def _():
    agree(lambda x, count: x * round(count, -1), (X, 17), dynamic=True)


@probe("dynamo.numbers.preserved")
def _():
    agree(lambda x, count: x.long() * max(count, 0.5), (X, 2), dynamic=True)


@probe("numpy.dtypes.corrected")
def _():
    agree(lambda x: torch.from_numpy(np.where(x.numpy() > 2, 0.1, 0.2)), fullgraph=True)


@probe("numpy.calls.checked")
def _():
    def function(x):
        array = x.numpy()
        first = array[0]
        array += 1
        return x + float(first)

    agree(function)


@probe("dynamo.users_patches.inlined")
def _():
    gains, relu = [2], torch.relu
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "relu", lambda x: relu(x) * gains[0])
        agree(lambda x: F.relu(x), (X,), lambda: gains.insert(0, 3), (X,))


@probe("python.graph_breaks.explained")
def _():
    with warnings.catch_warnings(action="error", category=RuntimeWarning):  # of a crash in Dynamo
        agree(lambda x: (x + 1, len(x) in range(9), "a".ljust(len(x)), math.comb(len(x), 2)), dynamic=True)


@probe("python.caught_errors.left_to_python")
def _():
    def function(x, at):
        try:
            x[at]  # a graph would drop this as dead code
        except IndexError:
            return -x
        return x + 1

    agree(function, (X, torch.tensor([9])))


@probe("python.collectives.run_once")
def _():
    def function(x, at):
        dist.all_reduce(x)
        log.append("reduced")
        return x[at]

    log = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    try:
        count_collectives = dist.group.WORLD._get_sequence_number_for_group
        before = count_collectives()
        with pytest.raises(IndexError):
            compiled(function)(X.clone(), torch.tensor([9]))
        assert (log, count_collectives() - before) == (["reduced"], 1)
    finally:
        dist.destroy_process_group()


@probe("python.containers.tracked")
def _():
    def make():
        table = collections.OrderedDict(a=1, b=2, c=3)

        def function(x):
            first = next(iter(table))
            table.move_to_end(first)
            return x * table[first]

        return function

    agree_in_effects(make, X)


@probe("python.data_assignment.checked")
def _():
    def function(front, back):
        old = front.data
        front.data = back + 1
        return old

    agree(function, (X, X))


@probe("python.failed_graphs.run_again_in_python")
def _():
    log = []
    with pytest.raises(IndexError):
        compiled(lambda x, at: (log.append("before"), x[at]))(X, torch.tensor([9]))
    assert log == ["before"]


@probe("python.iterators.kept_lazy")
def _():
    def first(x):
        def items():
            try:
                yield x + 1
            finally:
                log.append("closed")

        item = next(items())
        log.append("went on")
        return item

    log = []
    compiled(first)(X)
    assert log == ["closed", "went on"]


@probe("python.memoized_calls.served_by_their_caches")
def _():
    table = functools.cache(lambda: torch.ones(4))
    table().add_(1)
    agree(lambda x: x * table())


@probe("python.older_releases.corrected")
def _():
    def make():
        items = [1]
        alias = items

        def function(x):
            own = items
            own *= 2
            return x * len(alias)

        return function

    agree_in_effects(make, X)


@probe("python.random_draws.as_in_python")
def _():
    results = []
    for wrap in (compiled, lambda function: function):
        np.random.seed(0)
        results.append(wrap(lambda x: x * np.random.rand())(X))
    assert_same(*results)


@probe("python.side_effects.kept")
def _():
    def make():
        class Counter:
            count = 0

        counter = Counter()

        def function(x):
            Counter.count += 1
            return x * counter.count

        return function

    agree_in_effects(make, X)


@probe("ops.quantized_shapes.corrected")
def _():
    def function(x):
        return torch.fake_quantize_per_tensor_affine(x, 0.5, 0, -8, 7)

    agree(function, dynamic=True, fullgraph=True)


@probe("ops.layouts.corrected")
def _():
    agree(lambda x: (y := F.group_norm(x, 2), y.stride()), (channels_last(2, 4, 3, 5),))


@probe("ops.grouped_matmul.in_any_type")
def _():
    ends = torch.tensor([1, 4], dtype=torch.int32)
    agree(lambda x, w: F.grouped_mm(x, w, offs=ends), (torch.eye(4), torch.ones(2, 4, 4)), fullgraph=True)


@probe("dynamo.scalar_indices.captured")
def _():
    agree(lambda x: x[x.argmax()] + 1, strict=False)
    assert fuseline.explain(compiled(lambda x: x[x.argmax()] + 1), X).graph_breaks == []


@probe("ops.recurrent_layers.admitted")
def _():
    fast = compiled(nn.RNN(4, 2))
    assert not any("uncaptured" in fallback.op for fallback in fuseline.explain(fast, X[None]).fallbacks)


@probe("ops.recurrent_layers.as_loops")
def _():
    assert count_graphs(nn.RNN(4, 2), *[(X.repeat(length, 1),) for length in (2, 3, 5)]) == 2


@probe("ops.packed_sequences.by_masks")
def _():
    fast = compiled(lambda x, lengths: nn.utils.rnn.pack_padded_sequence(x, lengths).data)
    fallbacks = fuseline.explain(fast, X.view(2, 2), torch.tensor([2, 1])).fallbacks
    assert not any("uncaptured" in fallback.op for fallback in fallbacks)


@probe("loops.capture.as_scans")
def _():
    def doubled(x):
        return torch.stack([row * 2 for row in x])

    assert count_graphs(doubled, *[(X.repeat(length, 1),) for length in (2, 3, 5)]) == 2


@probe("loops.operands.may_alias")
def _():
    if torch_internals.RELEASE >= (2, 14):  # in 2.11, eager refuses it too
        with torch.no_grad(), warnings.catch_warnings(action="error"):
            agree(lambda x: torch.cond(x[0] > 0, lambda a, b: a + b, lambda a, b: a - b, (x[:2], x[2:])))


@probe("loops.operands.traced_apart")
def _():
    def program(x):
        total = first = x[0] * 2
        for element in x:
            total = total * element + first
        return total

    assert_same(fuseline.compile(program, dynamic=True, strict=True)(X), program(X))


@probe("loops.integer_carries.as_tensors")
def _():
    def count(x):
        return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x + i), (0, x))[1]

    assert_same(fuseline.compile(count, strict=True)(X), X + 3)


@probe("loops.counted_loops.as_scans")
def _():
    def halve(x):
        return torch.while_loop(lambda x: x.max() > 1, lambda x: (x / 2,), (x,))[0]

    x = torch.full((3,), 7.0, requires_grad=True)
    assert_same(torch.autograd.grad(fuseline.compile(halve, strict=True)(x).sum(), x)[0], x.detach() / 56)


@probe("loops.gradients.by_a_second_scan")
def _():
    def recurrence(xs, weight):
        return scan(lambda h, x: (h @ weight.T + x, h.sum()), torch.zeros(1, 32), xs)[0]

    saved, weight = [], torch.ones(32, 32, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        compiled(recurrence)(torch.ones(9, 1, 32), weight)
    assert 0 < max(saved) <= weight.numel()


@probe("loops.associative_scans.in_order")
def _():
    running_sum = functools.partial(associative_scan, torch.add, dim=0, combine_mode="generic")
    assert count_graphs(lambda x: running_sum(x), *[(X.repeat(length, 1),) for length in (3, 4, 9)]) == 2


@probe("loops.associative_scans.in_order_for_export")
def _():
    def running_sum(x):
        return associative_scan(torch.add, x, 0)

    assert torch.__version__ < "2.14" or traced_for_export(running_sum, (X,))  # earlier, it refuses the CPU


@probe("ops.whole_ops.kept_whole")
def _():
    upsample = functools.partial(F.interpolate, scale_factor=2, mode="bilinear")
    assert "upsample_bilinear2d" in traced_ops(upsample, torch.ones(1, 2, 3, 3))


@probe("ops.composites.corrected")
def _():
    fast = compiled(lambda x, q: x.quantile(q))
    with pytest.raises(RuntimeError):
        fast(X, torch.tensor(-0.1))


@probe("ops.composites.checks_kept")
def _():
    fast = compiled(torch.linalg.inv)
    with pytest.raises(torch.linalg.LinAlgError):
        fast(torch.zeros(2, 2))


@probe("ops.padding.corrected")
def _():
    assert "aten.cat" in traced_ops(lambda x: F.pad(x, (1, 1), "circular"), torch.ones(1, 2, 4))


@probe("ops.whole_attention.kept_whole")
def _():
    attend = functools.partial(F.scaled_dot_product_attention, dropout_p=0.5)
    assert "attention" in traced_ops(attend, *torch.ones(3, 1, 2, 4, 8))


@probe("ops.flex_attention.differentiable_on_cpu")
def _():
    x = torch.ones(1, 1, 2, 4, requires_grad=True)
    assert compiled(lambda x: flex_attention(x, x, x))(x).requires_grad


@probe("ops.flex_attention.fake_corrected")
def _():
    def log_sum(x):
        return flex_attention(x, x, x, return_aux=AuxRequest(lse=True))[1].lse

    assert compiled(log_sum)(torch.ones(1, 1, 2, 4, dtype=torch.float64)).dtype == torch.float64


@probe("ops.flex_attention.masks_made_in_the_graph")
def _():
    def count(x):
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 4, 4, "cpu", _compile=True)
        return x + mask.kv_num_blocks

    assert not fuseline.explain(compiled(count), X).graph_breaks


@probe("ops.flex_attention.floats_fixed")
def _():
    def attend(x, factor):
        return flex_attention(x * factor, x, x, lambda score, *_: score * factor)

    fast, x = fuseline.compile(attend, strict=True), torch.ones(1, 1, 2, 4)
    for factor in (0.5, 1.5):
        assert_same(fast(x, factor), x)


@probe("ops.flex_attention.scores_widened")
def _():
    x = torch.ones(1, 1, 2, 4, dtype=torch.float16)
    attend = functools.partial(flex_attention, score_mod=lambda score, b, h, i, j: score.where(i > j, -1e9))
    assert_same(compiled(attend)(x, x, x), x)


@probe("aot.aliases.inputs_taken_as_apart")
def _():
    fast, shared = compiled(lambda a, b: a.add_(1) + b), torch.zeros(5)
    fast(shared[:4], shared[1:])
    assert_same(fast(torch.zeros(5)[:4], torch.zeros(5)[1:]), torch.ones(4))


@probe("aot.aliases.with_contiguous_gradients")
def _():
    def function(x):
        return (x * 2).unfold(0, 2, 1)

    x, weights = X.clone().requires_grad_(), torch.arange(6.0).view(3, 2)
    assert_same(*(torch.autograd.grad(run(x), x, weights) for run in (compiled(function), function)))


@probe("aot.aliases.without_idle_expansions")
def _():
    def function(x):
        y = x * 1e20
        y.expand(1, 4).fill_(1)
        return y

    agree(function)


@probe("aot.donation.turned_off")
def _():
    x = X.clone().requires_grad_()
    loss = compiled(lambda x: (x @ x.outer(x).tanh()).sin().sum(), dynamic=True)(x)
    loss.backward(retain_graph=True)


@probe("dynamo.gradient_calls.traced")
def _():
    slope = compiled(lambda x: torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0], fullgraph=True)
    assert_same(slope(X.clone().requires_grad_()).detach(), X.cos())


@probe("dynamo.tensor_hooks.kept_outside")
def _():
    def hooked(x):
        (y := x.sin()).register_hook(lambda gradient: gradient * 3)
        return y

    y = compiled(hooked)(X.clone().requires_grad_())
    assert_same(torch.autograd.grad(y.sum(), y)[0], torch.full_like(X, 3))


@probe("aot.unused_draws.kept")
def _():
    def second_draw(x):
        torch.rand(3)
        return x + torch.rand(())

    results = []
    for run in (compiled(second_draw), second_draw):
        torch.manual_seed(0)
        results.append(run(X))
    assert_same(*results)


@probe("python.set_order.as_in_python")
def _():
    agree(lambda x: (x + 1, list({3, x.dim(), 2}), [*set(range(9, 0, -1)) - {x.dim()}]))
    agree(lambda x: (x + 1, [name for name in set(["b", "c", str(x.dim())])]))  # noqa: C405, C416


@probe("python.instance_dictionaries.kept_whole")
def _():
    class Pair:
        def __init__(self, first):
            self.first, self.second = first, 2

    def function(x):
        kept.second, new = 3, Pair(x + 2)
        return vars(Pair(x + 1)), list(vars(kept)), new, vars(new)

    if torch_internals.RELEASE >= (2, 14):
        kept = Pair(1)
        entries, names, new, own = compiled(function, fullgraph=True)(X)
        assert_same((entries, names), ({"first": X + 1, "second": 2}, ["first", "second"]))
        assert own is vars(new)


@probe("dynamo.traces.observed")
def _():
    if torch_internals.RELEASE >= (2, 14):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(graph_cache, "key_of", KEY_OF)
            written = spy(patch, records, "write")
            agree(eval(f"lambda x: x + {random.random()}", {"__name__": "probe"}))
        assert written


@probe("aot.node.handed_over")
def _():
    inner, outer = compiled(lambda x: (y := x.sin(), y * 2))(X.clone().requires_grad_())
    assert_same(torch.autograd.grad(outer.sum(), inner)[0], torch.full_like(X, 2))


@pytest.fixture
def fresh_traces(monkeypatch):
    """Nothing that was traced with a patch may serve without it, or the other way round."""
    monkeypatch.setattr(graph_cache, "key_of", lambda *_: None)
    yield fake_tensor.FakeTensorMode.cache_clear
    fake_tensor.FakeTensorMode.cache_clear()
    symbolic_convert.TensorifyState.clear()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("patch", catalog.PATCHES, ids=lambda patch: patch.name)
def test_a_patch_is_still_needed(patch, fresh_traces, monkeypatch):
    PROBES[patch.name]()
    release = torch_internals.RELEASE
    if release < patch.fixed_in if patch.fixed_in else release >= NEWEST:
        monkeypatch.setattr(catalog, "PATCHES", [other for other in catalog.PATCHES if other is not patch])
        fresh_traces()
        with pytest.raises((Exception, pytest.fail.Exception)):
            PROBES[patch.name]()


def test_rewrites_still_need_real_constants_allowed(monkeypatch):
    fake = fake_tensor.FakeTensorMode().from_tensor(X)
    with fake_mode_of([fake]):
        assert (fake + X).shape == X.shape
    monkeypatch.setattr(constants, "allowed_in", lambda mode: nullcontext())
    with fake_mode_of([fake]), pytest.raises(AssertionError, match="allow_non_fake_inputs"):
        fake + X


def test_dynamo_would_still_turn_validation_off(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    eval_frame.TorchPatcher.patch.__wrapped__()
    assert torch.distributions.Normal(0, -1).scale == -1


def test_torch_compile_still_needs_to_be_handed_the_patches(monkeypatch):
    def signs():
        fast = torch.compile(lambda x, zero: 1 / (x * zero), backend="fuseline", dynamic=False)
        results = [fast(X, zero)[0].sign().item() for zero in (0.0, -0.0)]
        torch.compiler.reset()
        return results

    assert signs() == [1, -1]
    converter = convert_frame.ConvertFrameAssert
    monkeypatch.setattr(converter, "__call__", converter.__call__.__wrapped__)
    assert signs() == [1, 1]


@pytest.mark.parametrize("compile", [fuseline.compile, functools.partial(torch.compile, backend="fuseline")])
def test_a_missing_target_names_the_patch_and_the_release(compile, monkeypatch):
    monkeypatch.delattr("torch._dynamo.variables.builder.make_dupe_guard")
    with pytest.raises(fuseline.Error, match=r"missing_guards\.aliases_guarded.*make_dupe_guard") as caught:
        compile(lambda x: x + 1)(X)
    assert f"torch {torch.__version__}" in str(caught.value)


def test_a_missing_target_in_aot_autograd_is_no_fallback(fresh_traces, monkeypatch):
    monkeypatch.delattr("torch._functorch._aot_autograd.runtime_wrappers.compute_overlapping_inputs")
    with pytest.raises(fuseline.Error, match="inputs_taken_as_apart"):
        agree(lambda x: x + 1)


def test_an_optional_patch_may_lose_its_target(monkeypatch):
    monkeypatch.delattr(guards, "profile_guard_manager")
    with catalog.applied(
        catalog.OWN_FRAME,
        shape_history={},
        forecast=None,
        floats_vary=False,
        observer=None,
        broken_loops=None,
    ):
        assert symbolic_convert.get_funcname(__file__, 50) is None


def test_a_string_that_pytorch_no_longer_has_is_refused():
    assert torch_internals.guard_kinds("ID_MATCH") == ("ID_MATCH",)
    with pytest.raises(fuseline.Error, match=rf"'GONE_MATCH'.*torch {torch.__version__[:4]}"):
        torch_internals.guard_kinds("GONE_MATCH")


@pytest.mark.sweep
def test_a_missing_import_names_our_file():
    program = "import torch._dynamo.source as s, fuseline; del s.SkipGuardSource; fuseline.compile(abs)"
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert f"missing_guards.py does not fit torch {torch.__version__}" in errors
