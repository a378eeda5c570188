"""Traces each kind of layer of an inference graph into ATen ops once, and copies that trace for the others.

before:  embed, layer, layer, layer, head       as Dynamo captured them
traced:  embed, layer, head                     each by AOTAutograd, as a graph of its own
after:   one ATen graph of all five, which fuses across layers as if it had been traced whole

Two pieces share a trace only if they make the same calls on operands of the same metadata. The modules only
suggest where to cut. A graph whose pieces affect each other, except by their results, is traced whole.
"""

import operator
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._functorch._aot_autograd.schemas import MutationType
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from fuseline.compiler import logs
from fuseline.compiler.rewrites import origins
from fuseline.runtime.tensor_memory import storage_id

PIECE_COST = 8  # AOTAutograd takes as long to start on a graph as to trace so many calls
MOST_WORK = 0.75  # as a share of a whole trace, which is still needed if the pieces prove inseparable

_COPY = torch.ops.aten.copy_.default
# These give no value. Any other such call may change a setting that would outlast its piece unnoticed.
_WITHOUT_VALUE = (
    *(operator.setitem, torch._C._set_grad_enabled, torch._C._log_api_usage_once),
    *(torch.amp._enter_autocast, torch.amp._exit_autocast),
)

Piece = Sequence[Node]


class _InseparableError(Exception):
    """The graph must be traced whole."""


@dataclass(frozen=True)
class Traced:
    module: GraphModule
    mutated: tuple[int, ...]  # the positions of the inputs that it writes


def trace(captured: GraphModule, example_inputs: Sequence[Any]) -> Traced | None:
    """Gives an ATen graph that needs none of AOTAutograd's wrappers, or None if it must be traced whole.

    The graph must have a key in the graph cache, which shows that its text says all that it does.
    """
    values = map(_example, captured.graph.nodes)
    if torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in values):
        return None
    calls = [node for node in captured.graph.nodes if node.op.startswith("call") and _is_needed(node)]
    pieces = _pieces(calls)
    distinct = {_outline(piece): len(piece) for piece in pieces}
    if sum(distinct.values()) + PIECE_COST * len(distinct) > MOST_WORK * len(calls):
        return None
    try:
        return _Assembly(captured, example_inputs).of(pieces)
    except Exception as error:  # if the fault is the graph's own, the whole trace raises it again
        logs.logger("timing").info("the graph is traced whole, because %s", error)
        return None


def _is_needed(node: Node) -> bool:
    """Dynamo leaves sizes that nothing uses in the first layer that computes them, but not in the others."""
    return bool(node.users) or not isinstance(_example(node), torch.SymInt)


def _pieces(calls: Sequence[Node]) -> list[Piece]:
    """Cuts out the outermost calls of modules that repeat. What lies between two of them is one piece."""
    layers = _layers(calls, 0)
    pieces = [list(piece) for _, piece in groupby(calls, layers.get)]
    # Dynamo computes a size such as a cache's new length once, which would set the first layer apart.
    for piece in pieces[1:]:
        for node in [node for node in piece if _is_size_of_inputs(node) and node.users.keys() - piece]:
            piece.remove(node)
            pieces[0].append(node)
    return [piece for piece in pieces if piece]


def _is_size_of_inputs(node: Node) -> bool:
    operands = node.all_input_nodes
    are_sizes = all(isinstance(_example(each), torch.SymInt) for each in (node, *operands))
    return are_sizes and all(operand.op == "placeholder" for operand in operands)


def _layers(calls: Sequence[Node], depth: int) -> dict[Node, Node]:
    """For each node in a layer that repeats, the first node of that layer."""
    runs: list[tuple[str | None, list[Node]]] = []
    for node in calls:
        stack = list(node.meta.get("nn_module_stack") or ())
        module = stack[depth] if depth < len(stack) else None
        # Dynamo adds arithmetic on sizes afterwards, with no record of a module.
        if not runs or (module != runs[-1][0] and (stack or isinstance(_example(node), torch.Tensor))):
            runs.append((module, []))
        runs[-1][1].append(node)
    modules = [(_outline(run), run) for module, run in runs if module and len(run) > PIECE_COST]
    counts = Counter(outline for outline, _ in modules)
    layers: dict[Node, Node] = {}
    for outline, run in modules:
        layers |= dict.fromkeys(run, run[0]) if counts[outline] > 1 else _layers(run, depth + 1)
    return layers


