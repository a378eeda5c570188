"""Each runner has a process of its own, and they take turns."""

import gc
import multiprocessing
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.generation import files, writers

ROUNDS, NEW_TOKENS = 5, 64
PROMPT, CONTEXTS = 512, {"short": 16, "long": 1024}
PAUSE_SECONDS = 0.3  # lets the previous runner's spinning threads park


def race(name: str, runners: Sequence[str], folder: Path) -> dict[str, dict[str, float]]:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as pool:
        pool.submit(files.prepare, name, runners, folder).result()
    pipes, results = {}, {}
    for runner in runners:
        pipes[runner], theirs = spawn.Pipe()
        spawn.Process(target=_serve, args=(runner, name, folder, theirs), daemon=True).start()
        theirs.close()
        results[runner] = pipes[runner].recv()
    rounds: dict[str, list[dict[str, float]]] = {runner: [] for runner in runners}
    for _ in range(ROUNDS):
        for runner, pipe in pipes.items():
            time.sleep(PAUSE_SECONDS)
            pipe.send(True)
            rounds[runner].append(pipe.recv())
    for runner, pipe in pipes.items():
        pipe.send(False)
        rates = {test: statistics.median(each[test] for each in rounds[runner]) for test in rounds[runner][0]}
        results[runner] = rates | results[runner] | pipe.recv()
    return results


def _serve(runner: str, name: str, folder: Path, pipe: Connection) -> None:
    writer, text = writers.load(runner, name, folder), np.load(folder / "text.npz")
    ids, begin = text["ids"].ravel().tolist(), time.perf_counter()
    first = writer.write(ids[:16], 8)[-1] - begin
    gc.collect()
    resident = writers.resident_bytes() - writer.resident_at_start
    writer.write(ids[:40], 8)
    pipe.send({"first s": first, "MB stored": writer.stored_bytes / 1e6, "MB resident": resident / 1e6})
    while pipe.recv():
        pipe.send(_rates(writer, ids))
    pipe.send({"KL": _divergence(writer, text)})


def _rates(writer: writers.Writer, ids: list[int]) -> dict[str, float]:
    begin = time.perf_counter()
    rates = {"prompt": PROMPT / (writer.write(ids[:PROMPT], 1)[0] - begin)}
    for test, length in CONTEXTS.items():
        times = writer.write(ids[:length], NEW_TOKENS + 1)
        rates[test] = NEW_TOKENS / (times[-1] - times[0])
    return rates


def _divergence(writer: writers.Writer, text: Any) -> float:
    divergences = []
    for chunk, reference in zip(text["ids"], text["logits"], strict=True):
        exact, given = _log_softmax(reference), _log_softmax(writer.logits(chunk.tolist())[-files.SCORED :])
        divergences.append((np.exp(exact) * (exact - given)).sum(-1).mean())
    return float(np.mean(divergences))


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    logits = logits - logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))
