"""Lets the operands of a loop or a branch share memory, as two rows of one tensor do.

PyTorch refuses that, though it is harmless unless the body writes to one of them.
"""

from contextlib import AbstractContextManager
from typing import Any

from torch._higher_order_ops import utils

from fuseline.compiler.patches.replacing import wrapped


def may_alias() -> AbstractContextManager[None]:
    return wrapped(utils, "potential_input_alias_or_mutation", _aliases_and_writes)


def _aliases_and_writes(find: Any, *args: Any, **kwargs: Any) -> Any:
    (among_inputs, *others), written = find(*args, **kwargs)
    return (among_inputs if written else {}, *others), written
