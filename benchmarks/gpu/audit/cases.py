"""The programs that the audit compiles. They are built on fake tensors, so their sizes cost nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.gpu.models import ResidualBlock, repeated
from benchmarks.workloads import FUSIONS, Call
from fuseline.quantization.packed import PackedWeight

PRECISIONS = ("bfloat16", "autocast")
DIRECTIONS = ("inference", "training")
GROWN_CACHE = 4097  # keys in the cache of `llama_decode_dynamic`


@dataclass(frozen=True)
class Case:
    """Every matrix product in a case has half-precision operands in eager."""

    build: Callable[[torch.dtype], tuple[nn.Module, tuple[Any, ...]]]  # takes the type of the weights
    directions: tuple[str, ...] = DIRECTIONS
    symbolic_size: int | None = None  # the value of every size that the case marks as dynamic
    converts: bool = True  # whether the audit gives the weights their type


def _fusion(name: str, dtype: torch.dtype) -> tuple[nn.Module, tuple[Any, ...]]:
    model, inputs = FUSIONS[name]()
    return model, repeated(tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs))


def _on_random(
    model: Callable[[], nn.Module], *shape: int, layout: torch.memory_format = torch.contiguous_format
) -> Case:
    def build(dtype: torch.dtype) -> tuple[nn.Module, tuple[Any, ...]]:
        return model(), (torch.empty(shape, dtype=dtype, memory_format=layout),)

    return Case(build)


def _bert(dtype: torch.dtype) -> tuple[nn.Module, tuple[Any, ...]]:
    """One layer of BERT-base, as all its layers share their kernels."""
    from transformers import BertConfig, BertModel

    bert = BertModel(BertConfig(num_hidden_layers=1), add_pooling_layer=False)
    ids, mask = torch.ones(32, 512, dtype=torch.long), torch.ones(32, 512, dtype=torch.long)
    return Call(lambda bert, ids, mask: bert(ids, mask).last_hidden_state, bert), (ids, mask)


def _llama() -> Any:
    """One layer of Llama-3-8B, and its head."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8))


def _llama_prompt(dtype: torch.dtype) -> tuple[nn.Module, tuple[Any, ...]]:
    def read(llama: Any, ids: torch.Tensor) -> torch.Tensor:
        if llama.training:
            return llama(ids, labels=ids, use_cache=False).loss
        return llama(ids, use_cache=False, logits_to_keep=1).logits

    return Call(read, _llama()), (torch.ones(1, 4096, dtype=torch.long),)


def _llama_decode(dtype: torch.dtype, *, is_static: bool) -> tuple[nn.Module, tuple[Any, ...]]:
    from transformers import DynamicCache, StaticCache

    def step(llama: Any, token: torch.Tensor, cache: Any) -> torch.Tensor:
        return llama(token, past_key_values=cache).logits.float().softmax(-1)

    llama = _llama()
    cache = StaticCache(llama.config, max_cache_len=32768) if is_static else DynamicCache(config=llama.config)
    keys, values = (torch.empty(1, 8, GROWN_CACHE, 128, dtype=dtype) for _ in range(2))
    for tensor in cache.update(keys, values, 0):
        if not is_static:
            torch._dynamo.mark_dynamic(tensor, 2)
    return Call(step, llama), (torch.ones(1, 1, dtype=torch.long), cache)


def _quantized_mlp(bits: int, tokens: int) -> Case:
    """That of Llama-3-8B."""

    def gated(layers: nn.ModuleList, x: torch.Tensor) -> torch.Tensor:
        gate, up, down = layers
        return x + down(F.silu(gate(x)) * up(x))

    def build(dtype: torch.dtype) -> tuple[nn.Module, tuple[Any, ...]]:
        shapes = (14336, 4096), (14336, 4096), (4096, 14336)
        layers = nn.ModuleList(PackedWeight(torch.empty(shape, dtype=dtype), bits, 32) for shape in shapes)
        return Call(gated, layers), (torch.empty(tokens, 4096, dtype=dtype),)

    return Case(build, ("inference",), converts=False)


def _experts(dtype: torch.dtype) -> tuple[nn.Module, tuple[Any, ...]]:
    """The first projection of Qwen3-30B-A3B's experts, on rows that are sorted by expert."""

    def project(weights: nn.ParameterList, x: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        return F.silu(F.grouped_mm(x.bfloat16(), weights[0].bfloat16().mT, offs=ends))

    inputs = torch.empty(32768, 2048, dtype=dtype), torch.empty(128, dtype=torch.int32)
    return Call(project, nn.ParameterList([torch.empty(128, 768, 2048)])), inputs


def _batch_norm() -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(64), nn.ReLU())


GROUPS: dict[str, dict[str, Case]] = {
    "fusions": {name: Case(partial(_fusion, name)) for name in FUSIONS},
    "reductions": {
        "long_sum": _on_random(lambda: Call(lambda x: x.sum(-1)), 8, 1 << 24),
        "vocabulary_softmax": _on_random(lambda: Call(partial(F.softmax, dim=-1)), 8, 128256),
        "group_norm": _on_random(lambda: nn.GroupNorm(32, 128), 1, 128, 1024, 1024),
        "batch_norm": _on_random(_batch_norm, 128, 64, 112, 112),
        "batch_norm_channels_last": _on_random(_batch_norm, 128, 64, 112, 112, layout=torch.channels_last),
        "long_cumsum": _on_random(lambda: Call(lambda x: x.cumsum(0)), 1 << 24),
    },
    "models": {
        "bert": Case(_bert),
        "llama_prompt": Case(_llama_prompt),
        "llama_decode": Case(partial(_llama_decode, is_static=True), ("inference",)),
        "llama_decode_dynamic": Case(partial(_llama_decode, is_static=False), ("inference",), GROWN_CACHE),
        "mlp_4_bits_prompt": _quantized_mlp(4, 4096),
        "mlp_4_bits_decode": _quantized_mlp(4, 1),
        "mlp_8_bits_prompt": _quantized_mlp(8, 4096),
        "experts": Case(_experts),
        "resnet_block": _on_random(lambda: ResidualBlock(256, 64, 256), 128, 256, 56, 56),
        "resnet_block_channels_last": _on_random(
            lambda: ResidualBlock(256, 64, 256), 128, 256, 56, 56, layout=torch.channels_last
        ),
    },
}
CASES = {name: case for cases in GROUPS.values() for name, case in cases.items()}
