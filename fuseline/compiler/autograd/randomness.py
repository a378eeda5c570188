"""Makes random ops pure: each becomes a formula on the bits of a seed of its own.

One call of PyTorch's generator draws all of a graph's seeds, in the order of the ops. So a function
gets the same numbers with and without gradients, as activation checkpointing needs.
"""

import math
import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from fuseline.compiler.rewrites.editing import Editor, named_arguments, replace
from fuseline.errors import Requirement
from fuseline.ir.scalar_ops import DTYPES
from fuseline.lowering.graph import DEVICE_TYPES
from fuseline.lowering.rules.random import RANDOM_BITS, SEEDS, threshold
from fuseline.lowering.rules.requirements import WITHIN

aten = torch.ops.aten


def seed_random_ops(nodes: Iterable[Node]) -> None:
    """Rewrites these nodes, which must have origins, in their graph."""
    draws: list[Node] = []
    for node in list(nodes):
        if node.target is SEEDS:
            draws.append(node)
        elif (formula := _FORMULAS.get(getattr(node.target, "overloadpacket", None))) and _is_ours(node):
            source = _Source(node)
            if (result := formula(source)) is not None:
                source.finish(result)
                draws += source.draws
    for device in dict.fromkeys(draw.args[1] for draw in draws):
        _merge([draw for draw in draws if draw.args[1] == device])


def has_formula(op: Any) -> bool:
    return getattr(op, "overloadpacket", None) in _FORMULAS


def overwrite(result: Any, op: Any, args: Any, kwargs: Any, seed: Callable[[torch.device], Any]) -> None:
    """Gives the real result of a random op the numbers that a kernel would compute from these seeds."""
    graph = Graph()
    args, kwargs = tree_map_only(torch.Tensor, partial(_holding, graph), (tuple(args), kwargs))
    node = graph.call_function(op, args, kwargs)
    node.meta["val"] = result
    if _is_ours(node) and (ours := _FORMULAS[op.overloadpacket](_RealSource(node, seed))) is not None:
        noise = [args[1].meta["val"]] if op is aten.rrelu_with_noise.default else []
        for tensor, value in zip(tree_leaves(result) + noise, tree_leaves(ours), strict=True):
            tensor.copy_(value.meta["val"])


def _holding(graph: Graph, value: Any) -> Node:
    node = graph.placeholder("value")
    node.meta["val"] = value
    return node


def _is_ours(node: Node) -> bool:
    given, result = named_arguments(node), _result(node)
    return (
        not (node.meta.get("denied") or given.get("generator") or given.get("pin_memory"))
        and result.device.type in DEVICE_TYPES
        and result.dtype in DTYPES
        and result.layout == torch.strided
        and not has_free_unbacked_symbols(result)
    )


def _result(node: Node) -> torch.Tensor:
    value = node.meta["val"]
    return value if isinstance(value, torch.Tensor) else value[0]


def _merge(draws: list[Node]) -> None:
    """Draws all the seeds in one call. Even a checkpoint saves them, so that it replays exactly."""
    edit, counts = Editor(draws[0]), [len(draw.meta["val"]) for draw in draws]
    made = [merged := edit(SEEDS, sum(counts), draws[0].args[1])]
    for at, draw in enumerate(draws):
        for seed in list(draw.users):
            made.append(edit(operator.getitem, merged, sum(counts[:at]) + seed.args[1]))  # type: ignore[operator]
            replace(seed, made[-1])
    for node in made:
        node.meta = {key: item for key, item in node.meta.items() if key not in ("recompute", "ac_graph_id")}
    for draw in draws:
        draw.graph.erase_node(draw)


