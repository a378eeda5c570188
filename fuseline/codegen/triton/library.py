"""The other way to run a nest with contractions: cuBLAS for the products, then one kernel for the rest."""

from collections.abc import Sequence

import torch

from fuseline.codegen.triton.matmul import operands
from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer, contiguous, nesting_order
from fuseline.ir.index import Axis, Index, flat_index, volume
from fuseline.ir.kernels import Nest
from fuseline.ir.rewrite import Rewriter
from fuseline.ir.values import Contract, Load, Op, Value, cast, load, uncast
from fuseline.plan.triton import Matrix, Product


def library_calls(
    nest: Nest, parameters: Sequence[Buffer]
) -> tuple[list[Product], list[Buffer], Nest] | None:
    """The products, the temporary buffers that they fill, and the epilogue, which may store nothing.

    None unless every operand lies in memory as a strided matrix of floats.
    """
    *batch, row, column = nest.outer
    if len(batch) > 1 or not all(_is_matrix(side) for each in nest.contracts for side in operands(each)):
        return None

    def product(
        contract: Contract, result: Buffer, address: Index, addend: Load | None, known: Sequence[Buffer]
    ) -> Product:
        left, right = operands(contract)
        assert isinstance(left, Load) and isinstance(right, Load)
        return Product(
            _matrix(known.index(left.buffer), left.address, (*batch, row, *nest.inner)),
            _matrix(known.index(right.buffer), right.address, (*batch, *nest.inner, column)),
            _matrix(known.index(addend.buffer), addend.address, nest.outer) if addend else None,
            _matrix(known.index(result), address, nest.outer),
        )

    if whole := _whole_stores(nest):
        products = [
            product(contract, store.buffer, store.address, addend, parameters)
            for store, (contract, addend) in zip(nest.stores, whole, strict=True)
        ]
        return products, [], Nest(nest.outer, (), (), ())
    if _may_overflow(nest):
        return None
    address = flat_index(nest.outer)
    temporaries = {
        each: contiguous(f"product{at}", operands(each)[0].dtype, [volume(nest.outer)], parameters[0].device)
        for at, each in enumerate(nest.contracts)
    }
    known = [*parameters, *temporaries.values()]
    rewriter = Rewriter(
        done={each: cast(load(buffer, [address]), each.dtype) for each, buffer in temporaries.items()}
    )
    return (
        [product(each, buffer, address, None, known) for each, buffer in temporaries.items()],
        list(temporaries.values()),
        Nest(nest.outer, (), (), tuple(store.rewritten(rewriter) for store in nest.stores)),
    )


def _whole_stores(nest: Nest) -> list[tuple[Contract, Load | None]]:
    """For each store its product and its addend, if the library can make all the stores itself."""
    found: list[tuple[Contract, Load | None]] = []
    read = {each.buffer for each in nest.loads}
    for store in nest.stores:
        value, addend = uncast(store.value), None
        if isinstance(value, Op) and value.name == "add":
            value, addend = value.operands[0], uncast(value.operands[1])
        dtype, address = store.buffer.dtype, store.address
        layout = tuple(axis.extent for axis in nest.outer), tuple(map(address.coefficient, nest.outer))
        if not (
            isinstance(value, Contract)
            and operands(value)[0].dtype == dtype
            and (addend is None or (_is_matrix(addend) and addend.dtype == dtype))
            and address.is_affine
            and nesting_order(*layout) is not None
            and store.buffer not in read
        ):
            return []
        found.append((value, addend))  # type: ignore[arg-type]
    return found if len(found) == len(nest.contracts) else []


def _may_overflow(nest: Nest) -> bool:
    """Whether a product that is scaled before it is rounded could be too large for float16 until then."""
    scaled = (
        each for value in nest.values if isinstance(value, Op) and value.name == "mul" for each in value.args
    )
    return any(isinstance(each, Contract) and operands(each)[0].dtype == torch.float16 for each in scaled)


def _is_matrix(value: Value) -> bool:
    return (
        isinstance(value, Load)
        and value.dtype.is_floating_point
        and not value.guard
        and value.address.is_affine
        and all(sizes.at_most(0, stride) for _, stride in value.address.terms)
    )


def _matrix(parameter: int, address: Index, axes: Sequence[Axis]) -> Matrix:
    shape = ", ".join(sizes.text(axis.extent) for axis in axes)
    strides = ", ".join(
        sizes.text(volume(axes[at + 1 :]) if axis.extent == 1 else address.coefficient(axis))
        for at, axis in enumerate(axes)
    )
    return Matrix(parameter, f"({shape}), ({strides}), {sizes.text(address.offset)}")
