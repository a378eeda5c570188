"""Compares random programs with eager. A seed fixes a program, its options and its back end."""

import argparse
import gc
import multiprocessing
import random
import re
import signal
import sys
import time
import traceback
from collections import Counter
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing.connection import wait
from unittest import mock

import torch
from harness import threads
from random_programs import differences, random_program

import fuseline
from fuseline.compiler import pipeline
from fuseline.compiler.capture import graph_cache
from fuseline.compiler.compiled_graph import CompiledGraph
from fuseline.compiler.options import FUSIONS
from fuseline.ir.interpreter import interpret
from fuseline.runtime import launch, runner
from fuseline.runtime.build import libraries

# By a seed's remainder. The IR's interpreter runs either the stages or the fused kernels.
BACK_ENDS = (*["cpp"] * 15, "stages", "kernels", *["triton"] * 3)
SECONDS_FOR_A_PROGRAM = 600
SEEDS_FOR_A_WORKER = 250  # a process never gives back the libraries that it has loaded

# The reasons for which an op of these programs may run in PyTorch. Any other is a fault.
EXPECTED_FALLBACKS = (
    "an operand is empty",
    "it (averages|interpolates) integers",
    "a view with gaps or repeats",
    "convolution of torch.\\w+ is not supported",
    "its rows are empty",
)


def back_end_of(seed):
    return BACK_ENDS[seed % len(BACK_ENDS)]


def options_of(seed):
    draw, options = random.Random(f"options {seed}"), {}
    if draw.random() < 0.15:
        options["disable_fusions"] = draw.choice(FUSIONS)
    if draw.random() < 0.15:
        options["deny_ops"] = draw.choice(["add", "sum", "flip", "transpose", "cat", "relu"])
    return options


def faults(program, back_end, **options):
    """How the compiled program differs from eager, and what of it ran in PyTorch without a good reason."""

    def compiled(module):
        target = "triton" if back_end == "triton" else "cpp"
        # The interpreter has no preparations for frozen weights.
        freeze = program.is_frozen and back_end in ("cpp", "triton")
        return fuseline.compile(
            module, target=target, freeze=freeze, dynamic=program.is_resized, fullgraph=True, **options
        )

    expected = program.run(program.module())
    with _running_on(back_end), _fallbacks() as fallbacks, threads(3):
        actual = program.run(program.module(), compiled)
    allowed = [*EXPECTED_FALLBACKS, *(["deny_ops"] if "deny_ops" in options else [])]
    if program.is_resized:
        allowed.append("the number of channels is not fixed")
    unexpected = [fallback for fallback in fallbacks if not re.search("|".join(allowed), fallback.reason)]
    return [
        *(f"{fallback.op} ran in PyTorch: {fallback.reason}" for fallback in dict.fromkeys(unexpected)),
        *differences(actual, expected),
    ]


@contextmanager
def _fallbacks():
    """Gives a list of the fallbacks in each graph that runs. A graph that failed to compile counts."""
    found, run = [], CompiledGraph.run

    def recording(graph, *inputs):
        found.extend(graph.fallbacks)
        return run(graph, *inputs)

    with mock.patch.object(CompiledGraph, "run", recording):
        yield found


def _running_on(back_end):
    if back_end == "triton":
        import targets

        return targets.bounds_checked()
    return nullcontext() if back_end == "cpp" else _interpreted(is_fused=back_end == "kernels")


