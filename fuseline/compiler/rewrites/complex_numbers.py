"""Turns arithmetic on complex tensors into arithmetic on their real and imaginary parts.

    before:  y = abs(z * w)
    after:   a, b, c, d = pairs(z)[..., 0], pairs(z)[..., 1], pairs(w)[..., 0], pairs(w)[..., 1]
             y = hypot(a * c - b * d, a * d + b * c)

What remains of complex type is views, and the ops that have no formula. A result's parts are also laid out as
pairs, and viewed as complex. That costs nothing unless PyTorch, the caller or a view needs it.
"""

import operator
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from fuseline.compiler.rewrites import splicing
from fuseline.compiler.rewrites.complex_formulas import FORMULAS, NUMBERS, PARTWISE, POWERS, REAL, Parts
from fuseline.compiler.rewrites.editing import Editor, named_arguments
from fuseline.compiler.rewrites.tracing import fake_mode_of
from fuseline.lowering.graph import DEVICE_TYPES, view_of
from fuseline.plan.complex_views import as_complex, as_pairs

aten = torch.ops.aten

_SUMS = (aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)


def split_complex_numbers(module: GraphModule) -> None:
    """Rewrites the graph in place. Its nodes must have origins."""
    splitter = _Splitter(module)
    for node in list(module.graph.nodes):
        if not isinstance(node.target, OpOverload) or node.meta.get("denied"):
            continue
        if node.target is aten.view_as_real.default and _is_plain(_value(node)):
            anchored = splitter.anchored(node)
            node.replace_all_uses_with(anchored, lambda user: user.target is not view_of)
        elif node.target is aten.clone.default and _value(node.all_input_nodes[0]).is_neg():
            _negate(node)
        elif formula := _formula(node):
            splitter.split(node, formula)


class _Splitter:
    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self.parts: dict[Node, Parts] = {}
        self.pairs: dict[Node, Node] = {}  # the real tensor that has a complex one's memory
        self.traces: dict[Hashable, GraphModule] = {}

    def anchored(self, view: Node) -> Node:
        """A `view_as_real`, as a view of a real tensor."""
        root = _root(view.all_input_nodes[0])
        if root.target is aten.view_as_complex.default and not root.meta.get("denied"):
            self.pairs[root] = root.all_input_nodes[0]
        elif root not in self.pairs:
            self.pairs[root] = _inserted(view, as_pairs, _stored(Editor(view), root), _traced_pairs(root))
        return Editor(view, view.next)(view_of, self.pairs[root], view)

    def split(self, node: Node, formula: Callable[..., Any]) -> None:
        def taken_apart(operand: Node) -> Node | Parts:
            return self._parts_of(operand, node) if _is_complex(_value(operand)) else operand

        if is_in_pairs := self._sums_memory(node):
            pairs = self.anchored(Editor(node)(aten.view_as_real.default, node.all_input_nodes[0]))
            formula = partial(_summed_in_pairs, node.target.overloadpacket)  # type: ignore[union-attr]
            arguments: Any = (pairs, *node.args[1:]), node.kwargs
        else:
            arguments = map_arg((node.args, node.kwargs), taken_apart)
        with node.graph.inserting_before(node):
            call = node.graph.call_function(node.target, *arguments)  # type: ignore[arg-type]
            call.meta = dict(node.meta)
        signature = splicing.signature_of(call), is_in_pairs
        if signature not in self.traces:
            self.traces[signature] = splicing.trace_call(call, formula)
        results = splicing.inlined(self.module, call, self.traces[signature])
        node.graph.erase_node(call)
        if _is_complex(_value(node)):
            real, imag, pairs = results
            pairs.meta["val"] = _traced_pairs(node)
            whole = _inserted(node, as_complex, pairs, _value(node))
            self.parts[whole], self.pairs[whole] = Parts(real, imag), pairs
        else:
            whole = _inserted(node, aten.clone.default, results, _value(node))
        node.replace_all_uses_with(whole)
        node.graph.erase_node(node)

    def _sums_memory(self, node: Node) -> bool:
        """Numbers that lie in memory are summed in one pass, where each part would take its own."""
        if node.target not in _SUMS:
            return False
        operand = node.all_input_nodes[0]
        value, is_computed = _value(operand), _root(operand).target is as_complex
        return value.dtype == _value(node).dtype and value.dim() > 0 and not (value.is_conj() or is_computed)

    def _parts_of(self, tensor: Node, user: Node) -> Parts:
        if tensor not in self.parts:
            edit = Editor(user)
            pairs = self.anchored(edit(aten.view_as_real.default, _stored(edit, tensor)))
            real, imag = (edit(aten.select.int, pairs, -1, at) for at in (0, 1))
            self.parts[tensor] = Parts(
                real, edit(aten.neg.default, imag) if _value(tensor).is_conj() else imag
            )
        return self.parts[tensor]


