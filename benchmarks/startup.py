"""The seconds from starting a process to a saved model's first result, and the memory that it then holds.

    python -m benchmarks.startup minilm_query bert_base resnet50

It needs the `peers` extra. Files come from the page cache, and OpenVINO has its own cache of compiled models.
"""

import os
import sys
import time

ROUNDS = 5


def first_result(runner: str, folder: str) -> None:
    """Runs in a new process, which imports only what a server would."""
    import numpy as np

    arrays = [np.load(f"{folder}/{name}") for name in sorted(os.listdir(folder)) if name.endswith(".npy")]
    if runner == "fuseline":
        import fuseline

        fuseline.load(f"{folder}/saved")(*arrays)
    elif runner == "ort":
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options, ["CPUExecutionProvider"])
        session.run(None, {port.name: x for port, x in zip(session.get_inputs(), arrays, strict=True)})
    else:
        sys.modules["openvino_telemetry"] = None  # so that nothing is sent
        import openvino

        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "CACHE_DIR": folder}
        openvino.Core().compile_model(f"{folder}/model.xml", "CPU", settings).create_infer_request().infer(
            arrays
        )
    ended = time.monotonic()
    with open("/proc/self/status") as status:
        print(ended, next(line.split()[1] for line in status if line.startswith("VmHWM")))


def export(name: str, folder: str) -> None:
    import numpy as np
    import torch

    import fuseline
    from benchmarks.workloads import build

    sys.modules["openvino_telemetry"] = None
    import openvino

    model, inputs = build(name)
    for at, tensor in enumerate(inputs):
        np.save(f"{folder}/input{at}.npy", tensor.numpy())
    fuseline.export(model, f"{folder}/saved", inputs)
    with torch.no_grad():
        torch.onnx.export(model, inputs, f"{folder}/model.onnx", dynamo=True, verbose=False)
    graph = openvino.Core().read_model(f"{folder}/model.onnx")
    openvino.save_model(graph, f"{folder}/model.xml", compress_to_fp16=False)


def main() -> None:
    import argparse
    import statistics
    import subprocess
    import tempfile

    from benchmarks.workloads import SETS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=SETS["models"], metavar="WORKLOAD")
    names, runners = parser.parse_args().names, ("fuseline", "ort", "openvino")

    def start(runner: str, folder: str) -> tuple[float, float]:
        began = time.monotonic()  # all processes share this clock
        printed = subprocess.check_output([sys.executable, __file__, "--start", runner, folder])
        ended, kilobytes = map(float, printed.splitlines()[-1].split())
        return ended - began, kilobytes * 1024 / 1e6

    print("| workload |", *(f"{runner} {unit} |" for unit in ("s", "MB") for runner in runners))
    print("|---|" + "--:|" * 2 * len(runners))
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            export(name, folder)
            _, *rounds = ([start(runner, folder) for runner in runners] for _ in range(1 + ROUNDS))
        seconds, megabytes = (
            [statistics.median(turn[at][figure] for turn in rounds) for at in range(len(runners))]
            for figure in (0, 1)
        )
        print(f"| {name} |", *(f"{time:.2f} |" for time in seconds), *(f"{size:.0f} |" for size in megabytes))


if __name__ == "__main__":
    first_result(*sys.argv[2:]) if sys.argv[1:2] == ["--start"] else main()
