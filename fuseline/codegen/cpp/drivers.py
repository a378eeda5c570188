"""What all kernels that call a driver share: the driver's source, and the blocks that it lends them."""

import torch

from fuseline.codegen.cpp.lanes import choose_block_lanes, cost
from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer, contiguous
from fuseline.ir.index import Axis, Index
from fuseline.ir.kernels import Nest

PITCH = sizes.symbol("pitch", positive=True)  # of a block's rows


def driver_source(file: str, element: str | None = None) -> str:
    """A file of native/, built for one element type if it takes one."""
    return (f"#define FL_ELEMENT {element}\n" if element else "") + f'#include "{file}"\n'


def block_buffer(name: str, dtype: torch.dtype) -> Buffer:
    return contiguous(name, dtype, [PITCH], torch.device("cpu"))


def block_address(outer: Axis, inner: Axis) -> Index:
    return outer.index * PITCH + inner.index


def block_cost(nest: Nest, vector_bytes: int) -> float:
    return cost(nest, choose_block_lanes(nest, vector_bytes))
