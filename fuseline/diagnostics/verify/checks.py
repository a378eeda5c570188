"""Adds calls to a schedule that check each kernel as soon as it has run.

A buffer that is named after an ATen node holds that node's value. PyTorch computes it from the values that
earlier kernels stored, so that errors do not add up and the first wrong kernel is the one that is named.
Other buffers, such as partial sums and packed weights, are checked through the kernels that read them.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fuseline.diagnostics.verify import mismatch
from fuseline.diagnostics.verify.reference import Segment, distance
from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer
from fuseline.ir.control import Control, controls, leaves, windows
from fuseline.ir.kernels import Kernel, Schedule, Storage
from fuseline.ir.origin import Origin
from fuseline.ir.stages import Call, Graph, Variable
from fuseline.lowering.graph import buffer_names
from fuseline.target import Target

_KNOWN = Variable("verified")  # during a call, the value of each ATen node that has been computed

Known = dict[fx.Node, Any]


class Verifier:
    """Create it before the graph is decomposed, so that the reference is PyTorch's own kernel for each op."""

    def __init__(self, module: fx.GraphModule, target: Target, to_program: mismatch.ToProgram) -> None:
        self._module, self._launch = module, partial(mismatch.Launch, target, to_program)
        self._is_fast = target.precision == "fast"
        self._originals: dict[fx.Node, fx.Node] = {}
        fx.Graph().graph_copy(module.graph, self._originals)
        self._constants = {
            copy: operator.attrgetter(str(node.target))(module)
            for node, copy in self._originals.items()
            if node.op == "get_attr"
        }

    def watch(self, stages: Graph, schedule: Schedule) -> Schedule:
        """Gives a schedule of the same kernels, with checks between them and a tensor for each buffer."""
        nodes, inputs = self._nodes(), [buffer.name for buffer in schedule.signature.inputs]
        given = {name: nodes[name] for name in inputs if name in nodes}
        writes = {node.args[0]: node for node in self._originals.values() if _mutates(node)}
        start = partial(_start, self._constants, list(given.values()), frozenset(writes))
        steps: list[Kernel | Call] = [_call(_KNOWN.name, start, *map(Variable, given))]

        results = nodes | {name: writes[node] for name, node in given.items() if node in writes}
        checked = [step for step in schedule.steps if isinstance(step, Kernel | Control)]
        last_writer = {name: step for step in checked for name in _written(step)}
        filled = set(inputs)
        for step in schedule.steps:
            if isinstance(step, Call) and not isinstance(step, Control):
                steps.append(step)
                if step.name in nodes and not getattr(step.function, "is_view", False):
                    adopt = partial(_adopt, nodes[step.name])
                    steps.append(_call(f"adopted_{step.name}", adopt, _KNOWN, Variable(step.name)))
                continue
            done = [name for name in _written(step) if name in results and last_writer[name] is step]
            check = _Check(
                step,
                {name: results[name] for name in done},
                self._launch,
                stages.signature.frozen,
                self._is_fast,
            )
            steps += check.around(filled.intersection(_written(step)))
            filled.update(_written(step))
        return replace(schedule, steps=tuple(steps), storage=_as_tensors(stages, schedule))

    def _nodes(self) -> dict[str, fx.Node]:
        """The original nodes, by buffer name. A decomposed node is found by its example value."""
        by_example = {id(node.meta["val"]): node for node in self._originals.values() if _has_example(node)}
        nodes: dict[str, fx.Node] = {}
        for node in self._module.graph.nodes:
            if original := self._originals.get(node) or by_example.get(id(node.meta.get("val"))):
                nodes |= dict.fromkeys(buffer_names(node), original)
        return {name: node for name, node in nodes.items() if not _is_unspecified(node)}


