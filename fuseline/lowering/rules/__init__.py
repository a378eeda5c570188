"""ATen ops as stages, a module for each family. Importing a module registers its rules."""

from fuseline.lowering.rules import (  # noqa: F401
    activations,
    convolution,
    elementwise,
    factories,
    indexing,
    matmul,
    movement,
    normalization,
    reductions,
)
from fuseline.lowering.rules.registry import find_rule

__all__ = ["find_rule"]
