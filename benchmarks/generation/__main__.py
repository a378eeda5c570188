"""Times greedy generation of a Llama, in tokens a second. Run nothing else meanwhile.

prompt        reading 512 tokens
short, long   writing 64 tokens after 16, and after 1,024
first s       from the loaded model to the end of its first reply
MB resident   how far resident memory has risen since the imports, after that reply
KL            the mean divergence from float32, on 1,024 tokens of Python's documentation

The peers need the `generation-peers` extra, for which pip builds llama.cpp.
"""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.generation.measuring import race
from benchmarks.generation.writers import RUNNERS
from benchmarks.names import one_of

DEFAULT_RUNNERS = [
    *("fuseline_bf16", "llama_f16", "fuseline_w8", "llama_q8_0"),
    *("fuseline_w4", "fuseline_w4_calibrated", "llama_q4_0", "ort_int4"),
]
DIGITS = {"first s": 1, "KL": 4}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.generation",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "runners", nargs="*", type=one_of(RUNNERS), default=DEFAULT_RUNNERS, help=", ".join(RUNNERS)
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the peers' files here")
    arguments = parser.parse_args()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("FUSELINE_CACHE_DIR", f"{scratch}/fuseline")
        folder = (arguments.keep or Path(scratch)) / arguments.model.replace("/", "--")
        folder.mkdir(parents=True, exist_ok=True)
        results = race(arguments.model, list(dict.fromkeys(arguments.runners)), folder)
    columns = list(next(iter(results.values())))
    print(f"| runner | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for runner, row in results.items():
        print(f"| {runner} | {' | '.join(f'{row[name]:.{DIGITS.get(name, 0)}f}' for name in columns)} |")


if __name__ == "__main__":
    main()
