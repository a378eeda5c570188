"""The IR: index arithmetic, sizes, the verifier, the printer and the interpreter."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from harness import check_interpreted, lowered, sample
from hypothesis import given, settings
from hypothesis import strategies as st

from fuseline.ir import sizes
from fuseline.ir.buffers import contiguous, coordinates
from fuseline.ir.index import (
    Axis,
    Quotient,
    always_equal,
    as_index,
    make_axes,
    recombine,
    row_major,
    substitute,
    unravel,
)
from fuseline.ir.interpreter import interpret
from fuseline.ir.kernels import Body, Nest, Store
from fuseline.ir.printer import body_text, graph_text
from fuseline.ir.values import Op, Reduce, const, load
from fuseline.ir.verifier import InvalidIRError, verify_body

CPU = torch.device("cpu")
N, M = sizes.symbol("n", positive=True), sizes.symbol("m", positive=True)

fixed_sizes = st.sampled_from([1, 2, 3, 4, 6, 8, 12])
any_sizes = fixed_sizes | st.sampled_from([N, M, 2 * N, N + 1, N * M, 3 * M])


def expressions(size):
    """Trees of index arithmetic over two axes."""
    factors = size | size.map(lambda index: -index)
    return st.recursive(
        st.tuples(st.just("axis"), st.sampled_from([0, 1])),
        lambda inner: st.one_of(
            st.tuples(st.just("sum"), inner, inner),
            st.tuples(st.sampled_from(["add", "mul"]), inner, factors),
            st.tuples(st.sampled_from(["floordiv", "mod"]), inner, size),
        ),
        max_leaves=6,
    )


def apply(tree, leaves, size):
    if tree[0] == "axis":
        return leaves[tree[1]]
    left = apply(tree[1], leaves, size)
    if tree[0] == "sum":
        return left + apply(tree[2], leaves, size)
    return getattr(left, f"__{tree[0]}__")(size(tree[2]))


def evaluate(index, point, symbols):
    total = sizes.evaluate(index.offset, symbols)
    for atom, factor in index.terms:
        if isinstance(atom, Axis):
            value = point[atom]
        else:
            parts = divmod(evaluate(atom.dividend, point, symbols), sizes.evaluate(atom.divisor, symbols))
            value = parts[0 if isinstance(atom, Quotient) else 1]
        total += sizes.evaluate(factor, symbols) * value
    return total


def assert_matches_brute_force(tree, extents, symbols):
    axes = make_axes("i", map(sizes.normal, extents))
    index = apply(tree, [axis.index for axis in axes], sizes.normal)
    for point in itertools.product(*(range(sizes.evaluate(extent, symbols)) for extent in extents)):
        expected = apply(tree, point, lambda size: sizes.evaluate(size, symbols))
        for form in (index, recombine(index)):
            assert evaluate(form, dict(zip(axes, point, strict=True)), symbols) == expected
        if index.bounds is not None:
            low, high = (sizes.evaluate(bound, symbols) for bound in index.bounds)
            assert low <= expected <= high


@settings(max_examples=1500, deadline=None, derandomize=True)
@given(expressions(fixed_sizes), st.tuples(fixed_sizes, fixed_sizes))
def test_index_rules_against_brute_force(tree, extents):
    assert_matches_brute_force(tree, extents, {})


@settings(max_examples=400, deadline=None, derandomize=True)
@given(expressions(any_sizes), st.tuples(any_sizes, any_sizes), st.integers(1, 3), st.integers(1, 3))
def test_symbolic_index_rules_against_brute_force(tree, extents, n, m):
    assert_matches_brute_force(tree, extents, {"n": n, "m": m})


@pytest.mark.parametrize("shape", [(4, 6, 5), (N, 12, M), (N + 1, M, 3)])
def test_reshaping_there_and_back_leaves_no_division(shape):
    flat = Axis("flat", sizes.product(shape))
    assert row_major(unravel(flat.index, shape), shape) is flat.index
    buffer, position = (
        contiguous("x", torch.float32, shape, CPU),
        tuple(axis.index for axis in make_axes("i", shape)),
    )
    assert coordinates(buffer.address(position), buffer.shape, buffer.strides) == position


def test_equality_sees_through_remainders():
    i = Axis("i", 100).index
    assert always_equal((i // 4) % 3 * 4 + i % 4, i % 12)
    assert not always_equal(i % 4, i % 8)
    assert substitute(i % 7, {Axis("i", 100): as_index(23)}) is as_index(2)


def test_sizes_prove_only_what_always_holds():
    assert sizes.at_most(N, N * M) and sizes.at_most(0, N * M - M)
    assert not sizes.at_most(N, M) and not sizes.at_most(2, N) and not sizes.at_most(0, sizes.symbol("k"))
    assert sizes.exact_quotient(sizes.normal(6 * N * (M + 1)), M + 1) == 6 * N
    assert sizes.exact_quotient(3 * N, 2) is None


def test_constants_differ_by_type_and_bits():
    distinct = [
        const(0.0, torch.float32),
        const(-0.0, torch.float32),
        const(0, torch.int64),
        const(False, torch.bool),
    ]
    assert len(set(distinct)) == 4
    assert const(math.nan, torch.float32) is const(math.nan, torch.float32)


def test_verifier_rejects_malformed_kernels():
    i, j = make_axes("i", (4, 5))
    x, y = (contiguous(name, torch.float32, [20], CPU) for name in "xy")
    element = load(x, [i.index * 5 + j.index])

    def verify(value, parameters=(x, y)):
        verify_body(Body(parameters, (Nest((i,), (j,), (), (Store(y, i.index, value, None),)),)))

    total = Reduce(torch.float32, "add", (j,), element)
    verify(total)
    for broken, message in (
        (lambda: verify(element), "unbound axes"),
        (lambda: verify(total, (y,)), "not a parameter"),
        (lambda: verify(Op(torch.float32, "add", (total, const(1, torch.int64)))), "add cannot take"),
        (lambda: verify(const(1, torch.float64)), "another type"),
    ):
        with pytest.raises(InvalidIRError, match=message):
            broken()


def test_printed_form():
    stages, kernels = lowered(lambda x: (x * 2).softmax(1), sample(3, 768))
    assert "max(t_mul[i0, r0] for r0 < 768)" in graph_text(stages)
    assert body_text("softmax", kernels.steps[0].body).splitlines() == [
        "kernel softmax(in0: float32[2304], out0: float32[2304]):",
        "  for i0 < 3:",
        "    sweep j0 < 768:",
        "      v0 = in0[768*i0 + j0] * 2",
        "      v1 = max(v0)",
        "    sweep j0 < 768:",
        "      v2 = in0[768*i0 + j0] * 2",
        "      keep v3 = exp(v2 - v1)",
        "      v4 = sum(v3)",
        "    sweep j0 < 768:",
        "      out0[768*i0 + j0] = v3 * (1 / v4)",
    ]


PROGRAMS = {
    "elementwise": lambda x, y, ids: (F.gelu(x + y[0]).half(), (x > y) & (x < 1), ids * 3 // 2),
    "views": lambda x, y, ids: torch.cat([x.t().reshape(-1), F.pad(y, (1, 2)).flatten()[1:]]) * 2,
    "reductions": lambda x, y, ids: (F.layer_norm(x + y, [x.shape[1]]), x.argmax(0), y.cumsum(1), x.var()),
    "matmul": lambda x, y, ids: torch.addmm(y[:, 0], x, y.t()).relu(),
    "indexing": lambda x, y, ids: (x[ids] + 1, x.index_add(0, ids, y), F.cross_entropy(x, ids)),
    "fallback": lambda x, y, ids: torch.linalg.svdvals((x * 2).t()) + 1,
}


def test_no_symbolic_size_is_guessed_to_be_zero():
    """Costs divide by the guess."""
    assert sizes.estimate(sizes.rounded_up_quotient(N - M, 8192)) == 1


def test_interpreter_takes_an_empty_view_that_starts_past_its_storage():
    (stages, _), x = lowered(lambda x: x.sum(0), sample(0, 4)), sample(0, 6)[:, 1:5]
    assert interpret(stages, x)[0].tolist() == [0] * 4


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_interpreter_agrees_before_and_after_fusion(name, symbolic):
    check_interpreted(PROGRAMS[name], sample(5, 7), sample(5, 7), torch.randint(5, (5,)), symbolic=symbolic)
