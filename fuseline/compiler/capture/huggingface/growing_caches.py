"""Lets a key-value cache grow in place, where the library's own is copied whole for each token.

    before:  keys = cat([keys, new])
    after:   key_store[..., length : length + 1, :] = new;  keys = key_store[..., : length + 1, :]

A layer has another class for as long as `generate` runs. Only room that no one has seen is ever written.
"""

import functools
from typing import Any, SupportsIndex

from torch import Tensor

from fuseline.compiler.capture.huggingface.tracing import is_original

_LIBRARY, _LAYER = "transformers.cache_utils", "DynamicLayer"
_LEAST_ROOM, _GROWTH = 64, 1.25  # a token is then copied five times on average


@functools.cache
def _growing_class(plain: Any) -> type:
    class GrowingLayer(plain):
        """The library's methods read and replace `keys` and `values` as ever."""

        key_store: Any
        value_store: Any
        length: int | None  # None if the stores are the keys and values themselves, with no room

        @property
        def keys(self) -> Any:
            return self.key_store if self.length is None else self.key_store[..., : self.length, :]

        @keys.setter
        def keys(self, keys: Any) -> None:
            self.key_store, self.value_store, self.length = keys, self.values, None

        @property
        def values(self) -> Any:
            return self.value_store if self.length is None else self.value_store[..., : self.length, :]

        @values.setter
        def values(self, values: Any) -> None:
            self.key_store, self.value_store, self.length = self.keys, values, None

        def get_seq_length(self) -> int:
            return super().get_seq_length() if self.length is None else self.length

        def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            start, end = self.length, (self.length or 0) + key_states.shape[-2]
            if start is None or not (
                _fits(key_states, self.key_store, end) and _fits(value_states, self.value_store, end)
            ):
                return super().update(key_states, value_states, *args, **kwargs)
            self.key_store[..., start:end, :] = key_states
            self.value_store[..., start:end, :] = value_states
            self.length = end
            return self.key_store[..., :end, :], self.value_store[..., :end, :]

        def reorder_cache(self, beam_idx: Tensor) -> None:
            """Keeps the room, so that a beam search copies each store once for a token."""
            length, self.length = self.length, None
            super().reorder_cache(beam_idx)
            self.length = length

        def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
            """A copy is a plain layer: nothing would restore it, and two must not write the same room."""
            twin: Any = object.__new__(GrowingLayer)
            vars(twin).update(vars(self))
            restore(twin)
            return object.__new__, (plain,), vars(twin)

    return GrowingLayer


def _fits(states: Tensor, store: Tensor, end: int) -> bool:
    """Writing would convert or broadcast what `cat` promotes or refuses. A full store would be contiguous."""
    is_alike = states.shape[:-2] == store.shape[:-2] and states.shape[-1] == store.shape[-1]
    return (
        is_alike and states.dtype == store.dtype and states.device == store.device and end < store.shape[-2]
    )


def make_room(cache: Any, tokens: int, grown: list[Any]) -> None:
    """Readies the cache for so many more tokens. `grown` gains the layers that `restore` must be given."""
    cache = getattr(cache, "self_attention_cache", cache)  # cross-attention's never grows
    for layer in () if getattr(cache, "offloading", False) else getattr(cache, "layers", ()):
        if not hasattr(layer, "key_store"):
            if not (is_original(layer, _LIBRARY, [_LAYER], "update") and _can_grow(layer.keys, layer.values)):
                continue
            state = vars(layer)
            state.update(key_store=state.pop("keys"), value_store=state.pop("values"), length=None)
            layer.__class__ = _growing_class(layer.__class__)
            grown.append(layer)
        if layer.length is not None and layer.length + tokens < layer.key_store.shape[-2]:
            continue
        keys, values = layer.keys, layer.values
        if _can_grow(keys, values):
            capacity = int((keys.shape[-2] + tokens) * _GROWTH) + _LEAST_ROOM
            layer.key_store, layer.value_store = _widened(keys, capacity), _widened(values, capacity)
            layer.length = keys.shape[-2]


def restore(layer: Any) -> None:
    """Gives the layer back its class, and tensors such as `cat` would have left."""
    keys, values = layer.keys, layer.values
    if layer.length is not None:
        keys, values = keys.contiguous(), values.contiguous()
    layer.__class__ = type(layer).__base__
    del layer.key_store, layer.value_store, layer.length
    layer.keys, layer.values = keys, values


def _can_grow(keys: Any, values: Any) -> bool:
    are_plain = all(type(x) is Tensor and x.dim() >= 3 and x.numel() > 0 for x in (keys, values))
    return are_plain and keys.shape[-2] == values.shape[-2]


def _widened(states: Tensor, capacity: int) -> Tensor:
    store, length = states.new_empty(*states.shape[:-2], capacity, states.shape[-1]), states.shape[-2]
    store[..., :length, :], store[..., length:, :] = states, 0
    return store
