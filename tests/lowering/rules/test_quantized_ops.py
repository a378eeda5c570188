"""PyTorch's quantize, dequantize and fake-quantize ops give eager's very bits."""

import harness
import pytest
import torch
import torch.ao.quantization.fx._decomposed

import fuseline

ops = torch.ops.quantized_decomposed

RANGES = {
    torch.int8: (-128, 127),
    torch.uint8: (0, 255),
    torch.int16: (-999, 999),
    torch.int32: (-9999, 9999),
}


def near_ties(*shape, step=0.1):
    """Multiples of half a step, where the last bit decides, and some far out of range."""
    x = torch.randint(-300, 300, shape) * (step / 2)
    return torch.where(torch.rand(shape) < 0.05, x * 1000, x)


def there_and_back(name, x, *settings, extra=()):
    integers = getattr(ops, f"quantize_{name}")(x, *settings)
    return integers, getattr(ops, f"dequantize_{name}")(integers, *settings, *extra)


def test_per_tensor(check):
    def all_forms(x, scale, zero_point, low, high):
        results = [there_and_back("per_tensor", x, 0.1, 3, *RANGES[dtype], dtype) for dtype in RANGES]
        integers, _ = results[0]
        return (
            results,
            there_and_back("per_tensor", x.bfloat16(), 0.3, 0, -127, 127, torch.int8),
            there_and_back("per_tensor", x, scale, zero_point, 0, 255, torch.uint8),
            ops.quantize_per_tensor.tensor2(x, scale, zero_point, low, high, torch.int8),
            ops.dequantize_per_tensor(integers, 0.1, 3, -128, 127, torch.int8, out_dtype=torch.bfloat16),
        )

    settings = torch.tensor([0.1], dtype=torch.float64), torch.tensor(7), torch.tensor(-8), torch.tensor(7)
    x = near_ties(5, 67)
    x[0, :2] = torch.tensor([torch.inf, -torch.inf])
    check(all_forms, x, *settings, exact=True)


@pytest.mark.parametrize(("floats", "integers"), [(torch.float32, torch.int64), (torch.float64, torch.int8)])
def test_per_channel_token_and_group(check, floats, integers):
    def all_forms(x, scales, zero_points):
        limits = (-128, 127, torch.int8)
        by_channel = there_and_back("per_channel", x, scales[0], zero_points[0], 1, *limits)
        of_tokens = scales[:, :1], zero_points[:, :1]
        groups = scales[:, :3], zero_points[:, :3]
        return (
            by_channel,
            ops.dequantize_per_channel(
                by_channel[0], scales[:, 0], None, 0, *limits, out_dtype=torch.float16
            ),
            there_and_back("per_token", x, *of_tokens, *limits, extra=[torch.float32]),
            there_and_back("per_channel_group", x, *groups, *limits, 8, extra=[torch.float32]),
        )

    scales = torch.randint(1, 4, (9, 24)).to(floats) / 10
    check(all_forms, near_ties(9, 24), scales, torch.randint(-9, 9, (9, 24), dtype=integers), exact=True)


def test_chosen_scales(check):
    def all_forms(x):
        choices = [
            ops.choose_qparams.tensor(x, 0, 255, 1e-7, torch.uint8),
            ops.choose_qparams_symmetric.tensor(x, -127, 127, 1e-7, torch.int8),
        ]
        tokens = [
            ops.choose_qparams_per_token(x, torch.int8),
            ops.choose_qparams_per_token_asymmetric(x, torch.int8),
        ]
        return (
            choices,
            tokens,
            ops.quantize_per_tensor.tensor(x, *choices[0], 0, 255, torch.uint8),
            [ops.quantize_per_token(x, *settings, -128, 127, torch.int8) for settings in tokens],
        )

    x = torch.randn(2, 3, 37)
    check(all_forms, x, more=[(x.abs(),), (-x.abs(),), (x * 0,)], exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_fake_quantization_and_its_gradient(check, dtype):
    def all_forms(x, scales, zero_points):
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.1, 3, -128, 127),
            torch.fake_quantize_per_tensor_affine(x, scales[0], zero_points[0], 0, 255),
            torch.fake_quantize_per_channel_affine(x, scales, zero_points, 1, 0, 255),
            torch.fake_quantize_per_channel_affine(x, scales, zero_points + 0.3, 1, 0, 255),
        )

    x, scales = near_ties(3, 5, 19).to(dtype), torch.randint(1, 4, (5,)) / 10
    x[0, 0, :2] = torch.tensor([torch.nan, -torch.inf])
    zero_points = torch.randint(0, 99, (5,), dtype=torch.int32)
    check(all_forms, x, scales, zero_points, exact=True)
    if dtype == torch.float32:
        gradients, fast = (
            [torch.randn_like(x) for _ in range(4)],
            fuseline.compile(all_forms, **check.keywords, strict=True),
        )
        x.requires_grad_()
        got, wanted = (
            torch.autograd.grad(fn(x, scales, zero_points), x, gradients) for fn in (fast, all_forms)
        )
        harness.assert_same(got, wanted)


def test_sizes_may_vary():
    def all_forms(x, scales, zero_points):
        chosen = ops.choose_qparams_per_token(x, torch.int8)
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.1, 3, -128, 127),
            torch.fake_quantize_per_channel_affine(x, scales, zero_points, 1, 0, 255),
            ops.fake_quant_per_channel(x, scales, zero_points, 1, 0, 255),
            there_and_back("per_channel", x, scales, zero_points, 1, -128, 127, torch.int8),
            there_and_back("per_token", x, *chosen, -128, 127, torch.int8, extra=[torch.float32]),
        )

    first, second = (
        (near_ties(rows, columns), torch.rand(columns) + 0.1, torch.ones(columns, dtype=torch.int32))
        for rows, columns in ((3, 21), (7, 40))
    )
    harness.check(all_forms, *first, more=[second], exact=True, dynamic=True)


def test_a_gradient_per_channel_for_any_batch():
    def rounded(x, scales, zero_points):
        return torch.fake_quantize_per_channel_affine(x, scales, zero_points, 1, -8, 7)

    fast, settings = (
        fuseline.compile(rounded, strict=True, dynamic=True),
        (torch.rand(6) / 5, torch.ones(6).int()),
    )
    for rows in (4, 7):
        x, gradient = torch.randn(rows, 6, requires_grad=True), torch.randn(rows, 6)
        harness.assert_same(*(torch.autograd.grad(fn(x, *settings), x, gradient) for fn in (fast, rounded)))


def test_what_eager_refuses_is_refused():
    x = torch.randn(4, 4)
    with pytest.raises(AssertionError, match="quant_max"):
        fuseline.compile(lambda x: ops.quantize_per_tensor(x, 0.1, 0, 0, 255, torch.int8))(x)
    with pytest.raises(RuntimeError, match="zero_point"):
        fuseline.compile(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 300, 0, 255))(x)
