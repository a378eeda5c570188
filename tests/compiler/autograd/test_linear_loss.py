"""A linear layer and its cross entropy, computed a few rows at a time."""

import pytest
import torch
import torch.nn.functional as F
from stories import agree
from torch import nn
from torch.autograd import grad
from torch.testing import assert_close
from training import leaves, saved_elements

import fuseline
from fuseline.compiler.autograd import chunked_loss, linear_loss

ROWS, FEATURES, CLASSES = 64, 4, 37


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(linear_loss, "LEAST_BYTES", 0)


def loss_of(x, weight, labels, bias=None, **options):
    return F.cross_entropy(F.linear(x, weight, bias).view(-1, CLASSES), labels.flatten(), **options)


@pytest.mark.parametrize("target", ["cpp", pytest.param("triton", marks=pytest.mark.sweep)])
def test_loss_and_gradients(target):
    def story(compile):
        x, weight, bias = leaves((2, ROWS // 2, FEATURES), (CLASSES, FEATURES), CLASSES)
        fast, labels, results = compile(loss_of), torch.randint(CLASSES, (2, ROWS // 2)), []
        for ignored in (slice(0), slice(0, None, 3), slice(None)):
            labels[:, ignored] = -100
            loss = fast(x, weight, labels, bias)
            results.append((loss.nan_to_num(-1), grad(loss * 3, (x, weight, bias))))
        return results

    agree(story, 1e-5, target=target)


def test_no_logits_are_saved_unless_the_caller_gets_them():
    (x, weight), labels = leaves((ROWS, FEATURES), (CLASSES, FEATURES)), torch.randint(CLASSES, (ROWS,))
    assert saved_elements(fuseline.compile(loss_of, strict=True), x, weight, labels) < ROWS * CLASSES / 2

    def story(compile):
        def both(x):
            return F.cross_entropy(logits := F.linear(x, weight), labels), logits

        loss, logits = compile(both)(x)
        return grad(loss, (logits, weight))

    agree(story)


def test_a_sum_over_uneven_chunks_has_a_second_derivative_and_checks_its_labels():
    def story(compile):
        layer, labels = nn.Linear(FEATURES, CLASSES).requires_grad_(False), torch.randint(CLASSES, (19,))
        criterion, (x,) = nn.CrossEntropyLoss(reduction="sum", ignore_index=1), leaves((19, FEATURES))
        fast = compile(lambda x, labels: criterion(layer(x), labels))
        with pytest.raises(IndexError):
            fast(x, labels + CLASSES)
        (slope,) = grad(fast(x, labels), x, create_graph=True)
        with torch.no_grad():
            plain = fast(x, labels)
        return plain, grad(fast(x, labels), x), grad(slope.square().sum(), x)

    agree(story, strict=False)


def test_a_write_between_the_layer_and_the_loss_is_not_seen():
    def loss(x, weight, labels):
        logits = F.linear(x, weight)
        x[0] += 1
        return F.cross_entropy(logits, labels)

    weight, labels = torch.randn(CLASSES, FEATURES), torch.randint(CLASSES, (ROWS,))
    agree(lambda compile: compile(loss)(torch.randn(ROWS, FEATURES), weight, labels))


SHARES = torch.arange(CLASSES) % 5 / 2


def rows_of(logits):
    return logits.reshape(-1, logits.size(-1))


def after_autocast(x, weight, bias, labels):
    with torch.autocast("cpu"):
        logits = x @ weight.T
    return F.cross_entropy(rows_of(logits[..., :-1, :].float()), labels[:, 1:].flatten()) + bias.sum()


def in_float16(x, weight, bias, labels):
    with torch.autocast("cpu", torch.float16):
        return loss_of(x, weight, labels, bias) * 1024


def through(change, pick=torch.flatten, **options):
    def loss(x, weight, bias, labels):
        return F.cross_entropy(change(F.linear(x, weight, bias)), pick(labels), **options)

    return loss


CHUNKED = {
    "weights": through(rows_of, weight=SHARES),
    "smoothing": through(rows_of, label_smoothing=0.2, reduction="sum"),
    "both": through(rows_of, weight=SHARES, label_smoothing=0.2),
    "unreduced": through(lambda z: z.transpose(1, 2), torch.clone, weight=SHARES, reduction="none"),
    "one sequence": through(lambda z: z[1][2:], lambda labels: labels[0, 2:]),
    "autocast": after_autocast,
    "float16": in_float16,
}
WHOLE = {
    "shuffled": through(lambda z: z.transpose(1, 2).reshape(-1, CLASSES)),
    "rows swapped": through(lambda z: z.permute(1, 2, 0), torch.t),
    "classes along rows": through(lambda z: z, lambda labels: labels),
    "some classes": through(lambda z: rows_of(z[..., 1:]), lambda labels: labels.flatten().clamp_max(9)),
    "rounded": through(lambda z: rows_of(z.to(torch.bfloat16).float())),
    "sliced late": through(lambda z: rows_of(z)[3:], lambda labels: labels.flatten()[3:]),
}


def operands(length=CLASSES):
    labels = torch.randint(CLASSES, (2, length))
    labels[0, ::3] = -100
    return *leaves((2, length, FEATURES), (CLASSES, FEATURES), CLASSES), labels


def loss_and_gradients(function, inputs):
    loss = function(*inputs)
    return loss, grad(loss, inputs[:3], torch.arange(loss.numel()).view(loss.shape).cos())


def assert_near(ours, theirs, tolerance):
    for our, their in zip((ours[0], *ours[1]), (theirs[0], *theirs[1]), strict=True):
        assert_close(our, their, rtol=0, atol=tolerance * their.abs().max().item())


@pytest.mark.parametrize("form", [*CHUNKED, *WHOLE])
def test_each_form_is_rewritten_or_left_alone(form):
    """The rewritten graph runs in PyTorch here, which saves building its kernels."""
    function, inputs, found = (CHUNKED | WHOLE)[form], operands(), []

    def rewrite(captured, _):
        def run(*given):
            with linear_loss.chunked(captured):
                found.extend(captured.graph.find_nodes(op="call_function", target=chunked_loss.loss))
                return captured(*given)

        return run

    torch.compiler.reset()
    ours = loss_and_gradients(torch.compile(function, backend=rewrite, fullgraph=True, dynamic=False), inputs)
    tolerance = {"autocast": 2e-2, "float16": 2e-3}.get(form, 1e-5)
    assert_near(ours, loss_and_gradients(function, inputs), tolerance)
    assert len(found) == (form in CHUNKED)


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["cpp", "triton"])
@pytest.mark.parametrize(("form", "tolerance"), [("both", 1e-5), ("unreduced", 1e-5), ("autocast", 2e-2)])
def test_one_graph_serves_all_large_sizes(form, tolerance, target):
    graphs = []
    fast = fuseline.compile(CHUNKED[form], strict=True, dynamic=True, target=target)
    for length in (29, 50, 41):
        inputs = operands(length)
        assert_near(loss_and_gradients(fast, inputs), loss_and_gradients(CHUNKED[form], inputs), tolerance)
        assert saved_elements(fast, *inputs) < length * CLASSES
        graphs.append(fuseline.explain(fast, *inputs).kernels[0].source)
    assert graphs[0] is graphs[1] is graphs[2]


@pytest.mark.sweep
def test_a_size_with_a_range_gets_no_guard():
    inputs = operands()
    for tensor in (inputs[0], inputs[3]):
        torch._dynamo.mark_dynamic(tensor, 1, min=2, max=100)
    fast = fuseline.compile(CHUNKED["weights"], strict=True)
    assert_near(loss_and_gradients(fast, inputs), loss_and_gradients(CHUNKED["weights"], inputs), 1e-5)
