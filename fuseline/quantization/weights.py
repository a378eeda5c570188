"""Replaces the weights of a model's linear layers and embeddings by packed ones."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fuseline import progress
from fuseline.errors import Error
from fuseline.quantization import fitting, groups
from fuseline.quantization.arguments import named
from fuseline.quantization.attention import leave_fast_paths
from fuseline.quantization.layers import derived_class, packed_base
from fuseline.quantization.packed import (
    PackedAttention,
    PackedEmbedding,
    PackedLinear,
    PackedTransposedLinear,
    PackedWeight,
    Weight,
    read_settings,
)
from fuseline.quantization.rewriting import settle_weights

SMALL_TABLE = 1 / 20  # of the model's weights
MOMENTS_BYTES = 1 << 30  # for one pass through the calibration, or a quarter of the weights if that is more


@dataclass(eq=False)
class _Matrix:
    """A floating-point weight, and where its packed one goes."""

    weight: Tensor  # by output and input
    places: list[tuple[str, nn.Module, str]] = field(default_factory=list)  # a layer's name, it, an attribute

    @property
    def name(self) -> str:
        return named([self.places[0][0]])

    def is_in(self, kind: type) -> bool:
        return any(packed_base(type(layer))[0] is kind for _, layer, _ in self.places)

    def put(self, weight: Weight) -> None:
        for _, layer, attribute in self.places:
            setattr(layer, attribute, weight)


class _Recorder(Weight):
    """Stands in for a packed weight during calibration, in floating point."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight, self.dtype = weight, weight.dtype
        self.moments: Tensor | None = None  # grows only while there is one

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.moments is not None:
            samples = x.reshape(-1, x.shape[-1]).float()
            self.moments.addmm_(samples.T, samples)
        return F.linear(x, self.weight, bias)

    def rows(self, ids: Tensor | None = None) -> Tensor:
        return self.weight if ids is None else F.embedding(ids, self.weight)


def chosen_layers(model: nn.Module, skipped: Container[nn.Module]) -> dict[str, nn.Module]:
    """The layers to quantize. A weight that some other module holds too stays as it is, and so stays tied."""
    layers = {
        name: layer for name, layer in model.named_modules() if layer not in skipped and _sources(layer)
    }
    while True:
        names = {layer: _sources(layer).values() for layer in layers.values()}
        kept = {
            id(parameter)
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
            if name not in names.get(module, ())
        }
        free = {
            name: layer for name, layer in layers.items() if kept.isdisjoint(map(id, held_weights(layer)))
        }
        if len(free) == len(layers):
            return layers
        layers = free


def held_weights(layer: nn.Module) -> list[Tensor]:
    """The parameters that quantizing the layer replaces."""
    return [held for name in _sources(layer).values() if (held := layer._parameters.get(name)) is not None]


def _sources(layer: Any) -> dict[str, str]:
    """For each packed weight that the layer would get, the attribute that it is made from."""
    kind, _ = packed_base(type(layer))
    if kind is PackedAttention:
        return {
            f"{role}_packed": f"{'in' if layer._qkv_same_embed_dim else role}_proj_weight" for role in "qkv"
        }
    is_changed_by_lookups = kind is PackedEmbedding and layer.max_norm is not None
    weight = layer._parameters.get("weight")
    is_empty = weight is not None and not nn.parameter.is_lazy(weight) and not weight.numel()
    return {} if kind is None or is_changed_by_lookups or is_empty else {"packed": "weight"}


def _taken(model: nn.Module, names: Sequence[str]) -> list[_Matrix]:
    """Takes the weights out of these layers, and gives the layers their new classes."""
    matrices: dict[tuple[int, object], _Matrix] = {}
    originals = []  # alive, so that their ids stay theirs
    for name in names:
        layer: Any = model.get_submodule(name)
        settle_weights(layer)
        sources, is_transposed = _sources(layer), packed_base(type(layer))[0] is PackedTransposedLinear
        for at, (attribute, source) in enumerate(sources.items()):
            originals.append(whole := getattr(layer, source))
            _require_plain(name, whole)
            part = at if source == "in_proj_weight" else None
            weight = whole.detach() if part is None else whole.detach().chunk(3)[part]
            matrix = _Matrix(weight.T if is_transposed else weight)
            matrices.setdefault((id(whole), (part, is_transposed)), matrix).places.append(
                (name, layer, attribute)
            )
        for source in set(sources.values()):
            delattr(layer, source)
        layer.__class__ = derived_class("Packed", layer.__class__)
    leave_fast_paths(model)
    return list(matrices.values())


def _require_plain(name: str, weight: Tensor) -> None:
    if nn.parameter.is_lazy(weight):
        raise Error(f"{named([name])} has no weights yet: call the model once first.")
    is_plain = type(weight) in (nn.Parameter, Tensor) and weight.dim() == 2
    if not is_plain or weight.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise Error(
            f"The weight of {named([name])} is a {type(weight).__name__} of {weight.dtype}, and not a plain "
            "matrix in float32 or half precision. Convert the model, or name this layer in `skip`."
        )


