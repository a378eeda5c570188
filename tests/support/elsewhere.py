"""Runs each C++ kernel in a process of its own: under AddressSanitizer, or for NEON under qemu.

There every buffer and each thread's scratch is an allocation of just its size, so the sanitizer also sees
the overruns that would stay inside an arena. As a plugin, `PYTHONPATH=tests/support pytest -p elsewhere`
sanitizes any test but those whose kernels reach beyond their buffers by design: optimizers and `as_strided`.
"""

import ctypes
import os
import shutil
import struct
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from unittest import mock

import pytest

from fuseline import native
from fuseline.codegen import cpp
from fuseline.compiler import programs
from fuseline.compiler.capture import graph_cache
from fuseline.errors import fault_error
from fuseline.ir import sizes
from fuseline.lowering.schedule.sharing import share_bodies
from fuseline.plan import encoding
from fuseline.plan.encoding import Slot
from fuseline.plan.plan import THREADS, Control, buffers_of
from fuseline.runtime import host, launch, runner
from fuseline.runtime.build import libraries
from fuseline.runtime.build.toolchain import Toolchain
from fuseline.runtime.frozen import checksum
from fuseline.runtime.tensors import with_storage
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
    if missing := [
        program for program in (machine.compiler[0], *machine.emulator[:1]) if not shutil.which(program)
    ]:
        pytest.skip(f"needs {missing[0]}")
    cpu = CPUS[machine.cpu] if machine.cpu else host.cpu()
    make_plan, bodies_of = programs.make_plan, {}
    runner.load()  # the host's own, which computes the sizes
    checksum.load()

    def recording(schedule, target, code_of, scratch_bytes):
        planned = make_plan(schedule, target, code_of, scratch_bytes)
        launched = (kernel for run in planned.plan.runs for kernel in run.kernels)
        shared = share_bodies(list(code_of), target).values()
        bodies_of[id(planned.plan)] = planned, dict(zip(map(id, launched), shared, strict=True))
        return planned

    def native_run(linker, run):
        _, bodies = bodies_of[id(linker.plan)]
        return _step(partial(_launch, machine, Toolchain.of(cpu)), bodies, linker, run)

    with (
        mock.patch.dict(os.environ, CXX=" ".join(machine.compiler), ASAN_OPTIONS="detect_leaks=0"),
        mock.patch.object(host, "cpu", lambda: cpu),
        mock.patch.object(graph_cache, "key_of", lambda *_: None),
        mock.patch.object(libraries, "library", lambda *_: None),
        mock.patch.object(programs, "make_plan", recording),
        mock.patch.object(launch, "_native_functions", lambda program: None),
        mock.patch.object(Control, "is_native", False),  # Python takes a loop's steps
        mock.patch.object(launch._Linker, "_native_run", native_run),
    ):
        yield


def _step(launch_kernel, bodies, linker, run):
    """Stands in for the native runner. A buffer's size may have symbols that no kernel takes."""
    plan, slot = linker.plan, linker.encoder.slot
    symbol_slots = {name: slot(name) for name in (*plan.sizes, THREADS)}
    symbol_slots |= {
        name: slot(name) for kernel in run.kernels for name in kernel.symbols if isinstance(name, str)
    }
    places = {name: linker.encoder.memory_of(name) for name in buffers_of(run)}
    offsets = {name: slot(offset) for name, (_, offset) in places.items()}

    def start(owner, values, frame):
        if not isinstance(owner, str):
            return frame[Slot.ARENA]
        return linker._reader(owner)(with_storage(values[linker.positions[owner]]))

    def step(values, frame):
        known = {name: frame[at] for name, at in symbol_slots.items()}
        addresses = {name: start(places[name][0], values, frame) + frame[at] for name, at in offsets.items()}
        for kernel in run.kernels:
            arguments = [
                *map(addresses.get, kernel.buffers),
                *(known.get(size, size) for size in kernel.symbols),
            ]
            launch_kernel(bodies[id(kernel)], known[THREADS], arguments, known)

    return step


def _launch(machine, tools, shared, threads, arguments, known):
    body = shared.body
    source, count = cpp.emit(body, tools.cpu.vector_bytes), len(body.parameters)
    symbols = dict(zip(body.symbols, arguments[count:], strict=True))
    lengths = [
        sizes.evaluate(shared.in_graph(buffer.span), known) * buffer.dtype.itemsize
        for buffer in body.parameters
    ]
    scratch = max(sizes.evaluate(size, symbols) for size in source.scratch_bytes)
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
        raise fault_error(faults)


def _words(*numbers):
    return struct.pack(f"{len(numbers)}q", *numbers)


@cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="fuseline-elsewhere-")


@cache
def _host(machine):
    path = Path(tempfile.mkdtemp(dir=_folder().name)) / "host"
    source = Path(__file__).with_name("kernel_host.cpp")
    flags = ["-std=c++17", "-w", "-fopenmp", "-I", native.FOLDER, "-include", path.with_suffix(".h")]
    path.with_suffix(".h").write_text(encoding.declarations())
    subprocess.run([*machine.compiler, *flags, source, "-o", path, "-ldl"], check=True)
    return path


@cache
def _library(tools, source):
    path = Path(tempfile.mkdtemp(dir=_folder().name)) / "kernel.so"
    path.write_bytes(tools.build(source))
    return path
