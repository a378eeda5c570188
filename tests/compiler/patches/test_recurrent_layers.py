"""`nn.LSTM`, `nn.GRU` and `nn.RNN`, in all their options."""

import copy

import pytest
import torch
from harness import assert_same, assert_same_strides, sample
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

import fuseline

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 17, 2, batch_first=True, bidirectional=True),
    "projected": lambda: nn.LSTM(5, 9, proj_size=4, bias=False, bidirectional=True),
    "projected_with_bias": lambda: nn.LSTM(5, 9, proj_size=4),
    "gru": lambda: nn.GRU(5, 17, bidirectional=True),
    "tanh": lambda: nn.RNN(5, 8, 2, bias=False),
    "relu": lambda: nn.RNN(5, 8, nonlinearity="relu", batch_first=True),
}


def first_states(layer, batch):
    count = layer.num_layers * (1 + layer.bidirectional)
    hidden = sample(count, batch, layer.proj_size or layer.hidden_size).requires_grad_()
    return (
        (hidden, sample(count, batch, layer.hidden_size).requires_grad_()) if layer.mode == "LSTM" else hidden
    )


def with_gradients(results, leaves):
    results = [x for x in tree_leaves(results) if x is not None and x.is_floating_point()]
    return results, torch.autograd.grad(sum(result.sin().sum() for result in results), leaves)


@pytest.mark.parametrize("name", LAYERS)
def test_results_and_gradients(name):
    layer, x = LAYERS[name](), sample(6, 6, 5).requires_grad_()
    states = first_states(layer, 6)
    leaves = [x, *tree_leaves(states), *layer.parameters()]
    fast = fuseline.compile(layer, strict=True)
    got, wanted = (with_gradients(run(x, states), leaves) for run in (fast, layer))
    assert_same(got, wanted)
    assert_same_strides(got[0], wanted[0])


@torch.no_grad()
@pytest.mark.parametrize("freeze", [False, True])
def test_a_head_on_an_lstm_at_any_length(freeze):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = LAYERS["lstm"](), nn.Linear(34, 9)

        def forward(self, x):
            return self.head(self.lstm(x)[0]).log_softmax(-1)

    model = Tagger().eval()
    fast = fuseline.compile(model, strict=True, freeze=freeze)
    for at, length in enumerate((7, 12, 200, 2, 31)):
        with torch.compiler.set_stance("default" if at < 2 else "fail_on_recompile"):
            assert_same(fast(x := sample(3, length, 5)), model(x))
    model.lstm.weight_hh_l0.mul_(2)
    assert_same(fast(x), model(x))
    model.lstm.weight_hh_l1 = nn.Parameter(sample(68, 17) / 4)
    assert_same(fast(x), model(x))


def test_training_at_any_length():
    layer = nn.GRU(5, 7)
    fast = fuseline.compile(layer, strict=True)
    for at, length in enumerate((4, 6, 2, 40)):
        x = sample(length, 3, 5).requires_grad_()
        with torch.compiler.set_stance("default" if at < 2 else "fail_on_recompile"):
            assert_same(*(with_gradients(run(x), [x, *layer.parameters()]) for run in (fast, layer)))


@torch.no_grad()
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_one_matmul_and_then_one_kernel_for_each_step(kind):
    layer, x = kind(24, 64), sample(20, 4, 24)
    kernels = fuseline.explain(fuseline.compile(layer, strict=True), x).kernels
    bodies = [kernel.ir.partition("\n")[2] for kernel in kernels]
    whole, step = (body for body in bodies if "contract(" in body)
    assert "tanh(" not in whole
    assert [body for body in bodies if "tanh(" in body] == [step]


@torch.no_grad()
@pytest.mark.parametrize("shape", [(4, 5), (1, 1, 5)])
def test_no_batch_or_one_step(shape, target):
    layer = nn.LSTM(5, 6).double()
    x = sample(*shape, dtype=torch.float64)
    assert_same(fuseline.compile(layer, strict=True, target=target)(x), layer(x))


@torch.no_grad()
def test_bfloat16():
    layer, x = nn.GRU(8, 32).bfloat16(), sample(9, 2, 8, dtype=torch.bfloat16)
    assert_same(fuseline.compile(layer, strict=True)(x), layer(x))


