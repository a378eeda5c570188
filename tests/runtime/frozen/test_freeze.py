"""Frozen weights are prepared once, shared, freed, and never stale."""

import copy
import ctypes
import gc
import pickle
import sys
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fuseline
from fuseline.runtime.frozen import prepared

SIZE = 96
SPOT = (3, 50)


class Net(nn.Module):
    """The exponentials follow from weights alone, so they are prepared whatever else is."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(SIZE, SIZE))
        self.register_buffer("table", torch.randn(SIZE, SIZE))

    def forward(self, x):
        return x * self.weight.exp() + self.table.exp()


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def made(monkeypatch):
    """Weak references to the tensors that get prepared."""
    references, copy_of = [], prepared._Slabs.copy_of

    def noting(slabs, tensor):
        references.append(weakref.ref(result := copy_of(slabs, tensor)))
        return result

    monkeypatch.setattr(prepared._Slabs, "copy_of", noting)
    return references


def frozen(model, **options):
    return fuseline.compile(model, freeze=True, strict=True, **options)


def agree(fast, model, shape=(SIZE, SIZE)):
    x = torch.randn(shape, dtype=next(model.parameters()).dtype)
    assert_close(fast(x), model(x), rtol=2e-5, atol=2e-5)


def alive(references):
    gc.collect()
    return sum(reference() is not None for reference in references)


def nudged(tensor):
    tensor = tensor.clone()
    tensor[SPOT] += 1
    return tensor


def load_state_dict(model, **options):
    model.load_state_dict({name: nudged(tensor) for name, tensor in model.state_dict().items()}, **options)


def step(model, **options):
    model.weight.grad = nudged(torch.zeros(SIZE, SIZE))
    torch.optim.SGD(model.parameters(), lr=0.5, **options).step()


def compiled_step(model):
    model.weight.grad = nudged(torch.zeros(SIZE, SIZE))
    fuseline.compile(torch.optim.SGD(model.parameters(), lr=0.5).step)()


def rewrap(model):
    model.weight.data[SPOT] += 1
    model.weight = nn.Parameter(model.weight.data)


def offload(model):
    storage, elements = model.weight.untyped_storage(), nudged(model.weight)
    storage.resize_(0)
    storage.resize_(elements.nbytes)
    model.weight.data.copy_(elements)


CHANGES = {
    "load_state_dict": load_state_dict,
    "load_state_dict assigning": lambda model: load_state_dict(model, assign=True),
    "step": step,
    "fused step": lambda model: step(model, fused=True),
    "new parameter": lambda model: setattr(model, "weight", nn.Parameter(nudged(model.weight))),
    "new parameter in the same memory": rewrap,
    "new buffer": lambda model: setattr(model, "table", nudged(model.table)),
    "new data": lambda model: setattr(model.weight, "data", nudged(model.weight)),
    "to and fro": lambda model: model.to(torch.bfloat16).to(torch.float32),
    "one element": lambda model: model.weight[SPOT].add_(1),
    "one element through data": lambda model: model.weight.data[SPOT].add_(1),
    "every other sign": lambda model: model.weight.data[5, 1::2].neg_(),
    "two rows swapped": lambda model: model.table.data[:2].copy_(model.table[:2].flip(0)),
    "out=": lambda model: torch.neg(model.weight[1], out=model.table.data[2]),
    "state_dict": lambda model: model.state_dict()["table"][SPOT].add_(1),
    "storage": lambda model: model.table.untyped_storage().__setitem__(1003, 62),
    "compiled write": lambda model: fuseline.compile(torch.Tensor.neg_)(model.weight.data[7]),
    "compiled step": compiled_step,
    "offloaded and back": offload,
    "fresh pointer": lambda model: ctypes.memset(model.table[9].data_ptr(), 0, 4),
    "numpy": lambda model: model.table.numpy()[4].fill(0.5),
    "shared memory": lambda model: model.share_memory().weight.data[SPOT].add_(1),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_changes_are_seen(mode, made):
    with mode():
        model = Net().eval()
        fast = frozen(model)
        agree(fast, model)
        for name, change in CHANGES.items():
            count = len(made)
            agree(fast, model)
            assert len(made) == count, f"prepared needlessly before {name}"
            change(model)
            agree(fast, model)
            assert len(made) > count, name
    assert alive(made) == 2


def test_a_conversion_is_seen():
    model = Net().eval()
    fast = frozen(model)
    agree(fast, model)
    agree(fast, model.double())


def test_a_row_of_a_tied_embedding_is_set_through_data():
    model = nn.Sequential(nn.Embedding(1000, 64), nn.Linear(64, 1000, bias=False)).eval()
    model[1].weight = model[0].weight
    fast, ids = frozen(model), torch.arange(8)
    fast(ids)
    model[0].weight.data[5] = torch.randn(64)
    assert_close(fast(ids), model(ids), rtol=1e-4, atol=1e-4)


@torch.inference_mode()
def test_a_row_of_a_weight_made_under_inference_mode_is_cleared():
    fast = frozen(model := nn.Sequential(nn.Linear(SIZE, SIZE)).eval())
    agree(fast, model)
    model[0].weight[3].zero_()
    agree(fast, model)


def test_freezing_leaves_modules_and_optimizers_as_they_were():
    with torch.inference_mode():
        agree(frozen(model := Net().eval()), model)
    assert not hasattr(nn.Module._load_from_state_dict, "__wrapped__")
    assert not sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks


@pytest.mark.parametrize("compile", [frozen, lambda model: frozen(lambda x: model(x)), "torch"])
def test_refresh(compile, made):
    model = Net().eval()
    is_torch = compile == "torch"
    fast = torch.compile(model, backend="fuseline", options={"freeze": True}) if is_torch else compile(model)
    element = ctypes.c_float.from_address(model.weight[SPOT].data_ptr())
    agree(fast, model)
    element.value += 1
    fuseline.refresh(fast)
    agree(fast, model)
    assert (len(made), alive(made)) == (4, 2)


def test_refresh_refuses_what_is_no_model():
    with pytest.raises(fuseline.Error, match="Cannot refresh"):
        fuseline.refresh(None)


def test_without_freeze_any_change_is_seen(made):
    model = Net().eval()
    fast = fuseline.compile(model, strict=True)
    agree(fast, model)
    model.weight.data[SPOT] += 1
    agree(fast, model)
    assert not made


def test_training_mode_and_gradients_run_unfrozen(made):
    model = Net().eval()
    fast = frozen(model)
    agree(fast, model)
    model.weight.data[SPOT] += 1
    agree(fast.train(), model)
    with torch.enable_grad():
        fast.eval()(torch.ones(SIZE, SIZE)).sum().backward()
    assert_close(model.weight.grad, model.weight.exp())
    assert len(made) == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_batch_norm_statistics_gathered_between_evaluations(mode, made):
    with mode():
        model = nn.Sequential(nn.Linear(SIZE, SIZE), nn.BatchNorm1d(SIZE)).eval()
        fast = frozen(model)
        agree(fast, model)
        assert made
        for trained in (model, fast):
            trained.train()(torch.randn(SIZE, SIZE))
            agree(fast.eval(), model)
        model[1].running_var.data[SPOT[1]] += 1
        agree(fast, model)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_buffer_that_one_graph_writes_and_another_reads(mode):
    class Remembering(Net):
        def forward(self, x, write=False):
            if write:
                self.table[SPOT] += 1
            return super().forward(x)

    with mode():
        model = Remembering().eval()
        fast, twin, x = frozen(model), copy.deepcopy(model), torch.randn(SIZE, SIZE)
        for write in (False, True, False, True, True, False):
            assert_close(fast(x, write), twin(x, write))


def test_only_parameters_and_buffers_are_frozen(made):
    model = Net().eval()
    model.plain, marked = torch.randn(SIZE, SIZE), torch.randn(SIZE, SIZE)
    torch._dynamo.mark_static_address(marked)
    fast = frozen(lambda x: x * model.plain.exp() + marked.exp())
    fast(torch.randn(SIZE, SIZE))
    assert not made


def test_training_one_model_leaves_another_prepared(made):
    teacher = Net().eval()
    fast = frozen(teacher)
    agree(fast, teacher)
    step(Net(), fused=True)
    agree(fast, teacher)
    assert len(made) == 2


def test_instances_that_share_a_graph_keep_their_own_weights(made):
    cls = fuseline.compile(Net, freeze=True, strict=True)
    models = [cls().eval(), cls().eval()]
    for model in models * 2:
        agree(model, eager_twin(model))
    assert len(made) == 4
    del models[0]
    assert alive(made) == 2


def eager_twin(model):
    eager = Net()
    eager.load_state_dict(model.state_dict())
    return eager


def test_graphs_and_threads_share_one_set(made):
    model = Net().eval()
    fast, results = frozen(model), {}
    inputs = [torch.randn(batch, SIZE, SIZE) for batch in (1, 2, 3, 4, 5, 6)]

    def serve(at):
        with torch.no_grad():
            results[at] = fast(inputs[at])

    threads = [threading.Thread(target=serve, args=(at,)) for at in range(len(inputs))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close([results[at] for at in range(len(inputs))], [model(x) for x in inputs])
    assert len(made) == 2
    assert all(reference().data_ptr() % 64 == 0 for reference in made)


def test_prepared_weights_are_freed_with_the_compiled_model(made):
    model = Net().eval()
    fast = frozen(model)
    agree(fast, model)
    assert alive(made) == 2
    del fast
    assert alive(made) == 0


def test_a_copy_is_frozen_too_and_explain_counts_no_preparation(made):
    model = Net().eval()
    fast = pickle.loads(pickle.dumps(frozen(model)))
    assert len(fuseline.explain(fast, torch.randn(SIZE, SIZE)).kernels) == 1
    assert len(made) == 2
    agree(fast, model)
