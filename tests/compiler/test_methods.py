"""A compiled module that is used through other methods than `forward`."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fuseline
from fuseline.diagnostics.explain.recorder import recording


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(4, 2)

    def encode(self, x):
        return self._code(x)

    def _code(self, x):
        return self.encoder(x).tanh()

    def forward(self, x):
        return self.encode(x) * 2

    def predict(self, x):
        return self(x.to(self.encoder.weight.dtype))

    def blank(self):
        return torch.zeros(4)


def test_a_method_that_never_reaches_forward_is_told_of():
    model, x = Coder(), torch.randn(3, 4)
    with pytest.warns(RuntimeWarning, match="Coder.encode does not call forward"):
        assert_close(fuseline.compile(model).encode(x), model.encode(x))
    strict = fuseline.compile(model, strict=True)
    with pytest.raises(fuseline.Unsupported, match=r"Coder\.encode"):
        strict.encode(x)
    assert "Coder.encode" in fuseline.explain(strict.encode, x).fallbacks[0].reason
    assert_close(fuseline.compile(strict.encode, strict=True)(x), model.encode(x))


def test_a_module_whose_forward_is_used_says_nothing():
    model, x = Coder(), torch.randn(3, 4)
    fast = fuseline.compile(model, strict=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert_close(
            [fast.blank(), fast.predict(x), fast.encode(x)], [torch.zeros(4), model(x), model.encode(x)]
        )


class LightningModule(nn.Module):
    """The little of Lightning's class that Fuseline looks at."""

    def training_step(self): ...
    def validation_step(self): ...
    def test_step(self): ...
    def predict_step(self): ...

    def log(self, name, value):
        self.logged[name] = value.item()

    def log_dict(self, values):
        for name, value in values.items():
            self.log(name, value)


def regression(base):
    class Regression(base):
        def __init__(self):
            super().__init__()
            self.layer, self.logged = nn.Linear(4, 1), {}

        def training_step(self, batch, batch_idx):
            loss = self.layer(batch).square().mean()
            self.log("fit", loss)
            loss += self.layer.weight.abs().sum()
            return loss

        def validation_step(self, batch, batch_idx):
            self.log_dict({"error": self.layer(batch).abs().mean()})

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return Regression()


def test_lightnings_steps_compile_with_their_logging():
    model, x = regression(LightningModule), torch.randn(3, 4)
    fast = fuseline.compile(copy.deepcopy(model), strict=True)
    for name in ("training_step", "validation_step"):
        with recording() as report:
            assert_close(getattr(fast, name)(x, 0), getattr(model, name)(x, 0))
        assert report.kernels and not report.fallbacks
    assert fast.logged == pytest.approx(model.logged)


@pytest.mark.sweep
def test_lightnings_trainer():
    lightning = pytest.importorskip("pytorch_lightning")
    model, batches = regression(lightning.LightningModule), list(torch.randn(12, 3, 4))
    results = []
    for module in (fuseline.compile(copy.deepcopy(model), strict=True), model):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet)
        trainer.fit(module, *[torch.utils.data.DataLoader(batches, batch_size=None)] * 2)
        results.append((module.state_dict(), trainer.callback_metrics))
    assert_close(*results)
