"""Python's loops over a length that varies from call to call."""

import random

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, sample, twin
from torch import nn

import fuseline

torch.manual_seed(0)
W, CELL = sample(6, 6) / 3, nn.LSTMCell(6, 6).requires_grad_(False)
LENGTHS = torch.tensor([2, 9, 4])


def appended(x):
    h, outputs = x.new_zeros(3, 6), []
    for t in range(x.shape[1]):
        h = torch.tanh(h @ W + x[:, t])
        outputs.append(h)
    return torch.stack(outputs, dim=1), h


def unbound(x):
    state, outputs = (x.new_zeros(3, 6), x.new_zeros(3, 6)), []
    for row in x.unbind(1):
        state = CELL(row, state)
        outputs.append(state[0][:, None])
    return torch.cat(outputs, 1), state, outputs[-1], len(outputs)


def backwards(x):
    future, returns = x.new_zeros(3, 6), []
    for t in reversed(range(x.shape[1])):
        future = x[:, t] + 0.9 * future
        returns.append(future)
    return torch.stack(returns[::-1])


def written_by_row(x):
    h, out = x[:, 0], torch.zeros_like(x)
    for t in range(x.shape[1] - 1, 0, -1):
        h = (h + x[:, t] - x[:, t - 1]).sin()
        out[:, t] = h
        out[:, t, :2] += 1
    return out


def from_the_row_before(x):
    out = x.clone()
    for t in range(1, x.shape[1]):
        out[:, t] = 0.5 * out[:, t - 1] + x[:, t]
    return out


def starts_as_none(x):
    h, total = None, 0
    for t, (row, other) in enumerate(zip(x.transpose(0, 1), x.cos().unbind(1), strict=True)):
        h = row if t == 0 else h * other + row
        total = total + h.sum()
    return h, total


def uses_the_counter(x):
    total = x.new_zeros(3, 6)
    for t in range(x.size(1)):
        total += x[:, t : t + 1].squeeze(1) * 0.9**t * (t < LENGTHS)[:, None] + W[t % 2] / (t + 1)
    return total


def layers_in_a_list(x):
    states, last = [x.new_zeros(3, 6) for _ in range(2)], [x.new_ones(3, 6)]
    for t in range(x.shape[1]):
        y = x[:, t] * last[-1]
        for layer in range(2):
            y = states[layer] = (states[layer] @ W + y).tanh()
        last.append(y)
    return torch.stack(states), torch.stack(last[1:]), y


def comprehension(x):
    return torch.stack([(x[:, t : t + 3].sum(1) @ W).relu() for t in range(x.shape[1] - 2)])


def one_after_another(x):
    rows, h = [], x.new_zeros(3, 6)
    for t in range(x.shape[1]):
        h = sum([h * 0.5, *(x[:, t] * k for k in (1, 2))])
        rows.append(h)
    for row in rows:
        h = h.maximum(row) - 0.1
    return h


def in_time(x):
    y, mean = x[:, 0], 0
    for step, row in enumerate(x.split(1, dim=1)):
        time = torch.full((3, 1), step * 0.1)
        y = y + (y * time).sin() * torch.tensor(step) * 0.01
        mean = mean + (row[:, 0] - mean) * (1 / (step + 1))
    return y, mean


def from_both_ends(x):
    future, returns, losses = 0, [], []
    for row in reversed(x.chunk(x.shape[1], 1)):
        future = row + 0.9 * future
        returns.insert(0, future)
        losses.append(future.square().mean())
    losses.reverse()
    return torch.cat(returns, axis=1), sum(losses), losses[0]


def beside_scalars(x):
    small, total = (x[0, 0, 0].abs() * 9).byte(), x.new_zeros(())
    for t in range(x.shape[1]):
        total = total + small / (t * 100 + 1)
    return total


def start_as_one(x):
    h = c = first = x[:, 0] * 2
    layers = [first] * 2
    for t in range(x.shape[1]):
        h, c = CELL(x[:, t] + first, (h, c))
        layers[0] = (layers[0] + h).tanh()
        layers[1] = (layers[1] * layers[0]).cos()
    return h, c, layers


def starts_expanded(x):
    h, offset, outputs = W[0].expand(3, 6), W[1].expand(3, 6), []
    for t in range(x.shape[1]):
        outputs.append(h)
        h = (h @ W + offset + x[:, t]).tanh()
    return h, torch.stack(outputs)


SCANNED = [
    *(in_time, from_both_ends, beside_scalars, start_as_one, starts_expanded),
    *(appended, unbound, backwards, written_by_row, from_the_row_before, starts_as_none),
    *(uses_the_counter, layers_in_a_list, comprehension, one_after_another),
]


