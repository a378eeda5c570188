"""Keeps the checks that a distribution makes of its arguments inside the graph.

Each is a branch on a tensor's value, which would break the graph. `torch.compile` turns them off instead,
for the whole process.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo.variables import (
    ConstantVariable,
    TorchInGraphFunctionVariable,
    UserDefinedClassVariable,
    UserDefinedObjectVariable,
)
from torch._dynamo.variables.functions import SkipFunctionVariable
from torch.distributions import constraints
from torch.distributions.utils import lazy_property

from fuseline.compiler.patches.dynamo import stand_ins
from fuseline.compiler.patches.dynamo.missing_guards import GETATTR
from fuseline.compiler.patches.replacing import wrapped
from fuseline.lowering.rules.requirements import VALIDATE

_MESSAGE = "a distribution was given a parameter or a value that does not satisfy its constraint"
_VALIDATING = vars(torch.distributions.distribution)


@contextmanager
def validated_in_the_graph() -> Iterator[None]:
    branchless: stand_ins.StandIns = {
        constraints._Symmetric.check: _is_symmetric,
        constraints._PositiveDefinite.check: _is_positive_definite,
        constraints._PositiveSemidefinite.check: _is_positive_semidefinite,
    }
    with (
        stand_ins.traced(branchless),
        wrapped(UserDefinedClassVariable, GETATTR, _show_lazy_properties),
        wrapped(TorchInGraphFunctionVariable, "call_function", _check_in_the_graph),
        wrapped(SkipFunctionVariable, "call_function", _tell_dependent_constraints),
    ):
        yield


def _tell_dependent_constraints(
    call: Callable[..., Any], callee: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    """Dynamo declines to trace this test of a constraint's type."""
    if callee.value is not constraints.is_dependent or len(args) != 1:
        return call(callee, tx, args, kwargs)
    return ConstantVariable.create(issubclass(args[0].realize().python_type(), constraints._Dependent))


def _check_in_the_graph(call: Callable[..., Any], callee: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if callee.value is not torch._is_all_true or tx.f_globals is not _VALIDATING:
        return call(callee, tx, args, kwargs)
    holds = args[0].call_method(tx, "all", [], {})
    tx.output.create_proxy("call_function", VALIDATE, (holds.as_proxy(), _MESSAGE), {})
    return ConstantVariable.create(True)


def _show_lazy_properties(read: Callable[..., Any], cls: Any, tx: Any, name: str) -> Any:
    """Validation reads one from the class only for its type. Dynamo would guard on it by a wrong path."""
    if (
        tx.f_globals is _VALIDATING
        and type(member := inspect.getattr_static(cls.value, name, None)) is lazy_property
    ):
        return UserDefinedObjectVariable(member)
    return read(cls, tx, name)


def _is_symmetric(constraint: Any, matrix: torch.Tensor) -> torch.Tensor:
    if matrix.shape[-1] != matrix.shape[-2]:
        return constraints.square.check(matrix)
    return torch.isclose(matrix, matrix.mT, atol=1e-6).flatten(-2).all(-1)


def _is_positive_definite(constraint: Any, matrix: torch.Tensor) -> torch.Tensor:
    return constraints.symmetric.check(matrix) & (torch.linalg.cholesky_ex(matrix).info == 0)


def _is_positive_semidefinite(constraint: Any, matrix: torch.Tensor) -> torch.Tensor:
    return constraints.symmetric.check(matrix) & (torch.linalg.eigvalsh(matrix) >= 0).all(-1)