@pytest.mark.parametrize("name", ["lstm", "projected", "gru"])
def test_packed_sequences(name):
    layer = LAYERS[name]()

    def run(layer, x, lengths):
        packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
        output, last = layer(packed)
        return with_gradients((pad_packed_sequence(output)[0], last), [x, *layer.parameters()])

    fast, x = fuseline.compile(layer, strict=True), sample(7, 4, 5).requires_grad_()
    for lengths in ([3, 7, 1, 3], [2, 2, 5, 4]):
        assert_same(run(fast, x, lengths), run(layer, x, lengths))


@pytest.mark.parametrize("is_sorted", [False, True])
def test_packing_and_padding_in_the_graph(is_sorted):
    layer = nn.GRU(5, 6, bidirectional=True)

    def encode(x, lengths):
        output, last = layer(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=is_sorted))
        return pad_packed_sequence(output, batch_first=True, padding_value=-1), last

    fast, x = fuseline.compile(encode, strict=True), sample(4, 7, 5).requires_grad_()
    for at, lengths in enumerate(([3, 7, 1, 3], [2, 2, 5, 4], [1, 1, 1, 1])):
        lengths = torch.tensor(sorted(lengths, reverse=True) if is_sorted else lengths)
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            got = fast(x, lengths)
        assert_same(got, wanted := encode(x, lengths))
        assert_same(*(with_gradients(results, [x, *layer.parameters()]) for results in (got, wanted)))
    with pytest.raises(RuntimeError, match="greater than 0"):
        fast(x, torch.tensor([3, 2, 1, 0]))


def test_dropout_between_layers():
    layer, x = nn.GRU(5, 8, 2, dropout=0.5), sample(6, 3, 5)
    fast = fuseline.compile(layer, strict=True)
    (output, last), plain = fast(x), copy.deepcopy(layer).eval()(x)
    assert_same(last[0], plain[1][0])
    assert not torch.allclose(output, plain[0]) and not torch.equal(output, fast(x)[0])
    with_eagers_numbers = fuseline.compile(layer, deny_ops="random")
    assert_same(*((torch.manual_seed(1), run(x))[1] for run in (with_eagers_numbers, layer)))


def test_a_second_derivative():
    layer, x = nn.GRU(5, 6), sample(4, 2, 5).requires_grad_()

    def penalty(run):
        (slope,) = torch.autograd.grad(run(x)[0].square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(layer.parameters()))

    assert_same(penalty(fuseline.compile(layer)), penalty(layer))


@torch.no_grad()
def test_under_autocast_only_the_layer_is_left_to_pytorch():
    layer, head, x = nn.GRU(5, 8), nn.Linear(8, 3), sample(6, 3, 5)

    def program(x):
        return head(layer(x.sin())[0]).relu()

    with torch.autocast("cpu"):
        assert_same((fast := fuseline.compile(program))(x), program(x))
        ops = {op for kernel in fuseline.explain(fast, x).kernels for op in kernel.ops}
    assert ops >= {"aten.sin.default", "aten.relu.default"}


def test_bad_inputs_raise_as_in_eager():
    fast = fuseline.compile(nn.LSTM(5, 6))
    with pytest.raises(RuntimeError, match="input_size"):
        fast(sample(3, 2, 4))
    with pytest.raises(RuntimeError, match="larger than 0"):
        fast(sample(0, 2, 5))


@torch.no_grad()
def test_verify_raises_no_alarm():
    layer, x = LAYERS["lstm"](), sample(2, 30, 5)
    assert_same(fuseline.compile(layer, strict=True, verify=True)(x), layer(x))


@torch.no_grad()
@pytest.mark.filterwarnings("error::UserWarning")
def test_export(tmp_path):
    layer = nn.LSTM(5, 17, batch_first=True, bidirectional=True).eval()
    dims = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", min=1)}
    fuseline.export(layer, tmp_path / "saved", (sample(3, 6, 5),), dynamic_shapes=(dims,))
    saved = fuseline.load(tmp_path / "saved")
    for x in (sample(1, 1, 5), sample(4, 50, 5)):
        assert_same(saved(x), layer(x))


def test_complex_gradients():
    layer, x = (
        nn.RNN(4, 5, dtype=torch.complex64),
        torch.randn(3, 2, 4, dtype=torch.complex64).requires_grad_(),
    )
    assert_same(*(torch.autograd.grad(run(x)[0].abs().sum(), x) for run in (fuseline.compile(layer), layer)))
