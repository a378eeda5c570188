"""Prepares measurements in parallel processes, and then takes them one at a time.

Compiling takes minutes and many cores. Timing takes seconds, but needs the machine to itself.
A process that raises, crashes or runs late costs only its own measurement.
"""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

# It takes a name, and yields twice: None when it is ready, and then the measurement.
Measurement = Callable[[str], Iterator[Any]]

TURN_SECONDS = 2.0  # what is kept back from a deadline for each measurement
LONGEST_TURN_SECONDS = 30.0


class Failure(NamedTuple):
    reason: str


def take_turns(measurement: Measurement, names: Sequence[str], jobs: int, deadline: float) -> dict[str, Any]:
    """The result or the `Failure` for each name. The deadline is a time of `time.monotonic`."""
    results: dict[str, Any] = {}
    for first in range(0, len(names), jobs):
        wave = names[first : first + jobs]
        ready_by = deadline - TURN_SECONDS * len(wave)
        if time.monotonic() < ready_by:
            results |= _wave(measurement, wave, ready_by, deadline)
    return {name: results.get(name, Failure("There was no time left to start it.")) for name in names}


def _wave(measurement: Measurement, names: Sequence[str], ready_by: float, deadline: float) -> dict[str, Any]:
    context = multiprocessing.get_context("spawn")
    workers: dict[str, tuple[BaseProcess, Connection]] = {}
    try:
        for name in names:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(measurement, name, theirs))
            process.start()
            theirs.close()
            workers[name] = process, ours
        results = {name: _answer(*worker, ready_by, "compiling") for name, worker in workers.items()}
        for name, (process, connection) in workers.items():
            if results[name] is None:
                end = min(deadline, time.monotonic() + LONGEST_TURN_SECONDS)
                results[name] = _answer(process, connection, end, "measuring", starts_turn=True)
        return results
    finally:
        for process, _ in workers.values():
            process.kill()
            process.join()


def _answer(
    process: BaseProcess, connection: Connection, deadline: float, activity: str, starts_turn: bool = False
) -> Any:
    try:
        if starts_turn:
            connection.send(None)
        if connection.poll(max(deadline - time.monotonic(), 0)):
            return connection.recv()
    except (EOFError, OSError):
        process.join(5)
        return Failure(f"Its process ended with status {process.exitcode} while {activity}.")
    process.kill()  # or it would disturb the others' measurements
    return Failure(f"It was still {activity} when its time ran out.")


def _serve(measurement: Measurement, name: str, connection: Connection) -> None:
    try:
        for answer in measurement(name):
            connection.send(answer)
            connection.recv()
    except Exception:
        connection.send(Failure(traceback.format_exc()))