def _formula(node: Node) -> Callable[..., Any] | None:
    """A function of the node's arguments, with `Parts` for each complex tensor."""
    op: Any = node.target
    values = tree_leaves([_value(node), *map(_value, node.all_input_nodes)])
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not any(map(_is_complex, tensors)) or not all(map(_is_plain, tensors)) or op._schema.is_mutable:
        return None
    if node.meta.get("unbacked_bindings"):  # each part would get a size of its own
        return None
    result, given, packet = tensors[0], named_arguments(node), op.overloadpacket
    if (
        result.is_conj()
        or given.get("rounding_mode")
        or any(x.device != result.device and x.dim() for x in tensors)
    ):
        return None
    if packet in PARTWISE | REAL:
        is_cast = packet in (aten._to_copy, aten.copy) and result.dtype != torch.bool
        if not (result.is_complex() or is_cast) or op is aten.view_copy.dtype:
            return None
        return partial(_applied, op, partial(_partwise, op), result, result.dtype.to_real())
    if (formula := FORMULAS.get(packet)) is None:
        return None
    if op is aten.pow.Tensor_Scalar and (power := POWERS.get(given["exponent"])):
        formula = lambda z, _: power(z)  # noqa: E731
    widest = result.dtype if result.dtype != torch.bool else max((x.dtype for x in tensors), key=_precision)
    return partial(_applied, op, formula, result, torch.promote_types(widest.to_real(), torch.float32))


def _applied(
    op: OpOverload,
    formula: Callable[..., Any],
    result: Tensor,
    dtype: torch.dtype,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Computes in `dtype`. Of a complex result it gives the two parts, and their pairs."""

    def promoted(number: Any) -> Any:
        if isinstance(number, list):
            return list(map(promoted, number))
        if isinstance(number, Tensor):
            number = Parts(number, torch.zeros_like(number))
        if isinstance(number, Parts):
            return Parts(*(part.to(dtype) for part in number))
        parts = Parts(number.real, number.imag) if isinstance(number, complex) else Parts(number, 0)
        if op.overloadpacket in PARTWISE:
            return parts
        return Parts(*(torch.scalar_tensor(part, dtype=dtype, device=result.device) for part in parts))

    schema = op._schema.arguments
    numbers = {given.name for given in schema if given.name in NUMBERS and "int" not in str(given.type)}
    args = tuple(promoted(x) if given.name in numbers else x for given, x in zip(schema, args, strict=False))
    kwargs = {name: promoted(x) if name in numbers else x for name, x in kwargs.items()}
    kwargs |= {"dtype": dtype} if "dtype" in kwargs else {}
    computed = formula(*args, **kwargs)
    if not result.is_complex():
        return (computed.real if isinstance(computed, Parts) else computed).to(result.dtype)
    real, imag = (part.to(result.dtype.to_real()) for part in torch.broadcast_tensors(*computed))
    return (
        real,
        imag,
        torch.where(torch.arange(2, device=result.device) < 1, real[..., None], imag[..., None]),
    )


def _partwise(op: OpOverload, /, *args: Any, **kwargs: Any) -> Parts:
    def computed(at: int) -> Tensor:
        def part(argument: Any) -> Any:
            if isinstance(argument, list):
                return list(map(part, argument))
            return argument[at] if isinstance(argument, Parts) else argument

        return op(*map(part, args), **{name: part(argument) for name, argument in kwargs.items()})

    real = computed(0)
    return Parts(real, torch.zeros_like(real) if op.overloadpacket in REAL else computed(1))


def _summed_in_pairs(
    reduce: Callable[..., Tensor], pairs: Tensor, dim: Any = None, keepdim: bool = False, **_: Any
) -> tuple[Tensor, ...]:
    rank = pairs.dim() - 1
    total = reduce(pairs, [axis % rank for axis in dim or range(rank)], keepdim)
    return total[..., 0], total[..., 1], total.clone()


def _negate(copy: Node) -> None:
    """The imaginary part of a conjugate is negated lazily, by the copy that comes before any use of it."""
    root = view = copy.all_input_nodes[0]
    while _value(root).is_neg() and (viewed := _viewed(root)):
        root = viewed
    if not _value(root).is_neg():
        edit = Editor(copy)
        stored = edit(view_of, root, edit(aten._neg_view.default, view))
        copy.target, copy.args, copy.kwargs = aten.neg.default, (stored,), {}


def _inserted(place: Node, function: Callable[..., Tensor], operand: Node, value: Tensor) -> Node:
    with place.graph.inserting_before(place):
        call = place.graph.call_function(function, (operand,))
    call.meta = {"val": value, "origin": place.meta["origin"]}
    return call


def _stored(edit: Editor, tensor: Node) -> Node:
    """The numbers that lie in the tensor's memory."""
    return edit(aten._conj.default, tensor) if _value(tensor).is_conj() else tensor


def _traced_pairs(node: Node) -> Tensor:
    with fake_mode_of([tensor := _value(node)]):
        return torch.view_as_real(tensor._conj() if tensor.is_conj() else tensor)


def _root(node: Node) -> Node:
    while viewed := _viewed(node):
        node = viewed
    return node


def _viewed(node: Node) -> Node | None:
    """The tensor of the same type that a node views. The offset of `as_strided` is not relative to that."""
    view = node.all_input_nodes[0] if node.target is operator.getitem else node
    is_view = getattr(view.target, "is_view", False) or view.target is aten._unsafe_view.default
    if not is_view or view.target is aten.as_strided.default or view.meta.get("denied"):
        return None
    operand = view.args[0]  # a gradient's formula may conjugate a number
    return operand if isinstance(operand, Node) and _value(operand).dtype == _value(node).dtype else None


def _value(node: Node) -> Any:
    return node.meta.get("val")


def _is_complex(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_complex()


def _is_plain(tensor: Tensor) -> bool:
    return tensor.device.type in DEVICE_TYPES and tensor.layout == torch.strided and not tensor.is_neg()


def _precision(dtype: torch.dtype) -> int:
    return dtype.to_real().itemsize if dtype.is_complex or dtype.is_floating_point else 0
