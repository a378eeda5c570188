"""One direction of one recurrent layer as an op of our own, and its gradient as another.

Both are a `scan` over the formulas below. The products that need not wait for a step stay outside: that of
the input, and those for the weights' gradients. `patches/ops/recurrent_layers.py` puts the ops into a graph.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuseline.lowering.rules.scans import (
    Scan,
    Tensors,
    cut,
    refuse_second_derivative,
    scan_for_shapes,
    scan_in_python,
)

aten = torch.ops.aten

# `inputs` is by step, sample and gate. `weights` are the state's matrix, any bias, and any projection.
# Where `live` is false, a sample keeps its state.
_SETTINGS = "Tensor[] weights, Tensor? live, str cell, bool has_bias"
_library = torch.library.Library("fuseline", "FRAGMENT")
_library.define(f"recurrence(Tensor inputs, Tensor[] firsts, {_SETTINGS}) -> Tensor[]")
_library.define(
    f"recurrence_backward(Tensor[] gradients, Tensor[] befores, Tensor[] results, {_SETTINGS}) -> Tensor[]"
)
RECURRENCE, RECURRENCE_BACKWARD = (
    torch.ops.fuseline.recurrence.default,
    torch.ops.fuseline.recurrence_backward.default,
)

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def _cell(cell: str, xs: Tensors, hs: Tensors, states: Tensors) -> tuple[list[Tensor], list[Tensor]]:
    """From the two products of each gate: the next states, and what their gradients need."""
    if cell == "lstm":
        i, f, g, o = (h + x for x, h in zip(xs, hs, strict=True))
        i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        memory = f * states[1] + i * g
        return [o * memory.tanh(), memory], [i, f, g, o]
    if cell == "gru":
        reset, update = ((hs[at] + xs[at]).sigmoid() for at in (0, 1))
        new = (xs[2] + hs[2] * reset).tanh()
        return [(states[0] - new) * update + new], [reset, update, new, hs[2]]
    return [(hs[0] + xs[0]).tanh() if cell == "rnn_tanh" else (hs[0] + xs[0]).relu()], []


def _cell_backward(
    cell: str, gradients: Tensors, befores: Tensors, afters: Tensors, saved: Tensors
) -> list[list[Any]]:
    """The gradients of the input's products, of the state's if they differ, and of the states themselves."""
    gradient, of_sigmoid, of_tanh = gradients[0], aten.sigmoid_backward, aten.tanh_backward
    if cell == "lstm":
        (i, f, g, o), squashed = saved, afters[1].tanh()
        memory = gradients[1] + of_tanh(gradient * o, squashed)
        gates = [of_sigmoid(memory * g, i), of_sigmoid(memory * befores[1], f), of_tanh(memory * i, g)]
        gates.append(of_sigmoid(gradient * squashed, o))
        return [gates, [0, memory * f]]
    if cell == "gru":
        reset, update, new, product = saved
        of_new = of_tanh(gradient - gradient * update, new)
        gates = [of_sigmoid(of_new * product, reset), of_sigmoid(gradient * (befores[0] - new), update)]
        return [[*gates, of_new], [*gates, of_new * reset], [gradient * update]]
    if cell == "rnn_tanh":
        return [[of_tanh(gradient, afters[0])], [0]]
    return [[aten.threshold_backward(gradient, afters[0], 0)], [0]]


def recurrence(
    scan: Scan,
    inputs: Tensor,
    firsts: Tensors,
    weights: Tensors,
    live: Tensor | None,
    cell: str,
    has_bias: bool,
) -> Tensors:
    """Each state after each step, and then what the gradients need."""
    count, gates, sequences = len(firsts), GATES[cell], [inputs] if live is None else [inputs, live]

    def step(*values: Tensor) -> list[Tensor]:
        states, (x, *is_live), (weight, *rest) = cut(values, count, len(sequences))
        # A product for each gate, so that all meet in one epilogue.
        biases = rest.pop(0).chunk(gates) if has_bias else [None] * gates
        products = list(map(partial(F.linear, states[0]), weight.chunk(gates), biases))
        afters, saved = _cell(cell, x.chunk(gates, -1), products, states)
        for projection in rest:
            afters[0] = F.linear(afters[0], projection)
        for mask in is_live:
            afters = [after.where(mask[:, None], state) for after, state in zip(afters, states, strict=True)]
        return [*afters, *(value.clone() for value in (*afters, *saved))]

    return scan(step, firsts, sequences, weights)[count:]


def recurrence_backward(
    scan: Scan,
    gradients: Tensors,
    befores: Tensors,
    results: Tensors,
    weights: Tensors,
    live: Tensor | None,
    cell: str,
    has_bias: bool,
) -> Tensors:
    """The gradients of the first states, and at each step those of the products and of the projection."""
    count = len(gradients)
    sequences = [x.flip(0) for x in (*gradients, *befores, *results, live) if x is not None]

    def step(*values: Tensor) -> list[Tensor]:
        lengths = *[count] * 4, len(results) - count, live is not None
        carried, given, states, afters, saved, is_live, (weight, *rest) = cut(values, *lengths)
        totals = list(map(torch.add, carried, given))
        inner = [totals[0] @ rest[-1] if len(rest) > has_bias else totals[0], *totals[1:]]
        *by_gate, direct = _cell_backward(cell, inner, states, afters, saved)
        products = [*(torch.cat(gates, -1) for gates in by_gate), totals[0].clone()]
        for mask in is_live:
            products = [gradient.where(mask[:, None], 0) for gradient in products]
        earlier = [products[-2] @ weight + direct[0], *direct[1:]]
        for mask in is_live:
            earlier = [new.where(mask[:, None], old) for new, old in zip(earlier, totals, strict=True)]
        return [*earlier, *products]

    zeros = [gradient.new_zeros(gradient.shape[1:]) for gradient in gradients]
    found = scan(step, zeros, sequences, weights)
    return [*found[:count], *(rows.flip(0) for rows in found[count:])]


class Recurrence(torch.autograd.Function):
    """Takes the op's tensors one by one: the inputs, the first states and the weights."""

    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], count: int, inputs: Tensor, *tensors: Tensor) -> Any:
        results = RECURRENCE(inputs, tensors[:count], tensors[count:], *settings)
        ctx.save_for_backward(settings[0], *tensors, *results)
        ctx.settings, ctx.lengths = settings[1:], (1, count, len(tensors) - count)
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        refuse_second_derivative()
        (live,), firsts, weights, results = cut(ctx.saved_tensors, *ctx.lengths)
        befores = [
            torch.cat([first[None], rows]).narrow(0, 0, rows.shape[0])
            for first, rows in zip(firsts, results, strict=False)
        ]
        found = RECURRENCE_BACKWARD(gradients, befores, results, weights, live, *ctx.settings)
        of_firsts, of_inputs, (of_products, of_states) = found[: len(firsts)], found[len(firsts)], found[-2:]
        of_weights = [of_products.flatten(0, 1).mT @ befores[0].flatten(0, 1)]
        if ctx.settings[1]:
            of_weights.append(of_products.sum((0, 1)))
        if len(weights) > len(of_weights):
            unprojected = results[-1] * results[1].tanh()
            of_weights.append(of_states.flatten(0, 1).mT @ unprojected.flatten(0, 1))
        return None, None, of_inputs, *of_firsts, *of_weights


for _op, _formula in ((RECURRENCE, recurrence), (RECURRENCE_BACKWARD, recurrence_backward)):
    _library.impl(_op, partial(_formula, scan_in_python), "CompositeExplicitAutograd")
    torch.library.register_fake(_op, partial(_formula, scan_for_shapes), lib=_library)
