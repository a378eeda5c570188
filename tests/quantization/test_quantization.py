"""`prepare`, `calibrate` and `FakeQuantize`, against the formulas written out."""

import copy
import pickle

import harness
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fuseline
from fuseline.quantization import FakeQuantize, calibrate, convert, prepare


def rounded(x, scale=None, bits=8):
    scale, levels = x.abs().max() if scale is None else scale, 2 ** (bits - 1) - 1
    return torch.round(levels * torch.clamp(x, -scale, scale) / scale) * scale / levels


def by_rows(x, bits=8):
    return torch.stack([rounded(row, bits=bits) for row in x])


def by_output_channel(layer):
    weight = layer.weight.detach()
    if not getattr(layer, "transposed", False):
        return by_rows(weight)
    return torch.cat([by_rows(group.transpose(0, 1)).transpose(0, 1) for group in weight.chunk(layer.groups)])


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8))


class Doubling(nn.Linear):
    calls = 0

    def forward(self, x, shift=0):
        self.calls += 1
        return super().forward(x) + x @ self.weight.T + shift


LAYERS = {
    "linear": (lambda: nn.Linear(6, 5), (2, 3, 6)),
    "subclass": (lambda: Doubling(6, 5, bias=False), (2, 6)),
    "circular": (lambda: nn.Conv1d(4, 6, 3, padding=2, padding_mode="circular"), (2, 4, 9)),
    "grouped": (lambda: nn.Conv2d(4, 6, 3, padding="same", groups=2, padding_mode="reflect"), (2, 4, 5, 5)),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, stride=2, groups=4), (2, 4, 7, 7)),
    "volume": (lambda: nn.Conv3d(2, 3, 2), (2, 2, 3, 3, 3)),
    "transposed": (lambda: nn.ConvTranspose1d(4, 6, 3), (2, 4, 5)),
    "transposed_groups": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), (2, 4, 5, 5)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_round_inputs_and_weights_and_pass_gradients_through(name):
    make, shape = LAYERS[name]
    layer, x = make(), torch.randn(shape, requires_grad=True)
    before = copy.deepcopy(layer.state_dict())
    prepared, reference = prepare(layer), copy.deepcopy(layer)
    reference.weight.data, rounded_x = by_output_channel(layer), rounded(x.detach()).requires_grad_()
    actual, expected = prepared(x), reference(rounded_x)
    harness.assert_same(actual, expected, exact=True)
    gradient = torch.randn_like(expected)
    assert_close(
        torch.autograd.grad(actual, (x, prepared.weight), gradient),
        torch.autograd.grad(expected, (rounded_x, reference.weight), gradient),
    )
    assert_close(convert(prepared)(x), expected)
    assert isinstance(prepared, type(layer)) and type(prepared) is not type(layer)
    assert_close(layer.state_dict(), before)


def test_a_subclass_keeps_its_arguments_and_attributes():
    prepared, x = prepare(Doubling(4, 3), activations="abs_max"), torch.randn(2, 4)
    assert_close(prepared(x, shift=2), prepared(x) + 2)
    assert prepared.calls == 2
    assert prepare(nn.ConvTranspose1d(2, 2, 3, 2))(torch.randn(1, 2, 4), output_size=[10]).shape == (1, 2, 10)


def test_a_layer_may_override_its_class_and_wrap_its_forward():
    class Scaled(nn.Linear):
        gain = 1

        def forward(self, x):
            self.register_buffer("last", x)
            return super().forward(x) * self.gain

    prepared, x = prepare(Scaled(4, 3), activations="abs_max"), torch.randn(2, 4)
    plain, forward = prepared(x), prepared.forward
    prepared.gain, prepared.forward = 3, lambda x: forward(x) + 1
    assert_close(prepared(x), plain * 3 + 1)
    assert_close(prepared.last, rounded(x))


def test_the_input_may_come_by_its_own_name():
    prepared, x = prepare(Doubling(4, 3), activations="abs_max"), torch.randn(2, 4)
    for layer in (prepared, convert(prepared)):
        assert torch.equal(layer(shift=1, x=x), layer(x, 1))


