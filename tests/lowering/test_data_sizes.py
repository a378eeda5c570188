"""Sizes that come from data: each program runs with many, one and no selected elements, in one graph."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, check_interpreted, sample, spy, twin
from torch import nn

import fuseline
from fuseline.compiler.patches.python.failed_graphs import Frame
from fuseline.compiler.torch_internals import RELEASE
from fuseline.plan.plan import Call
from fuseline.runtime import launch


@pytest.fixture
def no_rerun(monkeypatch):
    """A frame whose graph raises runs again in Python, which would hide the fault."""

    def rerun(self, error, *_):
        raise error

    monkeypatch.setattr(Frame, "rerun", rerun)


def calls(*shape, counts=(7, 0, 1, 2, 19)):
    """A tensor and a mask of its rows, for each number of selected rows."""
    return [(sample(*shape), torch.randperm(shape[0]) < count) for count in counts]


def assigned(x, mask):
    y = x.clone()
    y[mask] = x[mask].sin() * 2
    return y


def written(x, mask):
    x[mask] += x[mask].cumsum(0)


SELECTIONS = {
    "nonzero": lambda x, mask: ((x > 0) & mask[:, None]).nonzero(),
    "where": lambda x, mask: torch.where((x > 0) & mask[:, None]),
    "argwhere": lambda x, mask: torch.argwhere(mask * x[:, 0]) + 1,
    "masked_select": lambda x, mask: x.masked_select(mask[:, None]).exp(),
    "rows": lambda x, mask: x[mask].softmax(-1),
    "columns": lambda x, mask: x.T[:, mask].softmax(-1),
    "elements": lambda x, mask: x[(x > 0) & mask[:, None]].sum(),
    "twice": lambda x, mask: x[mask][x[mask][:, 0] > 0] * 2,
    "beside an index": lambda x, mask: x[mask, x[mask].argmax(1)],
    "assigned": assigned,
    "written": written,
    "statistics": lambda x, mask: (x[mask].mean(0), x[mask].prod(), (x[mask] > 9).any()),
    "length": lambda x, mask: x / (x[mask].shape[0] + 1),
    "joined": lambda x, mask: torch.cat([x[mask], x[~mask] * 2]).flip(0),
    "sliced": lambda x, mask: (x[mask][:3] + 1, x[mask][1:] * 2),
    "product": lambda x, mask: x[mask] @ x.T,
    "depth": lambda x, mask: x[mask].T @ x[mask],
    "pairs": lambda x, mask: (x[mask] @ x[~mask].T).tanh(),
    "bincount": lambda x, mask: torch.bincount((x[mask, 0].abs() * 9).long(), minlength=2),
    "weighted bincount": lambda x, mask: torch.bincount(mask * 3, x[:, 0]),
    "unique": lambda x, mask: (x[mask] * 2).round().unique(return_inverse=True, return_counts=True),
    "unique_consecutive": lambda x, mask: mask.unique_consecutive(return_counts=True),
    "no columns": lambda x, mask: (mask[0].nonzero(), x[:, :0][mask]),
    "sorted": lambda x, mask: x[mask].sort(0),
    "repeat_interleave": lambda x, mask: x.repeat_interleave(mask * (1 + (x[:, 0] > 1)), dim=0) + 1,
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_selections(name, check, no_rerun):
    first, *more = calls(19, 21)
    slices_in_pytorch = name == "sliced" and RELEASE < (2, 14)  # its tracing forgets the slice's bounds
    check(SELECTIONS[name], *first, more=more, strict=not slices_in_pytorch)


@pytest.mark.parametrize("name", ["nonzero", "columns", "assigned", "repeat_interleave"])
def test_beside_symbolic_sizes(name, check, no_rerun):
    check(SELECTIONS[name], *calls(19, 5)[0], more=calls(23, 9) + calls(300, 70, counts=[250]), dynamic=True)


@pytest.mark.parametrize("name", ["rows", "masked_select", "assigned", "product", "repeat_interleave"])
def test_gradients(name, no_rerun):
    function = SELECTIONS[name]
    fast = fuseline.compile(function, strict=True)
    for x, mask in calls(19, 21):
        x.requires_grad_()
        assert_same(*(torch.autograd.grad(run(x, mask).tanh().sum(), x) for run in (fast, function)))


@pytest.mark.filterwarnings("ignore:std")
def test_gradients_that_divide_by_no_elements():
    def loss(x, mask):
        return F.mse_loss(x[mask], x.flip(0)[mask]) + x[mask].std(0).sum()

    fast = fuseline.compile(loss, strict=True)
    for x, mask in calls(19, 21):
        x.requires_grad_()
        assert_same(*(torch.autograd.grad(run(x, mask), x) for run in (fast, loss)))


@pytest.mark.parametrize("count", [0, 1, 4])
def test_the_interpreter(count):
    for name in ("nonzero", "rows", "masked_select"):
        check_interpreted(SELECTIONS[name], *calls(9, 5, counts=[count])[0], symbolic=True)


def test_unique_keeps_each_nan(check, no_rerun):
    x = torch.tensor([2.0, torch.nan, -torch.inf, 2.0, torch.nan, 0.0])
    check(lambda x: (x.unique(return_counts=True), x.unique_consecutive()), x, more=[(x[:1],), (x[0],)])


def test_verify_and_explain(no_rerun):
    x, mask = calls(19, 21)[0]
    function = SELECTIONS["product"]
    assert_same(fuseline.compile(function, verify=True, strict=True)(x, mask), function(x, mask))
    report = fuseline.explain(fuseline.compile(function), x, mask)
    assert not report.fallbacks and "matmul" in str(report)


def test_what_follows_an_op_of_pytorchs_is_compiled(no_rerun):
    def function(x):
        values, counts = x.unique(return_counts=True)
        return (values * counts).sin()

    fast = fuseline.compile(function, deny_ops="unique")
    for high in (9, 1, 4):
        assert_same(fast(x := torch.randint(high, (30,))), function(x))
    assert len(fuseline.explain(fast, x).kernels) == 1


def branches(x, mask):
    rows = x[mask]
    return rows.sum(0) if len(rows) else x[0]


def written_through(copy):
    def function(x, mask):
        rows = x[mask]
        copy(rows).mul_(2)
        return rows

    return function


AT_ODDS_WITH_TRACING = {
    "contiguous": written_through(lambda rows: rows.T.contiguous()),
    "flatten": written_through(lambda rows: torch.flatten(rows[:, :3])),
    "overload": written_through(lambda rows: torch.ops.aten.reshape.default(rows.T, [-1])),
    "data": written_through(lambda rows: rows.T.contiguous().data),
    "broadcast": lambda x, mask: x[mask] + x[:7],
    "squeeze": lambda x, mask: mask.nonzero().squeeze() + 1,
    "first": lambda x, mask: x[mask][0] * 2,
    "last": lambda x, mask: x[mask][-2] * 2,
    "lookup": lambda x, mask: x[mask][mask.long()],
    "peak": lambda x, mask: x[mask].max(),
    "peaks": lambda x, mask: x[mask].amax(0),
    "place": lambda x, mask: x[mask].argmin(),
    "variance": lambda x, mask: x[mask].var(0, correction=0),
    "pairs": lambda x, mask: x[mask].view(-1, 2, 21) + 1,
    "open shape": lambda x, mask: x[mask].view(len(x[mask]), -1) + 1,
    "attention": lambda x, mask: (x @ x[mask].T).softmax(-1) @ x[mask],
    "logsumexp": lambda x, mask: x[mask].logsumexp(1),
    "branch": branches,
    "iteration": lambda x, mask: [x[at] * 2 for at in mask.nonzero()],
    "range": lambda x, mask: [x * at for at in range(len(x[mask]))],
    "negative repeats": lambda x, mask: x.repeat_interleave(mask.sum() - 2 + mask, dim=0),
    "negative bins": lambda x, mask: torch.bincount(mask.sum() - 2 + mask),
    "long bins": lambda x, mask: torch.bincount(mask * mask.sum() * 2, minlength=19) + x[:, 0],
}


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("name", AT_ODDS_WITH_TRACING)
def test_eagers_answer_or_its_error(name):
    function = AT_ODDS_WITH_TRACING[name]
    fast = fuseline.compile(function)
    for inputs in calls(19, 21):
        try:
            expected = function(*map(twin, inputs))
        except (RuntimeError, IndexError) as error:
            with pytest.raises(type(error)):
                fast(*inputs)
        else:
            assert_same(fast(*inputs), expected)


def test_a_copy_that_is_returned_beside_its_source():
    def function(x, mask):
        return (rows := x[mask]), rows.T.reshape(-1)

    fast = fuseline.compile(function)
    for inputs in calls(19, 21):
        results = [run(*inputs) for run in (fast, function)]
        for _, flat in results:
            flat.zero_()
        assert_same(*results)


def test_a_copy_that_nothing_tells_from_an_alias(no_rerun):
    fast = fuseline.compile(function := lambda x, mask: x[mask].T.reshape(-1), strict=True)
    for inputs in calls(19, 21):
        with torch.inference_mode():
            assert_same(fast(*inputs), function(*inputs))


def test_around_and_inside_a_branch(no_rerun):
    def function(x, mask):
        rows = x[mask]
        chosen = torch.cond(x.sum() > 0, lambda y: y[y > 0].sum() + y, lambda y: y.cos(), (x,))
        return chosen[mask] * rows

    fast = fuseline.compile(function)
    for x, mask in calls(19, 21):
        assert_same([fast(y, mask) for y in (x, -x)], [function(y, mask) for y in (x, -x)])


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(32, 4), nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            out.index_add_(0, rows, F.silu(expert(x[rows])) * weights[rows, slots, None])
        return out


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_routed_experts(freeze, no_rerun):
    model = Mixture().eval()
    fast = fuseline.compile(model, strict=True, freeze=freeze)
    for at, length in enumerate((16, 23, 2, 90)):
        with torch.compiler.set_stance("default" if at < 2 else "fail_on_recompile"):
            assert_same(fast(x := sample(length, 32)), model(x))


@torch.no_grad()
def test_edges_without_self_loops(check, no_rerun, monkeypatch):
    programs = spy(monkeypatch, launch, "_Linker")

    def convolve(x, edges, weight):
        source, target = edges[:, edges[0] != edges[1]]
        degree = torch.bincount(target, minlength=len(x)).clamp(min=1)
        return (torch.zeros_like(x).index_add(0, target, (x @ weight)[source]) / degree[:, None]).relu()

    first, *more = [(sample(n, 16), torch.randint(n, (2, 5 * n + 1)), sample(16, 16)) for n in (20, 33, 8)]
    check(convolve, *first, more=[*more, (more[0][0], more[0][1] * 0, more[0][2])])
    assert not any(isinstance(step, Call) and not step.measures for step in programs[-1].plan.steps)


def test_weighted_counts_of_nothing_are_integers():
    def function(x, mask):
        return torch.bincount(mask.nonzero()[:, 0], x[mask])

    fast = fuseline.compile(function, strict=True)
    for x, mask in calls(19):
        assert_same(fast(x, mask), function(x, mask))
