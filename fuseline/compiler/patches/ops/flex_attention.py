"""Lets `flex_attention` be traced whole, with gradients on the CPU, and with eager's types."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch._dynamo import config
from torch._dynamo.variables.higher_order_ops import FlexAttentionHigherOrderVariable
from torch._higher_order_ops.flex_attention import flex_attention
from torch._higher_order_ops.utils import registered_hop_fake_fns
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn.attention.flex_attention import _validate_device, create_block_mask

from fuseline.compiler.patches.dynamo import stand_ins
from fuseline.compiler.patches.replacing import wrapped, wrapped_entry


def differentiable_on_cpu() -> AbstractContextManager[None]:
    """PyTorch has the formula of the gradient for every device, but refuses it where Inductor lacks it."""
    return stand_ins.traced({_validate_device: _validate_unless_on_cpu})


def masks_made_in_the_graph() -> AbstractContextManager[None]:
    """Hugging Face's models ask for `_compile=True`, whose only other effect is a warning."""
    return stand_ins.traced({create_block_mask: _create_block_mask})


def _create_block_mask(*args: Any, _compile: bool = False, **kwargs: Any) -> Any:
    return create_block_mask(*args, **kwargs)


def _validate_unless_on_cpu(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    if query.device.type != "cpu":
        _validate_device(query, key, value)


def fake_corrected() -> AbstractContextManager[None]:
    """On fake tensors the op does not compare its lengths, and its statistics are always float32."""
    return wrapped_entry(registered_hop_fake_fns, flex_attention, _results)


def _results(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    query, key, value = args[:3]
    torch._check(key.shape[-2] == value.shape[-2], lambda: "flex_attention needs one value for each key")
    results = original(*args, **kwargs)
    if results is NotImplemented or query.dtype != torch.float64:
        return results
    return results[0], *(statistic.double() for statistic in results[1:])


@contextmanager
def scores_widened() -> Iterator[None]:
    """Eager gives `score_mod` at least float32, but it is traced with the type of the queries."""

    def trace(original: Callable[..., Any], *args: Any) -> Any:
        return original(*args[:4], partial(_widened, args[4]), *args[5:])

    def differentiate(original: Callable[..., Any], score_mod: Callable[..., Any], *args: Any) -> Any:
        return original(partial(_widened, score_mod), *args)

    module = sys.modules[type(flex_attention).__module__]
    with wrapped(module, "trace_flex_attention", trace), wrapped(module, "create_fw_bw_graph", differentiate):
        yield


def _widened(score_mod: Callable[..., Any], score: torch.Tensor, *args: Any) -> Any:
    return score_mod(score.float() if score.itemsize < 4 else score, *args)


def floats_fixed() -> AbstractContextManager[None]:
    """The op takes no symbolic float, so each value of one that its functions capture gets a version."""
    return wrapped(FlexAttentionHigherOrderVariable, "create_wrapped_node", _trace_function)


def _trace_function(trace: Callable[..., Any], variable: Any, tracer: Any, *args: Any) -> Any:
    with config.patch(specialize_float=True):
        subgraph, captured = trace(variable, tracer, *args)
    # Those that the frame has read before are symbols already.
    module, kept = tracer.output.nn_modules[subgraph.node.target], []
    parameters = module.graph.find_nodes(op="placeholder")
    for parameter, proxy in zip(parameters[len(parameters) - len(captured) :], captured, strict=True):
        if (
            isinstance(number := proxy.node.meta.get("example_value"), torch.SymFloat)
            and number.node.has_hint()
        ):
            parameter.replace_all_uses_with(guard_scalar(number))
            module.graph.erase_node(parameter)
        else:
            kept.append(proxy)
    module.recompile()
    return subgraph, tuple(kept)