def _outline(piece: Piece) -> Hashable:
    """Pieces with the same outline probably share a trace."""
    values = ((node.target, _example(node)) for node in piece)
    return tuple((target, _sizes(x.shape)) for target, x in values if isinstance(x, torch.Tensor))


@dataclass(frozen=True)
class _Template:
    """The trace of a piece."""

    module: GraphModule
    written: tuple[int, ...]  # positions among its inputs
    positions: dict[str, int]  # of each of the piece's calls, by its site


class _Assembly:
    """Builds the ATen graph piece by piece. Each is traced on the fake values that the earlier ones gave."""

    def __init__(self, captured: GraphModule, example_inputs: Sequence[Any]) -> None:
        self.graph, self.constants = Graph(), dict[str, Any]()
        self.inputs, self.output = captured.graph.find_nodes(op="placeholder"), captured.graph.output_node()
        self.known: dict[Node, Any] = {}  # what each of Dynamo's nodes has become
        self.examples: dict[Node, Any] = {}  # for each input of the ATen graph
        for at, (node, example) in enumerate(zip(self.inputs, example_inputs, strict=True)):
            new = self.known[node] = self.graph.placeholder(f"arg{at}_1")
            new.meta["val"], self.examples[new] = _example(node), example
        self.templates: dict[Hashable, _Template] = {}
        self.written: dict[int | None, Node] = {}  # the inputs that were written so far, by storage

    def of(self, pieces: Sequence[Piece]) -> Traced:
        storages = {storage_id(_example(node)) for node in self.inputs} - {None}
        if any(storage_id(_example(node)) in storages for node in self.output.all_input_nodes):
            raise _InseparableError("a result shares memory with an input")
        for node in (node for piece in pieces for node in piece):
            if not _has_value(node) and node.target not in _WITHOUT_VALUE:
                raise _InseparableError(f"{node.name} may change a setting")
        for piece in pieces:
            self._add(piece)
        mutated = tuple(at for at, node in enumerate(self.inputs) if node in self.written.values())
        output = self.graph.output(map_arg(self.output.args[0], self.known.__getitem__))
        for at in mutated:  # as in a graph that was traced whole, the writes come last
            for user in [user for user in self.known[self.inputs[at]].users if user.target is _COPY]:
                output.prepend(user)
        module = _LazyGraphModule(self.constants, self.graph)  # its Python is written only if it ever runs
        module.graph.eliminate_dead_code()
        return Traced(module, mutated)

    def _add(self, piece: Piece) -> None:
        members = set(piece)
        read = list(dict.fromkeys(x for node in piece for x in node.all_input_nodes if x not in members))
        users = ((node, filter(_is_needed, node.users)) for node in piece)
        results = [node for node, needing in users if not members.issuperset(needing)]
        if not all(isinstance(_example(node), torch.Tensor | torch.SymInt | int) for node in results):
            raise _InseparableError("a layer passes on what is neither a tensor nor a size")
        if any(storage_id(_example(node)) in self.written for node in read):
            raise _InseparableError("a layer reads what an earlier one writes")
        operands = [value for value in dict.fromkeys(map(self.known.get, read)) if isinstance(value, Node)]
        key = self._key(piece, operands, results)
        if key not in self.templates:
            self.templates[key] = self._traced(piece, operands, results)
        template = self.templates[key]
        for at in template.written:
            self._note_write(operands[at], read)
        self.known.update(zip(results, self._copied(template, piece, operands), strict=True))

    def _key(self, piece: Piece, operands: Sequence[Node], results: Sequence[Node]) -> Hashable:
        names = {node: _Name(at) for at, node in enumerate((*operands, *piece))}

        def name(node: Node) -> Any:
            value = self.known.get(node, node)
            return names[value] if isinstance(value, Node) else value

        # `repr` tells 1 from 1.0 and True, and 0.0 from -0.0.
        calls = ((node.op, node.target, repr(map_arg((node.args, node.kwargs), name))) for node in piece)
        return *calls, tuple(map(name, results)), tuple(_metadata(node.meta["val"]) for node in operands)

    def _traced(self, piece: Piece, operands: Sequence[Node], results: Sequence[Node]) -> _Template:
        graph = Graph()
        copies = {operand: graph.placeholder(operand.name) for operand in operands}

        def copy_of(node: Node) -> Any:
            value = self.known.get(node, node)
            return copies[value] if isinstance(value, Node) else value

        for node in piece:
            copies[node] = graph.node_copy(node, copy_of)
        graph.output(tuple(map(copy_of, results)))
        module, written = _to_aten(GraphModule({}, graph), list(map(self._stand_in, operands)))
        sites = (origins.call_of(node) for node in piece)
        return _Template(module, written, {call.site: at for at, call in enumerate(sites) if call})

    def _stand_in(self, operand: Node) -> Any:
        """Copies of a node share one fake tensor, so each operand gets an object of its own."""
        value = operand.meta["val"]
        if operand in self.examples:
            return self.examples[operand]
        return value.detach() if isinstance(value, torch.Tensor) else value

    def _note_write(self, operand: Node, read: Sequence[Node]) -> None:
        """A piece may write an input of the graph, such as its cache, that it reads through no other view."""
        source = next(node for node in read if self.known[node] is operand)
        storage = storage_id(_example(source))
        aliases = {self.known[node] for node in read if storage_id(_example(node)) == storage}
        if source.op != "placeholder" or len(aliases) > 1:
            raise _InseparableError("a layer writes a tensor that others may see")
        self.written[storage] = source

    def _copied(self, template: _Template, piece: Piece, operands: Sequence[Node]) -> list[Any]:
        graph = template.module.graph
        copies = dict(zip(graph.find_nodes(op="placeholder"), operands, strict=True))
        for given, operand in copies.items():
            if operand.op == "placeholder":  # Dynamo's fake tensor belongs to another fake mode
                operand.meta["val"] = given.meta["val"]
        for node in graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            copy = copies[node] = self.graph.node_copy(node, copies.__getitem__)
            if call := origins.call_of(node):
                copy.meta["custom"] = piece[template.positions[call.site]].meta["custom"]
            if node.op == "get_attr":
                copy.target = copy.name
                self.constants[copy.name] = operator.attrgetter(node.target)(template.module)
        return list(map_arg(graph.output_node().args[0], copies.__getitem__))  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Name:
    position: int  # among a piece's operands and calls


