"""How an operand of a `Contract` is stored, if a kernel can stream it as it lies."""

import torch

from fuseline.ir.index import Index, row_major
from fuseline.ir.node import Node
from fuseline.ir.sizes import Size, rounded_up_quotient


class Format(Node):
    """Each matrix of the operand is cut into panels of `panel_width` rows or columns, and padded.

    A format is a promise about the one load in its operand, and never changes what the operand means.
    So it is always correct to forget a format, and to compute the operand as it is written.
    """

    dtype: torch.dtype  # of the stored elements
    panel_width: int
    interleave: int = 1  # so many neighbours along the depth lie together, as four do in the VNNI layout
    zero_point: int = 0  # is added to each element before it is stored

    def shape(self, extent: Size, depth: Size) -> tuple[Size, ...]:
        """The shape in which a matrix of `extent` rows or columns is stored."""
        panels = rounded_up_quotient(extent, self.panel_width)
        return panels, rounded_up_quotient(depth, self.interleave), self.panel_width, self.interleave

    def position(self, outer: Index, k: Index) -> tuple[Index, ...]:
        """Where in that shape an element lies. `outer` is its row or its column."""
        return outer // self.panel_width, k // self.interleave, outer % self.panel_width, k % self.interleave

    def offset(self, outer: Index, k: Index, extent: Size, depth: Size) -> Index:
        """How far an element lies from the first of its matrix."""
        return row_major(self.position(outer, k), self.shape(extent, depth))
