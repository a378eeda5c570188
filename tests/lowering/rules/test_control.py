"""`scan`, `while_loop` and `cond`, against the same loops in plain Python."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import Weighted, assert_same, lowered, on_threads, sample
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.scan import scan
from torch.utils._pytree import tree_map

import fuseline
from fuseline.compiler import torch_internals
from fuseline.ir.interpreter import interpret
from fuseline.ir.printer import graph_text
from fuseline.lowering.rules import registry


def plain_scan(step, carry, xs, dim=0, reverse=False):
    ys, length = [], torch.utils._pytree.tree_leaves(xs)[0].shape[dim]
    for at in range(length)[:: -1 if reverse else 1]:
        carry, y = step(carry, tree_map(lambda x: x.select(dim, at), xs))  # noqa: B023
        ys.append(y)
    return carry, tree_map(lambda *rows: torch.stack(rows), *ys[:: -1 if reverse else 1])


def plain_while(test, step, carries):
    while test(*carries):
        carries = step(*carries)
    return carries


def plain_cond(condition, first, second, operands):
    return (first if condition else second)(*operands)


class Plain:
    scan, while_loop, cond = map(staticmethod, (plain_scan, plain_while, plain_cond))


class Traced:
    scan, while_loop, cond = map(staticmethod, (scan, torch.while_loop, torch.cond))


def agrees(program, *calls, **options):
    """The program takes the three ops first. Later calls than the second may not compile again."""
    fast = fuseline.compile(lambda *inputs: program(Traced, *inputs), **{"strict": True, **options})
    for at, inputs in enumerate(calls):
        with torch.compiler.set_stance("default" if at < 2 else "fail_on_recompile"):
            assert_same(fast(*inputs), program(Plain, *inputs))
    return fast


def recurrence(ops, xs, weight, start):
    def step(state, x):
        state = (state @ weight + x).tanh()
        return state, state.clone()

    return ops.scan(step, start, xs)


def root(ops, a):
    def step(x, steps):
        return (x + a / x) / 2, steps + 1

    return ops.while_loop(lambda x, _: (x * x - a).abs().max() > 1e-4, step, (a.clone(), a.new_zeros(())))


def either(ops, x):
    return ops.cond(x.sum() > 0, lambda x: x.softmax(-1), lambda x: x.tanh() * 2, (x,))


def nest(ops, xs):
    def step(state, x):
        state = ops.cond(x.sum() > 0, lambda a, b: a + b, lambda a, b: a - b.flip(0), (state, x))
        (state,) = ops.while_loop(lambda v: v.abs().max() > 1, lambda v: (v / 2,), (state,))
        return state, state.sum()

    return ops.scan(step, xs.new_zeros(xs.shape[1:]), xs)


def test_a_recurrence_at_any_length(target):
    weight, start = sample(16, 16) / 4, sample(4, 16)
    agrees(recurrence, *[(sample(n, 4, 16), weight, start) for n in (5, 8, 31)], target=target)


def test_each_step_is_one_kernel_and_its_weight_is_packed_once():
    inputs = sample(40, 4, 64), sample(64, 64) / 8, sample(4, 64)
    kernels = fuseline.explain(agrees(recurrence, inputs), *inputs).kernels
    (step,) = [kernel.ir for kernel in kernels if "contract(" in kernel.ir]
    assert "tanh" in step and "panels" in step


def test_an_open_loop(target):
    agrees(root, (torch.rand(100) * 9 + 0.5,), (torch.ones(7),), (torch.rand(3) + 2,), target=target)


def test_a_loop_longer_than_one_round():
    def count(ops, limit):
        return ops.while_loop(lambda a, _: a < limit, lambda a, b: (a + 1, a + b), (limit * 0, limit * 0))

    agrees(count, *[(torch.tensor(n),) for n in (0, 1, 255, 256, 257, 1001)])


def test_a_branch(target):
    agrees(either, (torch.rand(5, 9),), (-torch.rand(5, 9),), target=target)


def test_a_branch_on_a_size():
    def by_size(ops, x):
        return ops.cond(x.shape[0] > 4, lambda x: x.sum(0), lambda x: x.amax(0), (x,))

    agrees(by_size, *[(sample(n, 3),) for n in (3, 6)], dynamic=True)


def test_nested(target):
    agrees(nest, (sample(6, 5),), (sample(9, 5),), (sample(4, 5),), target=target)


@pytest.mark.parametrize("program", [recurrence, root, either, nest])
def test_the_interpreter_knows_them(program):
    inputs = (
        (sample(5, 2, 3), sample(3, 3), sample(2, 3)) if program is recurrence else (torch.rand(4, 3) + 1,)
    )
    forms = lowered(lambda *inputs: program(Traced, *inputs), *inputs)
    for form in forms:
        assert_same(interpret(form, *inputs), program(Plain, *inputs))
    assert " lies in " in graph_text(forms[0])


def test_several_carries_backwards_along_a_dimension(target):
    def program(ops, a, b):
        def step(carry, x):
            total, peak = carry[0] * x[0] + x[1], torch.maximum(carry[1], x[1].mT)
            return (total, peak), (total.sum(), (peak > 0).long())

        start = a[:, 0] * 0, a[:, 0].mT.contiguous() - 9
        return ops.scan(step, start, (a.movedim(1, 0), b.movedim(1, 0)), reverse=True)

    agrees(program, (sample(3, 7, 5), sample(3, 7, 5)), target=target)


def test_carries_that_swap_and_share_a_start():
    def fibonacci(ops, xs):
        zero = xs.new_zeros(4)
        return ops.scan(lambda c, x: ((c[1] + 0, c[0] + c[1] + x), c[0] * 1), (zero, zero + 0), xs), zero + 1

    agrees(fibonacci, (sample(9, 4),))


def test_a_broadcast_sequence_is_computed_row_by_row():
    def selective(ops, dt, a, c):
        def step(state, x):
            state = x[0] * state + 1
            return state, state @ x[1]

        return ops.scan(step, torch.zeros_like(a), ((dt[:, :, None] * a).exp(), c))[1]

    inputs = torch.rand(50, 24), -torch.rand(24, 16), sample(50, 16)
    kernels = fuseline.explain(agrees(selective, inputs), *inputs).kernels
    assert not any(f"[{50 * 24 * 16}]" in kernel.ir for kernel in kernels)


def test_any_number_of_threads():
    inputs = sample(20, 8, 192), sample(192, 192) / 16, sample(8, 192)
    fast = agrees(recurrence, inputs)
    first, *others = on_threads(lambda: fast(*inputs))
    assert_same(others, [first] * 2, exact=True)
    wide = torch.rand(300_000) + 0.5
    fast = agrees(root, (wide,))
    assert_same(on_threads(lambda: fast(wide)), [root(Plain, wide)] * 3)


def test_an_op_of_pytorchs_in_a_body():
    def program(ops, xs):
        return ops.scan(lambda state, x: (torch.linalg.solve(x, state), state.sum()), xs[0, 0] * 1, xs)

    xs = sample(4, 3, 3) + 4 * torch.eye(3)
    report = fuseline.explain(agrees(program, (xs,), strict=False), xs)
    assert report.fallbacks and all("linalg" in fallback.op for fallback in report.fallbacks)


def test_a_bad_index_raises_only_where_it_is_reached():
    def look_up(ops, table, at, wanted):
        return ops.cond(wanted, lambda: F.embedding(at, table), lambda: table[:2] * 2, ())

    table, bad = sample(4, 3), torch.tensor([1, 9])
    fast = agrees(look_up, (table, bad, torch.tensor(False)))
    with pytest.raises(IndexError):
        fast(table, bad, torch.tensor(True))

    def chase(ops, table, at):
        return ops.while_loop(lambda at: (at >= 0).all(), lambda at: (table.gather(0, at),), (at,))

    fast = agrees(chase, (torch.tensor([1, 2, -1]), torch.tensor([0])))
    with pytest.raises((IndexError, RuntimeError)):
        fast(torch.tensor([1, 7, -1]), torch.tensor([0]))


def gradients(function, *inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    results = torch.utils._pytree.tree_leaves(function(*leaves))
    return torch.autograd.grad(sum(result.sin().sum() for result in results), leaves)


@pytest.mark.parametrize("program", [recurrence, either])
def test_gradients(program):
    inputs = (sample(6, 2, 8), sample(8, 8) / 3, sample(2, 8)) if program is recurrence else (sample(4, 3),)
    fast = fuseline.compile(lambda *inputs: program(Traced, *inputs), strict=True)
    assert_same(gradients(fast, *inputs), gradients(lambda *inputs: program(Plain, *inputs), *inputs))


@torch.no_grad()
def test_frozen_weights_are_packed_ahead():
    weight, start = sample(32, 32) / 6, sample(3, 32)
    model = Weighted(lambda xs, weight, start: recurrence(Traced, xs, weight, start), weight, start).eval()
    fast, xs = fuseline.compile(model, freeze=True, strict=True), sample(10, 3, 32)
    assert_same(fast(xs), recurrence(Plain, xs, weight, start))
    assert not any("where" in kernel.ir for kernel in fuseline.explain(fast, xs).kernels)


def test_export(tmp_path):
    length = torch.export.Dim("length", min=2)
    fuseline.export(
        lambda xs: nest(Traced, xs), tmp_path / "saved", (sample(6, 5),), dynamic_shapes=({0: length},)
    )
    saved = fuseline.load(tmp_path / "saved")
    for xs in (sample(6, 5), sample(41, 5)):
        assert_same(saved(xs), nest(Plain, xs))


@pytest.mark.parametrize("program", [root, either, nest])
def test_verify_raises_no_alarm(program):
    agrees(program, (torch.rand(6, 5) + 1,), verify=True)


def test_verify_finds_a_wrong_body(monkeypatch):
    monkeypatch.setitem(registry._rules, "aten.tanh.default", registry.find_rule(torch.ops.aten.sin.default))
    fast = fuseline.compile(lambda *inputs: recurrence(Traced, *inputs)[1], verify=True)
    with pytest.raises(fuseline.Error, match="kernels of scan disagree"):
        fast(sample(5, 2, 3), sample(3, 3), sample(2, 3))


pointwise = pytest.mark.skipif(torch.__version__ < "2.14", reason="this mode refuses the CPU")


def affine_maps(a, b, **options):
    return associative_scan(lambda x, y: (x[0] * y[0], y[0] * x[1] + y[1]), (a, b), dim=1, **options)[1]


@pytest.mark.parametrize(
    "options", [{"combine_mode": "generic"}, pytest.param({"reverse": True}, marks=pointwise)], ids=str
)
def test_an_associative_scan_and_its_gradients_at_any_length(options):
    fast = fuseline.compile(partial(affine_maps, **options), strict=True)
    plain = partial(affine_maps, **options | {"combine_mode": "generic"})
    for at, length in enumerate((5, 8, 31)):
        a, b = torch.rand(3, length, 4), sample(3, length, 4)
        with torch.compiler.set_stance("default" if at < 2 else "fail_on_recompile"):
            got = gradients(fast, a, b)
        assert_same(got, gradients(plain, a, b))


@pointwise
def test_an_exported_associative_scan(tmp_path):
    lengths, a = {1: torch.export.Dim("length", min=3)}, torch.rand(3, 50, 4)
    examples = a[:, :6].clone(), a[:, :6].clone()
    fuseline.export(
        lambda a, b: affine_maps(a, b), tmp_path / "saved", examples, dynamic_shapes=(lengths, lengths)
    )
    assert_same(fuseline.load(tmp_path / "saved")(a, -a), affine_maps(a, -a, combine_mode="generic"))


def test_map():
    def squares(x, y):
        return torch._higher_order_ops.map(lambda row, y: (row @ y).square(), x, y)

    x, y = sample(5, 3, 4), sample(4, 2)
    assert_same(fuseline.compile(squares, strict=True)(x, y), (x @ y).square())


def test_a_counter_of_pythons():
    def program(ops, x, table):
        def step(i, total):
            return i + 1, total * (0.1 * i) + table.sum(0) / (i + 1)

        return ops.while_loop(lambda i, _: 2 * i < len(table), step, (0, x))[1]

    x = sample(4, dtype=torch.float64)
    agrees(program, *[(x, sample(n, 4, dtype=torch.float64)) for n in (5, 9, 20)])


def test_an_integer_of_pythons_that_outgrows_64_bits():
    def program(ops, x, limit):
        def step(i, product, x):
            return i + 1, product * 1000, x + product % 7

        return ops.while_loop(lambda i, *_: i < limit, step, (0, 1, x))[2]

    fast = fuseline.compile(partial(program, Traced), strict=True)
    for limit in torch.tensor([3, 12]):
        assert_same(fast(torch.zeros(3), limit), program(Plain, torch.zeros(3), limit))


def test_the_last_value_of_a_counter_of_pythons():
    def halve(ops, x):
        return ops.while_loop(lambda _, x: x.max() > 1, lambda i, x: (i + 1, x / 2), (0, x))

    agrees(halve, (torch.rand(5) * 100 + 1,), (torch.rand(5),), strict=False)


def test_the_gradients_of_a_while_loop_for_any_number_of_steps():
    def program(ops, x, weight):
        def step(x, total):
            return (x @ weight).tanh() * 0.7, total + x.cos()

        return ops.while_loop(lambda x, _: x.abs().max() > 0.1, step, (x, torch.zeros_like(x)))

    fast = fuseline.compile(partial(program, Traced), strict=True)
    for at, scale in enumerate((1, 9, 0.11)):
        inputs = (torch.rand(3, 4) / 9 + 1) * scale, torch.eye(4) + sample(4, 4) / 50
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            assert_same(gradients(fast, *inputs), gradients(partial(program, Plain), *inputs))


@pytest.mark.skipif(torch_internals.RELEASE < (2, 14), reason="eager refuses it")
@torch.no_grad()
def test_operands_that_start_as_one_tensor(tmp_path):
    def program(ops, x):
        first = x[0] * 2

        def step(state, row):
            return ((state[0] + state[1]).tanh(), state[1] * row + first), state[0] + 1

        return ops.scan(step, (first, first), x)

    x = sample(5, 3)
    agrees(program, (x,))
    fuseline.export(lambda x: program(Traced, x), tmp_path / "saved", (x,))
    assert_same(fuseline.load(tmp_path / "saved")(x), program(Plain, x))


NORMALIZING = {
    "cond": lambda ops, norm, x: ops.cond(x.abs().sum() > 0, norm, torch.sin, (x,)),
    "scan": lambda ops, norm, x: ops.scan(lambda h, row: (norm(h + row), row + 1), x[0], x),
    "while_loop": lambda ops, norm, x: ops.while_loop(
        lambda i, _: i < 2, lambda i, h: (i + 1, norm(h)), (torch.tensor(0), x)
    ),
}


@pytest.mark.parametrize("name", NORMALIZING)
@pytest.mark.parametrize("is_training", [True, False])
def test_running_statistics_in_a_body(name, is_training):
    def program(ops, x):
        means, variances = x.new_zeros(3), x.new_ones(3)

        def norm(x):
            return F.batch_norm(x, means, variances, training=is_training)

        return NORMALIZING[name](ops, norm, x), means, variances

    # Not against `Plain`: on torch 2.11, eager's scan runs its body once more.
    eager, x = partial(program, Traced), sample(4, 3, 3)
    assert_same(fuseline.compile(eager, strict=not is_training)(x), eager(x))


@pytest.mark.skipif(torch_internals.RELEASE < (2, 14), reason="eager refuses it")
def test_running_statistics_in_a_scan_that_needs_gradients():
    def program(ops, x):
        norm = partial(F.batch_norm, running_mean=x.new_zeros(3), running_var=x.new_ones(3), training=True)
        return NORMALIZING["scan"](ops, norm, x), norm.keywords["running_mean"]

    agrees(program, (sample(4, 3, 3).requires_grad_(),), strict=False)


@pytest.mark.parametrize("name", NORMALIZING)
def test_export_of_a_body_that_asks_about_sizes(name, tmp_path):
    def program(ops, x):
        return NORMALIZING[name](ops, partial(F.group_norm, num_groups=1), x)

    x = sample(4, 3, 5)
    fuseline.export(lambda x: program(Traced, x), tmp_path / "saved", (x,))
    assert_same(fuseline.load(tmp_path / "saved")(x), program(Plain, x))


@pytest.mark.parametrize("name", NORMALIZING)
@pytest.mark.parametrize("layer", [F.batch_norm, F.instance_norm])
def test_export_refuses_running_statistics_in_a_body(name, layer, tmp_path):
    def program(x, means, variances):
        return NORMALIZING[name](Traced, lambda x: layer(x, means, variances, None, None, True), x)

    # The second is torch 2.11's own refusal of `instance_norm`.
    with pytest.raises(fuseline.Error, match=r"updates running statistics|input mutation"):
        fuseline.export(program, tmp_path / "saved", (sample(4, 3, 3, 2), torch.zeros(3), torch.ones(3)))
