"""From an ATen graph to scheduled kernels: rules, inlining, fusion and storage."""

from fuseline.lowering.graph import has_rule, lower
from fuseline.lowering.hoisting import Hoisted, hoist
from fuseline.lowering.inlining import inline, prune
from fuseline.lowering.scheduling import schedule

__all__ = ["Hoisted", "has_rule", "hoist", "inline", "lower", "prune", "schedule"]
