"""Splits a joint graph into forward and backward, and decides what is computed again instead of saved.

    before:  y = gelu(x @ w), and the backward pass needs both x @ w and y
    after:   the forward graph saves only x @ w,
             and the backward graph computes y from it again

It starts from what eager would save. A value is dropped from that if a few elementwise ops give it
back from what stays, so the saved set only ever shrinks. PyTorch then cuts the graph accordingly.
"""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch._functorch.partitioners import default_partition, must_recompute
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from fuseline.compiler.autograd.partition_layout import save_channels_last
from fuseline.compiler.autograd.randomness import seed_random_ops
from fuseline.compiler.options import Options
from fuseline.compiler.rewrites import origins
from fuseline.compiler.rewrites.editing import Editor, named_arguments, replace
from fuseline.compiler.rewrites.flex_attention import drop_block_tables
from fuseline.compiler.torch_internals import spelled
from fuseline.lowering.graph import has_rule
from fuseline.lowering.rules.random import RANDOM_BITS, SEEDS
from fuseline.lowering.rules.requirements import VALIDATE
from fuseline.target import Target

aten = torch.ops.aten

MOST_OPS = 24  # in the recipe for one value
MOST_READ = 2.25  # elements read for one that is recomputed: two tensors, and some scales and biases
GUESSED_SIZE = 256

_TAG, _IS_FORWARD, _MUST_BE_FORWARD = (
    spelled(name, "_functorch/partitioners.py")
    for name in ("partitioner_tag", "is_forward", "must_be_in_forward")
)
_TENSOR_CHECKS = (VALIDATE, aten._assert_async.default, aten._assert_async.msg)
_SIZE_CHECK = aten._assert_scalar.default
_CHEAP = (
    *(aten._to_copy, aten.native_dropout_backward, aten.native_layer_norm, RANDOM_BITS.overloadpacket),
    *(aten.gelu, aten.leaky_relu, aten.hardswish, aten._unsafe_view),
)
BATCH_NORMS = (aten._native_batch_norm_legit_functional.default, aten._native_batch_norm_legit.no_stats)


def partition(joint: GraphModule, inputs: Any, *, options: Options, target: Target, **layout: Any) -> Any:
    """AOTAutograd's `partition_fn`."""
    origins.assign_origins(joint.graph, options)
    drop_block_tables(joint.graph)
    seed_random_ops(_forward(joint))
    _save_unrepeatable(joint)
    # PyTorch refuses to recompute anything in a graph with effects.
    if not any(node.op == "call_function" and node.is_impure(False) for node in _forward(joint)):
        for node in _forward(joint):
            if node.target in BATCH_NORMS and not node.meta.get("denied"):
                _separate_statistics(node)
        outputs: Any = joint.graph.output_node().args[0]
        results, gradients = outputs[: layout["num_fwd_outputs"]], outputs[layout["num_fwd_outputs"] :]
        static = layout.get("static_lifetime_input_indices") or ()
        trained = [at for at in static if at < len(gradients) and gradients[at] is not None]
        for node in _Planner(joint, results, trained).recomputed():
            node.meta.update(recompute=CheckpointPolicy.PREFER_RECOMPUTE, ac_graph_id=0)
    for node in joint.graph.nodes:
        node.meta.pop("denied", None)  # a saved value shares its metadata with a placeholder
    forward, backward = _cut(joint, inputs, layout)
    save_channels_last(forward.graph, backward.graph, layout["num_fwd_outputs"], target)
    return forward, backward


def _cut(joint: GraphModule, inputs: Any, layout: Any) -> tuple[GraphModule, GraphModule]:
    """PyTorch refuses a checkpoint in a graph with checks of tensors, so they pass for checks of sizes."""
    for check in [node for node in joint.graph.nodes if node.target in _TENSOR_CHECKS]:
        check.meta["stands_for"] = check.target
        _retarget(check, _SIZE_CHECK)
    forward, backward = default_partition(joint, inputs, **layout)
    for check in [
        node for half in (forward, backward) for node in half.graph.nodes if "stands_for" in node.meta
    ]:
        if check.graph is backward.graph and check.meta.get(_TAG) == _IS_FORWARD:  # it has been made
            backward.graph.erase_node(check)
        else:
            _retarget(check, check.meta["stands_for"])
    forward.recompile()
    backward.recompile()
    return forward, backward


def _retarget(node: Node, target: Any) -> None:
    with node.graph.inserting_before(node):
        new = node.graph.call_function(target, node.args)
    new.meta = node.meta
    node.graph.erase_node(node)


def _forward(joint: GraphModule) -> list[Node]:
    nodes = list(joint.graph.nodes)
    last = max((at for at, node in enumerate(nodes) if node.meta.get(_TAG) == _IS_FORWARD), default=-1)
    return nodes[: last + 1]


def _save_unrepeatable(joint: GraphModule) -> None:
    """Not even a checkpoint draws from PyTorch's generator again, or rereads what the graph overwrites."""
    written = _written(joint)
    for node in _forward(joint):
        is_stale = not written.isdisjoint(node.all_input_nodes)
        if node.target in BATCH_NORMS and named_arguments(node)["training"]:
            is_stale = node.args[0] in written  # it only updates its running statistics
        is_drawn = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_stale and (getattr(node.target, "is_view", False) or node.target is operator.getitem):
            written.add(node)
        elif must_recompute(node) and (is_stale or is_drawn):
            for result in (node, *(user for user in node.users if user.target is operator.getitem)):
                result.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _written(joint: GraphModule) -> set[Node]:
    overwrites = joint.graph.find_nodes(op="call_function", target=aten.copy_.default)
    return {_base(node.args[0]) for node in overwrites}


