"""`fuseline.explain` and its report."""

import copy
import dataclasses
import random
import sys
from collections import deque
from html.parser import HTMLParser
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_same
from torch import nn

import fuseline
from fuseline.diagnostics.explain import recorder
from fuseline.diagnostics.report.summary import IDLE_NOTE


@torch.library.custom_op("explained::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


opaque.register_fake(torch.empty_like)


def with_a_fallback(x):
    return opaque(F.gelu(x)).tanh()


def ops_of(report):
    return " ".join(op for kernel in report.kernels for op in kernel.ops)


def test_kernels_and_fallbacks_as_data():
    report = fuseline.explain(with_a_fallback, torch.randn(7))
    assert isinstance(report, fuseline.Report)
    assert ops_of(report).index("gelu") < ops_of(report).index("tanh")
    assert all(kernel.name and kernel.ir and kernel.source for kernel in report.kernels)
    (fallback,) = report.fallbacks
    assert "opaque" in fallback.op and fallback.reason


def test_the_report_as_text():
    report = fuseline.explain(with_a_fallback, torch.randn(7))
    text = str(report)
    assert text.splitlines()[0].endswith(", 1 fallback")
    assert all(kernel.name in text for kernel in report.kernels)
    assert report.fallbacks[0].op in text


def test_a_plain_module_and_keyword_arguments():
    report = fuseline.explain(nn.Sequential(nn.Linear(4, 4)), input=torch.randn(3, 4))
    assert "addmm" in ops_of(report) and report.kernels[0].lines[0].startswith("linear.py:")
    assert "tanh" in ops_of(fuseline.explain(lambda model: model.tanh(), model=torch.randn(3)))


def test_a_strict_callable_reports_and_stays_strict():
    fast, x = fuseline.compile(with_a_fallback, strict=True), torch.randn(7)
    assert len(fuseline.explain(fast, x).fallbacks) == 1
    with pytest.raises(fuseline.Unsupported, match="opaque"):
        fast(x)


def test_it_reports_what_runs_for_these_arguments_without_compiling_again():
    def function(x, breaks):
        if breaks:
            torch._dynamo.graph_break()
            return x.sin()
        return x.tanh()

    graphs, x = [], torch.randn(7)
    fast = fuseline.compile(function, passes=[graphs.append])
    fast(x, True), fast(x, False)
    whole, broken = fuseline.explain(fast, x, False), fuseline.explain(fast, x, True)
    assert len(graphs) == 2
    assert "tanh" in ops_of(whole) and "sin" not in ops_of(whole) and not whole.fallbacks
    assert "sin" in ops_of(broken) and "tanh" not in ops_of(broken)
    (fallback,) = broken.fallbacks
    assert "graph break at test_explain.py:" in fallback.reason


def test_a_nested_break_is_reported_once_and_kernels_come_in_launch_order():
    def inner(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.tanh()

    report = fuseline.explain(lambda x: inner(x.exp()).relu(), torch.randn(7))
    assert len(report.fallbacks) == 1
    positions = [ops_of(report).index(op) for op in ("exp", "sin", "tanh", "relu")]
    assert positions == sorted(positions)


def test_the_options_of_a_wrapped_compiled_function_count():
    fast = torch.no_grad()(fuseline.compile(lambda x: x.tanh() + 1, deny_ops=["tanh"]))
    assert [fallback.op for fallback in fuseline.explain(fast, torch.randn(7)).fallbacks] == ["tanh"]


def test_a_kernel_has_its_lines_traffic_and_time(target):
    def chain(x, y):
        z = x + y
        return z.tanh() * 2

    fast = fuseline.compile(chain, target=target, dynamic=True)
    for rows in (6, 10):
        report = fuseline.explain(fast, torch.randn(rows, 8), torch.randn(8))
        (kernel,), size = report.kernels, rows * 8 * 4
        first = chain.__code__.co_firstlineno
        assert kernel.lines == (f"test_explain.py:{first + 1}", f"test_explain.py:{first + 2}")
        assert (report.bytes_before, report.bytes_after) == (6 * size + 32, 2 * size + 32)
        assert (kernel.bytes, kernel.flops) == (report.bytes_after, 3 * rows * 8)
        assert kernel.gb_per_second == kernel.bytes / kernel.seconds / 1e9 > 0
    assert ("interpreter" in str(report)) == (target == "triton")


def test_a_matmul_counts_its_products_and_a_lookup_only_its_rows():
    x, ids, table = torch.randn(3, 4), torch.tensor([7, 2]), torch.randn(1000, 4)
    assert fuseline.explain(torch.mm, x, torch.randn(4, 5)).kernels[0].flops == 2 * 3 * 4 * 5
    assert fuseline.explain(F.embedding, ids, table).bytes_after == 2 * 8 + 2 * (2 * 4 * 4)


def test_the_padding_of_a_split_reduction_is_no_work():
    fast = fuseline.compile(lambda x: x.exp().sum(), dynamic=True)
    assert fuseline.explain(fast, torch.ones(5, 8)).kernels[0].flops == 2 * 40 + 1  # one chunk
    assert fuseline.explain(fast, torch.ones(3, 3000)).kernels[0].flops == 2 * 9000 + 2


def test_time_outside_graphs_leaves_out_compiling_and_rehearsals(monkeypatch):
    waits = []
    monkeypatch.setattr(recorder, "time", SimpleNamespace(perf_counter=lambda: sum(waits)))

    @torch.library.custom_op("explained::slow", mutates_args=())
    def slow(x: torch.Tensor) -> torch.Tensor:
        waits.append(10)
        return x.clone()

    slow.register_fake(torch.empty_like)
    fast = fuseline.compile(lambda x: slow(x).tanh(), passes=[lambda graph: waits.append(100)])
    report = fuseline.explain(lambda x: (waits.append(1), fast(x), waits.append(2)), torch.randn(7))
    assert {10, 100} < set(waits)
    assert "up to 3.00 s outside" in str(report) and "up to 3.00 s more outside" in report._repr_html_()


def test_a_fallback_counts_in_the_traffic():
    report = fuseline.explain(with_a_fallback, torch.randn(7))
    assert report.bytes_before == report.bytes_after == 3 * 2 * 7 * 4


def test_refused_fusions_have_reasons():
    def attend(x, w):
        return (x @ w).softmax(-1)

    report = fuseline.explain(attend, torch.randn(5, 4), torch.randn(4, 6))
    (refused,) = report.refused_fusions
    assert (refused.first, refused.second) == ("aten.mm.default", "aten._softmax.default")
    assert "tiles" in refused.reason and refused.reason in str(report)
    apart = fuseline.compile(lambda x: x.sin().tanh(), disable_fusions="pointwise")
    assert "disabled" in fuseline.explain(apart, torch.randn(7)).refused_fusions[0].reason


def test_recompiles_and_compile_time_from_before_the_report():
    fast = fuseline.compile(lambda x: x.tanh(), passes=[lambda graph: None])
    assert not fuseline.explain(fast, torch.randn(7)).recompiles
    fast(torch.randn(7, dtype=torch.float64))
    report = fuseline.explain(fast, torch.randn(7))
    (recompile,) = report.recompiles
    assert "test_explain.py" in recompile.code and recompile.reason == "x has the type Double, not Float"
    assert report.compile_seconds.keys() >= {
        "Dynamo",
        "AOTAutograd",
        "lowering and fusion",
        "code generation",
    }
    assert min(report.compile_seconds.values()) > 0
    assert report.compile_seconds == fuseline.explain(fast, torch.randn(7)).compile_seconds


def test_a_recompile_tells_why_each_earlier_version_did_not_fit():
    fast, x = fuseline.compile(lambda x: x.tanh()), torch.randn(7)
    fast(x), fast(x.double())
    reason = fuseline.explain(fast, torch.randn(3)).recompiles[-1].reason
    assert reason == "x has the type Float, not Double; dimension 0 of x has the size 3, not 7"


def test_a_recompile_tells_which_condition_on_the_sizes_failed():
    fast = fuseline.compile(lambda x: x.tanh(), dynamic=True, allow_ops="erfinv")
    fast(torch.ones(3, 5))
    (recompile,) = fuseline.explain(fast, torch.ones(1, 4)).recompiles
    assert recompile.reason.startswith("dimension 0 of x has the size 1")


class Scorer(torch.nn.Module):
    def forward(self, x, bias=None, mode="sum", **extras):
        scores = x * len(mode) * (1 + len(extras))
        return scores if bias is None else scores + bias


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"x": torch.ones(1)}, "dimension 0 of x has the size 1 or 0, which gets its own version"),
        ({"x": torch.ones(3, 2)}, "x has the rank 2, not 1"),
        ({"x": torch.ones(3, requires_grad=True)}, "x now requires gradients"),
        ({"bias": torch.ones(3)}, "bias is no longer None"),
        ({"mode": "mean"}, "mode is no longer 'sum'"),
        ({"task": "query"}, "extras is no longer empty"),
    ],
)
def test_a_recompile_names_the_model_and_says_what_changed(change, reason):
    fast = fuseline.compile(Scorer(), dynamic=True, allow_ops="erfinv")
    fast(torch.ones(3))
    (recompile,) = fuseline.explain(fast, **{"x": torch.ones(3), **change}).recompiles
    assert (recompile.code, recompile.reason) == ("Scorer.forward", reason)


