"""Quantized models as files."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fuseline
from fuseline.quantization import FakeQuantize, calibrate, convert, load, prepare

X = torch.linspace(-2, 3, 2 * 3 * 16).view(2, 3, 4, 4).sin()

# Format 1, which must load for ever.
STORED = {
    "0.bias": torch.tensor([0.5, -1.0]),
    "0.input_format": torch.tensor([1, 3, 8]),
    "0.input_scale": torch.tensor(127.0),
    "0.weight_format": torch.tensor([1, 1, 8]),
    "0.weight_int8": torch.tensor([[127, -64], [1, 127]], dtype=torch.int8),
    "0.weight_scale": torch.tensor([127.0, 63.5]),
    "1.input_format": torch.tensor([1, 2, 2]),
    "1.weight_format": torch.tensor([1, 0, 4]),
    "1.weight_int8": torch.tensor([[7, -3]], dtype=torch.int8),
    "1.weight_scale": torch.tensor(14.0),
}


def stored_model():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1, bias=False))


def network():
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), FakeQuantize(), FakeQuantize(record_only=True)),
        *(nn.Flatten(), nn.Linear(16, 5), nn.Linear(5, 2)),
    )


def calibrated(x=X):
    prepared = prepare(network(), skip="6", weight_bits=6)
    calibrate(prepared, [x])
    return prepared.eval()


def through_a_file(thing, **options):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def test_the_stored_format_opens():
    model = load(stored_model(), STORED)
    # The first layer sees [2, 1] and gives [190.5, 63.5], which two bits make [190.5, 0].
    assert model(torch.tensor([2.4, 0.6])).tolist() == [190.5 * 14]
    assert_close(dict(model.state_dict()), STORED)


def test_models_copy_and_pickle():
    for model in (calibrated(), convert(calibrated()), fuseline.compile(convert(calibrated()))):
        for twin in (copy.deepcopy(model), through_a_file(model, weights_only=False)):
            assert_close(twin.state_dict(), model.state_dict())
            assert [type(layer) for layer in twin] == [type(layer) for layer in model]
    prepared = calibrated()
    assert torch.equal(through_a_file(prepared, weights_only=False)(X), prepared(X))


def test_state_dicts_load_into_new_models():
    prepared, fresh = calibrated(), prepare(network(), skip="6", weight_bits=6).eval()
    fresh.load_state_dict(through_a_file(prepared.state_dict()))
    converted, other = convert(prepared), convert(calibrated(X * 9))
    saved = through_a_file(converted.state_dict())
    other.load_state_dict(saved)
    with torch.device("meta"):
        empty = network()
    for model in (convert(fresh), other, load(network(), saved), load(empty, saved)):
        assert torch.equal(model(X), converted(X))


def test_a_frozen_model_follows_what_is_loaded():
    converted, other = convert(calibrated()), convert(calibrated(X * 9))
    fast = fuseline.compile(converted, freeze=True, strict=True)
    assert_close(fast(X), converted(X))
    fast.load_state_dict(other.state_dict())
    assert_close(fast(X), other(X))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"0.weight_format": torch.tensor([2, 1, 8, 0])}, "newer Fuseline"),
        ({"0.weight_format": torch.tensor([1, 9, 8])}, "damaged"),
        ({"0.weight_int8": torch.zeros(3, 3, dtype=torch.int8)}, "not of this model"),
        ({"0.weight_format": [1, 1, 8]}, "damaged"),
        ({"0.weight_format": torch.ones(2, 3)}, "damaged"),
        ({"0.input_scale": torch.tensor(torch.nan)}, "damaged"),
        ({"0.input_scale": torch.tensor(-1.0)}, "damaged"),
        ({"0.input_scale": torch.tensor(3)}, "damaged"),
        ({"0.input_scale": torch.ones(2)}, "not of this model"),
        ({"0.input_scale": 1.0}, "not of this model"),
        ({"0.weight_scale": torch.tensor([1, torch.inf])}, "damaged"),
        ({"0.weight_scale": torch.tensor([1, 1e300], dtype=torch.float64)}, "damaged"),
        ({"0.weight_int8": torch.rand(2, 2)}, "damaged"),
        ({"0.weight_int8": torch.full((2, 2), 200, dtype=torch.uint8)}, "damaged"),
        ({"0.weight_int8": torch.full((2, 2), -128, dtype=torch.int8)}, "damaged"),
        ({"1.weight_int8": torch.tensor([[8, 0]], dtype=torch.int8)}, "from -7 to 7"),
        ({"0.weight_format": torch.tensor([1, 2, 8])}, "damaged"),
        ({"0.input_format": torch.tensor([1, 1, 8])}, "damaged"),
    ],
)
def test_bad_state_dicts(changes, message):
    with pytest.raises(fuseline.Error, match=message):
        load(stored_model(), STORED | changes)


def test_damage_is_refused_before_a_layer_changes():
    model = load(stored_model(), STORED)
    with pytest.raises(fuseline.Error, match="damaged"):
        model.load_state_dict(STORED | {"0.bias": torch.zeros(2), "0.input_scale": torch.tensor(-1.0)})
    assert_close(dict(model.state_dict()), STORED)


@pytest.mark.parametrize("key", STORED)
def test_a_missing_key_is_refused(key):
    with pytest.raises(fuseline.Error, match=key):
        load(stored_model(), {name: value for name, value in STORED.items() if name != key})


def test_other_settings_are_not_loaded_in_silence():
    with pytest.raises(fuseline.Error, match="saved as token_wise_abs_max with 8 bits"):
        load(stored_model(), STORED).load_state_dict(STORED | {"1.input_format": torch.tensor([1, 2, 8])})
    with pytest.raises(fuseline.Error, match="from `convert`"):
        load(stored_model(), stored_model().state_dict())
