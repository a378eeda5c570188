"""Traces a model with `torch.export` and AOTAutograd, and compiles the graph for each kind of CPU."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo.convert_frame import compile_lock
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._python_dispatch import _disable_current_modes

from fuseline.compiler.autograd import aot
from fuseline.compiler.export.interface import Arguments, Input, flatten_result
from fuseline.compiler.export.shapes import Shape, Shapes, Sizes, extent_of, input_name, shape_at
from fuseline.compiler.options import Options
from fuseline.compiler.patches import catalog
from fuseline.compiler.pipeline import Role
from fuseline.compiler.rewrites import origins
from fuseline.errors import Error, Unsupported
from fuseline.lowering.rules.random import SEEDS
from fuseline.plan import expressions
from fuseline.plan.expressions import Expression, Operation
from fuseline.plan.plan import Call
from fuseline.plan.program import Program, resolved
from fuseline.runtime import host
from fuseline.runtime.saved.trees import Tree
from fuseline.target import Cpu, Target

aten = torch.ops.aten

_OPTIONS = Options(freeze=True)
_CHECKS_OF_SIZES = (aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)


class TracingFailure(Error):
    """`torch.export` cannot trace the model."""


@dataclass
class Variant:
    """A model as it was traced for some of its sizes. Its graph takes weights, then inputs, then symbols."""

    shapes: Shapes
    result: Tree
    weights: list[Tensor]
    graph: fx.GraphModule  # of ATen ops, as it was lowered
    programs: dict[Cpu, Program]
    conditions: list[Expression]  # on the inputs' sizes, under which it is right
    against_ones: frozenset[Expression] = frozenset()  # those that only say that some size is not 1

    @property
    def outputs(self) -> list[Tensor]:
        """As tracing saw them."""
        return [node.meta["val"] for node in self.graph.graph.output_node().all_input_nodes]

    def failed_conditions(self, shapes: Sequence[Shape]) -> frozenset[Expression]:
        inputs = {input_name(at): SimpleNamespace(size=shape.__getitem__) for at, shape in enumerate(shapes)}

        def holds(condition: Expression) -> bool:
            with suppress(ArithmeticError):
                return expressions.evaluate(condition, inputs)
            return False

        return frozenset(condition for condition in self.conditions if not holds(condition))

    def run_in_pytorch(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        """Raises if an op gives another shape than its kernel would, as `squeeze()` does at a size of 1."""
        symbols = self.shapes.symbols.items()
        sizes = {symbol: expressions.evaluate(known.formula, inputs) for symbol, known in symbols}
        return _AsTraced(self.graph, sizes).run(*self.weights, *inputs.values(), *sizes.values())


class _AsTraced(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, sizes: Sizes) -> None:
        super().__init__(graph)
        self._sizes = sizes

    def run_node(self, node: fx.Node) -> Any:
        result, traced = super().run_node(node), node.meta.get("val")
        if isinstance(traced, Tensor) and result.shape != shape_at(traced.shape, self._sizes):
            raise ValueError(f"{node} was traced with another shape")
        return result


class _Flat(nn.Module):
    """The model as a function from tensors to tensors."""

    def __init__(
        self, model: Callable[..., Any], arguments: Arguments, note_result: Callable[[Tree], None]
    ) -> None:
        super().__init__()
        self.model, self.call = model, arguments.call
        self.note_result = note_result  # a function, as torch.export undoes changes to attributes

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        outputs, tree = flatten_result(self.call(self.model, tensors))
        self.note_result(tree)
        return outputs


def trace(
    model: Callable[..., Any],
    arguments: Arguments,
    shapes: Sequence[Shape],
    declared: Sequence[Sequence[Any]],
    cpus: Sequence[Cpu],
) -> Variant:
    """`shapes` are those of the example, and `declared` says which dimensions vary."""
    results: list[Tree] = []
    flat = _Flat(model, arguments, results.append)
    pairs = zip(shapes, arguments.inputs, strict=True)
    target = Target(cpus[0], back_end="cpp")
    with (
        compile_lock,
        torch.no_grad(),
        catalog.applied(catalog.AOT | catalog.EXPORT, options=_OPTIONS, target=target),
    ):
        try:
            examples = tuple(
                torch.empty(shape, dtype=given.example.dtype, device="cpu") for shape, given in pairs
            )
            dynamic_shapes = (
                (
                    tuple(
                        {dim: size for dim, size in enumerate(dims) if size is not None} for dims in declared
                    ),
                )
                if examples
                else None
            )
            exported = torch.export.export(flat, examples, dynamic_shapes=dynamic_shapes, strict=False)
        except Error:
            raise
        except Exception as error:
            raise TracingFailure(f"torch.export cannot trace the model: {error}") from error
        inputs = [
            replace(given, dims=tuple(dims)) for given, dims in zip(arguments.inputs, declared, strict=True)
        ]
        return _compiled(exported, inputs, results[-1], cpus)


def _compiled(exported: Any, inputs: Sequence[Input], result: Tree, cpus: Sequence[Cpu]) -> Variant:
    module, named = exported.graph_module, _weights(exported)
    weights = [weight.detach() for weight in named.values()]
    names = [*named, *(given.name for given in inputs)]
    placeholders = module.graph.find_nodes(op="placeholder")
    fakes = [node.meta["val"] for node in placeholders[len(weights) :]]
    fake_mode: Any = detect_fake_mode([node.meta.get("val") for node in module.graph.nodes])
    if fake_mode is None:
        raise Error("Cannot export a model that neither takes nor returns a tensor.")
    environment = fake_mode.shape_env
    shapes = Shapes(inputs, fakes, environment.var_to_range)
    # A size may occur in the inputs only as a multiple, so each symbol is an input too.
    symbols = [
        environment.create_symintnode(symbol, hint=known.example) for symbol, known in shapes.symbols.items()
    ]
    with module.graph.inserting_before(next(node for node in module.graph.nodes if node.op != "placeholder")):
        for at in range(len(symbols)):
            module.graph.placeholder(f"fuseline_symbol{at}")
    _guard_instead_of_checking(module.graph)
    module.recompile()
    origins.tag_calls(module)
    with fake_mode:  # each on a storage of its own, or tied weights would be merged into one input
        stand_ins = [
            torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype) for weight in weights
        ]
    variant = Variant(
        shapes, result, weights, module, {}, [condition.holds for condition in shapes.conditions()]
    )

    def compile_inference(graph: fx.GraphModule, _: Sequence[Any]) -> Any:
        variant.graph = graph
        for node in graph.graph.find_nodes(op="call_function", target=aten.copy_.default):
            written = names[graph.graph.find_nodes(op="placeholder").index(node.args[0])]
            raise Unsupported(f"Cannot export a model that changes {written}. Is it in training mode?")
        role = Role(frozen=tuple(range(len(weights))), prepares_on=host.target())
        with _disable_current_modes(), no_python_dispatcher(), torch._C._DisableAutocast():
            for cpu in cpus:
                program = aot.program_of(graph, _OPTIONS, Target(cpu, back_end="cpp"), role)
                _refuse_calls(program)
                variant.programs[cpu] = program = _reading_sizes(program, len(weights), shapes)
                variant.conditions += program.plan.assumptions
        return graph.forward

    with tracing(TracingContext(fake_mode)):
        aot_module_simplified(
            module,
            [*stand_ins, *fakes, *symbols],
            fw_compiler=compile_inference,  # type: ignore[arg-type]
            keep_inference_input_mutations=True,
        )
    guards = {shapes.formula(guard): guard for guard in _guards(environment, shapes)}
    # What the declared shapes and the kernels need is never in doubt.
    variant.against_ones = frozenset(held for held in guards if _excludes_one(guards[held])) - {
        *variant.conditions
    }
    variant.conditions = list(dict.fromkeys([*variant.conditions, *guards]))
    return variant


def _guards(environment: Any, shapes: Shapes) -> list[Any]:
    """A symbol that is no size of an input was found equal to one, and has been replaced."""
    others = {old: environment.replace(old) for old in environment.replacements if old not in shapes.symbols}
    return [held for guard in environment.guards if (held := guard.expr.xreplace(others)).free_symbols]


def _excludes_one(guard: Any) -> bool:
    """As PyTorch asks of each size, to tell what is contiguous and what is broadcast."""
    spellings = ("!=", 1), (">", 1), (">=", 2)
    return bool(guard.is_Relational) and any(
        (side.rel_op, side.rhs) in spellings for side in (guard, guard.reversed)
    )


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
        weights[name if name not in weights else f"{name} ({len(weights)})"] = weight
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


def _refuse_calls(program: Program) -> None:
    calls = [step.function for step in program.plan.steps if isinstance(step, Call)]
    if not calls:
        return
    reasons = {fallback.op: fallback.reason for fallback in program.fallbacks}
    for name in calls if not reasons else ():
        is_random = resolved(program.constants[name]) is SEEDS
        reason = "it draws random numbers; is the model in training mode?" if is_random else "it needs Python"
        reasons.setdefault(name.partition("#")[0], reason)
    lines = "".join(f"\n  {op}: {reason}" for op, reason in reasons.items())
    raise Unsupported(f"Cannot export the model, as this would have to run in PyTorch:{lines}")


def _reading_sizes(program: Program, weight_count: int, shapes: Shapes) -> Program:
    """The program with its sizes in terms of the shapes of contiguous inputs, which is all that C passes."""
    plan, reads = program.plan, dict[Expression, Expression]()
    given = [declared.name for declared in plan.inputs[weight_count:]]
    for at, (name, shape) in enumerate(zip(given, shapes.extents, strict=False)):
        extents = [extent_of(at, dim) for dim in range(len(shape))]
        reads[Operation("storage_offset", (name,))] = 0
        for dim, extent in enumerate(extents):
            reads[Operation("size", (name, dim))] = extent
            reads[Operation("stride", (name, dim))] = expressions.product(extents[dim + 1 :])
    for name, symbol in zip(given[len(shapes.extents) :], shapes.symbols.values(), strict=False):
        reads[Operation("value", (name,))] = symbol.formula
    reads |= {Operation("storage_offset", (weight.name,)): 0 for weight in plan.inputs[:weight_count]}
    sizes = {name: expressions.replaced(size, reads) for name, size in plan.sizes.items()}
    assumptions = tuple(expressions.replaced(assumption, reads) for assumption in plan.assumptions)
    return replace(program, plan=replace(plan, sizes=sizes, assumptions=assumptions))
