"""What eager refuses for its values, compiled code refuses too."""

import harness
import pytest
import torch
import torch.nn.functional as F
from torch import tensor

import fuseline

NAN = float("nan")
X = torch.linspace(0.1, 0.9, 19)


def spoiled(x, value):
    return torch.cat([x[:-1], x.new_tensor([value])])


def fake_quantized(zero_points):
    return torch.fake_quantize_per_channel_affine(X[None], X, zero_points, 1, 0, 255)


# A function of one tensor, an operand that it accepts, and values that it refuses there.
TENSORS = {
    "bce_target": (lambda target: F.binary_cross_entropy(X, target), X, (255, -0.1, NAN)),
    "bce_input": (lambda x: F.binary_cross_entropy(x, X, X, reduction="none"), X, (1.5, NAN)),
    "normal": (lambda deviation: torch.normal(0.0, deviation) * 0, X, (-1, NAN)),
    "bernoulli": (lambda p: torch.bernoulli(p) * 0, X, (1.01, -1, NAN)),
    "quantile": (lambda q: X[:5].quantile(q), X[:2], (-0.01,)),
    "offsets": (lambda at: F.embedding_bag(torch.arange(5), X[:, None], at), tensor([0, 3, 4]), (2, 6)),
    "zero_point": (fake_quantized, torch.arange(19, dtype=torch.int32), (256, -1)),
    "sorter": (lambda sorter: torch.searchsorted(X[:5], X[:1], sorter=sorter), torch.arange(5), (5, -1)),
    "filler": (lambda value: X.half().masked_fill(X > 0.5, value[0]), tensor([-torch.inf]), (-1e9,)),
    "one_hot": (lambda classes: F.one_hot(classes, 3), tensor([2, 0, 1]), (3, -1)),
    "linspace": (lambda ends: torch.linspace(*ends, 5, dtype=torch.int8), tensor([0.0, 100]), (300, NAN)),
}


@pytest.mark.parametrize(("name", "target"), [*((name, "cpp") for name in TENSORS), ("bce_target", "triton")])
def test_a_tensor_is_checked(name, target):
    if target == "triton":
        pytest.importorskip("triton")
    fn, good, refused = TENSORS[name]
    is_captured = name != "quantile" or torch.__version__ >= "2.14"  # before, its check may break the graph
    fast = fuseline.compile(fn, strict=is_captured, target=target)
    for value in refused:
        for run in (fn, fast):
            with pytest.raises(RuntimeError):
                run(spoiled(good, value))
        harness.assert_same(fast(good.clone()), fn(good))


def test_training_checks_its_targets():
    fast = fuseline.compile(lambda x, target: F.binary_cross_entropy(x.sigmoid(), target), strict=True)
    x = X.clone().requires_grad_()
    wanted = torch.autograd.grad(F.binary_cross_entropy(x.sigmoid(), X), x)
    harness.assert_same(torch.autograd.grad(fast(x, X), x), wanted)
    with pytest.raises(fuseline.Error, match="target should be between 0 and 1"):
        fast(x, X * 255)


# A function of one number, numbers that it accepts, and one that it refuses.
SCALARS = {
    "power": (lambda n: torch.arange(1, 5) ** n, (2, 3, 0), -1),
    "clamp": (lambda n: torch.arange(5, dtype=torch.int8).clamp(max=n), (2, 3, -128), 300),
    "masked_fill": (lambda value: X.half().masked_fill(X > 0.5, value), (1.5, -200.5, -torch.inf), -1e9),
    "pad": (lambda value: F.pad(X.half(), (1, 1), value=value), (1.5, 2.5), 1e9),
    "alpha": (lambda alpha: torch.add(X, X, alpha=alpha), (1.5, -2.5), 1e39),
    "softshrink": (lambda width: F.softshrink(X, width), (0.5, 0.25, 0.0), -1.0),
    "beta": (lambda beta: F.smooth_l1_loss(X, X * 2, beta=beta), (0.5,), -1.0),
}


@pytest.mark.parametrize("name", SCALARS)
def test_a_scalar_is_checked_also_once_it_has_varied(name):
    fn, accepted, refused = SCALARS[name]
    fast = fuseline.compile(fn)
    for number in accepted:
        harness.assert_same(fast(number), fn(number))
    for run in (fn, fast, fuseline.compile(lambda _: fn(refused) + 1)):
        with pytest.raises(RuntimeError):
            run(refused)
    harness.assert_same(fast(accepted[-1]), fn(accepted[-1]))


@pytest.mark.filterwarnings("error:Fuseline failed")
@pytest.mark.parametrize("other", [0.3, tensor(0.3).half()])
def test_a_float_has_no_bits(other):
    for run in (torch.bitwise_and, fuseline.compile(lambda a, b: a & b)):
        with pytest.raises(RuntimeError):
            run(torch.arange(5), other)


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_singular_matrix_is_refused(needs_gradient):
    def fn(x):
        return torch.linalg.inv(x * 2) + torch.linalg.cholesky(x)

    fast, x = fuseline.compile(fn), torch.eye(3, requires_grad=needs_gradient)
    harness.assert_same(fast(x), fn(x))
    with pytest.raises(torch.linalg.LinAlgError):
        fast(torch.zeros_like(x, requires_grad=needs_gradient))