@contextmanager
def _interpreted(is_fused):
    """Graphs run in the IR's interpreter, as stages or as kernels, and no kernel is built."""
    to_kernels, forms, loaded = pipeline.to_kernels, [], {}

    def recording(stages, *args):
        kernels = to_kernels(stages, *args)
        forms.append(kernels if is_fused else stages)
        return kernels

    def load(program, *_, bound=None, **__):
        _, form = loaded.setdefault(id(program), (program, forms[-1]))  # binding loads a program again

        def run(*passed):
            inputs = list(passed[0] if form.signature.takes_over else passed)
            for position, tensor in sorted((bound or {}).items()):
                inputs.insert(position, tensor)
            return interpret(form, *inputs)

        return run

    runner.load()  # the guards need it
    with (
        mock.patch.object(pipeline, "to_kernels", recording),
        mock.patch.object(launch, "load", load),
        mock.patch.object(libraries, "library", lambda *_: None),
        mock.patch.object(graph_cache, "key_of", lambda *_: None),
    ):
        yield


def _work(connection, other_end, most_steps):
    """Answers each seed twice: with its program, in case that ends the process, and with its faults."""
    other_end.close()  # so that it ends if the campaign is killed
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for seed in _seeds(connection):
        signal.alarm(SECONDS_FOR_A_PROGRAM)
        try:
            program = random_program(seed, most_steps)
            connection.send(str(program))
            connection.send(faults(program, back_end_of(seed), **options_of(seed)))
        except Exception:
            connection.send([traceback.format_exc(limit=-8)])


def _seeds(connection):
    with suppress(EOFError):
        yield from iter(connection.recv, None)


class _Worker:
    def __init__(self, most_steps):
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(theirs, self.connection, most_steps), daemon=True)
        self.process.start()
        theirs.close()
        self.taken = 0

    def take(self, seed):
        self.seed, self.program, self.taken = seed, "", self.taken + 1
        self.connection.send(seed)

    def answer(self):
        """The faults of its seed, or None if it has only sent the program."""
        try:
            message = self.connection.recv()
        except EOFError:
            self.process.join()
            return [f"the process died or hung, with status {self.process.exitcode}"]
        if isinstance(message, str):
            self.program = message
            return None
        return message

    def stop(self):
        if self.process.is_alive():
            self.connection.send(None)
        self.process.join()


def campaign(seeds, jobs, most_steps=None):
    """Yields each seed as it ends, with its program and its faults."""
    waiting, busy = list(reversed(seeds)), {}
    while waiting or busy:
        while waiting and len(busy) < jobs:
            worker = _Worker(most_steps)
            worker.take(waiting.pop())
            busy[worker.connection] = worker
        for connection in wait(list(busy)):
            worker = busy[connection]
            if (found := worker.answer()) is None:
                continue
            yield worker.seed, worker.program, found
            if waiting and worker.process.is_alive() and worker.taken < SEEDS_FOR_A_WORKER:
                worker.take(waiting.pop())
            else:
                busy.pop(connection).stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="the number of programs")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    parser.add_argument("--steps", type=int, help="cuts each program short, to narrow a fault down")
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.count)
    left, failing, counts, start = set(seeds), [], Counter(), time.monotonic()
    torch.set_num_threads(1)  # OpenMP's threads would not survive a fork
    gc.freeze()
    try:
        for seed, program, found in campaign(seeds, arguments.jobs, arguments.steps):
            left.remove(seed)
            counts[back_end_of(seed)] += 1
            if found:
                failing.append(seed)
                heading = f"Seed {seed} fails on {back_end_of(seed)}, with the options {options_of(seed)}:"
                print("", heading, program, *found, "", sep="\n", flush=True)
            if left and counts.total() % 100 == 0:
                print(
                    f"{counts.total()} done and {len(failing)} failed. Next is seed {min(left)}.", flush=True
                )
    except KeyboardInterrupt:
        print(f"Stopped. To resume, start from seed {min(left, default=seeds.stop)}.")
    shares = ", ".join(f"{count} on {back_end}" for back_end, count in counts.most_common())
    print(f"{counts.total()} programs from seed {seeds.start} in {time.monotonic() - start:.0f} s: {shares}.")
    print(f"{len(failing)} failed: {sorted(failing)}" if failing else "None failed.")
    return int(bool(failing or left))


if __name__ == "__main__":
    sys.exit(main())
