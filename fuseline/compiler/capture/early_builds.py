"""Starts building the drivers that a model is likely to need, on the cores that tracing leaves idle.

Drivers take the longest to build. A wrong guess costs only time, since loading builds whatever is missing.
"""

import contextlib
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import torch
from torch.fx import GraphModule

from fuseline.codegen import cpp
from fuseline.compiler.rewrites.origins import call_of
from fuseline.diagnostics.explain.reachable import reachable
from fuseline.errors import Error
from fuseline.ir.formats import GroupFormat
from fuseline.runtime.build import libraries
from fuseline.runtime.build.toolchain import Toolchain
from fuseline.target import Target

_GEMM, _ATTENTION = cpp.gemm_library("f32"), cpp.attention_library("f32")
_BY_CALL = {
    **dict.fromkeys(("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum"), (_GEMM,)),
    **dict.fromkeys(("scaled_dot_product_attention", "flex_attention"), (_ATTENTION,)),
    "multi_head_attention_forward": (_GEMM, _ATTENTION),
}
_COMPUTED_IN_FLOAT32 = (torch.float32, torch.bfloat16, torch.float16)
_MOST_OBJECTS = 5000


def start_for_call(parts: Iterable[Any], target: Target) -> None:
    """Guesses before tracing, from what the callable and its arguments hold.

    Weight matrices need matmul, and a layer that is named after attention probably needs that too.
    """
    with contextlib.suppress(Exception):  # the user's objects may refuse to be looked at
        layers: Iterable[torch.nn.Module] = ()  # of the nearest module
        for value, _ in islice(reachable(parts), _MOST_OBJECTS):
            if isinstance(value, torch.nn.Module):
                layers = layers or value.modules()
            elif type(value) is torch.nn.Parameter and value.dim() > 1 and _is_native(value):
                attends = any("Attention" in type(layer).__name__ for layer in layers)
                _start([(_GEMM, value.dtype), *[(_ATTENTION, value.dtype)] * attends], target)
                break


def start_for_graph(captured: GraphModule, target: Target) -> None:
    """Guesses from Dynamo's graph, before AOTAutograd and lowering. The graph's calls must be tagged."""
    wanted: list[tuple[str, torch.dtype]] = []
    for node in captured.graph.nodes:
        operands = (operand.meta.get("example_value") for operand in node.all_input_nodes)
        if (origin := call_of(node)) and (drivers := _drivers(origin.call, node.args)):
            wanted += [
                (driver, first.dtype)
                for first in islice(filter(_is_native, operands), 1)
                for driver in drivers
            ]
    _start(wanted, target)


def _drivers(call: str, arguments: Sequence[Any]) -> Sequence[str]:
    match call, arguments:
        case "fuseline.grouped_linear", [_, _, _, _, int(bits), int(group_size), _]:
            return [cpp.groups_library(GroupFormat(bits, group_size))]
    return _BY_CALL.get(call, ())


def _is_native(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor) and value.device.type == "cpu" and value.dtype in _COMPUTED_IN_FLOAT32
    )


def _start(wanted: Iterable[tuple[str, torch.dtype]], target: Target) -> None:
    """Each driver comes with the type of its operands."""
    with contextlib.suppress(Error):  # the first kernel reports a misspelt CXX
        for source, dtype in dict.fromkeys(wanted) if target.back_end != "triton" else ():
            if source == _GEMM and dtype == torch.bfloat16 and target.cpu.has_bfloat16_dot:
                source = cpp.LIBRARIES["pairs"]
            elif source == _GEMM and target.rounds_on_cpu:
                source = cpp.LIBRARIES["rounded"]
            elif source == _ATTENTION and target.rounds_on_cpu:
                source = cpp.attention_library("f32", rounds=True)
            libraries.library(source, Toolchain.of(target.cpu))
