"""Replaces the nodes of one pass through a loop's body by a node for the whole loop.

before:  h0 = clone(h);  y = tanh(h0 @ w + row(x, 1, t));  row(out, 1, t)[...] = y
after:   h, ys = scan(body, [h], [rows(x), rows(out)], [w]);  set_rows(out, ys)
"""

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_free_unbacked_symbols
from torch.fx.node import map_arg
from torch.types import py_sym_types

from fuseline.compiler.patches.loops import rows
from fuseline.compiler.patches.loops.attempts import Attempt, NotALoopError, Sites
from fuseline.compiler.patches.loops.rows import Run, example
from fuseline.compiler.patches.loops.sequences import are_alike, emit
from fuseline.compiler.patches.python import nodes
from fuseline.lowering.rules.scans import scan_in_python
from fuseline.runtime.tensor_memory import storage_id


@dataclass(frozen=True)
class Pass:
    """What one pass through a body has added to the graph."""

    nodes: Sequence[Node]
    counter: Node
    count: Proxy
    written: set[int | None]  # the storages that it has changed
    carries: dict[Node, Node]  # from a clone of a variable at the start, to the variable at the end
    kept: Sequence[Node]  # other tensors that are read after the loop
    stacked: Sequence[Node]


def scan(body: Any, firsts: Any, sequences: Any, others: Any) -> Any:
    """A graph that runs in PyTorch takes Python's own loop."""
    run: Any = torch.ops.higher_order.scan if is_fake(sequences[0]) else scan_in_python
    return run(body, list(firsts), list(sequences), list(others))


