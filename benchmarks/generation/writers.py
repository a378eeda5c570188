"""The ways to generate text. Each imports its libraries itself, so that a process holds only its own."""

import io
import json
import os
import time
from pathlib import Path
from typing import Any, Protocol

import numpy as np

THREADS = len(os.sched_getaffinity(0))
LONGEST_CONTEXT = 1280

FUSELINE = ("fuseline_f32", "fuseline_bf16", "fuseline_w8", "fuseline_w4", "fuseline_w4_calibrated")
LLAMA = ("llama_f16", "llama_q8_0", "llama_q4_0", "llama_q4_k_m")
RUNNERS = ("eager", *FUSELINE, *LLAMA, "ort_int4")


class Writer(Protocol):
    stored_bytes: int
    resident_at_start: int  # after the imports

    def write(self, ids: list[int], count: int) -> list[float]:
        """The time at which each new greedy token was known."""

    def logits(self, ids: list[int]) -> np.ndarray: ...


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def load(runner: str, name: str, folder: Path) -> Writer:
    if runner in LLAMA:
        return LlamaCpp(folder / f"{runner}.gguf")
    return OnnxRuntime(folder / runner) if runner == "ort_int4" else Transformers(runner, name, folder)


class Clock:
    """A streamer."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]  # the prompt's


class Transformers:
    def __init__(self, runner: str, name: str, folder: Path) -> None:
        import torch
        from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401

        import fuseline
        from fuseline import quantization

        self.resident_at_start, self.tensor = resident_bytes(), torch.tensor
        torch.set_grad_enabled(False)
        dtype = torch.bfloat16 if runner == "fuseline_bf16" else torch.float32
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        if runner.startswith("fuseline_w"):
            batches = None
            if runner.endswith("calibrated"):
                batches = torch.from_numpy(np.load(folder / "text.npz")["calibration"]).split(1)
            model = quantization.quantize_weights(model, bits=8 if "w8" in runner else 4, calibration=batches)
        torch.save(model.state_dict(), stored := io.BytesIO())
        self.stored_bytes = stored.tell()
        self.model = model if runner == "eager" else fuseline.compile(model, freeze=True, strict=True)

    def write(self, ids: list[int], count: int) -> list[float]:
        self.model.generate(
            self.tensor([ids]),
            attention_mask=self.tensor([[1] * len(ids)]),
            do_sample=False,
            streamer=(clock := Clock()),
            max_new_tokens=count,
            min_new_tokens=count,
            pad_token_id=0,
        )
        return clock.times

    def logits(self, ids: list[int]) -> np.ndarray:
        return self.model(self.tensor([ids])).logits[0].float().numpy()


class LlamaCpp:
    def __init__(self, path: Path) -> None:
        import llama_cpp

        self.library, self.path, self.resident_at_start = llama_cpp, path, resident_bytes()
        self.stored_bytes, self.model = path.stat().st_size, self._open()

    def _open(self, **options: Any) -> Any:
        threads = {"n_threads": THREADS, "n_threads_batch": THREADS}
        return self.library.Llama(
            str(self.path), n_ctx=LONGEST_CONTEXT, flash_attn=True, verbose=False, **threads, **options
        )

    def write(self, ids: list[int], count: int) -> list[float]:
        self.model.reset()
        times = []
        for _ in range(count):
            self.model.eval(ids)
            last = self.library.llama_get_logits_ith(self.model.ctx, -1)
            ids = [int(np.ctypeslib.as_array(last, [self.model.n_vocab()]).argmax())]
            times.append(time.perf_counter())
        return times

    def logits(self, ids: list[int]) -> np.ndarray:
        model = self._open(logits_all=True)
        model.eval(ids)
        return model.scores[: len(ids)]


class OnnxRuntime:
    def __init__(self, folder: Path) -> None:
        import onnxruntime_genai as genai

        genai.disable_telemetry_events()
        self.genai, self.resident_at_start = genai, resident_bytes()
        config, session = genai.Config(str(folder)), {"intra_op_num_threads": THREADS}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
        self.model = genai.Model(config)
        self.stored_bytes = sum(file.stat().st_size for file in folder.glob("model.onnx*"))

    def _read(self, ids: list[int], count: int) -> Any:
        settings, length = self.genai.GeneratorParams(self.model), len(ids) + count + 1
        settings.set_search_options(do_sample=False, min_length=length, max_length=length)
        generator = self.genai.Generator(self.model, settings)
        generator.append_tokens(np.array(ids, np.int32))
        return generator

    def write(self, ids: list[int], count: int) -> list[float]:
        generator, times = self._read(ids, count), []
        for _ in range(count):
            generator.generate_next_token()
            times.append(time.perf_counter())
        return times

    def logits(self, ids: list[int]) -> np.ndarray:
        return self._read(ids, 1).get_output("logits")[0]
