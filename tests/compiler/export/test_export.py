"""`fuseline.export` gives eager's answer at every declared size, or says why it cannot."""

import collections
import dataclasses
import json
import os
import pickle

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, cpu_that_runs_here, sample
from torch import nn
from torch.export import Dim

import fuseline
from fuseline import quantization
from fuseline.compiler.export import saving
from fuseline.compiler.export.folder import staging
from fuseline.runtime.build import linking

BATCH, LENGTH = Dim("batch", max=64), Dim("length", max=40)


@pytest.fixture
def saved(tmp_path):
    """Exports and loads."""

    def export_and_load(model, *args, kwargs=None, **options):
        fuseline.export(model, tmp_path / "model", args, kwargs, **options)
        return fuseline.load(tmp_path / "model")

    with torch.no_grad():
        yield export_and_load


def variants(tmp_path):
    return len(json.loads((tmp_path / "model/plan.json").read_text())["variants"])


def test_a_transformer_is_one_program_for_all_its_sizes(saved, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    model = transformers.BertModel(
        transformers.BertConfig(vocab_size=99, max_position_embeddings=40, **sizes)
    ).eval()

    def inputs(batch, length):
        mask = torch.ones(batch, length, dtype=torch.long)
        mask[-1, length // 2 + 1 :] = 0
        return {"input_ids": torch.randint(99, (batch, length)), "attention_mask": mask}

    dims = {name: {0: BATCH, 1: LENGTH} for name in inputs(1, 1)}
    fast = saved(model, kwargs=inputs(1, 9), dynamic_shapes=dims)
    assert variants(tmp_path) == 1
    for shape in ((1, 1), (1, 17), (3, 1), (5, 40)):
        result, expected = fast(**(given := inputs(*shape))), model(**given)
        assert_same((result.last_hidden_state, result[1]), (expected.last_hidden_state, expected[1]))
    assert_same(fast(*given.values())["pooler_output"], expected.pooler_output)
    with pytest.raises(IndexError):
        fast(given["input_ids"] + 99, given["attention_mask"])


def convnet():
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1)
    return nn.Sequential(*layers, nn.Upsample(scale_factor=2), nn.AvgPool2d(3)).eval()


@pytest.mark.sweep
def test_images_of_any_size(saved):
    dims = {0: Dim.DYNAMIC, 2: Dim("height", max=64), 3: Dim("width", min=8, max=64)}
    fast = saved(model := convnet(), sample(1, 3, 24, 20), dynamic_shapes=[dims])
    for shape in ((1, 3, 24, 20), (3, 3, 8, 63)):
        assert_same(fast(x := sample(*shape)), model(x))


def mlp():
    return nn.Sequential(nn.Linear(40, 72), nn.GELU(), nn.Linear(72, 24)).eval()


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.sweep)], ids=str
)
def test_half_precision(saved, dtype):
    model, x = mlp().to(dtype), sample(5, 40)
    fast = saved(model, x.to(dtype))
    assert_same(fast(x.to(dtype)), model(x.to(dtype)))
    if dtype == torch.bfloat16:  # NumPy lacks it
        assert_same(torch.from_numpy(fast(x.numpy())), fast(x.to(dtype)).float(), exact=True)


def test_int8(saved, tmp_path):
    prepared, x = quantization.prepare(mlp()), sample(5, 40)
    quantization.calibrate(prepared, [x])
    model = quantization.convert(prepared)
    fast = saved(model, x, dynamic_shapes=[{0: BATCH}])
    for rows in (x, x[:1]):
        torch.testing.assert_close(fast(rows), model(rows), atol=1e-2, rtol=0)
    (weights,) = (tmp_path / "model").glob("weights-*")
    assert weights.stat().st_size < 4 * (40 * 72 + 72 * 24) / 2


def test_a_compiled_model_exports_too(saved):
    model, x = mlp(), sample(5, 40)
    assert_same(saved(fuseline.compile(model), x)(x), model(x))


def masked_unless_alone(x):
    return x.masked_fill(x > 1, 0) if x.shape[0] > 1 else x + 0


def with_odd_columns(x):
    return (x[0] if x.shape[0] == 1 else x.prod(0) * 5) if x.shape[1] % 2 else x.sum(0)


