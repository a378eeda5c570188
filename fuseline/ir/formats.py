"""How an operand of a `Contract` is stored, if a kernel can stream it as it lies."""

import math

import torch

from fuseline.ir.index import ZERO, Index, row_major
from fuseline.ir.node import Node
from fuseline.ir.sizes import Size, rounded_up_quotient
from fuseline.native.constants import GROUP_BLOCK, GROUP_PANEL, ROUNDED_BLOCK, VNNI_WORD


class Format(Node):
    """Each matrix of the operand is cut into panels of `panel_width` rows or columns, and padded.

    A format is a promise about the one load in its operand, and never changes what the operand means.
    So it is always correct to forget a format, and to compute the operand as it is written.
    """

    dtype: torch.dtype  # of the stored elements
    panel_width: int
    interleave: int = 1  # so many neighbours along the depth lie together, as four do in the VNNI layout
    zero_point: int = 0  # is added to each element before it is stored
    is_repeated: bool = False  # a loop reads the operand in each step, so it is likely to be in the cache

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


class RoundedFormat(Format):
    """A right operand of 16-bit codes, with a float32 step for each block along the depth.

    Each block of a panel is a line with the bits of its steps, and then a line of words for each two codes.
    The operand loads its word first, and then its step, with which the matrix starts.
    """

    def shape(self, extent: Size, depth: Size) -> tuple[Size, ...]:
        lines = rounded_up_quotient(depth, ROUNDED_BLOCK) + rounded_up_quotient(depth, self.interleave)
        return rounded_up_quotient(extent, self.panel_width), lines, self.panel_width

    def position(self, outer: Index, k: Index) -> tuple[Index, ...]:
        line = k // ROUNDED_BLOCK + 1 + k // self.interleave
        return outer // self.panel_width, line, outer % self.panel_width

    def step_position(self, outer: Index, k: Index) -> tuple[Index, ...]:
        return outer // self.panel_width, k // ROUNDED_BLOCK * self.block_lines, outer % self.panel_width

    @property
    def block_lines(self) -> int:
        return 1 + ROUNDED_BLOCK // self.interleave


class GroupFormat(Node):
    """A right operand of 4 or 8 bits, with a step and a zero for each group along the depth.

    It lies in two tables, as quantization/groups.py describes, and the operand is `groups.widened_weight`
    of three loads from them. Like a `Format`, it is only a promise about those.
    """

    bits: int
    group_size: int

    @property
    def block(self) -> int:
        """The values of the depth that the left operand rounds together."""
        return math.gcd(self.group_size, GROUP_BLOCK)

    def positions(self, column: Index, k: Index) -> tuple[tuple[Index, ...], ...]:
        """Where an element's word lies in the table of codes, and its zero and its step in that of groups."""
        panel, lane, group = column // GROUP_PANEL, column % GROUP_PANEL, k // self.group_size
        return (
            (panel, k // (32 // self.bits), lane),
            (panel, group, ZERO + 1, lane),
            (panel, group, ZERO, lane),
        )

    def offsets(self, column: Index, k: Index, depth: Size) -> tuple[Index, ...]:
        """How far those three lie from the starts of their tables."""
        of_groups = (1, depth // self.group_size, 2, GROUP_PANEL)
        shapes = (1, depth * self.bits // 32, GROUP_PANEL), of_groups, of_groups
        return tuple(map(row_major, self.positions(column, k), shapes))

    def shift(self, k: Index) -> Index:
        """The lowest bit of an element's code in its word."""
        return k % VNNI_WORD * 8 + k // VNNI_WORD % (8 // self.bits) * self.bits
