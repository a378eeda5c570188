"""The calls of PyTorch's CUDA attention, on fake tensors: their schemas, and the layouts they need."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode

from fuseline.runtime.triton import attention as library
from fuseline.runtime.triton.executor import Unsuitable

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


class Calls(TorchDispatchMode):
    """Keeps the arguments of each attention op by their names, and its results."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        if "attention" in func.__name__:
            named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False))
            self.found.append((func.__name__, named | (kwargs or {}), results))
        return results


@pytest.fixture
def cuda():
    with FakeTensorMode():
        yield lambda *shape, dtype=torch.bfloat16: torch.empty(shape, dtype=dtype, device="cuda")


def choose(monkeypatch, choice):
    """PyTorch's own chooser asks the GPU."""
    monkeypatch.setattr(torch, "_fused_sdp_choice", lambda *args, **options: int(choice(**options)))


@pytest.mark.parametrize("width", [64, 20])
@pytest.mark.parametrize("name", BACKENDS)
def test_both_passes_meet_the_kernels_constraints(monkeypatch, cuda, name, width):
    choose(monkeypatch, lambda **_: BACKENDS[name])
    query, key, value = cuda(2, 4, 37, width), cuda(2, 4, 45, width), cuda(2, 4, 45, width)
    bias, options = None if name == "flash" else cuda(2, 1, 1, 45), {"is_causal": False, "scale": None}
    with Calls() as calls:
        result, log_sum = library.attention(query, key, value, bias, **options, with_log_sum=True)
        gradients = library.attention_backward(query, key, value, bias, result, result, log_sum, **options)
    assert (result.shape, log_sum.shape, log_sum.dtype) == (query.shape, (2, 4, 37), torch.float32)
    assert [x.shape for x in gradients] == [x.shape for x in (query, key, value)]

    (forward_op, forward, saved), (backward_op, backward, _) = calls.found
    assert forward_op.startswith(f"_scaled_dot_product_{name}_attention.")
    assert backward_op.startswith(f"_scaled_dot_product_{name}_attention_backward.")
    for arguments in (forward, backward):
        assert arguments["scale"] == pytest.approx(width**-0.5) and not arguments.get("dropout_p")
        assert arguments["query"].shape[-1] % 8 == 0
        for x in filter(torch.is_tensor, map(arguments.get, ("query", "key", "value", "attn_bias", "out"))):
            assert x.dtype == torch.bfloat16 and x.stride(-1) == 1
            assert all(stride % 8 == 0 for stride in x.stride()[:-1])
        if name == "efficient":
            assert arguments["attn_bias"].shape == (2, 4, 37, 45)
    # The backward kernel gets what the forward kernel would have saved.
    assert backward["logsumexp"].shape == saved[1].shape and backward["logsumexp"].is_contiguous()


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("is_by_head", [False, True])
def test_the_backward_kernel_gets_its_own_layout_with_no_needless_copy(monkeypatch, cuda, name, is_by_head):
    choose(monkeypatch, lambda **_: BACKENDS[name])
    by_head, by_row = cuda(2, 4, 32, 64), cuda(2, 32, 4, 64).transpose(1, 2)
    x = by_head if is_by_head else by_row
    for given in (by_head, by_row):
        with Calls() as calls:
            log_sum = cuda(2, 4, 32, dtype=torch.float32)
            library.attention_backward(x, x, x, None, given, given, log_sum, is_causal=False, scale=None)
        wanted = {"flash": given, "efficient": by_row, "cudnn": x}[name]
        _, arguments, _ = calls.found[0]
        for passed in (arguments["out"], next(iter(arguments.values()))):
            assert passed.stride() == wanted.stride()
            assert torch._C._is_alias_of(passed, given) == (wanted is given)


@pytest.mark.parametrize("takes_groups", [False, True])
def test_heads_are_repeated_only_for_a_kernel_that_needs_it(monkeypatch, cuda, takes_groups):
    fused = SDPBackend.FLASH_ATTENTION
    choose(monkeypatch, lambda enable_gqa: fused if takes_groups or not enable_gqa else SDPBackend.MATH)
    operands = cuda(1, 8, 1, 64), cuda(1, 2, 99, 64), cuda(1, 2, 99, 64)
    with Calls() as calls:
        library.attention(*operands, None, is_causal=False, scale=1.0, with_log_sum=False)
    assert calls.found[0][1]["key"].shape[1] == (2 if takes_groups else 8)


def test_without_a_fused_kernel_the_op_refuses():
    x = torch.zeros(1, 1, 4, 8)
    with torch.nn.attention.sdpa_kernel(SDPBackend.MATH), pytest.raises(Unsuitable):
        library.attention(x, x, x, None, is_causal=False, scale=1.0, with_log_sum=False)


def test_autocast_does_not_change_the_types():
    x = torch.zeros(1, 1, 4, 8)
    with torch.autocast("cpu", torch.bfloat16):
        (result,) = library.attention(x, x, x, None, is_causal=False, scale=1.0, with_log_sum=False)
    assert result.dtype == torch.float32