def test_schemes_and_bits():
    layer, x = nn.Linear(8, 4), torch.randn(5, 8)
    prepared = prepare(
        layer, weights="abs_max", activations="token_wise_abs_max", weight_bits=3, activation_bits=16
    )
    assert_close(prepared(x), F.linear(by_rows(x, 16), rounded(layer.weight, bits=3), layer.bias))
    assert_close(FakeQuantize("channel_wise_abs_max", axis=-1)(x), by_rows(x.T).T)


def test_a_convolutions_token_is_a_sample():
    layer, x = nn.Conv2d(3, 4, 3), torch.randn(2, 3, 5, 5) * torch.tensor([1, 100]).view(2, 1, 1, 1)
    converted = convert(prepare(layer, activations="token_wise_abs_max"))
    assert_close(converted(x), F.conv2d(by_rows(x), by_rows(layer.weight), layer.bias), rtol=1e-4, atol=1e-4)
    assert_close(converted(x[0]), converted(x)[0])


def test_ties_go_to_even():
    x = torch.tensor([0.5, 1.5, 2.5, -0.5, -3.5, 127.0])
    quantize = nn.Sequential(FakeQuantize("abs_max"))
    assert quantize(x).tolist() == convert(quantize)(x).tolist() == [0, 2, 2, 0, -4, 127]


def test_a_moving_average_learns_in_training_only():
    quantize, state, accum = FakeQuantize(moving_rate=0.5), 0, 0
    x = torch.randn(9)
    assert torch.equal(quantize.eval()(x), x)
    quantize.train()
    for peak in (1.0, 4.0, 2.0):
        x, state, accum = torch.linspace(-peak, peak / 2, 9), 0.5 * state + 1, 0.5 * accum + peak
        assert_close(quantize(x), rounded(x, torch.tensor(accum / state)))
    far = (x * 100).requires_grad_()
    quantize.eval()(far).sum().backward()
    assert far.grad.tolist() == [1] * 9
    assert_close(quantize(far), rounded(far, torch.tensor(accum / state)))
    assert {name: float(tensor) for name, tensor in quantize.state_dict().items()} == pytest.approx(
        {"scale": accum / state, "accum": accum, "state": state}
    )


@pytest.mark.parametrize("way", ["eager", "reentrant", "compiled"])
def test_a_checkpoint_learns_once_and_keeps_the_gradients(way):
    plain = prepare(mlp())
    prepared = copy.deepcopy(plain)

    def checkpointed(x):
        return checkpoint(prepared, x, use_reentrant=way == "reentrant")

    run = fuseline.compile(checkpointed, strict=True) if way == "compiled" else checkpointed
    for size in (1, 4):
        x = (torch.randn(5, 16) * size).requires_grad_()
        (run(x).square().sum() + plain(x).square().sum()).backward()
    assert_close(prepared.state_dict(), plain.state_dict())
    assert_close(
        *([parameter.grad for parameter in model.parameters()] for model in (prepared, plain)),
        rtol=1e-4,
        atol=1e-4,
    )


def test_an_empty_batch_takes_the_peak_of_the_other_ranks(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda peak, _: peak.clamp_(min=3))
    prepared = prepare(nn.Sequential(FakeQuantize(record_only=True), nn.Linear(4, 2)))
    prepared(torch.empty(0, 4))
    assert prepared[0].scale == prepared[1].input_scale == 3


def test_recording_changes_nothing():
    record, x = FakeQuantize(record_only=True), torch.tensor([0.123, -3.0])
    assert record(x) is x and record.scale == 3


