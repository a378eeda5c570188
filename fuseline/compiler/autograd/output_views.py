"""The outputs that are views, and what each is a view of.

AOTAutograd makes each of them anew from the tensor that owns the memory. For `hidden[:, 0]`, autograd must
instead see a view of `hidden`, if the caller gets that too, and also if that is itself a view.
"""

import copy
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter
from typing import Any

from torch import Tensor
from torch._functorch._aot_autograd.functional_utils import gen_alias_from_base
from torch._functorch._aot_autograd.schemas import OutputType
from torch.fx import GraphModule, Node

from fuseline.compiler.autograd import aliasing
from fuseline.compiler.patches.python.nodes import tensor_of

Base = tuple[str, int]  # an "input" or a "result", by its position


@dataclass(frozen=True)
class View:
    result: int  # its own position among the results
    steps: Any  # the ops that make it from its base, or None if they have symbolic sizes
    parent: int | None = None  # the nearest other view that it was made from
    last_steps: Any = None  # the ops that make it from that

    def made(self, base: Tensor, parent: Tensor | None, example: Tensor) -> Tensor:
        """With symbolic sizes it is made by its strides, which say nothing of `conj` or `view_as_real`."""
        if parent is None or base.is_complex() or parent.is_complex():
            return gen_alias_from_base(base, example, True, self.steps, replay_views=True)
        return gen_alias_from_base(parent, example, True, self.last_steps, replay_views=True)


def parents(captured: GraphModule) -> dict[int, int]:
    """For each output that is a view of other outputs, the nearest of those."""
    outputs: Any = captured.graph.output_node().args[0]
    places: dict[int, int] = {}  # an op in place gives its operand, so tensors count and not nodes
    for at, node in enumerate(outputs):
        if isinstance(node, Node) and getattr(tensor_of(node), "requires_grad", False):
            places.setdefault(id(tensor_of(node)), at)
    found = {}
    for at in places.values():
        behind = (places.get(id(tensor_of(base)), at) for _, base in aliasing.views_behind(outputs[at]))
        if (parent := next((place for place in behind if place != at), None)) is not None:
            found[at] = parent
    return found


def by_base(
    effects: Any, parents: Mapping[int, int], used: Collection[int], with_tangents: Collection[int]
) -> dict[Base, list[View]]:
    """The views that are `used` inside the graph or are made from each other. Each follows its parent."""
    first, infos = effects.num_mutated_inp_runtime_indices, effects.output_info
    bases = {at: _base(effects, info, with_tangents) for at, info in enumerate(infos) if info.requires_grad}
    links = {at: parent for at, parent in parents.items() if bases.get(at) and bases[at] == bases.get(parent)}
    wanted = {*(result - first for result in used), *links, *links.values()}
    order = TopologicalSorter({at: [links[at]] if at in links else [] for at in sorted(wanted)})
    found: dict[Base, list[View]] = {}
    for at in order.static_order():
        if base := bases.get(at):
            view = View(first + at, infos[at].view_meta_sequence)
            if (parent := links.get(at)) is not None:
                last_steps = _after(infos[parent].view_meta_sequence, view.steps)
                view = replace(view, parent=first + parent, last_steps=last_steps)
            found.setdefault(base, []).append(view)
    return found


def correct_detached(effects: Any) -> None:
    """For `x.T, x.T.detach()` AOTAutograd would make the second from the first, and transpose it again."""
    for at, info in enumerate(effects.output_info):
        if (
            info.output_type is OutputType.alias_of_intermediate_base_is_user_output
            and not info.requires_grad
        ):
            effects.output_info[at] = replace(info, view_meta_sequence=None)


def remade(run: Callable[..., Any], views: Mapping[Base, list[View]], first: int, *inputs: Any) -> list[Any]:
    """Runs a graph that has no backward pass, so that only the views of its inputs have gradients."""
    results: list[Any] = [None] * first + list(run(*inputs))
    for (_, position), family in views.items():
        for view in family:
            parent = None if view.parent is None else results[view.parent]
            results[view.result] = view.made(inputs[position], parent, results[view.result])
    return results[first:]


def _base(effects: Any, info: Any, with_tangents: Collection[int]) -> Base | None:
    written = list(effects.mutated_inp_runtime_indices)
    if info.output_type is OutputType.alias_of_input:
        if effects.input_info[info.base_idx].mutates_metadata:
            return None
        if info.base_idx not in written:
            return "input", info.base_idx
        result = written.index(info.base_idx)
    elif info.output_type is OutputType.alias_of_intermediate_base_is_user_output:
        result = len(written) + info.base_idx
    elif info.output_type.name.startswith("alias_of_intermediate"):
        result = len(written) + len(effects.output_info) + info.base_idx
    else:
        return None
    return ("result", result) if result in with_tangents else None


def _after(earlier: Any, steps: Any) -> Any:
    """The steps that follow the earlier ones. A view shares the very objects that stand for its parent's."""
    if not (earlier and steps and all(map(operator.is_, earlier.sequence, steps.sequence))):
        return None
    rest = copy.copy(steps)
    rest.sequence = steps.sequence[len(earlier.sequence) :]
    return rest
