"""Autograd sees how the outputs of a compiled graph depend on its inputs, and on each other."""

import copy
import gc
import weakref

import pytest
import torch
from stories import agree
from torch import nn
from torch.autograd import grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from training import leaves

import fuseline
import fuseline.quantization
from fuseline.diagnostics.explain.recorder import recording


class Stages(nn.Module):
    """The features feed the hidden layer, and the logits both through it and around it."""

    def __init__(self):
        super().__init__()
        self.body, self.middle, self.head = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, x):
        features = self.body(x).tanh()
        hidden = self.middle(features).sin()
        return self.head(hidden * features), features, hidden


@pytest.fixture(scope="module", params=[False, pytest.param(True, marks=pytest.mark.sweep)])
def pair(request):
    torch.manual_seed(0)
    model = Stages()
    return fuseline.compile(copy.deepcopy(model), strict=True, dynamic=request.param), model


def retain_both(model, x):
    logits, features, hidden = model(x)
    features.retain_grad()
    hidden.retain_grad()
    (logits.sum() + 0.01 * features.sum()).backward()
    return features.grad, hidden.grad


def hook_a_tensor_and_drop_it(model, x):
    logits, features, hidden = model(x)
    hidden.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    del features, hidden
    logits.square().sum().backward()


def hook_a_node(model, x):
    logits, _, hidden = model(x)
    hidden.grad_fn.register_prehook(lambda gradients: (gradients[0] * 3,))
    logits.square().sum().backward()


def ask_for_an_output_and_go_on_from_it(model, x):
    logits, _, hidden = model(x)
    (gradient,) = grad(logits.square().sum(), hidden)
    hidden.backward(gradient * 2)
    return gradient


def ask_for_outputs_and_weights(model, x):
    logits, features, hidden = model(x)
    return grad(logits.square().sum(), [features, hidden, *model.parameters()])


def hook_under_a_checkpoint(model, x):
    logits, _, hidden = checkpoint(model, x, use_reentrant=False)
    hidden.register_hook(lambda gradient: gradient * 2)
    logits.square().sum().backward()


def retain_the_graph(model, x):
    logits, features, _ = model(x)
    logits.square().sum().backward(retain_graph=True)
    logits.square().sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        features.sum().backward()


def change_a_saved_output(model, x):
    logits, features, _ = model(x)
    features.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        logits.square().sum().backward()
    model.zero_grad()


@pytest.mark.parametrize(
    "use",
    [
        *(retain_both, hook_a_tensor_and_drop_it, hook_a_node, hook_under_a_checkpoint, retain_the_graph),
        *(ask_for_an_output_and_go_on_from_it, ask_for_outputs_and_weights, change_a_saved_output),
    ],
)
def test_uses_of_outputs_that_feed_each_other(pair, use):
    x, results = torch.randn(5, 6), []
    for model in pair:
        model.zero_grad()
        results.append((use(model, x), [weight.grad for weight in model.parameters()]))
    assert_close(*results)


def test_unwatched_outputs_cost_no_further_program(pair):
    model, counts = pair[0], []
    for differentiate in (torch.Tensor.backward, lambda loss: grad(loss, list(model.parameters()))):
        logits, *_others = model(torch.randn(5, 6))
        with recording() as report:
            differentiate(logits.square().sum())
        counts.append(len(report.kernels))
    logits = model(torch.randn(5, 6))[0]
    with recording() as report:
        logits.square().sum().backward()
    assert counts == [len(report.kernels)] * 2


def test_a_backward_pass_frees_what_was_saved_while_the_outputs_live(pair):
    packed = []

    def pack(tensor):
        packed.append(weakref.ref(copy := tensor.detach().clone()))
        return copy

    gc.disable()
    try:
        x = torch.randn(5, 6)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            outputs = pair[0](x)
        packed.append(weakref.ref(x))
        del x
        outputs[0].square().sum().backward()
        assert len(packed) > 1 and not any(reference() is not None for reference in packed)
        references = [weakref.ref(output) for output in (*outputs, *pair[0](torch.randn(5, 6)))]
        del outputs
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


