"""The workloads on which speed goals are stated.

Each entry builds a module and its example inputs, in float32 on the CPU. Pretrained
weights come from the Hugging Face hub by name. Needs transformers and timm.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

Workload = tuple[nn.Module, tuple[torch.Tensor, ...]]

_EXPERTS = {
    "Mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 1024},
    "Qwen3Moe": {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 192},
}


class Call(nn.Module):
    """A module whose forward is `fn(*parts, *inputs)`."""

    def __init__(self, fn: Callable[..., torch.Tensor], *parts: nn.Module) -> None:
        super().__init__()
        self.fn, self.parts = fn, nn.ModuleList(parts)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.fn(*self.parts, *inputs)


def _encoder(name: str, batch: int, length: int) -> Workload:
    from transformers import AutoModel

    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, length * 3 // 4 :] = 0
    model = Call(
        lambda m, ids, mask: m(input_ids=ids, attention_mask=mask).last_hidden_state,
        AutoModel.from_pretrained(name, dtype=torch.float32),
    )
    return model, (torch.randint(1000, 20000, (batch, length)), mask)


def _small_gpt(batch: int, length: int, width: int = 128, vocabulary: int = 50257) -> Workload:
    """Four layers with GPT-2's vocabulary. It gives its loss."""

    def loss(words: nn.Module, places: nn.Module, layers: nn.Module, ids: torch.Tensor) -> torch.Tensor:
        x = words(ids[:, :-1]) + places.weight
        mask = torch.full((length, length), -torch.inf).triu(1)
        logits = F.linear(layers(x, mask, is_causal=True), words.weight)
        return F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())

    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
    layers = nn.TransformerEncoder(layer, 4, nn.LayerNorm(width), enable_nested_tensor=False)
    words, places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
    nn.init.normal_(words.weight, std=0.02)
    return Call(loss, words, places, layers), (torch.randint(vocabulary, (batch, length + 1)),)


def _physics_informed(points: int, width: int = 64) -> Workload:
    """It gives the residual of Burgers' equation at each point of space and time."""

    def residual(network: nn.Module, places: torch.Tensor) -> torch.Tensor:
        speed = network(places)[:, 0]
        (slopes,) = torch.autograd.grad(speed.sum(), places, create_graph=True)
        (curves,) = torch.autograd.grad(slopes[:, 0].sum(), places, create_graph=True)
        return slopes[:, 1] + speed * slopes[:, 0] - 0.01 * curves[:, 0]

    hidden = [part for size in (2, width, width, width) for part in (nn.Linear(size, width), nn.Tanh())]
    network = nn.Sequential(*hidden, nn.Linear(width, 1))
    return Call(residual, network), (torch.rand(points, 2, requires_grad=True),)


def _recurrent(layer: nn.Module, *shape: int) -> Workload:
    return Call(lambda layer, x: layer(x)[0], layer), _randn(shape)


def _mamba(length: int) -> Workload:
    """A small one, with random weights."""
    from transformers import MambaConfig, MambaForCausalLM

    model = MambaForCausalLM(MambaConfig(vocab_size=8000, hidden_size=256, num_hidden_layers=4))
    return Call(lambda model, ids: model(ids, use_cache=False).logits, model), (
        torch.randint(8000, (1, length)),
    )


def _decoder(name: str, length: int) -> Workload:
    from transformers import AutoModelForCausalLM

    model = Call(
        lambda m, ids: m(input_ids=ids, use_cache=False).logits,
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
    )
    return model, (torch.randint(1000, 20000, (1, length)),)


