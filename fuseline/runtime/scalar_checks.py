"""Asks PyTorch whether an op accepts its scalars, by calling it on tensors of a few elements."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from fuseline.errors import InvalidValueError
from fuseline.plan.program import OpName, resolved

_LARGEST_SURE = 127  # every op accepts a positive number up to this, in every type


@dataclass(frozen=True)
class Blank:
    """Stands for a tensor of zeros."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Trial:
    """A small call of an op, with its arguments by name."""

    op: OpName
    others: tuple[tuple[str, Any], ...]
    scalars: tuple[str, ...]


def check(trial: Trial, *scalars: float) -> None:
    for scalar in scalars:
        if not 0 < scalar <= _LARGEST_SURE and (reason := refusal(trial, *scalars)):
            raise InvalidValueError(reason)


@lru_cache(maxsize=1 << 10, typed=True)
def refusal(trial: Trial, *scalars: float) -> str | None:
    arguments = {
        name: torch.zeros(value.shape, dtype=value.dtype, device="cpu") if isinstance(value, Blank) else value
        for name, value in (*trial.others, *zip(trial.scalars, scalars, strict=True))
    }
    try:
        with torch._C._DisableAutocast():
            resolved(trial.op)(**arguments)
    except (RuntimeError, OverflowError) as error:
        return str(error)
    return None
