"""`nn.MultiheadAttention` with its projections in the open. PyTorch computes all four inside one call."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fuseline.errors import Error


class ProjectedAttention(nn.MultiheadAttention):
    quantized: Callable[[str, Tensor], Tensor]
    rounded_weight: Callable[[str], Tensor]

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise Error("`is_causal` only describes `attn_mask`, which is missing.")
        is_batched = query.dim() == 3
        batch_dim = int(is_batched and not self.batch_first)
        q, k, v = (
            x.movedim(batch_dim, 0) if is_batched else x[None] for x in self._projected(query, key, value)
        )
        keys = k.shape[1]
        if self.bias_k is not None and self.bias_v is not None:
            k = torch.cat([k, self.bias_k.expand(len(k), -1, -1)], 1)
            v = torch.cat([v, self.bias_v.expand(len(v), -1, -1)], 1)
        if self.add_zero_attn:
            k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        q, k, v = (x.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for x in (q, k, v))

        mask = None
        if attn_mask is not None:
            mask = _additive(attn_mask, q)
            mask = mask.unflatten(0, (len(q), self.num_heads)) if mask.dim() == 3 else mask
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask, q).reshape(len(q), 1, 1, keys)
            mask = padding if mask is None else mask + padding
        if mask is not None and k.shape[2] != keys:
            mask = F.pad(mask, (0, k.shape[2] - keys))

        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.mT
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            heads = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if is_batched else weights[0]
        else:
            heads = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        merged = heads.transpose(1, 2).flatten(2)
        return self.out_proj(merged.movedim(0, batch_dim) if is_batched else merged[0]), weights

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        if self._qkv_same_embed_dim:
            weights = list(self.rounded_weight("in_proj_weight").chunk(3))
        else:
            weights = [self.rounded_weight(f"{role}_proj_weight") for role in "qkv"]
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        inputs = [self.quantized("query", query), self.quantized("key", key), self.quantized("value", value)]
        return [F.linear(*operands) for operands in zip(inputs, weights, biases, strict=True)]


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -torch.inf)


def leave_fast_paths(model: nn.Module) -> None:
    """An encoder's fast path reads its layers' weights and never calls them."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