class _Source(Editor):
    """Makes independent random tensors in the shape of one op's result."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.given, self.dtype = named_arguments(node), _result(node).dtype
        self.real = torch.promote_types(self.dtype, torch.float32)
        self.like: Node | None = self.given.get("self") or self.given.get("input")
        self.draws: list[Node] = []

    def bits(self) -> Node:
        shape = self.given.get("size")
        if shape is None:
            shape = self.shape(self.like or self(aten.add.Tensor, *self._tensors_first("mean", "std")))
        self.draws.append(self(SEEDS, 1, _result(self.node).device))
        return self(RANDOM_BITS, self(operator.getitem, self.draws[-1], 0), shape)

    def whole(self, digits: int) -> Node:
        """Uniform integers below `2 ** digits`."""
        bits = self.bits()
        if digits > 31:
            high, low = (self.cast(half, torch.int64) for half in (bits, self.bits()))
            bits = self(aten.add.Tensor, self(aten.mul.Tensor, high, 2**32), low)
        return self(aten.bitwise_and.Scalar, bits, 2**digits - 1)

    def fraction(self, dtype: torch.dtype, *, may_be_zero: bool = True) -> Node:
        """Uniform numbers below 1, on the finest evenly spaced grid that `dtype` holds."""
        digits = 1 - round(math.log2(torch.finfo(dtype).eps))
        whole = self.whole(digits)
        whole = whole if may_be_zero else self(aten.bitwise_or.Scalar, whole, 1)
        return self(aten.mul.Tensor, self.cast(whole, self.real), 2.0**-digits)

    def happens(self, probability: float) -> Node:
        halved = self(aten.bitwise_right_shift.Tensor_Scalar, self.bits(), 1)
        return self(aten.lt.Scalar, halved, threshold(probability))

    def exponential(self, scale: float) -> Node:
        fraction = self.fraction(self.real, may_be_zero=False)
        return self(aten.mul.Tensor, self(aten.log1p.default, self(aten.neg.default, fraction)), -scale)

    def affine(self, x: Node, scale: Any, offset: Any) -> Node:
        x = x if scale == 1 else self(aten.mul.Tensor, x, scale)
        return x if offset == 0 else self(aten.add.Tensor, x, offset)

    def finish(self, result: Node | tuple[Node, ...]) -> None:
        if isinstance(result, tuple):
            for user in list(self.node.users):
                replace(user, result[user.args[1]])  # type: ignore[index]
            self.node.graph.erase_node(self.node)
        elif self.like is None or _result(self.node).is_contiguous():
            replace(self.node, self.cast(result, self.dtype))
        else:
            layout = {"dtype": self.dtype, "memory_format": self.given.get("memory_format")}
            empty = self(aten.empty_like.default, self.like, device=_result(self.node).device, **layout)
            replace(self.node, self(aten.copy.default, empty, result))

    def _tensors_first(self, *names: str) -> list[Any]:
        return sorted(
            (self.given[name] for name in names), key=lambda argument: not isinstance(argument, Node)
        )


class _RealSource(_Source):
    """Computes each op at once, on real tensors."""

    def __init__(self, node: Node, seed: Callable[[torch.device], Any]) -> None:
        super().__init__(node)
        self._seed = seed

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        values, options = map_arg((args, kwargs), lambda operand: operand.meta["val"])
        value = [self._seed(args[1])] if target is SEEDS else target(*values, **options)
        return _holding(self.node.graph, value)


# A formula gives None for the arguments that it leaves to PyTorch: above all, those that PyTorch refuses.


def _dropout(source: _Source) -> tuple[Node, Node] | None:
    x, p = source.given["input"], source.given["p"]
    if source.given["train"] is False or not (source.dtype.is_floating_point and _is_within(p, 0, 1)):
        return None
    mask = source.happens(1 - p)
    return source(aten.native_dropout_backward.default, x, mask, 0.0 if p == 1 else 1 / (1 - p)), mask


def _bernoulli(source: _Source) -> Node | None:
    p: Any = source.given.get("p", source.like)
    if isinstance(p, Node):
        if not _result(p).is_floating_point():
            return None
        p = source(WITHIN, p, 0.0, 1.0, Requirement.PROBABILITY.name)
        return source(aten.lt.Tensor, source.fraction(source.real), p)
    return source.happens(p) if _is_within(p, 0, 1) else None


def _uniform(source: _Source) -> Node | None:
    low, high = source.given.get("from", 0), source.given.get("to", 1)
    if not source.dtype.is_floating_point:
        return None
    most = torch.finfo(source.dtype).max
    if not (_is_within(low, -most, most) and _is_within(high, low, min(most, low + most))):
        return None
    return source.affine(source.fraction(source.dtype), high - low, low)


def _normal(source: _Source) -> Node | None:
    mean, deviation = source.given.get("mean", 0), source.given.get("std", 1)
    if not source.dtype.is_floating_point or not (isinstance(deviation, Node) or deviation >= 0):
        return None
    if isinstance(deviation, Node) and isinstance(deviation.meta["val"], torch.Tensor):
        deviation = source(WITHIN, deviation, 0.0, math.inf, Requirement.DEVIATION.name)
    # The Box-Muller transform.
    radius = source(aten.sqrt.default, source.exponential(2))
    angle = source.affine(source.fraction(source.real), 2 * math.pi, 0)
    return source.affine(source(aten.mul.Tensor, radius, source(aten.cos.default, angle)), deviation, mean)


def _exponential(source: _Source) -> Node | None:
    rate = source.given["lambd"]
    return source.exponential(1 / rate) if source.dtype.is_floating_point and rate > 0 else None


def _log_normal(source: _Source) -> Node | None:
    logarithm = _normal(source) if source.given["std"] > 0 else None
    return logarithm and source(aten.exp.default, logarithm)


def _cauchy(source: _Source) -> Node | None:
    median, scale = source.given["median"], source.given["sigma"]
    if not source.dtype.is_floating_point or not scale > 0:
        return None
    centred = source.affine(source.fraction(source.real, may_be_zero=False), 1, -0.5)
    result = source.affine(source(aten.tan.default, source.affine(centred, math.pi, 0)), scale, median)
    most = torch.finfo(source.dtype).max
    return source(aten.clamp.default, result, -most, most)


def _geometric(source: _Source) -> Node | None:
    p = source.given["p"]
    if not 0 < p < 1 or source.dtype == torch.bool:
        return None
    return source(aten.ceil.default, source.exponential(-1 / math.log1p(-p)))


def _leaky_relu(source: _Source) -> tuple[Node, Node] | None:
    """`rrelu`: its result, and its slopes. Outside training none are drawn, and `noise` stays as it is."""
    x, low, high = (source.given[name] for name in ("self", "lower", "upper"))
    if not (source.dtype.is_floating_point and _is_within(low, -1e30, 1e30) and _is_within(high, low, 1e30)):
        return None
    if not source.given["training"]:
        noise = source(aten.clone.default, source.given["noise"])
        return source(aten.leaky_relu.default, x, (low + high) / 2), noise
    drawn = source.cast(source.affine(source.fraction(source.real), high - low, low), source.dtype)
    slopes = source(aten.where.self, source(aten.le.Scalar, x, 0), drawn, source(aten.ones_like.default, x))
    return source(aten.mul.Tensor, x, slopes), slopes


def _multinomial(source: _Source) -> Node | None:
    weights, count = source.given["self"], source.given["num_samples"]
    example = _result(weights)
    if not (example.is_floating_point() and example.dim() in (1, 2) and example.numel() > 0):
        return None
    wanted, categories = _result(source.node).shape[-1], example.shape[-1]
    if not (wanted > 0 and categories <= 2**24 and (source.given["replacement"] or wanted <= categories)):
        return None
    source.real = torch.promote_types(example.dtype, torch.float32)
    limits, refusal = torch.finfo(source.real), Requirement.WEIGHTS.name
    weights = source(WITHIN, source.cast(weights, source.real), 0.0, limits.max, refusal)
    peak = source(aten.amax.default, weights, [-1], True)
    weights = source(
        aten.div.Tensor, weights, source(WITHIN, peak, limits.tiny * limits.eps, math.inf, refusal)
    )
    if not source.given["replacement"]:  # each category's clock rings after an exponential time
        speeds = source(aten.div.Tensor, weights, source.exponential(1))
        return source(operator.getitem, source(aten.topk.default, speeds, count), 1)
    ends = source(aten.cumsum.default, weights, -1, dtype=torch.float64)
    source.real, source.given["size"] = torch.float64, [*source.shape(weights)[:-1], count]
    points = source(aten.mul.Tensor, source.fraction(source.real), source(aten.slice.Tensor, ends, -1, -1))
    return source(aten.searchsorted.Tensor, ends, points, right=True)


def _integers(source: _Source) -> Node | None:
    low, high, dtype = source.given.get("low", 0), source.given["high"], source.dtype
    end = high.meta["val"] if isinstance(high, Node) else high
    if not isinstance(low, int) or isinstance(end, torch.Tensor) or dtype == torch.bool:
        return None
    most = round(1 / torch.finfo(dtype).eps) if dtype.is_floating_point else torch.iinfo(dtype).max
    if isinstance(high, Node):  # a size
        if not (low == 0 and dtype == torch.int64 and statically_known_true(end > 0)):
            return None
    # Over a wider range, the remainder would favour the low numbers.
    elif not (-most if dtype.is_signed else 0) <= low < high <= min(most + 1, low + 2**40):
        return None
    return source.affine(source(aten.fmod.Scalar, source.whole(63), high - low if low else high), 1, low)


def _is_within(number: Any, least: float, most: float) -> bool:
    return isinstance(number, int | float) and least <= number <= most


_FORMULAS: dict[Any, Callable[[_Source], Any]] = {
    aten.native_dropout: _dropout,
    **dict.fromkeys((aten.bernoulli, aten.bernoulli_), _bernoulli),
    **dict.fromkeys((aten.exponential, aten.exponential_), _exponential),
    **dict.fromkeys((aten.rand, aten.rand_like, aten.uniform, aten.uniform_), _uniform),
    **dict.fromkeys(
        (aten.randn, aten.randn_like, aten.normal, aten.normal_, aten.normal_functional), _normal
    ),
    **dict.fromkeys((aten.log_normal, aten.log_normal_), _log_normal),
    **dict.fromkeys((aten.cauchy, aten.cauchy_), _cauchy),
    **dict.fromkeys((aten.geometric, aten.geometric_), _geometric),
    **dict.fromkeys((aten.rrelu_with_noise, aten.rrelu_with_noise_functional), _leaky_relu),
    aten.multinomial: _multinomial,
    **dict.fromkeys((aten.randint, aten.randint_like), _integers),
}
