"""The C++ compiler, and the vector instructions to build for."""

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
from functools import cache
from pathlib import Path

import torch

from fuseline.errors import Error
from fuseline.runtime import forks

# Never -ffast-math, and no contraction: it would fuse a multiply and an add that eager rounds apart.
_FLAGS = (
    *("-std=c++17", "-O2", "-fPIC", "-shared", "-pipe", "-w", "-fwrapv", "-ffp-contract=off"),
    *("-fno-math-errno", "-fno-strict-aliasing", "-fno-exceptions", "-fvisibility=hidden", "-nodefaultlibs"),
)
_LIBRARIES = ("-lm", "-lc", "-lgcc")
_TRIAL = "namespace trial {}"
_ADVICE = "Install g++ or clang++, or point CXX at one; FUSELINE_DISABLE=1 runs everything in PyTorch."
_AVX2 = ("-mavx2", "-mfma", "-mf16c")

# By the name that PyTorch gives the host's instruction set: the bytes in a vector, and the flags.
# The headers take the width from the compiler's macros, so the flags also undo what CXX may add to them.
INSTRUCTION_SETS = {
    "AVX512": (64, (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")),
    "AVX2": (32, (*_AVX2, "-mno-avx512f")),
    "DEFAULT": (16, ("-U__AVX512F__", "-U__AVX2__", "-U__FMA__", "-U__F16C__")),  # NEON, or SSE2
}

# A child that is forked while a compiler starts would hold its pipes open, and the build would never end.
_starting = threading.Lock()
forks.wait_for(_starting)


class BuildError(Exception):
    """The compiler rejected generated code."""


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    vector_bytes: int
    fingerprint: str  # all that decides what it builds; knowing it starts no process

    def build(self, source: str, headers: str, stop: threading.Event | None = None) -> bytes:
        """The shared object for a source. Setting `stop` ends the compiler and raises CancelledError."""
        # Not a TemporaryDirectory: a forked child would delete that when it exits.
        folder = Path(tempfile.mkdtemp(prefix="fuseline"))
        try:
            text, output = folder / "kernel.cpp", folder / "kernel.so"
            text.write_text(source, "utf-8")
            command = [*self.command, "-I", headers, "-x", "c++", "-", "-o", str(output), *_LIBRARIES]
            status, messages = _run(command, text, stop or threading.Event())
            if status == 0 and output.exists():
                return output.read_bytes()
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        if source == _TRIAL:
            raise Error(f"{self.command[0]} cannot build C++. {_ADVICE}\n{messages}")
        self.build(_TRIAL, headers, stop)  # tells a broken compiler from a bug of ours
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


def instruction_set() -> str:
    """That of PyTorch's own kernels, so ATEN_CPU_CAPABILITY lowers both."""
    capability = torch.backends.cpu.get_cpu_capability()
    return capability if capability in INSTRUCTION_SETS else "DEFAULT"


def host() -> Toolchain:
    name, *options = _chosen_compiler()
    compiler = (
        shutil.which(name) if name else next(filter(None, map(shutil.which, ("g++", "clang++", "c++"))), None)
    )
    if compiler is None:
        problem = (
            f"CXX names {name!r}, which is not a program" if name else "there is no g++ or clang++ on PATH"
        )
        raise Error(f"Fuseline needs a C++ compiler, but {problem}. {_ADVICE}")
    vector_bytes, isa_flags = INSTRUCTION_SETS[instruction_set()]
    is_amd = any("sse4a" in each.split() for each in _cpu_features())  # only prefetching depends on it
    command = (compiler, *options, *_FLAGS, *isa_flags, *(["-DFL_AMD"] if is_amd else []))
    status = os.stat(compiler)
    identity = (command, status.st_size, status.st_mtime_ns, platform.machine(), platform.libc_ver())
    # Other machines may share the cache, and there -march=native would mean other instructions.
    is_for_this_cpu = any(each.endswith("=native") for each in options)
    return Toolchain(command, vector_bytes, repr((identity, is_for_this_cpu and _cpu_features())))


def _chosen_compiler() -> list[str]:
    """CXX is a path, spaces and all, or a command with options."""
    chosen = os.path.expanduser(os.environ.get("CXX", "").strip())
    try:
        return [chosen] if not chosen or os.path.isfile(chosen) else shlex.split(chosen)
    except ValueError as error:
        raise Error(f"CXX is neither a program nor a command: {chosen!r}. {error}.") from None


@cache
def _cpu_features() -> list[str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return sorted({line for line in lines if line.startswith(("flags", "Features"))})