def _separate_statistics(norm: Node) -> None:
    """Makes batch norm's result an elementwise function of its input and its saved statistics."""
    given, results = named_arguments(norm), {user.args[1]: user for user in norm.users}
    x, weight, bias = given["input"], given["weight"], given["bias"]
    if not (given["training"] and results.keys() >= {0, 1, 2}) or results[1].meta["val"].itemsize < 4:
        return
    norm.append(results[1])
    norm.append(results[2])
    edit, mean, scale = Editor(results[0]), results[1], results[2]

    def per_channel(vector: Node) -> Node:
        return edit(aten.view.default, vector, [-1, *[1] * (x.meta["val"].dim() - 2)])

    scale = scale if weight is None else edit(aten.mul.Tensor, scale, weight)
    y = edit(aten.mul.Tensor, edit(aten.sub.Tensor, x, per_channel(mean)), per_channel(scale))
    y = y if bias is None else edit(aten.add.Tensor, y, per_channel(bias))
    replace(results[0], edit.cast(y, x.meta["val"].dtype))


class _Planner:
    def __init__(self, joint: GraphModule, results: Iterable[Any], trained: Iterable[int]) -> None:
        self.forward = {node: None for node in _forward(joint) if not must_recompute(node)}
        inputs = joint.graph.find_nodes(op="placeholder")
        self.written = _written(joint)
        needed = [
            node
            for node in self.forward
            if _is_tensor(node) and any(user not in self.forward and _reads(user) for user in node.users)
        ]
        self.saved = {_base(node) for node in needed}
        # The caller may change these in place before the backward pass, unless eager saves them too.
        self.exposed = {_base(node) for node in (*inputs, *results) if isinstance(node, Node)}
        self.trained = {inputs[at] for at in trained}  # only an optimizer's step changes them
        self.chosen: dict[Node, None] = {}
        self.views = [node for node in needed if _base(node) is not node]

    def recomputed(self) -> Iterable[Node]:
        for node in self.forward:
            if node in self.saved and node not in self.exposed and (recipe := self._recipe(node)):
                steps, sources = recipe
                self.chosen |= dict.fromkeys(steps)
                self.saved = self.saved - {node} | sources
        for node in self.views:
            while node is not _base(node) and node in self.forward:
                self.chosen[node], node = None, node.all_input_nodes[0]
        return self.chosen

    def _recipe(self, value: Node) -> tuple[list[Node], set[Node]] | None:
        """The ops that give the value again and the tensors that they start from, if that pays."""
        steps: dict[Node, None] = {}
        sources: set[Node] = set()
        waiting = [value]
        while waiting:
            node = waiting.pop()
            if (node is value or node not in self.saved) and node in self.forward and self._is_cheap(node):
                if node not in steps:
                    steps[node] = None
                    waiting += (operand for operand in node.all_input_nodes if not _is_size(operand))
            elif _is_tensor(node) and node is not value and not must_recompute(node):
                sources.add(node)
            else:
                return None
        # Only scales and biases count as free: rounding a whole weight again would take a kernel.
        free = {source for source in sources & self.trained if _elements(source) < _elements(value)}
        added = {source for source in sources if _base(source) not in self.saved} - free
        pays = (
            sum(step is _base(step) for step in steps) <= MOST_OPS
            and sum(_elements(source) for source in sources if not _is_seed(source))
            <= MOST_READ * _elements(value)
            and 2 * sum(_bytes(source) for source in added if not _is_seed(source)) <= _bytes(value)
            and self.exposed.isdisjoint(map(_base, added))
            and self.written.isdisjoint(map(_base, sources))
        )
        return (list(steps), sources) if pays else None

    def _is_cheap(self, node: Node) -> bool:
        op = node.target
        if node.meta.keys() & {"denied", "recompute", "saved_tensor_with_no_vc_check"}:
            return False
        if op is operator.getitem:
            return node.all_input_nodes[0].target is aten.native_layer_norm.default and not node.args[1]
        if not isinstance(op, torch._ops.OpOverload) or not has_rule(op):
            return False
        if op is aten.clone.default and node.all_input_nodes[0].op == "placeholder":
            return False  # it may keep the old elements of an input that is about to change
        is_listed = any(op.overloadpacket is cheap for cheap in _CHEAP)
        return _base(node) is not node or torch.Tag.pointwise in op.tags or is_listed


def _base(node: Any) -> Node:
    """The tensor that a node views, or else the node. It does not look through a checkpoint's views."""
    while (
        (getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default)
        and node.target is not aten.as_strided.default
        and _is_tensor(node)
        and not node.meta.keys() & {"denied", "saved_tensor_with_no_vc_check"}
        and not any("recompute" in end.meta for end in (node, node.all_input_nodes[0]))
    ):
        node = node.all_input_nodes[0]
    return node


def _reads(user: Node) -> bool:
    """Whether a node that is not part of the forward pass reads its operands in the backward pass."""
    is_last_write = user.meta.get(_TAG) == _MUST_BE_FORWARD
    return user.op != "output" and not is_last_write and not _is_size(user)


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt)


def _is_seed(node: Node) -> bool:
    return node.target is operator.getitem and node.all_input_nodes[0].target is SEEDS


def _elements(node: Node) -> int:
    """Symbolic sizes are guessed, so that the code does not depend on which shape came first."""
    count = node.meta["val"].numel()
    if isinstance(count, int):
        return count
    return int(count.node.expr.xreplace(dict.fromkeys(count.node.expr.free_symbols, GUESSED_SIZE)))


def _bytes(node: Node) -> int:
    return _elements(node) * node.meta["val"].itemsize
