"""Matrix products, with their prologues and epilogues."""

import pytest
import torch
import torch.nn.functional as F
from harness import layouts, sample


def scaled(*shape, dtype=torch.float32):
    return (sample(*shape) / max(shape[-1], 1) ** 0.5).to(dtype)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 33, 17), (17, 5, 1), (3, 1, 9), (4, 0, 5), (0, 4, 5), (37, 131, 67), (130, 900, 260)],
)
def test_awkward_sizes(check, rows, depth, columns):
    inputs = sample(rows, depth), scaled(columns, depth), sample(columns)
    check(lambda x, w, b: F.linear(x, w, b).relu(), *inputs, kernels=min(rows, 1))


def test_layouts(check):
    a, b = scaled(37, 50), sample(50, 21)
    for left, right in zip(layouts(a), layouts(b), strict=True):
        check(lambda a, b, c, d: (a @ b, c @ b, a @ d, c @ d), a, b, left, right)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_types(check, dtype):
    inputs = sample(19, 70, dtype=dtype), scaled(35, 70, dtype=dtype), sample(35, dtype=dtype)
    check(lambda x, w, b: (F.linear(x, w, b), x[:, :35] @ w), *inputs)


def test_integers(check):
    check(torch.mm, sample(5, 19, dtype=torch.int64), sample(19, 21, dtype=torch.int64), kernels=1)


def test_scaled_addends(check):
    def products(c, a, b):
        ignored = torch.baddbmm(c / 0, a, b, beta=0), torch.addmm(c, a[0] / 0, b[0], alpha=0)
        return torch.addmm(c, a[0], b[0], beta=0.5, alpha=2), *ignored

    check(products, sample(5, 21), scaled(3, 5, 19), sample(3, 19, 21))


def test_vectors(check):
    check(lambda a, v, u: (a @ v, u @ a, v @ v, torch.outer(u, v)), scaled(21, 37), sample(37), sample(21))


def test_batches_broadcast(check):
    check(lambda a, b: (a @ b).tanh(), scaled(2, 3, 9, 17), sample(3, 17, 21), kernels=1)


def test_heads_are_indexing(check):
    def attention(q, k, v):
        q, k, v = (x.view(2, 19, 4, 16).transpose(1, 2) for x in (q, k, v))
        return ((q @ k.mT / 4).softmax(-1) @ v).transpose(1, 2).reshape(2, 19, 64)

    inputs = [sample(2, 19, 64) for _ in range(3)]
    check(attention, *inputs, kernels=3, disable_fusions=["attention"])


def test_dynamic_shapes_share_one_kernel(check):
    weight, bias = scaled(40, 24), sample(40)
    more = [(sample(*shape, 24), weight, bias) for shape in ((2, 2), (5, 67))]
    check(
        lambda *args: F.gelu(F.linear(*args)),
        sample(3, 7, 24),
        weight,
        bias,
        more=more,
        dynamic=True,
        kernels=1,
    )


EPILOGUES = {
    "activation_and_residual": lambda y, r: F.gelu(y) + r,
    "scale_and_cast": lambda y, r: (y * 0.5).half(),
    "several_outputs": lambda y, r: (y, y.sigmoid() * y, y > r),
    "reshaped": lambda y, r: (y + r).view(3, 7, 3, 16).transpose(1, 2).contiguous(),
    "transposed": lambda y, r: y.relu().t().contiguous(),
    "transposed_residual": lambda y, r: y + r.view(48, 21).t(),
    "positions": lambda y, r: y.tril() + torch.arange(48),
    "update": lambda y, r: r.add_(y),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogue_runs_inside_the_matmul(check, name):
    inputs = sample(21, 33), scaled(48, 33), sample(48), sample(21, 48)
    check(lambda x, w, b, r: EPILOGUES[name](F.linear(x, w, b), r), *inputs, kernels=1)


def test_epilogue_in_a_wider_type(check):
    whole_numbers = sample(21, 33).round(), sample(33, 48).round()  # so that the product is exact
    check(lambda x, w: (x @ w).double() / 3, *whole_numbers, kernels=1, exact=True)


def test_cheap_operands_are_computed_inside_the_matmul(check):
    check(
        lambda x, w, s: x.relu() @ (w.float() * s),
        scaled(21, 70),
        sample(70, 35, dtype=torch.int8),
        scaled(35),
        kernels=1,
    )
    check(lambda a, b, w: torch.cat([a, b], 1) @ w, scaled(9, 20), scaled(9, 13), sample(33, 18), kernels=1)


def test_products_that_share_an_input_are_one_kernel(check):
    weights = [scaled(35, 20) for _ in range(3)]
    check(lambda x, *ws: [F.linear(x, w) for w in ws], sample(2, 9, 20), *weights, kernels=1)
    check(
        lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up),
        sample(9, 20),
        *weights[:2],
        kernels=1,
    )


def test_matmul_does_not_overwrite_its_operand(check):
    check(lambda x, w: x.copy_(x @ w), sample(70, 70), scaled(70, 70))
