"""The cuBLAS candidate of a nest with matrix products.

Prologue kernels write out the operands that are not strided matrices. PyTorch computes each product, with
its bias. One epilogue kernel then makes the stores that PyTorch could not make itself.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch

from fuseline.codegen.triton.candidates import Writer, is_strided, view
from fuseline.codegen.triton.dots import exactly_as, operands
from fuseline.ir import sizes
from fuseline.ir.buffers import nesting_order
from fuseline.ir.index import ZERO, Axis, as_index, as_one, substitute, volume
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.rewrite import Rewriter, loads, walk
from fuseline.ir.values import Contract, Load, Op, Value, cast
from fuseline.plan.triton import Candidate, LibraryCall, Step, View

# cuBLAS multiplies int8 matrices only with this many rows, and with other sides that are multiples of 8.
FEWEST_INTEGER_ROWS, INTEGER_SIDE_UNIT = 17, 8


def library_candidates(writer: Writer, name: str, nest: Nest) -> list[Candidate]:
    """The nest has one inner axis. Only integer products can be left without a candidate."""
    nest = _with_one_batch(nest)
    *batch, row, column = nest.outer
    condition = []
    if not nest.contracts[0].dtype.is_floating_point:
        condition = [sizes.normal(row.extent - FEWEST_INTEGER_ROWS)]
        is_even = all(sizes.exact_quotient(axis.extent, INTEGER_SIDE_UNIT) for axis in (column, *nest.inner))
        if batch or not is_even or sizes.at_most(condition[0], -1):
            return []
    return [writer.candidate("library", _Steps(writer, name, nest).steps(), condition)]


def _with_one_batch(nest: Nest) -> Nest:
    *batch, row, column = nest.outer
    whole, moves = as_one("batch", batch)
    return nest.rewritten((row, column) if whole.extent == 1 else (whole, row, column), nest.inner, moves)


class _Steps:
    def __init__(self, writer: Writer, name: str, nest: Nest) -> None:
        self.writer, self.name, self.nest = writer, name, nest
        self.prologues: list[Step] = []
        self.matrices: dict[tuple[Value, tuple[Axis, ...]], View] = {}  # products may share an operand
        self.stores = list(nest.stores)  # those that are left to the epilogue
        self.users: dict[Value, list[Value | Store]] = defaultdict(list)
        for user in (*nest.values, *nest.stores):
            for operand in user.operands:  # type: ignore[attr-defined]
                self.users[operand].append(user)  # type: ignore[arg-type]

    def steps(self) -> list[Step]:
        *batch, row, column = self.nest.outer
        (depth,) = self.nest.inner
        calls: list[Step] = []
        rewriter = Rewriter()
        for contract in self.nest.contracts:
            left, right = operands(contract)
            total, addend = self._with_addend(contract, left.dtype)
            result = self._result(total, left.dtype if self._is_rounded(total, left.dtype) else total.dtype)
            rewriter.done[total] = cast(result, total.dtype)
            matrices = (
                self._matrix(left, (*batch, row, depth)),
                self._matrix(right, (*batch, depth, column)),
                self._matrix(addend, self.nest.outer) if addend else None,
                view(result.buffer, result.address, self.nest.outer),
            )
            calls.append(LibraryCall("matmul", matrices))
        if self.stores:
            stores = [store.rewritten(rewriter) for store in self.stores]
            calls.append(self.writer.pointwise(f"{self.name}_epilogue", self.nest.outer, stores))
        return [*self.prologues, *calls]

    def _with_addend(self, contract: Contract, dtype: torch.dtype) -> tuple[Value, Value | None]:
        """The value that PyTorch computes, and what it adds to the product, if anything."""
        total, *others = self.users[contract]
        if others or not (isinstance(total, Op) and total.name == "add" and dtype.is_floating_point):
            return contract, None
        addend = exactly_as(total.args[total.args[0] is contract], dtype)
        if addend is None or any(isinstance(value, Contract) for value in walk([addend])):
            return contract, None
        # PyTorch copies any addend but a bias to the result first, which pays only if it saves the epilogue.
        is_bias = len(self.nest.outer) == 2 and addend.axes == {self.nest.outer[-1]}
        is_all = is_strided(addend) and len(self.stores) == 1 and self._own_store(total, dtype) is not None
        return (total, addend) if (is_bias or is_all) and self._is_rounded(total, dtype) else (contract, None)

    def _is_rounded(self, total: Value, dtype: torch.dtype) -> bool:
        """Whether the nest uses the sum only after it has rounded it to the operands' type."""
        return total.dtype == dtype or (dtype.is_floating_point and self.users[total] == [cast(total, dtype)])

    def _result(self, total: Value, dtype: torch.dtype) -> Load:
        """Where PyTorch writes the sum: where the nest stores it anyway, or else to a temporary."""
        if (store := self._own_store(total, dtype)) is None:
            return self.writer.table("product", dtype, self.nest.outer)
        self.stores.remove(store)
        return Load(dtype, store.buffer, (store.address,), ())

    def _own_store(self, total: Value, dtype: torch.dtype) -> Store | None:
        """A store of the sum as it is, to a dense matrix that nothing in the nest reads."""
        read = {load.buffer for load in self.nest.loads}
        *_, row, column = outer = self.nest.outer
        for store in self.stores:
            strides = tuple(map(store.address.coefficient, outer))
            has_unit_stride = column.extent == 1 or strides[-1] == 1 or (row.extent != 1 and strides[-2] == 1)
            if (
                store.value is cast(total, dtype)
                and not store.combiner
                and store.buffer not in read
                and store.address.is_affine
                and nesting_order(tuple(axis.extent for axis in outer), strides) is not None
                and (has_unit_stride if dtype.is_floating_point else strides == (column.extent, 1))
            ):
                return store
        return None

    def _matrix(self, value: Value, axes: tuple[Axis, ...]) -> View:
        if (value, axes) not in self.matrices:
            element = self._in_memory(value, axes)
            self.matrices[value, axes] = view(element.buffer, element.address, axes)
        return self.matrices[value, axes]

    def _in_memory(self, value: Value, axes: Sequence[Axis]) -> Load:
        (depth,) = self.nest.inner
        is_integer = not value.dtype.is_floating_point  # then the depth must be contiguous
        if isinstance(value, Load) and is_strided(value) and not is_integer:
            return value
        if isinstance(value, Load) and is_strided(value) and value.address.coefficient(depth) == 1:
            return value
        *batch, first, second = axes
        is_turned = first is depth if is_integer else _step(value, first) < _step(value, second)
        order = [*batch, second, first] if is_turned else list(axes)
        kept = [axis for axis in order if axis in value.axes or (depth in axes and axis not in batch)]
        launch, element = self.writer.staged(f"{self.name}_prologue{len(self.prologues)}", value, kept)
        self.prologues.append(launch)
        return element


def _step(value: Value, axis: Axis) -> float:
    """How far apart the value's largest load finds neighbours along an axis."""
    largest = max(loads([value]), key=lambda load: sizes.estimate(volume(load.axes)), default=None)
    if largest is None or axis not in largest.axes:
        return float("inf")
    origin = dict.fromkeys(largest.axes, ZERO)
    moved = substitute(largest.address, origin | {axis: as_index(1)}) - substitute(largest.address, origin)
    return sizes.estimate(moved.offset) or float("inf")
