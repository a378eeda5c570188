"""The work that a workload asks of any implementation: its arithmetic and its memory traffic."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten


class _FlopCounter(TorchDispatchMode):
    """PyTorch's own counter follows modules with hooks, which refuse `autograd.grad` inside a model."""

    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if func.overloadpacket is aten._scaled_dot_product_flash_attention_for_cpu:
            query, key, value = (tensor.shape for tensor in args[:3])
            self.flops += 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
        elif func.overloadpacket is aten.mkldnn_rnn_layer:
            steps, input_weight, hidden_weight = args[:3]
            self.flops += 2 * math.prod(steps.shape[:-1]) * (input_weight.numel() + hidden_weight.numel())
        elif formula := flop_registry.get(func.overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=result)
        return result


def count_flops(model: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> int:
    """Counts matmul, convolution and attention, masked scores included. Elementwise work counts as free."""
    with _FlopCounter() as counter:
        model(*inputs)
    return counter.flops


class _ReadRecorder(TorchDispatchMode):
    """Records the most bytes that any one op reads from each of the given tensors."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.bytes_read = {tensor.untyped_storage().data_ptr(): 0 for tensor in tensors}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.embedding.default:
            table, indices = args[:2]
            self._record(table, len(indices.unique()) * table[0].nbytes)
            self._record(indices, indices.nbytes)
        elif not func.is_view:
            for argument in tree_leaves((args, kwargs)):
                if isinstance(argument, torch.Tensor):
                    self._record(argument, argument.nbytes)
        return func(*args, **(kwargs or {}))

    def _record(self, tensor: torch.Tensor, size: int) -> None:
        storage = tensor.untyped_storage()
        if (address := storage.data_ptr()) in self.bytes_read:
            self.bytes_read[address] = max(self.bytes_read[address], min(size, storage.nbytes()))


def count_bytes(model: nn.Module, inputs: Sequence[torch.Tensor]) -> int:
    """The inputs, the output and the weights that are read, once each; intermediates count as free."""
    with _ReadRecorder([*model.parameters(), *model.buffers()]) as recorder:
        output = model(*inputs)
    return sum(recorder.bytes_read.values()) + sum(tensor.nbytes for tensor in (*inputs, output))