@pytest.mark.parametrize("scheme", ["abs_max", "token_wise_abs_max", "moving_average_abs_max"])
def test_zeros_and_empty_batches(scheme):
    layer = nn.Linear(4, 3, bias=False)
    nn.init.zeros_(layer.weight)
    prepared, x = prepare(layer, activations=scheme), torch.zeros(2, 4)
    assert prepared(x).tolist() == convert(prepared)(x).tolist() == [[0] * 3] * 2
    if scheme == "token_wise_abs_max":
        assert fuseline.compile(convert(prepared), freeze=True, strict=True)(x).tolist() == [[0] * 3] * 2
    assert prepared(x[:0]).shape == convert(prepared)(x[:0]).shape == (0, 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_scales_in_float32(dtype):
    model, x = mlp(), (torch.randn(4, 16) * 1000).to(dtype)
    expected = model(x.float())
    for prepared in (prepare(model).to(dtype), prepare(copy.deepcopy(model).to(dtype))):
        assert prepared[0].input_accum.dtype == torch.float32
        for result in (prepared(x), convert(prepared)(x), convert(prepared).float()(x.float()).to(dtype)):
            assert result.dtype == dtype and (result - expected).norm() < 0.03 * expected.norm()


def test_calibration_disturbs_nothing_else():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.9), nn.Linear(4, 4), nn.Linear(4, 2))
    prepared, x = prepare(model), torch.randn(8, 4)
    prepared[3].eval()
    modes, generator = [module.training for module in prepared.modules()], torch.get_rng_state()
    calibrate(prepared, iter([(x,), [x], x, {"input": x}]))
    assert [module.training for module in prepared.modules()] == modes
    assert torch.equal(torch.get_rng_state(), generator)
    assert_close(prepared[0].state_dict(), model[0].state_dict())
    assert_close(prepared[2].input_scale, model[0].eval()(x).abs().max())
    assert_close(prepared[3].input_state, torch.tensor(1 + 0.9 + 0.81 + 0.729))
    with pytest.raises(RuntimeError):
        calibrate(prepared, [torch.randn(8, 5)])
    assert [module.training for module in prepared.modules()] == modes and not prepared[2].is_calibrating


@pytest.mark.parametrize("skip", [["1"], "1", " 1.0, 1/2;", "1.0 1.2", ("1[0]", "1.2")])
def test_skipped_modules_stay_as_they_are(skip):
    prepared = prepare(nn.Sequential(nn.Linear(4, 16), mlp()), skip=skip, weights=" Abs-Max ")
    assert [name for name in prepared.state_dict() if "scale" in name] == ["0.input_scale", "0.weight_scale"]


def test_shared_weights_stay_shared():
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[2].weight = model[0].weight
    model.append(model[1])
    prepared = prepare(model, activations="token_wise_abs_max")
    converted, ids = convert(prepared), torch.arange(8)
    assert prepared[0].weight is prepared[2].weight is not model[0].weight and converted[3] is converted[1]
    assert converted[1].weight_int8 is converted[2].weight_int8
    assert torch.equal(converted[0].weight, model[0].weight)
    assert_close(converted(ids), prepared(ids))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "reparametrize",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_computed_weights(reparametrize):
    layer, x = reparametrize(nn.Conv1d(3, 4, 3)).eval(), torch.randn(2, 3, 6)
    expected = F.conv1d(rounded(x), by_rows(layer.weight), layer.bias)
    prepared = prepare(layer, activations="abs_max")
    assert_close(prepared(x), expected)
    assert_close(pickle.loads(pickle.dumps(convert(prepared)))(x), expected)
    assert layer(x).shape == expected.shape


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "batch_first": True,
            "kdim": 5,
            "vdim": 7,
            "bias": False,
            "add_bias_kv": True,
            "add_zero_attn": True,
        },
    ],
)
def test_multi_head_attention(settings):
    attention = nn.MultiheadAttention(8, 2, **settings)
    fine, coarse = prepare(attention, weight_bits=16, activation_bits=16, moving_rate=0), prepare(attention)
    inputs = [torch.randn(3, 3, width) for width in (8, attention.kdim, attention.vdim)]
    causal, padding = torch.ones(3, 3, dtype=torch.bool).triu(1), torch.eye(3, dtype=torch.bool).triu(0)
    padding[0, 0] = False
    for given, options in (
        (inputs, {"key_padding_mask": padding, "attn_mask": causal, "average_attn_weights": False}),
        (inputs, {"attn_mask": torch.randn(6, 3, 3), "need_weights": False}),
        ([given[0] for given in inputs], {"key_padding_mask": padding[1]}),
    ):
        assert_close(fine(*given, **options), attention(*given, **options), rtol=0, atol=1e-3)
    calibrate(coarse, [inputs])
    converted = pickle.loads(pickle.dumps(convert(coarse)))
    assert_close(converted(*inputs), coarse.eval()(*inputs))
    assert {tensor.dtype for tensor in converted.state_dict().values() if tensor.dim() == 2} == {torch.int8}


