"""The reference interpreter: what the IR means, computed a whole grid of points at a time in PyTorch.

It is for tests. It runs a graph of stages or a schedule of kernels, and ignores the storage plan.
"""

import itertools
import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer, View
from fuseline.ir.control import Control, Loop, Region
from fuseline.ir.index import Atom, Axis, Index, Indirect, Quotient
from fuseline.ir.kernels import PARTIAL_SUM, THREADS, Kernel, Schedule, Store
from fuseline.ir.rewrite import walk
from fuseline.ir.scalar_ops import SCALAR_OPS
from fuseline.ir.sorting import sort
from fuseline.ir.stages import Call, Define, Graph, Scatter, Variable
from fuseline.ir.values import (
    Aggregate,
    Attend,
    Const,
    Contract,
    IndexValue,
    Load,
    Op,
    Reduce,
    Scan,
    Sort,
    Value,
)
from fuseline.plan import expressions

_REDUCE: dict[str, Any] = {"add": torch.sum, "mul": torch.prod, "maximum": torch.amax, "minimum": torch.amin}
_SCAN: dict[str, Any] = {
    "add": torch.cumsum,
    "mul": torch.cumprod,
    "logaddexp": torch.logcumsumexp,
    "maximum": lambda x, dim: x.cummax(dim).values,
    "minimum": lambda x, dim: x.cummin(dim).values,
}
_SCATTER = {"add": "sum", "mul": "prod", "maximum": "amax", "minimum": "amin"}


def interpret(program: Graph | Schedule, *inputs: Any) -> tuple[Any, ...]:
    signature = program.signature
    machine = _Machine(
        {declared.name: given for declared, given in zip(signature.inputs, inputs, strict=True)}
    )
    machine.objects |= signature.constants
    machine.catch_up(program)
    for step in program.stages if isinstance(program, Graph) else program.steps:
        machine.run(step)
        if isinstance(step, Call) and step.measures:
            machine.catch_up(program)
    return tuple(machine.argument(output) for output in signature.outputs)


