"""The C++ compiler, and its flags for a kind of CPU."""

import importlib.util
import os
import platform
import re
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
    *("-std=c++17", "-O2", "-fPIC", "-pipe", "-w", "-fwrapv", "-ffp-contract=off"),
    *("-fno-math-errno", "-fno-strict-aliasing", "-fno-exceptions", "-fvisibility=hidden"),
)
_LINKING = ("-shared", "-nodefaultlibs", "-lm", "-lc", "-lgcc")
_MACHINE_OPTION = re.compile("-m.")  # such as -march=native; a bare -m is Python's
_TRIAL = "namespace trial {}"
_ADVICE = (
    "Install g++ or clang++, or `pip install 'fuseline[compiler]'`, or point CXX at one. "
    "FUSELINE_DISABLE=1 runs everything in PyTorch."
)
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
    is_portable: bool = False  # its code may use no instruction beyond the CPU's, whatever CXX says

    @staticmethod
    def of(cpu: Cpu, is_portable: bool = False) -> "Toolchain":
        """CXX serves another architecture only if it names that one, as a cross compiler does."""
        chosen = _chosen_compiler()
        if cpu.architecture != platform.machine() and cpu.architecture not in " ".join(chosen):
            chosen = ()
        if is_portable:
            chosen = tuple(
                word for at, word in enumerate(chosen) if at == 0 or not _MACHINE_OPTION.match(word)
            )
        return Toolchain(cpu, chosen, is_portable)

    @cached_property
    def flags(self) -> tuple[str, ...]:
        cpu = self.cpu
        instructions = (*(f"-m{feature}" for feature in cpu.features), *_NO_WIDER.get(cpu.vector_bytes, ()))
        tuning = (f"-DFL_LEVEL2_BYTES={cpu.level2_bytes}", *(["-DFL_AMD"] if cpu.is_amd else []))
        return (*_FLAGS, *instructions, *tuning)

    @cached_property
    def fingerprint(self) -> str:
        """All that decides where its code runs and what that computes. Any compiler's version will do."""
        # Other machines may share the cache, and there -march=native would mean other instructions.
        is_for_this_cpu = any(option.endswith("=native") for option in self.chosen[1:])
        features = sorted(host.cpu_features()) if is_for_this_cpu else None
        return repr(
            (self.chosen, self.flags, self.cpu.architecture, self.is_portable, platform.libc_ver(), features)
        )

    @property
    def command(self) -> tuple[str, ...]:
        architecture = self.cpu.architecture
        names = (
            ("g++", "clang++", "c++")
            if architecture == platform.machine()
            else (f"{architecture}-linux-gnu-g++",)
        )
        if compiler := next(filter(None, map(shutil.which, self.chosen[:1] or names)), None):
            # Some distributions' compilers assume more than the architecture's first instructions.
            is_pinned = self.is_portable and architecture == "x86_64" and "zig" not in " ".join(self.chosen)
            return (compiler, *self.chosen[1:], *(["-march=x86-64"] if is_pinned else []), *self.flags)
        if not self.chosen and (package := importlib.util.find_spec("ziglang")) and package.origin:
            # Without a target it would build for this very CPU, and as `c++` it would first build libc++.
            zig = str(Path(package.origin).with_name("zig"))
            return (zig, "cc", "-g0", "-target", f"{architecture}-linux-gnu", *self.flags)
        problem = f"there is no {' or '.join(names[:2])} on PATH"
        if self.chosen:
            problem = f"CXX names {self.chosen[0]!r}, which is not a program"
        raise Error(f"Fuseline needs a C++ compiler, but {problem}. {_ADVICE}")

    def build(
        self,
        source: str,
        stop: threading.Event | None = None,
        is_object: bool = False,
        objects: Sequence[bytes] = (),
    ) -> bytes:
        """The shared library for a source and any objects, or else the source's own object.

        Setting `stop` ends the compiler and raises CancelledError.
        """
        # Not a TemporaryDirectory: a forked child would delete that when it exits.
        folder = Path(tempfile.mkdtemp(prefix="fuseline"))
        try:
            text, output = folder / "kernel.cpp", folder / "kernel.so"
            text.write_text(source, "utf-8")
            linked = [folder / f"{at}.o" for at in range(len(objects))]
            for path, data in zip(linked, objects, strict=True):
                path.write_bytes(data)
            inputs = [*map(str, linked), "-I", str(native.FOLDER), "-x", "c++", "-"]
            ending = ("-c",) if is_object else (*_LINKING, *(["-lpthread", "-s"] if objects else []))
            command = [*self.command, *inputs, "-o", str(output), *ending]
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