def _mixture(family: str, length: int, context: int = 0) -> Workload:
    """A small mixture of experts, with random weights, reads `length` tokens after `context` cached ones."""
    import transformers

    sizes = {"vocab_size": 8000, "hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8}
    sizes |= {"num_key_value_heads": 2, "head_dim": 64} | _EXPERTS[family]
    model = getattr(transformers, f"{family}ForCausalLM")(getattr(transformers, f"{family}Config")(**sizes))

    def logits(model: nn.Module, ids: torch.Tensor, *past: torch.Tensor) -> torch.Tensor:
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        return model(input_ids=ids, past_key_values=cache, logits_to_keep=1).logits

    past = _randn(*[(1, 2, context, 64)] * 8) if context else ()
    return Call(logits, model), (torch.randint(8000, (1, length)), *past)


def _routed_experts(tokens: int, width: int = 256, count: int = 8) -> Workload:
    def mixture(gate: nn.Module, experts: nn.ModuleList, x: torch.Tensor) -> torch.Tensor:
        weights, chosen = gate(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(experts):
            rows, slots = torch.where(chosen == number)
            out.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
        return out

    layers = ((nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)) for _ in range(count))
    experts = nn.ModuleList(nn.Sequential(*parts) for parts in layers)
    return Call(mixture, nn.Linear(width, count), experts), _randn((tokens, width))


def _graph_convolution(nodes: int, edges: int, width: int = 64) -> Workload:
    def convolve(layer: nn.Module, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        source, target = edges[:, edges[0] != edges[1]]
        degree = torch.bincount(target, minlength=len(x)).clamp(min=1)
        return (torch.zeros_like(x).index_add(0, target, layer(x)[source]) / degree[:, None]).relu()

    inputs = torch.randn(nodes, width), torch.randint(nodes, (2, edges))
    return Call(convolve, nn.Linear(width, width)), inputs


def _vit() -> Workload:
    from transformers import AutoModelForImageClassification

    vit = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return Call(lambda m, x: m(pixel_values=x).logits, vit), (torch.randn(1, 3, 224, 224),)


def _convnet(name: str, batch: int, pretrained: bool = True, size: int = 224) -> Workload:
    import timm

    model = timm.create_model(name, pretrained=pretrained)
    images = torch.randn(batch, 3, size, size)
    if not pretrained:  # real running statistics keep activations at a realistic scale
        with torch.no_grad():
            for _ in range(30):
                model(torch.randn(4, 3, 96, 96))
    return model, (images,)


def _rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-high, low), dim=-1) * sin


def _rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    at = torch.arange(q.shape[-2], device=q.device)
    ahead = at[None, :] - at[:, None]
    scores = 30 * torch.tanh(q @ k.transpose(-1, -2) / 240) + 0.05 * ahead
    return scores.masked_fill(ahead > 0, -torch.inf).softmax(-1) @ v


def _randn(*shapes: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
    return tuple(torch.randn(shape) for shape in shapes)


FUSIONS: dict[str, Callable[[], Workload]] = {
    "bias_gelu": lambda: (Call(lambda x, b: F.gelu(x + b)), _randn((2048, 3072), (3072,))),
    "swiglu": lambda: (Call(lambda a, b: F.silu(a) * b), _randn((1024, 4096), (1024, 4096))),
    "add_layer_norm": lambda: (
        Call(lambda norm, x, y: norm(x + y), nn.LayerNorm(768)),
        _randn((4096, 768), (4096, 768)),
    ),
    "rms_norm": lambda: (Call(_rms_norm), _randn((2048, 2048), (2048,))),
    "masked_softmax": lambda: (
        Call(lambda x, m: (x * 0.125).masked_fill(m, -1e9).softmax(-1)),
        (torch.randn(4, 12, 384, 384), torch.rand(4, 1, 1, 384) > 0.8),
    ),
    "bn_add_relu": lambda: (
        Call(lambda bn, x, y: F.relu(bn(x) + y), nn.BatchNorm2d(256)),
        _randn((8, 256, 56, 56), (8, 256, 56, 56)),
    ),
    "rope": lambda: (Call(_rope), _randn((4, 16, 512, 128), (512, 128), (512, 128))),
    "cross_entropy": lambda: (
        Call(F.cross_entropy),
        (torch.randn(256, 32000), torch.randint(32000, (256,))),
    ),
}

BLOCKS: dict[str, Callable[[], Workload]] = {
    "feed_forward": lambda: (
        Call(
            lambda up, down, norm, x: norm(x + down(F.gelu(up(x)))),
            nn.Linear(768, 3072),
            nn.Linear(3072, 768),
            nn.LayerNorm(768),
        ),
        _randn((512, 768)),
    ),
    "custom_attention": lambda: (Call(_attention), _randn(*[(1, 8, 1024, 64)] * 3)),
    "small_mlp": lambda: (
        nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8)),
        _randn((1, 32)),
    ),
}