class _Machine:
    def __init__(self, objects: dict[str, Any]) -> None:
        self.objects = objects
        self.symbols = {str(THREADS): 1}
        self.formulas: Mapping[str, expressions.Expression] = {}

    def catch_up(self, program: Graph | Schedule) -> None:
        """Computes the symbols that can be known by now, and allocates the tensors of those sizes."""
        self.formulas = program.signature.symbols
        self._compute(self.formulas)
        for buffer in program.storage.tensors.values() if isinstance(program, Schedule) else ():
            if buffer.name not in self.objects and self.symbols.keys() >= {*sizes.symbols(buffer.shape)}:
                self.allocate(buffer)

    def _compute(self, formulas: Mapping[str, expressions.Expression]) -> None:
        known = ChainMap(self.symbols, self.objects)
        for name, formula in formulas.items():
            if name not in known and all(other in known for other in expressions.names_in(formula)):
                self.symbols[name] = expressions.evaluate(formula, known)

    def run(self, step: Define | Scatter | Call | Kernel) -> None:
        if isinstance(step, Control):
            self._run_control(step)
        elif isinstance(step, Call):
            result = step.function(*self.argument(step.args), **self.argument(step.kwargs))
            self.objects[step.name] = result
            self._compute(self.formulas if step.measures else {})
            if isinstance(step.result, Buffer) and result.stride() != self.argument(step.result.strides):
                result = self.allocate(step.result).copy_(result)
            self.objects[step.name] = result
        elif isinstance(step, Kernel):
            self._run_kernel(step)
        else:
            combiner = step.combiner if isinstance(step, Scatter) else None
            target = self.objects[step.base.name] if isinstance(step, Scatter) else self.allocate(step.buffer)
            self.objects[step.name] = target
            grid = _Grid(_with_bound_axes(step.axes, walk([step.value])), self.objects, self.symbols)
            grid.write(
                [(Store(step.buffer, step.buffer.address(step.position), step.value, combiner), step.axes)]
            )

    def _run_control(self, control: Control) -> None:
        for name, result in control.results.items():
            if start := control.starts.get(name):
                self.objects[name] = self.objects[start.name]
            elif name not in self.objects:
                self.allocate(result)
        if not isinstance(control, Loop):
            return self._run_region(control.bodies[not self._is_true(control.flag)])
        for step in itertools.count() if control.count is None else range(self.argument(control.count)):
            if not self._is_true(control.flag):
                break
            self.symbols |= {str(control.counter): step, str(control.parity): step % 2}
            self._run_region(control.bodies[0])

    def _run_region(self, region: Region) -> None:
        for window in region.windows:
            self.allocate(window.buffer)
        for step in region.steps:
            self.run(step)
        for window in region.windows:
            span, start = (window.buffer.span,), window.start + window.index * window.stride
            self.argument(View(window.owner, span, (1,), start)).copy_(
                self.argument(View.of(window.buffer.flat))
            )

    def _is_true(self, flag: Buffer | None) -> bool:
        return flag is None or bool(self.objects[flag.name])

    def _run_kernel(self, kernel: Kernel) -> None:
        memory = {}
        for parameter, name in zip(kernel.body.parameters, kernel.arguments, strict=True):
            if name not in self.objects:
                self.objects[name] = self.allocate(parameter)
            memory[parameter.name] = self.objects[name]
        for nest in kernel.body.phases:
            axes = nest.outer + nest.inner
            stores = [(store, axes) for store in nest.element_stores]
            _Grid(_with_bound_axes(axes, nest.values), memory, self.symbols).write(
                stores + [(store, nest.outer) for store in nest.row_stores]
            )

    def allocate(self, buffer: Buffer) -> torch.Tensor:
        shape, strides = self.argument((buffer.shape, buffer.strides))
        self.objects[buffer.name] = torch.empty_strided(
            shape, strides, dtype=buffer.dtype, device=buffer.device
        )
        return self.objects[buffer.name]

    def argument(self, item: Any) -> Any:
        if isinstance(item, Variable):
            return self.objects[item.name]
        if isinstance(item, View):
            base = self.objects[item.buffer.name]
            shape, strides, offset = self.argument((item.shape, item.strides, item.offset))
            return base.as_strided(shape, strides, base.storage_offset() + offset)
        if isinstance(item, Mapping):
            return {key: self.argument(entry) for key, entry in item.items()}
        if isinstance(item, list | tuple):
            return (list if isinstance(item, list) else tuple)(map(self.argument, item))
        return sizes.evaluate(item, self.symbols) if isinstance(item, sympy.Expr) else item


def _with_bound_axes(axes: Sequence[Axis], values: Sequence[Value]) -> tuple[Axis, ...]:
    bound = (axis for value in values if isinstance(value, Aggregate) for axis in value.over)
    return tuple(dict.fromkeys([*axes, *bound]))


