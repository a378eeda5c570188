"""The C++ compiler, and its flags for a kind of CPU."""

import os
import platform
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fuseline import native
from fuseline.errors import Error
from fuseline.runtime import forks, host
from fuseline.target import Cpu

# Never -ffast-math, and no contraction: it would fuse a multiply and an add that eager rounds apart.
_FLAGS = (
    *("-std=c++17", "-O2", "-fPIC", "-shared", "-pipe", "-w", "-fwrapv", "-ffp-contract=off"),
    *("-fno-math-errno", "-fno-strict-aliasing", "-fno-exceptions", "-fvisibility=hidden", "-nodefaultlibs"),
)
_LIBRARIES = ("-lm", "-lc", "-lgcc")
_TRIAL = "namespace trial {}"
_ADVICE = "Install g++ or clang++, or point CXX at one; FUSELINE_DISABLE=1 runs everything in PyTorch."
# By the bytes in a vector. The headers read the width from macros, so these flags undo what CXX may add.
_NO_WIDER = {32: ("-mno-avx512f",), 16: ("-U__AVX512F__", "-U__AVX2__", "-U__FMA__", "-U__F16C__")}

# A child that is forked while a compiler starts would hold its pipes open, and the build would never end.
_starting = threading.Lock()
forks.wait_for(_starting)


class BuildError(Exception):
    """The compiler rejected generated code."""


@dataclass(frozen=True)
class Toolchain:
    """The compiler is looked for only when something must be built, so a warm cache needs none."""

    cpu: Cpu
    chosen: tuple[str, ...]  # the words of CXX

    @staticmethod
    def of(cpu: Cpu) -> "Toolchain":
        return Toolchain(cpu, _chosen_compiler())

    @cached_property
    def flags(self) -> tuple[str, ...]:
        cpu = self.cpu
        instructions = (*(f"-m{feature}" for feature in cpu.features), *_NO_WIDER.get(cpu.vector_bytes, ()))
        tuning = (f"-DFL_LEVEL2_BYTES={cpu.level2_bytes}", *(["-DFL_AMD"] if cpu.is_amd else []))
        return (*self.chosen[1:], *_FLAGS, *instructions, *tuning)

    @cached_property
    def fingerprint(self) -> str:
        """All that decides where its code runs and what that computes. Any compiler's version will do."""
        # Other machines may share the cache, and there -march=native would mean other instructions.
        is_for_this_cpu = any(option.endswith("=native") for option in self.chosen[1:])
        features = sorted(host.cpu_features()) if is_for_this_cpu else None
        return repr((self.chosen[:1], self.flags, self.cpu.architecture, platform.libc_ver(), features))

    @property
    def command(self) -> tuple[str, ...]:
        names = self.chosen[:1] or ("g++", "clang++", "c++")
        problem = "there is no g++ or clang++ on PATH"
        if self.chosen:
            problem = f"CXX names {self.chosen[0]!r}, which is not a program"
        elif self.cpu.architecture != platform.machine():
            names = (f"{self.cpu.architecture}-linux-gnu-g++",)
            problem = f"there is no {names[0]} on PATH"
        if (compiler := next(filter(None, map(shutil.which, names)), None)) is None:
            raise Error(f"Fuseline needs a C++ compiler, but {problem}. {_ADVICE}")
        return (compiler, *self.flags)

    def build(self, source: str, stop: threading.Event | None = None) -> bytes:
        """The shared object for a source. Setting `stop` ends the compiler and raises CancelledError."""
        # Not a TemporaryDirectory: a forked child would delete that when it exits.
        folder = Path(tempfile.mkdtemp(prefix="fuseline"))
        try:
            text, output = folder / "kernel.cpp", folder / "kernel.so"
            text.write_text(source, "utf-8")
            command = [
                *self.command,
                "-I",
                str(native.FOLDER),
                "-x",
                "c++",
                "-",
                "-o",
                str(output),
                *_LIBRARIES,
            ]
            status, messages = _run(command, text, stop or threading.Event())
            if status == 0 and output.exists():
                return output.read_bytes()
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        if source == _TRIAL:
            raise Error(f"{self.command[0]} cannot build C++. {_ADVICE}\n{messages}")
        self.build(_TRIAL, stop)  # tells a broken compiler from a bug of ours
        error = BuildError(f"{self.command[0]} failed with status {status}:\n{messages[:2000]}")
        error.add_note(source)
        raise error


def _run(command: Sequence[str], text: Path, stop: threading.Event) -> tuple[int, str]:
    """The compiler gets a process group of its own, so that its subprocesses can be ended with it."""
    if stop.is_set():
        raise CancelledError
    with text.open("rb") as source, _starting:
        process = subprocess.Popen(
            command, stdin=source, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0
        )
    with process:
        while not stop.is_set():
            with suppress(subprocess.TimeoutExpired):
                messages, _ = process.communicate(timeout=0.1)
                return process.returncode, messages.decode(errors="replace")
        os.killpg(process.pid, signal.SIGTERM)
    raise CancelledError


def _chosen_compiler() -> tuple[str, ...]:
    """CXX is a path, spaces and all, or a command with options."""
    chosen = os.path.expanduser(os.environ.get("CXX", "").strip())
    try:
        return (chosen,) if os.path.isfile(chosen) else tuple(shlex.split(chosen))
    except ValueError as error:
        raise Error(f"CXX is neither a program nor a command: {chosen!r}. {error}.") from None
