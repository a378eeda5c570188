"""A linear layer and its cross entropy, computed a few rows at a time."""

import pytest
import torch
import torch.nn.functional as F
from stories import agree
from torch import nn
from torch.autograd import grad
from training import leaves, saved_elements

import fuseline
from fuseline.compiler.autograd import linear_loss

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
