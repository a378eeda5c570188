"""Traces a model with `torch.export`, and notes under which conditions on its sizes the trace holds."""

import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch._dynamo.convert_frame import compile_lock
from torch._guards import detect_fake_mode
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, has_free_unbacked_symbols
from torch.types import py_sym_types

from fuseline.compiler.export.interface import Arguments, flatten_result
from fuseline.compiler.export.shapes import Shape, Shapes
from fuseline.compiler.options import Options
from fuseline.compiler.patches import catalog
from fuseline.errors import Error, Unsupported
from fuseline.plan.expressions import Expression
from fuseline.runtime import host
from fuseline.runtime.saved.trees import Tree

aten = torch.ops.aten

OPTIONS = Options(freeze=True)
_CHECKS_OF_SIZES = (aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)


class TracingFailure(Error):
    """The model raised an error while it was traced."""


@dataclass(frozen=True)
class Trace:
    """Its graph takes the weights, then the inputs, then the value of each symbol."""

    graph: fx.GraphModule  # of the ops that the model called
    weights: dict[str, Tensor]
    shapes: Shapes
    result: Tree
    fake_mode: Any
    decisions: list[Expression]  # what the model's own code asked about its sizes, and found true

    def guards(self) -> dict[Expression, sympy.Basic]:
        """All that PyTorch has guarded on so far, in this trace or in work on its graph."""
        guards = (guard.expr for guard in self.fake_mode.shape_env.guards)
        return {self.shapes.formula(guard): guard for guard in _over(self.shapes, guards, self.fake_mode)}

    def structure(self, shapes: Shapes) -> list[Any]:
        """Equal for traces that do the same to inputs of these shapes."""
        sizes = self.shapes.in_terms_of(shapes)
        known: dict[fx.Node, Any] = {}
        steps: list[Any] = [self.result, list(self.weights)]
        for graph in (part.graph for part in self.graph.modules() if isinstance(part, fx.GraphModule)):
            for node in graph.nodes:
                if isinstance(value := node.meta.get("val"), py_sym_types):
                    known[node] = sympy.expand(value.node.expr.xreplace(sizes))
                elif _is_whole_slice(node):  # PyTorch leaves these out where it knows the size
                    known[node] = known[node.all_input_nodes[0]]
                elif node.target is not aten._assert_tensor_metadata.default:
                    known[node] = f"%{len(steps)}"
                    op = node.target if node.op == "call_function" else node.op
                    steps.append((op, repr(fx.node.map_arg((node.args, node.kwargs), known.get))))
        return steps

    def does_as(self, other: "Trace", shapes: Shapes) -> bool:
        """A model may also make other constants, which are among the weights."""
        return self.structure(shapes) == other.structure(shapes) and all(
            ours.is_set_to(theirs) or (ours.dtype == theirs.dtype and torch.equal(ours, theirs))
            for ours, theirs in zip(self.weights.values(), other.weights.values(), strict=True)
        )


def _is_whole_slice(node: fx.Node) -> bool:
    return node.target is aten.slice.Tensor and node.args[2:] == (0, sys.maxsize)


class _Flat(nn.Module):
    """The model as a function from tensors to tensors."""

    def __init__(self, model: Any, call: Callable[..., Any], note_result: Callable[[Tree], None]) -> None:
        super().__init__()
        self.model, self.call = model, call
        self.note_result = note_result  # a function, as torch.export undoes changes to attributes

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        outputs, tree = flatten_result(self.call(self.model, tensors))
        self.note_result(tree)
        return outputs


