"""Values that choose among others by tests of the position, as joins and paddings do."""

import torch

from fuseline.ir.index import Index
from fuseline.ir.values import IndexValue, Op, Value


def choice_tests(value: Value) -> list[Index]:
    """The indices that must all be at least zero for a choice to take its first side, if it is one."""
    pending, tests = [value.args[0]] if isinstance(value, Op) and value.name == "where" else [], []
    while pending:
        condition = pending.pop()
        if isinstance(condition, Op) and condition.name == "bit_and":
            pending += condition.args
        elif isinstance(condition, IndexValue) and condition.dtype == torch.bool:
            tests.append(condition.index)
        else:
            return []
    return tests


def alternatives(value: Value) -> list[Value]:
    """What the value chooses among, or else the value itself."""
    pending, found = [value], {}
    while pending:
        if (part := pending.pop()) not in found:
            found[part] = bool(choice_tests(part))
            pending += part.operands[1:] if found[part] else ()
    return [part for part, is_choice in found.items() if not is_choice]
