"""Draws the README's chart from the measurements of `python -m benchmarks models ... --json FILE`."""

import argparse
import json
import statistics
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.workloads import SETS

BARS = {
    "eager PyTorch": ("eager", "#c9ccd1"),
    "Inductor, frozen": ("inductor_frozen", "#e0a458"),
    "ONNX Runtime": ("ort", "#8e7cc3"),
    "OpenVINO": ("openvino", "#6aa98a"),
    "Fuseline, frozen": ("fuseline_frozen", "#1f5fbf"),
}


def speed_up(rounds: dict[str, list[float]], runner: str) -> float:
    """The speed-up over eager. It is derived from both ratios to Fuseline, so that it matches the tables."""
    eager, own = (
        statistics.median(a / b for a, b in zip(rounds[rival], rounds["fuseline_frozen"], strict=True))
        for rival in ("eager", runner)
    )
    return eager / own


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("measurements", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    measured = json.loads(arguments.measurements.read_text())["workloads"]
    models = {name: result["rounds_ms"] for name, result in measured.items() if name in SETS["models"]}

    figure, axes = plt.subplots(figsize=(10, 3.4), layout="constrained")
    width = 0.84 / len(BARS)
    for at, (label, (runner, colour)) in enumerate(BARS.items()):
        heights = [speed_up(rounds, runner) for rounds in models.values()]
        places = [model + (at - len(BARS) // 2) * width for model in range(len(models))]
        axes.bar(places, heights, width, label=label, color=colour)
    axes.set_xticks(range(len(models)), models, fontsize=9)
    axes.set_ylabel("times as fast as eager")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(BARS), frameon=False)
    figure.savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    main()
