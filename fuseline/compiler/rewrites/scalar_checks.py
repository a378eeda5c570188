"""Has a graph refuse the scalars that eager's CPU kernels refuse, such as one that overflows a type.

Tracing sees neither these checks nor a run-time scalar's value. So the op is tried in eager on small tensors:
once for a constant, and in each call for a run-time scalar.
"""

from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from fuseline.compiler.rewrites.editing import named_arguments
from fuseline.plan.program import OpName
from fuseline.runtime.scalar_checks import Blank, Trial, check, refusal

# By op, the arguments that only have to fit a type, and those that also have a range of their own.
_CONVERTED = {
    **dict.fromkeys(("add", "sub", "rsub", "index_add"), ("alpha",)),
    **dict.fromkeys(("addmm", "addmv", "addbmm", "baddbmm", "addr", "_addmm_activation"), ("beta", "alpha")),
    **dict.fromkeys(("addcmul", "addcdiv", "fill", "masked_fill", "index_fill", "scatter"), ("value",)),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), ("min", "max")),
    **dict.fromkeys(("full", "full_like", "new_full"), ("fill_value",)),
    "constant_pad_nd": ("value",),
    "elu": ("alpha", "scale", "input_scale"),
    "hardshrink": ("lambd",),
    "hardtanh": ("min_val", "max_val"),
    "leaky_relu": ("negative_slope",),
    "lerp": ("weight",),
    "linspace": ("start", "end"),
    "scalar_tensor": ("s",),
    "softplus": ("beta", "threshold"),
    "threshold": ("threshold", "value"),
}
_RANGED = {
    "celu": ("alpha",),
    "pow": ("exponent",),
    "renorm": ("p", "maxnorm"),
    "smooth_l1_loss": ("beta",),
    "softshrink": ("lambd",),
}
_HOLD_ANY_INTEGER = (torch.float32, torch.float64, torch.int64)


def add_scalar_checks(graph: Graph) -> None:
    """Inserts a check before the ops whose scalars eager might refuse. The nodes must have origins."""
    added: set[tuple[Any, ...]] = set()
    for node in list(graph.nodes):
        if not (scalars := _doubtful_scalars(node)):
            continue
        others = (item for item in named_arguments(node).items() if item[0] not in scalars)
        op = OpName("aten", *node.target.__name__.split("."))
        trial = Trial(op, tuple((name, _small(value)) for name, value in others), tuple(scalars))
        arguments: tuple[Any, ...] = (trial, *scalars.values())
        varying = [scalar for scalar in scalars.values() if isinstance(scalar, Node)]
        is_accepted = not varying and not refusal(*arguments)
        # If the trial fails even with ones, its small tensors are at fault, and it proves nothing.
        if is_accepted or arguments in added or refusal(trial, *[1] * len(scalars)):
            continue
        added.add(arguments)
        # The check comes as early as it can, so that it does not stand between two kernels.
        first_op = next(other for other in graph.nodes if other.op != "placeholder")
        with graph.inserting_before(max([first_op, *(scalar.next for scalar in varying)])):
            graph.call_function(check, arguments).meta["origin"] = node.meta["origin"]


def _doubtful_scalars(node: Node) -> dict[str, Any]:
    """The scalars that the op checks, by name. There are none if the op is sure to accept them."""
    result = node.meta.get("val")
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        return {}
    name = node.target.overloadpacket.__name__
    checked = _CONVERTED.get(name) or _RANGED.get(name)
    if (
        not checked
        or not isinstance(result, torch.Tensor)
        or not result.is_cpu
        or result.layout != torch.strided
    ):
        return {}
    given = named_arguments(node)
    scalars = {key: given[key] for key in checked if _is_number(_value(given.get(key)))}
    takes_any_integer = name in _CONVERTED and result.dtype in _HOLD_ANY_INTEGER
    takes_any_integer |= name == "pow" and result.dtype in (torch.float32, torch.float64)
    is_sure = takes_any_integer and all(isinstance(_value(x), int | torch.SymInt) for x in scalars.values())
    return {} if is_sure else scalars


def _value(argument: Any) -> Any:
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | torch.SymInt | torch.SymFloat)


def _small(argument: Any) -> Any:
    """The argument for a trial. Lengths shrink to 2, since eager fills a single element without a check."""
    value = _value(argument)
    if isinstance(value, torch.Tensor):
        return Blank(_small(list(value.shape)), value.dtype)
    if isinstance(value, list | tuple):
        return tuple(max(0, min(extent, 2)) if isinstance(extent, int) else 2 for extent in value)
    return 2 if isinstance(value, torch.SymInt | torch.SymFloat) else value
