"""An integer contraction whose right operand lies as the CPU's driver streams it (see gemm/int8.cpp)."""

from collections.abc import Iterable

import torch

from fuseline.ir.sizes import Size, rounded_up_quotient
from fuseline.ir.values import Contract, Load, Value
from fuseline.native.constants import VNNI_WORD, VNNI_ZERO_POINT

WORD = VNNI_WORD  # values of the depth in one 32-bit lane
OFFSET = VNNI_ZERO_POINT  # that unsigned panels add to each element


class Vnni(Contract):
    """`right` is a widened load of bytes, from panels of `panel_width` columns."""

    @property
    def panels(self) -> Load:
        (panels,) = self.right.operands
        assert isinstance(panels, Load)
        return panels

    @property
    def term(self) -> Value:
        return self.left * (self.right - OFFSET if self.panels.dtype == torch.uint8 else self.right)


def panel_width(columns: Size, vector_bytes: int) -> int:
    lanes, widest = vector_bytes // WORD, 2 if vector_bytes == 32 else 4
    return lanes * (min(rounded_up_quotient(columns, lanes), widest) if isinstance(columns, int) else widest)


def run_together(products: Iterable[Contract]) -> bool:
    """Whether those in the VNNI layout share their left operand, and go through their panels in step."""
    return len({(each.left, each.panels.address) for each in products if isinstance(each, Vnni)}) <= 1
