"""Captures `nn.LSTM`, `nn.GRU` and `nn.RNN` as a matmul and a loop for each layer and direction.

Dynamo refuses these modules, and PyTorch's own formulas for them have ops for each step of one length.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C import DispatchKey
from torch._dynamo import config
from torch._dynamo.variables import TorchInGraphFunctionVariable
from torch.nn.utils.rnn import PackedSequence

from fuseline.compiler.patches.dynamo import stand_ins
from fuseline.compiler.patches.ops import python_kernels
from fuseline.compiler.patches.ops.packed_sequences import Packing, samples_in
from fuseline.compiler.patches.python.graph_breaks import refuse
from fuseline.compiler.patches.replacing import wrapped
from fuseline.lowering.rules.recurrence_ops import GATES, Recurrence

_EARLY = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)
# By how a layer's `mode` begins.
_FORWARDS: dict[str, Any] = {"LST": nn.LSTM.forward, "GRU": nn.GRU.forward, "RNN": nn.RNN.forward}
_FUNCTIONS = [getattr(torch, name) for name in GATES]


@contextmanager
def admitted() -> Iterator[None]:
    with (
        config.patch(allow_rnn=True),
        wrapped(TorchInGraphFunctionVariable, "call_function", _call),
        stand_ins.traced(dict.fromkeys(_FORWARDS.values(), _forward)),
    ):
        yield


def as_loops() -> AbstractContextManager[None]:
    packets = {cell: getattr(torch.ops.aten, cell) for cell in GATES}
    kernels = {packet.input: partial(_padded, cell) for cell, packet in packets.items()}
    kernels |= {packet.data: partial(_packed, cell) for cell, packet in packets.items()}
    return python_kernels.swapped({op: dict.fromkeys(_EARLY, kernel) for op, kernel in kernels.items()})


def _call(call: Any, callee: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
    if any(callee.value is function for function in _FUNCTIONS):
        x = args[0].as_proxy().node.meta["example_value"] if args else None
        if x is None or x.device.type != "cpu" or x.is_complex():
            refuse("on a GPU or in complex numbers, a recurrent layer is left to PyTorch")
        has_tangents = torch.autograd.forward_ad._current_level >= 0
        if torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active() or has_tangents:
            refuse("under autocast or torch.func, a recurrent layer is left to PyTorch")
    return call(callee, tracer, args, kwargs)


def _forward(layer: Any, input: Any, hx: Any = None) -> Any:
    """PyTorch's own reads the number of packed sequences into Python."""
    x = input
    original = _FORWARDS[layer.mode[:3]]
    if not isinstance(x, PackedSequence):
        return original(layer, x, hx)
    layer._update_flat_weights()
    layer.check_input(x.data, x.batch_sizes)
    widths = [layer.proj_size or layer.hidden_size, *[layer.hidden_size] * (layer.mode == "LSTM")]
    firsts = None if hx is None else list(hx) if layer.mode == "LSTM" else [hx]
    if x.sorted_indices is not None:
        samples = x.sorted_indices.shape[0]
    else:
        samples = firsts[0].shape[-2] if firsts else samples_in(x.batch_sizes, x.data.shape[0])
    shapes = [(layer.num_layers * (1 + layer.bidirectional), samples, width) for width in widths]
    if firsts is None:
        firsts = [x.data.new_zeros(shape) for shape in shapes]
    elif [first.shape for first in firsts] != shapes:
        return original(layer, x, hx)  # for its error
    hx = layer.permute_hidden(tuple(firsts) if layer.mode == "LSTM" else firsts[0], x.sorted_indices)
    settings = layer.bias, layer.num_layers, layer.dropout, layer.training, layer.bidirectional
    rows, *lasts = getattr(torch, layer.mode.lower())(
        x.data, x.batch_sizes, hx, layer._flat_weights, *settings
    )
    last = layer.permute_hidden(tuple(lasts) if layer.mode == "LSTM" else lasts[0], x.unsorted_indices)
    return PackedSequence(rows, x.batch_sizes, x.sorted_indices, x.unsorted_indices), last


def _padded(cell: str, x: Tensor, firsts: Any, *settings: Any) -> tuple[Tensor, ...]:
    *settings, is_batch_first = settings  # type: ignore[assignment]
    if not is_batch_first:
        return _layers(cell, x, None, firsts, *settings)
    result, *lasts = _layers(cell, x.transpose(0, 1), None, firsts, *settings)
    return result.transpose(0, 1), *lasts


def _packed(cell: str, x: Tensor, batch_sizes: Tensor, firsts: Any, *settings: Any) -> tuple[Tensor, ...]:
    samples = (firsts[0] if cell == "lstm" else firsts).shape[1]
    return _layers(cell, x, Packing.of(batch_sizes, x.shape[0], samples), firsts, *settings)


def _layers(
    cell: str,
    x: Tensor,
    packing: Packing | None,
    firsts: Any,
    parameters: Sequence[Tensor],
    has_bias: bool,
    depth: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
) -> tuple[Tensor, ...]:
    firsts, directions = list(firsts) if cell == "lstm" else [firsts], 1 + is_bidirectional
    count, lasts = len(parameters) // (depth * directions), []
    for layer in range(depth):
        if layer and dropout and is_training:
            x = torch.dropout(x, dropout, True)
        outputs = []
        for direction in range(directions):
            at = layer * directions + direction
            of_input, *weights = parameters[at * count : (at + 1) * count]
            inputs = _linear(x, of_input, weights.pop(1) if has_bias else None)
            states = [first[at] for first in firsts]
            output, last = _direction(cell, inputs, packing, states, weights, has_bias, bool(direction))
            outputs.append(output)
            lasts.append(last)
        x = torch.cat(outputs, -1)
    return x, *map(torch.stack, zip(*lasts, strict=True))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A batch-first input is multiplied as it lies."""
    if x.dim() == 3 and x.stride(0) < x.stride(1):
        return F.linear(x.transpose(0, 1), weight, bias).transpose(0, 1)
    return F.linear(x, weight, bias)


def _direction(
    cell: str,
    inputs: Tensor,
    packing: Packing | None,
    firsts: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_bias: bool,
    is_reversed: bool,
) -> tuple[Tensor, list[Tensor]]:
    """The output at each step, and the last states."""

    def in_order(rows: Tensor) -> Tensor:
        return rows.flip(0) if is_reversed else rows

    inputs, live = (inputs[packing.rows], in_order(packing.live)) if packing else (inputs, None)
    torch._check(inputs.shape[0] > 0, lambda: "Expected sequence length to be larger than 0 in RNN")
    for first in firsts:
        torch._check(first.shape[0] == inputs.shape[1], lambda: "The state has another batch than the input")
    states = Recurrence.apply((live, cell, has_bias), len(firsts), in_order(inputs), *firsts, *weights)
    output = in_order(states[0])
    return output.flatten(0, 1)[packing.places] if packing else output, [rows[-1] for rows in states]
