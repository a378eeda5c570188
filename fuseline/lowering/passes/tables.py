"""The stages that passes add: a value, stored contiguously in the order of some axes."""

from collections.abc import Sequence

from fuseline.ir.buffers import contiguous
from fuseline.ir.index import Axis, make_axes
from fuseline.ir.rewrite import at
from fuseline.ir.stages import Define, Scatter
from fuseline.ir.values import Value


def stored(owner: Define | Scatter, role: str, axes: Sequence[Axis], value: Value) -> Define:
    """A stage that counts as part of its owner's work. Its `element(axes)` stands for the value."""
    shape = [axis.extent for axis in axes]
    own = make_axes("i", shape)
    buffer = contiguous(f"{owner.name}_{role}", value.dtype, shape, owner.buffer.device)
    return Define(buffer, own, at(value, axes, [axis.index for axis in own]), owner.origins)