def at_each_length(run, program, lengths=(5, 7, 12, 4, 33), settles=True):
    fast = fuseline.compile(program, strict=settles)
    for at, length in enumerate(lengths):
        x = sample(3, length, 6)
        with torch.compiler.set_stance("fail_on_recompile" if settles and at > 1 else "default"):
            assert_same(run(fast, twin(x)), run(program, twin(x)))


def results(program, x):
    return program(x), x


def gradients(program, x):
    leaves = torch.utils._pytree.tree_leaves(program(x.requires_grad_()))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    loss = sum(tensor.sin().sum() for tensor in tensors)
    return tensors, [tensor.requires_grad for tensor in tensors], torch.autograd.grad(loss, x)


@pytest.mark.parametrize("program", SCANNED)
def test_two_graphs_serve_all_lengths(program):
    at_each_length(results, program)


def with_a_metric(x):
    older = newer = metric = x.new_zeros(3, 6)
    for t in range(x.shape[1]):
        older, newer, metric = newer, (older + x[:, t]).tanh(), metric + older.detach()
    return older, metric


def preallocated(x):
    h, out = x[:, 0], torch.zeros_like(x)
    for t in range(x.shape[1]):
        out[:, t] = h = torch.tanh(h + x[:, t])
    return out


def last_step_unused(x):
    h, outputs, scales = x[:, 0], [], torch.cat([x[:, 1:].abs() + 0.5, x[:, :1] * 0], 1)
    for t in range(x.shape[1]):
        outputs.append(h)
        h = h / (scales[:, t] @ W.abs())
    return torch.stack(outputs)


def test_an_unused_weight_gets_no_gradient():
    def program(x, weight):
        h, unused = x[0], []
        for row in x:
            h = (h + row).tanh()
            unused.append(h * weight)
        return h

    leaves = sample(4, 3).requires_grad_(), sample(3).requires_grad_()
    result = fuseline.compile(program, dynamic=True, strict=True)(*leaves)
    assert torch.autograd.grad(result.sum(), leaves, allow_unused=True)[1] is None


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "program", [appended, backwards, written_by_row, with_a_metric, preallocated, last_step_unused]
)
def test_gradients(program):
    at_each_length(gradients, program, (3, 5, 8))


def test_inference_mode():
    with torch.inference_mode():
        at_each_length(results, written_by_row)


