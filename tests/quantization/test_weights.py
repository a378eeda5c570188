"""`quantize_weights` in eager: what it stores, what that computes, and how it is saved."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from harness import assert_same, sample
from torch import nn

from fuseline import Error
from fuseline.quantization import convert, load, prepare, quantize_weights, weights


class Tied(nn.Module):
    def __init__(self, tokens=50, width=40):
        super().__init__()
        self.table, self.body = nn.Embedding(tokens, width, padding_idx=3), nn.Linear(width, width)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, tokens, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.norm(self.body(self.table(ids))))


IDS = torch.tensor([[0, 3, 49], [16, 15, 7]])


def error_of(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def stored_weight(state, prefix=""):
    """The matrix, decoded element by element as the manual describes it."""
    codes, groups, scales = (state[f"{prefix}packed.{name}"] for name in ("codes", "groups", "scales"))
    _, bits, size, depth = state[f"{prefix}packed.format"].tolist()
    row, k = torch.arange(len(scales))[:, None], torch.arange(depth)
    word = codes[row // 16, k // (32 // bits), row % 16]
    code = word >> 8 * (k % 4) + (4 * (k // 4 % 2) if bits == 4 else 0) & 2**bits - 1
    step, zero = (groups[row // 16, k // size, part, row % 16].double() for part in (0, 1))
    return (code - zero * 2**bits / 256) * step * scales[:, None]


@pytest.mark.parametrize(("bits", "size"), [(4, 32), (8, 32), (4, 48), (8, 16), (4, 128)])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (70, 17), (128, 32)])
def test_a_layer_computes_what_the_manual_says(bits, size, inputs, outputs):
    layer, x = nn.Linear(inputs, outputs), sample(2, 3, inputs)
    packed = quantize_weights(layer, bits=bits, group_size=size)
    weight = stored_weight(packed.state_dict())
    assert_same(packed.weight, weight.float())
    assert error_of(weight, layer.weight.detach()) < 1.5 / 2**bits
    blocks = x.split(16 if size % 32 else 32, -1)
    steps = [block.abs().amax(-1, keepdim=True) * (1 / 127) for block in blocks]
    rounded = torch.cat(
        [(block / step).round() * step for block, step in zip(blocks, steps, strict=True)], -1
    )
    assert_same(packed(x), F.linear(rounded, weight.float(), layer.bias))


@pytest.mark.parametrize("bits", [4, 8])
def test_it_beats_a_symmetric_grid_of_the_same_size(bits):
    layer = nn.Linear(1024, 64, bias=False).requires_grad_(False)
    groups = layer.weight.normal_().view(-1, 32)
    step = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -(2 ** (bits - 1))
    symmetric = (groups / step).round().clamp_max(2 ** (bits - 1) - 1) * step
    packed = quantize_weights(layer, bits=bits)
    assert error_of(packed.weight, layer.weight) < 0.92 * error_of(symmetric, groups)
    assert sum(tensor.nbytes for tensor in packed.state_dict().values()) < 1.01 * 1024 * 64 * (bits + 0.5) / 8


@pytest.mark.parametrize("bits", [4, 8])
def test_unusual_rows_keep_their_values(bits):
    layer = nn.Linear(64, 8).requires_grad_(False)
    rows = layer.weight.normal_()
    rows[0], rows[1], rows[2], rows[3, :32] = 0, 0.7, -rows[2].abs() - 5, 0
    rows[4] *= 1e-25
    rows[5] *= 1e30
    rows[6, 0] = 60
    weight = quantize_weights(layer, bits=bits).weight
    assert not weight[0].any() and not weight[3, :32].any()
    for actual, expected in zip(weight[1:], rows[1:], strict=True):
        peak = expected.abs().max()
        assert error_of(actual / peak, expected / peak) < 1.6 / 2**bits
    assert error_of(weight[6, 32:], rows[6, 32:]) < 1.6 / 2**bits


def test_the_original_is_untouched_and_shares_nothing():
    model = Tied()
    before, packed = copy.deepcopy(model.state_dict()), quantize_weights(model, calibration=[IDS])
    assert_same(model.state_dict(), before, exact=True)
    assert model.training and model.table.weight.requires_grad and not packed.training
    own = {tensor.data_ptr() for tensor in model.state_dict().values()}
    assert own.isdisjoint(tensor.data_ptr() for tensor in packed.state_dict().values())


def test_a_tied_table_stays_tied_and_keeps_8_bits():
    packed = quantize_weights(Tied())
    for again in (
        packed,
        pickle.loads(pickle.dumps(packed)),
        copy.deepcopy(packed),
        load(Tied(), packed.state_dict()),
    ):
        assert again.table.packed is again.head.packed and isinstance(again.table, nn.Embedding)
        assert (again.table.packed.bits, again.body.packed.bits) == (8, 4)
        assert_same(again(IDS), packed(IDS), exact=True)
    assert_same(packed.table(IDS), packed.head.weight[IDS], exact=True)
    assert not packed.table(IDS)[0, 1].any()


def test_a_table_that_is_only_looked_up_gets_4_bits_unless_it_is_small():
    packed = quantize_weights(nn.ModuleList([nn.Embedding(500, 32), nn.Embedding(8, 32)]))
    assert [table.packed.bits for table in packed] == [4, 8]


def test_skipping_one_end_of_a_tie_keeps_both():
    model = Tied()
    packed = quantize_weights(model, skip="head")
    assert packed.table.weight is packed.head.weight is not model.head.weight
    assert_same(packed.head.weight, model.head.weight, exact=True)
    assert packed.body.packed.bits == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    model = Tied()
    for packed in quantize_weights(model, bits=8).to(dtype), quantize_weights(model.to(dtype), bits=8):
        assert packed(IDS).dtype == packed.head.weight.dtype == dtype
        assert packed.head.packed.scales.dtype == torch.float32
        assert error_of(packed(IDS), model.to(dtype)(IDS).detach()) < 0.03


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


def test_subclasses_and_parametrizations():
    x, layer = sample(3, 40), Doubled(40, 9)
    plain = nn.Linear(40, 9)
    plain.load_state_dict(layer.state_dict())
    assert_same(quantize_weights(layer)(x), quantize_weights(plain)(x) * 2, exact=True)
    normed = nn.utils.parametrizations.weight_norm(copy.deepcopy(plain))
    assert error_of(quantize_weights(normed, bits=8)(x), normed(x).detach()) < 0.02


@pytest.mark.parametrize("calibrates", [False, True])
def test_pytorchs_transformer(calibrates):
    model, x = nn.Transformer(32, 4, 1, 1, 48, batch_first=True).eval(), sample(2, 5, 32)
    packed = quantize_weights(model, bits=8, calibration=[(x, x)] if calibrates else None)
    assert all(parameter.dim() == 1 for parameter in packed.parameters())
    with torch.no_grad():
        assert error_of(packed(x, x), model(x, x)) < 0.02
        assert_same(load(model, packed.state_dict())(x, x), packed(x, x), exact=True)


@pytest.mark.parametrize("calibrates", [False, True])
def test_gpt2s_transposed_layers(calibrates):
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2)
    ).eval()
    packed = quantize_weights(model, bits=8, calibration=[{"input_ids": IDS}] if calibrates else None)
    assert all(parameter.dim() == 1 for parameter in packed.parameters())
    assert packed.transformer.h[0].mlp.c_fc.weight.shape == (32, 128)
    assert error_of(packed(IDS).logits, model(IDS).logits.detach()) < 0.02


def test_attention_with_keys_of_another_width():
    model, inputs = (
        nn.MultiheadAttention(32, 4, kdim=20, vdim=9),
        [sample(5, 2, size) for size in (32, 20, 9)],
    )
    assert error_of(quantize_weights(model, bits=8)(*inputs)[0], model(*inputs)[0].detach()) < 0.02


@pytest.mark.parametrize("moments_bytes", [1, weights.MOMENTS_BYTES])
def test_calibration_halves_the_error_on_other_inputs(monkeypatch, moments_bytes):
    monkeypatch.setattr(weights, "MOMENTS_BYTES", moments_bytes)
    model = nn.Sequential(nn.Linear(150, 70), nn.Linear(70, 40)).requires_grad_(False)
    mixing = sample(20, 150)
    seen, unseen = (sample(4, 200, 20) @ mixing + 0.1 * sample(4, 200, 150) for _ in range(2))
    plain, calibrated = quantize_weights(model), quantize_weights(model, calibration=iter(seen))
    assert error_of(calibrated(unseen), model(unseen)) < 0.5 * error_of(plain(unseen), model(unseen))


def test_a_layer_that_calibration_misses_is_rounded_plainly():
    model = nn.Linear(40, 9)
    model.spare = nn.Linear(33, 5)
    calibrated = quantize_weights(model, calibration=[sample(7, 40)])
    assert_same(calibrated.spare.weight, quantize_weights(model).spare.weight, exact=True)


def test_the_inputs_gradient_passes_the_rounding():
    packed, x = quantize_weights(nn.Linear(40, 9)), sample(2, 3, 40).requires_grad_()
    packed(x).sum().backward()
    assert_same(x.grad, packed.weight.sum(0).expand_as(x))


def test_state_dict_loads_into_a_model_without_weights():
    packed = quantize_weights(Tied(), group_size=16)
    torch.save(packed.state_dict(), file := io.BytesIO())
    with torch.device("meta"):
        skeleton = Tied()
    again = load(skeleton, torch.load(io.BytesIO(file.getvalue())))
    assert_same(again(IDS), packed(IDS), exact=True)


@pytest.mark.parametrize("skip", [(), "head"])
def test_a_file_may_hold_a_tied_weight_once(tmp_path, skip):
    packed = quantize_weights(Tied(), skip=skip)
    safetensors.torch.save_model(packed, path := str(tmp_path / "small"))
    assert_same(load(Tied(), safetensors.torch.load_file(path))(IDS), packed(IDS), exact=True)


def test_a_model_without_weights_keeps_its_type():
    packed = quantize_weights(Tied().bfloat16())
    state = packed.state_dict()
    assert_same(load(Tied().to("meta"), state)(IDS), copy.deepcopy(packed).float()(IDS), exact=True)
    assert load(Tied(), state).body.packed.codes.data_ptr() != packed.body.packed.codes.data_ptr()


def test_a_buffer_that_nothing_would_fill_is_refused():
    model = Tied()
    model.body.register_buffer("angles", torch.ones(3), persistent=False)
    state = quantize_weights(model).state_dict()
    with pytest.raises(Error, match="'angles' of 'body' is on the meta device"):
        load(model.to("meta"), state)


def test_calibration_on_inputs_whose_squares_underflow():
    layer, x = nn.Linear(70, 9, bias=False), sample(50, 70)
    for scale in (1e-22, 5e-23, 3e-23):
        error = quantize_weights(layer, bits=8, calibration=[x * scale])(x) - layer(x)
        assert error.norm() < 0.05 * layer(x).norm()


def test_the_last_part_of_a_name_gets_the_whole_as_a_hint():
    with pytest.raises(Error, match=r"Did you mean 'a_long_prefix\.head'"):
        quantize_weights(nn.ModuleDict({"a_long_prefix": Tied()}), skip="head")


@pytest.mark.parametrize(
    ("key", "change", "complaint"),
    [
        ("format", lambda _: torch.tensor([2, 4, 32, 40]), "newer Fuseline"),
        ("format", lambda _: torch.tensor([1, 5, 32, 40]), "damaged"),
        ("format", lambda _: torch.tensor([1, 4, 32, 41]), "41 inputs"),
        ("codes", lambda codes: codes.float(), "damaged"),
        ("codes", lambda codes: codes[1:], "not of this model"),
        ("scales", lambda scales: scales / 0, "damaged"),
    ],
)
def test_a_damaged_state_dict_is_refused(key, change, complaint):
    state = quantize_weights(Tied()).state_dict()
    state[f"body.packed.{key}"] = change(state[f"body.packed.{key}"])
    with pytest.raises(Error, match=complaint):
        load(Tied(), state)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"bits": 3}, "`bits` must be 4 or 8"),
        ({"bits": "4"}, "`bits` must be 4 or 8"),
        ({"group_size": 0}, "multiple of 16"),
        ({"group_size": 24}, "multiple of 16"),
        ({"skip": "bdy"}, "Did you mean 'body'"),
        ({"skip": ["body", "head"]}, "no linear layer or embedding"),
        ({"calibration": IDS}, "list of batches"),
        ({"calibration": []}, "no batches"),
        ({"calibration": ["some text"]}, "a str with no tensor"),
    ],
)
def test_bad_settings(settings, complaint):
    with pytest.raises(Error, match=complaint):
        quantize_weights(Tied(), **settings)


def test_bad_models():
    broken = Tied()
    broken.body.weight.data[0, 0] = torch.nan
    for model, complaint in [
        (broken, "'body' is infinite or NaN"),
        (Tied().double(), "float64"),
        (Tied().to("meta"), "meta device"),
        (nn.LazyLinear(3), "no weights yet"),
        (quantize_weights(Tied()), "quantized already"),
        (convert(prepare(Tied(), activations="abs_max")), "quantized already"),
    ]:
        with pytest.raises(Error, match=complaint):
            quantize_weights(model)
    with pytest.raises(Error, match="NaN in calibration"):
        quantize_weights(nn.Linear(4, 4), calibration=[torch.full((1, 4), torch.nan)])


def test_bad_inputs_raise_as_they_did():
    packed = quantize_weights(Tied())
    for ids in (50, -1):  # the table's padding has rows there
        with pytest.raises(IndexError):
            packed(torch.tensor([ids]))
    with pytest.raises(RuntimeError, match="takes 40 floating-point features"):
        packed.body(sample(2, 41))
    assert packed(IDS[:0]).shape == (0, 3, 50)
