"""Code that never asked for Fuseline behaves as it did, also while another thread traces."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import assert_same
from torch import nn
from torch.distributions import Distribution, Normal

import fuseline
from fuseline.compiler.patches.dynamo import lasting


def during_a_trace(work):
    """What `work()` gives in another thread, while this one is in the middle of compiling."""
    results = []

    def meanwhile(module):
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(work).result())

    fuseline.compile(lambda x: x + 1, passes=[meanwhile], strict=True)(torch.ones(3))
    return results[0]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_in_another_thread_keeps_its_fast_path():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 6, 8), torch.arange(6) >= torch.tensor([[6], [3]])
    encode = torch.no_grad()(lambda: model(x, src_key_padding_mask=padding))
    assert_same(during_a_trace(encode), encode(), exact=True)


def test_another_thread_is_not_told_that_it_compiles():
    assert not during_a_trace(lambda: bool(torch.compiler.is_compiling()))


def test_another_threads_random_numbers_do_not_come_again():
    expected = [torch.rand(4) for _ in range(2)]
    torch.manual_seed(0)
    assert_same([during_a_trace(lambda: torch.rand(4)), torch.rand(4)], expected, exact=True)


def test_another_threads_python_random_numbers_do_not_come_again():
    random.seed(0)
    start, expected = random.getstate(), [random.random(), random.random()]
    random.setstate(start)
    assert [during_a_trace(random.random), random.random()] == expected
    random.setstate(start)
    assert random.random() == expected[0]


def test_distributions_still_validate(monkeypatch):
    monkeypatch.setattr(Distribution, "_validate_args", True)  # torch.compile, in other tests, turns it off
    lasting.prepare_torch.cache_clear()
    fuseline.compile(lambda x: x + 1)(torch.ones(3))
    with pytest.raises(ValueError, match="scale"):
        Normal(0, -1)


def test_other_back_ends_are_traced_as_before():
    seen = []

    def backend(graph, inputs):
        seen.append(torch._dynamo.config.skip_nnmodule_hook_guards)
        return graph.forward

    torch.compile(lambda x: x + 1, backend="fuseline")(torch.ones(3))
    torch.compile(lambda x: x + 2, backend=backend)(torch.ones(3))
    assert seen == [True]