def trace(model: Any, arguments: Arguments, shapes: Sequence[Shape], dims: Sequence[Sequence[Any]]) -> Trace:
    """`dims` says which dimensions vary, as torch.export takes it."""
    results, decisions = list[Tree](), list[tuple[Any, sympy.Basic]]()
    varying = tuple({dim: kind for dim, kind in enumerate(kinds) if kind is not None} for kinds in dims)
    stages = catalog.AOT | catalog.EXPORT
    with (
        compile_lock,
        torch.no_grad(),
        _attributes_restored(model),
        warnings.catch_warnings(),
        catalog.applied(stages, options=OPTIONS, target=host.target(), decisions=decisions),
    ):
        warnings.filterwarnings("ignore", r".*\._flat_weights\[")  # a recurrent layer lists its weights anew
        try:
            pairs = zip(shapes, arguments.inputs, strict=True)
            examples = tuple(
                torch.empty(shape, dtype=given.example.dtype, device="cpu") for shape, given in pairs
            )
            flat = _Flat(model, arguments.call, results.append)
            exported = torch.export.export(
                flat, examples, dynamic_shapes=(varying,) if varying else None, strict=False
            )
        except Error:
            raise
        except Exception as error:
            cause = re.sub(
                r"L\['tensors'\]\[(\d+)\]", lambda found: arguments.inputs[int(found[1])].name, str(error)
            )
            kind = Unsupported if isinstance(error, GuardOnDataDependentSymNode) else TracingFailure
            raise kind(
                f"torch.export cannot trace the model for the shapes {list(shapes)}: {cause}"
            ) from error
    module, weights = exported.graph_module, _weights(exported)
    fake_mode: Any = detect_fake_mode([node.meta.get("val") for node in module.graph.nodes])
    if fake_mode is None:
        raise Error("Cannot export a model that neither takes nor returns a tensor.")
    traced = Shapes(
        node.meta["val"].shape for node in module.graph.find_nodes(op="placeholder")[len(weights) :]
    )
    # A size may occur in the inputs only as a multiple, so each symbol is an input too.
    with module.graph.inserting_before(next(node for node in module.graph.nodes if node.op != "placeholder")):
        for at, (symbol, size) in enumerate(traced.sizes_of(shapes).items()):
            value = fake_mode.shape_env.create_symintnode(symbol, hint=size)
            module.graph.placeholder(f"fuseline_symbol{at}").meta["val"] = value
    _guard_instead_of_checking(module.graph)
    module.recompile()
    own = dict.fromkeys(fact for environment, fact in decisions if environment is fake_mode.shape_env)
    decided = [traced.formula(decision) for decision in _over(traced, own, fake_mode)]
    return Trace(module, weights, traced, results[-1], fake_mode, decided)


@contextmanager
def _attributes_restored(model: Any) -> Iterator[None]:
    """`torch.export` gives attributes their old values back, but keeps those that the model has added."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    names = [set(vars(module)) for module in modules]
    try:
        yield
    finally:
        for module, before in zip(modules, names, strict=True):
            for added in vars(module).keys() - before:
                del vars(module)[added]


def _over(shapes: Shapes, facts: Any, fake_mode: Any) -> list[sympy.Basic]:
    """The facts in terms of the shapes' symbols. Any other was found equal to one of those, and replaced."""
    environment = fake_mode.shape_env
    others = {old: environment.replace(old) for old in environment.replacements if old not in shapes.symbols}
    renamed = (fact.xreplace(others) for fact in facts)
    return [fact for fact in renamed if fact.free_symbols and not has_free_unbacked_symbols(fact)]


def _weights(exported: Any) -> dict[str, Tensor]:
    """The parameters, buffers and constants, in the order in which the graph takes them."""
    tensors, weights = {**exported.state_dict, **exported.constants}, dict[str, Tensor]()
    for spec in exported.graph_signature.input_specs:
        if spec.kind is InputKind.USER_INPUT:
            continue
        name, weight = str(spec.target).removeprefix("model."), tensors[spec.target]
        if type(weight) not in (Tensor, nn.Parameter) or weight.layout != torch.strided:
            raise Unsupported(
                f"Cannot export {name}, a {type(weight).__name__}: weights must be ordinary tensors."
            )
        if not weight.is_cpu:
            raise Error(f"Cannot export {name}, which is on {weight.device}: move the model to the CPU.")
        weights[name if name not in weights else f"{name} ({len(weights)})"] = (
            weight.detach().resolve_conj().resolve_neg()  # kernels read the memory as it is
        )
    return weights


def _guard_instead_of_checking(graph: fx.Graph) -> None:
    """A check of the inputs' sizes becomes a condition of the variant, which is tested before any kernel."""
    for node in [node for node in graph.nodes if node.target in _CHECKS_OF_SIZES]:
        operand = node.args[0].meta["val"] if isinstance(node.args[0], fx.Node) else node.args[0]
        if not has_free_unbacked_symbols(operand) and bool(operand):
            graph.erase_node(node)
    graph.eliminate_dead_code(
        lambda node: node.op != "call_function" or not isinstance(node.meta.get("val"), torch.SymBool | bool)
    )
