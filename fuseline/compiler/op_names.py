"""The names by which users know ops.

All spellings of an op share a family name: `F.layer_norm`, `aten.layer_norm` and
`aten.native_layer_norm` are "layer_norm". A name may also pick one overload: "add.tensor".
"""

import inspect
import re
from collections.abc import Collection
from typing import Any

import torch

from fuseline.compiler.suggestions import unknown_name

_NAMESPACE = re.compile(r"^(torch\.)?(ops\.)?(aten\.|nn\.functional\.|f\.|tensor\.)?")
_SUBMODULE = re.compile(r"^(linalg|fft|special)\.")
_DECORATION = re.compile(r"^_*(native_|safe_)?|(_legit\w*|_+)$")

RANDOM = "random"  # in `deny_ops`, it stands for every op that draws random numbers

# Python's operators, and the ATen ops whose names say how they are implemented.
_FAMILIES = {
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "invert": "bitwise_not",
    "nll_loss_forward": "nll_loss",
    "cross_entropy_loss": "cross_entropy",
    "scaled_dot_product_flash_attention_for_cpu": "scaled_dot_product_attention",
}
_IN_PLACE_OPERATOR = re.compile(r"^i(add|sub|mul|truediv|floordiv|mod|pow|matmul|and|or|xor|[lr]shift)$")


def parse(name: str, source: str) -> str:
    """The checked, normal form of a lower-case name that the user wrote in `source`."""
    known = _known_names()
    normal = _normal_form(name)
    if normal not in known:
        raise unknown_name(
            "op", name, [choice for choice in known if "." not in choice or "." in normal], source
        )
    return normal


def family(target: Any) -> str:
    """The family of an FX node's target: an op, a function or the name of a method."""
    if isinstance(target, torch._ops.OpOverload):
        target = target.overloadpacket
    if isinstance(target, torch._ops.OpOverloadPacket):
        return _normal_form(str(target).lower())
    name = target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)
    return _normal_form(name.lower())


def match(names: Collection[str], call: str, op: torch._ops.OpOverload) -> str | None:
    """The family under which `names` covers `op`, which derives from a call of family `call`."""
    own = family(op)
    # The overload of a call that became other ops is lost, so any will do.
    if call in names or (call != own and any(name.rpartition(".")[0] == call for name in names)):
        return call
    if own in names or f"{own}.{op._overloadname.lower()}" in names:
        return own
    return None


def _normal_form(name: str) -> str:
    first, dot, rest = _SUBMODULE.sub(r"\1_", _NAMESPACE.sub("", name.replace("::", "."))).partition(".")
    first = _IN_PLACE_OPERATOR.sub(r"\1", _DECORATION.sub("", first))
    return _FAMILIES.get(first, first) + dot + rest


def _known_names() -> set[str]:
    """The result is not cached, because libraries register ops whenever they are imported."""
    names = set()
    for registered in torch._C._dispatch_get_all_op_names():
        packet, _, overload = registered.lower().partition(".")
        op = _normal_form(packet)
        names |= {op, f"{op}.{overload or 'default'}"}
    for namespace in (torch.nn.functional, torch.functional, torch.Tensor):
        functions = inspect.getmembers(namespace, inspect.isroutine)
        names |= {family(name) for name, _ in functions if not name.startswith("_")}
    return names | {"getitem", "setitem", "flex_attention"}
