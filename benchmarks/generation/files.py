"""What the runners read: the text, float32's logits for it, and the model in each peer's format."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from benchmarks.generation.writers import LLAMA

CHUNK, SCORED_CHUNKS, CALIBRATION_CHUNKS = 512, 4, 32
SCORED = 256  # the last tokens of each chunk


def prepare(name: str, runners: Sequence[str], folder: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(name)
    if not (folder / "text.npz").exists():
        text = "\n".join(topics[key] for key in sorted(topics))
        ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
        scored = ids[: SCORED_CHUNKS * CHUNK].view(-1, CHUNK)
        calibration = ids[-CALIBRATION_CHUNKS * CHUNK :].view(-1, CHUNK)
        logits = model(scored, logits_to_keep=SCORED).logits
        np.savez(folder / "text.npz", ids=scored, logits=logits, calibration=calibration)
    for runner in runners:
        if runner in LLAMA and not (folder / f"{runner}.gguf").exists():
            _convert_for_llama(model, runner, folder)
    if "ort_int4" in runners and not (folder / "ort_int4").exists():
        for part in (model, tokenizer):
            part.save_pretrained(folder / "checkpoint")
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        places = ["-i", folder / "checkpoint", "-o", folder / "ort_int4", "-c", folder / "builder"]
        settings = ["-p", "int4", "-e", "cpu", "--extra_options", "hf_token=false"]
        subprocess.run([*builder, *places, *settings], check=True, stdout=sys.stderr)


def _convert_for_llama(model: Any, runner: str, folder: Path) -> None:
    import llama_cpp

    if not (source := folder / "source.gguf").exists():
        _write_gguf(model, source)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{runner.removeprefix('llama_').upper()}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(folder / f"{runner}.gguf"), settings):
        raise RuntimeError(f"llama.cpp could not make the model for {runner}.")


def _write_gguf(model: Any, path: Path) -> None:
    """A Llama's weights in float32. The runners pass token ids, so it needs no vocabulary."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if ".q_proj." in name or ".k_proj." in name:  # GGUF rotates neighbouring rows, not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
