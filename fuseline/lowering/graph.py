"""Lowers an ATen FX graph to stages, node by node.

before:  y = aten.add(aten.t(x), 1)
after:   y[i0, i1] = x[i1, i0] + 1

Every buffer is laid out as eager would lay it out. So a view needs no rule of its own: its sizes,
strides and offset say which element of its base each of its elements is.
"""

import copy
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer, View, contiguous, coordinates, nesting_order
from fuseline.ir.index import make_axes
from fuseline.ir.origin import Origin, merged_origins
from fuseline.ir.scalar_ops import DTYPES
from fuseline.ir.stages import Call, Define, Graph, Scatter, Signature, Stage, Variable, references
from fuseline.ir.values import Const, Load, Value, cast, const, load
from fuseline.lowering.builder import Builder, CannotLower, Definition, Scattered, Tensor, is_free
from fuseline.lowering.data_sizes import DataSizes
from fuseline.lowering.rules import find_rule
from fuseline.lowering.rules.random import SEEDS
from fuseline.lowering.rules.requirements import VALIDATE
from fuseline.lowering.scalars import with_constants
from fuseline.lowering.symbols import Symbols
from fuseline.plan.complex_views import COMPLEX_VIEWS
from fuseline.runtime.memoized import MEMOIZED
from fuseline.target import Target

aten = torch.ops.aten

DEVICE_TYPES = ("cpu", "cuda")
_Sizes = tuple[sizes.Size, ...]

_CHECKED_WHILE_TRACING = (aten._assert_tensor_metadata.default,)


def has_rule(op: Any) -> bool:
    return _is_view(op) or op in _CHECKED_WHILE_TRACING or find_rule(op) is not None


def lower(graph: fx.Graph, constants: Mapping[str, Any], target: Target, frozen: Iterable[int] = ()) -> Graph:
    """`frozen` gives the positions of the inputs that are the same in every call."""
    return _Lowering(constants, target).run(graph, frozen)


def attributes_of(module: fx.GraphModule) -> dict[str, Any]:
    """The constants and the subgraphs that a graph names."""
    paths = (str(node.target) for node in module.graph.find_nodes(op="get_attr"))
    return {path: operator.attrgetter(path)(module) for path in paths}


