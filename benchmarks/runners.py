"""The ways to run a workload. `ort`, `ort_int8` and `openvino` need the `peers` extra."""

import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

Forward = Callable[..., torch.Tensor]
Inputs = tuple[torch.Tensor, ...]

PEERS = ("inductor_frozen", "inductor_tuned", "ort", "openvino")  # the fastest of them is the best peer


def _fuseline(
    freeze: bool, workload: str, model: nn.Module, inputs: Inputs, precision: str = "full"
) -> Forward:
    import fuseline  # here, so that the first call pays for the import, as Inductor's does

    return fuseline.compile(model, strict=True, freeze=freeze, precision=precision)


def _fuseline_saved(workload: str, model: nn.Module, inputs: Inputs) -> Forward:
    import fuseline

    fuseline.export(model, folder := Path(os.environ["BENCHMARK_EXPORTS"]) / workload, inputs)
    saved, arrays = fuseline.load(folder), [tensor.numpy() for tensor in inputs]
    return lambda *_: torch.from_numpy(saved(*arrays))


def _is_convnet(model: nn.Module) -> bool:
    return sum(isinstance(module, nn.Conv2d) for module in model.modules()) > 1


def _fuseline_int8(workload: str, model: nn.Module, inputs: Inputs) -> Forward:
    from fuseline import quantization

    scheme = "moving_average_abs_max" if _is_convnet(model) else "token_wise_abs_max"
    prepared = quantization.prepare(model, activations=scheme)
    quantization.calibrate(prepared, [inputs])
    return _fuseline(True, workload, quantization.convert(prepared), inputs)


def _inductor(freeze: bool, tune: bool, workload: str, model: nn.Module, inputs: Inputs) -> Forward:
    from torch._inductor import config

    forward = torch.compile(model, options={"freezing": freeze, "max_autotune": tune})
    if freeze:
        with config.patch(freezing=True):  # Dynamo reads the global setting
            forward(*inputs)
    return forward


def _exported(workload: str, model: nn.Module, inputs: Inputs) -> Path:
    path = Path(os.environ["BENCHMARK_EXPORTS"]) / f"{workload}.onnx"
    if not path.exists():
        torch.onnx.export(model, inputs, path, dynamo=True, verbose=False)
    return path


def _quantized(path: Path, inputs: Inputs, is_static: bool) -> Path:
    """The weights get 7 bits, because ONNX Runtime's kernels saturate on 8 without VNNI."""
    import onnx
    from onnxruntime import quantization

    model, result = onnx.load(path), path.with_suffix(".int8.onnx")
    del model.graph.value_info[:]
    settings = {"per_channel": True, "reduce_range": True}
    if is_static:
        batches = iter([_feed(model.graph.input, inputs)])
        reader = SimpleNamespace(get_next=lambda: next(batches, None))
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(model, result, reader, activation_type=unsigned, **settings)
    else:
        quantization.quantize_dynamic(model, result, op_types_to_quantize=["MatMul"], **settings)
    return result


def _feed(names: Iterable[Any], inputs: Inputs) -> dict[str, Any]:
    return {port.name: given.numpy() for port, given in zip(names, inputs, strict=True)}


def _ort(is_int8: bool, workload: str, model: nn.Module, inputs: Inputs) -> Forward:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    path = _exported(workload, model, inputs)
    path = _quantized(path, inputs, is_static=_is_convnet(model)) if is_int8 else path
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feed = _feed(session.get_inputs(), inputs)
    return lambda *_: torch.from_numpy(session.run(None, feed)[0])


def _openvino(workload: str, model: nn.Module, inputs: Inputs) -> Forward:
    sys.modules["openvino_telemetry"] = None  # so that nothing is sent
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    compiled = openvino.Core().compile_model(_exported(workload, model, inputs), "CPU", settings)
    request, arrays = compiled.create_infer_request(), [tensor.numpy() for tensor in inputs]
    return lambda *_: torch.from_numpy(request.infer(arrays, share_inputs=True, share_outputs=True)[0])


RUNNERS: dict[str, Callable[[str, nn.Module, Inputs], Forward]] = {
    "eager": lambda workload, model, inputs: model,
    "fuseline": partial(_fuseline, False),
    "fuseline_frozen": partial(_fuseline, True),
    "fuseline_fast": partial(_fuseline, True, precision="fast"),
    "fuseline_saved": _fuseline_saved,
    "fuseline_int8": _fuseline_int8,
    "inductor": partial(_inductor, False, False),
    "inductor_frozen": partial(_inductor, True, False),
    "inductor_tuned": partial(_inductor, True, True),
    "ort": partial(_ort, False),
    "ort_int8": partial(_ort, True),
    "openvino": _openvino,
}


def as_training_step(forward: Forward, model: nn.Module) -> Forward:
    """The learning rate is zero, so that every runner sees the same weights."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step(*inputs: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        result = forward(*inputs)
        result.square().mean().backward()
        optimizer.step()
        return result.detach()

    return step
