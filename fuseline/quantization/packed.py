"""A weight of 4 or 8 bits as a module, and the `forward` of each kind of layer that holds one."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from fuseline.errors import Error
from fuseline.quantization import groups
from fuseline.quantization.attention import ProjectedAttention
from fuseline.quantization.modules import read_version
from fuseline.quantization.read_only import computed_weight

FORMAT_VERSION = 1


class Weight(nn.Module):
    """A matrix with a row for each output. Layers whose weights are tied share one."""

    dtype: torch.dtype  # the model's

    def rows(self, ids: Tensor | None = None) -> Tensor:
        """These rows in the model's type, or all of them."""
        raise NotImplementedError


class PackedWeight(Weight):
    """`groups.py` describes its buffers, which start as zeros."""

    codes: Tensor
    groups: Tensor
    scales: Tensor

    def __init__(self, like: Tensor, bits: int, group_size: int) -> None:
        super().__init__()
        outputs, self.depth = like.shape
        self.dtype, self.bits, self.group_size = like.dtype, bits, group_size
        of_codes, of_groups = groups.shapes(outputs, self.depth, bits, group_size)
        settings = [FORMAT_VERSION, bits, group_size, self.depth]
        self.register_buffer("format", torch.tensor(settings, device=like.device))
        self.register_buffer("codes", like.new_zeros(of_codes, dtype=torch.int32))
        self.register_buffer("groups", like.new_zeros(of_groups, dtype=torch.uint8))
        self.register_buffer("scales", like.new_zeros(outputs, dtype=torch.float32))
        self.eval()

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y = groups.LINEAR(x, self.codes, self.groups, self.scales, self.bits, self.group_size, self.depth)
        y = y if bias is None else y + bias
        return y if y.dtype == x.dtype else y.to(x.dtype)

    def rows(self, ids: Tensor | None = None) -> Tensor:
        rows = groups.ROWS(ids, self.codes, self.groups, self.scales, self.bits, self.group_size, self.depth)
        return rows.to(self.dtype)

    def extra_repr(self) -> str:
        return f"bits={self.bits}, group_size={self.group_size}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The buffers keep their types when the model changes its own."""
        self.dtype = fn(self.scales.new_empty(0, dtype=self.dtype)).dtype

        def converted(buffer: Tensor) -> Tensor:
            result = fn(buffer)
            return result if result.dtype == buffer.dtype else buffer.to(result.device)

        return super()._apply(converted, recurse)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        """Loading would convert any tensor to its buffer's type, and the model would compute nonsense."""
        own = self.bits, self.group_size, self.depth
        if (key := f"{prefix}format") in state_dict and (saved := read_settings(state_dict, key)) != own:
            raise Error(
                f"{key!r} was saved with {_described(*saved)}, but this model has {_described(*own)}. "
                "`quantization.load` takes the saved bits and groups."
            )
        for name in ("codes", "groups", "scales"):
            tensor, dtype = state_dict.get(prefix + name), getattr(self, name).dtype
            if not isinstance(tensor, Tensor) or tensor.is_meta:  # PyTorch reports what is no tensor
                continue
            if tensor.dtype != dtype or (tensor.is_floating_point() and not tensor.isfinite().all()):
                raise Error(f"{prefix + name!r} is damaged: it should hold finite numbers of {dtype}.")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def read_settings(state_dict: Mapping[str, Tensor], key: str) -> tuple[int, int, int]:
    """The bits, the size of a group and the number of inputs that were saved under `key`."""
    match read_version(state_dict, key, FORMAT_VERSION):
        case [1, int(bits), int(size), int(depth)] if bits in groups.BITS and size in groups.GROUP_SIZES:
            return bits, size, depth
    raise Error(f"{key!r} is damaged: it should hold a version, the bits, a group's size and the inputs.")


def _described(bits: int, group_size: int, depth: int) -> str:
    return f"{depth} inputs of {bits} bits in groups of {group_size}"


class PackedLinear:
    """Like the classes below, it stands just before PyTorch's own among a layer's bases."""

    packed: Weight
    bias: Tensor | None

    weight = computed_weight(lambda layer: layer.packed.rows())

    def forward(self, input: Tensor) -> Tensor:
        return self.packed(input, self.bias)


class PackedTransposedLinear:
    packed: Weight
    bias: Tensor | None

    weight = computed_weight(lambda layer: layer.packed.rows().T)

    def forward(self, x: Tensor) -> Tensor:
        return self.packed(x, self.bias)


class PackedEmbedding(PackedLinear):
    def forward(self, input: Tensor) -> Tensor:
        return self.packed.rows(input)


class PackedAttention(ProjectedAttention):
    q_packed: Weight
    k_packed: Weight
    v_packed: Weight

    @computed_weight
    def in_proj_weight(self) -> Tensor | None:
        weights = self.q_packed, self.k_packed, self.v_packed
        return torch.cat([weight.rows() for weight in weights]) if self._qkv_same_embed_dim else None

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        of_q, of_k, of_v = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return [self.q_packed(query, of_q), self.k_packed(key, of_k), self.v_packed(value, of_v)]
