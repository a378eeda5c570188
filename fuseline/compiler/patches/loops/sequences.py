"""Dynamo's variables for ranges, rows and lists of a symbolic length, and the few things that they can do."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch._dynamo.utils import proxy_args_kwargs
from torch._dynamo.variables import (
    ConstantVariable,
    SliceVariable,
    TensorVariable,
    TupleVariable,
    VariableTracker,
)
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.tensor import SymNodeVariable
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true, sym_eq

from fuseline.compiler.patches.loops.attempts import UNROLLED, Attempt, Sites, retreat, retreats


class Opaque(VariableTracker):
    """A value that only this package understands. If Dynamo looks into it, its loop is unrolled."""

    _nonvar_fields = {"sites", "sequence", *VariableTracker._nonvar_fields}  # noqa: RUF012
    _HARMLESS = (
        frozenset({"realize", "unwrap", "is_realized", "set_name_hint", "set_source_location"})
        | _nonvar_fields
    )

    def __init__(self, sites: Sites, sequence: Any = None) -> None:
        super().__init__(mutation_type=ValueMutationNew())
        self.sites, self.sequence = sites, sequence

    def __getattribute__(self, name: str) -> Any:
        if name in Opaque._HARMLESS or name.startswith("_"):
            return object.__getattribute__(self, name)
        retreat(self.sites, cause=f"Dynamo asks for its {name}")

    @staticmethod
    def take_over(variable: VariableTracker, sites: Sites, sequence: Any) -> None:
        """Changes a list in place, so that all its aliases change too."""
        variable.__class__ = Opaque
        vars(variable).update(sites=sites, sequence=sequence)


@dataclass(frozen=True)
class Items:
    count: VariableTracker
    item: Callable[[Any, VariableTracker], VariableTracker]  # from a tracer and a position
    is_iterator: bool = False
    rows: VariableTracker | None = None  # all the items in one tensor, if they are tensors
    is_list: bool = False  # so its items are no views
    is_peeled: bool = False  # its first item has had a step of its own


def sequence_of(variable: Any) -> Any:
    return variable.sequence if type(variable) is Opaque else None


def apply(tx: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Traces an operator of Python's."""
    return VariableTracker.build(tx, function).call_function(tx, _variables(args), {})


