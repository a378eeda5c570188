"""Runs each C++ kernel in a process of its own: under AddressSanitizer, or for NEON under qemu.

There every buffer and each thread's scratch is an allocation of just its size, so the sanitizer also sees
the overruns that would stay inside an arena. As a plugin, `PYTHONPATH=tests/support pytest -p elsewhere`
sanitizes any test but those whose kernels reach beyond their buffers by design: optimizers and `as_strided`.
"""

import ctypes
import hashlib
import os
import shutil
import struct
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from unittest import mock

import pytest

from fuseline.codegen import cpp
from fuseline.compiler import pipeline
from fuseline.compiler.capture import graph_cache
from fuseline.ir import sizes
from fuseline.ir.kernels import Kernel
from fuseline.runtime import host, launch, stepping
from fuseline.runtime.build import libraries
from fuseline.runtime.build.toolchain import Toolchain
from fuseline.runtime.frozen import checksum
from fuseline.target import CPUS


@dataclass(frozen=True)
class Machine:
    compiler: tuple[str, ...]
    cpu: str | None = None  # by default the host's
    emulator: tuple[str, ...] = ()


SANITIZED = Machine(("g++", "-fsanitize=address", "-g1"))
NEON = Machine(("aarch64-linux-gnu-g++",), "aarch64", ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"))


@pytest.fixture(autouse=True)
def sanitized():
    with running_on(SANITIZED):
        yield


@contextmanager
def running_on(machine):
    if missing := [each for each in (machine.compiler[0], *machine.emulator[:1]) if not shutil.which(each)]:
        pytest.skip(f"needs {missing[0]}")
    to_program, kernels_of = pipeline.to_program, {}
    cpu = CPUS[machine.cpu] if machine.cpu else host.cpu()

    def recording(schedule, *args):
        program = to_program(schedule, *args)
        kernels_of[id(program.runs)] = program, [each for each in schedule.steps if isinstance(each, Kernel)]
        return program

    def names(program, around):
        kernels, tools = kernels_of[id(program.runs)][1], Toolchain.of(cpu)
        frames = {f"frame{at}": partial(lambda *all: all, run) for at, run in enumerate(program.runs)}
        return {**frames, "run_kernels": partial(_run, machine, tools, kernels, around)}

    with (
        mock.patch.dict(os.environ, CXX=" ".join(machine.compiler), ASAN_OPTIONS="detect_leaks=0"),
        mock.patch.object(host, "cpu", lambda: cpu),
        mock.patch.object(graph_cache, "key_of", lambda *_: None),
        mock.patch.object(libraries, "library", lambda *_: None),
        mock.patch.multiple(checksum, load=lambda: None, of=_checksums),
        mock.patch.object(pipeline, "to_program", recording),
        mock.patch.object(launch, "_native_names", names),
    ):
        yield


def _checksums(spans):
    return b"".join(hashlib.sha256(ctypes.string_at(*span)).digest() for span in spans)


def _run(machine, tools, kernels, around, frame):
    run, threads, _, _, *slots = frame
    known = sys._getframe(1).f_locals  # the launcher's: a buffer's size may have symbols that no kernel takes
    for at, phases in groupby(run, lambda phase: phase.kernel):
        arguments = tuple(slots[slot] for slot in next(phases).slots)
        start = partial(_launch, machine, tools, kernels[at].body, threads, arguments, known)
        around(stepping.Step(at, start)) if around else start()


def _launch(machine, tools, body, threads, arguments, known):
    source, count = cpp.emit(body, tools.cpu.vector_bytes), len(body.parameters)
    symbols = dict(zip(body.symbols, arguments[count:], strict=True))
    lengths = [sizes.evaluate(each.span, known) * each.dtype.itemsize for each in body.parameters]
    scratch = max(sizes.evaluate(each, symbols) for each in source.scratch_bytes)
    given = [_words(threads, scratch, count, len(symbols))]
    given += [_words(n) + ctypes.string_at(at, n) for at, n in zip(arguments, lengths, strict=False)]
    command = [*machine.emulator, _host(machine), _library(tools, source.text)]
    for function, driver in zip(source.functions, source.libraries, strict=True):
        command += [function, _library(tools, driver) if driver else ""]
    result = subprocess.run(command, input=b"".join([*given, _words(*symbols.values())]), capture_output=True)
    assert result.returncode == 0, f"{result.stderr.decode()[:3000]}\n{source.text}"

    offset = 8
    for parameter, address, length in zip(body.parameters, arguments, lengths, strict=False):
        if parameter in body.written:
            ctypes.memmove(address, result.stdout[offset : offset + length], length)
        offset += length
    if faults := struct.unpack_from("q", result.stdout)[0]:
        launch._raise_fault(faults)


def _words(*numbers):
    return struct.pack(f"{len(numbers)}q", *numbers)


@cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="fuseline-elsewhere-")


@cache
def _host(machine):
    path = Path(tempfile.mkdtemp(dir=_folder().name)) / "host"
    source = Path(__file__).with_name("kernel_host.cpp")
    flags = ["-std=c++17", "-w", "-fopenmp", "-I", cpp.HEADERS]
    subprocess.run([*machine.compiler, *flags, source, "-o", path, "-ldl"], check=True)
    return path


@cache
def _library(tools, source):
    path = Path(tempfile.mkdtemp(dir=_folder().name)) / "kernel.so"
    path.write_bytes(tools.build(source, str(cpp.HEADERS)))
    return path
