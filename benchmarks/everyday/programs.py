"""The survey's programs, by kind. Each is one sample of its kind, so add a row rather than tune to one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn, rand, randint, randn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.workloads import Call, Workload


@dataclass(frozen=True)
class Program:
    build: Callable[[], Workload]
    dtype: torch.dtype | None = None  # to which the weights and the floating-point inputs are converted
    has_gradients: bool = False  # whether the backward pass is timed too
    is_symbolic: bool = False  # whether it is compiled for inputs of any size


def layer(make: Callable[[], nn.Module], *shape: int) -> Program:
    return Program(lambda: (make(), (randn(shape),)))


def function(call: Callable[..., Tensor], *inputs: tuple[int, ...] | Callable[[], Tensor]) -> Program:
    """Each input is a function that makes it, or a shape to fill with normal numbers."""
    return Program(lambda: (Call(call), tuple(made() if callable(made) else randn(made) for made in inputs)))


def _positive(*shape: int) -> Callable[[], Tensor]:
    return lambda: rand(shape) + 0.5


def _below(limit: int, *shape: int) -> Callable[[], Tensor]:
    return lambda: randint(limit, shape)


def _offsets(ids: int, bags: int) -> Tensor:
    return F.pad(randint(ids, (bags - 1,)).sort().values, (1, 0))


def _flex(mask_mod: Callable[..., Tensor], score_mod: Callable[..., Tensor] | None = None) -> Program:
    """`flex_attention` with 8 heads of 64 over 2,048 tokens."""

    def build() -> Workload:
        mask = create_block_mask(mask_mod, None, None, 2048, 2048, device="cpu")
        attend = Call(lambda q, k, v: flex_attention(q, k, v, score_mod, mask))
        return attend, tuple(randn(1, 8, 2048, 64) for _ in range(3))

    return Program(build)


def _alibi(score: Tensor, sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return score - torch.exp2(-(head + 1.0)) * (query - key)


def _in_documents(tokens: int, count: int) -> Callable[..., Tensor]:
    """A causal mask within each of some documents, which grow longer."""
    ids = (torch.linspace(0, 0.999, tokens).sqrt() * count).long()
    return lambda b, h, i, j: (ids[i] == ids[j]) & (i >= j)


def _diffuse(x: Tensor) -> Tensor:
    for _ in range(4):
        x = x + 0.1 * (x.roll(1, 0) + x.roll(-1, 0) + x.roll(1, 1) + x.roll(-1, 1) - 4 * x)
    return x


def _gravity(at: Tensor, mass: Tensor) -> Tensor:
    apart = at[:, None] - at[None]
    return (apart * (mass[None, :, None] * (apart.square().sum(-1, keepdim=True) + 1e-2) ** -1.5)).sum(1)


def _overlap(a: Tensor, b: Tensor) -> Tensor:
    sides = (torch.min(a[:, None, 2:], b[:, 2:]) - torch.max(a[:, None, :2], b[:, :2])).clamp(min=0)
    areas = (a[:, 2:] - a[:, :2]).prod(1)[:, None].abs() + (b[:, 2:] - b[:, :2]).prod(1).abs()
    return sides[..., 0] * sides[..., 1] / (areas + 1)


def _nucleus(logits: Tensor) -> Tensor:
    shares = logits.softmax(-1).sort(descending=True).values
    return shares.masked_fill(shares.cumsum(-1) - shares > 0.9, 0)


def _option_price(price: Tensor, strike: Tensor, years: Tensor) -> Tensor:
    d = (torch.log(price / strike) + 0.07 * years) / (0.3 * years.sqrt())
    below = [0.5 * (1 + torch.erf(bound / 2**0.5)) for bound in (d, d - 0.3 * years.sqrt())]
    return price * below[0] - strike * torch.exp(-0.02 * years) * below[1]


def _outputs(recurrent: nn.Module) -> nn.Module:
    return Call(lambda cells, x: cells(x)[0], recurrent)


CONVOLUTIONS = {
    "conv_gray": layer(lambda: nn.Conv2d(1, 32, 3, padding=1), 16, 1, 128, 128),
    "conv_stem": layer(lambda: nn.Conv2d(3, 64, 7, 2, 3), 4, 3, 224, 224),
    "conv_to_rgb": layer(lambda: nn.Conv2d(64, 3, 3, padding=1), 1, 64, 192, 192),
    "conv_blur": layer(lambda: nn.Conv2d(1, 1, 5, padding=2), 4, 1, 512, 512),
    "conv_plain": layer(lambda: nn.Conv2d(64, 64, 3, padding=1), 4, 64, 56, 56),
    "conv_strided": layer(lambda: nn.Conv2d(64, 128, 3, 2, 1), 4, 64, 56, 56),
    "conv_strided_wide": layer(lambda: nn.Conv2d(256, 512, 3, 2, 1), 4, 256, 28, 28),
    "conv_pointwise": layer(lambda: nn.Conv2d(96, 192, 1), 4, 96, 56, 56),
    "conv_dilated": layer(lambda: nn.Conv2d(128, 128, 3, padding=6, dilation=6), 1, 128, 65, 65),
    "conv_transposed": layer(lambda: nn.ConvTranspose2d(128, 64, 4, 2, 1), 4, 128, 32, 32),
    "conv_transposed_odd": layer(lambda: nn.ConvTranspose2d(64, 32, 3, 2, 1, 1), 2, 64, 50, 50),
    "conv_transposed_to_rgb": layer(lambda: nn.ConvTranspose2d(64, 3, 4, 2, 1), 8, 64, 32, 32),
    "conv_depthwise": layer(lambda: nn.Conv2d(96, 96, 7, padding=3, groups=96), 4, 96, 56, 56),
    "conv_depthwise_strided": layer(lambda: nn.Conv2d(144, 144, 3, 2, 1, groups=144), 4, 144, 56, 56),
    "conv_depthwise_small": layer(lambda: nn.Conv2d(512, 512, 3, padding=1, groups=512), 8, 512, 14, 14),
    "conv_groups_of_2": layer(lambda: nn.Conv2d(64, 64, 3, padding=1, groups=32), 4, 64, 56, 56),
    "conv_groups_of_4": layer(lambda: nn.Conv2d(128, 128, 3, padding=1, groups=32), 4, 128, 56, 56),
    "conv1d": layer(lambda: nn.Conv1d(80, 256, 5, padding=2), 4, 80, 1000),
    "conv1d_audio": layer(lambda: nn.Conv1d(1, 128, 10, 5), 2, 1, 48000),
    "conv1d_depthwise": layer(lambda: nn.Conv1d(256, 256, 31, padding=15, groups=256), 4, 256, 500),
    "conv1d_transposed": layer(lambda: nn.ConvTranspose1d(128, 64, 16, 8, 4), 1, 128, 800),
    "conv3d": layer(lambda: nn.Conv3d(32, 32, 3, padding=1), 1, 32, 32, 32, 32),
}

PRODUCTS = {
    "tiny_matrices": function(torch.matmul, (100_000, 3, 3), (100_000, 3, 3)),
    "tiny_transforms": function(torch.matmul, (200_000, 4, 4), (200_000, 4, 1)),
    "small_matrices": function(torch.matmul, (20_000, 8, 8), (20_000, 8, 8)),
    "small_transposed": function(lambda a, b: a @ b.mT, *[(10_000, 12, 12)] * 2),
    "medium_matrices": function(torch.matmul, (2000, 24, 24), (2000, 24, 24)),
    "rotate_points": function(torch.matmul, (500_000, 3), (3, 3)),
    "thin_result": function(torch.matmul, (50_000, 128), (128, 4)),
    "thin_depth": function(torch.matmul, (2048, 8), (8, 2048)),
    "gram_matrix": function(lambda x: x.mT @ x, (200_000, 16)),
    "square_matmul": function(torch.matmul, (2048, 2048), (2048, 2048)),
    "linear": layer(lambda: nn.Linear(1024, 1024), 512, 1024),
    "linear_one_row": layer(lambda: nn.Linear(4096, 4096), 1, 4096),
    "vector_matrix": function(torch.matmul, (4096,), (4096, 4096)),
    "matrix_vector": function(torch.matmul, (4096, 4096), (4096,)),
    "long_decode_attention": function(
        F.scaled_dot_product_attention, (1, 1, 1, 128), *[(1, 1, 32768, 128)] * 2
    ),
}

RESIZING = {
    "bilinear_shrink": function(partial(F.interpolate, size=(224, 224), mode="bilinear"), (8, 3, 720, 1280)),
    "bicubic": function(partial(F.interpolate, size=(150, 170), mode="bicubic"), (4, 16, 96, 96)),
    "grid_sample_rgb": function(
        lambda x, grid: F.grid_sample(x, grid.tanh(), align_corners=False), (4, 3, 128, 128), (4, 128, 128, 2)
    ),
    "bilinear": function(partial(F.interpolate, scale_factor=2, mode="bilinear"), (4, 64, 96, 96)),
    "bicubic_antialias": function(
        partial(F.interpolate, size=(224, 224), mode="bicubic", antialias=True), (4, 3, 720, 1280)
    ),
    "grid_sample": function(
        lambda x, grid: F.grid_sample(x, grid.tanh(), align_corners=False), (4, 32, 64, 64), (4, 96, 96, 2)
    ),
}

LOOKUPS = {
    "embedding": Program(lambda: (nn.Embedding(50_000, 256), (randint(50_000, (32, 256)),))),
    "ragged_bags": Program(
        lambda: (nn.EmbeddingBag(100_000, 100), (randint(100_000, (60_000,)), _offsets(60_000, 2048)))
    ),
    "index_add": function(
        lambda x, at, y: x.index_add(0, at, y), (10_000, 64), _below(10_000, 100_000), (100_000, 64)
    ),
    "scatter_add": function(
        lambda x, at, y: x.scatter_add(1, at, y), (1024, 512), _below(512, 1024, 1024), (1024, 1024)
    ),
    "embedding_bag": Program(
        lambda: (nn.EmbeddingBag(200_000, 64, mode="sum"), (randint(200_000, (2048, 40)),))
    ),
    "short_rows": function(lambda x, at: x[at], (50_000, 3), _below(50_000, 300_000)),
    "gather": function(lambda x, at: x.gather(1, at), (2048, 1024), _below(1024, 2048, 1024)),
}

ROWS = {
    "cumsum_columns": function(lambda x: x.cumsum(0), (2048, 1024)),
    "variance": function(lambda x: x.var(-1), (2000, 1000)),
    "join_rows": function(lambda *parts: torch.cat(parts, -1), (2000, 500), (2000, 130), (2000, 640)),
    "stack": function(lambda *parts: torch.stack(parts), *[(512, 512)] * 12),
    "circular_padding": function(partial(F.pad, pad=(1, 1, 1, 1), mode="circular"), (8, 64, 32, 32)),
    "unfold": function(partial(F.unfold, kernel_size=3, padding=1), (4, 32, 56, 56)),
    "split_heads": function(lambda x: x.transpose(1, 2).contiguous(), (8, 512, 12, 64)),
    "group_norm_channels_last": Program(
        lambda: (nn.GroupNorm(32, 320), (randn(2, 64, 64, 320).permute(0, 3, 1, 2),))
    ),
    "transpose": function(lambda x: x.mT.contiguous(), (1500, 1500)),
    "group_norm": layer(lambda: nn.Sequential(nn.GroupNorm(32, 320), nn.SiLU()), 2, 320, 64, 64),
    "cumsum": function(lambda x: x.cumsum(-1), (512, 8192)),
    "narrow_softmax": function(lambda x: x.softmax(-1), (500_000, 5)),
    "nucleus": function(_nucleus, (4, 49152)),
}

SCIENCE = {
    "log_gamma": function(lambda x: x.lgamma() + x.asinh(), _positive(1_000_000)),
    "stencil": function(_diffuse, (1024, 1024)),
    "powers": function(lambda x, y: x**y + x**2.2, *[_positive(2_000_000)] * 2),
    "angles": function(lambda x, y: torch.atan2(x, y) + x.atan() + y.tanh().asin(), *[(2_000_000,)] * 2),
    "option_price_f64": replace(function(_option_price, *[_positive(1_000_000)] * 3), dtype=torch.float64),
    "erfinv_f64": replace(function(torch.erfinv, lambda: rand(500_000) * 2 - 1), dtype=torch.float64),
    "gravity": function(_gravity, (1500, 3), _positive(1500)),
    "box_overlap": function(_overlap, (2000, 4), (1000, 4)),
}

RECURRENT = {
    "lstm": layer(lambda: _outputs(nn.LSTM(128, 256, 2, batch_first=True)), 4, 100, 128),
    "gru": layer(lambda: _outputs(nn.GRU(64, 128, batch_first=True, bidirectional=True)), 1, 200, 64),
}

ATTENTION = {
    "flex_window": _flex(lambda b, h, i, j: (i >= j) & (i - j < 128)),
    "flex_causal_alibi": _flex(lambda b, h, i, j: i >= j, _alibi),
    "flex_documents": _flex(_in_documents(2048, 9), lambda score, *_: 30 * (score / 30).tanh()),
}

SMALL = {
    "small_linear": layer(lambda: nn.Linear(64, 64), 8, 64),
    "small_conv": layer(lambda: nn.Conv2d(8, 16, 3, padding=1), 1, 8, 16, 16),
    "small_attention": function(F.scaled_dot_product_attention, *[(1, 4, 16, 32)] * 3),
    "small_layer_norm": layer(lambda: nn.Sequential(nn.LayerNorm(128), nn.GELU()), 16, 128),
}

_PLAIN = CONVOLUTIONS | PRODUCTS | RESIZING | LOOKUPS | ROWS | SCIENCE


def _variants(suffix: str, names: str, **changes: torch.dtype | bool) -> dict[str, Program]:
    return {f"{name}_{suffix}": replace(_PLAIN[name], **changes) for name in names.split()}


KINDS = {
    "convolutions": CONVOLUTIONS,
    "products": PRODUCTS,
    "resizing": RESIZING,
    "lookups": LOOKUPS,
    "rows": ROWS,
    "science": SCIENCE,
    "recurrent": RECURRENT,
    "attention": ATTENTION,
    "small": SMALL,
    "gradients": _variants(
        "grad",
        "conv_gray conv_plain conv_transposed conv_depthwise conv1d tiny_matrices linear "
        "bilinear bicubic_antialias grid_sample grid_sample_rgb embedding embedding_bag gather group_norm "
        "cumsum powers",
        has_gradients=True,
    ),
    "half": _variants(
        "bf16",
        "conv_plain conv_strided conv_pointwise conv_depthwise square_matmul linear linear_one_row "
        "long_decode_attention bilinear group_norm gather embedding_bag",
        dtype=torch.bfloat16,
    )
    | _variants("f16", "conv_pointwise linear_one_row cumsum narrow_softmax", dtype=torch.float16),
    "symbolic": _variants(
        "symbolic",
        "conv_gray conv_transposed conv_depthwise conv1d tiny_matrices linear vector_matrix "
        "long_decode_attention bilinear grid_sample embedding_bag gather group_norm cumsum stencil "
        "gram_matrix gravity",
        is_symbolic=True,
    ),
}
PROGRAMS = {name: program for members in KINDS.values() for name, program in members.items()}
