"""The fixed programs whose kernels `kernel_diff.py` compares. Together they reach every pass and emitter."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, randn

from fuseline import quantization


@dataclass(frozen=True)
class Program:
    model: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]
    options: dict[str, Any] = field(default_factory=dict)
    trains: bool = False


class DecoderLayer(nn.Module):
    """Grouped queries, rotary embeddings and a gated feed-forward block, as in Llama."""

    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(256), nn.RMSNorm(256)
        self.projections = nn.ModuleList(nn.Linear(256, width, bias=False) for width in (256, 128, 128))
        self.out, self.down = nn.Linear(256, 256, bias=False), nn.Linear(512, 256, bias=False)
        self.gate, self.up = nn.Linear(256, 512, bias=False), nn.Linear(256, 512, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.first_norm(x)
        q, k, v = (linear(normed).unflatten(-1, (-1, 64)).transpose(1, 2) for linear in self.projections)
        q, k = (head * cos + torch.cat([-head[..., 32:], head[..., :32]], -1) * sin for head in (q, k))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.second_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + super().forward(x))


def convolution(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    convolve = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolve, nn.BatchNorm2d(outputs), nn.ReLU())


def resnet() -> nn.Module:
    block = Residual(convolution(64, 64, 3), convolution(64, 64, 3))
    pooled = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(convolution(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1), block, *pooled)


def mobilenet() -> nn.Module:
    block = convolution(16, 96, 1), convolution(96, 96, 3, 2, groups=96), convolution(96, 24, 1)
    return nn.Sequential(convolution(3, 16, 3, 2), *block)


def encoder_layer() -> nn.Module:
    return nn.TransformerEncoderLayer(128, 4, 512, activation="gelu", batch_first=True)


def int8(model: nn.Module, example: Tensor) -> Program:
    prepared = quantization.prepare(model.eval())
    quantization.calibrate(prepared, [example])
    return Program(quantization.convert(prepared), (example,), FROZEN)


def written_out_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return torch.tanh(q @ k.mT / 8).masked_fill(mask, -torch.inf).softmax(-1) @ v


def decode(q: Tensor, key: Tensor, keys: Tensor, position: Tensor) -> Tensor:
    keys.index_copy_(2, position, key)
    return F.scaled_dot_product_attention(q, keys, keys, torch.arange(512)[None] <= position)


def decoder_inputs(dtype: torch.dtype = torch.float32) -> tuple[Tensor, ...]:
    return tuple(randn(shape, dtype=dtype) for shape in [(1, 48, 256), (48, 64), (48, 64)])


FROZEN, DYNAMIC = {"freeze": True}, {"dynamic": True}

PROGRAMS: dict[str, Callable[[], Program]] = {
    "bias_gelu": lambda: Program(lambda x, bias: F.gelu(x + bias), (randn(67, 300), randn(300))),
    "softmax_of_any_size": lambda: Program(lambda x: (2 * x).softmax(-1), (randn(67, 300),), DYNAMIC),
    "long_sums": lambda: Program(lambda x: x.sum() + x.sum(0) + x.cumsum(0)[-1], (randn(8192, 24),)),
    "transpose": lambda: Program(lambda x, y: x.t() * y, (randn(512, 640), randn(640, 512))),
    "cross_entropy": lambda: Program(
        F.cross_entropy, (randn(32, 1000, requires_grad=True), torch.arange(32)), trains=True
    ),
    "attention": lambda: Program(written_out_attention, (*randn(3, 2, 4, 96, 32), randn(96, 96) > 1)),
    "decoding": lambda: Program(decode, (*randn(2, 1, 4, 1, 64), randn(1, 4, 512, 64), torch.tensor([7]))),
    "encoder": lambda: Program(encoder_layer().eval(), (randn(2, 40, 128),)),
    "encoder_frozen": lambda: Program(encoder_layer().eval(), (randn(2, 40, 128),), FROZEN | DYNAMIC),
    "encoder_training": lambda: Program(encoder_layer(), (randn(4, 64, 128),), trains=True),
    "decoder": lambda: Program(DecoderLayer().eval(), decoder_inputs(), FROZEN),
    "decoder_bfloat16": lambda: Program(DecoderLayer().bfloat16(), decoder_inputs(torch.bfloat16)),
    "resnet_frozen": lambda: Program(resnet().eval(), (randn(1, 3, 128, 128),), FROZEN),
    "resnet_training": lambda: Program(resnet(), (randn(4, 3, 96, 96),), trains=True),
    "mobilenet_frozen": lambda: Program(mobilenet().eval(), (randn(1, 3, 224, 224),), FROZEN),
    "resnet_int8": lambda: int8(resnet(), randn(1, 3, 64, 64)),
    "linear_int8": lambda: int8(
        nn.Sequential(nn.Linear(96, 200), nn.GELU(), nn.Linear(200, 8)), randn(9, 96)
    ),
}