def pack_layers(
    model: nn.Module, names: Sequence[str], bits: int, size: int, calibrate: Callable[[], None] | None
) -> None:
    """Changes the model in place. `calibrate` runs it on sample inputs."""
    matrices = _taken(model, names)
    for matrix in matrices:
        if matrix.weight.is_meta:
            raise Error(f"{matrix.name} is on the meta device, so it has no weights to quantize.")
    wide, done = _sensitive(matrices), 0
    recorders = {matrix: _Recorder(matrix.weight) for matrix in matrices}
    for matrix, recorder in recorders.items():
        matrix.put(recorder)
    with progress.step(lambda: f"quantizing weights, {len(matrices) - done} to go"):
        for turn in _turns(matrices) if calibrate else [matrices]:
            if calibrate:
                for matrix in turn:
                    if not matrix.is_in(PackedEmbedding):  # a lookup would see the compensation as error
                        depth = matrix.weight.shape[1]
                        recorders[matrix].moments = matrix.weight.new_zeros(depth, depth, dtype=torch.float32)
                with progress.step("calibrating"):
                    calibrate()
            for matrix in turn:
                matrix.put(
                    _packed(matrix, 8 if matrix in wide else bits, size, recorders.pop(matrix).moments)
                )
                done += 1


def _sensitive(matrices: Sequence[_Matrix]) -> set[_Matrix]:
    """Layers that score an embedding's tokens, and small tables such as of positions, which cost little."""
    tables = [matrix for matrix in matrices if matrix.is_in(PackedEmbedding)]
    shapes = {table.weight.shape for table in tables}
    small = SMALL_TABLE * sum(matrix.weight.numel() for matrix in matrices)
    scoring = {matrix for matrix in matrices if matrix.weight.shape in shapes and matrix.is_in(PackedLinear)}
    return scoring | {table for table in tables if table.weight.numel() < small}


def _turns(matrices: Sequence[_Matrix]) -> list[list[_Matrix]]:
    """Runs of matrices whose moments fit in memory together."""
    limit, used = max(MOMENTS_BYTES, sum(matrix.weight.nbytes for matrix in matrices) // 4), 0
    turns = defaultdict(list)
    for matrix in matrices:
        turns[used // limit].append(matrix)
        used += matrix.weight.shape[1] ** 2 * torch.float32.itemsize
    return list(turns.values())


def _packed(matrix: _Matrix, bits: int, size: int, moments: Tensor | None) -> PackedWeight:
    if not all(end.isfinite() for end in matrix.weight.aminmax()):
        raise Error(f"The weight of {matrix.name} is infinite or NaN, so it has no scale.")
    if moments is not None and not moments.isfinite().all():
        raise Error(f"The input of {matrix.name} was infinite or NaN in calibration.")
    packed = PackedWeight(matrix.weight, bits, size)
    is_seen = moments is not None and moments.diagonal().any()
    codes, steps, zeros, packed.scales = fitting.fit(matrix.weight, bits, size, moments if is_seen else None)
    packed.codes, packed.groups = groups.pack(codes, steps, zeros, bits)
    return packed


def saved_layers(model: nn.Module, state_dict: Mapping[str, Tensor]) -> dict[str, nn.Module]:
    """The layers for which a packed weight was saved. A file may hold a tied one under only one name."""
    saved = {
        layer
        for name, layer in model.named_modules(remove_duplicate=False)
        if any(_format_key(name, attribute) in state_dict for attribute in _sources(layer))
    }
    held = {id(weight) for layer in saved for weight in held_weights(layer)}
    return {
        name: layer
        for name, layer in model.named_modules()
        if layer in saved
        or (f"{name}.weight" not in state_dict and not held.isdisjoint(map(id, held_weights(layer))))
    }


def blank_layers(model: nn.Module, names: Sequence[str], state_dict: Mapping[str, Tensor]) -> None:
    """Gives these layers packed weights with the saved settings, for `load_state_dict` to fill."""
    aliases = defaultdict(list)
    for name, layer in model.named_modules(remove_duplicate=False):
        aliases[layer].append(name)
    for matrix in _taken(model, names):
        keys = [_format_key(name, held) for _, layer, held in matrix.places for name in aliases[layer]]
        if (key := next((key for key in keys if key in state_dict), None)) is None:
            raise Error(f"The state_dict is not of this model: it has no {keys[0]!r}.")
        bits, size, _ = read_settings(state_dict, key)
        matrix.put(PackedWeight(matrix.weight, bits, size))


def _format_key(layer: str, attribute: str) -> str:
    return f"{layer}.{attribute}.format".removeprefix(".")
