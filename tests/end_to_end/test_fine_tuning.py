"""Whole training runs, against the same runs in eager."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fuseline
from fuseline.diagnostics.explain.recorder import recording

pytestmark = pytest.mark.sweep


def lora_model():
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, use_cache=False, **sizes)
    adapters = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(transformers.LlamaForCausalLM(config), adapters)


def fine_tune(model, folder, checkpoint=None):
    import transformers

    texts = torch.randint(50, (32, 12), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        str(folder),
        **{"max_steps": 6, "save_steps": 3, "logging_steps": 1, "per_device_train_batch_size": 4},
        **{"learning_rate": 0.02, "use_cpu": True, "report_to": "none", "disable_tqdm": True},
        gradient_checkpointing=True,
    )
    rows = [{"input_ids": text, "labels": text, "unused": 0} for text in texts]
    trainer = transformers.Trainer(model=model, args=arguments, train_dataset=rows)
    trainer.train(resume_from_checkpoint=checkpoint)
    return [[entry["loss"], entry["grad_norm"]] for entry in trainer.state.log_history if "loss" in entry]


def test_trainer_with_lora_and_checkpointing(tmp_path):
    pytest.importorskip("accelerate")
    expected = fine_tune(lora_model(), tmp_path / "eager")
    with recording() as report:
        actual = fine_tune(fuseline.compile(lora_model()), tmp_path / "compiled")
    assert {fallback.op for fallback in report.fallbacks} <= {
        "uncaptured code"
    }  # around the embedding's hook
    assert {"aten.silu.default", "aten.silu_backward.default"} <= {
        op for kernel in report.kernels for op in kernel.ops
    }
    resumed = fine_tune(lora_model(), tmp_path / "resumed", str(tmp_path / "compiled/checkpoint-3"))
    assert_close([actual, resumed], [expected, expected], atol=1e-3, rtol=1e-3)


def convnet():
    def unit(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    return nn.Sequential(*unit(1, 16), nn.MaxPool2d(2), *unit(16, 32), nn.Flatten(), nn.Linear(512, 10))


class RowTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.classify = nn.Linear(8, 32), nn.Linear(8 * 32, 10)
        self.positions = nn.Parameter(torch.randn(8, 32))
        self.layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)

    def forward(self, images):
        return self.classify(self.layer(self.embed(images[:, 0]) + self.positions).flatten(1))


def accuracy_on_digits(model, compile):
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
    generator = torch.Generator().manual_seed(0)
    trained, held_out = torch.randperm(len(labels), generator=generator).split(1280)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
    forward, step = compile(model), compile(optimizer.step)
    for _ in range(10):
        for batch in trained[torch.randperm(len(trained), generator=generator)].split(64):
            optimizer.zero_grad()
            F.cross_entropy(forward(images[batch]), labels[batch]).backward()
            step()
        optimizer.param_groups[0]["lr"] *= 0.8
    with torch.no_grad():
        return (model.eval()(images[held_out]).argmax(1) == labels[held_out]).float().mean()


@pytest.mark.parametrize("make_model", [convnet, RowTransformer])
def test_digits(make_model):
    model = make_model()
    expected = accuracy_on_digits(copy.deepcopy(model), lambda unchanged: unchanged)
    assert expected > 0.95
    assert abs(accuracy_on_digits(model, fuseline.compile(strict=True)) - expected) <= 0.01


@pytest.mark.sweep
def test_digits_in_fast_precision():
    """The models above are too narrow for any product to be rounded."""
    hidden = nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 128), nn.GELU()
    model = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))
    expected = accuracy_on_digits(copy.deepcopy(model), lambda unchanged: unchanged)
    assert expected > 0.95
    assert abs(accuracy_on_digits(model, fuseline.compile(strict=True, precision="fast")) - expected) <= 0.01
