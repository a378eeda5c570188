"""Has Dynamo pass once through a loop's body, with a counter of unknown value, and follows the variables.

for t in range(n):
    h = cell(x[t], h)        h is read before it is assigned, so it is a carry
    outputs.append(h)        the list gets a row in each step
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from operator import length_hint
from typing import Any

import torch
from torch._dynamo.bytecode_analysis import TERMINAL_OPCODES
from torch._dynamo.current_scope_id import current_scope_id, enter_new_scope
from torch._dynamo.variables import ListVariable, TupleVariable, VariableTracker
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.tensor import SymNodeVariable
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fuseline.compiler.patches.loops.attempts import Attempt, NotALoopError, OpenLoop, Sites
from fuseline.compiler.patches.loops.extraction import Extraction, Pass
from fuseline.compiler.patches.loops.sequences import (
    Items,
    Opaque,
    emit,
    list_of,
    sequence_of,
    value_of,
)
from fuseline.compiler.patches.python import iterators
from fuseline.runtime.tensor_memory import storage_id


@dataclass
class Growing:
    """A list while the body that appends to it is traced."""

    loop: OpenLoop
    before: list[tuple[VariableTracker, bool]]  # as `list_of` takes them
    carry: Callable[[VariableTracker], VariableTracker]
    previous: VariableTracker | None = None  # its last item at the start of a step
    appended: list[VariableTracker] = field(default_factory=list)
    is_prepended: bool = False

    def last(self, tx: Any) -> VariableTracker:
        if self.is_prepended:
            raise NotALoopError("the body reads a list that it adds to at the front")
        if not (self.appended or self.previous):
            part, is_stack = self.before[-1]
            self.previous = self.carry(emit(tx, torch.select, part, 0, -1) if is_stack else part)
        return self.appended[-1] if self.appended else self.previous  # type: ignore[return-value]


def trace_as_scan(tx: Any, head: Any, sites: Sites, items: Items) -> None:
    """Traces all the steps of the loop that the instruction `head` begins."""
    _Loop(tx, head, sites, items).trace()


class _Loop:
    def __init__(self, tx: Any, head: Any, sites: Sites, items: Items) -> None:
        self.tx, self.head, self.sites, self.items = tx, head, sites, items
        self.start, self.end = tx.indexof[head], tx.indexof[head.target]
        self.code = tx.instructions[self.start + 1 : self.end]
        self.open_loops = Attempt.of(tx.output).open_loops
        self.assigned = self._names("STORE_", "DELETE_")
        self.carried: dict[str, VariableTracker] = {}  # as they are at the start of a step
        self.changed: dict[Any, list[VariableTracker]] = {}  # lists whose items may be replaced, likewise
        self.growing: dict[Any, Growing] = {}

    def trace(self) -> None:
        tx, output = self.tx, self.tx.output
        with output.shape_env.ignore_fresh_unbacked_symbols():
            step = output.shape_env.create_unbacked_symint()
        output.shape_env.constrain_symbol_range(step.node.expr, 0, torch.iinfo(torch.int32).max)
        counter = SymNodeVariable.create(tx, output.create_proxy("call_function", int, (), {}), step)
        loop, state = OpenLoop(step.node.expr), self._unseen_state()
        self.open_loops.append(loop)
        self._enter()
        with self._own_scope():
            self._run(self.items.item(tx, counter))
        self.open_loops.pop()
        if state != self._unseen_state() or not all(
            _lies_as(x, layout) for x, _, layout in loop.seen.values()
        ):
            raise NotALoopError("the body changes Python's state, or a tensor's layout")
        added = list(_after(first := counter.as_proxy().node))
        written = {
            storage_id(tensor) for tensor, version, _ in loop.seen.values() if tensor._version != version
        }
        self._leave(Pass(added, first, self.items.count.as_proxy(), written, {}, [], []))

    def _enter(self) -> None:
        for name in self.assigned:
            if (value := self._get(name)) is not None:
                is_live = self._is_live(name, self.start + 1)
                self._set(name, _mapped(value, self._carry, {}) if is_live else Opaque(self.sites))
                self.carried |= {name: self._get(name)} if is_live else {}
        following = zip(self.code, self.code[1:], strict=False)
        appended = {load.argval for load, use in following if use.argval in ("append", "insert")}
        assigns_items = any(instruction.opname == "STORE_SUBSCR" for instruction in self.code)
        for name in self._names("LOAD_"):
            value = None if name in self.assigned else self._get(name)
            if value is not None and name in appended:
                self._grow(value.realize())
            elif (
                value is not None
                and assigns_items
                and _is_a_list(value)
                and value.realize() not in self.changed
            ):
                items = value.realize().items
                items[:] = self.changed[value.realize()] = [_mapped(item, self._carry, {}) for item in items]
        if any(instruction.opname == "LIST_APPEND" for instruction in self.code) and self.tx.stack[:-1]:
            self._grow(self.tx.stack[-2])  # a comprehension's

    def _grow(self, variable: Any) -> None:
        if isinstance(items := sequence_of(variable), Items) and items.is_list and items.rows is not None:
            before = [(items.rows, True)]
        elif _is_a_list(variable) and type(variable.mutation_type) is ValueMutationNew:
            before = [(item, False) for item in variable.items]
        else:
            return
        if variable.mutation_type.scope == current_scope_id():
            self.growing[variable] = Growing(self.open_loops[-1], before, self._carry)
            Opaque.take_over(variable, self.sites, self.growing[variable])

    def _carry(self, value: VariableTracker) -> VariableTracker:
        if not _is_a_tensor(value):
            return value
        given = _node(value).meta.get("grapharg")
        if value in self.tx.output.side_effects.store_attr_mutations or (
            given and _has_attributes(given.example)
        ):
            raise NotALoopError("a variable starts with attributes of its own")
        return emit(self.tx, torch.clone, value)

    @contextmanager
    def _own_scope(self) -> Iterator[None]:
        """Within it, Dynamo refuses changes to all objects but new ones and these."""
        cells = (
            self.tx.symbolic_locals[name] for name in self.assigned if name in self.tx.f_code.co_cellvars
        )
        kinds = {id(kind): kind for kind in (variable.mutation_type for variable in (*cells, *self.changed))}
        scopes = [kind.scope for kind in kinds.values()]
        if any(scope < current_scope_id() for scope in scopes) and len(self.open_loops) > 1:
            raise NotALoopError("a loop in a loop changes a list or a cell from outside both")
        with enter_new_scope():
            for kind in kinds.values():
                kind.scope = current_scope_id()
            yield
        for kind, scope in zip(kinds.values(), scopes, strict=True):
            kind.scope = scope

    def _run(self, item: VariableTracker) -> None:
        tx, depth = self.tx, len(self.tx.stack)
        iterator = tx.stack[-1]
        tx.push(item)
        while tx.instruction_pointer != self.start:
            if not tx.step() or len(tx.stack) < depth or tx.stack[depth - 1] is not iterator:
                raise NotALoopError("the body leaves the loop")
        tx.current_instruction, tx.instruction_pointer = self.head, self.start + 1

    def _unseen_state(self) -> Any:
        """What a body could change without Dynamo taking it for a side effect."""
        output, positions = self.tx.output, list[Any]()
        others = {name: value for name, value in self.tx.symbolic_locals.items() if name not in self.assigned}
        reachable = [
            others,
            [*output.side_effects.store_attr_mutations.values()],
            [*output.side_effects.id_to_variable.values()],
        ]
        VariableTracker.visit(partial(_note_position, positions), reachable)
        identities = {name: id(value) for name, value in others.items()}
        return identities, positions, len(output.random_calls), iterators.suspended_generators(output)

    def _leave(self, traced: Pass) -> None:
        pairs = [pair for name, start in self.carried.items() for pair in _pairs(start, self._get(name))]
        for variable, items in self.changed.items():
            pairs += _pairs(TupleVariable(items), TupleVariable(variable.items))
        if any(len(growing.appended) != 1 for growing in self.growing.values()):
            raise NotALoopError("a list does not get one item in each step")
        pairs += (
            (growing.previous, growing.appended[0]) for growing in self.growing.values() if growing.previous
        )
        live = [name for name in self.assigned if self._get(name) and self._is_live(name, self.end)]
        kept = [_node(leaf) for name in live for leaf in _leaves(self._get(name)) if _is_a_tensor(leaf)]
        stacked = [_node(growing.appended[0]) for growing in self.growing.values()]
        carries = {_node(start): _node(end) for start, end in pairs}
        extraction = Extraction(
            self.tx, self.sites, replace(traced, carries=carries, kept=kept, stacked=stacked)
        )
        lasts, stacks = extraction.run()
        final, containers = partial(self._final, lasts), dict[Any, Any]()
        for name in filter(self._get, self.assigned):
            self._set(
                name, _mapped(self._get(name), final, containers) if name in live else Opaque(self.sites)
            )
        for variable in self.changed:
            variable.items[:] = [_mapped(item, final, containers) for item in variable.items]
        for (variable, growing), stack in zip(self.growing.items(), stacks, strict=True):
            parts = [*growing.before, (stack, True)]
            if growing.is_prepended:
                parts = [(emit(self.tx, torch.flip, stack, (0,)), True), *growing.before]
            variable.sequence = list_of(self.tx, self.sites, parts)

    def _final(self, lasts: dict[Node, Any], leaf: Any) -> VariableTracker:
        """After the loop, what refers to a node of its body can no longer be used."""
        if _is_a_tensor(leaf) and _node(leaf) in lasts:
            return lasts[_node(leaf)]
        if value_of(leaf) is not None and not leaf.is_python_constant():
            return Opaque(self.sites) if _node(leaf)._erased else leaf
        is_older = type(leaf) is not Opaque and (leaf.source or _is_a_literal(leaf))
        return leaf if is_older else Opaque(self.sites)

    def _names(self, *kinds: str) -> list[str]:
        uses = (instruction for instruction in self.code if _is_on_a_variable(instruction))
        return list(dict.fromkeys(use.argval for use in uses if use.opname.startswith(kinds)))

    def _is_live(self, name: str, start: int) -> bool:
        """Whether it may be read from there on. An error only costs time, as dead variables become opaque."""
        waiting, visited = [start], set()
        while waiting:
            if (at := waiting.pop()) not in visited:
                visited.add(at)
                instruction = self.tx.instructions[at]
                if _is_on_a_variable(instruction) and instruction.argval == name:
                    if instruction.opname.startswith("LOAD_") and instruction.opname != "LOAD_FAST_AND_CLEAR":
                        return True
                    continue
                waiting += [self.tx.indexof[instruction.target]] if instruction.target else []
                waiting += [] if instruction.opcode in TERMINAL_OPCODES else [at + 1]
        return False

    def _get(self, name: str) -> Any:
        variable = self.tx.symbolic_locals.get(name)
        if name not in (*self.tx.f_code.co_cellvars, *self.tx.f_code.co_freevars) or variable is None:
            return variable
        effects = self.tx.output.side_effects
        is_bound = (
            effects.has_pending_mutation_of_attr(variable, "cell_contents") or variable.pre_existing_contents
        )
        return effects.load_cell(variable) if is_bound else None

    def _set(self, name: str, value: VariableTracker) -> None:
        if name in self.tx.f_code.co_freevars:
            raise NotALoopError("the body assigns to a `nonlocal` variable")
        if name in self.tx.f_code.co_cellvars:
            self.tx.output.side_effects.store_cell(self.tx.symbolic_locals[name], value)
        else:
            self.tx.symbolic_locals[name] = value


def _is_on_a_variable(instruction: Any) -> bool:
    return any(kind in instruction.opname for kind in ("_FAST", "_DEREF", "_CLOSURE"))


def _is_a_tensor(variable: Any) -> bool:
    return isinstance(value_of(variable), torch.Tensor)


def _is_a_list(variable: Any) -> bool:
    return type(variable.realize()) is ListVariable and variable.realize().mutation_type is not None


def _is_a_literal(variable: Any) -> bool:
    return type(variable).__name__ == "ConstantVariable"


def _node(variable: Any) -> Node:
    if value_of(variable) is None or variable.is_python_constant():
        raise NotALoopError("a list gets an item that is no tensor")
    return variable.as_proxy().node


def _has_attributes(tensor: torch.Tensor) -> bool:
    return any(not name.startswith("_") for name in vars(tensor))


def _lies_as(tensor: torch.Tensor, layout: tuple[Any, ...]) -> bool:
    now = (*tensor.shape, *tensor.stride())
    return len(now) == len(layout) and all(
        statically_known_true(a == b) for a, b in zip(now, layout, strict=True)
    )


def _note_position(positions: list[Any], variable: Any) -> None:
    """Dynamo's iterators over ranges and dictionaries move without telling it."""
    if "Iterator" in type(variable).__name__:
        fields = vars(variable).values()
        positions += (
            x if type(x) is int else length_hint(x) for x in fields if isinstance(x, int | Iterator)
        )


