"""The table of lowering rules.

A rule takes a `Builder` and then the op's own arguments, with a `Tensor` for each tensor. It returns,
for each result, a value over `builder.axes`, a `Tensor` or a `Scattered`. The result's type and layout
are eager's, so a rule need not cast it.
"""

from collections.abc import Callable
from typing import Any

from torch._ops import HigherOrderOperator

Rule = Callable[..., Any]

_rules: dict[str, Rule] = {}


def lowers(*ops: Any) -> Callable[[Rule], Rule]:
    """Registers a rule for overloads, or for all functional overloads of an op, given as such or by name."""

    def register(rule: Rule) -> Rule:
        _rules.update(dict.fromkeys(map(str, ops), rule))
        return rule

    return register


def find_rule(op: Any) -> Rule | None:
    if isinstance(op, HigherOrderOperator):
        return _rules.get(str(op))
    if not hasattr(op, "overloadpacket") or op._schema.is_mutable:
        return None
    return _rules.get(str(op)) or _rules.get(str(op.overloadpacket))
