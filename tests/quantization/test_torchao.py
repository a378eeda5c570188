"""Models from torchao's PT2E flow compile whole, to integer kernels on frozen weights."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuseline

pytestmark = pytest.mark.sweep  # importing torchao's quantizers takes longer than the tests


class Convnet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.branch, self.narrow = nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 1)
        self.depthwise, self.head = nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.Linear(64, 10)

    def forward(self, x):
        x = self.stem(x)
        x = torch.cat([self.narrow(F.relu(self.branch(x) + x)), x], 1)
        x = F.relu(self.depthwise(F.interpolate(x, scale_factor=2.0)))
        return self.head(F.adaptive_avg_pool2d(x, 1).flatten(1))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.norm = nn.Linear(32, 96), nn.Linear(32, 32), nn.LayerNorm(32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        x = self.norm(x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)))
        return x + self.mlp(x)


def x86(**settings):
    module = pytest.importorskip("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
    config = module.get_default_x86_inductor_quantization_config(**settings)
    return module.X86InductorQuantizer().set_global(config)


def xnnpack(**settings):
    module = pytest.importorskip("torchao.testing.pt2e._xnnpack_quantizer")
    return module.XNNPACKQuantizer().set_global(module.get_symmetric_quantization_config(**settings))


@pytest.mark.parametrize(
    ("network", "shape", "make_quantizer", "settings"),
    [
        (Convnet, (2, 3, 16, 16), x86, {}),
        (Convnet, (2, 3, 16, 16), xnnpack, {}),
        (Transformer, (2, 8, 32), x86, {"is_dynamic": True}),
        (Transformer, (2, 8, 32), xnnpack, {"is_per_channel": True}),
    ],
)
def test_pt2e_models(network, shape, make_quantizer, settings):
    quantizer, x = make_quantizer(**settings), torch.randn(shape)
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    prepared = prepare_pt2e(torch.export.export(network().eval(), (x,)).module(), quantizer)
    prepared(x)
    converted = convert_pt2e(prepared)
    fast = fuseline.compile(converted, strict=True, freeze=True)
    with torch.no_grad():
        actual, expected, report = fast(x), converted(x), fuseline.explain(fast, x)
    assert (actual - expected).norm() < 0.005 * expected.norm()
    ir = "\n".join(kernel.ir for kernel in report.kernels)
    assert ir.count("vnni") == ir.count("contract(") == 4


@pytest.mark.parametrize("bits", [8, 4])
def test_weight_only_models_are_read_as_they_are_stored(bits):
    torchao = pytest.importorskip("torchao.quantization")
    in_groups = torchao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=torchao.PerGroup(32))
    model = nn.Sequential(nn.Linear(256, 270), nn.GELU()).eval()
    torchao.quantize_(model, torchao.Int8WeightOnlyConfig() if bits == 8 else in_groups)
    fast = fuseline.compile(model, strict=True, freeze=True)
    for rows, product in (1, "sum("), (9, "contract("):
        with torch.no_grad():
            torch.testing.assert_close(fast(x := torch.randn(rows, 256)), model(x))
            (kernel,) = fuseline.explain(fast, x).kernels
        assert product in kernel.ir and f"int8[{256 * 270}]" in kernel.ir