@pytest.mark.parametrize("base", ["input", "output", "intermediate"])
def test_a_returned_view_gets_the_gradient_of_its_uses(base):
    def function(x):
        y = x if base == "input" else x.sin()
        first = y[:, 0]
        return first, (first.exp() * y[:, 1]).sum(), y if base == "output" else y[:, 2]

    def story(compile):
        x = torch.randn(4, 3, requires_grad=True)
        first, loss, _ = compile(function)(x)
        first.register_hook(lambda gradient: gradient * 5)
        first.retain_grad()
        loss.backward()
        return x.grad, first.grad

    agree(story)


@pytest.mark.parametrize("creates_graph", [False, True])
def test_a_written_input_gets_the_gradient_of_its_later_uses(creates_graph):
    def story(compile):
        x = torch.randn(5, requires_grad=True)
        hidden = x * 2
        loss = compile(lambda hidden: (hidden.exp().sum(), hidden.relu_(), hidden.sin().sum())[::2])(hidden)
        hidden.register_hook(lambda gradient: gradient * 5)
        return hidden, grad(sum(loss), (x, hidden), create_graph=creates_graph)

    agree(story, strict=not creates_graph)


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_an_overwritten_input_gets_its_new_history(needs_gradient):
    def story(compile):
        x, kept = torch.randn(5, requires_grad=True), torch.zeros(5, requires_grad=needs_gradient) * 1
        loss = compile(lambda x, kept: kept.copy_(x.exp()).sin().sum())(x, kept)
        return grad(loss + kept.square().sum(), (x, kept))

    agree(story)


def test_a_hook_after_a_graph_break():
    def loss(x):
        hidden = x.sin()
        out = (hidden * hidden).sum()
        if out.item() > 0:
            hidden.register_hook(lambda gradient: gradient * 0.1)
        return out

    agree(lambda compile: grad(compile(loss)(x := torch.randn(5, requires_grad=True)), x), strict=False)


def test_independent_outputs_in_turn_leave_each_others_history_alone():
    def story(compile):
        x, y, scale = (torch.randn(5, requires_grad=True) for _ in range(3))
        first, second = compile(lambda a, b: ((a * scale).sin(), (b * scale).cos()))(x.exp(), y.tanh())
        first.sum().backward()
        assert y.grad is None
        second.sum().backward()
        return x.grad, y.grad, scale.grad

    agree(story)


def test_a_step_of_a_gan():
    def story(compile):
        maker, critic = nn.Linear(3, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))

        def step(noise):
            fake = maker(noise).tanh()
            critic(fake.detach()).mean().backward()
            (-critic(fake)).square().mean().backward()

        compile(step)(torch.randn(5, 3))
        return [weight.grad for weight in (*maker.parameters(), *critic.parameters())]

    agree(story, strict=False)


def test_each_row_of_unbind_has_its_own_backward_pass():
    def story(compile):
        x = torch.randn(3, 4, requires_grad=True)
        for row in compile(lambda x: x.unbind())(x):
            row.square().sum().backward()
        return x.grad

    agree(story)


def test_a_buffer_that_takes_on_a_gradient():
    class Counted(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("load", torch.zeros(4))

        def forward(self, x):
            gates = super().forward(x).softmax(-1)
            self.load.add_(gates.sum(0))
            return gates * x

    def story(compile):
        fast = compile(layer := Counted())
        for _ in range(3):
            fast(torch.randn(3, 4)).sum().backward()
        return layer.weight.grad, layer.load.detach()

    agree(story)


@pytest.mark.parametrize("is_reentrant", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_a_quantization_aware_model_under_a_checkpoint(is_reentrant):
    def story(compile):
        model = fuseline.quantization.prepare(nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)))
        fast = compile(model)
        for scale in (1, 5):
            model.zero_grad()
            x = (torch.randn(32, 16) * scale).requires_grad_()
            checkpoint(fast, x, use_reentrant=is_reentrant).square().sum().backward()
        return model[0].weight.grad, list(model.buffers())

    agree(story, 1e-3)


def test_an_input_that_takes_on_the_result_is_still_freed():
    fast = fuseline.compile(torch.exp, strict=True)
    for _ in range(2):  # Dynamo may keep the input that it traced
        x = torch.randn(5, requires_grad=True) * 1
        x += fast(x)
    memory = torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage())
    del x
    gc.collect()
    assert memory.expired()


def test_an_op_in_place_makes_two_outputs_one_tensor():
    def model(x):
        doubled = x + x
        return doubled + 1, doubled.mul_(3), doubled

    def story(run):
        x = torch.linspace(-1, 1, 7, requires_grad=True)
        _, first, second = run(x)
        first.retain_grad()
        (first.sum() + 2 * second.sum()).backward()
        return x.grad, first.grad, second.grad, first is second

    assert_close(story(fuseline.compile(model, strict=True)), story(model))