def _after(node: Node) -> Iterator[Node]:
    while (node := node.next).op != "root":
        if node.op != "placeholder":
            yield node


def _items(variable: Any) -> Sequence[Any] | None:
    return variable.items if type(variable) in (ListVariable, TupleVariable) else None


def _leaves(variable: Any) -> Iterator[Any]:
    if (items := _items(variable := variable.realize())) is None:
        yield variable
    for item in items or ():
        yield from _leaves(item)


def _mapped(variable: Any, change: Callable[[Any], Any], containers: dict[Any, Any]) -> Any:
    """Copies lists and tuples, each once."""
    if (items := _items(variable := variable.realize())) is None:
        return change(variable)
    if variable not in containers:
        changed = [_mapped(item, change, containers) for item in items]
        containers[variable] = type(variable)(changed, mutation_type=ValueMutationNew())
    return containers[variable]


def _pairs(start: Any, end: Any) -> Iterator[tuple[Any, Any]]:
    """The tensors of a variable at the start and at the end of a step. All else in it must stay as it is."""
    start, end = start.realize(), end and end.realize()
    if (items := _items(start)) is not None and type(start) is type(end) and len(items) == len(end.items):
        yield from (pair for parts in zip(items, end.items, strict=True) for pair in _pairs(*parts))
    elif _is_a_tensor(start) and end and _is_a_tensor(end):
        yield start, end
    elif start is not end and not (
        _is_a_literal(start) and _is_a_literal(end) and repr(start.value) == repr(end.value)
    ):
        raise NotALoopError("a variable that is no tensor changes")
