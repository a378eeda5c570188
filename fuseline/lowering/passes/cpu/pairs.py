"""Multiplies bfloat16 operands as they are, two terms in each lane, on a CPU that has an instruction for it.

    before:  y[i, j] = contract(float32(x[i, k]), float32(w[j, k]) for k)
    after:   y[i, j] = pairs(float32(x[i, k]), float32(w[j, k]) for k)

The sums are still float32. The instruction counts denormal numbers as zero, as it does in PyTorch's kernels.
"""

from dataclasses import replace

import torch

from fuseline.ir.sizes import exact_quotient
from fuseline.ir.stages import Define, Graph
from fuseline.ir.values import Contract, stored_type
from fuseline.target import Target


def multiply_in_pairs(graph: Graph, target: Target) -> Graph:
    def expand(stage: Define) -> list[Define]:
        product = stage.value
        if isinstance(product, Contract) and product.algorithm == "matmul" and suits_pairs(product, target):
            return [replace(stage, value=product.replaced(algorithm="pairs"))]
        return [stage]

    return graph.expanded(expand, target.is_cpu)


def suits_pairs(product: Contract, target: Target) -> bool:
    return (
        target.cpu.has_bfloat16_dot
        and not any(product.formats)
        and exact_quotient(product.over[-1].extent, 2) is not None
        and all(stored_type(operand) == torch.bfloat16 for operand in product.operands)
    )