def view_of(base: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    """As a node, it says that `view` lies in `base`, so kernels need none of the views between the two."""
    return view


def buffer_names(node: fx.Node) -> list[str]:
    """What may hold a node's value. No pass may give one of these names to other elements."""
    if node.target is not operator.getitem or not isinstance(whole := node.args[0], fx.Node):
        return [_name(node)]
    return [_name(node), _part_name(whole, node.args[1])]


@dataclass(frozen=True)
class _Lowered:
    """A tensor of the FX graph, both as kernels read it and as PyTorch sees it."""

    tensor: Tensor
    view: View
    base: Tensor | None  # the elements of view.buffer; None if PyTorch wrote it
    origins: tuple[Origin, ...] = ()  # ops that live on only inside `tensor`


class _Lowering:
    def __init__(self, attributes: Mapping[str, Any], target: Target) -> None:
        self.attributes, self.target = attributes, target
        self.symbols = Symbols()
        self.data_sizes = DataSizes(self.symbols)
        self.known: dict[fx.Node, Any] = {}
        self.inputs: list[Buffer | Variable] = []
        self.constants: dict[str, Any] = {}
        self.stages: list[Stage] = []
        self.mutations: list[Scatter | Call] = []  # the writes of inputs, which come last
        self.defined: dict[Definition, Buffer] = {}
        self.overwritten: set[str] = set()  # the inputs that the graph writes
        self.viewed_by_pytorch: set[str] = set()

    def run(self, graph: fx.Graph, frozen: Iterable[int]) -> Graph:
        for node in graph.find_nodes(op="placeholder"):
            self.symbols.bind(_name(node), node.meta.get("val"))
        for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
            self.overwritten.add(_name(node.all_input_nodes[0]))
        if self.symbols.are_symbolic:
            self._settle_extents(graph)
        for node in graph.find_nodes(op="placeholder"):
            self.inputs.append(self._bind_result(node, node.meta.get("val")))
        self._lower_nodes(graph)
        outputs = self._for_pytorch(tuple(graph.output_node().args[0]))  # type: ignore[arg-type]
        weights = frozenset(
            weight.name for weight in map(self.inputs.__getitem__, frozen) if _is_static(weight)
        )
        signature = Signature(
            tuple(self.inputs),
            outputs,
            self.symbols.formulas,
            self.constants,
            weights,
            self.symbols.assumptions,
        )
        return Graph(signature, (*self.stages, *map(self._safe, self.mutations)))

    def _lower_nodes(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            if node.op == "get_attr":
                self.constants[_name(node)] = self.attributes[node.target]
                self._bind_result(node, self.attributes[node.target])
            elif node.op not in ("placeholder", "output"):
                self._lower_call(node)

    def _lower_subgraph(self, module: fx.GraphModule, builder: Builder, *operands: Any) -> list[Any]:
        """See `Subgraph`. Its nodes get names of their own, as one subgraph may be lowered many times."""
        graph, prefix = copy.deepcopy(module.graph), builder.fresh_name().removeprefix("t_")
        inner = _Lowering(attributes_of(module), self.target)
        inner.symbols, inner.constants = self.symbols, self.constants
        inner.data_sizes = DataSizes(self.symbols, can_measure=False)
        inner.defined = builder.defined | builder.newly_defined
        for node in graph.nodes:
            node.name = f"{prefix}_{node.name}"
            if _mutates(node) or "as_strided" in str(node.target):
                raise CannotLower("its body depends on where its operands lie")
        for node, operand in zip(graph.find_nodes(op="placeholder"), operands, strict=True):
            is_tensor = isinstance(operand, Tensor)
            inner.known[node] = inner._passed(node, operand, builder.origins[-1:]) if is_tensor else operand
        inner._lower_nodes(graph)
        builder.stages += inner.stages
        results = map_arg(graph.output_node().args[0], inner.known.__getitem__)
        results = results if isinstance(results, list | tuple) else [results]
        return [result.tensor if isinstance(result, _Lowered) else result for result in results]

    def _passed(self, placeholder: fx.Node, operand: Tensor, origins: tuple[Origin, ...]) -> _Lowered:
        """A copy of the operand in the layout that its subgraph was traced with. Inlining removes it."""
        example = placeholder.meta["val"]
        shape, strides = self._layout(example)
        distinct = tuple(1 if stride == 0 else extent for extent, stride in zip(shape, strides, strict=True))
        if 0 not in shape and nesting_order(distinct, strides) is None:
            raise CannotLower("an operand's elements may overlap")
        buffer = Buffer(_name(placeholder), example.dtype, distinct, strides, example.device)
        base, view = Tensor.of(buffer), View(buffer, shape, strides)
        value = cast(operand.at(base.axes), buffer.dtype)
        self.stages.append(Define(buffer, base.axes, value, origins))
        return _Lowered(_elements(view, base), view, base)

    def _settle_extents(self, graph: fx.Graph) -> None:
        """Guards on what rules assume of symbolic shapes, before any size is spelled."""
        modules = (module for module in self.attributes.values() if isinstance(module, fx.GraphModule))
        graphs: list[Any] = [graph, *(part.graph for module in modules for part in module.modules())]
        values = tree_leaves([node.meta.get("val") for part in graphs for node in part.nodes])
        tensors = (value for value in values if isinstance(value, torch.Tensor) and not self._obstacle(value))
        extents: list[Any] = [extent for tensor in tensors for extent in tensor.shape]
        for extent in {
            extent.node.expr: extent for extent in extents if not isinstance(extent, int)
        }.values():
            self.symbols.settle_extent(extent)

    def _safe(self, mutation: Scatter | Call) -> Scatter | Call:
        """Leaves the overwriting of an input to PyTorch if we cannot tell who shares its elements."""
        if isinstance(mutation, Call) or 0 in mutation.base.shape:
            return mutation
        if (
            mutation.base.name not in self.viewed_by_pytorch
            and nesting_order(mutation.base.shape, mutation.base.strides) is not None
        ):
            return mutation
        staged = next(
            stage.buffer
            for stage in self.stages
            if isinstance(stage, Define) and stage.name == f"{mutation.name}_new"
        )
        args, reason = (View.of(mutation.base), View.of(staged)), "the input's elements may be shared"
        return Call(
            Variable(mutation.name), aten.copy_.default, args, {}, mutation.origins[-1], reason, mutates=True
        )

    def _lower_call(self, node: fx.Node) -> None:
        example = node.meta.get("val")
        if isinstance(example, torch.SymInt | int) and self.symbols.are_known([example]):
            self.known[node] = self.symbols.size(example)
        elif node.target is operator.getitem and isinstance(parts := self.known[node.args[0]], list):  # type: ignore[index]
            self.known[node] = parts[node.args[1]]  # type: ignore[index]
        elif node.target is view_of:
            self.known[node] = self._view(node, node.meta["val"])
        elif node.target not in _CHECKED_WHILE_TRACING and not self.data_sizes.checks(node):
            self.data_sizes.meet(node)
            try:
                self._compile(node, example)
            except CannotLower as refusal:
                self._leave_to_pytorch(node, example, str(refusal))

    def _compile(self, node: fx.Node, example: Any) -> None:
        if node.meta.get("denied"):
            raise CannotLower(node.meta["denied"])
        if node.meta.get("declined"):
            raise CannotLower("its lowering declined this call")
        if not has_rule(node.target) and node.target is not aten.copy_.default:
            raise CannotLower("it has no lowering")
        is_many = isinstance(example, list | tuple)
        examples = list(example) if is_many else [example]
        for tensor in [*examples, *(operand.meta.get("val") for operand in node.all_input_nodes)]:
            if isinstance(tensor, torch.Tensor) and (obstacle := self._obstacle(tensor)):
                raise CannotLower(obstacle)
        if any(tensor.dim() or tensor.device.type != "cpu" for tensor in _on_other_devices(node)):
            raise CannotLower("its tensors are on different devices")
        if node.target is aten.copy_.default:
            results = [self._overwrite(node)]
        elif _is_view(node.target) and examples[0].dtype == node.all_input_nodes[0].meta["val"].dtype:
            results = [self._view(node, piece) for piece in examples]
        else:
            results = self._apply_rule(node, examples)
        self.known[node] = results if is_many else results[0]

    def _view(self, node: fx.Node, example: torch.Tensor) -> _Lowered:
        operand = node.all_input_nodes[0]
        source: _Lowered = self.known[operand]
        start = self.symbols.stride(example.storage_offset())
        offset = source.view.offset + start - self.symbols.stride(operand.meta["val"].storage_offset())
        is_absolute = node.target is aten.as_strided.default and (*node.args, None)[3] is not None
        if is_absolute and source.view.buffer in self.inputs:
            offset = start - self.symbols.storage_offset(source.view.buffer.name)
        view = View(source.view.buffer, *self._layout(example), sizes.normal(offset))
        return _Lowered(_elements(view, source.base), view, source.base, source.origins)

    def _apply_rule(self, node: fx.Node, examples: list[Any]) -> Any:
        rule = find_rule(node.target)
        if rule is None:
            raise CannotLower("it has no lowering")
        is_many = isinstance(node.meta.get("val"), list | tuple)
        names = [_part_name(node, at) for at in range(len(examples))] if is_many else [_name(node)]
        buffers = list(map(partial(self._own_buffer, node), names, examples))
        builder = self._builder(node, buffers)
        if all(buffer is None or 0 in buffer.shape for buffer in buffers) and not self.symbols.unmeasured:
            results: Any = [None] * len(buffers)
        else:
            args, kwargs = map_arg(with_constants(node), partial(self._for_rule, builder))
            results = rule(builder, *args, **kwargs)
            results = results if isinstance(results, tuple) else (results,)
        lowered = [
            buffer and _finish(builder, buffer, result)
            for buffer, result in zip(buffers, results, strict=True)
        ]
        self.data_sizes.commit(builder)
        self.stages += builder.stages
        self.defined |= builder.newly_defined
        return lowered

    def _overwrite(self, node: fx.Node) -> _Lowered:
        """The mutation of an input. The new elements get a stage, which fusion removes where that is safe."""
        destination, source = (self.known[operand] for operand in node.args[:2])  # type: ignore[index]
        buffer: Buffer = destination.view.buffer
        if buffer not in self.inputs or destination.view != View.of(buffer) or _on_other_devices(node):
            raise CannotLower("it is not a plain overwrite of an input")
        axes = make_axes("i", buffer.shape)
        position = tuple(axis.index for axis in axes)
        origins = self._builder(node, []).origins
        staged = contiguous(f"{_name(node)}_new", buffer.dtype, buffer.shape, buffer.device)
        self.stages.append(Define(staged, axes, cast(source.tensor.at(axes), buffer.dtype), origins))
        written = buffer.renamed(_name(node))
        self.mutations.append(Scatter(written, buffer, axes, position, load(staged, position), None, origins))
        return replace(destination, tensor=Tensor(axes, load(staged, position)))

    def _leave_to_pytorch(self, node: fx.Node, example: Any, reason: str) -> None:
        if node.target is aten.view_copy.dtype and _origin(node).op == str(aten.view.dtype):
            node.target = aten.view.dtype  # the copy was only worth it inside a kernel
        mutates = _mutates(node)
        is_aten = getattr(node.target, "namespace", None) == "aten"
        if mutates and node.all_input_nodes[0].op != "placeholder":
            raise NotImplementedError(f"{node.target} changes an intermediate result in place")
        handled = [example, *(operand.meta.get("val") for operand in node.all_input_nodes)]
        is_transfer = node.target is aten._to_copy.default and bool(_on_other_devices(node))
        is_transfer |= getattr(node.target, "namespace", None) == "_c10d_functional"  # between processes
        is_float_argument = isinstance(example, torch.SymFloat) and example.node.hint is not None
        computes_nothing = (
            node.target in (operator.getitem, SEEDS, VALIDATE, MEMOIZED, *COMPLEX_VIEWS)
            or (node.target is aten.view.dtype and not node.meta.get("denied"))
            or (_is_view(node.target) and any(map(_is_complex, handled)) and not node.meta.get("denied"))
            or is_transfer
            or is_float_argument
            or all(map(_is_scalar, handled))
        )
        sees_storage = not is_aten or mutates or _is_view(node.target) or "as_strided" in str(node.target)
        args, kwargs = self._for_pytorch((node.args, node.kwargs), only_read=not sees_storage)
        if _is_view(node.target) and "as_strided" not in str(node.target):
            args = (self._apart_from_writes(node, args[0]), *args[1:])
        if _is_view(node.target):
            self.viewed_by_pytorch.update(references(args))
        measures = self.data_sizes.read_off(_name(node), node)
        call = Call(
            self._bind_result(node, example),
            node.target,  # type: ignore[arg-type]
            args,
            kwargs,
            _origin(node),
            None if computes_nothing else reason,
            denied=bool(node.meta.get("denied")),
            has_effects=measures or _has_effects(node),
            mutates=mutates,
            measures=measures,
        )
        (self.mutations if mutates else self.stages).append(call)

    def _apart_from_writes(self, node: fx.Node, view: Any) -> Any:
        """Copies a view of an input that will be overwritten, as kernels cannot tell who reads an alias."""
        if not isinstance(view, View) or view.buffer.name not in self.overwritten:
            return view
        if nesting_order(view.shape, view.strides) is None:
            return view
        old = Buffer(f"{_name(node)}_old", view.buffer.dtype, view.shape, view.strides, view.buffer.device)
        elements = _elements(view, None)
        self.stages.append(Define(old, elements.axes, elements.value, (_origin(node),)))
        return View.of(old)

    def _bind_result(self, node: fx.Node, example: Any) -> Buffer | Variable:
        """Records something that PyTorch or the caller provides."""
        if isinstance(example, torch.Tensor) and not self._obstacle(example):
            layout = self._layout(example, is_written=_name(node) in self.overwritten)
            view = View.of(Buffer(_name(node), example.dtype, *layout, example.device))
            self.known[node] = _Lowered(_elements(view, None), view, None)
            return view.buffer
        is_size = isinstance(example, torch.SymInt) and self.symbols.are_known([example])
        self.known[node] = self.symbols.size(example) if is_size else Variable(_name(node))
        return Variable(_name(node))

    def _obstacle(self, example: torch.Tensor) -> str | None:
        """Why kernels cannot use this tensor."""
        if example.device.type not in DEVICE_TYPES:
            return f"there is no back end for {example.device.type} tensors"
        if example.dtype not in DTYPES:
            return f"{example.dtype} is not supported"
        if example.layout != torch.strided or example.is_nested or example.is_neg():
            return "only plain strided tensors are supported"
        if not self.symbols.are_known([*example.shape, *example.stride(), example.storage_offset()]):
            return "a shape depends on data"
        return None

    def _layout(self, example: torch.Tensor, *, is_written: bool = False) -> tuple[_Sizes, _Sizes]:
        shape = tuple(map(self.symbols.size, example.shape))
        if is_written:
            return shape, self.symbols.nested_strides(example)
        return shape, tuple(map(self.symbols.stride, example.stride()))

    def _own_buffer(self, node: fx.Node, name: str, example: Any) -> Buffer | None:
        if example is None:
            return None
        if not isinstance(example, torch.Tensor):
            raise CannotLower("its result is not a tensor")
        buffer = Buffer(name, example.dtype, *self._layout(example, is_written=True), example.device)
        if 0 in buffer.shape or nesting_order(buffer.shape, buffer.strides) is not None:
            return buffer
        if any(_is_view(user.target) or find_rule(user.target) is None for user in node.users):
            raise CannotLower("its result's elements may overlap")
        return contiguous(name, buffer.dtype, buffer.shape, buffer.device)  # nothing depends on its strides

    def _builder(self, node: fx.Node, buffers: list[Buffer | None]) -> Builder:
        operands = (self.known[source] for source in node.all_input_nodes)
        origins = merged_origins(
            *(operand.origins for operand in operands if isinstance(operand, _Lowered)), (_origin(node),)
        )
        examples = map_arg(node.args, lambda operand: operand.meta.get("val"))
        is_written_back = any(
            user.target is aten.copy_.default and user.args[0] is node.args[0]
            for user in node.users
            if node.args
        )
        return Builder(
            _name(node),
            self.target,
            origins,
            buffers,
            examples,
            self.symbols.at_most,
            self.defined,
            is_written_back,
            counts=dict(self.data_sizes.counts),
        )

    def _for_rule(self, builder: Builder, node: fx.Node) -> Any:
        known = self.known[node]
        condition: Any = node.meta.get("val")
        if node.op == "get_attr" and isinstance(module := self.attributes[str(node.target)], fx.GraphModule):
            return partial(self._lower_subgraph, module)
        if type(node.meta.get("val")) is torch.SymBool and self.symbols.are_known([condition]):
            return self.symbols.size(condition)
        if not isinstance(known, _Lowered):
            return known
        if known.view.buffer.device != builder.device and not isinstance(known.tensor.value, Const):
            return Tensor((), builder.fetched(torch.Tensor.to, known.view, known.tensor.dtype))
        return known.tensor

    def _for_pytorch(self, arguments: Any, *, only_read: bool = False) -> Any:
        def seen(known: Any) -> Any:
            if isinstance(known, list):
                return [seen(part) for part in known]
            if not isinstance(known, _Lowered):
                return known
            return _without_copy(known) if only_read else known.view

        return map_arg(arguments, lambda node: seen(self.known[node]))


def _without_copy(lowered: _Lowered) -> View:
    """The view, but of the original if its buffer only repeats another of the same layout."""
    view, base = lowered.view, lowered.base
    if (
        base is not None
        and isinstance(base.value, Load)
        and base.value.position == tuple(axis.index for axis in base.axes)
    ):
        original = base.value.buffer
        if original.renamed(view.buffer.name) is view.buffer:
            return replace(view, buffer=original)
    return view


def _finish(builder: Builder, buffer: Buffer, result: Value | Tensor | Scattered | None) -> _Lowered:
    """Gives a rule's result its stage. A value is over the result's axes; a tensor may lack its 1s."""
    axes = make_axes("i", buffer.shape)
    if result is None or 0 in buffer.shape:
        value = builder.define(buffer, axes, const(0, buffer.dtype))
    elif isinstance(result, Tensor) and result == Tensor.of(buffer):  # a loop or a branch has written it
        return _Lowered(result, View.of(buffer), result)
    elif isinstance(result, Scattered):
        value = builder.scatter(buffer, result)
    else:
        if isinstance(result, Tensor):
            squeezed = Tensor(tuple(axis for axis in result.axes if axis.extent != 1), result.value)
            result = squeezed.at([axis for axis in axes if axis.extent != 1])
        elif others := tuple(result.axes.difference(axes)):  # tracing may respell an operand's s as s**2 // s
            named = {axis.name: axis for axis in axes}
            result = Tensor(others, result).at([named[axis.name] for axis in others])
        value = builder.define(buffer, axes, cast(result, buffer.dtype))
    is_forwarded = all(isinstance(stage, Define) and is_free(stage.value) for stage in builder.stages)
    tensor = Tensor(axes, value)
    return _Lowered(tensor, View.of(buffer), tensor, builder.origins if is_forwarded else ())


def _elements(view: View, base: Tensor | None) -> Tensor:
    axes, buffer = make_axes("i", view.shape), view.buffer
    if 0 in view.shape or 0 in buffer.shape:
        return Tensor(axes, const(0, buffer.dtype))
    address = view.address([axis.index for axis in axes])
    if base is None:  # its elements may overlap, so it is read by address
        return Tensor(axes, load(buffer.flat, [address]))
    return Tensor(axes, base.at(coordinates(address, buffer.shape, buffer.strides)))


def _is_static(given: Buffer | Variable) -> bool:
    return isinstance(given, Buffer) and not sizes.symbols(given.shape + given.strides)


def _is_view(op: Any) -> bool:
    is_aten = getattr(op, "namespace", None) == "aten"
    return is_aten and (op.is_view or op.overloadpacket in (aten._unsafe_view, aten.unsafe_split))


def _on_other_devices(node: fx.Node) -> list[torch.Tensor]:
    """The operands that are not where the result is."""
    example = node.meta.get("val")
    result = next(iter(example), None) if isinstance(example, list | tuple) else example
    if not isinstance(result, torch.Tensor):
        return []
    operands = (source.meta.get("val") for source in node.all_input_nodes)
    return [
        operand
        for operand in operands
        if isinstance(operand, torch.Tensor) and operand.device != result.device
    ]


def _is_scalar(example: Any) -> bool:
    return example is None or isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


def _mutates(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and schema.is_mutable


def _is_complex(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.is_complex()


def _has_effects(node: fx.Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    is_a_check = node.meta.get("val") is None and node.target is not operator.getitem
    return is_random or is_a_check or node.is_impure()


def _name(node: fx.Node) -> str:
    """A name that no symbol, keyword or helper of the generated code has."""
    return f"t_{node.name}"


def _part_name(node: fx.Node, position: Any) -> str:
    return f"{_name(node)}_out{position}"


def _origin(node: fx.Node) -> Origin:
    return node.meta.get("origin") or Origin(str(node.target), site=node.name)
