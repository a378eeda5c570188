"""A distribution inside compiled code validates its arguments as in eager, and stays in one graph."""

import pytest
import torch
from harness import assert_same
from torch.distributions import Bernoulli, Categorical, Distribution, MultivariateNormal, Normal

import fuseline


@pytest.fixture(autouse=True)
def validating(monkeypatch):
    monkeypatch.setattr(Distribution, "_validate_args", True)  # torch.compile, in other tests, turns it off


def evidence(mean, deviation, pixels):
    return Bernoulli(logits=mean).log_prob(pixels).sum() + Normal(mean, deviation).entropy().sum()


@pytest.mark.parametrize("has_gradients", [False, True])
def test_parameters_and_values_are_checked(has_gradients):
    mean, deviation, pixels = torch.randn(5, requires_grad=has_gradients), torch.rand(5), torch.ones(5)
    fast = fuseline.compile(evidence, strict=True)
    results = [run(mean, deviation, pixels) for run in (fast, evidence)]
    assert_same(*results)
    if has_gradients:
        assert_same(*(torch.autograd.grad(result, mean) for result in results))
    for wrong in [(-deviation, pixels), (deviation, pixels / 2)]:
        with pytest.raises(ValueError):
            fast(mean, *wrong)


def test_a_policy_with_nan_logits_raises():
    fast = fuseline.compile(lambda logits: Categorical(logits=logits).entropy(), strict=True)
    logits = torch.randn(3, 4)
    assert_same(fast(logits), Categorical(logits=logits).entropy())
    with pytest.raises(ValueError):
        fast(logits * torch.nan)


def test_a_covariance_is_checked_in_one_graph():
    def density(covariance):
        return MultivariateNormal(torch.zeros(2), covariance).log_prob(torch.ones(2))

    fast = fuseline.compile(density, fullgraph=True)
    assert_same(fast(2 * torch.eye(2)), density(2 * torch.eye(2)))
    with pytest.raises(ValueError):
        fast(torch.tensor([[2.0, 1], [0, 2]]))