def test_a_second_derivative():
    def penalty(program, x):
        (slope,) = torch.autograd.grad(program(x.requires_grad_())[0].square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    at_each_length(penalty, appended, (3, 4), settles=False)


@pytest.mark.filterwarnings("ignore:Fuseline failed")
@pytest.mark.parametrize("model", [appended, nn.GRU(6, 4)], ids=["loop", "layer"])
def test_a_second_derivative_inside_the_graph(model):
    def penalty(x):
        (slope,) = torch.autograd.grad(model(x)[0].square().sum(), x, create_graph=True)
        return slope.square().sum()

    x = sample(3, 4, 6).requires_grad_()
    assert_same(
        *(torch.autograd.grad(run(x), x) for run in (fuseline.compile(penalty, dynamic=True), penalty))
    )


def test_dropout_keeps_its_mask_for_the_gradient():
    def dropped(x):
        return torch.stack([F.dropout(row, 0.5) for row in x])

    x = torch.ones(8, 64, requires_grad=True)
    y = fuseline.compile(dropped, dynamic=True, strict=True)(x)
    assert_same(torch.autograd.grad(y.sum(), x)[0], y.detach())


def test_dropout_draws_anew_in_each_step():
    fast = fuseline.compile(
        lambda x: torch.stack([F.dropout(x[0], 0.5) for _ in range(len(x))]), dynamic=True
    )
    assert len(fast(torch.ones(8, 64)).unique(dim=0)) == 8


def breaks_early(x):
    for t in range(x.shape[1]):
        x = x * 2
        if t == 3:
            break
    return x


def counts_in_python(x):
    steps, seen = 0, {}
    for t in range(x.shape[1]):
        steps += 2
        seen["last"] = x[:, t]
    return seen["last"] * steps + t


def grows(x):
    out = x[:, :1]
    for t in range(x.shape[1]):
        out = torch.cat([out, out.mean(1, keepdim=True) + x[:, : t + 1].sum(1, keepdim=True)], 1)
    return out


def returns_the_list(x):
    return [x[:, t] + 1 for t in range(x.shape[1])]


def appends_what_it_changes(x):
    h, outputs = x.new_zeros(3, 6), []
    for row in x.unbind(1):
        h += row
        outputs.append(h)
    return torch.stack(outputs)


def changes_a_result_later(x):
    h, outputs = x.new_zeros(3, 6), []
    for row in x.unbind(1):
        h = h + row
        outputs.append(h)
    h.zero_()
    return torch.stack(outputs)


def writes_under_two_names(x):
    first = x[:, 0]
    for t in range(x.shape[1]):
        x[:, t] += first
    return x * 1


def reads_the_list(x):
    outputs = []
    history = outputs
    for t in range(x.shape[1]):
        outputs.append(x[:, t] * len(history))
    return torch.stack(outputs)


def reads_a_later_row(x):
    for t in range(x.shape[1] - 1):
        x[:, t] = x[:, t + 1] * 2
    return x


def wraps_around(x):
    return torch.stack([x[:, t - 1] - x[:, t : t + 2].sum(1) for t in range(x.shape[1])])


def draws_in_python(x):
    for _ in range(x.shape[1]):
        x = x + random.random()
    return x


def has_running_statistics(x):
    mean, variance = torch.zeros(6), torch.ones(6)
    for row in x.unbind(1):
        F.batch_norm(row, mean, variance, training=True)
    return mean


def lists_views(x):
    rows = [x[:, t] for t in range(x.shape[1])]
    x *= 2
    return torch.stack(rows)


def keeps_a_view(x):
    for t in range(x.shape[1]):
        last = x[:, t]
    torch._dynamo.graph_break()
    return last.zero_() + 1


def advances_iterators(x):
    numbers, values = iter(range(100)), iter(dict.fromkeys(range(9), 1).keys())
    for _ in range(x.shape[1]):
        x = x + next(numbers)
    for _ in range(x.shape[1]):
        x = x * next(values) + 1
    return x


def starts_with_an_attribute(x):
    h = x * 1
    h.gain = 2.0
    for _ in range(x.shape[1]):
        h = h * getattr(h, "gain", 1.0) + 1
    return h


def breaks_the_graph(x):
    for t in range(x.shape[1]):
        x = x * 0.5 if x[:, t].sum() > 0 else x + 1
    return x


@pytest.mark.parametrize(
    "program",
    [
        *(breaks_early, counts_in_python, grows, returns_the_list, appends_what_it_changes),
        *(changes_a_result_later, writes_under_two_names, reads_the_list, reads_a_later_row, wraps_around),
        *(lists_views, keeps_a_view, advances_iterators, starts_with_an_attribute),
        *(draws_in_python, has_running_statistics, breaks_the_graph),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_other_loops_keep_their_meaning(program):
    fast = fuseline.compile(program, dynamic=True, allow_ops="erfinv")  # only tracing matters here
    for length in (5, 4):
        x = sample(3, length, 6)
        assert_same(*((random.seed(0), results(run, twin(x)))[1] for run in (fast, program)))


def test_a_number_that_outgrows_64_bits():
    def program(x):
        total = x.new_zeros(3, 6)
        for t in range(x.shape[1]):
            total = total + x[:, t] * (t * 2**60 % 7)
        return total

    at_each_length(results, program, lengths=(3, 5, 12))


def test_an_index_past_the_end_raises():
    fast = fuseline.compile(lambda x, n: torch.stack([x[t] for t in range(n)]), dynamic=True)
    assert_same(fast(x := sample(5, 2), 4), x[:4])
    with pytest.raises(IndexError):
        fast(x, 6)


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cell, self.head = nn.GRUCell(6, width), nn.Linear(width, 2)

    def forward(self, x):
        h, outputs = x.new_zeros(len(x), self.cell.hidden_size), []
        for t in range(x.shape[1]):
            h = self.cell(x[:, t], h)
            outputs.append(self.head(h))
        return torch.stack(outputs, 1)


def test_gradients_of_the_weights():
    model = Recurrent(8)
    at_each_length(
        lambda run, x: torch.autograd.grad(run(x).sin().sum(), list(model.parameters())), model, (3, 5, 20)
    )


@torch.no_grad()
@pytest.mark.parametrize("is_associative", [False, True])
def test_mamba(is_associative):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1}
    config = transformers.MambaConfig(**sizes, use_associative_scan=is_associative)
    model = transformers.MambaForCausalLM(config).eval()
    fast = fuseline.compile(model, strict=True)
    for at, length in enumerate((6, 9, 40, 5)):
        ids = torch.randint(50, (2, length))
        with torch.compiler.set_stance("default" if at < 2 else "fail_on_recompile"):
            assert_same(fast(ids).logits, model(ids).logits)
