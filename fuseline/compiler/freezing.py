"""Which inputs of a captured graph are frozen weights, and the hooks that tell when such weights change."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch._dynamo import eval_frame
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import ChainedSource, Source
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.optim.optimizer import register_optimizer_step_post_hook

from fuseline.runtime import prepared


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
        if any(value is each for each in (*module._parameters.values(), *module._buffers.values())):
            install_guard(AttrSource(source, "training").make_guard(GuardBuilder.CONSTANT_MATCH))
            is_training = module.training and not any(_is_exported(each) for _, each in around)
            positions += [] if is_training else [at]
    if positions:
        _watch_optimizers()
    if any(example_inputs[at].is_inference() for at in positions):
        _watch_state_dicts()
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


@functools.cache
def _watch_optimizers() -> None:
    """A fused optimizer counts no versions."""

    @torch.compiler.disable
    def forget(optimizer: torch.optim.Optimizer) -> None:
        prepared.forget(each for group in optimizer.param_groups for each in group["params"])

    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():  # a compiled step does count them
            forget(optimizer)

    eval_frame.skip_code(after_step.__code__)
    register_optimizer_step_post_hook(after_step)


@functools.cache
def _watch_state_dicts() -> None:
    """Tensors made under inference_mode have no versions, and PyTorch has no global hook for loading.

    A hook on each module would be saved with it, and make the eager model depend on Fuseline.
    """
    load = nn.Module._load_from_state_dict

    @functools.wraps(load)
    def load_and_forget(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        load(module, *args, **kwargs)
        prepared.forget([*module.parameters(recurse=False), *module.buffers(recurse=False)])

    nn.Module._load_from_state_dict = load_and_forget  # type: ignore[method-assign, assignment]