TRANSFORMERS: dict[str, Callable[[], Workload]] = {
    "minilm_query": lambda: _encoder("sentence-transformers/all-MiniLM-L6-v2", 1, 16),
    "minilm_batch": lambda: _encoder("sentence-transformers/all-MiniLM-L6-v2", 8, 128),
    "bert_base": lambda: _encoder("google-bert/bert-base-uncased", 1, 128),
    "distilgpt2": lambda: _decoder("distilbert/distilgpt2", 64),
    "smollm2": lambda: _decoder("HuggingFaceTB/SmolLM2-135M-Instruct", 32),
    "vit_base": _vit,
}

RECURRENT: dict[str, Callable[[], Workload]] = {
    "lstm": lambda: _recurrent(nn.LSTM(128, 256, 2, batch_first=True), 4, 100, 128),
    "lstm_batch": lambda: _recurrent(nn.LSTM(256, 512, batch_first=True, bidirectional=True), 32, 50, 256),
    "gru": lambda: _recurrent(nn.GRU(64, 128, batch_first=True, bidirectional=True), 1, 200, 64),
    "mamba": lambda: _mamba(64),
}

CONVNETS: dict[str, Callable[[], Workload]] = {
    "resnet18": lambda: _convnet("resnet18.a1_in1k", 1),
    "resnet50": lambda: _convnet("resnet50.a1_in1k", 1),
    "mobilenet_v2": lambda: _convnet("mobilenetv2_100", 1, pretrained=False),
}

ROUTED: dict[str, Callable[[], Workload]] = {
    "mixtral_prompt": lambda: _mixture("Mixtral", 128),
    "mixtral_decode": lambda: _mixture("Mixtral", 1, context=128),
    "qwen3_moe_prompt": lambda: _mixture("Qwen3Moe", 128),
    "qwen3_moe_decode": lambda: _mixture("Qwen3Moe", 1, context=128),
    "routed_experts": lambda: _routed_experts(128),
    "graph_convolution": lambda: _graph_convolution(10_000, 100_000),
}

TRAINING: dict[str, Callable[[], Workload]] = {
    "minilm_train": lambda: _encoder("sentence-transformers/all-MiniLM-L6-v2", 8, 64),
    "resnet18_train": lambda: _convnet("resnet18.a1_in1k", 8, size=128),
    "gpt_train": lambda: _small_gpt(8, 128),
}
# Inductor has no second derivative, so run these with `--runners fuseline`.
DERIVATIVES: dict[str, Callable[[], Workload]] = {"pinn_train": lambda: _physics_informed(4096)}

GROUPS = {
    "fusions": FUSIONS,
    "blocks": BLOCKS,
    "recurrent": RECURRENT,
    "transformers": TRANSFORMERS,
    "convnets": CONVNETS,
    "routed": ROUTED,
    "training": TRAINING,
    "derivatives": DERIVATIVES,
}
GROUP_OF = {name: group for group, members in GROUPS.items() for name in members}
SETS = {**GROUPS, "models": TRANSFORMERS | CONVNETS}


def build(name: str) -> Workload:
    """The named workload, seeded; in eval mode unless it is for training."""
    torch.manual_seed(0)
    model, inputs = GROUPS[GROUP_OF[name]][name]()
    return model.train(name in TRAINING or name in DERIVATIVES), inputs