BRANCHES = {
    "at one": (masked_unless_alone, [(1, 3)]),
    "on a remainder of one": (
        lambda x: x.mean(1) if x.shape[1] % 4 != 1 else x[:, :5].mean(1),
        [(2, 9), (1, 13)],
    ),
    "on two sizes": (
        lambda x: x * (2 if x.shape[0] == 1 and x.shape[1] > 16 else 3),
        [(1, 20), (1, 9), (2, 20)],
    ),
    "in another variant": (with_odd_columns, [(1, 3), (3, 3), (1, 1)]),
    "at a threshold": (lambda x: x * (2 if x.shape[0] > 10 else 3), [(20, 3), (10, 1)]),
    "in an op": (lambda x: (x[:, 1:] - x[:, :-1]).sum(1), [(2, 1), (1, 2), (3, 7)]),
}


@pytest.mark.parametrize("dims", [[BATCH, LENGTH], pytest.param([Dim.DYNAMIC] * 2, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", BRANCHES)
def test_each_path_that_a_size_decides_is_saved(saved, name, dims):
    """The example's zeros give the same result on every path."""
    model, shapes = BRANCHES[name]
    fast = saved(model, torch.zeros(4, 6), dynamic_shapes=[dims])
    for shape in [(4, 6), *shapes]:
        assert_same(fast(x := 3 * sample(*shape)), model(x))


def test_an_order_that_the_model_sees_is_kept(saved):
    def model(parts, **more):
        return torch.cat([*parts.values(), *more.values()])

    a, b, c, d = sample(4, 3)
    fast = saved(model, {"a": a, "b": b}, kwargs={"c": c, "d": d})
    assert_same(fast({"a": a, "b": b}, c=c, d=d), torch.cat([a, b, c, d]))
    with pytest.raises(fuseline.Error, match="order of parts"):
        fast({"b": b, "a": a}, c=c, d=d)
    with pytest.raises(fuseline.Error, match="order of its keywords"):
        fast({"a": a, "b": b}, d=d, c=c)
    assert_same(saved(lambda parts: parts["a"] - parts["b"], {"a": a, "b": b})({"b": b, "a": a}), a - b)


def test_exporting_leaves_the_model_as_it_was(saved):
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x.max(0)

    result = saved(model := Counting(), x := sample(3, 2), dynamic_shapes=[{0: BATCH}])(x)
    assert model.calls == 0
    assert_same(pickle.loads(pickle.dumps(result)).indices, x.argmax(0))


def test_sizes_for_which_tracing_took_another_path_are_right_or_refused(saved):
    def model(x):
        return x + (4 if x.shape[0] == 777 else 1 if x.shape[0] % 7 else 2)

    fast = saved(model, sample(6), dynamic_shapes=[[Dim.AUTO]])
    for size in (13, 14):
        assert_same(fast(x := sample(size)), model(x))
    with pytest.raises(fuseline.Error, match="not exported for these shapes"):
        fast(sample(777))


def test_derived_sizes(saved):
    def model(x, y):
        return x.view(-1, 2).sum(1) + y[1:], x.shape[0] // 2

    half = Dim("half", max=50)
    fast = saved(model, sample(8), sample(5), dynamic_shapes={"x": {0: 2 * half}, "y": {0: half + 1}})
    for size in (1, 7):
        assert_same(fast(x := sample(2 * size), y := sample(size + 1)), model(x, y))
    with pytest.raises(
        fuseline.Error, match=r"Dimension 0 of y has size 9, but it must be half \+ 1, here 4"
    ):
        fast(sample(6), sample(9))


Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Scores:
    best: torch.Tensor
    absent: None = None


def test_arguments_and_results_keep_their_nesting(saved):
    odd = 'a"\\ é\n??/'

    def model(pair, *more, table, scale=1):
        x = pair[0] * pair[1] * scale
        return {"pair": Pair(x.t(), more[0]), 3: [Scores(table[odd].max(0).values), "text"], "same": (x, x)}

    args, kwargs = ([sample(2, 3), sample(3)], sample(0)), {"table": {odd: sample(4, 2)}, "scale": 2}
    fast, expected = saved(model, *args, kwargs=kwargs), model(*args, **kwargs)
    result = fast(*args, **kwargs)
    assert_same(
        (result["pair"].low, result["pair"].high, result["same"]), (*expected["pair"], expected["same"])
    )
    assert_same(result[3][0].best, expected[3][0].best)
    assert (result[3][0].absent, result[3][1]) == (None, "text")
    with pytest.raises(fuseline.Error, match="Pass scale=2"):
        fast(*args, table=kwargs["table"])
    with pytest.raises(fuseline.Error, match="scale must be 2"):
        fast(*args, table=kwargs["table"], scale=3)
    with pytest.raises(fuseline.Error) as raised:
        fast(*args, table={odd: sample(4)}, scale=2)
    assert f"table[{odd!r}] must have 2 dimensions" in str(raised.value)


@pytest.mark.sweep
def test_each_kind_of_cpu_has_its_library_and_the_best_is_loaded(saved, tmp_path):
    cpu_that_runs_here("x86-64-v3")
    model, x = convnet(), sample(1, 3, 24, 20)
    fast = saved(model, x, cpus="X86_64_V2; -v3")
    assert fast.cpu == "x86-64-v3"
    assert_same(fast(x), model(x))


@pytest.mark.parametrize(
    ("model", "args", "options", "message"),
    [
        (lambda x: x.nonzero(), [sample(4)], {}, "a size that comes from data"),
        (lambda x: torch.fft.rfft(x).real, [sample(4)], {}, "_fft_r2c"),
        (lambda x: x if x.sum() > 0 else -x, [sample(4)], {}, "torch.export cannot trace"),
        (lambda x: x.add_(1), [sample(4)], {}, "changes x"),
        (nn.BatchNorm1d(4), [sample(3, 4)], {}, "changes (running_mean|num_batches).*training mode"),
        (lambda x: F.dropout(x), [sample(4)], {}, "random numbers"),
        (lambda x: object(), [sample(4)], {}, "returns a object"),
        (lambda x: x.squeeze(), [sample(4, 2)], {"dynamic_shapes": [{0: BATCH}]}, "for batch = 1"),
        (
            lambda x: x if x.shape[0] > 1 or x.sum() else -x,
            [sample(4)],
            {"dynamic_shapes": [[BATCH]]},
            r"\(1,\)",
        ),
        (nn.Linear(4, 2), [sample(4)], {"dynamic_shapes": [[BATCH]]}, r"input.*specialized"),
        (torch.relu, [sample(99)], {"dynamic_shapes": [[BATCH]]}, "does not fit dynamic_shapes.*batch is 99"),
        (torch.nn.ReLU(), [torch.empty(3, device="meta")], {}, "input on meta"),
        (torch.nn.ReLU(), [sample(3).numpy()], {}, "input, a ndarray"),
        (torch.nn.ReLU(), [sample(3), sample(3)], {}, "cannot be called with these"),
        (torch.nn.ReLU(), [sample(3)], {"dynamic_shapes": {"inptu": None}}, "names 'inptu'"),
        (torch.nn.ReLU(), [sample(3)], {"dynamic_shapes": [{1: BATCH}]}, "of its 1 dimensions"),
        (torch.nn.ReLU(), [sample(3)], {"cpus": ["x86-46-v3"]}, "Did you mean 'x86-64-v3'"),
        (torch.nn.ReLU(), [sample(3)], {"precision": "half"}, "precision must be"),
        (nn.ReLU, [sample(3)], {}, "pass a module or a function"),
    ],
)
def test_what_cannot_be_exported_is_named(tmp_path, model, args, options, message):
    with pytest.raises(fuseline.Error, match=message):
        fuseline.export(model, tmp_path / "model", args, **options)
    assert not list(tmp_path.iterdir())


def test_an_export_replaces_only_its_own_files_and_only_when_it_is_whole(tmp_path, monkeypatch):
    def contents():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    x = sample(3)
    (tmp_path / "notes.so").write_text("mine")
    fuseline.export(lambda x: x + 1, tmp_path, (x,))
    first, before = fuseline.load(tmp_path), contents()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(linking, "link", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        fuseline.export(lambda x: x + 2, tmp_path, (x,))
    assert contents() == before
    fuseline.export(lambda x: x + 2, tmp_path, (x,))
    assert_same((first(x), fuseline.load(tmp_path)(x)), (x + 1, x + 2))
    assert len(contents()) == len(before) and contents()["notes.so"] == b"mine"


def test_a_plan_of_the_users_own_is_not_overwritten(tmp_path):
    (tmp_path / "plan.json").write_text('{"holiday": "June"}')
    with pytest.raises(fuseline.Error, match=r"would overwrite .*plan\.json"):
        fuseline.export(lambda x: x + 1, tmp_path, (sample(3),))
    assert os.listdir(tmp_path) == ["plan.json"]


def test_options_in_cxx_do_not_reach_a_saved_model(monkeypatch):
    monkeypatch.setenv("CXX", "g++ -march=native -mavx512f -g0")
    command = saving.Toolchain.of(*saving.parse_cpus("v2"), is_portable=True).command
    assert "-g0" in command and not {"-march=native", "-mavx512f"} & set(command)


def test_an_export_removes_what_a_killed_one_left_but_not_a_running_ones(tmp_path):
    (left := tmp_path / ".fuseline-export-left").mkdir()
    with staging(tmp_path) as first:
        assert not left.exists()
        with staging(tmp_path):
            assert first.exists()