def emit(tx: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Adds one node, which takes variables, proxies or constants."""
    operands = (
        proxy_args_kwargs([arg], {})[0][0] if isinstance(arg, VariableTracker) else arg for arg in args
    )
    return wrap_fx_proxy(tx, tx.output.create_proxy("call_function", function, tuple(operands), {}))


def value_of(variable: Any) -> Any:
    """An integer's or a tensor's example, or else None."""
    if type(variable) is not Opaque and type(variable := variable.realize()) in (
        TensorVariable,
        SymNodeVariable,
    ):
        return variable.as_proxy().node.meta["example_value"]
    return variable.value if type(variable) is ConstantVariable and type(variable.value) is int else None


def is_varying(number: Any) -> bool:
    return isinstance(number, torch.SymInt) and not (
        number.node.expr.is_number or has_free_unbacked_symbols(number)
    )


def are_alike(first: Any, second: Any) -> bool:
    """Whether two tensors can be rows of one."""
    return (
        isinstance(first, torch.Tensor)
        and isinstance(second, torch.Tensor)
        and (first.dtype, first.device, first.dim()) == (second.dtype, second.device, second.dim())
        and statically_known_true(sym_eq(first.shape, second.shape))
    )


def rows_of(tx: Any, tensor: VariableTracker, dim: int = 0) -> Items:
    rows = emit(tx, torch.movedim, tensor, dim, 0) if dim else tensor
    return Items(apply(tx, len, rows), lambda tx, at: emit(tx, torch.select, rows, 0, at), rows=rows)


def list_of(tx: Any, sites: Sites, parts: Sequence[tuple[VariableTracker, bool]]) -> Items:
    """A list of tensors. Each part is one item, or if its flag says so, a stack of them."""
    stacks = [part if is_stack else emit(tx, torch.unsqueeze, part, 0) for part, is_stack in parts]
    examples = list(map(value_of, stacks))
    if not all(
        are_alike(example.new_empty(example.shape[1:]), examples[0].new_empty(examples[0].shape[1:]))
        for example in examples
    ):
        retreat(sites, cause="the items of a list differ in shape or type")
    Attempt.of(tx.output).watch(sites, examples)
    rows = emit(tx, torch.cat, [stack.as_proxy() for stack in stacks]) if len(stacks) > 1 else stacks[0]
    return replace(rows_of(tx, rows), item=partial(_copied_row, sites, rows), is_list=True)


def _copied_row(sites: Sites, rows: VariableTracker, tx: Any, at: VariableTracker) -> VariableTracker:
    row = emit(tx, torch.clone, emit(tx, torch.select, rows, 0, at))
    Attempt.of(tx.output).watch(sites, [value_of(row)])
    return row


def site_if_allowed(tx: Any) -> Sites | None:
    """This instruction, if it may make a sequence."""
    site, output = (tx.f_code, tx.instruction_pointer), tx.output
    has_modes = torch._C._is_any_autocast_enabled() or torch._C._are_functorch_transforms_active()
    is_inside = has_modes or not output.is_root_tracer() or torch.autograd.forward_ad._current_level >= 0
    return None if is_inside or retreats(tx).get(site) == UNROLLED else frozenset({site})


def unbound(tx: Any, tensor: VariableTracker, dim: Any = None) -> Opaque | None:
    """The slices of a tensor, if their number is symbolic."""
    example, along = value_of(tensor), 0 if dim is None else value_of(dim)
    if not (
        isinstance(example, torch.Tensor) and type(along) is int and -example.dim() <= along < example.dim()
    ):
        return None
    sites = site_if_allowed(tx) if is_varying(example.shape[along]) else None
    return Opaque(sites, rows_of(tx, tensor, along)) if sites else None


def _split(tx: Any, tensor: VariableTracker, split_size: VariableTracker, dim: Any = None) -> Opaque | None:
    """Into slices of one."""
    is_one = type(size := value_of(split_size)) is int and size == 1
    if not (slices := is_one and unbound(tx, tensor, dim)):
        return None
    along = value_of(dim) % value_of(tensor).dim() if dim else 0
    slices.sequence = rows_of(tx, emit(tx, torch.unsqueeze, slices.sequence.rows, along + 1))
    return slices


def _chunk(tx: Any, tensor: VariableTracker, chunks: VariableTracker, dim: Any = None) -> Opaque | None:
    example, along, count = value_of(tensor), value_of(dim) if dim else 0, value_of(chunks)
    if not (is_varying(count) and isinstance(example, torch.Tensor) and type(along) is int):
        return None
    is_whole = -example.dim() <= along < example.dim() and statically_known_true(
        count == example.shape[along]
    )
    return _split(tx, tensor, ConstantVariable.create(1), dim) if is_whole else None


def iterated(tx: Any, variable: VariableTracker) -> Opaque | None:
    """An iterator of a symbolic length. It takes the items of one that it is made from."""
    source = variable if type(variable) is Opaque else unbound(tx, variable)
    if source is None:
        return None
    if not isinstance(items := source.sequence, Items):
        retreat(source.sites, cause="a sequence is used again")
    if items.is_list and items.rows is not None:  # its items are only read, or the watch would tell
        items = replace(items, item=rows_of(tx, items.rows).item)
        Attempt.of(tx.output).watch(source.sites, [value_of(items.rows)])
    source.sequence = None if items.is_iterator else source.sequence
    return Opaque(source.sites, Items(items.count, items.item, is_iterator=True))


def _range(tx: Any, *bounds: VariableTracker) -> Opaque | None:
    if not 1 <= len(bounds) <= 3:
        return None
    start, stop, stride = _variables([0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3])
    ends, step = [value_of(start), value_of(stop)], value_of(stride)
    if type(step) is not int or not step or not all(type(end) is int or is_varying(end) for end in ends):
        return None
    if not is_varying(ends[1] - ends[0]) or not (sites := site_if_allowed(tx)):
        return None
    count = apply(tx, operator.sub, *((stop, start) if step > 0 else (start, stop)))
    if abs(step) > 1:
        count = apply(tx, operator.floordiv, apply(tx, operator.add, count, abs(step) - 1), abs(step))
    if not value_of(count) > 0:
        return None
    return Opaque(
        sites, Items(count, lambda tx, at: apply(tx, operator.add, start, apply(tx, operator.mul, at, step)))
    )


def _reversed(tx: Any, sequence: VariableTracker) -> Opaque | None:
    """A tensor flips itself."""
    if not isinstance(given := sequence_of(sequence), Items) or given.is_iterator:
        return None
    iterator: Any = iterated(tx, sequence)
    items, last = iterator.sequence, apply(tx, operator.sub, given.count, 1)
    iterator.sequence = replace(items, item=lambda tx, at: items.item(tx, apply(tx, operator.sub, last, at)))
    return iterator


def _enumerate(tx: Any, sequence: VariableTracker, start: Any = None) -> Opaque | None:
    first = 0 if start is None else value_of(start)
    if type(first) is not int or not (iterator := iterated(tx, sequence)):
        return None
    items = iterator.sequence

    def item(tx: Any, at: VariableTracker) -> VariableTracker:
        return TupleVariable([apply(tx, operator.add, at, first), items.item(tx, at)])

    return Opaque(iterator.sites, replace(items, item=item))


def _zip(tx: Any, *sequences: VariableTracker, strict: Any = None) -> Opaque | None:
    found = [iterated(tx, sequence) for sequence in sequences]
    if not (iterators := list(filter(None, found))):
        return None
    sites, parts = (
        frozenset().union(*(part.sites for part in iterators)),
        [part.sequence for part in iterators],
    )
    if len(parts) < len(found) or not all(value_of(part.count) == value_of(parts[0].count) for part in parts):
        retreat(sites, cause="`zip` gets sequences of other kinds or lengths")
    return Opaque(
        sites, replace(parts[0], item=lambda tx, at: TupleVariable([part.item(tx, at) for part in parts]))
    )


def _length(tx: Any, sequence: VariableTracker) -> VariableTracker | None:
    items = sequence_of(sequence)
    return items.count if isinstance(items, Items) and not items.is_iterator else None


def _subscript(tx: Any, sequence: Any, key: VariableTracker) -> VariableTracker | None:
    items = sequence_of(sequence)
    if not isinstance(items, Items) or items.rows is None:
        return items.last(tx) if hasattr(items, "last") and value_of(key) == -1 else None
    if not isinstance(key, SliceVariable):
        at = value_of(key)
        is_inside = isinstance(at, int | torch.SymInt) and -value_of(items.count) <= at < value_of(
            items.count
        )
        return items.item(tx, key) if is_inside else None
    if not key.is_python_constant():
        return None
    part = key.as_python_constant()
    if part == slice(None, None, -1) and items.is_list:
        rows = emit(tx, torch.flip, items.rows, (0,))
    elif (part.step or 1) > 0:
        rows = emit(tx, operator.getitem, items.rows, part)
    else:
        return None
    return Opaque(
        sequence.sites, list_of(tx, sequence.sites, [(rows, True)]) if items.is_list else rows_of(tx, rows)
    )


def _joined(
    join: Callable[..., Any], tx: Any, tensors: VariableTracker, dim: Any = None, *, axis: Any = None
) -> Any:
    items, along = sequence_of(tensors), value_of(dim or axis) if dim or axis else 0
    if not isinstance(items, Items) or items.rows is None or type(along) is not int:
        return None
    rank = value_of(items.rows).dim() - (join is concatenated)
    is_valid = -rank <= along < rank and value_of(items.count) > 0
    return emit(tx, join, items.rows, along % rank) if is_valid else None


def _sum(tx: Any, tensors: VariableTracker) -> VariableTracker | None:
    items = sequence_of(tensors)
    if not (isinstance(items, Items) and items.rows and value_of(items.rows).is_floating_point()):
        return None
    return emit(tx, torch.sum, items.rows, 0) if value_of(items.count) > 0 else None


def stack(rows: torch.Tensor, dim: int) -> torch.Tensor:
    return rows.movedim(0, dim).clone(memory_format=torch.contiguous_format)


def concatenated(rows: torch.Tensor, dim: int) -> torch.Tensor:
    return rows.movedim(0, dim).flatten(dim, dim + 1).clone(memory_format=torch.contiguous_format)


def _variables(values: Iterable[Any]) -> list[VariableTracker]:
    return [
        value if isinstance(value, VariableTracker) else ConstantVariable.create(value) for value in values
    ]


# Each takes a tracer and the call's arguments. It gives None for those that Dynamo should get.
FUNCTIONS: dict[Any, Callable[..., VariableTracker | None]] = {
    range: _range,
    reversed: _reversed,
    enumerate: _enumerate,
    zip: _zip,
    len: _length,
    operator.getitem: _subscript,
    sum: _sum,
    torch.unbind: unbound,
    torch.split: _split,
    torch.chunk: _chunk,
    torch.stack: partial(_joined, stack),
    **dict.fromkeys((torch.cat, torch.concat), partial(_joined, concatenated)),
}
METHODS: dict[str, Callable[..., VariableTracker | None]] = {
    "unbind": unbound,
    "split": _split,
    "chunk": _chunk,
}  # of tensors