class _Grid:
    """Evaluates values as tensors with one dimension for each axis, of length 1 where they do not vary."""

    def __init__(self, axes: tuple[Axis, ...], memory: Mapping[str, Any], symbols: Mapping[str, int]) -> None:
        self.axes, self.memory, self.symbols = axes, memory, symbols
        self.known: dict[Value, torch.Tensor] = {}

    def write(self, stores: Sequence[tuple[Store, Sequence[Axis]]]) -> None:
        computed = [
            [
                self._spread(part, axes).flatten()
                for part in (self.index(store.address), self.value(store.value))
            ]
            for store, axes in stores
        ]
        for (store, _), (addresses, elements) in zip(stores, computed, strict=True):
            memory = self._flat(store.buffer)
            if store.combiner == PARTIAL_SUM:
                memory.zero_().scatter_add_(0, addresses, elements.double())
            elif store.combiner:
                memory.scatter_reduce_(0, addresses, elements, _SCATTER[store.combiner])
            else:
                memory.scatter_(0, addresses, elements)

    def value(self, root: Value) -> torch.Tensor:
        for value in walk([root], self.known):
            self.known[value] = self._computed(value).to(value.dtype)
        return self.known[root]

    def index(self, index: Index) -> torch.Tensor:
        total = torch.full([1] * len(self.axes), self._size(index.offset))
        for atom, factor in index.terms:
            total = total + self._size(factor) * self._atom(atom)
        return total

    def _atom(self, atom: Atom) -> torch.Tensor:
        if isinstance(atom, Axis):
            return torch.arange(self._size(atom.extent)).view(self._shape([atom]))
        if isinstance(atom, Indirect):
            position, bound = self.value(atom.value).long(), self._size(atom.bound)
            position = torch.where(position < 0, position + bound, position) if atom.wraps else position
            if ((position < 0) | (position >= bound)).any():
                raise IndexError("index out of range")
            return position
        dividend, divisor = self.index(atom.dividend), self._size(atom.divisor)
        return dividend // divisor if isinstance(atom, Quotient) else dividend % divisor

    def _computed(self, value: Value) -> torch.Tensor:
        args = [self.known[operand] for operand in value.operands]
        if isinstance(value, Const):
            return torch.full([1] * len(self.axes), value.number, dtype=value.dtype)
        if isinstance(value, IndexValue):
            return self.index(value.index) >= 0 if value.dtype == torch.bool else self.index(value.index)
        if isinstance(value, Load):
            address = self.index(value.address)
            for index in value.guard:
                address = torch.where(self.index(index) >= 0, address, 0)
            if (address < 0).any():
                raise IndexError(f"a load from before the start of {value.buffer.name}")
            return self._flat(value.buffer)[address.flatten()].view(address.shape)
        if isinstance(value, Op):
            if value.name in ("cast", "after"):
                return args[-1]
            return (
                args[1].where(args[0], args[2])
                if value.name == "where"
                else SCALAR_OPS[value.name].reference(*args)
            )
        if isinstance(value, Attend):
            return self._attended(value, *args)
        assert isinstance(value, Reduce | Scan | Sort | Contract)
        body = self._spread(args[0] * args[1] if isinstance(value, Contract) else args[0], value.over)
        dims = [self.axes.index(axis) for axis in value.over]
        last = list(range(len(self.axes) - len(dims), len(self.axes)))
        moved = body.movedim(dims, last)
        rows = moved.flatten(len(self.axes) - len(dims)) if dims else moved[..., None]
        if isinstance(value, Sort):
            positions = torch.zeros(rows.shape, dtype=value.dtype)
            sort(rows, positions[..., : self._size(value.count.offset)], value.method, value.is_descending)
            return positions.view(moved.shape).movedim(last, dims)
        if isinstance(value, Scan):
            return _SCAN[value.combiner](rows, -1).view(moved.shape).movedim(last, dims)
        reduced = _REDUCE["add" if isinstance(value, Contract) else value.combiner](rows, -1)
        return reduced.view([1 if dim in dims else length for dim, length in enumerate(body.shape)])

    def _attended(self, attend: Attend, *operands: torch.Tensor) -> torch.Tensor:
        score, factor, value = (self._spread(operand, attend.over) for operand in operands)
        dim = self.axes.index(attend.over[0])
        peak = score.amax(dim, keepdim=True)
        is_masked = peak == -math.inf
        peak = peak.masked_fill(is_masked, 0)
        if attend.is_statistic:
            return peak if attend.kind == "peak" else (score - peak).exp().sum(dim, keepdim=True)
        weight = score.exp() if attend.kind == "exp" else score.softmax(dim)
        weight = weight.masked_fill(is_masked, 0) if attend.kind == "safe_softmax" else weight
        return (weight * factor * value).sum(dim, keepdim=True)

    def _flat(self, buffer: Buffer) -> torch.Tensor:
        tensor = self.memory[buffer.name].detach()
        elements = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
        return tensor.as_strided([max(elements, 0)], [1])  # an empty view may start past the end

    def _spread(self, tensor: torch.Tensor, axes: Sequence[Axis]) -> torch.Tensor:
        return tensor.expand(torch.broadcast_shapes(tensor.shape, self._shape(axes)))

    def _shape(self, axes: Sequence[Axis]) -> list[int]:
        return [self._size(axis.extent) if axis in axes else 1 for axis in self.axes]

    def _size(self, size: sizes.Size) -> int:
        return sizes.evaluate(size, self.symbols)
