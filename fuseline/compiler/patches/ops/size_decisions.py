"""Notes each answer that a model's own code gets when it asks about a size, while it is exported.

PyTorch takes every size to be 2 or more. So it answers `if batch == 1` with no guard, and a saved model would
take the same path for a batch of 1.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import sympy
import torch

from fuseline.compiler.patches.replacing import wrapped

# PyTorch's layers are a model's code like any other. The rest of it is how ops and tracing are implemented.
_INTERNALS = re.compile(
    f"{re.escape(str(Path(torch.__file__).parent))}/(?!nn/|functional|distributions/)"
    f"|{re.escape(str(Path(__file__).parent))}/"
)


@contextmanager
def noted(decisions: list[Any]) -> Iterator[None]:
    """Each comes with its `ShapeEnv`, as Dynamo traces a branch or a loop with symbols of its own first."""
    with (
        wrapped(torch.SymBool, "__bool__", partial(_answer, decisions)),
        wrapped(torch.SymInt, "__bool__", partial(_answer, decisions)),
    ):
        yield


def _answer(decisions: list[Any], decide: Any, value: Any) -> bool:
    answer, caller = decide(value), sys._getframe(2)  # past the wrapper that `wrapped` makes
    if not _INTERNALS.match(caller.f_code.co_filename):
        question = sympy.Ne(value.node.expr, 0) if isinstance(value, torch.SymInt) else value.node.expr
        decisions.append((value.node.shape_env, question if answer else sympy.Not(question)))
    return answer