@dataclass(frozen=True, eq=False)
class _Check:
    kernel: Kernel | Control  # a loop or a branch is checked as a whole
    results: Mapping[str, fx.Node]  # the arguments that are final once it has run
    launch: Callable[[Kernel, Sequence[Any]], mismatch.Launch]
    frozen: frozenset[str]
    is_fast: bool  # whether its products may round their operands

    def around(self, overwritten: set[str]) -> Iterator[Kernel | Call]:
        if not self.results:
            yield self.kernel
            return
        first = next(iter(self.results))
        if isinstance(self.kernel, Control):
            yield self.kernel
            yield _call(
                f"checked_{first}", self, _KNOWN, {name: Variable(name) for name in self.results}, {}, ()
            )
            return
        yield (
            before := _call(
                f"before_{first}", _copies, {name: Variable(name) for name in sorted(overwritten)}
            )
        )
        yield self.kernel
        arguments = {name: Variable(name) for name in self.kernel.arguments}
        symbols = list(map(sizes.symbol, self.kernel.body.symbols))
        yield _call(f"checked_{first}", self, _KNOWN, arguments, before.result, symbols)

    @torch.no_grad()
    def __call__(
        self, known: Known, arguments: dict[str, Tensor], before: dict[str, Tensor], symbols: Sequence[int]
    ) -> None:
        with torch._C._DisableAutocast():
            segment = Segment.leading_to(list(self.results.values()), known)
            expected, actual = segment.evaluate(), [arguments[name] for name in self.results]
            gaps = list(map(distance, actual, expected))
            for allowed in segment.allowances(expected, self.is_fast):
                if not (wrong := [at for at, gap in enumerate(gaps) if (gap > allowed[at]).any()]):
                    break
            else:
                at = wrong[0]
                if isinstance(self.kernel, Control):
                    finding = mismatch.Finding(at, expected[at], allowed[at])
                    raise mismatch.report_control(self.kernel.origin, finding, actual[at])
                position = self.kernel.arguments.index(list(self.results)[at])
                launch = self.launch(self.kernel, [*(arguments | before).values(), *symbols])
                finding = mismatch.Finding(position, expected[at], allowed[at])
                segment = Segment.leading_to([segment.results[at]], known)
                raise mismatch.report(launch, finding, actual[at], segment, bool(self.frozen))
            # Later views rely on PyTorch's layout.
            for node, ours, theirs in zip(segment.results, actual, expected, strict=True):
                known[node] = (
                    ours if ours.stride() == theirs.stride() else torch.empty_like(theirs).copy_(ours)
                )


def _start(constants: Known, inputs: Sequence[fx.Node], written: frozenset[Any], *values: Any) -> Known:
    """Each input that lies where the graph will write is copied, as the reference needs its old elements."""
    known = constants | dict(zip(inputs, values, strict=True))
    tensors = {
        node: value for node, value in known.items() if isinstance(value, Tensor) and _has_memory(value)
    }
    changing = {tensors[node].untyped_storage().data_ptr() for node in written if node in tensors}
    moving = (node for node, tensor in tensors.items() if tensor.untyped_storage().data_ptr() in changing)
    return known | _copies({node: known[node] for node in moving})


def _has_memory(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def _copies(tensors: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
    """Copies the tensors with their strides and offsets."""
    return {
        key: x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
        for key, x in tensors.items()
    }


def _adopt(node: fx.Node, known: Known, value: Any) -> None:
    """Takes a result of PyTorch's as the reference. Its op may have effects, so it must not run twice."""
    known[node] = value


def _call(name: str, function: Callable[..., Any], *args: Any) -> Call:
    return Call(Variable(name), function, args, {}, Origin("verify"), has_effects=True)


def _written(kernel: Kernel | Control) -> list[str]:
    if isinstance(kernel, Control):
        return list(kernel.results)
    pairs = zip(kernel.arguments, kernel.body.parameters, strict=True)
    return [
        name for name, buffer in pairs if buffer in kernel.body.written and buffer not in kernel.body.private
    ]


def _as_tensors(stages: Graph, schedule: Schedule) -> Storage:
    """Makes each buffer a tensor, with its stage's layout, or flat if it has no stage."""
    tensors: dict[str, Buffer] = {}
    for kernel in (step for step in leaves(schedule.steps) if isinstance(step, Kernel)):
        pairs = zip(kernel.arguments, kernel.body.parameters, strict=True)
        tensors |= {name: buffer.renamed(name) for name, buffer in pairs if buffer in kernel.body.written}
    for name in (*(given.name for given in schedule.signature.inputs), *windows(schedule.steps)):
        tensors.pop(name, None)
    laid_out = {stage.name: stage.buffer for stage in leaves(stages.stages) if not isinstance(stage, Call)}
    tensors = {name: laid_out.get(name, flat) for name, flat in tensors.items()}
    tensors |= {name: result for step in controls(schedule.steps) for name, result in step.results.items()}
    return Storage({**schedule.storage.tensors, **tensors}, {}, ())


def _mutates(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _is_unspecified(node: fx.Node) -> bool:
    """Eager fills the extra results of `embedding_bag`, which serve its gradient, only in some modes.

    Of attention's two statistics of a row, only the sum is specified.
    """
    is_later_result = node.target is operator.getitem and bool(node.args[1])
    op = str(node.all_input_nodes[0].target) if is_later_result else ""
    return "embedding_bag" in op or op == "fuseline.attention.default"


def _has_example(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)