def _to_aten(piece: GraphModule, operands: Sequence[Any]) -> tuple[GraphModule, tuple[int, ...]]:
    """Gives the piece's ATen graph, and the positions of the inputs that it writes."""
    traces = []

    def keep(module: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        traces.append((module, TracingContext.get().fw_metadata))
        return never_run

    def never_run(*_: Any) -> Any:
        raise _InseparableError("a layer needs gradients")

    never_run._boxed_call = True  # type: ignore[attr-defined]
    aot_module_simplified(
        piece,
        operands,
        fw_compiler=never_run,  # type: ignore[arg-type]
        inference_compiler=keep,  # type: ignore[arg-type]
        keep_inference_input_mutations=True,
    )
    ((module, effects),) = traces
    assert effects is not None
    inputs = [node.meta.get("desc") for node in module.graph.find_nodes(op="placeholder")]
    if inputs != [PlainAOTInput(at) for at in range(len(operands))] or not has_only_writes(effects):
        raise _InseparableError("a layer has effects")
    kinds = (info.mutation_type for info in effects.input_info)
    return module, tuple(at for at, kind in enumerate(kinds) if kind != MutationType.NOT_MUTATED)


def has_only_writes(effects: Any) -> bool:
    """Whether the graph's only effects are writes to its inputs' elements, which the graph makes itself."""
    return (
        effects.num_mutated_inp_runtime_indices == 0
        and not any(info.mutates_metadata for info in effects.input_info)
        and effects.num_intermediate_bases == 0
        and effects.grad_enabled_mutation is None
        and not effects.tokens
        and not effects.is_rng_op_functionalized
    )


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _has_value(node: Node) -> bool:
    value = _example(node)
    kinds = torch.Tensor | torch.SymInt | torch.SymBool | int
    return isinstance(value, kinds) or any(isinstance(leaf, kinds) for leaf in tree_leaves(value))


def _metadata(value: Any) -> Hashable:
    if not isinstance(value, torch.Tensor):
        return _sizes([value])
    layout = _sizes([*value.shape, *value.stride(), value.storage_offset()])
    flags = value.requires_grad, value.is_conj(), value.is_neg(), value.is_inference()
    return value.dtype, value.device, value.layout, layout, flags


def _sizes(numbers: Sequence[int | torch.SymInt]) -> Hashable:
    return tuple(number if isinstance(number, int) else number.node.expr for number in numbers)
