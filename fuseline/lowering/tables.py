"""The stages that passes add: a value, stored contiguously in the order of some axes."""

from collections.abc import Sequence

import torch

from fuseline.ir.buffers import contiguous
from fuseline.ir.index import Axis, make_axes
from fuseline.ir.origin import Origin
from fuseline.ir.rewrite import at
from fuseline.ir.stages import Define
from fuseline.ir.values import Value


def tabulated(
    name: str, axes: Sequence[Axis], value: Value, device: torch.device, origins: tuple[Origin, ...]
) -> Define:
    """Its `element(axes)` stands for the value."""
    shape = [axis.extent for axis in axes]
    own = make_axes("i", shape)
    buffer = contiguous(name, value.dtype, shape, device)
    return Define(buffer, own, at(value, axes, [axis.index for axis in own]), origins)


def stored(reader: Define, role: str, axes: Sequence[Axis], value: Value) -> Define:
    """A table that is part of its reader's work, and is named after it."""
    return tabulated(f"{reader.name}_{role}", axes, value, reader.buffer.device, reader.origins)