def test_a_later_program_of_a_pass_reads_what_an_earlier_one_did_not():
    def story(compile):
        x = torch.randn(5, requires_grad=True)
        first, second, loss = compile(lambda x: (h := x * 2, k := h.sin(), (k * h).sum()))(x)
        return grad(loss, (first, second, x))

    agree(story)


def test_gradients_share_no_memory():
    def story(compile):
        weights = leaves((6, 4), 24, (1, 6, 4))
        compile(lambda a, b, c: (a + b.view(6, 4) + c[0]).sin().sum())(*weights).backward()
        for factor, weight in enumerate(weights, 2):
            weight.grad.mul_(factor)
        return [weight.grad for weight in weights]

    agree(story)


def views_of_a_product(x, weight):
    hidden = x @ weight  # itself a view, of a product of matrices
    half = hidden[:, x.shape[1] // 2 :]
    corner = half.transpose(0, 1)[0]
    return corner, hidden, half, corner.sin().sum() + half.cos().sum()


def views_of_a_written_input(x, weight):
    first = x[0]
    early = first * 2
    x.add_(weight[0])
    return first, first[1:], (first * 3).sin().sum() + early.sum()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient


VIEWS = {
    "pooled": lambda x, weight: (hidden := x @ weight, hidden[:, 0]),
    "used inside": views_of_a_product,
    "nothing else": lambda x, _: (rows := x.flatten(0, 1), rows[0]),
    "written": views_of_a_written_input,
    "reversed": lambda x, _: (hidden := x.tanh(), turned := Reversed.apply(hidden), turned.sin().sum()),
    "reversed input": lambda x, _: (Reversed.apply(x).flatten(),),
}


@pytest.mark.parametrize("form", VIEWS)
@pytest.mark.parametrize(
    ("dynamic", "creates_graph"),
    [(False, False), (False, True), pytest.param(True, False, marks=pytest.mark.sweep)],
)
def test_a_returned_view_passes_its_gradient_back_the_way_it_was_made(form, dynamic, creates_graph):
    def story(compile):
        x, weight = leaves((2, 5, 3), (3, 3))
        outputs = compile(VIEWS[form])(x * 1, weight)
        loss = sum(output.cos().sum() for output in outputs)
        return grad(loss, (x, *outputs), create_graph=creates_graph)

    agree(story, dynamic=dynamic, strict=not creates_graph)


def test_a_view_and_its_detached_twin():
    def twins(x):
        turned, part = (x * 2).T, x.sin()[1:]
        return turned, turned.detach(), part, part.detach(), part.T, (own := x.cos()), own.detach().T

    def story(compile):
        outputs = compile(twins)(*leaves((3, 3)))
        return outputs, [output.requires_grad for output in outputs]

    agree(story)


def test_a_backward_with_side_effects_has_them_once_and_only_if_it_is_reached():
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, total):
            ctx.total = total
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            ctx.total.add_(gradient.norm() + 1)
            return gradient, None

    def story(compile):
        (x,), total = leaves(5), torch.zeros(())
        fast = compile(lambda x: (hidden := x.tanh(), Counted.apply(hidden, total).sin().sum()))
        fast(x)[0].sum().backward()
        hidden, loss = fast(x)
        return grad(loss, (hidden, x)), total

    agree(story, strict=False)


def with_a_distribution(x, scale):
    hidden = checkpoint(lambda x: x.tanh().sin(), x, use_reentrant=False)
    return hidden, torch.distributions.Normal(hidden, scale, validate_args=True).log_prob(x).sum()


def with_an_assertion(x, scale):
    torch._assert_async((scale > 0).all(), "a scale is not positive")
    return (hidden := x.tanh()), (hidden * hidden).sum()


@pytest.mark.parametrize("function", [with_a_distribution, with_an_assertion])
def test_a_check_in_the_graph_hides_no_gradient(function):
    def story(compile):
        (x,), fast = leaves(5), compile(function)
        with pytest.raises((ValueError, RuntimeError)):
            fast(x, -torch.ones(5))
        hidden, loss = fast(x, torch.ones(5))
        return grad(loss, (hidden, x))

    agree(story, strict=function is with_a_distribution)
