"""Lookups, gathers and scatters, also with indices out of range."""

import pytest
import torch
import torch.nn.functional as F
from fault_cases import BAD_INDEX
from harness import layouts, sample

import fuseline


def ids(bound, *shape, low=0):
    return torch.randint(low, bound, shape)


def test_embedding_fuses_with_its_norm(check):
    def embed(table, positions, tokens):
        return F.layer_norm(F.embedding(tokens, table) + positions[torch.arange(tokens.shape[1])], [37])

    check(embed, sample(50, 37), sample(20, 37), ids(50, 3, 7), kernels=1)


def test_embedding_under_dynamic_shapes(check):
    table = sample(50, 20, dtype=torch.bfloat16)
    check(
        F.embedding, ids(50, 3, 7).int(), table, more=[(ids(50, 2, 33).int(), table)], dynamic=True, kernels=1
    )


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_gather_and_index_select(check, dim):
    def select(x, index, row):
        return x.gather(dim, index) * 2, x.exp().index_select(dim, row)

    check(select, next(layouts(sample(5, 6, 19))), ids(5, 4, 3, 18), ids(5, 21))


def test_advanced_indexing(check):
    def pick(x, a, b):
        return x[a], x[:, a], x[a, b], x[a, :, b], x[:, a, b], x[..., b], x[:, [-2, -5]] + 1

    check(pick, sample(5, 6, 19), ids(5, 3, 1, low=-5), ids(5, 18, low=-5))


def test_index_of_an_index(check):
    check(lambda x, order, chosen: x[order[chosen]], sample(23), torch.randperm(23), ids(23, 40), kernels=1)


def test_index_put(check):
    def put(x, rows, columns, values):
        y = x.clone()
        y[rows] = values
        y[:, columns] += 1
        y[y > 2] = -1
        return y, x.index_put((rows[:, None], columns), values[:, :3], accumulate=True)

    check(put, sample(6, 37), torch.tensor([4, -5]), torch.tensor([0, 36, 7]), sample(2, 37))


@pytest.mark.parametrize("dim", [0, 1])
def test_scatter(check, dim):
    def scatter(x, index, source):
        reduced = [x.scatter_reduce(dim, index, source, kind) for kind in ("prod", "amax", "amin")]
        return x.scatter_add(dim, index, source * 2), x.scatter(dim, index, 1.5), *reduced

    check(scatter, sample(5, 19), ids(5, 5, 19), sample(5, 19))


def test_scatter_into_one_element(check):
    def share(values, group):
        totals = values.new_zeros(1, 1).scatter_add(0, group[:, None], values + 1.5)
        return values - totals[group]

    check(share, sample(21, 1), torch.zeros(21, dtype=torch.int64))


def test_index_add_and_copy_update_an_input(check):
    def update(cache, counts, positions, new):
        cache.index_copy_(1, positions, new)
        counts.index_add_(0, positions // 4, positions, alpha=2)
        return cache.sum(1)

    check(update, sample(2, 9, 20), ids(9, 3), torch.tensor([7, 2, 3]), sample(2, 3, 20))


@pytest.mark.parametrize("name", BAD_INDEX)
def test_bad_index_raises_and_leaves_the_input_as_eager_does(check, name):
    fn, error = BAD_INDEX[name]
    x, good = sample(4, 40_000), torch.tensor([0, 3, 2])
    check(fn, x, good)
    fast, theirs = fuseline.compile(fn, strict=True), x.clone()
    for bad in (4, -5, 2**40):
        for run, operand in ((fn, theirs), (fast, x)):
            with pytest.raises(error):
                run(operand, torch.tensor([0, bad, 2]))
        assert torch.equal(x, theirs)
    torch.testing.assert_close(fast(x.clone(), good), fn(x.clone(), good))


def test_index_fill_counts_from_the_end(check):
    check(lambda x, index: x.index_fill(1, index, 1.5), sample(3, 19), torch.tensor([-1, 4]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_accumulates_in_float32(check, dtype):
    inputs = (
        torch.zeros(2, 32, dtype=dtype),
        torch.zeros(2500, dtype=torch.int64),
        torch.ones(2500, 32, dtype=dtype),
    )
    check(lambda x, index, source: x.index_add(0, index, source), *inputs)


WRONG_ARGUMENTS = {
    "short_mask": lambda x, index: x.index_put((x[:3, 0] > 0,), x[0, 0]),
    "too_few_values": lambda x, index: x.index_put((index,), x[:2]),
    "wide_source": lambda x, index: x[:, :3].index_add(0, index, x[:3]),
    "narrow_slice": lambda x, index: x.slice_scatter(x[:, :2], 1, 0, 3),
    "small_target": lambda x, index: F.cross_entropy(
        x.expand(3, 3, 5, 4), index.view(3, 1, 1).expand(3, 2, 2)
    ),
    "float_index": lambda x, index: x.index_select(0, index.float()),
    "mixed_matmul": lambda x, index: x @ x.t().bfloat16(),
    "huge_bound": lambda x, index: index.int().clamp(max=2**31),
    "huge_filler": lambda x, index: x.half().masked_fill(x > 0, -1e9),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", WRONG_ARGUMENTS)
def test_what_eager_refuses_is_refused(name, dynamic):
    for fn in (WRONG_ARGUMENTS[name], fuseline.compile(WRONG_ARGUMENTS[name], dynamic=dynamic)):
        with pytest.raises((RuntimeError, IndexError)):
            fn(sample(5, 4), torch.tensor([0, 2, 1]))


def test_shapes_that_fit_once_are_guarded():
    fast = fuseline.compile(lambda x, index, values: x.index_put((index,), values))
    for indices, rows in ((2, 2), (3, 3), (4, 4)):
        fast(sample(9, 4), torch.arange(indices), sample(rows, 4))
    with pytest.raises(RuntimeError, match="shape mismatch"):
        fast(sample(9, 4), torch.arange(7), sample(3, 4))
