"""Compiled steps of optimizers follow eager's, state and all."""

import copy
import warnings
from functools import partial, wraps

import pytest
import torch
from torch import optim
from torch.testing import assert_close

import fuseline
from fuseline.compiler.autograd import aot

SHAPES = [(70, 125), (64,), (3, 5, 2), (), (0, 4), (9,)]


def make_parameters(dtype=torch.float32):
    torch.manual_seed(0)
    values = [torch.randn(shape).to(dtype) for shape in SHAPES]
    values[2] = values[2].permute(2, 0, 1)
    return [torch.nn.Parameter(value) for value in values]


def run(make_optimizer, compile_step, dtype=torch.float32, steps=4):
    parameters = make_parameters(dtype)
    optimizer = make_optimizer([{"params": parameters[:2]}, {"params": parameters[2:], "lr": 0.02}], lr=0.05)
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    step = compile_step(optimizer.step)
    for at in range(steps):
        for number, parameter in enumerate(parameters):
            parameter.grad = (
                None if (number, at) in ((1, 0), (5, 2)) else torch.randn(parameter.shape).to(dtype)
            )
        step()
        schedule.step()
    return parameters, optimizer.state_dict()["state"]


def compare(make_optimizer, dtype=torch.float32, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        ours = run(make_optimizer, partial(fuseline.compile, **{"strict": True, **options}), dtype)
    tolerance = {"atol": 0.03, "rtol": 0.03} if dtype.itemsize == 2 else {}
    assert_close(ours, run(make_optimizer, lambda step: step, dtype), **tolerance)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        optim.SGD,
        partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
        partial(optim.SGD, momentum=0.8, dampening=0.3, maximize=True),
        partial(optim.Adam, weight_decay=0.1, betas=(0.3, 0.9)),
        partial(optim.AdamW, maximize=True),
        partial(optim.AdamW, amsgrad=True, betas=(0.9, 0.5)),
    ],
)
def test_steps_and_state_follow_eager(make_optimizer):
    compare(make_optimizer)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        partial(optim.Adadelta, weight_decay=0.1),
        partial(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.5),
        partial(optim.Adamax, maximize=True),
        partial(optim.ASGD, t0=1),
        partial(optim.NAdam, weight_decay=0.1, decoupled_weight_decay=True),
        partial(optim.RMSprop, centered=True, momentum=0.5, foreach=True),
        optim.RAdam,
        optim.Rprop,
    ],
)
def test_traced_steps_follow_eager(make_optimizer):
    ours = run(make_optimizer, fuseline.compile(strict=True), steps=8)
    assert_close(ours, run(make_optimizer, lambda step: step, steps=8))


def test_adafactor_follows_eager_and_compiles_once():
    results, graphs = [], []
    for compile_step in (fuseline.compile(strict=True, passes=graphs.append), lambda step: step):
        parameters = make_parameters()[:4]
        optimizer = optim.Adafactor(parameters, 0.1, weight_decay=0.1, maximize=True)
        schedule, step = optim.lr_scheduler.ExponentialLR(optimizer, 0.8), compile_step(optimizer.step)
        for _ in range(3):
            with_gradients(parameters), step(), schedule.step()
        results.append((parameters, optimizer.state_dict()["state"]))
    assert_close(*results)
    assert len(graphs) == 1


def test_sparse_adam_follows_eager_and_compiles_once():
    results, graphs = [], []
    for compile_step in (fuseline.compile(strict=True, passes=graphs.append), lambda step: step):
        torch.manual_seed(0)
        table = torch.nn.Embedding(20, 6, sparse=True)
        optimizer = optim.SparseAdam(table.parameters(), 0.1, maximize=True)
        schedule, step = optim.lr_scheduler.ExponentialLR(optimizer, 0.8), compile_step(optimizer.step)
        for count in (9, 0, 30, 14):
            optimizer.zero_grad()
            table(torch.randint(20, (count,))).sin().sum().backward()
            step(), schedule.step()
        results.append((table.weight, optimizer.state_dict()["state"]))
    assert_close(*results)
    assert len(graphs) == 1
    table.weight.grad = torch.ones(20, 6)
    with pytest.raises(RuntimeError, match="only sparse"):
        fuseline.compile(optimizer.step)()


@pytest.mark.sweep
def test_muon_under_a_schedule_compiles_once_more_at_most(monkeypatch):
    results, graphs, lower = [], [], aot.lower
    monkeypatch.setattr(aot, "lower", lambda graph, *rest: graphs.append(graph) or lower(graph, *rest))
    for compile_step in (fuseline.compile(strict=True), lambda step: step):
        parameters = make_parameters()[:1]
        optimizer = optim.Muon(parameters, 0.1)
        schedule, step = optim.lr_scheduler.ExponentialLR(optimizer, 0.8), compile_step(optimizer.step)
        for _ in range(4):
            with_gradients(parameters), step(), schedule.step()
        results.append(parameters)
    assert_close(*results, atol=3e-3, rtol=0)
    assert len(graphs) in (1, 2)


