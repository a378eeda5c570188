"""Views, concatenation, padding, and writes to inputs."""

import pytest
import torch
import torch.nn.functional as F
from harness import layouts, sample

import fuseline

VIEWS = {
    "reshape": lambda x: x.view(4, 3, 35).reshape(20, 21),
    "reshape_transposed": lambda x: x.permute(2, 0, 1).reshape(7, 60),
    "slices": lambda x: x[1:, ::2, 3:9],
    "every_second": lambda x: x.flatten()[1::2],
    "select": lambda x: x[:, -1].unsqueeze(1).expand(6, 4, 10),
    "split": lambda x: torch.sub(*x.chunk(2, -1)) + x.unbind(0)[2][:, :5],
    "diagonal": lambda x: x.diagonal(1, 1, 2),
    "unfold": lambda x: x.unfold(2, 4, 3),
    "as_strided": lambda x: x.as_strided((5, 9), (11, 3), 4),
    "flip": lambda x: x.flatten(1).flip(0, 1),
    "roll": lambda x: x.roll(3, 2),
    "repeat": lambda x: x.repeat(2, 1, 1, 3),
    "triangles": lambda x: x.tril(1) - x.triu(-2),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_are_indexing(check, name):
    view = VIEWS[name]
    check(lambda x, y: view(x * 2) + view(y), sample(6, 7, 10), sample(6, 7, 10), kernels=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8])
def test_transposes(check, dtype):
    x = sample(3, 70, 131, dtype=dtype)
    check(lambda x: x.transpose(1, 2).contiguous(), x, kernels=1, exact=True)
    check(lambda x: (x + 1, (x + 1).transpose(1, 2).contiguous()), x, kernels=1, exact=True)


def test_views_under_dynamic_shapes(check):
    def heads(x):
        batch, length, _ = x.shape
        split = (x + 1).view(batch, length, 4, -1).transpose(1, 2)
        return (
            split.reshape(batch * 4, length, -1) * 2,
            x[:, 1:] - x[:, :-1],
            x[:, : length // 2].exp(),
            x[:, -1] * 3,
        )

    check(heads, sample(3, 6, 20), more=[(sample(5, 19, 64),), (sample(2, 7, 12),)], dynamic=True)


def test_outputs_alias_as_in_eager():
    def aliases(x):
        doubled = x * 2
        return doubled, doubled.t(), x * 2, x.clone(), x[1], x * 1.0

    x = sample(4, 5)
    outputs = fuseline.compile(aliases, strict=True)(x)
    storages = [tensor.untyped_storage().data_ptr() for tensor in (x, *outputs)]
    assert [storages.index(storage) for storage in storages] == [0, 1, 1, 3, 4, 0, 6]


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_cat(check, dim):
    def joined(a, b):
        return (
            torch.cat([a.exp(), b.narrow(dim, 0, 1), torch.empty(0), b.long(), a.narrow(dim, 2, 0)], dim) + 1
        )

    check(joined, sample(3, 5, 21), next(layouts(sample(3, 5, 21) * 9)), kernels=1)


def test_cat_of_many(check):
    check(lambda *xs: (torch.stack(xs, 1), torch.cat(xs)), *(sample(7) for _ in range(20)), exact=True)


def test_cat_under_dynamic_shapes(check):
    more = [(sample(2, 33), sample(2, 2)), (sample(4, 3), sample(4, 50))]
    check(
        lambda a, b: torch.cat([a, -b], 1).relu(),
        sample(3, 5),
        sample(3, 9),
        more=more,
        dynamic=True,
        kernels=1,
    )


def test_cat_does_not_divide_by_what_it_skips(check):
    check(lambda a, b: torch.cat([a // b, a]), torch.arange(21), torch.arange(1, 22))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_pad(check, mode):
    check(lambda x: F.pad(x * 2, (2, 3, 1, 0), mode) + 1, sample(2, 3, 5, 18))


def test_pad_that_crops(check):
    check(lambda x: F.pad(x, (-2, 19, 1, -1), value=-3.5), sample(4, 9, dtype=torch.float16), kernels=1)


def test_assignment_to_slices(check):
    def assign(x, y):
        z = x * 2
        z[1:3, 2:30:3] = y[:2, :10]
        z[-1] = 7
        z[:, -4:] += y[:, :4]
        z[0, 5] = y[0, 0]
        return z

    check(assign, sample(5, 37), sample(5, 11))
    check(lambda x, y: x.slice_scatter(y * 2, 1, 3, 14).relu(), sample(5, 37), sample(5, 11), kernels=1)


def test_input_is_updated_in_its_own_kernel(check):
    check(lambda x, y: x.mul_(y).add_(1).relu_() + 1, sample(9, 35), sample(35), kernels=1)
    check(lambda x: x.sub_(x.mean(1, keepdim=True)), sample(9, 35), kernels=1)


def test_strided_input_is_updated(check):
    for x in layouts(sample(19, 35)):
        check(lambda x, y: x.add_(y), x, sample(19, 35), kernels=1)


def test_update_that_reads_other_elements(check):
    def shift(x):
        x[2:] = x[:-2].clone()
        x -= x.flip(0)
        return x.sum(1)

    check(shift, sample(9, 70))
    check(lambda x: x.copy_(x.t().clone()), sample(40, 40))


def test_inputs_swap(check):
    def swap(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        return old

    check(swap, sample(3, 33), sample(3, 33), exact=True)


def test_old_value_is_read_before_the_update(check):
    def read_then_write(x, w):
        before = x.t() @ w
        x.zero_()
        return before

    check(read_then_write, sample(8, 8), sample(8, 8))


def test_view_as_another_type_is_read_before_the_update(check):
    def halves(words):
        result = words.view(torch.int16) + 3
        words[:, 4:].fill_(77)
        return result

    check(halves, sample(3, 10, dtype=torch.int32), strict=False)


def test_as_strided_counts_from_the_storage(check):
    memory = torch.arange(20.0)
    check(lambda x: x.as_strided((3,), (1,), 2) * 2, memory[5:12], more=[(memory[:7],), (memory[2:9],)])
    check(lambda x: torch.as_strided_copy(x.clone(), (3,), (1,), 0), memory[5:12], strict=False)


def test_assignment_to_slices_under_dynamic_shapes(check):
    def assign(x, start):
        y = x * 2
        y[:, start:-1] = 1
        y[-3:] += x[:3]
        y[start] = 5
        return y

    check(assign, sample(7, 9), 2, more=[(sample(12, 33), 4), (sample(6, 8), -4)], dynamic=True)


def test_ten_dimensions(check):
    x = sample(*[2] * 10, dtype=torch.int8)
    check(lambda x: x.permute(9, 8, 7, 6, 5, 4, 3, 2, 1, 0).contiguous() + 1, x, kernels=1)


def test_a_derived_size_that_comes_out_as_one(check):
    def fn(x):
        return x[:, ::4].softmax(-1), (x[:, ::4] + x[:, :1]).sum(-1)

    check(fn, sample(2, 3, 8), more=[(sample(2, 9, 8),)], dynamic=True)


def test_an_extent_that_tracing_spells_otherwise_than_the_operands(check):
    def rolled(x):
        return (x @ x.mT).roll(2).mean(0)

    check(rolled, sample(4, 6, 3), more=[(sample(5, 9, 7),)], dynamic=True)
