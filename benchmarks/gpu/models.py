"""The workloads that are timed on a GPU. Their weights are random, so they need no network."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads import BLOCKS, FUSIONS, Call, Workload

FUSION_BYTES = 512 << 20  # of a fusion's inputs: several times any L2 cache

_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
_SMOLLM2 = {
    **{"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30},
    **{"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
}
_LLAMA_LAYERS = {
    **{"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 2},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 4096},
}


class ResidualBlock(nn.Module):
    """ResNet's bottleneck block."""

    def __init__(self, inputs: int, width: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(_normalized_convolution(inputs, width, 1), nn.ReLU()),
            *(_normalized_convolution(width, width, 3, stride), nn.ReLU()),
            _normalized_convolution(width, outputs, 1),
        )
        is_reshaped = inputs != outputs or stride != 1
        self.shortcut = _normalized_convolution(inputs, outputs, 1, stride) if is_reshaped else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


def _normalized_convolution(inputs: int, outputs: int, side: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def _resnet50(batch: int) -> Workload:
    layers = [_normalized_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for position in range(count):
            layers.append(ResidualBlock(channels, width, 4 * width, 2 if width > 64 and not position else 1))
            channels = 4 * width
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
    images = torch.randn(batch, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    return model.to(memory_format=torch.channels_last), (images,)


def _bert(batch: int, length: int, **sizes: int) -> Workload:
    from transformers import BertConfig, BertModel

    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, length * 3 // 4 :] = 0
    bert = BertModel(BertConfig(**sizes), add_pooling_layer=False)
    model = Call(lambda bert, ids, mask: bert(ids, mask).last_hidden_state, bert)
    return model, (torch.randint(1000, 20000, (batch, length)), mask)


def _decoder(kind: str, length: int, **sizes: int) -> Workload:
    from transformers import AutoConfig, AutoModelForCausalLM

    decoder = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes))
    model = Call(lambda decoder, ids: decoder(ids, use_cache=False).logits, decoder)
    return model, (torch.randint(20000, (1, length)),)


def _vit() -> Workload:
    from transformers import ViTConfig, ViTForImageClassification

    vit = ViTForImageClassification(ViTConfig(num_labels=1000))
    return Call(lambda vit, x: vit(x).logits, vit), (torch.randn(1, 3, 224, 224),)


MODELS: dict[str, Callable[[], Workload]] = {
    "bert_base": lambda: _bert(1, 128),
    "llama_prompt": lambda: _decoder("llama", 4096, **_LLAMA_LAYERS),
    "resnet50": lambda: _resnet50(8),
    "minilm_query": lambda: _bert(1, 16, **_MINILM),
    "minilm_batch": lambda: _bert(8, 128, **_MINILM),
    "distilgpt2": lambda: _decoder("gpt2", 64, n_layer=6),
    "vit_base": _vit,
    "smollm2": lambda: _decoder("llama", 32, **_SMOLLM2),
}
TRAINING: dict[str, Callable[[], Workload]] = {"bert_train": lambda: _bert(16, 512)}

GROUPS = {"fusions": FUSIONS, "training": TRAINING, "models": MODELS, "blocks": BLOCKS}
GROUP_OF = {name: group for group, members in GROUPS.items() for name in members}


def build(name: str, device: str = "cuda", fusion_bytes: int = FUSION_BYTES) -> Workload:
    """The workload in bfloat16. One for training keeps float32 weights, and runs under autocast."""
    torch.manual_seed(0)
    with torch.device(device):  # a GPU draws random weights far sooner
        model, given = GROUPS[GROUP_OF[name]][name]()
    if name in TRAINING:
        return Call(_under_autocast, model).train(), given
    inputs = tuple(x.bfloat16() if x.is_floating_point() else x for x in given)
    if name == "custom_attention":  # its bias is float32
        model = Call(_under_autocast, model)
    return model.bfloat16().eval(), repeated(inputs, fusion_bytes) if name in FUSIONS else inputs


def repeated(inputs: Sequence[torch.Tensor], total_bytes: int = FUSION_BYTES) -> tuple[torch.Tensor, ...]:
    """A fusion's inputs, with the batch repeated until they have about this many bytes."""
    batch, times = len(inputs[0]), -(-total_bytes // sum(x.nbytes for x in inputs))

    def is_batched(x: torch.Tensor) -> bool:
        return len(x) == batch and not (x.dim() == 1 and x.is_floating_point())  # not a bias or a scale

    return tuple(torch.cat([x] * times) if is_batched(x) else x for x in inputs)


def _under_autocast(model: nn.Module, *inputs: torch.Tensor) -> torch.Tensor:
    with torch.autocast(inputs[0].device.type, torch.bfloat16):
        return model(*inputs)