class Extraction:
    def __init__(self, tx: Any, sites: Sites, traced: Pass) -> None:
        self.tx, self.sites, self.traced = tx, sites, traced
        self.symbol, self.written = example(traced.counter).node.expr, set(traced.written)
        self.body, self.inside = Graph(), {traced.counter: None}
        self.copies: dict[Node, Any] = {}  # what stands for each node in the body
        self.vectors = {traced.counter: self._emit(torch.arange, traced.count)}  # each number at all steps
        # The body's inputs, each with its operand. A carry also has what gives its next value.
        self.carries: dict[Node, tuple[Proxy, Node]] = {}
        self.sequences: dict[Node, Proxy] = {}
        self.others: dict[Node, Proxy] = {}
        self.updated: list[Node] = []  # tensors that the body changes in place
        self.updated_rows: dict[tuple[Node, Run], Node] = {}

    def run(self) -> tuple[dict[Node, Any], list[Any]]:
        """Gives variables: for the last value of each node that is read later, and for each stack."""
        traced, same = self.traced, self._drop_unchanged_carries()
        renamed = {traced.carries[start]: first for start, first in same.items()}
        self._find_varying_nodes()
        for start, end in traced.carries.items():
            if start not in same:
                if not are_alike(example(start), example(end)) or self._is_written(start):
                    raise NotALoopError(
                        "a variable changes its shape or type, or is both written and assigned"
                    )
                self.copies[start] = self._carry(self._proxy(start.all_input_nodes[0]), same.get(end, end))
        for node in self.inside:
            if node not in self.copies and node not in same and not self._is_stepwise(node):
                self.copies[node] = self._row(node) if node.target is rows.row else self._copy(node)
        for end in (renamed.get(end, end) for end in traced.kept):
            if end in self.inside and all(end is not known for _, known in self.carries.values()):
                self._carry(self._zeros_like(end), end)
        stacked = [same.get(node, node) for node in traced.stacked]
        lasts, stacks = self._emit_scan(stacked)
        self._check_aliases(same, stacked, lasts)
        for node in reversed(self.inside):
            self.tx.output.graph.erase_node(node)
        lasts |= {end: emit(self.tx, _itself, self._proxy(first)) for end, first in renamed.items()}
        return lasts, stacks

    def _drop_unchanged_carries(self) -> dict[Node, Node]:
        """A variable that still names its tensor is no carry, though the body may have written to that."""
        pairs = self.traced.carries.items()
        same = {start: start.all_input_nodes[0] for start, end in pairs if example(start) is example(end)}
        for start, first in same.items():
            start.replace_all_uses_with(first)
            if self._is_written(start):
                self.written.add(_storage(first))
        return same

    def _find_varying_nodes(self) -> None:
        """Sizes, and views of what lies outside, stay there. Dynamo may go on using the sizes."""
        for node in self.traced.nodes:
            value, sources = example(node), node.all_input_nodes
            is_a_body = node.op == "get_attr" and value is None
            if (
                value is None and not is_a_body and node.target is not operator.setitem
            ) or nodes.writes_unseen(node):
                raise NotALoopError("the body changes a mode, makes a check, or keeps running statistics")
            is_a_view = bool(sources) and nodes.share_memory(node, sources[0]) and not self._is_written(node)
            may_stay = is_a_view or isinstance(value, py_sym_types) or node.op == "get_attr"
            if is_a_body or not may_stay or any(source in self.inside for source in sources):
                self.inside[node] = None

    def _is_written(self, node: Node) -> bool:
        return isinstance(example(node), Tensor) and _storage(node) in self.written

    def _is_stepwise(self, operand: Any) -> bool:
        """Whether it is a number that changes from step to step."""
        is_inside = isinstance(operand, Node) and operand in self.inside
        return (
            is_inside
            and isinstance(value := example(operand), py_sym_types)
            and has_free_unbacked_symbols(value)
        )

    def _value(self, node: Node) -> Any:
        """What stands for a node in the body."""
        if node not in self.copies:
            value = example(node)
            if self._is_stepwise(node):
                self.copies[node] = self._input(self.sequences, self._vector(node))
            elif isinstance(value, torch.SymFloat | torch.SymBool):
                self.copies[node] = guard_scalar(value)
            elif not isinstance(value, Tensor | torch.SymInt) or has_free_unbacked_symbols(value):
                raise NotALoopError("the body needs a size that comes from data")
            elif self._is_written(node):
                self.updated.append(node)
                self.copies[node] = self.body.call_function(
                    torch.clone, (self._carry(self._proxy(node), node),)
                )
            else:
                self.copies[node] = self._input(self.others, self._proxy(node))
        return self.copies[node]

    def _input(self, kind: dict[Node, Any], operand: Any) -> Node:
        kind[placeholder := self.body.placeholder(f"input_{len(self.body.nodes)}")] = operand
        return placeholder

    def _carry(self, first: Proxy, end: Node) -> Node:
        return self._input(self.carries, (first, end))

    def _copy(self, node: Any) -> Node:
        if any(map(has_free_unbacked_symbols, nodes.tensors_in(node))):
            raise NotALoopError("a shape in the body depends on the counter or on data")
        if not any(map(self._is_stepwise, node.all_input_nodes)):
            return self.body.node_copy(node, self._value)
        if node.target in rows.FILLERS:
            return self._filled(node)
        if node.target not in rows.ON_TENSORS:
            raise NotALoopError(f"the counter goes into {node.target}")
        operands = (node.target.__name__, self._is_stepwise(node.args[0]), *map_arg(node.args, self._value))
        return self.body.call_function(rows.with_number, operands)

    def _filled(self, node: Any) -> Node:
        """Makes the tensor with a zero, and then copies the number into it."""
        numbers = [leaf for leaf in nodes.nodes_in((node.args, node.kwargs)) if self._is_stepwise(leaf)]
        is_a_list = node.target in rows.FROM_DATA and example(node).numel() != 1
        if len(numbers) > 1 or is_a_list or node.kwargs.get("requires_grad"):
            raise NotALoopError("a tensor is made of several numbers")
        blank = self.body.node_copy(node, lambda source: 0 if source in numbers else self._value(source))
        blank.update_kwarg("dtype", example(node).dtype)
        return self.body.call_method("copy_", (blank, self._value(numbers[0])))

    def _vector(self, node: Node) -> Any:
        if node not in self.vectors:
            arguments = rows.at_each_step(node, list(map(self._is_stepwise, node.args)))
            operands = map_arg(
                node.args, lambda x: self._vector(x) if self._is_stepwise(x) else self._fixed(x)
            )
            self.vectors[node] = self._emit(rows.arithmetic, *arguments, *operands)
        return self.vectors[node]

    def _at_first_step(self, node: Node) -> Any:
        if not self._is_stepwise(node):
            return self._fixed(node)
        if node is self.traced.counter:
            return 0
        function: Any = node.target
        operands: Any = map_arg(node.args, self._at_first_step)
        return self._emit(function, *operands) if nodes.nodes_in(operands) else function(*operands)

    def _fixed(self, number: Node) -> Any:
        if number in self.inside:
            raise NotALoopError("an index depends on a tensor of the body")
        return (
            guard_scalar(value)
            if isinstance(value := example(number), torch.SymFloat)
            else self._proxy(number)
        )

    def _row(self, node: Any) -> Node:
        tensor, dim, index, width = node.args
        if (run := Run.of(node, self.symbol)) and tensor not in self.inside:
            return self._updated_row(tensor, run) if self._is_written(tensor) else self._rows(tensor, run)
        if width is not None or self._is_written(tensor):
            raise NotALoopError("a tensor that is written or sliced is indexed at uneven steps")
        if tensor in self.inside:
            return self.body.call_function(rows.looked_up, (self._value(tensor), dim, self._value(index)))
        return self._input(
            self.sequences, self._emit(rows.looked_up, self._proxy(tensor), dim, self._vector(index))
        )

    def _rows(self, tensor: Node, run: Run) -> Node:
        return self._input(self.sequences, self._emit(rows.rows, *self._placed(tensor, run)))

    def _updated_row(self, tensor: Node, run: Run) -> Node:
        """The body may change one row of a tensor, and read the one that the step before has changed."""
        uses = (
            use for use in tensor.users if use in self.inside and not isinstance(example(use), py_sym_types)
        )
        runs = {Run.of(use, self.symbol) if use.target is rows.row else None for use in uses}
        later = next((other for other in runs if other == replace(run, start=run.start + run.stride)), None)
        if (run.width or 1) > 1 or not runs <= {run, later or replace(run, start=run.start - run.stride)}:
            raise NotALoopError("the body writes to a tensor of which it uses several rows")
        if later:
            first = self._emit(rows.first_of, *self._placed(tensor, run))
            self.copies[first.node] = self._updated_row(tensor, later)
            return self._carry(first, first.node)
        if (tensor, run) not in self.updated_rows:
            # A copy, as the gradient may need the old rows after they have been overwritten.
            old = self._input(
                self.sequences, self._emit(torch.clone, self._emit(rows.rows, *self._placed(tensor, run)))
            )
            self.updated_rows[tensor, run] = self.body.call_function(torch.clone, (old,))
        return self.updated_rows[tensor, run]

    def _placed(self, tensor: Node, run: Run) -> tuple[Any, ...]:
        """The arguments of `rows.rows`."""
        arguments = self._proxy(tensor), run.dim, self._at_first_step(run.index), run.stride, run.width
        if not rows.lie_inside(*map(example, (*arguments, self.traced.count))):
            raise NotALoopError("an index leaves its tensor, or wraps around")
        return *arguments, self.traced.count

    def _zeros_like(self, node: Node) -> Proxy:
        value = example(node)
        known = {
            size.node.expr: self._proxy(n)
            for n in self.tx.output.graph.nodes
            if n not in self.inside and isinstance(size := example(n), torch.SymInt)
        }
        if not all(isinstance(extent, int) or extent.node.expr in known for extent in value.shape):
            raise NotALoopError("a variable has a size that only the body knows")
        shape = [extent if isinstance(extent, int) else known[extent.node.expr] for extent in value.shape]
        return self._emit(_zeros, shape, value.dtype, value.device)

    def _emit_scan(self, stacked: Sequence[Node]) -> tuple[dict[Node, Any], list[Any]]:
        output, steps = self.tx.output, self.vectors[self.traced.counter]
        stacks = [*map(self._value, stacked), *self.updated_rows.values()]
        nexts = [self._value(end) for _, end in list(self.carries.values())]
        if len(nexts) < len(self.carries):
            raise NotALoopError("a variable ends as a tensor that the body writes to")
        if not self.carries:  # PyTorch wants one of each
            nexts.append(self._carry(self._emit(_zeros, (), torch.int64, example(steps).device), steps.node))
        if not self.sequences:
            self._input(self.sequences, steps)
        self.body.output([self.body.call_function(torch.clone, (result,)) for result in (*nexts, *stacks)])
        for placeholder in reversed([*self.carries, *self.sequences, *self.others]):
            if placeholder is not (first := next(iter(self.body.nodes))):
                first.prepend(placeholder)
        name = output.install_subgraph("loop_body", GraphModule(dict(output.nn_modules), self.body))
        operands = (
            [first for first, _ in self.carries.values()],
            [*self.sequences.values()],
            [*self.others.values()],
        )
        whole = emit(self.tx, scan, output.create_proxy("get_attr", name, (), {}), *operands)
        lasts = {end: last for (_, end), last in zip(self.carries.values(), whole.items, strict=False)}
        for tensor in self.updated:
            emit(self.tx, _set, self._proxy(tensor), lasts.pop(tensor))
        for (tensor, run), values in zip(
            self.updated_rows, whole.items[len(nexts) + len(stacked) :], strict=True
        ):
            emit(self.tx, rows.set_rows, *self._placed(tensor, run), values)
        return lasts, whole.items[len(nexts) :][: len(stacked)]

    def _check_aliases(self, same: dict[Node, Node], stacked: Sequence[Node], lasts: dict[Node, Any]) -> None:
        """The scan copies its results. In eager they may share memory with each other or with operands."""
        given = {source for node in self.inside if node not in same for source in node.all_input_nodes}
        given = {node for node in given.difference(self.inside) if isinstance(example(node), Tensor)}
        owners = Counter(map(_storage, given))
        ends = {end for _, end in self.carries.values() if end not in self.updated}
        changing = {
            *map(_storage, self.updated),
            *(_storage(start) for start in same if same[start] in self.updated),
        }
        is_shared = any(owners[_storage(node)] > 1 for node in given if self._is_written(node))
        if is_shared or not changing.isdisjoint(map(_storage, (*ends, *stacked))):
            raise NotALoopError("a tensor is written that has another name too")
        attempt, results = Attempt.of(self.tx.output), Counter(map(_storage, (*ends, *stacked)))
        attempt.watch(self.sites, (example(node) for node in given if _storage(node) in results))
        variables, starts = Counter(map(_storage, ends)), set(map(_storage, self.traced.carries))
        for storage, last in ((_storage(end), example(lasts[end].as_proxy())) for end in ends):
            if storage in owners or storage in starts or results[storage] > 1:
                attempt.watch(self.sites, [last])
            if storage in owners or variables[storage] > 1:
                attempt.confine(self.sites, [last])

    def _emit(self, function: Any, *args: Any) -> Any:
        return emit(self.tx, function, *args).as_proxy()

    def _proxy(self, node: Node) -> Proxy:
        return Proxy(node, self.tx.output.current_tracer)


def _storage(node: Node) -> int | None:
    return storage_id(example(node))


def _itself(x: Tensor) -> Tensor:
    return x


def _set(x: Tensor, value: Tensor) -> Tensor:
    return x.copy_(value)


def _zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)
