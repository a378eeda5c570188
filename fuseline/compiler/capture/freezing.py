"""Which inputs of a captured graph are frozen weights."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import ChainedSource, Source
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import free_symbols


def weights_of(captured: GraphModule, example_inputs: Sequence[Any]) -> tuple[int, ...]:
    """The positions of the parameters and buffers of modules in evaluation mode.

    From now on Dynamo guards on the mode of each module that has a weight here.
    """
    output = InstructionTranslator.current_tx().output
    scope = {**_get_closure_vars(), "L": output.local_scope, "G": output.global_scope}
    positions = []
    for at, (node, value) in enumerate(zip(captured.graph.nodes, example_inputs, strict=False)):
        if type(value) not in (nn.Parameter, torch.Tensor) or value.layout != torch.strided:
            continue
        around = list(_modules_around(node._dynamo_source, scope))
        source, module = next(iter(around), (None, None))
        if source is None or module is None or free_symbols(node.meta["example_value"]):
            continue
        if any(value is weight for weight in (*module._parameters.values(), *module._buffers.values())):
            install_guard(AttrSource(source, "training").make_guard(GuardBuilder.CONSTANT_MATCH))
            is_training = module.training and not any(_is_exported(parent) for _, parent in around)
            positions += [] if is_training else [at]
    return tuple(positions)


def _is_exported(module: nn.Module) -> bool:
    """An exported program says that it is training, whatever it does, and its `eval` cannot change that."""
    return isinstance(module, GraphModule) and "eval" in vars(module)


def _modules_around(source: Source, scope: dict[str, Any]) -> Iterator[tuple[Source, nn.Module]]:
    """The modules through which the traced code reached a value, innermost first."""
    while isinstance(source, ChainedSource):
        source = source.base
        try:
            value = eval(source.name, scope)  # as Dynamo's own guards do
        except Exception:
            return
        if isinstance(value, nn.Module):
            yield source, value