def test_an_encoder_leaves_its_fast_path():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, 0, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 5, 16), torch.arange(5) > torch.tensor([[4], [2]])
    prepared = prepare(encoder)
    calibrate(prepared, [{"src": x, "src_key_padding_mask": padding}])
    converted, expected = convert(prepared), prepared(x, src_key_padding_mask=padding)
    assert_close(converted(x, src_key_padding_mask=padding), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: prepare(mlp(), weights="minmax"), "'minmax' is not a scheme .* channel_wise_abs_max"),
        (lambda: prepare(mlp(), weights="token_wise_abs_max"), "`weights`"),
        (lambda: prepare(mlp(), activations="channel_wise_abs_max"), "`activations`"),
        (lambda: prepare(mlp(), weight_bits=1), "weight_bits.* 2 to 16"),
        (lambda: prepare(mlp(), activation_bits=17), "activation_bits.* 2 to 16"),
        (lambda: FakeQuantize(bits=7.5), "whole number"),
        (lambda: prepare(mlp(), moving_rate=1.5), "moving_rate"),
        (lambda: prepare(nn.ModuleDict({"head": mlp()}), skip=["haed"]), "'haed'.* Did you mean 'head'"),
        (lambda: prepare(mlp(), skip=[nn.Linear]), "names of modules"),
        (lambda: prepare(mlp(), skip=0), "names of modules"),
        (lambda: prepare(mlp(), skip=[""]), "whole model"),
        (lambda: prepare(mlp(), skip=["."]), "whole model"),
        (lambda: FakeQuantize(axis="1"), "`axis` must be"),
        (lambda: FakeQuantize("channel_wise_abs_max", axis=2)(torch.ones(2, 2)), "has 2 dimensions"),
        (lambda: prepare(Doubling(2, 2))([1.0, 2.0]), "Doubling takes a tensor first, not a list"),
        (lambda: prepare(torch.relu), "takes a torch.nn.Module"),
        (lambda: prepare(nn.LazyLinear(3)), "call the model once"),
        (lambda: prepare(prepare(mlp())), "quantized already"),
        (lambda: calibrate(mlp(), [torch.ones(16)]), "result of `prepare`"),
        (lambda: calibrate(prepare(mlp()), []), "no batches"),
        (lambda: calibrate(prepare(mlp()), torch.ones(2, 16)), "list of batches"),
        (lambda: convert(mlp()), "result of `prepare`"),
        (lambda: convert(prepare(mlp())), "not calibrated: '0', '2'"),
        (
            lambda: convert(prepare(mlp(), weights="moving_average_abs_max", activations="abs_max")),
            'With weights="channel_wise_abs_max", its',
        ),
        (lambda: convert(prepare(mlp(), activations="abs_max", weight_bits=9)), "'0' has 9 bits"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(fuseline.Error, match=message):
        call()


def test_a_scale_that_is_not_finite_is_refused():
    prepared = prepare(mlp())
    calibrate(prepared, [torch.full((1, 16), torch.inf)])
    with pytest.raises(fuseline.Error, match=r"input of '0'.* infinite"):
        convert(prepared)


def test_a_value_that_was_seen_does_not_calibrate_the_layers():
    prepared = prepare(nn.Sequential(FakeQuantize(), mlp()))
    prepared[0](torch.randn(3))
    with pytest.raises(fuseline.Error, match="not calibrated"):
        convert(prepared)


def test_layers_that_never_ran_stay_in_floating_point():
    prepared = prepare(mlp())
    prepared[0](torch.randn(2, 16))
    with pytest.warns(UserWarning, match="floating point: '2'"):
        converted = convert(prepared)
    assert type(converted[2]) is nn.Linear and converted[0].weight_int8.dtype == torch.int8
