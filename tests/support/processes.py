"""Forked children, which cost no import of PyTorch, groups of ranks, and stand-ins for the C++ compiler."""

import datetime
import multiprocessing
import os
import shlex
import time
import traceback

import torch
import torch.distributed as dist

from fuseline.runtime import host
from fuseline.runtime.build.toolchain import Toolchain

PATIENCE = 240  # seconds after which something is taken to hang


class Child:
    """Calls a function in a forked process."""

    def __init__(self, function, *arguments, method="fork"):
        context = multiprocessing.get_context(method)
        self.answers, answer = context.Pipe(duplex=False)
        self.process = context.Process(target=_answer, args=(answer, function, arguments), daemon=True)
        self.process.start()
        answer.close()

    def result(self):
        try:
            assert self.answers.poll(PATIENCE), "the child hangs"
            value, failure = self.answers.recv()
            self.process.join(PATIENCE)
        finally:
            self.process.kill()
        assert failure is None, failure
        assert self.process.exitcode == 0
        return value


def _answer(pipe, function, arguments):
    try:
        pipe.send((function(*arguments), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))


def join_group(folder, rank, ranks):
    """Makes a spawned process one of a gloo group on loopback."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(seconds=PATIENCE), ranks, rank
    )


def compiler_that(commands, path):
    """A script that runs some shell commands, and then the real compiler. Gives its path."""
    path.write_text(f'#!/bin/sh\n{commands}\nexec {shlex.quote(Toolchain.of(host.cpu()).command[0])} "$@"\n')
    path.chmod(0o755)
    return str(path)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