def test_a_call_that_fuseline_has_no_part_in_says_so():
    report = fuseline.explain(torch.compile(lambda x: x.tanh(), backend="eager"), torch.randn(7))
    assert all(
        "ran nothing that Fuseline has compiled" in text for text in (str(report), report._repr_html_())
    )
    assert IDLE_NOTE not in str(fuseline.explain(lambda x: x.tanh(), torch.randn(7)))


@torch._dynamo.config.patch(recompile_limit=2)
def test_recompiles_are_told_at_the_limit():
    fast, x = fuseline.compile(lambda x, key: x.tanh() if key else x), torch.randn(7)
    fast(x, "a"), fast(x, "b")
    with pytest.warns(RuntimeWarning, match="recompile limit"):
        reports = [fuseline.explain(fast, x, key) for key in "bcd"]
    assert [[recompile.reason for recompile in report.recompiles] for report in reports] == [
        ["key is no longer 'a'"]
    ] * 3


def state_of(model, optimizer):
    gradients = [parameter.grad for parameter in model.parameters()]
    state = (model.state_dict(), gradients, optimizer.state_dict(), torch.get_rng_state(), random.getstate())
    return copy.deepcopy(state)


@pytest.mark.parametrize("compiles_step", [True, False])
def test_a_training_step_is_reported_and_undone(target, compiles_step):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), torch.randn(6, 4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    fast = fuseline.compile(model, target=target)
    update = fuseline.compile(optimizer.step, target=target) if compiles_step else optimizer.step

    def step(x):
        optimizer.zero_grad(set_to_none=random.random() < 0)
        fast(x).square().sum().backward()
        update()
        scheduler.step()

    for _ in range(2):  # without gradients and momentum, and with
        before = state_of(model, optimizer)
        report = fuseline.explain(step, x)
        assert_same(state_of(model, optimizer), before, exact=True)
        step(x)
    assert scheduler.last_epoch == 2 and model[0].num_batches_tracked == 2
    assert "backward" in ops_of(report) and not report.fallbacks
    assert (report.kernels[-1].name == "sgd") == compiles_step
    assert "Backward pass" in report._repr_html_() and "(backward)" in str(report)


@pytest.mark.parametrize("route", ["class", "instance", "class method", "module", "import", "argument"])
def test_state_in_a_class_or_a_python_module_is_put_back(route, monkeypatch):
    fast, x = fuseline.compile(torch.tanh), torch.randn(6, 4)

    class Base:
        head = nn.BatchNorm1d(4)
        optimizer = torch.optim.SGD(head.parameters(), lr=1.0, momentum=0.9)

    class App(Base):
        @classmethod
        def step(cls, x):
            cls.head(fast(x)).exp().sum().backward()
            cls.optimizer.step()

        def __call__(self, x):
            self.step(x)

    def importing(x):
        from my_training import parts

        parts.app.step(x)

    package = ModuleType("my_training")
    package.parts = ModuleType("my_training.parts")
    package.parts.app = App
    monkeypatch.setitem(sys.modules, package.__name__, package)
    call = {
        "class": [lambda x: App.step(x)],
        "instance": [App()],
        "class method": [App.step],
        "module": [lambda x: package.parts.app.step(x)],
        "import": [importing],
        "argument": [lambda given, x: given.parts.app.step(x), package],
    }[route]
    before = state_of(App.head, App.optimizer)
    assert ops_of(fuseline.explain(*call, x)) == "aten.tanh.default"
    assert_same(state_of(App.head, App.optimizer), before, exact=True)


def test_own_generators_deques_sets_and_slots_are_put_back():
    @dataclasses.dataclass(slots=True)
    class Cache:
        keys: torch.Tensor
        last: torch.Tensor = dataclasses.field(init=False)

    def generators():
        bits = np.random.PCG64(0)
        return [np.random.default_rng(0), np.random.RandomState(bits), random.Random(0)]

    def step(model, cache):
        cache.keys.add_(1)
        cache.keys = cache.last = fast(cache.keys)
        model.window.append(cache.keys)
        model.seen.add(model.secret.random())
        return [generator.random() for generator in model.generators]

    model, cache, fast = nn.Module(), Cache(x := torch.zeros(7)), fuseline.compile(torch.tanh)
    model.window, model.seen = deque([1, 2], maxlen=2), {3}
    model.generators, model.secret = generators(), random.SystemRandom()
    fuseline.explain(step, model, cache)
    assert (model.window, model.seen) == (deque([1, 2]), {3})
    assert cache.keys is x and not x.any() and not hasattr(cache, "last")
    assert step(model, cache) == [generator.random() for generator in generators()]


def test_arguments_end_as_they_were_even_after_an_error():
    class Cache:
        def __init__(self):
            self.keys, self.length = [], 0

    def function(x, cache, generator, fails):
        x.add_(1)
        cache.keys.append(x * 2)
        cache.length += 1
        torch._dynamo.graph_break()
        x.numpy()[0] = torch.rand((), generator=generator)
        x.unsqueeze_(0)
        if fails:
            raise ValueError("late")

    x, cache, generator = torch.zeros(7), Cache(), torch.Generator()
    state = generator.get_state()
    fuseline.explain(function, x, cache, generator, False)
    with pytest.raises(ValueError, match="late"):
        fuseline.explain(function, x, cache, generator, True)
    assert x.tolist() == [0] * 7 and x._version == 0
    assert vars(cache) == {"keys": [], "length": 0} and torch.equal(generator.get_state(), state)


def test_a_pending_backward_pass_is_not_disturbed():
    leaf = torch.randn(7, requires_grad=True)
    x = leaf.exp()
    assert fuseline.explain(nn.ReLU(inplace=True), x).kernels
    fuseline.explain(lambda x: x.mul_(-1).sum().backward(), x)
    assert leaf.grad is None
    x.sum().backward()
    assert_same((x, leaf.grad), (leaf.exp(), leaf.exp()))


def test_rehearsals_do_not_change_what_the_call_computes():
    fast, seen = fuseline.compile(lambda x: x.add_(1) + torch.rand(7)), []
    fuseline.explain(lambda x: seen.append(fast(x)), x := torch.zeros(7))
    assert_same(seen, [fast(x)], exact=True)


def test_a_lazy_module_stays_initialized():
    model, x = nn.LazyLinear(4), torch.randn(3, 4)
    fuseline.explain(model, x)
    assert_same(model(x), F.linear(x, model.weight, model.bias))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_names_stay_text(tmp_path):
    name, scope = '<img src=x onerror="alert(1)">&amp;{{1}}\x1b[2J.py', {"opaque": opaque}
    exec(
        compile("def f(x):\n x = opaque(x.sin())\n if x.sum() > 0: x = -x\n return x.tanh()", name, "exec"),
        scope,
    )
    scope["f"].__qualname__ = "</title></style><script>é"
    report = fuseline.explain(scope["f"], torch.randn(7))
    report.save(tmp_path / "the report.html")
    assert "\x1b" not in str(report) and len(report.graph_breaks) == 1
    for page in (Page((tmp_path / "the report.html").read_text("utf-8")), Page(report._repr_html_())):
        tags = {tag for tag, _ in page.tags}
        assert "svg" in tags and tags.isdisjoint({"script", "img", "link"})
        assert not any(tag.keys() & {"src", "href", "onerror"} for _, tag in page.tags)
        assert name.partition("\x1b")[0] in page.text and scope["f"].__qualname__ in page.text
        assert all(kernel.source in page.text and kernel.ir in page.text for kernel in report.kernels)
        clickable = {tag["for"] for _, tag in page.tags if "for" in tag}
        assert clickable == {
            one_tag["id"] for tag, one_tag in page.tags if tag == "input" and "id" in one_tag
        }


def test_a_report_without_kernels_and_a_bad_path(tmp_path):
    report = fuseline.explain(lambda x: x, torch.randn(7))
    assert str(report) == "0 kernels, 0 fallbacks" and "<svg" not in report._repr_html_()
    with pytest.raises(fuseline.Error, match="No such file"):
        report.save(tmp_path / "missing" / "report.html")


def test_a_key_value_cache_and_frozen_weights_serve_on():
    class Counting(nn.Linear):
        def forward(self, x):
            self.steps[self.at] = x.sum()
            self.at += 1
            return super().forward(x)

    model, x = Counting(4, 4).eval(), torch.randn(3, 4)
    model.steps, model.at = nn.Buffer(torch.zeros(1000)), nn.Buffer(torch.zeros(1, dtype=torch.long))
    fast = fuseline.compile(model, freeze=True)
    with torch.inference_mode():
        report = fuseline.explain(fast, x)
        assert model.at == 0 and not model.steps.any()
        assert report.bytes_after <= report.bytes_before < model.steps.nbytes
        assert_same(fast(x), F.linear(x, model.weight, model.bias))


def test_tensors_of_any_kind_may_be_within_reach():
    plain = torch.arange(6.0).reshape(2, 3)
    untouched = [plain.to("meta"), plain.to_mkldnn(), plain.expand(4, 2, 3), plain[:0]]
    untouched += [torch.nested.nested_tensor([plain, plain], layout=torch.jagged), plain.cfloat().conj()]
    written = [plain.to_sparse(), plain.cdouble(), plain.clone().t(), plain > 1, plain * torch.nan]
    before, fast = copy.deepcopy(written), fuseline.compile(torch.tanh)

    def function(untouched, written):
        for text in written:
            text.zero_()
        return fast(plain)

    assert fuseline.explain(function, untouched, written).kernels
    assert_same(written, before, exact=True)


def test_only_the_kernel_that_computes_attention_is_named_after_it():
    def block(q, weight):
        return F.scaled_dot_product_attention(q, q, q).flatten(0, 2) @ weight

    report = fuseline.explain(block, torch.randn(1, 2, 8, 16), torch.randn(16, 16))
    assert [kernel.name for kernel in report.kernels] == ["scaled_dot_product_attention", "matmul"]


def test_a_kernel_is_named_after_its_heavy_op_first():
    def masked(q):
        at = torch.arange(8)
        return F.scaled_dot_product_attention(q, q, q, at[:, None] + 1 >= at)

    assert fuseline.explain(masked, torch.randn(1, 2, 8, 16)).kernels[-1].name.startswith("scaled_dot")
    report = fuseline.explain(lambda x, w: (-x @ w).relu(), torch.randn(3, 4), torch.randn(4, 5))
    assert [kernel.name for kernel in report.kernels] == ["matmul_neg_relu"]