def test_a_users_optimizer_under_a_schedule_is_captured():
    class Signed(optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for parameter in (weight for weight in group["params"] if weight.grad is not None):
                    parameter.add_(parameter.grad.sign(), alpha=-group["lr"])

    weight = torch.nn.Parameter(torch.zeros(3))
    weight.grad, optimizer = torch.tensor([-2.0, 0, 5]), Signed([weight], {"lr": 1.0})
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.step = fuseline.compile(optimizer.step, strict=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for _ in range(3):
            optimizer.step(), schedule.step()
    assert weight.tolist() == [1.75, 0, -1.75]


def test_tensors_may_move_and_change_their_layout_between_steps():
    results = []
    for compile_step in (fuseline.compile(strict=True), lambda step: step):
        parameters = with_gradients(make_parameters())
        step = compile_step(optim.Adam(parameters, 0.1).step)
        step(), step()
        parameters[1].data = parameters[1].data.clone()
        step()
        parameters[0].grad = parameters[0].grad.T.contiguous().T
        step(), step()
        results.append(parameters)
    assert_close(*results)


def test_a_schedule_keeps_a_traced_steps_kernel():
    optimizer = optim.RMSprop(with_gradients(make_parameters()), momentum=0.9)
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    step = fuseline.compile(optimizer.step, strict=True)
    (kernel,) = fuseline.explain(step).kernels
    step(), schedule.step()
    assert fuseline.explain(step).kernels[0].source is kernel.source


@pytest.mark.parametrize("is_inside", [False, True])
def test_clipping_takes_a_generator(is_inside):
    models = [torch.nn.ParameterList(with_gradients(make_parameters()[:3])) for _ in range(2)]
    clip = torch.nn.utils.clip_grad_norm_
    if is_inside:
        norm = fuseline.compile(lambda: clip(models[0].parameters(), 0.1), strict=True)()
    else:
        norm = fuseline.compile(clip, strict=True)(models[0].parameters(), 0.1)
    assert_close(norm, clip(models[1].parameters(), 0.1))
    assert_close(*([weight.grad for weight in model] for model in models))


def test_other_types():
    compare(optim.AdamW, torch.bfloat16)
    compare(partial(optim.SGD, momentum=0.9), torch.float64)


def test_on_triton(request):
    targets = pytest.importorskip("targets")
    with targets.bound_variants() as variants:
        compare(optim.AdamW, target="triton")
    targets.build_share(variants, request.config.getoption("builds"))


@pytest.mark.gpu
def test_on_a_gpu():
    results = []
    for compile_step in (fuseline.compile(strict=True), lambda step: step):
        parameters = [torch.nn.Parameter(weight.detach().cuda()) for weight in make_parameters()]
        step = compile_step(optim.AdamW(with_gradients(parameters)).step)
        results.append([step(), step(), parameters])
    assert_close(*results)


def with_gradients(parameters):
    for parameter in parameters:
        parameter.grad = parameter.detach().cos()
    return parameters


def test_one_kernel_serves_all_groups_and_rates():
    first, *rest = with_gradients(make_parameters())
    optimizer = optim.AdamW([{"params": [first], "weight_decay": 0}, {"params": rest}])
    step = fuseline.compile(optimizer.step, strict=True)
    (kernel,) = fuseline.explain(step).kernels
    optimizer.param_groups[0]["lr"] = 0.5
    optimizer.add_param_group({"params": with_gradients(make_parameters()), "maximize": True})
    assert fuseline.explain(step).kernels[0].source is kernel.source


def test_closures_hooks_and_versions():
    weight, seen = torch.nn.Parameter(torch.ones(5)), []
    optimizer = optim.SGD([weight], lr=0.25)
    optimizer.step = fuseline.compile(optimizer.step, strict=True)
    schedule = optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.register_step_pre_hook(lambda *_: seen.append(weight[0].item()))
    optimizer.register_step_post_hook(lambda *_: seen.append(weight[0].item()))
    loss = weight.square().sum()
    with torch.no_grad():
        assert optimizer.step(lambda: loss.backward(retain_graph=True) or loss) is loss
    schedule.step()
    assert seen == [1, 0.5]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_loaded_state_is_used():
    ours, theirs = (optim.Adam(with_gradients(make_parameters())) for _ in range(2))
    step = fuseline.compile(ours.step, strict=True)
    step()
    for _ in range(3):
        theirs.step()
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    step(), theirs.step()
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


def test_what_the_kernel_cannot_do_runs_in_pytorch():
    weight = torch.nn.Parameter(torch.zeros(3, 2))
    weight.grad = torch.ones(3, 2).to_sparse()
    optimizer = optim.SGD([weight], lr=1)
    with pytest.raises(fuseline.Unsupported, match="strided"):
        fuseline.compile(optimizer.step, strict=True)()
    assert [fallback.op for fallback in fuseline.explain(optimizer.step).fallbacks] == ["SGD.step"]
    fuseline.compile(optimizer.step)()
    assert_close(weight.detach(), -torch.ones(3, 2))


def test_a_state_of_the_wrong_shape_raises():
    optimizer = optim.SGD(with_gradients(make_parameters()[:1]), momentum=0.9)
    step = fuseline.compile(optimizer.step)
    step(), step()
    optimizer.state[optimizer.param_groups[0]["params"][0]]["momentum_buffer"] = torch.zeros(3)
    with pytest.raises(RuntimeError):
        step()


class Halving(optim.SGD):
    def step(self):
        super().step()
        for group in self.param_groups:
            group["params"][0].data.mul_(0.5)


@pytest.mark.sweep
def test_other_optimizers_are_captured():
    assert_close(run(Halving, fuseline.compile), run(Halving, lambda step: step))


def test_a_step_that_the_user_wrapped_keeps_its_own_code():
    class Wrapped(optim.SGD):
        @wraps(optim.SGD.step)
        def step(self, closure=None):
            self.param_groups[0]["params"][0].grad.mul_(0.5)
            return super().step(closure)

    weight = torch.nn.Parameter(torch.zeros(5))
    weight.grad = torch.ones(5)
    fuseline.compile(Wrapped([weight], lr=1).step)()
    assert weight.tolist() == [-0.5] * 5
